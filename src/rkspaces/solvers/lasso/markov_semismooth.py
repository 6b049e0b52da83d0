"""Semismooth Newton for any p and any output matrix on the knots of a Markov kernel, in time linear in their number.

Each proximal-point step is solved through its dual. The dual point is represented as the residual of auxiliary
coefficients B, whose correlations are G = -grad loss(B), and the step is solved once B = prox(center + step * G).
`_core.lasso.semismooth` instead stores the dual point itself, which needs a square root of the loss's Hessian N.
"""

from typing import NamedTuple

import numpy as np

from ..._core.series.chain import BlockSaddle, RankOneSaddle, apply_row_prox, compute_row_jacobians
from ..._resources import require_memory
from ...designs.knots import KnotProblem
from ...designs.reduced import is_diagonal
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ...linalg.least_squares import compute_inner_product
from ...records import Array
from .knots import KnotSolution
from .real_form import count_real_parts
from .semismooth import SQUARED_LOSS_STEP_FACTOR, compute_max_violation
from .subproblem import Subproblem

MAX_PROXIMAL_STEPS = 60
MAX_NEWTON_STEPS = 50
MAX_LINE_SEARCH_TRIALS = 30
MAX_FAILED_STEPS = 3

FAST_GROWTH = 10
FAST_GROWTH_STEP_COUNT = 6
MODERATE_GROWTH = 3
MODERATE_GROWTH_STEP_COUNT = 15
"""A proximal step that took fewer Newton steps than these counts multiplies the step length by these factors."""

BACKTRACK_DIVISOR = 10
"""A failed proximal step is repeated with its length divided by this."""

WOLFE_FRACTION = 0.2
"""The constant of the strong Wolfe curvature condition."""

MIN_BRACKET_FRACTION = 0.1
MAX_BRACKET_FRACTION = 0.9
"""The limits on a regula falsi trial, as fractions of its bracket."""

ROUNDING_RTOL = 1e-14
"""A fixed-point residual below this fraction of the argument of the proximal map is rounding error."""

COUPLED_MATRICES_PER_KNOT = 12
"""The block-tridiagonal solver holds this many T x T matrices for each knot."""


class _ProximalImage(NamedTuple):
    """The `value` of the proximal map at `argument`, where its Jacobian on the moduli is diag(a) + v v'."""

    argument: Array
    value: Array
    a: Array
    v: Array

    def apply_jacobian(self, change: Array) -> Array:
        is_complex = self.a.shape != change.shape
        if is_complex:
            return np.einsum("jst,jt->js", compute_row_jacobians(*self), change)
        v = self.v * np.sign(self.argument)
        return self.a * change + v * np.einsum("jt,jt->j", v, change)[:, None]


class _DualVector(NamedTuple):
    """A dual point or direction: the auxiliary coefficients `B`, their correlations `G`, and their knot values."""

    B: Array
    G: Array
    knot_values: Array


