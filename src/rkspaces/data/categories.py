"""Category columns: their labels, and the integer codes that replace text.

An integer label is its own code. The code of a text label is a hash of the text, so it is the same in every table,
process and model file, whatever other labels occur and however a container orders them.
"""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..records import Array
from . import containers
from .cells import convert_column
from .conversion import read_array, read_group_labels
from .labels import normalize_label

MIN_TEXT_CODE = 1 << 52
"""The codes of text lie in [2^52, 2^53), where a float64 holds every integer. Integer labels lie below that range."""

HASH_BYTES = 8

TEXT_DTYPE_KINDS = "OSUT"
"""The NumPy dtype kinds that can hold text."""

LABEL_TYPES = (str, bytes, int, float, np.integer, np.floating)
"""The types of the cells that are recorded as labels. Any other, such as a date, is known only by its numeric value."""


def is_text(label: Any) -> bool:
    """Return whether `label` is a string of characters or of bytes."""
    return isinstance(label, (str, bytes))


def encode_text(label: str | bytes) -> float:
    """Return the code of a text `label`. Saved models depend on this function, so it must never change."""
    data = label if isinstance(label, bytes) else label.encode(errors="surrogatepass")
    digest = hashlib.blake2b(data, digest_size=HASH_BYTES).digest()
    return float(MIN_TEXT_CODE + int.from_bytes(digest) % MIN_TEXT_CODE)


def sort_categories(labels: Iterable[Any]) -> tuple[Any, ...]:
    """Return the distinct `labels` in ascending order: integers, then strings, then bytes."""
    return tuple(sorted(set(labels), key=lambda label: (is_text(label), isinstance(label, bytes), label)))


def count_columns(X: Any) -> int:
    """Return the number of inputs of the unconverted points `X`."""
    X = containers.normalize_container(X)
    if not containers.is_dask_frame(X):
        containers.check_not_lazy(X, "X")
    labels = containers.get_axis_labels(X, 1)
    if labels is not None:
        return len(labels)
    shape = X.shape if hasattr(X, "shape") else read_array(X, "X").shape
    return shape[1] if len(shape) > 1 else 1


def _read_column(X: Any, column: int) -> Array:
    """Return one `column` of the points `X`, which are in memory, as a NumPy array of any dtype."""
    X = containers.normalize_container(X)
    if containers.is_frame(X) or containers.is_structured_array(X):
        return containers.read_column(X, column)
    cells = read_group_labels(X)
    return cells[:, column].reshape(-1) if cells.ndim > 1 else cells.reshape(-1)


def read_categories(X: Any, column: int) -> tuple[Hashable, ...]:
    """Return the text and the integers that occur in one `column` of the unconverted points `X`, in ascending order."""
    if containers.is_dask_frame(X):
        series = X[X.columns[column]] if X.ndim > 1 else X
        return read_categories(series.drop_duplicates().compute(), 0)
    if not containers.is_in_memory(X):
        return ()
    cells = _read_column(X, column)
    if cells.dtype.kind in "mM":
        return ()
    if cells.dtype.kind != "O":
        cells = np.unique(cells)
    distinct_cells: set[Any] = {cell for cell in cells.tolist() if isinstance(cell, LABEL_TYPES)}
    labels = [normalize_label(cell) for cell in distinct_cells if is_text(cell)]
    numbers = [cell for cell in distinct_cells if not is_text(cell)]
    labels += [int(number) for number in numbers if abs(number) < MIN_TEXT_CODE and number % 1 == 0]
    return sort_categories(labels)


def _encode_column(cells: Array, name: str) -> Array:
    """Return the codes of `cells`, with NaN where one is missing."""
    labels = cells.tolist()
    codes = {label: encode_text(label) for label in {label for label in labels if is_text(label)}}
    encoded = [codes[label] if is_text(label) else label for label in labels]
    return convert_column(np.fromiter(encoded, object, len(encoded)), name, allow_mixed=True)[0]


def encode_categories(X: Any, columns: Sequence[int]) -> Any:
    """Return the unconverted points `X` with codes in place of the text in `columns`, and with the same labels."""
    if containers.is_dask_frame(X):
        return X.map_partitions(encode_categories, columns)
    if not containers.is_in_memory(X):
        return X
    for column in columns:
        cells = _read_column(X, column)
        if cells.dtype.kind in TEXT_DTYPE_KINDS:
            table = read_array(X, "X") if containers.is_plain(X) else containers.normalize_container(X)
            X = containers.replace_column(table, column, _encode_column(cells, f"column {column} of X"))
    return X
