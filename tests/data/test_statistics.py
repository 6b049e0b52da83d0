"""Weighted means and spreads, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rkspaces.data.statistics import compute_weighted_means, compute_weighted_moments

VALUES = np.random.default_rng(0).normal(size=(20, 3))
WEIGHTS = np.random.default_rng(1).integers(0, 4, (20, 3)) / 3

every_weighting = pytest.mark.parametrize("weights", [None, WEIGHTS[:, :1], WEIGHTS])


@every_weighting
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200j])
def test_weighted_moments_match_numpy_at_any_scale(weights, scale):
    entry_weights = np.broadcast_to(1 if weights is None else weights, VALUES.shape)
    expected_means = np.average(VALUES, 0, entry_weights)
    expected_variances = np.average((VALUES - expected_means) ** 2, 0, entry_weights)
    means, spreads = compute_weighted_moments(scale * VALUES, weights)
    assert_allclose(means, scale * expected_means)
    assert_allclose(spreads, abs(scale) * np.sqrt(expected_variances))


@every_weighting
def test_weighted_mean_of_constant_is_exact(weights):
    assert_array_equal(compute_weighted_means(np.full((20, 3), 0.1), weights), [0.1] * 3)
