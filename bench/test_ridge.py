"""Exact ridge fits: a scalar kernel, a kernel times a matrix, the choice of reg, updates, and the real data."""

import numpy as np
import pytest
from himalaya.kernel_ridge import KernelRidgeCV
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator
from scipy.linalg import solve
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge

import rkspaces as rk

REG = 1e-4


def generate_data(n, outputs=8, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 3))
    return X, np.sin(X @ np.random.default_rng(9).normal(0, 2, (3, outputs))) + noise * rng.normal(size=(n, outputs))


def compute_gaussian_gram(X, Z, scale):
    return np.exp(-cdist(X, Z, "sqeuclidean") / (2 * scale**2))


def draw_output_matrix(order):
    return np.cov(np.random.default_rng(0).normal(size=(order, 3 * order)))


def compute_rmse(errors, axis=None):
    return np.sqrt(np.mean(errors**2, axis=axis))


@pytest.mark.parametrize("implementation", ["rkspaces", "KernelRidge", "RBFInterpolator"])
@pytest.mark.parametrize(
    ("n", "scale", "target"), [(20, 0.5, None), (500, 0.5, None), (4000, 1.0, 3), (4000, 0.5, 3), (4000, 0.2, 2)]
)
def test_scalar_kernel(run_benchmark, implementation, n, scale, target):
    X, Y = generate_data(n)
    gamma = 0.5 / scale**2
    call = {
        "rkspaces": lambda: rk.RKHS(rk.Gaussian(scale)).fit(X, Y, REG),
        "KernelRidge": lambda: KernelRidge(REG * n, kernel="rbf", gamma=gamma).fit(X, Y).predict,
        "RBFInterpolator": lambda: RBFInterpolator(X, Y, None, REG * n, "gaussian", gamma**0.5, degree=-1),
    }[implementation]
    title = f"Ridge, n = {n:,}, d = 3, T = 8, Gaussian({scale:g})"
    fitted = run_benchmark(title, implementation, call, target=target, rounds=3 if n > 500 else 100)(X)
    residual = compute_gaussian_gram(X, X, scale) @ (Y - fitted) / (REG * n) - fitted
    run_benchmark.notes["residual"] = abs(residual).max()
    assert_allclose(residual, 0, atol=1e-8)


@pytest.mark.parametrize("implementation", ["rkspaces", "KernelRidge"])
@pytest.mark.parametrize("reg", [REG, 1e-6])
def test_scalar_kernel_of_full_rank(run_benchmark, implementation, reg):
    n = 4000
    scale = 0.6
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 4))
    Y = np.sin(X @ rng.normal(0, 2, (4, 3))) + 0.1 * rng.normal(size=(n, 3))
    call = {
        "rkspaces": lambda: rk.RKHS(rk.Gaussian(scale)).fit(X, Y, reg).coef,
        "KernelRidge": lambda: KernelRidge(reg * n, kernel="rbf", gamma=0.5 / scale**2).fit(X, Y).dual_coef_,
    }[implementation]
    title = f"Ridge, n = {n:,}, d = 4, T = 3, Gaussian({scale:g}), reg = {reg:g}"
    coef = run_benchmark(title, implementation, call, target=2)
    residual = compute_gaussian_gram(X, X, scale) @ coef + reg * n * coef - Y
    run_benchmark.notes["residual"] = abs(residual).max()
    assert_allclose(residual, 0, atol=1e-10)


@pytest.mark.parametrize("implementation", ["rkspaces", "Kronecker system"])
@pytest.mark.parametrize(("n", "outputs", "target"), [(600, 8, 50), (20, 8, None), (2, 10, None)])
def test_kernel_times_matrix(run_benchmark, implementation, n, outputs, target):
    X, Y = generate_data(n, outputs)
    A = draw_output_matrix(outputs)

    def solve_kronecker_system():
        matrix = np.kron(compute_gaussian_gram(X, X, 0.5), A)
        matrix.flat[:: Y.size + 1] += REG * n
        return solve(matrix, Y.ravel(), assume_a="pos", overwrite_a=True, check_finite=False).reshape(Y.shape)

    call = (
        (lambda: rk.RKHS(rk.Gaussian(0.5) * A).fit(X, Y, REG).coef)
        if implementation == "rkspaces"
        else solve_kronecker_system
    )
    coef = run_benchmark(
        f"k * A, n = {n}, T = {outputs}", implementation, call, target=target, rounds=3 if n > 500 else 100
    )
    assert_allclose(compute_gaussian_gram(X, X, 0.5) @ coef @ A + REG * n * coef, Y, atol=1e-10)


