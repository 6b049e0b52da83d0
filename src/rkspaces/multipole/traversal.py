"""The dual tree traversal, which decides by cost whether a pair of boxes is expanded, split or multiplied directly."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._core.multipole.tree import expand_pairs
from .._resources import split_range
from ..records import Array
from .costs import ProductCosts
from .function import RadialFunction
from .translation import Translation, is_expandable, plan_translation
from .tree import Boxes, PointTree, compute_root_box

MAX_OFFSET = 15
"""The largest offset between two paired boxes along an axis, in box widths."""

SAMPLE_ROW_COUNT = 16
SAMPLE_BLOCK_SIZE = 1 << 16

ERROR_FRACTION = 0.5
"""The fraction of the tolerance that one level may use. The errors of the levels add in quadrature."""


@dataclass(frozen=True, eq=False)
class Level:
    """The interactions that one level evaluates. Pairs are sorted by their target box."""

    targets: Boxes
    sources: Boxes
    near_pairs: Array
    """Rows (target, source) that are multiplied directly."""
    far_pairs: Array
    """Rows (target, source, index in `translations`, reflection)."""
    translations: list[Translation]


@dataclass(frozen=True, eq=False)
class _Pairs:
    """The undecided pairs of one level, with their offsets as an index in `offsets` and a reflection."""

    targets: Boxes
    sources: Boxes
    target_indices: Array
    source_indices: Array
    offset_indices: Array
    reflections: Array
    offsets: Array
    """The distinct offsets, in absolute value."""


def estimate_squared_row_norms(
    sum_squares: Callable[[Array, slice], Array], targets: Array, source_count: int, entries_per_pair: int = 1
) -> Array:
    """Estimate the mean squared norm of the rows of a Gram matrix from a sample of the `targets`.

    `sum_squares(sample, block)` returns the sums of the squared entries between those and a block of the sources.
    """
    sample = targets[np.random.default_rng(0).integers(len(targets), size=SAMPLE_ROW_COUNT)]
    blocks = split_range(source_count, SAMPLE_BLOCK_SIZE // entries_per_pair)
    return np.sum([sum_squares(sample, block) for block in blocks], axis=0) / len(sample)


def estimate_row_norm(function: RadialFunction, targets: Array, sources: Array) -> float:
    """Estimate the root mean square of the product with unit white noise, which is the unit of the tolerance."""

    def sum_squares(sample: Array, block: slice) -> Array:
        values = np.empty((len(sample), block.stop - block.start))
        function.profile.fill_tile(sample, sources[block], values)
        if function.difference_count:
            squared_distances = ((sample[:, None] - sources[block]) ** 2).sum(axis=2)
            values *= squared_distances ** (function.difference_count / 2)
        return np.einsum("ij,ij->", values, values)

    squared_norm = estimate_squared_row_norms(sum_squares, targets, len(sources))
    # If the targets are far from every source, the unit is one source at half a length scale.
    single_value = np.linalg.norm(function.evaluate_components(function.length_scales[None] / 2))
    return max(math.sqrt(squared_norm), float(single_value))


def traverse_trees(
    function: RadialFunction, target_tree: PointTree, source_tree: PointTree, max_error: float, costs: ProductCosts
) -> Iterator[Level]:
    """Yield the levels from the root down. `max_error` is the error allowed in a product with unit white noise."""
    low = np.minimum(target_tree.points.min(axis=0), source_tree.points.min(axis=0))
    high = np.maximum(target_tree.points.max(axis=0), source_tree.points.max(axis=0))
    center, widths = compute_root_box(low, high, function.length_scales)
    zero = np.zeros(1, np.int32)
    root_offsets = np.zeros((1, function.dimension), int)
    target_root = target_tree.create_root(center, widths)
    source_root = source_tree.create_root(center, widths)
    pairs = _Pairs(target_root, source_root, zero, zero, zero, zero, root_offsets)
    while True:
        level, split_mask = _classify_pairs(function, pairs, max_error, costs)
        yield level
        if not split_mask.any():
            return
        pairs = _split_pairs(pairs, split_mask, target_tree, source_tree)


def _classify_pairs(
    function: RadialFunction, pairs: _Pairs, max_error: float, costs: ProductCosts
) -> tuple[Level, Array]:
    """Return the level's interactions, and the mask of the pairs that are left to the next level."""
    target_counts = pairs.targets.counts[pairs.target_indices].astype(np.float32)
    source_counts = pairs.sources.counts[pairs.source_indices].astype(np.float32)
    direct_costs = costs.estimate_direct_cost(target_counts, source_counts)
    sources_per_target = (target_counts * source_counts).sum(dtype=float) / pairs.targets.counts.sum()
    max_entry_error = ERROR_FRACTION * max_error / math.sqrt(sources_per_target)

    offset_count = len(pairs.offsets)
    direct_totals = np.bincount(pairs.offset_indices, direct_costs, offset_count)
    translations: list[Translation | None] = [None] * offset_count
    for index, offset in enumerate(pairs.offsets):
        if direct_totals[index] > costs.planning_cost and is_expandable(function, pairs.targets.widths, offset):
            translations[index] = plan_translation(function, pairs.targets.widths, offset, max_entry_error)
    sizes = np.array([np.nan if translation is None else translation.size for translation in translations], np.float32)
    savings = direct_costs - costs.estimate_far_field_cost(sizes[pairs.offset_indices], target_counts + source_counts)
    far_mask = savings > 0
    saving_totals = np.bincount(pairs.offset_indices[far_mask], savings[far_mask], offset_count)
    build_costs = [
        math.inf if translation is None else costs.estimate_build(translation) for translation in translations
    ]
    is_used = saving_totals > build_costs
    far_mask &= is_used[pairs.offset_indices]

    is_candidate = (2 * pairs.offsets.max(axis=1) < MAX_OFFSET) & ((pairs.offsets.max(axis=1) < 2) | np.isnan(sizes))
    candidates = np.flatnonzero(is_candidate[pairs.offset_indices] & ~far_mask)
    child_size = _estimate_child_size(function, pairs.targets.widths, max_entry_error)
    split_mask = np.zeros_like(far_mask)
    split_mask[candidates] = (
        costs.is_split_cheaper(target_counts[candidates], source_counts[candidates], child_size)
        & pairs.targets.find_divisible_boxes()[pairs.target_indices[candidates]]
        & pairs.sources.find_divisible_boxes()[pairs.source_indices[candidates]]
    )

    near_mask = ~(far_mask | split_mask)
    near_pairs = np.column_stack([pairs.target_indices[near_mask], pairs.source_indices[near_mask]])
    translation_indices = (np.cumsum(is_used) - 1).astype(np.int32)[pairs.offset_indices]
    columns = pairs.target_indices, pairs.source_indices, translation_indices, pairs.reflections
    far_pairs = np.column_stack([column[far_mask] for column in columns])
    used_translations = [translation for translation, used in zip(translations, is_used) if used and translation]
    return Level(pairs.targets, pairs.sources, near_pairs, far_pairs, used_translations), split_mask


