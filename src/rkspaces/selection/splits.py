"""The split plan of cross-validation: which rows are held out together, and which error is the best.

Rows are assigned to folds by group (`plan_splits`), across the replicates of each input (`plan_replicate_splits`), or,
for data that is not in memory, by a hash (`streamed_splits.plan_streamed_splits`).
"""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._checks import check_count
from ..data.problem import Problem
from ..data.subsampling import permute_rows
from ..kernels.base import Kernel, find_category_columns
from ..records import Array
from .grouping import find_near_duplicates, find_spatial_blocks

type Split = tuple[Array, Array]
"""The indices of the training rows and of the test rows."""

DEFAULT_FOLD_COUNT = 5

NEAR_DUPLICATES = "near-duplicates"
SPATIAL_BLOCKS = "spatial blocks"

TIE_RTOL = 1e-6
"""Validation errors within this relative difference are tied."""
SPATIAL_ERROR_MARGIN = 0.1
"""Noise along a track is correlated across block boundaries, which favors too small a `reg`. This margin offsets it."""

MIN_REPLICATE_COUNT = 10
MAX_SMALL_DESIGN_SIZE = 20
"""A design is replicated if its mean replicate count is at least the first value, or 2 with this few inputs."""


@dataclass(frozen=True, eq=False)
class SplitPlan:
    """The validation scheme for `row_count` rows.

    Rows with equal `labels`, which count from 0, are held out together, and `unit` names such a group in reports.
    `fixed_splits` holds the splits if they are prescribed, as they are by `cv`.
    """

    row_count: int
    labels: Array | None = None
    unit: str = ""
    fixed_splits: tuple[Split, ...] | None = None

    @property
    def group_count(self) -> int:
        return self.row_count if self.labels is None else int(self.labels.max()) + 1

    @property
    def method(self) -> str:
        """The value of `Validation.method` for the result of `build_splits`."""
        return self.format_method("cross-validation")

    def format_method(self, scheme: str) -> str:
        """Return the name of a validation `scheme`, followed by the unit that is held out."""
        return f"{scheme} by {self.unit}" if self.unit else scheme

    def select_best_index(self, errors: Array) -> int:
        """Return the index of the best of the `errors` of descending values of `reg`. Ties select the first.

        On spatial blocks, the best is the first error whose excess over the minimum is within `SPATIAL_ERROR_MARGIN`
        of both the minimum and the total improvement.
        """
        errors = np.where(np.isnan(errors), np.inf, errors)
        threshold = errors.min()
        if self.unit == SPATIAL_BLOCKS and threshold < np.inf:
            improvement = errors[0] - threshold
            threshold += SPATIAL_ERROR_MARGIN * min(threshold, improvement)
        return int(np.argmax(errors <= threshold * (1 + TIE_RTOL)))

    def build_splits(self, fold_count: int = DEFAULT_FOLD_COUNT) -> list[Split]:
        """Return `fixed_splits`, or else `fold_count` deterministic folds of whole groups and of similar size."""
        if self.fixed_splits is not None:
            return list(self.fixed_splits)
        fold_count = min(fold_count, self.group_count)
        group_order = permute_rows(self.group_count)
        if self.labels is not None:
            sizes = np.bincount(self.labels)[group_order]
            group_order = group_order[np.argsort(-sizes, kind="stable")]
        serpentine_order = np.r_[:fold_count, fold_count - 1 : -1 : -1]
        folds = np.empty(self.group_count, np.intp)
        folds[group_order] = np.resize(serpentine_order, self.group_count)
        if self.labels is not None:
            folds = folds[self.labels]
        return _split_by_fold(folds, fold_count)

    def select_rows(self, rows: Array, new_indices: Array) -> SplitPlan:
        """Return the plan for a subset `rows`. `new_indices` maps each old row to its new index, or to -1."""
        labels = None
        if self.labels is not None:
            labels = np.unique(self.labels[rows], return_inverse=True)[1]
        plan = replace(self, row_count=len(rows), labels=labels)
        if self.fixed_splits is None:
            return plan
        splits = []
        for split in self.fixed_splits:
            train, test = (np.unique(new_indices[side]) for side in split)
            splits.append((train[train >= 0], test[test >= 0]))
        return replace(plan, fixed_splits=_drop_empty_splits(splits))

    def compute_row_roles(self) -> Array:
        """Return integers that are equal for rows of one group that are on the same side of every fixed split."""
        roles = np.zeros(self.row_count, np.intp) if self.labels is None else self.labels
        for train, test in self.fixed_splits or ():
            roles = 3 * roles
            roles[train] += 1
            roles[test] += 2
            roles = np.unique(roles, return_inverse=True)[1]
        return roles


def is_fold_count(cv: Any) -> bool:
    """Test whether `cv` is to be checked as a number of folds, or is None for the default number."""
    return cv is None or isinstance(cv, numbers.Number | str)


def plan_splits(
    problem: Problem, cv: Any = None, groups: Array | None = None, kernel: Kernel | None = None
) -> SplitPlan:
    """Check `cv` and `groups`, which refer to the caller's rows, and return the plan for the rows of `problem`.

    A splitter must have passed through `resolve_cv`, and `groups` through `convert_groups`. Without `groups`,
    near-duplicates are held out together, and so are spatial blocks of rows along tracks. A cluster whose rows `kernel`
    distinguishes is not a group.
    """
    row_count = len(problem.X)
    if row_count < 2:
        raise ValueError("choosing reg needs at least 2 rows (samples), but there is 1 sample; give reg")
    labels = None if groups is None else encode_groups(groups, problem)
    if not is_fold_count(cv):
        return SplitPlan(row_count, labels, "the splits given", _convert_splits(cv, problem))
    if labels is None:
        plan = _infer_groups(problem.X, kernel)
        max_fold_count = row_count
    else:
        plan = SplitPlan(row_count, labels, "groups")
        max_fold_count = plan.group_count
    if cv is None:
        return plan
    fold_count = check_count(cv, "cv", 2, max_fold_count)
    return replace(plan, fixed_splits=tuple(plan.build_splits(fold_count)))


