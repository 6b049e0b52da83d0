"""Residuals of a candidate on held-out rows, which check what the evidence prefers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..data.subsampling import permute_rows, sample_clustered_rows
from ..kernels.base import Kernel
from ..records import Array
from ..selection.splits import bucket_groups_by_size
from ..solvers.likelihood.robust import compute_observation_noise
from ..solvers.ridge.posterior import ExactPosterior
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.solve import RidgeSolution, solve_gaussian_process
from ..statespace.model import is_series
from .evidence import SCREENING, Candidate, fit_candidate

MAX_HELD_OUT_ORDER = 800
MIN_SAMPLE_ROWS = 40
"""The order of the dense system from which leave-one-out residuals are computed, and its smallest row count."""

LOOSE_RESIDUAL_TOL = 1e-2
"""The residuals only compare candidates, so a nearly singular system is not refused."""

MIN_HEAVY_TAIL_KURTOSIS = 8.0
"""Heavy-tailed noise is tried above this kurtosis. That of 5% outliers at 5 standard deviations is 7.7."""

ROBUST_CHECK_SIZE = 600
MIN_ROBUST_CHECK_ROWS = 160
FOLD_COUNT = 4
MAX_CHECKED_FOLD_COUNT = 2
"""A robust fit is checked on one fold of this many observations, or on a second if the first holds the only outlier."""

MIN_ROBUST_GAIN = 0.04
MIN_ROBUST_Z_SCORE = 1.5
MAX_ROBUST_SQUARED_RATIO = 1.15
"""Downweighting outliers lowers the mean absolute error by this fraction and this many standard errors.

It may raise the squared error a little, since the mean of one-sided outliers is no longer fitted.
"""

NORMAL_QUANTILE = 1.96
CALIBRATED_COVERAGE = 0.94
"""A 95% interval is widened until it has this coverage of held-out rows, which leaves room for sampling error."""

MAX_ROBUST_NOISE_FACTOR = 2.0
"""A wider interval would be needed only to cover gross outliers."""

CHECKING = replace(SCREENING, tol=1.0, relative_tol=0.1, max_iter=6)
"""Outliers that matter show at roughly fitted hyperparameters."""


class HeldOutErrors(NamedTuple):
    """The (T,) mean `squared` weighted leave-one-out residuals, and their (T,) `kurtosis`."""

    squared: Array
    kurtosis: Array

    @property
    def has_heavy_tails(self) -> bool:
        """Whether the residuals suggest outliers."""
        return bool(self.kurtosis.mean() > MIN_HEAVY_TAIL_KURTOSIS)


class RobustCheck(NamedTuple):
    """Whether a robust fit `is_better` than the Gaussian one, and the ratio of their held-out RMSE."""

    is_better: bool
    error_ratio: float | None


def solve_loosely(kernel: Kernel, problem: Problem, noise: Array) -> RidgeSolution:
    """Solve the Gaussian process with the (T,) `noise` at a weight of 1, accurately enough to compare models."""
    ridge = RidgeProblem(kernel, problem, residual_tol=LOOSE_RESIDUAL_TOL)
    return solve_gaussian_process(ridge, compute_observation_noise(problem, noise))


def predict_values(solution: RidgeSolution, X: Array) -> Array:
    """Return the (m, T) mean of `solution` at `X`."""
    ridge = solution.ridge
    return ridge.kernel.apply_gram(X, ridge.problem.X, solution.coef) + solution.intercept


def sample_problem(candidate: Candidate, problem: Problem, order: int) -> Problem:
    """Return rows of `problem`, with close neighbors, whose system has about this `order`, or all rows of a series."""
    if is_series(candidate.kernel, problem.X):
        return problem
    coupled_count = 1 if candidate.kernel.is_scalar else problem.Y.shape[1]
    return problem.select_rows(sample_clustered_rows(problem, max(order // coupled_count, MIN_SAMPLE_ROWS)))


def compute_held_out_errors(candidate: Candidate, problem: Problem) -> HeldOutErrors:
    """Compute the errors of predicting each row of a sample of `problem` from the others."""
    sample = sample_problem(candidate, problem, MAX_HELD_OUT_ORDER)
    posterior = ExactPosterior(solve_loosely(candidate.kernel, sample, candidate.fitted_noise))
    residuals = posterior.compute_leave_out_residuals(bucket_groups_by_size(None, len(sample.X)))
    squares = residuals**2 * sample.entry_weights
    counts = np.maximum(np.isfinite(squares).sum(axis=0), 1)
    squared = np.maximum(np.nansum(squares, axis=0) / counts, np.finfo(float).eps ** 2)
    return HeldOutErrors(squared, np.nansum((squares / squared) ** 2, axis=0) / counts)


def calibrate_robust_noise(candidate: Candidate, problem: Problem) -> float:
    """Return the factor on the inliers' noise level at which normal 95% intervals cover the leave-one-out residuals."""
    sample = sample_problem(candidate, candidate.apply_robust_weights(problem), MAX_HELD_OUT_ORDER)
    solution = solve_loosely(candidate.kernel, sample, candidate.fitted_noise)
    residuals = ExactPosterior(solution).compute_leave_out_residuals(bucket_groups_by_size(None, len(sample.X)))
    observed_mask = np.isfinite(residuals) & (solution.coef != 0)
    residuals = residuals[observed_mask]
    unit_variances = np.broadcast_to(candidate.fitted_noise**2, observed_mask.shape)[observed_mask]
    function_variances = residuals / solution.coef[observed_mask] - unit_variances / sample.entry_weights[observed_mask]
    inlier_weights = problem.entry_weights[np.searchsorted(problem.rows, sample.rows)][observed_mask]
    required_variances = (residuals / NORMAL_QUANTILE) ** 2 - np.maximum(function_variances, 0)
    squared_factor = np.quantile(required_variances * inlier_weights / unit_variances, CALIBRATED_COVERAGE)
    return float(np.sqrt(np.clip(squared_factor, 1, MAX_ROBUST_NOISE_FACTOR**2)))


