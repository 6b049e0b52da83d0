"""Validation and alignment of training data, in memory and streamed."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import rkspaces as rk
from rkspaces.data.dataset import build_dataset
from rkspaces.data.problem import apply_noise
from rkspaces.data.training import build_problem, convert_training_data

X = pd.DataFrame({"u": [0.0, 1, 2], "v": [5.0, 3, 4]})
Y = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]})


def read_in_memory(X, Y, weights=None, **options):
    data = convert_training_data(X, Y, weights, **options)
    return data.problem if data.noise is None else apply_noise(data.problem, data.noise, data.stride)


def read_streamed_blocks(X, Y, weights=None, **options):
    return build_dataset(X, Y, weights, **options).read_block(slice(0, len(X)))


every_reader = pytest.mark.parametrize("read_problem", [read_in_memory, read_streamed_blocks])


@pytest.mark.parametrize(
    ("X", "Y", "weights", "message"),
    [
        ([[0, 1], [2, np.inf]], [1, 2], None, "X has inf in row 1, column 1"),
        (np.ma.masked_equal([0, 1], 1), [1, 2], None, "X has nan in row 1"),
        ([[0, 1], [2, np.nan]], [1, np.nan], None, "X has nan in row 1, column 1"),
        ([0, 1j], [1, 2], None, "X is complex"),
        ([[0, 1], [2]], [1, 2], None, "X must be a rectangular array"),
        (pd.DataFrame({"x": [1, 2], "site": ["a", "b"]}), [1, 2], None, "column 'site' of X .* the text 'a'"),
        (["1", "2"], [1, 2], None, "the text '1'"),
        ([], [], None, "X has no rows"),
        (np.ones((2, 1, 1)), [1, 2], None, r"X has shape \(2, 1, 1\)"),
        ([0, 1], [1, -np.inf], None, "Y has -inf in row 1"),
        ([0, 1], pd.Series([1, np.inf], name="depth"), None, "Y has inf in row 1, column 'depth'"),
        ([0, 1], [1, 2, 3], None, "Y has 3 rows, but X has 2"),
        ([0, 1], [[1, np.nan], [2, 3]], [1, 0], "column 1 of Y is never observed"),
        ([0, 1], pd.DataFrame({"a": [1, 2], "b": None}), None, "column 'b' of Y is never observed"),
        ([0, 1], [1, 2], [1, -1], "weights has -1.0 in row 1"),
        ([0, 1], [1, 2], [1, np.nan], "weights has nan in row 1"),
        ([0, 1], [1, 2], [1, 1, 1], r"weights has shape \(3,\)"),
    ],
)
def test_build_problem_names_cause_of_error(X, Y, weights, message):
    with pytest.raises(ValueError, match=message):
        build_problem(X, Y, weights)


def test_build_problem_drops_rows_without_weight():
    problem = build_problem([0, 1, 2, 3], [[1, 2], [np.nan, np.nan], [3, np.nan], [9, 9]], [2, 1, 3, 0])
    assert_array_equal(problem.rows, [0, 2])
    assert_array_equal(problem.weights, [[2, 2], [3, 0]])
    assert_array_equal(problem.Y, [[1, 2], [3, 0]])
    assert problem.total_weight == 5


@every_reader
def test_empty_row_is_dropped_unless_it_has_gradient(read_problem):
    problem = read_problem([0, np.nan, 2], [1, np.nan, 3], [2, np.nan, 2], gradients=[4, np.nan, 6])
    assert_array_equal(problem.rows, [0, 2])
    assert_array_equal(problem.Y, [[1, 4], [3, 6]])
    with pytest.raises(ValueError, match="X has nan in row 1"):
        read_problem([0, np.nan, 2], [1, np.nan, 3], gradients=[4, 5, 6])


@every_reader
@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (pd.Series({"b": 0.5, "a": 1}), [[1, 4], [1, 4]]),
        (pd.Series({"row 0": 0.5, "row 1": 1}), [[4, 4], [1, 1]]),
        ([0.5, 1], [[4, 1], [4, 1]]),
    ],
)
def test_noise_index_decides_its_axis_for_square_data(read_problem, noise, expected):
    square = Y[:2].set_axis(["row 0", "row 1"])
    assert_array_equal(read_problem([0, 1], square, noise=noise).entry_weights, expected)


@every_reader
def test_gradient_axes_match_by_name(read_problem):
    gradients = xr.DataArray(
        np.arange(12).reshape(3, 2, 2), {"row": range(3), "output": ["a", "b"], "input": ["u", "v"]}
    )
    expected = read_problem(X, Y, gradients=gradients.values)
    assert_array_equal(read_problem(X, Y, gradients=gradients[:, ::-1, ::-1]).Y, expected.Y)
    derivatives = pd.DataFrame(gradients.values[:, 0], columns=["u", "v"])
    assert_array_equal(read_problem(X, Y.a, gradients=derivatives[["v", "u"]]).Y, expected.Y[:, :3])
    assert_array_equal(read_problem(X, Y.a, gradients=derivatives.add_prefix("da/d")).Y, expected.Y[:, :3])


@every_reader
@pytest.mark.parametrize("weights", [Y[["a", "b"]], Y[["b", "a"]], Y[["b", "a"]].to_numpy()])
def test_reference_reorders_outputs_with_their_weights(read_problem, weights):
    labels = {"flat": False, "columns": ("u", "v"), "output_names": ("a", "b"), "date_columns": ()}
    reference = SimpleNamespace(kernel=rk.Gaussian(), centers=np.empty((0, 2)), coef=np.empty((0, 2)), **labels)
    problem = read_problem(X, Y[["b", "a"]], weights, reference=reference)
    assert problem.output_names == ("a", "b")
    assert_array_equal(problem.Y, Y)
    assert_array_equal(problem.weights, Y)
