"""The growth of time and memory with the number of rows, outputs or terms: each call at a small and a large size."""

import operator
import tracemalloc
from functools import partial, reduce

import numpy as np
import pytest

import rkspaces as rk

MATERN = rk.Matern(2.5, 0.5)
REG = 1e-3
MEMORY_LIMIT = 50e6


def generate_data(row_count, dimension, output_count, missing_fraction=0.0, point_count=None):
    rng = np.random.default_rng(0)
    X = rng.random((point_count or row_count, dimension))
    if point_count:
        X = X[rng.integers(point_count, size=row_count)]
    Y = np.sin(3 * X @ rng.normal(size=(dimension, output_count))) + 0.1 * rng.normal(size=(row_count, output_count))
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    return X, Y


def build_grouped_fit(row_count):
    groups = np.random.default_rng(0).permutation(row_count) // 2
    return partial(rk.RKHS(MATERN).fit, *generate_data(row_count, 1, 2), groups=groups)


def build_replicated_fit(row_count):
    return partial(rk.RKHS(MATERN).fit, *generate_data(row_count, 2, 2, point_count=10))


def build_replicated_learn(row_count):
    return partial(rk.RKHS(MATERN).learn, *generate_data(row_count, 2, 2, point_count=50))


def build_coupled_fit(row_count, dimension, output_count):
    matrix = np.cov(np.random.default_rng(0).normal(size=(output_count, 3 * output_count)))
    return partial(rk.RKHS(MATERN * matrix).fit, *generate_data(row_count, dimension, output_count, 0.1), REG)


def build_restricted_fit(output_count):
    return partial(rk.RKHS(MATERN).fit, *generate_data(100, 2, output_count), REG, centers=20)


def build_function_sum(function_count):
    arrays = np.random.default_rng(0).random((function_count, 2, 10, 2))
    return partial(reduce, operator.add, [rk.RKHS(MATERN).function(centers, coef) for centers, coef in arrays])


def build_polynomial_product_fit(dimension):
    return partial(rk.RKHS(rk.Polynomial(2) * rk.Polynomial(2)).fit, *generate_data(100, dimension, 1), REG)


def build_gradient_fit(dimension):
    X, Y = generate_data(30, dimension, 1)
    return partial(rk.RKHS(rk.Gaussian(5.0)).fit, X, Y, REG, gradients=np.cos(X))


def build_kernel_sum(term_count):
    return partial(reduce, operator.add, [rk.Gaussian(1.0 + index) for index in range(term_count)])


CASES = {
    "fit(groups=), d = 1, n": (build_grouped_fit, 1000, 10_000),
    "fit with reg chosen, 10 distinct points, n": (build_replicated_fit, 1000, 10_000),
    "learn, 50 distinct points, n": (build_replicated_learn, 500, 5000),
    "k * A with 10% NaN, n = 300, d = 2, T": (partial(build_coupled_fit, 300, 2), 5, 50),
    "k * A with 10% NaN, n = 100, d = 1, T": (partial(build_coupled_fit, 100, 1), 20, 200),
    "fit(centers=20), T": (build_restricted_fit, 200, 2000, 5000),
    "f + g + ..., functions": (build_function_sum, 100, 1000),
    "Polynomial(2) * Polynomial(2), d": (build_polynomial_product_fit, 2, 20),
    "fit(gradients=), n = 30, d": (build_gradient_fit, 20, 200),
    "k1 + k2 + ..., terms": (build_kernel_sum, 100, 1000),
}
"""For each title, the function from a size to the timed call, and the sizes."""


@pytest.mark.parametrize(("title", "size"), [(title, size) for title, (_, *sizes) in CASES.items() for size in sizes])
def test_growth(run_benchmark, title, size):
    call = CASES[title][0](size)
    with rk.limits(memory=MEMORY_LIMIT):
        run_benchmark(f"{title} = {size:,}", "rkspaces", call, rounds=2, warmup=0)
        tracemalloc.start()
        try:
            call()
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    run_benchmark.notes["peak MB"] = peak_bytes / 1e6
    assert peak_bytes < MEMORY_LIMIT
