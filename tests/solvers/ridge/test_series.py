"""Ridge fits in one input, against the dense solver."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.series_cases import DEFINITE_KERNELS, LAYOUTS, A, make_points

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.factorizations.planner import CostModel
from rkspaces.selection.splits import plan_splits
from rkspaces.solvers.ridge.problem import RidgeProblem
from rkspaces.solvers.ridge.solve import solve_ridge
from rkspaces.solvers.ridge.validation import solve_validated
from rkspaces.spaces.rkhs_function import build_rkhs_function


def simulate_targets(X, missing_fraction=0.0, seed=0):
    rng = np.random.default_rng(seed)
    Y = 2 + np.sin(X * [7, 11]) + 0.1 * rng.normal(size=(len(X), 2))
    return np.where(rng.random(Y.shape) < missing_fraction, np.nan, Y)


def compute_results(f, X):
    Z = make_points("scattered", 9, seed=4)
    updated = f.update(Z, simulate_targets(Z))
    held_out = f.loo_residuals(), f.loo_residuals(np.arange(len(X)) % 7)
    return f.report.solver, [f(Z), f.std(Z), f.cov(Z), *held_out, updated(X), updated.std(Z)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DEFINITE_KERNELS)
def test_series_fit_matches_dense_fit(name, layout):
    X = make_points(layout, 105)
    is_regular = layout == "grid"
    Y = simulate_targets(X, 0 if is_regular else 0.15)
    weights = np.random.default_rng(1).uniform(0.5, 2, (105, 2))
    options = {} if is_regular else {"weights": weights, "intercept": layout != "close"}
    solver, actual = compute_results(rk.RKHS(DEFINITE_KERNELS[name]).fit(X, Y, 1e-4, **options), X)
    cost_model = CostModel(disabled_solvers=frozenset({"series"}))
    ridge = RidgeProblem(DEFINITE_KERNELS[name], build_problem(X, Y, **options), cost_model=cost_model)
    dense_solver, expected = compute_results(build_rkhs_function(solve_ridge(ridge, 1e-4)), X)
    assert "series" in solver
    assert "series" not in dense_solver
    for actual_values, expected_values in zip(actual, expected):
        assert_allclose(actual_values, expected_values, atol=1e-8)


@pytest.mark.parametrize("layout", ["scattered", "repeated"])
def test_series_fit_selects_reg_by_exact_leave_out_error(layout):
    X = make_points(layout, 400)
    space = rk.RKHS(rk.Matern(1.5, 0.3) * A)
    Y = simulate_targets(X, 0.1)
    f = space.fit(X, Y, intercept=True)
    validation = f.report.validation
    rows = np.isfinite(Y).any(axis=1).sum()
    assert "series" in f.report.solver
    assert_allclose(validation.errors.min(), np.nansum(f.loo_residuals() ** 2) / rows, rtol=1e-8)
    assert f.reg == validation.regs[validation.errors.argmin()]


def test_series_learn_maximizes_dense_likelihood():
    X = make_points("scattered", 300)
    Y = simulate_targets(X, 0.1) - 2
    f = rk.RKHS(rk.Matern(1.5) * np.eye(2)).learn(X, Y, intercept=False)
    observed_mask = np.isfinite(Y).ravel()

    def compute_log_likelihood(kernel, noise):
        matrix = (kernel(X) + np.diag(np.tile(noise**2, len(X))))[np.ix_(observed_mask, observed_mask)]
        y = Y.ravel()[observed_mask]
        return -(np.linalg.slogdet(2 * np.pi * matrix)[1] + y @ np.linalg.solve(matrix, y)) / 2

    assert_allclose(f.log_likelihood, compute_log_likelihood(f.kernel, f.noise), rtol=1e-9)
    for factor in 0.9, 1.1:
        moved = f.kernel.with_parameters(length_scale=factor * f.kernel.parameters["length_scale"])
        others = (moved, f.noise), (factor * f.kernel, f.noise), (f.kernel, factor * f.noise)
        assert max(compute_log_likelihood(*dense_solver) for dense_solver in others) < f.log_likelihood


def test_series_fit_uses_linear_memory():
    X = make_points("scattered", 100_000)
    Y = simulate_targets(X)
    space = rk.RKHS(rk.Matern(1.5, 0.3))
    tracemalloc.start()
    f = space.fit(X, Y, 1e-7)
    errors = f(X) - (2 + np.sin(X * [7, 11]))
    std = f.std(X)
    covariance = f.cov(X[:200])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * Y.nbytes
    assert 0.5 < np.sqrt(np.mean((errors / std) ** 2)) < 1.5
    assert_allclose(covariance.diagonal(), std[:200].ravel() ** 2, rtol=1e-6)


def test_series_leave_out_refuses_large_interleaved_groups():
    X = make_points("grid", 300)
    problem = build_problem(X, simulate_targets(X))
    ridge = RidgeProblem(rk.Exponential(0.3), problem, cost_model=CostModel(max_interleaved_entry_count=100))
    groups = np.arange(300) % 50
    with pytest.raises(NotImplementedError, match="stretch of the series"):
        build_rkhs_function(solve_ridge(ridge, 1e-3)).loo_residuals(groups)
    solution = solve_validated(ridge, plan_splits(problem, groups=groups))
    assert solution.report.validation.method == "cross-validation by groups"
