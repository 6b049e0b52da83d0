"""The orthonormal basis of the span of some centers, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.nystrom.basis import CenterBasis

RNG = np.random.default_rng(0)
CENTERS = RNG.uniform(size=(8, 2))
X = RNG.uniform(size=(15, 2))


@pytest.mark.parametrize("kernel", [rk.Matern(1.5, 0.4), rk.CurlFree(rk.Matern(2.5, 0.4))], ids=repr)
def test_center_basis_gives_nystroem_approximation_despite_duplicate_centers(kernel):
    basis = CenterBasis.from_centers(kernel, np.vstack([CENTERS, CENTERS[:3]]))
    values = basis.compute_values(X)
    expected = kernel(X, CENTERS) @ np.linalg.solve(kernel(CENTERS), kernel(CENTERS, X))
    assert len(basis) == len(kernel(CENTERS))
    assert_allclose(values.T @ values, expected, atol=1e-10)
