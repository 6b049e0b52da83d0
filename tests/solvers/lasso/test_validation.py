"""The selection of `reg` for sparse fits, against independent fits on the same splits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold
from support.sparse_cases import KERNELS, build_dense_problem, check_report, make_data

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.selection.search import SearchGrid
from rkspaces.selection.splits import SplitPlan
from rkspaces.solvers.lasso.validation import build_folds, compute_validation_curve

space = rk.RKBS(KERNELS["scalar"])


def compute_held_out_error(X, Y, weights, splits, reg, refit=False):
    total = 0
    for train, test in splits:
        f = space.fit(X[train], Y[train], reg, weights=weights[train], intercept=True)
        f = f.refit(X[train], Y[train], weights=weights[train]) if refit else f
        total += np.nansum(weights[test] * (f(X[test]) - Y[test]) ** 2)
    return total


def test_validation_errors_match_independent_fits():
    X, Y, weights = make_data(90, "entries")
    splits = list(KFold(3).split(X))
    f = space.fit(X, Y, weights=weights, intercept=True, cv=KFold(3))
    curve = f.report.validation
    total = build_dense_problem(f.kernel, X, Y, weights)[3]
    expected = [compute_held_out_error(X, Y, weights, splits, reg) / total for reg in curve.regs]
    assert_allclose(curve.errors, expected, rtol=2e-2)
    assert f.reg == curve.regs[curve.errors.argmin()] > curve.regs[-1]
    check_report(f, X, Y, weights)


def test_validation_curve_scores_refits_and_limits_center_count():
    X, Y, weights = make_data(90, "entries")
    splits = list(KFold(3).split(X))
    grid = SearchGrid(1.0, np.log10([0.1, 0.03, 1e-3, 3e-4]))
    plan = SplitPlan(len(X))
    lasso_errors, refit_errors = (
        np.array([compute_held_out_error(X, Y, weights, splits, reg, r) for reg in grid.regs]) for r in (False, True)
    )
    for refit, expected in (True, refit_errors), ("auto", np.minimum(lasso_errors, refit_errors)):
        folds = build_folds(space.kernel, build_problem(X, Y, weights, True), splits, refit=refit)
        curve = compute_validation_curve(folds, plan, 1.0, grid=grid, tol=1e-8)
        assert_allclose(curve.validation.errors * curve.held_out_weight, expected, rtol=1e-3)
        assert_array_equal(curve.refit_mask, expected == refit_errors)
    folds = build_folds(space.kernel, build_problem(X, Y), splits)
    assert 5 < compute_validation_curve(folds, plan, 1.0, max_centers=20).center_counts[-1] <= 20


@pytest.mark.parametrize(("length", "noise"), [(0.5, 1e-4), (1.5, 1e-2)])
def test_validation_selects_small_reg_for_low_noise(length, noise):
    rng = np.random.default_rng(0)
    X, queries = rng.uniform(-1, 1, (2, 150, 2))
    space = rk.RKBS(rk.Gaussian(length))
    Y = np.sin(3 * X) + noise * rng.normal(size=X.shape)
    f = space.fit(X, Y)
    assert f.reg < 1e-5 * space.reg_max(X, Y)
    assert np.median(abs(f(queries) - np.sin(3 * queries))) < 2 * noise


def test_validation_selects_near_zero_function_for_pure_noise():
    X, Y = np.random.default_rng(0).normal(size=(2, 200, 2))
    assert abs(space.fit(X, Y)(X)).mean() < 0.05


def test_validation_holds_out_duplicates_and_groups_together():
    X, Y, _ = make_data(60)
    Y = Y + 0.5 * np.random.default_rng(5).normal(size=Y.shape)
    original = space.fit(X, Y)
    duplicated = (np.repeat(X, 3, axis=0), np.repeat(Y, 3, axis=0))
    detected = space.fit(*duplicated)
    grouped = space.fit(*duplicated, groups=np.arange(180) // 3)
    assert "near-duplicates" in detected.report.validation.method
    assert "groups" in grouped.report.validation.method
    for f in detected, grouped:
        assert 0.3 < f.reg / original.reg < 3.3


def make_offset_data(offset):
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(120, 2))
    return points, np.sin(6 * points).sum(axis=1) + 0.1 * rng.normal(size=120) + offset


def test_validation_continues_while_error_decreases_fast():
    space = rk.RKBS(rk.Gaussian(0.7))
    (points, values) = make_offset_data(1e3)
    at_grid_limit = space.fit(points, values, 1e-10 * space.reg_max(points, values))
    f = space.fit(points, values)
    assert f.report.converged
    assert np.std(f(points) - values) < 0.12 < np.std(at_grid_limit(points) - values)


def test_validation_warns_if_rounding_error_ends_search():
    with pytest.warns(rk.ConvergenceWarning, match="still decreasing.*intercept=True"):
        rk.RKBS(rk.Gaussian(0.3)).fit(*make_offset_data(1e6))
