"""Fits by conjugate gradients with a low-rank or a single-precision preconditioner, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.posterior_cases import compute_expected_covariance
from support.ridge_cases import DenseReference, RidgeCase, compute_total_weight

import rkspaces as rk

Z = np.random.default_rng(5).uniform(-1, 1, (7, 2))
LOW_RANK = "low rank + conjugate gradients"
SINGLE_PRECISION = "single precision + conjugate gradients"
CASES = {
    "smooth": RidgeCase(rk.Gaussian(0.45), LOW_RANK, 1, 1003),
    "smooth sum": RidgeCase(rk.Gaussian(0.45) + 3 * rk.Gaussian(), LOW_RANK, 1, 1003, 0, "rows", complex),
    "rough": RidgeCase(rk.Exponential(0.5), SINGLE_PRECISION, 1, 1003),
    "coupled": RidgeCase(rk.CurlFree(rk.Matern(1.5)), SINGLE_PRECISION, 2, 560, 0.1, "entries"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_preconditioned_fit_and_update_match_dense_reference(case):
    X, Y, weights = case.generate_data()
    reg = 1e-3
    initial_weights = None if weights is None else weights[:-2]
    appended_weights = None if weights is None else weights[-2:]
    f = rk.RKHS(case.kernel).fit(X[:-2], Y[:-2], reg, weights=initial_weights, intercept=True)
    g = f.update(X[-2:], Y[-2:], weights=appended_weights)
    assert (f.report.solver, g.report.solver) == (case.solver, f"{case.solver} + new rows")
    problem = case.kernel, X, Y, reg * compute_total_weight(Y[:-2], initial_weights), weights, True
    assert_allclose(g(Z), DenseReference(*problem)(Z), atol=1e-11)
    assert_allclose(g.cov(Z), compute_expected_covariance(*problem, Z), atol=1e-11)
    assert f.report.gap < 1e-20
    assert_allclose(g.loo_residuals(), g.with_kernel(case.kernel).loo_residuals(), atol=1e-9)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_single_precision_preconditioner_is_scale_invariant(scale):
    X, Y, _ = CASES["rough"].generate_data()
    expected = rk.RKHS(rk.Exponential(0.02)).fit(X, Y, 1e-3)
    scaled = rk.RKHS(scale * rk.Exponential(0.02)).fit(X, scale * Y, scale * 1e-3)
    assert scaled.report.solver == SINGLE_PRECISION
    assert_allclose(scaled(Z) / scale, expected(Z), atol=1e-12)
