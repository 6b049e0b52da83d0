"""A factorization of k * A with the capability GRADIENT, from matrices of order n."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..kernels.base import Kernel
from ..linalg.blas import multiply_matrices
from ..linalg.cholesky import solve_lower, solve_lower_adjoint
from ..records import Array
from .base import LIKELIHOOD_CAPABILITIES, Factorization, LinearSolution
from .cholesky import compute_cholesky_log_determinant
from .differentiable import factorize_covariance, invert_in_place, subtract_outer_product
from .gradient import KernelGradient, TermGradient, differentiate_weighted_gram
from .reductions import compute_gram_spectrum
from .system import System
from .woodbury import MissingValueFactorization

NOISE_PRODUCT_RTOL = 1e-13
"""The tolerance to which each noise variance must be a row factor times an output factor."""


class InverseStatistics(NamedTuple):
    """The lower triangle of sum a_c P_c, the (n, T) `diagonals` of the P_c, and the (T,) `traces` of P_c K."""

    weighted_sum: Array
    diagonals: Array
    traces: Array


class ChannelInverses(Protocol):
    """The inverses P_c of a_c K + I, for a Gram matrix K and one amplitude a_c for each channel."""

    def __init__(self, gram: Array, amplitudes: Array) -> None: ...

    def solve_channels(self, rhs: Array) -> Array:
        """Return P_c rhs[:, c] for each channel c, for `rhs` of shape (n, T, k)."""

    def compute_log_determinant(self) -> float:
        """Return the sum of log det(a_c K + I)."""

    def compute_statistics(self) -> InverseStatistics:
        """Return what the gradient needs of the inverses, which may be overwritten."""


class CholeskyInverses:
    """`ChannelInverses` by one Cholesky factorization for each channel."""

    def __init__(self, gram: Array, amplitudes: Array) -> None:
        self._gram = gram
        self._amplitudes = amplitudes
        self._factors = []
        for amplitude in amplitudes:
            matrix = amplitude * gram
            matrix.reshape(-1)[:: len(matrix) + 1] += 1
            self._factors.append(factorize_covariance(matrix))

    def solve_channels(self, rhs: Array) -> Array:
        solutions = [
            solve_lower_adjoint(lower, solve_lower(lower, rhs[:, channel]))
            for channel, lower in enumerate(self._factors)
        ]
        return np.stack(solutions, axis=1)

    def compute_log_determinant(self) -> float:
        return sum(map(compute_cholesky_log_determinant, self._factors))

    def compute_statistics(self) -> InverseStatistics:
        weighted_sum = np.zeros_like(self._gram)
        diagonals = []
        traces = []
        for amplitude, lower in zip(self._amplitudes, self._factors):
            inverse = invert_in_place(lower)
            diagonal = inverse.diagonal().real.copy()
            triangle_sum = np.einsum("ij,ij->", inverse.view(float), self._gram.view(float))
            diagonals.append(diagonal)
            traces.append(2 * triangle_sum - diagonal @ self._gram.diagonal().real)
            inverse *= amplitude
            weighted_sum += inverse
        return InverseStatistics(weighted_sum, np.transpose(diagonals), np.array(traces))


class SpectralInverses:
    """`ChannelInverses` by one eigendecomposition of K."""

    def __init__(self, gram: Array, amplitudes: Array) -> None:
        self._spectrum = compute_gram_spectrum(np.array(gram, order="F"))
        self._amplitudes = amplitudes
        self._inverse_values = self._spectrum.invert_eigenvalues(amplitudes, 1.0)

    def solve_channels(self, rhs: Array) -> Array:
        return self._spectrum.solve_shifted(rhs, self._amplitudes, 1.0)

    def compute_log_determinant(self) -> float:
        return -float(np.log(self._inverse_values).sum())

    def compute_statistics(self) -> InverseStatistics:
        values, vectors = self._spectrum
        root = vectors * np.sqrt(self._inverse_values @ self._amplitudes)
        weighted_sum = subtract_outer_product(np.zeros_like(root), root)
        np.negative(weighted_sum, out=weighted_sum)
        diagonals = multiply_matrices(abs(vectors) ** 2, self._inverse_values)
        return InverseStatistics(weighted_sum, diagonals, values @ self._inverse_values)


def is_separable(system: System) -> bool:
    """Return whether a complete `system` is kron(K, A) + kron(diag(u), diag(v)) with a single summand or A = I."""
    kernel = system.kernel
    if not kernel.is_scalar and (len(kernel.summands) != 1 or not kernel.summands[0].atom.scalar):
        return False
    noise = system.entry_noise
    ratios = noise / noise[0]
    return bool((abs(ratios - ratios[:, :1]) <= NOISE_PRODUCT_RTOL * ratios).all())


class SeparableFactorization(Factorization):
    """A system that satisfies `is_separable`, whitened by its noise and rotated by the eigenvectors of A.

    A `matrix` A that is given multiplies the scalar kernel of `system`.
    """

    name = "kronecker"
    capabilities = LIKELIHOOD_CAPABILITIES

    def __init__(self, system: System, inverses_class: type[ChannelInverses], matrix: Array | None = None) -> None:
        self.system = system
        self._scalar_kernel: Kernel = system.kernel
        if not system.kernel.is_scalar:
            self._scalar_kernel, matrix = system.kernel.summands[0]
        noise = system.entry_noise
        self._row_scale = (noise[:, 0] / noise[0, 0]) ** -0.5
        self._output_scale = noise[0] ** -0.5
        if matrix is None:
            amplitudes = self._output_scale**2
            self._rotation = np.eye(system.output_count)
        else:
            amplitudes, self._rotation = np.linalg.eigh(matrix * np.outer(self._output_scale, self._output_scale))
        self._amplitudes = np.maximum(amplitudes, 0)
        self._unmixing = self._output_scale[:, None] * self._rotation
        self._gram = self._scale_in_place(self._scalar_kernel.compute_gram(system.X))
        self._inverses = inverses_class(self._gram, self._amplitudes)

    def _scale_in_place(self, matrix: Array) -> Array:
        """Multiply the rows and the columns of `matrix` by the row scale, and return it."""
        if not (self._row_scale == 1).all():
            matrix *= self._row_scale
            matrix *= self._row_scale[:, None]
        return matrix

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        row_scale = self._row_scale[:, None, None]
        channel_rhs = _transform_outputs(self._unmixing.conj().T, rhs) * row_scale
        return LinearSolution(
            _transform_outputs(self._unmixing, self._inverses.solve_channels(channel_rhs)) * row_scale
        )

    def solve_with_intercepts(self, rhs: Array) -> tuple[Array, Array]:
        """Return the (n, T, k) coefficients and the (T, k) intercepts that fit `rhs`, with one more solve in all."""
        row_scale = self._row_scale[:, None, None]
        channel_rhs = _transform_outputs(self._unmixing.conj().T, rhs)
        augmented_rhs = np.concatenate([channel_rhs, np.ones((*self.system.shape, 1))], axis=2)
        solved = self._inverses.solve_channels(augmented_rhs * row_scale) * row_scale
        coef, solved_ones = np.split(solved, [rhs.shape[2]], axis=2)
        channel_intercept = coef.sum(axis=0) / solved_ones.sum(axis=0).real
        intercept = multiply_matrices(self._rotation, channel_intercept) / self._output_scale[:, None]
        return _transform_outputs(self._unmixing, coef - solved_ones * channel_intercept), intercept

    def compute_log_determinant(self) -> float:
        return self._inverses.compute_log_determinant() + float(np.log(self.system.observed_noise).sum())

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        return self.compute_gradient_from_solution(self.solve_system(rhs).values, count)

    def compute_gradient_from_solution(self, solution: Array, count: float) -> KernelGradient:
        """Return `compute_gradient` for the right-hand side whose solution is `solution`."""
        terms, noise_gradient = self.differentiate_scalar_kernel(solution, count)
        if self.system.kernel.is_scalar:
            return KernelGradient(terms, noise_gradient)
        return KernelGradient([TermGradient(terms[0].atom, self.differentiate_matrix(solution, count))], noise_gradient)

    @cached_property
    def _statistics(self) -> InverseStatistics:
        return self._inverses.compute_statistics()

    def _rotate_solution(self, solution: Array) -> Array:
        """Return the solution of each whitened channel."""
        return (
            _transform_outputs(self._rotation.conj().T / self._output_scale, solution) / self._row_scale[:, None, None]
        )

    def differentiate_scalar_kernel(self, solution: Array, count: float) -> KernelGradient:
        """Return the gradient by the scalar kernel and by the noise. It overwrites arrays, so call it only once."""
        weighted_sum, diagonals, _ = self._statistics
        noise_gradient = (
            count * self._row_scale[:, None] ** 2 * multiply_matrices(diagonals, abs(self._unmixing.T) ** 2)
        )
        noise_gradient -= np.einsum("itk,itk->it", solution, solution.conj()).real
        columns = (self._rotate_solution(solution) * np.sqrt(self._amplitudes)[:, None]).reshape(len(solution), -1)
        weights = self._scale_in_place(subtract_outer_product(weighted_sum, columns, count))
        del columns
        return KernelGradient(differentiate_weighted_gram(self._scalar_kernel, self.system.X, weights), noise_gradient)

    def differentiate_matrix(self, solution: Array, count: float) -> Array:
        """Return the gradient by the matrix A."""
        rotated = self._rotate_solution(solution)
        products = multiply_matrices(self._gram, rotated.reshape(len(rotated), -1)).reshape(rotated.shape)
        quadratic_part = multiply_matrices(_move_outputs_first(rotated).conj(), _move_outputs_first(products).T)
        channel_gradient = np.diag(count * self._statistics.traces) - quadratic_part
        return multiply_matrices(multiply_matrices(self._unmixing.conj(), channel_gradient), self._unmixing.T)


def _move_outputs_first(values: Array) -> Array:
    """Return (n, T, k) `values` with shape (T, n k)."""
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)


def _transform_outputs(matrix: Array, values: Array) -> Array:
    """Return `matrix` @ `values` for (n, T, k) `values`, as one matrix product unless k is large."""
    n, output_count, column_count = values.shape
    if column_count >= output_count:
        return matrix @ values
    rows = values.swapaxes(1, 2).reshape(-1, output_count)
    return multiply_matrices(rows, matrix.T).reshape(n, column_count, output_count).swapaxes(1, 2)


class SeparableMissingValueFactorization(MissingValueFactorization):
    """A `SeparableFactorization` with missing values.

    They add the log-determinant of the capacitance matrix, whose gradient is that of additional right-hand sides.
    """

    base: SeparableFactorization

    def __init__(self, base: SeparableFactorization, system: System) -> None:
        super().__init__(base, system)
        self.capabilities = LIKELIHOOD_CAPABILITIES

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        additional = multiply_matrices(self.correction.solved_basis, self.correction.root * np.sqrt(count))
        solution = np.concatenate([self.solve_system(rhs).values, additional.reshape(*self.system.shape, -1)], axis=2)
        terms, noise_gradient = self.base.compute_gradient_from_solution(solution, count)
        return KernelGradient(terms, noise_gradient * self.system.observed_mask)
