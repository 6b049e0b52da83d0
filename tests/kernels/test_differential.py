"""The derivative kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sk
from support.kernel_cases import A, draw_points

import rkspaces as rk


def test_derivative_blocks_match_gaussian_hessian():
    X = draw_points(4, 3)
    Z = draw_points(5, 3, 1)

    def compute_blocks(kernel):
        return kernel(X, Z).reshape(4, kernel.get_block_size(3), 5, -1).swapaxes(1, 2)

    u = X[:, None] - Z
    k = sk.RBF(0.5)(X, Z)[:, :, None, None]
    hessian = (4 * np.eye(3) - 16 * u[..., None] * u[:, :, None]) * k
    trace = np.einsum("ijaa->ij", hessian)[:, :, None, None] * np.eye(3)
    assert_allclose(compute_blocks(rk.CurlFree(rk.Gaussian(0.5))), hessian, atol=1e-13)
    assert_allclose(compute_blocks(rk.DivergenceFree(rk.Gaussian(0.5))), trace - hessian, atol=1e-13)
    jet_blocks = compute_blocks(rk.WithGradient(rk.Gaussian(0.5) * A))
    assert_allclose(jet_blocks[:, :, 1:4, 5:], A[0, 1] * hessian, atol=1e-13)
    assert_allclose(jet_blocks[:, :, 1:4, 0], A[0, 0] * -4 * u * k[..., 0], atol=1e-13)


@pytest.mark.parametrize("family", [rk.CurlFree, rk.DivergenceFree, rk.WithGradient])
@pytest.mark.parametrize("base", [rk.Matern(1.5, [0.7, 1.0, 2.0]), rk.Gaussian(0.8), rk.Wendland(3, 1)], ids=repr)
def test_fused_product_matches_gram_matrix(family, base):
    rng = np.random.default_rng(0)
    kernel = family(base)
    X = rng.normal(size=(70, 3))
    Z = np.vstack([X[:5], rng.normal(size=(35, 3))])
    size = kernel.get_block_size(3)
    coef = rng.normal(size=(40, size)) + 1j * rng.normal(size=(40, size))
    values = rng.normal(size=(70, size))
    assert_allclose(kernel.apply_gram(X, Z, coef).ravel(), kernel(X, Z) @ coef.ravel(), atol=1e-11)
    assert_allclose(kernel.apply_adjoint(X, Z, values).ravel(), kernel(X, Z).T @ values.ravel(), atol=1e-11)


@pytest.mark.parametrize("family", [rk.CurlFree, rk.DivergenceFree, rk.WithGradient])
@pytest.mark.parametrize(
    "atom",
    [rk.Gaussian(np.linspace(1, 2, 9)), rk.Matern(1.5), rk.Matern(2.2), rk.Wendland(3, 1), rk.PoissonRadial(9)],
    ids=repr,
)
def test_closed_form_blocks_match_entrywise_partials(family, atom):
    X = draw_points(5, 9)
    Z = np.vstack([X[:2], draw_points(4, 9, 1)])
    kernel = family(atom)
    # A request for two derivatives is computed entry by entry.
    expected = kernel.partials(X, Z, [((), ())] * 2)[0]
    assert_allclose(kernel(X, Z), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("base", [rk.Gaussian(3.0), rk.Matern(1.5, np.arange(1.0, 13)) * A, rk.Wendland(9.0, 1)])
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_gradient_product_in_many_inputs_matches_gram_matrix(base, factor, monkeypatch):
    monkeypatch.setattr("rkspaces.kernels.radial.JET_BLOCK_SIZE", 200)
    X = draw_points(9, 12) + 1e6
    Z = np.vstack([X[:3], draw_points(4, 12, 1) + 1e6])
    kernel = rk.WithGradient(base)
    coef = factor * np.random.default_rng(0).normal(size=(7, kernel.get_block_size(12)))
    assert_allclose(kernel.apply_gram(X, Z, coef).ravel(), kernel(X, Z) @ coef.ravel(), atol=1e-13)
