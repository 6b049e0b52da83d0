"""Sparse fits against dense NumPy certificates and cvxpy, for every kind of kernel and of weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.sparse_cases import KERNELS, MATERN, build_dense_problem, check_report, make_data

from rkspaces import RKBS, group_lasso


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("weighting", ["none", "rows", "entries"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_newton_fit_reaches_reported_gap(kernel, weighting, is_complex):
    X, Y, weights = make_data(30, weighting, is_complex)
    space = RKBS(KERNELS[kernel])
    options = {"weights": weights, "intercept": weighting != "none"}
    f = space.fit(X, Y, space.reg_max(X, Y, **options) / 100, solver="newton", **options)
    check_report(f, X, Y, weights)
    assert f.report.solver == "newton"
    assert f.report.iterations <= 8


@pytest.mark.parametrize(
    ("p", "weighting", "is_complex"),
    [(2, "rows", True), (2, "entries", False), (1, "none", True), (1.5, "entries", True), (np.inf, "rows", False)],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_descent_fit_reaches_reported_gap(kernel, p, weighting, is_complex):
    X, Y, weights = make_data(20, weighting, is_complex)
    space = RKBS(KERNELS[kernel], p)
    options = {"weights": weights, "intercept": True}
    f = space.fit(X, Y, space.reg_max(X, Y, **options) / 8, solver="cd", **options)
    check_report(f, X, Y, weights)
    assert f.report.solver == "cd"


@pytest.mark.parametrize("solver", ["cd", "newton"])
@pytest.mark.parametrize("kernel", ["scalar", "full", "sum"])
def test_fit_objective_matches_cvxpy(kernel, solver):
    cp = pytest.importorskip("cvxpy")
    X, Y, weights = make_data(15, "entries")
    f = RKBS(KERNELS[kernel]).fit(X, Y, 0.01, weights=weights, intercept=True, solver=solver, tol=1e-8)
    D, targets, w, total = build_dense_problem(f.kernel, X, Y, weights)
    C = cp.Variable(Y.shape)
    b = cp.Variable((1, 6))
    residual = targets - cp.reshape(D @ cp.vec(C, "C"), Y.shape, "C") - np.ones((15, 1)) @ b
    cost = cp.sum(cp.multiply(w, residual**2)) / (2 * total) + 0.01 * cp.sum(cp.norm(C, 2, axis=1))
    assert_allclose(f.report.objective, cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL), rtol=1e-6)


def test_fit_is_restricted_to_supplied_centers():
    X, Y, _ = make_data()
    Z = np.random.default_rng(2).uniform(-1, 1, (70, 2))
    f = RKBS(MATERN).fit(X, Y, 1e-3, centers=Z, tol=1e-10)
    assert f.report.restricted
    assert_allclose(f.centers, Z[f.support])
    assert_allclose(f(X), MATERN(X, Z) @ group_lasso(MATERN(X, Z), Y, 1e-3, tol=1e-10).coef, atol=1e-6)
