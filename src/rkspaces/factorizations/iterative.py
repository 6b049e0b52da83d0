"""Preconditioned conjugate gradients, by default to the accuracy of a direct solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from .._progress import track_progress
from .._resources import memory_limit, split_range
from ..linalg.conjugate_gradients import ConjugateGradients
from ..records import Array, IllConditionedError
from .base import Capability, ConvergenceError, Factorization, LinearSolution
from .bordered import append_border
from .operators import MatrixFreeOperator
from .preconditioners import Preconditioner
from .system import System, find_kernel_scale

MAX_WORKSPACE_BYTES = 1 << 28
WORKSPACE_MEMORY_FRACTION = 0.25
VECTORS_PER_COLUMN = 8
"""Right-hand sides are solved in blocks whose iteration vectors take at most this memory."""

MAX_CYCLE_REDUCTION = 0.5
"""A correction that leaves a larger fraction of the residual shows that the products are not accurate enough."""

type ProductFunction = Callable[[Sequence[IterativeFactorization], Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class IterationSettings:
    """The planner's settings for an `IterativeFactorization`. Costs are in dense Cholesky factorizations.

    One iteration on k columns costs `fixed_cost` + k `column_cost`. A solve raises `ConvergenceError` after
    `max_iterations` or `max_cost`, whichever comes first. `tolerance` is the default relative residual.
    """

    tolerance: float
    max_iterations: int
    fixed_cost: float
    column_cost: float
    max_cost: float = np.inf

    def estimate_iteration_cost(self, column_count: int, solve_count: int = 1) -> float:
        """Return the cost of one iteration of each of `solve_count` solves, with `column_count` columns in total."""
        return solve_count * self.fixed_cost + column_count * self.column_cost

    def compute_iteration_limit(self, column_count: int) -> int:
        """Return the maximum number of iterations of a solve for `column_count` columns."""
        return int(min(self.max_cost / self.estimate_iteration_cost(column_count), self.max_iterations))


class IterativeFactorization(Factorization):
    """Conjugate gradients on `operator`. An iteration takes one product, for all right-hand sides together."""

    capabilities = frozenset({Capability.EXACT, Capability.APPEND_ROWS})

    def __init__(
        self, name: str, operator: MatrixFreeOperator, preconditioner: Preconditioner, settings: IterationSettings
    ) -> None:
        system = operator.system
        self.system = system
        self.name = name
        self.settings = settings
        self._operator = operator
        self._preconditioner = preconditioner
        # Residuals are weighted by the precisions, so that their norm bounds the error of the fitted values.
        self._weights = operator.observed_mask.astype(float)
        np.divide(system.observed_noise.min(), operator.noise, out=self._weights, where=operator.noise > 0)
        workspace_bytes = min(int(WORKSPACE_MEMORY_FRACTION * memory_limit()), MAX_WORKSPACE_BYTES)
        column_bytes = VECTORS_PER_COLUMN * system.kernel.dtype.itemsize * system.entry_count
        self._max_column_count = max(workspace_bytes // column_bytes, 1)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        solutions = [
            _solve_together([self], [rhs[:, :, columns]], tolerance, _multiply_separate_directions)[0]
            for columns in split_range(rhs.shape[2], self._max_column_count)
        ]
        if len(solutions) == 1:
            return solutions[0]
        values = np.concatenate([solution.values for solution in solutions], axis=2)
        return LinearSolution(values, max(solution.iteration_count for solution in solutions))

    @classmethod
    def solve_batch(
        cls, factorizations: Sequence[Self], rhs_list: Sequence[Array], tolerance: float | None
    ) -> list[LinearSolution]:
        """Share each matrix-free product between systems whose kernels are proportional."""
        reference = factorizations[0].system
        if all(
            factorization._can_share_product(reference, rhs) for factorization, rhs in zip(factorizations, rhs_list)
        ):
            multiply_jointly = partial(_multiply_joint_directions, factorizations[0]._operator)
            return _solve_together(factorizations, rhs_list, tolerance, multiply_jointly)
        return super().solve_batch(factorizations, rhs_list, tolerance)

    def _can_share_product(self, reference: System, rhs: Array) -> bool:
        if self._operator.is_stored or rhs.shape[2] > self._max_column_count:
            return False
        return bool(find_kernel_scale(self.system, reference))

    def multiply_kernel(self, coef: Array) -> Array:
        if not self._operator.is_stored:
            return super().multiply_kernel(coef)
        return self._operator.multiply_kernel(coef.reshape(self.system.entry_count, -1)).reshape(coef.shape)

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)

    def release_memory(self) -> None:
        """Free the stored matrix and the preconditioner, which are recomputed on the next solve."""
        self._operator.release_memory()
        self._preconditioner.release_memory()

    def _update_residual(self, residual: Array, correction: Array, solve_error: float) -> tuple[Array, float]:
        """Return the `residual` after a `correction`, and the largest factor by which a column's norm has changed."""
        old_columns = residual.reshape(self.system.entry_count, -1) * self._operator.observed_mask
        product = self._operator.multiply_accurately(correction.reshape(old_columns.shape), solve_error)
        new_columns = old_columns - product
        scale = np.sqrt(self._weights) / np.maximum(abs(old_columns).max(axis=0), np.finfo(float).tiny)
        old_norms = np.linalg.norm(scale * old_columns, axis=0)
        new_norms = np.linalg.norm(scale * new_columns, axis=0)
        return new_columns.reshape(residual.shape), float((new_norms / np.where(old_norms > 0, old_norms, 1)).max())

    def _start_iteration(self, rhs: Array, tolerance: float | None) -> ConjugateGradients:
        columns = rhs.reshape(self.system.entry_count, -1)
        dtype = np.result_type(rhs, self.system.kernel.dtype)
        observed_rhs = np.multiply(columns, self._operator.observed_mask, dtype=dtype)
        max_iterations = self.settings.compute_iteration_limit(columns.shape[1])
        tolerance = self.settings.tolerance if tolerance is None else tolerance
        has_direct_alternative = self.settings.max_cost < np.inf
        return ConjugateGradients(
            observed_rhs, self._weights, tolerance, max_iterations, abandons_early=has_direct_alternative
        )

    def _update_direction(self, iteration: ConjugateGradients) -> None:
        preconditioner = self._preconditioner
        if not iteration.is_half_converged and preconditioner.upgrade_after(iteration.iterations_since_restart):
            iteration.restart_directions()
        try:
            iteration.update_direction(preconditioner.apply_inverse)
        except IllConditionedError as error:
            raise ConvergenceError(f"conjugate gradients did not converge, because {error}") from None


