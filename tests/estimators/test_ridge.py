"""The uncertainty and the target transform of `RKHSRegressor`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import lognorm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rkspaces as rk
from rkspaces.estimators import RKHSRegressor

rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (60, 2))
Y = np.sin(3 * X) + 0.1 * rng.normal(size=(60, 2))
QUERIES = rng.uniform(-1.5, 1.5, (6, 2))


def test_predict_matches_gaussian_process_with_white_kernel():
    model = RKHSRegressor(rk.Matern(1.5), fit_intercept=False, learn_kernel=True).fit(X, Y[:, 0])
    parameters = model.kernel_.parameters
    signal = parameters["amplitude"] * kernels.Matern(parameters["length_scale"], nu=1.5)
    noise_variance = model.noise_[0] ** 2
    noisy = GaussianProcessRegressor(signal + kernels.WhiteKernel(noise_variance), alpha=0, optimizer=None)
    latent = GaussianProcessRegressor(signal, alpha=noise_variance, optimizer=None)
    for reference, include_noise in (noisy, True), (latent, False):
        reference.fit(X, Y[:, 0])
        for option in "return_std", "return_cov":
            actual = model.predict(QUERIES, include_noise=include_noise, **{option: True})
            for values, expected in zip(actual, reference.predict(QUERIES, **{option: True})):
                assert_allclose(values, expected, atol=1e-8)


@pytest.mark.parametrize("targets", [Y, Y[:, 0]], ids=["matrix", "vector"])
def test_covariances_and_samples_have_shapes_of_scikit_learn(targets):
    model = RKHSRegressor(rk.Gaussian(), 0.01).fit(X, targets)
    reference = GaussianProcessRegressor(optimizer=None, alpha=0.01).fit(X, targets)
    _, covariance = model.predict(QUERIES, return_cov=True)
    mean, std = model.predict(QUERIES, return_std=True)
    assert covariance.shape == reference.predict(QUERIES, return_cov=True)[1].shape
    assert_allclose(np.einsum("ii...->i...", covariance), std**2)
    samples = model.sample_y(QUERIES, 4000)
    assert samples.shape == reference.sample_y(QUERIES, 4000).shape
    assert_allclose((samples.mean(axis=-1) - mean) / std, 0, atol=0.07)
    assert_allclose(samples.std(axis=-1), std, rtol=0.05)
    assert_array_equal(samples, model.sample_y(QUERIES, 4000, np.random.RandomState(0)))


@pytest.mark.parametrize("weight", [1.0, 100.0])
def test_predict_interval_covers_new_observations_of_weight_one(weight):
    rng = np.random.default_rng(1)
    points = rng.uniform(size=(3000, 1))
    signal = np.sin(5 * points[:, 0])
    y = signal + 0.1 * rng.normal(size=3000)
    training_y = signal[:400] + (y - signal)[:400] / np.sqrt(weight)
    lower, upper = RKHSRegressor().fit(points[:400], training_y, weight).predict_interval(points[400:])
    assert 0.92 < np.mean((lower < y[400:]) & (y[400:] < upper)) < 0.98


@pytest.mark.parametrize("settings", [{}, {"kernel": rk.Matern(2.5)}, {"alpha": 0.01}], ids=str)
def test_saved_function_reproduces_standard_deviations(settings, tmp_path):
    model = RKHSRegressor(**settings).fit(X, Y * [1, 1000])
    model.function_.save(tmp_path / "model.rks")
    actual = rk.load(tmp_path / "model.rks").std(QUERIES, include_noise=True)
    assert_allclose(actual, model.predict(QUERIES, return_std=True)[1])


def test_noise_has_one_value_per_output_with_missing_values():
    times = np.arange(200.0)[:, None]
    targets = np.sin(times / 9 + [0, 1.5]) + 0.1 * np.random.default_rng(2).normal(size=(200, 2))
    targets[50:70, 1] = np.nan
    model = RKHSRegressor().fit(times, targets)
    assert_allclose(model.noise_, [0.1, 0.1], rtol=0.25)
    assert np.isfinite(model.function_.update([[200.0]], [[0.0, 0.0]])(times)).all()


def test_log_transform_predicts_lognormal_distribution():
    targets = np.where(np.arange(60)[:, None] == [3, 7], np.nan, Y)
    model = RKHSRegressor(rk.Gaussian(), 0.01, target_transform="log").fit(X, np.exp(targets))
    mean, std = RKHSRegressor(rk.Gaussian(), 0.01).fit(X, targets).predict(QUERIES, return_std=True)
    expected = lognorm(std, scale=np.exp(mean))
    assert_allclose(model.predict(QUERIES, return_std=True), [expected.median(), expected.std()])
    assert_allclose(model.predict_interval(QUERIES, 0.8), expected.interval(0.8))
    assert_allclose(np.einsum("iit->it", model.predict(QUERIES, return_cov=True)[1]), expected.var())
    assert_allclose(np.median(model.sample_y(QUERIES, 4000), axis=-1), expected.median(), rtol=0.05)
    assert model.score(X, np.exp(Y)) > 0.8


def test_uncertainty_of_empty_row_is_nan():
    model = RKHSRegressor(rk.Gaussian(), 0.01).fit(X, Y)
    table = pd.DataFrame(np.insert(QUERIES, 2, np.nan, axis=0))
    empty_mask = np.arange(7) == 2
    assert_array_equal(np.isnan(model.predict(table, return_cov=True)[1][..., 0]), empty_mask | empty_mask[:, None])
    assert_array_equal(np.isnan(model.sample_y(table)[:, 0, 0]), empty_mask)
    assert_array_equal(np.isnan(model.predict_interval(table)[0][:, 0]), empty_mask)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_transform": "log"}, r"y has -2.0 in row 5, column 1, .*log.* positive"),
        ({"target_transform": "sqrt"}, "target_transform is 'sqrt'"),
        ({"robust": "yes"}, "robust is 'yes'"),
        ({"learn_kernel": "yes"}, "learn_kernel is 'yes'"),
    ],
)
def test_fit_refuses_invalid_option(settings, message):
    targets = np.exp(Y)
    targets[0] = np.nan
    targets[5, 1] = -2
    with pytest.raises(ValueError, match=message):
        RKHSRegressor(**settings).fit(X, targets)


def test_queries_refuse_invalid_arguments():
    model = RKHSRegressor(rk.Gaussian(), 0.01).fit(X, Y)
    with pytest.raises(ValueError, match="return_std and return_cov"):
        model.predict(QUERIES, return_std=True, return_cov=True)
    with pytest.raises(ValueError, match="coverage is 95"):
        model.predict_interval(QUERIES, 95)
    with pytest.raises(ValueError, match="n_samples is 0"):
        model.sample_y(QUERIES, 0)
