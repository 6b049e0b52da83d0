"""A coarse-to-fine ordering of the points in blocks, each conditioned on its nearest predecessors."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._core.vecchia.ordering import partition_rows, select_predecessors
from .._progress import track_items
from .._resources import run_tasks, split_range
from ..data.neighbors import build_tree
from ..data.subsampling import permute_rows
from ..kernels.base import Kernel
from ..records import Array
from .layout import PADDING, BlockLayout, iterate_slices
from .metric import compute_search_coordinates

SEARCH_DIMENSION_RANGE = (6, 10)
MAX_OMITTED_VARIANCE = 0.01
"""Neighbors are searched along the principal axes that omit this fraction of the variance, within a range of axis
counts in which the KD-tree stays fast."""

PCA_SAMPLE_COUNT = 500
"""The principal axes are estimated from about this many points."""

LEVEL_GROWTH_FACTOR = 4
"""Each level of the ordering has this many times the points of the levels before it."""

NEIGHBORS_PER_POINT = 16
NEIGHBOR_DISTANCE_RTOL = 0.5
"""By default each point proposes this many neighbors, which may be this much farther than the exact nearest ones."""

CONDITIONING_RATIO = 2
"""The maximum size of a conditioning set, in block sizes."""

POINTS_PER_TASK = 2048
POINTS_PER_PROGRESS_STEP = 1 << 17
"""The neighbors of this many points are found in one thread task of some milliseconds, and between progress updates."""


class ConditionedBlock(NamedTuple):
    """The `rows` of one block, and the `conditioning_rows` from earlier blocks."""

    rows: Array
    conditioning_rows: Array


def _project_points(points: Array) -> Array:
    """Return the coordinates of `points` along their leading principal axes."""
    if points.shape[1] <= SEARCH_DIMENSION_RANGE[0]:
        return points
    offsets = points - points[0]
    sample = offsets[:: max(len(offsets) // PCA_SAMPLE_COUNT, 1)]
    _, singular_values, principal_axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)
    tail_norms = np.hypot.accumulate(singular_values[::-1])
    axis_count = np.count_nonzero(tail_norms > math.sqrt(MAX_OMITTED_VARIANCE) * tail_norms[-1])
    return offsets @ principal_axes[: np.clip(axis_count, *SEARCH_DIMENSION_RANGE)].T


def _list_levels(row_count: int, block_size: int) -> list[slice]:
    """Return the indices in the ordering of each level. The first level is one block."""
    level_ends = [row_count]
    while level_ends[0] > block_size:
        level_ends.insert(0, max(level_ends[0] // LEVEL_GROWTH_FACTOR, block_size))
    return [slice(start, end) for start, end in pairwise([0, *level_ends])]


def build_block_layout(
    points: Array,
    permutation: Array,
    block_size: int,
    conditioning_size: int,
    proposal_count: int = NEIGHBORS_PER_POINT,
) -> BlockLayout:
    """Split a `permutation` of `points` into growing levels, and each level into spatially compact blocks.

    A block has at most `block_size` rows, and is conditioned on at most `conditioning_size` rows of earlier blocks:
    first the nearest neighbors of all its points, then their second nearest ones, and so on up to
    `proposal_count`.
    """
    points = _project_points(points)
    order = permutation.astype(np.intp)
    levels = _list_levels(len(order), block_size)
    run_tasks(lambda level: partition_rows(points, order[level], block_size), levels[::-1])
    ordered_points = points[order]
    trees = run_tasks(lambda level: build_tree(ordered_points[: level.stop]), levels[::-1])[::-1]

    def condition_blocks(task: tuple[int, slice]) -> Array:
        """Return for each block the padded indices in the ordering of its conditioning set, and then its own."""
        level_index, indices = task
        queries = ordered_points[indices]
        block_count = math.ceil(len(queries) / block_size)
        predecessors = np.full((block_count, conditioning_size), PADDING, np.intp)
        if level_index:
            ranks = range(1, proposal_count + 1)
            level_trees = trees[level_index - 1 : level_index + 1]
            neighbors = [tree.query(queries, ranks, eps=NEIGHBOR_DISTANCE_RTOL)[1] for tree in level_trees]
            neighbors[0][neighbors[0] == level_trees[0].n] = len(order)  # marks a missing neighbor in a small tree
            candidates = np.stack(neighbors, axis=2).reshape(len(queries), -1)
            select_predecessors(candidates, indices.start, block_size, predecessors)
        targets = np.arange(indices.start, indices.start + block_count * block_size)
        targets[len(queries) :] = PADDING
        return np.hstack([predecessors, targets.reshape(block_count, block_size)])

    task_size = math.ceil(POINTS_PER_TASK / block_size) * block_size
    tasks = [
        (level_index, slice(start, min(start + task_size, level.stop)))
        for level_index, level in enumerate(levels)
        for start in range(level.start, level.stop, task_size)
    ]
    padded_indices = []
    for group in track_items(split_range(len(tasks), POINTS_PER_PROGRESS_STEP // task_size), "Finding neighbors"):
        padded_indices += run_tasks(condition_blocks, tasks[group])
    layout = BlockLayout.from_padded(np.vstack(padded_indices), conditioning_size)
    return BlockLayout(order[layout.rows], layout.starts, layout.conditioning_counts)


def build_conditioned_blocks(kernel: Kernel, X: Array, block_size: int) -> list[ConditionedBlock]:
    """Partition `X` into ordered blocks of at most `block_size` rows, and select the conditioning set of each."""
    points = compute_search_coordinates(kernel, X)
    conditioning_size = CONDITIONING_RATIO * block_size
    layout = build_block_layout(points, permute_rows(len(X)), block_size, conditioning_size, NEIGHBORS_PER_POINT)
    return list_blocks(layout)


def list_blocks(layout: BlockLayout) -> list[ConditionedBlock]:
    """Return the rows and the conditioning set of each block of `layout`."""
    blocks = []
    for indices, conditioning_count in zip(iterate_slices(layout.starts), layout.conditioning_counts):
        rows = layout.rows[indices]
        blocks.append(ConditionedBlock(rows[conditioning_count:], rows[:conditioning_count]))
    return blocks
