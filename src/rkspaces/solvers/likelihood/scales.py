"""The scales of the inputs and targets, which set the default bounds and initial values of the hyperparameters."""

from copy import replace

import numpy as np

from ...data.problem import Problem
from ...data.statistics import compute_weighted_means, compute_weighted_moments
from ...kernels.base import Atom
from ...kernels.radial import Radial
from ...records import Array

MIN_TARGET_SCALE = 1e-135
MAX_TARGET_SCALE = 1e135
"""Outside this range, the variances that a search visits underflow or overflow in double precision."""

FENCE_SAMPLE_SIZE = 2000
FENCE_QUANTILE = 0.1
FENCE_DISTANCE = 3
"""An outlier lies beyond this multiple of the range between two quantiles: 9 deviations of a normal distribution."""


def find_inliers(values: Array) -> Array:
    """Return the mask of the real (n, d) `values` that are not far outside the bulk of their column."""
    sample = np.sort(values[:: len(values) // FENCE_SAMPLE_SIZE + 1], axis=0)
    index = int(FENCE_QUANTILE * len(sample))
    low = sample[index]
    high = sample[-1 - index]
    margins = np.where(high > low, FENCE_DISTANCE * (high - low), np.inf)
    return (values >= low - margins) & (values <= high + margins)


def compute_robust_std(X: Array) -> Array:
    """Return the standard deviation of each column of `X` without its outliers."""
    inlier_mask = find_inliers(X)
    if inlier_mask.all():
        return (X - X[0]).std(axis=0)
    return compute_weighted_moments(X, inlier_mask.astype(float))[1]


def compute_input_spreads(atom: Atom, X: Array) -> dict[str, Array]:
    """Map the name of each radial length scale of `atom` to the spread of the points whose distances it divides."""
    spreads = {}
    for name, length_scale in atom.get_length_scales().items():
        if not isinstance(length_scale.atom, Radial):
            continue
        std = compute_robust_std(length_scale.transform_points(X))
        spread = std * np.sqrt(len(std)) if np.ndim(length_scale.value) else np.sqrt(std @ std)
        spreads[name] = np.where(spread > 0, spread, length_scale.value)
    return spreads


def compute_median_weights(problem: Problem) -> Array:
    """Return the median of each output's positive weights, or 1 for an output that has none."""
    medians = np.ones(problem.Y.shape[1])
    if problem.weights is not None:
        medians[:] = [np.median(column[column > 0]) if column.any() else 1.0 for column in problem.weights.T]
    return medians


def clip_weights(problem: Problem) -> Array:
    """Return the (n, T) weights relative to each output's median, clipped at 1 so that no observation dominates."""
    return np.minimum(problem.entry_weights / compute_median_weights(problem), 1)


def center_targets(problem: Problem, stride: int = 1) -> Array:
    """Return Y minus each output's mean if there is an intercept. Missing values and constant outputs become 0.

    Each output is followed by `stride` - 1 derivatives, which have no intercept.
    """
    if not problem.intercept:
        return problem.Y
    weights = clip_weights(problem)
    means = compute_weighted_means(problem.Y, weights)
    means[np.arange(len(means)) % stride > 0] = 0
    return (problem.Y - means) * (weights > 0)


def compute_target_scales(problem: Problem, stride: int = 1) -> Array:
    """Return the root mean square of each column of `center_targets`."""
    _, scales = compute_weighted_moments(abs(center_targets(problem, stride)), clip_weights(problem), centered=False)
    return scales


def mask_outlying_targets(problem: Problem) -> Problem:
    """Return `problem` with the weight 0 at each target that is far outside the bulk of its output."""
    weights = problem.entry_weights.copy()
    for targets, output_weights in zip(problem.Y.T, weights.T):
        rows = np.flatnonzero(output_weights)
        if len(rows):
            output_weights[rows] *= find_inliers(np.column_stack([targets[rows].real, targets[rows].imag])).all(axis=1)
    return replace(problem, weights=weights)


def check_target_scales(scales: Array, problem: Problem, stride: int = 1) -> None:
    """Raise ValueError if the variance of an output with one of these `scales` cannot be estimated."""
    invalid_mask = (scales > MAX_TARGET_SCALE) | ((scales > 0) & (scales < MIN_TARGET_SCALE))
    if invalid_mask.any():
        index = int(np.argmax(invalid_mask))
        label = index // stride if problem.output_names is None else problem.output_names[index // stride]
        raise ValueError(
            f"column {label!r} of Y has the scale {scales[index]:.3g}, but estimating its variance in double precision "
            f"requires a scale from {MIN_TARGET_SCALE:g} to {MAX_TARGET_SCALE:g}; rescale Y"
        )
