"""The factorization of a ridge system in one input by a Kalman filter, in linear time and memory."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .._resources import require_memory, split_range
from ..kernels.base import Term
from ..kernels.sweeps import compute_sort_order, permute_rows, unpermute_rows
from ..records import Array
from ..statespace.gradient import compute_term_gradients
from ..statespace.kalman import SEGMENT_ENTRY_COUNT, KalmanSmoother
from ..statespace.model import build_components, is_series
from .base import DIRECT_CAPABILITIES, Capability, Factorization, LinearSolution
from .gradient import KernelGradient, TermGradient
from .system import System

MAX_VARIANCE_RATIO = 1e3
"""The smoother loses twice the digits by which later observations reduce a predicted variance, as at the start of a
series or after a long interval without data. Above this ratio, the filter also runs in reverse."""

MAX_UNCHECKED_SIGNAL_TO_NOISE = 1e6
"""The relative residual is about EPS sqrt(n) K(x, x) / noise. Up to this multiple of EPS it is not checked."""

MIN_QUERY_BLOCK_SIZE = 1 << 14
"""Query points are merged into the series in blocks of n, or of this many if n is smaller."""

UNIT_VECTOR_BLOCK_SIZE = 64
"""The number of columns of the inverse that are computed in one solve."""


class SeriesFactorization(Factorization):
    """A Kalman filter and smoother, for a system that satisfies `is_series`. The rows may be in any order.

    A complex kernel is filtered as a real one with 2 T outputs. With `is_differentiable`, equal atoms of the kernel
    keep separate states, which gives the capability GRADIENT.
    """

    name = "series"
    capabilities = DIRECT_CAPABILITIES - {Capability.APPEND_ROWS}

    def __init__(
        self, system: System, *, is_differentiable: bool = False, segment_entry_count: int = SEGMENT_ENTRY_COUNT
    ) -> None:
        self.system = system
        self._terms: Sequence[Term] = system.kernel.terms
        if is_differentiable:
            self._terms = system.kernel.summands
            self.capabilities = self.capabilities | {Capability.GRADIENT}
        self._segment_entry_count = segment_entry_count
        self._is_complex = not system.kernel.is_real
        self._parts_per_output = 2 if self._is_complex else 1
        self._permutation = compute_sort_order(system.X[:, 0])
        self._x = permute_rows(system.X[:, 0], self._permutation)
        self._noise = permute_rows(system.noise, self._permutation)
        self._smoother = self._build_smoother(self._x, self._noise)
        n = len(self._x)
        signal = np.sqrt(n) * system.compute_prior_variance(self._x[[0, n // 2, -1], None]).max()
        self.needs_residual_check = bool(signal > MAX_UNCHECKED_SIGNAL_TO_NOISE * self._noise.min())

    def _build_smoother(self, x: Array, noise: Array, reverse: bool = False) -> KalmanSmoother:
        """Filter the ascending points `x`, which are the negated inputs if `reverse`."""
        output_count = self.system.output_count
        interval = (-x[-1], -x[0]) if reverse else (x[0], x[-1])
        components = build_components(self._terms, output_count, self._is_complex, *interval)
        if reverse:
            components = [component.reverse_time(x[-1] - x[0]) for component in components]
        if self._is_complex and noise.shape[1] > 1:
            noise = noise.repeat(2, axis=1)
        noise = np.broadcast_to(noise, (len(x), output_count * self._parts_per_output))
        return KalmanSmoother(components, x, noise, self._segment_entry_count)

    def _convert_rhs(self, rhs: Array) -> Array:
        """Return the (n, T, k) `rhs` sorted, real and in C order."""
        rhs = permute_rows(rhs, self._permutation)
        if self._is_complex:
            return np.ascontiguousarray(np.stack([rhs.real, rhs.imag], axis=2)).reshape(len(rhs), -1, rhs.shape[2])
        return np.ascontiguousarray(rhs).view(float)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        if not rhs.size:
            return LinearSolution(np.zeros(rhs.shape, np.result_type(rhs, self.system.kernel.dtype)))
        solution = unpermute_rows(self._smoother.solve_system(self._convert_rhs(rhs)), self._permutation)
        if self._is_complex:
            solution = solution[:, ::2] + 1j * solution[:, 1::2]
        elif rhs.dtype.kind == "c":
            solution = solution.view(complex)
        return LinearSolution(solution)

    def compute_log_determinant(self) -> float:
        return self._smoother.compute_log_determinant() / self._parts_per_output

    @cached_property
    def _row_ranks(self) -> Array:
        return rank_rows(self._permutation, len(self._x))

    def compute_inverse_blocks(self, rows: Array) -> Array:
        """Take linear time if each group is contiguous in sorted order, and otherwise one solve for each entry."""
        ranks = self._row_ranks[rows]
        group_size = rows.shape[1]
        byte_count = 3 * 8 * rows.size * group_size * self._smoother.output_count**2
        require_memory(byte_count, f"leaving out groups of {group_size:,} rows", "fit without each group in turn")
        if not are_groups_contiguous(ranks):
            return self._solve_for_inverse_blocks(rows)
        starts = ranks.min(axis=1)
        blocks = self._smoother.compute_inverse_blocks(starts, group_size)
        if self._is_complex:
            blocks = _merge_complex_matrix(blocks)
        if group_size == 1:
            return blocks
        indices = self.system.expand_rows(ranks - starts[:, None])
        return blocks[np.arange(len(rows))[:, None, None], indices[:, :, None], indices[:, None, :]]

    def _solve_for_inverse_blocks(self, rows: Array) -> Array:
        system = self.system
        indices = system.expand_rows(rows)
        order = indices.shape[1]
        block_columns = np.empty((indices.size, order), system.kernel.dtype)
        for batch in split_range(indices.size, UNIT_VECTOR_BLOCK_SIZE):
            columns = np.arange(batch.stop - batch.start)
            unit_vectors = np.zeros((system.entry_count, len(columns)))
            unit_vectors[indices.ravel()[batch], columns] = 1
            solution = self.solve_system(unit_vectors.reshape(*system.shape, -1)).values.reshape(unit_vectors.shape)
            groups = (batch.start + columns) // order
            block_columns[batch] = solution[indices[groups], columns[:, None]]
        return block_columns.reshape(-1, order, order).conj()

    def _has_model_at(self, Z: Array) -> bool:
        """Return whether the state-space model also holds on the interval that includes `Z`."""
        return is_series(self.system.kernel, np.vstack([self._x[[0, -1], None], Z]))

    def _insert_queries(self, z: Array, reverse: bool) -> tuple[KalmanSmoother, Array]:
        """Return the smoother of the series with the points `z` as unobserved rows, and the indices of those rows."""
        x = self._x
        noise = self._noise
        if reverse:
            x = -x[::-1]
            noise = noise[::-1]
            z = -z
        permutation = compute_sort_order(z)
        z = permute_rows(z, permutation)
        insertion_indices = np.searchsorted(x, z, "right")
        merged_x = np.insert(x, insertion_indices, z)
        merged_noise = np.insert(noise, insertion_indices, np.inf, axis=0)
        smoother = self._build_smoother(merged_x, merged_noise, reverse)
        return smoother, unpermute_rows(insertion_indices + np.arange(len(z)), permutation)

    def _smooth_variances(self, z: Array, reverse: bool = False) -> tuple[Array, Array]:
        """Return the smoothed and the predicted variances at `z`."""
        smoother, rows = self._insert_queries(z, reverse)
        return smoother.compute_smoothed_variances()[rows], smoother.compute_predicted_variances(rows)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        """Take O(n + m) time."""
        if not self._has_model_at(Z):
            return super().compute_schur_diagonal(Z)
        diagonal = np.empty((len(Z), self.system.output_count))
        for rows in split_range(len(Z), max(len(self._x), MIN_QUERY_BLOCK_SIZE)):
            z = Z[rows, 0]
            smoothed, predicted = self._smooth_variances(z)
            inaccurate_mask = (predicted > MAX_VARIANCE_RATIO * smoothed).any(axis=1)
            if inaccurate_mask.any():
                reverse_smoothed, reverse_predicted = self._smooth_variances(z[inaccurate_mask], reverse=True)
                reverse_mask = reverse_predicted < predicted[inaccurate_mask]
                smoothed[inaccurate_mask] = np.where(reverse_mask, reverse_smoothed, smoothed[inaccurate_mask])
            diagonal[rows] = smoothed[:, :: self._parts_per_output]
        return diagonal

    def _smooth_covariance(self, z: Array, reverse: bool = False) -> tuple[Array, Array]:
        """Return the smoothed covariance and the flattened predicted variances at `z`."""
        smoother, rows = self._insert_queries(z, reverse)
        ranks = rows.argsort().argsort()
        predicted = smoother.compute_predicted_variances(rows).ravel()
        covariance = smoother.compute_smoothed_covariance(np.sort(rows))[ranks][:, :, ranks]
        return covariance.reshape(len(predicted), -1), predicted

    def compute_schur_complement(self, Z: Array) -> Array:
        """Take O(n + m²) time."""
        if not self._has_model_at(Z):
            return super().compute_schur_complement(Z)
        smoothed, predicted = self._smooth_covariance(Z[:, 0])
        if (predicted > MAX_VARIANCE_RATIO * smoothed.diagonal()).any():
            reverse_smoothed, reverse_predicted = self._smooth_covariance(Z[:, 0], reverse=True)
            reverse_mask = np.outer(reverse_predicted, reverse_predicted) < np.outer(predicted, predicted)
            np.copyto(smoothed, reverse_smoothed, where=reverse_mask)
        return _merge_complex_matrix(smoothed) if self._is_complex else smoothed

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        if Capability.GRADIENT not in self.capabilities:
            raise self._build_capability_error(Capability.GRADIENT)
        gradient = self._smoother.compute_gradient(self._convert_rhs(rhs), count / self._parts_per_output)
        noise_gradient = gradient.noise
        if self._is_complex:
            noise_gradient = noise_gradient[:, ::2] + noise_gradient[:, 1::2]
        terms = compute_term_gradients(self._terms, self._smoother.components, gradient, self._is_complex, self._x[0])
        return KernelGradient(
            [TermGradient(*term) for term in terms], unpermute_rows(noise_gradient, self._permutation)
        )


def _merge_complex_matrix(embedded: Array) -> Array:
    """Return the complex matrices whose real embeddings are the last two axes of `embedded`."""
    return embedded[..., ::2, ::2] + 1j * embedded[..., 1::2, ::2]


def rank_rows(permutation: Array | None, row_count: int) -> Array:
    """Return the index of each row in sorted order, given the sorting `permutation` (None if they are sorted)."""
    return unpermute_rows(np.arange(row_count), permutation)


def are_groups_contiguous(ranks: Array) -> bool:
    """Return whether each row of the (g, s) `ranks` holds s consecutive integers."""
    return bool((np.ptp(ranks, axis=1) < ranks.shape[1]).all())


def has_interleaved_groups(system: System, row_groups: Sequence[Array]) -> bool:
    """Return whether some group of `row_groups` is not contiguous along the one input of `system`."""
    larger_groups = [rows for rows in row_groups if rows.shape[1] > 1]
    if not larger_groups:
        return False
    ranks = rank_rows(compute_sort_order(system.X[:, 0]), len(system.X))
    return not all(are_groups_contiguous(ranks[rows]) for rows in larger_groups)
