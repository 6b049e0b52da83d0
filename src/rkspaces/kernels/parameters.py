"""Conversion, naming and formatting of kernel parameters."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from ..data.conversion import convert_finite, convert_lengths, copy_readonly, reshape_points
from ..records import Array
from .labeled import LabeledArray, split_labels

MIN_SCALE = 1e-140
MAX_SCALE = 1e140
"""The range of a positive parameter. Inside it, the square and its reciprocal are finite with a wide margin."""

MAX_FORMATTED_SIZE = 25
"""An array with more entries is formatted as its shape."""


def convert_length(value: Any, name: str) -> Any:
    """Convert a positive per-input length. Durations become seconds, and dates are refused."""
    return _convert_parameter(value, name, convert_lengths, positive=True)


def convert_position(value: Any, name: str) -> Any:
    """Convert a per-input position. Dates become Unix seconds, and durations seconds."""
    return _convert_parameter(value, name, partial(convert_finite, real=True), positive=False)


def convert_per_input(value: Any, name: str, *, positive: bool = True) -> Any:
    """Convert a per-input parameter that is neither a length nor a position, so dates and durations are refused."""
    return _convert_parameter(value, name, partial(convert_finite, real=True, allow_times=False), positive=positive)


def _convert_parameter(value: Any, name: str, convert_cells: Callable[[Any, str], Array], *, positive: bool) -> Any:
    """Return a per-input parameter as a float, or as a (d,) array that keeps the labels of a series or a mapping."""
    cells, labels = split_labels(value)
    array = _freeze_per_input(convert_cells(cells, name), name, positive=positive)
    return array if labels is None else LabeledArray.from_labels(array, labels)


def _freeze_per_input(array: Array, name: str, *, positive: bool) -> Any:
    """Check the shape and the range of `array`, and return it as a float or as a read-only (d,) array."""
    if array.ndim > 1 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}, but must be a number or one number for each input")
    if positive and not ((array >= MIN_SCALE) & (array <= MAX_SCALE)).all():
        raise ValueError(f"{name} is {array.tolist()}, but must be positive, in [{MIN_SCALE:g}, {MAX_SCALE:g}]")
    return copy_readonly(array) if array.ndim else float(array)


def convert_vectors(values: Any, name: str) -> Array:
    """Convert the (J,) or (J, d) frequencies or exponents of J terms to (J, d). Dates and durations are refused."""
    return reshape_points(convert_finite(values, name, real=True, allow_times=False), name)


def check_input_count(settings: Mapping[str, Any], X: Array, name: str) -> None:
    """Raise a ValueError unless each array in `settings` has one entry for each column of `X`."""
    for setting, value in settings.items():
        if isinstance(value, np.ndarray) and len(value) != X.shape[1]:
            raise ValueError(f"{setting} has {len(value)} entries, but {name} has {X.shape[1]} inputs")


def broadcast_to_inputs(value: Any, dimension: int) -> Array:
    """Return a per-input parameter with shape (dimension,)."""
    return np.full(dimension, value, float)


def reduce_gradient(value: Any, gradient: Array) -> Array:
    """Return the (d,) `gradient` in the shape of the per-input parameter `value`: summed if that is one number."""
    return gradient if np.ndim(value) else np.asarray(gradient.sum())


def build_per_input_key(value: Any) -> Hashable:
    """Return a hashable form of a per-input parameter, in which d equal entries count as one number."""
    if isinstance(value, float):
        return value
    return tuple(value.tolist()) if np.ptp(value) else float(value.max())


def build_prefixes(label: str, count: int) -> list[str]:
    """Return the prefix of the parameter names of each of `count` terms or factors; a single one has no prefix."""
    return [f"{label}{index}__" for index in range(count)] if count > 1 else [""]


def select_by_prefix(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def format_setting(value: Any) -> str:
    """Format a constructor argument for `repr`, with six digits and large arrays abbreviated."""
    match value:
        case np.ndarray() if value.size > MAX_FORMATTED_SIZE:
            return f"<{' x '.join(map(str, value.shape))}>"
        case np.ndarray() if value.ndim:
            return f"[{', '.join(map(format_setting, value))}]"
        case np.ndarray() | float() | complex():
            return f"({value:.6g})" if np.iscomplexobj(value) else f"{value:.6g}"
        case tuple():
            items = ", ".join(map(format_setting, value))
            return f"({items},)" if len(value) == 1 else f"({items})"
        case FunctionType():
            return value.__name__
    return repr(value)
