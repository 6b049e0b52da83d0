"""The regularization path of the group lasso, limited by validation and by a maximum number of centers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ..data.problem import Problem
from ..designs.planner import plan_design
from ..kernels.base import Kernel
from ..records import Array, Validation
from ..selection.search import SearchGrid
from ..selection.splits import Split, SplitPlan, compute_squared_error
from ..solvers.centers.fit import fit_compressed_model
from ..solvers.lasso.model import SparseModel, build_model
from ..solvers.lasso.refit import refit_model
from ..solvers.lasso.validation import FOLD_TOL, build_folds, compute_validation_curve
from ..solvers.lasso.working_set import SparseFit, WorkingSetSolver
from .sparse_check import RidgeReference

type Method = Literal["lasso", "refit", "greedy"]
type RefitOption = bool | Literal["auto"]

STEPS_PER_DECADE = 2
"""The density of the validation grid, which is coarse because each step solves every fold."""

TARGET_VALIDATION_ROWS = 800
MIN_GROUPED_FOLD_COUNT = 2
"""Default folds are used until this many rows are held out. Groups vary more than rows, so they need several folds."""

MAX_GREEDY_ENTRIES = 5e6
"""The largest number of rows times centers for which forward selection is tried."""

DENSE_BUDGET_FRACTION = 0.5
MIN_DENSE_CENTER_COUNT = 100
MAX_RIDGE_ERROR_RATIO = 1.1
"""A path that has used this fraction of the default budget without beating the ridge model ends, since its remaining
steps are ill-conditioned and slow. The ridge model is compressed if the path's squared error exceeds this ratio."""

PATH_STEP_RATIO = 10
MIN_BRACKET_RATIO = 1.05
MIN_BUDGET_FRACTION = 0.98
"""`reg` falls by the step ratio, and is then bisected until the bracket is narrow or the budget is nearly used."""


class PathChoice(NamedTuple):
    """The `method`, the smallest `reg` to which the path is followed, and the `validation` that selected them.

    With `compresses_reference`, the compressed ridge model takes the place of the path.
    """

    method: Method
    reg: float
    validation: Validation | None = None
    compresses_reference: bool = False


