import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from support.likelihood_cases import CASES, MATERN, SERIES_KERNEL, A, compute_dense_likelihood, sample_process

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood import search as likelihood_search
from rkspaces.solvers.likelihood.learn import learn_hyperparameters


@pytest.mark.parametrize("name", CASES)
def test_learn_finds_local_maximum_above_true_parameters(name):
    kernel, d, output_count = CASES[name]
    X, Y = sample_process(kernel, 30 if output_count > 3 else 70, d, output_count)
    Y[:5, -1] = np.nan
    f = rk.RKHS(kernel).learn(X, Y)
    assert f.report.converged
    assert (f.noise.shape, f.kernel.is_real) == ((output_count,), kernel.is_real)
    assert list(f.kernel.parameters) == list((1.0 * kernel).parameters)
    assert_allclose(f.log_likelihood, compute_dense_likelihood(f.kernel, f.noise, X, Y, True), atol=1e-4)
    assert f.log_likelihood > compute_dense_likelihood(kernel, 0.1, X, Y, True)
    for kernel_factor, noise_factor in (1.05, 1), (0.95, 1), (1, 1.05), (1, 0.95):
        assert (
            compute_dense_likelihood(f.kernel * kernel_factor, f.noise * noise_factor, X, Y, True)
            < f.log_likelihood + 1e-3
        )
    assert_allclose(f(X), rk.RKHS(f.kernel).fit(X, Y, noise=f.noise, intercept=True)(X))


def test_learn_matches_scikit_learn():
    gp = pytest.importorskip("sklearn.gaussian_process")
    X, Y = sample_process(MATERN, 120, 2, 1)
    start = gp.kernels.ConstantKernel() * gp.kernels.Matern([1.0, 1.0], nu=2.5) + gp.kernels.WhiteKernel()
    reference = gp.GaussianProcessRegressor(start, alpha=0).fit(X, Y[:, 0])
    f = rk.RKHS(rk.Matern(2.5, [1.0, 1.0])).learn(X, Y[:, 0], intercept=False)
    assert_allclose(f.log_likelihood, reference.log_marginal_likelihood_value_, atol=1e-4)
    learned = f.kernel.parameters
    assert_allclose(
        [learned["amplitude"], *learned["length_scale"], f.noise[0] ** 2], np.exp(reference.kernel_.theta), 0.02
    )
    assert_allclose(f(X / 2), reference.predict(X / 2), atol=1e-3)


def test_learn_matrix_matches_general_optimizer():
    X, Y = sample_process(SERIES_KERNEL * A, 30, 2, 2)

    def compute_loss(v):
        root = np.array([[v[0], 0], [v[1], v[2]]])
        return -compute_dense_likelihood(rk.Matern(1.5, np.exp(v[3])) * (root @ root.T), v[4:], X, Y, False)

    f = rk.RKHS(rk.Matern(1.5) * np.eye(2)).learn(X, Y, intercept=False)
    assert f.log_likelihood > -minimize(compute_loss, [1, 0.5, 1, -1, 0.1, 0.1]).fun - 1e-3


@pytest.mark.parametrize("d", [1, 2])
def test_learn_is_invariant_to_units(d):
    X, Y = sample_process(SERIES_KERNEL * A, 80, d, 2)
    space = rk.RKHS(rk.Matern(1.5, np.ones(d)) * np.eye(2))
    input_scales = [1e6, 1e-3][:d]
    output_scales = np.array([1e5, 1e-4])
    f = space.learn(X, Y)
    raw_X = X * input_scales + [1.7e9, 0][:d]
    raw = space.learn(raw_X, np.add(Y, [1000, -50]) * output_scales)
    assert_allclose(raw(raw_X) / output_scales - [1000, -50], f(X), atol=2e-3)
    assert_allclose(raw.noise / output_scales, f.noise, rtol=0.02)


def test_learn_scalar_kernel_fits_outputs_of_different_scales():
    X = np.random.default_rng(0).uniform(size=(120, 2))
    Y = np.column_stack([1e5 * np.sin(3 * X[:, 0] + X[:, 1]), 1e-4 * np.cos(2 * X[:, 0] * X[:, 1])])
    for order in [0, 1], [1, 0]:
        f = rk.RKHS(rk.Matern(2.5)).learn(X[:90], Y[:90, order])
        assert ((f(X[90:]) - Y[90:, order]).std(axis=0) < 0.01 * Y[:, order].std(axis=0)).all()


