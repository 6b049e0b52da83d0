"""The base class of the designs whose rows are in memory."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._resources import require_memory
from ..data.problem import Problem
from ..data.statistics import compute_weighted_means
from ..linalg.arrays import compute_row_norms, stack_outputs, unstack_outputs
from ..linalg.blas import multiply_matrices
from ..linalg.least_squares import LeastSquaresBlock, WeightedGroup, compute_inner_product, reduce_by_qr
from ..records import Array
from .base import MIN_BATCH_SIZE, Design, Evaluation, ResidualLoss, Solution
from .column_cache import ColumnCache
from .reduced import ReducedProblem
from .target_scale import check_target_scale

BATCH_SIZE_FACTOR = 1.5
"""The normal equations of this times sqrt(m) new columns cost about as much as scoring m candidates."""

MIN_IN_MEMORY_BATCH_SIZE = 40
"""Up to this batch size, the fixed overhead of a round exceeds the cost of the new columns."""


def compute_batch_size(scored_count: float, row_count: int, width: int) -> int:
    """Return the `batch_size` for rounds that cost as much as scoring `scored_count` candidates."""
    batch_size = max(int(BATCH_SIZE_FACTOR * scored_count**0.5 / width), MIN_IN_MEMORY_BATCH_SIZE)
    batch_size = min(batch_size, row_count // 2)
    return max(batch_size, MIN_BATCH_SIZE)


class InMemoryDesign(Design):
    """A subclass provides the columns and the adjoint product. `width` and `mixing` are defined in `reduced`."""

    def __init__(
        self, problem: Problem, candidate_count: int, dtype: Any = float, width: int = 1, mixing: Array | None = None
    ) -> None:
        self.problem = problem
        self.candidate_count = candidate_count
        self.width = width
        self.mixing = mixing
        self.output_count = problem.Y.shape[1]
        self.total_weight = problem.total_weight
        self.fits_intercept = problem.intercept
        self.dtype = np.result_type(dtype, problem.Y, float if mixing is None else mixing)
        self.batch_size = compute_batch_size(candidate_count, len(problem.Y), width)

    # Products

    @abstractmethod
    def compute_columns(self, support: Array) -> Array:
        """Return the (n * width, s * width) columns of G on `support`, in either memory order."""

    @abstractmethod
    def apply_adjoint(self, values: Array) -> Array:
        """Return D* `values`, which maps (n, T) to (m, T)."""

    def apply_columns(self, support: Array, coef: Array) -> Array:
        """Return the (n, T) values of the expansion with `coef` on `support`."""
        stacked = self._column_cache.multiply_columns(support, self.apply_mixing(coef))
        return unstack_outputs(stacked, self.width)

    def apply_mixing(self, coef: Array) -> Array:
        """Return X A^T, for the stacked coefficients X and the mixing matrix A."""
        stacked = stack_outputs(coef, self.width)
        return stacked if self.mixing is None else multiply_matrices(stacked, self.mixing.T)

    def apply_mixing_adjoint(self, stacked: Array) -> Array:
        """Apply the adjoint of `apply_mixing`."""
        if self.mixing is not None:
            stacked = multiply_matrices(stacked, self.mixing.conj())
        return unstack_outputs(stacked, self.width)

    def apply_weights(self, values: Array) -> Array:
        """Multiply (n, T) `values` by the weights."""
        return values if self.problem.weights is None else self.problem.weights * values

    # Residuals and dual points

    @cached_property
    def _output_weight_sums(self) -> Array:
        """The total weight of each output, or 1 for an output that is not observed in this subset of the rows."""
        sums = self.problem.entry_weights.sum(axis=0)
        return np.where(sums > 0, sums, 1)

    def _fit_intercept(self, values: Array) -> Array:
        """Return the weighted column means of `values`, or zeros if the problem has no intercept."""
        if not self.problem.intercept:
            return np.zeros(self.output_count, values.dtype)
        return np.einsum("ij->j", self.apply_weights(values)) / self._output_weight_sums

    @cached_property
    def output_means(self) -> Array:
        """The weighted mean of each output, exact for a constant output; zeros if there is no intercept."""
        if not self.problem.intercept:
            return np.zeros(self.output_count, self.problem.Y.dtype)
        return compute_weighted_means(self.problem.Y, self.problem.weights)

    @cached_property
    def centered_Y(self) -> Array:
        """Y minus `output_means`."""
        centered = self.problem.Y - self.output_means if self.problem.intercept else self.problem.Y
        check_target_scale(centered, 1.0 if self.problem.weights is None else float(self.problem.weights.max()))
        return centered

    def compute_residual(self, support: Array, solution: Solution) -> tuple[Array, Array]:
        """Return the residual Y - D C - b and the intercept b."""
        residual = self.centered_Y
        if len(support):
            residual = residual - self.apply_columns(support, solution.coef)
        shift = self._fit_intercept(residual) if solution.intercept is None else solution.intercept - self.output_means
        if shift.any():
            residual = residual - shift
        return residual, self.output_means + shift

    def compute_intercept(self, support: Array, solution: Solution) -> Array:
        return self.compute_residual(support, solution)[1]

    def compute_dual_point(self, residual: Array, solution: Solution, loss: ResidualLoss | None = None) -> Array:
        """Return `solution.dual`, or else the gradient of the loss, projected to be orthogonal to the intercept."""
        dual = solution.dual
        if dual is None:
            if loss is None:
                return self.apply_weights(residual)
            dual = loss.compute_gradient(residual, self.problem.weights)
        if not self.problem.intercept:
            return dual
        return dual - self.apply_weights(dual.sum(axis=0) / self._output_weight_sums)

    def compute_scores(self, dual: Array, q: float) -> Array:
        """Return the q-norm of each row of D* `dual`."""
        return compute_row_norms(self.apply_adjoint(dual), q)

    def evaluate_solution(
        self, support: Array, solution: Solution, q: float, loss: ResidualLoss | None = None
    ) -> Evaluation:
        return self.build_evaluation(support, solution, loss, partial(self.compute_scores, q=q))

    def build_evaluation(
        self, support: Array, solution: Solution, loss: ResidualLoss | None, compute_scores: Callable[[Array], Array]
    ) -> Evaluation:
        """Evaluate `solution`, with the scores that `compute_scores` returns for its dual point."""
        residual, intercept = self.compute_residual(support, solution)
        dual = self.compute_dual_point(residual, solution, loss)
        scores = compute_scores(dual)
        weights = self.problem.weights
        if loss is not None:
            compute_dual_value = partial(loss.compute_dual_value, dual, self.centered_Y, weights)
            return Evaluation(loss.compute_value(residual, weights), intercept, scores, compute_dual_value)
        squared_error = compute_inner_product(self.apply_weights(residual), residual)
        squared_norm = squared_error if solution.dual is None else compute_squared_dual_norm(dual, weights)
        target_product = compute_inner_product(dual, self.centered_Y)
        return Evaluation.from_squared_loss(squared_error / 2, intercept, scores, target_product, squared_norm)

    # Reduction of the squared loss

    @cached_property
    def output_groups(self) -> list[WeightedGroup]:
        """The k columns of the stacked outputs, grouped by equal weights."""
        problem = self.problem
        Y = stack_outputs(self.centered_Y, self.width)
        if problem.has_shared_weights:
            weights = None if problem.weights is None else np.repeat(problem.weights[:, 0], self.width)
            return [WeightedGroup(np.arange(Y.shape[1]), weights, Y, self.width, problem.intercept)]
        column_weights = stack_outputs(problem.entry_weights, self.width).T
        columns_by_weights: dict[bytes, list[int]] = {}
        for column, weights in enumerate(column_weights):
            columns_by_weights.setdefault(weights.tobytes(), []).append(column)
        return [
            WeightedGroup(
                np.array(columns), column_weights[columns[0]].copy(), Y[:, columns], self.width, problem.intercept
            )
            for columns in columns_by_weights.values()
        ]

    @cached_property
    def _column_cache(self) -> ColumnCache:
        design = weakref.proxy(self)  # a reference cycle would keep the Gram matrix until the next garbage collection
        return ColumnCache(lambda support: design.compute_columns(support), self.output_groups, self.candidate_count)

    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        if not use_qr:
            return ReducedProblem(self._column_cache.build_blocks(support), self.width, self.mixing)
        entry_count = (len(self.output_groups) + 2) * len(self.problem.Y) * len(support) * self.width**2
        description = f"a QR factorization for {len(support):,} centers"
        require_memory(self.dtype.itemsize * entry_count, description, "raise reg")
        columns = self.compute_columns(support)
        reductions = [
            reduce_by_qr(group.columns, group.whiten_columns(columns), group.apply_root_weights(group.Y))
            for group in self.output_groups
        ]
        blocks = [block for block, _ in reductions]
        return ReducedProblem(blocks, self.width, self.mixing, partial(self._lift_dual, reductions))

    def _lift_dual(self, reductions: list[tuple[LeastSquaresBlock, Array]], residuals: Sequence[Array]) -> Array:
        """Add each block's residual, in its QR basis, to the component of the targets orthogonal to that basis."""
        dual = np.empty((len(self.problem.Y) * self.width, self.output_count // self.width), self.dtype)
        for group, (block, basis), residual in zip(self.output_groups, reductions, residuals):
            orthogonal = group.apply_root_weights(group.Y) - multiply_matrices(basis, block.target)
            rounding_error = multiply_matrices(basis.conj().T, orthogonal)  # it can be as large as `residual`
            whitened = orthogonal + multiply_matrices(basis, residual - rounding_error)
            dual[:, block.columns] = group.apply_root_weights(whitened)
        return unstack_outputs(dual, self.width)


def compute_squared_dual_norm(dual: Array, weights: Array | None) -> float:
    """Return sum |`dual`|^2 / `weights` over the entries with a positive weight."""
    unweighted = dual if weights is None else dual / np.where(weights > 0, weights, 1)
    return compute_inner_product(dual, unweighted)
