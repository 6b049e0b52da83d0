"""The Vecchia likelihood and local kriging, on the satellite temperatures of Heaton et al. (2019)."""

import numpy as np
import pytest

import rkspaces as rk

NEIGHBOR_COUNT = 64
PEER_NEIGHBOR_COUNT = 20
MAX_RMSE = 1.462
"""The test RMSE that GPBoost 1.8.0 has reached with 20 neighbors."""

SPACE = rk.RKHS(rk.Exponential([1.0, 1.0]))


@pytest.fixture(scope="module")
def satellite(data_directory):
    """Return the training inputs and targets, and the test inputs and targets."""
    data = np.load(data_directory / "satellite_temperature.npz")
    X = data["X"].astype(float)
    y = data["Y"][:, 0].astype(float)
    test_mask = data["is_test"]
    return X[~test_mask], y[~test_mask], X[test_mask], y[test_mask]


def learn_with_rkspaces(X, y, thread_count):
    """Return the predictor of a learned model."""
    with rk.limits(threads=thread_count):
        return SPACE.learn(X, y, neighbors=NEIGHBOR_COUNT)


def learn_with_gpboost(X, y, thread_count):
    """Return the predictor of the same model: an exponential kernel with two length scales, noise and an intercept."""
    gpboost = pytest.importorskip("gpboost")
    model = gpboost.GPModel(
        gp_coords=X,
        cov_function="matern_ard",
        cov_fct_shape=0.5,
        gp_approx="vecchia",
        num_neighbors=PEER_NEIGHBOR_COUNT,
        num_parallel_threads=thread_count,
    )
    model.fit(y=y, X=np.ones((len(y), 1)))
    return lambda Z: model.predict(gp_coords_pred=Z, X_pred=np.ones((len(Z), 1)))["mu"]


LEARNERS = {"rkspaces": learn_with_rkspaces, "GPBoost": learn_with_gpboost}


@pytest.mark.parametrize("implementation", ["rkspaces", pytest.param("GPBoost", marks=pytest.mark.slow)])
def test_learn_satellite(run_benchmark, satellite, threads, implementation):
    X, y, X_test, y_test = satellite
    predict = run_benchmark(
        "learn with neighbors, satellite temperatures, 105,569 x 2",
        implementation,
        lambda: LEARNERS[implementation](X, y, threads),
        target=100,
        rounds=1,
        warmup=0,
    )
    run_benchmark.notes["test RMSE"] = error = np.sqrt(np.mean((predict(X_test) - y_test) ** 2))
    assert implementation != "rkspaces" or error <= MAX_RMSE


@pytest.mark.parametrize(("implementation", "thread_count"), [("rkspaces", 2), ("one thread", 1)])
def test_learn_satellite_on_two_threads(run_benchmark, satellite, implementation, thread_count):
    """Time this with the default timer, since CPU time does not show a parallel speedup."""
    X, y, _, _ = satellite
    run_benchmark(
        "learn with neighbors on two threads, satellite temperatures",
        implementation,
        lambda: learn_with_rkspaces(X, y, thread_count),
        target=1.7,
        rounds=2,
        warmup=0,
    )
