"""Learning with outliers, gradients, an unknown period, and hundreds of outputs."""

import numpy as np
import pytest

import rkspaces as rk


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2))


def sample_field(seed, n):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n + 1000, 2))
    values = np.sin(5 * X[:, 0]) * np.cos(3 * X[:, 1])
    return X[:n], values[:n] + 0.1 * rng.normal(size=n), X[n:], values[n:]


@pytest.mark.parametrize(("outlier_fraction", "max_ratio"), [(0, 1.1), (0.05, 1.5)])
@pytest.mark.parametrize("n", [200, 1000])
def test_learn_robust(run_benchmark, n, outlier_fraction, max_ratio):
    X, y, X_test, expected = sample_field(0, n)
    space = rk.RKHS(rk.Matern(2.5, np.ones(2)))
    clean_error = compute_rmse(space.learn(X, y)(X_test), expected)
    rng = np.random.default_rng(1)
    outlier_count = int(outlier_fraction * n)
    y[:outlier_count] += rng.choice([-1, 1], outlier_count) * rng.uniform(2, 10, outlier_count)
    title = f"learn(robust=True), n = {n:,}, {outlier_fraction:.0%} outliers"
    f = run_benchmark(title, "rkspaces", lambda: space.learn(X, y, robust=True), rounds=1, warmup=0)
    run_benchmark.notes["RMSE over that of clean data"] = ratio = compute_rmse(f(X_test), expected) / clean_error
    assert ratio <= max_ratio


def sample_factor_data(n, output_count, rank, missing_fraction):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, 2))
    latent = np.linalg.cholesky(rk.Matern(2.5, 0.2)(X) + 1e-9 * np.eye(n)) @ rng.normal(size=(n, rank))
    expected = latent @ rng.normal(size=(rank, output_count)) / np.sqrt(rank)
    missing_mask = rng.uniform(size=expected.shape) < missing_fraction
    return X, np.where(missing_mask, np.nan, expected + 0.1 * rng.normal(size=expected.shape)), expected


def test_learn_rank(run_benchmark):
    X, Y, expected = sample_factor_data(500, 200, 5, 0.2)
    missing_mask = np.isnan(Y)
    space = rk.RKHS(rk.Matern(2.5) * np.eye(200))
    title = "learn(rank=5), 500 rows, 200 outputs, 20% missing"
    f = run_benchmark(title, "rkspaces", lambda: space.learn(X, Y, rank=5), rounds=1, warmup=0)
    # The independent outputs get the true kernel and noise, which favors them.
    independent = rk.RKHS(rk.Matern(2.5, 0.2) * np.diag(expected.var(axis=0))).fit(X, Y, noise=0.1, intercept=True)
    error, independent_error = (compute_rmse(g(X)[missing_mask], expected[missing_mask]) for g in (f, independent))
    run_benchmark.notes["imputation RMSE"] = error
    run_benchmark.notes["with independent outputs"] = independent_error
    assert error <= 0.5 * independent_error


def test_std_of_loaded_low_rank_model(run_benchmark, tmp_path):
    X, Y, _ = sample_factor_data(500, 200, 5, 0.2)
    loadings = np.random.default_rng(1).normal(size=(200, 5))
    kernel = rk.Matern(2.5, 0.2) * (loadings @ loadings.T) + rk.Matern(2.5, 0.2) * (0.01 * np.eye(200))
    rk.RKHS(kernel).fit(X, Y, noise=0.1, intercept=True).save(tmp_path / "model.rks")
    title = "load, and std at 500 points: rank 5, 500 rows, 200 outputs"
    std = run_benchmark(title, "rkspaces", lambda: rk.load(tmp_path / "model.rks").std(X), rounds=1, warmup=0)
    assert (std > 0).all()


@pytest.mark.parametrize(("output_count", "tied_noise"), [(500, False), (20_000, True)])
def test_learn_scalar_kernel_for_many_outputs(run_benchmark, output_count, tied_noise):
    X, Y, _ = sample_factor_data(100, output_count, 50, 0)
    title = f"learn(tied_noise={tied_noise}), 100 rows, {output_count:,} outputs"
    space = rk.RKHS(rk.Matern(2.5, 0.5))
    f = run_benchmark(title, "rkspaces", lambda: space.learn(X, Y, tied_noise=tied_noise), rounds=1, warmup=0)
    assert np.median(f.noise) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("n", [160, 2000])
def test_learn_unknown_period(run_benchmark, n):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, n / 5, n)
    y = np.sin(2 * np.pi * x / 4.7) + 0.25 * rng.normal(size=n)
    space = rk.RKHS(rk.Periodic(1.0))
    f = run_benchmark(f"learn an unknown period, n = {n:,}", "rkspaces", lambda: space.learn(x, y), rounds=1, warmup=0)
    assert f.kernel.parameters["period"] == pytest.approx(4.7, rel=0.01)


def test_learn_gradients_on_b777(run_benchmark, load_columns):
    X, Y, gradients = load_columns("b777_engine", "x_", "y_", "dy_")
    train, test = np.split(np.random.default_rng(0).permutation(len(X)), [60])
    gradients = gradients.reshape(len(X), 2, 3)[train, 0]
    space = rk.RKHS(rk.Matern(2.5, np.ones(3)))
    title = "b777: learn thrust from 60 values and gradients"
    f = run_benchmark(title, "rkspaces", lambda: space.learn(X[train], Y[train, 0], gradients=gradients), rounds=1)
    without_gradients = space.learn(X[train], Y[train, 0])
    error, value_error = (compute_rmse(g(X[test]), Y[test, 0]) / Y[:, 0].std() for g in (f, without_gradients))
    run_benchmark.notes["relative RMSE"] = error
    run_benchmark.notes["without gradients"] = value_error
    assert error < value_error
