"""The QR reduction of an in-memory design, against its normal equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.sparse_cases import KERNELS, make_data

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.designs.planner import plan_design
from rkspaces.solvers.lasso.row_scale import solve_by_newton
from rkspaces.solvers.lasso.subproblem import Subproblem


@pytest.mark.parametrize(("weighting", "is_complex"), [("rows", True), ("entries", False), ("entries", True)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_qr_reduction_matches_normal_equations(kernel, weighting, is_complex):
    X, Y, weights = make_data(25, weighting, is_complex)
    design = plan_design(KERNELS[kernel], build_problem(X, Y, weights, True))
    support = np.arange(0, 25, 2)
    start = np.zeros((13, 6), design.dtype)
    normal_solution, qr_solution = (
        solve_by_newton(Subproblem(design, support, start, 0.5, 1e-9, use_qr)) for use_qr in (False, True)
    )
    assert normal_solution.dual is None
    assert_allclose(qr_solution.coef, normal_solution.coef, atol=1e-6)
    assert_allclose(qr_solution.dual, design.apply_weights(design.compute_residual(support, qr_solution)[0]), atol=1e-9)


def test_qr_reduction_matches_normal_equations_on_large_support():
    X, Y, _ = make_data(300)
    design = plan_design(rk.Exponential(0.2), build_problem(X, Y))
    support = np.arange(290)
    start = np.zeros((290, 6))
    normal_solution, qr_solution = (
        solve_by_newton(Subproblem(design, support, start, 0.01, 1e-9, use_qr)) for use_qr in (False, True)
    )
    assert qr_solution.coef.any(axis=1).sum() > 256
    assert_allclose(qr_solution.coef, normal_solution.coef, atol=1e-7)
    assert_allclose(qr_solution.dual, design.compute_residual(support, qr_solution)[0], atol=1e-9)
