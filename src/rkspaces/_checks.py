"""Validation of scalar arguments."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np


def _is_real_number(value: Any) -> bool:
    """Return whether `value` is a real number. Booleans and NumPy durations register as integers, but are excluded."""
    if type(value) is float:  # avoids the slower check of an abstract class
        return True
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def check_number(value: Any, name: str, low: float = 0, high: float = math.inf, ends: str = "()") -> float:
    """Return `value` as a float between `low` and `high`; `ends` gives the brackets of that interval."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if _is_real_number(value):
        value = float(value)
        above_low = value >= low if ends[0] == "[" else value > low
        below_high = value <= high if ends[1] == "]" else value < high
        if above_low and below_high:
            return value
    raise ValueError(f"{name} is {value!r}, but must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}")


def check_count(value: Any, name: str, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an integer from `low` to `high`, inclusive."""
    if _is_real_number(value) and float(value).is_integer() and low <= value <= high:
        return int(value)
    allowed_range = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise ValueError(f"{name} is {value!r}, but must be a whole number {allowed_range}")


def check_choice(value: Any, name: str, choices: Iterable[str]) -> str:
    """Return `value`, which must be one of the strings in `choices`."""
    allowed = list(choices)
    if isinstance(value, str) and value in allowed:
        return value
    raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}")


def check_flag(value: Any, name: str) -> bool:
    """Return `value`, which must be a Python or NumPy boolean."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise ValueError(f"{name} is {value!r}, but must be True or False")
