"""Shifted solves from eigenpairs, against dense solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import make_definite_matrix

from rkspaces.linalg.spectral import Spectrum


@pytest.mark.parametrize("rhs_count", [1, 3], ids=["shared", "separate"])
@pytest.mark.parametrize("dtype", [float, complex])
def test_solve_shifted_matches_dense_solve(dtype, rhs_count):
    matrix = make_definite_matrix(9, kind=dtype)
    rhs = np.random.default_rng(0).normal(size=(9, rhs_count, 2))
    amplitudes = np.array([1.0, 0.0, 3.0])
    shifts = np.array([0.1, 2.0, 0.5])
    actual = Spectrum(*np.linalg.eigh(matrix)).solve_shifted(rhs, amplitudes, shifts)
    systems = amplitudes[:, None, None] * matrix + shifts[:, None, None] * np.eye(9)
    assert_allclose(actual.swapaxes(0, 1), np.linalg.solve(systems, rhs.swapaxes(0, 1)), atol=1e-12)
