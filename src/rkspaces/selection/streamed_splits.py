"""Cross-validation on streamed data: the rows on each side of each split, and their moments."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from .._checks import check_count
from .._progress import track_items
from .._resources import memory_limit
from ..data.dataset import Dataset, FoldSelector, wrap_problem
from ..kernels.base import Kernel
from ..nystrom.moments import Moments
from .splits import DEFAULT_FOLD_COUNT, Split, SplitPlan, is_fold_count, plan_splits

MAX_IN_MEMORY_ROW_COUNT = 1 << 19
"""Up to this number of rows, the data is read into memory and grouped as for an exact fit."""
IN_MEMORY_FRACTION = 0.25
MIN_IN_MEMORY_BYTES = 1 << 20
"""The fraction of the memory limit that those rows may take, and the size that is always allowed."""

TARGET_VALIDATION_ROWS = 30_000
"""Without `cv` and groups, only as many folds are evaluated as are needed to hold out this number of rows."""


@dataclass(frozen=True, eq=False)
class StreamedSplits:
    """`count` splits of a dataset under a `plan`. `select_rows(index, is_test)` returns one side of a split.

    If `is_partition`, no row is held out twice, each split trains on all other rows, and `select_rows(count, True)`
    returns the rows that are never held out. `method` is the value of `Validation.method`.
    """

    plan: SplitPlan
    method: str
    count: int
    select_rows: Callable[[int, bool], Dataset]
    is_partition: bool = True


class FoldMoments:
    """The training and test moments of each split. A partition takes one pass, if its moments fit in memory."""

    def __init__(
        self, dataset: Dataset, splits: StreamedSplits, compute_moments: Callable[[Dataset], Moments], moment_bytes: int
    ) -> None:
        self._dataset = dataset
        self._splits = splits
        self._compute_moments = compute_moments
        fits_in_memory = (splits.count + 1) * moment_bytes <= memory_limit() // 2
        self._is_cached = splits.is_partition and fits_in_memory

    def __len__(self) -> int:
        return self._splits.count

    def __iter__(self) -> Iterator[tuple[Moments, Moments]]:
        """Yield the (train, test) moments of the splits that have rows on both sides."""
        usable_count = 0
        for index in range(len(self)):
            train, test = self._compute_split(index)
            if train.total_weight and test.total_weight:
                usable_count += 1
                yield train, test
        if not usable_count:
            raise ValueError("no fold has both training rows and test rows, so reg cannot be chosen; give reg")

    def compute_total_moments(self) -> Moments:
        """Return the moments of all rows."""
        if self._is_cached:
            return reduce(operator.add, self._partition)
        return self._compute_moments(self._dataset)

    @cached_property
    def _partition(self) -> list[Moments]:
        """The moments of each test set, followed by those of the remaining rows."""
        return [
            self._compute_subset_moments(index, is_test=True) for index in track_items(range(len(self) + 1), "Folds")
        ]

    def _compute_subset_moments(self, index: int, *, is_test: bool) -> Moments:
        return self._compute_moments(self._splits.select_rows(index, is_test))

    def _compute_split(self, index: int) -> tuple[Moments, Moments]:
        if not self._is_cached:
            return self._compute_subset_moments(index, is_test=False), self._compute_subset_moments(index, is_test=True)
        others = self._partition[:index] + self._partition[index + 1 :]
        return reduce(operator.add, others), self._partition[index]


def plan_streamed_splits(dataset: Dataset, cv: Any, kernel: Kernel) -> StreamedSplits:
    """Check `cv`, and split `dataset`, keeping its groups together. Large data stays out of memory if it can."""
    if dataset.is_distributed and not is_fold_count(cv):
        raise ValueError(f"cv is {cv!r}, but with Dask arrays it must be a number of folds, optionally with groups")
    max_count = None
    if cv is None and not dataset.has_groups:
        max_count = math.ceil(DEFAULT_FOLD_COUNT * TARGET_VALIDATION_ROWS / dataset.row_count)
    if is_fold_count(cv) and not _fits_in_memory(dataset):
        splits = _split_by_hash(dataset, cv, max_count)
    else:
        splits = _split_in_memory(dataset, cv, kernel, max_count)
    if max_count is None or max_count >= DEFAULT_FOLD_COUNT:
        return splits
    return replace(splits, method=f"{splits.method}, {max_count} of {DEFAULT_FOLD_COUNT} folds")


def _fits_in_memory(dataset: Dataset) -> bool:
    if dataset.is_distributed or dataset.row_count > MAX_IN_MEMORY_ROW_COUNT:
        return False
    byte_count = np.dtype(float).itemsize * dataset.row_count * dataset.entry_count
    return byte_count <= max(IN_MEMORY_FRACTION * memory_limit(), MIN_IN_MEMORY_BYTES)


def _split_in_memory(dataset: Dataset, cv: Any, kernel: Kernel, max_count: int | None) -> StreamedSplits:
    problem = dataset.read_block(slice(0, dataset.row_count))
    row_count = len(problem.X)
    plan = plan_splits(problem, dataset.resolve_cv(cv), dataset.read_groups(), kernel)
    splits = plan.build_splits()[:max_count]
    test_counts = np.bincount(np.concatenate([test for _, test in splits]), minlength=row_count)

    def select_rows(index: int, is_test: bool) -> Dataset:
        rows = test_counts == 0 if index == len(splits) else splits[index][is_test]
        return wrap_problem(problem.select_rows(rows))

    is_partition = test_counts.max() == 1 and all(_covers_all_rows(split, row_count) for split in splits)
    return StreamedSplits(plan, plan.method, len(splits), select_rows, is_partition)


def _covers_all_rows(split: Split, row_count: int) -> bool:
    return np.array_equal(np.sort(np.concatenate(split)), np.arange(row_count))


def _split_by_hash(dataset: Dataset, cv: Any, max_count: int | None) -> StreamedSplits:
    """Assign each row to a fold by its group label or by the hash of its point, so that no index list is needed."""
    names = dataset.find_group_labels() if dataset.has_groups else None
    plan = SplitPlan(dataset.row_count, unit="points" if names is None else "groups")
    max_fold_count = dataset.row_count if names is None else len(names)
    fold_count = min(DEFAULT_FOLD_COUNT, max_fold_count) if cv is None else check_count(cv, "cv", 2, max_fold_count)
    split_count = min(max_count or fold_count, fold_count)

    def select_rows(index: int, is_test: bool) -> Dataset:
        test_mask = np.minimum(np.arange(fold_count), split_count) == index
        return dataset.select_rows(FoldSelector(test_mask == is_test, names))

    return StreamedSplits(plan, plan.method, split_count, select_rows)
