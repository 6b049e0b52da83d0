"""Seeded samples of rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rkspaces.data.subsampling import sample_clustered_rows, sample_covering_rows
from rkspaces.data.training import build_problem


@pytest.mark.parametrize("sample_problem_rows", [sample_covering_rows, sample_clustered_rows])
def test_sample_is_repeatable_and_includes_rare_output(sample_problem_rows):
    Y = np.ones((2000, 2))
    Y[3:, 1] = np.nan
    problem = build_problem(np.arange(2000), Y)
    rows = sample_problem_rows(problem, 120)
    assert_array_equal(rows, np.unique(sample_problem_rows(problem, 120)))
    assert_array_equal(rows[:3], [0, 1, 2])
    assert 120 <= len(rows) <= 140
