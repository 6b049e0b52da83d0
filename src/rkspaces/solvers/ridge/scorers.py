"""Validation errors of an exact ridge fit as a function of `reg`. Every fit on a subset of the rows keeps reg W."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._resources import split_range
from ...data.problem import Problem
from ...factorizations.base import Capability
from ...factorizations.intercepts import ShiftedFits, eliminate_intercepts
from ...factorizations.planner import (
    SEARCH_SHIFT_COUNT,
    SpectralPlan,
    Workload,
    factorize_system,
    is_inverse_within_budget,
    plan_spectral_search,
    select_shifted_inverse,
)
from ...factorizations.reductions import ReductionCache
from ...factorizations.system import WORK_ENTRY_COUNT, System
from ...kernels.multipole import select_product_kernel
from ...linalg.blas import multiply_matrices
from ...records import Array
from ...selection.search import MAX_DECADES, MAX_EXPONENT, SearchGrid
from ...selection.splits import Split, compute_squared_error
from .problem import RESIDUAL_TOL, RidgeProblem
from .solve import solve_ridge

BATCH_EXPONENTS = np.r_[MAX_EXPONENT, 4, 2 : -MAX_DECADES - 1 : -1]
SEQUENTIAL_EXPONENTS = np.arange(0, -MAX_DECADES - 1, -1)
"""The decades of `reg`, relative to the kernel's scale, that a search evaluates before it refines the best."""

RISE_FACTOR = 1.2
PLATEAU_FACTOR = 0.999
MIN_DECREASE_FACTOR = 0.5
"""A descent stops if the error has risen by the first factor, or has stalled after it fell by the last."""

FOLD_SOLVE_TOL = RESIDUAL_TOL / 10
"""The tolerance of an iterative solve on a training fold, whose validation error needs few digits."""


@dataclass(frozen=True, eq=False)
class BatchedScorer:
    """A `ValidationScorer` that evaluates many values of `reg` from one reduction of each Gram matrix."""

    grid: SearchGrid
    error_function: Callable[[Array], Array]
    is_batched = True

    def compute_errors(self, regs: Array) -> Array:
        """Return the mean validation error for each of `regs`."""
        return self.error_function(regs)

    def should_stop(self, errors: Array) -> bool:
        """Return False, since the whole grid costs as much as one value."""
        return False


@dataclass(frozen=True, eq=False)
class SequentialScorer:
    """A `ValidationScorer` that factorizes for each value of `reg`."""

    grid: SearchGrid
    error_function: Callable[[float], float]
    is_batched = False

    def compute_errors(self, regs: Array) -> Array:
        """Return the mean validation error for each of `regs`, or infinity where the system is singular."""
        return np.array([evaluate_error(self.error_function, reg) for reg in regs.tolist()])

    def should_stop(self, errors: Array) -> bool:
        """Test whether the last two decades brought a clear rise, or no improvement after an earlier decrease."""
        if len(errors) < 3:
            return False
        earlier = errors[:-2].min()
        latest = errors[-2:].min()
        has_stalled = latest > PLATEAU_FACTOR * earlier and earlier < MIN_DECREASE_FACTOR * errors[0]
        return bool(latest > RISE_FACTOR * earlier or has_stalled)


class _Channel(NamedTuple):
    """One independent `system` at reg = 1, with its (n, width, k) targets and the (width,) masks of `RidgeProblem`."""

    system: System
    rhs: Array
    intercept_mask: Array
    value_mask: Array


def build_leave_out_scorer(
    ridge: RidgeProblem, row_groups: Sequence[Array], cache: ReductionCache
) -> BatchedScorer | SequentialScorer | None:
    """Build the scorer of exact leave-one-group-out errors, or return None if the planner finds them too expensive."""
    system = ridge.build_system(1.0)
    plan = plan_spectral_search(system, cache, cost_model=ridge.cost_model)
    if plan is not None:
        error_function = _build_spectral_leave_out_error(ridge, plan, row_groups, cache)
        return BatchedScorer(_build_grid(ridge, BATCH_EXPONENTS), error_function)
    if is_inverse_within_budget(system, row_groups, cost_model=ridge.cost_model):
        return SequentialScorer(_build_grid(ridge, SEQUENTIAL_EXPONENTS), _build_leave_out_error(ridge, row_groups))
    return None


