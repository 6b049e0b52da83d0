"""Learning by marginal likelihood, the growing inverse, and models of a given size."""

import numpy as np
import pytest
from scipy.linalg import cho_factor, cho_solve

import rkspaces as rk


@pytest.mark.parametrize("implementation", ["rkspaces", "scikit-learn"])
def test_learn(run_benchmark, implementation):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 3))
    y = np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1]) + X[:, 2] ** 2 + 0.1 * rng.normal(size=1500)
    gp = pytest.importorskip("sklearn.gaussian_process")
    start = gp.kernels.ConstantKernel() * gp.kernels.RBF(np.ones(3)) + gp.kernels.WhiteKernel()
    call = {
        "rkspaces": lambda: rk.RKHS(rk.Gaussian(np.ones(3))).learn(X, y, intercept=False).log_likelihood,
        "scikit-learn": lambda: gp.GaussianProcessRegressor(start).fit(X, y).log_marginal_likelihood_value_,
    }[implementation]
    rounds = {"rounds": 3} if implementation == "rkspaces" else {"rounds": 1, "warmup": 0}
    run_benchmark.notes["log-likelihood"] = value = run_benchmark(
        "learn, n = 1,500, d = 3", implementation, call, target=3, **rounds
    )
    assert value > 1204.898


@pytest.mark.parametrize(("terms", "max_error"), [(1, 0.48), (2, 0.455)])
def test_jura(run_benchmark, load_columns, terms, max_error):
    X, Y, split = load_columns("jura", "x_", "y_", "split")
    test_mask = split[:, 0] == "test"
    Y = Y[:, [0, 4, 6]]
    Y_train = Y.copy()
    Y_train[test_mask, 0] = np.nan
    space = rk.RKHS(sum([rk.Matern(1.5) * np.eye(3)] * terms))
    f = run_benchmark(
        f"jura: Cd from Ni and Zn, {terms} x (Matern * A)", "rkspaces", lambda: space.learn(X, Y_train), rounds=1
    )
    run_benchmark.notes["mean absolute error"] = error = abs(f(X[test_mask]) - Y[test_mask])[:, 0].mean()
    assert error <= max_error


@pytest.fixture(scope="module")
def sarcos(load_columns):
    """Return 2,000 training rows with standardized outputs, and a scorer on the other rows."""
    X, Y = load_columns("sarcos", "x_", "y_")
    train, test = np.split(np.random.default_rng(0).permutation(len(X)), [2000])
    Y = (Y - Y[train].mean(axis=0)) / Y[train].std(axis=0)
    return X[train], Y[train], lambda f: (((f(X[test]) - Y[test]) ** 2).mean(axis=0) / Y[test].var(axis=0)).mean()


def learn_scales(X, Y):
    return rk.RKHS(rk.Gaussian(np.ones(21))).learn(X, Y, tied_noise=True)


def test_learn_ard_length_scales(run_benchmark, sarcos):
    X, Y, score = sarcos
    f = run_benchmark("sarcos: learn 21 length scales, n = 2,000", "rkspaces", lambda: learn_scales(X, Y), rounds=1)
    run_benchmark.notes["normalized MSE"] = error = score(f)
    assert error < 0.026


@pytest.mark.parametrize(("move", "max_error"), [(False, 0.043), (True, 0.028)])
def test_compress(run_benchmark, sarcos, move, max_error):
    X, Y, score = sarcos
    kernel = learn_scales(X, Y).kernel
    title = f"sarcos: compress to 100 centers, move={move}"
    f = run_benchmark(title, "rkspaces", lambda: rk.compress(kernel, X, Y, 100, move=move, intercept=True))
    run_benchmark.notes["normalized MSE"] = error = score(f)
    run_benchmark.notes["with random centers"] = score(rk.RKHS(kernel).fit(X, Y, 1e-9, centers=X[:100], intercept=True))
    assert error <= max_error


def append_points(kernel, X, Y):
    inverse = rk.SchurInverse(kernel)
    for i in range(len(X)):
        inverse.append(X[i : i + 1])
    return inverse.solve(Y)


def append_points_in_numpy(kernel, X, Y):
    inverse = np.empty((0, 0))
    for i in range(len(X)):
        column = kernel(X[: i + 1], X[i : i + 1])
        u = inverse @ column[:i]
        pivot = column[i:] - column[:i].T @ u
        v = u / pivot
        inverse = np.block([[inverse + u * v.T, -v], [-v.T, 1 / pivot]])
    return inverse @ Y


@pytest.mark.parametrize(
    ("implementation", "call"), [("rkspaces", append_points), ("block formula in NumPy", append_points_in_numpy)]
)
def test_single_appends(run_benchmark, implementation, call):
    rng = np.random.default_rng(0)
    kernel = rk.Matern(1.5, 0.3)
    X = rng.uniform(-1, 1, (1500, 3))
    Y = rng.normal(size=(1500, 2))
    coef = run_benchmark("1,500 single appends", implementation, lambda: call(kernel, X, Y), target=35)
    run_benchmark.notes["residual"] = residual = abs(kernel(X) @ coef - Y).max()
    assert residual < 1e-7


def test_schur_inverse_residual_after_updates(run_benchmark):
    kernel = rk.Matern(1.5, 0.3)

    def replace_points():
        rng = np.random.default_rng(0)
        inverse = rk.SchurInverse(kernel)
        inverse.append(rng.uniform(-1, 1, (300, 3)))
        for _ in range(5000):
            inverse.append(rng.uniform(-1, 1, (1, 3)))
            inverse.remove(rng.integers(301))
        return inverse

    inverse = run_benchmark("10,000 appends and removals on 300 points", "rkspaces", replace_points)
    gram = kernel(inverse.points)
    Y = np.random.default_rng(1).normal(size=(300, 8))
    updated, fresh = (np.linalg.norm(gram @ coef - Y) for coef in (inverse.solve(Y), cho_solve(cho_factor(gram), Y)))
    run_benchmark.notes["residual over a fresh factorization's"] = updated / fresh
    assert updated < 10 * fresh
