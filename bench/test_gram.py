"""Gram assembly and prediction."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import rkspaces as rk

implementations = pytest.mark.parametrize("implementation", ["rkspaces", "scikit-learn"])


def draw_points(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


@implementations
@pytest.mark.parametrize(("d", "target"), [(3, 4), (20, 2.5), (200, 1.5)])
def test_gaussian_gram(run_benchmark, implementation, d, target):
    X = draw_points(4000, d)
    kernel = rk.Gaussian(d**0.5)
    call = (lambda: kernel(X)) if implementation == "rkspaces" else (lambda: rbf_kernel(X, gamma=0.5 / d))
    gram = run_benchmark(f"Gaussian Gram, n = 4,000, d = {d}", implementation, call, target=target, rounds=5)
    assert_allclose(gram[::97], np.exp(-cdist(X[::97], X, "sqeuclidean") / (2 * d)), atol=1e-12)


@implementations
@pytest.mark.parametrize(("nu", "n", "target"), [(2.5, 4000, 6), (1.2, 1000, None)])
def test_matern_gram(run_benchmark, implementation, nu, n, target):
    X = draw_points(n, 3)
    kernel = rk.Matern(nu) if implementation == "rkspaces" else Matern(nu=nu)
    gram = run_benchmark(
        f"Matern {nu} Gram, n = {n:,}, d = 3", implementation, lambda: kernel(X), target=target, rounds=5
    )
    assert_allclose(gram[::97], Matern(nu=nu)(X[::97], X), atol=1e-12)


@implementations
def test_prediction(run_benchmark, implementation):
    centers = draw_points(4000, 3)
    coef = draw_points(4000, 8, 1)
    queries = draw_points(20000, 3, 2)
    predict = rk.RKHS(rk.Gaussian()).function(centers, coef)
    if implementation != "rkspaces":
        peer = KernelRidge(kernel="rbf", gamma=0.5).fit(centers[:5], coef[:5])
        peer.X_fit_ = centers
        peer.dual_coef_ = coef
        predict = peer.predict
    values = run_benchmark(
        "Predict 20,000 points from 4,000 centers, d = 3, T = 8", implementation, lambda: predict(queries), target=4
    )
    assert_allclose(values[::97], np.exp(-cdist(queries[::97], centers, "sqeuclidean") / 2) @ coef, atol=1e-10)
    tracemalloc.start()
    predict(queries)
    run_benchmark.notes["MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
