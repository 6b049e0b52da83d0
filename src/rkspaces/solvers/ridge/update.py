"""Ridge fits that start from an earlier one: with appended rows, or under another kernel."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...data.duplicates import find_unique_rows
from ...data.problem import Problem, apply_noise, interleave_gradients, merge_interpolation_rows
from ...factorizations.planner import update_kernel
from ...records import Array, IllConditionedError
from .posterior import ExactPosterior
from .problem import RidgeProblem
from .scaling import compute_group_maxima, label_coupled_outputs
from .solve import RidgeSolution, solve_ridge


def recover_targets(ridge: RidgeProblem, reg: float, intercept: Array) -> RidgeProblem:
    """Return `ridge`, which has a fit's coefficients c in place of Y, with the targets y = f(x) + reg W c / w."""
    coef = ridge.problem.Y
    system = ridge.build_system(reg)
    Y = system.multiply_kernel(coef) + np.where(system.observed_mask, system.noise, 0) * coef
    Y = Y + intercept.repeat(ridge.stride) * ridge.value_mask
    return replace(ridge, problem=replace(ridge.problem, Y=np.where(system.observed_mask, Y, 0)))


def solve_with_kernel(ridge: RidgeProblem, reg: float, posterior: ExactPosterior | None) -> RidgeSolution:
    """Solve `ridge`, updating the factorization of a `posterior` under another kernel if that is cheaper."""
    factorization = None
    if posterior is not None:
        with suppress(IllConditionedError, MemoryError):
            factorization = update_kernel(
                posterior.factorization, ridge.lifted_kernel, posterior.iteration_count, cost_model=ridge.cost_model
            )
    return solve_ridge(ridge, reg, factorization=factorization)


def solve_with_rows(
    ridge: RidgeProblem, reg: float, new_data: Problem, posterior: ExactPosterior | None
) -> RidgeSolution:
    """Solve for the rows of `ridge` and of `new_data` at the same reg W, extending the factorization of `posterior`.

    If `ridge` has derivatives and `new_data` has none, they are missing values.
    """
    problem = _concatenate_problems(ridge.problem, _pad_derivatives(new_data, ridge))
    if not reg:
        matched = _match_repeated_targets(problem, ridge)
        problem = merge_interpolation_rows(matched)
        if problem is not matched:
            posterior = None  # a repeated input may fill a missing value of an old row
    reg = reg * ridge.problem.total_weight / problem.total_weight
    ridge = replace(ridge, problem=problem)
    factorization = None
    if posterior is not None and posterior.factorization.system.kernel == ridge.lifted_kernel:
        with suppress(IllConditionedError, MemoryError):
            factorization = posterior.append_rows(ridge.build_system(reg))
    return solve_ridge(ridge, reg, factorization=factorization, reuse_factorization=True)


def extend_gaussian_process(
    ridge: RidgeProblem, noise: Array, new_data: Problem, new_noise: Array, posterior: ExactPosterior | None
) -> RidgeSolution:
    """Call `solve_with_rows` for a fit with the standard deviations `noise`, and new rows with `new_noise`."""
    weighted_data = apply_noise(_pad_derivatives(new_data, ridge), new_noise, ridge.stride)
    if ridge.stride > 1 and not np.allclose(ratios := _compute_derivative_weight_ratios(ridge, noise), 1):
        weighted_data = replace(weighted_data, weights=weighted_data.entry_weights * ratios)
    solution = solve_with_rows(ridge, 1 / ridge.problem.total_weight, weighted_data, posterior)
    if noise.ndim == 1 and np.array_equal(noise, new_noise):
        return replace(solution, noise=noise)
    output_count = noise.shape[-1]
    old_rows = np.broadcast_to(noise, (len(ridge.problem.X), output_count))
    new_rows = np.broadcast_to(new_noise, (len(new_data.X), output_count))
    return replace(solution, noise=np.vstack([old_rows, new_rows]))


def _compute_derivative_weight_ratios(ridge: RidgeProblem, noise: Array) -> Array:
    """Return the weight of each column relative to its output's 1 / `noise`², which is 1 unless it was learned."""
    ratios = ridge.problem.entry_weights * noise.repeat(ridge.stride, axis=-1) ** 2
    return np.array([np.median(column[column > 0]) if (column > 0).any() else 1.0 for column in ratios.T])


def _pad_derivatives(problem: Problem, ridge: RidgeProblem) -> Problem:
    """Give `problem` the columns of `ridge`, by inserting derivatives of zero weight if it has none."""
    if problem.Y.shape[1] == ridge.problem.Y.shape[1]:
        return problem
    zeros = np.zeros((*problem.Y.shape, ridge.stride - 1))
    weights = interleave_gradients(problem.entry_weights, zeros)
    return replace(problem, Y=interleave_gradients(problem.Y, zeros), weights=weights)


def _concatenate_problems(first: Problem, second: Problem) -> Problem:
    weights = None
    if first.weights is not None or second.weights is not None:
        column_count = 1 if first.has_shared_weights and second.has_shared_weights else None
        weights = np.vstack([first.entry_weights[:, :column_count], second.entry_weights[:, :column_count]])
    return replace(
        first,
        X=np.vstack([first.X, second.X]),
        Y=np.vstack([first.Y, second.Y]),
        weights=weights,
        kept=np.concatenate([first.rows, first.given_rows + second.rows]),
        given_rows=first.given_rows + second.given_rows,
    )


def _match_repeated_targets(problem: Problem, old_ridge: RidgeProblem) -> Problem:
    """Replace each old target by that of a new row at the same input, if they agree to the accuracy of the solve.

    The targets of a loaded interpolant are recovered from its coefficients, so they have the error of its solve.
    """
    old_row_count = len(old_ridge.problem.X)
    first_rows, inverse = find_unique_rows(problem.X)
    old_rows = first_rows[inverse[old_row_count:]]
    rows, columns = np.nonzero(problem.entry_weights[old_row_count:] * (old_rows < old_row_count)[:, None])
    if not len(rows):
        return problem
    old_rows = old_rows[rows]
    new_targets = problem.Y[old_row_count + rows, columns]
    tolerances = old_ridge.residual_tol * _compute_error_scales(old_ridge)
    match_mask = abs(problem.Y[old_rows, columns] - new_targets) <= tolerances[columns]
    match_mask &= problem.entry_weights[old_rows, columns] > 0
    Y = problem.Y.copy()
    Y[old_rows[match_mask], columns[match_mask]] = new_targets[match_mask]
    return replace(problem, Y=Y)


def _compute_error_scales(ridge: RidgeProblem) -> Array:
    """Return the magnitude to which the error of a solve is proportional in each column of Y.

    It is that of the column plus the largest among the coupled columns, converted by their prior standard deviations.
    """
    X = ridge.problem.X
    Y = ridge.problem.Y
    deviations = np.sqrt(ridge.build_system(0.0).compute_prior_variance(X).max(axis=0))
    centered_magnitudes = abs(ridge.center_targets()[0]).max(axis=0)
    standardized_magnitudes = centered_magnitudes / np.where(deviations > 0, deviations, np.inf)
    labels = label_coupled_outputs(ridge.kernel, Y.shape[1] // ridge.stride, X.shape[1]).repeat(ridge.stride)
    return abs(Y).max(axis=0) + deviations * compute_group_maxima(standardized_magnitudes, labels)
