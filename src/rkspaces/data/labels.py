"""Column labels and row indexes: reading them, comparing them, and matching outputs by name."""

import datetime
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .cells import is_missing
from .containers import get_axis_labels, get_series_name, is_index, is_plain

type Labels = tuple[Hashable, ...] | None

_STORABLE_LABEL_TYPES = frozenset(
    {str, int, float, bool, bytes, type(None), datetime.date, datetime.datetime, datetime.timedelta}
)


def normalize_label(label: Any) -> Hashable:
    """Return a label as a built-in value that a model file can hold. A label of any other type becomes its text."""
    if type(label) is str:
        return label
    if is_missing(label):
        return None
    if type(label) in _STORABLE_LABEL_TYPES:
        return label
    match label:
        case tuple():
            return tuple(map(normalize_label, label))
        case frozenset():
            return "{" + ", ".join(sorted(map(repr, label))) + "}"
        case int() | np.integer() if not isinstance(label, np.timedelta64):
            return int(label)
        case np.floating() | np.bool_() | np.bytes_():
            return label.item()
        case datetime.datetime() if not getattr(label, "nanosecond", 0):
            return datetime.datetime.fromisoformat(label.isoformat())
        case datetime.timedelta() if not getattr(label, "nanoseconds", 0):
            return datetime.timedelta(label.days, label.seconds, label.microseconds)
    return str(label)


def get_labels(values: Any, axis: int) -> Labels:
    """Return the normalized labels of one axis of a container, or None if it has none."""
    labels = get_axis_labels(values, axis)
    if labels is None:
        return None
    return tuple(map(normalize_label, labels.tolist() if is_index(labels) else labels))


def get_column_labels(values: Any) -> Labels:
    """Return the column labels of a table or an xarray array, or None if it has none."""
    return None if is_plain(values) else get_labels(values, 1)


def get_output_names(Y: Any) -> Labels:
    """Return the column labels of `Y`, or its name if it is a series."""
    if is_plain(Y):
        return None
    name = get_series_name(Y)
    return get_labels(Y, 1) if name is None else (normalize_label(name),)


def are_default_labels(labels: Sequence[Hashable]) -> bool:
    """Return whether `labels` are 0, 1, 2, ..., which pandas assigns where none are given."""
    return all(type(label) is int and label == index for index, label in enumerate(labels))


def _are_comparable(labels: Sequence[Hashable], expected: Sequence[Hashable]) -> bool:
    """Return whether both sides have names. Default labels count as names only against other integers."""
    for first, second in (labels, expected), (expected, labels):
        if are_default_labels(first) and not any(type(label) is int for label in second):
            return False
    return True


def check_labels_equal(labels: Labels, expected: Labels, name: str) -> None:
    """Refuse column `labels` that differ from the `expected` ones, or are in another order."""
    if labels is None or expected is None or labels == expected or not _are_comparable(labels, expected):
        return
    raise ValueError(f"{name} has the columns {list(labels)}, but {list(expected)} were expected, in that order")


def check_column_labels(values: Any, expected: Labels, name: str = "X") -> None:
    """Refuse a table whose column labels differ from the `expected` ones, or are in another order."""
    if expected is not None:
        check_labels_equal(get_column_labels(values), expected, name)


def check_square_labels(matrix: Any, name: str) -> None:
    """Refuse a matrix whose rows have the labels of its columns in another order."""
    columns = get_column_labels(matrix)
    rows = None if columns is None else get_labels(matrix, 0)
    if rows is not None and columns is not None and rows != columns and set(rows) == set(columns):
        raise ValueError(
            f"{name} has the rows {list(rows)} and the columns {list(columns)}, which must be in one order"
        )


def find_label_order(labels: Labels, expected: Labels, name: str) -> list[int] | None:
    """Return the index in `labels` of each `expected` label.

    Return None if the order is the same or either side has no names. Raise a `ValueError` if the names differ.
    """
    if labels is None or expected is None or labels == expected or not _are_comparable(labels, expected):
        return None
    indices = {label: index for index, label in enumerate(labels)}
    if indices.keys() != set(expected):
        raise ValueError(
            f"{name} has the labels {list(labels)}, but {list(expected)} were expected, in any order; rename them, or "
            "pass a NumPy array to match by position"
        )
    if not len(indices) == len(labels) == len(expected):
        raise ValueError(f"{name} has the labels {list(labels)}, which match {list(expected)} in more than one way")
    return [indices[label] for label in expected]


def _find_first_difference(index: Any, other: Any) -> int | None:
    """Return the first row at which two pandas indexes of equal length differ, or None."""
    if index.equals(other):
        return None
    for row, (label, other_label) in enumerate(zip(index, other)):  # `equals` also distinguishes time zones
        if normalize_label(label) != normalize_label(other_label):
            return row
    return None


def get_row_indexes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row index of each argument that has one, by the argument's name."""
    indexes = {name: get_axis_labels(values, 0) for name, values in arguments.items()}
    return {name: index for name, index in indexes.items() if index is not None}


def _is_permuted_index(values: Any, index: Any) -> bool:
    """Return whether `values` is itself an index, with the labels of `index`, which is not the default one."""
    if not is_index(values) or len(values) != len(index) or type(index).__name__ == "RangeIndex":
        return False
    return values.dtype.kind == index.dtype.kind and bool(values.isin(index).all() and index.isin(values).all())


def check_row_indexes(arguments: Mapping[str, Any]) -> None:
    """Refuse arguments whose row indexes disagree. Unequal lengths are left to the caller's shape checks.

    The first argument may be an index itself, as when the inputs are the dates of a series.
    """
    indexes = get_row_indexes(arguments)
    if not indexes:
        return
    first_name, first_values = next(iter(arguments.items()))
    if _is_permuted_index(first_values, next(iter(indexes.values()))):
        indexes = {first_name: first_values} | indexes
    (name, index), *others = indexes.items()
    for other_name, other in others:
        row = _find_first_difference(index, other) if len(index) == len(other) else None
        if row is not None:
            raise ValueError(
                f"the row index of {other_name} differs from that of {name}: row {row} has the label "
                f"{other[row]} in {other_name} and {index[row]} in {name}; "
                "align them, or pass NumPy arrays to pair the rows by position"
            )


def _is_storable_label(label: Any) -> bool:
    return all(map(_is_storable_label, label)) if type(label) is tuple else type(label) in _STORABLE_LABEL_TYPES


def check_label_fields(columns: Any, output_names: Any, date_columns: Any, input_count: int, output_count: int) -> None:
    """Refuse label fields of a loaded function that do not match its numbers of inputs and outputs."""
    for name, labels, count in ("columns", columns, input_count), ("output_names", output_names, output_count):
        if labels is not None and not (type(labels) is tuple and len(labels) == count and _is_storable_label(labels)):
            raise ValueError(f"{name} is {labels!r}, but must be None or a tuple of {count} labels")
    is_tuple = type(date_columns) is tuple
    if not is_tuple or not all(type(column) is int and 0 <= column < input_count for column in date_columns):
        raise ValueError(f"date_columns is {date_columns!r}, but must be a tuple of indices below {input_count}")
