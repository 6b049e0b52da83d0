"""Kernels and random expansions for the tests of certified bounds."""

import numpy as np
import pytest

import rkspaces as rk

UNIT_INTERVAL = rk.Box(0, 1)
SHEAR = np.array([[1.0, 2.0], [0.0, 1.0]])
KERNELS_WITH_BOUNDS = [
    rk.Gaussian(0.2),
    rk.Matern(2.5, 0.3) * SHEAR,
    rk.Matern(1.5, 0.3),
    rk.Matern(0.8, 0.3),
    rk.Exponential(0.3) * 1j,
    rk.Exponential(0.3) + rk.Exponential(0.1) * SHEAR,
    rk.Wendland(0.4),
    rk.Wendland(0.4, 1),
    rk.Sinc(9),
    rk.Periodic(0.7) * rk.Gaussian(),
    rk.Gaussian(0.2) + rk.Polynomial(3) * SHEAR,
    rk.WithGradient(rk.Matern(2.5, 0.5)),
    rk.CurlFree(rk.Gaussian(0.4)),
]
UNIVARIATE_KERNELS = [
    rk.Exponential(0.3) * rk.Cosine(9),
    rk.Step() + rk.BrownianBridge() * SHEAR,
    rk.Step() + rk.Gaussian(0.1),
]
BOUNDED_CASES = pytest.mark.parametrize(
    ("kernel", "d"),
    [(k, d) for k in KERNELS_WITH_BOUNDS for d in (1, 2)] + [(k, 1) for k in UNIVARIATE_KERNELS],
    ids=repr,
)


def draw_expansion(kernel, d, count=12, seed=0):
    rng = np.random.default_rng(seed)
    output_count = 2 if kernel.is_scalar else kernel.get_block_size(d)
    return rng.uniform(size=(count, d)), rng.normal(size=(count, output_count))