def _multiply_separate_directions(
    factorizations: Sequence[IterativeFactorization], directions: Sequence[Array]
) -> list[Array]:
    pairs = zip(factorizations, directions)
    return [factorization._operator.multiply_matrix(direction) for factorization, direction in pairs]


def _multiply_joint_directions(
    reference: MatrixFreeOperator, factorizations: Sequence[IterativeFactorization], directions: Sequence[Array]
) -> list[Array]:
    """Return the products of proportional kernels from one pass over the tiles of `reference`."""
    boundaries = np.cumsum([direction.shape[1] for direction in directions[:-1]], dtype=int)
    kernel_products = np.hsplit(reference.multiply_kernel(np.hstack(directions)), boundaries)
    products = []
    for factorization, kernel_product, direction in zip(factorizations, kernel_products, directions):
        scale = find_kernel_scale(factorization.system, reference.system)
        products.append(factorization._operator.add_noise(scale * kernel_product, direction))
    return products


def _solve_together(
    factorizations: Sequence[IterativeFactorization],
    rhs_list: Sequence[Array],
    tolerance: float | None,
    compute_products: ProductFunction,
) -> list[LinearSolution]:
    """Solve all systems. With inexact products, correct a coarse solve by further ones on its accurate residual."""
    first = factorizations[0]
    solve_error = first._operator.solve_error
    if not solve_error:
        return _iterate_together(factorizations, rhs_list, tolerance, compute_products)
    required_reduction = first.settings.tolerance if tolerance is None else tolerance
    residuals = list(rhs_list)
    solutions = [LinearSolution(np.zeros(()), 0)] * len(rhs_list)
    while True:
        cycle_tolerance = max(required_reduction, solve_error)
        corrections = _iterate_together(factorizations, residuals, cycle_tolerance, compute_products)
        solutions = [
            LinearSolution(solution.values + correction.values, solution.iteration_count + correction.iteration_count)
            for solution, correction in zip(solutions, corrections)
        ]
        if required_reduction >= solve_error:
            return solutions
        reductions = []
        for index, (factorization, correction) in enumerate(zip(factorizations, corrections)):
            residuals[index], reduction = factorization._update_residual(
                residuals[index], correction.values, required_reduction
            )
            reductions.append(reduction)
        if not max(reductions) < MAX_CYCLE_REDUCTION:
            raise ConvergenceError(
                f"conjugate gradients did not converge: rounding errors leave {max(reductions):.0e} of the residual"
            )
        if max(reductions) <= required_reduction:
            return solutions
        required_reduction /= max(reductions)


def _iterate_together(
    factorizations: Sequence[IterativeFactorization],
    rhs_list: Sequence[Array],
    tolerance: float | None,
    compute_products: ProductFunction,
) -> list[LinearSolution]:
    """Run conjugate gradients on all systems in lockstep, with one call of `compute_products` in each iteration."""
    iterations = [
        factorization._start_iteration(rhs, tolerance) for factorization, rhs in zip(factorizations, rhs_list)
    ]
    with track_progress("Conjugate gradients") as progress_bar:
        while active := [index for index, iteration in enumerate(iterations) if iteration.is_running]:
            for index in active:
                factorizations[index]._update_direction(iterations[index])
            directions = [iterations[index].direction for index in active]
            products = compute_products([factorizations[index] for index in active], directions)
            for index, product in zip(active, products):
                iterations[index].update_solution(product)
            progress_bar.advance(error=max(iteration.relative_residual for iteration in iterations))
    for iteration in iterations:
        if not iteration.has_converged:
            raise ConvergenceError(
                f"conjugate gradients did not converge within the memory limit: the relative residual is "
                f"{iteration.relative_residual:.0e} after {iteration.iteration_count} iterations (centers= needs less)"
            )
    return [
        LinearSolution(iteration.solution.reshape(rhs.shape), iteration.iteration_count)
        for iteration, rhs in zip(iterations, rhs_list)
    ]
