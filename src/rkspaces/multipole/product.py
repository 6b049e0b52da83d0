"""The fast multipole product with a radial kernel at fixed targets and sources."""

import numpy as np
from scipy.sparse import csr_array

from .._resources import split_range
from ..data.duplicates import find_unique_rows, hash_rows
from ..records import Array
from .costs import ProductCosts
from .fields import FarField, NearField
from .function import RadialFunction
from .traversal import estimate_row_norm, traverse_trees
from .tree import PointTree

MAX_COLUMN_COUNT = 32
"""Columns are multiplied in blocks of this size, which bounds the memory of the expansions."""


class MultipoleProduct:
    """The operator V -> k(`targets`, `sources`) V, to a relative `tolerance`.

    The tolerance is on the root mean square error, relative to that of the result, when V is white noise; it is met
    by an estimate. `bound_errors` gives a proof. The tree is tuned for `product_count` products with `column_count`
    real columns. `cost` estimates the nanoseconds of one of them, and `byte_count` the memory.
    """

    def __init__(
        self,
        function: RadialFunction,
        targets: Array,
        sources: Array,
        tolerance: float,
        column_count: int = 1,
        product_count: int = 1,
    ) -> None:
        self._component_count = len(function.component_powers)
        target_tree, target_inverse = _build_tree(targets)
        source_tree, source_inverse = (target_tree, target_inverse) if sources is targets else _build_tree(sources)
        block_size = min(column_count, MAX_COLUMN_COUNT)
        costs = ProductCosts(function.dimension, block_size, self._component_count, product_count)
        max_error = tolerance * estimate_row_norm(function, target_tree.points, source_tree.points)
        self._near_fields: list[NearField] = []
        self._far_fields: list[FarField] = []
        for level in traverse_trees(function, target_tree, source_tree, max_error, costs):
            if len(level.near_pairs):
                self._near_fields.append(NearField(function, level, costs))
            if len(level.far_pairs):
                self._far_fields.append(FarField(function, level, costs))
        self._targets = target_tree.points
        self._sources = source_tree.points
        self._target_positions = _find_positions(target_tree, target_inverse)
        source_positions = _find_positions(source_tree, source_inverse)
        indices = source_positions, np.arange(len(sources))
        self._source_sum = csr_array((np.ones(len(sources)), indices), shape=(len(self._sources), len(sources)))
        self._fields: list[NearField | FarField] = [*self._near_fields, *self._far_fields]
        self.cost = sum(field.cost for field in self._fields) * column_count / block_size
        self.byte_count = sum(field.byte_count for field in self._fields)

    def multiply_values(self, values: Array) -> Array:
        """Return the product with real or complex (m, k) `values`, as (n, components * k)."""
        if values.dtype.kind == "c":
            return self.multiply_values(np.ascontiguousarray(values).view(float)).view(complex)
        target_count = len(self._target_positions)
        result = np.empty((target_count, self._component_count, values.shape[1]))
        for columns in split_range(values.shape[1], MAX_COLUMN_COUNT):
            sorted_values = np.ascontiguousarray(self._source_sum @ values[:, columns])
            out = np.zeros((len(self._targets), self._component_count * sorted_values.shape[1]))
            for field in self._fields:
                field.add_product(self._targets, self._sources, sorted_values, out)
            block = out.take(self._target_positions, axis=0)
            result[:, :, columns] = block.reshape(target_count, self._component_count, -1)
        return result.reshape(target_count, -1)

    def bound_errors(self, magnitudes: Array) -> Array:
        """Return a proved bound on the error of each row of a product, or inf if the kernel gives none.

        If `magnitudes` holds any norm of each row of the values, the result bounds that norm of each row of the error.
        Like a direct product, it takes the kernel's values and the sums over the sources as exact.
        """
        sorted_magnitudes = self._source_sum @ magnitudes
        bounds = np.zeros(len(self._targets))
        with np.errstate(invalid="ignore"):
            for field in self._far_fields:
                field.add_error_bound(sorted_magnitudes, bounds)
        return np.where(np.isnan(bounds), np.inf, bounds)[self._target_positions]


def _build_tree(points: Array) -> tuple[PointTree, Array | None]:
    """Return a tree on the distinct `points`, and each row's index among them if there are duplicates.

    No split separates equal points, so they would make the near field quadratic in their number.
    """
    if np.diff(np.sort(hash_rows(points))).all():
        return PointTree(points), None
    first_rows, inverse = find_unique_rows(points)
    return PointTree(points[first_rows]), inverse


def _find_positions(tree: PointTree, inverse: Array | None) -> Array:
    """Return the position in `tree.points` of each original row."""
    positions = np.empty_like(tree.order)
    positions[tree.order] = np.arange(len(positions))
    return positions if inverse is None else positions[inverse]
