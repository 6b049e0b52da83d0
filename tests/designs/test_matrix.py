"""The group lasso on explicit design matrices, against scikit-learn and dense certificates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import MultiTaskLasso
from support.sparse_cases import MATERN, make_data

from rkspaces import RKBS, group_lasso


def make_regression_data(n=60, m=200, output_count=3):
    rng = np.random.default_rng(3)
    D = rng.normal(size=(n, m)) + 0.3
    return D, D[:, :8] @ rng.normal(size=(8, output_count)) + rng.normal(size=(n, output_count)) + 5


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("solver", ["auto", "cd", "newton"])
def test_group_lasso_matches_scikit_learn(solver, order):
    D, Y = make_regression_data()
    D[:, 20] = 0
    D[:, 21] = 1
    fit = group_lasso(np.asarray(D, order=order), Y, 0.2, solver=solver, tol=1e-11, intercept=True)
    reference = MultiTaskLasso(0.2, tol=1e-13, max_iter=100_000).fit(D, Y)
    assert_allclose(fit.coef, reference.coef_.T, atol=1e-6)
    assert_allclose(fit.intercept, reference.intercept_, atol=1e-6)
    assert list(fit.support) == list(np.flatnonzero(reference.coef_.any(axis=0)))


def test_group_lasso_dual_point_certifies_reported_gap():
    D, Y = make_regression_data()
    D = D * np.exp(1j * np.arange(200)) + 1j * D[::-1]
    w = np.arange(60.0) % 3
    fit = group_lasso(D, Y[:, 0], 0.1, weights=w, tol=1e-3)
    U = fit.dual
    observed_mask = w > 0
    assert fit.coef.shape == (200,)
    assert not U[~observed_mask].any()
    assert abs(D.conj().T @ U).max() <= 0.1 * w.sum() * (1 + 1e-12)
    bound = (np.vdot(U, Y[:, 0]).real - (abs(U[observed_mask]) ** 2 / w[observed_mask]).sum() / 2) / w.sum()
    objective = w @ abs(D @ fit.coef - Y[:, 0]) ** 2 / (2 * w.sum()) + 0.1 * abs(fit.coef).sum()
    assert_allclose(1 - bound / objective, fit.report.gap, atol=1e-12)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("intercept", "weighted", "phase"), [(False, False, 1), (True, False, 1j), (True, True, 1)])
def test_tall_design_matches_general_design(intercept, weighted, phase, order):
    D, Y = make_regression_data(1000, 180)
    options = {"intercept": intercept, "weights": 1 + np.arange(1000) % 3 * weighted, "tol": 1e-12}
    tall = group_lasso(np.asarray(D, order=order), Y * phase, 0.02, **options)
    padded = group_lasso(np.hstack([D, 0 * D]), Y * phase, 0.02, **options)
    assert_allclose(tall.coef, padded.coef[:180], atol=1e-7)
    assert tall.report.iterations < padded.report.iterations


def test_group_lasso_uses_warm_start():
    D, Y = make_regression_data()
    fit = group_lasso(D, Y, 0.2)
    assert group_lasso(D, Y, 0.2, warm_start=fit).report.iterations == 0
    assert_allclose(group_lasso(D, Y, 0.2, warm_start=np.ones((200, 3))).coef, fit.coef, atol=1e-4)


def test_auto_solver_depends_on_conditioning():
    D, Y = make_regression_data(600, 300)
    assert group_lasso(D - 0.3, Y, 0.02, intercept=True).report.solver == "cd"
    X, Y, _ = make_data(300)
    assert RKBS(MATERN).fit(X, Y, 1e-4).report.solver == "newton"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"D": np.ones(60)}, r"D has shape \(60,\)"),
        ({"D": np.full((60, 2), np.nan, order="F")}, "D has nan in row 0"),
        ({"D": np.ones((59, 2))}, "Y has 60 rows, but D has 59"),
        ({"reg": 0}, "reg is 0"),
        ({"p": 0.5}, r"p is 0.5.*\[1, inf\]"),
        ({"p": 1, "solver": "newton"}, "needs p = 2"),
        ({"solver": "fast"}, "solver is 'fast'"),
    ],
)
def test_group_lasso_rejects_invalid_arguments(change, message):
    D, Y = make_regression_data()
    with pytest.raises(ValueError, match=message):
        group_lasso(**{"D": D, "Y": Y, "reg": 0.1} | change)
