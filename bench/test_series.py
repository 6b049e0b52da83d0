"""Long series in one input: ridge and sparse fits beside celerite2, and the tides."""

import runpy
import tracemalloc
from functools import cache
from pathlib import Path

import celerite2
import numpy as np
import pytest
from celerite2 import terms

import rkspaces as rk

SCALE = 0.3
NOISE = 0.1
KERNEL = rk.Exponential(SCALE)
sizes = pytest.mark.parametrize("n", [100_000, 1_000_000])


@cache
def generate_series(n):
    """Return eight centered noisy sine waves at sorted random points."""
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 1, n))
    Y = np.sin(2 * np.pi * x[:, None] * rng.uniform(1, 4, 8) + rng.uniform(0, 6, 8)) + NOISE * rng.normal(size=(n, 8))
    return x, Y - Y.mean(axis=0)


def factorize_with_celerite(x, term=None):
    process = celerite2.GaussianProcess(term or terms.RealTerm(a=1.0, c=1 / SCALE))
    process.compute(x, diag=np.full(len(x), NOISE**2), check_sorted=False)
    return process


def compute_residual(x, Y, coef):
    """Return the largest residual of the ridge equations on 20 directly computed rows."""
    rows = slice(None, None, len(x) // 20)
    return float(abs(KERNEL(x[rows], x) @ coef + NOISE**2 * coef[rows] - Y[rows]).max())


@sizes
@pytest.mark.parametrize("implementation", ["rkspaces", "celerite2"])
def test_ridge(run_benchmark, implementation, n):
    x, Y = generate_series(n)
    calls = {
        "rkspaces": lambda: rk.RKHS(KERNEL).fit(x, Y, reg=NOISE**2 / n).coef,
        "celerite2": lambda: factorize_with_celerite(x).apply_inverse(Y),
    }
    coef = run_benchmark(
        f"series ridge, exponential, n = {n:,}, T = 8", implementation, calls[implementation], target=2, rounds=9
    )
    run_benchmark.notes["residual"] = compute_residual(x, Y, coef)
    assert run_benchmark.notes["residual"] < 1e-7


@sizes
@pytest.mark.parametrize("implementation", ["rkspaces", "celerite2"])
def test_sparse_fit_beside_one_ridge_solve(run_benchmark, implementation, n):
    x, Y = generate_series(n)
    space = rk.RKBS(KERNEL)
    title = f"series sparse fit at reg_max/1000 beside one ridge solve, n = {n:,}, T = 8"
    if implementation == "celerite2":
        assert (
            compute_residual(
                x,
                Y,
                run_benchmark(title, implementation, lambda: factorize_with_celerite(x).apply_inverse(Y), rounds=9),
            )
            < 1e-7
        )
        return
    reg = space.reg_max(x, Y) / 1000
    f = run_benchmark(title, implementation, lambda: space.fit(x, Y, reg), target=1 / 8, rounds=5)
    tracemalloc.start()
    space.fit(x, Y, reg)
    memory = tracemalloc.get_traced_memory()[1] / (x.nbytes + Y.nbytes)
    tracemalloc.stop()
    errors = Y - f(x)
    dual_scale = min(1, reg / space.reg_max(x, errors))
    gap = 1 - dual_scale * np.vdot(errors, Y - dual_scale * errors / 2) / (
        np.vdot(errors, errors) / 2 + n * reg * f.norm()
    )
    run_benchmark.notes.update({"gap": float(gap), "centers": len(f.centers), "memory / data": memory})
    assert gap < 1e-6
    assert memory < 5


@pytest.mark.parametrize("implementation", ["rkspaces", "celerite2"])
def test_fit_and_predict(run_benchmark, implementation):
    x, Y = generate_series(1_000_000)
    queries = np.linspace(0.01, 0.99, 1_000_000)
    y = np.ascontiguousarray(Y[:, 0])
    kernel = KERNEL * rk.Cosine(20.0)
    term = terms.ComplexTerm(a=1.0, b=0.0, c=1 / SCALE, d=20.0)
    calls = {
        "rkspaces": lambda: rk.RKHS(kernel).fit(x, y, reg=NOISE**2 / len(x))(queries),
        "celerite2": lambda: factorize_with_celerite(x, term).predict(y, queries),
    }
    values = run_benchmark(
        "series fit and prediction, damped cosine, n = m = 1,000,000", implementation, calls[implementation], target=2
    )
    assert abs(values - calls["celerite2"]()).max() < 1e-7


@pytest.mark.parametrize("implementation", ["rkspaces", "celerite2"])
def test_posterior_std(run_benchmark, implementation):
    x, Y = generate_series(100_000)
    queries = np.linspace(0, 1, 200)
    y = np.ascontiguousarray(Y[:, 0])
    calls = {
        "rkspaces": lambda: rk.RKHS(KERNEL).fit(x, y, noise=NOISE).std(queries),
        "celerite2": lambda: np.sqrt(factorize_with_celerite(x).predict(y, queries, return_var=True)[1]),
    }
    sd = run_benchmark("series fit and std at 200 points, n = 100,000", implementation, calls[implementation], target=2)
    np.testing.assert_allclose(sd, calls["celerite2"](), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "kernel"), [("solent_tides", rk.Exponential(3 * 3600.0)), ("acgh_bladder", rk.Step())]
)
def test_sparse_fit_with_many_centers(run_benchmark, load_columns, name, kernel):
    X, Y = load_columns(name, "x_", "y_")
    space = rk.RKBS(kernel)
    reg = space.reg_max(X, Y, intercept=True) / 100
    title = f"series sparse fit of {name} at reg_max/100"
    f = run_benchmark(title, "rkspaces", lambda: space.fit(X, Y, reg, intercept=True))
    run_benchmark.notes.update(gap=f.report.gap, centers=len(f.centers))
    assert f.report.converged


def test_learning_the_tides(run_benchmark, load_columns):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "tides.py")
    X, levels = load_columns("solent_tides", "x_", "y_")
    chimet = example["CHIMET"]
    hours = (X[:, 0] - X[0, 0]) / 3600
    Y_train = levels.copy()
    test_mask = np.isfinite(levels).all(axis=1) & (np.arange(len(levels)) // 72 % 20 == 7)
    Y_train[test_mask, chimet] = np.nan

    def impute_levels():
        return rk.RKHS(example["build_tide_kernel"](4)).learn(hours, Y_train, tol=0.1)(hours[test_mask])[:, chimet]

    imputed = run_benchmark("learn the tides and fill Chimet's outages", "rkspaces", impute_levels, rounds=1, warmup=0)
    run_benchmark.notes["RMSE"] = float(np.sqrt(np.mean((imputed - levels[test_mask, chimet]) ** 2)))
    assert run_benchmark.notes["RMSE"] < 0.04
