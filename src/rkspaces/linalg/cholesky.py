"""Plain and pivoted Cholesky factorizations, and triangular solves with lower factors in C order."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..records import Array
from .arrays import EPS, merge_complex_columns, split_complex_columns
from .blas import get_routine

PIVOT_RTOL = 4 * EPS
"""A pivot below this fraction of its diagonal entry is rounding error."""

MIN_TRSM_COLUMN_COUNT = 32
"""From this number of right-hand sides, solving from the right is faster because it avoids a transposed copy."""

compute_cholesky = partial(scipy.linalg.cholesky, lower=True, check_finite=False)
"""Return the lower factor of a positive definite matrix, or raise `LinAlgError`."""


class PivotedCholesky(NamedTuple):
    """`matrix[order][:, order]` equals `lower @ lower.conj().T` within the tolerance; `lower` is (n, rank)."""

    lower: Array
    order: Array

    @property
    def rank(self) -> int:
        return int(self.lower.shape[1])

    @property
    def pivots(self) -> Array:
        """The indices of the linearly independent rows, in the order of elimination."""
        return self.order[: self.rank]


def factorize_in_place(matrix: Array, diagonal: Array) -> bool:
    """Overwrite the lower triangle of a C-order `matrix` by its Cholesky factor.

    Return False if a pivot is below `PIVOT_RTOL` times its entry of `diagonal`.
    """
    status = get_routine("potrf", matrix)(matrix.T, overwrite_a=True, clean=False)[1]
    return not status and bool((matrix.diagonal().real ** 2 > PIVOT_RTOL * diagonal).all())


def compute_pivoted_cholesky(matrix: Array, tolerance: float | None = None) -> PivotedCholesky:
    """Factorize a semidefinite `matrix` from its lower triangle, until no pivot exceeds `tolerance`.

    A C-order `matrix` is overwritten. The default `tolerance` is n * EPS / 2 times the largest diagonal entry.
    """
    if not len(matrix) or matrix.diagonal().real.max() <= (tolerance or 0):  # LAPACK does not test the first pivot
        return PivotedCholesky(np.zeros((len(matrix), 0), matrix.dtype), np.arange(len(matrix)))
    lapack_tolerance = -1.0 if tolerance is None else tolerance
    upper, order, rank, _ = get_routine("pstrf", matrix)(matrix.T, tol=lapack_tolerance, overwrite_a=True)
    return PivotedCholesky(np.tril(upper.T[:, :rank]), order.astype(np.intp) - 1)


def solve_lower(lower: Array, rhs: Array) -> Array:
    """Return inv(L) @ `rhs` for the lower triangle L of `lower`, and a two-dimensional `rhs`."""
    if not rhs.size:
        return np.zeros(rhs.shape, np.result_type(lower, rhs))
    is_real = rhs.dtype == lower.dtype == float
    if is_real and rhs.shape[1] >= MIN_TRSM_COLUMN_COUNT and rhs.flags.c_contiguous:
        return get_routine("trsm", lower)(1, lower.T, rhs.T, side=1).T
    solution = get_routine("trtrs", lower)(lower.T, split_complex_columns(rhs, lower), trans=1)[0]
    return merge_complex_columns(solution, rhs)


def solve_lower_adjoint(lower: Array, rhs: Array) -> Array:
    """Return inv(L*) @ `rhs` for the lower triangle L of `lower`, and a two-dimensional `rhs`."""
    if not rhs.size:
        return np.zeros(rhs.shape, np.result_type(lower, rhs))
    solution = get_routine("trtrs", lower)(lower.T, split_complex_columns(rhs, lower).conj())[0]
    return merge_complex_columns(solution.conj(), rhs)


def solve_cholesky(lower: Array, rhs: Array) -> Array:
    """Return inv(L L*) @ `rhs` for the lower triangle L of `lower`, in either memory order."""
    if lower.flags.c_contiguous:  # the transpose is an upper factor of the conjugate matrix, and needs no copy
        return scipy.linalg.cho_solve((lower.T, False), rhs.conj(), check_finite=False).conj()
    return scipy.linalg.cho_solve((lower, True), rhs, check_finite=False)


def invert_cholesky(lower: Array, *, overwrite: bool = False) -> Array:
    """Return a matrix whose lower triangle is that of inv(L L*), for the lower triangle L of `lower`."""
    return get_routine("potri", lower)(lower.T, overwrite_c=overwrite)[0].T
