import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk

OUTPUT_COUNT = 10
ROW_COUNT = 24


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("scalar", [rk.Matern(1.5, 0.4), rk.Gaussian(3.0) + 0.3 * rk.Exponential(), rk.Gaussian(3.0)])
def test_factor_model_fit_matches_dense_posterior(scalar, intercept):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(ROW_COUNT, 2))
    Z = rng.uniform(size=(3, 2))
    loadings = rng.normal(size=(OUTPUT_COUNT, 2))
    kernel = scalar * (loadings @ loadings.T) + scalar * np.diag(np.linspace(0, 1, OUTPUT_COUNT))
    Y = rng.normal(size=(ROW_COUNT, OUTPUT_COUNT))
    Y[rng.uniform(size=Y.shape) < 0.2] = np.nan
    noise = rng.uniform(0.1, 0.3, Y.shape)
    f = rk.RKHS(kernel).fit(X, Y, noise=noise, intercept=intercept)
    assert f.report.solver == "factor model"

    observed_mask = ~np.isnan(Y.ravel())
    basis = np.eye(OUTPUT_COUNT)[:, : OUTPUT_COUNT * intercept]
    indicators = np.tile(basis, (ROW_COUNT, 1))[observed_mask]
    covariance = (kernel(X) + np.diag(noise.ravel() ** 2))[np.ix_(observed_mask, observed_mask)]
    inverse = np.linalg.inv(np.block([[covariance, indicators], [indicators.T, 0 * basis.T @ basis]]))
    cross = np.hstack([kernel(Z, X)[:, observed_mask], np.tile(basis, (3, 1))])
    coef = inverse[:, : len(covariance)] @ Y.ravel()[observed_mask]
    posterior = kernel(Z) - cross @ inverse @ cross.T
    assert_allclose(f(Z).ravel(), cross @ coef, atol=1e-8)
    assert_allclose(f.cov(Z), posterior, atol=1e-9)
    assert_allclose(f.std(Z).ravel() ** 2, posterior.diagonal(), atol=1e-9)
    first_count = observed_mask[:OUTPUT_COUNT].sum()
    expected_residuals = np.linalg.solve(inverse[:first_count, :first_count], coef[:first_count])
    assert_allclose(f.loo_residuals()[0][observed_mask[:OUTPUT_COUNT]], expected_residuals, atol=1e-7)
