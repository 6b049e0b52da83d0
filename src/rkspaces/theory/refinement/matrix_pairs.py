"""The matrices that multiply one scalar kernel in K and in G, and the order of Proposition 4.4 on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from ...kernels.matrices import ROUNDING_RTOL
from ...records import Array
from .ranks import MARGIN, Range, bound_rank, compute_conjunction, is_direct_sum, is_negligible

type Side = Literal["old", "new", "difference"]
"""Selects K, G or G - K."""


class ScaledEigensystem:
    """The eigendecomposition of a Hermitian matrix, scaled so that the `reference` diagonal (by default its own) is 1.

    Rows with a zero reference are dropped. `values` ascend, and the matrix is `vectors` diag(`values`) `vectors`*.
    """

    def __init__(self, matrix: Array, reference: Array | None = None) -> None:
        self._scale = np.sqrt(abs(matrix.diagonal()) if reference is None else reference)
        self._support = np.flatnonzero(self._scale)
        self.tolerance = ROUNDING_RTOL * len(self._support)
        scale = self._scale[self._support]
        scaled_matrix = matrix[np.ix_(self._support, self._support)] / scale / scale[:, None]
        self.values, scaled_vectors = np.linalg.eigh(scaled_matrix)
        self.vectors = np.zeros((len(matrix), len(scale)), scaled_vectors.dtype)
        self.vectors[self._support] = scale[:, None] * scaled_vectors

    @property
    def is_semidefinite(self) -> bool | None:
        return is_negligible(-self.values.min(initial=0), self.tolerance)

    @property
    def is_zero(self) -> bool | None:
        return is_negligible(abs(self.values).max(initial=0), self.tolerance)

    @property
    def range(self) -> Range:
        """The column space. For a matrix that is definite on its support, the basis is exact: scaled unit vectors."""
        if (self.values > MARGIN * self.tolerance).all():
            columns = np.diag(self._scale)[:, self._support]
            return Range(columns[None], columns)
        columns = (self.vectors * self.values)[:, abs(self.values) > self.tolerance]
        return Range(columns[None], np.broadcast_to(self._scale[:, None], columns.shape))

    def compute_root(self) -> tuple[Array, float]:
        """Return R such that R R* is the matrix, and the factor by which the square root amplifies rounding errors."""
        positive_mask = self.values > self.tolerance
        positive_values = self.values[positive_mask]
        error_growth = float(positive_values.min(initial=1) ** -0.5)
        return self.vectors[:, positive_mask] * np.sqrt(positive_values), error_growth


@dataclass(frozen=True, eq=False)
class MatrixPair:
    """The matrices that multiply one scalar kernel in K (`old`) and in G (`new`).

    The rounding error of their `difference` is relative to the diagonal `reference`. Only rows in which the matrices
    differ contribute to it, so a large unchanged summand does not mask a small difference.
    """

    old: Array
    new: Array
    difference: Array
    reference: Array

    @classmethod
    def from_matrices(cls, old: Array, new: Array) -> MatrixPair:
        magnitudes = np.maximum(abs(old.diagonal()), abs(new.diagonal()))
        changed_mask = (new != old).any(axis=1)
        return cls(old, new, new - old, magnitudes * changed_mask)

    @cached_property
    def old_eigensystem(self) -> ScaledEigensystem:
        return ScaledEigensystem(self.old)

    @cached_property
    def new_eigensystem(self) -> ScaledEigensystem:
        return ScaledEigensystem(self.new)

    @cached_property
    def difference_eigensystem(self) -> ScaledEigensystem:
        return ScaledEigensystem(self.difference, self.reference)

    @property
    def is_unchanged(self) -> bool | None:
        return self.difference_eigensystem.is_zero

    def get_eigensystem(self, side: Side) -> ScaledEigensystem:
        match side:
            case "old":
                return self.old_eigensystem
            case "new":
                return self.new_eigensystem
            case "difference":
                return self.difference_eigensystem

    def compute_range(self, side: Side) -> Range:
        return self.get_eigensystem(side).range

    def __add__(self, other: MatrixPair) -> MatrixPair:
        return MatrixPair(
            self.old + other.old,
            self.new + other.new,
            self.difference + other.difference,
            self.reference + other.reference,
        )

    def __mul__(self, weight: float) -> MatrixPair:
        return MatrixPair(self.old * weight, self.new * weight, self.difference * weight, self.reference * weight)

    def compute_kronecker_product(self, matrix: Array) -> MatrixPair:
        """Return the pair of Kronecker products with `matrix`."""
        return MatrixPair(
            np.kron(self.old, matrix),
            np.kron(self.new, matrix),
            np.kron(self.difference, matrix),
            np.kron(self.reference, abs(matrix.diagonal())),
        )

    def expand_blocks(self, block_size: int) -> MatrixPair:
        """Return the pair over all outputs, for an atom whose values have this `block_size`."""
        return self.compute_kronecker_product(np.eye(block_size))


def sum_pairs(pairs: Iterable[MatrixPair]) -> MatrixPair:
    return reduce(MatrixPair.__add__, pairs)


def sum_pairs_by_key[Key](items: Iterable[tuple[Key, MatrixPair]]) -> dict[Key, MatrixPair]:
    sums: dict[Key, MatrixPair] = {}
    for key, pair in items:
        sums[key] = sums[key] + pair if key in sums else pair
    return sums


def are_differences_semidefinite(pairs: Iterable[MatrixPair]) -> bool | None:
    """Decide whether the difference of each pair is positive semi-definite."""
    return compute_conjunction(pair.difference_eigensystem.is_semidefinite for pair in pairs)


def are_ranges_independent(pairs: Sequence[MatrixPair]) -> bool | None:
    """Decide whether the sum of the old ranges and the sum of the ranges of the differences intersect trivially."""
    old_pairs = [pair for pair in pairs if pair.old.any()]
    if not old_pairs:
        return True
    difference_ranges = [pair.compute_range("difference") for pair in pairs if not pair.is_unchanged]
    if not difference_ranges:
        return True
    old_ranges = [pair.compute_range("old") for pair in old_pairs]
    total_rank = bound_rank(old_ranges + difference_ranges)
    return is_direct_sum(bound_rank(old_ranges), bound_rank(difference_ranges), total_rank)


def is_pair_ordered(pair: MatrixPair) -> bool | None:
    """Decide Proposition 4.4: the difference is positive semi-definite, and its range meets the old one only in 0."""
    return pair.difference_eigensystem.is_semidefinite and are_ranges_independent([pair])
