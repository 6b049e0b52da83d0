"""Fits with a convex function of the norm as the penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.convex_cases import KERNELS, LOSSES, MATERN, CvxpyModel, assert_optimal, generate_data

import rkspaces as rk

PENALTIES = {
    "square": (rk.Power(2), lambda cp, t: cp.square(t)),
    "power": (rk.Power(1.25), lambda cp, t: t**1.25),
    "exponential": (rk.Penalty(np.exp, np.exp), lambda cp, t: cp.exp(t)),
    "kinked": (
        rk.Penalty(lambda t: np.maximum(t, 50 * t - 98), lambda t: np.where(t > 2, 50, 1)),
        lambda cp, t: cp.maximum(t, 50 * t - 98),
    ),
    "zero derivative at 0": (
        rk.Penalty(lambda t: np.maximum(t - 3, 0) ** 2, lambda t: 2 * np.maximum(t - 3, 0)),
        lambda cp, t: cp.square(cp.pos(t - 3)),
    ),
}


@pytest.mark.parametrize(("p", "loss"), [(2, "squared"), (1, "norm"), (np.inf, "huber")])
@pytest.mark.parametrize("name", PENALTIES)
def test_penalized_fit_matches_cvxpy(name, p, loss):
    cp = pytest.importorskip("cvxpy")
    X, Y, _ = generate_data(weighting="missing")
    penalty, expression = PENALTIES[name]
    f = rk.RKBS(KERNELS["full"], p).fit(X, Y, 0.005, intercept=True, loss=LOSSES[loss], penalty=penalty)
    reference = CvxpyModel(KERNELS["full"], X, Y, intercept=True)
    assert_optimal(
        f, reference, reference.build_loss(LOSSES[loss], p) + 0.005 * expression(cp, reference.build_norm(p))
    )
    assert (f.reg, f.penalty) == (0.005, penalty)


def test_reg_max_is_divided_by_penalty_derivative_at_zero():
    X, Y, _ = generate_data()
    space = rk.RKBS(MATERN)
    steep = rk.Penalty(lambda t: 4 * t + t**2, lambda t: 4 + 2 * t)
    reg_max = space.reg_max(X, Y, penalty=steep)
    assert_allclose(reg_max, space.reg_max(X, Y) / 4)
    assert [len(space.fit(X, Y, s * reg_max, penalty=steep).centers) > 0 for s in (2, 1, 0.9)] == [False, False, True]
    assert space.reg_max(X, Y, penalty=rk.Power(2)) == np.inf
    assert space.fit(X, 0 * Y, 0.1, penalty=rk.Power(2)).report.gap == 0
    matrix_objective = rk.group_lasso(MATERN(X), Y, 0.01, penalty=steep).report.objective
    assert_allclose(matrix_objective, space.fit(X, Y, 0.01, penalty=steep).report.objective, rtol=1e-6)
