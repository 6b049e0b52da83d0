"""Sparse fits for every p and loss, and least-norm interpolation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk

implementations = pytest.mark.parametrize("implementation", ["rkspaces", "cvxpy with Clarabel"])
DELTA = 0.1


def generate_waves(n, d, outputs):
    rng = np.random.default_rng(0)
    if d == 1:
        X = np.sort(rng.uniform(0, 1, (n, 1)), axis=0)
        F = np.sin(2 * np.pi * X * rng.uniform(1, 4, outputs) + rng.uniform(0, 6, outputs))
    else:
        X = rng.uniform(-1, 1, (n, d))
        F = np.sin(X @ rng.normal(size=(d, outputs)) * 2)
    Y = F + 0.1 * rng.normal(size=F.shape)
    return X, Y - Y.mean(axis=0)


@pytest.mark.parametrize("p", [1, 1.5, 3, np.inf])
@pytest.mark.parametrize(
    ("name", "kernel", "shape"),
    [("exponential", rk.Exponential(0.3), (2000, 1, 8)), ("Matern 3/2", rk.Matern(1.5, 0.7), (4000, 3, 5))],
    ids=["exponential", "matern"],
)
def test_any_p(run_benchmark, name, kernel, shape, p):
    X, Y = generate_waves(*shape)
    space = rk.RKBS(kernel, p)
    reg = space.reg_max(X, Y) / 1000
    title = "Sparse fit, p = {:g}, {}, n = {:,}, d = {}, T = {}, reg_max/1000".format(p, name, *shape)
    f = run_benchmark(title, "rkspaces", lambda: space.fit(X, Y, reg))
    run_benchmark.notes.update(centers=len(f.centers), gap=f.report.gap)
    assert f.report.gap <= 1e-6


def sum_row_norms(values, p):
    cp = pytest.importorskip("cvxpy")
    if p in (1, 2, np.inf):
        return cp.sum(cp.norm(values, p, axis=1))
    return cp.sum(cp.hstack([cp.pnorm(row, p) for row in values]))


def solve_with_cvxpy(gram, A, Y, reg, p, loss):
    """Return the minimal objective. Separate variables for the mixed coefficients keep the constraints sparse."""
    cp = pytest.importorskip("cvxpy")
    coef = cp.Variable(Y.shape)
    mixed = cp.Variable(Y.shape)
    residual = cp.Variable(Y.shape)
    constraints = [mixed == coef @ A.T, residual == cp.multiply(~np.isnan(Y), np.nan_to_num(Y) - gram @ mixed)]
    if loss == "norm":
        q = {1: np.inf, np.inf: 1}.get(p) or p / (p - 1)
        total = sum_row_norms(residual, q)
    else:
        total = (cp.sum_squares(residual) if loss == "squared" else cp.sum(cp.huber(residual, DELTA))) / 2
    rows = (~np.isnan(Y)).any(axis=1).sum()
    return cp.Problem(cp.Minimize(total + rows * reg * sum_row_norms(coef, p)), constraints).solve(cp.CLARABEL) / rows


@implementations
@pytest.mark.parametrize("p", [1, pytest.param(1.5, marks=pytest.mark.slow), 3, np.inf])
@pytest.mark.parametrize(
    ("loss", "coupled"),
    [
        ("squared", False),
        ("squared", True),
        ("Huber", True),
        ("norm", True),
        pytest.param("custom", True, marks=pytest.mark.slow),
    ],
)
def test_against_cvxpy(run_benchmark, implementation, loss, coupled, p):
    """The loss "custom" is Huber's again, given by its values and derivatives alone."""
    X, Y = generate_waves(300, 2, 4)
    rng = np.random.default_rng(1)
    k = rk.Matern(1.5, 0.5)
    A = np.eye(4) + 0.4 * rng.normal(size=(4, 4)) * coupled
    Y[rng.random(Y.shape) < 0.2] = np.nan
    custom_loss = rk.Loss(
        lambda r: (r**2 - np.maximum(abs(r) - DELTA, 0) ** 2) / 2, lambda r: np.clip(r, -DELTA, DELTA)
    )
    space = rk.RKBS(k * A, p)
    chosen = {"Huber": rk.Huber(DELTA), "custom": custom_loss}.get(loss, loss)
    reg = space.reg_max(X, Y, loss=chosen) / 1000
    title = f"Sparse fit, p = {p:g}, {loss} loss, {'full A, ' * coupled}missing values, n = 300, T = 4, reg_max/1000"
    target = 5 if coupled else 50
    if implementation == "rkspaces":
        report = run_benchmark(title, implementation, lambda: space.fit(X, Y, reg, loss=chosen), target=target).report
        run_benchmark.notes.update(solver=report.solver, gap=report.gap)
        assert report.gap <= 1e-6
    else:
        pytest.importorskip("cvxpy")  # outside the timed call
        expected = run_benchmark(
            title, implementation, lambda: solve_with_cvxpy(k(X), A, Y, reg, p, loss), target=target, rounds=1, warmup=0
        )
        assert_allclose(space.fit(X, Y, reg, loss=chosen).report.objective, expected, rtol=1e-6)


@implementations
@pytest.mark.parametrize("p", [1, 2])
def test_least_norm(run_benchmark, implementation, p):
    X, Y = generate_waves(100, 2, 4)
    centers = generate_waves(700, 2, 1)[0][100:]
    space = rk.RKBS(rk.Matern(1.5, 0.5), p)
    cp = None if implementation == "rkspaces" else pytest.importorskip("cvxpy")

    def compute_library_norm():
        return space.interpolate(X, Y, centers=centers).norm()

    def compute_cvxpy_norm():
        coef = cp.Variable((len(centers), 4))
        return cp.Problem(cp.Minimize(sum_row_norms(coef, p)), [space.kernel(X, centers) @ coef == Y]).solve(
            cp.CLARABEL
        )

    title = f"Least-norm interpolation, p = {p}, n = 100, 600 candidates, T = 4"
    norm = (
        run_benchmark(title, implementation, compute_library_norm)
        if implementation == "rkspaces"
        else run_benchmark(title, implementation, compute_cvxpy_norm, rounds=1, warmup=0)
    )
    assert_allclose(norm, compute_library_norm(), rtol=1e-6)
