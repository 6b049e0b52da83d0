"""Validated training data, and the operations on it that several solvers share."""

from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..records import Array
from .conversion import check_entries
from .duplicates import find_unique_rows, sort_unique_rows
from .labels import Labels


@dataclass(frozen=True, eq=False)
class Problem:
    """Validated data, without the rows that have no positive weight.

    `Y` is (n, T), and 0 wherever the weight is 0. `weights` is None if all are 1, (n, 1) if the outputs share them,
    and otherwise (n, T). `flat` is true if the caller's `Y` was one-dimensional. `given_rows` is the caller's row
    count, and `kept` lists the rows that remain, or is None if all do. `columns` and `output_names` are the labels of
    the caller's `X` and `Y`, and `date_columns` the indices of the inputs that were dates.
    """

    X: Array
    Y: Array
    weights: Array | None = None
    intercept: bool = False
    flat: bool = False
    columns: Labels = None
    kept: Array | None = None
    given_rows: int = 0
    output_names: Labels = None
    date_columns: tuple[int, ...] = ()

    @cached_property
    def rows(self) -> Array:
        """The index of each row in the caller's arrays."""
        return np.arange(len(self.Y)) if self.kept is None else self.kept

    @cached_property
    def total_weight(self) -> float:
        """W, the sum over the rows of each row's largest weight."""
        return float(len(self.Y) if self.weights is None else self.weights.max(axis=1).sum())

    @property
    def has_shared_weights(self) -> bool:
        """Whether all outputs have the same weights."""
        return self.weights is None or self.weights.shape[1] == 1

    @property
    def entry_weights(self) -> Array:
        """The weights as a read-only (n, T) view."""
        return np.broadcast_to(1.0 if self.weights is None else self.weights, self.Y.shape)

    def select_rows(self, rows: Array) -> Problem:
        """Return the problem on `rows`, given as indices or as a mask. An output may become unobserved."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, X=self.X[rows], Y=self.Y[rows], weights=weights, kept=self.rows[rows])


class Labeled(Protocol):
    """A problem or a function, which records the labels of the caller's data."""

    @property
    def flat(self) -> bool: ...
    @property
    def columns(self) -> Labels: ...
    @property
    def output_names(self) -> Labels: ...
    @property
    def date_columns(self) -> tuple[int, ...]: ...


def get_label_fields(source: Labeled) -> dict[str, Any]:
    """Return the fields that a function takes over from its problem, or from another function."""
    return {
        "flat": source.flat,
        "columns": source.columns,
        "output_names": source.output_names,
        "date_columns": source.date_columns,
    }


def check_observed(observed_mask: Array, output_names: Labels = None) -> None:
    """Refuse data in which an output has no observation. `observed_mask` has one entry for each output."""
    if not observed_mask.all():
        output = int(np.argmin(observed_mask))
        label = output_names[output] if output_names else output
        raise ValueError(f"column {label!r} of Y is never observed: each output needs a value with a weight above zero")


def _compact_weights(weights: Array) -> Array:
    """Return `weights` as one column if all their columns are equal."""
    if (weights == weights[:, :1]).all():
        return np.ascontiguousarray(weights[:, :1])
    return weights


def apply_weights(problem: Problem, weights: Array, allow_unobserved: bool = False) -> Problem:
    """Return the problem with `weights` in their most compact form, and without the rows whose weights are all 0."""
    observed_mask = weights > 0
    if not allow_unobserved:
        check_observed(np.asarray(observed_mask.any(axis=0)), problem.output_names)
    if not observed_mask.all():
        problem = replace(problem, Y=np.where(observed_mask, problem.Y, 0))
        row_mask = np.asarray(observed_mask.any(axis=1))
        if not row_mask.all():
            problem = problem.select_rows(row_mask)
            weights = weights[row_mask]
    weights = _compact_weights(weights)
    if not (weights == 1).all():
        return replace(problem, weights=weights)
    return problem if problem.weights is None else replace(problem, weights=None)


