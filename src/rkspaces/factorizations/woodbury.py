"""Low-rank modifications of a factorization by Woodbury's identity: a finite-rank kernel, and missing values."""

from collections.abc import Sequence
from copy import replace
from typing import Self

import numpy as np

from .._resources import require_memory, split_range
from ..kernels.base import Kernel
from ..kernels.multipole import select_product_kernel
from ..linalg.arrays import EPS, compute_equilibration_scale
from ..linalg.blas import multiply_matrices
from ..records import Array, IllConditionedError
from .base import Factorization, LinearSolution, compute_schur_diagonals, intersect_capabilities, solve_systems
from .diagonal import DiagonalFactorization
from .system import System, compress_noise, compute_work_entry_count, fill_missing_values

NULL_SPACE_RTOL = 4 * EPS
"""Times the order: an eigenvalue of equilibrated feature weights below this fraction of the largest is zero."""


class WoodburyCorrection:
    """The term P U inv(C) U* P that Woodbury's identity subtracts from an inverse P.

    `solved_basis` is P U with shape (N, r), and the Hermitian `capacitance` C has shape (r, r). Both may have a
    leading batch axis. inv(C) = root diag(signs) root*, with the pseudoinverse if C is exactly singular.
    """

    def __init__(self, solved_basis: Array, capacitance: Array) -> None:
        self.solved_basis = solved_basis
        self._scale = compute_equilibration_scale(abs(capacitance.diagonal(axis1=-2, axis2=-1)))
        row_scale = self._scale[..., :, None]
        values, vectors = np.linalg.eigh(capacitance / (row_scale * self._scale[..., None, :]))
        self._magnitudes = abs(values)
        self.signs = np.sign(values)[..., None, :]
        self.root = vectors / row_scale / compute_equilibration_scale(self._magnitudes)[..., None, :]

    @property
    def is_singular(self) -> bool:
        """Whether C is singular in double precision."""
        magnitudes = self._magnitudes
        return bool(magnitudes.size and not magnitudes.min() > EPS * magnitudes.max())

    def compute_log_determinant(self) -> float:
        """Return log |det C|."""
        return float(np.log(self._magnitudes).sum() + 2 * np.log(self._scale).sum())

    def compute_parameters(self, projected_rhs: Array) -> Array:
        """Return the (r, k) coefficients inv(C) U* P B of the basis, for `projected_rhs` = U* P B."""
        rotated = _multiply_matrix_batches(self.root.conj().mT, projected_rhs)
        return _multiply_matrix_batches(self.root * self.signs, rotated)

    def correct_solution(self, base_solution: Array, parameters: Array) -> Array:
        """Return P B - P U `parameters`, for `base_solution` = P B."""
        return base_solution - _multiply_matrix_batches(self.solved_basis, parameters).reshape(base_solution.shape)

    def compute_blocks(self, indices: Array) -> Array:
        """Return the diagonal blocks of the term at (groups, s) `indices`, with shape (groups, s, s)."""
        rows = _multiply_matrix_batches(self.solved_basis[..., indices.ravel(), :], self.root)
        block_shape = (*rows.shape[:-2], *indices.shape, rows.shape[-1])
        signed_rows = (rows * self.signs).reshape(block_shape)
        return np.einsum("...ir,...jr->...ij", signed_rows, rows.conj().reshape(block_shape))


def _multiply_matrix_batches(a: Array, b: Array) -> Array:
    return multiply_matrices(a, b) if a.ndim == 2 else a @ b


def _flatten_entries(values: Array) -> Array:
    """Reshape (n, T, k) to (n T, k), also for k = 0."""
    row_count, output_count, column_count = values.shape
    return values.reshape(row_count * output_count, column_count)


