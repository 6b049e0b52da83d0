"""Preconditioned conjugate gradients, advanced by the caller so that several systems can share each product."""

from collections.abc import Callable

import numpy as np

from ..records import Array
from .arrays import compute_column_inner_products

MIN_OBSERVED_ITERATIONS = 10
MIN_OBSERVED_FRACTION = 1 / 8
"""The rate of convergence is extrapolated after this many iterations, and after this fraction of the maximum."""

MAX_REMAINING_FRACTION = 1 / 2
"""The maximum costs two direct solves, so one of them is faster than this fraction of it in further iterations."""


class ConjugateGradients:
    """The iteration for each column of the (N, k) `rhs`, which is overwritten.

    It stops after `max_iterations`, or when each residual is below `tolerance` times its right-hand side, in the norm
    with the (N, 1) `weights`. While `is_running`, call `update_direction` and then `update_solution`. With
    `abandons_early`, it also stops once its rate of convergence predicts that a direct solve would be faster.
    """

    def __init__(
        self, rhs: Array, weights: Array, tolerance: float, max_iterations: int, *, abandons_early: bool = False
    ) -> None:
        self._abandons_early = abandons_early
        self._min_residual = 1.0
        self._scale = np.maximum(abs(rhs).max(axis=0), np.finfo(float).tiny)
        rhs /= self._scale
        self._residual = rhs
        self._weights = weights
        self._tolerance = tolerance
        self._max_iterations = max_iterations
        self._scaled_solution = np.zeros_like(rhs)
        self.direction = np.zeros_like(rhs)
        squared_norms = compute_column_inner_products(rhs, weights * rhs)
        self._initial_squared_norms = np.where(squared_norms > 0, squared_norms, 1)
        self._relative_residuals = (squared_norms != 0).astype(float)
        self.iteration_count = 0
        self.restart_directions()

    def restart_directions(self) -> None:
        """Discard the previous search directions, as a change of the preconditioner requires."""
        self._preconditioned_norms = np.full(len(self._scale), np.inf)
        self.iterations_since_restart = 0

    @property
    def relative_residual(self) -> float:
        """The largest relative residual of any column."""
        return float(self._relative_residuals.max())

    @property
    def has_converged(self) -> bool:
        return self.relative_residual <= self._tolerance

    @property
    def is_running(self) -> bool:
        return not self.has_converged and self.iteration_count < self._max_iterations

    @property
    def is_half_converged(self) -> bool:
        """Whether the residual has reached the square root of the tolerance."""
        return self.relative_residual**2 <= self._tolerance

    @property
    def _is_too_slow(self) -> bool:
        """Whether the mean rate of convergence so far predicts too many further iterations."""
        if self.iteration_count < max(MIN_OBSERVED_ITERATIONS, MIN_OBSERVED_FRACTION * self._max_iterations):
            return False
        exponent = 1 + MAX_REMAINING_FRACTION * self._max_iterations / self.iteration_count
        return bool(self._min_residual**exponent > self._tolerance)

    @property
    def solution(self) -> Array:
        return self._scaled_solution * self._scale

    def _divide_unconverged_columns(self, numerator: Array, denominator: Array) -> Array:
        """Return the quotient for each column that has not converged, and 0 for the others."""
        unconverged_mask = self._relative_residuals > self._tolerance
        return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=unconverged_mask)

    def update_direction(self, apply_preconditioner: Callable[[Array], Array]) -> None:
        """Compute the next search `direction`."""
        preconditioned = apply_preconditioner(self._residual)
        previous_norms = self._preconditioned_norms
        self._preconditioned_norms = compute_column_inner_products(self._residual, preconditioned)
        beta = self._divide_unconverged_columns(self._preconditioned_norms, previous_norms)
        self.direction = preconditioned + beta * self.direction

    def update_solution(self, product: Array) -> None:
        """Take one step, given the `product` of the matrix and `direction`.

        The iteration stops if the matrix or the preconditioner is not positive definite.
        """
        curvature = compute_column_inner_products(self.direction, product)
        definite_mask = (curvature > 0) & (self._preconditioned_norms > 0)
        converged_mask = self._relative_residuals <= self._tolerance
        if not (definite_mask | converged_mask).all():
            self._max_iterations = 0
            return
        step_size = self._divide_unconverged_columns(self._preconditioned_norms, curvature)
        self._scaled_solution += step_size * self.direction
        self._residual -= step_size * product
        squared_norms = compute_column_inner_products(self._residual, self._weights * self._residual)
        self._relative_residuals = np.sqrt(squared_norms / self._initial_squared_norms)
        self.iteration_count += 1
        self.iterations_since_restart += 1
        self._min_residual = min(self._min_residual, self.relative_residual)
        if self._abandons_early and self._is_too_slow:
            self._max_iterations = 0
