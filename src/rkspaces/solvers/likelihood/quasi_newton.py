"""Bound-constrained minimization by Newton steps on the information matrix with BFGS corrections."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ..._progress import track_progress
from ...linalg.cholesky import compute_cholesky, solve_cholesky
from ...records import Array
from .objective import Evaluation, Likelihood
from .transforms import MAX_STEP, TINY

HISTORY_LENGTH = 6
MAX_HISTORY_DISTANCE = 1.5
"""The BFGS correction uses at most this many earlier iterates, within this distance of the current one."""

HESSIAN_REFRESH_DISTANCE = 0.2
"""The information matrix is recomputed once a coordinate has moved this far."""

POWELL_THRESHOLD = 0.2
"""Powell's damping keeps the curvature along a step above this fraction of the predicted curvature."""

EARLY_STOP_FACTOR = 30
MAX_QUADRATIC_DECREASE = 0.6
"""A step that predicts under this multiple of `tol` may be the last, if the objective is nearly quadratic.

A quadratic falls by half of the first-order prediction, so a larger fraction indicates slower convergence.
"""

MAX_RECOVERY_FACTOR = 2
"""The objective rarely falls by more than this multiple of the first-order prediction of a Newton step."""

MIN_VARIANCE_GROWTH = 10
MIN_REACTIVATION_GAIN = 10
REACTIVATION_STEP_LENGTHS = (1, 0.05)
"""A variance is reactivated if a Newton step in it predicts this growth factor and this multiple of `tol`."""

RELATIVE_DAMPING = 1e-12
ABSOLUTE_DAMPING = 1e-9
"""The initial Levenberg-Marquardt damping, which makes a semidefinite Hessian definite."""

INDEFINITE_DAMPING_GROWTH = 100
LONG_STEP_DAMPING_GROWTH = 4
MIN_DAMPING_PER_GRADIENT = 1e-3
MIN_DAMPING_PER_CURVATURE = 1e-6
MAX_DAMPING_ITER = 200
"""The increase of the damping after a failed factorization, and for coordinates whose step exceeds `MAX_STEP`."""

ARMIJO_FRACTION = 1e-4
BACKTRACKING_RANGE = (0.1, 0.5)
MAX_LINE_SEARCH_ITER = 8
MIN_DECREASE_FRACTION = 0.1
"""The line search backtracks by quadratic interpolation until it predicts less than this fraction of `tol`."""


class Minimum(NamedTuple):
    """The result of a minimization, without the factorization that an `Evaluation` holds."""

    x: Array
    value: float
    converged: bool
    iteration_count: int
    rhs: Array
    coef: Array

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, converged: bool, iteration_count: int) -> Self:
        return cls(evaluation.x, evaluation.value, converged, iteration_count, evaluation.rhs, evaluation.coef)


class _Iterate(NamedTuple):
    x: Array
    gradient: Array


def minimize_objective(
    objective: Likelihood,
    current: Evaluation,
    compute_information: Callable[[Evaluation], Array],
    tol: float,
    max_iter: int,
    max_value: float = np.inf,
) -> Minimum:
    """Descend from `current` until the predicted decrease is below `tol`, or is hidden by rounding error.

    The search is abandoned once its steps predict that the objective stays above `max_value`.
    """
    low = objective.hyperparameters.low
    high = objective.hyperparameters.high
    history = list[_Iterate]()
    information = compute_information(current)
    information_x = current.x
    previous_decrease = 0.0
    with track_progress("Learning") as progress:
        for iteration in range(max_iter):
            x = current.x
            if abs(x - information_x).max() > HESSIAN_REFRESH_DISTANCE:
                information = compute_information(current)
                information_x = x
            gradient = current.compute_gradient()
            uncorrected = information + current.compute_transform_curvature()
            history = [old for old in history[-HISTORY_LENGTH:] if abs(old.x - x).max() < MAX_HISTORY_DISTANCE]
            history.append(_Iterate(x, gradient))

            improved = None
            for hessian in _apply_bfgs_updates(uncorrected, history), uncorrected:
                step = _compute_newton_step(hessian, gradient, low - x, high - x)
                predicted_decrease = -float(gradient @ step)
                if predicted_decrease < tol:
                    break
                if iteration and current.value - MAX_RECOVERY_FACTOR * predicted_decrease > max_value:
                    return Minimum.from_evaluation(current, False, iteration)
                improved = _search_line(objective, current, step, predicted_decrease, tol)
                if improved is not None:
                    break
                history = history[-1:]

            if improved is None or _is_final_step(
                current.value - improved.value, predicted_decrease, previous_decrease, tol
            ):
                final = improved or current
                improved = _reactivate_variances(objective, final, gradient, information.diagonal(), tol)
                if improved is None:
                    return Minimum.from_evaluation(final, True, iteration + (final is not current))
            current = improved
            previous_decrease = predicted_decrease
            progress.advance(log_likelihood=-current.value)
    return Minimum.from_evaluation(current, False, max_iter)


