"""Every container converts to the values of a float64 copy, or raises an error that names the cause."""

import datetime
import io
from decimal import Decimal
from fractions import Fraction

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import sparse
from support.containers import TABLES

import rkspaces as rk
from rkspaces.data.conversion import (
    convert_array,
    convert_finite,
    convert_groups,
    convert_lengths,
    convert_per_output,
    convert_points,
    convert_queries,
    get_date_columns,
)

EXPECTED = np.array([[1.0, np.nan], [3.0, 4.0]])
DAYS = pd.date_range("2020-01-01", periods=2)
NEW_YEAR = 1577836800  # 2020-01-01T00:00:00Z
MASKED = np.ma.masked_equal([[1, 99], [3, 4]], 99)

every_table = pytest.mark.parametrize("build_table", TABLES.values(), ids=TABLES)


@pytest.mark.parametrize(
    "values",
    [
        [[1, None], [Decimal(3), 4]],
        [[True, pd.NA], [Fraction(3), np.float32(4)]],
        EXPECTED.astype(">f4"),
        np.asfortranarray(EXPECTED),
        MASKED,
        list(MASKED),
        MASKED.astype(object),
        da.from_array(MASKED, 1, asarray=False),
        np.array([(1, np.nan), (3, 4)], [("a", "i2"), ("b", "f4")]),
        np.genfromtxt(io.StringIO("a,b\n1,\n3,4"), delimiter=",", names=True, dtype=int, usemask=True),
        pd.DataFrame(EXPECTED),
        pd.DataFrame(EXPECTED).convert_dtypes(),
        pd.DataFrame(EXPECTED, columns=["a", "a"]).convert_dtypes(),
        pd.DataFrame(EXPECTED).astype("Sparse[float]"),
        pd.DataFrame([[1, pd.NA], [3, 4]], dtype=object),
        pd.DataFrame({"a": pd.Categorical([1, 3]), "b": [None, 4]}),
        pd.MultiIndex.from_arrays(EXPECTED.T),
        pl.DataFrame({"a": pl.Series([1, 3], dtype=pl.Int128), "b": [None, Decimal(4)]}),
        pl.Series(EXPECTED),
        pa.table({"a": pa.array([1, 3], pa.uint8()), "b": pa.array([None, 4]).dictionary_encode()}),
        xr.DataArray(EXPECTED),
        xr.DataArray(EXPECTED).chunk(1),
        xr.Dataset({"a": ("row", [1, 3]), "b": ("row", [np.nan, 4])}, {"station": ("row", ["u", "v"])}),
        sparse.csr_array(EXPECTED),
    ],
)
def test_convert_array_matches_float64_copy(values):
    array = convert_array(values, "Y")
    assert_array_equal(array, EXPECTED, strict=True)
    assert array.flags.c_contiguous and not array.flags.writeable


def test_convert_array_keeps_masks_nested_in_lists():
    assert_array_equal(convert_array([list(MASKED)] * 3, "gradients"), [EXPECTED] * 3)


