"""Reductions and maps over the rows of Dask arrays, on the active scheduler or client.

Every task is a pure function of the graph, so a scheduler can recompute the tasks of a lost worker.
"""

import operator
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._progress import track_progress
from .._resources import limits, memory_limit, single_threaded_blas
from ..records import Array
from .containers import is_dask_array
from .conversion import convert_points

AXIS_NAMES = "iabcdefgh"
"""The indices of `dask.array.blockwise`. The first is that of the rows."""


def compute_chunk_sizes(array: Any) -> Any:
    """Return a Dask array with known chunk sizes. A filtered array costs one pass over the data."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _rechunk_rows(array: Any, row_counts: tuple[int, ...]) -> Any:
    """Return a Dask array whose chunks are whole rows, with these `row_counts`."""
    import dask.array

    chunks = (row_counts, *((length,) for length in array.shape[1:]))
    return array.rechunk(chunks) if is_dask_array(array) else dask.array.from_array(array, chunks, asarray=False)


def _run_single_threaded[Result](function: Callable[..., Result], memory: int, *args: Any) -> Result:
    """Call `function` without further threads, because Dask runs one task on each core."""
    with limits(threads=1, memory=memory):
        return function(*args)


def _map_chunks(function: Callable[..., Any], arrays: Sequence[Any], axes: str, **options: Any) -> Any:
    """Apply `function(first_row, *chunks)` to each chunk of rows, in a layer that Dask can fuse with its inputs.

    A task depends on nothing but its chunks. Any other dependency would let the scheduler run the task on the worker
    that holds that dependency, and transfer the chunks there.
    """
    import dask.array
    from dask.layers import ArrayBlockIdDep

    row_counts = arrays[0].chunks[0]
    first_rows = np.cumsum((0, *row_counts[:-1]))
    task = partial(_call_on_chunks, partial(_run_single_threaded, function, memory_limit()), first_rows)
    indexed_arrays = [item for array in arrays for item in (array, AXIS_NAMES[: array.ndim])]
    block_ids = ArrayBlockIdDep((row_counts,))
    name = f"rkspaces-{uuid.uuid4().hex}"
    return dask.array.blockwise(task, axes, *indexed_arrays, block_ids, "i", align_arrays=False, name=name, **options)


def _call_on_chunks[Result](function: Callable[..., Result], first_rows: Array, *arguments: Any) -> Result:
    *chunks, (chunk_index,) = (argument[0] if isinstance(argument, list) else argument for argument in arguments)
    return function(first_rows[chunk_index], *chunks)


def _call_with_names[Result](
    function: Callable[[int, dict[str, Any]], Result], names: Sequence[str], first_row: int, *chunks: Any
) -> Result:
    return function(int(first_row), dict(zip(names, chunks)))


def reduce_rows[Result](
    function: Callable[[int, dict[str, Any]], Result], arrays: Mapping[str, Any], label: str
) -> Result:
    """Return the sum of `function(first_row, chunks by name)` over the chunks of rows, added pairwise on workers."""
    import dask

    row_counts = next(array for array in arrays.values() if is_dask_array(array)).chunks[0]
    aligned = [_rechunk_rows(array, row_counts) for array in arrays.values()]
    axes = AXIS_NAMES[: max(array.ndim for array in aligned)]
    meta = np.empty((0,) * len(axes))
    results = _map_chunks(partial(_call_with_names, function, list(arrays)), aligned, axes, meta=meta)
    leaves = list(results.to_delayed().ravel())
    sums = leaves
    while len(sums) > 1:
        unpaired = sums[-1:] if len(sums) % 2 else []
        sums = [dask.delayed(operator.add)(left, right) for left, right in zip(sums[::2], sums[1::2])] + unpaired
    return _compute_result(sums[0], leaves, label)


def run_distributed_tasks[Result](tasks: Sequence[Callable[[], Result]], label: str) -> list[Result]:
    """Return the result of each of `tasks`, which must be picklable, computed by the active scheduler."""
    import dask

    leaves = [dask.delayed(partial(_run_single_threaded, task, memory_limit()), traverse=False)() for task in tasks]
    return _compute_result(dask.delayed(list)(leaves), leaves, label)


def _compute_result(result: Any, leaves: Sequence[Any], label: str) -> Any:
    """Compute a delayed `result` of the `leaves`, with a progress bar if the scheduler is a cluster."""
    import dask

    scheduler = dask.base.get_scheduler()
    client = getattr(scheduler, "__self__", None)
    if hasattr(client, "gather"):
        return _compute_with_progress(client, result, leaves, label)
    if len(leaves) == 1 or scheduler is dask.get:
        return result.compute()
    with single_threaded_blas:
        return result.compute()


def _compute_with_progress(client: Any, total: Any, leaves: Sequence[Any], label: str) -> Any:
    """Compute `total` on a cluster, and count the finished `leaves` by marker tasks that discard their results."""
    import dask
    from distributed import as_completed

    result, *markers = client.compute([total, *(dask.delayed(operator.is_)(leaf, None) for leaf in leaves)])
    try:
        with track_progress(label, len(markers)) as counter:
            for marker in as_completed(markers):
                if marker.status != "finished":
                    break
                counter.advance()
        return result.result()
    finally:
        client.cancel([result, *markers])


def _evaluate_chunk(function: Callable[[Array], Array], first_row: float, chunk: Any) -> Array:
    if np.isnan(first_row):
        return function(convert_points(chunk, "a chunk of X", allow_empty=True))
    return function(convert_points(chunk, allow_empty=True, first_row=int(first_row)))


def map_rows(function: Callable[[Array], Array], X: Any) -> Any:
    """Return `function(X)` as a Dask array with the row chunks of `X`. The shape of `X` is checked immediately."""
    if X.ndim not in (1, 2):
        raise ValueError(f"X has shape {X.shape}, but must be (n, d) with d >= 1, or (n,)")
    points = X[:, None] if X.ndim == 1 else X.rechunk({1: -1})
    meta = function(np.empty((0, points.shape[1])))
    new_axes = dict(zip("tk", meta.shape[1:]))
    axes = "i" + "".join(new_axes)
    row_chunks = {"i": points.chunks[0]}
    task = partial(_evaluate_chunk, function)
    return _map_chunks(task, [points], axes, new_axes=new_axes, adjust_chunks=row_chunks, meta=meta)
