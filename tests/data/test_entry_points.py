"""Every public call that takes data converts, aligns and labels it in the same way."""

import io
from functools import cache

import dask
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support.containers import TABLES

import rkspaces as rk
from rkspaces.estimators import RKBSRegressor, RKHSRegressor

ROW_COUNT = 24
TIMES = pd.date_range("2024-03-01", periods=ROW_COUNT, freq="6h", tz="Europe/Paris")
LOAD = np.arange(ROW_COUNT) * 7 % 10
SECONDS = 1709247600 + 21600.0 * np.arange(ROW_COUNT)
PHASE = np.arange(ROW_COUNT) / 4
JITTER = 0.1 * np.random.default_rng(0).normal(size=(2, ROW_COUNT))

X = pd.DataFrame({"time": TIMES, "load": LOAD})
Y = pd.DataFrame({"a": np.sin(PHASE) + JITTER[0], "b": 3 + LOAD / 9 + np.cos(PHASE) + JITTER[1]})
WEIGHTS = pd.DataFrame({"a": 1 + np.arange(ROW_COUNT) % 3, "b": 4 - np.arange(ROW_COUNT) % 4})
GROUPS = pd.Series(list("uvwx") * 6, name="site")
POINTS = np.column_stack([SECONDS, LOAD])
CENTERS = POINTS[::3]

KERNEL = rk.Matern(1.5, [2e5, 20])
COUPLED = KERNEL * np.array([[1, 0.3], [0.3, 2]])
RIDGE = rk.RKHS(COUPLED)
SPARSE = rk.RKBS(COUPLED)
DOMAIN = rk.Points(POINTS)


def fit_estimator(estimator, X, Y, weights):
    return clone(estimator).fit(X, Y, weights).function_


FITS = {
    "RKHS.fit": lambda X, Y, weights: RIDGE.fit(X, Y, 1e-3, weights=weights),
    "RKHS.fit validated": lambda X, Y, weights: RIDGE.fit(X, Y, weights=weights),
    "RKHS.fit noise": lambda X, Y, noise: RIDGE.fit(X, Y, noise=noise),
    "RKHS.fit centers": lambda X, Y, weights: RIDGE.fit(X, Y, 1e-3, weights=weights, centers=CENTERS),
    "RKHS.fit centers noise": lambda X, Y, noise: RIDGE.fit(X, Y, noise=noise, centers=8),
    "RKHS.path": lambda X, Y, weights: RIDGE.path(X, Y, [1e-3], weights=weights)[0],
    "RKHS.path centers": lambda X, Y, weights: RIDGE.path(X, Y, [1e-3], weights=weights, centers=8)[0],
    "RKHS.interpolate": lambda X, Y, _: RIDGE.interpolate(X, Y),
    "RKHS.learn": lambda X, Y, weights: rk.RKHS(KERNEL).learn(X, Y, weights=weights),
    "RKBS.fit": lambda X, Y, weights: SPARSE.fit(X, Y, 1e-2, weights=weights, tol=1e-10),
    "RKBS.fit centers": lambda X, Y, weights: SPARSE.fit(X, Y, 1e-2, weights=weights, centers=CENTERS, tol=1e-10),
    "RKBS.fit count": lambda X, Y, weights: SPARSE.fit(X, Y, 1e-2, weights=weights, centers=8, tol=1e-10),
    "RKBS.fit domain": lambda X, Y, weights: SPARSE.fit(X, Y, 1e-2, weights=weights, domain=DOMAIN, tol=1e-10),
    "RKBS.path": lambda X, Y, weights: SPARSE.path(X, Y, [1e-2], weights=weights, tol=1e-10)[0],
    "RKBS.interpolate": lambda X, Y, _: SPARSE.interpolate(X, Y),
    "dual.interpolate": lambda X, Y, _: SPARSE.dual.interpolate(X, Y),
    "compress": lambda X, Y, weights: rk.compress(KERNEL, X, Y, 5, weights=weights),
    "compress ridge": lambda X, Y, weights: rk.compress(KERNEL, X, Y, 5, weights=weights, reg=1e-3),
    "select_refinement": lambda X, Y, weights: rk.select_refinement([KERNEL], X, Y, weights=weights),
    "RKHSRegressor": lambda X, Y, weights: fit_estimator(RKHSRegressor(), X, Y, weights),
    "RKHSRegressor kernel": lambda X, Y, weights: fit_estimator(RKHSRegressor(KERNEL, 0.1), X, Y, weights),
    "RKBSRegressor": lambda X, Y, weights: fit_estimator(RKBSRegressor(KERNEL, 0.01), X, Y, weights),
}


