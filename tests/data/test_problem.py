"""Operations on validated data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from rkspaces.data.problem import apply_noise, merge_equal_rows, merge_interpolation_rows, select_outputs
from rkspaces.data.training import build_problem


def test_merge_interpolation_rows_refuses_only_conflicts():
    merged = merge_interpolation_rows(build_problem([5, 6, 5], [[1, np.nan], [2, 3], [1, 4]]))
    assert_array_equal(merged.Y, [[1, 4], [2, 3]])
    with pytest.raises(ValueError, match="rows 0 and 2"):
        merge_interpolation_rows(build_problem([5, 6, 5], [1, 2, 3]))


def test_merge_equal_rows_takes_weighted_means():
    problem = build_problem([6, 5, 6], [[1, np.nan], [2, 3], [5, 4]], [1, 1, 3])
    merged, first_rows, inverse = merge_equal_rows(problem, problem.X)
    assert_array_equal(merged.Y, [[2, 3], [4, 4]])
    assert_array_equal(merged.weights, [[1, 1], [4, 3]])
    assert (first_rows.tolist(), inverse.tolist()) == ([1, 0], [1, 0, 1])


@pytest.mark.parametrize(("noise", "message"), [(1e-170, "too small"), (1e170, "too large")])
def test_apply_noise_refuses_weight_out_of_range(noise, message):
    with pytest.raises(ValueError, match=f"column 1, but that is {message} to square"):
        apply_noise(build_problem([0], [[1, 2]]), np.array([1, noise]))


def test_select_outputs_keeps_names_and_observed_rows():
    selected = select_outputs(build_problem([0, 1, 2], pd.DataFrame({"a": 1, "b": [2, None, 3]})), np.array([1]))
    assert (selected.output_names, selected.weights, selected.rows.tolist()) == (("b",), None, [0, 2])
    assert_array_equal(selected.Y, [[2], [3]])
