"""Second moments of a least-squares problem with any number of rows, accumulated in one pass.

S has the rows that `layout` describes, each multiplied by the square root of its weight. Each pattern stores either the
normal matrix S* S or the triangular factor of the QR factorization of S. The factor costs about three times as much,
and does not square the condition number. A normal matrix omits the targets, whose products with each other are not
needed, so that its cost is linear in the number of outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from .._resources import require_memory
from ..data.dataset import Dataset
from ..data.problem import Problem
from ..linalg.arrays import EPS, compute_column_inner_products, stack_outputs
from ..linalg.blas import get_routine, multiply_matrices
from ..linalg.least_squares import eliminate_intercepts
from ..records import Array
from .layout import FeatureMap, Layout, iterate_tiles

QR_BLOCK_SIZE = 32
"""The block size of LAPACK's `tpqrt`."""
WEIGHT_RATIO_RTOL = 4 * EPS
"""Weights whose ratios agree within this tolerance are proportional."""
MAX_DOWNDATE_FRACTION = 0.5
"""Subtracting more than this fraction of a tile's weight from a normal matrix would cause cancellation."""
WORKING_COPY_COUNT = 3
"""A fit holds this number of square matrices for each pattern, and as many again in total."""


@dataclass(frozen=True, eq=False)
class TargetMoments:
    """The weighted `products` of the constants and features with each of k target columns, and their (k,) `squares`."""

    products: Array
    squares: Array

    def __add__(self, other: TargetMoments) -> TargetMoments:
        return TargetMoments(self.products + other.products, self.squares + other.squares)


class CenteredMoments:
    """The moments of the `columns` of one pattern, with the intercepts eliminated.

    `matrix` is the remainder of the normal matrix or of the QR factor, and `rhs` that of the products with the targets.
    The means have a row for each constant, and `weight_sums` holds the total weight of each constant.
    """

    def __init__(self, matrix: Array, targets: TargetMoments | None, columns: Array, layout: Layout) -> None:
        constant_count = len(layout.constants)
        self.columns = columns
        self.matrix, means, self.weight_sums = eliminate_intercepts(matrix, constant_count, targets is None)
        self.feature_count = len(self.matrix) - (layout.column_count if targets is None else 0)
        self.feature_means = means[:, : self.feature_count]
        if targets is None:
            self.target_means = means[:, self.feature_count + columns]
            self.rhs = self.matrix[: self.feature_count, self.feature_count + columns]
        else:
            products = targets.products[:, columns]
            self.target_means = products[:constant_count] / self.weight_sums[:, None]
            self.rhs = products[constant_count:] - matrix[constant_count:, :constant_count] @ self.target_means

    @property
    def normal(self) -> Array:
        return self.matrix[: self.feature_count, : self.feature_count]


@dataclass(frozen=True, eq=False)
class Moments:
    """One of the `matrices` for each pattern: a normal matrix, or without `targets` a triangular QR factor."""

    matrices: tuple[Array, ...]
    total_weight: float
    targets: TargetMoments | None

    def center_patterns(self, layout: Layout) -> list[CenteredMoments]:
        """Eliminate the intercepts from the matrix of each pattern."""
        pairs = zip(self.matrices, layout.patterns)
        return [CenteredMoments(matrix, self.targets, columns, layout) for matrix, columns in pairs]

    def compute_column_errors(self, layout: Layout, intercepts: Array, coef: Array) -> Array:
        """Return the weighted sum of squared errors of each column, for coefficients of the constants and features."""
        coefficients = np.vstack([intercepts, coef])
        order = len(coefficients)
        errors = np.empty(layout.column_count)
        for matrix, columns in zip(self.matrices, layout.patterns):
            product = multiply_matrices(matrix[:, :order], coefficients[:, columns])
            if self.targets is None:
                residual = product - matrix[:, order + columns]
                errors[columns] = compute_column_inner_products(residual, residual)
            else:
                slope = product - 2 * self.targets.products[:, columns]
                decrease = compute_column_inner_products(coefficients[:, columns], slope)
                errors[columns] = self.targets.squares[columns] + decrease
        return np.maximum(errors, 0)

    def compute_squared_error(self, layout: Layout, intercepts: Array, coef: Array) -> float:
        """Return the sum of `compute_column_errors`."""
        return float(self.compute_column_errors(layout, intercepts, coef).sum())

    def __sizeof__(self) -> int:
        """Report the size of the matrices, from which Dask estimates memory use and transfer costs."""
        target_bytes = 0 if self.targets is None else self.targets.products.nbytes
        return sum(matrix.nbytes for matrix in self.matrices) + target_bytes

    def __add__(self, other: Moments) -> Moments:
        targets = None if self.targets is None or other.targets is None else self.targets + other.targets
        matrices = tuple(_merge_matrices(a, b, targets is None) for a, b in zip(self.matrices, other.matrices))
        return Moments(matrices, self.total_weight + other.total_weight, targets)