@pytest.mark.parametrize("scale", [0.5, 1.0])
@pytest.mark.parametrize("implementation", ["rkspaces", "himalaya"])
def test_choosing_reg(run_benchmark, implementation, scale):
    """himalaya selects an alpha per output; the one reg of rkspaces is compared with the best common value."""
    X, Y = generate_data(2000)
    Z, truth = generate_data(4000, seed=1)
    alphas = np.logspace(-7, 2, 20)
    space = rk.RKHS(rk.Gaussian(scale))
    settings = {"gamma": 0.5 / scale**2}
    peer = KernelRidgeCV(alphas, kernel="rbf", kernel_params=settings, cv=5)
    title = f"Choosing reg, n = 2,000, T = 8, Gaussian({scale:g})"
    if implementation == "himalaya":
        f = run_benchmark(title, implementation, lambda: peer.fit(X, Y).predict, target=10, rounds=1, warmup=0)
    else:
        f = run_benchmark(title, implementation, lambda: space.fit(X, Y), target=10)
    run_benchmark.notes["held-out RMSE"] = error = compute_rmse(f(Z) - truth)
    assert error < 1.02 * min(compute_rmse(g(Z) - truth) for g in space.path(X, Y, alphas / len(X)))


@pytest.mark.parametrize("implementation", ["rkspaces", "scikit-learn"])
def test_posterior_std(run_benchmark, implementation):
    X, Y = generate_data(2000, 1)
    Z = generate_data(2000, seed=1)[0]
    peer = GaussianProcessRegressor(kernels.Matern(0.5, nu=1.5), alpha=0.01, optimizer=None)
    calls = {
        "rkspaces": lambda: [(f := rk.RKHS(rk.Matern(1.5, 0.5)).fit(X, Y[:, 0], noise=0.1))(Z), f.std(Z)],
        "scikit-learn": lambda: peer.fit(X, Y[:, 0]).predict(Z, return_std=True),
    }
    actual = run_benchmark(
        "Fit and std at as many points, n = 2,000, Matern 3/2", implementation, calls[implementation]
    )
    assert_allclose(actual, calls["scikit-learn"](), atol=1e-9)


@pytest.mark.parametrize("implementation", ["rkspaces", "KernelRidge, refitted"])
def test_updates(run_benchmark, implementation):
    X, Y = generate_data(2100)
    peer = KernelRidge(REG * 2000, kernel="rbf", gamma=12.5)

    def fit_by_updates():
        f = rk.RKHS(rk.Gaussian(0.2)).fit(X[:2000], Y[:2000], REG)
        for row in range(2000, 2100, 5):
            f = f.update(X[row : row + 5], Y[row : row + 5])
        return f

    def fit_growing_prefixes():
        return [peer.fit(X[:rows], Y[:rows]) for rows in range(2000, 2101, 5)][-1].predict

    f = run_benchmark(
        "A fit and 20 updates of 5 rows, n = 2,000, T = 8",
        implementation,
        fit_by_updates if implementation == "rkspaces" else fit_growing_prefixes,
        rounds=2,
    )
    assert_allclose(f(X), peer.fit(X, Y).predict(X), atol=1e-10)


def split_gps_sites(load_columns):
    """Return east and north velocities in mm a year, with a fifth of the sites held out."""
    X, Y = load_columns("california_gps", "x_", "y_")
    site = np.unique(X.round(4), axis=0, return_inverse=True)[1].ravel()
    test = np.random.default_rng(0).random(len(X))[site] < 0.2
    return [(X[rows], 1000 * Y[rows, :2]) for rows in (~test, test)]


