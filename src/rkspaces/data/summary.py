"""The first pass over streamed data, which validates every row and summarizes the weights and outputs."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from ..records import Array
from .dataset import Dataset
from .duplicates import hash_rows
from .problem import Problem, check_observed
from .statistics import compute_weighted_means

SAMPLE_SIZE = 256
"""The default number of points that the first pass samples."""

PROPORTION_RTOL = 1e-12
"""Weights whose ratios agree to this tolerance differ only by rounding."""


def encode_keys(keys: Iterable[Hashable]) -> Array:
    """Return an integer for each key, counted from 0 in order of appearance. Equal keys get equal integers."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def are_proportional(rows: Array, reference: Array) -> bool:
    """Return whether the `rows` are all zero, or are all multiples of a positive `reference`."""
    if not rows.any():
        return True
    if not reference.all():
        return False
    return np.allclose(rows[:, :1] * (reference / reference[0]), rows, rtol=PROPORTION_RTOL, atol=0)


@dataclass(frozen=True, eq=False)
class PointSample:
    """The `size` distinct `points` with the smallest `hashes`: a uniform sample that does not depend on the blocks."""

    size: int
    points: Array
    hashes: Array

    def __add__(self, other: PointSample) -> PointSample:
        points = np.vstack([self.points, other.points])
        return _sample_points(self.size, points, np.concatenate([self.hashes, other.hashes]))


def _sample_points(size: int, points: Array, hashes: Array) -> PointSample:
    candidates = np.arange(len(hashes))
    if len(hashes) > size:
        smallest = np.flatnonzero(hashes <= np.partition(hashes, size - 1)[size - 1])
        if len(np.unique(hashes[smallest])) >= size:
            candidates = smallest
    _, first_indices = np.unique(hashes[candidates], return_index=True)
    rows = np.sort(candidates[first_indices[:size]])
    return PointSample(size, points[rows], hashes[rows])


@dataclass(frozen=True, eq=False)
class DataSummary:
    """Statistics of a data set, or of some of its blocks. Summaries of disjoint blocks can be added.

    `template` is the problem without its rows, and `total_weight` is W. For each output there are its number of
    observations (`output_counts`), the sum of their weights (`output_weights`), `output_means`, the largest |Y|
    (`output_magnitudes`) and `weight_patterns`; outputs with the same pattern have equal weights in every row.
    `has_proportional_weights` is true if each row's weights are a multiple of `output_weights`.
    """

    template: Problem
    total_weight: float
    output_counts: Array
    output_weights: Array
    output_means: Array
    output_magnitudes: Array
    weight_patterns: Array
    has_proportional_weights: bool
    sample: PointSample

    @property
    def observation_count(self) -> int:
        """The number of entries of Y that have a positive weight."""
        return int(self.output_counts.sum())

    @property
    def dimension(self) -> int:
        """The number of inputs."""
        return int(self.template.X.shape[1])

    def check_outputs(self, check_kernel_outputs: Callable[[int, int], object], stride: int = 1) -> None:
        """Refuse an unobserved output, and call `check_kernel_outputs(output_count, dimension)`."""
        check_observed(self.output_weights[::stride] > 0, self.template.output_names)
        check_kernel_outputs(len(self.output_weights) // stride, self.dimension)

    def __add__(self, other: DataSummary) -> DataSummary:
        output_weights = self.output_weights + other.output_weights
        other_fraction = other.output_weights / np.where(output_weights > 0, output_weights, 1)
        is_proportional = (
            self.has_proportional_weights
            and other.has_proportional_weights
            and are_proportional(np.array([self.output_weights, other.output_weights]), output_weights)
        )
        return DataSummary(
            template=self.template,
            total_weight=self.total_weight + other.total_weight,
            output_counts=self.output_counts + other.output_counts,
            output_weights=output_weights,
            output_means=self.output_means + (other.output_means - self.output_means) * other_fraction,
            output_magnitudes=np.maximum(self.output_magnitudes, other.output_magnitudes),
            weight_patterns=encode_keys(zip(self.weight_patterns, other.weight_patterns)),
            has_proportional_weights=is_proportional,
            sample=self.sample + other.sample,
        )


def _summarize_block(block: Problem, sample_size: int) -> DataSummary:
    weights = block.entry_weights
    if block.has_shared_weights:
        weight_patterns = np.zeros(block.Y.shape[1], int)
    else:
        weight_patterns = encode_keys(column.tobytes() for column in weights.T)
    return DataSummary(
        template=replace(block, X=block.X[:0].copy(), Y=block.Y[:0].copy(), weights=None, kept=None),
        total_weight=block.total_weight,
        output_counts=np.array([np.count_nonzero(column) for column in weights.T]),
        output_weights=weights.sum(axis=0),
        output_means=compute_weighted_means(block.Y, block.weights),
        output_magnitudes=np.array([abs(column).max(initial=0) for column in block.Y.T]),
        weight_patterns=weight_patterns,
        has_proportional_weights=block.has_shared_weights or not len(weights) or are_proportional(weights, weights[0]),
        sample=_sample_points(sample_size, block.X, hash_rows(block.X)),
    )


def _summarize_blocks(
    check_points: Callable[[Array, str], object], sample_size: int, blocks: Iterator[Problem]
) -> DataSummary:
    def check_and_summarize_block(block: Problem) -> DataSummary:
        check_points(block.X, "a block of X")
        return _summarize_block(block, sample_size)

    return reduce(operator.add, map(check_and_summarize_block, blocks))


def summarize_dataset(
    dataset: Dataset, check_points: Callable[[Array, str], object], sample_size: int = SAMPLE_SIZE
) -> DataSummary:
    """Validate all rows, call `check_points(X, name)` on each block, and sample `sample_size` of the points."""
    return dataset.reduce_blocks(partial(_summarize_blocks, check_points, sample_size), "Checking the data")
