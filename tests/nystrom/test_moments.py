"""The moments of a streamed least-squares problem, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.data.dataset import build_dataset
from rkspaces.nystrom.layout import FeatureMap, Layout
from rkspaces.nystrom.moments import compute_moments


@pytest.mark.parametrize("use_qr", [False, True])
def test_moments_give_weighted_errors_of_each_output(use_qr, monkeypatch):
    monkeypatch.setattr("rkspaces.nystrom.layout.TILE_ROW_COUNT", 16)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, 50, 2))
    weights = rng.uniform(size=(50, 2)) * (rng.random((50, 2)) < 0.8)
    intercepts = rng.normal(size=(1, 2))
    coef = rng.normal(size=(6, 2))
    kernel = rk.Matern(1.5)
    patterns = np.array([0]), np.array([1])
    layout = Layout(width=1, patterns=patterns, constants=np.array([0]), offset=np.zeros(2), scales=np.ones(2))
    moments = compute_moments(build_dataset(X, Y, weights), FeatureMap(kernel, X[:6]), layout, use_qr)
    expected = (weights * (kernel(X, X[:6]) @ coef + intercepts - Y) ** 2).sum(axis=0)
    assert_allclose(moments.compute_column_errors(layout, intercepts, coef), expected)