def test_learn_nearly_interpolates_noise_free_data():
    X = np.random.default_rng(0).uniform(size=(200, 2))
    y = np.sin(4 * X[:, 0]) * X[:, 1]
    f = rk.RKHS(rk.Gaussian([1.0, 1.0])).learn(X[:150], y[:150])
    assert (f(X[150:]) - y[150:]).std() < 1e-4


@pytest.mark.parametrize("kernel", [rk.Gaussian(), rk.Gaussian() * np.eye(2), rk.Matern(1.5) * np.eye(2)])
def test_learn_ignores_constant_output(kernel):
    X, Y = sample_process(SERIES_KERNEL, 60, 1, 1)
    f = rk.RKHS(kernel).learn(X, np.column_stack([Y, np.full(60, 0.1)]))
    assert_allclose(f(X / 2)[:, 1], 0.1)
    assert_allclose(f(X / 2)[:, :1], rk.RKHS(kernel.summands[0].atom).learn(X, Y)(X / 2), atol=5e-3)


@pytest.mark.parametrize(("X", "Y"), [([0.0], [2.0]), ([1.0, 1, 1], [1.0, 2, 3]), (np.arange(9.0), np.full(9, 2.0))])
def test_learn_fits_degenerate_data(X, Y):
    assert_allclose(rk.RKHS(rk.Gaussian()).learn(X, Y)(X), 2, atol=1e-4)


def test_learn_imputes_missing_output_with_calibrated_std():
    X, Y = sample_process(rk.Matern(1.5, 0.03) * np.array([[1, 0.98], [0.98, 1]]), 500, 1, 2, noise=[0.05, 0.1])
    missing_mask = (X[:, 0] * 5) % 1 > 0.7
    f = rk.RKHS(rk.Matern(1.5) * np.eye(2)).learn(X, np.where(missing_mask[:, None] & [False, True], np.nan, Y))
    errors = (f(X) - Y)[missing_mask, 1]
    assert errors.std() < 0.25
    assert 0.7 < (errors / np.hypot(f.std(X)[missing_mask, 1], f.noise[1])).std() < 1.3
    assert_allclose(f.noise, [0.05, 0.1], rtol=0.15)


def test_learn_recovers_phase_lag_of_fourier_terms():
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(0, 30, 200))
    Y = np.column_stack([np.cos(2 * X), 3 * np.cos(2 * X - 1)]) + 0.05 * rng.normal(size=(200, 2))
    f = rk.RKHS(rk.Fourier([2.02, -2.02], [np.eye(2)] * 2)).learn(X, Y)
    learned = f.kernel.parameters
    assert_allclose([learned["term0__frequency"], learned["term1__frequency"]], [2, -2], atol=1e-3)
    assert_allclose(learned["term0__matrix"][1, 0] / learned["term0__matrix"][0, 0], 3 * np.exp(-1j), atol=0.05)
    assert f(X).dtype == float


def test_learn_with_subsets_and_sampled_information_reaches_same_maximum(monkeypatch):
    X, Y = sample_process(MATERN, 520, 2, 1)
    direct = learn_hyperparameters(MATERN, build_problem(X, Y, None, True), start_noise=0.1)
    monkeypatch.setattr(likelihood_search, "MAX_INFORMATION_ENTRY_COUNT", 1000)
    assert_allclose(rk.RKHS(rk.Matern(2.5, [9.0, 9.0])).learn(X, Y).log_likelihood, direct.log_likelihood, atol=1e-3)


def test_learn_finds_fine_scale_signal_missed_by_subsets():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1000, 2))
    y = np.sin(4 * X[:, 0]) + 0.3 * np.sin(38 * X[:, 0]) * np.cos(33 * X[:, 1])
    f = rk.RKHS(rk.Gaussian() + rk.Gaussian()).learn(X[:800], y[:800] + 0.1 * rng.normal(size=800))
    assert (f(X[800:]) - y[800:]).std() < 0.11


