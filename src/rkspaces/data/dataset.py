"""Training data that is read one block at a time: arrays in memory or on disk, or Dask collections."""

import math
from collections.abc import Callable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from scipy.sparse import issparse

from .._progress import track_progress
from .._resources import split_range
from ..records import Array
from . import containers
from .alignment import Arguments, Reference, align_arguments, encode_inputs
from .cells import CellKind
from .conversion import Conversion, convert_groups, convert_with_kinds, copy_readonly
from .dask import compute_chunk_sizes, reduce_rows
from .dask_frames import convert_dask_frames, hash_index
from .duplicates import HALF_WORD_BITS, hash_rows
from .labels import get_output_names, get_row_indexes
from .problem import Problem, apply_noise
from .training import check_row_noise_shape, run_splitter, validate_arguments, validate_output_noise

BLOCK_ENTRIES = 1 << 16
"""The number of entries that are converted to double precision at a time."""

MIN_BLOCK_ROWS = 1024
"""Shorter blocks would be dominated by the overhead of Python calls."""

INDEX_PREFIX = "index of "
"""An array with this prefix holds the hashes of an argument's row index, which are compared block by block."""


class Summable(Protocol):
    """A partial result of a reduction."""

    def __add__(self, other: Self, /) -> Self: ...


@dataclass(frozen=True, eq=False)
class FoldSelector:
    """Selects the rows of the folds in `fold_mask`.

    A row's fold follows from the index of its label in the sorted `group_labels`, or else from the hash of its point.
    """

    fold_mask: Array
    group_labels: Array | None = None

    def compute_row_mask(self, X: Array, groups: Array | None) -> Array:
        """Return the mask of the selected rows among those with the points `X` and the labels `groups`."""
        keys: Array
        if self.group_labels is None or groups is None:
            keys = hash_rows(X) >> HALF_WORD_BITS
        else:
            keys = np.searchsorted(self.group_labels, groups)
        return self.fold_mask[keys % len(self.fold_mask)]


class Dataset(Protocol):
    """Training data that a streamed solver reads as validated blocks. Any noise is included in their weights."""

    @property
    def row_count(self) -> int:
        """The number of given rows, including those that blocks omit."""

    @property
    def entry_count(self) -> int:
        """The number of entries in one row of all the arguments."""

    @property
    def is_distributed(self) -> bool:
        """Whether any argument is a Dask collection."""

    @property
    def is_in_memory(self) -> bool:
        """Whether all arguments are NumPy arrays in memory."""

    @property
    def has_gradients(self) -> bool:
        """Whether each output in a block is followed by its derivatives."""

    @property
    def has_groups(self) -> bool:
        """Whether the rows have group labels."""

    @property
    def output_noise(self) -> Array | None:
        """The (T,) noise, if it was given with one value for each output."""

    def read_block(self, rows: slice) -> Problem:
        """Return the validated `rows`, without those that have no weight or are not selected."""

    def reduce_blocks[Total: Summable](self, reducer: Callable[[Iterator[Problem]], Total], label: str) -> Total:
        """Make one pass over the data. `reducer` sums the blocks that it receives, and its results are added."""

    def select_rows(self, selector: FoldSelector) -> Dataset:
        """Return the data set restricted to some folds."""

    def read_groups(self) -> Array | None:
        """Return the group label of each given row in memory, or None if there are none."""

    def find_group_labels(self) -> Array:
        """Return the sorted distinct group labels, of which there must be at least 2."""

    def resolve_cv(self, cv: Any) -> Any:
        """Return the (train, test) pairs of a splitter on the caller's data, or any other `cv` unchanged."""


