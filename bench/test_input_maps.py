"""Kernels on mapped inputs: the accuracy of a learned rotation, and the cost of each map."""

import numpy as np
import pytest

import rkspaces as rk

ANGLE = np.radians(35)
STRETCH = np.diag([1 / 0.8, 1 / 0.1]) @ [[np.cos(ANGLE), np.sin(ANGLE)], [-np.sin(ANGLE), np.cos(ANGLE)]]
TEST_ROW_COUNT = 1000
NOISE = 0.02
MAX_RMSE_RATIO = 0.7


@pytest.mark.parametrize("n", [200, 1000])
def test_learn_rotation(run_benchmark, n):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n + TEST_ROW_COUNT, 2))
    covariance = rk.Matern(1.5)(X @ STRETCH.T) + 1e-10 * np.eye(len(X))
    field = np.linalg.cholesky(covariance) @ rng.normal(size=len(X))
    y = field[:n] + NOISE * rng.normal(size=n)
    space = rk.RKHS(rk.Anisotropic(rk.Matern(1.5), np.eye(2)))
    title = f"learn a field stretched 8:1 at 35 degrees, n = {n:,}"
    f = run_benchmark(title, "rkspaces", lambda: space.learn(X[:n], y), rounds=1)
    per_input = rk.RKHS(rk.Matern(1.5, [1.0, 1.0])).learn(X[:n], y)
    rmse, per_input_rmse = (np.sqrt(np.mean((model(X[n:]) - field[n:]) ** 2)) for model in (f, per_input))
    run_benchmark.notes["RMSE over that of per-input length scales"] = rmse / per_input_rmse
    assert rmse <= MAX_RMSE_RATIO * per_input_rmse


def map_to_sphere(X):
    longitude, latitude = np.radians(X.T)
    radius = np.cos(latitude)
    return np.column_stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)])


MAPS = {
    "select_inputs": (lambda base: base.select_inputs([1]), lambda X: X[:, 1:]),
    "Anisotropic": (lambda base: rk.Anisotropic(base, STRETCH), lambda X: X @ STRETCH.T),
    "Warped": (lambda base: rk.Warped(base, 0.1), lambda X: np.arcsinh(X / 0.1)),
    "Spherical": (rk.Spherical, map_to_sphere),
}


@pytest.mark.parametrize("implementation", ["rkspaces", "scikit-learn"])
@pytest.mark.parametrize("n", [100, 3000])
@pytest.mark.parametrize("name", MAPS)
def test_mapped_gram(run_benchmark, name, n, implementation):
    apply_map, map_points = MAPS[name]
    X = np.random.default_rng(0).uniform(size=(n, 2))
    kernel = apply_map(rk.Matern(1.5))
    peer = pytest.importorskip("sklearn.gaussian_process.kernels").Matern(nu=1.5)
    call = {"rkspaces": lambda: kernel(X), "scikit-learn": lambda: peer(map_points(X))}[implementation]
    gram = run_benchmark(f"Gram matrix of {name}, n = {n:,}", implementation, call)
    np.testing.assert_allclose(gram[:10], peer(map_points(X[:10]), map_points(X)), atol=1e-12)
