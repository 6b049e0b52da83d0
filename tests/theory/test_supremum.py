"""Bounds on suprema, against dense samples."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from support.certificate_cases import BOUNDED_CASES, UNIT_INTERVAL, draw_expansion

import rkspaces as rk


@BOUNDED_CASES
def test_supremum_encloses_dense_sample(kernel, d):
    g = rk.RKBS(kernel, 1.5).dual.function(*draw_expansion(kernel, d))
    box = rk.Box([0.1] * d, 0.9)
    bounds = g.norm(box)
    sampled = np.linalg.norm(g(np.random.default_rng(1).uniform(0.1, 0.9, (20_000, d))), 3, axis=1).max()
    assert sampled <= bounds.upper <= bounds.lower * (1 + 1.001e-6)
    assert box.contains(bounds.at[None]) and np.linalg.norm(g([bounds.at])[0], 3) == approx(bounds.lower)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.Gaussian(0.05),
        rk.Exponential(),
        rk.Wendland(2),
        rk.Step(),
        rk.Matern(1.5) - rk.Constant(),
        rk.Periodic(3) + rk.Constant(),
    ],
    ids=repr,
)
def test_supremum_converges_on_real_line(kernel):
    g = rk.RKBS(kernel).dual.function([0, 0.01, 0.02], [5, -12, 6])
    bounds = g.norm(rk.Reals(1))
    assert abs(g(np.r_[np.linspace(-30, 30, 60_001)])).max() <= bounds.upper * (1 + 1e-12)
    assert bounds.upper == approx(bounds.lower, rel=3e-6)


def test_supremum_finds_narrow_peak():
    g = rk.RKBS(rk.Gaussian(1e-7)).dual.function([[0.3, 0.3], [0.3 + 1e-8, 0.3], [0.8, 0.1]], [100, -100, 3])
    bounds = g.norm(rk.Box([0, 0], 1))
    assert [bounds.lower, bounds.upper] == approx([10 * np.exp(-0.5)] * 2, rel=2e-3)


@pytest.mark.parametrize("kernel", [rk.Gaussian(3), rk.Matern(0.7, 3), rk.Step(), rk.Wendland(4)], ids=repr)
def test_supremum_is_invariant_to_input_offset_and_output_scale(kernel):
    x = np.arange(20.0)
    coef = np.random.default_rng(3).normal(size=20)
    original = rk.RKBS(kernel).dual.function(x, coef).norm(rk.Box(0, 19))
    shifted = rk.RKBS(kernel).dual.function(x + 1.7e9, 1e-8 * coef).norm(rk.Box(1.7e9, 1.7e9 + 19))
    assert [1e8 * shifted.lower, 1e8 * shifted.upper] == approx([original.lower, original.upper], rel=3e-6)


def test_upper_bounds_are_infinite_without_declared_properties():
    kernel = rk.Gaussian(0.2)
    declared, opaque = (rk.RKBS(k) for k in (kernel, rk.Custom(kernel)))
    centers, coef = draw_expansion(kernel, 2)
    for compute_bounds in (
        lambda space: space.dual.function(centers, coef).norm(rk.Box([0, 0], 1)),
        lambda space: space.lebesgue_constant(centers, rk.Reals(2)),
        lambda space: space.kappa(UNIT_INTERVAL),
    ):
        assert compute_bounds(opaque).lower == approx(compute_bounds(declared).lower, rel=2e-6)
        assert compute_bounds(opaque).upper == np.inf
    assert rk.RKBS(rk.Polynomial(1)).dual.function([1], [1]).norm(rk.Reals(1)).upper == np.inf


@pytest.mark.parametrize(("d", "effort"), [(3, 1e-4), (10, 1)])
def test_supremum_bounds_stay_valid_without_convergence(d, effort):
    g = rk.RKBS(rk.Matern(1.5, 0.5)).dual.function(*draw_expansion(rk.Gaussian(), d, 40))
    bounds = g.norm(rk.Box([0] * d, 1), effort=effort)
    sampled = np.linalg.norm(g(np.random.default_rng(4).uniform(size=(20_000, d))), axis=1).max()
    assert sampled <= bounds.lower < 0.999 * bounds.upper < np.inf


def test_dual_function_supports_jacobian_pickle_and_norm():
    space = rk.RKBS(rk.Gaussian(0.3) * np.array([[2, 1j], [-1j, 1]]))
    g = space.dual.function(*draw_expansion(space.kernel, 1))
    assert_allclose(g.jacobian([0.4])[..., 0], (g([0.4 + 1e-6]) - g([0.4 - 1e-6])) / 2e-6, rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(g))([0.4]), g([0.4]))
    assert (g - g).norm(UNIT_INTERVAL).upper == (0 * g).norm(UNIT_INTERVAL).upper == 0
    assert g.norm(rk.Points([0.1, 0.7])).upper == approx(np.linalg.norm(g([0.1, 0.7]), axis=1).max())
