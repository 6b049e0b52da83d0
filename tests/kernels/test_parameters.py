"""The conversion of lengths, positions and dimensionless parameters."""

import datetime

import numpy as np
import pandas as pd
import pytest
from support.kernel_cases import A

import rkspaces as rk

TWO_HOURS = [
    pd.Timedelta("2h"),
    datetime.timedelta(hours=2),
    np.timedelta64(120, "m"),
    np.timedelta64(7200 * 10**9, "ns"),
]
DURATION_VECTORS = [
    [datetime.timedelta(hours=2), pd.Timedelta("1D")],
    [np.timedelta64(2, "h"), 86400],
    np.array([2, 24], "timedelta64[h]"),
    pd.to_timedelta(["2h", "1D"]),
    pd.Series(pd.to_timedelta(["2h", "1D"])),
]
LENGTH_CONSTRUCTORS = {
    "Gaussian": rk.Gaussian,
    "Exponential": rk.Exponential,
    "Wendland": rk.Wendland,
    "Periodic": rk.Periodic,
    "Matern": lambda length: rk.Matern(1.5, length),
    "PoissonRadial": lambda length: rk.PoissonRadial(3, length),
    "Trend": lambda length: rk.Trend(scale=length),
    "with_parameters": lambda length: (rk.Gaussian() + rk.Constant()).with_parameters(term0__length_scale=length),
}
parametrize_constructors = pytest.mark.parametrize(
    "build_kernel", LENGTH_CONSTRUCTORS.values(), ids=LENGTH_CONSTRUCTORS.keys()
)


@parametrize_constructors
@pytest.mark.parametrize("duration", TWO_HOURS, ids=repr)
def test_length_converts_duration_to_seconds(build_kernel, duration):
    assert build_kernel(duration) == build_kernel(7200.0)


@parametrize_constructors
@pytest.mark.parametrize("durations", DURATION_VECTORS)
def test_per_input_length_converts_durations_to_seconds(build_kernel, durations):
    assert build_kernel(durations) == build_kernel([7200.0, 86400.0])


@parametrize_constructors
def test_length_refuses_date(build_kernel):
    with pytest.raises(ValueError, match="not dates"):
        build_kernel(pd.Timestamp("2024-03-01"))


@pytest.mark.parametrize(
    "build_kernel",
    [
        rk.Cosine,
        rk.Sinc,
        lambda value: rk.Periodic(1.0, value),
        lambda value: rk.Fourier([value], [1]),
        lambda value: rk.Monomials([value], [1]),
        lambda value: rk.Gaussian() * value,
        lambda value: rk.Transformed(rk.Gaussian(), [value]),
        lambda value: rk.Features(np.sin, [value]),
    ],
)
def test_parameter_that_is_no_length_refuses_duration(build_kernel):
    with pytest.raises(ValueError, match="not dates or durations"):
        build_kernel(datetime.timedelta(seconds=2))


@pytest.mark.parametrize(
    "date",
    [datetime.date(1970, 1, 2), np.datetime64("1970-01-02"), pd.Timestamp("1970-01-02T01:00+01:00")],
    ids=repr,
)
def test_trend_center_converts_date_to_unix_seconds(date):
    assert rk.Trend(center=date) == rk.Trend(center=86400.0)


def test_transformed_offset_converts_duration_to_seconds():
    actual = rk.Transformed(rk.Gaussian(), [1, (1, pd.Timedelta("1min"))])
    assert actual == rk.Transformed(rk.Gaussian(), [1, (1, 60.0)])


def test_matrix_with_permuted_row_labels_raises():
    matrix = pd.DataFrame(A, index=["east", "north"], columns=["north", "east"])
    with pytest.raises(ValueError, match="must be in one order"):
        rk.Gaussian() * matrix
    with pytest.raises(ValueError, match=r"matrices\[0\] has the rows"):
        rk.Fourier([0], [matrix])
