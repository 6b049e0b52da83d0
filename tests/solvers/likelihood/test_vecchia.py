"""`learn` with `neighbors`, against the exact likelihood."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.vecchia_cases import COUPLING, LAYOUTS, build_case, build_covariance

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.factorizations.vecchia.blocks import BlockBatch
from rkspaces.factorizations.vecchia.fused import FusedBatch
from rkspaces.solvers.likelihood.hyperparameters import Hyperparameters, Model
from rkspaces.solvers.likelihood.objective import Likelihood
from rkspaces.solvers.likelihood.vecchia import VecchiaLikelihood


def sample_process(kernel, X, noise):
    """Draw noisy values of a Gaussian process with mean 2."""
    shape = len(X), len(noise)
    lower = np.linalg.cholesky(build_covariance(kernel, X, np.empty(shape), noise))
    return 2 + (lower @ np.random.default_rng(1).normal(size=len(lower))).reshape(shape)


def build_hyperparameters(kernel, X, Y):
    """Return the free parameters with a noise for each output, and their coordinates at `kernel`."""
    hyperparameters = Hyperparameters(kernel, build_problem(X, Y, None, True), Y.shape[1], [], {})
    return hyperparameters, hyperparameters.encode_model(Model(kernel, np.full(Y.shape[1], 0.04)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["radial", "independent", "separable", "complex"])
def test_likelihood_of_one_block_has_the_exact_value_and_gradient(name, layout):
    kernel, X, Y, _ = build_case(name, layout)
    hyperparameters, x = build_hyperparameters(kernel, X, Y)
    exact = Likelihood(hyperparameters, hyperparameters.problem)(x)
    evaluation = VecchiaLikelihood(hyperparameters, hyperparameters.problem, len(X))(x)
    assert evaluation.value == pytest.approx(exact.value, 1e-10)
    assert_allclose(evaluation.compute_gradient(), exact.compute_gradient(), atol=1e-7)


def test_information_of_sampled_blocks_is_near_the_exact_one():
    X = np.random.default_rng(0).random((800, 2))
    kernel = rk.Matern(1.5, [0.1, 0.2])
    hyperparameters, x = build_hyperparameters(kernel, X, sample_process(kernel, X, np.array([0.2])))
    exact = Likelihood(hyperparameters, hyperparameters.problem)(x).compute_information()
    likelihood = VecchiaLikelihood(hyperparameters, hyperparameters.problem, 20)
    ratios = np.linalg.eigvals(np.linalg.solve(exact, likelihood.compute_information(likelihood(x))))
    assert_allclose(ratios, 1, atol=0.35)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.Matern(1.5, [0.3, 0.5, 0.4]) + 0.3 * rk.Matern(0.5, 0.2),
        rk.Warped(rk.Matern(2.5, [0.5, 0.4, 0.6]), [0.3, 0.5, 0.7]),
        rk.Anisotropic(rk.Matern(1.5, 0.4), [[1, 0.3, 0], [0, 1, 0.2], [0, 0, 1]]) * COUPLING[:2, :2],
    ],
    ids=["sum", "warped", "rotated and coupled"],
)
def test_first_order_information_matches_finite_differences(kernel, monkeypatch):
    X = np.random.default_rng(0).random((120, 3))
    hyperparameters, x = build_hyperparameters(kernel, X, sample_process(kernel, X, np.array([0.2, 0.3])))
    likelihood = VecchiaLikelihood(hyperparameters, hyperparameters.problem, 20)
    actual = likelihood.compute_information(likelihood(x))
    monkeypatch.setattr(FusedBatch, "multiply_term_changes", BlockBatch.multiply_term_changes)
    expected = likelihood.compute_information(likelihood(x))
    assert_allclose(actual, expected, rtol=0, atol=1e-3 * abs(expected).max())


def test_information_of_outputs_that_share_a_system_is_near_the_exact_one():
    X = np.random.default_rng(0).random((800, 2))
    kernel = rk.Matern(1.5, [0.1, 0.2])
    problem = build_problem(X, sample_process(kernel, X, np.full(3, 0.2)), None, True)
    hyperparameters = Hyperparameters(kernel, problem, 1, [], {})
    x = hyperparameters.encode_model(Model(kernel, np.array([0.04])))
    exact = Likelihood(hyperparameters, problem)(x).compute_information()
    likelihood = VecchiaLikelihood(hyperparameters, problem, 20)
    ratios = np.linalg.eigvals(np.linalg.solve(exact, likelihood.compute_information(likelihood(x))))
    assert_allclose(ratios, 1, atol=0.35)


def test_learn_with_every_row_as_a_neighbor_is_exact():
    _, X, Y, _ = build_case("radial", "irregular")
    space = rk.RKHS(rk.Matern(2.5))
    exact = space.learn(X, Y)
    f = space.learn(X, Y, neighbors=len(X))
    assert f.kernel == exact.kernel
    assert f.log_likelihood == pytest.approx(exact.log_likelihood, 1e-10)
    assert_allclose(f(X), exact(X), atol=1e-8)
    assert_allclose(f.std(X), exact.std(X), atol=1e-8)


@pytest.mark.parametrize("case", ["unequal units", "replicates and weights", "coupled", "missing", "known noise"])
def test_learn_with_neighbors_nearly_maximizes_the_exact_likelihood(case):
    rng = np.random.default_rng(0)
    X = rng.random((450, 2))
    kernel = rk.Matern(1.5, [0.1, 0.4])
    start = rk.Matern(1.5, [1.0, 1.0])
    noise = np.array([0.2])
    options = {}
    if case in ("coupled", "missing"):
        X = X[:200]
        kernel = kernel * COUPLING[:2, :2]
        start = start * np.eye(2)
        noise = np.array([0.1, 0.3])
    if case == "replicates and weights":
        X[300:] = X[:3].repeat(50, axis=0)
        options["weights"] = rng.uniform(0.8, 1.2, len(X))
    Y = sample_process(kernel, X, noise)
    if case == "unequal units":
        X = X * [1, 1e4]
    if case == "missing":
        Y[rng.random(Y.shape) < [0.1, 0.6]] = np.nan
    if case == "known noise":
        options["noise"] = noise

    f = rk.RKHS(start).learn(X, Y, neighbors=32, **options)
    row_noise = f.noise / np.sqrt(options.get("weights", np.ones(len(X))))[:, None]
    exact_value = rk.RKHS(f.kernel).fit(X, Y, noise=row_noise, intercept=True).log_likelihood
    assert exact_value > rk.RKHS(start).learn(X, Y, **options).log_likelihood - 0.5
    assert f.log_likelihood == pytest.approx(exact_value, abs=6)
    assert f.report.approximate
    assert f.report.converged


def test_learn_with_neighbors_respects_a_memory_limit_that_refuses_the_exact_likelihood():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 2))
    y = np.sin(9 * X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=len(X))
    space = rk.RKHS(rk.Matern(2.5))
    with rk.limits(memory=1e7):
        with pytest.raises(MemoryError):
            space.learn(X, y)
        assert space.learn(X, y, neighbors=16).noise == pytest.approx(0.1, rel=0.05)


def test_learn_on_dask_arrays_equals_learn_in_memory():
    da = pytest.importorskip("dask.array")
    _, X, Y, _ = build_case("radial", "complete", 300)
    space = rk.RKHS(rk.Matern(2.5))
    f = space.learn(da.from_array(X, chunks=100), da.from_array(Y, chunks=100), neighbors=16)
    assert f.log_likelihood == pytest.approx(space.learn(X, Y, neighbors=16).log_likelihood)
