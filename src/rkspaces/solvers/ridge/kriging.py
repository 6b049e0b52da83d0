"""The kriging weights of an exact fit, and the cross-covariances and variance derivatives that follow from them."""

from collections.abc import Callable

import numpy as np

from ..._resources import split_range
from ...factorizations.decoupling import Decoupling
from ...factorizations.intercepts import InterceptSolution, InterceptSolver
from ...factorizations.system import System, compute_work_entry_count
from ...factorizations.woodbury import WoodburyFactorization
from ...kernels.base import Kernel
from ...records import Array

MIN_CROSS_BLOCK_SIZE = 256
"""A smaller block of a cross-covariance is dominated by the fixed cost of a call."""
MAX_JACOBIAN_BLOCK_SIZE = 128
"""The derivatives at (z, z) are the diagonal of a block, whose cost is quadratic in this number of points."""
WOODBURY_REFINEMENT_COUNT = 2
"""Woodbury's identity is not backward stable. Each step of iterative refinement squares its relative residual."""


def solve_with_refinement(solver: InterceptSolver, rhs: Array) -> InterceptSolution:
    """Solve for the (n, T, k) `rhs` with a residual as small as that of a Cholesky factorization."""
    factorization = solver.factorization
    coef, intercept, iteration_count = solver.solve_system(rhs)
    if any(isinstance(component, WoodburyFactorization) for component in factorization.iterate_tree()):
        system = factorization.system
        noise = np.where(system.observed_mask, system.noise, 0)[:, :, None]
        for _ in range(WOODBURY_REFINEMENT_COUNT):
            correction = solver.solve_system(rhs - factorization.multiply_kernel(coef) - noise * coef - intercept)
            coef = coef + correction.coef
            intercept = intercept + correction.intercept
    return InterceptSolution(coef, intercept, iteration_count)


def _compute_kriging_rhs(system: System, Z: Array) -> Array:
    """Return K(X, Z) with shape (n, T, m, T)."""
    return system.compute_gram(system.X, Z).reshape(*system.shape, len(Z), system.output_count)


