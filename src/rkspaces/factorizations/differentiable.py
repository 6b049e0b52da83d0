"""Factorizations with the capability GRADIENT: the dense one, and one for each output of a scalar kernel."""

from collections.abc import Callable

import numpy as np

from .._resources import split_range
from ..linalg.blas import get_routine
from ..linalg.cholesky import factorize_in_place, invert_cholesky
from ..records import Array, IllConditionedError
from .base import LIKELIHOOD_CAPABILITIES, Factorization, LinearSolution
from .channels import ChannelFactorization
from .cholesky import CholeskyFactorization
from .decoupling import Decoupling, Part
from .gradient import KernelGradient, differentiate_weighted_gram, sum_term_gradients
from .system import System

SINGULAR_COVARIANCE_MESSAGE = "the covariance of the observations is singular in double precision"

CLEAR_ROW_COUNT = 64
"""An upper triangle is zeroed in strips of this many rows, which avoids a mask of the full size."""


def factorize_covariance(matrix: Array) -> Array:
    """Overwrite the lower triangle of `matrix` by its Cholesky factor and return it, or raise if it is singular."""
    if not factorize_in_place(matrix, matrix.diagonal().real.copy()):
        raise IllConditionedError(SINGULAR_COVARIANCE_MESSAGE)
    return matrix


def invert_in_place(lower: Array) -> Array:
    """Overwrite the Cholesky factor L in `lower` by the lower triangle of inv(L L*), with zeros above it."""
    inverse = invert_cholesky(lower, overwrite=True)
    for rows in split_range(len(inverse), CLEAR_ROW_COUNT):
        inverse[rows, rows.stop :] = 0
        inverse[rows, rows] = np.tril(inverse[rows, rows])
    return inverse


def subtract_outer_product(lower: Array, columns: Array, scale: float = 1) -> Array:
    """Return the lower triangle of `scale` * `lower` - `columns` `columns`*, in place if the dtypes agree."""
    widest = columns if columns.dtype.kind == "c" else lower
    transpose_code = 2 if widest.dtype.kind == "c" else 1
    return get_routine("syrk", widest)(-1.0, columns.T, scale, lower.T, trans=transpose_code, overwrite_c=True).T


class DifferentiableCholesky(CholeskyFactorization):
    """The Cholesky factorization of the whole system, without pivoting."""

    capabilities = LIKELIHOOD_CAPABILITIES

    def __init__(self, system: System) -> None:
        super().__init__(system, factorize_covariance(system.compute_lower_triangle()))

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        system = self.system
        solution = system.gather_observed_entries(self.solve_system(rhs).values)
        weights = subtract_outer_product(invert_in_place(self.lower), solution, count)
        noise_gradient = system.scatter_observed_entries(weights.diagonal().real[:, None].copy())[:, :, 0]
        row_mask = system.observed_mask.any(axis=1)
        entry_mask = system.observed_mask[row_mask].reshape(-1)
        if not entry_mask.all():
            weights = _scatter_lower_triangle(weights, entry_mask)
        return KernelGradient(differentiate_weighted_gram(system.kernel, system.X[row_mask], weights), noise_gradient)


def _scatter_lower_triangle(lower: Array, mask: Array) -> Array:
    """Return the matrix with the triangle `lower` at the rows and columns of `mask`, and zeros elsewhere."""
    scattered = np.zeros((len(mask), len(mask)), lower.dtype)
    indices = np.flatnonzero(mask)
    for row, index in enumerate(indices):
        scattered[index, indices[: row + 1]] = lower[row, : row + 1]
    return scattered


class PerOutputFactorization(ChannelFactorization):
    """A scalar kernel with one differentiable factorization for each output, built by `factorize_output`."""

    def __init__(self, system: System, factorize_output: Callable[[System], Factorization]) -> None:
        parts = tuple(
            Part([output], System(system.kernel, system.X, 1, noise[:, None]))
            for output, noise in enumerate(system.entry_noise.T)
        )
        decoupling = Decoupling(system, system.output_count, parts)
        super().__init__(decoupling, [factorize_output(part.system) for part in parts])
        self.capabilities = LIKELIHOOD_CAPABILITIES

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        """Skip the columns of `rhs` that are zero for an output."""
        solution = np.zeros(rhs.shape, np.result_type(rhs, self.system.kernel.dtype))
        for output, component in enumerate(self.components):
            columns = np.flatnonzero(rhs[:, output].any(axis=0))
            if len(columns):
                solution[:, output, columns] = component.solve_system(rhs[:, output, columns][:, None]).values[:, 0]
        return LinearSolution(solution)

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        gradients = [
            component.compute_gradient(rhs[:, output, None], count) for output, component in enumerate(self.components)
        ]
        terms = sum_term_gradients([gradient.terms for gradient in gradients])
        return KernelGradient(terms, np.hstack([gradient.noise for gradient in gradients]))
