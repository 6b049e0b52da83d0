"""The conversion of the arguments of `group_lasso`: labels, row indexes, empty rows and extreme scales."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.solvers.lasso.group_lasso import _convert_data

REG = 0.05


@pytest.fixture
def frames():
    rng = np.random.default_rng(0)
    D = pd.DataFrame(rng.normal(size=(40, 4)), columns=list("abcd"), index=np.arange(40) + 100)
    Y = pd.DataFrame(D.to_numpy()[:, :2] + 0.1 * rng.normal(size=(40, 2)), columns=["u", "v"], index=D.index)
    weights = pd.DataFrame(rng.uniform(0.1, 3, (40, 2)), columns=Y.columns, index=D.index)
    return {"D": D, "Y": Y, "weights": weights}


def fit_arrays(frames):
    return rk.group_lasso(**{name: frame.to_numpy() for name, frame in frames.items()}, reg=REG)


def test_group_lasso_matches_weights_to_outputs_by_name(frames):
    actual = rk.group_lasso(frames["D"], frames["Y"], REG, weights=frames["weights"][["v", "u"]])
    assert_allclose(actual.coef, fit_arrays(frames).coef)
    with pytest.raises(ValueError, match="weights has the labels"):
        rk.group_lasso(frames["D"], frames["Y"], REG, weights=frames["weights"].rename(columns={"u": "w"}))


@pytest.mark.parametrize("name", ["D", "Y", "weights"])
def test_group_lasso_rejects_different_row_indexes(frames, name):
    with pytest.raises(ValueError, match="row index"):
        rk.group_lasso(**frames | {name: frames[name][::-1]}, reg=REG)


def test_group_lasso_ignores_empty_rows(frames):
    expected = fit_arrays(frames)
    index = frames["D"].index.insert(3, -1)
    actual = rk.group_lasso(**{name: frame.reindex(index) for name, frame in frames.items()}, reg=REG)
    assert_allclose(actual.coef, expected.coef)
    assert_allclose(actual.dual, np.insert(expected.dual, 3, 0, axis=0))


def test_group_lasso_names_nonfinite_entry(frames):
    frames["D"].iloc[7, 2] = np.nan
    with pytest.raises(ValueError, match="D has nan in row 7, column 'c'"):
        rk.group_lasso(**frames, reg=REG)


@pytest.mark.parametrize("order", ["C", "F"])
def test_design_matrix_is_not_copied(order):
    D = np.ones((30, 20), order=order)
    matrix, _ = _convert_data(D, np.ones(30), None, False)
    assert np.shares_memory(matrix, D)


@pytest.mark.parametrize("loss", ["squared", "norm"])
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(
    ("D_scale", "Y_scale"), [(1, 1e-100), (1, 1e-170), (1e-170, 1), (1e-100, 1e-100), (1e40, 1e-130), (1, 1e170)]
)
def test_group_lasso_scales_with_data_or_rejects_it(frames, D_scale, Y_scale, p, loss):
    D = frames["D"].to_numpy()
    Y = frames["Y"].to_numpy()
    expected = rk.group_lasso(D, Y, REG, p, loss=loss, tol=1e-9)
    reg = REG * D_scale * (Y_scale if loss == "squared" else 1)
    try:
        actual = rk.group_lasso(D_scale * D, Y_scale * Y, reg, p, loss=loss, tol=1e-9)
    except ValueError as error:
        assert "rescale" in str(error)
        return
    assert_allclose(actual.coef * D_scale / Y_scale, expected.coef, atol=1e-4)
    objective_scale = Y_scale**2 if loss == "squared" else Y_scale
    assert_allclose(actual.report.objective / objective_scale, expected.report.objective, rtol=1e-7)