@pytest.mark.parametrize(
    "values",
    [
        DAYS,
        DAYS.to_numpy().astype("datetime64[D]"),
        DAYS.to_numpy().astype(">M8[12h]"),
        DAYS.as_unit("ns").to_series(),
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo").to_frame(),
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo").to_numpy(),
        DAYS.to_period("D"),
        pd.Categorical(DAYS),
        pd.Series(DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"), dtype="category"),
        xr.DataArray(DAYS),
        pa.array(DAYS.date, pa.date64()),
        [datetime.datetime(2020, 1, 1), datetime.date(2020, 1, 2)],
        list(DAYS.as_unit("ns").to_numpy()),
        DAYS - pd.Timestamp(0),
    ],
)
def test_convert_array_gives_unix_seconds(values):
    assert_array_equal(convert_array(values, "X").ravel(), [NEW_YEAR, NEW_YEAR + 86400])


INSTANTS = pd.to_datetime(["2020-01-01 00:00:01.123", None, "1969-12-31 23:59:58.500"])
INSTANT_SECONDS = [1577836801.123, np.nan, -1.5]
DURATIONS = pd.to_timedelta(["1.1s", None, "-2h"])
COLUMNS = {
    "integer": (pd.array([1, None, -3], "Int16"), [1, np.nan, -3]),
    "float32": (np.array([0.5, np.nan, 2], "f4"), [0.5, np.nan, 2]),
    "boolean": (pd.array([True, None, False]), [1, np.nan, 0]),
    "decimal": ([Decimal("1.1"), None, Decimal("-2.0")], [1.1, np.nan, -2]),
    "date": ([datetime.date(2020, 1, 1), None, datetime.date(1969, 12, 31)], [NEW_YEAR, np.nan, -86400]),
    "time": ([datetime.time(1, 0, 1), None, datetime.time(0)], [3601, np.nan, 0]),
    "null": ([None] * 3, [np.nan] * 3),
    "zoned": (INSTANTS.tz_localize("UTC").tz_convert("America/St_Johns"), INSTANT_SECONDS),
    **{f"datetime {unit}": (INSTANTS.as_unit(unit), INSTANT_SECONDS) for unit in ("ms", "us", "ns")},
    **{f"duration {unit}": (DURATIONS.as_unit(unit), [1.1, np.nan, -7200]) for unit in ("ms", "us", "ns")},
}


@every_table
@pytest.mark.parametrize(("column", "expected"), COLUMNS.values(), ids=COLUMNS)
def test_convert_array_treats_each_column_kind_equally_in_every_table(build_table, column, expected):
    with dask.config.set({"dataframe.convert-string": False}):  # otherwise Dask turns every object column into text
        table = build_table(pd.DataFrame({"value": column, "count": [5, 6, 7]}))
        assert_array_equal(convert_array(table, "X"), np.column_stack([expected, [5, 6, 7]]))
        assert_array_equal(convert_array(table["value"], "X"), expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[1.5, np.datetime64("2020-01-01")]], [1.5, NEW_YEAR]),
        ([[5, np.timedelta64(2, "h")]], [5, 7200]),
        ([(DAYS[0], 5, datetime.timedelta(minutes=1))], [NEW_YEAR, 5, 60]),
        (pd.DataFrame({"time": DAYS[:1], "load": [5]}).to_numpy(), [NEW_YEAR, 5]),
        (np.array([(DAYS[0], 5)], [("time", "M8[ns]"), ("load", int)]), [NEW_YEAR, 5]),
    ],
)
def test_convert_array_converts_rows_of_mixed_types_by_column(values, expected):
    assert_array_equal(convert_array(values, "X"), [expected])


@every_table
@pytest.mark.parametrize("cell", ["#DIV/0!", "0,5", "1 234", "01/02/2024"])
def test_convert_array_names_invalid_cell(build_table, cell):
    table = build_table(pd.DataFrame({"x": np.arange(30.0), "depth": ["0.5"] * 24 + [None, cell] + ["0.5"] * 4}))
    with pytest.raises(ValueError, match=f"column 'depth' of X .* the text '{cell}' in row 25"):
        convert_array(table, "X")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[0, 1], [2]], "X must be a rectangular array"),
        (["1", "2"], "the text '1' in row 0"),
        ([[1, 2], [3, "n/a"]], "column 1 of X .* the text 'n/a' in row 1"),
        (np.array([b"1", b"x"]), "the text b'x' in row 1"),
        (["2024-03-01 06:00", "", "Total"], "the text 'Total' in row 2"),
        (["1", " "], "the text ' ' in row 1"),
        ([1, {}], r"\{\} in row 1"),
        ([1, 10**400], "in row 1"),
        ([DAYS[0], 45000], "the date .* in row 0 and the number 45000 in row 1"),
        ([DAYS[0], DAYS[1].tz_localize("UTC")], "in row 0 and the date with a time zone .* in row 1"),
        (np.array([1, 2], "m8[M]"), "in row 0: the unit 'M' has no fixed length"),
        (pd.DataFrame({"bin": pd.interval_range(0, 2)}), r"column 'bin' of X .* Interval\(0, 1.* in row 0"),
        (pl.DataFrame({"site": pl.Series(["a"], dtype=pl.Categorical)}), "column 'site' of X .* the text 'a' in row 0"),
        (pl.DataFrame({"pair": [[1], [2]]}), r"column 'pair' of X .* \[1\] in row 0"),
        (pl.DataFrame({"record": [{"a": 1}]}), "column 'record' of X .* in row 0"),
        (pl.LazyFrame({"x": [1]}), "LazyFrame, whose row order is not defined"),
        (pd.DataFrame({"x": [1, 2], "z": [1, None]}), "X has nan in row 1, column 'z'"),
    ],
)
def test_convert_points_refuses_values_without_numeric_meaning(values, message):
    with pytest.raises(ValueError, match=message):
        convert_points(values)