@cache
def fit_labeled_data(name):
    return FITS[name](X, Y, WEIGHTS)


@cache
def fit_labeled_estimator():
    return RKHSRegressor(KERNEL, 0.1).fit(X, Y)


def get_bounds(bounds):
    return bounds.lower, bounds.upper


CALLS_AFTER_FIT = {
    "update": lambda X, Y, weights: fit_labeled_data("RKHS.fit").update(X, Y, weights=weights)(POINTS),
    "update noise": lambda X, Y, noise: fit_labeled_data("RKHS.fit noise").update(X, Y, noise=noise)(POINTS),
    "refit": lambda X, Y, weights: fit_labeled_data("RKBS.fit").refit(X, Y, weights=weights)(POINTS),
    "space_gap": lambda X, Y, weights: get_bounds(
        fit_labeled_data("RKBS.fit").space_gap(X, Y, DOMAIN, weights=weights)
    ),
    "relaxed_bound": lambda X, Y, weights: get_bounds(
        fit_labeled_data("RKBS.fit").relaxed_bound(X, Y, DOMAIN, weights=weights)
    ),
    "score": lambda X, Y, weights: fit_labeled_estimator().score(X, Y, weights),
}
CALLS = {
    **{name: lambda *arguments, fit=fit: fit(*arguments)(POINTS) for name, fit in FITS.items()},
    **CALLS_AFTER_FIT,
    "reg_max": lambda X, Y, weights: SPARSE.reg_max(X, Y, weights=weights),
}

every_call = pytest.mark.parametrize("name", CALLS)
every_table = pytest.mark.parametrize("build_table", TABLES.values(), ids=TABLES)
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@cache
def compute_expected_result(name):
    return CALLS[name](POINTS, Y.to_numpy(), WEIGHTS.to_numpy(float))


def assert_matches_arrays(name, *arguments):
    assert_allclose(CALLS[name](*arguments), compute_expected_result(name), atol=1e-5)


@every_call
@every_table
def test_table_gives_result_of_float64_copy(name, build_table):
    assert_matches_arrays(name, *map(build_table, (X, Y, WEIGHTS[["b", "a"]])))


@every_call
def test_xarray_gives_result_of_float64_copy(name):
    inputs = X.assign(time=SECONDS)
    assert_matches_arrays(name, *map(xr.DataArray, (inputs, Y, WEIGHTS[["b", "a"]])))


@every_call
@pytest.mark.parametrize("table", ["pandas", "polars"])
def test_empty_rows_are_ignored(name, table):
    rows = [-1, *range(10), -1, *range(10, ROW_COUNT), -1]
    padded = (TABLES[table](frame.reindex(rows).reset_index(drop=True)) for frame in (X, Y, WEIGHTS))
    assert_matches_arrays(name, *padded)


@every_call
def test_permuted_row_index_is_refused(name):
    with pytest.raises(ValueError, match="row index of Y differs from that of X"):
        CALLS[name](X, Y.sort_values("a"), WEIGHTS)
    if "interpolate" not in name:
        with pytest.raises(ValueError, match="row index of (weights|noise|sample_weight) differs"):
            CALLS[name](X, Y, WEIGHTS[::-1])


@every_call
def test_invalid_cell_is_named(name):
    with pytest.raises(ValueError, match="column 'b' of Y .* '#N/A' in row 5"):
        CALLS[name](X, Y.assign(b=["1"] * 5 + ["#N/A"] * (ROW_COUNT - 5)), WEIGHTS)


@pytest.mark.parametrize("name", CALLS_AFTER_FIT)
def test_outputs_of_new_data_match_by_name(name):
    assert_matches_arrays(name, X, Y[["b", "a"]], WEIGHTS)
    with pytest.raises(ValueError, match=r"\['a', 'c'\].*\['a', 'b'\]"):
        CALLS[name](X, Y.rename(columns={"b": "c"}), WEIGHTS)
    with pytest.raises(ValueError, match=r"\['load', 'time'\].*\['time', 'load'\]"):
        CALLS[name](X[["load", "time"]], Y, WEIGHTS)


