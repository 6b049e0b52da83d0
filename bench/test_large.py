"""Fits that store no Gram matrix: exact ones from tiles, and those on given centers."""

import tracemalloc

import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import rkspaces as rk


def trace_memory(run_benchmark, call):
    """Wrap `call` so that it records its peak memory. Every implementation has the same tracing overhead."""

    def run_with_memory_trace():
        tracemalloc.start()
        result = call()
        run_benchmark.notes["MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        return result

    return run_with_memory_trace


def measure_time_and_memory(run_benchmark, title, call):
    """Trace one run and time another, since tracing slows a loop over small tiles."""
    trace_memory(run_benchmark, call)()
    return run_benchmark(title, "rkspaces", call, rounds=1, warmup=0)


def generate_smooth_data(n, seed):
    """Return five inputs, and four outputs without and with noise."""
    rng = np.random.default_rng(seed)
    directions = np.random.default_rng(0).normal(size=(5, 4))
    X = rng.uniform(size=(n, 5))
    truth = np.sin(3 * X @ directions)
    return X, truth, truth + 0.1 * rng.normal(size=truth.shape)


@pytest.mark.parametrize("implementation", ["rkspaces", "scikit-learn"])
@pytest.mark.parametrize("n", [60_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_ridge_on_centers(run_benchmark, implementation, n):
    """Both take the centers that `Nystroem` draws, so they solve one problem and must have one error."""
    X, _, Y = generate_smooth_data(n, 1)
    queries, truth, _ = generate_smooth_data(5000, 2)
    reg = 1e-6
    centers = X[np.random.RandomState(0).permutation(n)[:2000]]
    peer = make_pipeline(Nystroem(gamma=2.0, n_components=2000, random_state=0), Ridge(reg * n))
    calls = {
        "rkspaces": lambda: rk.RKHS(rk.Gaussian(0.5)).fit(X, Y, reg, centers=centers, intercept=True),
        "scikit-learn": lambda: peer.fit(X, Y).predict,
    }
    title = f"Ridge on 2,000 centers, n = {n:,}, d = 5, T = 4"
    predict = run_benchmark(
        title, implementation, trace_memory(run_benchmark, calls[implementation]), target=2.5, rounds=1, warmup=0
    )
    run_benchmark.notes["RMSE"] = error = float(np.sqrt(np.mean((predict(queries) - truth) ** 2)))
    assert error < 0.05
    if implementation == "rkspaces":
        assert run_benchmark.notes["MB"] < 400
    else:
        assert np.abs(calls["rkspaces"]()(queries) - predict(queries)).max() < 1e-6


def test_exact_ridge_on_all_the_magnetic_data(run_benchmark, load_columns):
    X, Y = load_columns("indoor_magnetic", "x_", "y_")
    reg = 1e-6
    f = measure_time_and_memory(
        run_benchmark,
        "Exact ridge, all of indoor_magnetic (Gram matrix: 6,000 MB)",
        lambda: rk.RKHS(rk.Matern(1.5, 0.5)).fit(X, Y, reg, intercept=True),
    )
    run_benchmark.notes["steps"] = f.report.iterations
    assert np.abs(Y - f(X) - reg * len(X) * f.coef).max() < 1e-7
    assert run_benchmark.notes["MB"] < 1000


def test_sparse_fit_on_all_the_magnetic_data(run_benchmark, load_columns):
    X, Y = load_columns("indoor_magnetic", "x_", "y_")
    space = rk.RKBS(rk.Matern(1.5, 0.5))
    reg = space.reg_max(X, Y, intercept=True) / 1000
    f = measure_time_and_memory(
        run_benchmark,
        "Sparse fit, all of indoor_magnetic (Gram matrix: 6,000 MB)",
        lambda: space.fit(X, Y, reg, intercept=True),
    )
    run_benchmark.notes.update(centers=len(f.centers), gap=f.report.gap)
    assert f.report.gap <= 1e-6
    assert run_benchmark.notes["MB"] < 1000


@pytest.mark.parametrize("space", [rk.RKHS, rk.RKBS])
@pytest.mark.parametrize("n", [200_000, 2_000_000])
def test_streaming_from_files(run_benchmark, space, n, tmp_path):
    X, _, Y = generate_smooth_data(n, 1)
    for name, values in ("X", X), ("Y", Y):
        np.save(tmp_path / name, values.astype(np.float32))
    mapped = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "XY"]
    call = trace_memory(
        run_benchmark, lambda: space(rk.Gaussian(0.5)).fit(*mapped, 1e-4, centers=X[:400], intercept=True)
    )
    f = run_benchmark(f"{space.__name__} on 400 centers from files, n = {n:,}", "rkspaces", call, rounds=1, warmup=0)
    assert f.report.gap <= 1e-6
    assert run_benchmark.notes["MB"] < 50
