"""The division of blocks into batches, and their execution on threads or on a Dask scheduler."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..._progress import track_items
from ..._resources import (
    limits,
    memory_limit,
    require_memory,
    run_tasks,
    single_threaded_blas,
    split_range,
    thread_limit,
)
from ...data.dask import run_distributed_tasks
from ...records import Array
from ...vecchia.layout import BlockLayout, iterate_slices
from ..decoupling import decouple_outputs
from ..system import System
from .blocks import BlockBatch
from .decoupled import DecoupledBatch, supports_decoupling
from .fused import FusedBatch, is_fusable

BATCH_COST = 1.5e8
GRAM_ENTRY_COST = 200
COLUMN_COST = 6
"""A block of order N with k right-hand sides costs N² (N + 200 + 6 k). A thread task then takes 3 to 8 ms."""

DISTRIBUTED_BATCH_RATIO = 16
"""A Dask task is this many times larger, since the scheduler spends about a millisecond on it."""

BATCHES_PER_GROUP = 128
"""The results of this many batches are held at once. Progress is reported between such groups."""

SQUARE_WORKSPACE_COUNT = 6
COLUMN_WORKSPACE_COUNT = 8
"""The number of arrays of the size of a block's covariance, and of its right-hand sides, that a task holds."""


def build_batch(system: System, layout: BlockLayout, *, allow_decoupling: bool = True) -> BlockBatch:
    """Return the fastest kind of batch for a `system` whose rows are those of `layout`."""
    if allow_decoupling and supports_decoupling(system) and (decoupling := decouple_outputs(system)) is not None:
        return DecoupledBatch(decoupling, [build_batch(part, layout) for part in decoupling.systems])
    return FusedBatch(system, layout) if is_fusable(system.kernel) else BlockBatch(system, layout)


def gather_system(system: System, rows: Array) -> System:
    """Return the system on `rows`, which may repeat."""
    return System(system.kernel, system.X.take(rows, axis=0), system.output_count, system.noise.take(rows, axis=0))


class BatchSchedule:
    """The blocks of `layout` in `system` as `batches` of about equal cost, for `column_count` right-hand sides.

    It raises `MemoryError` if one block exceeds the memory limit, and uses fewer threads if several would.
    """

    def __init__(self, system: System, layout: BlockLayout, column_count: int, is_distributed: bool = False) -> None:
        self.system = system
        self.layout = layout
        self.is_distributed = is_distributed
        first_block = gather_system(system, layout.rows[: layout.starts[1]])
        is_decoupled = supports_decoupling(system) and decouple_outputs(first_block) is not None
        channel_count = system.output_count if is_decoupled else 1
        orders = layout.sizes * float(system.output_count // channel_count)
        costs = channel_count * orders**2 * (orders + GRAM_ENTRY_COST + COLUMN_COST * column_count)
        batch_cost = BATCH_COST * (DISTRIBUTED_BATCH_RATIO if is_distributed else 1)
        batch_indices = (np.cumsum(costs) - costs) // batch_cost
        first_blocks = np.flatnonzero(np.diff(batch_indices, prepend=-1))
        batch_starts = np.append(first_blocks, len(layout))
        self.batches = list(iterate_slices(batch_starts))

        max_entry_count = np.diff(layout.starts[batch_starts]).max() * system.output_count
        square_count = SQUARE_WORKSPACE_COUNT + len(system.kernel.summands)
        entry_count = square_count * orders.max() ** 2 + COLUMN_WORKSPACE_COUNT * max_entry_count * column_count
        task_bytes = system.kernel.dtype.itemsize * entry_count
        require_memory(task_bytes, f"a block of {int(orders.max()):,} observations", "lower neighbors")
        self.thread_count = 1
        if all(atom.thread_safe for atom, _ in system.kernel.summands):
            self.thread_count = int(np.clip(memory_limit() // task_bytes, 1, thread_limit()))

    def map_batches[Result](self, task: Callable[[slice], Result], label: str) -> Iterator[tuple[slice, Result]]:
        """Yield the indices of the blocks of each batch, and `task` of them, computed on threads."""
        for group in track_items(split_range(len(self.batches), BATCHES_PER_GROUP), label):
            with limits(threads=self.thread_count), single_threaded_blas:
                results = run_tasks(task, self.batches[group])
            yield from zip(self.batches[group], results)

    def map_rhs[Result](
        self, task: Callable[[BlockBatch, Array], Result], rhs: Array, block_factors: Array | None = None
    ) -> Iterator[tuple[Array, Result]]:
        """Yield the rows of each batch, and `task` of that batch and of its rows of `rhs` times `block_factors`."""

        def bind_arguments(blocks: slice) -> Callable[[], Result]:
            layout = self.layout.slice_blocks(blocks)
            batch_rhs = rhs.take(layout.rows, axis=0)
            if block_factors is not None:
                batch_rhs *= block_factors[blocks].repeat(layout.sizes)[:, None, None]
            return partial(_run_batch_task, task, gather_system(self.system, layout.rows), layout, batch_rhs)

        results: Iterator[tuple[slice, Result]]
        if self.is_distributed:
            results = zip(self.batches, run_distributed_tasks(list(map(bind_arguments, self.batches)), "Likelihood"))
        else:
            results = self.map_batches(lambda blocks: bind_arguments(blocks)(), "Likelihood")
        return ((self.layout.slice_blocks(blocks).rows, result) for blocks, result in results)


def _run_batch_task[Result](
    task: Callable[[BlockBatch, Array], Result], system: System, layout: BlockLayout, rhs: Array
) -> Result:
    return task(build_batch(system, layout), rhs)