def _estimate_child_size(function: RadialFunction, widths: Array, max_entry_error: float) -> float:
    """Return the size of a typical translation on the next level, or 0 if only deeper levels can have one."""
    typical_offset = np.array([3, 1, 1][: function.dimension])
    translation = plan_translation(function, widths / 2, typical_offset, max_entry_error)
    return 0 if translation is None else translation.size


def _split_pairs(pairs: _Pairs, mask: Array, target_tree: PointTree, source_tree: PointTree) -> _Pairs:
    """Split the boxes of the pairs in `mask`, and pair their children."""
    target_indices = pairs.target_indices[mask]
    source_indices = pairs.source_indices[mask]
    target_mask = np.bincount(target_indices, minlength=len(pairs.targets)) > 0
    source_mask = np.bincount(source_indices, minlength=len(pairs.sources)) > 0
    if target_tree is source_tree:
        targets, first_target_child = target_tree.split_boxes(pairs.targets, target_mask | source_mask)
        sources = targets
        first_source_child = first_target_child
    else:
        targets, first_target_child = target_tree.split_boxes(pairs.targets, target_mask)
        sources, first_source_child = source_tree.split_boxes(pairs.sources, source_mask)
    pair_count = np.diff(first_target_child)[target_indices] @ np.diff(first_source_child)[source_indices]
    children = np.empty((3, pair_count), np.int32)
    expand_pairs(
        target_indices,
        source_indices,
        first_target_child,
        first_source_child,
        targets.cells,
        sources.cells,
        MAX_OFFSET,
        children,
    )
    return _Pairs(targets, sources, children[0], children[1], *_decode_offsets(children[2], len(targets.widths)))


def _decode_offsets(codes: Array, dimension: int) -> tuple[Array, Array, Array]:
    """Return each code's offset index and reflection, and the distinct absolute offsets."""
    shape = (2 * MAX_OFFSET + 1,) * dimension
    distinct_codes = np.flatnonzero(np.bincount(codes))
    signed_offsets = np.column_stack(np.unravel_index(distinct_codes, shape)) - MAX_OFFSET
    offsets, inverse = np.unique(abs(signed_offsets), axis=0, return_inverse=True)
    tables = np.zeros((2, math.prod(shape)), np.int32)
    tables[0, distinct_codes] = inverse
    tables[1, distinct_codes] = (signed_offsets < 0) @ 2 ** np.arange(dimension)
    return tables[0][codes], tables[1][codes], offsets
