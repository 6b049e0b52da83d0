"""The rows on which local kriging conditions each query. They depend on that query alone, not on the other queries."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._resources import run_tasks, split_range
from ..data.duplicates import sort_unique_rows
from ..data.subsampling import permute_rows
from ..records import Array
from .layout import PADDING, BlockLayout, compute_starts

MAX_GRID_DIMENSION = 3
"""Up to this dimension, the queries in one grid cell share the neighbors of its center. Above it, few are so close."""

MAX_CELL_RADIUS = 0.5
"""A cell is halved until its half-diagonal is below this fraction of the radius of its center's neighborhood."""

MAX_GRID_DEPTH = 40
"""The number of halvings after which a query is its own center."""

COARSE_LEVEL_RATIO = 8
COARSE_NEIGHBOR_FRACTION = 0.25
"""Random subsets that shrink by this ratio each add this fraction of the neighbor count.

The nearest rows of a query in a hole or beside a cluster lie on one side of it, and do not screen the others.
"""

MIN_HOLE_VOLUME = 8
HOLE_NEIGHBOR_RATIO = 8
MAX_HOLE_ENTRY_COUNT = 512
"""A center is in a hole if the empty ball around it has the volume of this many of its neighbors.

It then depends on a long stretch of the hole's edge, so it gets this multiple of the neighbors, up to this number of
observations. The cells in a hole are large, so few factorizations are of that size.
"""

OUTPUT_NEIGHBOR_FRACTION = 0.25
"""A neighborhood has at least this fraction of the neighbor count in observations of each output, if there are any."""

CENTERS_PER_TASK = 256
"""The neighbors of this many centers are found in one thread task."""


class Neighborhoods(NamedTuple):
    """Block b of `layout` conditions the queries `query_order[query_starts[b]:query_starts[b + 1]]`."""

    layout: BlockLayout
    query_order: Array
    query_starts: Array


class _Subset:
    """A KD-tree on some `rows` of the points, which contributes `neighbor_count` of them to a neighborhood."""

    def __init__(self, points: Array, rows: Array, neighbor_count: float) -> None:
        self.rows = rows
        self.neighbor_count = min(math.ceil(neighbor_count), len(rows))
        self.tree = KDTree(points[rows], balanced_tree=False)

    def find_rows(self, centers: Array, count: int) -> Array:
        """Return the (m, `count`) nearest rows of `centers`. If all distances overflow, they are arbitrary."""
        indices = self.tree.query(centers, range(1, count + 1))[1]
        return self.rows.take(indices, mode="clip")

    def find_masked_rows(self, centers: Array, center_mask: Array, count: int) -> Array:
        """Return `find_rows` for the centers in `center_mask` and padding for the others, or no columns for none."""
        if not center_mask.any():
            return np.empty((len(centers), 0), np.intp)
        rows = np.full((len(centers), count), PADDING)
        rows[center_mask] = self.find_rows(centers[center_mask], count)
        return rows


