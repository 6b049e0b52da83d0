import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp
from support.likelihood_cases import MATERN, A, compute_rmse, sample_process

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood.learn import learn_hyperparameters
from rkspaces.solvers.likelihood.search import LikelihoodSearch
from rkspaces.spaces.learning import build_learned_function

SPACE = rk.RKHS(rk.Matern(2.5))


def sample_field(n=100):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n + 300, 2))
    values = np.sin(5 * X[:, 0]) * np.cos(3 * X[:, 1])
    return X[:n], values[:n] + 0.1 * rng.normal(size=n), X[n:], values[n:]


@pytest.mark.parametrize("offsets", [[1.0], [-3.0, 8.0], [-1e7]])
def test_robust_learn_ignores_gross_outliers(offsets):
    X, y, X_test, expected = sample_field(150)
    clean = SPACE.learn(X, y)
    y[:8] += np.resize(offsets, 8)
    f = SPACE.learn(X, y, robust=True)
    assert compute_rmse(f(X_test), expected) < 1.25 * compute_rmse(clean(X_test), expected)
    assert_allclose(f.noise, clean.noise, rtol=0.15)
    assert_allclose(f.std(X_test).mean(), clean.std(X_test).mean(), rtol=0.15)
    assert f.log_likelihood > SPACE.learn(X, y).log_likelihood + 20


def test_robust_learn_equals_plain_learn_without_outliers():
    X, y, X_test, _ = sample_field()
    robust = SPACE.learn(X, y, robust=True)
    plain = SPACE.learn(X, y)
    assert_allclose(robust(X_test), plain(X_test))
    assert robust.log_likelihood == plain.log_likelihood


def test_robust_learn_matches_enumeration_of_mixture():
    x = np.linspace(0, 1, 6)
    y = 0.5 * x + 0.1 * np.random.default_rng(0).normal(size=6)
    y[2] += 3
    kernel = rk.Gaussian(3.0)
    f = rk.RKHS(kernel).learn(x, y, noise=0.1, fixed=["length_scale", "amplitude"], intercept=False, robust=True)
    levels = np.array(list(itertools.product(range(6), repeat=6)), float)
    covariances = kernel(x) + 0.01 * 9 ** levels[:, :, None] * np.eye(6)
    coefs = np.linalg.solve(covariances, y)
    log_densities = -(coefs @ y + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2

    def compute_log_joint(parameters):
        fraction, decay = parameters
        return log_densities + np.log(
            np.where(levels, fraction * (1 - decay) * decay ** (levels - 1), 1 - fraction)
        ).sum(axis=1)

    optimum = minimize(lambda p: -logsumexp(compute_log_joint(p)), [0.1, 0.5], bounds=[(0.01, 0.4), (0.01, 0.99)])
    assert_allclose(f.log_likelihood, -optimum.fun, atol=0.1)
    assert_allclose(f(x), kernel(x) @ (np.exp(compute_log_joint(optimum.x) + optimum.fun) @ coefs), atol=0.01)


@pytest.mark.parametrize(("kernel", "n", "d"), [(2 * MATERN, 20, 2), (MATERN * A, 20, 2), (rk.Matern(1.5) * A, 60, 1)])
def test_compute_leave_one_out_matches_dense_inverse(kernel, n, d):
    X, Y = sample_process(kernel, n, d, 2)
    search = LikelihoodSearch([], {}, tied_noise=False, restarts=0, tol=1e-4, max_iter=1)
    residuals, variances = search.compute_leave_one_out(kernel, build_problem(X, Y), np.array([0.1, 0.2]))
    gram = np.kron(kernel(X), np.eye(2)) if kernel.is_scalar else kernel(X)
    inverse = np.linalg.inv(gram + np.diag(np.tile([0.01, 0.04], n)))
    assert_allclose(variances.ravel(), 1 / inverse.diagonal())
    assert_allclose(residuals.ravel(), inverse @ Y.ravel() / inverse.diagonal())


@pytest.mark.parametrize(("option", "matrix"), [("weights", np.eye(2)), ("noise", 1), ("neighbors", 1), ("copies", 1)])
def test_robust_learn_combines_with_missing_values_and_option(option, matrix, tmp_path):
    kernel = rk.Matern(2.5) * matrix
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 70)
    units = np.array([1, 1000])
    expected = np.sin(x[:, None] + [0, 1]) * units
    weights = rng.uniform(1, 2, 70)
    noise = 0.05 * units / np.sqrt(weights[:, None])
    Y = expected + noise * rng.normal(size=(70, 2))
    Y[:3, 0] += 1e4
    Y[3:6, 1] -= 3000
    Y[6:12, 1] = np.nan
    options = {"weights": {"weights": weights}, "noise": {"noise": noise}, "neighbors": {"neighbors": 20}}
    rows = np.tile(np.arange(70), 2 if option == "copies" else 1)
    f = rk.RKHS(kernel).learn(x[rows], Y[rows], robust=True, **options.get(option, {}))
    assert compute_rmse(f(x) / units, expected / units) < 0.03
    f.save(tmp_path / "model.rks")
    assert_allclose(rk.load(tmp_path / "model.rks").std(x), f.std(x), rtol=1e-6)


def test_robust_learn_refuses_other_than_flag():
    with pytest.raises(ValueError, match="robust is 'auto'"):
        SPACE.learn([0, 1], [0, 1], robust="auto")


def test_robust_learn_recovers_from_start_that_interpolates_outliers():
    X, y, X_test, expected = sample_field()
    clean = SPACE.learn(X[5:], y[5:])
    y[:5] += [4, -6, 8, -3, 9]
    problem = build_problem(X, y, None, True)
    kernel = rk.Matern(2.5, 0.01) * y.var()
    solution = learn_hyperparameters(kernel, problem, start_noise=1e-5, robust=True)
    assert_allclose(solution.noise, clean.noise, rtol=0.1)
    assert solution.iteration_count < 60
    assert compute_rmse(build_learned_function(problem, solution)(X_test), expected) < 0.07
