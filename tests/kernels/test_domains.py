"""The conversion of the corners and points of a domain, and the points that it contains."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import rkspaces as rk


def test_box_converts_dates_to_unix_seconds():
    box = rk.Box([datetime.date(1970, 1, 2), 0], [pd.Timestamp("1970-01-03T01:00+01:00"), 5])
    assert_array_equal(box.low, [86400, 0])
    assert_array_equal(box.high, [172800, 5])


def test_box_matches_labeled_corners_by_name():
    box = rk.Box(pd.Series({"x": 0, "y": 1}), pd.Series({"y": 9, "x": 5}))
    assert_array_equal(box.high, [5, 9])


def test_points_converts_dates_and_drops_duplicates():
    points = rk.Points(pd.to_datetime(["1970-01-03", "1970-01-02", "1970-01-03"]))
    assert_array_equal(points.X, [[172800], [86400]])


def test_domains_contain_their_points():
    assert_array_equal(rk.Box(0, [1, 2]).contains(np.array([[1, 2], [1, 3]])), [True, False])
    assert_array_equal(rk.Points([3, 1, 3]).contains(np.array([[1.0], [2.0]])), [True, False])


def test_box_refuses_empty_interval():
    with pytest.raises(ValueError, match="low must be below high"):
        rk.Box(1, 1)
