"""Comparison of column labels and row indexes."""

import datetime
import enum

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.containers import TABLES

from rkspaces.data.labels import (
    check_column_labels,
    check_row_indexes,
    check_square_labels,
    find_label_order,
    get_column_labels,
)

Site = enum.Enum("Site", "NORTH SOUTH")
TIMES = pd.date_range("2024-03-01", periods=3, tz="UTC")


@pytest.mark.parametrize("build_table", TABLES.values(), ids=TABLES)
def test_get_column_labels_reads_every_table(build_table):
    assert get_column_labels(build_table(pd.DataFrame({"b": [1.5], "a": [2.5]}))) == ("b", "a")


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1],
        [2020, 2021],
        ["a", 1],
        [0.5, np.nan],
        pd.MultiIndex.from_tuples([("u", 1), ("u", 2)]),
        TIMES[:2],
        pd.period_range("2024", periods=2, freq="Y"),
        pd.interval_range(0, 2),
        list(Site),
        [frozenset("ab"), datetime.date(2024, 1, 1)],
    ],
)
def test_swapped_labels_of_any_type_are_detected(labels):
    frame = pd.DataFrame(np.eye(2), columns=labels)
    swapped = frame.iloc[:, ::-1]
    expected = get_column_labels(frame)
    check_column_labels(frame.copy(), expected)
    assert find_label_order(get_column_labels(swapped), expected, "Y") == [1, 0]
    with pytest.raises(ValueError, match="in that order"):
        check_column_labels(swapped, expected)


def test_default_labels_are_names_only_against_integers():
    assert find_label_order((0, 1), ("a", "b"), "Y") is None
    assert find_label_order(("a", "b"), (0, 1), "Y") is None
    with pytest.raises(ValueError, match=r"Y has the labels \[1, 2\], but \[0, 1\]"):
        find_label_order((1, 2), (0, 1), "Y")


def test_find_label_order_refuses_ambiguous_duplicates():
    assert find_label_order(("a", "a", "b"), ("a", "a", "b"), "Y") is None
    with pytest.raises(ValueError, match="more than one way"):
        find_label_order(("b", "a", "a"), ("a", "a", "b"), "Y")


def test_check_square_labels_refuses_permuted_rows():
    matrix = pd.DataFrame(np.eye(2), ["a", "b"], ["a", "b"])
    check_square_labels(matrix, "A")
    with pytest.raises(ValueError, match="must be in one order"):
        check_square_labels(matrix[::-1], "A")


@pytest.mark.parametrize(
    ("X", "Y"),
    [
        (pd.Series(0, TIMES), pd.Series(0, TIMES.tz_convert("Asia/Tokyo").as_unit("s"))),
        (pd.Series(0, [0, np.nan]), pd.Series(0, pd.array([0, None], "Int64"))),
        (pd.Series(0, TIMES), xr.DataArray(np.zeros(3))),
        (pd.Series(0, TIMES[::-1]), np.zeros(3)),
        (TIMES, pd.Series(np.zeros(3))),
        (pd.Index([2, 0, 1]), pd.Series(np.zeros(3))),
    ],
)
def test_check_row_indexes_accepts_equal_or_absent_indexes(X, Y):
    check_row_indexes({"X": X, "Y": Y})


@pytest.mark.parametrize(
    ("X", "Y"),
    [
        (pd.Series(0, [3, 5, 8]), pd.Series(np.zeros(3))),
        (pd.Series(0, TIMES), pd.Series(0, TIMES.tz_localize(None))),
        (pd.Series(0, list("abc")), xr.DataArray(np.zeros(3), {"row": list("cba")})),
        (TIMES, pd.Series(0, TIMES[::-1])),
        (TIMES, pd.Series(0, TIMES[[1, 2, 0]])),
        (pd.Series(0, pd.MultiIndex.from_product([[1], [1, 2]])), pd.Series(0, [1, 2])),
    ],
)
def test_check_row_indexes_refuses_other_indexes(X, Y):
    with pytest.raises(ValueError, match="row index of Y differs from that of X: row 0"):
        check_row_indexes({"X": X, "Y": Y})