def compute_moments(dataset: Dataset, features: FeatureMap, layout: Layout, use_qr: bool = False) -> Moments:
    """Accumulate the moments of `dataset` in one pass, in O(n m²) for m features."""
    description = f"a fit on {len(features.centers):,} centers"
    require_memory(estimate_working_bytes(features, layout, use_qr), description, "take fewer centers")
    dtype = np.result_type(features.kernel.dtype, layout.offset)
    return dataset.reduce_blocks(partial(_accumulate_blocks, features, layout, dtype, use_qr), "Reducing the rows")


def compute_intercepts(
    patterns: Sequence[CenteredMoments], coef: Array, feature_indices: Array | slice = slice(None)
) -> Array:
    """Return the optimal (constants, k) intercepts for the coefficients `coef` of the features `feature_indices`."""
    shape = len(patterns[0].weight_sums), coef.shape[1]
    intercepts = np.empty(shape, np.result_type(coef, patterns[0].matrix))
    for pattern in patterns:
        fitted_means = pattern.feature_means[:, feature_indices] @ coef[:, pattern.columns]
        intercepts[:, pattern.columns] = pattern.target_means - fitted_means
    return intercepts


def _count_matrix_columns(features: FeatureMap, layout: Layout, use_qr: bool) -> int:
    return len(layout.constants) + len(features) + (layout.column_count if use_qr else 0)


def estimate_moment_bytes(features: FeatureMap, layout: Layout, use_qr: bool = True) -> int:
    """Return the size of the `Moments` of `features`."""
    order = _count_matrix_columns(features, layout, use_qr)
    target_count = 0 if use_qr else order * layout.column_count
    item_size = np.result_type(features.kernel.dtype, layout.offset).itemsize
    return int(item_size * (len(layout.patterns) * order**2 + target_count))


def estimate_working_bytes(features: FeatureMap, layout: Layout, use_qr: bool = True) -> int:
    """Return the peak memory of a fit from the `Moments` of `features`."""
    pattern_count = len(layout.patterns)
    matrix_bytes = estimate_moment_bytes(features, layout, use_qr) // pattern_count
    return WORKING_COPY_COUNT * (pattern_count + 1) * matrix_bytes


