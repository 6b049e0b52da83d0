"""Conversion of one column to numbers: dates to Unix seconds, durations to seconds, missing values to NaN."""

import datetime
import enum
import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._resources import split_range
from ..records import Array
from .containers import NUMERIC_KINDS

EPOCH = datetime.datetime(1970, 1, 1)

SECONDS_PER_UNIT = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1}
TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9, "ps": 10**12, "fs": 10**15, "as": 10**18}
VARIABLE_LENGTH_UNITS = ("Y", "M", "generic")
NAT_TICKS = np.iinfo(np.int64).min
TIME_BLOCK_SIZE = 1 << 14
"""Times are converted in blocks of this length, whose temporary arrays stay in the CPU cache."""

_BUILTIN_NUMBER_TYPES = frozenset({float, int, bool, type(None), np.float64, np.int64})
_MISSING_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


class CellKind(enum.StrEnum):
    """What the values of a column denote."""

    NUMBER = "number"
    DATE = "date"
    ZONED_DATE = "date with a time zone"
    DURATION = "duration"


DATE_KINDS = (CellKind.DATE, CellKind.ZONED_DATE)


class CellError(ValueError, TypeError):
    """A cell has no numeric value. Like the errors of `float`, this can be caught as a `TypeError` too."""


def convert_times(times: Array) -> Array:
    """Return `datetime64` values as seconds since 1970, or `timedelta64` values as seconds. NaT becomes NaN.

    Equal times give equal floats in every unit.
    """
    unit, multiple = np.datetime_data(times.dtype)
    if unit in VARIABLE_LENGTH_UNITS:
        if np.isnat(times).all():
            return np.full(times.shape, np.nan)
        if times.dtype.kind == "m":
            raise ValueError(f"the unit {unit!r} has no fixed length in seconds")
        return convert_times(times.astype("datetime64[s]"))
    all_ticks = np.asarray(times, times.dtype.newbyteorder("=")).reshape(-1).view(np.int64)
    all_seconds = np.empty(len(all_ticks))
    for block in split_range(len(all_ticks), TIME_BLOCK_SIZE):
        ticks = all_ticks[block]
        seconds = all_seconds[block]
        if unit in SECONDS_PER_UNIT:
            np.multiply(ticks, float(multiple * SECONDS_PER_UNIT[unit]), out=seconds)
        else:
            _divide_ticks(ticks if multiple == 1 else ticks * multiple, TICKS_PER_SECOND[unit], seconds)
        seconds[ticks == NAT_TICKS] = np.nan
    return all_seconds.reshape(times.shape)


def _divide_ticks(ticks: Array, ticks_per_second: int, out: Array) -> None:
    """Write `ticks / ticks_per_second` to `out`, without first rounding nanoseconds beyond 2⁵³."""
    ticks_per_microsecond = ticks_per_second // TICKS_PER_SECOND["us"]
    if ticks_per_microsecond <= 1:
        np.divide(ticks, ticks_per_second, out=out)
        return
    microseconds = ticks // ticks_per_microsecond
    np.divide(microseconds, TICKS_PER_SECOND["us"], out=out)
    remainders = ticks - microseconds * ticks_per_microsecond
    if np.count_nonzero(remainders):
        out += remainders / ticks_per_second


