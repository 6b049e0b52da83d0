"""Nearest neighbors and connected components of points."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ..records import Array
from .duplicates import hash_rows


def standardize_points(X: Array) -> Array:
    """Return the points relative to the first one, with each non-constant input divided by its standard deviation."""
    offsets = X - X[0]
    return offsets / np.where(offsets.any(axis=0), offsets.std(axis=0), 1)


def build_tree(points: Array) -> KDTree:
    """Build an unbalanced k-d tree, which is the fastest choice for one pass of queries."""
    return KDTree(points, balanced_tree=False, compact_nodes=False)


def compute_nearest_distances(points: Array, max_distance: float) -> Array:
    """Return each point's distance to its nearest neighbor, in arbitrary order. It may be inf beyond `max_distance`."""
    if points.shape[1] == 1:
        spacings = np.r_[np.inf, np.diff(np.sort(points[:, 0])), np.inf]
        return np.minimum(spacings[:-1], spacings[1:])
    tree = build_tree(points)
    distances, _ = tree.query(points[tree.indices], [2], distance_upper_bound=max_distance)
    return distances[:, 0]


def find_nearest_neighbors(points: Array, rows: Array) -> tuple[Array, Array]:
    """Return the distance to, and the index of, the nearest neighbor of each of `points[rows]`."""
    distances, indices = KDTree(points).query(points[rows], 2)
    return distances[:, 1], indices[:, 1]


def find_grid_cells(points: Array, side: float) -> tuple[Array, Array]:
    """Return one row of each occupied cell of a grid with this `side`, and each row's index in that list."""
    hashes = hash_rows(np.round(points / side))  # sorting hashes is several times faster than sorting rows
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first_rows, inverse


def label_connected_points(points: Array, radius: float) -> Array:
    """Return the connected component of each point, where points within about `radius` are connected."""
    first_rows, inverse = find_grid_cells(points, radius / (2 * points.shape[1] ** 0.5))
    sources, targets = build_tree(points[first_rows]).query_pairs(radius, output_type="ndarray").T
    cell_count = len(first_rows)
    adjacency = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(cell_count, cell_count))
    _, labels = connected_components(adjacency, directed=False)
    return labels[inverse]