def plan_replicate_splits(problem: Problem, input_labels: Array, cv: Any) -> SplitPlan | None:
    """Return folds that are stratified by input if `problem` has many replicates of few inputs, else None.

    `input_labels` numbers the distinct inputs from 0. Holding out all replicates of an input would validate the
    interpolation between the inputs, and treat the differences between them as noise.
    """
    row_count = len(input_labels)
    input_count = int(input_labels.max()) + 1
    max_small_count = min(row_count / 2, MAX_SMALL_DESIGN_SIZE)
    if not 1 < input_count <= max(row_count / MIN_REPLICATE_COUNT, max_small_count):
        return None
    keys = np.column_stack([input_labels, problem.Y])
    _, first_rows, observation_labels = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    observation_count = len(first_rows)  # exact copies of a row are one observation, and stay in one fold
    if observation_count < 2 * input_count:
        return None
    requested_count = DEFAULT_FOLD_COUNT if cv is None else check_count(cv, "cv", 2)
    fold_count = min(requested_count, observation_count)
    random_keys = np.random.default_rng(0).random(observation_count)
    ranks = np.argsort(np.lexsort([random_keys, input_labels[first_rows]]))
    folds = ranks[observation_labels] % fold_count
    return SplitPlan(row_count, fixed_splits=tuple(_split_by_fold(folds, fold_count)))


def encode_groups(groups: Array, problem: Problem) -> Array:
    """Convert the result of `convert_groups` on the caller's rows to labels from 0 for the rows of `problem`."""
    row_count = problem.given_rows
    if groups.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups has shape {groups.shape}, but must be ({row_count},), a label for each row")
    values = groups.reshape(-1)[problem.rows]
    missing_mask = values != values
    if missing_mask.any():
        raise ValueError(f"groups has no label in row {problem.rows[np.argmax(missing_mask)]}, but each row needs one")
    names, labels = np.unique(values, return_inverse=True)
    if len(names) < 2:
        raise ValueError("groups has one label only, but needs at least 2, so that a group can be held out")
    return labels


def bucket_groups_by_size(labels: Array | None, row_count: int) -> list[Array]:
    """Return a (g, s) array of rows for the g groups of each size s. Without `labels`, each row is a group."""
    if labels is None:
        return [np.arange(row_count)[:, None]]
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    starts = np.cumsum(sizes) - sizes
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def compute_squared_error(problem: Problem, predictions: Array) -> float:
    """Return the weighted sum of squared errors of `predictions` on the rows of `problem`."""
    return float((problem.entry_weights * abs(predictions - problem.Y) ** 2).sum())


def _infer_groups(X: Array, kernel: Kernel | None) -> SplitPlan:
    duplicate_labels = find_near_duplicates(X, kernel)
    # The rows of each category would otherwise look like a track.
    category_columns = [] if kernel is None else find_category_columns(kernel, X.shape[1])
    coordinates = np.delete(X, category_columns, axis=1) if category_columns else X
    block_labels = find_spatial_blocks(coordinates, duplicate_labels)
    if block_labels is not None:
        return SplitPlan(len(X), block_labels, SPATIAL_BLOCKS)
    if duplicate_labels is not None:
        return SplitPlan(len(X), duplicate_labels, NEAR_DUPLICATES)
    return SplitPlan(len(X))


def _split_by_fold(folds: Array, fold_count: int) -> list[Split]:
    return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(fold_count)]


def _drop_empty_splits(splits: Iterable[Split]) -> tuple[Split, ...]:
    return tuple((train, test) for train, test in splits if len(train) and len(test))


def _convert_splits(cv: Any, problem: Problem) -> tuple[Split, ...]:
    """Convert (train, test) pairs of the caller's rows to splits of the rows of `problem`."""
    if not isinstance(cv, Iterable):
        raise ValueError(f"cv is {cv!r}, but must be a number of folds, a splitter, or (train, test) pairs")
    new_indices = np.full(problem.given_rows, -1)
    new_indices[problem.rows] = np.arange(len(problem.X))
    splits = _drop_empty_splits(_convert_split(pair, f"split {i} of cv", new_indices) for i, pair in enumerate(cv))
    if not splits:
        raise ValueError("cv gives no split with rows of positive weight in both its training set and its test set")
    return splits


def _convert_split(pair: Any, name: str, new_indices: Array) -> Split:
    try:
        train, test = (new_indices[np.asarray(rows, None if len(rows) else np.intp)].reshape(-1) for rows in pair)
    except (TypeError, ValueError, IndexError) as error:
        expected = f"a pair (train, test) of row numbers below {len(new_indices)}"
        raise ValueError(f"{name} must be {expected}: {error}") from None
    train = train[train >= 0]
    test = test[test >= 0]
    overlap = np.intersect1d(train, test)
    if overlap.size:
        row = np.argmax(new_indices == overlap[0])
        raise ValueError(f"{name} both trains and tests on row {row}, but its two sets must be disjoint")
    return train, test