def solve_kriging_system(solver: InterceptSolver, intercept_mask: Array, rhs: Array) -> tuple[Array, Array]:
    """Return the (n, T, m V) weights c and the (T, m V) multipliers b of the best unbiased predictions at m points Z.

    `rhs` is K(X, Z) for V evenly spaced outputs at Z, with shape (n, T, m, V), and is overwritten.
    They solve (K + noise) c + U b = K(X, Z) and U* c = U(Z)*, where U indicates the outputs in `intercept_mask`. The
    constraint is met by a weight of 1 on one observation of each such output, and `solver` finds the remainder.
    """
    system = solver.factorization.system
    stride = system.output_count // rhs.shape[3]
    outputs = np.flatnonzero(intercept_mask & system.observed_mask.any(axis=0))
    rows = system.entry_noise[:, outputs].argmin(axis=0)
    for row, output in zip(rows, outputs):
        column = system.compute_gram(system.X, system.X[[row]])[:, output].reshape(system.shape)
        column[row, output] += system.entry_noise[row, output]
        rhs[:, :, :, output // stride] -= column[:, :, None]
    solution = solve_with_refinement(solver, rhs.reshape(*system.shape, -1))
    weights = solution.coef.reshape(rhs.shape)
    weights[rows, outputs, :, outputs // stride] += 1
    return weights.reshape(*system.shape, -1), solution.intercept


def compute_cross_covariance(solver: InterceptSolver, intercept_mask: Array, X: Array, Z: Array) -> Array:
    """Return the posterior covariance between the points `X` and `Z`, with one solve for each entry of `Z`."""
    system = solver.factorization.system
    covariance = system.compute_gram(X, Z)
    for points in system.split_queries(len(Z)):
        weights, multipliers = solve_kriging_system(solver, intercept_mask, _compute_kriging_rhs(system, Z[points]))
        explained = system.kernel.apply_gram(X, system.X, weights) + multipliers
        columns = slice(points.start * system.output_count, points.stop * system.output_count)
        covariance[:, columns] -= _cast_like(explained.reshape(len(covariance), -1), system.kernel)
    return covariance


def tile_cross_covariance(compute_covariance: Callable[[Array], Array], X: Array, Z: Array) -> Array:
    """Return the covariance between `X` and the fewer points `Z`, from that of each block of `X` joined with `Z`."""
    blocks = []
    for rows in split_range(len(X), max(len(Z), MIN_CROSS_BLOCK_SIZE)):
        points = np.vstack([X[rows], Z])
        joint = compute_covariance(points)
        start = len(joint) // len(points) * (rows.stop - rows.start)
        blocks.append(joint[:start, start:].copy())
    return np.concatenate(blocks)


def _cast_like(values: Array, kernel: Kernel) -> Array:
    """Drop the imaginary rounding error of `values` if `kernel` is real."""
    return values.real if kernel.is_real else values


def compute_gram_jacobian(kernel: Kernel, output_count: int, stride: int, Z: Array, X: Array) -> Array:
    """Return the derivatives of K(z, x) by z, with shape (d, m, T / `stride`, n T), for T = `output_count`.

    With a `stride` above 1, each output of `kernel` is followed by its derivatives, which are read from there.
    """
    m, dimension = Z.shape
    if stride > 1:
        gram = System(kernel, X, output_count, np.zeros((len(X), 1))).compute_gram(Z, X)
        return np.moveaxis(gram.reshape(m, -1, stride, gram.shape[1])[:, :, 1:], 2, 0)
    orders = [((axis,), ()) for axis in range(dimension)]
    jacobian = np.zeros((dimension, m, output_count, len(X) * output_count), kernel.dtype)
    for term in kernel.terms:
        width = term.atom.width(dimension)
        partials = term.atom.partials(Z, X, orders).reshape(dimension, m, 1, width, len(X), 1, width)
        matrix = term.expand_matrix(output_count, dimension)
        jacobian += _cast_like(partials * matrix[:, None, None, :, None], kernel).reshape(jacobian.shape)
    return jacobian


def compute_prior_variance_jacobian(kernel: Kernel, output_count: int, stride: int, Z: Array) -> Array:
    """Return the (m, T / `stride`, d) derivatives of the diagonal of K(z, z)."""
    m, dimension = Z.shape
    if all(atom.stationary for atom, _ in kernel.terms):
        return np.zeros((m, output_count // stride, dimension))
    jacobian = compute_gram_jacobian(kernel, output_count, stride, Z, Z)[..., ::stride]
    return 2 * np.einsum("aitit->ita", jacobian.reshape(dimension, m, -1, m, output_count // stride)).real


def compute_variance_jacobian(system: System, weights: Array, stride: int, Z: Array) -> Array:
    """Return the (m, T / `stride`, d) derivatives of the variances at `Z`.

    The (n T, m T / `stride`) kriging `weights` minimize the variance, so their own derivatives do not contribute.
    """
    kernel = system.kernel
    gram_jacobian = compute_gram_jacobian(kernel, system.output_count, stride, Z, system.X)
    value_weights = weights.reshape(len(weights), len(Z), -1)
    explained = np.einsum("aitj,jit->ita", gram_jacobian, value_weights).real
    return compute_prior_variance_jacobian(kernel, system.output_count, stride, Z) - 2 * explained


def split_jacobian_queries(Z: Array, row_count: int, output_count: int) -> list[slice]:
    """Split `Z` into blocks whose derivatives with respect to `row_count` rows fit in the temporary arrays."""
    entries_per_point = Z.shape[1] * max(row_count, MAX_JACOBIAN_BLOCK_SIZE) * output_count**2
    return split_range(len(Z), min(compute_work_entry_count() // entries_per_point, MAX_JACOBIAN_BLOCK_SIZE))


def compute_exact_variance_jacobian(solver: InterceptSolver, intercept_mask: Array, stride: int, Z: Array) -> Array:
    """Return the (m, T / `stride`, d) derivatives of the posterior variances, with one solve for each entry."""
    system = solver.factorization.system
    blocks = []
    for points in split_jacobian_queries(Z, *system.shape):
        weights = solve_kriging_system(solver, intercept_mask, _compute_kriging_rhs(system, Z[points]))[0]
        value_weights = weights.reshape(system.entry_count, -1)[:, ::stride]
        blocks.append(compute_variance_jacobian(system, value_weights, stride, Z[points]))
    return np.concatenate(blocks)


def join_variance_jacobians(decoupling: Decoupling, jacobians: list[Array], stride: int) -> Array:
    """Return the (m, T / `stride`, d) variance derivatives of a system from the `jacobians` of its parts."""
    pieces = [
        np.tile(jacobian.repeat(stride, axis=1), len(part.channels))
        for part, jacobian in zip(decoupling.parts, jacobians)
    ]
    squared_mixing = None if decoupling.mixing is None else abs(decoupling.mixing) ** 2
    return decoupling.join_channels(pieces, squared_mixing)[:, ::stride]


def convert_variance_jacobian(variance_jacobian: Array, variances: Array) -> Array:
    """Return the (m, T, d) derivatives of the square roots of the (m, T) `variances`, and 0 where those vanish."""
    denominators = 2 * np.sqrt(np.maximum(variances, 0))[:, :, None]
    return np.divide(variance_jacobian, denominators, out=np.zeros(variance_jacobian.shape), where=denominators > 0)
