"""Heavy-tailed noise, as a scale mixture of normal distributions with a power-law tail.

An observation is an inlier with the noise variance s, or an outlier of level k >= 1 with the variance s 9^k, where k
has a geometric distribution. As in expectation propagation, each observation is replaced by a normal one whose weight
gives the exact posterior mean given its leave-one-out distribution. Unlike an in-sample residual, that distribution
also exposes an outlier that the fit interpolates.
"""

from copy import replace
from typing import Any, NamedTuple

import numpy as np

from ...data.problem import Problem
from ...kernels.base import Kernel
from ...records import Array
from .solution import LikelihoodSolution, Search

LEVEL_VARIANCE_RATIO = 9.0
EXTRA_LEVEL_COUNT = 2
MAX_LEVEL_COUNT = 40
"""The ratio between the variances of successive levels, and their number beyond the largest residual and in total."""

INITIAL_OUTLIER_FRACTION = 0.1
OUTLIER_FRACTION_RANGE = (1e-12, 0.4)
TAIL_DECAY_RANGE = (0.01, 0.99)
"""The inliers are a majority by definition, so that their variance is identified."""

MAX_MIXTURE_ITER = 50
MIXTURE_TOL = 0.01
"""The EM iteration of the mixture stops at this gain in log likelihood."""

MIN_VARIANCE_FACTOR = 1e-12
"""While outliers inflate the variances of the model, a factor on them is estimated as well, above this bound."""

MAX_SETTLED_GAIN = 0.1
"""The model is free of gross outliers once a round gains less than this log likelihood for each observation."""

CHI_SQUARED_MEDIAN = 0.455

MAX_ROUND_COUNT = 50
ROUND_TOL = 0.1
ROUND_TOL_PER_OBSERVATION = 1e-4
"""Reweighting stops once a round changes the evidence by less than the larger of these."""

MIN_EVIDENCE_GAIN = 3.0
"""A smaller gain over normal noise occurs by chance, and does not justify the two parameters of the mixture."""


class _Reweighting(NamedTuple):
    """The new (n, T) `weights`, and the log likelihood that the mixture adds to the model with the old weights."""

    weights: Array
    log_likelihood_gain: float


class _Sites(NamedTuple):
    """Flat arrays over the observations: squared leave-one-out residuals, and the variances of function and inlier."""

    squares: Array
    function_variances: Array
    noise_variances: Array
    outputs: Array
    density_exponent: float

    def compute_log_densities(self, variances: Array) -> Array:
        """Return the log density of each residual under `variances`, up to a constant."""
        return -self.density_exponent * (np.log(variances) + self.squares / variances)


def compute_observation_noise(problem: Problem, unit_noise: Array, robust_weights: Array | None = None) -> Array:
    """Return the standard deviation of each observation, from the (T,) `unit_noise` at a weight of 1.

    The result is (n, T) with NaN at missing values, or `unit_noise` itself if all positive weights are 1.
    """
    weights = problem.entry_weights if robust_weights is None else problem.entry_weights * robust_weights
    observed_mask = weights > 0
    if not (observed_mask & (weights != 1)).any():
        return unit_noise
    return unit_noise / np.sqrt(np.where(observed_mask, weights, np.nan))


def maximize_robust_likelihood(
    search: Search, kernel: Kernel, problem: Problem, noise: Array | None, start_noise: Any = None
) -> LikelihoodSolution:
    """Alternate between `search` and reweighting. Return the solution for normal noise unless it is less likely.

    The `log_likelihood` is the expectation propagation estimate of the marginal likelihood under the mixture.
    """
    gaussian = search.maximize_likelihood(kernel, problem, noise, start_noise)
    first = _reweight_observations(search, problem, gaussian, is_rescaled=noise is None)
    if first.log_likelihood_gain < MIN_EVIDENCE_GAIN:
        return gaussian

    def maximize_weighted_likelihood(weights: Array, start: LikelihoodSolution | None) -> LikelihoodSolution:
        weighted = replace(problem, weights=problem.entry_weights * weights)
        weighted_noise = None if noise is None else noise / np.sqrt(weights)
        if start is None:
            solution = search.maximize_likelihood(kernel, weighted, weighted_noise)
        else:
            solution = search.maximize_likelihood(start.kernel, weighted, weighted_noise, start.noise)
        return solution._replace(noise=solution.noise if noise is None else noise, robust_weights=weights)

    observation_count = int(np.count_nonzero(problem.entry_weights))
    tol = max(ROUND_TOL, ROUND_TOL_PER_OBSERVATION * observation_count)
    weights = first.weights
    solution = gaussian
    best = None
    is_settled = False
    previous_evidence = -np.inf
    iteration_count = gaussian.iteration_count
    for _ in range(MAX_ROUND_COUNT):
        # Gross outliers lead to a degenerate maximum, so the search uses the default starts until they are removed.
        previous = solution
        solution = maximize_weighted_likelihood(weights, previous if is_settled else None)
        iteration_count += solution.iteration_count
        is_settled = is_settled or solution.evidence - previous.evidence < MAX_SETTLED_GAIN * observation_count
        weights, gain = _reweight_observations(search, problem, solution, noise is None and not is_settled)
        if not is_settled:
            continue
        candidate = solution._replace(log_likelihood=solution.log_likelihood + gain)
        if abs(candidate.evidence - previous_evidence) < tol:
            best = candidate
            break
        if best is None or candidate.evidence > best.evidence:
            best = candidate
        previous_evidence = candidate.evidence
    if best is None or best.evidence < gaussian.evidence + MIN_EVIDENCE_GAIN:
        return gaussian
    return best._replace(iteration_count=iteration_count)


