"""Selection of `reg` for an exact ridge fit: the validation scheme, and the final fit."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...factorizations.reductions import ReductionCache
from ...linalg.arrays import EPS
from ...records import Validation
from ...selection.search import ValidationScorer, select_regularization, solve_at_best_reg
from ...selection.splits import DEFAULT_FOLD_COUNT, Split, SplitPlan, bucket_groups_by_size
from .posterior import ExactPosterior
from .problem import RESIDUAL_TOL, RidgeProblem
from .replicates import merge_validation
from .scaling import restore_squares
from .scorers import (
    build_leave_out_scorer,
    build_split_error,
    build_split_scorer,
    compute_mean_squared_residual,
    evaluate_error,
)
from .solve import RidgeSolution, solve_ridge

LEAVE_ONE_OUT = "leave-one-out"

MAX_REFIT_GROUP_COUNT = 8
"""Up to this number of groups, a fit without each group costs less than the blocks of the inverse."""
MAX_LEAVE_OUT_GROUP_SIZE = 500
"""Larger groups are held out in folds."""
MIN_HOLDOUT_ROW_COUNT = 5000
MIN_HOLDOUT_GROUP_COUNT = 1000
"""From these numbers of rows and groups, a single held-out fold determines `reg` well."""

SELECTED_RESIDUAL_TOL = RESIDUAL_TOL / 100
"""A selected `reg` must give a smaller residual than a given one, so that later updates still pass the check."""
ROUNDING_FACTOR = 100
"""The relative rounding error of a validation error is about this multiple of EPS times the condition number."""


def solve_validated(ridge: RidgeProblem, plan: SplitPlan) -> RidgeSolution:
    """Solve at the `reg` with the best validation error, among those at which the system is well conditioned."""
    cache = ReductionCache()
    normalized_ridge, target_scale = ridge.normalize_targets()
    validation, kernel_scale = _compute_validation(normalized_ridge, plan, cache)
    shared_cache = cache if cache.is_shared else None
    del cache  # frees the reductions for the final factorization, unless it uses them
    strict_ridge = replace(ridge, residual_tol=SELECTED_RESIDUAL_TOL)
    error_bounds = validation.errors * (1 + ROUNDING_FACTOR * EPS * kernel_scale / validation.regs)
    solution = solve_at_best_reg(
        lambda reg: solve_ridge(strict_ridge, reg, cache=shared_cache), validation.regs, error_bounds, plan
    )
    validation = replace(validation, errors=restore_squares(validation.errors, target_scale))
    return replace(solution, ridge=ridge, report=replace(solution.report, validation=validation))


def score_solution(solution: RidgeSolution, plan: SplitPlan) -> tuple[float, str]:
    """Return the mean validation error at `solution.reg`, and its method, which is leave-out where possible."""
    ridge = solution.ridge
    has_few_groups = plan.group_count <= MAX_REFIT_GROUP_COUNT
    if plan.fixed_splits is None and not has_few_groups:
        row_groups = bucket_groups_by_size(plan.labels, plan.row_count)
        with suppress(NotImplementedError, MemoryError):
            residuals = ExactPosterior(solution).compute_leave_out_residuals(row_groups)
            return compute_mean_squared_residual(ridge, residuals), plan.format_method(LEAVE_ONE_OUT)
    splits = plan.build_splits(MAX_REFIT_GROUP_COUNT if has_few_groups else DEFAULT_FOLD_COUNT)
    return evaluate_error(build_split_error(ridge, splits), solution.reg), plan.method


def _compute_validation(ridge: RidgeProblem, plan: SplitPlan, cache: ReductionCache) -> tuple[Validation, float]:
    """Return the validation errors and the scale of their grid."""
    scorer, method = _select_scorer(ridge, plan, cache)
    return select_regularization(scorer, plan, method)[1], scorer.grid.scale


def _select_scorer(ridge: RidgeProblem, plan: SplitPlan, cache: ReductionCache) -> tuple[ValidationScorer, str]:
    """Return a scorer and the name of its method: exact leave-out where `plan` and the planner allow, else folds."""
    has_few_groups = plan.labels is not None and plan.group_count <= MAX_REFIT_GROUP_COUNT
    if plan.fixed_splits is not None or has_few_groups:
        return _build_merged_split_scorer(ridge, plan.build_splits(MAX_REFIT_GROUP_COUNT)), plan.method
    merged = merge_validation(ridge, plan)
    labels = merged.plan.labels
    if labels is None or np.bincount(labels).max() <= MAX_LEAVE_OUT_GROUP_SIZE:
        scorer = build_leave_out_scorer(merged.ridge, bucket_groups_by_size(labels, merged.plan.row_count), cache)
        if scorer is not None:
            return merged.wrap_scorer(scorer), plan.format_method(LEAVE_ONE_OUT)
    splits = plan.build_splits()
    if plan.row_count >= MIN_HOLDOUT_ROW_COUNT and plan.group_count >= MIN_HOLDOUT_GROUP_COUNT:
        return _build_merged_split_scorer(ridge, splits[:1]), plan.format_method("held-out rows")
    return _build_merged_split_scorer(ridge, splits), plan.method


def _build_merged_split_scorer(ridge: RidgeProblem, splits: list[Split]) -> ValidationScorer:
    merged = merge_validation(ridge, SplitPlan(len(ridge.problem.X), fixed_splits=tuple(splits)))
    return merged.wrap_scorer(build_split_scorer(merged.ridge, merged.plan.build_splits()))