class NeighborhoodIndex:
    """Search trees on (n, e) `points`, at which the outputs in the (n, T) or (n, 1) `observed_mask` are observed."""

    def __init__(self, points: Array, observed_mask: Array, neighbor_count: int) -> None:
        n = len(points)
        self.points = points
        self.observed_mask = observed_mask
        self.has_all_rows = neighbor_count >= n
        self.subsets = [_Subset(points, np.arange(n), neighbor_count)]
        hole_count = min(HOLE_NEIGHBOR_RATIO * neighbor_count, MAX_HOLE_ENTRY_COUNT // observed_mask.shape[1], n)
        self.hole_neighbor_count = max(hole_count, self.subsets[0].neighbor_count)
        permutation = permute_rows(n)
        coarse_count = COARSE_NEIGHBOR_FRACTION * neighbor_count
        subset_size = n // COARSE_LEVEL_RATIO
        while subset_size >= coarse_count and points.shape[1] <= MAX_GRID_DIMENSION:
            self.subsets.append(_Subset(points, permutation[:subset_size], coarse_count))
            subset_size //= COARSE_LEVEL_RATIO
        self.output_subsets = {
            output: _Subset(points, np.flatnonzero(row_mask), OUTPUT_NEIGHBOR_FRACTION * neighbor_count)
            for output, row_mask in enumerate(observed_mask.T)
            if row_mask.any() and not row_mask.all()
        }

    @property
    def max_row_count(self) -> int:
        """An upper bound on the size of a neighborhood."""
        subsets = [*self.subsets, *self.output_subsets.values()]
        return min(self.hole_neighbor_count + sum(subset.neighbor_count for subset in subsets), len(self.points))

    def find_neighborhoods(self, queries: Array) -> Neighborhoods:
        """Group the nonempty (m, e) `queries` by their centers, and find the rows of each center."""
        if self.has_all_rows:
            layout = BlockLayout.from_padded(np.arange(len(self.points))[None])
            return Neighborhoods(layout, np.arange(len(queries)), compute_starts(np.array([len(queries)])))
        centers = self._find_cell_centers(queries) if queries.shape[1] <= MAX_GRID_DIMENSION else queries
        query_order, first_indices, _ = sort_unique_rows(centers)
        centers = centers[query_order[first_indices]]
        tasks = split_range(len(centers), CENTERS_PER_TASK)
        layouts = run_tasks(lambda indices: BlockLayout.from_padded(self._find_rows(centers[indices])), tasks)
        return Neighborhoods(BlockLayout.from_layouts(layouts), query_order, np.append(first_indices, len(queries)))

    def _find_cell_centers(self, queries: Array) -> Array:
        """Return for each query the center of the largest cell of a dyadic grid that is small enough to share."""
        nearest = self.subsets[0]
        origin = nearest.tree.mins
        side = (nearest.tree.maxes - origin).max()
        half_diagonal = math.sqrt(queries.shape[1]) / 2
        centers = queries.copy()
        pending = np.arange(len(queries))
        for _ in range(MAX_GRID_DEPTH):
            if not len(pending) or not side:
                break
            candidates = origin + (np.floor((queries[pending] - origin) / side) + 0.5) * side
            order, first_indices, inverse = sort_unique_rows(candidates)
            cell_centers = candidates[order[first_indices]]
            radii, hole_mask = self._measure_neighborhoods(cell_centers)
            radii[hole_mask] = nearest.tree.query(cell_centers[hole_mask], [self.hole_neighbor_count])[0][:, 0]
            accepted_mask = (half_diagonal * side <= MAX_CELL_RADIUS * radii)[inverse]
            centers[pending[accepted_mask]] = candidates[accepted_mask]
            pending = pending[~accepted_mask]
            side /= 2
        return centers

    def _measure_neighborhoods(self, centers: Array) -> tuple[Array, Array]:
        """Return the radius of the nearest rows of each of `centers`, and the mask of the centers in a hole."""
        nearest = self.subsets[0]
        empty_radii, radii = nearest.tree.query(centers, [1, nearest.neighbor_count])[0].T
        return radii, empty_radii > radii * (MIN_HOLE_VOLUME / nearest.neighbor_count) ** (1 / centers.shape[1])

    def _find_rows(self, centers: Array) -> Array:
        """Return the distinct rows of the neighborhood of each center, padded to a common length."""
        columns = [subset.find_rows(centers, subset.neighbor_count) for subset in self.subsets]
        if centers.shape[1] <= MAX_GRID_DIMENSION:
            hole_mask = self._measure_neighborhoods(centers)[1]
            columns.append(self.subsets[0].find_masked_rows(centers, hole_mask, self.hole_neighbor_count))
        for output, subset in self.output_subsets.items():
            sparse_mask = self.observed_mask[columns[0], output].sum(axis=1) < subset.neighbor_count
            columns.append(subset.find_masked_rows(centers, sparse_mask, subset.neighbor_count))
        rows = np.sort(np.hstack(columns), axis=1)
        rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = PADDING
        return rows
