"""Semismooth Newton for the group lasso with any p and any convex loss.

The problem is to minimize loss(E) + threshold sum_j |c_j|_p subject to D C + E = Y. A proximal-point step on C, on E
and on the multiplier U minimizes a smooth, strongly convex function of U, whose gradient is

    D prox(C + sigma D'U) + prox(E + tau U) + rho (U - U0) - Y.

Newton's method minimizes it, with the Jacobians of the two proximal maps. The squared loss needs no proximal steps on
E and U, and U replaces the two middle terms. Woodbury's identity reduces a Newton system to one on the active
coefficients, which a `NewtonSystem` solves. W is the inverse of the Hessian of the two middle terms.
"""

import numpy as np

from libc.math cimport copysign, fabs, sqrt
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport dgemm, dgemv, dsyrk, dtrmv, dtrsm, dtrsv
from scipy.linalg.cython_lapack cimport dgeqrf, dorm2r, dpotrf, dpotri

from .newton cimport check_interrupt
from .norms cimport apply_row_prox, compute_dot_product, compute_modulus, compute_row_jacobian, compute_row_norm

include "blas_scalars.pxi"
include "semismooth_algebra.pxi"
include "semismooth_maps.pxi"
include "semismooth_variable.pxi"
include "semismooth_operator.pxi"
include "semismooth_general.pxi"
include "semismooth_outputs.pxi"
include "semismooth_iterative.pxi"

cdef enum:
    MAX_PROXIMAL_STEPS = 80
    MAX_NEWTON_STEPS = 100  # in one proximal step
    MAX_LINE_SEARCH_TRIALS = 50
    MAX_FAILED_STEPS = 3
    STEPS_PER_INTERRUPT_CHECK = 8
    # A proximal step that took fewer Newton steps than these is followed by fast or by moderate growth.
    FAST_GROWTH_STEP_COUNT = 6
    MODERATE_GROWTH_STEP_COUNT = 15

cdef enum:  # returned by `solve_proximal_step` instead of a number of Newton steps
    CONVERGED = -2
    FAILED = -3

# The factors by which the proximal step length changes from one step to the next.
cdef const double FAST_GROWTH = 10
cdef const double MODERATE_GROWTH = 3
cdef const double SLOW_GROWTH = 1.5
cdef const double BACKTRACK_DIVISOR = 10
cdef const double RESIDUAL_GROWTH_EXPONENT = 0.75  # tau grows more slowly than sigma
cdef const double MIN_ERROR_FRACTION = 0.02  # a step length grows only if its error is this fraction of the largest

cdef const double MIN_TOLERANCE = 1e-13  # relative errors below this are rounding errors
cdef const double CURVATURE_RTOL = 0.3  # a larger error in a Newton direction's curvature rejects the linear solver
cdef const double INEXACTNESS_RATIO = 0.5  # squared Newton decrement / squared step norm at which a proximal step ends
cdef const double WOLFE_FRACTION = 0.2  # the constant of the strong Wolfe curvature condition
# The limits on a regula falsi trial, as fractions of its bracket.
cdef const double MIN_BRACKET_FRACTION = 0.4
cdef const double MAX_BRACKET_FRACTION = 0.9


cdef inline double select_growth(int newton_step_count, int failure_count) noexcept nogil:
    """Return the factor by which to lengthen the next proximal step."""
    if newton_step_count < FAST_GROWTH_STEP_COUNT and not failure_count:
        return FAST_GROWTH
    if newton_step_count < MODERATE_GROWTH_STEP_COUNT:
        return MODERATE_GROWTH
    return SLOW_GROWTH