def build_split_scorer(ridge: RidgeProblem, splits: Sequence[Split]) -> BatchedScorer | SequentialScorer:
    """Build the scorer of the errors on the test rows of `splits`."""
    plan = plan_spectral_search(ridge.build_system(1.0), cost_model=ridge.cost_model)
    if plan is None:
        return SequentialScorer(_build_grid(ridge, SEQUENTIAL_EXPONENTS), build_split_error(ridge, splits))
    return BatchedScorer(_build_grid(ridge, BATCH_EXPONENTS), _build_spectral_split_error(ridge, plan, splits))


def build_split_error(ridge: RidgeProblem, splits: Sequence[Split]) -> Callable[[float], float]:
    """Build the function from `reg` to the mean test error, which fits each training set."""
    problem = ridge.problem
    cache = None
    if len(splits) == 1 and is_inverse_within_budget(ridge.build_system(1.0), cost_model=ridge.cost_model):
        cache = ReductionCache()
    fold_ridge = replace(ridge, refinement_tol=RESIDUAL_TOL, solve_tol=FOLD_SOLVE_TOL)
    trainings = [replace(fold_ridge, problem=problem.select_rows(train)) for train, _ in splits]
    tests = [problem.select_rows(test) for _, test in splits]
    test_weight = sum(test.total_weight for test in tests)

    def compute_fold_error(training: RidgeProblem, test: Problem, reg: float) -> float:
        fold_reg = reg * problem.total_weight / training.problem.total_weight
        solution = solve_ridge(training, fold_reg, cache=cache, shift_count=SEARCH_SHIFT_COUNT)
        kernel = select_product_kernel(ridge.lifted_kernel, test.X, training.problem.X)
        predictions = kernel.apply_gram(test.X, training.problem.X, solution.coef) + solution.intercept
        return compute_squared_error(test, np.where(ridge.value_mask, predictions, test.Y))

    def compute_mean_error(reg: float) -> float:
        return sum(compute_fold_error(training, test, reg) for training, test in zip(trainings, tests)) / test_weight

    return compute_mean_error


def compute_mean_squared_residual(ridge: RidgeProblem, residuals: Array) -> float:
    """Return the weighted mean square of the (n, T) `residuals` of the values. NaN entries count as zero."""
    values = slice(None, None, ridge.stride)
    squares = ridge.problem.entry_weights[:, values] * abs(residuals[:, values]) ** 2
    return float(np.nansum(squares)) / ridge.problem.total_weight


def evaluate_error(error_function: Callable[[float], float], reg: float) -> float:
    """Return `error_function(reg)`, or infinity if its system is singular in double precision."""
    try:
        return error_function(reg)
    except np.linalg.LinAlgError:
        return np.inf


def _build_grid(ridge: RidgeProblem, exponents: Array) -> SearchGrid:
    return SearchGrid(ridge.compute_kernel_scale(), exponents, refine=True)


def _build_leave_out_error(ridge: RidgeProblem, row_groups: Sequence[Array]) -> Callable[[float], float]:
    rhs = ridge.center_targets()[0][:, :, None]
    cache = ReductionCache()
    capabilities = frozenset({Capability.INVERSE_BLOCKS})
    workload = Workload(is_reused=True, shift_count=SEARCH_SHIFT_COUNT, capabilities=capabilities)

    def compute_mean_error(reg: float) -> float:
        factorization = factorize_system(ridge.build_system(reg), workload, cache, cost_model=ridge.cost_model)
        solver, solution = eliminate_intercepts(factorization, ridge.intercept_mask, rhs)
        residuals = solver.compute_leave_out_residuals(solution.coef, row_groups)
        return compute_mean_squared_residual(ridge, residuals[:, :, 0])

    return compute_mean_error


