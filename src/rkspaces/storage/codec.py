"""Conversion between a model and a JSON tree with named arrays."""

import dataclasses
import datetime
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..records import STORABLE_CLASSES, Array
from .schema import FIELD_CHECKS, STORED_FIELDS

MAX_DEPTH = 100
"""The limit on the nesting of tuples and objects, far below Python's recursion limit."""

UPGRADE_HINT = "if a newer version wrote the file, upgrade rkspaces"


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the model is nested more than {MAX_DEPTH} levels deep, which is the limit of a model file")


def get_field_names(stored_class: type) -> dict[str, str]:
    """Return the name of each field of `stored_class`, by its name in a model file."""
    fields = dataclasses.fields(stored_class)
    return {field.metadata.get("stored_name", field.name): field.name for field in fields if field.init}


def encode_value(value: Any, arrays: dict[str, Array], depth: int = 0) -> Any:
    """Return the JSON tree of `value`, and add the arrays that it refers to to `arrays`."""
    _check_depth(depth)
    match value:
        case np.generic():
            return encode_value(value.item(), arrays, depth)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case datetime.datetime():
            return {"datetime": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.timedelta():
            return {"microseconds": value // datetime.timedelta(microseconds=1)}
        case np.ndarray():
            name = f"array{len(arrays)}"
            arrays[name] = value
            return {"array": name}
        case tuple():
            return [encode_value(item, arrays, depth + 1) for item in value]
    class_name = type(value).__name__
    if class_name not in STORED_FIELDS or STORABLE_CLASSES[class_name] is not type(value):
        raise ValueError(
            f"the model holds Python code, {value!r}, which a model file cannot. Use pickle; or keep f.centers, f.coef "
            "and f.intercept with numpy.savez, and rebuild the function with space.function(centers, coef, intercept)"
        )
    names = get_field_names(type(value))
    fields = {key: encode_value(getattr(value, name), arrays, depth + 1) for key, name in names.items()}
    return {"class": class_name, "fields": fields}


def decode_value(node: Any, read_array: Callable[[str], Array], depth: int = 0) -> Any:
    """Return the value of a JSON tree. `read_array` gives the array with a name."""
    _check_depth(depth)
    match node:
        case None | bool() | int() | float() | str():
            return node
        case list():
            return tuple(decode_value(item, read_array, depth + 1) for item in node)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case {"datetime": str(text)}:
            return datetime.datetime.fromisoformat(text)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"microseconds": int(count)}:
            return datetime.timedelta(microseconds=count)
        case {"array": str(name)}:
            return read_array(name)
        case {"class": str(class_name), "fields": dict(fields)}:
            _check_names(class_name, fields)
            values = {name: decode_value(child, read_array, depth + 1) for name, child in fields.items()}
            return _build_object(class_name, values)
    raise ValueError(f"its header has an unknown kind of value, with the keys {list(node)}; {UPGRADE_HINT}")


def _check_names(class_name: str, fields: dict[str, Any]) -> None:
    if class_name not in STORED_FIELDS:
        raise ValueError(f"it names the unknown class {class_name!r}; {UPGRADE_HINT}")
    if unknown := fields.keys() - get_field_names(STORABLE_CLASSES[class_name]).keys():
        raise ValueError(f"its {class_name} has the unknown fields {sorted(unknown)}; {UPGRADE_HINT}")
    if missing := STORED_FIELDS[class_name].keys() - fields.keys():
        raise ValueError(f"its {class_name} lacks the fields {sorted(missing)}")


def _build_object(class_name: str, values: dict[str, Any]) -> Any:
    for name, field_type in STORED_FIELDS[class_name].items():
        if not isinstance(values[name], field_type):
            raise ValueError(f"{class_name}.{name} has the type {type(values[name]).__name__}, not {field_type}")
    if check_fields := FIELD_CHECKS.get(class_name):
        check_fields(values)
    stored_class = STORABLE_CLASSES[class_name]
    names = get_field_names(stored_class)
    return stored_class(**{names[key]: value for key, value in values.items()})
