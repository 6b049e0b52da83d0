"""Conversion of users' containers to validated arrays.

The results are C-ordered float64 or complex128 arrays. They are read-only and may be views of the caller's memory, so
anything that outlives a call needs `copy_readonly`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from .._resources import require_memory
from ..records import Array
from . import containers
from .cells import DATE_KINDS, CellKind, convert_column, fill_masked_entries, is_missing
from .containers import FLOAT_BYTES, NUMERIC_KINDS
from .labels import (
    Labels,
    are_default_labels,
    check_column_labels,
    find_label_order,
    get_column_labels,
    get_labels,
    normalize_label,
)

MAX_MASK_ENTRIES = 4096
"""Up to this size, a Boolean mask tests finiteness faster than a sum does."""


class Conversion(NamedTuple):
    """A converted `array`, and the kinds of value in each of its columns. `kinds` may be empty if all are numbers."""

    array: Array
    kinds: Sequence[set[CellKind]] = ()

    @property
    def date_columns(self) -> tuple[int, ...]:
        """The indices of the columns that held dates."""
        if not self.kinds:
            return ()
        return tuple(column for column, kinds in enumerate(self.kinds) if not kinds.isdisjoint(DATE_KINDS))


def copy_readonly(values: ArrayLike) -> Array:
    """Return a read-only, C-ordered copy."""
    copy = np.array(values, order="C")
    copy.flags.writeable = False
    return copy


def _cast_readonly_array(array: Array) -> Array:
    """Return a read-only float64 or complex128 view of a numeric array, or else a copy."""
    view = np.asarray(array, complex if array.dtype.kind == "c" else float, order="C").view()
    view.flags.writeable = False
    return view


def _convert_columns(columns: Sequence[Array], names: Sequence[str], row_count: int, first_row: int) -> Conversion:
    converted = [convert_column(column, name, first_row) for column, name in zip(columns, names)]
    if not converted:
        return Conversion(np.empty((row_count, 0)))
    arrays = [values for values, _ in converted]
    is_single_column = len(arrays) == 1 and arrays[0].ndim == 1
    matrix = arrays[0][:, None] if is_single_column else np.column_stack(arrays)
    return Conversion(matrix, [kinds for _, kinds in converted])


def _convert_table(table: Any, name: str, first_row: int) -> Conversion:
    if (numeric := containers.read_numeric_frame(table)) is not None:
        return Conversion(numeric)
    names = [f"column {label!r} of {name}" for label in get_column_labels(table) or ()]
    return _convert_columns(containers.read_columns(table), names, len(table), first_row)


def _convert_ndarray(array: Array, name: str, first_row: int, allow_mixed: bool) -> Conversion:
    if np.ma.isMaskedArray(array):
        array = fill_masked_entries(array)
    if array.dtype.kind in NUMERIC_KINDS:
        return Conversion(array)
    if array.ndim < 2:
        values, kinds = convert_column(array.reshape(-1), name, first_row, allow_mixed=allow_mixed)
        return Conversion(values.reshape(array.shape), [kinds])
    columns = list(array.reshape(len(array), math.prod(array.shape[1:])).T)
    names = [f"column {index} of {name}" for index in range(len(columns))]
    conversion = _convert_columns(columns, names, len(array), first_row)
    return Conversion(conversion.array.reshape(array.shape), conversion.kinds)


def _contains_masked_array(items: Sequence[Any], depth: int) -> bool:
    """Return whether nested lists hold a masked array within `depth` levels."""
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in set(map(type, items))):
        return True
    nested_lists = (item for item in items if isinstance(item, list | tuple))
    return depth > 1 and any(_contains_masked_array(item, depth - 1) for item in nested_lists)


def _collect_cells(values: Any, depth: int) -> list[Any]:
    """Return the cells of nested sequences with `depth` axes in row-major order, each with its own type."""
    if not depth:
        return [values]
    if isinstance(values, np.ndarray) and values.dtype.kind in "SU":
        values = values.tolist()
    return [cell for item in values for cell in _collect_cells(item, depth - 1)]


def read_array(values: Any, name: str) -> Array:
    """Return `values` as a NumPy array of any dtype, without losing masks or the types of cells."""
    if isinstance(values, np.ndarray):
        return values if np.ma.isMaskedArray(values) else np.asarray(values)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not isinstance(values, list | tuple):
        return array
    if array.dtype.kind in NUMERIC_KINDS and not (array.ndim > 1 and _contains_masked_array(values, array.ndim - 1)):
        return array
    # NumPy drops nested masks, and casts a number beside a duration or text to that type.
    return np.fromiter(_collect_cells(values, array.ndim), object, array.size).reshape(array.shape)


def _convert_container(values: Any, name: str, first_row: int, allow_mixed: bool) -> Conversion:
    if containers.is_plain(values):
        return _convert_ndarray(read_array(values, name), name, first_row, allow_mixed)
    if containers.is_pandas_frame(values):  # skips the tests for other containers, which take a fifth of a small call
        return _convert_table(values, name, first_row)
    (values,) = containers.compute_jointly(values)
    values = containers.normalize_container(values)
    if containers.is_series(values):
        label = containers.get_series_name(values)
        column_name = name if label is None else f"column {normalize_label(label)!r} of {name}"
        return _convert_ndarray(containers.read_series(values), column_name, first_row, allow_mixed)
    if containers.is_frame(values) or containers.is_structured_array(values):
        return _convert_table(values, name, first_row)
    if issparse(values):
        byte_count = max(FLOAT_BYTES, values.dtype.itemsize) * math.prod(values.shape)
        require_memory(byte_count, f"a dense copy of the sparse matrix {name}", "use fewer rows or columns")
        return Conversion(values.toarray())
    containers.check_not_lazy(values, name)
    return _convert_ndarray(read_array(values, name), name, first_row, allow_mixed)


def convert_with_kinds(values: Any, name: str, first_row: int = 0, *, allow_mixed: bool = False) -> Conversion:
    """Convert any container as `convert_array` does, and report which columns held dates or durations.

    With `allow_mixed`, a one-dimensional container may mix kinds, as one value for each input does.
    """
    if type(values) is np.ndarray and values.dtype.kind in NUMERIC_KINDS:
        return Conversion(_cast_readonly_array(values))
    array, kinds = _convert_container(values, name, first_row, allow_mixed)
    return Conversion(_cast_readonly_array(array), kinds)


def convert_array(values: Any, name: str, first_row: int = 0) -> Array:
    """Convert any container to numbers: missing values to NaN, dates to Unix seconds, and durations to seconds."""
    if type(values) is np.ndarray and values.dtype.kind in NUMERIC_KINDS:
        return _cast_readonly_array(values)
    return convert_with_kinds(values, name, first_row).array


def get_date_columns(values: Any) -> tuple[int, ...]:
    """Return the indices of the columns of a container that hold dates."""
    return convert_with_kinds(values, "X").date_columns


def check_entries(
    invalid_mask: Array, values: Array, name: str, requirement: str, first_row: int = 0, columns: Labels = None
) -> None:
    """Raise a `ValueError` that names the first entry of `values` at which `invalid_mask` is true, if there is one."""
    if not invalid_mask.any():
        return
    index = np.unravel_index(np.argmax(invalid_mask), invalid_mask.shape)
    location = f" in row {index[0] + first_row}" if index else ""
    if columns and len(columns) == math.prod(invalid_mask.shape[1:2]):
        location += f", column {columns[index[1] if len(index) > 1 else 0]!r}"
    elif len(index) > 1 and invalid_mask.shape[1] > 1:
        location += f", column {index[1]}"
    raise ValueError(f"{name} has {values[index]}{location}, but {requirement}")


def is_certainly_finite(array: Array) -> bool:
    """Return True only if all entries are finite. A large array whose sum overflows gives False as well."""
    if array.size <= MAX_MASK_ENTRIES:
        return np.count_nonzero(np.isfinite(array)) == array.size
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.einsum("i->", array.reshape(-1))))


def check_real(array: Array, name: str) -> None:
    """Refuse a complex array."""
    if array.dtype.kind == "c":
        raise ValueError(f"{name} is complex, but must be real")


def check_finite(array: Array, name: str, first_row: int = 0, columns: Labels = None) -> None:
    """Refuse an array that has NaN or infinite entries."""
    if not is_certainly_finite(array):
        requirement = "every entry must be finite (no NaN or inf)"
        check_entries(~np.isfinite(array), array, name, requirement, first_row, columns)


def convert_finite(
    values: Any, name: str, *, real: bool = False, first_row: int = 0, allow_times: bool = True
) -> Array:
    """Convert any container to finite numbers. Unless `allow_times` is true, dates and durations are refused."""
    array, kinds = convert_with_kinds(values, name, first_row, allow_mixed=True)
    if not allow_times and any(column_kinds - {CellKind.NUMBER} for column_kinds in kinds):
        raise ValueError(f"{name} is {values!r}, but must hold numbers, not dates or durations")
    if real:
        check_real(array, name)
    check_finite(array, name, first_row)
    return array


def convert_lengths(values: Any, name: str) -> Array:
    """Convert lengths along the inputs to finite real numbers. Durations become seconds, and dates are refused."""
    conversion = convert_with_kinds(values, name, allow_mixed=True)
    if conversion.date_columns:
        raise ValueError(f"{name} is {values!r}, but must hold numbers or durations, not dates")
    check_real(conversion.array, name)
    check_finite(conversion.array, name)
    return conversion.array


def convert_regs(regs: Any) -> Array:
    """Convert values of `reg` to positive numbers in descending order."""
    values = convert_finite(regs, "regs", real=True, allow_times=False)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"regs has shape {values.shape}, but must list at least one value")
    check_entries(values <= 0, values, "regs", "each must be positive")
    return np.sort(values)[::-1]


def reshape_points(array: Array, name: str, dimension: int | None = None, allow_empty: bool = False) -> Array:
    """Return a real array as (n, d) points. A one-dimensional array is n points of one input."""
    check_real(array, name)
    points = array
    if array.ndim < 2:
        points = array.reshape(-1, dimension if dimension and not array.size else 1)
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"{name} has shape {array.shape}, but must be (n, d) with d >= 1, or (n,)")
    if not len(points) and not allow_empty:
        raise ValueError(f"{name} has no rows, but needs at least one")
    if dimension is not None and points.shape[1] != dimension:
        hint = f"; a single point has shape (1, {dimension})" if array.shape == (dimension,) else ""
        raise ValueError(f"{name} has shape {array.shape}, but must have {dimension} columns, one for each input{hint}")
    return points


def convert_points(
    values: Any,
    name: str = "X",
    *,
    dimension: int | None = None,
    columns: Labels = None,
    allow_empty: bool = False,
    first_row: int = 0,
) -> Array:
    """Convert any container to finite real points of shape (n, d). A table must have the labels `columns`."""
    check_column_labels(values, columns, name)
    points = reshape_points(convert_array(values, name, first_row), name, dimension, allow_empty)
    if not is_certainly_finite(points):
        check_finite(points, name, first_row, get_column_labels(values))
    return points


class Queries(NamedTuple):
    """The `points` at which to evaluate a function, and the shape in which they were given.

    `row_mask` selects them from the given rows, or is None if no row was empty.
    """

    points: Array
    input_shape: tuple[int, ...]
    row_mask: Array | None = None

    def expand_rows(self, values: Array) -> Array:
        """Return the `values` at the points with one row for each given row: NaN where that row was empty."""
        if self.row_mask is None:
            return values
        expanded = np.full((len(self.row_mask), *values.shape[1:]), np.nan, values.dtype)
        expanded[self.row_mask] = values
        return expanded


def convert_queries(values: Any, name: str = "X", *, dimension: int | None = None, columns: Labels = None) -> Queries:
    """Convert points as `convert_points` does, but allow no rows, and skip the entirely empty rows of a table."""
    check_column_labels(values, columns, name)
    array = convert_array(values, name)
    points = reshape_points(array, name, dimension, allow_empty=True)
    if is_certainly_finite(points):
        return Queries(points, array.shape)
    row_mask = np.ones(len(points), bool)
    if containers.is_table(containers.normalize_container(values)):
        row_mask = ~np.isnan(points).all(axis=1)
    check_finite(np.where(row_mask[:, None], points, 0), name, columns=get_column_labels(values))
    return Queries(_cast_readonly_array(points[row_mask]), array.shape, row_mask)


def convert_weights(
    values: Any, shape: tuple[int, int], name: str = "weights", first_row: int = 0, unused_rows: Array | None = None
) -> Array:
    """Convert non-negative weights to shape (n, 1) or (n, T). They may be missing in the mask `unused_rows`."""
    weights = convert_array(values, name, first_row)
    check_real(weights, name)
    if weights.shape not in (shape, shape[:1], (shape[0], 1)):
        raise ValueError(f"{name} has shape {weights.shape}, but must be {shape[:1]} or {shape}")
    if weights.ndim == 1:
        weights = weights[:, None]
    if unused_rows is not None:
        weights = np.where(unused_rows[:, None] & np.isnan(weights), 0.0, weights)
    check_finite(weights, name, first_row)
    check_entries(weights < 0, weights, name, "no entry may be negative", first_row)
    return weights


def convert_per_output(values: Any, name: str, output_names: Labels) -> Array:
    """Convert one value for each output, in the order of `output_names`. The caller checks the shape.

    A mapping, a series, an xarray array and a table with one row are matched by name; anything else by position.
    """
    if containers.is_plain(values):
        return convert_with_kinds(values, name, allow_mixed=True).array
    if containers.is_mapping(values):
        return _convert_mapping(values, name, output_names)
    (values,) = containers.compute_jointly(values)
    array = convert_with_kinds(values, name, allow_mixed=True).array
    labels = get_column_labels(values)
    if labels is not None and len(array) == 1:
        array = array[0]
    elif array.ndim == 1:
        labels = get_labels(values, 0)
    else:
        return array
    if labels is not None and are_default_labels(labels) and set(labels) != set(output_names or ()):
        return array
    order = find_label_order(labels, output_names, name)
    return array if order is None else array[order]


def _convert_mapping(values: Mapping[Any, Any], name: str, output_names: Labels) -> Array:
    by_label = {normalize_label(label): value for label, value in values.items()}
    expected = output_names or tuple(range(len(by_label)))
    if by_label.keys() != set(expected):
        raise ValueError(f"{name} has the keys {list(by_label)}, but the outputs are {list(expected)}")
    return convert_with_kinds([by_label[label] for label in expected], name, allow_mixed=True).array


def encode_groups(labels: Array, distinct_labels: Sequence[Any]) -> Array:
    """Return the index of each label in `distinct_labels` as a float, or NaN where it is missing."""
    indices = {label: index for index, label in enumerate(distinct_labels)}
    codes = [np.nan if is_missing(label) else indices[label] for label in labels.flat]
    return np.array(codes, float).reshape(labels.shape)


def sort_group_labels(labels: Array) -> list[Any]:
    """Return the distinct labels in ascending order, without missing ones."""
    try:
        return sorted(label for label in set(labels.flat) if not is_missing(label))
    except TypeError:
        raise ValueError("groups must hold labels of one kind, such as numbers or text, with none missing") from None


def read_group_labels(groups: Any) -> Array:
    """Return the labels in a container as a NumPy array of any dtype."""
    (groups,) = containers.compute_jointly(groups)
    groups = containers.normalize_container(groups)
    if containers.is_series(groups):
        return containers.read_series(groups)
    if containers.is_frame(groups):
        return np.column_stack(containers.read_columns(groups))
    labels = read_array(groups, "groups")
    return fill_masked_entries(labels) if np.ma.isMaskedArray(labels) else labels


def convert_groups(groups: Any) -> Array:
    """Convert group labels to a sortable array of the same shape and ordering, with NaN or NaT where one is missing."""
    labels = read_group_labels(groups)
    return encode_groups(labels, sort_group_labels(labels)) if labels.dtype.kind == "O" else labels
