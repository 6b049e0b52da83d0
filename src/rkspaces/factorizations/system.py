"""The linear system of a ridge fit: a Gram matrix plus noise variances, on the observed entries."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._resources import memory_limit, split_range
from ..data.problem import Problem
from ..kernels.base import Kernel
from ..kernels.multipole import select_product_kernel
from ..linalg.arrays import expand_block_indices
from ..records import Array

WORK_ENTRY_COUNT = 1 << 22
"""The maximum number of entries in a temporary array."""

BYTES_PER_WORK_ENTRY = 96
"""The memory of all temporary arrays, which may be complex, for each entry of a block of kernel columns."""

MIN_QUERY_COLUMN_COUNT = 32
"""A block of query points has at least this many kernel columns, so that its solves use level-3 BLAS."""

PROPORTIONALITY_RTOL = 1e-14
"""Two arrays are proportional if they agree to this relative tolerance after scaling."""


@dataclass(frozen=True, eq=False)
class System:
    """The matrix K(X, X) + diag(`noise`) for T = `output_count` outputs, restricted to the observed entries.

    Entry i T + t is output t at row i. `noise` holds the variances reg W / w, with shape (n, 1) if the outputs share
    them and (n, T) otherwise. It is infinite at a missing value and 0 for interpolation, and may be a broadcast view.
    A kernel with fewer than T outputs is repeated along the diagonal, as k * I.
    """

    kernel: Kernel
    X: Array
    output_count: int
    noise: Array

    @classmethod
    def from_problem(cls, kernel: Kernel, problem: Problem, shift: float) -> System:
        """Build the system of `problem` for `shift` = reg W."""
        row_count, output_count = problem.Y.shape
        if problem.weights is None:
            # This read-only view equals that of np.broadcast_to, which has ten times the call overhead.
            shared_noise = np.ndarray((row_count, 1), float, np.float64(shift).tobytes(), strides=(0, 0))
            return cls(kernel, problem.X, output_count, shared_noise)
        noise = np.full(problem.weights.shape, np.inf)
        with np.errstate(over="ignore"):
            np.divide(shift, problem.weights, out=noise, where=problem.weights > 0)
        return cls(kernel, problem.X, output_count, noise)

    @property
    def shape(self) -> tuple[int, int]:
        """(n, T)."""
        return len(self.X), self.output_count

    @property
    def entry_count(self) -> int:
        """n T, which includes the missing values."""
        return len(self.X) * self.output_count

    @property
    def entry_noise(self) -> Array:
        """The noise variances as an (n, T) view."""
        return np.broadcast_to(self.noise, self.shape)

    @cached_property
    def observed_mask(self) -> Array:
        """An (n, T) mask that is False at the missing values."""
        return np.broadcast_to(self.noise < np.inf, self.shape)

    @cached_property
    def observed_count(self) -> int:
        """The number of observed entries, which is the order of the matrix."""
        outputs_per_column = self.output_count // self.noise.shape[1]
        return int(np.count_nonzero(self.noise < np.inf)) * outputs_per_column

    @property
    def is_complete(self) -> bool:
        """Whether no value is missing."""
        return self.observed_count == self.entry_count

    @cached_property
    def observed_indices(self) -> Array | slice:
        """The indices i T + t of the observed entries."""
        return slice(None) if self.is_complete else np.flatnonzero(self.observed_mask)

    @cached_property
    def observed_noise(self) -> Array:
        """The noise variances of the observed entries."""
        noise = self.noise if self.noise.shape == self.shape else self.entry_noise
        return noise.reshape(-1)[self.observed_indices]

    @cached_property
    def gram_bytes(self) -> int:
        """The peak memory of `compute_observed_gram`."""
        entry_count = self.observed_count**2
        if not self.is_complete:
            evaluated_order = int(self.observed_mask.any(axis=1).sum()) * self.output_count
            if evaluated_order > self.observed_count:
                entry_count += evaluated_order**2
        return self.kernel.dtype.itemsize * entry_count

    def gather_observed_entries(self, values: Array) -> Array:
        """Return the observed entries of (n, T, k) `values`, with shape (observed_count, k)."""
        return values.reshape(self.entry_count, values.shape[-1])[self.observed_indices]

    def scatter_observed_entries(self, values: Array) -> Array:
        """Return the (n, T, k) array with `values` at the observed entries and zeros elsewhere."""
        if self.is_complete:
            return values.reshape(*self.shape, -1)
        scattered = np.zeros((*self.shape, values.shape[1]), values.dtype)
        scattered.reshape(-1, values.shape[1])[self.observed_indices] = values
        return scattered

    def expand_rows(self, rows: Array) -> Array:
        """Return the (g, s T) indices i T + t of the entries of (g, s) `rows`."""
        return expand_block_indices(rows.ravel(), self.output_count).reshape(len(rows), -1)

    def locate_rows(self, rows: Array) -> Array:
        """Return the (g, s T) matrix indices of the entries of (g, s) `rows`; that of a missing value is arbitrary."""
        indices = np.maximum(np.cumsum(self.observed_mask) - 1, 0).reshape(self.shape)
        return indices[rows].reshape(len(rows), -1)

    def mask_blocks(self, blocks: Array, rows: Array) -> Array:
        """Return the (g, s T, s T) `blocks` on (g, s) `rows`, with zeros at the missing values."""
        if self.is_complete:
            return blocks
        observed_mask = self.observed_mask[rows].reshape(len(rows), -1)
        return blocks * (observed_mask[:, :, None] & observed_mask[:, None, :])

    def compute_gram(self, X: Array, Z: Array | None = None, *, lower: bool = False) -> Array:
        """Return K(X, Z) with a row for each of the T outputs at each point, also if the kernel has fewer."""
        gram = self.kernel.compute_gram(X, Z, lower=lower)
        block_size = self.kernel.get_block_size(X.shape[1])
        if block_size == self.output_count:
            return gram
        n = len(X)
        m = gram.shape[1] // block_size
        copy_count = self.output_count // block_size
        expanded = np.zeros((n, copy_count, block_size, m, copy_count, block_size), gram.dtype)
        for copy in range(copy_count):
            expanded[:, copy, :, :, copy] = gram.reshape(n, block_size, m, block_size)
        return expanded.reshape(n * self.output_count, m * self.output_count)

    def compute_observed_gram(self, *, lower: bool = False) -> Array:
        """Return K(X, X) on the observed entries."""
        if self.is_complete:
            return self.compute_gram(self.X, lower=lower)
        row_mask = self.observed_mask.any(axis=1)
        gram = self.compute_gram(self.X[row_mask], lower=lower)
        entry_mask = self.observed_mask[row_mask].reshape(-1)
        return gram if entry_mask.all() else gram[np.ix_(entry_mask, entry_mask)]

    def compute_lower_triangle(self) -> Array:
        """Return an array that holds the lower triangle of the matrix; the entries above it are arbitrary."""
        matrix = self.compute_observed_gram(lower=True)
        matrix.reshape(-1)[:: len(matrix) + 1] += self.observed_noise
        return matrix

    def compute_trailing_rows(self, start: int) -> Array:
        """Return the rows of the matrix that belong to the points `X[start:]`."""
        rows = self.compute_gram(self.X[start:], self.X)
        if not self.is_complete:
            rows = rows[np.ix_(self.observed_mask[start:].reshape(-1), self.observed_mask.reshape(-1))]
        indices = np.arange(self.observed_count - len(rows), self.observed_count)
        rows[np.arange(len(rows)), indices] += self.observed_noise[indices]
        return rows

    def compute_prior_variance(self, Z: Array) -> Array:
        """Return the diagonal of K(z, z) for each of m points, with shape (m, T)."""
        variance = np.zeros((len(Z), self.output_count))
        if not len(Z):
            return variance
        for atom, matrix in self.kernel.terms:
            blocks = atom.tile(Z[:1], Z[:1])[None] if atom.stationary else atom.compute_diagonal_blocks(Z)
            atom_variance = blocks.diagonal(axis1=1, axis2=2)
            amplitudes = matrix.diagonal()[:, None] if matrix.ndim else matrix
            by_channel = variance.reshape(len(Z), -1, atom_variance.shape[1])
            by_channel += (amplitudes * atom_variance[:, None]).real
        return variance

    def compute_whitened_trace(self) -> float:
        """Return the trace of K(X, X) / noise, which bounds the condition number of the whitened matrix."""
        return float((self.compute_prior_variance(self.X) / self.entry_noise).sum())

    def multiply_kernel(self, coef: Array) -> Array:
        """Return K(X, X) `coef` without storing the Gram matrix, for `coef` of shape (n, T) or (n, T, k)."""
        return select_product_kernel(self.kernel, self.X, self.X).apply_gram(self.X, self.X, coef)

    def split_queries(self, query_count: int) -> list[slice]:
        """Split `query_count` points into blocks whose kernel columns fit in a temporary array."""
        entries_per_point = self.output_count * self.entry_count
        block_size = max(WORK_ENTRY_COUNT // entries_per_point, MIN_QUERY_COLUMN_COUNT // self.output_count)
        return split_range(query_count, min(block_size, memory_limit() // (BYTES_PER_WORK_ENTRY * entries_per_point)))


def compute_work_entry_count() -> int:
    """Return the maximum number of entries in a temporary array under the current memory limit."""
    return min(WORK_ENTRY_COUNT, memory_limit() // BYTES_PER_WORK_ENTRY)


def compress_noise(noise: Array) -> Array:
    """Return (n, T) `noise` with shape (n, 1) if all outputs have the same variances."""
    return noise[:, :1] if (noise == noise[:, :1]).all() else noise


def fill_missing_values(system: System) -> System:
    """Return `system` with a finite noise variance at each missing value.

    If the observed variances are the product of a row factor and an output factor, so are the filled ones.
    """
    if system.is_complete:
        return system
    noise = system.entry_noise
    observed_mask = system.observed_mask
    reference_row = np.argmax(observed_mask.sum(axis=1))
    output_factors = np.ones(system.output_count)
    if observed_mask[reference_row].all() and noise[reference_row].all():
        output_factors = noise[reference_row] / noise[reference_row, 0]
    row_factors = (noise / output_factors).min(axis=1, keepdims=True)
    row_factors[row_factors == np.inf] = row_factors.min()
    filled = np.where(observed_mask, noise, row_factors * output_factors)
    return System(system.kernel, system.X, system.output_count, compress_noise(filled))


def find_kernel_scale(system: System, reference: System) -> float | None:
    """Return the a for which `system` has a times the Gram matrix of `reference`, or None if there is none."""
    if system.X is not reference.X or system.output_count != reference.output_count:
        return None
    terms = system.kernel.terms
    reference_terms = reference.kernel.terms
    if not terms:
        return 0.0
    if [term.atom for term in terms] != [term.atom for term in reference_terms]:
        return None
    entries = np.concatenate([term.matrix.ravel() for term in terms])
    reference_entries = np.concatenate([term.matrix.ravel() for term in reference_terms])
    return _find_ratio(entries, reference_entries)


def find_scale_factors(system: System, reference: System) -> tuple[float, float] | None:
    """Return (kernel_scale, noise_scale) of `system` relative to `reference`, or None if not proportional."""
    kernel_scale = find_kernel_scale(system, reference)
    if kernel_scale is None:
        return None
    noise_scale = _find_ratio(system.noise, reference.noise)
    return None if noise_scale is None else (kernel_scale, noise_scale)


def _find_ratio(values: Array, reference: Array) -> float | None:
    """Return the positive r with `values` = r * `reference`, or None if there is none."""
    usable_mask = np.isfinite(reference) & (reference != 0)
    if values.shape != reference.shape or not usable_mask.any():
        return None
    index = np.argmax(usable_mask)
    ratio = float((values.flat[index] / reference.flat[index]).real)
    if not 0 < ratio < np.inf:
        return None
    scaled = ratio * reference
    with np.errstate(invalid="ignore"):  # both are infinite at a missing value
        close_mask = (values == scaled) | (abs(values - scaled) < PROPORTIONALITY_RTOL * abs(values))
    return ratio if close_mask.all() else None
