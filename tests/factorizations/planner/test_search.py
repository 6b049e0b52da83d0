"""The solvers that a search over reg uses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.factorization_cases import build_ridge_problem
from support.ridge_cases import DenseReference, RidgeCase, make_definite_matrix

import rkspaces as rk
from rkspaces.factorizations.planner import CostModel, is_inverse_within_budget, select_shifted_inverse
from rkspaces.factorizations.reductions import ReductionCache
from rkspaces.factorizations.system import System
from rkspaces.selection.splits import plan_splits
from rkspaces.solvers.ridge.validation import solve_validated

Z = np.random.default_rng(5).uniform(-1, 1, (7, 2))


@pytest.mark.parametrize("kernel", [rk.Gaussian(), rk.Matern(1.5), rk.Matern(1.5) * make_definite_matrix(3)], ids=repr)
def test_spectral_search_error_matches_loo_residuals(kernel):
    X, Y, weights = RidgeCase(kernel, "", row_count=410, weight_kind="rows").generate_data()
    f = rk.RKHS(kernel).fit(X, Y, weights=weights, intercept=True)
    assert f.report.validation.method == "leave-one-out"
    assert_allclose(f.report.validation.errors.min(), np.average(f.loo_residuals() ** 2, 0, weights).sum(), 1e-7)
    assert_allclose(f(Z), DenseReference(kernel, X, Y, f.reg * weights.sum(), weights, True)(Z), atol=1e-8)


@pytest.mark.parametrize(("kernel", "method"), [(rk.Gaussian(), "leave-one-out"), (rk.Matern(1.5), "cross-validation")])
def test_large_search_uses_cross_validation_unless_rank_is_low(kernel, method):
    X, Y, _ = RidgeCase(kernel, "", row_count=410).generate_data()
    expected = rk.RKHS(kernel).fit(X, Y)
    ridge = build_ridge_problem(kernel, X, Y, cost_model=CostModel(max_direct_order=100))
    solution = solve_validated(ridge, plan_splits(ridge.problem, kernel=kernel))
    assert solution.report.validation.method == method
    assert abs(np.log10(solution.reg / expected.reg)) <= 0.5


@pytest.mark.parametrize(
    ("kernel", "n", "entry_count", "expected"),
    [
        (rk.Matern(1.5), 100, 0, "EigenReduction"),
        (rk.Matern(1.5), 101, 0, "TridiagonalReduction"),
        (rk.Matern(1.5), 101, 1616, "TridiagonalReduction"),
        (rk.Matern(1.5), 101, 1617, "EigenReduction"),
        (rk.Matern(1.5) * rk.Fourier([[1.0, 2.0]], [1.0]), 101, 101, "EigenReduction"),
        (rk.Gaussian(), 399, 399, "TridiagonalReduction"),
        (rk.Gaussian(), 400, 400, "LowRankReduction"),
    ],
)
def test_select_shifted_inverse_depends_on_order_rank_and_entry_count(kernel, n, entry_count, expected):
    system = System(kernel, np.random.default_rng(0).random((n, 2)), 1, np.ones((n, 1)))
    assert type(select_shifted_inverse(system, ReductionCache(), entry_count).reduction).__name__ == expected


@pytest.mark.parametrize(
    ("kernel", "supports_interleaved"),
    [(rk.Exponential(), False), (rk.Exponential() + rk.Polynomial(3), False), (rk.Polynomial(1), True)],
    ids=repr,
)
def test_inverse_budget_excludes_interleaved_groups_of_long_series(kernel, supports_interleaved):
    system = System(kernel, np.linspace(1, 0, 200)[:, None], 2, np.ones((200, 1)))
    contiguous = [np.arange(200).reshape(100, 2)]
    interleaved = [np.arange(200).reshape(2, 100).T]
    cost_model = CostModel(max_interleaved_entry_count=199)
    assert is_inverse_within_budget(system, interleaved)
    assert is_inverse_within_budget(system, contiguous, cost_model)
    assert is_inverse_within_budget(system, interleaved, cost_model) == supports_interleaved