def check_robust_fit(gaussian: Candidate, problem: Problem, fixed: list[str] | None) -> RobustCheck:
    """Compare a robust fit with the `gaussian` one on rows that neither its weights nor its mean have seen.

    Sharp features and varying noise also give heavy-tailed residuals, but downweighting those rows gains nothing.
    """
    # Robust weights differ between the outputs, so that each needs its own factorization.
    system_count = problem.Y.shape[1] if gaussian.kernel.is_scalar else 1
    sample = sample_problem(gaussian, problem, max(ROBUST_CHECK_SIZE // system_count, MIN_ROBUST_CHECK_ROWS))
    folds = permute_rows(len(sample.X)) % FOLD_COUNT
    for fold in range(MAX_CHECKED_FOLD_COUNT):
        train = sample.select_rows(folds != fold)
        if not train.entry_weights.any(axis=0).all():
            continue
        robust = fit_candidate(replace(gaussian, is_robust=True), train, CHECKING, fixed)
        if robust.robust_weights is not None:
            refitted = fit_candidate(gaussian, train, CHECKING, fixed)
            test = sample.select_rows(folds == fold)
            return _compare_errors(_compute_errors(robust, train, test), _compute_errors(refitted, train, test))
    return RobustCheck(False, None)


def _compute_errors(candidate: Candidate, train: Problem, test: Problem) -> Array:
    """Return the weighted absolute errors at the observed entries of `test`, for a `candidate` fitted to `train`."""
    solution = solve_loosely(candidate.kernel, candidate.apply_robust_weights(train), candidate.fitted_noise)
    return (abs(predict_values(solution, test.X) - test.Y) * np.sqrt(test.entry_weights))[test.entry_weights > 0]


def _compare_errors(robust_errors: Array, gaussian_errors: Array) -> RobustCheck:
    gains = gaussian_errors - robust_errors
    min_gain = max(MIN_ROBUST_GAIN * gaussian_errors.mean(), MIN_ROBUST_Z_SCORE * gains.std() / len(gains) ** 0.5)
    squared_ratio = float(robust_errors @ robust_errors / (gaussian_errors @ gaussian_errors))
    return RobustCheck(bool(gains.mean() > min_gain and squared_ratio <= MAX_ROBUST_SQUARED_RATIO), squared_ratio**0.5)
