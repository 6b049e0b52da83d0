"""The uncertainty of fits to gradients in several inputs, against a dense solve."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import DenseReference

import rkspaces as rk

DIMENSION = 4
STRIDE = DIMENSION + 1
NOISE = 0.05
SCALAR = rk.Matern(2.5, [1.0, 2.0, 1.0, 3.0])
MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])
KERNELS = {
    "scalar": SCALAR,
    "diagonal": SCALAR * np.diag([1.0, 4.0]),
    "separable": SCALAR * MATRIX,
    "coupled": SCALAR * MATRIX + rk.Polynomial(2) * np.diag([1.0, 3.0]),
    "complex": SCALAR * np.array([[2, 1j], [-1j, 1]]),
}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("has_missing_values", [False, True])
def test_value_posterior_matches_dense_solve(kernel, intercept, has_missing_values):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(24, DIMENSION))
    Z = rng.uniform(size=(6, DIMENSION))
    targets = rng.normal(size=(24, 2, STRIDE))
    if has_missing_values:
        targets[[0, 1], [0, 1], [0, 2]] = np.nan
    f = rk.RKHS(kernel).fit(X, targets[:, :, 0], gradients=targets[:, :, 1:], noise=NOISE, intercept=intercept)
    lifted_kernel = rk.WithGradient(kernel * np.eye(2) if kernel.is_scalar else kernel)
    intercept_mask = intercept & (np.arange(2 * STRIDE) % STRIDE == 0)
    reference = DenseReference(lifted_kernel, X, targets.reshape(24, -1), NOISE**2, intercept=intercept_mask)
    expected = reference.compute_covariance(Z)[::STRIDE, ::STRIDE]
    assert_allclose(f.cov(Z), expected, atol=1e-10)
    assert_allclose(f.cov(Z[:2], Z[2:]), expected[:4, 4:], atol=1e-10)
    assert_allclose(f.std(Z).ravel() ** 2, expected.diagonal().real, atol=1e-10)
    assert f.std(Z[:0]).shape == (0, 2)
    differences = [(f.std(Z + step) - f.std(Z - step)) / 2e-4 for step in 1e-4 * np.eye(DIMENSION)]
    assert_allclose(f.std_jacobian(Z), np.stack(differences, axis=2), atol=1e-6)
    errors = (f.draw_samples(Z, 4000, rng=0) - f(Z)).reshape(4000, -1)
    assert_allclose(errors.T @ errors.conj() / 4000, expected, atol=0.1 * abs(expected).max())


def test_value_covariance_needs_no_memory_for_derivatives():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(4, 50))
    Z = rng.uniform(size=(200, 50))
    f = rk.RKHS(rk.Gaussian(3.0)).fit(X, np.sin(X).sum(axis=1), 1e-6, gradients=np.cos(X))
    with rk.limits(memory=20_000_000):
        assert_allclose(f.cov(Z).diagonal(), f.std(Z) ** 2)
