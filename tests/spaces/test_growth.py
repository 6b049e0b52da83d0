"""Calls whose cost must not grow faster than their input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.growth_cases import MATERN, compute_dense_prediction, generate_data, measure_peak_bytes

import rkspaces as rk
from rkspaces.factorizations.series import SeriesFactorization
from rkspaces.spaces import function


def test_fit_with_interleaved_groups_solves_few_columns(monkeypatch):
    X, Y = generate_data(1200, 1, 1)
    groups = np.random.default_rng(0).permutation(len(X)) // 2
    column_counts = []
    solve_system = SeriesFactorization.solve_system

    def count_columns(self, rhs, **options):
        column_counts.append(rhs.shape[2])
        return solve_system(self, rhs, **options)

    monkeypatch.setattr(SeriesFactorization, "solve_system", count_columns)
    f = rk.RKHS(MATERN).fit(X, Y, groups=groups)
    assert f.report.validation.method == "cross-validation by groups"
    assert sum(column_counts) < 200
    assert_allclose(
        f(X[:9]), compute_dense_prediction(MATERN, X, Y, f.reg * len(X), X[:9], intercept=False)[0], atol=1e-8
    )


def test_add_merges_only_repeated_centers(monkeypatch):
    centers = np.indices((6, 5), float).reshape(2, -1).T
    coef = np.random.default_rng(0).normal(size=(len(centers), 2))
    f, g = (rk.RKHS(MATERN).function(centers[rows], coef[rows]) for rows in (slice(12), slice(12, None)))
    assert_array_equal((f + g - f).centers, g.centers)
    monkeypatch.delattr(function, "find_unique_rows")
    assert_allclose((f + g)(centers), MATERN.compute_gram(centers) @ coef, atol=1e-14)


@pytest.mark.parametrize(("reg", "missing_fraction"), [(1e-3, 0), (None, 0), (1e-3, 0.1)])
def test_fit_on_centers_needs_memory_linear_in_outputs(reg, missing_fraction):
    X, Y = generate_data(100, 2, 600, missing_fraction)
    centers = X[:5]
    f, peak_bytes = measure_peak_bytes(lambda: rk.RKHS(MATERN).fit(X, Y, reg, centers=centers))
    assert peak_bytes < 20 * Y.nbytes
    mask = ~np.isnan(Y[:, -1])
    features = MATERN.compute_gram(X[mask], centers)
    normal = features.T @ features + f.reg * len(X) * MATERN.compute_gram(centers)
    assert_allclose(f.coef[:, -1], np.linalg.solve(normal, features.T @ Y[mask, -1]), rtol=1e-8)
