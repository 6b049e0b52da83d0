"""Factorizations of K(X, X) + shift I that are updated as points are appended and removed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from .._core.factor import schur
from .._resources import require_memory, split_range
from ..kernels.base import Kernel
from ..linalg.arrays import EPS
from ..linalg.blas import multiply_matrices
from ..linalg.decompositions import compute_qr
from ..records import Array

SINGULARITY_RTOL = 32 * EPS
"""A pivot below this fraction of the terms that were summed to give it is rounding error."""

TINY = np.finfo(float).tiny

MIN_ROW_GROWTH = 64
"""A buffer grows by half of its order, plus this many rows."""

ROW_ALIGNMENT = 16
"""The row length of a buffer is an odd multiple of half this value, so that rows map to different cache sets."""

COPY_ROW_COUNT = 64
"""A triangle is copied in strips of this many rows, which skips most of the unused half."""

UPDATES_PER_REFACTORIZATION = 1 / 8
MAX_ACCUMULATED_UPDATES = 1 / 2
MIN_UPDATE_COUNT = 8
"""Relative to the order: the row updates that cost as much as a QR factorization, and those after which rounding
errors require one. Both limits are raised by the third value."""


class UpdatableFactorization(ABC):
    """A factorization of the matrix of this `order`, which has `width` rows for each point.

    An update that would make the matrix singular returns the index of a dependent row, and changes nothing.
    """

    def __init__(self, kernel: Kernel, dimension: int, shift: float, tol: float) -> None:
        self.kernel = kernel
        self.width = kernel.get_block_size(dimension)
        self.dtype = kernel.dtype
        self.shift = shift
        self.tol = tol
        self.order = 0

    @abstractmethod
    def append_points(self, points: Array, count: int) -> int | None:
        """Append the last `count` of `points`. A dependent row is counted from the first new one."""

    @abstractmethod
    def remove_rows(self, rows: Sequence[int], points: Array) -> int | None:
        """Delete the ascending `rows`; `points` are those that remain."""

    @abstractmethod
    def refactorize_points(self, points: Array) -> None:
        """Factorize from scratch the matrix of `points`, which were accepted before."""

    @abstractmethod
    def solve_system(self, rhs: Array) -> Array:
        """Return the solution for `rhs`, which has the kernel's dtype and C order, and may be overwritten."""

    @abstractmethod
    def compute_signed_log_determinant(self) -> tuple[complex, float]:
        """Return the sign or phase of the determinant, and the logarithm of its magnitude."""

    def compute_inverse(self) -> Array:
        """Return the inverse as a dense matrix."""
        return self.solve_system(np.eye(self.order, dtype=self.dtype))

    def _compute_trailing_rows(self, new_points: Array, points: Array) -> Array:
        """Return the rows of the matrix of `points` for `new_points`, which are the last of them."""
        rows = self.kernel.compute_gram(new_points, points)
        np.einsum("ii->i", rows[:, rows.shape[1] - len(rows) :])[...] += self.shift
        return rows

    def _compute_capacity(self, order: int, matrix_count: int) -> int:
        """Return the order of a new buffer, or raise `MemoryError` if `matrix_count` of them exceed the limit."""
        min_capacity = order + order // 2 + MIN_ROW_GROWTH
        capacity = min_capacity // ROW_ALIGNMENT * ROW_ALIGNMENT + ROW_ALIGNMENT // 2
        byte_count = matrix_count * self.dtype.itemsize * capacity**2
        require_memory(byte_count, f"the factor of a Gram matrix of order {order:,}", "keep fewer points")
        return capacity