@pytest.mark.parametrize(
    "values",
    [
        da.ones((400_000, 2), chunks=100_000)[da.ones(400_000, dtype=bool, chunks=100_000)],
        dd.from_dask_array(da.ones((400_000, 2), chunks=100_000)),
        sparse.eye_array(1000),
    ],
)
def test_convert_array_checks_memory_before_materializing(values):
    with rk.limits(memory=2e6), pytest.raises(MemoryError, match=r"needs (6,400|8,000),000 bytes"):
        convert_array(values, "X")


@pytest.mark.parametrize(
    "duration",
    [
        pd.Timedelta("2h"),
        datetime.timedelta(hours=2),
        np.timedelta64(2, "h"),
        np.timedelta64(7200 * 10**9, "ns"),
        pa.scalar(7200, pa.duration("s")),
    ],
)
def test_convert_lengths_gives_seconds(duration):
    assert convert_lengths(duration, "length_scale") == 7200
    assert_array_equal(convert_lengths([duration, 50], "length_scale"), [7200, 50])
    with pytest.raises(ValueError, match="frequency is .* not dates or durations"):
        convert_finite(duration, "frequency", allow_times=False)


def test_convert_lengths_refuses_date():
    with pytest.raises(ValueError, match="length_scale is .* not dates"):
        convert_lengths(DAYS[0], "length_scale")


@every_table
def test_get_date_columns_excludes_durations(build_table):
    assert get_date_columns(build_table(pd.DataFrame({"a": DURATIONS, "b": INSTANTS, "c": 1}))) == (1,)


@every_table
def test_convert_queries_skips_only_entirely_empty_rows(build_table):
    queries = convert_queries(build_table(pd.DataFrame({"a": [1, None, 3], "b": [2, None, 4]})))
    assert_array_equal(queries.expand_rows(queries.points.sum(axis=1)), [3, np.nan, 7])
    with pytest.raises(ValueError, match="X has nan in row 2, column 'b'"):
        convert_queries(build_table(pd.DataFrame({"a": [1, None, 3], "b": [2, None, None]})))


@pytest.mark.parametrize(
    "values",
    [
        [1, 2],
        {"b": 2, "a": 1},
        pd.Series({"b": 2, "a": 1}),
        pd.Series([1, 2]),
        pl.Series([1, 2]),
        pl.DataFrame({"b": [2], "a": [1]}),
        xr.DataArray([2, 1], {"output": ["b", "a"]}),
    ],
)
def test_convert_per_output_matches_names(values):
    assert_array_equal(convert_per_output(values, "noise", ("a", "b")), [1.0, 2.0], strict=True)


@pytest.mark.parametrize("values", [{"a": 1}, {"a": 1, "c": 2}, pd.Series({"a": 1, "c": 2})])
def test_convert_per_output_refuses_other_names(values):
    with pytest.raises(ValueError, match=r"noise has .*\['a', 'b'\]"):
        convert_per_output(values, "noise", ("a", "b"))


@every_table
def test_convert_groups_keeps_order_and_missing_labels(build_table):
    table = build_table(pd.DataFrame({"site": ["v", "u", None, "v"]}))
    assert_array_equal(convert_groups(table["site"]), [1, 0, np.nan, 1])
