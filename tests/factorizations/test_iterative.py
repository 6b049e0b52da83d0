"""Exact fits without a stored Gram matrix, against dense NumPy and against the direct solvers."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.factorization_cases import build_matrix_free_factorization, build_ridge_problem, fit_with_cost_model
from support.large_cases import generate_samples
from support.posterior_cases import compute_expected_covariance
from support.ridge_cases import CASES, DenseReference, build_system, compute_total_weight, make_definite_matrix

import rkspaces as rk
from rkspaces.factorizations.operators import MatrixFreeOperator
from rkspaces.factorizations.planner import CostModel
from rkspaces.factorizations.system import System
from rkspaces.solvers.ridge.solve import solve_ridge
from rkspaces.spaces.rkhs_function import build_rkhs_function

Z = np.random.default_rng(5).uniform(-1, 1, (4, 2))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_conjugate_gradients_match_dense_reference(case):
    X, Y, weights = case.generate_data()
    shift = 1e-3 * compute_total_weight(Y, weights)
    ridge = build_ridge_problem(case.kernel, X, Y, weights, intercept=True)
    factorization = build_matrix_free_factorization(build_system(case.kernel, X, Y, shift, weights), max_block_size=24)
    f = build_rkhs_function(solve_ridge(ridge, 1e-3, factorization=factorization))
    reference = DenseReference(case.kernel, X, Y, shift, weights, True)
    assert f.report.solver == "conjugate gradients"
    assert_allclose(f(Z), reference(Z), atol=1e-9)
    covariance = compute_expected_covariance(case.kernel, X, Y, shift, weights, True, Z)
    assert_allclose(f.std(Z).ravel() ** 2, covariance.diagonal().real, atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "reg"),
    [(rk.Matern(1.5, 0.5), 1e-6), (rk.Gaussian(0.3) * make_definite_matrix(2), 1e-8), (rk.Exponential(0.5), 0.0)],
    ids=["rough", "smooth", "interpolant"],
)
def test_fit_iterates_within_memory_limit(kernel, reg):
    X, Y = generate_samples(1200)
    expected = rk.RKHS(kernel).fit(X, Y, reg)
    with rk.limits(memory=6e6):
        tracemalloc.start()
        f = rk.RKHS(kernel).fit(X, Y, reg)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert f.report.solver.endswith("conjugate gradients")
    assert peak_bytes < 6e6
    assert_allclose(f(Z), expected(Z), atol=1e-6)


def test_channels_of_separable_kernel_share_each_product(monkeypatch):
    X, Y = generate_samples(500, 3)
    kernel = rk.Matern(1.5) * make_definite_matrix(3)
    calls = []
    multiply_kernel = MatrixFreeOperator.multiply_kernel

    def record_product(operator, vectors):
        calls.append(vectors.shape)
        return multiply_kernel(operator, vectors)

    monkeypatch.setattr(MatrixFreeOperator, "multiply_kernel", record_product)
    with rk.limits(memory=1.8e6):
        f = rk.RKHS(kernel).fit(X, Y, 1e-4)
    assert 0 < len(calls) < 2 * f.report.iterations
    assert_allclose(f(Z), rk.RKHS(kernel).fit(X, Y, 1e-4)(Z), atol=1e-9)


def test_iterative_fit_selects_reg_but_refuses_loo_residuals():
    X, Y = generate_samples(500)
    space = rk.RKHS(rk.Matern(2.5, 0.7))
    with rk.limits(memory=1.2e6):
        f = space.fit(X, Y, cv=[(np.arange(450), np.arange(450, 500))])
        with pytest.raises(NotImplementedError, match="memory limit"):
            f.loo_residuals()
    assert f.report.solver == "conjugate gradients"
    assert_allclose(f(Z), space.fit(X, Y, f.reg)(Z), atol=1e-8)


def test_preconditioner_upgrade_reduces_iteration_count():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1500, 5))
    Y = rng.normal(size=(1500, 1, 1))
    kernel = rk.Gaussian(0.5)
    system = System(kernel, X, 1, np.full((1500, 1), 1e-5))
    upgraded = build_matrix_free_factorization(system).solve_system(Y)
    fixed = build_matrix_free_factorization(system, min_iterations=np.inf).solve_system(Y)
    assert upgraded.iteration_count < 0.8 * fixed.iteration_count
    coef = upgraded.values[:, 0, 0]
    assert_allclose(kernel(X) @ coef + 1e-5 * coef, Y[:, 0, 0], atol=1e-7)


def test_solve_system_stops_at_given_tolerance():
    X, Y = generate_samples(400, 1)
    kernel = rk.Matern(1.5, 0.5)
    factorization = build_matrix_free_factorization(build_system(kernel, X, Y, 1e-3), max_block_size=8)
    iteration_counts = []
    for tolerance in 1e-3, 1e-9:
        coef, iteration_count = factorization.solve_system(Y[:, :, None], tolerance=tolerance)
        residual = Y - (kernel(X) + 1e-3 * np.eye(400)) @ coef[:, :, 0]
        assert tolerance / 100 < np.linalg.norm(residual) / np.linalg.norm(Y) <= tolerance
        iteration_counts.append(iteration_count)
    assert iteration_counts[0] < iteration_counts[1]


def test_iterative_interpolation_refuses_singular_system():
    with rk.limits(memory=1.2e6), pytest.raises(np.linalg.LinAlgError, match="ill-conditioned"):
        fit_with_cost_model(CostModel(max_iterations=40), rk.Gaussian(), *generate_samples(500), 0.0)