class UpdatableCholesky(UpdatableFactorization):
    """For a positive definite kernel. A row is rotated only when an earlier one is removed, so errors stay small."""

    _lower: Array = np.empty((0, 0))

    def append_points(self, points: Array, count: int) -> int | None:
        previous_order = self.order
        order = len(points) * self.width
        if order > len(self._lower):
            capacity = self._compute_capacity(order, 1)
            lower = np.empty((capacity, capacity), self.dtype)
            for rows in split_range(previous_order, COPY_ROW_COUNT):
                lower[rows, : rows.stop] = self._lower[rows, : rows.stop]
            self._lower = lower
        new_rows = self._lower[previous_order:order, :order]
        atom = self.kernel.summands[0].atom
        if count == 1 and atom is self.kernel:  # avoids the call overhead of the general Gram matrix
            new_rows[:] = atom.tile(points[-1:], points)
        else:
            self.kernel.compute_gram(points[-count:], points, out=new_rows)
        if self.shift:
            np.einsum("ii->i", new_rows[:, previous_order:])[...] += self.shift
        dependent_row = schur.complete_cholesky(self._lower[:order], previous_order, self.tol, True)
        if dependent_row >= 0:
            return dependent_row
        self.order = order
        return None

    def remove_rows(self, rows: Sequence[int], points: Array) -> int | None:
        for row in reversed(rows):
            schur.shrink_cholesky(self._lower[: self.order], row)
            self.order -= 1
        return None

    def refactorize_points(self, points: Array) -> None:
        self.order = len(points) * self.width
        if self.order:
            self._lower[: self.order, : self.order] = self._compute_trailing_rows(points, points)
            schur.complete_cholesky(self._lower[: self.order], 0)

    def solve_system(self, rhs: Array) -> Array:
        schur.solve_cholesky(self._lower[: self.order], rhs)
        return rhs

    def compute_inverse(self) -> Array:
        inverse = np.empty((self.order, self.order), self.dtype)
        schur.invert_cholesky(self._lower[: self.order], inverse)
        return inverse

    def compute_signed_log_determinant(self) -> tuple[complex, float]:
        return 1.0, schur.compute_log_determinant(self._lower[: self.order])


