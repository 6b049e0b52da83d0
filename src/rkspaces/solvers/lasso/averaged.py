"""Row-scale Newton for a full mixing matrix whose outputs have different weights, in time linear in their number.

The normal operator C -> sum_g N_g C A_g' A_g couples all s T coefficients. With the mean of the normal matrices N_g in
place of each, a rotation decouples the outputs. That averaged operator preconditions conjugate gradients for the
coefficients at fixed scales. The averaged problem, shifted to have the true gradient, then gives the next scales.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...designs.reduced import ReducedProblem
from ...linalg.arrays import compute_row_norms, unstack_outputs
from ...linalg.blas import multiply_matrices
from ...linalg.conjugate_gradients import ConjugateGradients
from ...linalg.decompositions import compute_eigendecomposition
from ...linalg.least_squares import LeastSquaresBlock, compute_inner_product
from ...records import Array
from .subproblem import Subproblem, has_euclidean_penalty

MIN_COLUMN_COUNT = 6
MIN_COUPLED_ORDER = 400
"""With fewer columns or coefficients, factorizing the coupled normal matrix is faster."""

MAX_STEPS = 60
MAX_STALLED_STEPS = 6
"""The iteration fails after this number of steps, or of consecutive steps that do not lower the violation."""

MAX_CG_ITERATIONS = 1000
CG_TOLERANCE_RATIO = 0.01
"""Conjugate gradients stop at a gradient error of this multiple of the violation that a step aims at."""

FORCING_RATIO = 0.1
"""A step aims at this fraction of the current violation."""

MAX_LINE_SEARCH_TRIALS = 10
ARMIJO_FRACTION = 1e-4

type ScaleOptimizer = Callable[[Subproblem, ReducedProblem, Array], object]
"""A function that optimizes the scales of a reduced problem in place."""


def compute_violation(G: Array, eta: Array, threshold: float) -> float:
    """Return the relative violation of the optimality conditions. `G` is zero after a failed factorization."""
    if not G.any():
        return np.inf
    excess = compute_row_norms(G, 2) / threshold - 1
    return float(np.where(eta > 0, abs(excess), excess).max())


def prefers_averaged_newton(subproblem: Subproblem, reduced: ReducedProblem) -> bool:
    """Return whether the mixing and the weights couple so many outputs that iterating is faster than factorizing."""
    return (
        len(reduced.blocks) > 1
        and reduced.column_count >= MIN_COLUMN_COUNT
        and subproblem.coef.size >= MIN_COUPLED_ORDER
        and reduced.mixing_diagonal is None
        and has_euclidean_penalty(subproblem.design, subproblem.p)
    )


class _CoupledRidge:
    """The ridge problems of `reduced`, in which row j of the coefficients is `eta`[j] times its negative gradient.

    Coefficients and gradients are stacked, as X is in `designs.reduced`.
    """

    def __init__(self, reduced: ReducedProblem) -> None:
        assert reduced.mixing is not None
        self._reduced = reduced
        self._mixing = reduced.mixing
        self._mean_normal = np.asarray(sum(len(block.columns) * block.normal for block in reduced.blocks))
        self._mean_normal /= reduced.column_count
        _, gains, right_rotation = np.linalg.svd(reduced.mixing)
        self._squared_gains = gains**2
        self._rotation = np.ascontiguousarray(right_rotation.T)
        self._rhs = np.empty((len(self._mean_normal), reduced.column_count), reduced.blocks[0].rhs.dtype)
        for block in reduced.blocks:
            self._rhs[:, block.columns] = block.rhs

    def _apply_normals(self, X: Array) -> Array:
        """Return each column of X A' times its own normal matrix."""
        mixed = multiply_matrices(X, self._mixing.T).astype(np.result_type(X, self._mixing, self._mean_normal))
        for block in self._reduced.blocks:
            mixed[:, block.columns] = multiply_matrices(block.normal, mixed[:, block.columns])
        return mixed

    def compute_negative_gradient(self, X: Array) -> Array:
        """Return the negative gradient of the loss at `X`."""
        return multiply_matrices(self._rhs - self._apply_normals(X), self._mixing.conj())

    def solve_ridge(self, eta: Array, start: Array, max_error: float) -> Array:
        """Return the coefficients at the scales `eta`, from `start`, with an error in the gradient of `max_error`."""
        roots = np.sqrt(np.repeat(eta, self._reduced.width))[:, None]
        active_mask = roots > 0
        inverse_roots = np.divide(1, roots, out=np.zeros_like(roots), where=active_mask)
        start = start * active_mask
        gradient_error = active_mask * self.compute_negative_gradient(start) - inverse_roots**2 * start
        error_norm = float(np.linalg.norm(gradient_error))
        if error_norm <= max_error:
            return start

        eigenvalues, eigenvectors = compute_eigendecomposition(roots * self._mean_normal * roots.T)
        denominators = 1 + np.maximum(eigenvalues, 0)[:, None] * self._squared_gains
        apply_preconditioner = partial(self._solve_averaged, eigenvectors * active_mask, denominators)
        weights = np.broadcast_to(inverse_roots**2, start.shape).reshape(-1, 1)
        rhs = (roots * gradient_error).reshape(-1, 1)
        iteration = ConjugateGradients(rhs, weights, max_error / error_norm, MAX_CG_ITERATIONS)
        while iteration.is_running:
            iteration.update_direction(apply_preconditioner)
            direction = iteration.direction.reshape(start.shape)
            curvature = multiply_matrices(self._apply_normals(roots * direction), self._mixing.conj())
            iteration.update_solution((direction + roots * curvature).reshape(-1, 1))
        return start + roots * iteration.solution.reshape(start.shape)

    def _solve_averaged(self, eigenvectors: Array, denominators: Array, residual: Array) -> Array:
        """Solve the averaged system for a flattened `residual`, in the eigenbases of the rows and the outputs."""
        rotated = multiply_matrices(residual.reshape(denominators.shape), self._rotation)
        coordinates = multiply_matrices(eigenvectors.conj().T, rotated) / denominators
        return multiply_matrices(multiply_matrices(eigenvectors, coordinates), self._rotation.conj().T).reshape(-1, 1)

    def build_averaged_problem(self, X: Array) -> ReducedProblem:
        """Return the problem with the mean normal matrix whose gradient at `X` is the true one."""
        averaged_product = multiply_matrices(self._mean_normal, multiply_matrices(X, self._mixing.T))
        rhs = self._rhs - self._apply_normals(X) + averaged_product
        block = LeastSquaresBlock.from_normal(np.arange(rhs.shape[1]), self._mean_normal, rhs)
        return ReducedProblem([block], self._reduced.width, self._mixing)


