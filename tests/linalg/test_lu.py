"""The balanced LU factorization against NumPy."""

import numpy as np
from numpy.testing import assert_allclose

from rkspaces.linalg.lu import BalancedLU


def test_balanced_lu_solves_badly_scaled_system():
    rng = np.random.default_rng(0)
    scale = np.logspace(-4, 4, 6)[:, None]
    unscaled = rng.normal(size=(6, 6))
    rhs = rng.normal(size=(6, 2))
    factorization = BalancedLU(scale * unscaled * scale.T)
    assert factorization.is_invertible
    assert_allclose(factorization.solve_system(rhs), np.linalg.solve(unscaled, rhs / scale) / scale)
    assert_allclose(factorization.solve_transposed_system(rhs), np.linalg.solve(unscaled.T, rhs / scale) / scale)


def test_balanced_lu_detects_singular_matrix():
    assert not BalancedLU(np.ones((3, 3))).is_invertible
    assert not BalancedLU(np.diag([1.0, 0.0])).is_invertible