def test_near_duplicates_in_california_gps(run_benchmark, load_columns):
    (train, (Z, truth)) = split_gps_sites(load_columns)
    space = rk.RKHS(rk.Matern(1.5))
    f = run_benchmark("california_gps, reg left out", "rkspaces", lambda: space.fit(*train, intercept=True), rounds=1)
    run_benchmark.notes["RMSE, mm/yr"] = error = compute_rmse(f(Z) - truth)
    run_benchmark.notes["at the best reg"] = best = min(
        compute_rmse(g(Z) - truth) for g in space.path(*train, intercept=True)
    )
    assert error < 1.05 * best


@pytest.mark.parametrize("kernel", [rk.Matern(1.5, 0.5), rk.Gaussian(0.5)], ids=repr)
def test_tracks_in_indoor_magnetic(run_benchmark, load_columns, kernel):
    X, Y = load_columns("indoor_magnetic", "x_", "y_")
    train = np.s_[:17980:9]
    test = np.s_[17980:]
    title = f"indoor_magnetic, 1,998 rows, reg left out, {kernel!r}"
    f = run_benchmark(title, "rkspaces", lambda: rk.RKHS(kernel).fit(X[train], Y[train], intercept=True), rounds=1)
    run_benchmark.notes["RMSE on run 3"] = error = compute_rmse(f(X[test]) - Y[test])
    assert error < 6


def measure_test_errors(run_benchmark, title, pair, train, test):
    """Time the fit with the constrained kernel, and record its error and that of the unconstrained kernel."""
    constrained, unconstrained = (rk.RKHS(kernel) for kernel in pair)
    fits = (
        run_benchmark(title, "rkspaces", lambda: constrained.fit(*train, intercept=True), rounds=1, warmup=0),
        unconstrained.fit(*train, intercept=True),
    )
    errors = [compute_rmse(f(test[0]) - test[1]) for f in fits]
    run_benchmark.notes.update({"RMSE": errors[0], "with the scalar kernel": errors[1]})
    return errors


def test_field_in_california_gps(run_benchmark, load_columns):
    train, test = split_gps_sites(load_columns)
    k = rk.Matern(1.5, 2.0)
    pair = rk.DivergenceFree(k) + 0.2 * rk.CurlFree(k), k
    constrained, unconstrained = measure_test_errors(
        run_benchmark, "california_gps as a field, reg left out", pair, train, test
    )
    assert constrained < unconstrained


def test_field_in_indoor_magnetic(run_benchmark, load_columns):
    X, Y = load_columns("indoor_magnetic", "x_", "y_")
    k = rk.Matern(2.5, 0.5)
    X = np.column_stack([X, np.zeros(len(X))])
    train, test = ((X[rows], Y[rows]) for rows in np.s_[:17980:25, 17980:])
    constrained, unconstrained = measure_test_errors(
        run_benchmark, "indoor_magnetic without curl, 720 rows", (rk.CurlFree(k), k), train, test
    )
    assert constrained < unconstrained


def test_gradients_in_b777_engine(run_benchmark, load_columns):
    X, Y, derivatives = load_columns("b777_engine", "x_", "y_", "dy_")
    derivatives = derivatives.reshape(-1, 2, 3) * X.std(axis=0) / Y.std(axis=0)[:, None]
    X = X / X.std(axis=0)
    Y = Y / Y.std(axis=0)
    space = rk.RKHS(rk.Gaussian())
    splits = [np.split(np.random.default_rng(seed).permutation(len(X)), [120]) for seed in range(5)]

    def compute_errors(gradients):
        fits = [
            space.fit(X[a], Y[a], intercept=True, gradients=derivatives[a] if gradients else None) for a, _ in splits
        ]
        return np.array([compute_rmse(f(X[b]) - Y[b], axis=0) for f, (_, b) in zip(fits, splits)])

    gain = (
        compute_errors(False)
        / run_benchmark("b777_engine, 120 rows with gradients, 5 splits", "rkspaces", lambda: compute_errors(True))
    ).mean(axis=0)
    run_benchmark.notes.update({"thrust error cut by": gain[0], "fuel error cut by": gain[1]})
    assert gain.min() > 2.5
