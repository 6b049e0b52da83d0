"""Posterior standard deviations, covariances, likelihoods and samples, beside scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

import rkspaces as rk

NOISE = 0.1
KERNELS = {"Matern": (rk.Matern(1.5, 0.3), Matern(0.3, nu=1.5)), "Gaussian": (rk.Gaussian(0.3), RBF(0.3))}
for_each_implementation = pytest.mark.parametrize("implementation", ["rkspaces", "GaussianProcessRegressor"])


def build_data(row_count, query_count, dimension=2):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, dimension))
    return X, np.sin(5 * X.sum(axis=1)) + NOISE * rng.normal(size=row_count), rng.random((query_count, dimension))


def fit_models(kernel_name, X, y):
    kernel, peer_kernel = KERNELS[kernel_name]
    peer = GaussianProcessRegressor(peer_kernel, alpha=NOISE**2, optimizer=None).fit(X, y)
    return rk.RKHS(kernel).fit(X, y, noise=NOISE), peer


def compute_whitened_variance(errors, covariance, direction_count=100):
    """Return the mean square of the (k, m) `errors` along leading eigenvectors, which is 1 for this `covariance`."""
    values, vectors = np.linalg.eigh(covariance)
    leading = slice(-min(direction_count, np.count_nonzero(values > 1e-9 * values[-1])), None)
    return np.mean((errors @ vectors[:, leading]) ** 2 / values[leading])


@for_each_implementation
@pytest.mark.parametrize("row_count", [50, 2000])
def test_fit_and_posterior(run_benchmark, row_count, implementation):
    X, y, Z = build_data(row_count, 200)
    kernel, peer_kernel = KERNELS["Matern"]

    def compute_posterior():
        f = rk.RKHS(kernel).fit(X, y, noise=NOISE)
        return f(Z), f.std(Z), f.cov(Z), f.log_likelihood

    def compute_peer_posterior():
        peer = GaussianProcessRegressor(peer_kernel, alpha=NOISE**2, optimizer=None).fit(X, y)
        covariance = peer.predict(Z, return_cov=True)[1]
        return *peer.predict(Z, return_std=True), covariance, peer.log_marginal_likelihood_value_

    call = compute_posterior if implementation == "rkspaces" else compute_peer_posterior
    results = run_benchmark(f"fit, mean, std, cov and log-likelihood, n = {row_count:,}", implementation, call)
    errors = [np.max(abs(a - b)) / np.max(abs(b)) for a, b in zip(results, compute_peer_posterior())]
    run_benchmark.notes["relative error"] = f"{max(errors):.0e}"
    assert max(errors) < 1e-8


@for_each_implementation
@pytest.mark.parametrize("kernel_name", KERNELS)
@pytest.mark.parametrize(("row_count", "query_count"), [(30, 50), (1000, 3000)])
def test_samples(run_benchmark, row_count, query_count, kernel_name, implementation):
    X, y, Z = build_data(row_count, query_count)
    f, peer = fit_models(kernel_name, X, y)
    calls = {
        "rkspaces": lambda: f.draw_samples(Z, 100, rng=0),
        "GaussianProcessRegressor": lambda: peer.sample_y(Z, 100).T,
    }
    is_large = query_count > 1000
    title = f"100 samples at {query_count:,} points, n = {row_count:,}, {kernel_name}"
    options = {"target": 5, "rounds": 1, "warmup": 0} if is_large else {}
    samples = run_benchmark(title, implementation, calls[implementation], **options)
    mean, covariance = peer.predict(Z[:500], return_cov=True)
    variance = compute_whitened_variance(samples[:, :500] - mean, covariance)
    run_benchmark.notes["whitened variance"] = f"{variance:.3f}"
    assert variance == pytest.approx(1, abs=0.1)


def check_large_samples(run_benchmark, title, f, Z):
    """Time 10 samples, record their peak memory, and compare them with the covariance at 400 of the points."""
    tracemalloc.start()
    samples = run_benchmark(title, "rkspaces", lambda: f.draw_samples(Z, 10, rng=0), rounds=1, warmup=0)
    run_benchmark.notes["peak MB"] = round(tracemalloc.get_traced_memory()[1] / 1e6)
    tracemalloc.stop()
    variance = compute_whitened_variance(samples[:, :400] - f(Z[:400]), f.cov(Z[:400]), 400)
    run_benchmark.notes["whitened variance"] = f"{variance:.3f}"
    assert_allclose(variance, 1, atol=0.1)


@pytest.mark.parametrize("query_count", [10_000, 100_000, 1_000_000])
def test_series_samples(run_benchmark, query_count):
    x, y, z = build_data(query_count // 10, query_count, dimension=1)
    f = rk.RKHS(rk.Matern(1.5, 100 / query_count)).fit(x, y, noise=NOISE, intercept=True)
    check_large_samples(run_benchmark, f"10 samples at {query_count:,} points of a series", f, z)


@pytest.mark.parametrize("kernel", [rk.Matern(1.5, 0.1), rk.Gaussian(0.03)], ids=["Matern", "Gaussian"])
@pytest.mark.parametrize("query_count", [100_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_scattered_samples(run_benchmark, query_count, kernel):
    X, y, Z = build_data(query_count // 10, query_count)
    f = rk.RKHS(kernel).fit(X, y, noise=NOISE, intercept=True, neighbors=64)
    title = f"10 samples at {query_count:,} scattered points, neighbors=64, {type(kernel).__name__}"
    check_large_samples(run_benchmark, title, f, Z)
