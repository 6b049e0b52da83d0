"""Refits without shrinkage, against dense least squares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.sparse_cases import KERNELS, build_dense_problem, make_data

import rkspaces as rk

space = rk.RKBS(KERNELS["scalar"])


@pytest.mark.parametrize("weighting", ["none", "entries"])
@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "repeated gradient"])
def test_refit_matches_dense_least_squares(kernel, weighting):
    X, Y, weights = make_data(40, weighting)
    space = rk.RKBS(KERNELS[kernel])
    intercept = "gradient" not in kernel
    f = space.fit(
        X, Y, space.reg_max(X, Y, weights=weights, intercept=intercept) / 2, weights=weights, intercept=intercept
    )
    g = f.refit(X, Y, weights=weights)
    D, targets, w, _ = build_dense_problem(f.kernel, X, Y, weights)
    D = np.hstack([D.reshape(240, 40, 6)[:, f.support].reshape(240, -1), np.tile(np.eye(6), (40, 1)) * intercept])
    root_weights = np.sqrt(w).ravel()
    expected = D @ np.linalg.lstsq(root_weights[:, None] * D, root_weights * targets.ravel(), rcond=1e-11)[0]
    assert_allclose(root_weights * g(X).ravel(), root_weights * expected, atol=1e-7)
    assert_array_equal(g.centers, f.centers)
    assert (g.reg, g.report.gap) == (0, None)


def test_refit_accepts_other_data_and_empty_support():
    X, Y, _ = make_data()
    f = space.fit(X, Y, 1e-2)
    assert_allclose(f.refit(X[:3], Y[:3])(X[:3]), Y[:3], atol=1e-9)
    assert_allclose(f.refit(X, 1j * f(X)).coef, 1j * f.coef, atol=1e-7)
    assert_allclose(space.fit(X, Y, 1e3, intercept=True).refit(X, 2 * Y).intercept, 2 * Y.mean(axis=0))
    with pytest.raises(ValueError, match="Y has 2 columns, but the function has 6"):
        f.refit(X, Y[:, :2])
