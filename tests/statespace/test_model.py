"""The detection of kernels that have a state-space model."""

import numpy as np
from support.series_cases import make_points

import rkspaces as rk
from rkspaces.statespace.model import is_series


def test_is_series_rejects_other_kernels_and_dimensions():
    X = 3 * make_points("scattered", 10)
    for kernel in rk.Gaussian(), rk.Wendland(1.0), rk.Exponential() + rk.Matern(3.5), rk.Step():
        assert not is_series(kernel, X)
    assert not is_series(rk.Exponential(), np.hstack([X, X]))
