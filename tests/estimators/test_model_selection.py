"""The default model is right for each kind of data. Errors are measured against the noise-free function."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import TimeSeriesSplit

import rkspaces as rk
from rkspaces.estimators import RKBSRegressor, RKHSRegressor, model_selection, sparse

parametrize_regressors = pytest.mark.parametrize("Regressor", [RKHSRegressor, RKBSRegressor])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2))


def list_terms(model):
    return [term.description for term in model.selection_.terms]


def sample_rough_field(X, rng, frequency):
    """Return an approximate draw from a Matern 3/2 process of variance 1, by random Fourier features."""
    frequencies = frequency * rng.normal(size=(X.shape[1], 200)) / np.sqrt(rng.chisquare(3, 200) / 3)
    return np.cos(X @ frequencies + rng.uniform(0, 2 * np.pi, 200)).sum(axis=1) / 10


@parametrize_regressors
def test_fit_interpolates_two_level_factorial(Regressor, rng):
    X = np.array(list(itertools.product([-1.0, 1.0], repeat=5)))
    queries = rng.uniform(-1, 1, (300, 5))
    y, expected = (points @ np.arange(1.0, 6) + points[:, 0] * points[:, 1] for points in (X, queries))
    assert compute_rmse(Regressor().fit(X, y).predict(queries), expected) < 0.25 * expected.std()


@parametrize_regressors
def test_fit_recovers_noise_free_high_frequency(Regressor, rng):
    X = np.linspace(0, 1, 100)[:, None]
    queries = rng.uniform(size=(300, 1))
    model = Regressor().fit(X, np.sin(24 * np.pi * X[:, 0]))
    assert compute_rmse(model.predict(queries), np.sin(24 * np.pi * queries[:, 0])) < 0.05


@parametrize_regressors
def test_fit_ignores_one_distant_input(Regressor, rng):
    points = rng.uniform(size=(150, 2))
    queries = rng.uniform(size=(400, 2))
    y, expected = (3 * np.sin(7 * v[:, 0]) * np.cos(6 * v[:, 1]) for v in (points, queries))
    X = np.vstack([[10.2, 47.3] + 0.01 * points, [0, 47.305]])
    model = Regressor().fit(X, np.append(y + 0.1 * rng.normal(size=150), 0))
    assert compute_rmse(model.predict([10.2, 47.3] + 0.01 * queries), expected) < 0.2


def test_fit_finds_relevant_inputs_with_few_rows(rng):
    X = rng.uniform(-1, 1, (60, 30))
    queries = rng.uniform(-1, 1, (500, 30))
    y, expected = (np.sin(2.5 * v[:, 0]) + v[:, 1] ** 2 + 0.5 * v[:, 2] for v in (X, queries))
    assert compute_rmse(RKHSRegressor().fit(X, y + 0.05 * rng.normal(size=60)).predict(queries), expected) < 0.1


def test_fit_does_not_interpolate_white_noise(rng):
    X = np.linspace(0, 10, 60)[:, None]
    errors = [compute_rmse(RKHSRegressor().fit(X, rng.normal(size=60)).predict(X), 0) for _ in range(3)]
    assert np.median(errors) < 0.3


@pytest.mark.parametrize(("Regressor", "max_error"), [(RKHSRegressor, 1), (RKBSRegressor, 4)])
def test_fit_forecasts_trend_and_season(Regressor, max_error, rng):
    months = np.arange(264.0)
    expected = 330 + 0.12 * months + 3 * np.sin(np.pi * months / 6) + 0.8 * np.cos(np.pi * months / 3)
    model = Regressor().fit(months[:240, None], expected[:240] + 0.3 * rng.normal(size=240))
    assert compute_rmse(model.predict(months[240:, None]), expected[240:]) < max_error
    assert_allclose(sorted(term.period for term in model.selection_.terms if term.period), [6, 12], rtol=0.01)


@pytest.mark.parametrize("is_periodic", [True, False])
def test_fit_keeps_signal_under_time_series_split(is_periodic, rng):
    X = np.arange(600.0)[:, None]
    signal = np.sin(X[:, 0] / 24) if is_periodic else sample_rough_field(X, rng, 0.03)
    y = signal + 0.01 * rng.normal(size=600)
    assert RKHSRegressor(cv=TimeSeriesSplit()).fit(X, y).score(X, y) > 0.99


def test_fit_separates_unrelated_outputs_at_disjoint_inputs(rng):
    X = rng.uniform(0, 10, (120, 1))
    queries = np.linspace(0.5, 9.5, 200)[:, None]
    Y, expected = (np.hstack([np.sin(0.6 * v), np.sin(5 * v), np.cos(1.5 * v)]) for v in (X, queries))
    observed_mask = np.repeat([0, 1, 2], [15, 80, 25])[:, None] == np.arange(3)
    Y = np.where(observed_mask, Y + 0.05 * rng.normal(size=Y.shape), np.nan)
    joint = RKHSRegressor().fit(X, Y).predict(queries)
    for output in range(3):
        separate = RKHSRegressor().fit(X, Y[:, output]).predict(queries)
        assert compute_rmse(joint[:, output], expected[:, output]) < 1.5 * compute_rmse(separate, expected[:, output])


def test_fit_imputes_among_many_outputs(rng):
    X = np.arange(60.0)[:, None]
    expected = np.sin(X / 3 + np.sin(X / 8)) * rng.uniform(1, 2, 17)
    Y = expected + 0.05 * rng.normal(size=expected.shape)
    Y[20:40, 0] = np.nan
    assert compute_rmse(RKHSRegressor().fit(X, Y).predict(X[20:40])[:, 0], expected[20:40, 0]) < 0.05


def test_fit_keeps_precise_output_among_noisy_outputs(rng):
    X = rng.uniform(size=(450, 2))
    expected = np.sin(4 * X[:, :1] + np.arange(9)) * np.cos(3 * X[:, 1:])
    Y = expected + np.r_[0.001, [0.3] * 8] * rng.normal(size=expected.shape)
    assert compute_rmse(RKHSRegressor().fit(X[:150], Y[:150]).predict(X[150:])[:, 0], expected[150:, 0]) < 0.003


def test_fit_of_many_outputs_stores_no_output_matrix(rng):
    X = rng.uniform(size=(40, 2))
    scales = rng.uniform(1, 100, 1500)
    Y = (np.sin(3 * X[:, :1] + rng.uniform(0, 6, 1500)) + 0.1 * rng.normal(size=(40, 1500))) * scales
    with rk.limits(memory=15e6):
        model = RKHSRegressor().fit(X, Y)
    assert model.kernel_.is_scalar
    assert np.median(model.noise_ / scales) == pytest.approx(0.1, rel=0.1)


def test_error_falls_beyond_screening_sample_and_memory_limit(rng, monkeypatch):
    monkeypatch.setattr(model_selection, "MIN_SCREENING_ROWS", 300)
    X = rng.uniform(size=(3500, 2))
    expected = sample_rough_field(X, rng, 20)
    y = expected + 0.1 * rng.normal(size=len(X))
    small = RKHSRegressor().fit(X[:300], y[:300])
    with rk.limits(memory=50e6):
        large = RKHSRegressor().fit(X[:3000], y[:3000])
        lower, upper = large.predict_interval(X[3000:])
    assert len(large.function_.centers) == 3000
    errors = [compute_rmse(model.predict(X[3000:]), expected[3000:]) for model in (small, large)]
    assert errors[1] < 0.5 * errors[0]
    assert 0.91 < np.mean((lower < y[3000:]) & (y[3000:] < upper)) < 0.98


def test_fit_estimates_noise_from_replicates(rng):
    X = np.repeat(rng.uniform(size=(30, 4)), 4, axis=0)
    y = np.sin(9 * X).sum(axis=1) + 0.1 * rng.normal(size=120)
    assert RKHSRegressor().fit(X, y).noise_[0] == pytest.approx(0.1, rel=0.25)


def test_fit_distinguishes_close_rows_whose_signal_varies(rng):
    offsets = rng.uniform(0, 1e-3, (200, 1))
    X = offsets + np.repeat(np.arange(10.0), 20)[:, None]
    expected = np.sin(6e3 * offsets[:, 0])
    model = RKHSRegressor().fit(X[::2], expected[::2] + 0.02 * rng.normal(size=100))
    assert compute_rmse(model.predict(X[1::2]), expected[1::2]) < 0.3


def test_fit_rotates_inputs_of_oblique_field(rng):
    X = rng.uniform(size=(500, 2))
    expected = np.sin(20 * (X[:, 0] + 0.7 * X[:, 1])) + X[:, 1]
    model = RKHSRegressor().fit(X[:100], expected[:100] + 0.05 * rng.normal(size=100))
    assert list_terms(model)[0].startswith("rotated")
    assert compute_rmse(model.predict(X[100:]), expected[100:]) < 0.15


def test_fit_warps_input_that_spans_decades(rng):
    X = np.column_stack([10 ** rng.uniform(-3, 3, 500), rng.uniform(size=500)])
    expected = np.sin(np.log(X[:, 0])) + X[:, 1]
    model = RKHSRegressor().fit(X[:150], expected[:150] + 0.05 * rng.normal(size=150))
    assert list_terms(model)[0].startswith("warped")
    assert compute_rmse(model.predict(X[150:]), expected[150:]) < 0.05


@parametrize_regressors
@pytest.mark.parametrize("kernel", [None, rk.Matern(2.5, 0.5)], ids=["default", "given"])
def test_robust_auto_downweights_outliers(Regressor, kernel, rng):
    X = rng.uniform(size=(120, 1))
    expected = np.sin(5 * X[:, 0])
    y = expected + 0.05 * rng.normal(size=120)
    y[::20] += [5, -4, 6, 3, -7, 5]
    assert compute_rmse(Regressor(kernel).fit(X, y).predict(X), expected) < 0.03
    assert compute_rmse(Regressor(kernel, robust=False).fit(X, y).predict(X), expected) > 0.06


@parametrize_regressors
def test_robust_fit_accepts_a_generator_of_splits(Regressor, rng):
    X = rng.uniform(size=(60, 1))
    y = np.sin(5 * X[:, 0]) + 0.05 * rng.normal(size=60) + 5 * (np.arange(60) % 20 == 0)
    expected, actual = (
        Regressor(rk.Matern(2.5, 0.5), cv=cv, robust=True).fit(X, y).predict(X)
        for cv in (TimeSeriesSplit(), TimeSeriesSplit().split(X))
    )
    assert_allclose(actual, expected)


@parametrize_regressors
def test_learn_kernel_fits_parameters_of_given_form(Regressor, rng):
    X = rng.uniform(0, 1000, (100, 2))
    y = np.sin(X[:, 0] / 100) + 0.05 * rng.normal(size=100)
    kernel = rk.Matern(1.5, [1.0, 1.0])
    model = Regressor(kernel, learn_kernel=True).fit(X[:70], y[:70])
    assert model.score(X[70:], y[70:]) > 0.95
    assert [atom.nu for atom, _ in model.kernel_.terms] == [1.5]
    assert model.kernel is kernel


def test_selection_reports_candidates_length_scales_and_noise(rng):
    frame = pd.DataFrame({"depth": rng.uniform(0, 1000, 100), "site": 3.0, "unused": rng.uniform(size=100)})
    targets = pd.DataFrame({"flow": 50 * np.sin(frame["depth"] / 100) + 2 * rng.normal(size=100)})
    selection = RKHSRegressor().fit(frame, targets).selection_
    length_scales = selection.terms[0].length_scales
    assert list(length_scales) == ["depth", "unused"]
    assert 100 < length_scales["depth"] < 1000
    assert length_scales["unused"] > 3
    assert selection.noise == {"flow": pytest.approx(2, rel=0.25)}
    best = max(selection.trials, key=lambda trial: trial.score)
    assert best.is_accepted
    assert all(text in str(selection) for text in (best.description, "depth=", "flow="))


def test_fit_finds_period_among_several_inputs(rng):
    X = rng.uniform(size=(500, 3)) * [25, 1, 100]
    X[200:, 0] += 25
    expected = np.sin(2 * np.pi * X[:, 0] / 1.3) + 2 * X[:, 1] ** 2
    model = RKHSRegressor().fit(X[:200], expected[:200] + 0.1 * rng.normal(size=200))
    assert_allclose([term.period for term in model.selection_.terms if term.period], [1.3], rtol=0.01)
    assert compute_rmse(model.predict(X[200:]), expected[200:]) < 0.15


def test_fit_gives_second_term_its_own_length_scales(rng):
    X = rng.uniform(-1, 1, (700, 4))
    expected = np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1]) + np.sin(4 * X[:, 2] * X[:, 3])
    y = expected[:200] + 0.02 * rng.normal(size=200)
    single_term = RKHSRegressor(rk.Matern(2.5, np.ones(4)), learn_kernel=True).fit(X[:200], y)
    errors = [
        compute_rmse(model.predict(X[200:]), expected[200:]) for model in (RKHSRegressor().fit(X[:200], y), single_term)
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("output_count", [8, 40])
def test_fit_couples_complete_outputs_to_average_their_noise(output_count, rng):
    X = rng.uniform(size=(500, 2))
    expected = np.sin(9 * X[:, :1] + np.arange(output_count)) * np.cos(7 * X[:, 1:])
    Y = expected[:200] + 0.4 * rng.normal(size=(200, output_count))
    model = RKHSRegressor().fit(X[:200], Y)
    independent = RKHSRegressor(rk.Gaussian([1.0, 1.0]), learn_kernel=True).fit(X[:200], Y)
    errors = [compute_rmse(estimator.predict(X[200:]), expected[200:]) for estimator in (model, independent)]
    assert errors[0] < 0.75 * errors[1]
    assert np.median(model.noise_) == pytest.approx(0.4, rel=0.1)


def test_fit_keeps_unrelated_complete_outputs_independent(rng):
    X = rng.uniform(size=(150, 2))
    Y = np.column_stack([sample_rough_field(X, rng, 8) for _ in range(4)])
    correlated_noise = 0.2 * rng.normal(size=(150, 1)) + 0.1 * rng.normal(size=Y.shape)
    assert RKHSRegressor().fit(X, Y + correlated_noise).kernel_.is_scalar


def test_fit_learns_low_rank_coupling_from_all_rows(rng, monkeypatch):
    monkeypatch.setattr(model_selection, "LOW_RANK_SCREENING_ROWS", 60)
    monkeypatch.setattr(model_selection, "MAX_FULL_COVARIANCE_OUTPUTS", 2)
    X = np.arange(700.0)[:, None]
    expected = sample_rough_field(X, rng, 0.1)[:, None] * rng.uniform(1, 2, 4)
    Y = expected + 0.05 * rng.normal(size=expected.shape)
    Y[300:400, 0] = np.nan
    model = RKHSRegressor().fit(X, Y)
    assert any(trial.description.endswith("rank 1, final") for trial in model.selection_.trials)
    assert compute_rmse(model.predict(X[300:400])[:, 0], expected[300:400, 0]) < 0.05
    assert_allclose(model.noise_, 0.05, rtol=0.1)


def test_rkbs_imputes_as_well_as_ridge_beyond_matrix_dictionary(rng, monkeypatch):
    monkeypatch.setattr(sparse, "MAX_COUPLED_COEFFICIENTS", 10)
    X = np.arange(200.0)[:, None]
    expected = sample_rough_field(X, rng, 0.1)[:, None] * [1, -2, 3]
    Y = expected + 0.02 * rng.normal(size=expected.shape)
    Y[70:130, 0] = np.nan
    model = RKBSRegressor().fit(X, Y)
    assert len(model.function_.centers) <= 100
    assert compute_rmse(model.predict(X[70:130])[:, 0], expected[70:130, 0]) < 0.05
