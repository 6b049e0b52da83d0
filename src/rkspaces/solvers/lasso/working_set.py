"""The working-set solver: solve on a few candidates, score all, add the violators, and stop on the duality gap."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..._checks import check_count, check_number
from ..._progress import track_progress
from ...designs.base import MIN_BATCH_SIZE, Design, Evaluation, Solution, mask_scores
from ...designs.planner import plan_subsample
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ...records import Array, Report, warn_unconverged
from .admission import PathState, extrapolate_state, select_near_violators, select_violators
from .inner import select_inner_solver
from .losses import LossFunction
from .penalties import NormPenalty
from .shortlist import select_shortlist, select_shortlist_tol
from .subproblem import Subproblem, has_euclidean_penalty

MAX_ROUNDS = 200

MAX_STALLED_ROUNDS = 4
"""The solver stops after this many consecutive rounds that improve neither the objective nor the gap."""

QR_STALLED_ROUNDS = 2
"""After this many such rounds, rounding errors are the likely cause, and the inner solver switches to QR."""

OBJECTIVE_PROGRESS_RTOL = 1e-13
GAP_PROGRESS_RATIO = 0.9
"""A round makes progress if it lowers the best objective by the first fraction, or the best gap by this factor."""

CONTINUATION_RATIO = 1e-12
"""If threshold / max(scores) is below this ratio, solve at this ratio first and warm-start from that solution."""

CONTINUATION_TOL = 1e-3
"""The gap to which that intermediate problem is solved."""

SUBSAMPLE_TOL = 1e-2
"""The gap to which a subsample is solved. Its solution differs by more than this from that on all rows."""

WARM_START_TOLERANCE = 1e-3
INTERCEPT_TOLERANCE = 1e-12
"""The tolerances of the first solve for a non-squared loss: from a warm start, and for the intercept alone."""

READMISSION_RATIO = 0.95
"""For a non-squared loss, a dropped candidate re-enters if its score exceeds this fraction of the threshold."""

MIN_MAGNITUDE = 1e-150
"""Euclidean norms below this value are inaccurate or zero, because the squares of their entries underflow."""

MAX_SCORE_ERROR_RATIO = 3
"""If an active score misses the threshold by this multiple of the tolerance, the normal equations are inaccurate."""


@dataclass(frozen=True, eq=False)
class SparseFit:
    """A `solution` on the candidates `support` at `reg`, with the `evaluation` that certifies it.

    With a `penalty`, it is also the solution without that penalty at `reg * penalty_derivative`.
    """

    support: Array
    solution: Solution
    evaluation: Evaluation
    reg: float
    report: Report
    penalty: NormPenalty | None = None
    penalty_derivative: float = 1.0

    @property
    def coef(self) -> Array:
        """The (s, T) coefficients on `support`."""
        return self.solution.coef

    @property
    def intercept(self) -> Array:
        """The (T,) intercept."""
        return self.evaluation.intercept

    @property
    def dual(self) -> Any:
        """The dual point that certifies the gap, or None if that is the gradient of the loss at the residual."""
        return self.solution.dual

    @property
    def gap(self) -> float:
        """The relative duality gap."""
        assert self.report.gap is not None
        return self.report.gap


class _Iterate(NamedTuple):
    support: Array
    solution: Solution
    evaluation: Evaluation


@dataclass
class _ProgressTracker:
    """The lowest objective so far and its iterate, the lowest gap, and the number of rounds since either improved."""

    best_objective: float = math.inf
    best_iterate: _Iterate | None = None
    best_gap: float = math.inf
    stall_count: int = 0

    def record_round(self, objective: float, gap: float, iterate: _Iterate) -> None:
        improves_objective = objective < self.best_objective * (1 - OBJECTIVE_PROGRESS_RTOL)
        improves_gap = gap < GAP_PROGRESS_RATIO * self.best_gap
        self.stall_count = 0 if improves_objective or improves_gap else self.stall_count + 1
        self.best_gap = min(gap, self.best_gap)
        if objective <= self.best_objective:
            self.best_objective = objective
            self.best_iterate = iterate


class WorkingSetSolver:
    """The group lasso on a `design`. Each call of `compute_fit` starts from the previous solution."""

    def __init__(self, design: Design, p: float = 2.0, loss: LossFunction | None = None, solver: str = "auto") -> None:
        self.design = design
        self.p = p
        self.q = compute_conjugate_exponent(p)
        self.loss = loss
        self.support = np.zeros(0, np.intp)
        self._inner_solver = select_inner_solver(solver, design, p, loss)
        self._admits_near_violators = loss is None and has_euclidean_penalty(design, p) and not design.selects_peaks
        self._solver_name = solver
        self._shortlist: Array | None = None
        self._use_qr = False
        self._dropped_candidates = self.support
        self._solution = Solution(np.zeros((0, design.output_count), design.dtype), solver)
        self._evaluation: Evaluation | None = None
        self._history: list[PathState] = []  # the last two solutions

    @property
    def norm(self) -> float:
        """The sum of the p-norms of the rows of the current coefficients."""
        return float(compute_row_norms(self._solution.coef, self.p).sum())

    def set_start(self, support: Array, coef: Array) -> Self:
        """Start the next fit from the coefficients `coef` on the distinct candidates `support`, except tiny rows."""
        order = np.argsort(support)
        if self.design.dtype.kind != "c":
            coef = coef.real
        order = order[abs(coef[order]).max(axis=1) >= MIN_MAGNITUDE]
        self.support = support[order]
        self._dropped_candidates = support[:0]
        self._solution = Solution(coef[order].astype(self.design.dtype), self._solution.solver)
        self._evaluation = None
        self._history = []
        return self

    def compute_reg_max(self) -> float:
        """Return the smallest `reg` at which all coefficients are zero, and discard any warm start."""
        if len(self.support):
            self.set_start(self.support[:0], self._solution.coef[:0])
        return float(self._evaluate_solution(1.0).scores.max()) / self.design.total_weight

    def compute_fit(self, reg: float, tol: float = 1e-6, max_iter: int | None = None, warn: bool = True) -> SparseFit:
        """Minimize the objective until the relative gap is at most `tol`, in at most `max_iter` rounds."""
        reg = check_number(reg, "reg")
        tol = check_number(tol, "tol")
        max_rounds = MAX_ROUNDS if max_iter is None else check_count(max_iter, "max_iter")
        threshold = reg * self.design.total_weight
        self._start_from_subsample(reg, tol)
        round_count = 0
        continuation_threshold = CONTINUATION_RATIO * float(self._evaluate_solution(threshold).scores.max())
        if threshold < continuation_threshold:
            round_count = self._run_rounds(continuation_threshold, max(tol, CONTINUATION_TOL), max_rounds)
        round_count += self._run_rounds(threshold, tol, max_rounds - round_count)
        self._history = [*self._history[-1:], self._get_state(threshold)]
        fit = self._build_fit(reg, tol, round_count)
        if warn and not fit.report.converged:
            warn_unconverged(format_convergence_warning(fit, tol, reached_max_iter=round_count == max_rounds))
        return fit

    def _start_from_subsample(self, reg: float, tol: float) -> None:
        """Replace a zero start by the fit on a subsample of the rows, which starts from a smaller one in turn."""
        threshold = reg * self.design.total_weight
        max_optimal_score = threshold * (1 + tol)
        is_known_optimal = self._evaluation is not None and self._evaluation.scores.max() <= max_optimal_score
        start = None if len(self.support) or is_known_optimal else self._fit_subsample(reg, max(tol, SUBSAMPLE_TOL))
        if start is None:
            return
        support, coef = start
        with self._restrict_candidates(support):
            max_score = self._evaluate_solution(threshold).scores.max()
        if max_score <= max_optimal_score:  # zero is optimal on this support, and iterating would only approach it
            return
        self.set_start(support, coef)
        if self.loss is None:
            self._solve_subproblem(self.support, self._solution.coef, threshold, SUBSAMPLE_TOL)

    def _fit_subsample(self, reg: float, tol: float) -> tuple[Array, Array] | None:
        """Return the support and the coefficients on a subsample, or None if there is no subsample or no support."""
        subsample = plan_subsample(self.design, self.loss)
        if subsample is None:
            return None
        fit = WorkingSetSolver(subsample.design, self.p, self.loss, self._solver_name).compute_fit(reg, tol, warn=False)
        return (subsample.candidates[fit.support], fit.coef) if len(fit.support) else None

    @contextmanager
    def _restrict_candidates(self, shortlist: Array) -> Iterator[None]:
        """Score only `shortlist` inside the block. It includes the support, and is part of any enclosing shortlist."""
        enclosing = self._shortlist
        self._shortlist = shortlist
        self._dropped_candidates = np.intersect1d(self._dropped_candidates, shortlist)
        if self._evaluation is not None:
            self._evaluation = self._evaluation.restrict_scores(shortlist)
        try:
            yield
        finally:
            self._shortlist = enclosing
            self._evaluation = None

    def _run_rounds(self, threshold: float, tol: float, max_rounds: int) -> int:
        """Iterate, and return the number of rounds. Revert to the best iterate if rounding made the last one worse."""
        tracker = _ProgressTracker()
        round_count = 0
        with track_progress("Sparse fit") as progress:
            while True:
                evaluation = self._evaluate_solution(threshold)
                objective, gap = self._compute_objective_and_gap(evaluation, threshold)
                tracker.record_round(objective, gap, _Iterate(self.support, self._solution, evaluation))
                if gap <= tol or round_count == max_rounds or tracker.stall_count >= MAX_STALLED_ROUNDS:
                    break
                self._use_qr |= tracker.stall_count >= QR_STALLED_ROUNDS
                state = self._get_state(threshold) if round_count else self._predict_state(threshold)
                scoring_cost = self.design.scoring_cost if self._shortlist is None else len(self._shortlist)
                shortlist = None if tracker.stall_count else select_shortlist(state, scoring_cost)
                if shortlist is None:
                    if self._run_round(state, gap, tol, is_stalled=tracker.stall_count > 0):
                        tracker.stall_count = 0
                    round_count += 1
                else:
                    round_count += self._solve_shortlist(shortlist, state, gap, tol, max_rounds - round_count)
                progress.advance(gap=gap)
        if gap > tol and objective > tracker.best_objective * (1 + tol):
            assert tracker.best_iterate is not None
            self.support, self._solution, self._evaluation = tracker.best_iterate
            self._dropped_candidates = self.support[:0]
        return round_count

    def _solve_shortlist(self, shortlist: Array, state: PathState, gap: float, tol: float, max_rounds: int) -> int:
        """Solve the problem on the candidates `shortlist` from `state`, and return the number of rounds."""
        shortlist_tol = select_shortlist_tol(state, shortlist, gap, tol)
        with self._restrict_candidates(shortlist):
            self._run_round(replace(state, scores=mask_scores(state.scores, shortlist)), gap, tol, is_stalled=False)
            return 1 + self._run_rounds(state.threshold, shortlist_tol, max_rounds - 1)

    def _evaluate_solution(self, threshold: float) -> Evaluation:
        """Return the cached loss, intercept and scores of the current iterate."""
        if self._evaluation is None:
            if self.loss is not None and self._solution.dual is None:  # the intercept has no closed form
                tolerance = WARM_START_TOLERANCE if len(self.support) else INTERCEPT_TOLERANCE
                self._solve_subproblem(self.support, self._solution.coef, threshold, tolerance)
            arguments = self.support, self._solution, self.q, self.loss
            if self._shortlist is None:
                self._evaluation = self.design.evaluate_solution(*arguments)
            else:
                self._evaluation = self.design.evaluate_shortlist(self._shortlist, *arguments)
        return self._evaluation

    def _compute_objective_and_gap(self, evaluation: Evaluation, threshold: float) -> tuple[float, float]:
        """Return the objective, as a sum over the rows, and the relative duality gap."""
        norm = self.norm
        objective = evaluation.loss + threshold * norm
        max_score = float(evaluation.scores.max())
        if not math.isfinite(objective + max_score):
            raise ValueError("the objective is not finite in double precision: rescale Y, the weights or the kernel")
        # A solution with tiny coefficients has a tiny norm. A zero solution is certified by the scores alone.
        if (norm if len(self.support) else max(threshold, max_score)) < MIN_MAGNITUDE:
            raise ValueError(
                f"the squares of the coefficients or of reg * W = {threshold:.3g} underflow in double precision: "
                "rescale Y, the weights or the kernel"
            )
        lower_bound = evaluation.compute_lower_bound(threshold, max_score)
        gap = max(1 - lower_bound / objective, 0.0) if objective else 0.0
        return objective, gap

    def _get_state(self, threshold: float) -> PathState:
        return PathState(self.support, self._solution.coef, self._evaluate_solution(threshold).scores, threshold)

    def _predict_state(self, threshold: float) -> PathState:
        """Extrapolate the path to `threshold` if that is useful, and otherwise return the current state."""
        if self._admits_near_violators and len(self._history) == 2 and self._shortlist is None:
            return extrapolate_state(self._history[0], self._history[1], threshold)
        return self._get_state(threshold)

    def _run_round(self, state: PathState, gap: float, tol: float, is_stalled: bool) -> bool:
        """Add violators to the working set, and solve on it. Return whether the round counts as progress in itself."""
        if self._admits_near_violators:
            new_candidates, tolerance = select_near_violators(self.design, state, gap, tol, self._get_batch_size())
        else:
            new_candidates, tolerance = select_violators(self.design, state, gap, tol)
        has_progress = False
        if self.loss is not None:
            # If the loss has a kink, inactive rows may be what constrains the dual point, so those near the threshold
            # re-enter. During a stall all re-enter, since a working set that only grows cannot cycle.
            dropped = self._dropped_candidates
            has_progress = not np.isin(new_candidates, dropped).all()
            readmitted_mask = is_stalled | (state.scores[dropped] > READMISSION_RATIO * state.threshold)
            new_candidates = np.union1d(new_candidates, dropped[readmitted_mask])

        support = np.concatenate([state.support, new_candidates])
        coef = np.concatenate([state.coef, np.zeros((len(new_candidates), self.design.output_count))])
        order = np.argsort(support, kind="stable")
        support = support[order]
        self._solve_subproblem(support, coef[order], state.threshold, tolerance, state.scores[support])

        active_scores = self._evaluate_solution(state.threshold).scores[self.support]
        score_error = abs(active_scores / state.threshold - 1).max(initial=0)
        self._use_qr |= bool(score_error > MAX_SCORE_ERROR_RATIO * tolerance)
        return has_progress

    def _get_batch_size(self) -> int:
        """Return the design's `batch_size`, which grows with the square root of the cost of scoring."""
        if self._shortlist is None:
            return self.design.batch_size
        cost_ratio = len(self._shortlist) / self.design.scoring_cost
        return max(int(self.design.batch_size * math.sqrt(cost_ratio)), MIN_BATCH_SIZE)

    def _solve_subproblem(
        self, support: Array, coef: Array, threshold: float, tolerance: float, scores: Array | None = None
    ) -> None:
        """Replace the current iterate by the solution on `support`, without its inactive rows."""
        if len(support) or self.loss is not None:
            solution = self._inner_solver(
                Subproblem(self.design, support, coef, threshold, tolerance, self._use_qr, self.p, self.loss, scores)
            )
        else:
            solution = Solution(coef, self._solution.solver)
        if not np.isfinite(solution.coef).all():
            solution = Solution(coef, solution.solver)
            self._use_qr = True
        active_mask = solution.coef.any(axis=1)
        self.support = support[active_mask]
        self._dropped_candidates = support[~active_mask]
        self._solution = replace(solution, coef=solution.coef[active_mask])
        self._evaluation = None
        self._use_qr |= solution.dual is not None and self.loss is None

    def _build_fit(self, reg: float, tol: float, round_count: int) -> SparseFit:
        """Build the result. The residual is preferred as the dual point if it meets `tol`, as users can verify it."""
        threshold = reg * self.design.total_weight
        solution = self._solution
        evaluation = self._evaluate_solution(threshold)
        if solution.dual is not None and self.loss is None:
            primal_solution = replace(solution, dual=None)
            primal_evaluation = self.design.evaluate_solution(self.support, primal_solution, self.q)
            _, residual_gap = self._compute_objective_and_gap(primal_evaluation, threshold)
            if residual_gap <= tol:
                solution = primal_solution
                evaluation = primal_evaluation
        objective, gap = self._compute_objective_and_gap(evaluation, threshold)
        report = Report(objective / self.design.total_weight, gap, gap <= tol, round_count, solution.solver)
        return SparseFit(self.support, solution, evaluation, reg, report)


def format_convergence_warning(fit: SparseFit, tol: float, reached_max_iter: bool) -> str:
    """Return a message with the gap that `fit` reached, and the arguments to change."""
    if fit.report.solver == "cd":
        hint = 'coordinate descent converges slowly on nearly collinear columns; use solver="auto", or raise max_iter'
    elif reached_max_iter:
        hint = "raise max_iter"
    else:
        hint = "rounding errors limit the accuracy; raise reg or tol, or give the columns of Y similar scales"
    return (
        f"the fit at reg={fit.reg:.4g} stopped at a duality gap of {fit.gap:.2g}, above tol={tol:g}, "
        f"after {fit.report.iterations} rounds: {hint}"
    )
