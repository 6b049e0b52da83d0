"""The elimination of intercepts, against the dense saddle-point system."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import CASES, DenseReference, build_system, compute_refit_residuals

from rkspaces.factorizations.intercepts import ShiftedFits, eliminate_intercepts
from rkspaces.factorizations.planner import LIKELIHOOD_WORKLOAD, Workload, factorize_system, select_shifted_inverse
from rkspaces.factorizations.reductions import ReductionCache

SHIFT = 0.1
CASE_NAMES = ["tiny", "scalar, many missing", "units, few missing", "hermitian", "with a trend", "with gradient"]


def make_problem(name):
    """Return the system, its right-hand side, its intercept mask, and the expected coefficients and intercepts."""
    case = CASES[name]
    X, Y, weights = case.generate_data()
    intercept_mask = np.arange(case.output_count) % (3 if name == "with gradient" else 1) == 0
    reference = DenseReference(case.kernel, X, Y, SHIFT, weights, intercept_mask)
    observed_count = reference.observed_mask.sum()
    coef = np.zeros(Y.size, reference.solution.dtype)
    coef[reference.observed_mask] = reference.solution[:observed_count]
    intercept = reference.indicators @ reference.solution[observed_count:]
    system = build_system(case.kernel, X, Y, SHIFT, weights)
    return system, np.nan_to_num(Y)[:, :, None], intercept_mask, coef.reshape(Y.shape), intercept


@pytest.mark.parametrize("workload", [Workload(), LIKELIHOOD_WORKLOAD], ids=["fit", "likelihood"])
@pytest.mark.parametrize("name", CASE_NAMES)
def test_eliminate_intercepts_matches_saddle_point_solution(name, workload):
    system, rhs, intercept_mask, coef, intercept = make_problem(name)
    solver, first_solution = eliminate_intercepts(factorize_system(system, workload), intercept_mask, rhs)
    for solution in first_solution, solver.solve_system(rhs):
        assert_allclose(solution.coef[:, :, 0], coef, atol=1e-9)
        assert_allclose(solution.intercept[:, 0], intercept, atol=1e-10)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_shifted_fits_match_saddle_point_solution_and_refits(name):
    system, rhs, intercept_mask, coef, intercept = make_problem(name)
    inverse = select_shifted_inverse(system, ReductionCache(), entry_count=system.entry_count)
    fits = ShiftedFits(inverse, rhs, intercept_mask, np.array([7.0, 1.0]))
    assert_allclose(fits.coef[:, :, 1, 0], coef, atol=1e-9)
    assert_allclose(fits.intercept[:, 1, 0], intercept, atol=1e-10)
    X, Y, weights = CASES[name].generate_data()
    rows = np.array([[0, 5], [3, 2]])
    expected = compute_refit_residuals(system.kernel, X, Y, 7 * SHIFT, weights, intercept_mask, rows)[rows]
    assert_allclose(fits.compute_leave_out_residuals(rows)[:, :, :, 0, 0], expected, atol=1e-9)


@pytest.mark.parametrize("workload", [Workload(), LIKELIHOOD_WORKLOAD], ids=["fit", "likelihood"])
def test_eliminate_intercepts_gives_zero_for_unobserved_output(workload):
    case = CASES["scalar, many missing"]
    X, Y, _ = case.generate_data()
    Y[:, 0] = np.nan
    factorization = factorize_system(build_system(case.kernel, X, Y, SHIFT), workload)
    _, solution = eliminate_intercepts(factorization, np.array([False, True, True]), np.nan_to_num(Y)[:, :, None])
    expected = DenseReference(case.kernel, X, Y[:, 1:], SHIFT, None, True).solution[-2:]
    assert_allclose(solution.intercept[:, 0], [0, *expected], atol=1e-10)
