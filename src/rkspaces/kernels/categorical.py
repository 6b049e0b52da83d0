"""The kernel of unordered categories."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from typing import Any, Self

import numpy as np

from .._checks import check_number
from ..data.categories import MIN_TEXT_CODE, encode_text, is_text, sort_categories
from ..data.conversion import check_entries
from ..data.duplicates import find_unique_rows
from ..data.labels import Labels
from ..records import Array
from .base import Atom, LengthScale, define_kernel
from .labeled import ColumnUse, DataLabels
from .structure import VALUE, Order, ParameterRanges

EMBEDDING_MODULUS = 65_521
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
"""A code modulo this prime, times this angle, spreads both consecutive integers and hashes evenly over a circle."""

METRIC_CORRELATION_RANGE = (1e-6, 1 - 1e-12)
"""The correlation is clipped to this range in the metric, so that the distance between categories is finite and > 0."""

MAX_FORMATTED_LABEL_COUNT = 5


def _embed_codes(X: Array) -> Array:
    """Map each row of codes to a point of the unit circle, so that a typical distance between categories is sqrt(2)."""
    residues = np.zeros(len(X))
    for codes in X.T:
        residues = (math.isqrt(EMBEDDING_MODULUS) * residues + codes % EMBEDDING_MODULUS) % EMBEDDING_MODULUS
    angles = GOLDEN_ANGLE * residues
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _compute_equality_mask(X: Array, Z: Array) -> Array:
    """Return the (n, m) mask of the pairs whose codes are equal in every column."""
    mask = X[:, :1] == Z[:, 0]
    for axis in range(1, X.shape[1]):
        mask &= X[:, axis, None] == Z[:, axis]
    return mask


def _check_labels(labels: Any) -> None:
    """Raise a ValueError unless `labels` holds, for each column, integers and text with distinct codes."""
    is_nested_tuple = type(labels) is tuple and all(type(column) is tuple for column in labels)
    if not is_nested_tuple or not all(type(label) in (int, str, bytes) for column in labels for label in column):
        raise ValueError(f"labels is {labels!r}, but must hold a tuple of integers or text for each column")


def _check_distinct_codes(labels: Sequence[Any]) -> None:
    """Raise a ValueError if two of the distinct `labels` have one code, which has a probability of 2^-52 for a pair."""
    label_by_code: dict[float, Any] = {}
    for label in filter(is_text, labels):
        first_label = label_by_code.setdefault(encode_text(label), label)
        if first_label != label:
            raise ValueError(f"X has the categories {first_label!r} and {label!r}, whose codes are equal; rename one")


@define_kernel
class Categorical(Atom):
    """Define the kernel of unordered categories: 1 if x and z are equal, and `correlation` otherwise.

    Parameters
    ----------
    correlation : float, default=0.5
        The prior correlation between two different categories, in [0, 1]. `RKHS.learn` fits it.
    labels : tuple of tuple, default=()
        For each column, the sorted labels of the training data. A fit records them in the kernel of its function.

    Raises
    ------
    ValueError
        If `correlation` is outside [0, 1].

    Notes
    -----
    The inputs are integer codes, or text or category columns of a table; choose them with `select_inputs`. Several
    columns count as one category. A label that the training data did not have is a category like any other, so it has
    the prior `correlation` with each of theirs. The derivatives with respect to these inputs are 0. A product with
    coefficients costs O((n + m) log(n + m)).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Categorical(0.3)(["oak", "pine", "oak"]).tolist()
    [[1.0, 0.3, 1.0], [0.3, 1.0, 0.3], [1.0, 0.3, 1.0]]
    """

    correlation: float = 0.5
    labels: tuple[tuple[Any, ...], ...] = field(default=(), kw_only=True)

    hermitian = True
    thread_safe = True
    differentiability = math.inf
    _has_labels = True

    def __post_init__(self) -> None:
        self._set_fields(correlation=check_number(self.correlation, "correlation", 0, 1, "[]"))
        _check_labels(self.labels)

    def definite(self, dimension: int) -> bool:
        return True

    def strictly_definite(self, dimension: int) -> bool:
        return self.correlation < 1

    def check_domain(self, X: Array, name: str) -> None:
        requirement = "Categorical needs integer codes below 2^52 or text labels; choose its columns with select_inputs"
        check_entries((np.rint(X) != X) | (X <= -MIN_TEXT_CODE) | (X >= 2 * MIN_TEXT_CODE), X, name, requirement)
        for codes, labels in zip(X.T, self.labels):
            self._check_label_kind(codes, labels, name)

    def _check_label_kind(self, codes: Array, labels: tuple[Any, ...], name: str) -> None:
        """Refuse numbers in a column whose sorted `labels` are text, and conversely, since none of them would match."""
        if not labels or is_text(labels[0]) != is_text(labels[-1]):
            return
        examples = list(labels[:MAX_FORMATTED_LABEL_COUNT])
        text_mask = codes >= MIN_TEXT_CODE
        if is_text(labels[0]):
            check_entries(~text_mask, codes, name, f"the categories of the model are text, such as {examples}")
        elif text_mask.any():
            raise ValueError(
                f"{name} has text in row {np.argmax(text_mask)}, but the categories of the model are integers, such as "
                f"{examples}"
            )

    def tile(self, X: Array, Z: Array) -> Array:
        return np.array([self.correlation, 1.0]).take(_compute_equality_mask(X, Z).view(np.uint8))

    def compute_diagonal_blocks(self, X: Array) -> Array:
        return np.ones((len(X), 1, 1))

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        targets, sources = (Z, X) if adjoint else (X, Z)
        first_rows, groups = find_unique_rows(np.vstack([targets, sources]))
        group_sums = np.zeros((len(first_rows), V.shape[1]), V.dtype)
        np.add.at(group_sums, groups[len(targets) :], V)
        return self.correlation * V.sum(axis=0) + (1 - self.correlation) * group_sums[groups[: len(targets)]]

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        out = np.zeros((len(orders), len(X), len(Z)))
        out[[order == VALUE for order in orders]] = self.tile(X, Z)
        return out

    def multiply_gradient(self, X: Array, Z: Array, V: Array) -> Array:
        return np.zeros((X.shape[1], len(X), V.shape[1]), V.dtype)

    @property
    def learnable(self) -> ParameterRanges:
        return {"correlation": "fraction"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        unequal_mask = ~_compute_equality_mask(X, Z)
        sums = [
            np.einsum("ij,ij->", weight.real, unequal_mask) for order, weight in zip(orders, weights) if order == VALUE
        ]
        return {"correlation": np.asarray(math.fsum(sums))}

    def get_length_scales(self) -> dict[str, LengthScale]:
        # A Gaussian kernel with this length scale has the value `correlation` at the distance sqrt(2).
        correlation = np.clip(self.correlation, *METRIC_CORRELATION_RANGE)
        return {"correlation": LengthScale(1 / math.sqrt(-math.log(correlation)), self, (_embed_codes,))}

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return {ColumnUse(column, is_category=True) for column in columns}

    def _bind_labels(self, labels: DataLabels) -> Self:
        # Data without recorded labels, such as the centers of a function, leaves those of an earlier fit.
        previous_labels = self.labels if len(self.labels) == len(labels.categories) else ((),) * len(labels.categories)
        merged_labels = []
        for old, new in zip(previous_labels, labels.categories):
            is_same_kind = bool(old and new) and is_text(old[0]) == is_text(new[0])
            merged = sort_categories(old + new) if is_same_kind else new or old
            _check_distinct_codes(merged)
            merged_labels.append(merged)
        return replace(self, labels=tuple(merged_labels))

    @property
    def key(self) -> Hashable:
        return Categorical, self.correlation

    def __repr__(self) -> str:
        return f"Categorical(correlation={self.correlation:.6g})"