def is_missing(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, NaT, `pandas.NA` or masked."""
    if type(cell).__name__ in _MISSING_TYPE_NAMES:
        return True
    return isinstance(cell, float | np.floating | np.datetime64 | np.timedelta64) and bool(cell != cell)


def _convert_cell(cell: Any) -> tuple[complex, CellKind | None]:
    """Return the value and the kind of a cell, or NaN and None if it is missing."""
    if is_missing(cell):
        return np.nan, None
    match cell:
        case str() | bytes():
            raise ValueError("text is never parsed, so convert the column when the table is read")
        case np.datetime64():
            return float(convert_times(np.asarray(cell))), CellKind.DATE
        case np.timedelta64():
            return float(convert_times(np.asarray(cell))), CellKind.DURATION
        case datetime.datetime() if cell.utcoffset() is not None:
            return _convert_datetime(cell.astimezone(datetime.UTC).replace(tzinfo=None)), CellKind.ZONED_DATE
        case datetime.datetime():
            return _convert_datetime(cell), CellKind.DATE
        case datetime.date():
            return (cell - EPOCH.date()).total_seconds(), CellKind.DATE
        case datetime.timedelta() if hasattr(cell, "to_numpy"):  # pandas has nanoseconds
            return _convert_cell(cell.to_numpy())
        case datetime.timedelta():
            return cell.total_seconds(), CellKind.DURATION
        case datetime.time() if cell.tzinfo is None:
            return _convert_datetime(datetime.datetime.combine(EPOCH, cell)), CellKind.DURATION
        case np.ndarray(ndim=0):
            return _convert_cell(cell[()])
        case numbers.Complex() if not isinstance(cell, numbers.Real):
            return complex(cell), CellKind.NUMBER
    if hasattr(cell, "as_py"):  # an Arrow scalar
        return _convert_cell(cell.as_py())
    if hasattr(cell, "start_time"):  # a pandas period
        return _convert_cell(cell.start_time)
    return float(cell), CellKind.NUMBER


def _convert_datetime(naive: datetime.datetime) -> float:
    if hasattr(naive, "to_numpy"):  # pandas has nanoseconds
        return float(convert_times(np.asarray(naive.to_numpy())))
    return (naive - EPOCH).total_seconds()


def _is_parsable(text: Any) -> bool:
    """Return whether `text` spells a number or an ISO date."""
    for parse_text in float, datetime.datetime.fromisoformat:
        with suppress(TypeError, ValueError):
            parse_text(text)
            return True
    return False


def _find_reported_row(cells: Sequence[Any], first_text_row: int) -> int:
    """Return the row of the text that made a CSV reader return its whole column as text, or else `first_text_row`."""
    blank_row = None
    for row, cell in enumerate(cells):
        if isinstance(cell, str | bytes) and not _is_parsable(cell):
            if cell.strip():
                return row
            blank_row = row if blank_row is None else blank_row
    return first_text_row if blank_row is None else blank_row


def _format_cell(cell: Any) -> str:
    return f"the text {cell!r}" if isinstance(cell, str | bytes) else repr(cell)


def _convert_objects(cells: list[Any], name: str, first_row: int) -> tuple[Array, dict[CellKind, int]]:
    """Return the values of `cells`, and the first row of each kind among them."""
    values = []
    first_rows: dict[CellKind, int] = {}
    for row, cell in enumerate(cells):
        try:
            value, kind = _convert_cell(cell)
        except (TypeError, ValueError, OverflowError) as error:
            invalid_row = _find_reported_row(cells, row) if isinstance(cell, str | bytes) else row
            raise CellError(
                f"{name} must hold numbers, dates or durations, but has {_format_cell(cells[invalid_row])} in row "
                f"{first_row + invalid_row}: {error}"
            ) from None
        values.append(value)
        if kind is not None:
            first_rows.setdefault(kind, row)
    return np.array(values), first_rows


def convert_column(
    column: Array, name: str, first_row: int = 0, *, allow_mixed: bool = False
) -> tuple[Array, set[CellKind]]:
    """Return a one-dimensional array of any dtype as numbers, and the kinds of its cells.

    Unless `allow_mixed` is true, a column that mixes kinds, such as dates and numbers, is refused. Error messages
    count the rows from `first_row`.
    """
    if np.ma.isMaskedArray(column):
        column = fill_masked_entries(column)
    if column.dtype.kind in NUMERIC_KINDS:
        return column, {CellKind.NUMBER}
    if column.dtype.kind == "M":
        return convert_times(column), {CellKind.DATE}
    if column.dtype.kind == "m" and np.datetime_data(column.dtype)[0] not in VARIABLE_LENGTH_UNITS:
        return convert_times(column), {CellKind.DURATION}
    cells = list(column) if column.dtype.kind == "m" else column.tolist()
    if _BUILTIN_NUMBER_TYPES.issuperset(map(type, cells)):
        try:
            return np.array(cells, float), {CellKind.NUMBER}
        except OverflowError:
            pass  # the conversion by cell names the row
    values, first_rows = _convert_objects(cells, name, first_row)
    if len(first_rows) > 1 and not allow_mixed:
        (kind, row), (other_kind, other_row), *_ = first_rows.items()
        raise CellError(
            f"{name} must hold one kind of value, but has the {kind} {cells[row]!r} in row {first_row + row} and the "
            f"{other_kind} {cells[other_row]!r} in row {first_row + other_row}"
        )
    return values, set(first_rows)


def fill_masked_entries(array: Any) -> Array:
    """Return a masked array as an ordinary one with NaN, NaT or None at the masked entries."""
    mask = np.ma.getmaskarray(array)
    data = np.asarray(array)
    if data.dtype.kind in NUMERIC_KINDS:
        return np.where(mask, np.nan, data)
    filled = data.copy() if data.dtype.kind in "mM" else data.astype(object)
    filled[mask] = None
    return filled
