"""Records and warnings."""

import numpy as np
import pytest

import rkspaces as rk


def test_undecided_verdict_has_no_truth_value():
    with pytest.raises(ValueError, match="undecided"):
        bool(rk.Verdict(None, "no rule applies"))


def test_convergence_warning_points_at_caller():
    x = np.linspace(0, 20, 200)
    with pytest.warns(rk.ConvergenceWarning) as caught:
        rk.RKBS(rk.Gaussian(0.5)).fit(x, np.sin(3 * x), 1e-6, max_iter=1)
    assert caught[0].filename == __file__
