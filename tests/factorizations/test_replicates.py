"""Fits and likelihoods on repeated inputs, against dense matrices of all rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from support.growth_cases import MATERN, compute_dense_prediction, compute_full_gram, generate_data, measure_peak_bytes
from support.ridge_cases import make_definite_matrix

import rkspaces as rk
from rkspaces.factorizations.differentiable import DifferentiableCholesky
from rkspaces.factorizations.planner import LIKELIHOOD_WORKLOAD, Workload, factorize_system
from rkspaces.factorizations.system import System

KERNELS = {
    "scalar": MATERN,
    "separable": MATERN * make_definite_matrix(2),
    "hermitian": MATERN * make_definite_matrix(2, kind=complex),
    "sum": MATERN * make_definite_matrix(2) + rk.Exponential() * make_definite_matrix(2, 1),
}


def build_system(kernel, missing_fraction):
    X, Y = generate_data(200, 2, 2, missing_fraction, point_count=70)
    noise = np.random.default_rng(1).uniform(0.1, 1, Y.shape if missing_fraction else (len(X), 1))
    return System(kernel, X, 2, np.where(np.isnan(Y), np.inf, noise) if missing_fraction else noise)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("name", KERNELS)
def test_replicate_factorization_matches_dense_inverse(name, missing_fraction):
    system = build_system(KERNELS[name], missing_fraction)
    factorization = factorize_system(system, Workload())
    assert factorization.name.endswith("replicates")
    matrix = system.compute_observed_gram() + np.diag(system.observed_noise)
    mask = system.observed_mask.ravel()
    inverse = np.zeros((len(mask), len(mask)), matrix.dtype)
    inverse[np.ix_(mask, mask)] = np.linalg.inv(matrix)
    rhs = np.random.default_rng(2).normal(size=(*system.shape, 3))
    assert_allclose(factorization.solve_system(rhs).values.reshape(-1, 3), inverse @ rhs.reshape(-1, 3), atol=1e-11)
    assert_allclose(factorization.compute_log_determinant(), np.linalg.slogdet(matrix).logabsdet, rtol=1e-12)
    rows = np.argsort(system.X[:, 0]).reshape(-1, 5)
    indices = system.expand_rows(rows)
    assert_allclose(
        factorization.compute_inverse_blocks(rows), inverse[indices[..., None], indices[:, None]], atol=1e-11
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("name", KERNELS)
def test_replicate_gradient_matches_gradient_on_all_rows(name, missing_fraction):
    system = build_system(KERNELS[name], missing_fraction)
    rhs = np.random.default_rng(2).normal(size=(*system.shape, 3)).astype(system.kernel.dtype)
    factorization = factorize_system(system, LIKELIHOOD_WORKLOAD)
    assert factorization.name.endswith("replicates")
    actual = factorization.compute_gradient(rhs, 3)
    expected = DifferentiableCholesky(system).compute_gradient(rhs, 3)
    assert_allclose(actual.noise, expected.noise, atol=1e-9)
    for actual_term, expected_term in zip(actual.terms, expected.terms, strict=True):
        assert_allclose(actual_term.atom["length_scale"], expected_term.atom["length_scale"], rtol=1e-9)
        hermitian_parts = [term.matrix + term.matrix.conj().T for term in (actual_term, expected_term)]
        assert_allclose(*hermitian_parts, rtol=1e-9)


@pytest.mark.parametrize("name", ["scalar", "separable"])
def test_fit_and_update_on_replicates_match_dense_posterior(name):
    X, Y = generate_data(260, 2, 2, 0.1, point_count=30)
    Z = X[:5] + 0.05
    f = rk.RKHS(KERNELS[name]).fit(X[:250], Y[:250], noise=0.1, intercept=True).update(X[250:], Y[250:])
    mean, variance = compute_dense_prediction(KERNELS[name], X, Y, 0.01, Z, intercept=True)
    assert_allclose(f(Z), mean, atol=1e-9)
    assert_allclose(f.std(Z) ** 2, variance, atol=1e-9)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_validation_errors_on_replicates_match_refits(missing_fraction, cv):
    X, Y = generate_data(200, 2, 2, missing_fraction, point_count=10)
    Y[np.isnan(Y).all(axis=1)] = 0
    labels = np.unique(X[:, 0], return_inverse=True)[1] if cv is None else np.arange(len(X)) % cv
    splits = [(np.flatnonzero(labels != label), np.flatnonzero(labels == label)) for label in range(labels.max() + 1)]
    f = rk.RKHS(MATERN).fit(X, Y, intercept=True, cv=cv and splits)
    validation = f.report.validation
    expected = 0
    for train, test in splits:
        mean = compute_dense_prediction(MATERN, X[train], Y[train], f.reg * len(X), X[test], intercept=True)[0]
        expected += np.nansum((mean - Y[test]) ** 2) / len(X)
    assert_allclose(validation.errors[validation.regs == f.reg], [expected], rtol=1e-8)


def test_fit_selects_reg_on_replicates_in_linear_memory():
    X, Y = generate_data(10_000, 2, 2, point_count=50)
    f, peak_bytes = measure_peak_bytes(lambda: rk.RKHS(MATERN).fit(X, Y))
    assert f.report.validation.method == "leave-one-out by near-duplicates"
    assert peak_bytes < 50 * Y.nbytes


def test_learn_keeps_scatter_of_replicates_in_likelihood():
    X, Y = generate_data(240, 2, 2, point_count=20)
    f = rk.RKHS(MATERN).learn(X, Y, intercept=False)
    covariance = compute_full_gram(f.kernel, X, X, 2) + np.diag(np.tile(f.noise**2, len(X)))
    assert_allclose(f.log_likelihood, multivariate_normal(cov=covariance).logpdf(Y.ravel()), rtol=1e-9)
    assert_allclose(f.noise, 0.1, rtol=0.15)


def test_learn_on_replicates_needs_linear_memory():
    X, Y = generate_data(3000, 2, 2, point_count=50)
    with rk.limits(memory=5e6):
        _, peak_bytes = measure_peak_bytes(lambda: rk.RKHS(MATERN).learn(X, Y))
    assert peak_bytes < 5e6
