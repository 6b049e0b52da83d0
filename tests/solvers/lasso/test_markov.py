"""The solvers for Markov kernels, on change points that several outputs share."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import rkspaces as rk

X = np.arange(1.0, 301)
CHANGE_POINTS = [41, 130, 170, 255]
RNG = np.random.default_rng(0)
TRUE_VALUES = rk.RKBS(rk.Step()).function(CHANGE_POINTS, RNG.choice([-1, 1], (4, 12)), np.arange(12))(X)
Y = TRUE_VALUES + 0.4 * RNG.normal(size=TRUE_VALUES.shape)
SPACE = rk.RKBS(rk.Step())


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_step_kernel_recovers_change_points(missing_fraction):
    targets = np.where(np.random.default_rng(1).uniform(size=Y.shape) < missing_fraction, np.nan, Y)
    f = SPACE.fit(X, targets, 0.1 * SPACE.reg_max(X, targets, intercept=True), intercept=True)
    assert sorted(f.centers[np.argsort(-np.linalg.norm(f.coef, axis=1))[:4], 0]) == CHANGE_POINTS
    assert len(f.centers) < 12 and f.coef.all()
    assert np.sqrt(np.mean((f.refit(X, targets)(X) - TRUE_VALUES) ** 2)) < 0.1
    assert f.space_gap(X, targets, rk.Reals(1)).upper <= 1e-6


def test_step_kernel_fit_matches_group_fused_lasso():
    cp = pytest.importorskip("cvxpy")
    targets = Y[::6, :3]
    levels = cp.Variable((50, 3))
    jumps = cp.sum(cp.norm(levels[1:] - levels[:-1], 2, axis=1))
    value = cp.Problem(cp.Minimize(cp.sum_squares(levels - targets) / 100 + 0.03 * jumps)).solve(cp.CLARABEL)
    f = SPACE.fit(X[::6], targets, 0.03, intercept=True, tol=1e-9)
    assert f.report.objective == approx(value)
    assert_allclose(f(X[::6]), levels.value, atol=1e-3)


def test_change_point_example_prints_change_points(tmp_path, monkeypatch, capsys):
    np.savetxt(tmp_path / "acgh_bladder.csv", np.c_[X, Y], delimiter=",", header="probe and profiles")
    monkeypatch.setattr(sys, "argv", ["change_points.py", "--data", str(tmp_path), "--changes", "5"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "change_points.py"), run_name="__main__")
    table = capsys.readouterr().out.partition("profiles)\n")[2].splitlines()
    assert sorted(int(line.split()[0]) for line in table[:4]) == CHANGE_POINTS
