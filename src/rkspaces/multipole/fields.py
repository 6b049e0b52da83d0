"""The near and the far field of one level, cut into tasks that write to disjoint rows."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from .._core.multipole import passes
from .._resources import run_tasks
from ..records import Array
from .chebyshev import compute_parities, compute_reflection_signs, list_degrees
from .costs import LANE_COUNT, NEAR_PAIR_COST, ProductCosts
from .function import RadialFunction
from .traversal import Level

TASK_COST = 1e7
"""A task takes about this number of nanoseconds, so that threads stay balanced and Ctrl-C is checked between tasks."""

MAX_SEGMENT_SIZE = 8192
MAX_TASK_EXPANSION_BYTES = 1 << 18
"""The local expansions that one translation task updates stay in the cache."""


def split_by_cost(costs: Array) -> list[slice]:
    """Cut a list of items with these `costs` into consecutive tasks of about `TASK_COST`."""
    task_indices = (np.cumsum(costs) - costs) // TASK_COST
    starts = np.flatnonzero(np.diff(task_indices, prepend=-1))
    return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(costs)])]


class NearField:
    """The direct products of one level."""

    def __init__(self, function: RadialFunction, level: Level, costs: ProductCosts) -> None:
        self._function = function
        target_indices, source_indices = level.near_pairs.T
        source_starts = level.sources.starts[source_indices]
        source_counts = level.sources.counts[source_indices]
        self._ranges = np.column_stack([source_starts, source_starts + source_counts])
        self._first_range = np.searchsorted(target_indices, np.arange(len(level.targets) + 1)).astype(np.int64)
        row_costs = costs.entry_cost * np.bincount(target_indices, source_counts, len(level.targets))
        boxes = np.flatnonzero(row_costs)
        chunk_counts = np.clip(TASK_COST / (LANE_COUNT * row_costs[boxes]), 1, MAX_SEGMENT_SIZE // LANE_COUNT)
        self._segments = level.targets.split_segments(boxes, LANE_COUNT * chunk_counts.astype(np.int64))
        starts, stops, segment_boxes = self._segments.T
        segment_costs = -((starts - stops) // LANE_COUNT) * LANE_COUNT * row_costs[segment_boxes]
        self._tasks = split_by_cost(segment_costs)
        self.cost = float(segment_costs.sum() + NEAR_PAIR_COST * len(target_indices))
        self.byte_count = self._ranges.nbytes + self._segments.nbytes

    def add_product(self, targets: Array, sources: Array, values: Array, out: Array) -> None:
        """Add the product with `values` to `out`. All four arrays are in the order of the trees."""

        def multiply_segments(task: slice) -> None:
            passes.add_near_field(
                self._function.profile,
                self._function.difference_count,
                targets,
                sources,
                values,
                self._segments[task],
                self._first_range,
                self._ranges,
                out,
            )

        run_tasks(multiply_segments, self._tasks)


class FarField:
    """The expansions of one level. The translation matrices are built on the first product."""

    def __init__(self, function: RadialFunction, level: Level, costs: ProductCosts) -> None:
        self._function = function
        self._targets = level.targets
        self._sources = level.sources
        self._translations = level.translations
        sizes = np.array([translation.size for translation in level.translations])
        self._degrees = list_degrees(function.dimension)[: max(sizes.max(), 1)]
        matrix_sizes = costs.component_count * sizes**2
        self._layout = np.column_stack([np.cumsum(matrix_sizes) - matrix_sizes, sizes]).astype(np.int64)

        pair_sizes = sizes[level.far_pairs[:, 2]]
        self._negligible_pairs = level.far_pairs[pair_sizes == 0]
        pairs = level.far_pairs[pair_sizes > 0] if len(self._negligible_pairs) else level.far_pairs
        pair_costs = np.asarray(costs.estimate_translation(sizes))[pairs[:, 2]]
        box_costs = np.bincount(pairs[:, 0], pair_costs, len(level.targets))
        expansion_bytes = 8 * len(self._degrees) * costs.column_count * costs.component_count
        box_tasks = split_by_cost(np.maximum(box_costs, TASK_COST * expansion_bytes / MAX_TASK_EXPANSION_BYTES))
        bounds = np.searchsorted(pairs[:, 0], [task.start for task in box_tasks] + [len(level.targets)])
        self._pair_tasks = [_sort_by_translation(pairs[start:stop]) for start, stop in pairwise(bounds) if stop > start]

        source_boxes = np.flatnonzero(np.bincount(pairs[:, 1]))
        self._source_segments = level.sources.split_segments(source_boxes, MAX_SEGMENT_SIZE)
        self._target_segments = level.targets.split_segments(np.flatnonzero(box_costs), MAX_SEGMENT_SIZE)
        point_cost = costs.basis_cost * len(self._degrees)
        source_costs = point_cost * np.diff(self._source_segments[:, :2])[:, 0]
        target_costs = point_cost * np.diff(self._target_segments[:, :2])[:, 0]
        self._source_tasks = split_by_cost(source_costs)
        self._target_tasks = split_by_cost(target_costs)

        build_cost = sum(map(costs.estimate_build, level.translations))
        self.cost = float(pair_costs.sum() + source_costs.sum() + target_costs.sum() + build_cost)
        box_count = 2 * len(level.sources) + len(level.targets)
        self.byte_count = level.far_pairs.nbytes + 8 * int(matrix_sizes.sum()) + box_count * expansion_bytes

    @cached_property
    def _matrices(self) -> Array:
        starts, sizes = self._layout.T
        component_count = len(self._function.component_powers)
        matrices = np.empty(component_count * (sizes**2).sum())

        def store_matrix(index: int) -> None:
            matrix = self._translations[index].build_matrix()
            matrices[starts[index] : starts[index] + matrix.size] = matrix.ravel()

        run_tasks(store_matrix, np.flatnonzero(sizes).tolist())
        return matrices

    @cached_property
    def _entry_error_bounds(self) -> Array:
        return np.array([translation.bound_error() for translation in self._translations])

    def add_product(self, targets: Array, sources: Array, values: Array, out: Array) -> None:
        """Add the product with `values` to `out`. All four arrays are in the order of the trees."""
        if not self._pair_tasks:
            return
        moments = self._compute_moments(sources, values)
        expansions = np.zeros((len(self._targets), out.shape[1], len(self._degrees)))
        matrices = self._matrices
        basis_signs = compute_reflection_signs(self._function.dimension)
        component_signs = compute_parities(self._function.component_powers)

        def translate_pairs(pairs: Array) -> None:
            passes.translate_moments(pairs, matrices, self._layout, basis_signs, component_signs, moments, expansions)

        def evaluate_segments(task: slice) -> None:
            segments = self._target_segments[task]
            passes.evaluate_expansions(self._create_basis(), targets, expansions, segments, self._targets.centers, out)

        run_tasks(translate_pairs, self._pair_tasks)
        run_tasks(evaluate_segments, self._target_tasks)

    def add_error_bound(self, magnitudes: Array, out: Array) -> None:
        """Add to `out` a bound on each target's error, for sources whose values have these `magnitudes`."""
        bounds = np.column_stack([self._sources.starts, self._sources.starts + self._sources.counts]).ravel()
        box_sums = np.add.reduceat(np.append(magnitudes, 0), bounds)[::2]
        box_errors = np.zeros(len(self._targets))
        for pairs in self._negligible_pairs, *self._pair_tasks:
            np.add.at(box_errors, pairs[:, 0], self._entry_error_bounds[pairs[:, 2]] * box_sums[pairs[:, 1]])
        counts = self._targets.counts
        rows = np.arange(counts.sum()) + np.repeat(self._targets.starts - (np.cumsum(counts) - counts), counts)
        out[rows] += np.repeat(box_errors, counts)

    def _create_basis(self) -> passes.Basis:
        return passes.Basis(self._degrees, self._targets.widths / 2)

    def _compute_moments(self, sources: Array, values: Array) -> Array:
        """Return the (box, column, coefficient) moments. Boxes without a translation get zeros."""
        segments = self._source_segments
        partial_moments = np.zeros((len(segments), values.shape[1], len(self._degrees)))

        def sum_segments(task: slice) -> None:
            centers = self._sources.centers
            passes.compute_moments(
                self._create_basis(), sources, values, segments[task], centers, partial_moments[task]
            )

        run_tasks(sum_segments, self._source_tasks)
        boxes = segments[:, 2]
        is_first = np.diff(boxes, prepend=-1) > 0
        if len(segments) == len(self._sources) and is_first.all():
            return partial_moments
        moments = np.zeros((len(self._sources), *partial_moments.shape[1:]))
        moments[boxes[is_first]] = partial_moments[is_first]
        np.add.at(moments, boxes[~is_first], partial_moments[~is_first])
        return moments


def _sort_by_translation(pairs: Array) -> Array:
    return pairs.take(np.argsort(pairs[:, 2].astype(np.int16), kind="stable"), axis=0)
