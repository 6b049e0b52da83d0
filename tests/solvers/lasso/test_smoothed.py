"""The absolute loss on many rows, against the semismooth solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.solvers.lasso import smoothed


@pytest.mark.parametrize(
    ("p", "matrix", "has_intercept", "has_missing"),
    [(2, 1, False, False), (1, 1, True, True), (np.inf, np.array([[1, 0.5], [-0.2, 1]]), True, True)],
)
def test_smoothing_agrees_with_semismooth_solver(p, matrix, has_intercept, has_missing, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (600, 2))
    Y = np.sin(2 * X) + 3 * has_intercept + 0.1 * rng.standard_t(2, X.shape)
    weights = rng.uniform(0.2, 2, Y.shape) * (rng.random(Y.shape) > 0.2) if has_missing else None
    space = rk.RKBS(rk.Matern(2.5, 0.5) * matrix, p)
    keywords = {"loss": rk.NormLoss(1), "centers": X[:25], "intercept": has_intercept, "weights": weights}
    expected = space.fit(X, Y, 1e-3, **keywords)

    solutions = []
    compute_solution = smoothed.SmoothedIteration.compute_solution

    def record_solution(iteration):
        solutions.append(compute_solution(iteration))
        return solutions[-1]

    monkeypatch.setattr(smoothed, "MIN_ROW_COUNT", 500)
    monkeypatch.setattr(smoothed.SmoothedIteration, "compute_solution", record_solution)
    f = space.fit(X, Y, 1e-3, **keywords)
    assert solutions
    assert None not in solutions
    assert f.report.gap <= 1e-6
    assert_allclose(f.report.objective, expected.report.objective, rtol=1e-6)


def test_absolute_loss_fits_exact_targets_with_outliers():
    rng = np.random.default_rng(0)
    D = rng.normal(size=(4000, 5))
    coef = np.array([1.0, -2.0, 0.0, 0.0, 0.5])
    Y = D @ coef + 100 * (rng.random(len(D)) < 0.1)
    fit = rk.group_lasso(D, Y, 1e-3, loss=rk.NormLoss(1))
    assert fit.report.converged
    assert_allclose(fit.coef, coef, atol=1e-4)
