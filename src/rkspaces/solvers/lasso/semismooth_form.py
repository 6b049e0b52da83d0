"""A subproblem as the real arrays that the semismooth Newton solvers take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.lasso.semismooth import DesignOperator
from ..._resources import require_memory
from ...designs.in_memory import InMemoryDesign
from ...designs.reduced import ReducedProblem
from ...linalg.arrays import stack_outputs, unstack_outputs
from ...linalg.blas import multiply_matrices
from ...records import Array
from .real_form import count_real_parts, embed_complex_matrix

MIN_SQUARED_NORM_RATIO = 1e-30
"""A lower bound on the squared norm of a column, relative to the largest, which keeps its step scale finite."""

ROW_FORM_COPIES = 3
"""Building the form on all rows takes this many copies of the columns."""

DENSE_DESIGN_COPIES = 4
"""Building a dense operator takes this many copies of its matrix."""


def copy_as_real(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return a copy of `values` in `dtype`, viewed with each complex number as two adjacent reals."""
    return np.array(values, dtype, order="C").view(float)


@dataclass(frozen=True)
class OperatorForm:
    """The arguments of `DesignOperator`, and the targets `Y`. With `has_intercept`, that is the last candidate."""

    matrices: Array
    matrix_indices: Array | None
    mixing: Array
    Y: Array
    has_intercept: bool = False
    value_scales: Array | None = None
    normals: Array | None = None

    @property
    def size(self) -> int:
        """The number of rows of coefficients, including the intercept."""
        columns_per_candidate = len(self.mixing) if self.matrix_indices is None else 1
        return self.matrices.shape[2] // columns_per_candidate

    def build_operator(self, block_size: int) -> DesignOperator:
        """Return the compiled operator, for a loss that couples `block_size` real residuals."""
        mixed_count = self.size - self.has_intercept
        return DesignOperator(
            self.matrices, self.matrix_indices, self.mixing, mixed_count, self.value_scales, self.normals, block_size
        )

    def compute_step_scales(self) -> Array:
        """Return, for each candidate, the reciprocal of the mean squared norm of its columns."""
        squared_norms = np.einsum("pij,pij->j", self.matrices, self.matrices).reshape(-1, self.size).mean(axis=0)
        mixing_gain = (self.mixing**2).sum() / (len(self.mixing) * len(self.matrices))
        squared_norms[: self.size - self.has_intercept] *= mixing_gain
        return 1 / np.maximum(squared_norms, MIN_SQUARED_NORM_RATIO * squared_norms.max() or 1)


def _build_real_matrices(
    matrices: Sequence[Array], matrix_indices: Array, mixing: Array | None, width: int, dtype: np.dtype[Any]
) -> tuple[Array, Array | None, Array]:
    """Return the first three fields of an `OperatorForm`, where column a is `matrices[matrix_indices[a]]` (X A^T)_a."""
    column_count = len(matrix_indices)
    if mixing is None:
        mixing = np.eye(column_count)
    stacked = np.array(matrices, order="C")
    is_complex = dtype.kind == "c"
    part_count = count_real_parts(dtype)
    if width == 1 and stacked.dtype.kind != "c":
        real_mixing = embed_complex_matrix(mixing) if is_complex else mixing.copy()
        return stacked, np.repeat(matrix_indices, part_count).astype(np.intc), real_mixing

    row_count = stacked.shape[1] // width
    size = stacked.shape[2] // width
    length = column_count * width * part_count
    byte_count = 8 * DENSE_DESIGN_COPIES * row_count * size * length**2
    require_memory(byte_count, f"the design of {size:,} centers", "raise reg, or pass centers=")
    blocks = stacked[matrix_indices].reshape(column_count, row_count, width, size, width)
    dense = np.einsum("aiujv,ab->iaujbv", blocks, mixing).reshape(row_count * column_count * width, -1)
    if is_complex:
        dense = embed_complex_matrix(dense)
    dense = dense.reshape(row_count * length, size, length).transpose(0, 2, 1)
    return np.ascontiguousarray(dense).reshape(1, row_count * length, -1), None, np.eye(length)


def build_reduced_form(reduced: ReducedProblem, dtype: np.dtype[Any]) -> OperatorForm:
    """Return the form of the squared loss: the factors of the blocks, padded with zeros to one height."""
    blocks = reduced.blocks
    width = reduced.width
    max_rank = max(len(block.factor) for block in blocks)
    height = max(math.ceil(max_rank / width), 1) * width
    block_indices = np.empty(reduced.column_count, int)
    factors = np.zeros((len(blocks), height, blocks[0].factor.shape[1]), blocks[0].factor.dtype)
    target = np.zeros((height, reduced.column_count), dtype)
    for index, block in enumerate(blocks):
        block_indices[block.columns] = index
        factors[index, : len(block.factor)] = block.factor
        target[: len(block.factor), block.columns] = block.target
    matrices, matrix_indices, mixing = _build_real_matrices(list(factors), block_indices, reduced.mixing, width, dtype)
    if matrix_indices is None:
        normals = [multiply_matrices(matrices[0].T, matrices[0])]
    else:
        normals = [block.normal for block in blocks]
    Y = copy_as_real(unstack_outputs(target, width), dtype)
    return OperatorForm(matrices, matrix_indices, mixing, Y, normals=np.array(normals, order="C"))


def lift_reduced_dual(reduced: ReducedProblem, dual: Array) -> Any:
    """Return the design's dual point from that of `build_reduced_form`, or None if `reduced` did not use QR."""
    if reduced.lift_dual is None:
        return None
    stacked = stack_outputs(dual, reduced.width)
    return reduced.lift_dual([stacked[: len(block.factor), block.columns] for block in reduced.blocks])


def build_row_form(design: InMemoryDesign, support: Array, weights: Array) -> tuple[OperatorForm, Array]:
    """Return the form on all rows, times the (n, T) `weights`, and the column means that centering subtracted."""
    row_count = len(weights)
    width = design.width
    has_intercept = design.problem.intercept
    byte_count = ROW_FORM_COPIES * design.dtype.itemsize * row_count * len(support) * width**2
    require_memory(byte_count, f"the design of {len(support):,} centers", "raise reg, or pass centers=")
    columns = design.compute_columns(support) if len(support) else np.zeros((row_count * width, 0))
    point_blocks = columns.reshape(row_count, width, -1)
    column_means = np.zeros(point_blocks.shape[1:])
    if has_intercept:
        row_weights = weights.max(axis=1)
        column_means = np.einsum("i,iuj->uj", row_weights / row_weights.sum(), point_blocks)
    centered = (point_blocks - column_means).reshape(columns.shape)
    block_indices = np.zeros(design.output_count // width, int)
    matrices, matrix_indices, mixing = _build_real_matrices(
        [centered], block_indices, design.mixing, width, design.dtype
    )
    if has_intercept:
        identity = np.eye(len(mixing) if matrix_indices is None else 1)
        matrices = _append_intercept_columns(matrices, np.tile(identity, (row_count, 1)))
    value_scales = np.repeat(weights, len(mixing) // design.output_count, axis=1)
    Y = value_scales * copy_as_real(design.centered_Y, design.dtype)
    return OperatorForm(matrices, matrix_indices, mixing, Y, has_intercept, value_scales), column_means


def _append_intercept_columns(matrices: Array, intercept_columns: Array) -> Array:
    """Append each of the `intercept_columns` to its group of columns in the single matrix of `matrices`."""
    column_groups = matrices.reshape(*intercept_columns.shape, -1)
    extended = np.concatenate([column_groups, intercept_columns[..., None]], axis=2)
    return extended.reshape(1, len(intercept_columns), -1)
