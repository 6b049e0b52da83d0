"""The simulation of state-space processes, against their Gram matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.kernels.sweeps import find_semiseparable_form
from rkspaces.statespace.simulation import simulate_series

PATH_COUNT = 40_000
KERNELS = [rk.Exponential(0.3), rk.Matern(2.5, 0.3), rk.Matern(1.5, 0.5) * rk.Cosine(7.0), rk.BrownianBridge(0.5)]


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("is_complex", [False, True])
def test_simulate_series_has_covariance_of_kernel(kernel, is_complex):
    x = np.array([0.1, 0.1 + 1e-9, 0.15, 0.4, 0.5, 0.9])
    form = find_semiseparable_form(kernel.terms[0].atom, x[0], x[-1])
    paths = simulate_series(form, x, PATH_COUNT, np.random.default_rng(0), is_complex)
    assert_allclose(paths @ paths.conj().T / PATH_COUNT, kernel(x), atol=5 / PATH_COUNT**0.5)
