"""Labeled parameters and output matrices are matched to the data by name."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.uniform(size=(20, 2)), columns=["a", "b"])
Y = pd.DataFrame(RNG.normal(size=(20, 2)), columns=["u", "v"])
A = np.array([[4.0, 1.0], [1.0, 0.5]])
REVERSED_A = pd.DataFrame(A[::-1, ::-1], index=["v", "u"], columns=["v", "u"])
ORDERED_A = REVERSED_A.loc[["u", "v"], ["u", "v"]]


def compute_fitted_values(kernel, space=rk.RKHS):
    return space(kernel).fit(X, Y, 0.01)(X)


@pytest.mark.parametrize("container", [dict, pd.Series])
@pytest.mark.parametrize(
    "build_kernel",
    [
        lambda values: rk.Matern(1.5, values),
        lambda values: rk.Gaussian().with_parameters(length_scale=values) * A + rk.Constant(),
        lambda values: rk.Periodic(values, values).with_parameters(period=2.0) * rk.Trend(1, values, values),
        lambda values: rk.Warped(rk.Gaussian(values), values),
        lambda values: rk.CurlFree(rk.Gaussian(values)),
    ],
)
def test_per_input_parameter_matches_columns_by_name(build_kernel, container):
    kernel = pickle.loads(pickle.dumps(build_kernel(container({"b": 2.0, "a": 0.3}))))
    assert_allclose(compute_fitted_values(kernel), compute_fitted_values(build_kernel([0.3, 2.0])))
    assert_allclose(kernel(X), build_kernel([0.3, 2.0])(X))
    assert_allclose(kernel(X.to_numpy()), build_kernel([2.0, 0.3])(X))


def test_labeled_parameter_follows_selected_inputs():
    kernel = rk.Gaussian({"a": 0.3, "b": 2.0}).select_inputs([1, 0])
    assert_allclose(kernel(X), rk.Gaussian([0.3, 2.0])(X))


def test_input_matrix_matches_columns_by_name():
    kernel = rk.Anisotropic(rk.Gaussian(), pd.DataFrame(A[:, ::-1], columns=["b", "a"]))
    assert_allclose(kernel(X), rk.Gaussian()(X.to_numpy() @ A.T))


def test_default_labels_and_integer_keys_are_positions():
    expected = rk.Gaussian([0.3, 2.0])(X)
    assert_array_equal(rk.Gaussian(pd.Series([0.3, 2.0]))(X), expected)
    assert_array_equal(rk.Gaussian({1: 2.0, 0: 0.3})(X.to_numpy()), expected)


@pytest.mark.parametrize("space", [rk.RKHS, rk.RKBS])
@pytest.mark.parametrize(
    "build_kernel",
    [
        lambda first, second: rk.Gaussian() * first,
        lambda first, second: 2 * (rk.Gaussian() * first + rk.Exponential() * second + rk.Constant() * A) / 3,
        lambda first, second: (rk.Gaussian() * first * rk.Cosine(1.0)).with_parameters(factor0__length_scale=0.5),
        lambda first, second: rk.Warped(rk.Gaussian() * first) + rk.Gaussian().with_parameters(length_scale=2.0),
        lambda first, second: rk.Monomials([[0, 0], [1, 0]], [first, second]) + rk.Gaussian(),
    ],
)
def test_output_matrix_matches_outputs_by_name(build_kernel, space):
    kernel = pickle.loads(pickle.dumps(build_kernel(REVERSED_A, ORDERED_A)))
    assert_allclose(compute_fitted_values(kernel, space), compute_fitted_values(build_kernel(A, A), space))


def test_learn_keeps_fixed_labeled_parameters_in_data_order():
    kernel = rk.Gaussian(pd.Series({"b": 2.0, "a": 0.3})) * REVERSED_A
    f = rk.RKHS(kernel).learn(X, Y, fixed=["length_scale", "matrix"])
    assert f.kernel == rk.Gaussian([0.3, 2.0]) * A


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (rk.Gaussian({"a": 1, "c": 2}), r"length_scale has the labels \['a', 'c'\], but \['a', 'b'\] were expected"),
        (rk.Gaussian() * ORDERED_A.rename(index={"v": "w"}, columns={"v": "w"}), r"matrix has the labels \['u', 'w'\]"),
    ],
)
def test_unknown_label_is_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        compute_fitted_values(kernel)
