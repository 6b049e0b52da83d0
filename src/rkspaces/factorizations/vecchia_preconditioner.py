"""A low-rank plus block Vecchia preconditioner for K + noise, in memory that is linear in the number of rows.

A low-rank part L L*, from randomly pivoted Cholesky, captures the long-range correlations. The remainder
R = K + noise - L L* is local, so inv(R) is close to G* G, where each block of rows of G is that of the exact inverse
Cholesky factor conditioned on the nearest earlier rows. With V = G L, the preconditioner is G* inv(I + V V*) G.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._progress import track_items
from .._resources import limits, memory_limit, require_memory, split_range
from ..linalg.arrays import expand_block_indices
from ..linalg.blas import multiply_matrices
from ..linalg.cholesky import compute_cholesky, solve_cholesky
from ..linalg.decompositions import solve_triangular
from ..records import Array, IllConditionedError
from ..vecchia.conditioning import CONDITIONING_RATIO, ConditionedBlock, build_conditioned_blocks
from .low_rank import iterate_kernel_panels
from .preconditioners import Preconditioner
from .system import System

MAX_PANEL_WIDTH = 128
MIN_PANEL_COUNT = 6
"""L is computed in panels of at most this width, and in at least this many, so that the pivots adapt."""

MIN_BLOCK_SIZE = 8
MAX_BLOCK_SIZE = 96
"""The number of rows in a block of G, which is 1 / MIN_BLOCK_SIZE of the vectors that fit in memory."""

BLOCK_COLUMN_RATIO = 1 + CONDITIONING_RATIO
"""The number of columns in a block of G, relative to its rows."""

SOLVER_VECTOR_COUNT = 24
"""The number of vectors of length n T that the iteration needs beside the preconditioner."""

MEMORY_FRACTION = 0.75
LOW_RANK_MEMORY_FRACTION = 0.9
"""The fraction of the memory limit for the preconditioner, and of what G leaves of that for L and its capacitance."""

RANK_PER_SQRT_ORDER = 8
"""The initial rank, over sqrt(n T), at which the cost of L equals that of the iterations that it saves."""

MAX_INITIAL_BYTES = 1 << 28
MIN_INITIAL_RANK_LIMIT = 256
"""The initial L takes at most this much memory, unless that limits it to fewer than this many columns."""

RANK_GROWTH_FACTOR = 2.5
MIN_RANK_GROWTH_FACTOR = 1.3
"""Each upgrade multiplies the rank by the first factor, and is skipped if memory allows less than the second."""

MIN_ITERATIONS_BEFORE_UPGRADE = 25
BLOCK_COST_RATIO = 12
KERNEL_ENTRY_COST = 25
"""Rank r with blocks of b rows costs r (r + BLOCK_COST_RATIO b) T / (KERNEL_ENTRY_COST row_cost) iterations."""

RESIDUAL_TRACE_TOLERANCE = 1e-3
"""L needs no further columns once trace(K - L L*) / noise is below this value."""

JITTER_RTOL = 1e-14
"""Times the order: the minimum noise relative to K(x, x), which keeps R positive definite under rounding."""

STRIP_ROW_COUNT = 1024
MIN_UNSTRIPPED_COLUMN_COUNT = 8
"""A product with fewer columns is computed in strips of rows, for which BLAS does not copy its operands."""


@dataclass(frozen=True, eq=False)
class InverseFactorBlock:
    """Rows of G, with `values` in the columns `indices`. They are the rows at the last len(values) `indices`."""

    indices: Array
    values: Array

    @property
    def row_indices(self) -> Array:
        return self.indices[len(self.indices) - len(self.values) :]


class PreconditionerSize(NamedTuple):
    """The maximum `rank` of L, and the number of rows in a block of G."""

    rank: int
    block_size: int


def _compute_initial_rank(system: System) -> float:
    """Return the rank that suits iterations with direct products."""
    vector_bytes = system.kernel.dtype.itemsize * system.entry_count
    rank_limit = max(MAX_INITIAL_BYTES // vector_bytes, MIN_INITIAL_RANK_LIMIT)
    return min(RANK_PER_SQRT_ORDER * np.sqrt(system.entry_count), rank_limit)


def _select_size(system: System, requested_rank: float, max_block_size: int) -> PreconditionerSize:
    """Return the size that is closest to the request within the memory limit."""
    order = system.entry_count
    vector_bytes = system.kernel.dtype.itemsize * order
    min_vector_count = BLOCK_COLUMN_RATIO * max(MIN_BLOCK_SIZE, system.output_count) + SOLVER_VECTOR_COUNT
    require_memory(vector_bytes * min_vector_count, f"an iterative fit of {order:,} observations", "pass centers=")
    vector_capacity = int(MEMORY_FRACTION * memory_limit()) // vector_bytes
    block_size = int(np.clip(vector_capacity // MIN_BLOCK_SIZE, MIN_BLOCK_SIZE, max_block_size))
    block_vector_count = BLOCK_COLUMN_RATIO * max(block_size, system.output_count)  # a block holds whole points
    low_rank_entry_count = LOW_RANK_MEMORY_FRACTION * order * max(vector_capacity - block_vector_count, 0)
    max_rank = (np.sqrt(order**2 + 4 * low_rank_entry_count) - order) / 2  # solves r (order + r) = entry count
    rank = min(requested_rank, max_rank, order // 2)
    return PreconditionerSize(int(rank), block_size)


def _compute_panels(system: System, tolerances: Array, max_rank: int) -> list[Array]:
    """Return the panels of L, with at most `max_rank` columns in total."""
    point_count = max(min(MAX_PANEL_WIDTH, max_rank // MIN_PANEL_COUNT) // system.output_count, 1)
    max_width = point_count * system.output_count
    panels: list[Array] = []
    if max_rank < max_width:
        return panels
    rank = 0
    for panel, _ in iterate_kernel_panels(system, tolerances, point_count):
        panels.append(panel)
        rank += panel.shape[1]
        if rank + max_width > max_rank:
            break
    return panels


def _compute_block(system: System, block: ConditionedBlock, panels: list[Array], noise: Array) -> InverseFactorBlock:
    """Return the rows of G for one `block`, from the remainder R on its rows and its conditioning set."""
    points = np.concatenate([block.conditioning_rows, block.rows])
    indices = expand_block_indices(points, system.output_count)
    observed_mask = system.observed_mask[points].ravel()
    remainder = system.compute_gram(system.X[points])
    if not observed_mask.all():
        indices = indices[observed_mask]
        remainder = remainder[np.ix_(observed_mask, observed_mask)]
    if panels:
        root = np.hstack([panel[indices] for panel in panels])
        remainder -= multiply_matrices(root, root.conj().T)
    remainder[np.diag_indices_from(remainder)] += noise[indices]
    row_count = int(np.count_nonzero(system.observed_mask[block.rows]))
    trailing_columns = np.eye(len(indices), row_count, row_count - len(indices))
    columns = solve_triangular(_factorize_definite_matrix(remainder), trailing_columns, lower=True, trans="C")
    return InverseFactorBlock(indices, columns.conj().T)


def _factorize_definite_matrix(matrix: Array) -> Array:
    try:
        return compute_cholesky(matrix, overwrite_a=True)
    except np.linalg.LinAlgError:
        raise IllConditionedError(
            "the Gram matrix plus the noise is not positive definite in double precision: raise reg"
        ) from None


class _ApproximateInverse:
    """G* inv(I + V V*) G for one `size`. `panels` holds V."""

    def __init__(self, system: System, size: PreconditionerSize) -> None:
        jitter = JITTER_RTOL * system.entry_count * system.compute_prior_variance(system.X).ravel()
        noise = np.maximum(system.entry_noise.ravel(), jitter)
        noise[noise == 0] = 1
        self.panels = _compute_panels(system, np.maximum(RESIDUAL_TRACE_TOLERANCE * noise, jitter), size.rank)
        points_per_block = max(size.block_size // system.output_count, 1)
        blocks = build_conditioned_blocks(system.kernel, system.X, points_per_block)
        blocks = [block for block in blocks if system.observed_mask[block.rows].any()]
        self._blocks = [
            _compute_block(system, block, self.panels, noise) for block in track_items(blocks, "Preconditioning")
        ]
        for panel in self.panels:
            for block in reversed(self._blocks):  # a block reads only earlier rows, so V can overwrite L
                panel[block.row_indices] = multiply_matrices(block.values, panel[block.indices])
            panel[~system.observed_mask.ravel()] = 0
        self._capacitance_factor = self._factorize_capacitance() if self.panels else None

    def _factorize_capacitance(self) -> Array:
        """Return the Cholesky factor of I + V* V."""
        ends = np.cumsum([panel.shape[1] for panel in self.panels])
        capacitance = np.eye(ends[-1], dtype=self.panels[0].dtype, order="F")
        for index, (panel, end) in enumerate(zip(self.panels, ends)):
            adjoint = panel.conj().T
            products = [multiply_matrices(adjoint, other) for other in self.panels[: index + 1]]
            capacitance[end - len(adjoint) : end, :end] += np.hstack(products)
        return _factorize_definite_matrix(capacitance)

    def _apply_woodbury(self, vectors: Array, capacitance_factor: Array) -> None:
        """Multiply `vectors` by inv(I + V V*) in place."""
        is_thin = vectors.shape[1] < MIN_UNSTRIPPED_COLUMN_COUNT
        strips = split_range(len(vectors), STRIP_ROW_COUNT if is_thin else len(vectors))
        conjugate_projections = [
            sum(multiply_matrices(panel[rows].T, vectors[rows].conj()) for rows in strips) for panel in self.panels
        ]
        coefficients = solve_cholesky(capacitance_factor, np.vstack(conjugate_projections).conj())
        start = 0
        for panel in self.panels:
            panel_coefficients = np.ascontiguousarray(coefficients[start : start + panel.shape[1]])
            start += panel.shape[1]
            for rows in strips:
                vectors[rows] -= multiply_matrices(panel[rows], panel_coefficients)

    def multiply_residual(self, residual: Array) -> Array:
        whitened = np.zeros_like(residual)
        for block in self._blocks:
            whitened[block.row_indices] = multiply_matrices(block.values, residual.take(block.indices, axis=0))
        if self._capacitance_factor is not None:
            self._apply_woodbury(whitened, self._capacitance_factor)
        product = np.zeros_like(residual)
        for block in self._blocks:
            contribution = multiply_matrices(block.values.T, whitened.take(block.row_indices, axis=0).conj()).conj()
            product[block.indices] = product.take(block.indices, axis=0) + contribution
        return product


class VecchiaPreconditioner(Preconditioner):
    """The preconditioner of this module, built on first use within the memory limit at its construction.

    The rank of L grows when convergence is slow, but not within `min_iterations` of the last change. An iteration
    costs `row_cost` kernel values for each row, by default n.
    """

    def __init__(
        self,
        system: System,
        *,
        max_block_size: int = MAX_BLOCK_SIZE,
        min_iterations: float = MIN_ITERATIONS_BEFORE_UPGRADE,
        initial_rank: float | None = None,
        row_cost: float | None = None,
    ) -> None:
        self._system = system
        self._max_block_size = max_block_size
        self._min_iterations = min_iterations
        self._memory_limit = memory_limit()
        self._requested_rank = initial_rank or _compute_initial_rank(system)
        self._row_cost = row_cost or len(system.X)
        self._upgrade_cost = np.inf
        self._inverse: _ApproximateInverse | None = None

    def _build_inverse(self) -> _ApproximateInverse:
        """Build the approximate inverse, and estimate the cost of the next upgrade in iterations."""
        system = self._system
        with limits(memory=self._memory_limit):
            size = _select_size(system, self._requested_rank, self._max_block_size)
            next_rank = _select_size(system, RANK_GROWTH_FACTOR * self._requested_rank, self._max_block_size).rank
            inverse = _ApproximateInverse(system, size)
        rank = sum(panel.shape[1] for panel in inverse.panels)
        is_rank_limited = rank + 2 * MAX_PANEL_WIDTH > size.rank
        if is_rank_limited and next_rank > MIN_RANK_GROWTH_FACTOR * size.rank:
            cost_per_entry = next_rank * (next_rank + BLOCK_COST_RATIO * size.block_size)
            self._upgrade_cost = cost_per_entry * system.output_count / (KERNEL_ENTRY_COST * self._row_cost)
        return inverse

    def apply_inverse(self, residual: Array) -> Array:
        inverse = self._inverse or self._build_inverse()
        self._inverse = inverse
        return inverse.multiply_residual(residual)

    def upgrade_after(self, iteration_count: int) -> bool:
        if iteration_count < max(self._min_iterations, self._upgrade_cost):
            return False
        self._requested_rank *= RANK_GROWTH_FACTOR
        self.release_memory()
        return True

    def release_memory(self) -> None:
        self._inverse = None
        self._upgrade_cost = np.inf
