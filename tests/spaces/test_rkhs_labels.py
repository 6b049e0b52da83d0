"""Labeled containers in ridge fits, against the same data in NumPy arrays."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import rkspaces as rk

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.uniform(size=(40, 2)), columns=["east", "north"])
Y = pd.DataFrame({"a": np.sin(5 * X.east), "b": 100 + X.north}) + 0.05 * RNG.normal(size=(40, 2))
WEIGHTS = pd.DataFrame(RNG.uniform(0.5, 2, (40, 2)), columns=["a", "b"])
Z = RNG.uniform(size=(5, 2))
SPACE = rk.RKHS(rk.Matern(2.5, 0.5))

exact_and_restricted = pytest.mark.parametrize("centers", [None, 10], ids=["exact", "restricted"])


@exact_and_restricted
def test_fit_matches_noise_and_weights_by_name(centers):
    assert_allclose(SPACE.fit(X, Y, noise=pd.Series({"b": 5.0, "a": 0.01}), centers=centers).noise, [0.01, 5.0])
    for name, options in ("weights", {"reg": 1e-3}), ("noise", {}):
        actual = SPACE.fit(X, Y, centers=centers, **options, **{name: WEIGHTS[["b", "a"]]})
        expected = SPACE.fit(X.to_numpy(), Y.to_numpy(), centers=centers, **options, **{name: WEIGHTS.to_numpy()})
        assert actual.output_names == ("a", "b")
        assert_allclose(actual(Z), expected(Z))


def test_learn_matches_noise_and_its_bounds_by_name():
    assert_allclose(SPACE.learn(X, Y, noise={"b": 5.0, "a": 0.01}).noise, [0.01, 5.0])
    noise = SPACE.learn(X, Y, bounds={"noise": (pd.Series({"b": 2.0, "a": 0.5}), {"b": 3.0, "a": 1.0})}).noise
    assert 0.499 < noise[0] < 1.001
    assert 1.999 < noise[1] < 3.001


def test_update_matches_outputs_by_name_after_load(tmp_path):
    SPACE.fit(X[:30], Y[:30], noise=[0.1, 0.2]).save(tmp_path / "model")
    f = rk.load(tmp_path / "model").update(X[30:35], Y[30:35][["b", "a"]], noise={"b": 0.2, "a": 0.1})
    f = f.with_kernel(SPACE.kernel).update(X[35:], Y[35:][["b", "a"]])
    assert_allclose(f(Z), SPACE.fit(X, Y, noise=[0.1, 0.2])(Z))
    with pytest.raises(ValueError, match="'c'"):
        f.update(X, Y.rename(columns={"b": "c"}))


def test_arithmetic_matches_outputs_by_name():
    gradients = RNG.normal(size=(40, 2, 2))
    f = SPACE.fit(X, Y, 1e-3, gradients=gradients)
    swapped = SPACE.fit(X, Y[["b", "a"]], 1e-3, gradients=gradients[:, ::-1])
    assert_allclose((f + swapped)(Z), 2 * f(Z))
    assert_allclose(f.inner(swapped), f.norm() ** 2)
    coupled = rk.RKHS(SPACE.kernel * [[1, 0.5], [0.5, 2]])
    with pytest.raises(ValueError, match="same order"):
        coupled.fit(X, Y, 1e-3) + coupled.fit(X, Y[["b", "a"]], 1e-3)


def test_function_matches_intercept_by_name():
    assert_allclose(SPACE.function(X, Y, {"b": 2.0, "a": 1.0}).intercept, [1, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda shuffled: SPACE.fit(X, shuffled, 1e-3),
        lambda shuffled: SPACE.fit(X, shuffled, 1e-3, centers=10),
        lambda shuffled: SPACE.fit(X, Y, 1e-3, weights=shuffled.b),
        lambda shuffled: SPACE.fit(X, Y, noise=shuffled.b),
        lambda shuffled: SPACE.fit(X, Y, groups=shuffled.b),
        lambda shuffled: SPACE.interpolate(X, shuffled),
        lambda shuffled: SPACE.path(X, shuffled),
        lambda shuffled: SPACE.learn(X, shuffled),
        lambda shuffled: SPACE.function(X, shuffled),
        lambda shuffled: SPACE.fit(X, Y, 1e-3).update(X, shuffled),
    ],
)
def test_disagreeing_row_indexes_are_rejected(call):
    with pytest.raises(ValueError, match="index"):
        call(Y.sort_values("a"))


@exact_and_restricted
def test_queries_accept_xarray(centers):
    f = SPACE.fit(xr.DataArray(X.to_numpy()), xr.DataArray(Y.to_numpy()), 1e-3, centers=centers)
    for method in f, f.jacobian, f.std, f.cov:
        assert_allclose(method(xr.DataArray(Z)), method(Z))


def test_empty_query_rows_give_nan():
    f = SPACE.fit(X, Y, 1e-3)
    for method in f, f.jacobian, f.std:
        values = method(X.reindex([0, -1, 1]))
        assert np.isnan(values[1]).all()
        assert_allclose(values[::2], method(X[:2]))


@pytest.mark.parametrize("wrap", [pl.from_pandas, lambda values: dd.from_pandas(values, npartitions=3)])
def test_restricted_fit_accepts_dask_and_polars_series(wrap):
    expected = SPACE.fit(X, Y.a, noise=WEIGHTS.a, centers=X[:10])
    for inputs in X, dd.from_pandas(X, npartitions=3):
        actual = SPACE.fit(inputs, wrap(Y.a), noise=wrap(WEIGHTS.a), centers=X[:10])
        assert_allclose([actual(Z), actual.std(Z)], [expected(Z), expected.std(Z)])
    groups = (X.east * 4).astype(int).astype(str)
    expected = SPACE.fit(X, Y.a, weights=WEIGHTS.a, groups=groups, centers=X[:10])
    actual = SPACE.fit(wrap(X), wrap(Y.a), weights=wrap(WEIGHTS.a), groups=wrap(groups), centers=X[:10])
    assert_allclose(actual(Z), expected(Z))


@pytest.mark.parametrize("neighbors", [None, 8])
def test_with_kernel_matches_parameters_by_name(neighbors):
    matrix = pd.DataFrame([[0.3, 0.5], [0.5, 2.0]], index=["b", "a"], columns=["b", "a"])
    labeled = rk.Gaussian({"north": 3.0, "east": 0.5}) * matrix + rk.Matern(1.5).select_inputs(["north"])
    positional = rk.Gaussian([0.5, 3.0]) * np.array([[2.0, 0.5], [0.5, 0.3]]) + rk.Matern(1.5).select_inputs([1])
    actual = SPACE.fit(X, Y, 1e-3, neighbors=neighbors).with_kernel(labeled)
    expected = rk.RKHS(positional).fit(X.to_numpy(), Y.to_numpy(), 1e-3, neighbors=neighbors)
    assert_allclose(actual(Z), expected(Z))


def test_with_kernel_reads_text_only_as_categories():
    table = X.assign(north=np.where(X.north > 0.5, "upper", "lower"))
    site_kernel = rk.Categorical().select_inputs(["north"])
    f = rk.RKHS(rk.Gaussian().select_inputs(["east"]) * site_kernel).fit(table, Y, 1e-3)
    kernel = rk.Matern(1.5).select_inputs(["east"]) * site_kernel
    assert_allclose(f.with_kernel(kernel)(table), rk.RKHS(kernel).fit(table, Y, 1e-3)(table))
    with pytest.raises(ValueError, match="column 'north' of X has text categories"):
        f.with_kernel(rk.Matern(1.5))


@pytest.mark.parametrize("inputs", [["east", "north"], ["north", "east"]])
def test_learn_matches_input_bounds_by_name(inputs):
    kernel = rk.Constant() + rk.Gaussian([1.0, 1.0]).select_inputs(inputs)
    bounds = {"length_scale": (pd.Series({"north": 7.0, "east": 0.1}), {"north": 8.0, "east": 0.11})}
    scales = dict(zip(inputs, rk.RKHS(kernel).learn(X, Y.a, bounds=bounds).kernel.parameters["term1__length_scale"]))
    assert 0.0999 < scales["east"] < 0.1101
    assert 6.999 < scales["north"] < 8.001


def test_function_pairs_rows_of_shuffled_dask_frame():
    left = dd.from_pandas(X.assign(key=range(40)), npartitions=4)
    right = dd.from_pandas(Y.assign(key=range(40))[::-1], npartitions=3)
    table = left.merge(right, on="key").shuffle("east")
    assert_allclose(SPACE.function(table[["east", "north"]], table[["a", "b"]])(Z), SPACE.function(X, Y)(Z))


def test_schur_inverse_matches_outputs_by_name():
    inverse = rk.SchurInverse(
        SPACE.kernel * pd.DataFrame([[0.3, 0.5], [0.5, 2.0]], index=["b", "a"], columns=["b", "a"])
    )
    inverse.append(X[:5])
    gram = np.kron(SPACE.kernel(X[:5]), [[2.0, 0.5], [0.5, 0.3]])
    assert_allclose(inverse.solve(Y[:5]).ravel(), np.linalg.solve(gram, Y[:5].to_numpy().ravel()))


def test_features_match_parameters_by_name():
    actual = rk.Trend(1, scale={"north": 5.0, "east": 1.0}).features(X)
    assert_allclose(actual.values, rk.Trend(1, scale=[1.0, 5.0]).features(X.to_numpy()).values)
