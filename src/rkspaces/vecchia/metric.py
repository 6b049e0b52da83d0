"""Coordinates in which the Euclidean distance follows the decay of a kernel, for nearest-neighbor searches."""

import numpy as np

from ..data.subsampling import sample_rows
from ..kernels.base import Kernel, LengthScale
from ..kernels.categorical import Categorical
from ..kernels.radial import Radial
from ..kernels.waves import Periodic
from ..records import Array

DISTORTION_SAMPLE_SIZE = 500
"""Two metrics are compared on this many pairs of points."""


def compute_search_coordinates(kernel: Kernel, X: Array) -> Array:
    """Return the points divided by the kernel's length scales, or `X` itself if it has none.

    The squared distances of the terms are added in proportion to their variances. Each row depends on one point only.
    """
    variances = [abs(np.atleast_2d(matrix).diagonal()).mean() for _, matrix in kernel.terms]
    inverse_scales = np.zeros(X.shape[1])
    columns = []
    for (atom, _), variance in zip(kernel.terms, variances):
        weight = np.sqrt(variance / max(variances)) if variance else 0.0
        for scale in atom.get_length_scales().values():
            if isinstance(scale.atom, Radial) and not scale.transforms:
                inverse_scales = np.hypot(inverse_scales, weight / scale.value)
            elif isinstance(scale.atom, Radial | Periodic | Categorical):
                columns.append(weight * _embed_points(scale, X))
    if inverse_scales.any():
        columns.append(X * inverse_scales)
    return np.ascontiguousarray(np.hstack(columns) if columns else X)


def _embed_points(scale: LengthScale, X: Array) -> Array:
    """Return the mapped points in units of one length `scale`, with each periodic input on a circle."""
    points = scale.transform_points(X)
    if not isinstance(scale.atom, Periodic):
        return (points / scale.value).reshape(len(X), -1)
    angles = 2 * np.pi * points / scale.atom.period
    return np.hstack([np.cos(angles) / scale.value, np.sin(angles) / scale.value]).reshape(len(X), -1)


def compute_metric_distortion(kernel: Kernel, reference: Kernel, X: Array) -> float:
    """Return the standard deviation of the log-ratio between the distances of two kernels, on a sample of `X`."""
    sample = X[sample_rows(len(X), DISTORTION_SAMPLE_SIZE)]
    distances = np.linalg.norm(np.diff(compute_search_coordinates(kernel, sample), axis=0), axis=1)
    reference_distances = np.linalg.norm(np.diff(compute_search_coordinates(reference, sample), axis=0), axis=1)
    positive_mask = (distances > 0) & (reference_distances > 0)
    if not positive_mask.any():
        return 0.0
    return float(np.log(distances[positive_mask] / reference_distances[positive_mask]).std())
