"""Sparse fits on many rows beside one direct product, and the growth of their cost with the rows and outputs.

To compare with a release, run this file by `bench/compare.py`.
"""

import time
import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import MultiTaskLasso

import rkspaces as rk

DIRECT = "one direct product"
DIRECT_ROW_COUNT = 2048
"""The direct product is timed on this many target rows, and scaled to all of them."""

LENGTH_SCALES = {2: 0.3, 6: 1.0}
MAX_GROWTH = 15
"""The largest accepted ratio of the times for ten times the rows or outputs."""


def generate_data(row_count, dimension, output_count=3):
    """Return uniform points, and waves with noise of a tenth of their standard deviation."""
    rng = np.random.default_rng(0)
    frequencies = rng.normal(size=(dimension, output_count)) * 3 / np.sqrt(dimension)
    X = rng.uniform(-1, 1, (row_count, dimension))
    signal = np.sin(X @ frequencies)
    return X, signal + 0.1 * signal.std() * rng.normal(size=signal.shape)


@pytest.fixture(scope="module")
def fit_seconds():
    """The CPU time of each finished fit in two inputs, by its number of rows."""
    return {}


@pytest.mark.parametrize("implementation", ["rkspaces", DIRECT])
@pytest.mark.parametrize(
    ("row_count", "dimension"),
    [(100_000, 2), pytest.param(1_000_000, 2, marks=pytest.mark.slow), pytest.param(50_000, 6, marks=pytest.mark.slow)],
)
def test_sparse_fit(run_benchmark, fit_seconds, implementation, row_count, dimension):
    X, Y = generate_data(row_count, dimension)
    space = rk.RKBS(rk.Matern(1.5, LENGTH_SCALES[dimension]))
    title = f"Sparse fit at reg_max / 1,000, {row_count:,} x {dimension}, T = 3"
    options = {"target": 15 if row_count == 1_000_000 else None, "rounds": 1, "warmup": 0}
    if implementation == DIRECT:
        multiply_rows = space.kernel.apply_gram
        time_scale = row_count / DIRECT_ROW_COUNT
        run_benchmark(
            title, DIRECT, lambda: multiply_rows(X[:DIRECT_ROW_COUNT], X, Y), time_scale=time_scale, **options
        )
        return

    reg = space.reg_max(X, Y) / 1000
    tracemalloc.start()
    start = time.process_time()
    f = run_benchmark(title, implementation, lambda: space.fit(X, Y, reg), **options)
    fit_seconds[row_count] = time.process_time() - start
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    run_benchmark.notes.update(MB=megabytes, centers=len(f.centers), rounds=f.report.iterations, gap=f.report.gap)
    assert f.report.gap <= 1e-6
    assert megabytes < 4000
    if row_count // 10 in fit_seconds:
        run_benchmark.notes["growth"] = fit_seconds[row_count] / fit_seconds[row_count // 10]
        assert run_benchmark.notes["growth"] <= MAX_GROWTH


@pytest.mark.parametrize("implementation", ["rkspaces", "MultiTaskLasso"])
def test_tall_group_lasso(run_benchmark, implementation):
    rng = np.random.default_rng(0)
    D = rng.normal(size=(10_000, 200))
    Y = D[:, :10] @ rng.normal(size=(10, 3)) + generate_data(len(D), 4)[1]
    peer = MultiTaskLasso(0.1, fit_intercept=False, tol=1e-11, max_iter=10**6)
    calls = {
        "rkspaces": lambda: rk.group_lasso(D, Y, 0.1, tol=1e-10).coef,
        "MultiTaskLasso": lambda: peer.fit(D, Y).coef_.T,
    }
    coef = run_benchmark("Group lasso, 10,000 x 200", implementation, calls[implementation], target=1.5, rounds=20)
    assert abs(coef - calls["MultiTaskLasso"]()).max() < 1e-6


def build_growth_case(name, factor):
    """Return the space, the data and the keywords of a case whose rows or outputs are multiplied by `factor`."""
    kernel = rk.Matern(2.5, 0.5)
    match name:
        case "k * A with missing values":
            X, Y = generate_data(300, 2, 20 * factor)
            rng = np.random.default_rng(1)
            Y[rng.random(Y.shape) < 0.1] = np.nan
            root = rng.normal(size=(Y.shape[1], 2 * Y.shape[1]))
            return rk.RKBS(kernel * (root @ root.T / len(root))), (X, Y), {}
        case "p = 1":
            return rk.RKBS(kernel, 1), generate_data(100, 2, 200 * factor), {}
        case "norm loss":
            return rk.RKBS(kernel), generate_data(100, 2, 20 * factor), {"loss": "norm"}
    X, Y = generate_data(5000 * factor, 2)
    return rk.RKBS(kernel), (X, Y), {"loss": rk.NormLoss(1), "centers": X[:100]}


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("name", ["k * A with missing values", "p = 1", "norm loss", "absolute loss"])
def test_growth(run_benchmark, name, factor):
    space, (X, Y), keywords = build_growth_case(name, factor)
    reg = space.reg_max(X, Y, **keywords) / 100
    title = f"Sparse fit, {name}, n = {len(X):,}, T = {Y.shape[1]:,}"
    f = run_benchmark(title, "rkspaces", lambda: space.fit(X, Y, reg, **keywords), rounds=1, warmup=0)
    assert f.report.converged
