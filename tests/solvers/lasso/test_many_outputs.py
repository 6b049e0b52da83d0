"""Sparse fits with many outputs, whose solvers must not couple them into one dense system."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.designs.reduced import ReducedProblem

KERNEL = rk.Matern(2.5, 0.5)


def generate_data(n, output_count, missing_fraction=0.0):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 2))
    Y = np.sin(2 * X @ rng.normal(size=(2, output_count))) + 0.1 * rng.normal(size=(n, output_count))
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    return X, Y


@pytest.mark.parametrize("case", ["scattered", "regional", "complex", "singular"])
def test_mixed_outputs_with_missing_values_are_not_coupled(case, monkeypatch):
    output_count = 24
    X, Y = generate_data(120, output_count, 0.1)
    rng = np.random.default_rng(1)
    mixing = np.eye(output_count) + 0.2 * rng.normal(size=(output_count, output_count))
    if case == "regional":
        Y[X @ rng.normal(size=(2, output_count)) > 0.3] = np.nan
    elif case == "complex":
        mixing = mixing + 0.2j * rng.normal(size=mixing.shape)
    elif case == "singular":
        mixing = mixing[:, :5] @ mixing[:5]
    space = rk.RKBS(KERNEL * mixing)
    reg = space.reg_max(X, Y, intercept=True) / 100
    monkeypatch.delattr(ReducedProblem, "couple_outputs")
    f = space.fit(X, Y, reg, intercept=True, tol=1e-8)
    residual = np.where(np.isnan(Y), 0, Y - f(X))
    scores = np.linalg.norm(KERNEL(X) @ residual @ mixing.conj(), axis=1) / (len(X) * reg)
    assert scores.max() < 1 + 1e-6
    assert_allclose(scores[f.support], 1, atol=1e-6)


def test_coupled_outputs_are_refused_before_allocation():
    X, Y = generate_data(120, 50, 0.1)
    space = rk.RKBS(KERNEL * (np.eye(50) + 0.1))
    with rk.limits(memory=2e7), pytest.raises(MemoryError, match="centers with coupled outputs"):
        space.fit(X, Y, 1e-3, solver="cd")


@pytest.mark.parametrize("missing_fraction", [0.0, 0.1])
def test_lasso_on_many_outputs_equals_separate_fits(missing_fraction):
    X, Y = generate_data(60, 40, missing_fraction)
    gains = np.linspace(0.5, 2, 40)
    f = rk.RKBS(KERNEL * np.diag(gains), 1).fit(X, Y, 1e-3, tol=1e-9, solver="semismooth")
    for output in 0, 17, 39:
        reg = 1e-3 * len(X) / np.isfinite(Y[:, output]).sum()
        expected = rk.RKBS(KERNEL * gains[output]).fit(X, Y[:, output], reg, centers=X, tol=1e-9)
        assert_allclose(f(X)[:, output], expected(X), atol=1e-4)


def test_norm_loss_needs_memory_linear_in_outputs():
    X, Y = generate_data(40, 150)
    space = rk.RKBS(KERNEL)
    reg = space.reg_max(X, Y, loss="norm") / 5
    with rk.limits(memory=1e7):  # one T x T block for each row would take 7 MB, in three copies
        f = space.fit(X, Y, reg, loss="norm")
    residual = Y - f(X)
    objective = np.linalg.norm(residual, axis=1).mean() + reg * np.linalg.norm(f.coef, axis=1).sum()
    assert f.report.gap <= 1e-6
    assert_allclose(f.report.objective, objective, rtol=1e-10)