def _is_final_step(actual_decrease: float, predicted_decrease: float, previous_decrease: float, tol: float) -> bool:
    """Return whether, at the current rate of convergence, the next step would predict less than `tol`."""
    is_small = predicted_decrease < EARLY_STOP_FACTOR * tol
    is_converging = predicted_decrease**2 < tol * previous_decrease
    is_quadratic = actual_decrease < MAX_QUADRATIC_DECREASE * predicted_decrease
    return is_small and is_converging and is_quadratic


def _reactivate_variances(
    objective: Likelihood, current: Evaluation, gradient: Array, information_diagonal: Array, tol: float
) -> Evaluation | None:
    """Take a Newton step in the variances that are near 0 but should grow, and return the result if it is better.

    The gradient with respect to the logarithm of such a variance vanishes, so ordinary steps do not move it.
    """
    hyperparameters = objective.hyperparameters
    growth = -gradient / np.maximum(information_diagonal, TINY)
    near_zero_mask = hyperparameters.variance_mask & (information_diagonal > 0) & (growth > MIN_VARIANCE_GROWTH)
    near_zero_mask &= -gradient * growth > MIN_REACTIVATION_GAIN * tol
    if not near_zero_mask.any():
        return None
    growth = np.where(near_zero_mask, growth, 0)
    for step_length in REACTIVATION_STEP_LENGTHS:
        trial = objective(np.minimum(current.x + np.log1p(step_length * growth), hyperparameters.high))
        if trial is not None and trial.value < current.value - tol:
            return trial
    return None


def _apply_bfgs_updates(hessian: Array, history: list[_Iterate]) -> Array:
    """Return `hessian` after a BFGS update with Powell's damping for each step of `history`."""
    for old, new in pairwise(history):
        step = new.x - old.x
        change = new.gradient - old.gradient
        predicted_change = hessian @ step
        predicted_curvature = step @ predicted_change
        if not predicted_curvature > 0:
            continue
        curvature = step @ change
        if curvature < POWELL_THRESHOLD * predicted_curvature:
            weight = (1 - POWELL_THRESHOLD) * predicted_curvature / (predicted_curvature - curvature)
            change = predicted_change + weight * (change - predicted_change)
        hessian = hessian + np.outer(change, change / (step @ change))
        hessian -= np.outer(predicted_change, predicted_change / predicted_curvature)
    return hessian


def _compute_newton_step(hessian: Array, gradient: Array, low: Array, high: Array) -> Array:
    """Return a descent step between `low` and `high`, with damping on coordinates that would exceed `MAX_STEP`."""
    active_mask = ((low >= 0) & (gradient > 0)) | ((high <= 0) & (gradient < 0))
    free_mask = ~active_mask
    diagonal = hessian.diagonal()
    damping = RELATIVE_DAMPING * abs(diagonal) + ABSOLUTE_DAMPING
    min_damping = np.maximum(MIN_DAMPING_PER_GRADIENT * abs(gradient), MIN_DAMPING_PER_CURVATURE * diagonal)
    step = np.zeros(len(gradient))
    for _ in range(MAX_DAMPING_ITER):
        if not free_mask.any():
            break
        try:
            lower = compute_cholesky(hessian[np.ix_(free_mask, free_mask)] + np.diag(damping[free_mask]))
        except np.linalg.LinAlgError:
            damping *= INDEFINITE_DAMPING_GROWTH
            continue
        reduced_gradient = gradient + hessian @ np.where(free_mask, 0, step)
        step[free_mask] = -solve_cholesky(lower, reduced_gradient[free_mask])
        if (long_mask := abs(step) > MAX_STEP).any():
            damping[long_mask] = np.maximum(LONG_STEP_DAMPING_GROWTH * damping, min_damping)[long_mask]
        elif (outside_mask := (step < low) | (step > high)).any():
            step = np.clip(step, low, high)
            free_mask = free_mask & ~outside_mask
        else:
            break
    if not gradient @ step < 0:
        step = -gradient / (abs(diagonal) + abs(gradient) + ABSOLUTE_DAMPING)
    return np.clip(step, low, high)


def _search_line(
    objective: Likelihood, current: Evaluation, step: Array, predicted_decrease: float, tol: float
) -> Evaluation | None:
    """Backtrack along `step` until the Armijo condition holds, or return None."""
    step_length = 1.0
    for _ in range(MAX_LINE_SEARCH_ITER):
        trial = objective(objective.hyperparameters.clip_coordinates(current.x + step_length * step))
        increase = np.inf if trial is None else trial.value - current.value
        linear_decrease = step_length * predicted_decrease
        if increase <= -ARMIJO_FRACTION * linear_decrease:
            return trial
        del trial  # frees its factorization before the next one is built
        step_length *= np.clip(linear_decrease / (2 * (increase + linear_decrease)), *BACKTRACKING_RANGE)
        if step_length * predicted_decrease < MIN_DECREASE_FRACTION * tol:
            break
    return None
