"""Frequencies along each input that a fitted kernel does not explain."""

import math
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..factorizations.planner import Workload, factorize_system
from ..factorizations.system import System
from ..records import Array
from ..solvers.likelihood.periodogram import find_periods
from ..solvers.likelihood.scales import center_targets
from .evidence import PARAMETER_PENALTY, Candidate
from .held_out import MAX_HELD_OUT_ORDER, sample_problem

PEAK_COUNT = 12
"""The number of periodogram peaks that one round tests."""

MAX_HARMONICS_PER_ROUND = 6
"""Further peaks wait until the model has been refitted, since the kernel had adapted to the strong ones."""

MIN_CYCLE_COUNT = 3
"""A period that the series covers fewer times cannot be distinguished from a smooth trend."""

TERM_PARAMETER_COUNT = 3
"""A periodic term has a frequency, a coherence length and an amplitude."""

COLLINEARITY_RTOL = 1e-9
"""Directions below this relative singular value are ignored in a least-squares fit of sinusoids."""


class Harmonic(NamedTuple):
    """The (d,) angular `frequency`, and the mean `variance` of its sinusoid over the outputs."""

    frequency: Array
    variance: float


def find_harmonics(candidate: Candidate, problem: Problem) -> list[Harmonic]:
    """Return the peaks of the periodogram whose sinusoids raise the likelihood of `candidate` significantly.

    The gain of a peak is measured by generalized least squares under the scalar kernel of `candidate`, which discounts
    the peaks of red noise and those that the kernel already has.
    """
    if problem.X.shape[1] > 1:
        problem = sample_problem(candidate, problem, MAX_HELD_OUT_ORDER)
    X = problem.X - problem.X.mean(axis=0)
    row_count, dimension = X.shape
    targets = center_targets(problem)
    frequencies = _list_frequencies(X, targets, problem.entry_weights)
    if not frequencies:
        return []

    basis = _build_basis(X, frequencies)
    output_count = targets.shape[1]
    system = System.from_problem(candidate.kernel, problem, float(candidate.fitted_noise[0]) ** 2)
    stacked = np.broadcast_to(basis[:, None], (row_count, output_count, basis.shape[1]))
    solved = factorize_system(system, Workload(rhs_count=basis.shape[1])).solve_system(stacked.copy()).values
    grams = np.einsum("ij,itk->tjk", basis, solved)
    moments = np.einsum("it,itk->tk", targets, solved)
    # Under the null hypothesis each output gains an exponential variate, and about n d frequencies are searched.
    min_gain = output_count + math.sqrt(output_count) * math.log(row_count * dimension)
    min_gain += PARAMETER_PENALTY * TERM_PARAMETER_COUNT
    return _select_harmonics(frequencies, grams, moments, min_gain)


def _list_frequencies(X: Array, targets: Array, weights: Array) -> list[Array]:
    """Return the (d,) angular frequencies of the strongest peaks of the periodograms along the inputs."""
    dimension = X.shape[1]
    frequencies_by_power = {}
    for axis, x in enumerate(X.T):
        for period, power in find_periods(x, targets, weights, PEAK_COUNT, requires_significance=dimension > 1):
            if MIN_CYCLE_COUNT * period <= np.ptp(x):
                frequencies_by_power[power, axis] = 2 * math.pi / period * (np.arange(dimension) == axis)
    return [frequencies_by_power[key] for key in sorted(frequencies_by_power, reverse=True)[:PEAK_COUNT]]


def _build_basis(X: Array, frequencies: list[Array]) -> Array:
    """Return the cosine and the sine of each frequency, followed by the columns of a linear trend."""
    waves = np.exp(1j * (X @ np.transpose(frequencies))).view(float)
    return np.column_stack([waves, np.ones(len(X)), X / (np.ptp(X, axis=0).max() or 1)])


def _solve_normal_equations(grams: Array, moments: Array) -> Array:
    """Return the (T, c) least-squares coefficients for (T, c, c) `grams` and (T, c) `moments`."""
    return np.matvec(np.linalg.pinv(grams, rtol=COLLINEARITY_RTOL), moments)


def _select_harmonics(frequencies: list[Array], grams: Array, moments: Array, min_gain: float) -> list[Harmonic]:
    """Select frequencies by forward selection, while each gains at least `min_gain` in log likelihood."""
    trend_columns = range(2 * len(frequencies), moments.shape[1])

    def fit_columns(peaks: list[int]) -> tuple[float, Array]:
        columns = [*(2 * peak + part for peak in peaks for part in (0, 1)), *trend_columns]
        coef = _solve_normal_equations(grams[:, columns][:, :, columns], moments[:, columns])
        return float(np.vdot(coef, moments[:, columns])) / 2, coef

    selected = list[int]()
    total_gain, coef = fit_columns(selected)
    while len(selected) < min(MAX_HARMONICS_PER_ROUND, len(frequencies)):
        trials = {peak: fit_columns([*selected, peak]) for peak in range(len(frequencies)) if peak not in selected}
        best_peak = max(trials, key=lambda peak: trials[peak][0])
        if trials[best_peak][0] < total_gain + min_gain:
            break
        selected.append(best_peak)
        total_gain, coef = trials[best_peak]
    variances = (coef[:, : 2 * len(selected)] ** 2).mean(axis=0).reshape(-1, 2).mean(axis=1)
    return [Harmonic(frequencies[peak], float(variance)) for peak, variance in zip(selected, variances)]
