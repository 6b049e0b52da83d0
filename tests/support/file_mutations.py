"""Random damage to the bytes of a model file."""

import re

STRUCTURE_MARKER = re.compile(rb"PK\x03\x04|PK\x01\x02|PK\x05\x06|\x93NUMPY")
STRUCTURE_BYTES = 128
"""Half of the mutations fall within this distance after a marker, where sizes, offsets and shapes are declared."""


def _draw_offset(content, rng):
    markers = [match.start() for match in STRUCTURE_MARKER.finditer(content)]
    if markers and rng.random() < 0.5:
        return int(rng.choice(markers) + rng.integers(STRUCTURE_BYTES)) % len(content)
    return int(rng.integers(len(content)))


def mutate_bytes(content, rng):
    """Return `content` after one to three flips, overwrites, insertions, deletions or copies."""
    mutated = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start = _draw_offset(mutated, rng)
        length = int(rng.choice([1, 2, 4, 8, 64]))
        match int(rng.integers(6)):
            case 0:
                mutated[start] ^= 1 << int(rng.integers(8))
            case 1:
                mutated[start : start + length] = rng.bytes(length)
            case 2:
                mutated[start : start + length] = bytes([rng.choice([0, 0x7F, 0xFF])]) * length
            case 3:
                mutated[start:start] = rng.bytes(length)
            case 4:
                del mutated[start : start + length]
            case 5:
                source = _draw_offset(mutated, rng)
                mutated[start : start + length] = mutated[source : source + length]
    return bytes(mutated)
