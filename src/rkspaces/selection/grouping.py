"""Detection of rows that leak information in cross-validation: near-duplicates, and rows along sampling tracks.

Distances are computed on standardized inputs, so the results do not depend on the units of the inputs.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.special import pdtrc

from ..data.duplicates import find_unique_rows
from ..data.neighbors import build_tree, compute_nearest_distances, find_grid_cells, label_connected_points
from ..data.subsampling import sample_rows
from ..kernels.base import Kernel
from ..records import Array

DISTANCE_SAMPLE_SIZE = 256
"""The number of points from which distance quantiles are estimated."""
RANGE_SAMPLE_SIZE = 4096
"""The number of rows from which the range of each input is estimated."""
RANGE_QUANTILE = 0.05
"""The range of an input excludes this fraction of the rows at each end, so that outliers do not set it."""

CLUSTER_RADII = (1e-1, 2e-2, 2e-3, 2e-4, 2e-5)
"""The candidate radii of near-duplicates, relative to the nearest-neighbor spacing of uniformly scattered points."""
DUPLICATE_RADIUS = 1e-6
"""Points within this relative radius are always near-duplicates."""
MAX_CURVE_DIMENSION = 1.2
"""Points whose correlation dimension is at most this value lie on a curve."""
MAX_NULL_DIMENSION = 1.5
"""The bound on the dimension in the null model of pair counts, since inputs often lie near a manifold."""
MIN_PAIR_EXCESS = 10
MAX_P_VALUE = 1e-3
"""A cluster radius needs this multiple of the expected number of pairs, at this Poisson significance level."""
OUTER_RADIUS_FACTOR = 3
MAX_OUTER_PAIR_RATIO = 1.2
"""Clusters are separated if enlarging the radius by this factor multiplies the pair count by less than this ratio."""
MAX_CLUSTER_SIZE = 32
MIN_CLUSTER_COUNT = 10
"""A cluster that exceeds both this size and n / MIN_CLUSTER_COUNT is structure in the data, not duplication."""
KERNEL_TEST_GROUP_COUNT = 15
KERNEL_SIMILARITY_RTOL = 0.1
"""The number of groups on which the kernel is tested, and the difference of Gram rows that counts as equal."""

MIN_TRACK_ROW_COUNT = 200
"""Below this number of distinct rows, the dimension estimates that detect tracks are unreliable."""
MAX_TRACK_DIMENSION = 1.5
"""Tracks have a correlation dimension below this value at small scales."""

AREA_TESTS = ((0.02, 0.16, 1.3), (0.08, 0.4, 1.4))
"""Points fill an area if their dimension between two quantiles of the distances exceeds the third value.

