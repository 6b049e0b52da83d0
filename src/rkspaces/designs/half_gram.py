"""One triangle of a real symmetric Gram matrix, stored for repeated products."""

import numpy as np

from .._core.lasso.symmetric import add_strip_product
from .._resources import run_tasks, split_range
from ..kernels.base import Kernel
from ..records import Array

STRIP_ROW_COUNT = 128
MIN_STRIP_POINT_COUNT = 8
"""Strips of this height amortize the call overhead, and their diagonal blocks duplicate few entries."""

TASK_ENTRY_COUNT = 1 << 22
"""The matrix entries per thread task, which outweigh the cost of the task's own output buffer."""


class HalfGram:
    """Row strips that end at the diagonal: half the kernel evaluations, memory and traffic of the full matrix."""

    def __init__(self, kernel: Kernel, X: Array) -> None:
        width = kernel.get_block_size(X.shape[1])
        strip_rows = split_range(len(X), max(STRIP_ROW_COUNT // width, MIN_STRIP_POINT_COUNT))
        offsets = np.cumsum([(rows.stop - rows.start) * rows.stop * width**2 for rows in strip_rows])
        entry_count = offsets[-1]
        buffers = np.split(np.empty(entry_count), offsets[:-1])
        self._strips = [buffer.reshape(-1, rows.stop * width) for buffer, rows in zip(buffers, strip_rows)]

        task_count = entry_count // TASK_ENTRY_COUNT + 1
        task_labels = (offsets - 1) * task_count // entry_count
        self._tasks = [np.flatnonzero(task_labels == label).tolist() for label in np.unique(task_labels)]

        def fill_strips(strip_indices: list[int]) -> None:
            for index in strip_indices:
                rows = strip_rows[index]
                kernel.compute_gram(X[rows], X[: rows.stop], out=self._strips[index])

        if all(term.atom.thread_safe for term in kernel.terms):
            run_tasks(fill_strips, self._tasks)
        else:
            fill_strips(list(range(len(strip_rows))))

    def multiply_values(self, values: Array) -> Array:
        """Return the product of the full Gram matrix with real or complex `values`."""
        real_values = np.ascontiguousarray(values).view(float)

        def multiply_strips(strip_indices: list[int]) -> Array:
            product = np.zeros(real_values.shape)
            for index in strip_indices:
                add_strip_product(self._strips[index], real_values, product)
            return product

        first, *others = run_tasks(multiply_strips, self._tasks)
        return sum(others, first).view(values.dtype)