class WoodburyFactorization(Factorization):
    """The matrix of `base` plus U diag(1 / S) U*, whose inverse is P - P U inv(S + U* P U) U* P.

    `solved_basis` is P U with shape (n, T, r), and `capacitance` is S + U* P U. An entry 0 of the diagonal S stands
    for an unpenalized parameter.
    """

    def __init__(self, base: Factorization, system: System, solved_basis: Array, capacitance: Array) -> None:
        self.base = base
        self.system = system
        self.name = base.name
        self.components = (base,)
        self.capabilities = intersect_capabilities(self.components)
        self.correction = WoodburyCorrection(_flatten_entries(solved_basis), capacitance)
        if self.correction.is_singular:
            raise IllConditionedError("the capacitance matrix of a low-rank update is singular in double precision")

    def evaluate_basis(self, Z: Array) -> Array:
        """Return the columns of U at m points `Z`, as an array that broadcasts to (m, T, r)."""
        return np.zeros(1)

    def compute_parameters(self, rhs: Array) -> Array:
        """Return the (r, k) coefficients of the columns of U in the fit of `rhs`."""
        projected_rhs = multiply_matrices(self.correction.solved_basis.conj().T, _flatten_entries(rhs))
        return self.correction.compute_parameters(projected_rhs)

    def _correct_solution(self, base_solution: LinearSolution, rhs: Array) -> LinearSolution:
        values = self.correction.correct_solution(base_solution.values, self.compute_parameters(rhs))
        return LinearSolution(values, base_solution.iteration_count)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        return self._correct_solution(self.base.solve_system(rhs, tolerance=tolerance), rhs)

    @classmethod
    def solve_batch(
        cls, factorizations: Sequence[Self], rhs_list: Sequence[Array], tolerance: float | None
    ) -> list[LinearSolution]:
        base_solutions = solve_systems([factorization.base for factorization in factorizations], rhs_list, tolerance)
        return list(map(cls._correct_solution, factorizations, base_solutions, rhs_list))

    def compute_log_determinant(self) -> float:
        return self.base.compute_log_determinant() + self.correction.compute_log_determinant()

    def compute_inverse_blocks(self, rows: Array) -> Array:
        indices = self.system.expand_rows(rows)
        blocks = self.base.compute_inverse_blocks(rows) - self.correction.compute_blocks(indices)
        return self.system.mask_blocks(blocks, rows)

    def _compute_schur_root(self, Z: Array) -> Array:
        """Return the (m T, r) matrix H for which the Schur complement is that of `base` plus H diag(signs) H*."""
        base_system = self.base.system
        solved_basis = self.correction.solved_basis.reshape(*base_system.shape, len(self.correction.root))
        kernel = select_product_kernel(base_system.kernel, Z, base_system.X)
        residual = self.evaluate_basis(Z) - kernel.apply_gram(Z, base_system.X, solved_basis)
        return multiply_matrices(_flatten_entries(residual), self.correction.root)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        return self.compute_batch_schur_diagonals([self], Z)[0]

    @classmethod
    def compute_batch_schur_diagonals(cls, factorizations: Sequence[Self], Z: Array) -> list[Array]:
        diagonals = compute_schur_diagonals([factorization.base for factorization in factorizations], Z)
        for factorization, diagonal in zip(factorizations, diagonals):
            correction = factorization.correction
            output_count = factorization.system.output_count
            entries_per_point = max(output_count * len(correction.root), 1)
            for rows in split_range(len(Z), compute_work_entry_count() // entries_per_point):
                squares = abs(factorization._compute_schur_root(Z[rows])) ** 2
                diagonal[rows] += (squares * correction.signs).sum(axis=1).reshape(-1, output_count)
        return diagonals

    def compute_schur_complement(self, Z: Array) -> Array:
        root = self._compute_schur_root(Z)
        return self.base.compute_schur_complement(Z) + multiply_matrices(root * self.correction.signs, root.conj().T)


class FiniteRankFactorization(WoodburyFactorization):
    """The factorization for `kernel`, which is that of `base` plus a `difference` of finite rank r and any sign.

    It costs r solves with `base`.
    """

    def __init__(self, base: Factorization, kernel: Kernel, difference: Kernel) -> None:
        system = base.system
        self._difference = difference
        self._feature_root, signs = _compute_signed_root(self._compute_features(system.X[:1])[1])
        self._copy_count = system.output_count // difference.get_block_size(system.X.shape[1])
        signs = np.tile(signs, self._copy_count)
        byte_count = 3 * difference.dtype.itemsize * system.entry_count * len(signs)
        require_memory(byte_count, f"an update of rank {len(signs):,}", "call fit with the new kernel")
        basis = self.evaluate_basis(system.X)
        solved_basis = base.solve_system(basis).values
        inner_products = multiply_matrices(_flatten_entries(basis).conj().T, _flatten_entries(solved_basis))
        super().__init__(base, replace(system, kernel=kernel), solved_basis, np.diag(signs) + inner_products)
        self.name = "finite rank" if isinstance(base, DiagonalFactorization) else f"{base.name} + finite rank"

    def _compute_features(self, Z: Array) -> tuple[Array, Array]:
        features = self._difference.features(Z)
        if features is None:
            raise ValueError(f"{self._difference!r} is not known to have finite rank")
        return features

    def evaluate_basis(self, Z: Array) -> Array:
        basis = multiply_matrices(self._compute_features(Z)[0], self._feature_root)
        basis = basis.reshape(len(Z), -1, self._feature_root.shape[1])
        return basis if self._copy_count == 1 else np.kron(np.eye(self._copy_count)[None], basis)

    def append_rows(self, system: System) -> Factorization | None:
        base = self.base.append_rows(replace(system, kernel=self.base.system.kernel))
        return None if base is None else FiniteRankFactorization(base, system.kernel, self._difference)


def _compute_signed_root(weights: Array) -> tuple[Array, Array]:
    """Return R of full column rank and signs with `weights` = R diag(signs) R*, preserving small weights."""
    scale = compute_equilibration_scale(abs(weights).max(axis=1))
    values, vectors = np.linalg.eigh(weights / np.outer(scale, scale))
    nonzero_mask = abs(values) > NULL_SPACE_RTOL * len(values) * abs(values).max()
    values = values[nonzero_mask]
    return scale[:, None] * vectors[:, nonzero_mask] * np.sqrt(abs(values)), np.sign(values)


class MissingValueFactorization(WoodburyFactorization):
    """The factorization of `system`, which lacks some entries of `base`: each gets an unpenalized parameter."""

    def __init__(self, base: Factorization, system: System) -> None:
        missing_indices = np.flatnonzero(base.system.observed_mask & ~system.observed_mask)
        basis = np.zeros((*system.shape, len(missing_indices)))
        _flatten_entries(basis)[missing_indices, np.arange(len(missing_indices))] = 1
        solved_basis = np.ascontiguousarray(base.solve_system(basis).values)
        super().__init__(base, system, solved_basis, _flatten_entries(solved_basis)[missing_indices])
        self.name = f"{base.name} + gaps"

    def _correct_solution(self, base_solution: LinearSolution, rhs: Array) -> LinearSolution:
        values, iteration_count = super()._correct_solution(base_solution, rhs)
        return LinearSolution(values * self.system.observed_mask[:, :, None], iteration_count)

    def append_rows(self, system: System) -> Factorization | None:
        base_system = self.base.system
        new_noise = fill_missing_values(system).entry_noise[len(base_system.X) :]
        noise = compress_noise(np.concatenate([base_system.entry_noise, new_noise]))
        base = self.base.append_rows(replace(system, noise=noise))
        return None if base is None else MissingValueFactorization(base, system)
