"""Selection of mutually distant candidates.

The largest scores cluster around a few local maxima, and one candidate near each maximum is sufficient.
"""

import math

import numpy as np

from .._core.lasso.spread import select_spread_points
from ..data.duplicates import find_unique_rows
from ..records import Array

OVERSAMPLING = 24
"""The number of violators examined for each one selected. More violators are subsampled evenly."""

DUPLICATE_RTOL = 1e-6
"""Points within this fraction of the length scale have numerically parallel columns."""

DISTANCE_SAMPLE_SIZE = 64
"""The number of points from which the typical distance is estimated."""


def select_distant_points(points: Array, violators: Array, max_count: int) -> Array:
    """Select at most `max_count` of the `violators`, sorted by decreasing score, whose `points` are far apart."""
    if len(violators) <= max_count:
        return violators
    stride = math.ceil(len(violators) / (OVERSAMPLING * max_count))
    violators = violators[::stride]
    offsets = points[violators] - points[violators[0]]
    offsets /= abs(offsets).max() or 1
    return violators[select_spread_points(np.ascontiguousarray(offsets.T, np.float32), max_count)]


def label_near_duplicates(points: Array, length_scale: float) -> Array | None:
    """Label `points` by their cell in a fine grid, or return None if no cell contains two points.

    The cell size is `DUPLICATE_RTOL` times the smaller of `length_scale` and the typical distance from the first point.
    """
    offsets = points - points[0]
    sample = offsets[:: len(points) // DISTANCE_SAMPLE_SIZE + 1]
    distances = np.sort(abs(sample).max(axis=1))
    lower_quartile = distances[len(distances) // 4]
    cell_size = DUPLICATE_RTOL * min(length_scale, lower_quartile)
    if cell_size:
        offsets = np.rint(offsets / cell_size)
    irrational_multipliers = np.sqrt(np.arange(2, points.shape[1] + 2) + np.pi)
    hashes = np.sort(np.einsum("ij,j->i", offsets, irrational_multipliers))
    has_collision = (hashes[1:] == hashes[:-1]).any()
    return find_unique_rows(offsets)[1] if has_collision else None