@pytest.mark.parametrize("name", FITS)
def test_function_keeps_labels(name, tmp_path):
    f = fit_labeled_data(name)
    f.save(tmp_path / "model.rks")
    for derived in f, 2 * f, f - f, rk.load(tmp_path / "model.rks"):
        assert (derived.columns, derived.output_names, derived.date_columns) == (("time", "load"), ("a", "b"), (0,))


def test_refinement_and_update_keep_labels():
    f = fit_labeled_data("RKHS.fit")
    refined = f.refine(COUPLED + rk.Constant(), rk.Reals(2))
    for derived in refined, refined.coarsen(COUPLED, rk.Reals(2)), f.update(POINTS[:1], [[0, 0]]):
        assert (derived.columns, derived.output_names, derived.date_columns) == (("time", "load"), ("a", "b"), (0,))


@pytest.mark.parametrize("space", [rk.RKHS(KERNEL), rk.RKBS(KERNEL)], ids=["RKHS", "RKBS"])
def test_sum_and_constructor_match_outputs_by_name(space):
    f = space.function(X, Y, pd.Series({"b": 2, "a": 1}))
    assert_array_equal(f.intercept, [1, 2])
    assert_allclose((f + space.function(X, Y[["b", "a"]], [2, 1]))(X), 2 * f(X))
    with pytest.raises(ValueError, match="row index"):
        space.function(X, Y[::-1])


PER_OUTPUT_CALLS = {
    "fit": lambda noise: RIDGE.fit(X, Y, noise=noise)(X),
    "fit centers": lambda noise: RIDGE.fit(X, Y, noise=noise, centers=8)(X),
    "update": lambda noise: fit_labeled_data("RKHS.fit noise").update(X, Y, noise=noise)(X),
    "learn": lambda noise: rk.RKHS(KERNEL).learn(X, Y, noise=noise)(X),
    "learn bounds": lambda low: rk.RKHS(KERNEL).learn(X, Y, bounds={"noise": (low, 10)}).noise,
    "alpha": lambda alpha: RKHSRegressor(KERNEL, alpha).fit(X, Y).predict(X),
}


@pytest.mark.parametrize("call", PER_OUTPUT_CALLS.values(), ids=PER_OUTPUT_CALLS)
@pytest.mark.parametrize("build_values", [pd.Series, dict, pl.DataFrame])
def test_per_output_argument_matches_by_name(call, build_values):
    assert_allclose(call(build_values({"b": 0.9, "a": 0.3})), call([0.3, 0.9]))
    with pytest.raises(ValueError, match=r"\['c', 'a'\]"):
        call(build_values({"c": 0.9, "a": 0.3}))


GROUPED_CALLS = {
    "RKHS": lambda *data, **options: RIDGE.fit(*data, **options).reg,
    "RKHS centers": lambda *data, **options: RIDGE.fit(*data, centers=CENTERS, **options).reg,
    "RKBS": lambda *data, **options: SPARSE.fit(*data, **options).reg,
    "RKBS centers": lambda *data, **options: SPARSE.fit(*data, centers=CENTERS, **options).reg,
    "select_refinement": lambda *data, **options: rk.select_refinement([KERNEL], *data, **options).reg,
    "RKHSRegressor": lambda *data, groups, cv=None: RKHSRegressor(KERNEL, cv=cv).fit(*data, groups=groups).alpha_,
    "RKBSRegressor": lambda *data, groups, cv=None: RKBSRegressor(KERNEL, cv=cv).fit(*data, groups=groups).alpha_,
}
every_grouped_call = pytest.mark.parametrize("call", GROUPED_CALLS.values(), ids=GROUPED_CALLS)


@every_grouped_call
def test_groups_follow_row_index_and_empty_rows(call):
    padded_X, padded_Y, padded_groups = (table.reindex(range(-1, ROW_COUNT)) for table in (X, Y, GROUPS))
    assert call(padded_X, padded_Y, groups=padded_groups) == pytest.approx(call(X, Y, groups=np.arange(ROW_COUNT) % 4))
    with pytest.raises(ValueError, match="row index of groups"):
        call(X, Y, groups=GROUPS[::-1])


class RecordingSplitter:
    def split(self, X, y, groups):
        type(self).arguments = X, y, groups
        yield np.flatnonzero(X["load"] < 7), np.flatnonzero(X["load"] >= 7)


