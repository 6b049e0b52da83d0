"""Exact simulation of a state-space process at sorted points, in linear time."""

import math

import numpy as np
from scipy.special import comb, gammainc

from .._resources import split_range
from ..kernels.structure import Brownian, StateSpace
from ..linalg.gaussian import combine_real_samples, compute_covariance_root, draw_from_root, solve_recurrence
from ..records import Array

SEGMENT_ENTRY_COUNT = 1 << 17
MIN_SEGMENT_LENGTH = 256
"""The points are simulated in segments whose states fit in the CPU cache, unless there are very many samples."""

MIN_SCALED_STEP = 1e-30
MAX_SCALED_STEP = 1e3
"""Steps, times the rate, are clipped so that their powers stay in range. No correlation changes in double precision."""


def simulate_series(
    form: StateSpace | Brownian, x: Array, column_count: int, rng: np.random.Generator, is_complex: bool
) -> Array:
    """Draw (n, `column_count`) independent paths at the ascending `x`. A `Brownian` form must start at `x[0]`."""
    if isinstance(form, StateSpace) and any(frequency for frequency, _ in form.waves):
        paths = _simulate_waves(form, x, column_count, rng)
        return paths if is_complex else math.sqrt(2) * paths.real
    if is_complex:
        return combine_real_samples(simulate_series(form, x, 2 * column_count, rng, is_complex=False))
    if isinstance(form, Brownian):
        return _simulate_brownian(form, x, column_count, rng)
    paths = _simulate_matern(form, x, column_count, rng)
    paths *= math.sqrt(sum(amplitude for _, amplitude in form.waves))
    return paths


def _simulate_waves(form: StateSpace, x: Array, column_count: int, rng: np.random.Generator) -> Array:
    """Draw circular complex paths: each wave is modulated by an independent Matern process."""
    paths = np.zeros((len(x), column_count), complex)
    for frequency, amplitude in form.waves:
        envelopes = combine_real_samples(_simulate_matern(form, x, 2 * column_count, rng))
        envelopes *= math.sqrt(amplitude) * np.exp(1j * frequency * (x - x[0]))[:, None]
        paths += envelopes
    return paths


def _simulate_brownian(form: Brownian, x: Array, column_count: int, rng: np.random.Generator) -> Array:
    """Draw a Brownian bridge plus an independent line, which exists even if `form.linear` is indefinite."""
    offsets = x - x[0]
    length = offsets[-1] or 1.0
    paths = rng.standard_normal((len(x), column_count))
    paths *= np.sqrt(form.rate * np.diff(offsets, prepend=0.0))[:, None]
    np.cumsum(paths, axis=0, out=paths)
    line_covariance = form.linear + np.diag([0, form.rate / length])
    line_root = compute_covariance_root(line_covariance, abs(form.linear.diagonal()))
    start, slope = draw_from_root(line_root, column_count, rng, is_complex=False)
    paths += np.outer(offsets, slope - paths[-1] / length)
    paths += start
    return paths


def _compute_step_covariances(order: int, steps: Array) -> Array:
    """Return the covariance that each of `steps` adds to the state, whose variable j has the response t^j e^-t / j!.

    The incomplete gamma function has no cancellation at short steps. The last variable has the stationary variance 1.
    """
    degrees = np.arange(order + 1)
    degree_sums = np.add.outer(degrees, degrees)
    stationary = comb(degree_sums, degrees) / 2.0**degree_sums
    fractions = gammainc(np.arange(1, 2 * order + 2), 2 * steps[:, None])
    return fractions[:, degree_sums] * (stationary / stationary[-1, -1])


def _simulate_matern(form: StateSpace, x: Array, column_count: int, rng: np.random.Generator) -> Array:
    """Draw real paths of variance 1 with the Matern profile of `form`, as a chain of first-order recurrences."""
    if not form.rate:
        return np.tile(rng.standard_normal(column_count), (len(x), 1))
    all_steps = np.clip(form.rate * np.diff(x, prepend=-np.inf), MIN_SCALED_STEP, MAX_SCALED_STEP)
    paths = np.empty((len(x), column_count))
    last_state = np.zeros((form.order + 1, column_count))
    for rows in split_range(len(x), max(SEGMENT_ENTRY_COUNT // column_count, MIN_SEGMENT_LENGTH)):
        steps = all_steps[rows]
        decays = np.exp(-steps)
        roots = np.linalg.cholesky(_compute_step_covariances(form.order, steps))
        normals = rng.standard_normal((form.order + 1, column_count, len(steps)))
        states = np.zeros((form.order + 1, column_count, len(steps) + 1))
        states[:, :, 0] = last_state
        for level, inputs in enumerate(states):
            for source in range(level + 1):
                inputs[:, 1:] += roots[:, level, source] * normals[source]
            for source in range(level):
                lag = level - source
                inputs[:, 1:] += decays * steps**lag / math.factorial(lag) * states[source, :, :-1]
            states[level] = solve_recurrence(decays, inputs)
        paths[rows] = states[-1, :, 1:].T
        last_state = states[:, :, -1]
    return paths
