"""The density of a factor model with its gradient: exact, or as a block Vecchia approximation of linear cost."""

from typing import NamedTuple

import numpy as np

from ...data.subsampling import permute_rows
from ...factorizations.factor_model import FactorGradient, FactorModel, FactorModelFactorization
from ...factorizations.gradient import TermGradient, sum_term_gradients
from ...factorizations.separable import SeparableFactorization, SpectralInverses, is_separable
from ...factorizations.system import System
from ...factorizations.vecchia.scheduling import gather_system
from ...kernels.base import Kernel
from ...linalg.blas import multiply_matrices
from ...records import Array
from ...vecchia.conditioning import ConditionedBlock, build_block_layout, list_blocks
from ...vecchia.metric import compute_search_coordinates


class FactorDensity(NamedTuple):
    """The `value` of -2 log likelihood, the (n, T) coefficients `coef`, and the `gradient` of that value."""

    value: float
    coef: Array
    gradient: FactorGradient


def plan_blocks(kernel: Kernel, X: Array, neighbor_count: int | None) -> list[ConditionedBlock] | None:
    """Return blocks of `neighbor_count` rows that are conditioned on as many, or None for the exact density."""
    if neighbor_count is None or len(X) <= 2 * neighbor_count:
        return None
    points = compute_search_coordinates(kernel, X)
    return list_blocks(build_block_layout(points, permute_rows(len(X)), neighbor_count, neighbor_count))


def compute_factor_density(
    system: System, model: FactorModel, targets: Array, has_intercepts: bool, blocks: list[ConditionedBlock] | None
) -> FactorDensity:
    """Return the density of the centered `targets`. The kernel of `system` is the scalar one of `model`.

    The exact density is that at the best intercepts. With `blocks` the intercepts are 0, and the density is the sum
    over the blocks of that of all their rows, minus that of their conditioning rows.
    """
    if blocks is None:
        return _compute_exact_density(system, model, targets, has_intercepts)
    value = 0.0
    coef = np.zeros(targets.shape)
    noise_gradient = np.zeros(targets.shape)
    loading_gradient = np.zeros(model.loadings.shape)
    amplitude_gradient = np.zeros(model.amplitudes.shape)
    term_gradients = []
    for own_rows, conditioning_rows in blocks:
        for sign, rows in (1, np.r_[conditioning_rows, own_rows]), (-1, conditioning_rows):
            if not len(rows):
                continue
            density = _compute_exact_density(gather_system(system, rows), model, targets[rows], False)
            value += sign * density.value
            coef[rows] += sign * density.coef
            noise_gradient[rows] += sign * density.gradient.noise
            loading_gradient += sign * density.gradient.loadings
            amplitude_gradient += sign * density.gradient.amplitudes
            term_gradients.append([_scale_term_gradient(term, sign) for term in density.gradient.terms])
    gradient = FactorGradient(sum_term_gradients(term_gradients), loading_gradient, amplitude_gradient, noise_gradient)
    return FactorDensity(value, coef, gradient)


def _scale_term_gradient(gradient: TermGradient, factor: float) -> TermGradient:
    atom_gradients = {name: factor * value for name, value in gradient.atom.items()}
    return TermGradient(atom_gradients, np.asarray(factor * gradient.matrix))


def _compute_exact_density(system: System, model: FactorModel, targets: Array, has_intercepts: bool) -> FactorDensity:
    rhs = targets[:, :, None]
    if system.is_complete and is_separable(system):
        separable = SeparableFactorization(system, SpectralInverses, model.build_output_matrix())
        coef = separable.solve_with_intercepts(rhs)[0] if has_intercepts else separable.solve_system(rhs).values
        log_determinant = separable.compute_log_determinant()
        terms, noise_gradient = separable.differentiate_scalar_kernel(coef, 1)
        matrix_gradient = separable.differentiate_matrix(coef, 1)
        loading_gradient = 2 * multiply_matrices(matrix_gradient, model.loadings)
        gradient = FactorGradient(terms, loading_gradient, matrix_gradient.diagonal(), noise_gradient)
    else:
        factorization = FactorModelFactorization(system, model)
        coef = (factorization.project_intercepts() if has_intercepts else factorization).solve_system(rhs).values
        log_determinant = factorization.compute_log_determinant()
        gradient = factorization.compute_factor_gradient(coef[:, :, 0])
    quadratic_form = np.einsum("itk,itk->", rhs, coef)
    value = log_determinant + quadratic_form + system.observed_count * np.log(2 * np.pi)
    return FactorDensity(float(value if quadratic_form >= 0 else np.nan), coef[:, :, 0], gradient)
