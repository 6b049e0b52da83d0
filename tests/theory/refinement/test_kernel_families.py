"""Properties of the kernel families that the refinement rules rely on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.refinement_cases import CONSTANT, cos, poly

import rkspaces as rk
from rkspaces.testing import check_kernel


def test_trend_matches_standardized_polynomial():
    kernel = rk.Trend(2, [1.0, -3.0], [2.0, 0.5])
    X = np.random.default_rng(0).normal(size=(9, 2))
    standardized = (X - [1, -3]) / [2, 0.5]
    assert_allclose(kernel(X), (standardized @ standardized.T) ** 2)
    check_kernel(kernel, X)


def test_polynomial_products_match_dense_gram():
    X, Z, coef = (np.random.default_rng(n).uniform(-1, 1, (n, 2)) for n in (700, 600, 600))
    for kernel in poly(3), poly(9, 0.5).truncated(2):
        assert_allclose(kernel.apply_gram(X, Z, coef), kernel(X, Z) @ coef, atol=1e-10)
        assert_allclose(kernel.apply_adjoint(Z, X, coef), kernel(X, Z) @ coef, atol=1e-10)


@pytest.mark.parametrize("lift", [rk.CurlFree, rk.DivergenceFree, rk.WithGradient])
def test_derivative_kernel_features_reproduce_gram(lift):
    X = np.random.default_rng(0).normal(size=(6, 3))
    base = poly(2) * cos([1, 0, 2]) + rk.Trend(2, 1.0, [2, 3, 4]) + CONSTANT
    for kernel in lift(base), lift(rk.Fourier([[1, 2, 3]], [1])):
        values, weights = kernel.features(X)
        assert_allclose(values @ weights @ values.conj().T, kernel(X), atol=1e-10)