cdef class SemismoothNewton:
    """The iteration on the variables `coef` (C) and `residual` (E). `residual` is None for the squared loss.

    `dual` is the initial U, and is updated in place. `dual_scale` is the magnitude of its largest entries. `systems`
    is an iterator of `NewtonSystem`s, each of which replaces the previous one once that has become inaccurate.
    """

    cdef DesignOperator operator
    cdef NewtonSystem system
    cdef QRSystem qr_system
    cdef object fallback_systems
    cdef NormMap penalty
    cdef ProximalVariable coef, residual
    cdef bint is_squared, recompute_normal, is_linearized
    cdef bint has_rank_one_weights  # if so, W is stored as `IterativeSystem` takes it, and otherwise as dense blocks
    cdef Py_ssize_t length
    cdef double rho, q, threshold, dual_scale
    cdef const double[::1] Y
    cdef double[::1] U, U0, negative_gradient, direction, values, coef_work, row, W

    def __init__(
        self, systems, ProximalVariable coef, ProximalVariable residual, Y, dual, threshold, q, rho, dual_scale
    ):
        self.system = next(systems)
        self.fallback_systems = systems
        self.operator = self.system.operator
        self.coef = coef
        self.residual = residual
        self.penalty = coef.prox
        self.is_squared = residual is None
        self.Y = Y.ravel()
        self.U = dual.reshape(-1)
        self.U0 = dual.flatten()
        self.length = Y.size
        self.threshold = threshold
        self.q = q
        self.rho = rho
        self.dual_scale = dual_scale
        self.negative_gradient, self.direction, self.values = np.zeros((3, self.length))
        self.coef_work = np.zeros(coef.length)
        self.row = np.empty(coef.prox.block_size)
        self.allocate_weights(isinstance(self.system, IterativeSystem))

    cdef int allocate_weights(self, bint has_rank_one_weights) except -1:
        self.has_rank_one_weights = has_rank_one_weights
        if self.is_squared:
            self.W = np.empty(1)
        else:
            self.W = np.empty(self.length * (2 if has_rank_one_weights else self.residual.prox.block_size))
        return 0

    # The function of U

    cdef void apply_weights(self, const double* values, double* out) noexcept nogil:
        """Set `out` to W `values`."""
        if self.is_squared:
            memcpy(out, values, self.length * sizeof(double))
            return
        cdef Py_ssize_t i, k, block_size = self.residual.prox.block_size
        if self.has_rank_one_weights:
            apply_rank_one_weights(&self.W[0], self.length, block_size, values, out)
            return
        if block_size == 1:
            for i in range(self.length):
                out[i] = self.W[i] * values[i]
            return
        for i in range(self.residual.prox.block_count):
            for k in range(i * block_size, (i + 1) * block_size):
                out[k] = compute_dot_product(&self.W[k * block_size], values + i * block_size, block_size)

    cdef void compute_weights(self) noexcept nogil:
        """Set W to (rho I + tau J)^-1, where J is the Jacobian of the proximal map of the loss."""
        cdef Py_ssize_t i, start
        cdef int k, block_size = self.residual.prox.block_size
        cdef double* block
        cdef const double* diagonal = self.residual.prox.get_diagonal_jacobian()
        if self.has_rank_one_weights:
            compute_rank_one_weights(self.residual, self.rho, &self.W[0])
            return
        if diagonal != NULL:
            for i in range(self.length):
                self.W[i] = 1 / (self.rho + self.residual.step * diagonal[i])
            return
        for i in range(self.residual.prox.block_count):
            start = i * block_size
            block = &self.W[start * block_size]
            self.residual.prox.compute_jacobian(i, &self.residual.argument[start], &self.residual.image[start], block)
            for k in range(block_size * block_size):
                block[k] *= self.residual.step
            for k in range(block_size):
                block[k * block_size + k] += self.rho
            invert_small_matrix(block, block_size)

    cdef int evaluate_gradient(self, bint is_linearized) except -1 nogil:
        """Set `negative_gradient`, `direction` = W `negative_gradient` and `coef_work` = D' `direction`.

        With `is_linearized`, use the linearized images of the variables.
        """
        cdef Py_ssize_t i
        cdef const double* coef = &self.coef.linearized_image[0] if is_linearized else &self.coef.image[0]
        cdef const double* residual = &self.U[0]
        self.is_linearized = is_linearized
        self.operator.apply_design(coef, &self.values[0])
        if not self.is_squared:
            if is_linearized:
                residual = &self.residual.linearized_image[0]
            else:
                residual = &self.residual.image[0]
                self.residual.prepare_jacobian()
            self.compute_weights()
        for i in range(self.length):
            self.negative_gradient[i] = self.Y[i] - self.values[i] - residual[i] - self.rho * (self.U[i] - self.U0[i])
        self.apply_weights(&self.negative_gradient[0], &self.direction[0])
        self.operator.apply_adjoint(&self.direction[0], &self.coef_work[0])
        return 0

    cdef double compute_coef_error(self, bint ignore_gradient) noexcept nogil:
        """Return the largest relative distance of a row of D'U from a subgradient of the penalty.

        For the squared loss, the true residual replaces U unless `ignore_gradient` is set.
        """
        cdef int j, a, k, length = self.operator.length
        cdef double max_error = 0, norm, scale
        cdef double gradient_weight = self.is_squared and not ignore_gradient
        for j in range(self.operator.size):
            for a in range(length):
                k = j * length + a
                self.row[a] = self.coef.compute_subgradient_error(k) + gradient_weight * self.coef_work[k]
            norm = compute_row_norm(&self.row[0], self.penalty.entry_count, self.penalty.part_count, self.q)
            scale = self.threshold if j < self.operator.mixed_count else self.dual_scale * self.operator.row_count
            max_error = max(max_error, norm / scale)
        return max_error

    cdef double compute_loss_error(self) noexcept nogil:
        """Return the largest relative distance of a block of U from a subgradient of the loss at E."""
        if self.is_squared:
            return 0
        cdef Py_ssize_t i, k, block_size = self.residual.prox.block_size
        cdef double max_change = 0, change
        for i in range(self.residual.prox.block_count):
            change = 0
            for k in range(i * block_size, (i + 1) * block_size):
                change += fabs(self.residual.image[k] - self.residual.center[k])
            max_change = max(max_change, change)
        return max_change / (self.dual_scale * self.residual.step) if max_change else 0

    cdef double compute_constraint_error(self, bint ignore_gradient) noexcept nogil:
        """Return a bound on the relative change in the objective if the true residual replaces E."""
        if self.is_squared:
            return 0
        cdef Py_ssize_t i
        cdef double total = 0, gradient
        for i in range(self.length):
            gradient = 0 if ignore_gradient else self.negative_gradient[i]
            total += fabs(self.rho * (self.U[i] - self.U0[i]) + gradient)
        if not total:
            return 0
        return self.dual_scale * total / fabs(compute_dot_product(&self.U[0], &self.Y[0], self.length))

    cdef double compute_optimality_error(self, bint ignore_gradient) noexcept nogil:
        """Return the error of the images in the whole problem; with `ignore_gradient`, as if the gradient were 0."""
        return max(
            self.compute_coef_error(ignore_gradient),
            self.compute_loss_error(),
            self.compute_constraint_error(ignore_gradient),
        )

    cdef double compute_squared_step_norm(self) noexcept nogil:
        """Return the squared norm of the proximal step in C, E and U."""
        cdef double total = self.coef.compute_squared_step_norm()
        cdef Py_ssize_t i
        if not self.is_squared:
            total += self.residual.compute_squared_step_norm()
        for i in range(self.length):
            total += self.rho * (self.U[i] - self.U0[i]) * (self.U[i] - self.U0[i])
        return total

    cdef bint is_gradient_negligible(self) noexcept nogil:
        """Return whether the gradient is no larger than its rounding error."""
        cdef double squared_error = self.coef.estimate_squared_rounding_error()
        if not self.is_squared:
            squared_error += self.residual.estimate_squared_rounding_error()
        return compute_dot_product(&self.negative_gradient[0], &self.negative_gradient[0], self.length) <= squared_error

    cdef inline double compute_descent_rate(self) noexcept nogil:
        """Return the negative derivative along `direction`."""
        return compute_dot_product(&self.negative_gradient[0], &self.direction[0], self.length)

    # A Newton step

    cdef int solve_normal_equations(self) except -1 nogil:
        """Compute `direction`, and return whether it is accurate: its curvature must equal its descent rate."""
        cdef Py_ssize_t i
        if not self.is_squared:
            self.system.set_weights(&self.W[0], self.recompute_normal)
            self.recompute_normal = False
        if self.system.factorize_matrix(self.coef):
            return False
        self.system.solve_system(&self.coef_work[0])
        self.operator.apply_design(&self.coef_work[0], &self.values[0])
        for i in range(self.length):
            self.values[i] = self.negative_gradient[i] - self.values[i]
        self.apply_weights(&self.values[0], &self.direction[0])
        self.operator.apply_adjoint(&self.direction[0], &self.coef.direction[0])
        cdef double curvature = compute_dot_product(&self.values[0], &self.direction[0], self.length)
        curvature += self.coef.compute_curvature()
        cdef double descent_rate = self.compute_descent_rate()
        return fabs(curvature - descent_rate) <= CURVATURE_RTOL * descent_rate

    cdef int select_next_system(self) except -1 with gil:
        """Switch to the next fallback system. Return whether there was one."""
        system = next(self.fallback_systems, None)
        if isinstance(system, QRSystem):
            self.qr_system = system
        elif system is not None:
            self.system = system
            self.operator = self.system.operator
            self.recompute_normal = True
        if system is not None and self.has_rank_one_weights:
            self.allocate_weights(False)
        return system is not None

    cdef int compute_direction(self) except -1 nogil:
        """Set the Newton `direction`, and `coef_work` to the change in C along it. Return whether that succeeded."""
        while self.qr_system is None and not self.solve_normal_equations():
            if not self.select_next_system():
                return False
            self.evaluate_gradient(self.is_linearized)
        if self.qr_system is not None:
            self.qr_system.collect_directions(self.coef)
            if self.qr_system.compute_qr(NULL if self.is_squared else &self.W[0]):
                return False
            self.qr_system.solve_least_squares(&self.negative_gradient[0], &self.direction[0], &self.coef_work[0])
            self.operator.apply_adjoint(&self.direction[0], &self.coef.direction[0])
        if not self.is_squared:
            memcpy(&self.residual.direction[0], &self.direction[0], self.length * sizeof(double))
        return True

    cdef int run_line_search(self, double initial_derivative) except -1 nogil:
        """Approximately minimize along `direction`, by the secant method. Return whether U was updated.

        It uses derivatives only. They are sums of differences, and stay accurate where function values would cancel.
        """
        cdef double squared_norm = compute_dot_product(&self.direction[0], &self.direction[0], self.length)
        cdef double curvature = (self.is_squared + self.rho) * squared_norm
        cdef double max_derivative = -WOLFE_FRACTION * initial_derivative
        cdef double low = 0, low_derivative = initial_derivative
        cdef double high = 1, high_derivative = 0
        cdef double t = 1, derivative, secant_root, fraction
        cdef int trial
        for trial in range(MAX_LINE_SEARCH_TRIALS if initial_derivative < 0 else 0):
            derivative = initial_derivative + t * curvature + self.coef.evaluate_trial(t)
            if not self.is_squared:
                derivative += self.residual.evaluate_trial(t)
            if derivative <= max_derivative and (derivative >= -max_derivative or not trial):
                self.accept_trial(t)
                return True
            secant_root = 0
            if derivative < 0:
                low = t
                low_derivative = derivative
            else:
                if trial:  # the derivative is nearly linear beyond the kinks, so a secant from this side is accurate
                    secant_root = t - derivative * (high - t) / (high_derivative - derivative)
                high = t
                high_derivative = derivative
            if low < secant_root < high:
                t = secant_root
            else:
                fraction = low_derivative / (low_derivative - high_derivative)
                t = low + (high - low) * min(max(fraction, MIN_BRACKET_FRACTION), MAX_BRACKET_FRACTION)
        self.update_images()
        return False

    cdef void accept_trial(self, double t) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.length):
            self.U[i] += t * self.direction[i]
        self.coef.accept_trial()
        if not self.is_squared:
            self.residual.accept_trial()

    # The proximal steps

    cdef int update_images(self) except -1 nogil:
        self.coef.update_image()
        if not self.is_squared:
            self.residual.update_image()
        return 0

    cdef int solve_proximal_step(self, double tolerance) except -1 nogil:
        """Solve one proximal step inexactly. Return the number of Newton steps, CONVERGED or FAILED."""
        cdef int step_count
        cdef bint is_last_step
        for step_count in range(MAX_NEWTON_STEPS):
            self.evaluate_gradient(False)
            is_last_step = self.compute_optimality_error(True) <= max(tolerance, MIN_TOLERANCE)
            if (is_last_step or self.is_squared) and self.compute_optimality_error(False) <= tolerance:
                return CONVERGED
            if self.is_gradient_negligible():
                if not is_last_step:
                    return step_count
                self.refine_coef()
                return CONVERGED
            if not is_last_step and self.compute_descent_rate() <= INEXACTNESS_RATIO * self.compute_squared_step_norm():
                return step_count
            if not (self.compute_direction() and self.run_line_search(-self.compute_descent_rate())):
                break
            if (step_count + 1) % STEPS_PER_INTERRUPT_CHECK == 0:
                check_interrupt()
        return FAILED

    cdef int refine_coef(self) except -1 nogil:
        """Apply a last Newton step directly to the image, since it is below the rounding error of the argument."""
        cdef Py_ssize_t i
        if self.compute_direction():
            for i in range(self.coef.length):
                self.coef.image[i] += self.coef_work[i]
        return 0

    cdef int start_proximal_step(self, double growth) except -1 nogil:
        """Start the next proximal step, `growth` times as long in each variable whose error is among the largest.

        Its first direction uses the Jacobians at the center. The true argument overshoots, so the Jacobians there
        lack active rows that Newton's method would restore one at a time.
        """
        cdef double min_error = MIN_ERROR_FRACTION * self.compute_optimality_error(True)
        if self.compute_constraint_error(True) >= min_error:
            self.rho /= growth
        self.coef.move_center(growth if self.compute_coef_error(True) >= min_error else 1)
        if not self.is_squared:
            growth = growth ** RESIDUAL_GROWTH_EXPONENT
            self.residual.move_center(growth if self.compute_loss_error() >= min_error else 1)
        memcpy(&self.U0[0], &self.U[0], self.length * sizeof(double))
        self.recompute_normal = True
        self.evaluate_gradient(True)
        cdef bint has_direction = self.compute_direction()
        cdef double derivative = self.coef.restore_argument()
        if not self.is_squared:
            derivative += self.residual.restore_argument()
        derivative -= self.compute_descent_rate()
        if has_direction:
            self.run_line_search(derivative)
        return 0

    cdef int backtrack_step(self) except -1 nogil:
        """Shorten the current proximal step after a failure."""
        self.coef.scale_step(1 / BACKTRACK_DIVISOR)
        self.rho *= BACKTRACK_DIVISOR
        self.recompute_normal = True
        if not self.is_squared:
            self.residual.scale_step(1 / BACKTRACK_DIVISOR)
        return 0

    cdef int run_proximal_steps(self, double tolerance) except -1 nogil:
        """Return whether the iteration converged. If not, reset U to its value after the last successful step."""
        cdef int _, result, failure_count = 0
        self.update_images()
        for _ in range(MAX_PROXIMAL_STEPS):
            result = self.solve_proximal_step(tolerance)
            if result == CONVERGED:
                return True
            if result != FAILED:
                self.start_proximal_step(select_growth(result, failure_count))
            elif failure_count < MAX_FAILED_STEPS:
                failure_count += 1
                self.backtrack_step()
            else:
                break
            check_interrupt()
        memcpy(&self.U[0], &self.U0[0], self.length * sizeof(double))
        return False

    def compute_coef(self, double tolerance):
        """Return the coefficients at this `tolerance`, or else those of the last successful proximal step."""
        cdef bint converged
        with nogil:
            converged = self.run_proximal_steps(tolerance)
        coef = np.asarray(self.coef.image if converged else self.coef.center)
        return coef.reshape(self.operator.size, -1)
