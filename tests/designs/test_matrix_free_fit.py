"""A sparse fit whose Gram matrix exceeds the memory limit."""

import numpy as np
from numpy.testing import assert_allclose
from support.large_cases import generate_samples

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.designs.matrix_free import MatrixFreeDesign
from rkspaces.designs.planner import plan_design


def test_matrix_free_sparse_fit_satisfies_optimality_conditions():
    X, Y = generate_samples(2500)
    space = rk.RKBS(rk.Matern(1.5, 0.5))
    with rk.limits(memory=1e7):
        assert isinstance(plan_design(space.kernel, build_problem(X, Y)), MatrixFreeDesign)
        f = space.fit(X, Y, 3e-3, tol=1e-8)
    scores = np.linalg.norm(space.kernel(X) @ (Y - f(X)), axis=1) / (len(X) * f.reg)
    assert scores.max() < 1 + 1e-6
    assert_allclose(scores[f.support], 1, atol=1e-6)
