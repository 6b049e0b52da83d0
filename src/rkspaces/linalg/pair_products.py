"""Products with a matrix whose entries are weighted by differences between their row and their column."""

from collections.abc import Callable

import numpy as np

from ..records import Array


def multiply_by_difference_products(
    multiply_matrix: Callable[[Array], Array], left: Array, right: Array, columns: Array
) -> Array:
    """Return the (n, c, q) sums over j of S_ij (left_i - left_j) (right_i - right_j) columns_j.

    `left` and `right` are (n, q), `columns` is (n, c), and `multiply_matrix` applies S. Expanding the product gives
    all q sums from one call. It loses digits unless `left` and `right` are centered where S is not 0.
    """
    row_count, column_count = columns.shape
    factors = np.hstack([left * right, left, right, np.ones((row_count, 1))])[:, None]
    moments = multiply_matrix((columns[:, :, None] * factors).reshape(row_count, -1))
    moments = moments.reshape(row_count, column_count, -1)
    by_both, by_left, by_right = np.split(moments[:, :, :-1], 3, axis=2)
    left = left[:, None]
    right = right[:, None]
    return left * (right * moments[:, :, -1:] - by_right) - right * by_left + by_both