class _KnotSystems:
    """The linear systems of the iteration, in the units of the coefficients."""

    def __init__(self, knots: KnotProblem) -> None:
        self._knots = knots
        self._knot_count, self._length = knots.rhs[:-1].shape
        self._saddle = RankOneSaddle(knots.saddle)
        self._mixing = knots.multiply_outputs(np.eye(self._length), knots.matrix.T)
        self._gains = knots.sigma * self._mixing.diagonal() if is_diagonal(self._mixing) else None
        self._block_saddle = None
        if self._gains is None or knots.dtype.kind == "c":
            byte_count = 8 * COUPLED_MATRICES_PER_KNOT * self._knot_count * self._length**2
            description = f"a Newton step on {self._knot_count:,} centers with {len(knots.matrix)} coupled outputs"
            require_memory(byte_count, description, "raise reg")
            self._block_saddle = BlockSaddle(knots.decay_complements, knots.mass, knots.causal)

    def compute_dual_point(self, coef: Array) -> _DualVector:
        """Return the dual point that is the residual of `coef`."""
        self._saddle.factorize_diagonal(np.zeros(coef.shape))
        G, knot_values = self._solve_saddle(coef, self._knots.rhs)
        if self._knots.corner is not None:
            G, knot_values = self._solve_saddle(coef, self._knots.rhs, intercept_estimate=knot_values[-1])
        return _DualVector(coef, G, knot_values)

    def apply_negative_hessian(self, coef: Array) -> Array:
        """Return -N `coef`."""
        self._saddle.factorize_diagonal(np.zeros(coef.shape))
        return self._solve_saddle(coef)[0]

    def compute_newton_direction(self, image: _ProximalImage, step: float, residual: Array) -> _DualVector | None:
        """Solve B = `residual` + `step` J G with G = -N B, for the Jacobian J of `image`. Return None on failure."""
        if self._block_saddle is not None:
            return self._solve_coupled_system(self._block_saddle, step * compute_row_jacobians(*image), residual)
        assert self._gains is not None
        a = step * image.a
        v = np.sqrt(step) * image.v * np.sign(image.argument)
        self._saddle.factorize_diagonal(a * self._gains**2)
        G, knot_values = self._solve_saddle(residual)
        if v.any():
            multipliers = np.einsum("jt,jt->j", v, G)
            if not self._saddle.solve_capacitance(v * self._gains, multipliers):
                return None
            residual = residual + v * multipliers[:, None]
            G, knot_values = self._solve_saddle(residual)
        return _DualVector(residual + a * G, G, knot_values)

    def _apply_mixing(self, coef: Array) -> Array:
        if self._gains is not None:
            return self._gains * coef
        return self._knots.sigma * self._knots.multiply_outputs(coef, self._knots.matrix.T)

    def _apply_mixing_adjoint(self, values: Array) -> Array:
        if self._gains is not None:
            return self._gains * values
        return self._knots.multiply_outputs(self._knots.sigma * values, self._knots.matrix.conj())

    def _solve_saddle(
        self, coef: Array, data_rhs: Array | None = None, intercept_estimate: Array | None = None
    ) -> tuple[Array, Array]:
        """Return G and the knot values. Moving an `intercept_estimate` to the right-hand side avoids cancellation."""
        rhs = np.zeros((self._knot_count, 2, self._length))
        intercept = np.zeros(self._length)
        rhs[:, 0] = self._apply_mixing(coef)
        if data_rhs is not None:
            rhs[:, 1] = data_rhs[:-1]
            intercept[:] = data_rhs[-1]
        if intercept_estimate is not None:
            rhs -= self._knots.border * intercept_estimate
            intercept -= self._knots.corner * intercept_estimate
        self._saddle.solve_diagonal(rhs, intercept)
        if intercept_estimate is not None:
            intercept += intercept_estimate
        return self._apply_mixing_adjoint(rhs[:, 0]), np.vstack([rhs[:, 1], intercept])

    def _solve_coupled_system(self, saddle: BlockSaddle, jacobians: Array, residual: Array) -> _DualVector | None:
        """Solve the Newton system with dense T x T blocks, and eliminate the intercept by its Schur complement."""
        knots = self._knots
        length = self._length
        rhs_count = 1 if knots.corner is None else 1 + length
        rhs = np.zeros((self._knot_count, 2 * length, rhs_count))
        rhs[:, :length, 0] = self._apply_mixing(residual)
        if knots.corner is not None:
            border_columns = rhs[:, :, 1:].reshape(self._knot_count, 2, length, length)
            np.einsum("jatt->jat", border_columns)[:] = knots.border
        variances = self._mixing.T @ (knots.sigma[:, :, None] ** 2 * jacobians) @ self._mixing
        if not saddle.solve_system(variances, rhs):
            return None

        solutions = rhs.reshape(self._knot_count, 2, length, rhs_count)
        intercept = np.zeros(length)
        if knots.corner is not None:
            border_products = np.einsum("jat,jatk->tk", knots.border, solutions)
            schur = np.diag(knots.corner) - border_products[:, 1:]
            unobserved_mask = schur.diagonal() == 0
            intercept = np.linalg.solve(schur + np.diag(unobserved_mask), -border_products[:, 0])
        solution = solutions @ np.r_[1, -intercept][:rhs_count]
        G = self._apply_mixing_adjoint(solution[:, 0])
        B = residual + np.einsum("jst,jt->js", jacobians, G)
        return _DualVector(B, G, np.vstack([solution[:, 1], intercept]))