@dataclass(frozen=True, eq=False)
class ArrayDataset:
    """A `Dataset` of arrays that can be sliced by rows. `source` holds the caller's X, Y and groups, for splitters."""

    arguments: Arguments
    source: tuple[Any, Any, Any] = field(default=(None, None, None), repr=False)
    fold: FoldSelector | None = None
    first_row: int = 0

    @property
    def arrays(self) -> Mapping[str, Any]:
        return self.arguments.arrays

    @property
    def row_count(self) -> int:
        return int(self.arrays["X"].shape[0])

    @property
    def entry_count(self) -> int:
        return sum(math.prod(array.shape[1:]) for array in self.arrays.values())

    @property
    def is_distributed(self) -> bool:
        return any(map(containers.is_dask_array, self.arrays.values()))

    @property
    def is_in_memory(self) -> bool:
        return all(type(array) is np.ndarray for array in self.arrays.values())

    @property
    def has_gradients(self) -> bool:
        return "gradients" in self.arrays

    @property
    def has_groups(self) -> bool:
        return "groups" in self.arrays

    @property
    def output_noise(self) -> Array | None:
        return self.arguments.output_noise

    def read_block(self, rows: slice) -> Problem:
        slices = containers.compute_jointly(*(array[rows] for array in self.arrays.values()))
        arrays = dict(zip(self.arrays, slices))
        first_row = self.first_row + rows.start
        _check_index_hashes(arrays, first_row)
        block, noise, stride = validate_arguments(
            replace(self.arguments, arrays=arrays), allow_empty=True, first_row=first_row
        )
        if noise is not None:
            block = apply_noise(block, noise, stride)
        if self.fold is None:
            return block
        groups = _select_block_groups(arrays["groups"], block, first_row) if self.has_groups else None
        return block.select_rows(self.fold.compute_row_mask(block.X, groups))

    def reduce_blocks[Total: Summable](self, reducer: Callable[[Iterator[Problem]], Total], label: str) -> Total:
        if self.is_distributed:
            template = replace(self, arguments=replace(self.arguments, arrays={}), source=(None, None, None))
            return reduce_rows(partial(_reduce_chunk, template, reducer), self.arrays, label)
        block_rows = max(BLOCK_ENTRIES // max(self.entry_count, 1), MIN_BLOCK_ROWS)
        with track_progress(label, self.row_count) as counter:

            def read_blocks() -> Iterator[Problem]:
                for rows in split_range(max(self.row_count, 1), block_rows):  # an empty chunk gives one empty block
                    yield self.read_block(rows)
                    counter.advance(rows.stop - rows.start)

            return reducer(read_blocks())

    def select_rows(self, selector: FoldSelector) -> Dataset:
        return replace(self, fold=selector)

    def read_groups(self) -> Array | None:
        return convert_groups(self.arrays["groups"]) if self.has_groups else None

    def find_group_labels(self) -> Array:
        try:
            labels = np.asarray(np.unique(self.arrays["groups"]))
        except TypeError:
            raise ValueError(
                "groups must hold labels of one kind, such as numbers or text, with none missing"
            ) from None
        labels = labels[labels == labels]  # an empty row has no label; `read_block` refuses any other row without one
        if len(labels) < 2:
            raise ValueError("groups needs a label in every row, and at least 2 labels so that one can be held out")
        return labels

    def resolve_cv(self, cv: Any) -> Any:
        return cv if self.is_distributed else run_splitter(cv, *self.source)


def _reduce_chunk[Total: Summable](
    template: ArrayDataset, reducer: Callable[[Iterator[Problem]], Total], first_row: int, arrays: dict[str, Any]
) -> Total:
    """Reduce the rows of one Dask chunk, on a worker."""
    chunk = replace(template, arguments=replace(template.arguments, arrays=arrays), first_row=first_row)
    return chunk.reduce_blocks(reducer, "Reducing")


def _check_index_hashes(arrays: Mapping[str, Any], first_row: int) -> None:
    names = [name for name in arrays if name.startswith(INDEX_PREFIX)]
    for name in names[1:]:
        mismatch_mask = arrays[name] != arrays[names[0]]
        if mismatch_mask.any():
            raise ValueError(
                f"the row {name} differs from the row {names[0]} in row {first_row + np.argmax(mismatch_mask)}; "
                "take all the arguments from one data frame"
            )


def _select_block_groups(groups: Any, block: Problem, first_row: int) -> Array:
    labels = np.asarray(groups).reshape(-1)[block.rows]
    missing_mask = labels != labels
    if missing_mask.any():
        row = first_row + block.rows[np.argmax(missing_mask)]
        raise ValueError(f"groups has no label in row {row}, but needs a label in every row")
    return labels


def _convert_sliceable_array(frame_conversions: Mapping[str, Conversion], values: Any, name: str) -> Conversion:
    """Return an array that can be sliced by rows without converting it. Convert any other container at once."""
    if name in frame_conversions:
        return frame_conversions[name]
    if containers.is_xarray(values):
        values = values.data
    if containers.is_dask_array(values):
        values = compute_chunk_sizes(values)
    dtype = getattr(values, "dtype", None)
    is_sliceable = isinstance(dtype, np.dtype) and hasattr(values, "shape") and not containers.is_table(values)
    if not is_sliceable or containers.is_index(values) or issparse(values):
        return convert_with_kinds(values, name)
    if values.dtype.kind == "O" and not containers.is_dask_array(values):
        return convert_with_kinds(values, name)
    column_count = math.prod(values.shape[1:])
    return Conversion(values, [{CellKind.DATE}] * column_count if values.dtype.kind == "M" else ())


def _check_row_counts(arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if not array.shape:
            raise ValueError(f"{name} is a single number, but must have one row for each point")
        if array.shape[0] != arrays["X"].shape[0]:
            raise ValueError(f"{name} has {array.shape[0]} rows, but X has {arrays['X'].shape[0]}; they must agree")
    if not arrays["X"].shape[0]:
        raise ValueError("X has no rows, but needs at least one")


def _check_shapes(arguments: Arguments) -> None:
    """Check what a single block cannot show, and bring the per-output noise to shape (T,)."""
    arrays = arguments.arrays
    _check_row_counts({"X": arrays["X"], "Y": arrays["Y"]})
    row_count = arrays["X"].shape[0]
    output_count = math.prod(arrays["Y"].shape[1:])
    if arguments.output_noise is not None:
        arguments.output_noise = copy_readonly(validate_output_noise(arguments.output_noise, row_count, output_count))
    if "noise" in arrays:
        check_row_noise_shape(arrays["noise"].shape, row_count, output_count)
    if "groups" in arrays and arrays["groups"].shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups has shape {arrays['groups'].shape}, but must be ({row_count},), a label for each row")
    _check_row_counts(arrays)


def build_dataset(
    X: Any,
    Y: Any,
    weights: Any = None,
    intercept: bool = False,
    *,
    noise: Any = None,
    gradients: Any = None,
    groups: Any = None,
    reference: Reference | None = None,
) -> Dataset:
    """Align the caller's original arguments as `convert_training_data` does, but leave large arrays where they are.

    Their values are validated when a block is read.
    """
    given = {"X": X, "Y": Y, "weights": weights, "noise": noise, "gradients": gradients, "groups": groups}
    frames = {name: values for name, values in given.items() if containers.is_dask_frame(values)}
    if "X" in frames:
        frames["X"] = encode_inputs(X, reference)
    frame_conversions, index_hashes = convert_dask_frames(frames) if frames else ({}, {})
    if "noise" in frames and frame_conversions["noise"].array.shape == (len(get_output_names(Y) or ()),):
        (given["noise"],) = containers.compute_jointly(noise)  # one value for each output, as from `Y.std()`
        del frame_conversions["noise"]
        index_hashes.pop("noise", None)
    convert = partial(_convert_sliceable_array, frame_conversions)
    arguments = align_arguments(given, intercept, reference=reference, convert=convert)
    _check_shapes(arguments)
    if index_hashes:
        indexes = get_row_indexes({name: given[name] for name in arguments.arrays})
        index_hashes |= {name: hash_index(index) for name, index in indexes.items()}
    if len(index_hashes) > 1:
        arguments.arrays |= {INDEX_PREFIX + name: hashes for name, hashes in index_hashes.items()}
    return ArrayDataset(arguments, (X, Y, groups))


def wrap_problem(problem: Problem) -> Dataset:
    """Return a `Dataset` of the rows of a problem."""
    Y = problem.Y[:, 0] if problem.flat and problem.Y.shape[1] == 1 else problem.Y
    arrays = {"X": problem.X, "Y": Y}
    if problem.weights is not None:
        arrays["weights"] = problem.weights
    arguments = Arguments(arrays, problem.intercept, None, problem.columns, problem.output_names, problem.date_columns)
    return ArrayDataset(arguments, (problem.X, Y, None))
