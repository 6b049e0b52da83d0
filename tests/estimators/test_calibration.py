"""The 95% intervals of the default model cover new observations."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter1d

import rkspaces as rk
from rkspaces.estimators import RKHSRegressor


def compute_coverage(model, X, observations):
    lower, upper = model.predict_interval(X)
    return np.mean((lower < observations) & (observations < upper))


def disable_calibration(monkeypatch):
    monkeypatch.setattr("rkspaces.estimators.ridge.calibrate_intervals", lambda model, training: model)


def test_interval_covers_heavy_tailed_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(3300, 1))
    y = np.sin(5 * X[:, 0]) + 0.1 * rng.standard_t(2.5, 3300)
    assert 0.91 < compute_coverage(RKHSRegressor(robust=True).fit(X[:300], y[:300]), X[300:], y[300:]) < 0.98


def test_interval_covers_with_many_hyperparameters_for_each_row():
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(6):
        X = rng.uniform(-1, 1, (560, 10))
        y = np.sin(2.5 * X[:, 0]) + X[:, 1] ** 2 + 0.2 * rng.normal(size=560)
        coverages.append(compute_coverage(RKHSRegressor().fit(X[:60], y[:60]), X[60:], y[60:]))
    assert 0.92 < np.mean(coverages) < 0.98


def test_interval_is_widened_for_groups_that_share_an_error(monkeypatch):
    """Each run has an offset, which the likelihood takes for signal since a run covers a short range of the input."""
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 10
    X = (rng.uniform(size=40)[groups] + 0.002 * rng.uniform(size=400))[:, None]
    offsets = 0.3 * rng.normal(size=(40, 1))[groups]
    Y = np.sin(5 * X) + offsets + 0.01 * rng.normal(size=offsets.shape)
    queries = rng.uniform(size=(2000, 1))
    observations = np.sin(5 * queries) + 0.3 * rng.normal(size=(2000, 1))
    model = RKHSRegressor().fit(X, Y, groups=groups)
    disable_calibration(monkeypatch)
    uncalibrated = RKHSRegressor().fit(X, Y, groups=groups)
    assert compute_coverage(model, queries, observations) > compute_coverage(uncalibrated, queries, observations) + 0.05
    assert_allclose(model.predict(queries), uncalibrated.predict(queries), atol=1e-6)


def test_noise_is_validated_on_blocks_of_a_track_whose_errors_are_correlated():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 1, 400)
    X = np.column_stack([abs(5 * t % 2 - 1), np.floor(5 * t) / 4 + 0.01 * t])
    queries = rng.uniform(size=(2000, 2))
    Y, expected = (np.sin(3 * points + points[:, ::-1]) for points in (X, queries))
    errors = 0.1 * gaussian_filter1d(rng.normal(size=Y.shape), 3, axis=0) / 0.31 + 0.01 * rng.normal(size=Y.shape)
    model = RKHSRegressor().fit(X, Y + errors)
    assert any(trial.description.startswith("learned on") for trial in model.selection_.trials)
    assert np.sqrt(np.mean((model.predict(queries) - expected) ** 2)) < 0.1
    assert (model.noise_ > 0.02).all()


def test_fit_with_groups_accepts_a_constant_output():
    X = np.random.default_rng(0).uniform(size=(20, 2))
    model = RKHSRegressor().fit(X, np.full(20, 3.0), groups=np.arange(20) // 2)
    assert_allclose(model.predict(X), 3.0)


def test_interval_covers_runs_of_missing_values_under_a_misspecified_kernel(monkeypatch):
    """An exponential kernel takes a smooth series for a random walk, whose variance grows too slowly in a run."""
    rng = np.random.default_rng(0)
    X = np.arange(3000.0)[:, None]
    complete = np.convolve(rng.normal(size=3039), np.hanning(40), "valid")
    missing_mask = np.arange(3000) % 100 < 25
    Y = np.column_stack([np.where(missing_mask, np.nan, complete), complete[::-1]])

    def compute_missing_coverage():
        estimator = RKHSRegressor(rk.Matern(0.5), learn_kernel=True, robust=False)
        lower, upper = estimator.fit(X, Y).predict_interval(X[missing_mask])
        return np.mean((lower[:, 0] < complete[missing_mask]) & (complete[missing_mask] < upper[:, 0]))

    assert 0.9 < compute_missing_coverage() < 0.98
    disable_calibration(monkeypatch)
    assert compute_missing_coverage() < 0.88
