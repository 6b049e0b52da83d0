"""The input axes of a plot: their names, dates, limits and evaluation points."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes

from ..data.containers import get_time_zone
from ..data.labels import Labels, get_output_names
from ..kernels.domains import Box, check_is_domain
from ..records import Array
from .drawing import PLAIN_TEXT
from .outputs import format_names

SECONDS_PER_DAY = 86_400
CURVE_POINT_COUNT = 1000
MAP_SIDE_POINT_COUNT = 120
MAX_KNOT_COUNT = 20 * CURVE_POINT_COUNT
"""With more centers than this, the kinks of a curve are narrower than a pixel."""

DATE_TICK_RANGE = (3, 8)
"""The range of the number of date ticks. With matplotlib's default, their labels overlap in a subplot."""


@dataclass(frozen=True)
class InputAxes:
    """How the inputs are shown: their `names`, and the time zone of each input that is a date (None for UTC)."""

    names: list[str]
    time_zones: dict[int, datetime.tzinfo | str | None]

    def transform_points(self, points: Array) -> Array:
        """Return `points` in the coordinates of the axes, in which dates are matplotlib's day numbers."""
        coordinates = np.array(points, float)
        unix_epoch = matplotlib.dates.date2num(np.datetime64(0, "s"))  # type: ignore[no-untyped-call]
        for column in self.time_zones:
            coordinates[:, column] = unix_epoch + points[:, column] / SECONDS_PER_DAY
        return coordinates

    def decorate_axes(self, ax: Axes, box: Box | None = None) -> None:
        """Label the input axes, give them date ticks where needed, and limit them to `box`."""
        for column, (axis, name) in enumerate(zip((ax.xaxis, ax.yaxis), self.names)):
            axis.set_label_text(name, **PLAIN_TEXT)
            if column in self.time_zones:
                zone = self.time_zones[column]
                locator = matplotlib.dates.AutoDateLocator(zone, *DATE_TICK_RANGE)  # type: ignore[no-untyped-call]
                axis.axis_date(zone)
                axis.set_major_locator(locator)
                axis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]
        if box is not None:
            corners = self.transform_points(np.array([box.low, box.high]))
            ax.set(**dict(zip(("xlim", "ylim"), map(tuple, corners.T))))


def _parse_time_zone(name: str | None) -> datetime.tzinfo | str | None:
    """Return a fixed offset such as "UTC+01:00" as a `tzinfo`, because matplotlib does not follow its sign."""
    offset = re.fullmatch(r"(?:UTC)?([+-]\d\d:\d\d)", name or "")
    return datetime.time.fromisoformat(f"00:00{offset[1]}").tzinfo if offset else name


def build_input_axes(columns: Labels, date_columns: Sequence[int], dimension: int, X: Any) -> InputAxes:
    """Name the inputs by `columns`, or else by the name of a series `X`, whose time zones the date axes follow."""
    default_names = ["x"] if dimension == 1 else [f"input {column}" for column in range(dimension)]
    names = format_names(columns or get_output_names(X), default_names)
    return InputAxes(names, {column: _parse_time_zone(get_time_zone(X, column)) for column in date_columns})


def resolve_box(domain: Box | None, points: Array) -> Box:
    """Return `domain`, or else the bounding box of the points."""
    if domain is None:
        if not len(points) or not np.ptp(points, axis=0).all():
            raise ValueError("the points span no interval in some input, so give the box to draw as `domain`")
        return Box(points.min(axis=0), points.max(axis=0))
    if not isinstance(check_is_domain(domain, points.shape[1]), Box):
        raise TypeError(f"domain is {domain!r}, but only an rk.Box can be drawn")
    return domain


def build_curve_points(box: Box, knots: Array) -> Array:
    """Return points across an interval, including the knots and their left neighbors, so that jumps are vertical."""
    knots = knots[box.contains(knots), 0]
    if len(knots) >= MAX_KNOT_COUNT:
        knots = knots[:0]
    uniform = np.linspace(box.low[0], box.high[0], CURVE_POINT_COUNT)
    return np.unique(np.r_[uniform, knots, np.nextafter(knots, box.low[0])])[:, None]


def build_grid(box: Box, side_count: int) -> Array:
    """Return (side_count², 2) points, in which the first input varies fastest."""
    coordinates = np.meshgrid(*np.linspace(box.low, box.high, side_count).T)
    return np.column_stack([coordinate.ravel() for coordinate in coordinates])
