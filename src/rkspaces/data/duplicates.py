"""Detection of equal rows, by sorting or by hashing."""

import numpy as np

from ..records import Array

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ divided by the golden ratio, the multiplier of Fibonacci hashing."""

HALF_WORD_BITS = np.uint64(32)


def sort_unique_rows(points: Array) -> tuple[Array, Array, Array]:
    """Return the stable lexicographic order of the rows, where each distinct row starts in it, and the inverse.

    `order[starts]` lists the first occurrence of each distinct row, and `inverse` maps each row into that list.
    """
    order = np.lexsort(points.T[::-1])
    sorted_points = points[order]
    start_mask = np.ones(len(points), bool)
    start_mask[1:] = (sorted_points[1:] != sorted_points[:-1]).any(axis=1)
    inverse = np.empty(len(points), np.intp)
    inverse[order] = np.cumsum(start_mask) - 1
    return order, np.flatnonzero(start_mask), inverse


def find_unique_rows(points: Array) -> tuple[Array, Array]:
    """Return the first occurrence of each distinct row, in order of appearance, and each row's index in that list."""
    order, starts, inverse = sort_unique_rows(points)
    first_occurrences = order[starts][inverse]
    unique_rows = np.flatnonzero(first_occurrences == np.arange(len(points)))
    return unique_rows, np.searchsorted(unique_rows, first_occurrences)


def hash_rows(points: Array) -> Array:
    """Return a uniformly distributed uint64 for each float64 row, which depends only on its values."""
    hashes = np.zeros(len(points), np.uint64)
    for column_bits in np.add(points, 0.0, order="C").view(np.uint64).T:  # adding 0 turns -0 into 0
        hashes += column_bits
        for _ in range(2):
            hashes = (hashes ^ (hashes >> HALF_WORD_BITS)) * HASH_MULTIPLIER
    return hashes


def _count_distinct_values(values: Array) -> int:
    ordered = np.sort(values)
    return len(values) - int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def has_distinct_rows(points: Array, min_count: int) -> bool:
    """Test whether at least `min_count` rows are distinct, several times faster than `find_unique_rows`.

    True is always correct. A collision of `hash_rows` can give False for distinct rows.
    """
    return _count_distinct_values(points[:, 0]) >= min_count or _count_distinct_values(hash_rows(points)) >= min_count
