import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.likelihood_cases import MATERN, compute_dense_likelihood, compute_rmse, sample_process

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood.hyperparameters import Hyperparameters
from rkspaces.solvers.likelihood.initialization import select_starts
from rkspaces.solvers.likelihood.learn import learn_hyperparameters
from rkspaces.solvers.likelihood.objective import Likelihood
from rkspaces.solvers.likelihood.scales import compute_robust_std


def test_compute_robust_std_ignores_only_outliers():
    X = np.random.default_rng(0).normal(size=(200, 3))
    X[:, 2] = np.arange(200) < 5
    expected = X.std(axis=0)
    X[0, 0] = -9999
    expected[0] = X[1:, 0].std()
    assert_allclose(compute_robust_std(X), expected)


def test_learn_fits_despite_outlying_input():
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(400, 2))
    expected = 3 * np.sin(7 * points[:, 0]) * np.cos(6 * points[:, 1])
    X = [10.2, 47.3] + 0.01 * points
    X[0, 0] = -9999
    f = rk.RKHS(rk.Matern(2.5, np.ones(2))).learn(X[:150], expected[:150] + 0.1 * rng.normal(size=150))
    assert compute_rmse(f(X[150:]), expected[150:]) < 0.15


def test_learn_finds_signal_within_tight_clusters():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=(12, 1)) + 1e-4 * rng.uniform(size=(12, 12)), axis=None)
    f = rk.RKHS(rk.Matern(2.5)).learn(x, np.sin(1e5 * x) + 0.02 * rng.normal(size=len(x)))
    assert_allclose(f.noise, 0.02, rtol=0.3)


def test_learn_keeps_input_with_symmetric_effect():
    low = np.array([150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025])
    high = np.array([200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08])
    X = np.random.default_rng(0).uniform(low, high, (650, 10))
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = X.T
    cosine = np.cos(np.radians(sweep))
    weight = 0.036 * area**0.758 * fuel**0.0035 * (aspect / cosine**2) ** 0.6 * pressure**0.006 * taper**0.04
    weight = weight * (100 * thickness / cosine) ** -0.3 * (load * gross) ** 0.49 + area * paint
    f = rk.RKHS(rk.Matern(2.5, np.ones(10))).learn(X[:150], weight[:150])
    assert compute_rmse(f(X[150:]), weight[150:]) < 0.012 * weight.std()


@pytest.mark.parametrize("kernel", [rk.Matern(2.5), rk.Gaussian()])
def test_learn_takes_no_clean_high_frequency_for_noise(kernel):
    x = np.linspace(0, 1, 100)
    f = rk.RKHS(kernel).learn(x, np.sin(110 * x))
    midpoints = x[:-1] + x[1] / 2
    assert compute_rmse(f(midpoints), np.sin(110 * midpoints)) < 0.02


def test_priors_have_gradient_of_finite_differences():
    problem = build_problem(*sample_process(MATERN, 30, 2, 2), None, True)
    kernel = MATERN + rk.Polynomial(1)
    likelihood = Likelihood(Hyperparameters(kernel, problem, 2, [], {}, has_priors=True), problem)
    x = select_starts(likelihood)[0]
    direction = np.random.default_rng(0).normal(size=len(x))
    up, down = (likelihood(x + step * direction).value for step in (1e-5, -1e-5))
    assert_allclose(likelihood(x).compute_gradient() @ direction, (up - down) / 2e-5, rtol=1e-5)


def test_priors_leave_log_likelihood_marginal_and_barely_move_maximum():
    X, Y = sample_process(MATERN, 100, 2, 1)
    problem = build_problem(X, Y, None, True)
    solution = learn_hyperparameters(MATERN, problem, priors=True)
    assert_allclose(solution.log_likelihood, compute_dense_likelihood(solution.kernel, solution.noise, X, Y, True))
    assert solution.log_prior < 0
    assert 0 < learn_hyperparameters(MATERN, problem).log_likelihood - solution.log_likelihood < 0.5


def test_priors_prevent_interpolation_of_white_noise():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, 60)
    problems = [build_problem(x, y, None, True) for y in rng.normal(size=(5, 60))]
    noises = [learn_hyperparameters(rk.Matern(2.5), problem, priors=True).noise[0] for problem in problems]
    assert np.median(noises) > 0.8


def test_learn_refuses_excessive_restarts():
    with pytest.raises(ValueError, match="restarts is 1000000000, but must be a whole number from 0 to 10000"):
        rk.RKHS(MATERN).learn(*sample_process(MATERN, 10, 2, 1), restarts=10**9)
