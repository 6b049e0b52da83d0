"""Reductions of K that solve (amplitude K + shift N) c = y in O(n²) for any amplitude and shift.

N is the diagonal matrix of the noise variances. A reduction works on the observed entries of the whitened matrix
N^-1/2 K N^-1/2.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._core.ridge.products import compute_inverse_entries
from .._resources import memory_limit, require_memory, split_range
from ..data.replicates import Replicates, find_replicates
from ..linalg.arrays import EPS, merge_complex_columns, split_complex_columns
from ..linalg.blas import get_routine, multiply_matrices
from ..linalg.decompositions import compute_eigendecomposition, compute_tridiagonal_eigenvalues
from ..linalg.spectral import Spectrum
from ..records import Array
from .low_rank import find_low_rank_spectrum
from .system import System, find_scale_factors

CACHE_ENTRY_COUNT = 1 << 16
MIN_BLOCK_PAIR_COUNT = 16
"""Products of eigenvector rows are formed in blocks that fit in the CPU cache, of at least this many pairs."""

TRIDIAGONAL_BLOCK_SIZE = 32
REFLECTOR_BLOCK_SIZE = 64
"""The LAPACK block sizes for which the workspaces of `sytrd`, and of `ormqr` and `orgqr`, are allocated."""

MAX_UNBLOCKED_COLUMN_COUNT = 16
"""Up to this many columns, applying the Householder reflectors one at a time is faster than in blocks."""

MIN_SHIFT_RTOL = 8 * EPS
"""A shift is raised to at least this fraction of the largest diagonal entry of the tridiagonal matrix."""

GRAM_COPIES_PER_REDUCTION = 4
"""The memory that a cached reduction may need, in Gram matrices."""

MIN_SHARED_AMPLITUDE_COUNT = 3
"""From this many kernel amplitudes, reusing a tridiagonal reduction is faster than one Cholesky factorization each."""


def compute_whitened_gram(system: System) -> Array:
    """Return N^-1/2 K N^-1/2 in Fortran order."""
    scale = system.observed_noise**-0.5
    gram = system.compute_observed_gram()
    gram *= scale
    gram *= scale[:, None]
    if gram.dtype.kind == "c":
        np.conjugate(gram, out=gram)
    return gram.T


def compute_gram_spectrum(gram: Array) -> Spectrum:
    """Return the eigenpairs of a semidefinite `gram` in Fortran order, which is overwritten."""
    require_memory(3 * gram.nbytes, "an eigendecomposition", "give reg, or cv")
    values, vectors = compute_eigendecomposition(gram, overwrite=True)
    return Spectrum(np.maximum(values, 0), np.ascontiguousarray(vectors))


class Reduction(ABC):
    """The inverses P of `amplitude` K + shift N, for g `shifts` at a time."""

    @abstractmethod
    def solve_shifted(self, rhs: Array, amplitude: float, shifts: Array) -> Array:
        """Return P `rhs` with shape (order, g, k), for `rhs` of shape (order, k)."""

    @abstractmethod
    def compute_inverse_entries(self, rows: Array, columns: Array, amplitude: float, shifts: Array) -> Array:
        """Return the entries P[`rows`, `columns`] with shape (len(rows), g)."""

    def compute_inverse_blocks(self, indices: Array, amplitude: float, shifts: Array) -> Array:
        """Return the diagonal blocks of P at (groups, s) `indices`, with shape (groups, g, s, s)."""
        group_count, size = indices.shape
        if size == 1:
            diagonal = self.compute_inverse_entries(indices[:, 0], indices[:, 0], amplitude, shifts)
            return diagonal[:, :, None, None]
        i, j = np.tril_indices(size)
        entries = self.compute_inverse_entries(indices[:, i].reshape(-1), indices[:, j].reshape(-1), amplitude, shifts)
        lower = entries.reshape(group_count, len(i), -1).swapaxes(1, 2)
        blocks = np.empty((group_count, len(shifts), size, size), entries.dtype)
        blocks[..., j, i] = lower.conj()
        blocks[..., i, j] = lower
        return blocks


class EigenReduction(Reduction):
    """P = V diag(1 / (amplitude values + shift)) V*, where V is N^-1/2 times the vectors of `spectrum`.

    The vectors are scaled in place.
    """

    def __init__(self, system: System, spectrum: Spectrum) -> None:
        self._precision = 1 / system.observed_noise[:, None]
        np.multiply(spectrum.vectors, np.sqrt(self._precision), out=spectrum.vectors)
        self._spectrum = spectrum

    def solve_shifted(self, rhs: Array, amplitude: float, shifts: Array) -> Array:
        return self._spectrum.solve_shifted(rhs[:, None], amplitude, shifts)

    def compute_inverse_entries(self, rows: Array, columns: Array, amplitude: float, shifts: Array) -> Array:
        vectors = self._spectrum.vectors
        inverse_values = self._spectrum.invert_eigenvalues(amplitude, shifts)
        block_size = max(CACHE_ENTRY_COUNT // len(inverse_values), MIN_BLOCK_PAIR_COUNT)
        blocks = []
        for pairs in split_range(len(rows), block_size):
            products = vectors[rows[pairs]] * vectors[columns[pairs]].conj()
            blocks.append(multiply_matrices(products, inverse_values))
        return np.concatenate(blocks)


class LowRankReduction(EigenReduction):
    """Woodbury's identity on a `spectrum` from `find_low_rank_spectrum`.

    P = (inv(N) - amplitude V diag(1 / (amplitude values + shift)) V*) / shift.
    """

    def solve_shifted(self, rhs: Array, amplitude: float, shifts: Array) -> Array:
        solution = super().solve_shifted(-amplitude * rhs, amplitude, shifts)
        solution += (self._precision * rhs)[:, None]
        solution /= shifts[:, None]
        return solution

    def compute_inverse_entries(self, rows: Array, columns: Array, amplitude: float, shifts: Array) -> Array:
        noise_entries = self._precision[rows] * (rows == columns)[:, None]
        return (noise_entries - amplitude * super().compute_inverse_entries(rows, columns, amplitude, shifts)) / shifts


class TridiagonalFactor(NamedTuple):
    """L D L' of a real tridiagonal matrix: the `pivots` D, the `multipliers` of L, and the `status` of `pttrf`."""

    pivots: Array
    multipliers: Array
    status: int

    def solve_system(self, rhs: Array) -> Array:
        """Return inv(L D L') `rhs`."""
        solution = get_routine("pttrs", self.pivots)(
            self.pivots, self.multipliers, split_complex_columns(rhs, self.pivots)
        )[0]
        return merge_complex_columns(solution, rhs)


