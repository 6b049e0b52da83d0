"""The block Vecchia likelihood, against dense conditional densities and finite differences."""

import numpy as np
import pytest
from support.vecchia_cases import KERNELS, LAYOUTS, build_case, build_covariance

import rkspaces as rk
from rkspaces.factorizations.system import System
from rkspaces.factorizations.vecchia.factorization import VecchiaPlan
from rkspaces.kernels.base import Sum, Term
from rkspaces.vecchia.conditioning import build_conditioned_blocks

STEP = 1e-5


def build_system(kernel, X, Y, noise):
    return System(kernel, X, Y.shape[1], np.where(np.isnan(Y), np.inf, noise**2))


def compute_objective(plan, kernel, X, Y, noise):
    """Return log det + y* P y."""
    factorization = plan.factorize_system(build_system(kernel, X, Y, noise))
    rhs = np.nan_to_num(Y)[:, :, None]
    return np.vdot(rhs, factorization.solve_system(rhs).values).real + factorization.compute_log_determinant()


def compute_dense_objective(kernel, X, Y, noise):
    observed_mask = ~np.isnan(Y).ravel()
    covariance = build_covariance(kernel, X, Y, noise)[np.ix_(observed_mask, observed_mask)]
    y = Y.ravel()[observed_mask]
    return np.vdot(y, np.linalg.solve(covariance, y)).real + np.linalg.slogdet(covariance).logabsdet


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_objective_is_exact_with_every_row_as_a_neighbor(name, layout):
    case = build_case(name, layout)
    assert compute_objective(VecchiaPlan(case[0], 60), *case) == pytest.approx(compute_dense_objective(*case), 1e-10)


@pytest.mark.parametrize("name", KERNELS)
def test_objective_is_the_sum_of_the_conditional_densities(name):
    kernel, X, Y, noise = build_case(name, "complete")
    expected = 0.0
    for rows, conditioning_rows in build_conditioned_blocks(kernel, X, 5):
        joint_rows = np.concatenate([conditioning_rows, rows])
        expected += compute_dense_objective(kernel, X[joint_rows], Y[joint_rows], noise)
        if len(conditioning_rows):
            expected -= compute_dense_objective(kernel, X[conditioning_rows], Y[conditioning_rows], noise)
    assert compute_objective(VecchiaPlan(kernel, 10), kernel, X, Y, noise) == pytest.approx(expected, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_gradient_matches_finite_differences(name, layout):
    kernel, X, Y, noise = build_case(name, layout)
    plan = VecchiaPlan(kernel, 16)
    factorization = plan.factorize_system(build_system(kernel, X, Y, noise))
    gradient = factorization.compute_gradient(np.nan_to_num(Y)[:, :, None], 1)
    rng = np.random.default_rng(1)

    def differentiate_term(index, build_term):
        values = []
        for step in STEP, -STEP:
            terms = list(kernel.summands)
            terms[index] = build_term(step)
            values.append(compute_objective(plan, Sum(tuple(terms)), X, Y, noise))
        return pytest.approx((values[0] - values[1]) / (2 * STEP), rel=1e-5, abs=1e-5)

    for index, ((atom, matrix), term_gradient) in enumerate(zip(kernel.summands, gradient.terms)):
        change = rng.normal(size=matrix.shape)
        change = change + np.transpose(change)
        expected = differentiate_term(index, lambda step: Term(atom, matrix + step * change))  # noqa: B023
        assert (term_gradient.matrix * change).sum().real == expected
        for parameter in atom.learnable:
            value = atom.parameters[parameter]
            change = rng.normal(size=np.shape(value))
            expected = differentiate_term(
                index,
                lambda step: Term(atom.with_parameters(**{parameter: value + step * change}), matrix),  # noqa: B023
            )
            assert (term_gradient.atom[parameter] * change).sum() == expected

    change = noise**2 * rng.normal(size=Y.shape)
    forward = compute_objective(plan, kernel, X, Y, np.sqrt(noise**2 + STEP * change))
    backward = compute_objective(plan, kernel, X, Y, np.sqrt(noise**2 - STEP * change))
    assert (gradient.noise * change).sum() == pytest.approx((forward - backward) / (2 * STEP), rel=1e-5)


def test_unobserved_output_adds_nothing_to_the_gradient():
    kernel, X, Y, noise = build_case("independent", "complete")
    Y[:, 0] = np.nan
    gradients = []
    for outputs in slice(None), slice(1, None):
        system = build_system(kernel, X, Y[:, outputs], noise[outputs])
        factorization = VecchiaPlan(kernel, 16).factorize_system(system)
        gradients.append(factorization.compute_gradient(np.nan_to_num(Y)[:, outputs, None], 1).terms[0])
    assert gradients[0].matrix == pytest.approx(gradients[1].matrix)
    assert gradients[0].atom["length_scale"] == pytest.approx(gradients[1].atom["length_scale"])


def test_objective_is_independent_of_the_thread_count():
    case = build_case("radial", "irregular", 5000)
    values = []
    for thread_count in 1, 3:
        with rk.limits(threads=thread_count):
            values.append(compute_objective(VecchiaPlan(case[0], 64), *case))
    assert values[0] == values[1]


def test_objective_approaches_the_exact_one_with_more_neighbors():
    kernel, X, _, _ = build_case("radial", "complete", 800)
    noise = np.array([0.1])
    lower = np.linalg.cholesky(build_covariance(kernel, X, X[:, :1], noise))
    Y = lower @ np.random.default_rng(0).normal(size=(800, 1))
    exact = compute_dense_objective(kernel, X, Y, noise)
    errors = [abs(compute_objective(VecchiaPlan(kernel, count), kernel, X, Y, noise) - exact) for count in (4, 64)]
    assert errors[1] < min(errors[0] / 10, 10)
