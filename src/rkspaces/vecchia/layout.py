"""Sets of rows of varying size, in the flat arrays that the compiled loops read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from ..records import Array

PADDING = -1
"""Fills a row of a rectangular array of row indices beyond the end of its set."""


def compute_starts(sizes: Array) -> Array:
    """Return the offset of each of several consecutive segments of these `sizes`, followed by their total size."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.intp)


def iterate_slices(starts: Array) -> Iterator[slice]:
    """Yield the slice between each two consecutive `starts`."""
    return (slice(start, stop) for start, stop in pairwise(starts.tolist()))


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Block b is `rows[starts[b]:starts[b + 1]]`, and is conditioned on the first `conditioning_counts[b]` of them."""

    rows: Array
    starts: Array
    conditioning_counts: Array

    @classmethod
    def from_padded(cls, padded_rows: Array, conditioning_width: int = 0) -> Self:
        """Build a block from each row of `padded_rows`, conditioned on its first `conditioning_width` columns."""
        valid_mask = padded_rows != PADDING
        conditioning_counts = valid_mask[:, :conditioning_width].sum(axis=1)
        return cls(padded_rows[valid_mask], compute_starts(valid_mask.sum(axis=1)), conditioning_counts)

    @classmethod
    def from_layouts(cls, layouts: Sequence[BlockLayout]) -> Self:
        """Concatenate the blocks of several `layouts`."""
        rows = np.concatenate([layout.rows for layout in layouts])
        sizes = np.concatenate([layout.sizes for layout in layouts])
        return cls(rows, compute_starts(sizes), np.concatenate([layout.conditioning_counts for layout in layouts]))

    def __len__(self) -> int:
        return len(self.conditioning_counts)

    @property
    def sizes(self) -> Array:
        """The number of rows of each block, including its conditioning set."""
        return np.diff(self.starts)

    @property
    def target_mask(self) -> Array:
        """The mask of the entries of `rows` that are not in a conditioning set."""
        first_targets = self.starts[:-1] + self.conditioning_counts
        return np.arange(len(self.rows)) >= first_targets.repeat(self.sizes)

    def slice_blocks(self, blocks: slice) -> BlockLayout:
        """Return the layout of consecutive `blocks`."""
        starts = self.starts[blocks.start : blocks.stop + 1]
        return BlockLayout(self.rows[starts[0] : starts[-1]], starts - starts[0], self.conditioning_counts[blocks])

    def select_blocks(self, block_mask: Array) -> BlockLayout:
        """Return the layout of the blocks in `block_mask`."""
        sizes = self.sizes
        rows = self.rows[block_mask.repeat(sizes)]
        return BlockLayout(rows, compute_starts(sizes[block_mask]), self.conditioning_counts[block_mask])
