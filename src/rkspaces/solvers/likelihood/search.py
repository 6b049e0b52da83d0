"""The maximization of the likelihood from several starts, on growing subsets of the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...data.problem import Problem, apply_noise
from ...data.subsampling import sample_clustered_rows
from ...kernels.base import Kernel, Sum, Term
from ...kernels.differential import WithGradient
from ...records import Array, IllConditionedError
from ...statespace.model import is_series
from ..ridge.problem import RESIDUAL_TOL, lift_kernel
from .hyperparameters import Hyperparameters, Model
from .initialization import (
    adapt_warm_start,
    find_fine_scale_start,
    find_noise_level_start,
    find_omitted_input_start,
    sample_starts,
    select_starts,
)
from .objective import Evaluation, Likelihood
from .periods import PeriodSearch
from .quasi_newton import Minimum, minimize_objective
from .solution import NO_HINTS, LeaveOneOut, LikelihoodSolution, StartHints
from .vecchia import VecchiaLikelihood, build_likelihood

MAX_INFORMATION_ENTRY_COUNT = 1 << 23
MIN_INFORMATION_ROWS = 24
"""If observations times coordinates exceed the maximum, the information matrix is estimated on a subset."""

SUBSET_TOL = 0.3
"""The tolerance in log likelihood on a subset of the rows, whose optimum is only a start."""

OBSERVATIONS_PER_TOL = 1000
"""Beyond this number of observations, the tolerance grows in proportion to them."""

MIN_SERIES_SUBSET_ROWS = 2000
SERIES_SUBSET_RATIO = 5.0
MIN_SUBSET_ROWS_PER_TERM = 150
MIN_SUBSET_ROWS_PER_INPUT = 8
SUBSET_RATIO = 2.5
"""The smallest subset and the ratio between successive subsets, for linear and for cubic cost."""

MAX_OMITTED_INPUT_COUNT = 5
"""At most this many further searches restore an input that the fit has omitted."""

MAX_SUBSET_DEFICIT = 15.0
"""Periods whose log likelihood on the first subset is this far below that of others are not tried on more rows."""

ALIASING_PENALTY = 3.0
"""A period above the Nyquist frequency must be more likely by this margin, since on a grid it ties with its alias."""

RESIDUAL_MARGIN = 3
NOISE_FLOOR_GROWTH = 10
MAX_NOISE_FLOOR_ITER = 8
"""The noise floor grows until the residual is this many times below the tolerance of a ridge fit."""


@dataclass(frozen=True)
class LikelihoodSearch:
    """A search with the checked options of `learn_hyperparameters`. It implements `Search`.

    With a `stride` above 1, each output is followed by its derivatives, which have noise levels of their own.
    """

    fixed: Sequence[str]
    bounds: Mapping[str, Any]
    tied_noise: bool
    restarts: int
    tol: float
    max_iter: int
    has_priors: bool = False
    stride: int = 1
    neighbors: int | None = None
    is_distributed: bool = False
    hints: StartHints = NO_HINTS

    def build_hyperparameters(self, kernel: Kernel, problem: Problem, noise_count: int) -> Hyperparameters:
        """Return the free parameters of `kernel`, and `noise_count` noise variances."""
        lifted = lift_kernel(kernel, self.stride)
        return Hyperparameters(
            lifted, problem, noise_count, self.fixed, self.bounds, has_priors=self.has_priors, stride=self.stride
        )

    def build_likelihood(self, hyperparameters: Hyperparameters, problem: Problem) -> Likelihood:
        """Return the likelihood of all rows of `problem`."""
        return build_likelihood(hyperparameters, problem, self.neighbors, self.is_distributed, self.hints.vecchia_plan)

    def _evaluate_model(self, kernel: Kernel, problem: Problem, noise: Array) -> Evaluation:
        """Evaluate the likelihood with every parameter fixed."""
        problem = apply_noise(problem, noise)
        fixed_search = replace(self, fixed=list(kernel.parameters), bounds={})
        evaluation = self.build_likelihood(fixed_search.build_hyperparameters(kernel, problem, 0), problem)(np.empty(0))
        if evaluation is None:
            raise IllConditionedError(
                "the covariance of the observations is singular in double precision; increase noise or its lower bound"
            )
        return evaluation

    def compute_log_likelihood(self, kernel: Kernel, problem: Problem, noise: Array) -> float:
        """Return the log marginal likelihood of a learned `kernel`."""
        return -float(self._evaluate_model(kernel, problem, noise).value)

    def compute_leave_one_out(self, kernel: Kernel, problem: Problem, noise: Array) -> LeaveOneOut:
        """Return the leave-one-out distribution of each observation under a learned `kernel`."""
        return self._evaluate_model(kernel, problem, noise).compute_leave_one_out()

    def maximize_likelihood(
        self, kernel: Kernel, problem: Problem, noise: Array | None, start_noise: Any = None
    ) -> LikelihoodSolution:
        """Search from several starts, or from `kernel` and `start_noise` alone if that is given."""
        output_count = problem.Y.shape[1]
        if noise is not None:
            noise_count = 0
            problem = apply_noise(problem, noise)
        else:
            noise_count = 1 if self.tied_noise else output_count
        hyperparameters = self.build_hyperparameters(kernel, problem, noise_count)
        likelihood = self.build_likelihood(hyperparameters, problem)
        if start_noise is None and hyperparameters.entries:
            minimum = self._run_multistart(likelihood)
        else:
            noise_variances = np.square(np.resize(start_noise, noise_count))
            start = hyperparameters.encode_model(Model(hyperparameters.kernel, noise_variances))
            if self.hints.changed_term is not None:
                likelihood.adapt_to_model(start)
                start = adapt_warm_start(likelihood, start, self.hints.changed_term)
            minimum = self._run_local_search(likelihood, start, self.tol)
        if minimum is None:
            raise IllConditionedError(
                "the covariance of the observations is singular in double precision at every starting point; "
                "increase noise or its lower bound, or remove parameters from fixed"
            )
        if minimum.value <= -self.hints.min_evidence and likelihood.adapt_to_model(minimum.x):
            minimum = self._run_local_search(likelihood, minimum.x, self.tol) or minimum
        minimum = self._raise_noise_floor(likelihood, minimum)
        model = hyperparameters.decode_model(minimum.x)
        if noise is None:
            noise = np.sqrt(np.broadcast_to(model.noise_variances, output_count))
        kernel = model.kernel if self.stride == 1 else _remove_lifting(model.kernel)
        penalty = hyperparameters.prior.compute_penalty(minimum.x)
        log_likelihood = penalty - float(minimum.value)
        plan = likelihood.plan if isinstance(likelihood, VecchiaLikelihood) else None
        return LikelihoodSolution(
            kernel, noise, log_likelihood, minimum.converged, minimum.iteration_count, -penalty, vecchia_plan=plan
        )

    def _raise_noise_floor(self, likelihood: Likelihood, minimum: Minimum) -> Minimum:
        """Raise the noise floor and search again, until the linear system is solved as accurately as a fit needs."""
        hyperparameters = likelihood.hyperparameters
        if not (hyperparameters.noise_count and hyperparameters.noise_floor):
            return minimum
        for _ in range(MAX_NOISE_FLOOR_ITER):
            residual = likelihood.compute_relative_residual(minimum.x, minimum.rhs, minimum.coef)
            if residual < RESIDUAL_TOL / RESIDUAL_MARGIN:
                break
            hyperparameters.noise_floor *= NOISE_FLOOR_GROWTH
            new_minimum = self._run_local_search(likelihood, minimum.x, self.tol)
            if new_minimum is None:
                hyperparameters.noise_floor /= NOISE_FLOOR_GROWTH
                break
            minimum = new_minimum
        return minimum

    def _run_multistart(self, likelihood: Likelihood) -> Minimum | None:
        """Return the best minimum from the default starts, those that its defects suggest, and the random restarts."""
        if isinstance(likelihood, VecchiaLikelihood):
            schedule = likelihood.build_schedule()
        else:
            schedule = [*_build_subset_likelihoods(likelihood.hyperparameters), likelihood]
        starts = select_starts(schedule[0])
        if not starts:
            return None
        best = self._search_periods(schedule, starts)
        if best is not None:
            best = self._restart_from_local_minimum(schedule, best)
        for start in sample_starts(likelihood.hyperparameters, starts[-1], self.restarts):
            best = _select_lowest_minimum([best, self._run_schedule(schedule, [start])])
        return best

    def _search_periods(self, schedule: Sequence[Likelihood], starts: Sequence[Array]) -> Minimum | None:
        """Search from `starts`, and from the periods of the periodogram if the kernel has any that are free."""
        subset = schedule[0]
        periods = PeriodSearch(subset.hyperparameters)
        proposal = periods.propose_start(subset, starts[-1])
        if np.array_equal(proposal, starts[-1]):
            return self._run_schedule(schedule, starts)

        def compute_score(minimum: Minimum) -> float:
            return minimum.value + ALIASING_PENALTY * periods.is_aliased(minimum.x)

        subset_search = self if len(schedule) == 1 else replace(self, tol=max(self.tol, SUBSET_TOL))
        minima = [subset_search._run_schedule([subset], starts)]
        if not (minima[0] and periods.are_equivalent(proposal, minima[0].x)):
            atoms = [atom for atom, _ in subset.hyperparameters.decode_model(proposal).kernel.summands]
            minima.append(subset_search._run_schedule([subset], select_starts(subset, atoms)))
        found = [minimum for minimum in minima if minimum]
        if found and len(schedule) > 1:
            max_score = min(map(compute_score, found)) + MAX_SUBSET_DEFICIT
            minima = [self._run_schedule(schedule[1:], [old.x]) for old in found if compute_score(old) <= max_score]
        return min(filter(None, minima), key=compute_score, default=None)

    def _restart_from_local_minimum(self, schedule: Sequence[Likelihood], best: Minimum) -> Minimum:
        """Search again if `best` has an extreme noise level, or its residuals show signal that it has missed."""
        likelihood = schedule[-1]
        if (start := find_fine_scale_start(likelihood, best.x, best.coef)) is not None:
            best = self._select_improvement(best, self._run_local_search(likelihood, start, self.tol))
        signal_gain = likelihood.compute_white_noise_value() - best.value
        if (start := find_noise_level_start(schedule[0], best.x, signal_gain)) is not None:
            minimum = self._run_local_search(schedule[0], start, max(self.tol, SUBSET_TOL))
            reference = schedule[0](best.x)
            if minimum and (reference is None or minimum.value < reference.value):
                best = self._select_improvement(best, self._run_schedule(schedule, [minimum.x]))
        for _ in range(MAX_OMITTED_INPUT_COUNT):
            if (start := find_omitted_input_start(likelihood, best.x, best.coef)) is None:
                break
            previous = best
            best = self._select_improvement(best, self._run_local_search(likelihood, start, self.tol))
            if best.value > previous.value - SUBSET_TOL:
                break
        return best

    def _select_improvement(self, best: Minimum, candidate: Minimum | None) -> Minimum:
        """Return `candidate` if it is lower than `best` by more than the tolerance, and otherwise `best`."""
        return candidate if candidate and candidate.value < best.value - self.tol else best

    def _run_schedule(self, schedule: Sequence[Likelihood], starts: Sequence[Array]) -> Minimum | None:
        """Minimize on each subset of `schedule` from the previous minimum, or from `starts` if that fails."""
        minimum = None
        for likelihood in schedule:
            tol = self.tol if likelihood is schedule[-1] else max(self.tol, SUBSET_TOL)
            if minimum is not None:
                minimum = self._run_local_search(likelihood, minimum.x, tol)
            if minimum is None:
                minimum = _select_lowest_minimum([self._run_local_search(likelihood, x, tol) for x in starts])
        return minimum

    def _run_local_search(self, likelihood: Likelihood, x: Array, tol: float) -> Minimum | None:
        """Minimize from the coordinates `x`, or return None if the likelihood cannot be evaluated there."""
        likelihood.adapt_to_model(x)
        start = likelihood(x)
        if start is None:
            return None
        if not (len(x) and self.max_iter):
            return Minimum.from_evaluation(start, True, 0)
        max_value = -self.hints.min_evidence
        tol = max(tol, self.tol * likelihood.observation_count / OBSERVATIONS_PER_TOL)
        if isinstance(likelihood, VecchiaLikelihood):
            tol = max(tol, likelihood.scale_tolerance(self.tol))
            return minimize_objective(likelihood, start, likelihood.compute_information, tol, self.max_iter, max_value)
        row_count, output_count = likelihood.problem.Y.shape
        column_count = len(x) - (output_count - 1) * likelihood.has_independent_noise_coordinates
        max_rows = max(MAX_INFORMATION_ENTRY_COUNT // (column_count * output_count), MIN_INFORMATION_ROWS)
        subset = None
        if max_rows < row_count:
            subset = _subsample_likelihood(likelihood.hyperparameters, likelihood.problem, max_rows)

        def compute_information(evaluation: Evaluation) -> Array:
            if subset is not None:
                evaluation = subset(evaluation.x) or evaluation
            sampling_ratio = likelihood.observation_count / evaluation.likelihood.observation_count
            return evaluation.compute_information() * sampling_ratio

        return minimize_objective(likelihood, start, compute_information, tol, self.max_iter, max_value)


def _remove_lifting(kernel: Kernel) -> Kernel:
    """Return the kernel whose `WithGradient` is `kernel`."""
    terms = []
    for atom, matrix in kernel.summands:
        assert isinstance(atom, WithGradient)
        terms.append(Term(atom.base, matrix))
    return Sum(tuple(terms))


def _select_lowest_minimum(minima: Sequence[Minimum | None]) -> Minimum | None:
    return min(filter(None, minima), key=lambda minimum: minimum.value, default=None)


def _subsample_likelihood(hyperparameters: Hyperparameters, problem: Problem, row_count: int) -> Likelihood:
    """Return the likelihood of about `row_count` rows of `problem`, including clusters of close neighbors."""
    return Likelihood(hyperparameters, problem.select_rows(sample_clustered_rows(problem, row_count)))


def _build_subset_likelihoods(hyperparameters: Hyperparameters) -> list[Likelihood]:
    """Return the likelihoods of geometrically growing proper subsets of the rows."""
    problem = hyperparameters.problem
    kernel = hyperparameters.kernel
    n, d = problem.X.shape
    if is_series(kernel, problem.X):
        min_rows = MIN_SERIES_SUBSET_ROWS
        ratio = SERIES_SUBSET_RATIO
    else:
        min_rows = max(MIN_SUBSET_ROWS_PER_TERM * len(kernel.summands), MIN_SUBSET_ROWS_PER_INPUT * d)
        ratio = SUBSET_RATIO
    subset_count = np.floor(np.log(n / min_rows) / np.log(ratio))
    row_counts = n / ratio ** np.arange(subset_count, 0, -1)
    return [_subsample_likelihood(hyperparameters, problem, int(row_count)) for row_count in row_counts]