class TridiagonalReduction(Reduction):
    """The whitened matrix as Q H Q* with a real tridiagonal H, in a third of the time of an eigendecomposition."""

    def __init__(self, system: System) -> None:
        self.scale = system.observed_noise[:, None] ** -0.5
        matrix = compute_whitened_gram(system)
        workspace_size = TRIDIAGONAL_BLOCK_SIZE * len(matrix)
        reflectors, self._diagonal, self._subdiagonal, tau, _ = get_routine("sytrd", matrix)(
            matrix, lower=1, lwork=workspace_size, overwrite_a=1
        )
        for column in range(len(reflectors) - 1, 0, -1):  # shift the reflectors to the layout of a QR factorization
            reflectors[column:, column] = reflectors[column:, column - 1]
        self._reflectors = reflectors
        self._tau = np.r_[0, tau]
        self._basis: Array | None = None

    def apply_basis(self, columns: Array, *, adjoint: bool) -> Array:
        """Return Q `columns`, or Q* `columns` if `adjoint`."""
        if self._basis is not None:
            return multiply_matrices(self._basis.T if adjoint else self._basis, columns)
        reflectors = self._reflectors
        operand = split_complex_columns(columns, reflectors)
        workspace_size = operand.shape[1]
        if workspace_size > MAX_UNBLOCKED_COLUMN_COUNT:
            workspace_size = REFLECTOR_BLOCK_SIZE * (operand.shape[1] + REFLECTOR_BLOCK_SIZE + 1)
        adjoint_code = "C" if reflectors.dtype.kind == "c" else "T"
        operation = adjoint_code if adjoint else "N"
        product = get_routine("ormqr", reflectors)("L", operation, reflectors, self._tau, operand, workspace_size)[0]
        return merge_complex_columns(product, columns)

    def _form_basis(self) -> Array:
        """Return Q as a dense matrix, which is cached. The kernel must be real."""
        if self._basis is None:
            workspace_size = REFLECTOR_BLOCK_SIZE * len(self._tau)
            self._basis = get_routine("orgqr", self._reflectors)(self._reflectors, self._tau, lwork=workspace_size)[0]
        return self._basis

    @cached_property
    def _min_shift(self) -> float:
        """A shift that compensates for eigenvalues of H that rounding has made negative."""
        min_eigenvalue = compute_tridiagonal_eigenvalues(
            self._diagonal, self._subdiagonal, select="i", select_range=(0, 0)
        )[0]
        return float(2 * max(-min_eigenvalue, 0) + MIN_SHIFT_RTOL * abs(self._diagonal).max())

    def factorize_shifted_matrix(self, amplitude: float, shift: float) -> TridiagonalFactor:
        """Factorize `amplitude` H + `shift` I."""
        factorize = get_routine("pttrf", self._diagonal)
        return TridiagonalFactor(*factorize(amplitude * self._diagonal + shift, amplitude * self._subdiagonal))

    def _factorize_each_shift(self, amplitude: float, shifts: Array) -> list[TridiagonalFactor]:
        safe_shifts = np.maximum(shifts, amplitude * self._min_shift)
        return [self.factorize_shifted_matrix(amplitude, shift) for shift in safe_shifts]

    def solve_shifted(self, rhs: Array, amplitude: float, shifts: Array) -> Array:
        rotated = self.apply_basis(rhs * self.scale, adjoint=True)
        solutions = [factor.solve_system(rotated) for factor in self._factorize_each_shift(amplitude, shifts)]
        solution = self.apply_basis(np.hstack(solutions), adjoint=False) * self.scale
        return solution.reshape(len(rhs), len(shifts), -1)

    def compute_inverse_entries(self, rows: Array, columns: Array, amplitude: float, shifts: Array) -> Array:
        factors = self._factorize_each_shift(amplitude, shifts)
        multipliers = np.pad([factor.multipliers for factor in factors], ((0, 0), (1, 0)))
        inverse_pivots = 1 / np.array([factor.pivots for factor in factors])
        entries = compute_inverse_entries(self._form_basis(), rows, columns, multipliers, inverse_pivots)
        return entries * self.scale[rows] * self.scale[columns]


