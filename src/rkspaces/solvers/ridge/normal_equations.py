"""The normal equations of a ridge fit on given centers. No step depends on the number of rows.

With psi the orthonormal basis on the centers and A = B B* the kernel's output matrix, the stacked values are
psi U B^T, and the squared norm is |U|². The equations for U are conditioned like those of an exact fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..._resources import require_memory
from ...linalg.arrays import EPS, compute_equilibration_scale
from ...linalg.blas import multiply_matrices
from ...linalg.cholesky import factorize_in_place, solve_cholesky
from ...linalg.decompositions import compute_eigendecomposition
from ...linalg.spectral import Spectrum
from ...nystrom.layout import Layout, get_variances
from ...nystrom.moments import WORKING_COPY_COUNT, CenteredMoments, Moments, compute_intercepts
from ...records import Array, IllConditionedError

EIGENDECOMPOSITION_COST = 12
"""The time of an eigendecomposition, in Cholesky factorizations."""
MAX_VARIANCE_RATIO = 1e8
"""Above this ratio between the variances of outputs, the eigenvalues of A are inaccurate for the smaller outputs."""
MIN_EIGENVALUE_RATIO = 1e-10
"""Without regularization, normal equations with a smaller ratio of extreme eigenvalues are refused."""

SINGULAR_MESSAGE = "reg is too small for these centers in double precision: raise reg, or take fewer centers"


@dataclass(eq=False)
class Channel:
    """A block `mixing` of B, for the outputs `columns`. It is a vector if it is diagonal.

    Column j of the unknowns solves (amplitudes[j] normal + shift) u = rhs[:, j].
    If `is_coupled`, the channel may have several `patterns`, and all its unknowns form one column.
    """

    normal: Array
    rhs: Array
    amplitudes: Array
    columns: Array
    mixing: Array
    patterns: Sequence[CenteredMoments]
    is_coupled: bool = False
    _last_factor: tuple[tuple[float, float], Array] | None = field(default=None, init=False)

    def factorize_normal(self, amplitude: float, shift: float) -> Array:
        """Return a matrix whose lower triangle is the Cholesky factor of `amplitude` normal + `shift`."""
        cached = self._last_factor
        if cached is not None and cached[0] == (amplitude, shift):
            return cached[1]
        matrix = np.multiply(self.normal, amplitude, order="C")
        matrix[np.diag_indices_from(matrix)] += shift
        if not factorize_in_place(matrix, matrix.diagonal().real.copy()):
            raise IllConditionedError(SINGULAR_MESSAGE)
        self._last_factor = (amplitude, shift), matrix
        return matrix

    def solve_shifted(self, shift: float, shift_count: int) -> Array:
        """Return the unknowns at `shift`, one of `shift_count` values that will be requested."""
        if not self.rhs.size:
            return self.rhs
        amplitudes = sorted(set(self.amplitudes.tolist()))
        if not shift or shift_count >= EIGENDECOMPOSITION_COST or len(amplitudes) > EIGENDECOMPOSITION_COST:
            return self._solve_by_eigendecomposition(shift)
        solution = np.empty_like(self.rhs)
        for amplitude in amplitudes:
            mask = self.amplitudes == amplitude
            solution[:, mask] = solve_cholesky(self.factorize_normal(amplitude, shift), self.rhs[:, mask])
        return solution

    def compute_gap(self, solution: Array, shift: float) -> float:
        """Return a bound on the excess of W times the objective at `solution` over its minimum."""
        if not solution.size:
            return 0.0
        residual = self.rhs - multiply_matrices(self.normal, solution) * self.amplitudes - shift * solution
        curvature = shift or self._spectrum.values[0] * self.amplitudes.min()
        return float(((abs(residual) / np.sqrt(curvature)) ** 2).sum())  # the unscaled squares could overflow

    def mix_solution(self, solution: Array) -> tuple[Array, Array]:
        """Return the `coordinates` and the `mixed` values of a `BasisSolution` at `columns`."""
        if self.mixing.ndim == 1:
            return solution / self.mixing, solution * self.mixing
        U = solution.reshape(self.patterns[0].feature_count, self.mixing.shape[1])
        return U @ self._inverse_mixing, U @ self.mixing.T

    @cached_property
    def _inverse_mixing(self) -> Array:
        scale = compute_equilibration_scale((abs(self.mixing) ** 2).sum(axis=1))
        return np.linalg.pinv(self.mixing.conj() / scale[:, None]) / scale

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(*compute_eigendecomposition(self.normal))

    @cached_property
    def _projected_rhs(self) -> Array:
        return self._spectrum.project_rhs(self.rhs[:, :, None])

    def _solve_by_eigendecomposition(self, shift: float) -> Array:
        eigenvalues = self._spectrum.values * self.amplitudes.max()
        threshold = 0 if shift else MIN_EIGENVALUE_RATIO * eigenvalues[-1]
        if eigenvalues[0] + shift <= threshold:
            raise IllConditionedError(SINGULAR_MESSAGE)
        return self._spectrum.solve_projected_system(self._projected_rhs, self.amplitudes, shift)[:, :, 0]


@dataclass(frozen=True, eq=False)
class BasisSolution:
    """The stacked values are constants @ `intercepts` + psi @ `mixed`, where `mixed` = `coordinates` @ A^T."""

    coordinates: Array
    mixed: Array
    intercepts: Array
    channel_solutions: Sequence[Array]


class NormalEquations:
    """The minimization of the weighted sum of squared errors plus shift ||f||². `matrix` is A, or its diagonal.

    `shift_count` is the number of shifts for which the equations will be solved.
    """

    def __init__(self, moments: Moments, layout: Layout, matrix: Array, shift_count: int = 1) -> None:
        self.layout = layout
        self.matrix = matrix
        self.patterns = moments.center_patterns(layout)
        if _can_decouple(self.patterns, matrix):
            self.channels = [_build_pattern_channel(pattern, matrix) for pattern in self.patterns]
        else:
            self.channels = [_build_coupled_channel(self.patterns, matrix)]
        self._shift_count = shift_count
        self._dtype = np.result_type(matrix, self.patterns[0].rhs)

    def solve_shifted(self, shift: float) -> BasisSolution:
        """Return the minimizer at `shift` = reg W."""
        solutions = [channel.solve_shifted(shift, self._shift_count) for channel in self.channels]
        coordinates, mixed = np.zeros((2, self.patterns[0].feature_count, len(self.matrix)), self._dtype)
        for channel, solution in zip(self.channels, solutions):
            coordinates[:, channel.columns], mixed[:, channel.columns] = channel.mix_solution(solution)
        return BasisSolution(coordinates, mixed, compute_intercepts(self.patterns, mixed), solutions)

    def compute_gap(self, solution: BasisSolution, shift: float) -> float:
        """Return a bound on the excess of W times the objective at `solution` over its minimum."""
        pairs = zip(self.channels, solution.channel_solutions)
        return sum(channel.compute_gap(unknowns, shift) for channel, unknowns in pairs)


def _can_decouple(patterns: Sequence[CenteredMoments], matrix: Array) -> bool:
    """Test whether `matrix` couples no two patterns, and can be diagonalized accurately within each."""
    entry_count = np.count_nonzero(matrix)
    variances = get_variances(matrix)[get_variances(matrix) != 0]
    if entry_count == len(variances):
        return True
    inner_count = sum(np.count_nonzero(matrix[np.ix_(pattern.columns, pattern.columns)]) for pattern in patterns)
    return bool(inner_count == entry_count and variances.max() < MAX_VARIANCE_RATIO * variances.min())


def _compute_square_root(matrix: Array) -> tuple[Array, Array]:
    """Return B with orthogonal columns and B B* = `matrix`, and the squared norms of those columns."""
    if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
        values = matrix.diagonal().real
        vectors = np.eye(len(matrix))
        threshold = 0.0
    else:
        values, vectors = np.linalg.eigh(matrix)
        threshold = len(matrix) * EPS * values[-1]
    mask = values > threshold
    return vectors[:, mask] * np.sqrt(values[mask]), values[mask]


def _build_pattern_channel(pattern: CenteredMoments, matrix: Array) -> Channel:
    columns = pattern.columns
    if matrix.ndim == 1:
        mask = matrix[columns] > 0
        amplitudes = matrix[columns[mask]]
        root = np.sqrt(amplitudes)
        return Channel(pattern.normal, pattern.rhs[:, mask] * root, amplitudes, columns[mask], root, [pattern])
    root, amplitudes = _compute_square_root(matrix[np.ix_(columns, columns)])
    return Channel(pattern.normal, pattern.rhs @ root.conj(), amplitudes, columns, root, [pattern])


def _build_coupled_channel(patterns: Sequence[CenteredMoments], matrix: Array) -> Channel:
    scale = compute_equilibration_scale(matrix.diagonal())
    root = _compute_square_root(matrix / np.outer(scale, scale))[0]
    descending_order = np.argsort(-matrix.diagonal().real)
    rotation = np.linalg.qr(root[descending_order].conj().T)[0]  # makes B triangular, the largest output first
    mixing = scale[:, None] * (root @ rotation)
    order = patterns[0].feature_count * mixing.shape[1]
    byte_count = WORKING_COPY_COUNT * np.result_type(mixing, patterns[0].matrix).itemsize * order**2
    require_memory(byte_count, f"a system of {order:,} coupled coefficients", "take fewer centers")
    blocks = [mixing[pattern.columns] for pattern in patterns]
    normal = sum(np.kron(pattern.normal, block.conj().T @ block) for pattern, block in zip(patterns, blocks))
    rhs = sum(pattern.rhs @ block.conj() for pattern, block in zip(patterns, blocks))
    columns = np.arange(len(matrix))
    return Channel(np.asarray(normal), np.reshape(rhs, (-1, 1)), np.ones(1), columns, mixing, patterns, is_coupled=True)
