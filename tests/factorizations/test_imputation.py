"""Many coupled outputs with missing values, against one dense system on the observed entries."""

from copy import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.factorization_cases import fit_with_cost_model
from support.growth_cases import MATERN, compute_dense_prediction, generate_data, measure_peak_bytes
from support.ridge_cases import make_definite_matrix

import rkspaces as rk
from rkspaces.factorizations.planner import DEFAULT_COST_MODEL

ALWAYS_IMPUTE = replace(DEFAULT_COST_MODEL, min_imputation_iterations=0, max_imputation_cost=np.inf)
REG = 1e-4


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("dimension", [1, 2])
def test_imputation_matches_dense_posterior(dimension, kind, intercept):
    X, Y = generate_data(40, dimension, 8, 0.2)
    Y[10:20, 0] = np.nan
    kernel = MATERN * make_definite_matrix(8, kind=kind)
    weights = np.outer(np.linspace(0.5, 2, 40), np.linspace(1, 0.3, 8))
    Z = X[:4] + 0.05
    f = fit_with_cost_model(ALWAYS_IMPUTE, kernel, X, Y, REG, weights, intercept)
    assert f.report.solver.endswith("imputation")
    total_weight = np.where(np.isnan(Y), 0, weights).max(axis=1).sum()
    mean, variance = compute_dense_prediction(kernel, X, Y, REG * total_weight / weights, Z, intercept)
    assert_allclose(f(Z), mean, atol=1e-9)
    ratios = f.std(Z) ** 2 / variance
    assert_allclose(ratios, ratios[0, 0], rtol=1e-7)


def test_imputation_answers_std_beyond_memory_limit_of_direct_solver():
    X, Y = generate_data(60, 2, 8, 0.2)
    kernel = MATERN * make_definite_matrix(8)
    with rk.limits(memory=5e5):
        f = rk.RKHS(kernel).fit(X[:-1], Y[:-1], noise=0.1, intercept=True)
        assert f.report.solver.endswith("imputation")
        f = f.update(X[-1:], Y[-1:])
        std = f.std(X[:2])
    assert_allclose(std**2, compute_dense_prediction(kernel, X, Y, 0.01, X[:2], intercept=True)[1], rtol=1e-8)


def test_imputation_falls_back_to_direct_solver():
    X, Y = generate_data(40, 2, 8, 0.2)
    kernel = MATERN * make_definite_matrix(8)
    f = fit_with_cost_model(replace(ALWAYS_IMPUTE, max_iterations=2), kernel, X, Y, REG)
    assert not f.report.solver.endswith("imputation")
    assert_allclose(f(X), compute_dense_prediction(kernel, X, Y, REG * len(X), X, intercept=False)[0], atol=1e-9)


@pytest.mark.parametrize(("row_count", "dimension", "output_count"), [(300, 2, 50), (300, 1, 60)])
def test_fit_with_missing_values_needs_few_iterations_and_linear_memory(row_count, dimension, output_count):
    X, Y = generate_data(row_count, dimension, output_count, 0.1)
    matrix = make_definite_matrix(output_count)
    f, peak_bytes = measure_peak_bytes(lambda: rk.RKHS(MATERN * matrix).fit(X, Y, 1e-3))
    residual = Y - MATERN.compute_gram(X) @ f.coef @ matrix - 1e-3 * row_count * f.coef
    assert np.nanmax(abs(residual)) < 1e-10
    assert not f.coef[np.isnan(Y)].any()
    assert f.report.iterations < 30
    assert peak_bytes < 50 * Y.nbytes