class ReductionSet:
    """The reductions of one `system`, each computed on first use."""

    def __init__(self, system: System) -> None:
        self.system = system
        self._low_rank_by_limit: dict[int, LowRankReduction | None] = {}

    @cached_property
    def tridiagonal(self) -> TridiagonalReduction:
        return TridiagonalReduction(self.system)

    @cached_property
    def eigen(self) -> EigenReduction:
        return EigenReduction(self.system, compute_gram_spectrum(compute_whitened_gram(self.system)))

    @property
    def has_tridiagonal(self) -> bool:
        """Whether `tridiagonal` has been computed."""
        return "tridiagonal" in vars(self)

    def find_low_rank(self, max_rank: int) -> LowRankReduction | None:
        """Return the low-rank reduction, or None if the numerical rank of K exceeds `max_rank`."""
        if max_rank not in self._low_rank_by_limit:
            trace = self.system.compute_whitened_trace()
            spectrum = find_low_rank_spectrum(self.system, trace, max_rank) if 0 < trace < np.inf else None
            self._low_rank_by_limit[max_rank] = None if spectrum is None else LowRankReduction(self.system, spectrum)
        return self._low_rank_by_limit[max_rank]


class CacheEntry(NamedTuple):
    """The `reductions` of a reference system; another has `amplitude` times its kernel and `shift` times its noise."""

    reductions: ReductionSet
    amplitude: float
    shift: float


class ShiftedInverse(NamedTuple):
    """The inverse of `system` at any multiple m of its noise: that of `reduction` at (`amplitude`, m * `shift`)."""

    system: System
    reduction: Reduction
    amplitude: float
    shift: float


class ReductionCache:
    """Shares reductions between systems whose kernels and noise are proportional, within the memory limit."""

    def __init__(self) -> None:
        self._entries: list[ReductionSet] = []
        self._amplitudes: set[float] = set()
        self._last_replicates: tuple[Array, Replicates | None] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def is_shared(self) -> bool:
        """Whether enough kernels share the tridiagonal reductions that keeping them speeds up a single further fit."""
        has_many_amplitudes = len(self._amplitudes) >= MIN_SHARED_AMPLITUDE_COUNT
        return has_many_amplitudes and all(reductions.has_tridiagonal for reductions in self._entries)

    def find_replicates(self, X: Array) -> Replicates | None:
        """Return the same `Replicates` for successive calls with `X`, so that the merged systems share reductions."""
        if self._last_replicates is None or self._last_replicates[0] is not X:
            self._last_replicates = X, find_replicates(X)
        return self._last_replicates[1]

    def get_entry(self, system: System) -> CacheEntry:
        """Return the entry that is proportional to `system`, after adding one if there is none."""
        for reductions in self._entries:
            scale_factors = find_scale_factors(system, reductions.system)
            if scale_factors is not None:
                entry = CacheEntry(reductions, *scale_factors)
                self._amplitudes.add(entry.amplitude)
                return entry
        self._entries.append(ReductionSet(system))
        # Systems are requested cyclically, so evicting the most recent entries keeps the most cache hits.
        while len(self._entries) > 1 and self._estimate_bytes() > memory_limit():
            del self._entries[-2]
        return CacheEntry(self._entries[-1], 1.0, 1.0)

    def _estimate_bytes(self) -> int:
        return GRAM_COPIES_PER_REDUCTION * sum(reductions.system.gram_bytes for reductions in self._entries)
