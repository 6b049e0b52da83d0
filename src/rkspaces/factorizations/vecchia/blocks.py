"""A batch of small dense Gaussian problems, solved through the kernel's own Gram matrix and pullback."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.base import Kernel, Sum, Term
from ...linalg.arrays import compute_column_inner_products
from ...linalg.blas import multiply_matrices
from ...linalg.cholesky import solve_lower, solve_lower_adjoint
from ...records import Array
from ...vecchia.layout import BlockLayout, iterate_slices
from ..differentiable import factorize_covariance
from ..gradient import KernelGradient, differentiate_weighted_gram, sum_term_gradients
from ..system import System


class BlockSolution(NamedTuple):
    """The products of (r, T, k) right-hand sides with two inverses of each block's covariance.

    `marginal` uses the inverse on the conditioning set alone, and may be None unless it was requested. `values` uses
    the whole inverse minus that one. `log_determinant` is the sum of those of the conditional covariances.
    """

    values: Array
    marginal: Array | None
    log_determinant: float


class Queries(NamedTuple):
    """Block b of a batch has the query points `points[starts[b]:starts[b + 1]]`."""

    points: Array
    starts: Array


class FactorizedBlock(NamedTuple):
    """The `rows` of a block in its batch, its `system`, and the Cholesky factor `lower` of its observed entries."""

    rows: slice
    system: System
    lower: Array
    conditioning_order: int

    def solve_rhs(self, rhs: Array) -> tuple[Array, Array]:
        """Return the `values` and the `marginal` of `BlockSolution` at the observed entries, for the batch's `rhs`."""
        column_count = rhs.shape[2]
        whitened = np.tile(solve_lower(self.lower, self.system.gather_observed_entries(rhs[self.rows])), 2)
        whitened[: self.conditioning_order, :column_count] = 0
        whitened[self.conditioning_order :, column_count:] = 0
        solved = solve_lower_adjoint(self.lower, whitened)
        return solved[:, :column_count], solved[:, column_count:]


class BlockBatch:
    """The blocks of a `layout`. Row i of `system` and of every argument belongs to `layout.rows[i]`.

    Each row has an observed output. The methods raise `IllConditionedError` if a block is singular.
    """

    def __init__(self, system: System, layout: BlockLayout) -> None:
        self.system = system
        self.layout = layout

    def factorize_blocks(self) -> Iterator[FactorizedBlock]:
        """Yield the factorization of each block."""
        batch = self.system
        for rows, conditioning_count in zip(iterate_slices(self.layout.starts), self.layout.conditioning_counts):
            system = System(batch.kernel, batch.X[rows], batch.output_count, batch.noise[rows])
            lower = factorize_covariance(system.compute_lower_triangle())
            yield FactorizedBlock(rows, system, lower, int(system.observed_mask[:conditioning_count].sum()))

    def _allocate_solution(self, rhs: Array) -> Array:
        return np.zeros(rhs.shape, np.result_type(rhs, self.system.kernel.dtype))

    def solve_blocks(self, rhs: Array, *, needs_marginal: bool = False) -> BlockSolution:
        """Apply the inverses of each block to its rows of the (r, T, k) `rhs`."""
        values = self._allocate_solution(rhs)
        marginal = self._allocate_solution(rhs) if needs_marginal else None
        log_determinant = 0.0
        for block in self.factorize_blocks():
            block_values, block_marginal = block.solve_rhs(rhs)
            values[block.rows] = block.system.scatter_observed_entries(block_values)
            if marginal is not None:
                marginal[block.rows] = block.system.scatter_observed_entries(block_marginal)
            log_determinant += 2 * np.log(block.lower.diagonal()[block.conditioning_order :].real).sum()
        return BlockSolution(values, marginal, log_determinant)

    def multiply_kernel(self, kernel: Kernel, coef: Array, queries: Queries | None = None) -> Array:
        """Return `kernel` between each block's `queries`, by default its points, and its points, times `coef`."""
        X = self.system.X
        points, starts = queries or (X, self.layout.starts)
        pairs = zip(iterate_slices(starts), iterate_slices(self.layout.starts))
        return np.concatenate([kernel.apply_gram(points[indices], X[rows], coef[rows]) for indices, rows in pairs])

    def multiply_term_changes(self, term: Term, perturbed_terms: Sequence[Term], coef: Array) -> Array:
        """Return the (r, T, k, p) changes of the product of `term` and `coef`, for p slightly `perturbed_terms`."""
        product = self.multiply_kernel(Sum((term,)), coef)
        return np.stack([self.multiply_kernel(Sum((other,)), coef) - product for other in perturbed_terms], axis=3)

    def explain_variances(self, queries: Queries, rhs: Array) -> tuple[Array, Array]:
        """Return the (m, T) prior variances that the blocks explain at their `queries`, and the solution for `rhs`.

        The blocks must have no conditioning sets.
        """
        output_count = self.system.output_count
        variances = []
        values = self._allocate_solution(rhs)
        for block, indices in zip(self.factorize_blocks(), iterate_slices(queries.starts)):
            system = block.system
            points = queries.points[indices]
            for part in system.split_queries(len(points)):
                cross_covariance = system.compute_gram(system.X, points[part])[system.observed_indices]
                whitened = solve_lower(block.lower, cross_covariance)
                variances.append(compute_column_inner_products(whitened, whitened).reshape(-1, output_count))
            if rhs.size:
                values[block.rows] = system.scatter_observed_entries(block.solve_rhs(rhs)[0])
        return np.concatenate(variances), values

    def differentiate_blocks(self, rhs: Array, count: float) -> KernelGradient:
        """Return `Factorization.compute_gradient` summed over the conditional densities of the blocks."""
        noise_gradient = np.empty(self.system.shape)
        contributions = []
        for block in self.factorize_blocks():
            weights = _compute_gradient_weights(block, rhs, count)
            noise_gradient[block.rows] = weights.diagonal().real.reshape(block.system.shape)
            contributions.append(differentiate_weighted_gram(self.system.kernel, block.system.X, weights))
        return KernelGradient(sum_term_gradients(contributions), noise_gradient)


def _compute_gradient_weights(block: FactorizedBlock, rhs: Array, count: float) -> Array:
    """Return the lower triangle of the gradient by the block's covariance, with zeros at the missing values."""
    order = len(block.lower)
    unit_vectors = np.eye(order, order - block.conditioning_order, -block.conditioning_order)
    inverse_rows = solve_lower_adjoint(block.lower, unit_vectors)
    values, marginal = block.solve_rhs(rhs)
    left = np.hstack([count * inverse_rows, -values, -marginal])
    right = np.hstack([inverse_rows, values + marginal, values])
    if not block.system.is_complete:
        left = block.system.scatter_observed_entries(left).reshape(block.system.entry_count, -1)
        right = block.system.scatter_observed_entries(right).reshape(block.system.entry_count, -1)
    return np.tril(multiply_matrices(left, right.conj().T))
