"""Spectral densities that are Schur complements."""

import numpy as np
import pytest
from support.refinement_cases import LONG_INTERVAL, NUMBERED_CASES, REAL_LINE

import rkspaces as rk


def build_resolvent(pole):
    """Return the kernel whose density is 1 / (pole + w²)."""
    return rk.Exponential(pole**-0.5) / (2 * np.sqrt(pole))


def compute_norm_ratio(K, G, direction):
    """Return the squared G-norm of a section of K on a fine grid, divided by its squared K-norm."""
    x = np.linspace(-3, 3, 241)
    section = K(x, [0.0]) @ direction
    return section @ np.linalg.solve(G(x), section) / (direction @ K([0.0]) @ direction)


@pytest.mark.parametrize("seed", range(4))
def test_is_refinement_proves_random_schur_complement(seed):
    rng = np.random.default_rng(seed)
    first_pole, second_pole = rng.uniform([2, 8], [4, 20])
    weight = rng.uniform(0.5, 2)
    u, v = rng.normal(size=(2, 2))
    G = build_resolvent(first_pole) * np.outer(u, u) + weight * build_resolvent(second_pole) * np.outer(v, v)
    direction = u + v
    pole = (weight * first_pole + second_pole) / (weight + 1)
    K = weight / (weight + 1) * build_resolvent(pole) * np.outer(direction, direction)
    assert rk.is_refinement(K, G, REAL_LINE).holds is True
    assert compute_norm_ratio(K, G, direction) == pytest.approx(1, abs=0.01)
    assert rk.is_refinement(0.999 * K, G, REAL_LINE).holds is False
    other_pole = K.with_parameters(length_scale=1.001 * pole**-0.5)
    assert rk.is_refinement(other_pole, G, REAL_LINE).holds is False


def test_schur_complement_is_not_proved_after_tiny_change_or_on_box():
    K, G, _, _ = NUMBERED_CASES["32"]
    assert rk.is_refinement(K, G + 1e-30 * rk.Exponential(0.5), REAL_LINE).holds is not True
    assert rk.is_refinement(K, G, LONG_INTERVAL).holds is not True
