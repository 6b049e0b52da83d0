"""Weighted least squares: elimination of intercepts, and the normal and QR forms of a problem.

Values are stacked as by `stack_outputs`, with `width` consecutive rows for each point. Each of those `width` rows has
its own intercept.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..records import Array
from .arrays import compute_equilibration_scale
from .blas import get_routine, multiply_matrices
from .cholesky import compute_pivoted_cholesky
from .decompositions import compute_qr, solve_least_squares, solve_triangular

RANK_RTOL = 1e-12
"""A singular value below this fraction of the largest would give coefficients whose product is rounding error."""

MAX_TRIANGULAR_INVERSE_NORM = 1e-3 / RANK_RTOL
"""Up to this estimate of the norm of its inverse, a triangular matrix has full rank by a margin of 1,000."""

MIN_NORMAL_RCOND = 1e-14
"""At this reciprocal condition number, times the root of their order, the normal equations keep two digits."""


def compute_inner_product(a: Array, b: Array) -> float:
    """Return the real part of the Frobenius inner product of two matrices."""
    conjugate = a.conj() if a.dtype.kind == "c" else a
    return float(np.einsum("ij,ij->", conjugate, b).real)


def compute_column_scales(matrix: Array) -> Array:
    """Return the Euclidean norm of each column, or 1 for a zero column."""
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms > 0, norms, 1)


def center_columns(values: Array, weights: Array | None, width: int = 1) -> Array:
    """Subtract the weighted means from `values` (n * width, m). `weights` has n * width entries, or is None."""
    return _subtract_means(values, _normalize_weights(weights, len(values), width))


def _normalize_weights(weights: Array | None, row_count: int, width: int) -> Array:
    """Return `weights` as (n, width), scaled so that each nonzero column sums to 1."""
    point_weights = (np.ones(row_count) if weights is None else weights).reshape(-1, width)
    sums = point_weights.sum(axis=0)
    return point_weights / np.where(sums > 0, sums, 1)


def _subtract_means(values: Array, normalized_weights: Array) -> Array:
    """Subtract the means twice, since a nearly constant column loses digits to cancellation in the first pass."""
    blocks = values.reshape(*normalized_weights.shape, -1)
    centered = blocks - np.einsum("ji,jic->ic", normalized_weights, blocks)
    centered -= np.einsum("ji,jic->ic", normalized_weights, centered)
    return centered.reshape(values.shape)


class InterceptElimination(NamedTuple):
    """The `remainder` of a matrix, the weighted `means` of its columns, and the `weight_sums` of the intercepts."""

    remainder: Array
    means: Array
    weight_sums: Array


def eliminate_intercepts(matrix: Array, intercept_count: int, is_triangular: bool) -> InterceptElimination:
    """Center a normal matrix, or its upper triangular factor, whose first `intercept_count` columns are intercepts.

    The intercept columns must be orthogonal. An intercept without weight gets zero means and an infinite weight sum.
    """
    pivots = matrix.diagonal()[:intercept_count].real
    pivots = np.where(pivots != 0, pivots, np.inf)
    means = matrix[:intercept_count, intercept_count:] / pivots[:, None]
    remainder = matrix[intercept_count:, intercept_count:]
    if is_triangular:
        return InterceptElimination(remainder, means, pivots**2)
    if intercept_count:
        remainder = remainder - matrix[intercept_count:, :intercept_count] @ means
    return InterceptElimination(remainder, means, pivots)


@dataclass(frozen=True)
class WeightedGroup:
    """The `columns` of the stacked targets that have the same `weights` (n * width,), and their centered values `Y`."""

    columns: Array
    weights: Array | None
    Y: Array
    width: int
    intercept: bool

    @cached_property
    def _normalized_weights(self) -> Array:
        return _normalize_weights(self.weights, len(self.Y), self.width)

    def center_columns(self, values: Array) -> Array:
        """Subtract the weighted means from stacked `values`, if there is an intercept."""
        return _subtract_means(values, self._normalized_weights) if self.intercept else values

    def apply_root_weights(self, values: Array) -> Array:
        """Multiply stacked `values` by the square roots of the weights."""
        return values if self.weights is None else np.sqrt(self.weights)[:, None] * values

    def whiten_columns(self, values: Array) -> Array:
        """Transform design columns into those of an unweighted problem without an intercept."""
        return self.apply_root_weights(self.center_columns(values))


class LeastSquaresBlock:
    """The loss |`target` - `factor` V|^2 / 2 on the `columns` V of a coefficient matrix.

    `factor` has at most as many rows as columns, and need not be triangular. `normal` is factor* factor and `rhs` is
    factor* target. A block is built from either pair, and computes the other on first use.
    """

    def __init__(self, columns: Array) -> None:
        self.columns = columns

    @classmethod
    def from_normal(cls, columns: Array, normal: Array, rhs: Array) -> Self:
        """Build a block from its normal equations."""
        block = cls(columns)
        block.normal = normal
        block.rhs = rhs
        return block

    @classmethod
    def from_factor(cls, columns: Array, factor: Array, target: Array) -> Self:
        """Build a block from a factor of its normal matrix."""
        block = cls(columns)
        block.factor = np.ascontiguousarray(factor)
        block.target = np.ascontiguousarray(target)
        return block

    @cached_property
    def normal(self) -> Array:
        return multiply_matrices(self.factor.conj().T, self.factor)

    @cached_property
    def rhs(self) -> Array:
        return multiply_matrices(self.factor.conj().T, self.target)

    @cached_property
    def factor(self) -> Array:
        return self._cholesky_form[0]

    @cached_property
    def target(self) -> Array:
        return self._cholesky_form[1]

    @cached_property
    def _cholesky_form(self) -> tuple[Array, Array]:
        """The factor and the target by pivoted Cholesky, which drops the numerical null space of `normal`."""
        scale = compute_equilibration_scale(self.normal.diagonal())
        equilibrated = np.divide(self.normal.conj().T, np.outer(scale, scale), order="C")
        cholesky = compute_pivoted_cholesky(equilibrated)
        if not cholesky.rank:
            return self.normal[:0], self.rhs[:0]
        upper = cholesky.lower.conj().T * scale[cholesky.order]
        target = solve_triangular(upper[:, : cholesky.rank], self.rhs[cholesky.pivots], trans="C")
        return np.ascontiguousarray(upper[:, np.argsort(cholesky.order)]), np.ascontiguousarray(target)


def reduce_by_qr(columns: Array, matrix: Array, targets: Array) -> tuple[LeastSquaresBlock, Array]:
    """Return the block of |`targets` - `matrix` V|^2 / 2, and the orthonormal basis Q of `matrix`."""
    basis, factor = compute_qr(matrix, mode="economic")
    target = multiply_matrices(basis.conj().T, targets)
    return LeastSquaresBlock.from_factor(columns, factor, target), basis


def solve_normal_equations(normal: Array, rhs: Array) -> Array | None:
    """Solve by equilibrated Cholesky, or return None if the solution would have fewer than two correct digits."""
    scale = np.sqrt(abs(normal.diagonal()))[:, None]
    if not scale.all():
        return None
    equilibrated = np.divide(normal, scale, dtype=np.result_type(normal, rhs))
    equilibrated /= scale.T
    lower, status = get_routine("potrf", equilibrated)(equilibrated.conj().T, lower=True, clean=False, overwrite_a=True)
    if status:
        return None
    rcond = get_routine("pocon", lower)(lower, 1.0, "L")[0]
    if rcond < MIN_NORMAL_RCOND * len(normal) ** 0.5:
        return None
    return get_routine("potrs", lower)(lower, rhs / scale, lower=True)[0] / scale


def solve_equilibrated_least_squares(matrix: Array, targets: Array) -> Array:
    """Minimize |`targets` - `matrix` V| with unit column norms, truncating the rank at `RANK_RTOL`."""
    if not len(matrix):
        return np.zeros((matrix.shape[1], targets.shape[1]))
    scale = compute_column_scales(matrix)
    equilibrated = matrix / scale
    if _is_well_conditioned_triangle(equilibrated):
        solution = solve_triangular(equilibrated, targets)
    else:
        solution = solve_least_squares(equilibrated, targets, RANK_RTOL, lapack_driver="gelsy")[0]
    return solution / scale[:, None]


def _is_well_conditioned_triangle(matrix: Array) -> bool:
    """Test for a square upper triangle whose inverse, estimated with one random vector, has a moderate norm."""
    if len(matrix) != matrix.shape[1] or np.tril(matrix, -1).any() or not matrix.diagonal().all():
        return False
    probe = np.random.default_rng(0).standard_normal(len(matrix))
    return bool(abs(solve_triangular(matrix, probe)).max() < MAX_TRIANGULAR_INVERSE_NORM)
