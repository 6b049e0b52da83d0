"""Rows that repeat an input, and sums over them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..records import Array
from .duplicates import has_distinct_rows, sort_unique_rows

MIN_ROW_COUNT = 200
MIN_MEAN_REPLICATE_COUNT = 2
"""With fewer rows, or fewer rows for each distinct input, merging costs about as much as it saves."""


class Replicates(NamedTuple):
    """The m distinct `points` of n rows, followed by the result of `sort_unique_rows`."""

    points: Array
    order: Array
    starts: Array
    inverse: Array

    def reduce_rows(self, values: Array, operation: np.ufunc = np.add) -> Array:
        """Reduce the (n, ...) `values` over the rows of each point, giving shape (m, ...)."""
        return operation.reduceat(values[self.order], self.starts)


def multiply_at_points(
    multiply: Callable[[Array, Array], Array], X: Array, coef: Array, replicates: Replicates | None
) -> Array:
    """Return `multiply(X, coef)`, a Gram matrix on `X` times `coef`, from the distinct points of `replicates`."""
    if replicates is None:
        return multiply(X, coef)
    return multiply(replicates.points, replicates.reduce_rows(coef))[replicates.inverse]


def find_replicates(X: Array) -> Replicates | None:
    """Return the replicates among the rows of `X` in O(n log n), or None if there are too few to merge."""
    max_point_count = len(X) // MIN_MEAN_REPLICATE_COUNT
    if len(X) < MIN_ROW_COUNT or has_distinct_rows(X, max_point_count + 1):
        return None
    return find_all_replicates(X)


def find_all_replicates(X: Array) -> Replicates | None:
    """Return the replicates among the rows of `X` however few they are, or None if all rows are distinct."""
    order, starts, inverse = sort_unique_rows(X)
    return Replicates(X[order[starts]], order, starts, inverse) if len(starts) < len(X) else None
