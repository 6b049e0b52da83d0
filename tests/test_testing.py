"""`check_kernel` on the built-in kernels, and on atoms that violate the contract."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.kernel_cases import A, draw_points, parametrize_kernels

import rkspaces as rk
from rkspaces.testing import check_kernel


@parametrize_kernels
def test_check_kernel_accepts_builtin_kernel(kernel, d):
    check_kernel(kernel, draw_points(21, d))


@dataclass(frozen=True)
class Cauchy(rk.Atom):
    length_scale: float = 1.0

    def tile(self, X, Z):
        return 1 / (1 + cdist(X, Z, "sqeuclidean") / self.length_scale**2)


def test_check_kernel_accepts_atom_with_only_tile():
    check_kernel(Cauchy(0.5) * A + rk.Gaussian() * Cauchy())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"tile": lambda self, X, Z: X + 2 * Z.T, "hermitian": True}, "not Hermitian"),
        ({"tile": lambda self, X, Z: cdist(X, Z), "definite": lambda self, d: True}, "not positive semi-definite"),
        ({"tile": lambda self, X, Z: X @ Z.T, "stationary": True}, "not stationary"),
        ({"tile": lambda self, X, Z: (X - X.mean()) @ Z.T}, "depends on the other points"),
        ({"differentiability": 9, "partials": lambda s, X, Z, orders: np.array([s.tile(X, Z)])}, "wrong derivative"),
    ],
)
def test_check_kernel_detects_contract_violation(members, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(type("Broken", (Cauchy,), members)())