class _ProximalPointIteration:
    """The state of one solve.

    The argument of the proximal map is updated incrementally, since a long step would multiply the rounding error of
    recomputing it.
    """

    def __init__(self, knots: KnotProblem, subproblem: Subproblem) -> None:
        self._systems = _KnotSystems(knots)
        self._subproblem = subproblem
        self._dtype = knots.dtype
        self._part_count = count_real_parts(knots.dtype)
        self._q = compute_conjugate_exponent(subproblem.p)
        self._center = np.ascontiguousarray(subproblem.coef, knots.dtype).view(float)
        self._B, G, self._knot_values = self._systems.compute_dual_point(self._center)
        self._step = self._compute_initial_step(G)
        self._image = self._apply_prox(self._center + self._step * G)

    def compute_solution(self) -> KnotSolution:
        """Return the solution, or else that of the last successful proximal step."""
        failure_count = 0
        coef = self._center
        knot_values = self._knot_values
        for _ in range(MAX_PROXIMAL_STEPS):
            newton_step_count, converged = self._solve_proximal_step()
            if newton_step_count is None:
                if failure_count == MAX_FAILED_STEPS:
                    break
                failure_count += 1
                self._backtrack_step()
                continue
            coef = self._image.value
            knot_values = self._knot_values
            if converged:
                break
            self._start_proximal_step(_select_growth(newton_step_count, failure_count))
        return KnotSolution(coef.view(self._dtype), knot_values if self._subproblem.use_qr else None, "semismooth")

    def _compute_initial_step(self, G: Array) -> float:
        """Return a step length from the norms of the active rows, or else that of exact steepest descent."""
        norms = compute_row_norms(self._subproblem.coef, self._subproblem.p)
        if not norms.any():
            curvature = -compute_inner_product(G, self._systems.apply_negative_hessian(G))
            return compute_inner_product(G, G) / (curvature or 1) or 1.0
        violation = compute_max_violation(self._compute_relative_scores(G), norms > 0)
        mean_norm = norms[norms > 0].mean()
        return float(SQUARED_LOSS_STEP_FACTOR * mean_norm / self._subproblem.threshold / np.sqrt(violation))

    def _compute_relative_scores(self, G: Array) -> Array:
        return compute_row_norms(G.view(self._dtype), self._q) / self._subproblem.threshold

    def _apply_prox(self, argument: Array) -> _ProximalImage:
        threshold = self._subproblem.threshold * self._step
        return _ProximalImage(argument, *apply_row_prox(argument, self._part_count, self._subproblem.p, threshold))

    def _run_line_search(self, direction: _DualVector | None) -> bool:
        """Approximately minimize along `direction`, by the Illinois method. Return whether a step was taken."""
        if direction is None:
            return False
        initial_derivative = compute_inner_product(direction.G, self._image.value - self._B)
        if not initial_derivative < 0:
            return False
        max_derivative = -WOLFE_FRACTION * initial_derivative
        curvature = -compute_inner_product(direction.G, direction.B)
        argument_change = self._step * direction.G
        t = 1.0
        low = 0.0
        high = 1.0
        low_derivative = initial_derivative
        high_derivative = 0.0
        for trial in range(MAX_LINE_SEARCH_TRIALS):
            image = self._apply_prox(self._image.argument + t * argument_change)
            image_term = compute_inner_product(direction.G, image.value - self._image.value)
            derivative = initial_derivative + t * curvature + image_term
            if derivative <= max_derivative and (derivative >= -max_derivative or not trial):
                self._image = image
                self._B = self._B + t * direction.B
                self._knot_values = self._knot_values + t * direction.knot_values
                return True
            if derivative < 0:
                low = t
                low_derivative = derivative
                high_derivative /= 2
            else:
                high = t
                high_derivative = derivative
                if trial:
                    low_derivative /= 2
            fraction = low_derivative / (low_derivative - high_derivative)
            t = low + (high - low) * min(max(fraction, MIN_BRACKET_FRACTION), MAX_BRACKET_FRACTION)
        return False

    def _solve_proximal_step(self) -> tuple[int | None, bool]:
        """Solve one proximal step inexactly.

        Return the number of Newton steps, or None on failure, and whether the whole subproblem has converged.
        """
        tolerance = self._subproblem.tolerance
        for step_count in range(MAX_NEWTON_STEPS):
            residual = self._image.value - self._B
            displacement = self._image.value - self._center
            correlation_error = self._systems.apply_negative_hessian(residual)
            subgradient_error = displacement / self._step
            if self._compute_relative_scores(subgradient_error + correlation_error).max() <= tolerance:
                return step_count, True
            is_last_step = self._compute_relative_scores(subgradient_error).max() <= tolerance / 2
            squared_residual = -compute_inner_product(correlation_error, residual)
            if not is_last_step and squared_residual <= compute_inner_product(subgradient_error, displacement) / 2:
                return step_count, False
            if abs(residual).max() <= ROUNDING_RTOL * abs(self._image.argument).max():
                return step_count, is_last_step
            if not self._run_line_search(self._systems.compute_newton_direction(self._image, self._step, residual)):
                break
        return None, False

    def _start_proximal_step(self, growth: float) -> None:
        """Start the next proximal step. Its first direction uses the Jacobian at the center, with all active rows."""
        center = self._image.value
        argument_offset = growth * (center - self._center)
        self._center = center
        self._step *= growth
        center_image = self._apply_prox(center + growth * (self._image.argument - center))
        self._image = self._apply_prox(center_image.argument + argument_offset)
        residual = center + center_image.apply_jacobian(argument_offset) - self._B
        self._run_line_search(self._systems.compute_newton_direction(center_image, self._step, residual))

    def _backtrack_step(self) -> None:
        """Shorten the current proximal step after a failure."""
        self._step /= BACKTRACK_DIVISOR
        self._image = self._apply_prox(self._center + (self._image.argument - self._center) / BACKTRACK_DIVISOR)


def _select_growth(newton_step_count: int, failure_count: int) -> float:
    """Return the factor by which to lengthen the next proximal step."""
    if newton_step_count < FAST_GROWTH_STEP_COUNT and not failure_count:
        return FAST_GROWTH
    if newton_step_count < MODERATE_GROWTH_STEP_COUNT:
        return MODERATE_GROWTH
    return 1


def solve_knots_by_semismooth(knots: KnotProblem, subproblem: Subproblem) -> KnotSolution:
    """Solve `subproblem` on `knots`, for any p and any output matrix."""
    return _ProximalPointIteration(knots, subproblem).compute_solution()
