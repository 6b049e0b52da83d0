"""Location of cusps from the residuals of a ridge fit.

Let P be the inverse of the ridge system and c = P y its coefficients, which are proportional to the weighted residuals.
Adding the kernel F F* lowers y* P y, and with it the objective, by g* (I + F* P F)^-1 g, where g = F* c. This reduction
is maximized over the center of each cusp in turn, and each fit is a low-rank update of the fit without cusps.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._progress import track_items
from ..._resources import split_range
from ...factorizations.base import Capability
from ...factorizations.planner import Workload, select_factorization
from ...kernels.base import Term, build_kernel
from ...kernels.cusp import Cusp
from ...kernels.matrices import expand_matrix
from ...records import Array, IllConditionedError
from ...selection.splits import SplitPlan
from .posterior import ExactPosterior
from .problem import RidgeProblem
from .solve import RidgeSolution, solve_ridge
from .update import solve_with_kernel
from .validation import solve_validated

CANDIDATES_PER_INPUT = 128
MAX_CANDIDATE_COUNT = 512
"""The global search tests this number of rows of X as centers for each input, up to the maximum."""

STEP_FRACTIONS = np.array([-1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1])
"""The compass search tests these multiples of its step along each input."""

STEP_REDUCTION = 4.0
MIN_RELATIVE_STEP = 1e-5
MAX_SEARCH_ITERATIONS = 30
"""The step shrinks by `STEP_REDUCTION` until it is `MIN_RELATIVE_STEP` times the extent of X, or the limit is met."""

BOUNDARY_MARGIN = 1e-3
"""Centers keep this fraction of the extent of X from its boundary, at which a kink would be a linear function."""

MAX_BATCH_ENTRIES = 1 << 22
"""The size of the right-hand sides of one solve."""

REG_FACTORS = 10.0 ** np.arange(5)
"""Without cusps, validation selects a `reg` so small that the fit absorbs the kinks, so larger ones are also tried."""

CENTER_PENALTY = 5.0
"""Fitting one coordinate of a center to noise rarely lowers -2 log(likelihood) by more than this value."""


class _Candidate(NamedTuple):
    """Located cusp `terms`, and the penalized deviance of their fit."""

    criterion: float
    terms: list[Term]


class _CuspScorer:
    """The reduction of y* P y that a cusp like that of `term` gives, as a function of its center."""

    def __init__(self, solution: RidgeSolution, term: Term) -> None:
        assert isinstance(term.atom, Cusp)
        self.solution = solution
        self.cusp = term.atom
        self.cusp_at_origin = replace(term.atom, center=0.0)
        self.X = solution.ridge.problem.X
        self.stride = solution.ridge.stride
        self.output_count = solution.coef.shape[1] // self.stride
        values, vectors = np.linalg.eigh(expand_matrix(term.matrix, self.output_count))
        self.matrix_root = vectors * np.sqrt(np.maximum(values, 0))
        self.low = self.X.min(axis=0)
        self.extent = self.X.max(axis=0) - self.low

    def _compute_features(self, centers: Array) -> Array:
        """Return the (n, stride, m) values of the feature at m `centers`, and any derivatives that the fit has."""
        offsets = (self.X[:, None] - centers).reshape(-1, self.X.shape[1])
        axes_list = [(), *((axis,) for axis in range(self.stride - 1))]
        features = [self.cusp_at_origin.compute_feature(offsets, axes).reshape(len(self.X), -1) for axes in axes_list]
        return np.stack(features, axis=1)

    def compute_reductions(self, centers: Array) -> Array:
        """Return the reduction for each of the (m, d) `centers`."""
        coef = self.solution.coef
        batch_size = max(MAX_BATCH_ENTRIES // max(coef.size * self.output_count, self.X.size), 1)
        reductions = np.empty(len(centers))
        for rows in split_range(len(centers), batch_size):
            features = self._compute_features(centers[rows])
            columns = features[:, None, :, :, None] * self.matrix_root[:, None, None]
            solved = self.solution.solver.solve_system(columns.reshape(*coef.shape, -1)).coef
            shape = (coef.size, -1, self.output_count)
            adjoints = columns.reshape(shape).transpose(1, 2, 0).conj()
            capacitances = np.eye(self.output_count) + adjoints @ solved.reshape(shape).swapaxes(0, 1)
            correlations = adjoints @ coef.reshape(-1, 1)
            amplitudes = np.linalg.solve(capacitances, correlations)
            reductions[rows] = (correlations.conj() * amplitudes).real.sum(axis=(1, 2))
        return reductions

    def _clip_centers(self, centers: Array) -> Array:
        """Move `centers` into the interior of the bounding box of X."""
        margin = BOUNDARY_MARGIN * self.extent
        return np.clip(centers, self.low + margin, self.low + self.extent - margin)

    @property
    def candidate_count(self) -> int:
        """The number of centers in the global search."""
        return min(CANDIDATES_PER_INPUT * self.X.shape[1], MAX_CANDIDATE_COUNT, len(self.X))

    def select_start(self) -> Array:
        """Return the best center among rows of X that are evenly spaced in the order of its first input."""
        ranks = np.linspace(0, len(self.X) - 1, self.candidate_count).astype(int)
        centers = self._clip_centers(self.X[np.argsort(self.X[:, 0])[ranks]])
        return centers[self.compute_reductions(centers).argmax()]

    def search_center(self, start: Array) -> Array:
        """Return the center that a compass search from `start` reaches."""
        dimension = len(start)
        directions = np.kron(STEP_FRACTIONS[:, None], np.diag(self.extent))
        center = start
        reduction = self.compute_reductions(start[None])[0]
        step = 2 * self.candidate_count ** (-1 / dimension)
        for _ in range(MAX_SEARCH_ITERATIONS):
            centers = self._clip_centers(center + step * directions)
            reductions = self.compute_reductions(centers)
            best = reductions.argmax()
            is_improved = reductions[best] > reduction
            if is_improved:
                center = centers[best]
                reduction = reductions[best]
            # In several inputs, a step along one axis leaves the others unadjusted.
            is_longest_step = abs(STEP_FRACTIONS[best // dimension]) == 1
            if not (is_improved and (is_longest_step or dimension > 1)):
                step /= STEP_REDUCTION
            if step < MIN_RELATIVE_STEP:
                break
        return center


class _BaseFit(NamedTuple):
    """The fit without cusps at one `reg`, whose factorization all fits with cusps update."""

    solution: RidgeSolution
    posterior: ExactPosterior

    def solve_with_terms(self, terms: Sequence[Term]) -> RidgeSolution:
        """Return the fit whose kernel has the further `terms`."""
        if not terms:
            return self.solution
        ridge = self.solution.ridge
        kernel = build_kernel([*ridge.kernel.summands, *terms])
        return solve_with_kernel(replace(ridge, kernel=kernel), self.solution.reg, self.posterior)


def _move_cusp(term: Term, center: Array) -> Term:
    """Return `term` with its cusp at the (d,) `center`."""
    return Term(term.atom.with_parameters(center=center if len(center) > 1 else center[0]), term.matrix)


def _solve_base_fit(ridge: RidgeProblem, reg: float) -> _BaseFit:
    """Solve `ridge` at `reg`, and keep the factorization for updates."""
    solution = solve_ridge(ridge, reg, reuse_factorization=True)
    return _BaseFit(solution, ExactPosterior(solution))


def _adjust_centers(base_fit: _BaseFit, terms: Sequence[Term]) -> list[Term]:
    """Optimize the center of each of the `terms` in turn, with the others fixed."""
    adjusted = list(terms)
    for index, term in enumerate(terms):
        scorer = _CuspScorer(base_fit.solve_with_terms(adjusted[:index] + adjusted[index + 1 :]), term)
        adjusted[index] = _move_cusp(term, scorer.search_center(np.atleast_1d(scorer.cusp.center)))
    return adjusted


def _has_repeated_center(located: Sequence[Term], other_terms: Sequence[Term], extent: Array) -> bool:
    """Return whether a `located` cusp coincides with another cusp, in which case it would not refine the kernel."""
    centers = [atom.center for atom, _ in (*located, *other_terms) if isinstance(atom, Cusp)]
    return any(
        (abs(center - other_center) <= MIN_RELATIVE_STEP * extent).all()
        for index, center in enumerate(centers[: len(located)])
        for other_center in centers[index + 1 :]
    )


def _compute_criterion(solution: RidgeSolution, cusp_count: int) -> float:
    """Return -2 log of the marginal likelihood at its best amplitude, plus a penalty for the fitted centers."""
    ridge = solution.ridge
    workload = Workload(capabilities=frozenset({Capability.LOG_DETERMINANT}))
    factorization = select_factorization(solution.factorization, workload, solution.report.iterations, ridge.cost_model)
    misfit = float(np.sum(solution.misfits * solution.target_scales**2))
    if misfit <= 0:  # the targets are constant
        return -math.inf
    penalty = CENTER_PENALTY * cusp_count * ridge.problem.X.shape[1]
    return factorization.system.observed_count * math.log(misfit) + factorization.compute_log_determinant() + penalty


def _generate_candidates(base_fit: _BaseFit, terms: Sequence[Term]) -> Iterator[_Candidate]:
    """Yield the fit with each number of `terms`, which are located greedily and adjusted after each addition."""
    located: list[Term] = []
    solution = base_fit.solution
    yield _Candidate(_compute_criterion(solution, 0), located)
    for term in terms:
        scorer = _CuspScorer(solution, term)
        located = [*located, _move_cusp(term, scorer.search_center(scorer.select_start()))]
        if len(located) > 1:
            located = _adjust_centers(base_fit, located)
        other_terms = [*base_fit.solution.ridge.kernel.terms, *terms[len(located) :]]
        if _has_repeated_center(located, other_terms, scorer.extent):
            return
        solution = base_fit.solve_with_terms(located)
        yield _Candidate(_compute_criterion(solution, len(located)), located)


def locate_cusps(ridge: RidgeProblem, terms: Sequence[Term], plan: SplitPlan, reg: float | None) -> list[Term]:
    """Return the `Cusp` `terms`, which extend the kernel of `ridge`, with their centers fitted to its data.

    The marginal likelihood selects how many cusps are moved. The others keep their centers, so that their
    validation errors are not biased by a search. Without a `reg`, the search is repeated at several values.
    """
    regs = [reg] if reg is not None else (solve_validated(ridge, plan).reg * REG_FACTORS).tolist()
    best = _Candidate(math.inf, [])
    for search_reg in track_items(regs, "Cusps"):
        with suppress(IllConditionedError):
            for candidate in _generate_candidates(_solve_base_fit(ridge, search_reg), terms):
                if candidate.criterion < best.criterion:
                    best = candidate
    return [*best.terms, *terms[len(best.terms) :]]
