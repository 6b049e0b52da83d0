"""The product K(X, X) V for a real symmetric kernel, which evaluates each pair of points once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._progress import track_items
from .._resources import run_tasks, split_range
from ..linalg.blas import get_routine
from ..records import Array

type FillFunction = Callable[[Array, Array, Array], None]
"""A function (X, Z, out) that writes a tile."""

TASK_SIDE = 2048
"""The order of the block of the Gram matrix that one thread task covers."""

TILE_ROWS = 128
TILE_COLUMNS = 256
"""A tile of this shape stays in the cache while it is used twice, and BLAS multiplies it without packing a copy."""


def _multiply_block(fill_tile: FillFunction, X: Array, V: Array, rows: slice, columns: slice) -> tuple[Array, Array]:
    """Return what a block on or below the diagonal adds to the result's `rows`, and its transpose to the `columns`."""
    gemm = get_routine("gemm", V)
    row_points = X[rows]
    column_points = X[columns]
    row_V = V[rows]
    column_V = V[columns]
    buffer = np.empty(TILE_ROWS * TILE_COLUMNS)
    row_sums = np.zeros_like(row_V)
    column_sums = np.zeros_like(column_V)
    for i in split_range(len(row_points), TILE_ROWS):
        if rows == columns:
            column_slices = [*split_range(i.start, TILE_COLUMNS), i]
        else:
            column_slices = split_range(len(column_points), TILE_COLUMNS)
        for j in column_slices:
            row_count = i.stop - i.start
            tile = buffer[: row_count * (j.stop - j.start)].reshape(row_count, -1)
            fill_tile(row_points[i], column_points[j], tile)
            gemm(1.0, column_V[j].T, tile.T, 1.0, row_sums[i].T, overwrite_c=True)
            if j is not i:
                gemm(1.0, row_V[i].T, tile.T, 1.0, column_sums[j].T, trans_b=True, overwrite_c=True)
    return row_sums, column_sums


def multiply_symmetric(fill_tile: FillFunction, X: Array, V: Array) -> Array:
    """Return K(X, X) @ V from the tiles of the lower triangle. The result does not depend on the thread count."""
    real_V = np.ascontiguousarray(V).view(float)
    out = np.zeros_like(real_V)
    blocks = split_range(len(X), TASK_SIDE)
    for index, rows in enumerate(track_items(blocks, "Kernel product")):
        results = run_tasks(partial(_multiply_block, fill_tile, X, real_V, rows), blocks[: index + 1])
        for columns, (row_sums, column_sums) in zip(blocks, results):
            out[rows] += row_sums
            out[columns] += column_sums
    return out.view(V.dtype)