def apply_noise(problem: Problem, noise: Array, stride: int = 1) -> Problem:
    """Return the problem with the weights 1 / noise² at its observed entries. A Gaussian process has reg = 1 / W.

    `noise` is (T,) or (n, T). Each output's noise also applies to its `stride` - 1 derivatives.
    """
    noise = np.repeat(np.asarray(noise, float), stride, axis=-1)
    observed_mask = problem.entry_weights > 0
    with np.errstate(over="ignore", divide="ignore"):
        weights = np.where(observed_mask, noise**-2, 0.0)
    entry_noise = np.broadcast_to(noise, weights.shape)
    check_entries(np.isinf(weights), entry_noise, "noise", "that is too small to square")
    check_entries(observed_mask & (weights < np.finfo(float).tiny), entry_noise, "noise", "that is too large to square")
    return replace(problem, weights=_compact_weights(weights))


def select_outputs(problem: Problem, outputs: Array) -> Problem:
    """Return the problem of `outputs` (indices or a mask), on the rows where at least one of them is observed."""
    names = problem.output_names
    if names is not None:
        names = tuple(names[output] for output in np.arange(len(names))[outputs])
    Y = np.ascontiguousarray(problem.Y[:, outputs])
    selected = replace(problem, Y=Y, weights=None, output_names=names)
    return apply_weights(selected, np.ascontiguousarray(problem.entry_weights[:, outputs]))


def interleave_gradients(values: Array, derivatives: Array) -> Array:
    """Join (n, T) values and (n, T, d) derivatives to shape (n, T (1 + d)): each output, then its derivatives."""
    joined = np.concatenate([values[:, :, None], derivatives], axis=2)
    return joined.reshape(len(values), joined.shape[1] * joined.shape[2])


def separate_gradients(joined: Array, stride: int) -> tuple[Array, Array | None]:
    """Invert `interleave_gradients` for `stride` = 1 + d. A stride of 1 gives no derivatives."""
    if stride == 1:
        return joined, None
    blocks = joined.reshape(len(joined), joined.shape[1] // stride, stride)
    return blocks[:, :, 0], blocks[:, :, 1:]


def merge_equal_rows(problem: Problem, keys: Array) -> tuple[Problem, Array, Array]:
    """Merge the rows with equal `keys` into their weighted mean, with the sum of their weights.

    Return the merged problem, sorted by key, the first row with each key, and each row's index in the merged problem.
    """
    order, starts, inverse = sort_unique_rows(keys)
    first_rows = order[starts]
    merged = problem.select_rows(first_rows)
    if len(first_rows) == len(order):
        return merged, first_rows, inverse
    weights = np.ones((len(order), 1)) if problem.weights is None else problem.weights
    totals = np.add.reduceat(weights[order], starts)
    weighted_offsets = weights * (problem.Y - merged.Y[inverse])  # makes the mean of equal values exact
    offset_sums = np.add.reduceat(weighted_offsets[order], starts)
    mean_offsets = np.divide(offset_sums, totals, out=np.zeros_like(offset_sums), where=totals > 0)
    return replace(merged, Y=merged.Y + mean_offsets, weights=_compact_weights(totals)), first_rows, inverse


def merge_interpolation_rows(problem: Problem) -> Problem:
    """Return the problem with each distinct input once. Conflicting values of an output at one input are refused."""
    first_rows, inverse = find_unique_rows(problem.X)
    row_count = len(problem.X)
    if len(first_rows) == row_count:
        return problem
    rows, outputs = np.nonzero(problem.entry_weights)
    source_rows = np.full((len(first_rows), problem.Y.shape[1]), row_count)
    np.minimum.at(source_rows, (inverse[rows], outputs), rows)
    earliest_rows = source_rows[inverse[rows], outputs]
    conflict_mask = problem.Y[earliest_rows, outputs] != problem.Y[rows, outputs]
    if conflict_mask.any():
        conflict = np.argmax(conflict_mask)
        raise ValueError(
            f"rows {problem.rows[earliest_rows[conflict]]} and {problem.rows[rows[conflict]]} of X are the same point "
            "with different values in Y, so no interpolant exists; average them, or use `fit`"
        )
    observed_mask = source_rows < row_count
    Y = np.take_along_axis(problem.Y, np.where(observed_mask, source_rows, 0), axis=0)
    merged = replace(problem.select_rows(first_rows), Y=Y, weights=None)
    return apply_weights(merged, observed_mask.astype(float), allow_unobserved=True)
