"""The results of every direct ridge solver, against the dense saddle-point system."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.posterior_cases import compute_expected_covariance
from support.ridge_cases import CASES, DenseReference, build_system, compute_refit_residuals, compute_total_weight

from rkspaces import RKHS
from rkspaces.factorizations.planner import Workload, factorize_system

REG = 1e-3
Z = np.random.default_rng(5).uniform(-1, 1, (7, 2))
parametrize_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
parametrize_intercept = pytest.mark.parametrize("intercept", [False, True])


def fit_with_reference(case, intercept):
    X, Y, weights = case.generate_data()
    f = RKHS(case.kernel).fit(X, Y, REG, weights=weights, intercept=intercept)
    return f, DenseReference(case.kernel, X, Y, REG * compute_total_weight(Y, weights), weights, intercept)


def copy_by_pickle(f):
    return pickle.loads(pickle.dumps(f))


@parametrize_case
@parametrize_intercept
def test_fit_and_report_match_reference(case, intercept):
    f, reference = fit_with_reference(case, intercept)
    assert f.report.solver == case.solver
    assert_allclose(f(Z), reference(Z), atol=1e-10)
    assert f(Z).dtype == reference(Z).dtype
    X, Y, weights = case.generate_data()
    loss = np.nansum(reference.weights * abs(f(X) - Y) ** 2) / compute_total_weight(Y, weights)
    assert_allclose(f.report.objective, loss + REG * f.norm() ** 2)
    assert f.report.converged
    assert 0 <= f.report.gap < 1e-18
    assert f.report.iterations == 0


@parametrize_case
def test_log_determinant_matches_reference(case):
    X, Y, weights = case.generate_data()
    shift = REG * compute_total_weight(Y, weights)
    factorization = factorize_system(build_system(case.kernel, X, Y, shift, weights), Workload())
    assert factorization.name == case.solver
    expected = np.linalg.slogdet(DenseReference(case.kernel, X, Y, shift, weights).noisy_gram).logabsdet
    assert_allclose(factorization.compute_log_determinant(), expected)


@parametrize_case
@parametrize_intercept
def test_cov_and_std_match_reference_before_and_after_pickling(case, intercept):
    f, _ = fit_with_reference(case, intercept)
    X, Y, weights = case.generate_data()
    shift = REG * compute_total_weight(Y, weights)
    expected = compute_expected_covariance(case.kernel, X, Y, shift, weights, intercept, Z)
    repeated_queries = np.tile(Z, (3, 1))
    for g in f, copy_by_pickle(f):
        assert_allclose(g.cov(Z), expected, atol=1e-9)
        assert_allclose(g.std(repeated_queries)[:7].ravel() ** 2, expected.diagonal().real, atol=1e-9)


@parametrize_case
@parametrize_intercept
def test_loo_residuals_match_refits(case, intercept):
    f, _ = fit_with_reference(case, intercept)
    X, Y, weights = case.generate_data()
    problem = case.kernel, X, Y, REG * compute_total_weight(Y, weights), weights, intercept
    expected = compute_refit_residuals(*problem, [[0], [1], [2], [3]])
    assert_allclose(f.loo_residuals()[:4], expected[:4], atol=1e-9)
    groups = np.r_[0, 1, 0, 1, 1, 2 : len(X) - 3]
    expected = compute_refit_residuals(*problem, [[0, 2], [1, 3, 4], [5]])
    assert_allclose(f.loo_residuals(groups)[:6], expected[:6], atol=1e-9)


@parametrize_case
@parametrize_intercept
def test_update_matches_fit_on_all_rows(case, intercept):
    expected, reference = fit_with_reference(case, intercept)
    X, Y, weights = case.generate_data()

    def select_weights(rows):
        return None if weights is None else weights[rows]

    initial_weights = select_weights(np.s_[:-4])
    reg = REG * compute_total_weight(Y, weights) / compute_total_weight(Y[:-4], initial_weights)
    f = RKHS(case.kernel).fit(X[:-4], Y[:-4], reg, weights=initial_weights, intercept=intercept)
    initial_values = f(Z)
    for initial in f, copy_by_pickle(f):
        g = initial
        for rows in np.s_[-4:-3, -3:]:
            g = g.update(X[rows], Y[rows], weights=select_weights(rows))
        assert_allclose(g(Z), reference(Z), atol=1e-10)
        assert_allclose(g.std(Z), expected.std(Z), atol=1e-7)
        assert_allclose(g.reg, REG)
        assert (g.support == np.arange(len(X))).all()
    assert (f(Z) == initial_values).all()


@parametrize_case
def test_path_matches_single_fits(case):
    X, Y, weights = case.generate_data()
    path = RKHS(case.kernel).path(X, Y, np.logspace(-4, 0, 8), weights=weights, intercept=True)
    assert_allclose(path.regs, np.logspace(0, -4, 8))
    for f in path[::7]:
        reference = DenseReference(case.kernel, X, Y, f.reg * compute_total_weight(Y, weights), weights, True)
        assert_allclose(f(Z), reference(Z), atol=1e-9)


@parametrize_case
@parametrize_intercept
@pytest.mark.parametrize("scheme", ["groups", "cv"])
def test_validation_errors_match_refits(case, intercept, scheme):
    X, Y, weights = case.generate_data()
    labels = np.arange(len(X)) % (9 if scheme == "groups" else 2)
    test_sets = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    options = {"groups": labels} if scheme == "groups" else {"cv": [test_sets, test_sets[::-1]]}
    f = RKHS(case.kernel).fit(X, Y, weights=weights, intercept=intercept, **options)
    validation = f.report.validation
    total_weight = compute_total_weight(Y, weights)
    assert_allclose(validation.errors[validation.regs == f.reg], validation.errors.min(), rtol=1e-4)
    index = np.argmin(abs(np.log(validation.regs / 1e-3)))
    shift = validation.regs[index] * total_weight
    residuals = compute_refit_residuals(case.kernel, X, Y, shift, weights, intercept, test_sets)
    entry_weights = 1 if weights is None else weights.reshape(len(X), -1)
    expected = np.nansum(entry_weights * abs(residuals) ** 2) / total_weight
    assert_allclose(validation.errors[index], expected, rtol=1e-7)
