"""Bounds on kappa, against closed forms."""

import numpy as np
import pytest
from pytest import approx
from support.certificate_cases import SHEAR, UNIT_INTERVAL

import rkspaces as rk


@pytest.mark.parametrize(
    ("kernel", "p", "domain", "outputs", "value"),
    [
        (rk.Gaussian(), 2, rk.Reals(3), 5, 1),
        (rk.Gaussian(), 4, rk.Reals(3), 9, 3),
        (rk.Step() * SHEAR, 1, rk.Reals(1), 2, 2),
        (rk.Exponential() * SHEAR, 2, UNIT_INTERVAL, 2, 1 + np.sqrt(2)),
        (rk.Exponential() * SHEAR, np.inf, UNIT_INTERVAL, 2, 4),
        (rk.BrownianBridge(), 2, UNIT_INTERVAL, 1, 0.25),
        (rk.BrownianBridge(-1), 2, UNIT_INTERVAL, 1, 2),
        (rk.BrownianBridge(0.8) + rk.Wendland(), 2, rk.Box(0.1, 0.9), 1, 1.3125),
        (rk.Polynomial(2), 2, rk.Box([-3, 0], [1, 2]), 1, 196),
        (rk.CurlFree(rk.Gaussian([0.5, 1])), 2, rk.Reals(2), 2, 4),
        (rk.Gaussian() * np.diag([1, 0]) + rk.Exponential() * np.diag([0, 3]), 2, UNIT_INTERVAL, 2, 3),
        (rk.Custom(lambda X, Z: X - 2 * Z.T), 2, rk.Points([-1, 0, 3]), 1, 7),
    ],
    ids=repr,
)
def test_kappa_matches_closed_form(kernel, p, domain, outputs, value):
    bounds = rk.RKBS(kernel, p).kappa(domain, outputs)
    assert [bounds.lower, bounds.upper] == approx([value] * 2)
    assert domain.contains(bounds.at).all()


def test_kappa_supports_matrix_valued_custom_kernel():
    kernel = rk.Custom(rk.Exponential() * SHEAR)
    bounds = rk.RKBS(kernel).kappa(rk.Points([0, 0.5]))
    assert [bounds.lower, bounds.upper] == approx([np.linalg.norm(SHEAR, 2)] * 2)
