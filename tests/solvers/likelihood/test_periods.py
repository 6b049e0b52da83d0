import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lombscargle

import rkspaces as rk
from rkspaces.solvers.likelihood.periodogram import find_periods


def sample_series(n=160, is_regular=False):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 30, n) if is_regular else np.sort(rng.uniform(0, 30, n))
    return x, 0.25 * rng.normal(size=n)


def test_find_periods_matches_full_lomb_scargle_periodogram():
    x, noise = sample_series()
    y = np.sin(2 * np.pi * x / 1.7) + noise
    frequencies = np.linspace(0.3, 20, 5000)
    power = lombscargle(x, y, frequencies, normalize=True, floating_mean=True)
    (peak,) = find_periods(x, y[:, None], np.ones((160, 1)), 1)
    assert_allclose(peak.period, 2 * np.pi / frequencies[power.argmax()], rtol=2e-3)
    assert_allclose(peak.power, power.max(), rtol=0.02)


def test_find_periods_finds_weak_cycle_in_random_walk():
    x = np.arange(4000.0)
    y = np.random.default_rng(0).normal(size=4000).cumsum() + np.sin(2 * np.pi * x / 12)
    periods = [peak.period for peak in find_periods(x, y[:, None], np.ones((4000, 1)))]
    assert pytest.approx(12, rel=1e-3) in periods


@pytest.mark.parametrize(("x", "y"), [(np.arange(5.0), np.arange(5.0) % 2), (np.arange(50.0), np.arange(50.0))])
def test_find_periods_returns_nothing_for_degenerate_data(x, y):
    assert find_periods(x, y[:, None], np.ones((len(x), 1))) == []


@pytest.mark.parametrize(("initial_period", "is_regular"), [(0.01, True), (1.0, True), (500.0, False)])
def test_learn_finds_period_far_from_given_one(initial_period, is_regular):
    x, noise = sample_series(100, is_regular)
    f = rk.RKHS(rk.Periodic(initial_period)).learn(x, np.sin(2 * np.pi * x / 4.7) + noise)
    assert_allclose(f.kernel.parameters["period"], 4.7, rtol=0.03)


def test_learn_finds_fundamental_below_stronger_harmonic():
    x, noise = sample_series()
    y = 0.4 * np.sin(2 * np.pi * x / 5) + np.sin(4 * np.pi * x / 5) + noise
    assert_allclose(rk.RKHS(rk.Periodic(1.0)).learn(x, y).kernel.parameters["period"], 5, rtol=0.02)


def test_learn_finds_two_frequencies_beside_trend():
    x, noise = sample_series()
    y = np.sin(2.3 * x) + 0.6 * np.cos(7.1 * x) + 0.2 * x + noise
    parameters = rk.RKHS(rk.Cosine(0.5) + rk.Cosine(1.0) + rk.Matern(2.5)).learn(x, y).kernel.parameters
    assert_allclose(
        np.sort(np.abs([parameters["term0__frequency"], parameters["term1__frequency"]])), [2.3, 7.1], rtol=0.01
    )


def test_learn_finds_period_of_selected_input_in_product():
    x, noise = sample_series(120)
    X = np.column_stack([np.random.default_rng(1).uniform(size=120), x])
    kernel = rk.Gaussian().select_inputs([0]) * rk.Periodic(1.0).select_inputs([1])
    parameters = rk.RKHS(kernel).learn(X, (1 + X[:, 0]) * np.sin(2 * np.pi * x / 3.3) + noise).kernel.parameters
    assert_allclose([value for name, value in parameters.items() if name.endswith("period")], [3.3], rtol=0.02)


def test_learn_respects_fixed_and_bounded_period():
    x, noise = sample_series(60)
    y = np.sin(2 * np.pi * x / 4.7) + noise
    space = rk.RKHS(rk.Periodic(1.0))
    assert space.learn(x, y, fixed="period").kernel.parameters["period"] == 1
    assert_allclose(space.learn(x, y, bounds={"period": (8, 11)}).kernel.parameters["period"], 9.4, rtol=0.03)
