"""Kernel parameters that were given with labels, and the labels of the data to which they are matched by name."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..data.containers import is_mapping, is_plain
from ..data.conversion import copy_readonly
from ..data.labels import Labels, are_default_labels, find_label_order, get_labels, normalize_label
from ..records import Array


class ColumnUse(NamedTuple):
    """A kernel reads the input `column`: as the code of a category, or else as a number."""

    column: int
    is_category: bool


class DataLabels(NamedTuple):
    """The names of the `inputs` and the `outputs`, and for each input the `categories` that occur in it."""

    inputs: Labels
    outputs: Labels
    categories: tuple[tuple[Hashable, ...], ...]

    def select_inputs(self, indices: Sequence[int]) -> Self:
        """Return the labels of the inputs at `indices`."""
        names = self.inputs and tuple(self.inputs[index] for index in indices)
        return self._replace(inputs=names, categories=tuple(self.categories[index] for index in indices))


class LabeledArray(np.ndarray):
    """A read-only parameter with a label for each input along its last axis. Arithmetic drops the `labels`."""

    labels: Labels = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_labels, (np.asarray(self), self.labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    @classmethod
    def from_labels(cls, values: Array, labels: Labels) -> Array:
        """Return a read-only copy of `values` with `labels`, or a plain array if there are none."""
        if labels is None:
            return copy_readonly(values)
        array = copy_readonly(values).view(cls)
        array.labels = labels
        return array

    def _find_order(self, names: Labels, parameter_name: str) -> list[int] | None:
        """Return the index of each of `names` in `labels`, or None if the entries are matched by position."""
        if self.labels is None or (are_default_labels(self.labels) and set(self.labels) != set(names or ())):
            return None
        return find_label_order(self.labels, names, parameter_name)

    def reorder_entries(self, labels: DataLabels, parameter_name: str) -> Array:
        """Return a plain array in the order of the data with these `labels`."""
        order = self._find_order(labels.inputs, parameter_name)
        return np.asarray(self) if order is None else np.asarray(self)[..., order]


class LabeledMatrix(LabeledArray):
    """A read-only matrix, or a stack of them, with a label for each output along its last two axes."""

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 3 and isinstance(index, int):
            return self.from_labels(np.asarray(self)[index], self.labels)
        return np.asarray(self)[index]

    def reorder_entries(self, labels: DataLabels, parameter_name: str) -> Array:
        # The matrix of a matrix-valued atom couples blocks of outputs, which have no names.
        has_row_per_output = self.shape[-1] == len(labels.outputs or ())
        order = self._find_order(labels.outputs, parameter_name) if has_row_per_output else None
        return np.asarray(self) if order is None else np.asarray(self)[..., order, :][..., order]


def get_parameter_labels(values: Any, axis: int) -> Labels:
    """Return the labels of a parameter as the caller gave it: those of its last axis, whose index is `axis`."""
    return values.labels if isinstance(values, LabeledArray) else get_labels(values, axis)


def split_labels(values: Any) -> tuple[Any, Labels]:
    """Return the entries of a per-input parameter, and the labels of a series or the keys of a mapping."""
    if is_plain(values):
        return values, None
    if not is_mapping(values):
        return values, get_parameter_labels(values, 0)
    by_label = {normalize_label(label): value for label, value in values.items()}
    positions = tuple(range(len(by_label)))
    labels = positions if by_label.keys() == set(positions) else tuple(by_label)
    return [by_label[label] for label in labels], labels


def multiply_term_matrices(first: Array, second: Array) -> Array:
    """Multiply two term matrices, of which at least one is 0-d, and keep the labels of the other."""
    labels = getattr(first, "labels", None) or getattr(second, "labels", None)
    return first * second if labels is None else LabeledMatrix.from_labels(first * second, labels)
