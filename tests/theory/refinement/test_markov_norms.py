"""A finite-dimensional kernel inside a Markov kernel on an interval."""

import numpy as np
import pytest
from support.refinement_cases import CONSTANT, E1, E2, LINEAR, LONG_INTERVAL, UNIT_INTERVAL, J, bridge, features

import rkspaces as rk

EXPONENTIAL = rk.Exponential()
DECAY = features(lambda X: np.exp(-X))


@pytest.mark.parametrize(
    ("K", "G", "domain", "expected"),
    [
        (0.4 * CONSTANT, EXPONENTIAL, LONG_INTERVAL, False),
        (0.5000001 * CONSTANT, EXPONENTIAL, LONG_INTERVAL, False),
        (1.5 * CONSTANT, EXPONENTIAL + CONSTANT, LONG_INTERVAL, True),
        (DECAY, EXPONENTIAL, LONG_INTERVAL, True),  # the section at 0
        (0.5 * CONSTANT + 3 / 4 * rk.Trend(1, 1) / 2, EXPONENTIAL, LONG_INTERVAL, False),
        (0.5 * CONSTANT + 3 / 7 * rk.Trend(1, 1), EXPONENTIAL, LONG_INTERVAL, True),
        (0.5 * CONSTANT * E1, EXPONENTIAL * (J + E1), LONG_INTERVAL, True),
        (0.5 * CONSTANT * E1, EXPONENTIAL * J + rk.Matern(1.5) * E2, LONG_INTERVAL, False),
        (3 * features(lambda X: X - X**2), bridge(1), UNIT_INTERVAL, True),
        (features(lambda X: np.sin(np.pi * X)) * 2 / np.pi**2, bridge(1), UNIT_INTERVAL, True),
        (3 / 4 * rk.Polynomial(2, 0), bridge(0), UNIT_INTERVAL, True),
        (0.01 * LINEAR, bridge(1), UNIT_INTERVAL, False),
        (0.4 * CONSTANT, EXPONENTIAL + rk.Gaussian(), LONG_INTERVAL, False),
        (0.6 * CONSTANT, EXPONENTIAL + rk.Gaussian(), LONG_INTERVAL, None),
    ],
)
def test_is_refinement_returns_expected_verdict_for_finite_kernel(K, G, domain, expected):
    verdict = rk.is_refinement(K, G, domain)
    assert verdict.holds is expected, verdict


@pytest.mark.parametrize("seed", range(8))
def test_closed_form_norm_matches_grid_norm(seed):
    """Scale K by the norm on a fine grid. The verdict must change within the discretization error of that scale."""
    rng = np.random.default_rng(seed)
    length_scale = rng.uniform(0.1, 0.3)
    G = [rk.Exponential(length_scale), rk.Matern(1.5, length_scale), rk.Matern(2.5, length_scale), rk.Wendland(2)]
    G = G[seed % 4]
    rate, frequency = rng.uniform([2, 6], [4, 9])
    K = features(lambda X: np.exp(rate * X) + X * np.cos(frequency * X))

    def compute_grid_norm(count):
        x = np.linspace(0, 1, count + 1)
        values = K.features(x[:, None]).values[:, 0]
        return values @ np.linalg.solve(G(x), values)

    squared_norm = 2 * compute_grid_norm(160) - compute_grid_norm(80)  # Richardson extrapolation
    # With a second term in G, the rule refutes exactly the scales that are too small.
    upper_kernel = G + 1e-300 * rk.Gaussian()
    assert "smaller norm" in rk.is_refinement(0.99 * K / squared_norm, upper_kernel, UNIT_INTERVAL).reason
    assert "smaller norm" not in rk.is_refinement(1.01 * K / squared_norm, upper_kernel, UNIT_INTERVAL).reason


def test_is_refinement_accepts_section_of_matern_kernel():
    section = features(lambda X: (1 + X + X**2 / 3) * np.exp(-X))
    assert rk.is_refinement(section, rk.Matern(2.5, np.sqrt(5)), LONG_INTERVAL)
