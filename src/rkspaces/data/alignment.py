"""Alignment of the arguments of a fit by their labels: the rows by index, and the outputs by name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .._checks import check_flag
from ..records import Array
from . import containers
from .conversion import Conversion, convert_groups, convert_per_output, convert_with_kinds
from .labels import (
    Labels,
    check_labels_equal,
    check_row_indexes,
    find_label_order,
    get_column_labels,
    get_labels,
    get_output_names,
)
from .problem import Labeled

type Converter = Callable[[Any, str], Conversion]
"""Converts a container, given with its name, to an array that can be sliced by rows."""


class CategoryEncoder(Protocol):
    """A kernel, which replaces the text in its category columns by codes."""

    def encode_categories(self, X: Any, dimension: int) -> Any: ...


class Reference(Labeled, Protocol):
    """A fitted function, whose inputs and outputs new data must match."""

    @property
    def kernel(self) -> CategoryEncoder: ...

    @property
    def centers(self) -> Array: ...
    @property
    def coef(self) -> Array: ...


@dataclass(eq=False)
class Arguments:
    """The arguments of a fit as unlabeled arrays, whose shapes and values are not validated yet.

    `arrays` holds those with one row for each point, by parameter name. `output_noise` is the noise if it has one
    value for each output instead. `dimension` is the required number of inputs, if there is one.
    """

    arrays: dict[str, Any]
    intercept: bool
    output_noise: Array | None = None
    columns: Labels = None
    output_names: Labels = None
    date_columns: tuple[int, ...] = ()
    dimension: int | None = None
    weights_name: str = "weights"

    def get_display_name(self, name: str) -> str:
        """Return the public parameter name of the argument `name`."""
        return self.weights_name if name == "weights" else name


def _reorder_axis(array: Any, axis: int, labels: Labels, expected: Labels, name: str) -> Any:
    order = find_label_order(labels, expected, name)
    return array if order is None else array[(slice(None),) * axis + (order,)]


def _align_gradients(array: Any, gradients: Any, columns: Labels, output_names: Labels) -> Any:
    """Order the output axis and the input axis of the gradients by name."""
    if array.ndim == 3:
        array = _reorder_axis(array, 1, get_labels(gradients, 1), output_names, "gradients")
    if array.ndim not in (2, 3) or (labels := get_labels(gradients, array.ndim - 1)) is None:
        return array
    expected = columns
    if array.ndim == 2 and len(labels) == len(output_names or ()):  # one input, and a column for each output
        expected = output_names
    if set(labels).isdisjoint(expected or ()):  # derivatives often have names of their own, such as "du/dx"
        return array
    return _reorder_axis(array, array.ndim - 1, labels, expected, "gradients")


def _get_noise_shape(noise: Any) -> tuple[int, ...]:
    if hasattr(noise, "shape"):
        return tuple(noise.shape)
    return convert_with_kinds(noise, "noise", allow_mixed=True).array.shape


def _is_noise_per_output(given: Mapping[str, Any], Y_shape: tuple[int, ...]) -> bool:
    """Return whether the noise has one value for each output, or one for all, rather than a row for each point."""
    noise = given["noise"]
    if containers.is_mapping(noise):
        return True
    if containers.is_dask_frame(noise):
        return False
    shape = _get_noise_shape(noise)
    row_count = math.prod(Y_shape[:1])
    output_count = math.prod(Y_shape[1:])
    if len(shape) == 2:
        return shape[0] == 1 and row_count != 1 and get_column_labels(noise) is not None
    if shape != (output_count,):
        return not shape
    labels = get_labels(noise, 0) if row_count == output_count else None
    if labels is None or set(labels) == set(get_output_names(given["Y"]) or range(output_count)):
        return True
    return all(set(labels) != set(get_labels(given[name], 0) or ()) for name in ("X", "Y"))


def _align_optional_arguments(
    arguments: Arguments, given: Mapping[str, Any], output_names: Labels, convert: Converter
) -> None:
    """Add the given weights, noise, gradients and groups to `arguments`, in the order of `output_names`."""
    for name in "weights", "noise", "gradients", "groups":
        values = given.get(name)
        if values is None:
            continue
        if name == "noise" and _is_noise_per_output(given, arguments.arrays["Y"].shape):
            arguments.output_noise = convert_per_output(values, name, output_names)
            continue
        if name == "groups" and not (containers.is_dask_array(values) or containers.is_dask_frame(values)):
            arguments.arrays[name] = convert_groups(values)
            continue
        display_name = arguments.get_display_name(name)
        array = convert(values, display_name).array
        if name == "gradients":
            array = _align_gradients(array, values, arguments.columns, output_names)
        elif array.ndim == 2 and array.shape[1] > 1:
            array = _reorder_axis(array, 1, get_column_labels(values), output_names, display_name)
        arguments.arrays[name] = array


def _permute_outputs(arguments: Arguments, order: list[int]) -> None:
    """Apply one permutation to every argument that has an output axis."""
    for name in "Y", "weights", "noise", "gradients":
        array = arguments.arrays.get(name)
        if array is not None and array.shape[1:2] == (len(order),):
            arguments.arrays[name] = array[:, order]
    if arguments.output_noise is not None and arguments.output_noise.shape == (len(order),):
        arguments.output_noise = arguments.output_noise[order]


def _adopt_reference(arguments: Arguments, reference: Reference) -> None:
    """Check the input labels and the number of outputs against a fitted function, and adopt its labels."""
    check_labels_equal(arguments.columns, reference.columns, "X")
    Y_shape = arguments.arrays["Y"].shape
    output_count = math.prod(Y_shape[1:])
    if len(Y_shape) in (1, 2) and output_count != reference.coef.shape[1]:
        raise ValueError(f"Y has {output_count} columns, but the function has {reference.coef.shape[1]} outputs")
    arguments.dimension = reference.centers.shape[1]
    arguments.columns = reference.columns or arguments.columns
    arguments.output_names = reference.output_names or arguments.output_names
    arguments.date_columns = reference.date_columns or arguments.date_columns


def encode_inputs(X: Any, reference: Reference | None) -> Any:
    """Return `X` with codes in the category columns of the fitted function `reference`, if there is one."""
    return X if reference is None else reference.kernel.encode_categories(X, reference.centers.shape[1])


def align_arguments(
    given: Mapping[str, Any],
    intercept: Any,
    *,
    reference: Reference | None = None,
    weights_name: str = "weights",
    convert: Converter = convert_with_kinds,
) -> Arguments:
    """Convert the `given` X, Y and optional weights, noise, gradients and groups, and align them by their labels."""
    inputs = convert(encode_inputs(given["X"], reference), "X")
    arguments = Arguments(
        {"X": inputs.array, "Y": convert(given["Y"], "Y").array},
        check_flag(intercept, "intercept"),
        columns=get_column_labels(given["X"]),
        output_names=get_output_names(given["Y"]),
        date_columns=inputs.date_columns,
        weights_name=weights_name,
    )
    given_names = arguments.output_names
    order = None
    if reference is not None:
        order = find_label_order(get_column_labels(given["Y"]), reference.output_names, "Y")
        _adopt_reference(arguments, reference)
    if order is None:
        _align_optional_arguments(arguments, given, arguments.output_names, convert)
    else:  # an unlabeled argument follows the columns of Y as they were given, and then moves with them
        _align_optional_arguments(arguments, given, given_names, convert)
        _permute_outputs(arguments, order)
    if not all(map(containers.is_plain, given.values())):
        check_row_indexes({arguments.get_display_name(name): given[name] for name in arguments.arrays})
    return arguments
