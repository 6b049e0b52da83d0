"""Lebesgue functions and constants, against dense solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from support.certificate_cases import SHEAR, UNIT_INTERVAL

import rkspaces as rk


@pytest.mark.parametrize(
    "kernel",
    [
        rk.Exponential(0.2),
        rk.Step(),
        rk.BrownianBridge(0.3) - 2 * rk.Wendland() + rk.Polynomial(1),
        rk.Matern(1.5, 0.2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("domain", [UNIT_INTERVAL, rk.Box(0.31, 0.33), rk.Box(0.95, 1)], ids=repr)
def test_lebesgue_constant_matches_dense_solves(kernel, domain):
    nodes = np.array([0.7, 0.1, 0.3, 0.45, 0.9])
    space = rk.RKBS(kernel * SHEAR)
    points = np.r_[np.linspace(domain.low[0], domain.high[0], 4001), nodes[domain.contains(nodes[:, None])]]
    values = abs(np.linalg.solve(kernel(nodes), kernel(nodes, points))).sum(axis=0)
    assert_allclose(space.lebesgue_function(np.r_[nodes, nodes], points), [values] * 2, atol=1e-12)
    bounds = space.lebesgue_constant(nodes, domain)
    assert [bounds.lower, bounds.upper] == approx([values.max()] * 2, rel=1e-5)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lebesgue_constant_of_matrix_kernel_matches_grid(p):
    space = rk.RKBS(rk.WithGradient(rk.Gaussian(0.3)), p)
    nodes = [0.1, 0.5, 0.8]
    bounds = space.lebesgue_constant(nodes, UNIT_INTERVAL)
    values = space.lebesgue_function(nodes, np.linspace(0, 1, 201))
    assert 0.99 * values.lower.max() <= bounds.lower <= bounds.upper == approx(values.upper.max(), rel=1e-3)


def test_lebesgue_constant_of_markov_kernel_needs_no_gram_matrix():
    nodes = np.random.default_rng(6).uniform(0.1, 0.5, 200_000)
    with rk.limits(memory=1e7):
        assert rk.RKBS(rk.Exponential()).lebesgue_constant(nodes, rk.Reals(1)).upper == 1
        assert rk.RKBS(rk.BrownianBridge(-1)).lebesgue_constant(nodes, UNIT_INTERVAL).upper == approx(
            2 / (1 + nodes.max())
        )
        with pytest.raises(MemoryError, match="200,000 points"):
            rk.RKBS(rk.Gaussian()).lebesgue_constant(nodes, UNIT_INTERVAL)
