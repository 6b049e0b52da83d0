"""The rows of a streamed least-squares problem, generated one tile at a time.

The outputs are stacked into k columns, with `width` rows for each point (`linalg.arrays.stack_outputs`). Each row is
laid out as [constants | features | targets]. Columns with equal weights form a pattern.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from .._resources import split_range
from ..data.problem import Problem
from ..data.summary import DataSummary, are_proportional, encode_keys
from ..kernels.base import Kernel
from ..linalg.arrays import stack_outputs
from ..linalg.blas import get_routine
from ..records import Array

TILE_ROW_COUNT = 2000
"""A tile of this height keeps the rank-k update compute-bound, and is small compared with the moments."""
MAX_TILE_TARGET_COUNT = 1 << 18
MIN_TILE_ROW_COUNT = 64
"""With many outputs, a tile is shortened to this number of targets, but not below this height."""


def split_output_matrix(kernel: Kernel, output_count: int, dimension: int) -> tuple[Kernel, Array]:
    """Return (k, A) with `kernel` = kron(A, k). A is a vector if it is diagonal, as it is if nothing separates."""
    base, matrix = kernel.split_separable() or (kernel, np.ones(()))
    if not matrix.ndim:
        return base, np.full(output_count // base.get_block_size(dimension), matrix.real)
    is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal())
    return base, matrix.diagonal().real if is_diagonal else matrix


def get_variances(matrix: Array) -> Array:
    """Return the diagonal of a Hermitian `matrix`, which is a vector if it is diagonal."""
    return matrix if matrix.ndim == 1 else matrix.diagonal().real


def expand_diagonal(matrix: Array) -> Array:
    """Return `matrix`, which is a vector if it is diagonal, as a square array."""
    return np.diag(matrix) if matrix.ndim == 1 else matrix


@dataclass(frozen=True, eq=False)
class Layout:
    """The stacking of the outputs. `patterns` partitions the k columns.

    Of the `width` rows of a point, those in `constants` have an intercept. `offset` (T,) is subtracted from the
    targets, which avoids cancellation for a large mean. The stacked targets are then multiplied by `scales` (k,).
    """

    width: int
    patterns: tuple[Array, ...]
    constants: Array
    offset: Array
    scales: Array

    @classmethod
    def from_summary(cls, summary: DataSummary, width: int, intercept_mask: Array, rescale: bool = False) -> Layout:
        """Build the layout for outputs of which those in `intercept_mask` (T,) have an intercept.

        With `rescale`, columns with proportional weights form one pattern, which has the weights of the first.
        """
        output_weights = summary.output_weights.reshape(-1, width)
        if rescale and summary.has_proportional_weights and are_proportional(output_weights, output_weights[0]):
            labels = np.zeros(len(output_weights), int)
            scales = np.sqrt(output_weights[:, 0] / output_weights[0, 0])
        else:
            labels = encode_keys(map(tuple, summary.weight_patterns.reshape(-1, width)))
            scales = np.ones(len(labels))
        patterns = tuple(np.flatnonzero(labels == label) for label in range(labels.max() + 1))
        constants = np.flatnonzero(intercept_mask[:width])
        return cls(width, patterns, constants, summary.output_means * intercept_mask, scales)

    @property
    def column_count(self) -> int:
        return len(self.offset) // self.width

    def expand_intercept(self, intercepts: Array) -> Array:
        """Convert the (constants, k) coefficients of the constants to a (T,) intercept that excludes `offset`."""
        stacked = np.zeros((self.width, self.column_count), intercepts.dtype)
        stacked[self.constants] = intercepts / self.scales
        return stacked.T.ravel()


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The columns `pivots` of kernel(X, centers), or all columns if `pivots` is None.

    `elimination` = (U, V), with U upper triangular of order h, splits the columns into the first h (head) and the
    rest (tail). The features are then head U and tail - head U V.
    """

    kernel: Kernel
    centers: Array
    pivots: Array | None = None
    elimination: tuple[Array, Array] | None = None

    def __len__(self) -> int:
        if self.pivots is not None:
            return len(self.pivots)
        return len(self.centers) * self.kernel.get_block_size(self.centers.shape[1])

    def fill_tile(self, X: Array, out: Array) -> None:
        """Write the features at `X` to `out`, which is in Fortran order."""
        if not out.size:
            return
        if self.pivots is not None:
            out[:] = self.kernel.compute_gram(X, self.centers)[:, self.pivots]
        elif out.dtype == self.kernel.dtype and self.kernel.is_hermitian:
            self.kernel.compute_gram(self.centers, X, out=out.T)
            if out.dtype.kind == "c":
                np.conjugate(out, out=out)
        else:
            out[:] = self.kernel.compute_gram(X, self.centers)
        if self.elimination is None:
            return
        upper, coupling = self.elimination
        head = get_routine("trmm", out)(1.0, upper, out[:, : len(upper)], side=1, overwrite_b=True)
        if coupling.size:
            get_routine("gemm", out)(-1.0, head, coupling, 1.0, out[:, len(upper) :], overwrite_c=True)


def iterate_tiles(
    features: FeatureMap, layout: Layout, dtype: DTypeLike, blocks: Iterator[Problem]
) -> Iterator[tuple[Array, Problem]]:
    """Yield tiles of unweighted rows in Fortran order, each with its data. All tiles use the same buffer."""
    width = layout.width
    feature_start = len(layout.constants)
    target_start = feature_start + len(features)
    order = target_start + layout.column_count
    row_count = min(TILE_ROW_COUNT, max(MAX_TILE_TARGET_COUNT // layout.column_count, MIN_TILE_ROW_COUNT))
    points_per_tile = max(row_count // width, 1)
    constants = np.eye(width)[:, layout.constants]
    buffer = np.empty(points_per_tile * width * order, dtype)
    for block in blocks:
        for rows in split_range(len(block.X), points_per_tile):
            weights = None if block.weights is None else block.weights[rows]
            data = Problem(block.X[rows], block.Y[rows], weights)
            targets = data.Y - layout.offset
            if not data.has_shared_weights:
                targets = targets * (data.entry_weights > 0)
            tile = buffer[: len(data.X) * width * order].reshape(order, -1).T
            tile[:, :feature_start] = np.tile(constants, (len(data.X), 1))
            features.fill_tile(data.X, tile[:, feature_start:target_start])
            tile[:, target_start:] = stack_outputs(targets, width)
            tile[:, target_start:] *= layout.scales
            yield tile, data