class BoundedPath:
    """Group-lasso fits with a bounded number of centers, which are taken from `candidate_rows` or from all rows."""

    def __init__(self, kernel: Kernel, p: float, problem: Problem, candidate_rows: Array | None, tol: float) -> None:
        self.kernel = kernel
        self.p = p
        self.problem = problem
        self.candidate_rows = candidate_rows
        self.candidates = None if candidate_rows is None else problem.X[candidate_rows]
        self.tol = tol
        self.solver = WorkingSetSolver(plan_design(kernel, problem, self.candidates), p)
        # If the inputs are constant, the intercept spans every column, and the computed reg_max is rounding error.
        is_degenerate = problem.intercept and not np.ptp(problem.X, axis=0).any()
        reg_max = 0.0 if is_degenerate else self.solver.compute_reg_max()
        self.reg_max = reg_max or 1.0

    def fit_model(self, choice: PathChoice, max_centers: float) -> tuple[SparseModel, float]:
        """Return the model, whose support indexes the caller's rows, and the `reg` that was reached."""
        if choice.method == "greedy":
            return fit_compressed_model(self.kernel, self.problem, int(max_centers)), choice.reg
        fit = self._solve_within_budget(choice.reg, max_centers, requires_convergence=choice.validation is not None)
        model = build_model(self.solver, fit, choice.validation)
        if choice.method == "refit":
            model = refit_model(model, self.problem)
        if self.candidate_rows is not None:
            model = replace(model, support=self.problem.rows[self.candidate_rows[model.support]])
        return model, fit.reg

    def _solve_within_budget(self, reg: float, max_centers: float, *, requires_convergence: bool) -> SparseFit:
        """Return the fit at `reg`, or at the smallest larger value that keeps at most `max_centers` centers.

        If `requires_convergence`, a value at which the duality gap cannot reach `tol` is also rejected.
        """
        solver = self.solver
        if max_centers == math.inf or reg >= self.reg_max:
            return solver.compute_fit(reg, self.tol)
        accepted = solver.compute_fit(self.reg_max, self.tol)
        rejected_reg = None
        while True:
            if rejected_reg is None:
                if accepted.reg <= reg:
                    break
                trial_reg = max(accepted.reg / PATH_STEP_RATIO, reg)
            else:
                is_narrow = accepted.reg <= MIN_BRACKET_RATIO * rejected_reg
                if is_narrow or len(accepted.support) >= MIN_BUDGET_FRACTION * max_centers:
                    break
                trial_reg = math.sqrt(accepted.reg) * math.sqrt(rejected_reg)
            trial = solver.compute_fit(trial_reg, self.tol, warn=False)
            if len(trial.support) <= max_centers and (trial.report.converged or not requires_convergence):
                accepted = trial
            else:
                rejected_reg = trial_reg
                solver.set_start(accepted.support, accepted.coef)
        if accepted.report.converged:
            return accepted
        solver.set_start(accepted.support, accepted.coef)
        return solver.compute_fit(accepted.reg, self.tol)

    def select_by_validation(
        self, plan: SplitPlan, max_centers: float, refit: RefitOption, reference: RidgeReference | None = None
    ) -> PathChoice:
        """Return the method and `reg` with the lowest validation error among fits with at most `max_centers`.

        A path that stays behind the ridge model of a `reference` ends early.
        """
        problem = self.problem
        if refit == "auto" and not problem.entry_weights.all():
            refit = False  # only the penalty bounds an output where it is missing, which validation cannot observe
        splits = _select_splits(plan)
        min_dense_count = max(DENSE_BUDGET_FRACTION * max_centers, MIN_DENSE_CENTER_COUNT)

        @cache
        def compute_ridge_error() -> float:
            assert reference is not None
            held_out_weight = sum(problem.select_rows(test_rows).total_weight for _, test_rows in splits)
            return reference.compute_validation_error(problem, splits) / held_out_weight

        def is_dense(center_count: float, error: float) -> bool:
            return center_count >= min_dense_count and error > compute_ridge_error()

        curve = compute_validation_curve(
            build_folds(self.kernel, problem, splits, self.candidates, refit=refit),
            plan,
            self.reg_max,
            self.p,
            tol=max(self.tol, FOLD_TOL),
            steps_per_decade=STEPS_PER_DECADE,
            max_centers=max_centers,
            grid=SearchGrid.build_descending(self.reg_max, STEPS_PER_DECADE),
            is_final=None if reference is None else is_dense,
        )
        best = curve.best_index
        validation = curve.validation
        method: Method = "refit" if curve.refit_mask[best] else "lasso"
        choice = PathChoice(method, float(validation.regs[best]), validation)
        if best < len(validation.regs) - 1:
            return choice

        # The error was still falling, so the number of centers limits the fit.
        if reference is not None:
            if validation.errors[best] > MAX_RIDGE_ERROR_RATIO * compute_ridge_error():
                return choice._replace(method="greedy", compresses_reference=True)
            if is_dense(curve.center_counts[best], validation.errors[best]):
                return choice
        elif refit == "auto" and len(problem.X) * max_centers <= MAX_GREEDY_ENTRIES:
            lasso_error = validation.errors[best] * curve.held_out_weight
            if self._compute_greedy_error(splits, int(max_centers)) < lasso_error:
                return choice._replace(method="greedy")
        if best == 0:
            return choice
        return choice._replace(reg=choice.reg * 0.1 ** (1 / STEPS_PER_DECADE))  # the budget ends within this step

    def _compute_greedy_error(self, splits: Sequence[Split], center_count: int) -> float:
        """Return the total squared validation error of forward selection."""
        error = 0.0
        for train_rows, test_rows in splits:
            model = fit_compressed_model(self.kernel, self.problem.select_rows(train_rows), center_count)
            test = self.problem.select_rows(test_rows)
            error += compute_squared_error(test, model.compute_values(test.X))
        return error


def _select_splits(plan: SplitPlan) -> list[Split]:
    """Return all fixed splits of `plan`, or as many default folds as hold out `TARGET_VALIDATION_ROWS` rows."""
    splits = plan.build_splits()
    if plan.fixed_splits is not None:
        return splits
    _, first_test_rows = splits[0]
    fold_count = math.ceil(TARGET_VALIDATION_ROWS / len(first_test_rows))
    if plan.unit:
        fold_count = max(fold_count, MIN_GROUPED_FOLD_COUNT)
    return splits[:fold_count]
