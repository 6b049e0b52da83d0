"""Fast multipole products and exact ridge fits on scattered points, beside one direct product."""

import tracemalloc

import numpy as np
import pytest

import rkspaces as rk
from rkspaces.kernels.multipole import accelerate_kernel
from rkspaces.multipole.planner import ProductSettings

KERNEL = rk.Matern(1.5, 0.1)
NOISE = 0.1
DIRECT = "one direct product"
DIRECT_ROW_COUNT = 2048
"""The direct product is timed on this many target rows, and scaled to all of them."""

implementations = pytest.mark.parametrize("implementation", ["rkspaces", DIRECT])


def generate_data(row_count, dimension, layout="uniform"):
    """Return points, and three waves of unit variance with noise."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(row_count, dimension))
    if layout == "clustered":
        labels = rng.integers(40, size=row_count)
        X = X[labels] + np.logspace(-3.5, -1, 40)[labels, None] * rng.normal(size=X.shape)
    return X, 2**0.5 * np.sin(X @ rng.normal(0, 8, (dimension, 3))) + NOISE * rng.normal(size=(row_count, 3))


def time_direct_product(run_benchmark, title, X, values, target):
    def multiply_rows():
        return KERNEL.apply_gram(X[:DIRECT_ROW_COUNT], X, values)

    time_scale = len(X) / DIRECT_ROW_COUNT
    result = run_benchmark(title, DIRECT, multiply_rows, target=target, rounds=1, warmup=0, time_scale=time_scale)
    assert np.isfinite(result).all()


@implementations
@pytest.mark.parametrize(
    ("dimension", "layout", "tolerance", "target"),
    [
        (2, "uniform", 1e-9, 400),
        (2, "clustered", 1e-9, 200),
        pytest.param(3, "uniform", 1e-6, 100, marks=pytest.mark.slow),
    ],
)
def test_product(run_benchmark, implementation, dimension, layout, tolerance, target):
    """The time includes building the tree and the translation matrices."""
    X = generate_data(1_000_000, dimension, layout)[0]
    values = np.random.default_rng(1).normal(size=(len(X), 3))
    title = f"Product, 1,000,000 x {dimension}, {layout}, tolerance {tolerance:g}"
    if implementation == DIRECT:
        time_direct_product(run_benchmark, title, X, values, target)
        return

    def multiply_all_rows():
        return accelerate_kernel(KERNEL, ProductSettings(tolerance, 3)).apply_gram(X, X, values)

    actual = run_benchmark(title, implementation, multiply_all_rows, target=target, rounds=1, warmup=0)
    expected = KERNEL.apply_gram(X[:256], X, values)
    run_benchmark.notes["relative error"] = np.linalg.norm(actual[:256] - expected) / np.linalg.norm(expected)
    assert run_benchmark.notes["relative error"] <= tolerance


@implementations
@pytest.mark.parametrize("row_count", [100_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_exact_ridge(run_benchmark, implementation, row_count):
    X, Y = generate_data(row_count, 2)
    title = f"Exact ridge, {row_count:,} x 2, T = 3"
    target = 15 if row_count == 1_000_000 else None
    if implementation == DIRECT:
        time_direct_product(run_benchmark, title, X, Y, target)
        return

    def fit_with_memory_trace():
        tracemalloc.start()
        f = rk.RKHS(KERNEL).fit(X, Y, NOISE**2 / row_count)
        run_benchmark.notes["MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        return f

    f = run_benchmark(title, implementation, fit_with_memory_trace, target=target, rounds=1, warmup=0)
    residual = Y[:256] - KERNEL.apply_gram(X[:256], X, f.coef) - NOISE**2 * f.coef[:256]
    run_benchmark.notes.update(iterations=f.report.iterations, gap=f.report.gap, residual=abs(residual).max())
    assert run_benchmark.notes["residual"] < 1e-9
    assert run_benchmark.notes["MB"] < 6000
