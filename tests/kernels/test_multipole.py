"""Accelerated kernels against their direct products."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk
from rkspaces.kernels.multipole import _bound_matern_modulus, accelerate_kernel, bound_product_errors
from rkspaces.multipole.planner import ProductSettings

A = np.array([[2.0, 0.6], [0.6, 1.0]])
KERNELS = {
    "scalar": rk.Matern(1.5, 0.3),
    "per-input scales": rk.Matern(0.8, [0.1, 0.7]),
    "sum with matrices": rk.Gaussian(0.2) * A + rk.Exponential(0.5) * np.array([[1, 2j], [0.5, 1]]) + rk.Constant(),
    "transformed": rk.Transformed(rk.Matern(2.5, 0.4), [1.0, (0.5, 0.1)]),
    "curl free": rk.CurlFree(rk.Matern(2.5, 0.4)),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    return rng.uniform(size=(9000, 2)), rng.uniform(size=(8000, 2)), rng.normal(size=(9000, 2))


@pytest.mark.parametrize("name", KERNELS)
def test_accelerated_products_match_direct_products(name, data):
    X, Z, values = data
    kernel = KERNELS[name]
    accelerated = accelerate_kernel(kernel)
    expected = kernel.apply_adjoint(X, Z[:100], values)
    actual = accelerated.apply_adjoint(X, Z, values)[:100]
    assert_allclose(actual, expected, rtol=0, atol=1e-11 * abs(expected).max())
    expected = kernel.apply_gram(Z[:100], X, values)
    assert_allclose(accelerated.apply_gram(Z, X, values)[:100], expected, rtol=0, atol=1e-11 * abs(expected).max())


@pytest.mark.parametrize("name", ["scalar", "per-input scales"])
def test_accelerated_jacobian_matches_direct_jacobian(name, data):
    X, Z, coef = data
    expected = KERNELS[name].compute_jacobian(Z[:100], X, coef)
    actual = accelerate_kernel(KERNELS[name]).compute_jacobian(Z, X, coef)[:100]
    assert_allclose(actual, expected, rtol=0, atol=1e-11 * abs(expected).max())


@pytest.mark.parametrize("q", [1, 2, np.inf])
@pytest.mark.parametrize("name", KERNELS)
def test_error_bound_covers_coarse_product(name, q, data):
    X, Z, values = data
    accelerated = accelerate_kernel(KERNELS[name], ProductSettings(1e-4, 2))
    difference = accelerated.apply_adjoint(X, Z, values)[:100] - KERNELS[name].apply_adjoint(X, Z[:100], values)
    errors = np.linalg.norm(difference, q, axis=1)
    bounds = bound_product_errors(accelerated, X, Z, values, q, adjoint=True)[:100]
    assert errors.max() > 1e-7
    assert (errors <= bounds).all()
    assert np.isfinite(bounds).all() == (name != "curl free")


def test_nonsmooth_kernel_keeps_direct_product(data):
    X, Z, values = data
    kernel = rk.Wendland(0.3) + rk.Cosine([3.0, 1.0])
    assert accelerate_kernel(kernel) is kernel
    assert_array_equal(bound_product_errors(kernel, Z, X, values, 2), 0)


@pytest.mark.parametrize("nu", [0.2, 0.5, 0.8, 1.5, 4.3])
def test_matern_modulus_bound_holds_in_right_half_plane(nu):
    for modulus in 0.01, 1.0, 20.0:
        bound = _bound_matern_modulus(nu, modulus, modulus)
        for angle in np.linspace(0, np.pi / 2, 7):
            s = np.sqrt(2 * nu) * modulus * np.exp(1j * angle)
            assert abs(2 ** (1 - nu) * s**nu * mpmath.besselk(nu, s) / mpmath.gamma(nu)) <= bound * (1 + 1e-12)
