"""The squared loss on a support, as a least-squares problem of the size of that support.

Every design has the form (G X) A^T. G has `width` rows for each point and `width` columns for each candidate,
X = `stack_outputs(coef, width)` has k = T / width columns, and the k x k matrix A is the `mixing`. A scalar kernel has
width 1 and no mixing, k * A has the mixing A, and a kernel that is not separable has width T.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._resources import require_memory
from ..linalg.arrays import unstack_outputs
from ..linalg.blas import multiply_matrices
from ..linalg.least_squares import LeastSquaresBlock
from ..records import Array

COUPLED_MATRIX_COPIES = 3
"""Coupling the outputs holds this number of copies of the coupled matrix."""


def is_diagonal(matrix: Array) -> bool:
    """Return whether every entry of `matrix` off its diagonal is zero."""
    return bool(np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()))


@dataclass(frozen=True)
class ReducedProblem:
    """The sum of the losses of the `blocks`, up to a constant. Their columns partition the k columns of X A^T.

    `lift_dual` maps the residual target - factor V of each block to the dual point for `Solution.dual`. A solver
    passes residuals that are free of the rounding error of V. It is None unless the reduction used QR.
    """

    blocks: Sequence[LeastSquaresBlock]
    width: int = 1
    mixing: Array | None = None
    lift_dual: Callable[[Sequence[Array]], Any] | None = None

    @property
    def column_count(self) -> int:
        """The number k of columns of X."""
        return sum(len(block.columns) for block in self.blocks)

    @property
    def mixing_diagonal(self) -> Array | None:
        """The diagonal of the mixing matrix, or None if that matrix is not diagonal."""
        if self.mixing is None:
            return np.ones(self.column_count)
        return self.mixing.diagonal() if is_diagonal(self.mixing) else None

    def select_columns(self, columns: slice) -> ReducedProblem:
        """Return the loss of a range of the `columns` of X, if the mixing is diagonal. It shares the factors."""
        blocks = []
        for block in self.blocks:
            selected_mask = (columns.start <= block.columns) & (block.columns < columns.stop)
            if selected_mask.any():
                indices = block.columns[selected_mask] - columns.start
                selected = LeastSquaresBlock.from_factor(indices, block.factor, block.target[:, selected_mask])
                selected.normal = block.normal
                blocks.append(selected)
        return ReducedProblem(blocks, self.width, None if self.mixing is None else self.mixing[columns, columns])

    def couple_outputs(self, use_qr: bool = True) -> ReducedProblem:
        """Return the same loss as one block of width T without mixing, whose X is `coef.ravel()` as a column.

        Without `use_qr` only the normal equations are formed, which is faster and less accurate.
        """
        mixing = np.eye(self.column_count) if self.mixing is None else self.mixing
        order = len(self.blocks[0].factor.T if use_qr else self.blocks[0].normal) * self.column_count
        require_memory(
            COUPLED_MATRIX_COPIES * mixing.itemsize * order**2,
            f"a working set of {order // self.column_count // self.width:,} centers with coupled outputs",
            "raise reg, or pass centers=",
        )
        coupled = self._couple_factors(mixing) if use_qr else self._couple_normal_equations(mixing)
        lift_dual = self._lift_coupled_dual if use_qr and self.lift_dual else None
        return ReducedProblem([coupled], self.width * self.column_count, None, lift_dual)

    def _couple_factors(self, mixing: Array) -> LeastSquaresBlock:
        factors = [self._reorder_columns(np.kron(block.factor, mixing[block.columns])) for block in self.blocks]
        target = np.concatenate([block.target.ravel() for block in self.blocks])
        return LeastSquaresBlock.from_factor(np.zeros(1, int), np.vstack(factors), target[:, None])

    def _couple_normal_equations(self, mixing: Array) -> LeastSquaresBlock:
        pairs = [(block, mixing[block.columns]) for block in self.blocks]
        normals = np.array([block.normal for block in self.blocks])
        output_normals = np.array([rows.conj().T @ rows for _, rows in pairs])
        products = multiply_matrices(normals.reshape(len(pairs), -1).T, output_normals.reshape(len(pairs), -1))
        normal = products.reshape(*normals.shape[1:], *mixing.shape).swapaxes(1, 2)
        normal = normal.reshape(len(mixing) * normals.shape[1], -1)  # the sum of the Kronecker products
        normal = self._reorder_columns(self._reorder_columns(normal).T).T
        rhs = np.asarray(sum(block.rhs @ rows.conj() for block, rows in pairs))
        rhs = unstack_outputs(rhs, self.width).reshape(-1, 1)
        return LeastSquaresBlock.from_normal(np.zeros(1, int), normal, rhs)

    def _reorder_columns(self, matrix: Array) -> Array:
        """Permute columns from the Kronecker order (candidate, i, a) to that of the coefficients, (candidate, a, i)."""
        column_count = self.column_count
        candidate_count = matrix.shape[1] // (self.width * column_count)
        tensor = matrix.reshape(len(matrix), candidate_count, self.width, column_count)
        return tensor.swapaxes(2, 3).reshape(matrix.shape)

    def _lift_coupled_dual(self, residuals: Sequence[Array]) -> Any:
        assert self.lift_dual is not None
        offsets = np.cumsum([block.target.size for block in self.blocks])[:-1]
        segments = np.split(residuals[0].ravel(), offsets)
        return self.lift_dual([segment.reshape(block.target.shape) for segment, block in zip(segments, self.blocks)])
