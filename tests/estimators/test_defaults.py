"""With default parameters, the estimators are accurate on raw data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import rkspaces as rk
from rkspaces.estimators import RKBSRegressor, RKHSRegressor, fitting, sparse

parametrize_regressors = pytest.mark.parametrize("Regressor", [RKHSRegressor, RKBSRegressor])


def compute_signal(X):
    return np.column_stack([np.sin(2 * X[:, 0]) * X[:, 1], np.cos(X[:, 0] + X[:, 1])])


def generate_data(n, noise=0.05, d=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, d))
    return X, compute_signal(X) + noise * rng.normal(size=(n, 2))


def compute_rmse(values, expected):
    return np.sqrt(np.mean((values - expected) ** 2, axis=0))


QUERIES = generate_data(300, seed=1)[0]


@parametrize_regressors
def test_fit_is_invariant_to_units_and_origins(Regressor):
    X, Y = generate_data(120)
    baseline = Regressor().fit(X, Y).predict(QUERIES)
    raw = Regressor().fit(X * [1e-6, 3600] + [0, 1.7e9], Y * [1e5, 1e-4] + [3e5, -1])
    assert_allclose((raw.predict(QUERIES * [1e-6, 3600] + [0, 1.7e9]) - [3e5, -1]) / [1e5, 1e-4], baseline, atol=1e-4)
    assert (compute_rmse(baseline, compute_signal(QUERIES)) < 0.08).all()


@parametrize_regressors
def test_fit_ignores_irrelevant_and_constant_inputs(Regressor):
    X, Y = generate_data(200, d=7)
    X[:, 6] = 3.0
    queries = generate_data(300, d=7, seed=1)[0]
    assert (compute_rmse(Regressor().fit(X, Y).predict(queries), compute_signal(queries)) < 0.08).all()


@pytest.mark.parametrize(("nu", "n"), [(0.5, 300), (1.5, 300), (np.inf, 300), (0.5, 1500)])
def test_rkhs_selects_true_smoothness(nu, n):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (n, 1))
    Y = np.linalg.cholesky(rk.Matern(nu, 0.7)(X) + 1e-6 * np.eye(n)) @ rng.normal(size=(n, 3))
    assert {atom.nu for atom, _ in RKHSRegressor().fit(X, Y).kernel_.terms} == {nu}


def test_rkhs_gives_dissimilar_outputs_separate_kernels():
    X, Y = generate_data(150, noise=np.array([0.3, 0]))
    assert (compute_rmse(RKHSRegressor().fit(X, Y).predict(QUERIES), compute_signal(QUERIES)) < [0.25, 1e-4]).all()


@parametrize_regressors
def test_fit_detects_noise_despite_near_duplicates(Regressor):
    X, Y = generate_data(150, noise=0.3)
    duplicated_X = np.repeat(X, 3, axis=0) + 1e-8 * np.random.default_rng(2).normal(size=(450, 2))
    with_duplicates = Regressor().fit(duplicated_X, np.repeat(Y, 3, axis=0)).predict(QUERIES)
    baseline = Regressor().fit(X, Y).predict(QUERIES)
    assert (
        compute_rmse(with_duplicates, compute_signal(QUERIES)).mean()
        < 1.25 * compute_rmse(baseline, compute_signal(QUERIES)).mean()
    )


@parametrize_regressors
def test_fit_on_tracks_predicts_between_tracks(Regressor):
    """The measurement error varies slowly along the track, so neighboring rows share it."""
    t = np.linspace(0, 60, 1500)
    X = 2 * np.column_stack([np.sin(t), np.sin(0.618 * t + 1)])
    Y = compute_signal(X) + 0.15 * np.column_stack([np.sin(2.3 * t), np.cos(3.7 * t)])
    assert (compute_rmse(Regressor().fit(X, Y).predict(QUERIES), compute_signal(QUERIES)) < 0.2).all()


@parametrize_regressors
def test_fit_imputes_missing_values_from_other_outputs(Regressor):
    x = np.linspace(0, 20, 150)[:, None]
    noise = 0.01 * np.random.default_rng(0).normal(size=(150, 3)) * [1, 300, 0.01]
    Y = np.sin(x + np.sin(2 * x)) * [1, -300, 0.01] + noise
    Y_missing = Y.copy()
    Y_missing[50:90, 1] = np.nan
    assert compute_rmse(Regressor().fit(x, Y_missing).predict(x), Y)[1] < 0.1 * 300


@parametrize_regressors
def test_fit_is_invariant_to_row_order_repeats_and_weight_scale(Regressor):
    X, Y = generate_data(60)
    weights = np.r_[2.0, np.ones(59)]
    expected = Regressor().fit(X, Y, weights).predict(QUERIES)
    repeated = np.vstack([X, X[:1], [[0.1, 0.1]]]), np.vstack([Y, Y[:1], [[1e6, -1e6]]])
    assert_allclose(Regressor().fit(*repeated, np.r_[np.ones(61), 0]).predict(QUERIES), expected, atol=1e-6)
    assert_allclose(
        Regressor().fit(X[::-1].tolist(), Y[::-1], 1e6 * weights[::-1]).predict(QUERIES), expected, atol=1e-5
    )


@parametrize_regressors
def test_fit_accepts_frames_with_dates_and_missing_values(Regressor):
    hours = np.arange(60.0)
    Y = np.sin(np.arange(60)[:, None] / [3, 5])
    Y[10:14, 0] = np.nan
    frame = pd.DataFrame({"time": pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(hours, "h")})
    values = Regressor().fit(frame, pd.DataFrame(Y).convert_dtypes()).predict(frame)
    assert_allclose(values, np.sin(hours[:, None] / [3, 5]), atol=0.05)


@parametrize_regressors
@pytest.mark.parametrize("n", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("has_missing", [False, True])
def test_fit_preserves_constant_output(Regressor, n, has_missing):
    X, Y = generate_data(n)
    Y = np.column_stack([np.full(n, 0.1), Y])
    Y[1::3, :2] = np.nan if has_missing else Y[1::3, :2]
    assert_allclose(Regressor().fit(X, Y).predict(QUERIES)[:, 0], 0.1, rtol=1e-12)
    assert_allclose(Regressor().fit(X, Y[:, 0]).predict(QUERIES), 0.1, rtol=1e-12)


@parametrize_regressors
def test_fit_preserves_divergence_free_constraint(Regressor):
    X = np.random.default_rng(0).uniform(-1, 1, (80, 2)) * [1, 50]
    field = np.column_stack([np.sin(X[:, 0]) * np.cos(X[:, 1] / 50) / 50, -np.cos(X[:, 0]) * np.sin(X[:, 1] / 50)])
    model = Regressor(rk.DivergenceFree(rk.Gaussian([1, 50]))).fit(X, field)
    step = 1e-3 * np.diag([1, 50])
    derivatives = [(model.predict(X + step[a]) - model.predict(X - step[a]))[:, a] / step[a, a] for a in range(2)]
    assert abs(sum(derivatives)).max() < 1e-4 * abs(derivatives[0]).max()
    assert (compute_rmse(model.predict(X), field) < 0.05 * field.std(axis=0)).all()


def test_rkhs_std_is_calibrated_in_each_output_unit():
    rng = np.random.default_rng(3)
    scale = [1e6, 1e-3, 1]
    X = rng.uniform(0, 5, (900, 2))
    signal = np.linalg.cholesky(rk.Matern(1.5)(X) + 1e-10 * np.eye(900)) @ rng.normal(size=(900, 3)) * scale
    Y = signal + 0.1 * rng.normal(size=signal.shape) * scale
    values, std = RKHSRegressor().fit(X[:300], Y[:300]).predict(X[300:], return_std=True, include_noise=False)
    assert_allclose(np.mean(abs(values - signal[300:]) < 2 * std, axis=0), 0.954, atol=0.04)


def test_rkhs_std_matches_gaussian_process_at_maximum_likelihood_amplitudes():
    X, Y = generate_data(50)
    kernel = rk.Gaussian()
    Y = Y * [1e5, 1e-4]
    amplitudes = (Y * np.linalg.solve(kernel(X) + 0.01 * np.eye(50), Y)).mean(axis=0)
    unit_std = (
        GaussianProcessRegressor(RBF(1.0), alpha=0.01, optimizer=None).fit(X, Y).predict(QUERIES, return_std=True)[1]
    )
    model = RKHSRegressor(kernel, 0.01, fit_intercept=False).fit(X, Y)
    std = model.predict(QUERIES, return_std=True, include_noise=False)[1]
    assert_allclose(std, unit_std * np.sqrt(amplitudes), rtol=1e-6)


@pytest.mark.parametrize("max_iterative_order", [0, 1000], ids=["local mean", "exact mean"])
def test_rkhs_beyond_direct_solve_has_local_variances(max_iterative_order, monkeypatch):
    plan_size = fitting.plan_size
    monkeypatch.setattr(fitting, "plan_size", lambda *arguments: plan_size(*arguments)._replace(is_exact=False))
    monkeypatch.setattr(fitting, "MAX_ITERATIVE_ORDER", max_iterative_order)
    X, Y = generate_data(340)
    model = RKHSRegressor().fit(X, Y)
    assert model.function_.neighbors is not None
    assert model.function_.report.approximate == (not max_iterative_order)
    values, std = model.predict(QUERIES, return_std=True)
    assert (compute_rmse(values, compute_signal(QUERIES)) < 0.04).all()
    assert_allclose(np.median(std, axis=0), 0.05, rtol=0.2)


def test_rkbs_large_fit_is_restricted_to_sampled_centers(monkeypatch):
    monkeypatch.setattr(sparse, "MAX_CANDIDATE_PAIRS", 1e4)
    monkeypatch.setattr(sparse, "MAX_DEFAULT_CENTERS", 75)
    X, Y = generate_data(500)
    model = RKBSRegressor().fit(X, Y)
    assert model.function_.report.restricted
    assert len(model.function_.centers) <= 150
    assert_allclose(model.function_.centers, X[model.function_.support])
    assert (compute_rmse(model.predict(QUERIES), compute_signal(QUERIES)) < 0.04).all()


@pytest.mark.parametrize("alpha", [None, 1e-9])
@pytest.mark.parametrize("count", [1, 8, 25])
def test_rkbs_uses_but_does_not_exceed_max_centers(alpha, count):
    model = RKBSRegressor(alpha=alpha, max_centers=count).fit(*generate_data(150, noise=0.001))
    assert 0.8 * count <= len(model.function_.centers) <= count


def test_rkbs_refits_if_validation_error_is_lower():
    X, Y = generate_data(200, noise=0.001)
    auto, lasso = (RKBSRegressor(max_centers=30, refit=refit).fit(X, Y) for refit in ("auto", False))
    assert auto.method_ != lasso.method_ == "lasso"
    assert (
        compute_rmse(auto.predict(QUERIES), compute_signal(QUERIES))
        < compute_rmse(lasso.predict(QUERIES), compute_signal(QUERIES))
    ).all()
    design = np.column_stack([np.ones(200), auto.kernel_.terms[0].atom(X, auto.function_.centers)])
    assert_allclose(auto.predict(X), design @ np.linalg.lstsq(design, Y, rcond=None)[0], atol=1e-6)


def test_rkbs_function_in_raw_units_attains_reported_objective():
    X, Y = generate_data(80)
    Y = Y * [1e3, 1e-2]
    f = RKBSRegressor(rk.Matern(1.5), refit=False).fit(X, Y).function_
    refitted = rk.RKBS(f.kernel).fit(X, Y, f.reg, weights=np.ones_like(Y) / Y.var(axis=0), intercept=True)
    assert refitted.report.objective == pytest.approx(f.report.objective, rel=1e-5)


@parametrize_regressors
def test_fit_distinguishes_replicated_input_levels(Regressor):
    rng = np.random.default_rng(0)
    dose = rng.integers(0, 5, (300, 1))
    model = Regressor().fit(dose, dose[:, 0] % 2 + 0.2 * rng.normal(size=300))
    assert_allclose(model.predict(np.arange(5)[:, None]), [0, 1, 0, 1, 0], atol=0.1)


@parametrize_regressors
def test_fit_without_intercept_recovers_signal_under_offset(Regressor):
    X, Y = generate_data(150)
    model = Regressor(fit_intercept=False).fit(X, Y + 100)
    assert not model.function_.intercept.any()
    assert (compute_rmse(model.predict(0.9 * QUERIES) - 100, compute_signal(0.9 * QUERIES)) < 0.1).all()


@parametrize_regressors
def test_fit_handles_outputs_that_depend_on_different_inputs(Regressor):
    X, queries = np.random.default_rng(0).uniform(size=(2, 150, 3))
    noise = 0.05 * np.random.default_rng(1).normal(size=X.shape)
    assert Regressor().fit(X, np.sin(20 * X) + noise).score(queries, np.sin(20 * queries)) > 0.95


def test_rkbs_on_long_series_exceeds_default_budget_and_imputes_missing_values(monkeypatch):
    monkeypatch.setattr(sparse, "MAX_DEFAULT_CENTERS", 100)
    monkeypatch.setattr(sparse, "MAX_SMOOTH_SERIES_LENGTH", 10)
    t = np.arange(1500.0)[:, None]
    Y = np.sin(t / 4 + 3 * np.sin(t / 30)) * [1, 2] + 0.02 * np.random.default_rng(0).normal(size=(1500, 2))
    model = RKBSRegressor().fit(t, np.where((t // 30 % 10 == 7) * [False, True], np.nan, Y))
    assert 100 < len(model.function_.centers) <= 750
    assert (compute_rmse(model.predict(t), Y) < 0.2).all()


@parametrize_regressors
@pytest.mark.parametrize("alpha", [None, 0.01])
def test_fit_on_constant_inputs_predicts_mean(Regressor, alpha):
    Y = generate_data(30)[1]
    assert_allclose(Regressor(alpha=alpha).fit(np.ones((30, 2)), Y).predict(QUERIES[:1])[0], Y.mean(axis=0))


def test_rkhs_std_is_equal_for_selected_and_given_alpha():
    X, Y = generate_data(60)
    Y = Y * [1e3, 1e-2]
    chosen = RKHSRegressor(rk.Matern(1.5)).fit(X, Y)
    given = RKHSRegressor(rk.Matern(1.5), chosen.alpha_).fit(X, Y)
    assert_allclose(chosen.predict(QUERIES, return_std=True)[1], given.predict(QUERIES, return_std=True)[1], rtol=1e-6)
