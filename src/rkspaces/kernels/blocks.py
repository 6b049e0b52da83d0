"""Gram matrices and products from a function that computes tiles, one cache-sized block at a time."""

from collections.abc import Callable

import numpy as np

from .._resources import run_tasks, split_range
from ..records import Array

type TileFunction = Callable[[Array, Array], Array]
"""A function that maps (n, d) points and (m, d) centers to (..., n width, m width) values."""

BLOCK_SIDE = 256
"""The number of rows and columns of a scalar tile that stays in the cache together with its temporaries."""

MAX_SIDE_DIVISOR = 4
"""A matrix-valued tile is assembled from scalar ones, so its point count shrinks by at most this factor..."""

MIN_WIDE_WIDTH = 16
"""...until the width reaches this value, from which on the tile has MAX_SIDE_DIVISOR * BLOCK_SIDE rows."""

MIN_THREADED_SIZE = 1 << 20
"""Up to this number of Gram entries, starting threads costs more than it saves."""

DIAGONAL_BLOCK_ROWS = 64
"""The diagonal is read from square tiles of this many points, which balances call overhead and wasted entries."""


def _run_blocks(task: Callable[[slice], None], row_blocks: list[slice], entry_count: int, thread_safe: bool) -> None:
    """Run `task` on each of the `row_blocks`, in threads if that is allowed and `entry_count` is large."""
    if thread_safe and entry_count > MIN_THREADED_SIZE:
        run_tasks(task, row_blocks)
    else:
        for rows in row_blocks:
            task(rows)


def _choose_block_shape(n: int, m: int, width: int) -> tuple[int, int]:
    """Return the numbers of points and of centers in one block of an n x m Gram matrix of blocks of order `width`."""
    if width < MIN_WIDE_WIDTH:
        side = BLOCK_SIDE // min(width, MAX_SIDE_DIVISOR)
    else:
        side = max(MAX_SIDE_DIVISOR * BLOCK_SIDE // width, 1)
    point_count = max(side, side * side // max(m, 1))
    center_count = max(side, side * side // max(n, 1))
    return point_count, center_count


def _scale_slice(points: slice, width: int) -> slice:
    """Return the rows of the Gram matrix that belong to a slice of `points`."""
    return slice(points.start * width, points.stop * width)


def fill_by_blocks(
    compute_tile: TileFunction,
    X: Array,
    Z: Array | None,
    out: Array,
    *,
    lower: bool,
    hermitian: bool,
    thread_safe: bool,
) -> None:
    """Write the Gram matrix of `compute_tile` to `out`; with `lower` and `Z=None`, at least its lower triangle."""
    centers = X if Z is None else Z
    width = len(out) // len(X)
    is_triangular = Z is None and (lower or hermitian)
    point_count, center_count = _choose_block_shape(len(X), len(centers), width)

    def fill_rows(rows: slice) -> None:
        for columns in split_range(rows.stop if is_triangular else len(centers), center_count):
            block = compute_tile(X[rows], centers[columns])
            out[_scale_slice(rows, width), _scale_slice(columns, width)] = block
            if is_triangular and not lower and columns.stop <= rows.start:
                out[_scale_slice(columns, width), _scale_slice(rows, width)] = block.T.conj()

    _run_blocks(fill_rows, split_range(len(X), point_count), out.size, thread_safe)


def multiply_by_blocks(
    compute_tile: TileFunction,
    X: Array,
    Z: Array,
    V: Array,
    *,
    real: bool,
    thread_safe: bool,
    stack_shape: tuple[int, ...] = (),
) -> Array:
    """Return `compute_tile(X, Z) @ V`, where the tiles are `real` or complex and have the leading `stack_shape`."""
    width = len(V) // len(Z)
    out = np.zeros((*stack_shape, len(X) * width, V.shape[1]), V.dtype if real else complex)
    point_count, center_count = _choose_block_shape(len(X), len(Z), width)

    def multiply_rows(rows: slice) -> None:
        for columns in split_range(len(Z), center_count):
            block = compute_tile(X[rows], Z[columns])
            out[..., _scale_slice(rows, width), :] += block @ V[_scale_slice(columns, width)]

    _run_blocks(multiply_rows, split_range(len(X), point_count), len(X) * len(V) * width, thread_safe)
    return out


def compute_diagonal_by_blocks(compute_tile: TileFunction, X: Array, width: int) -> Array:
    """Return the (n, width, width) values of `compute_tile` at the pairs (x, x)."""
    diagonals = []
    for rows in split_range(len(X), DIAGONAL_BLOCK_ROWS):
        points = X[rows]
        tile = compute_tile(points, points).reshape(len(points), width, len(points), width)
        diagonals.append(np.einsum("iaib->iab", tile))
    return np.concatenate(diagonals)
