"""Validation on data with repeated inputs, at the cost of its distinct points.

Rows with the same input that are always held out together act as one row, with their weighted mean as its target and
the sum of their weights. Their scatter about that mean adds a constant to the validation error.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...data.problem import merge_equal_rows
from ...data.replicates import find_replicates
from ...records import Array
from ...selection.search import SearchGrid, ValidationScorer
from ...selection.splits import Split, SplitPlan
from ...statespace.model import is_series
from .problem import RidgeProblem


@dataclass(frozen=True, eq=False)
class MergedScorer:
    """The `ValidationScorer` of the original rows, from the `scorer` of the merged ones.

    A merged problem has the same reg W at `reg_ratio` times reg. An error e on it is `error_ratio` e + `scatter`.
    """

    scorer: ValidationScorer
    grid: SearchGrid
    reg_ratio: float
    error_ratio: float
    scatter: float

    @property
    def is_batched(self) -> bool:
        return self.scorer.is_batched

    def compute_errors(self, regs: Array) -> Array:
        """Return the mean validation error of the original rows for each of `regs`."""
        return self.error_ratio * self.scorer.compute_errors(self.reg_ratio * regs) + self.scatter

    def should_stop(self, errors: Array) -> bool:
        """Apply the test of `scorer` to the part of `errors` that depends on reg."""
        return self.scorer.should_stop(errors - self.scatter)


class MergedValidation(NamedTuple):
    """The `ridge` problem and the `plan` of the merged rows, and the `original` problem.

    `scatters` holds the weighted squared deviation of each original row, and `test_rows` those that are held out.
    """

    ridge: RidgeProblem
    plan: SplitPlan
    original: RidgeProblem
    scatters: Array
    test_rows: Array

    def wrap_scorer(self, scorer: ValidationScorer) -> ValidationScorer:
        """Convert a `scorer` of the merged rows to one of the original rows."""
        if self.ridge is self.original:
            return scorer
        problem = self.original.problem
        merged = self.ridge.problem
        test_weight = problem.select_rows(self.test_rows).total_weight
        return MergedScorer(
            scorer,
            grid=replace(scorer.grid, scale=self.original.compute_kernel_scale()),
            reg_ratio=problem.total_weight / merged.total_weight,
            error_ratio=merged.select_rows(_list_test_rows(self.plan)).total_weight / test_weight,
            scatter=float(self.scatters[self.test_rows].sum()) / test_weight,
        )


def merge_validation(ridge: RidgeProblem, plan: SplitPlan) -> MergedValidation:
    """Merge the replicates that have the same role in the fixed splits of `plan`, or else in its groups.

    The result holds `ridge` and `plan` themselves if there are too few such rows, or if a Kalman filter takes linear
    time without merging.
    """
    problem = ridge.problem
    is_grouped = plan.labels is not None or plan.fixed_splits is not None
    replicates = find_replicates(problem.X) if is_grouped and not is_series(ridge.lifted_kernel, problem.X) else None
    if replicates is None or any(map(_repeats_rows, plan.fixed_splits or ())):
        return MergedValidation(ridge, plan, ridge, np.empty(0), np.empty(0))
    merged, first_rows, inverse = merge_equal_rows(
        problem, np.column_stack([replicates.inverse, plan.compute_row_roles()])
    )
    squares = problem.entry_weights * abs(problem.Y - merged.Y[inverse]) ** 2
    scatters = squares[:, ridge.value_mask].sum(axis=1)
    merged_plan = plan.select_rows(first_rows, inverse)
    return MergedValidation(replace(ridge, problem=merged), merged_plan, ridge, scatters, _list_test_rows(plan))


def _repeats_rows(split: Split) -> bool:
    """Test whether `split` lists a row twice, as a bootstrap does."""
    return bool(np.bincount(np.concatenate(split)).max() > 1)


def _list_test_rows(plan: SplitPlan) -> Array:
    """Return each row once for each time that it is held out."""
    if plan.fixed_splits is None:
        return np.arange(plan.row_count)
    return np.concatenate([test for _, test in plan.fixed_splits])
