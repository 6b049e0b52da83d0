"""When a factorization is kept, updated or replaced, and the results afterwards."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.factorization_cases import fit_with_cost_model

import rkspaces as rk
from rkspaces.factorizations.base import Capability, ConvergenceError
from rkspaces.factorizations.planner import (
    CostModel,
    Workload,
    call_with_fallback,
    factorize_system,
    select_factorization,
)
from rkspaces.factorizations.system import System

KERNEL = rk.Matern(1.5, 0.5)
RNG = np.random.default_rng(0)
X = RNG.uniform(size=(305, 2))
Y = RNG.normal(size=305)
SINGLE_PRECISION = "single precision + conjugate gradients"


def make_system(n):
    return System(KERNEL, np.random.default_rng(0).uniform(size=(n, 2)), 1, np.full((n, 1), 1.0))


def test_matrix_free_fit_uses_cholesky_for_update_and_covariance():
    cost_model = CostModel(max_direct_order=0, min_iterations_per_cholesky=0, max_iteration_cost=np.inf)
    f, g = (fit_with_cost_model(cost_model, KERNEL, X[:300], Y[:300], 0.01 / 300) for _ in range(2))
    assert f.report.solver == "conjugate gradients"
    updated = f.update(X[300:], Y[300:])
    assert updated.report.solver == "cholesky"
    matrix = KERNEL(X) + 0.01 * np.eye(305)
    assert_allclose(updated.coef[:, 0], np.linalg.solve(matrix, Y), atol=1e-8)
    cross = KERNEL(X[:300], X[300:])
    expected = KERNEL(X[300:]) - cross.T @ np.linalg.solve(matrix[:300, :300], cross)
    amplitude = Y[:300] @ np.linalg.solve(matrix[:300, :300], Y[:300]) / 300
    assert_allclose(g.cov(X[300:]), amplitude * expected, atol=1e-8)


def test_select_factorization_replaces_iteration_only_if_necessary():
    current = factorize_system(make_system(1500), Workload())
    rhs = np.ones((1500, 1, 1))
    before = current.solve_system(rhs)
    assert select_factorization(current, Workload(query_count=2), before.iteration_count) is current
    inverse_workload = Workload(capabilities=frozenset({Capability.INVERSE_BLOCKS}))
    for workload in Workload(query_count=100), Workload(query_count=10, solve_count=10), inverse_workload:
        assert select_factorization(current, workload, before.iteration_count).name == "cholesky"
    after = current.solve_system(rhs)
    assert (current.name, after.iteration_count) == (SINGLE_PRECISION, before.iteration_count)
    assert (after.values == before.values).all()


def test_select_factorization_keeps_iteration_beyond_memory_limit():
    with rk.limits(memory=1e6):
        current = factorize_system(make_system(500), Workload())
        assert select_factorization(current, Workload(query_count=10**6), 50) is current


def test_select_factorization_keeps_iteration_if_channels_together_exceed_memory_limit():
    noise = np.random.default_rng(0).uniform(1, 2, (400, 2))
    with rk.limits(memory=2e6):  # each Gram matrix takes 1.28e6 bytes
        current = factorize_system(System(KERNEL, make_system(400).X, 2, noise), Workload())
        assert current.name == "conjugate gradients"
        assert select_factorization(current, Workload(query_count=10**6), 50) is current


def test_call_with_fallback_solves_directly_only_within_memory_limit():
    system = make_system(500)
    rhs = np.ones((500, 1, 1))
    cost_model = CostModel(max_iterations=1)

    def solve_rhs(factorization):
        return factorization.solve_system(rhs).values

    with rk.limits(memory=1e6):
        iterative = factorize_system(system, Workload(), cost_model=cost_model)
        with pytest.raises(ConvergenceError, match="after 1 iterations"):
            call_with_fallback(solve_rhs, iterative, cost_model)
    fallback, solution = call_with_fallback(solve_rhs, iterative, cost_model)
    assert (iterative.name, fallback.name) == ("conjugate gradients", "cholesky")
    assert_allclose(solution.ravel(), np.linalg.solve(KERNEL(system.X) + np.eye(500), np.ones(500)), atol=1e-12)


def test_repeated_updates_switch_from_border_to_cholesky():
    points = make_system(1510).X
    targets = np.sin(5 * points[:, 0])
    f = rk.RKHS(KERNEL).fit(points[:1500], targets[:1500], 1e-3)
    solvers = []
    for row in range(1500, 1510):
        f = f.update(points[row : row + 1], targets[row : row + 1])
        solvers.append(f.report.solver)
    assert (solvers[0], solvers[-1]) == (f"{SINGLE_PRECISION} + new rows", "cholesky")
    assert_allclose(f.coef[:, 0], np.linalg.solve(KERNEL(points) + 1.5 * np.eye(1510), targets), atol=1e-12)


@pytest.mark.parametrize("length_scale", [0.2, 0.002])
def test_update_kernel_of_compressed_factorization_needs_no_refinement(length_scale):
    x = np.linspace(0, 1, 1000)
    kernel = rk.Gaussian(length_scale) * np.array([[2.0, 1], [1, 1]])
    f = rk.RKHS(kernel).fit(x, np.c_[x, abs(x - 0.5)], 1e-2)
    refined = f.refine(kernel + rk.Polynomial(3), rk.Reals(1))
    assert refined.report.iterations == 0
    assert refined.report.gap < 1e-18


def test_update_keeps_the_direct_factorization_for_further_updates_of_the_same_fit():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1800, 4))
    y = np.sin(3 * X).sum(axis=1)
    space = rk.RKHS(rk.Matern(1.5, 0.5))
    f = space.fit(X[:1500], y[:1500], 1e-3)
    assert f._get_exact_posterior().factorization.name == SINGLE_PRECISION
    updated = f.update(X[1500:], y[1500:])
    assert f._get_exact_posterior().factorization.name == "cholesky"
    assert_allclose(updated(X), space.fit(X, y, 1e-3 * 1500 / 1800)(X), atol=1e-9)
