"""Appends rows to any factorization through the Schur complement of the bordered matrix."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from .._core.factor.schur import complete_cholesky
from .._resources import require_memory
from ..linalg.blas import multiply_matrices
from ..linalg.cholesky import solve_lower, solve_lower_adjoint
from ..records import Array
from .base import Factorization, LinearSolution, compute_schur_diagonals, intersect_capabilities, solve_systems
from .cholesky import compute_cholesky_log_determinant
from .system import System


class BorderedFactorization(Factorization):
    """The matrix [[A, C], [C*, D]], from a `base` factorization of A.

    `solved_border` is inv(A) C, with zero rows at the missing values, and `lower` is the Cholesky factor of
    D - C* inv(A) C. `append_count` is the number of calls that added the border.
    """

    def __init__(
        self, base: Factorization, system: System, solved_border: Array, lower: Array, append_count: int
    ) -> None:
        self.base = base
        self.system = system
        self.solved_border = solved_border
        self.lower = lower
        self.append_count = append_count
        self.name = f"{base.name} + new rows"
        self.components = (base,)
        self.capabilities = intersect_capabilities(self.components)
        self._border_indices = np.flatnonzero(system.observed_mask)[base.system.observed_count :]

    def _eliminate_base(self, columns: Array) -> Array:
        """Return inv(lower) (B2 - C* inv(A) B1), where [B1; B2] = `columns` has shape (n T, k)."""
        base_columns = columns[: len(self.solved_border)]
        reduced = columns[self._border_indices] - multiply_matrices(self.solved_border.conj().T, base_columns)
        return solve_lower(self.lower, reduced)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        return self.solve_batch([self], [rhs], tolerance)[0]

    @classmethod
    def solve_batch(
        cls, factorizations: Sequence[Self], rhs_list: Sequence[Array], tolerance: float | None
    ) -> list[LinearSolution]:
        bases = [factorization.base for factorization in factorizations]
        base_rhs_list = [rhs[: len(base.system.X)] for base, rhs in zip(bases, rhs_list)]
        base_solutions = solve_systems(bases, base_rhs_list, tolerance)
        return list(map(cls._extend_solution, factorizations, base_solutions, rhs_list))

    def _extend_solution(self, base_solution: LinearSolution, rhs: Array) -> LinearSolution:
        columns = rhs.reshape(-1, rhs.shape[2])
        base_entry_count = len(self.solved_border)
        border_values = solve_lower_adjoint(self.lower, self._eliminate_base(columns))
        values = np.zeros(columns.shape, border_values.dtype)
        values[:base_entry_count] = base_solution.values.reshape(base_entry_count, -1)
        values[:base_entry_count] -= multiply_matrices(self.solved_border, border_values)
        values[self._border_indices] = border_values
        return LinearSolution(values.reshape(rhs.shape), base_solution.iteration_count)

    def compute_log_determinant(self) -> float:
        return self.base.compute_log_determinant() + compute_cholesky_log_determinant(self.lower)

    def factor_quadratic_form(self, columns: Array, tolerance: float | None = None) -> tuple[Array, Array]:
        left, right = self.base.factor_quadratic_form(columns[: len(self.solved_border)], tolerance)
        border_rows = self._eliminate_base(columns)
        return np.vstack([left, border_rows]), np.vstack([right, border_rows])

    def compute_schur_diagonal(self, Z: Array) -> Array:
        return self.compute_batch_schur_diagonals([self], Z)[0]

    @classmethod
    def compute_batch_schur_diagonals(cls, factorizations: Sequence[Self], Z: Array) -> list[Array]:
        diagonals = compute_schur_diagonals([factorization.base for factorization in factorizations], Z)
        for factorization, diagonal in zip(factorizations, diagonals):
            system = factorization.system
            for rows in system.split_queries(len(Z)):
                border_rows = factorization._eliminate_base(system.compute_gram(system.X, Z[rows]))
                diagonal[rows] -= (abs(border_rows) ** 2).sum(axis=0).reshape(-1, system.output_count)
        return diagonals

    def compute_inverse_blocks(self, rows: Array) -> Array:
        system = self.system
        border_order = len(self.lower)
        # P = diag(inv(A), 0) + E inv(lower lower*) E*, with E = [-inv(A) C; I].
        elimination = np.zeros((system.entry_count, border_order), self.solved_border.dtype)
        elimination[: len(self.solved_border)] = -self.solved_border
        elimination[self._border_indices] = np.eye(border_order)
        whitened = solve_lower(self.lower, elimination.conj().T).T.reshape(*system.shape, -1)
        whitened_blocks = whitened[rows].reshape(len(rows), -1, border_order)
        base_row_mask = rows < len(self.base.system.X)
        base_entry_mask = base_row_mask.repeat(system.output_count, axis=1)
        base_blocks = self.base.compute_inverse_blocks(np.where(base_row_mask, rows, 0))
        base_blocks = base_blocks * (base_entry_mask[:, :, None] & base_entry_mask[:, None, :])
        return base_blocks + np.einsum("gir,gjr->gij", whitened_blocks.conj(), whitened_blocks)

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)


def append_border(factorization: Factorization, system: System) -> BorderedFactorization | None:
    """Factorize `system`, which has further rows, with one solve for each new observation.

    Return None if there is no new observation, or if the extended matrix is not positive definite.
    """
    previous = factorization if isinstance(factorization, BorderedFactorization) else None
    base = factorization if previous is None else previous.base
    base_order = base.system.observed_count
    border_order = system.observed_count - base_order
    previous_border_order = factorization.system.observed_count - base_order
    if border_order == previous_border_order or system.kernel.dtype != base.system.kernel.dtype:
        return None
    byte_count = 4 * system.kernel.dtype.itemsize * base_order * border_order
    require_memory(byte_count, "the updated factorization", "call fit on all the rows")
    new_rows = system.compute_trailing_rows(len(factorization.system.X))
    border = base.system.scatter_observed_entries(np.ascontiguousarray(new_rows[:, :base_order].conj().T))
    solved_border = base.solve_system(border).values.reshape(-1, len(new_rows))
    lower = np.zeros((border_order, border_order), solved_border.dtype)
    append_count = 1
    if previous is not None:
        solved_border = np.hstack([previous.solved_border, solved_border])
        lower[:previous_border_order, :previous_border_order] = previous.lower
        append_count += previous.append_count
    eliminated = multiply_matrices(border.reshape(-1, len(new_rows)).conj().T, solved_border)
    lower[previous_border_order:] = new_rows[:, base_order:] - eliminated
    if complete_cholesky(lower, previous_border_order) >= 0:
        return None
    return BorderedFactorization(base, system, solved_border, lower, append_count)
