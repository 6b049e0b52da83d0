"""The training data in a canonical row order, with the split plan on which hyperparameters are validated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.problem import Problem, apply_weights, merge_equal_rows, select_outputs
from ..data.statistics import compute_weighted_moments
from ..data.subsampling import sample_covering_rows
from ..data.training import TrainingData
from ..kernels.base import Kernel
from ..records import Array
from ..selection.splits import NEAR_DUPLICATES, SplitPlan, is_fold_count, plan_replicate_splits, plan_splits
from ..solvers.likelihood.copies import drop_copied_rows
from ..solvers.likelihood.scales import compute_median_weights

NEGLIGIBLE_WEIGHT = 1e-12
"""A weight below this fraction of its output's median cannot move a fit, but its outlier could mislead the search."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """A `problem` with sorted rows, and its split `plan`, which is None if there is only one row."""

    problem: Problem
    plan: SplitPlan | None

    @property
    def holds_out_blocks(self) -> bool:
        """Whether validation holds out more than a row and its duplicates, because neighbors share their errors."""
        return self.plan is not None and self.plan.unit not in ("", NEAR_DUPLICATES)

    def divide_targets(self, scales: Array) -> TrainingSet:
        """Return the training set with each output divided by its entry of `scales`."""
        return replace(self, problem=replace(self.problem, Y=self.problem.Y / scales))

    def select_rows(self, rows: Array) -> TrainingSet:
        """Return the training set on the sorted indices `rows`, with a default plan if no split remains."""
        row_count = len(self.problem.X)
        if len(rows) == row_count or self.plan is None:
            return self
        new_indices = np.full(row_count, -1)
        new_indices[rows] = np.arange(len(rows))
        problem = self.problem.select_rows(rows)
        plan = self.plan.select_rows(rows, new_indices)
        has_splits = plan.group_count > 1 if plan.fixed_splits is None else bool(plan.fixed_splits)
        if has_splits:
            return TrainingSet(problem, plan)
        return TrainingSet(problem, SplitPlan(len(rows)) if len(rows) > 1 else None)

    def select_outputs(self, outputs: Array) -> TrainingSet:
        """Return the training set of `outputs`, on the rows where at least one of them is observed."""
        observed = self.select_rows(np.flatnonzero(self.problem.entry_weights[:, outputs].any(axis=1)))
        return replace(observed, problem=select_outputs(observed.problem, outputs))

    def sample_rows(self, size: int) -> TrainingSet:
        """Return a seeded sample of about `size` rows, in which every output is observed."""
        if len(self.problem.X) <= size:
            return self
        return self.select_rows(sample_covering_rows(self.problem, size))


def materialize_splits(cv: Any) -> Any:
    """Return `cv`, or the list of its splits if it is an iterator, since robust weights need a second split plan."""
    return list(cv) if isinstance(cv, Iterator) else cv


def build_training_set(data: TrainingData, cv: Any) -> TrainingSet:
    """Sort the rows, and merge those with equal inputs that are held out together.

    The result does not depend on the order of the rows, or on whether a row is repeated or weighted.
    """
    problem = _drop_negligible_weights(data.problem)
    if data.groups is None and is_fold_count(cv):
        merged, _, input_labels = merge_equal_rows(problem, problem.X)
        plan = plan_replicate_splits(problem, input_labels, cv)
        if plan is None:
            return TrainingSet(merged, plan_splits(merged, cv) if len(merged.X) > 1 else None)
    else:
        plan = plan_splits(problem, data.resolve_cv(cv), data.groups)
    keys = np.column_stack([problem.X, plan.compute_row_roles()])
    merged, first_rows, new_indices = merge_equal_rows(problem, keys)
    return TrainingSet(merged, plan.select_rows(first_rows, new_indices))


def build_observations(problem: Problem) -> Problem:
    """Sort the rows, and keep replicates apart, since their scatter measures the noise.

    Identical rows become one row with their total weight. Copies of a row at slightly different inputs, from which the
    likelihood would infer that there is no noise, are dropped.
    """
    problem = _drop_negligible_weights(problem)
    keys = np.column_stack([problem.X, problem.Y, problem.entry_weights > 0])
    merged, _, _ = merge_equal_rows(problem, keys)
    return drop_copied_rows(merged)


def _drop_negligible_weights(problem: Problem) -> Problem:
    """Treat observations with a weight below `NEGLIGIBLE_WEIGHT` times their output's median as missing."""
    if problem.weights is None:
        return problem
    negligible_mask = problem.weights < NEGLIGIBLE_WEIGHT * compute_median_weights(problem)
    return apply_weights(problem, np.where(negligible_mask, 0, problem.weights))


def compute_output_std(problem: Problem, *, centered: bool) -> Array:
    """Return the weighted root mean square of each output, about its mean if `centered`."""
    return compute_weighted_moments(problem.Y, problem.weights, centered)[1]


def compute_output_scales(problem: Problem, kernel: Kernel | None) -> Array:
    """Return the divisors that standardize the outputs: the magnitude of a constant output, or 1 if that is 0.

    A matrix-valued `kernel` relates the units of the outputs, so they all have the largest divisor.
    """
    std = compute_output_std(problem, centered=True)
    if not problem.intercept:
        std = np.where(std > 0, std, compute_output_std(problem, centered=False))
    if kernel is not None and not kernel.is_scalar:
        std = np.full(len(std), std.max())
    return np.where(std > 0, std, 1.0)
