"""Lazy conversion of Dask data frames and series to Dask arrays whose rows stay paired.

A shuffle orders its rows differently in each graph that contains it. Frames with equal partition sizes are therefore
joined, partition by partition, into one array, and each argument is a slice of that array's columns.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..records import Array
from .conversion import (
    Conversion,
    convert_array,
    convert_with_kinds,
    encode_groups,
    read_group_labels,
    sort_group_labels,
)

DISCARDED_HASH_BITS = np.uint64(11)
"""A float64 holds 53 of the 64 bits of a hash."""


def hash_index(index: Any) -> Array:
    """Return a float64 hash of each label of a pandas index."""
    import pandas

    if index.dtype.kind in "biufmM":  # equal labels may differ in dtype, unit or time zone
        hashes = pandas.util.hash_array(convert_array(index, "the index") + 0.0)
    else:
        hashes = pandas.util.hash_pandas_object(index).to_numpy()
    return (hashes >> DISCARDED_HASH_BITS).astype(float)


def _convert_partition(partition: Any, name: str, group_labels: Sequence[Any], first_row: int) -> Conversion:
    if name == "groups":
        return Conversion(encode_groups(read_group_labels(partition), group_labels))
    return convert_with_kinds(partition, name, first_row)


def _join_partitions(
    names: Sequence[str], group_labels: Sequence[Any], first_rows: Array, *partitions: Any, partition_info: Any = None
) -> Any:
    """Return one numeric frame with the converted columns of each partition, followed by the hashes of its index."""
    import pandas

    first_row = int(first_rows[partition_info["number"]]) if partition_info else 0
    columns = []
    for name, partition in zip(names, partitions):
        index = partition if isinstance(partition, pandas.Index) else partition.index
        columns += [_convert_partition(partition, name, group_labels, first_row).array, hash_index(index)]
    return pandas.DataFrame(np.column_stack(columns))


def _convert_aligned_frames(
    frames: Mapping[str, Any], row_counts: tuple[int, ...], group_labels: Sequence[Any]
) -> tuple[dict[str, Conversion], dict[str, Any]]:
    import dask.dataframe

    metas = {name: dask.dataframe.utils.make_meta(frame) for name, frame in frames.items()}
    join = partial(_join_partitions, list(frames), group_labels, np.cumsum((0, *row_counts)))
    joined_frame = dask.dataframe.map_partitions(
        join, *frames.values(), meta=join(*metas.values()), align_dataframes=False, enforce_metadata=False
    )
    joined = joined_frame.to_dask_array(lengths=row_counts)
    conversions = {}
    index_hashes = {}
    start = 0
    for name, meta in metas.items():
        template = _convert_partition(meta, name, group_labels, 0)
        stop = start + math.prod(template.array.shape[1:])
        array = joined[:, start:stop] if template.array.ndim == 2 else joined[:, start]
        conversions[name] = Conversion(array if template.array.dtype.kind == "c" else array.real, template.kinds)
        if not isinstance(frames[name], dask.dataframe.Index):
            index_hashes[name] = joined[:, stop].real
        start = stop + 1
    return conversions, index_hashes


def convert_dask_frames(frames: Mapping[str, Any]) -> tuple[dict[str, Conversion], dict[str, Any]]:
    """Return each frame as a numeric Dask array, and the hashes of its row index. This counts the rows, in one pass."""
    import dask

    partition_sizes = dask.compute(*(frame.map_partitions(len) for frame in frames.values()))
    group_labels = []
    if "groups" in frames:
        group_labels = sort_group_labels(read_group_labels(frames["groups"].drop_duplicates()))
    by_partitioning: dict[tuple[int, ...], dict[str, Any]] = {}
    for (name, frame), sizes in zip(frames.items(), partition_sizes):
        by_partitioning.setdefault(tuple(map(int, sizes)), {})[name] = frame
    conversions: dict[str, Conversion] = {}
    index_hashes: dict[str, Any] = {}
    for row_counts, aligned_frames in by_partitioning.items():
        new_conversions, new_hashes = _convert_aligned_frames(aligned_frames, row_counts, group_labels)
        conversions |= new_conversions
        index_hashes |= new_hashes
    return conversions, index_hashes
