"""The worked example of Bayesian optimization."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.stats import norm

import rkspaces as rk

EXAMPLE_PATH = str(Path(__file__).parents[1] / "examples" / "bayesian_optimization.py")


def test_example_finds_branin_minimum(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE_PATH, "--evaluations", "24"])
    runpy.run_path(EXAMPLE_PATH, run_name="__main__")
    assert 0 <= float(capsys.readouterr().out.split()[-1]) < 0.02  # random points leave about 1


@pytest.mark.parametrize("best_value", [-0.5, 2.0])
def test_acquisition_loss_is_log_expected_improvement(best_value):
    compute_loss = runpy.run_path(EXAMPLE_PATH)["compute_acquisition_loss"]
    X = np.random.default_rng(0).random((6, 2))
    model = rk.RKHS(rk.Matern(2.5, 0.3)).fit(X, X.sum(axis=1), noise=0.01)
    x = np.array([0.3, 0.6])
    loss, gradient = compute_loss(x, model, best_value, 0.0)
    expected = norm(model([x])[0], model.std([x])[0]).expect(lambda value: best_value - value, ub=best_value)
    assert np.exp(-loss) == pytest.approx(expected, rel=1e-4)
    assert_allclose(gradient, approx_fprime(x, lambda x: compute_loss(x, model, best_value, 0.0)[0]), rtol=1e-4)
