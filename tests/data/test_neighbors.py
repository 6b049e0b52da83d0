"""Neighbor queries, against dense distance matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from rkspaces.data.neighbors import compute_nearest_distances, find_nearest_neighbors, label_connected_points


@pytest.mark.parametrize("dimension", [1, 3])
def test_nearest_neighbors_match_distance_matrix(dimension):
    points = np.random.default_rng(0).uniform(size=(40, dimension))
    distances = cdist(points, points) + np.diag(np.full(40, np.inf))
    assert_allclose(np.sort(compute_nearest_distances(points, np.inf)), np.sort(distances.min(axis=1)))
    assert_array_equal(find_nearest_neighbors(points, np.arange(5))[1], distances.argmin(axis=1)[:5])


def test_label_connected_points_joins_chains():
    labels = label_connected_points(np.array([[0, 0], [5, 0], [0.8, 0], [1.6, 0]]), 1.0)
    assert labels[0] == labels[2] == labels[3] != labels[1]
