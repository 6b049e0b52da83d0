"""The designs for an explicit matrix."""

from functools import cached_property

import numpy as np

from .._resources import split_range
from ..data.problem import Problem
from ..linalg.blas import get_routine, multiply_matrices
from ..linalg.least_squares import LeastSquaresBlock
from ..records import Array
from .diversity import select_distant_points
from .in_memory import InMemoryDesign
from .reduced import ReducedProblem

SKETCH_SIZE = 12
"""The number of random projections that represent the direction of a column."""

CORRELATION_SAMPLE_SIZE = 64
MIN_PARALLEL_CORRELATION = 0.8
"""Violators are diversified if the majority of a sample have this correlation with another one."""

MAX_SINGLE_BATCH_COLUMNS = 400
"""Up to this number of columns, the full normal matrix of a tall design costs only a few passes over it."""

MAX_CACHED_FRACTION = 0.25
"""Above this fraction of the columns of a tall design, its full normal matrix costs less than copying them."""

BLOCK_ENTRY_COUNT = 1 << 16
MIN_BLOCK_ROW_COUNT = 256
"""The normal matrix is accumulated from row blocks that fit in the cache and keep `syrk` efficient."""


class MatrixDesign(InMemoryDesign):
    """An (n, m) matrix in either memory order."""

    def __init__(self, matrix: Array, problem: Problem) -> None:
        super().__init__(problem, matrix.shape[1], matrix.dtype)
        self.matrix = matrix

    def compute_columns(self, support: Array) -> Array:
        return self.matrix.take(support, axis=1) if self.matrix.flags.c_contiguous else self.matrix[:, support]

    def apply_adjoint(self, values: Array) -> Array:
        return multiply_matrices(values.conj().T, self.matrix).conj().T

    @cached_property
    def _column_directions(self) -> Array:
        """A random sketch of each column, with unit norm."""
        probes = np.random.default_rng(0).standard_normal((len(self.matrix), SKETCH_SIZE))
        if self.problem.intercept:
            probes -= probes.mean(axis=0)
        sketch = self.apply_adjoint(probes).view(float)
        norms = np.linalg.norm(sketch, axis=1, keepdims=True)
        return sketch / np.maximum(norms, np.finfo(float).tiny)

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        if len(violators) > max_count and self._are_columns_correlated(violators[:CORRELATION_SAMPLE_SIZE]):
            return select_distant_points(self._column_directions, violators, max_count)
        return violators[:max_count]

    def _are_columns_correlated(self, candidates: Array) -> bool:
        """Return whether the majority of these columns are nearly parallel to another of them."""
        columns = self.output_groups[0].whiten_columns(self.compute_columns(candidates))
        products = abs(multiply_matrices(columns.conj().T, columns))
        norms = np.sqrt(products.diagonal())
        np.fill_diagonal(products, 0)
        correlated_mask = (products > MIN_PARALLEL_CORRELATION * np.outer(norms, norms)).any(axis=1)
        return bool(2 * np.count_nonzero(correlated_mask) > len(candidates))


class TallDesign(MatrixDesign):
    """A real matrix with many more rows than columns, whose outputs share their weights."""

    def __init__(self, matrix: Array, problem: Problem) -> None:
        super().__init__(matrix, problem)
        self._full_block: LeastSquaresBlock | None = None
        if self.candidate_count <= MAX_SINGLE_BATCH_COLUMNS:
            self.batch_size = self.candidate_count

    def _compute_normal_equations(self) -> LeastSquaresBlock:
        group = self.output_groups[0]
        matrix = self.matrix
        weights = np.ones(len(matrix)) if group.weights is None else group.weights
        means = multiply_matrices(weights[None] / weights.sum(), matrix) if group.intercept else None
        upper = np.zeros((self.candidate_count, self.candidate_count), order="F")
        rhs = np.zeros((self.candidate_count, self.output_count), self.dtype)
        syrk = get_routine("syrk", upper)
        block_row_count = max(BLOCK_ENTRY_COUNT // self.candidate_count, MIN_BLOCK_ROW_COUNT)
        for rows in split_range(len(matrix), block_row_count):
            block = matrix[rows] if means is None else matrix[rows] - means
            Y = group.Y[rows]
            if group.weights is not None:
                root_weights = np.sqrt(weights[rows, None])
                block = root_weights * block
                Y = root_weights * Y
            is_fortran = block.strides[0] < block.strides[1]
            upper = syrk(1.0, block if is_fortran else block.T, 1.0, upper, trans=is_fortran, overwrite_c=True)
            rhs += multiply_matrices(block.T, Y)
        return LeastSquaresBlock.from_normal(group.columns, upper + np.triu(upper, 1).T, rhs)

    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        is_large_support = len(support) > MAX_CACHED_FRACTION * self.candidate_count
        if self._full_block is None and is_large_support and not use_qr:
            self._full_block = self._compute_normal_equations()
            self.batch_size = self.candidate_count
        full_block = self._full_block
        if use_qr or full_block is None:
            return super().reduce_problem(support, use_qr)
        normal = full_block.normal[support][:, support]
        return ReducedProblem([LeastSquaresBlock.from_normal(full_block.columns, normal, full_block.rhs[support])])

    def apply_columns(self, support: Array, coef: Array) -> Array:
        if self._full_block is None:
            return super().apply_columns(support, coef)
        padded_coef = np.zeros((self.candidate_count, self.output_count), coef.dtype)
        padded_coef[support] = coef
        return multiply_matrices(self.matrix, padded_coef)