def solve_by_averaged_newton(
    subproblem: Subproblem, reduced: ReducedProblem, eta: Array, optimize_scales: ScaleOptimizer
) -> Array | None:
    """Optimize the scales `eta` in place. Return the coefficients, or None if they miss the tolerance."""
    threshold = subproblem.threshold
    width = reduced.width
    ridge = _CoupledRidge(reduced)
    max_error = CG_TOLERANCE_RATIO * min(subproblem.tolerance, FORCING_RATIO) * threshold

    def solve_at_scales(scales: Array, start: Array) -> tuple[Array, Array]:
        X = ridge.solve_ridge(scales, start, max_error)
        return X, unstack_outputs(ridge.compute_negative_gradient(X), width)

    X, G = solve_at_scales(eta, np.zeros((len(eta) * width, reduced.column_count), subproblem.design.dtype))
    min_violation = np.inf
    stall_count = 0
    for _ in range(MAX_STEPS):
        violation = compute_violation(G, eta, threshold)
        if violation < subproblem.tolerance:
            return unstack_outputs(X, width)
        stall_count = 0 if violation < min_violation else stall_count + 1
        min_violation = min(violation, min_violation)
        if stall_count >= MAX_STALLED_STEPS:
            break
        target_eta = eta.copy()
        model = replace(subproblem, tolerance=FORCING_RATIO * min(violation, 1))
        optimize_scales(model, ridge.build_averaged_problem(X), target_eta)
        step = target_eta - eta
        derivative = _compute_mean_derivative(step, G, G, threshold)
        for trial in range(MAX_LINE_SEARCH_TRIALS):
            trial_eta = eta + 0.5**trial * step
            trial_X, trial_G = solve_at_scales(trial_eta, X)
            if _compute_mean_derivative(step, G, trial_G, threshold) <= ARMIJO_FRACTION * derivative:
                break
        else:
            break
        eta[:] = trial_eta
        X = trial_X
        G = trial_G
    return None


def _compute_mean_derivative(step: Array, G: Array, trial_G: Array, threshold: float) -> float:
    """Return the change in the objective over the length of a `step` in the scales, from the gradients at its ends."""
    return (threshold**2 * float(step.sum()) - compute_inner_product(step[:, None] * G, trial_G)) / 2