def test_learn_detects_noise_despite_duplicate_rows():
    X, Y = sample_process(MATERN, 60, 2, 1)
    without_duplicates = rk.RKHS(MATERN).learn(X, Y)
    X = np.vstack([X, X + 1e-9, X[:20]])
    Y = np.vstack([Y, Y, Y[:20]])
    f = rk.RKHS(MATERN).learn(X, Y)
    assert_allclose(f.noise, without_duplicates.noise, rtol=1e-3)
    assert_allclose(f.log_likelihood, compute_dense_likelihood(f.kernel, f.noise, X, Y, True))


def test_learn_reactivates_noise_started_near_zero():
    problem = build_problem(*sample_process(SERIES_KERNEL, 30, 2, 1, noise=0.3), None, True)
    learned = learn_hyperparameters(SERIES_KERNEL, problem, start_noise=1e-7)
    best = learn_hyperparameters(SERIES_KERNEL, problem)
    assert_allclose(learned.log_likelihood, best.log_likelihood, atol=1e-3)


def test_learn_ignores_outlier_of_tiny_weight_in_any_weight_unit():
    X, Y = sample_process(MATERN * A, 40, 2, 2)
    weights = np.tile([1e-9, 1e6], (40, 1))
    Y_outlier = Y.copy()
    space = rk.RKHS(MATERN * np.eye(2))
    weights[3, 0] = 1e-23
    Y_outlier[3, 0] = 1e6
    Y[3, 0] = np.nan
    assert_allclose(space.learn(X, Y_outlier, weights=weights)(X), space.learn(X, Y)(X), atol=0.03)


@pytest.mark.parametrize("kernel", [rk.Matern(2.5, np.ones(2)) * np.eye(2), rk.Matern(1.5, np.ones(2))])
def test_learn_raises_noise_floor_until_fit_is_accurate(kernel):
    X = np.random.default_rng(0).uniform(size=(300, 2))
    Y = np.column_stack([X @ [1, 2] + 0.05 * abs(X[:, 0] - 0.5) ** 2.5, X[:, 1] + 0.02 * abs(X[:, 0] - 0.3)])
    assert_allclose(rk.RKHS(kernel).learn(X, Y)(X), Y, atol=2e-3)


def test_learn_respects_fixed_bounds_and_known_noise():
    X, Y = sample_process(MATERN * A, 50, 2, 2)
    space = rk.RKHS(rk.Gaussian(0.7) * A + 0.3 * rk.Exponential(2.0))
    learned = space.learn(X, Y, fixed=["length_scale", "term0__matrix"]).kernel.parameters
    assert (learned["term0__length_scale"], learned["term1__length_scale"]) == (0.7, 2.0)
    assert_array_equal(learned["term0__matrix"], A)
    assert learned["term1__amplitude"] != 0.3
    bounds = {"length_scale": (5, None), "term0__length_scale": (0.01, 0.05), "noise": (0.5, [1, 2]), "matrix": (3, 4)}
    f = space.learn(X, Y, bounds=bounds)
    learned = f.kernel.parameters
    assert 0.01 <= learned["term0__length_scale"] <= 0.05 < 5 <= learned["term1__length_scale"]
    assert_allclose([*learned["term0__matrix"].diagonal(), *f.noise], [3, 3, 0.5, 0.5])
    for noise in np.array([0.1, 0.2]), np.random.default_rng(0).uniform(0.1, 0.2, Y.shape):
        f = space.learn(X, Y, noise=noise, fixed="term1")
        assert_array_equal(f.noise, noise)
        assert f.kernel.parameters["term1__amplitude"] == 0.3
        assert_allclose(f.log_likelihood, compute_dense_likelihood(f.kernel, noise, X, Y, True))
    f = space.learn(X, Y, noise=0.1, fixed=["term0", "term1"])
    assert f.kernel == space.kernel
    assert_allclose(f.log_likelihood, compute_dense_likelihood(space.kernel, 0.1, X, Y, True))
    assert np.ptp(space.learn(X, Y, tied_noise=True).noise) == 0


