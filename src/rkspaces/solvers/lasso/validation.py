"""Cross-validation of `reg` for a sparse fit: all folds follow one warm-started path past the minimum of the error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ..._resources import limits, memory_limit, require_memory
from ...data.problem import Problem
from ...data.statistics import compute_weighted_means
from ...designs.base import Design
from ...designs.planner import plan_design
from ...designs.streamed import QRReducedDesign, StreamedDesign
from ...kernels.base import Kernel
from ...nystrom.moments import Moments, estimate_moment_bytes
from ...records import Array, Validation, warn_unconverged
from ...selection.search import SearchGrid, select_regularization
from ...selection.splits import Split, SplitPlan, compute_squared_error
from ...selection.streamed_splits import FoldMoments, StreamedSplits
from .losses import LossFunction
from .refit import solve_unpenalized_problem
from .working_set import SparseFit, WorkingSetSolver

STEPS_PER_DECADE = 4

FOLD_TOL = 1e-2
"""The duality gap of a fold. Its validation error has converged to several digits at this gap."""

MIN_RELIABLE_REG_RATIO = 0.99e-10
STRICT_FOLD_TOL = 1e-7
"""Below this fraction of reg_max, rounding error can prevent the final fit from converging. There the default grid
continues only while the error decreases fast and the folds reach the strict gap."""

FAST_DECREASE_RATIO = 0.9
"""The error decreases fast if one decade of reg multiplies it by less than this."""

MAX_UNEXPLAINED_VARIANCE = 0.05
"""A search that ends while the error decreases fast warns if the error is above this fraction of the variance."""

TIE_RATIO = 1.001
"""An error within this factor of the minimum counts as the minimum."""

MIN_EXPENSIVE_CENTER_COUNT = 200
MIN_EARLY_STOP_RATIO = 1.01
"""Above this number of centers, half a decade of increases up to this factor ends the search."""

MIN_GROWTH_RATIO = 1.5
MIN_SIGNIFICANT_CENTER_COUNT = 10
MIN_OVERFIT_RATIO = 1.2
MAX_INTERPOLATION_LOSS_RATIO = 1e-3
"""A decade without improvement ends the search if the support grew by this factor and this count, if the error grew by
the overfit factor, or if the training loss is this fraction of the error."""


class Fold(NamedTuple):
    """The `design` of the training rows, and the total weight of the held-out rows.

    `compute_errors` returns the weighted error sum of a fit on the held-out rows, optionally followed by that of its
    least-squares refit.
    """

    design: Design
    held_out_weight: float
    compute_errors: Callable[[SparseFit], list[float]]


@dataclass(frozen=True, eq=False)
class ValidationCurve:
    """The mean errors in `validation` over the total `held_out_weight`, and the index of the selected reg.

    For each reg, `center_counts` is the mean over the folds, and `refit_mask` marks an error that is that of a refit.
    """

    validation: Validation
    best_index: int
    center_counts: Array
    refit_mask: Array
    held_out_weight: float

    @property
    def best_reg(self) -> float:
        """The selected value of reg."""
        return float(self.validation.regs[self.best_index])


def validate_in_memory(
    working_set: WorkingSetSolver, problem: Problem, plan: SplitPlan, solver: str, tol: float
) -> ValidationCurve:
    """Cross-validate the fit of `working_set`, whose design was planned for `problem`."""
    design = working_set.design
    loss = working_set.loss
    reg_max = working_set.compute_reg_max() or 1.0
    centers = design.centers if design.is_restricted else None
    folds = build_folds(design.kernel, problem, plan.build_splits(), centers, loss)
    curve = compute_validation_curve(folds, plan, reg_max, working_set.p, loss, solver, tol=max(tol, FOLD_TOL))
    if loss is None:
        _warn_if_truncated(curve.validation, problem)
    return curve


def _warn_if_truncated(validation: Validation, problem: Problem) -> None:
    """Warn if rounding error ended the search while the squared error was large and decreasing fast."""
    if not _is_decreasing_fast(validation.errors, STEPS_PER_DECADE):
        return
    means = compute_weighted_means(problem.Y, problem.weights)
    variance = compute_squared_error(problem, means) / problem.total_weight
    if validation.errors[-1] > MAX_UNEXPLAINED_VARIANCE * variance:
        intercept_hint = "" if problem.intercept else ", or intercept=True"
        warn_unconverged(
            f"the validation error was still decreasing at reg={validation.regs[-1]:.3g}, below which rounding error "
            f"prevents convergence: use a shorter length scale or a less smooth kernel{intercept_hint}"
        )


def cross_validate_streamed_fit(
    working_set: WorkingSetSolver, splits: StreamedSplits, solver: str, tol: float
) -> ValidationCurve:
    """Cross-validate on a `StreamedDesign`. The pass that reduces the folds also gives the design its QR form."""
    design = working_set.design
    assert isinstance(design, StreamedDesign)
    reg_max = working_set.compute_reg_max() or 1.0
    factor_bytes = estimate_moment_bytes(design.features, design.layout)
    description = f"{splits.count} folds on {design.candidate_count:,} candidates"
    require_memory((3 * splits.count + 4) * factor_bytes, description, "use fewer centers, or give reg")
    fold_factors = FoldMoments(design.dataset, splits, design.compute_qr_factors, factor_bytes)
    folds = [_build_streamed_fold(design.build_qr_design(train), test) for train, test in fold_factors]
    curve = compute_validation_curve(
        folds, splits.plan, reg_max, working_set.p, None, solver, tol=max(tol, FOLD_TOL), method=splits.method
    )
    design.qr_design = design.build_qr_design(fold_factors.compute_total_moments())
    return curve


def _build_streamed_fold(design: QRReducedDesign, held_out: Moments) -> Fold:
    return Fold(
        design, held_out.total_weight, lambda fit: [design.compute_squared_error(fit.support, fit.coef, held_out)]
    )


def build_folds(
    kernel: Kernel,
    problem: Problem,
    splits: Sequence[Split],
    centers: Array | None = None,
    loss: LossFunction | None = None,
    refit: bool | Literal["auto"] = False,
) -> list[Fold]:
    """Build folds whose error is `loss`, or the squared error if that is None.

    With `refit` the error is that of least squares on the selected centers, and with "auto" the smaller of the two.
    """
    with limits(memory=max(memory_limit() // len(splits), 1)):
        designs = [plan_design(kernel, problem.select_rows(train), centers, loss) for train, _ in splits]
    held_out_sets = [problem.select_rows(test) for _, test in splits]
    return [
        Fold(design, held_out.total_weight, partial(_compute_fold_errors, design, held_out, loss, refit))
        for design, held_out in zip(designs, held_out_sets)
    ]


def _compute_fold_errors(
    design: Design, held_out: Problem, loss: LossFunction | None, refit: bool | Literal["auto"], fit: SparseFit
) -> list[float]:
    centers = design.centers[fit.support]

    def compute_error(coef: Array, intercept: Array) -> float:
        predictions = design.kernel.apply_gram(held_out.X, centers, coef) + intercept
        if loss is None:
            return compute_squared_error(held_out, predictions)
        return loss.compute_value(held_out.Y - predictions, held_out.weights)

    if not refit:
        return [compute_error(fit.coef, fit.intercept)]
    lasso_error = compute_error(fit.coef, fit.intercept) if refit == "auto" else math.inf
    solution = solve_unpenalized_problem(design, fit.support, use_qr=False)
    return [lasso_error, compute_error(solution.coef, design.compute_intercept(fit.support, solution))]


def compute_validation_curve(
    folds: Sequence[Fold],
    plan: SplitPlan,
    reg_max: float,
    p: float = 2.0,
    loss: LossFunction | None = None,
    solver: str = "auto",
    *,
    tol: float = FOLD_TOL,
    steps_per_decade: int = STEPS_PER_DECADE,
    max_centers: float = math.inf,
    grid: SearchGrid | None = None,
    method: str | None = None,
    is_final: Callable[[float, float], bool] | None = None,
) -> ValidationCurve:
    """Evaluate the `folds` from `reg_max` downward, or along `grid`, for as long as the error may still improve.

    The curve ends before the first reg at which a fold misses `tol` or the mean support exceeds `max_centers`. It
    ends after a reg for whose mean support size and error `is_final` is true.
    """
    scorer = _PathScorer(
        folds=folds,
        working_sets=[WorkingSetSolver(fold.design, p, loss, solver) for fold in folds],
        grid=grid or SearchGrid.build_descending(reg_max, steps_per_decade),
        steps_per_decade=steps_per_decade,
        tol=tol,
        max_centers=max_centers,
        min_reliable_reg=MIN_RELIABLE_REG_RATIO * reg_max if grid is None else 0.0,
        is_final=is_final,
    )
    _, validation = select_regularization(scorer, plan, method)
    return ValidationCurve(
        validation,
        plan.select_best_index(validation.errors),
        np.array(scorer.center_counts),
        np.array(scorer.refit_flags),
        scorer.held_out_weight,
    )


class _PathScorer:
    """The `ValidationScorer` of the group lasso. Each fold starts from its solution at the previous reg."""

    is_batched = False

    def __init__(
        self,
        *,
        folds: Sequence[Fold],
        working_sets: Sequence[WorkingSetSolver],
        grid: SearchGrid,
        steps_per_decade: int,
        tol: float,
        max_centers: float,
        min_reliable_reg: float,
        is_final: Callable[[float, float], bool] | None,
    ) -> None:
        self.grid = grid
        self.held_out_weight = sum(fold.held_out_weight for fold in folds)
        self.center_counts: list[float] = []
        self.refit_flags: list[bool] = []
        self._folds = folds
        self._working_sets = working_sets
        self._steps_per_decade = steps_per_decade
        self._tol = tol
        self._max_centers = max_centers
        self._min_reliable_reg = min_reliable_reg
        self._is_final = is_final
        self._errors: list[float] = []
        self._training_loss = math.inf

    def compute_errors(self, regs: Array) -> Array:
        """Return the mean validation error at the single value in `regs`, or an empty array to end the search."""
        fits = self._fit_folds(regs.item())
        if fits is None:
            return np.zeros(0)
        center_count = sum(len(fit.support) for fit in fits) / len(fits)
        if self._errors and center_count > self._max_centers:
            return np.zeros(0)
        error_sums = np.sum([fold.compute_errors(fit) for fold, fit in zip(self._folds, fits)], axis=0)
        self._errors.append(error_sums.min() / self.held_out_weight)
        self._training_loss = sum(fit.evaluation.loss for fit in fits) / self.held_out_weight
        self.center_counts.append(center_count)
        self.refit_flags.append(bool(error_sums.argmin()))
        return np.array(self._errors[-1:])

    def _fit_folds(self, reg: float) -> list[SparseFit] | None:
        """Solve every fold at `reg`, or return None if the result would be unreliable. The first reg always counts."""
        tol = self._tol
        if reg < self._min_reliable_reg:
            if not _is_decreasing_fast(np.array(self._errors), self._steps_per_decade):
                return None
            tol = STRICT_FOLD_TOL
        fits = []
        for working_set in self._working_sets:
            fit = working_set.compute_fit(reg, tol, warn=False)
            if self._errors and not fit.report.converged:
                return None
            fits.append(fit)
        return fits

    def should_stop(self, errors: Array) -> bool:
        """Test whether the search is past the minimum.

        A plateau alone is not evidence, since a wide kernel needs decades of reg to reach its next eigenfunction.
        """
        if self._is_final is not None and self._is_final(self.center_counts[-1], errors[-1]):
            return True
        best_index = int(np.argmax(errors <= TIE_RATIO * errors.min()))
        best_error = errors[best_index]
        best_count = self.center_counts[best_index]
        step_count = len(errors) - 1 - best_index
        if step_count < self._steps_per_decade:
            is_expensive = best_count > MIN_EXPENSIVE_CENTER_COUNT
            is_increasing = (np.diff(errors[best_index:]) > 0).all() and errors[-1] > MIN_EARLY_STOP_RATIO * best_error
            return bool(is_expensive and is_increasing and 2 * step_count >= self._steps_per_decade)
        last_count = self.center_counts[-1]
        has_grown = last_count >= MIN_GROWTH_RATIO * best_count + MIN_SIGNIFICANT_CENTER_COUNT
        is_overfitting = errors[-1] > MIN_OVERFIT_RATIO * best_error and last_count > MIN_SIGNIFICANT_CENTER_COUNT
        is_interpolating = self._training_loss <= MAX_INTERPOLATION_LOSS_RATIO * best_error
        return bool(has_grown or is_overfitting or is_interpolating)


def _is_decreasing_fast(errors: Array, steps_per_decade: int) -> bool:
    """Test whether the last error is the minimum, and is well below the error one decade earlier."""
    earlier_error = errors[max(len(errors) - 1 - steps_per_decade, 0)]
    return bool(errors[-1] == errors.min() < FAST_DECREASE_RATIO * earlier_error)
