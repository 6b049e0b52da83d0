"""Products and Jacobians against dense Gram matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.kernel_cases import ASYMMETRIC_KERNEL, A, H, draw_points, parametrize_kernels

import rkspaces as rk


@parametrize_kernels
def test_jacobian_matches_central_differences(kernel, d):
    X = draw_points(19, d)
    Z = draw_points(7, d, 1)
    kernel = kernel.bind_inputs(X)
    coef = draw_points(7, kernel.get_block_size(d), 2)
    if min(atom.differentiability for atom, _ in kernel.terms) <= 1:
        with pytest.raises(ValueError, match="no known derivative"):
            kernel.compute_jacobian(X, Z, coef)
        return
    derivatives = [(kernel(X + h, Z) - kernel(X - h, Z)) @ coef.ravel() / 2e-6 for h in 1e-6 * np.eye(d)]
    assert_allclose(kernel.compute_jacobian(X, Z, coef).reshape(-1, d), np.transpose(derivatives), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [rk.Gaussian() * A + rk.Exponential() * H, rk.CurlFree(rk.Gaussian()), 2 * rk.Gaussian(), ASYMMETRIC_KERNEL],
)
def test_blockwise_gram_and_products_match_across_block_boundaries(kernel):
    X = draw_points(530, 2)
    gram = kernel(X)
    size = kernel.get_block_size(2)
    for row in 0, 300, 529:
        assert_allclose(gram[row * size : (row + 1) * size], kernel(X[[row]], X), atol=1e-14)
    coef = draw_points(530, size * 3).reshape(530, size, 3)
    assert_allclose(kernel.apply_gram(X, X, coef).reshape(-1, 3), gram @ coef.reshape(-1, 3), atol=1e-10)
    assert_allclose(kernel.apply_adjoint(X, X, coef).reshape(-1, 3), gram.conj().T @ coef.reshape(-1, 3), atol=1e-10)
