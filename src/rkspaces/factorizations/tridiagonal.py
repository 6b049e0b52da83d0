"""The factorization of a system in O(n), from the tridiagonal reduction of a proportional one."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ..linalg.arrays import compute_column_inner_products
from ..records import Array, IllConditionedError
from .base import DIRECT_CAPABILITIES, Factorization, LinearSolution
from .bordered import append_border
from .reductions import CacheEntry
from .system import System


class TridiagonalFactorization(Factorization):
    """N^1/2 Q (amplitude H + shift I) Q* N^1/2, where Q H Q* is the tridiagonal reduction of a cache `entry`."""

    name = "tridiagonal"
    capabilities = DIRECT_CAPABILITIES

    def __init__(self, system: System, entry: CacheEntry) -> None:
        self.system = system
        self._entry = entry
        self._reduction = entry.reductions.tridiagonal
        self._factor = self._reduction.factorize_shifted_matrix(entry.amplitude, entry.shift)
        self._cached_blocks: tuple[Array, Array] | None = None
        if self._factor.status:
            raise IllConditionedError("the Gram matrix is singular in double precision")

    @classmethod
    def _have_same_reduction(cls, factorizations: Sequence[Self]) -> bool:
        return all(factorization._reduction is factorizations[0]._reduction for factorization in factorizations)

    def _rotate_columns(self, observed_columns: Array) -> Array:
        """Return Q* N^-1/2 `observed_columns`."""
        return self._reduction.apply_basis(observed_columns * self._reduction.scale, adjoint=True)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        return self.solve_batch([self], [rhs], tolerance)[0]

    @classmethod
    def solve_batch(
        cls, factorizations: Sequence[Self], rhs_list: Sequence[Array], tolerance: float | None
    ) -> list[LinearSolution]:
        if not cls._have_same_reduction(factorizations):
            return super().solve_batch(factorizations, rhs_list, tolerance)
        first = factorizations[0]
        system = first.system
        boundaries = np.cumsum([rhs.shape[2] for rhs in rhs_list])[:-1]
        rotated = first._rotate_columns(np.hstack([system.gather_observed_entries(rhs) for rhs in rhs_list]))
        pairs = zip(factorizations, np.hsplit(rotated, boundaries))
        solved = np.hstack([factorization._factor.solve_system(columns) for factorization, columns in pairs])
        solution = first._reduction.apply_basis(solved, adjoint=False) * first._reduction.scale
        return [LinearSolution(system.scatter_observed_entries(columns)) for columns in np.hsplit(solution, boundaries)]

    def compute_log_determinant(self) -> float:
        return float(np.log(self._factor.pivots).sum() - 2 * np.log(self._reduction.scale).sum())

    def compute_inverse_blocks(self, rows: Array) -> Array:
        """Cache the last result, which each output with its own missing values requests from this shared base."""
        cached = self._cached_blocks
        if cached is None or cached[0] is not rows:
            reductions, amplitude, shift = self._entry
            reduction = self._reduction if self.system.kernel.is_real else reductions.eigen
            blocks = reduction.compute_inverse_blocks(self.system.locate_rows(rows), amplitude, np.array([shift]))
            cached = rows, self.system.mask_blocks(blocks[:, 0], rows)
            self._cached_blocks = cached
        return cached[1]

    def factor_quadratic_form(self, columns: Array, tolerance: float | None = None) -> tuple[Array, Array]:
        rotated = self._rotate_columns(columns[self.system.observed_indices])
        return rotated, self._factor.solve_system(rotated)

    @classmethod
    def compute_batch_schur_diagonals(cls, factorizations: Sequence[Self], Z: Array) -> list[Array]:
        if not cls._have_same_reduction(factorizations):
            return super().compute_batch_schur_diagonals(factorizations, Z)
        first = factorizations[0]
        reference = first._entry.reductions.system
        prior_variance = reference.compute_prior_variance(Z)
        diagonals = [factorization._entry.amplitude * prior_variance for factorization in factorizations]
        for rows in reference.split_queries(len(Z)):
            columns = reference.compute_gram(reference.X, Z[rows])[reference.observed_indices]
            rotated = np.asfortranarray(first._rotate_columns(columns))
            del columns
            for factorization, diagonal in zip(factorizations, diagonals):
                quadratic_forms = compute_column_inner_products(rotated, factorization._factor.solve_system(rotated))
                amplitude = factorization._entry.amplitude
                diagonal[rows] -= amplitude**2 * quadratic_forms.reshape(-1, reference.output_count)
        return diagonals

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)
