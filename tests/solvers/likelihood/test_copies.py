import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood.copies import find_originals


def sample_replicates(replicate_count):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.uniform(size=40), replicate_count)
    return x, np.sin(6 * x) + 0.2 * rng.normal(size=len(x))


def test_find_originals_separates_copies_from_replicates():
    x, y = sample_replicates(2)
    rows = np.r_[:80, 1:80:2]
    assert_array_equal(find_originals(build_problem(x[rows], y[rows])), rows)


def test_find_originals_keeps_replicates_that_tie_by_rounding():
    x, y = sample_replicates(5)
    assert find_originals(build_problem(x, y.round(1))) is None


def test_find_originals_keeps_near_rows_among_which_signal_varies():
    rng = np.random.default_rng(0)
    x = np.sort(np.arange(20.0)[:, None] + 1e-4 * rng.uniform(size=(20, 10)), axis=None)
    y = np.repeat(rng.normal(size=20), 10) + (np.arange(200) % 10 == 9)
    assert find_originals(build_problem(x, y)) is None


def test_learn_estimates_noise_from_replicates_despite_copies():
    x, y = sample_replicates(2)
    rows = np.r_[:80, :80]
    space = rk.RKHS(rk.Matern(1.5))
    assert_allclose(space.learn(x[rows], y[rows]).noise, space.learn(x, y).noise, rtol=1e-3)