class _MomentAccumulator:
    """The matrices of all patterns. A row whose weights have the common ratios is added once, to a shared matrix.

    A noise level for each output therefore costs nothing. Missing values cost little with normal matrices: the row is
    added to the shared matrix, and subtracted from the patterns in which it is missing.
    """

    def __init__(self, order: int, pattern_count: int, dtype: DTypeLike, is_qr: bool) -> None:
        self._is_qr = is_qr
        self._shared = np.zeros((order, order), dtype, order="F")
        self._corrections = [np.zeros_like(self._shared) for _ in range(pattern_count) if pattern_count > 1]
        self._ratios: Array | None = None

    def add_tile(self, tile: Array, root_weights: Array) -> None:
        """Add rows, given the square roots of their weights in each pattern. `tile` is overwritten."""
        if self._corrections:
            shared_scales = self._compute_shared_scales(root_weights)
            self._add_corrections(tile, root_weights, shared_scales)
        else:
            shared_scales = root_weights[:, 0]
        if not shared_scales.all():
            tile = _select_scaled_rows(tile, shared_scales > 0, shared_scales)
        elif (shared_scales != 1).any():
            tile *= shared_scales[:, None]
        _update_matrix(self._shared, tile, self._is_qr)

    def build_matrices(self) -> tuple[Array, ...]:
        """Return the matrix of each pattern. The accumulator cannot be used afterward."""
        matrices = self._corrections or [self._shared]
        if self._ratios is not None:
            for index, ratio in enumerate(self._ratios):
                scale = ratio if self._is_qr else ratio**2
                matrices[index] = _merge_matrices(self._shared * scale, matrices[index], self._is_qr)
        if not self._is_qr:
            for upper in matrices:
                upper += np.triu(upper, 1).conj().T
        return tuple(matrices)

    def _compute_shared_scales(self, root_weights: Array) -> Array:
        """Return each row's multiple of the common ratios, or 0 if the row is not added to the shared matrix."""
        complete_mask = np.asarray(root_weights.all(axis=1))
        if self._ratios is None:
            if not complete_mask.any():
                return np.zeros(len(root_weights))
            reference = root_weights[complete_mask.argmax()]
            self._ratios = reference / reference[0]
        scales = (root_weights / self._ratios).max(axis=1)
        missing_mask = root_weights == 0
        deviations = abs(root_weights - scales[:, None] * self._ratios)
        scales *= (missing_mask | (deviations <= WEIGHT_RATIO_RTOL * root_weights)).all(axis=1)
        weights = scales**2
        downdate_weight = np.einsum("i,ij->j", weights, missing_mask).max()
        if self._is_qr or downdate_weight > MAX_DOWNDATE_FRACTION * weights.sum():
            return scales * complete_mask
        return scales

    def _add_corrections(self, tile: Array, root_weights: Array, shared_scales: Array) -> None:
        """Add to each pattern the rows that are not shared, and subtract the shared rows that it lacks."""
        for index, matrix in enumerate(self._corrections):
            scales = root_weights[:, index]
            unshared_mask = (shared_scales == 0) & (scales > 0)
            _update_matrix(matrix, _select_scaled_rows(tile, unshared_mask, scales), self._is_qr)
            if self._ratios is not None:
                missing_mask = (shared_scales > 0) & (scales == 0)
                missing_rows = _select_scaled_rows(tile, missing_mask, self._ratios[index] * shared_scales)
                _update_matrix(matrix, missing_rows, self._is_qr, sign=-1.0)


def _accumulate_blocks(
    features: FeatureMap, layout: Layout, dtype: DTypeLike, use_qr: bool, blocks: Iterator[Problem]
) -> Moments:
    first_columns = [pattern[0] for pattern in layout.patterns]
    column_patterns = np.zeros(layout.column_count if len(first_columns) > 1 else 1, np.intp)
    for index, columns in enumerate(layout.patterns[1:], 1):
        column_patterns[columns] = index
    order = _count_matrix_columns(features, layout, use_qr)
    accumulator = _MomentAccumulator(order, len(first_columns), dtype, use_qr)
    targets = TargetMoments(np.zeros((order, layout.column_count), dtype), np.zeros(layout.column_count))
    total_weight = 0.0
    for tile, data in iterate_tiles(features, layout, dtype, blocks):
        weights = stack_outputs(data.entry_weights, layout.width)[:, first_columns]
        if not use_qr:
            targets += _compute_target_moments(tile[:, :order], tile[:, order:], weights[:, column_patterns])
        accumulator.add_tile(tile[:, :order], np.sqrt(weights))
        total_weight += data.total_weight
    return Moments(accumulator.build_matrices(), total_weight, None if use_qr else targets)


def _compute_target_moments(features: Array, targets: Array, weights: Array) -> TargetMoments:
    weighted_conjugates = targets.conj() * weights
    products = multiply_matrices(weighted_conjugates.T, features).conj().T
    return TargetMoments(products, np.einsum("ik,ik->k", weighted_conjugates, targets).real)


def _update_matrix(matrix: Array, rows: Array, is_qr: bool, sign: float = 1.0) -> None:
    """Add `rows` to the upper triangle of a Fortran-order QR factor or normal matrix. `rows` may be overwritten."""
    if not rows.size:
        return
    if is_qr:
        block_size = min(len(matrix), QR_BLOCK_SIZE)
        get_routine("tpqrt", matrix)(0, block_size, matrix, rows, overwrite_a=True, overwrite_b=True)
    else:
        get_routine("syrk", rows)(sign, rows, 1.0, matrix, trans=2, overwrite_c=True)


def _merge_matrices(a: Array, b: Array, is_qr: bool) -> Array:
    if not is_qr:
        return a + b
    return get_routine("tpqrt", a)(len(a), min(len(a), QR_BLOCK_SIZE), a, b)[0]


def _select_scaled_rows(tile: Array, mask: Array, scales: Array) -> Array:
    """Return the rows `mask` of `tile`, multiplied by their `scales`, in Fortran order."""
    return (np.compress(mask, tile.T, axis=1) * scales[mask]).T