class UpdatableQR(UpdatableFactorization):
    """For any kernel: U A = R with a unitary U. Rounding errors accumulate in U, so it is recomputed periodically."""

    _factors: Array = np.empty((2, 0, 0))
    _unitary_determinant: complex = 1.0
    _update_count = 0

    def append_points(self, points: Array, count: int) -> int | None:
        previous_order = self.order
        order = len(points) * self.width
        if order > self._factors.shape[1]:
            capacity = self._compute_capacity(order, 4)  # U, R, and the two arrays of a refactorization
            factors = np.empty((2, capacity, capacity), self.dtype)
            factors[:, :previous_order, :previous_order] = self._factors[:, :previous_order, :previous_order]
            self._factors = factors
        new_points = points[-count:]
        rows = self._compute_trailing_rows(new_points, points)
        columns = self.kernel.compute_gram(points, new_points)
        corner = rows[:, previous_order:]
        columns[previous_order:] = corner
        complement, magnitudes = self._compute_schur_complement(
            rows[:, :previous_order], columns[:previous_order], corner
        )
        dependent_row = _find_dependent_column(complement, magnitudes + self.tol / SINGULARITY_RTOL * abs(corner))
        if dependent_row is not None:
            return dependent_row
        if self._should_refactorize(len(rows)):
            self.refactorize_points(points)
            return None
        self._update_count += len(rows)
        for offset, row in enumerate(rows):
            end = previous_order + offset + 1
            U, R = self._factors[:, :end]
            schur.extend_qr(U, R, columns[:end, offset].copy(), row)
        self.order = order
        return None

    def _compute_schur_complement(self, rows: Array, columns: Array, corner: Array) -> tuple[Array, Array]:
        """Return `corner` - `rows` inv(A) `columns`, and the magnitude that each entry's rounding error scales with."""
        if not self.order:
            return corner, abs(corner)
        solved_columns = self.solve_system(columns)
        solved_rows = rows.copy()
        R = self._factors[1, : self.order]
        schur.divide_by_triangle(R, solved_rows)
        norm_products = np.outer(np.linalg.norm(solved_rows, axis=1), np.linalg.norm(solved_columns, axis=0))
        solve_magnitudes = norm_products * abs(R.diagonal()).max()
        magnitudes = abs(corner) + multiply_matrices(abs(rows), abs(solved_columns)) + solve_magnitudes
        return corner - multiply_matrices(rows, solved_columns), magnitudes

    def remove_rows(self, rows: Sequence[int], points: Array) -> int | None:
        """Refuse if the block of the inverse on `rows` is singular, since then the remaining matrix is too."""
        if len(points):
            unit_vectors = np.zeros((self.order, len(rows)), self.dtype)
            unit_vectors[rows, np.arange(len(rows))] = 1
            inverse_columns = self.solve_system(unit_vectors)
            magnitudes = np.broadcast_to(np.linalg.norm(inverse_columns, axis=0), (len(rows), len(rows)))
            dependent_column = _find_dependent_column(inverse_columns[rows], magnitudes)
            if dependent_column is not None:
                return rows[dependent_column]
        if not len(points) or self._should_refactorize(len(rows)):
            self.refactorize_points(points)
            return None
        self._update_count += len(rows)
        for row in reversed(rows):
            U, R = self._factors[:, : self.order]
            self._unitary_determinant /= schur.shrink_qr(U, R, row)
            self.order -= 1
        return None

    def _should_refactorize(self, row_count: int) -> bool:
        """Return whether updating `row_count` rows is slower than refactorizing, or accumulates too much error."""
        if row_count > UPDATES_PER_REFACTORIZATION * self.order + MIN_UPDATE_COUNT:
            return True
        return self._update_count + row_count > MAX_ACCUMULATED_UPDATES * self.order + MIN_UPDATE_COUNT

    def refactorize_points(self, points: Array) -> None:
        order = len(points) * self.width
        determinant = 1.0
        if order:
            Q, R = compute_qr(self._compute_trailing_rows(points, points), overwrite_a=True)
            self._factors[0, :order, :order] = Q.conj().T
            self._factors[1, :order, :order] = R
            determinant = np.linalg.slogdet(Q).sign.conjugate()
        self.order = order
        self._unitary_determinant = determinant
        self._update_count = 0

    def solve_system(self, rhs: Array) -> Array:
        U, R = self._factors[:, : self.order]
        solution = np.empty_like(rhs)
        schur.solve_qr(U, R, rhs, solution)
        return solution

    def compute_signed_log_determinant(self) -> tuple[complex, float]:
        diagonal = self._factors[1].diagonal()[: self.order]
        phase = np.prod(diagonal / abs(diagonal)) / self._unitary_determinant
        return phase / abs(phase), float(np.log(abs(diagonal)).sum())


def _find_dependent_column(block: Array, magnitudes: Array) -> int | None:
    """Return a linearly dependent column of `block`, whose entries have rounding errors relative to `magnitudes`."""
    finite_mask = np.isfinite(block)
    if not finite_mask.all():
        return int(np.argmin(finite_mask.all(axis=0)))
    row_scale = np.maximum(magnitudes.max(axis=1, keepdims=True), TINY)
    column_scale = np.maximum((magnitudes / row_scale).max(axis=0), TINY)
    scaled = block / row_scale / column_scale
    if len(block) == 1:
        return None if abs(scaled.item()) > SINGULARITY_RTOL else 0
    R, pivots = compute_qr(scaled, mode="r", pivoting=True)
    min_pivot = SINGULARITY_RTOL * max(abs(R[0, 0]), 1)
    if abs(R[-1, -1]) > min_pivot:
        return None
    dependent_mask = abs(compute_qr(scaled, mode="r")[0].diagonal()) <= min_pivot
    return int(np.argmax(dependent_mask) if dependent_mask.any() else pivots[-1])


def is_invertible(matrix: Array) -> bool:
    """Return whether `matrix` has full rank after its rows and columns are equilibrated."""
    for axis in 0, 1:
        matrix = matrix / np.sqrt(np.maximum(abs(matrix).max(axis=axis, keepdims=True), TINY))
    for axis in 0, 1:
        matrix = matrix / np.maximum(abs(matrix).max(axis=axis, keepdims=True), TINY)
    return bool(np.linalg.matrix_rank(matrix) == len(matrix))
