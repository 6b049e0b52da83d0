"""Sparse fits with centers anywhere in a domain, by the exchange method.

Each round adds the local maxima of the score that exceed the threshold, and solves again. An optimal center between the
candidates is approximated by a cluster of them, so each round also adds the weighted mean of each cluster.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._progress import track_progress
from ...data.duplicates import find_unique_rows
from ...designs.planner import plan_design
from ...kernels.domains import Domain
from ...linalg.arrays import compute_row_norms
from ...records import Array, Report, Validation, warn_unconverged
from ...theory.ascent import LocalMaximizer
from ...theory.domains import get_bounding_box
from ...theory.far_field import has_unbounded_term
from ...theory.supremum import StoppingCriteria, bound_supremum, find_maximizer_candidates
from .dual_point import DualPoint
from .model import SparseModel, build_model, set_warm_start
from .penalized import compute_penalized_fit
from .penalties import NormPenalty
from .working_set import WorkingSetSolver

DEFAULT_MAX_ROUNDS = 100

MAX_STALLED_ROUNDS = 10
GAP_PROGRESS_RATIO = 0.9
OBJECTIVE_PROGRESS_FRACTION = 0.1
"""A round is stalled unless it multiplies the best gap by this ratio, or lowers the objective by this part of tol."""

FIT_EFFORT = 4.0
"""The evaluation budget of the final bound on the score, which is about half a minute."""

START_POINT_COUNT = 32
GLOBAL_SEARCH_INTERVAL = 4
"""One round in this many also searches the whole domain, from this many additional start points."""

MIN_RETAINED_SCORE_RATIO = 0.9
"""An inactive candidate or local maximum is retained while its score is above this fraction of the threshold."""

SOLVE_TOL_FRACTION = 1 / 8
SEARCH_TOL_FRACTION = 1 / 2
MIN_BOUND_TOL_FRACTION = 1 / 4
"""The fractions of tol for a solve on fixed candidates, for the gap found by the search, and for the final bound."""

BOUND_SLACK_FRACTION = 0.9
"""The fraction of the unused tolerance that the final bound may take."""

INEXACT_SOLVE_RATIO = 0.01
"""An intermediate solve stops at this fraction of the current gap over the domain."""


class SearchResult(NamedTuple):
    """The largest score found, the points that violate the threshold, and the centers with each cluster merged."""

    max_score: float
    violators: Array
    merged_centers: Array


class ExchangeSolver:
    """Improves the fit of `dual`. The initial candidates remain available, even if they are outside the domain.

    After `run_rounds`, the supremum of the score lies between `lower_score` and `upper_score`.
    """

    def __init__(self, dual: DualPoint, domain: Domain, solver: str, criteria: StoppingCriteria) -> None:
        self.dual = dual
        self.round_count = 0
        self.lower_score = 0.0
        self.upper_score = math.inf
        self._domain = domain
        self._solver = solver
        self._tol = criteria.tol
        self._effort = criteria.effort
        self._candidate_pool = dual.design.centers
        self._maximizer: LocalMaximizer | None = None
        finite_candidates = find_maximizer_candidates(dual.score_function, domain)
        if finite_candidates is None:
            self._maximizer = LocalMaximizer(dual.score_function.nodes, domain)
        else:
            self._candidate_pool = np.vstack([self._candidate_pool, finite_candidates])
        self._inactive_maxima = self._candidate_pool[:0]

    def run_rounds(self, max_rounds: int = DEFAULT_MAX_ROUNDS) -> None:
        """Add centers until the gap over the domain is within the tolerance, or no round makes progress."""
        tol = self._tol
        search_tol = SEARCH_TOL_FRACTION * tol
        min_gap = math.inf
        min_objective = math.inf
        stall_count = 0
        with track_progress("Centers in the domain") as progress_bar:
            while True:
                is_global = self.round_count % GLOBAL_SEARCH_INTERVAL == 0
                search = self._find_violators(self.dual, is_global)
                if not is_global and self.dual.compute_gap(search.max_score) <= search_tol:
                    search = self._find_violators(self.dual)

                gap = self.dual.compute_gap(search.max_score)
                objective = self.dual.fit.report.objective
                gap_improved = gap < GAP_PROGRESS_RATIO * min_gap
                objective_improved = objective < min_objective * (1 - OBJECTIVE_PROGRESS_FRACTION * tol)
                stall_count = 0 if gap_improved or objective_improved else stall_count + 1
                min_gap = min(gap, min_gap)
                min_objective = min(objective, min_objective)

                must_stop = self.round_count >= max_rounds or stall_count >= MAX_STALLED_ROUNDS
                target_gap = search_tol if self.round_count else tol
                if must_stop or gap <= target_gap:
                    search = self._bound_score(self._merge_clusters(search))
                    gap = self.dual.compute_gap(search.max_score)
                    if must_stop or gap <= search_tol or self.dual.compute_gap(self.upper_score) <= tol:
                        return
                self._add_violators(search, gap)
                progress_bar.advance(gap=gap)

    def _find_violators(self, dual: DualPoint, is_global: bool = True) -> SearchResult:
        """Maximize the score from the centers and the previous maxima; if `is_global`, also from the whole domain."""
        compute_scores = dual.score_function.evaluate_norm
        inside_mask = self._domain.contains(dual.centers)
        is_global = is_global or self._maximizer is None or not inside_mask.any()
        points = self._candidate_pool if is_global else dual.centers
        scores = compute_scores(points)
        merged_centers = dual.centers
        if self._maximizer is not None:
            centers = dual.centers[inside_mask]
            start_points = self._inactive_maxima
            if is_global:
                start_points = self._maximizer.select_start_points(compute_scores, START_POINT_COUNT + len(centers))
            maxima = self._maximizer.find_local_maxima(compute_scores, np.vstack([centers, start_points]))
            center_labels = maxima.labels[: len(centers)]

            coef_norms = compute_row_norms(dual.fit.coef[inside_mask], dual.working_set.p)
            means = _compute_cluster_means(centers, coef_norms, center_labels)
            means = np.clip(means, *get_bounding_box(self._domain))
            merged_centers = np.vstack([dual.centers[~inside_mask], means])

            retained_labels = np.flatnonzero(maxima.values > MIN_RETAINED_SCORE_RATIO * dual.threshold)
            self._inactive_maxima = maxima.points[np.setdiff1d(retained_labels, center_labels)]
            points = np.vstack([points, maxima.points])
            scores = np.r_[scores, maxima.values]
        return SearchResult(float(scores.max()), points[scores > dual.threshold], merged_centers)

    def _solve_on_candidates(self, candidates: Array, tol: float) -> DualPoint:
        """Solve on `candidates`, starting from the current centers that are among them."""
        current = self.dual
        loss = current.working_set.loss
        distinct_rows, _ = find_unique_rows(candidates)
        design = plan_design(current.design.kernel, current.design.problem, candidates[distinct_rows], loss)
        working_set = WorkingSetSolver(design, current.working_set.p, loss, self._solver)
        set_warm_start(working_set, current.centers, current.fit.coef)
        fit = compute_penalized_fit(working_set, current.fit.penalty, current.fit.reg, tol, warn=False)
        return DualPoint(working_set, fit)

    def _add_violators(self, search: SearchResult, gap: float) -> None:
        dual = self.dual
        candidate_sets = [dual.centers, search.merged_centers, search.violators]
        if self.round_count:
            retained_mask = dual.fit.evaluation.scores > MIN_RETAINED_SCORE_RATIO * dual.threshold
            candidate_sets.append(dual.design.centers[retained_mask])
        tol = max(SOLVE_TOL_FRACTION * self._tol, INEXACT_SOLVE_RATIO * min(gap, 1))
        self.dual = self._solve_on_candidates(np.vstack(candidate_sets), tol)
        self.round_count += 1

    def _merge_clusters(self, search: SearchResult) -> SearchResult:
        """Replace the centers by the merged ones while those are fewer and within the tolerance."""
        while len(search.merged_centers) < len(self.dual.centers):
            trial = self._solve_on_candidates(search.merged_centers, SOLVE_TOL_FRACTION * self._tol)
            trial_search = self._find_violators(trial)
            if trial.compute_gap(trial_search.max_score) > SEARCH_TOL_FRACTION * self._tol:
                break
            self.dual = trial
            search = trial_search
        return search

    def _bound_score(self, search: SearchResult) -> SearchResult:
        """Bound the score over the whole domain, which can reveal a violator that the local search missed."""
        self.lower_score = search.max_score
        self.upper_score = search.max_score
        if self._maximizer is None:
            return search
        tol = self._tol
        gap = self.dual.compute_gap(search.max_score)
        perturbed_gap = self.dual.compute_gap(search.max_score * (1 + tol))
        sensitivity = max((perturbed_gap - gap) / tol, 1)  # above 1 under a strictly convex penalty
        slack = max(BOUND_SLACK_FRACTION * (tol - gap), MIN_BOUND_TOL_FRACTION * tol)
        criteria = StoppingCriteria(slack / sensitivity, self._effort)
        start_points = np.vstack([self.dual.start_points, search.violators])
        bounds = bound_supremum(self.dual.score_function, self._domain, criteria, start_points)
        assert bounds.at is not None
        self.lower_score = max(bounds.lower, search.max_score)
        self.upper_score = max(bounds.upper, search.max_score)
        return SearchResult(self.lower_score, np.vstack([search.violators, bounds.at]), search.merged_centers)


def _compute_cluster_means(points: Array, weights: Array, labels: Array) -> Array:
    """Return the weighted mean of the `points` of each label. The mean of a single point is exactly that point."""
    _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    origins = points[first_rows]
    weighted_offsets = np.zeros(origins.shape)
    np.add.at(weighted_offsets, inverse, weights[:, None] * (points - origins[inverse]))
    return origins + weighted_offsets / np.bincount(inverse, weights, len(origins))[:, None]


def fit_in_domain(
    working_set: WorkingSetSolver,
    reg: float,
    domain: Domain,
    penalty: NormPenalty | None,
    solver: str,
    tol: float,
    max_iter: int | None,
    validation: Validation | None,
) -> SparseModel:
    """Fit on the candidates of `working_set`, then exchange centers. If the candidates change, `support` is None."""
    design = working_set.design
    if has_unbounded_term(design.kernel, domain):
        raise ValueError(f"{design.kernel!r} is unbounded on {domain!r}, so the centers would diverge; use an rk.Box")
    initial_fit = compute_penalized_fit(working_set, penalty, reg, tol, max_iter, warn=False)
    max_rounds = DEFAULT_MAX_ROUNDS if max_iter is None else max_iter
    exchange = ExchangeSolver(DualPoint(working_set, initial_fit), domain, solver, StoppingCriteria(tol, FIT_EFFORT))
    exchange.run_rounds(max_rounds)

    dual = exchange.dual
    gap = min(dual.compute_gap(exchange.upper_score), 1.0)
    if gap > tol:
        search_gap = dual.compute_gap(exchange.lower_score)
        warn_unconverged(_format_convergence_warning(search_gap, gap, tol, exchange.round_count >= max_rounds))
    model = build_model(dual.working_set, dual.fit)
    report = Report(
        objective=dual.fit.report.objective,
        gap=gap,
        converged=gap <= tol,
        iterations=initial_fit.report.iterations + exchange.round_count,
        solver=dual.fit.report.solver,
        restricted=design.is_restricted,
        validation=validation,
    )
    return replace(model, report=report, support=model.support if dual.working_set is working_set else None)


def _format_convergence_warning(search_gap: float, proved_gap: float, tol: float, reached_max_iter: bool) -> str:
    if search_gap <= tol:
        return (
            f"a search of the domain found no better center (a gap of {search_gap:.2g}), but only a gap of "
            f"{proved_gap:.2g} is proved: raise tol, or use rk.Points as the domain. For a built-in kernel in up to "
            "six inputs, `space_gap` with a larger `effort` can complete the proof"
        )
    hint = "raise max_iter" if reached_max_iter else "rounding error limits the accuracy, so raise reg or tol"
    return f"the fit over the domain stopped at a gap of {proved_gap:.2g}, above tol={tol:g}: {hint}"
