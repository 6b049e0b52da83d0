"""A reduced problem as independent real blocks, which is the form that the compiled solvers take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...designs.reduced import ReducedProblem
from ...linalg.arrays import stack_outputs, unstack_outputs
from ...linalg.blas import multiply_matrices
from ...records import Array


def count_real_parts(dtype: np.dtype[Any]) -> int:
    """Return the number of doubles in one entry of this `dtype`."""
    return 2 if dtype.kind == "c" else 1


def embed_complex_matrix(matrix: Array) -> Array:
    """Return the real matrix that acts on (real, imaginary) pairs as `matrix` acts on complex numbers."""
    embedded = np.empty((2 * len(matrix), 2 * matrix.shape[1]))
    embedded[::2, ::2] = embedded[1::2, 1::2] = matrix.real
    embedded[1::2, ::2] = matrix.imag
    embedded[::2, 1::2] = -matrix.imag
    return embedded


@dataclass(frozen=True)
class ColumnGroup:
    """The columns of one block that have the same `gain`, as `local_columns` of that block and as `columns` of X."""

    block_index: int
    local_columns: Array
    columns: Array
    gain: float


class RealForm:
    """The loss as a sum over `groups` of |Z - gain R X|^2 / 2, with a real R.

    `matrices` holds each block's R if `use_qr` is set, and otherwise R'R. A full mixing matrix is diagonalized by its
    SVD if the penalty is invariant under rotation (`allow_rotation`) and the outputs share their weights. Otherwise
    the outputs are coupled into one wide block. A complex number becomes two adjacent reals.
    """

    def __init__(self, reduced: ReducedProblem, dtype: np.dtype[Any], use_qr: bool, allow_rotation: bool) -> None:
        self._left_rotation = None
        self._right_rotation = None
        diagonal = reduced.mixing_diagonal
        if diagonal is None and allow_rotation and len(reduced.blocks) == 1:
            assert reduced.mixing is not None
            self._left_rotation, diagonal, self._right_rotation = np.linalg.svd(reduced.mixing)
        elif diagonal is None:
            reduced = reduced.couple_outputs(use_qr)
            diagonal = np.ones(1)
        self._reduced = reduced
        self._dtype = dtype
        self._use_qr = use_qr
        gains = abs(diagonal)
        self._phases = np.where(gains > 0, diagonal, 1) / np.where(gains > 0, gains, 1)

        matrices = [block.factor if use_qr else block.normal for block in reduced.blocks]
        self._is_embedded = dtype.kind == "c" and (reduced.width > 1 or matrices[0].dtype.kind == "c")
        if self._is_embedded:
            self.width = 2 * reduced.width
            self.matrices = [embed_complex_matrix(matrix) for matrix in matrices]
        else:
            self.width = reduced.width
            self.matrices = [np.ascontiguousarray(matrix) for matrix in matrices]

        self.groups: list[ColumnGroup] = []
        for block_index, block in enumerate(reduced.blocks):
            block_gains = gains[block.columns]
            for gain in sorted(set(block_gains.tolist())):
                local_columns = np.flatnonzero(block_gains == gain)
                self.groups.append(ColumnGroup(block_index, local_columns, block.columns[local_columns], gain))
        self._column_order = np.concatenate([group.columns for group in self.groups])

    def build_rhs(self) -> list[Array]:
        """Return, for each group, Z' if `use_qr` is set, and otherwise (gain R'Z)'."""
        block_rhs = [block.target if self._use_qr else block.rhs for block in self._reduced.blocks]
        if self._left_rotation is not None:
            block_rhs = [multiply_matrices(block_rhs[0], self._left_rotation.conj())]
        group_rhs = []
        for group in self.groups:
            scales = self._phases[group.columns].conj() * (1 if self._use_qr else group.gain)
            group_rhs.append(self._transpose_to_real(block_rhs[group.block_index][:, group.local_columns] * scales))
        return group_rhs

    def pack_coef(self, coef: Array) -> Array:
        """Return `coef` as real rows, each of which concatenates the entries of the groups."""
        width = self._reduced.width
        stacked = stack_outputs(coef, width)
        if self._right_rotation is not None:
            stacked = multiply_matrices(stacked, self._right_rotation.T)
        packed = unstack_outputs(stacked[:, self._column_order], width)
        return np.array(packed, self._dtype, order="C").view(float)

    def unpack_coef(self, packed: Array) -> Array:
        """Invert `pack_coef`."""
        width = self._reduced.width
        stacked = stack_outputs(np.ascontiguousarray(packed).view(self._dtype), width)
        stacked = stacked[:, np.argsort(self._column_order)]
        if self._right_rotation is not None:
            stacked = multiply_matrices(stacked, self._right_rotation.conj())
        return unstack_outputs(stacked, width)

    def lift_dual(self, group_residuals: Sequence[Array]) -> Any:
        """Return the design's dual point from each group's (Z - gain R X)', or None if the design cannot give it."""
        if self._reduced.lift_dual is None:
            return None
        block_residuals = [np.empty(block.target.shape, self._dtype) for block in self._reduced.blocks]
        for group, residual in zip(self.groups, group_residuals):
            values = self._transpose_from_real(residual) * self._phases[group.columns]
            block_residuals[group.block_index][:, group.local_columns] = values
        if self._left_rotation is not None:
            block_residuals = [multiply_matrices(block_residuals[0], self._left_rotation.T)]
        return self._reduced.lift_dual(block_residuals)

    def _transpose_to_real(self, values: Array) -> Array:
        """Transpose `values`, with real and imaginary parts adjacent along the axis that `matrices` requires."""
        values = values.astype(self._dtype, copy=False)
        if self._is_embedded:
            return np.ascontiguousarray(values.T).view(float)
        return np.ascontiguousarray(np.ascontiguousarray(values).view(float).T)

    def _transpose_from_real(self, values: Array) -> Array:
        """Invert `_transpose_to_real`."""
        if self._is_embedded:
            return np.ascontiguousarray(values).view(self._dtype).T
        return np.ascontiguousarray(values.T).view(self._dtype)
