"""Updates of an interpolant with rows that it already has."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(20, 2))
Y = np.sin(5 * X) * [1, 1e-3]
Z = RNG.uniform(size=(5, 2))
KERNEL = rk.Matern(2.5, 0.3)


@pytest.mark.parametrize("kernel", [KERNEL, KERNEL * [[1, 0.5], [0.5, 1]]], ids=["scalar", "coupled"])
@pytest.mark.parametrize("targets", [Y, Y * [1, 0], Y + 1e4], ids=["plain", "zero output", "offset"])
@pytest.mark.parametrize("options", [{}, {"gradients": RNG.normal(size=(20, 2, 2))}], ids=["values", "gradients"])
def test_update_of_loaded_interpolant_accepts_repeated_rows(kernel, targets, options, tmp_path):
    f = rk.RKHS(kernel).interpolate(X, targets, intercept=True, **options)
    f.save(tmp_path / "model")
    for start in f, rk.load(tmp_path / "model"), pickle.loads(pickle.dumps(f)):
        updated = start.update(X, targets, **options).update(X[:3], targets[:3])
        assert len(updated.centers) == 20
        assert_allclose(updated(Z), f(Z), atol=1e-8)


@pytest.mark.parametrize("row", [Y[3] + [1e-4, 0], Y[3] + [0, 1e-7], Y[3] * [1, 0]])
def test_update_of_loaded_interpolant_rejects_conflicting_row(row):
    f = pickle.loads(pickle.dumps(rk.RKHS(KERNEL).interpolate(X, Y)))
    with pytest.raises(ValueError, match="rows 3 and 20"):
        f.update(X[3:4], [row])


def test_update_fills_missing_value_at_repeated_input():
    Y_missing = Y.copy()
    Y_missing[3, 1] = np.nan
    f = pickle.loads(pickle.dumps(rk.RKHS(KERNEL).interpolate(X, Y_missing)))
    assert_allclose(f.update(X[3:4], Y[3:4])(Z), rk.RKHS(KERNEL).interpolate(X, Y)(Z), atol=1e-10)


@pytest.mark.parametrize("kernel", [rk.Matern(2.5, 2.0), rk.Gaussian(0.15)], ids=["Matern", "Gaussian"])
@pytest.mark.parametrize("constant", [0.0, 1e-3])
def test_update_accepts_repeated_rows_of_constant_coupled_output(kernel, constant):
    targets = Y * [1, 0] + [0, constant]
    gradients = np.random.default_rng(1).normal(size=(20, 2, 2)) * [[1], [0]]
    f = rk.RKHS(kernel * [[1, 0.5], [0.5, 1]]).interpolate(X, targets, gradients=gradients, intercept=True)
    updated = pickle.loads(pickle.dumps(f)).update(X, targets, gradients=gradients)
    assert len(updated.centers) == 20
    assert_allclose(updated(X), targets, atol=1e-5)


def test_update_rejects_conflicting_row_of_coupled_output_in_small_units():
    units = np.array([1, 1e-12])
    kernel = KERNEL * (np.array([[1, 0.5], [0.5, 1]]) * np.outer(units, units))
    targets = np.sin(5 * X) * units
    f = pickle.loads(pickle.dumps(rk.RKHS(kernel).interpolate(X, targets)))
    with pytest.raises(ValueError, match="rows 3 and 20"):
        f.update(X[3:4], targets[3:4] * [1, 0])