def test_learn_restarts_never_lower_likelihood_and_max_iter_warns(tmp_path):
    X, Y = sample_process(rk.Periodic(0.3), 40, 1, 1)
    space = rk.RKHS(rk.Periodic(0.45))
    f = space.learn(X, Y, restarts=4)
    assert f.log_likelihood >= space.learn(X, Y).log_likelihood
    f.save(tmp_path / "f")
    assert_allclose(rk.load(tmp_path / "f").std(X), f.std(X), rtol=1e-6)
    with pytest.warns(rk.ConvergenceWarning, match="max_iter"):
        assert not space.learn(X, Y, max_iter=1).report.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": ["scale"]}, "'scale'.*length_scale"),
        ({"fixed": "noise"}, "noise="),
        ({"noise": 0.1, "bounds": {"noise": (1, 2)}}, "noise="),
        ({"bounds": {"length_scale": (2, 1)}}, "low <= high"),
        ({"bounds": {"length_scale": (-1, 1)}}, "0 <= low"),
        ({"bounds": {"length_scale": 1}}, r"\(low, high\)"),
        ({"bounds": [(1, 2)]}, "must map"),
        ({"restarts": -1}, "restarts"),
        ({"noise": 0.0}, "positive"),
    ],
)
def test_learn_refuses_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        rk.RKHS(MATERN).learn(*sample_process(MATERN, 9, 2, 1), **options)


def test_learn_refuses_problem_above_memory_limit():
    X = np.random.default_rng(0).uniform(size=(200_000, 2))
    with rk.limits(memory=1e9), pytest.raises(MemoryError, match="subset"):
        rk.RKHS(MATERN).learn(X, X[:, 0])


@pytest.mark.parametrize("scale", [1e-130, 1e-100, 1e100, 1e130])
@pytest.mark.parametrize("matrix", [1.0, np.eye(2)], ids=["scalar", "matrix"])
@pytest.mark.parametrize("d", [1, 2])
def test_learn_is_equivariant_to_extreme_target_scales(d, matrix, scale):
    X, Y = sample_process(SERIES_KERNEL * A, 70, d, 2)
    Y[:5, 0] = np.nan
    space = rk.RKHS(rk.Matern(2.5) * matrix)
    expected = space.learn(X, Y)
    actual = space.learn(X, scale * Y)
    assert_allclose(actual(X) / scale, expected(X), atol=1e-6)
    assert_allclose(actual.std(X[:5]) / scale, expected.std(X[:5]), rtol=1e-6)
    assert_allclose(actual.noise / scale, expected.noise, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_learn_refuses_targets_whose_variance_is_not_representable(scale):
    X, Y = sample_process(MATERN, 20, 2, 2)
    with pytest.raises(ValueError, match=r"column 'b' of Y has the scale .* rescale Y"):
        rk.RKHS(MATERN).learn(X, pd.DataFrame(Y * [1, scale], columns=["a", "b"]))


@pytest.mark.parametrize("hour", [datetime.timedelta(hours=1), pd.Timedelta("1h"), np.timedelta64(60, "m")])
def test_learn_reads_duration_bounds_as_seconds(hour):
    times = pd.date_range("2024-03-01", periods=60, freq="h")
    y = np.sin(np.arange(60) / 20)
    space = rk.RKHS(rk.Matern(2.5, 3600.0))
    for bounds in (hour, 2 * hour), (None, 2 * hour), (3600, 2 * hour):
        f = space.learn(times, y, bounds={"length_scale": bounds})
        assert f.kernel.parameters["length_scale"] == pytest.approx(7200)


@pytest.mark.parametrize(
    ("name", "bound"), [("frequency", datetime.timedelta(hours=1)), ("length_scale", np.datetime64("2024-03-01"))]
)
def test_learn_refuses_times_that_are_not_lengths_as_bounds(name, bound):
    X, Y = sample_process(SERIES_KERNEL, 20, 1, 1)
    with pytest.raises(ValueError, match=f"bounds.'{name}'.* duration"):
        rk.RKHS(SERIES_KERNEL * rk.Fourier([3.0], [1.0])).learn(X, Y, bounds={name: (None, bound)})


def test_learn_matches_per_output_bounds_by_name():
    X, Y = sample_process(MATERN * A, 40, 2, 2)
    diagonal = {"b": 30, "a": 20}
    bounds = {"noise": (pd.Series({"b": 0.7, "a": 0.5}), None), "matrix": (diagonal, diagonal)}
    f = rk.RKHS(MATERN * A).learn(X, pd.DataFrame(Y, columns=["a", "b"]), bounds=bounds)
    assert_allclose(f.noise, [0.5, 0.7])
    assert_allclose(f.kernel.parameters["matrix"].diagonal(), [20, 30])