def _reweight_observations(
    search: Search, problem: Problem, solution: LikelihoodSolution, is_rescaled: bool
) -> _Reweighting:
    """Fit the mixture to the leave-one-out residuals of `solution`, with a factor on its variances if `is_rescaled`.

    A model that needs rescaling may also attribute noise to the function, so the levels then multiply both variances.
    """
    noise = compute_observation_noise(problem, solution.noise, solution.robust_weights)
    residuals, variances = search.compute_leave_one_out(solution.kernel, problem, noise)
    observed_mask = problem.entry_weights > 0
    current_variances = np.broadcast_to(noise, observed_mask.shape)[observed_mask] ** 2
    current_weights = 1.0 if solution.robust_weights is None else solution.robust_weights[observed_mask]
    sites = _Sites(
        squares=abs(residuals[observed_mask]) ** 2,
        function_variances=np.maximum(variances[observed_mask] - current_variances, 0),
        noise_variances=current_variances * current_weights,
        outputs=np.nonzero(observed_mask)[1],
        density_exponent=1.0 if residuals.dtype.kind == "c" else 0.5,
    )
    current_log_likelihood = sites.compute_log_densities(sites.function_variances + current_variances).sum()
    if is_rescaled:
        total_variances = sites.function_variances + sites.noise_variances
        sites = sites._replace(function_variances=np.zeros(len(total_variances)), noise_variances=total_variances)
    site_weights, log_likelihood = _fit_mixture(sites, is_rescaled)
    weights = np.ones(observed_mask.shape)
    weights[observed_mask] = site_weights
    return _Reweighting(weights, float(log_likelihood - current_log_likelihood))


def _fit_mixture(sites: _Sites, is_rescaled: bool) -> tuple[Array, float]:
    """Estimate the outlier fraction and the tail by EM. Return the weight of each site, and the log likelihood."""
    factors = _estimate_variance_factors(sites) if is_rescaled else np.ones(len(sites.squares))
    max_ratio = max((sites.squares / (factors * sites.noise_variances)).max(), 1)
    level_count = min(int(np.log(max_ratio) / np.log(LEVEL_VARIANCE_RATIO)) + 1 + EXTRA_LEVEL_COUNT, MAX_LEVEL_COUNT)
    levels = np.arange(level_count)
    multiples = LEVEL_VARIANCE_RATIO ** levels[:, None]
    variances = sites.function_variances + multiples * sites.noise_variances
    outlier_fraction = INITIAL_OUTLIER_FRACTION
    tail_decay = 0.5
    log_likelihood = -np.inf
    for _ in range(MAX_MIXTURE_ITER):
        proportions = np.r_[1 - outlier_fraction, outlier_fraction * (1 - tail_decay) * tail_decay ** levels[:-1]]
        log_joint = np.log(proportions)[:, None] + sites.compute_log_densities(factors * variances)
        log_maxima = log_joint.max(axis=0)
        responsibilities = np.exp(log_joint - log_maxima)
        totals = responsibilities.sum(axis=0)
        responsibilities /= totals
        previous_log_likelihood = log_likelihood
        log_likelihood = float((log_maxima + np.log(totals)).sum())
        if log_likelihood - previous_log_likelihood < MIXTURE_TOL:
            break
        counts = responsibilities.sum(axis=1)
        outlier_fraction = np.clip(counts[1:].sum() / counts.sum(), *OUTLIER_FRACTION_RANGE)
        tail_decay = np.clip(1 - counts[1:].sum() / max(counts @ levels, np.finfo(float).tiny), *TAIL_DECAY_RANGE)
        if is_rescaled:
            standardized_squares = sites.squares * (responsibilities / variances).sum(axis=0)
            output_sums = np.bincount(sites.outputs, standardized_squares)[sites.outputs]
            factors = np.clip(output_sums / np.bincount(sites.outputs)[sites.outputs], MIN_VARIANCE_FACTOR, 1)
    precisions = responsibilities / variances
    return precisions.sum(axis=0) / (precisions * multiples).sum(axis=0), log_likelihood


def _estimate_variance_factors(sites: _Sites) -> Array:
    """Return for each site the factor on the variances that matches the median squared residual of its output."""
    standardized_squares = sites.squares / (sites.function_variances + sites.noise_variances)
    factors = np.ones(len(standardized_squares))
    for output in np.unique(sites.outputs):
        output_mask = sites.outputs == output
        factors[output_mask] = np.median(standardized_squares[output_mask]) / CHI_SQUARED_MEDIAN
    return np.clip(factors, MIN_VARIANCE_FACTOR, 1)
