"""The dense Cholesky factorization, with pivoting if the matrix is singular."""

from functools import cached_property

import numpy as np

from .._core.factor.schur import complete_cholesky
from .._resources import require_memory, split_range
from ..linalg.arrays import compute_equilibration_scale
from ..linalg.cholesky import (
    PIVOT_RTOL,
    compute_pivoted_cholesky,
    factorize_in_place,
    invert_cholesky,
    solve_lower,
    solve_lower_adjoint,
)
from ..records import Array, IllConditionedError
from .base import DIRECT_CAPABILITIES, Factorization, LinearSolution
from .system import System

COPY_ROW_COUNT = 128
"""A triangle is copied in strips of this many rows, which skips most of the unused half."""


class CholeskyFactorization(Factorization):
    """The factorization L L* on the observed entries or, if the matrix is singular, on those at `pivots`."""

    capabilities = DIRECT_CAPABILITIES

    def __init__(self, system: System, lower: Array, pivots: Array | None = None) -> None:
        self.system = system
        self.lower = lower
        self.pivots = pivots
        self.name = "cholesky" if pivots is None else "pivoted cholesky"

    def _substitute_forward(self, rhs: Array) -> Array:
        observed_rhs = self.system.gather_observed_entries(rhs)
        return solve_lower(self.lower, observed_rhs if self.pivots is None else observed_rhs[self.pivots])

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        solution = solve_lower_adjoint(self.lower, self._substitute_forward(rhs))
        if self.pivots is not None:
            padded = np.zeros((self.system.observed_count, solution.shape[1]), solution.dtype)
            padded[self.pivots] = solution
            solution = padded
        return LinearSolution(self.system.scatter_observed_entries(solution))

    def factor_quadratic_form(self, columns: Array, tolerance: float | None = None) -> tuple[Array, Array]:
        whitened = self._substitute_forward(columns.reshape(*self.system.shape, -1))
        return whitened, whitened

    def compute_log_determinant(self) -> float:
        return compute_cholesky_log_determinant(self.lower) if self.pivots is None else -np.inf

    @cached_property
    def _lower_inverse(self) -> Array:
        """An array that holds the lower triangle of P."""
        if self.pivots is not None:
            raise IllConditionedError("leave-one-out needs a Gram matrix that is not singular; raise reg")
        require_memory(2 * self.lower.nbytes, "leave-one-out", "hold out rows instead")
        return invert_cholesky(self.lower)

    def compute_inverse_blocks(self, rows: Array) -> Array:
        indices = self.system.locate_rows(rows)
        i = indices[:, :, None]
        j = indices[:, None, :]
        blocks = self._lower_inverse[np.maximum(i, j), np.minimum(i, j)]
        return self.system.mask_blocks(np.where(i < j, blocks.conj(), blocks), rows)

    def append_rows(self, system: System) -> Factorization | None:
        if self.pivots is not None or system.kernel.dtype != self.lower.dtype:
            return None
        previous_order = self.system.observed_count
        order = system.observed_count
        if order == previous_order:
            return CholeskyFactorization(system, self.lower)
        require_memory(self.lower.itemsize * order**2, "the updated factorization", "call fit on all the rows")
        lower = np.empty((order, order), self.lower.dtype)
        for rows in split_range(previous_order, COPY_ROW_COUNT):
            lower[rows, : rows.stop] = self.lower[rows, : rows.stop]
        lower[previous_order:] = system.compute_trailing_rows(len(self.system.X))
        failed_row = complete_cholesky(lower, previous_order)
        return CholeskyFactorization(system, lower) if failed_row < 0 else None


def compute_cholesky_log_determinant(lower: Array) -> float:
    """Return log det(L L*) for the lower triangle L of `lower`."""
    return 2 * float(np.log(lower.diagonal().real).sum())


def factorize_cholesky(system: System) -> CholeskyFactorization:
    """Factorize the matrix or, if it is singular in double precision, a maximal nonsingular principal submatrix."""
    matrix = system.compute_lower_triangle()
    if factorize_in_place(matrix, matrix.diagonal().real.copy()):
        return CholeskyFactorization(system, matrix)
    del matrix
    return _factorize_with_pivoting(system)


def _factorize_with_pivoting(system: System) -> CholeskyFactorization:
    """Drop the linearly dependent entries. The residual check of a fit tests whether their equations still hold."""
    matrix = system.compute_lower_triangle()
    if not np.isfinite(matrix.diagonal().real).all():
        raise IllConditionedError("the kernel's values overflow; scale the inputs or the kernel")
    scale = compute_equilibration_scale(matrix.diagonal())
    for row in range(len(matrix)):
        matrix[row, : row + 1] /= scale[row] * scale[: row + 1]
    pivoted = compute_pivoted_cholesky(matrix, PIVOT_RTOL)
    del matrix
    if not pivoted.rank:
        raise IllConditionedError("the kernel vanishes at the data")
    lower = pivoted.lower[: pivoted.rank] * scale[pivoted.pivots, None]
    return CholeskyFactorization(system, lower, pivoted.pivots)