def _build_channels(ridge: RidgeProblem, plan: SpectralPlan) -> list[_Channel]:
    """Return the channels that have observations. Zero kernels come last, so that they reuse any other reduction."""
    width = plan.systems[0].output_count
    rhs_parts = plan.split_rhs(ridge.center_targets()[0][:, :, None])
    channels = [
        _Channel(system, rhs, ridge.intercept_mask[:width], ridge.value_mask[:width])
        for system, rhs in zip(plan.systems, rhs_parts)
        if system.observed_count
    ]
    return sorted(channels, key=lambda channel: not channel.system.kernel.terms)


def _build_spectral_leave_out_error(
    ridge: RidgeProblem, plan: SpectralPlan, row_groups: Sequence[Array], cache: ReductionCache
) -> Callable[[Array], Array]:
    """Build the leave-out error function that costs O(n²) for each `reg` after one reduction."""
    channels = _build_channels(ridge, plan)
    width = channels[0].system.output_count
    entry_count = sum(rows.size * width * (rows.shape[1] * width + 1) // 2 for rows in row_groups)

    def compute_mean_errors(regs: Array) -> Array:
        errors = np.zeros(len(regs))
        for channel in channels:
            system = channel.system
            inverse = select_shifted_inverse(system, cache, entry_count * len(channels), cost_model=ridge.cost_model)
            for batch in split_range(len(regs), WORK_ENTRY_COUNT // max(entry_count, channel.rhs.size)):
                fits = ShiftedFits(inverse, channel.rhs, channel.intercept_mask, regs[batch])
                for rows in row_groups:
                    errors[batch] += _sum_weighted_squares(channel, rows, fits.compute_leave_out_residuals(rows))
        return errors

    return compute_mean_errors


def _build_spectral_split_error(
    ridge: RidgeProblem, plan: SpectralPlan, splits: Sequence[Split]
) -> Callable[[Array], Array]:
    """Build the test error function that needs one reduction for each split."""
    problem = ridge.problem
    channels = _build_channels(ridge, plan)
    cache = ReductionCache()
    training_points = [problem.X[train] for train, _ in splits]  # the cache recognizes a reduction by identity of X
    test_weight = sum(problem.select_rows(test).total_weight for _, test in splits)

    def compute_fold_errors(channel: _Channel, split: Split, X: Array, regs: Array) -> Array:
        train, test = split
        system = replace(channel.system, X=X, noise=channel.system.noise[train])
        errors = np.zeros(len(regs))
        if not system.observed_count:
            return errors
        inverse = select_shifted_inverse(system, cache, cost_model=ridge.cost_model)
        for batch in split_range(len(regs), WORK_ENTRY_COUNT // channel.rhs.size):
            fits = ShiftedFits(inverse, channel.rhs[train], channel.intercept_mask, regs[batch])
            fitted = system.kernel.apply_gram(problem.X[test], X, fits.coef.reshape(*system.shape, -1))
            residuals = channel.rhs[test, :, None] - fitted.reshape(-1, *fits.coef.shape[1:]) - fits.intercept
            errors[batch] = _sum_weighted_squares(channel, test, residuals)
        return errors

    def compute_mean_errors(regs: Array) -> Array:
        errors = np.zeros(len(regs))
        for split, X in zip(splits, training_points):
            for channel in channels:
                errors += compute_fold_errors(channel, split, X, regs)
        return errors * (problem.total_weight / test_weight)

    return compute_mean_errors


def _sum_weighted_squares(channel: _Channel, rows: Array, residuals: Array) -> Array:
    """Return sum w |residual|² / W over the values at `rows`, for (..., width, regs, k) `residuals` with NaN as 0."""
    squares = np.einsum("...k,...k->...", residuals, residuals.conj()).real
    squares[np.isnan(squares)] = 0
    weights = channel.value_mask / channel.system.entry_noise[rows]  # at reg = 1, the noise variance is W / w
    return multiply_matrices(weights.reshape(1, -1), squares.reshape(-1, squares.shape[-1]))[0]
