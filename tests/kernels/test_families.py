"""The kernel families against independent formulas."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import jv
from sklearn.gaussian_process import kernels as sk
from support.kernel_cases import SCALES, A, H, draw_points

import rkspaces as rk


def test_gram_matches_reference_formula():
    X = draw_points(30, 2)
    Z = draw_points(20, 2, 1)
    x = X[:, :1]
    z = Z[:, :1]
    r = cdist(X, Z)
    u = X[:, None] - Z
    pairs = [
        (rk.Gaussian(SCALES)(X, Z), sk.RBF(SCALES)(X, Z)),
        *((rk.Matern(nu, SCALES)(X, Z), sk.Matern(SCALES, nu=nu)(X, Z)) for nu in (0.5, 0.8, 1.5, 2.5, 4.5, np.inf)),
        (rk.Periodic(0.4, 0.8)(x, z), sk.ExpSineSquared(0.8, 0.4)(x, z)),
        (rk.Wendland(0.5)(x, z), np.maximum(1 - 2 * abs(x - z.T), 0)),
        (rk.Wendland(1, 1)(X, Z), np.maximum(1 - r, 0) ** 4 * (4 * r + 1)),
        (rk.Wendland(1, 2)(X, Z), np.maximum(1 - r, 0) ** 6 * (35 * r**2 + 18 * r + 3) / 3),
        (rk.PoissonRadial(4, 0.1)(X, Z), 2 * jv(1, 10 * r) / (10 * r)),
        (rk.BrownianBridge(0.4)(x, z), np.minimum(x, z.T) - 0.4 * x * z.T),
        (rk.Step()(x), 1.0 * (x >= x.T)),
        (rk.Polynomial(3, 2)(X, Z), (2 + X @ Z.T) ** 3),
        (rk.Polynomial(3, 2).truncated(1)(X, Z), 8 + 12 * X @ Z.T),
        (rk.Cosine([3, 40])(X, Z), np.cos(u @ [3, 40])),
        (rk.Sinc(30)(X, Z) / 900, (np.sin(30 * u) / u).prod(axis=2) / 900),
        (rk.Fourier([2], [H])(x, z), np.kron(np.exp(2j * (x - z.T)), H)),
        (rk.Monomials([[1, 2]], [A])(X, Z), np.kron(np.outer(X[:, 0] * X[:, 1] ** 2, Z[:, 0] * Z[:, 1] ** 2), A)),
        (rk.Transformed(rk.Gaussian(), [1, np.sin])(X, Z)[::2, 1::2], sk.RBF()(X, np.sin(Z))),
    ]
    for actual, expected in pairs:
        assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("nu", [0.05, 0.7, 1, 2, 3.3, 12.5, 200])
def test_matern_matches_mpmath_at_all_distances(nu):
    r = np.r_[np.geomspace(1e-60, 1e-3, 8), np.geomspace(2e-3, 12, 12)]
    with mpmath.workdps(20):
        scaled = [mpmath.sqrt(2 * mpmath.mpf(nu)) * x for x in r]
        exact = [float(2 / mpmath.gamma(nu) * (s / 2) ** nu * mpmath.besselk(nu, s)) for s in scaled]
    assert_allclose(rk.Matern(nu)([0.0], r)[0], exact, rtol=3e-13)
    assert_array_equal(rk.Matern(nu)([0.0], [0.0, 1e9, 1e200]), [[1, 0, 0]])