@every_grouped_call
def test_splitter_receives_original_arguments(call):
    targets = Y.copy()
    targets.loc[3] = np.nan
    call(X, targets, groups=GROUPS, cv=RecordingSplitter())
    assert all(actual is expected for actual, expected in zip(RecordingSplitter.arguments, (X, targets, GROUPS)))


QUERIES = {
    "call": lambda X: fit_labeled_data("RKBS.fit")(X),
    "jacobian": lambda X: fit_labeled_data("RKHS.fit").jacobian(X),
    "std": lambda X: fit_labeled_data("RKHS.fit").std(X),
    "predict": lambda X: fit_labeled_estimator().predict(X),
}
POINT_CALLS = {
    "cov": lambda X: fit_labeled_data("RKHS.fit").cov(X),
    "kernel": KERNEL,
    "choose_centers": lambda X: rk.choose_centers(KERNEL, X, 5),
    "centers": lambda centers: RIDGE.fit(X, Y, 1e-3, centers=centers).coef,
    "sparse centers": lambda centers: SPARSE.fit(X, Y, 1e-2, centers=centers).coef,
    "lebesgue_function": lambda X: rk.RKBS(KERNEL).lebesgue_function(X, CENTERS + 1),
}


@every_table
@pytest.mark.parametrize("call", (QUERIES | POINT_CALLS).values(), ids=QUERIES | POINT_CALLS)
def test_points_in_table_give_result_of_float64_copy(call, build_table):
    assert_allclose(call(build_table(X)), call(POINTS))


@pytest.mark.parametrize("call", QUERIES.values(), ids=QUERIES)
def test_query_gives_nan_for_empty_row_and_refuses_swapped_columns(call):
    values = call(X.reindex(range(-1, ROW_COUNT)))
    assert np.isnan(values[0]).all()
    assert_allclose(values[1:], call(POINTS))
    with pytest.raises(ValueError, match=r"\['load', 'time'\]"):
        call(TABLES["pyarrow"](X[["load", "time"]]))


@pytest.mark.parametrize(
    "build_kernel",
    [
        rk.Gaussian,
        rk.Exponential,
        rk.Wendland,
        rk.Periodic,
        lambda length: rk.Matern(2.5, [length, 50]),
        lambda length: rk.PoissonRadial(3, length),
        lambda length: rk.Trend(1, scale=length),
        lambda length: rk.Gaussian().with_parameters(length_scale=length),
    ],
)
@pytest.mark.parametrize("duration", [pd.Timedelta("2h"), np.timedelta64(120, "m")])
def test_kernel_accepts_duration_as_length(build_kernel, duration):
    assert build_kernel(duration) == build_kernel(7200.0)


def test_learn_accepts_durations_as_bounds():
    space = rk.RKHS(rk.Matern(1.5, pd.Timedelta("7h")))
    f = space.learn(TIMES, Y.a, bounds={"length_scale": (pd.Timedelta("6h"), pd.Timedelta("8h"))})
    assert f.kernel.parameters["length_scale"] == pytest.approx(8 * 3600)


def test_group_lasso_aligns_its_arguments():
    design = pd.DataFrame(KERNEL(POINTS, CENTERS))
    expected = rk.group_lasso(design.to_numpy(), Y.to_numpy(), 1e-2, weights=WEIGHTS.to_numpy()).coef
    assert_allclose(rk.group_lasso(design, Y, 1e-2, weights=WEIGHTS[["b", "a"]]).coef, expected)
    padded = [frame.reindex(range(-1, ROW_COUNT)) for frame in (design, Y, WEIGHTS)]
    assert_allclose(rk.group_lasso(*padded[:2], 1e-2, weights=padded[2]).coef, expected)
    with pytest.raises(ValueError, match="row index"):
        rk.group_lasso(design, Y[::-1], 1e-2)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("cell", ["1,5", "1 500", "15%", "01/03/2024", "#DIV/0!"])
def test_spreadsheet_spelling_is_refused_with_its_location(read_csv, cell):
    table = read_csv(io.StringIO(f'x,y\n1,1\n"{cell}",2\n3,3\n,\n'))
    with pytest.raises(ValueError, match=f"column 'x' of X .* '{cell}' in row 1"):
        RKHSRegressor().fit(table[["x"]], table["y"])