A path of few lanes passes only the second test.
"""

MIN_MEAN_BLOCK_SIZE = 20
MAX_BLOCK_COUNT = 50
"""Spatial blocks must be long compared with the spacing along a track."""


def find_near_duplicates(X: Array, kernel: Kernel | None = None) -> Array | None:
    """Return labels from 0 that group each row with its near-duplicates, or None if there are none.

    Near-duplicates are much closer than uniformly scattered points would be. A cluster is not a group if it holds a
    large fraction of the rows, or if `kernel` distinguishes its rows. The cost is O(n log n).
    """
    points = _standardize_inputs(X)
    if not points.size:
        return None
    spacing, dimension = _estimate_spacing(points)
    if not spacing:
        return find_unique_rows(X)[1]
    max_cluster_size = max(MAX_CLUSTER_SIZE, len(X) // MIN_CLUSTER_COUNT)
    for radius in _find_cluster_radii(points, spacing, dimension):
        labels = label_connected_points(points, radius)
        sizes = np.bincount(labels)
        if len(sizes) in (1, len(X)):
            continue
        if radius <= DUPLICATE_RADIUS * spacing:
            return labels
        if sizes.max() <= max_cluster_size and (kernel is None or _are_near_duplicates(kernel, X, labels)):
            return labels
    return None


def find_spatial_blocks(X: Array, duplicate_labels: Array | None = None) -> Array | None:
    """Return labels from 0 of compact spatial blocks if the rows lie along tracks through a region, else None.

    Tracks are one-dimensional at small scales and fill an area at large ones. The neighbors of a row on its track
    then predict it much better than any row predicts a point between tracks. `duplicate_labels` is the result of
    `find_near_duplicates`.
    """
    if X.shape[1] < 2 or len(X) < MIN_TRACK_ROW_COUNT:
        return None
    all_points = _standardize_inputs(X)
    points = all_points
    if duplicate_labels is not None:
        first_rows = np.unique(duplicate_labels, return_index=True)[1]
        points = points[first_rows]
    if len(points) < MIN_TRACK_ROW_COUNT or points.shape[1] < 2:
        return None
    # A group of near-duplicates can be a long stretch of a track, which its first row does not represent.
    is_area_filling = _is_area_filling(points) or (points is not all_points and _is_area_filling(all_points))
    if not is_area_filling or not _is_locally_one_dimensional(points):
        return None
    block_count = min(len(points) // MIN_MEAN_BLOCK_SIZE, MAX_BLOCK_COUNT)
    seeds = points[sample_rows(len(points), block_count)]
    nearest_seeds = KDTree(seeds).query(points)[1]
    labels = np.unique(nearest_seeds, return_inverse=True)[1]
    return labels if duplicate_labels is None else labels[duplicate_labels]


def _sample_points(points: Array, size: int) -> Array:
    """Return at most `size` of the `points`, in arbitrary order."""
    return points if len(points) <= size else points[sample_rows(len(points), size)]


def _standardize_inputs(X: Array) -> Array:
    """Return the non-constant columns of `X`, each centered and divided by a range that ignores outliers."""
    sample = _sample_points(X, RANGE_SAMPLE_SIZE)
    low, median, high = np.quantile(sample, [RANGE_QUANTILE, 0.5, 1 - RANGE_QUANTILE], axis=0)
    ranges = high - low
    ranges[ranges == 0] = np.ptp(X[:, ranges == 0], axis=0)
    varying_mask = ranges > 0
    return (X - median)[:, varying_mask] / ranges[varying_mask]


def _compute_distance_quantiles(points: Array, fractions: list[float]) -> Array:
    """Return quantiles of the distances between distinct points of a sample."""
    distances = pdist(_sample_points(points, DISTANCE_SAMPLE_SIZE))
    if not distances.any():
        return np.zeros(len(fractions))
    return np.quantile(distances[distances > 0], fractions)


def _estimate_spacing(points: Array) -> tuple[float, int]:
    """Return the nearest-neighbor distance and the dimension of points that are equally scattered at all scales."""
    low_fraction = 0.05
    high_fraction = 0.25
    near, far = _compute_distance_quantiles(points, [low_fraction, high_fraction])
    is_curve = far >= near * (high_fraction / low_fraction) ** (1 / MAX_CURVE_DIMENSION)
    dimension = 1 if is_curve else points.shape[1]
    neighbor_count = max(high_fraction * len(points), 1)
    return far / neighbor_count ** (1 / dimension), dimension


def _find_cluster_radii(points: Array, spacing: float, dimension: int) -> list[float]:
    """Return the descending radii at which significantly many points form separated clusters, or coincide."""
    duplicate_radius = DUPLICATE_RADIUS * spacing
    distinct = points[find_grid_cells(points, duplicate_radius)[0]]
    distances = compute_nearest_distances(distinct, OUTER_RADIUS_FACTOR * CLUSTER_RADII[0] * spacing)
    radii = []
    for relative_radius in CLUSTER_RADII:
        radius = relative_radius * spacing
        pair_count = np.count_nonzero(distances <= radius) / 2
        outer_pair_count = np.count_nonzero(distances <= OUTER_RADIUS_FACTOR * radius) / 2
        expected_count = relative_radius ** min(dimension, MAX_NULL_DIMENSION) * len(distinct) / 2
        min_count = max(MIN_PAIR_EXCESS * expected_count, outer_pair_count / MAX_OUTER_PAIR_RATIO)
        if pair_count > min_count and pdtrc(pair_count - 1, expected_count) < MAX_P_VALUE:
            radii.append(radius)
    if len(distinct) < len(points) or (distances <= duplicate_radius).any():
        radii.append(duplicate_radius)
    return radii


def _are_near_duplicates(kernel: Kernel, X: Array, labels: Array) -> bool:
    """Test whether the first and the last row of a typical group have nearly equal Gram rows."""
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    ends = np.cumsum(sizes)
    groups = np.flatnonzero(sizes > 1)
    is_similar = []
    for group in groups[sample_rows(len(groups), KERNEL_TEST_GROUP_COUNT)]:
        first_row = order[ends[group] - sizes[group]]
        last_row = order[ends[group] - 1]
        gram = kernel.compute_gram(X[[first_row, last_row]])
        first_block, last_block = np.split(gram, 2)
        is_similar.append(abs(first_block - last_block).max() <= KERNEL_SIMILARITY_RTOL * abs(gram).max())
    return bool(np.mean(is_similar) > 0.5)


def _is_area_filling(points: Array) -> bool:
    """Return whether `points` pass one of `AREA_TESTS`."""
    low_fractions, high_fractions, min_dimensions = np.transpose(AREA_TESTS)
    near, far = np.split(_compute_distance_quantiles(points, [*low_fractions, *high_fractions]), 2)
    return bool((far < near * (high_fractions / low_fractions) ** (1 / min_dimensions)).any())


def _is_locally_one_dimensional(points: Array) -> bool:
    near_rank = 2
    far_rank = 8
    queries = _sample_points(points, DISTANCE_SAMPLE_SIZE)
    near, far = build_tree(points).query(queries, [near_rank + 1, far_rank + 1])[0].T  # the first match is the query
    return bool(np.median(far / near) > (far_rank / near_rank) ** (1 / MAX_TRACK_DIMENSION))
