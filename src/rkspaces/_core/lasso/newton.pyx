"""Row-scale Newton for the group lasso with p = 2.

threshold |c| is the minimum of |c|^2 / (2 eta) + threshold^2 eta / 2 over eta >= 0. Eliminating the coefficients
leaves a smooth convex function F of one scale per row, whose gradient is (threshold^2 - |g_j|^2) / 2. Each Newton
step on F is a nonnegative quadratic program, which is solved by block principal pivoting.
"""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy

from .norms cimport compute_dot_product

cdef enum:
    MAX_NEWTON_STEPS = 100
    MAX_PIVOTS = 30
    MAX_UNRESTRICTED_PIVOTS = 8  # after these, variables only leave the face, which prevents cycling
    MAX_ACTIVE_SET_STEPS = 200
    MAX_LINE_SEARCH_TRIALS = 14
    HALVING_TRIALS = 3  # after these, the line search shortens the step by growing powers of 2
    EXACT_QP_STALL_COUNT = 2  # after this many stalled steps, quadratic programs are solved exactly
    MAX_STALLED_STEPS = 15
    # Below `noise_floor`, a lack of progress is probably due to rounding, so the limits are lower.
    NOISY_MAX_STALLED_STEPS = 3
    NOISY_MAX_LINE_SEARCH_TRIALS = 4
    DAMPING_COUNT = 6

cdef double[DAMPING_COUNT] DAMPINGS = [1e-12, 1e-8, 1e-5, 1e-2, 1, 1e2]  # relative to the Hessian's diagonal
cdef const double ARMIJO_FRACTION = 1e-4
cdef const double PROGRESS_RATIO = 0.9  # a step stalls unless it lowers the best violation by this factor
# The last Hessian is reused while the violation is below the first value and falls by the second factor in a step.
cdef const double REUSE_MAX_VIOLATION = 0.1
cdef const double REUSE_MAX_RATIO = 0.2
cdef const double DEFAULT_NOISE_FLOOR = 1e-5


cdef int check_interrupt() except -1 nogil:
    """Raise KeyboardInterrupt if a SIGINT is pending."""
    with gil:
        return PyErr_CheckSignals()


cdef class ScaleProblem:
    """The interface between the iteration and a loss. The methods are documented in newton.pxd."""

    cdef int evaluate_gradient(self, const double* eta, double* G) except -1 nogil:
        return 1

    cdef int prepare_hessian(self, const double* eta, const double* G) except -1 nogil:
        return 0

    cdef int solve_face(
        self, const char* free_mask, const double* rhs, double damping, double* step, double* residual
    ) except -1 nogil:
        return 1


@cython.final
cdef class ScaleIteration:
    """The state of one minimization: the scales `eta`, and the negative gradient `G` and its squared row norms."""

    cdef ScaleProblem problem
    cdef Py_ssize_t size, length
    cdef double threshold
    cdef bint exact_qp
    cdef double[::1] eta, trial_eta, squared_norms, rhs, step, residual, feasible_step
    cdef double[:, ::1] G, trial_G
    cdef char[::1] free_mask

    def __init__(self, ScaleProblem problem, double[::1] eta, double threshold):
        self.problem = problem
        self.size = problem.size
        self.length = problem.length
        self.eta = eta
        self.threshold = threshold
        self.exact_qp = problem.keeps_hessian
        self.trial_eta, self.squared_norms, self.rhs = np.empty((3, self.size))
        self.step, self.residual, self.feasible_step = np.empty((3, self.size))
        self.G, self.trial_G = np.zeros((2, self.size, self.length))
        self.free_mask = np.empty(self.size, np.int8)

    cdef double compute_violation(self) noexcept nogil:
        """Update `squared_norms`, and return the relative violation of the optimality conditions (inf on overflow)."""
        cdef double max_violation = 0, excess
        cdef Py_ssize_t j
        for j in range(self.size):
            self.squared_norms[j] = compute_dot_product(&self.G[j, 0], &self.G[j, 0], self.length)
            excess = sqrt(self.squared_norms[j]) / self.threshold - 1
            if not excess < INFINITY:
                return INFINITY
            max_violation = max(max_violation, fabs(excess) if self.eta[j] > 0 else excess)
        return max_violation

    cdef double compute_directional_derivative(self) noexcept nogil:
        """Return the derivative of F along `step`."""
        cdef double total = 0
        cdef Py_ssize_t j
        for j in range(self.size):
            total += self.step[j] * (self.threshold * self.threshold - self.squared_norms[j])
        return total / 2

    cdef int solve_face(self, double damping) except -1 nogil:
        """Compute the Newton `step` that sets the scales outside `free_mask` to zero. Return 1 on failure."""
        cdef Py_ssize_t j
        for j in range(self.size):
            self.step[j] = -self.eta[j]
        return self.problem.solve_face(&self.free_mask[0], &self.rhs[0], damping, &self.step[0], &self.residual[0])

    cdef int solve_quadratic_program(self, double damping) except -1 nogil:
        """Minimize step' H step / 2 - rhs' step subject to eta + step >= 0. Return whether that succeeded."""
        cdef Py_ssize_t j, pivot, infeasible_count
        cdef bint is_infeasible
        for j in range(self.size):
            self.free_mask[j] = self.eta[j] > 0 or self.rhs[j] > 0
        for pivot in range(MAX_PIVOTS):
            if self.solve_face(damping):
                return False
            infeasible_count = 0
            for j in range(self.size):
                if self.free_mask[j]:
                    is_infeasible = self.eta[j] + self.step[j] < 0
                else:
                    is_infeasible = self.residual[j] > 0 and pivot < MAX_UNRESTRICTED_PIVOTS
                if is_infeasible:
                    self.free_mask[j] = not self.free_mask[j]
                    infeasible_count += 1
            if not infeasible_count:
                if self.exact_qp:
                    self.run_active_set_method(damping)
                return True
        return False

    cdef int run_active_set_method(self, double damping) except -1 nogil:
        """Finish a quadratic program after restricted pivots, by feasible steps, which cannot cycle."""
        cdef Py_ssize_t j, _, added_count
        cdef bint is_face_optimal = True
        memcpy(&self.feasible_step[0], &self.step[0], self.size * sizeof(double))
        for _ in range(MAX_ACTIVE_SET_STEPS):
            if is_face_optimal:
                added_count = 0
                for j in range(self.size):
                    if not self.free_mask[j] and self.residual[j] > 0:
                        self.free_mask[j] = True
                        added_count += 1
                if not added_count:
                    break
            if self.solve_face(damping):
                break
            is_face_optimal = self.take_feasible_step()
        memcpy(&self.step[0], &self.feasible_step[0], self.size * sizeof(double))
        return 0

    cdef bint take_feasible_step(self) noexcept nogil:
        """Move `feasible_step` toward `step` until a scale is zero and leaves the face. Return whether none did."""
        cdef double fraction = 1, value
        cdef double* max_fractions = &self.trial_eta[0]
        cdef Py_ssize_t j
        for j in range(self.size):
            max_fractions[j] = INFINITY
            if self.eta[j] + self.step[j] < 0:
                max_fractions[j] = (self.eta[j] + self.feasible_step[j]) / (self.feasible_step[j] - self.step[j])
                fraction = min(fraction, max_fractions[j])
        for j in range(self.size):
            value = self.feasible_step[j] + fraction * (self.step[j] - self.feasible_step[j])
            self.feasible_step[j] = max(value, -self.eta[j])
            if max_fractions[j] <= fraction:
                self.free_mask[j] = False
                self.feasible_step[j] = -self.eta[j]
        return fraction == 1

    cdef int find_descent_step(self, bint use_reciprocal, double damping) except -1 nogil:
        """Compute `step`, and return whether it is a descent direction.

        With `use_reciprocal`, it is the Newton step for 1 / |g_j| = 1 / threshold, which converges from farther away.
        """
        cdef Py_ssize_t j
        for j in range(self.size):
            if use_reciprocal:
                self.rhs[j] = self.squared_norms[j] * (sqrt(self.squared_norms[j]) / self.threshold - 1)
            else:
                self.rhs[j] = (self.squared_norms[j] - self.threshold * self.threshold) / 2
        return self.solve_quadratic_program(damping) and self.compute_directional_derivative() < 0

    cdef double compute_mean_derivative(self) noexcept nogil:
        """Return (F(trial_eta) - F(eta)) / step length, as sum(step (threshold^2 - g.g')) / 2, which cannot cancel."""
        cdef double total = 0, inner_product
        cdef Py_ssize_t j
        for j in range(self.size):
            inner_product = compute_dot_product(&self.G[j, 0], &self.trial_G[j, 0], self.length)
            total += self.step[j] * (self.threshold * self.threshold - inner_product) / 2
        return total

    cdef int run_line_search(self, int max_trials) except -1 nogil:
        """Backtrack along `step` until the Armijo condition holds. Return whether `eta` was updated."""
        cdef double step_length = 1
        cdef double max_derivative = ARMIJO_FRACTION * self.compute_directional_derivative()
        cdef Py_ssize_t j, trial
        for trial in range(max_trials):
            for j in range(self.size):
                self.trial_eta[j] = self.eta[j] + step_length * self.step[j]
            if not self.problem.evaluate_gradient(&self.trial_eta[0], &self.trial_G[0, 0]):
                if -INFINITY < self.compute_mean_derivative() <= max_derivative:
                    memcpy(&self.eta[0], &self.trial_eta[0], self.size * sizeof(double))
                    memcpy(&self.G[0, 0], &self.trial_G[0, 0], self.size * self.length * sizeof(double))
                    return True
            step_length /= 2 if trial < HALVING_TRIALS else 1 << (trial - 1)
        self.problem.evaluate_gradient(&self.eta[0], &self.G[0, 0])
        return False

    cdef int take_newton_step(self, bint reuse_hessian, int max_trials) except -1 nogil:
        """Take one Newton step, with the least damping that gives descent. Return whether `eta` was updated.

        With `reuse_hessian`, first try a full step with the last Hessian, which costs a third as much.
        """
        cdef int i
        if reuse_hessian and self.find_descent_step(True, DAMPINGS[0]) and self.run_line_search(1):
            return True
        self.problem.prepare_hessian(&self.eta[0], &self.G[0, 0])
        for i in range(DAMPING_COUNT):
            if self.find_descent_step(True, DAMPINGS[i]) or self.find_descent_step(False, DAMPINGS[i]):
                return self.run_line_search(max_trials)
        return False

    cdef int run_newton_steps(self, double tolerance, double noise_floor) except -1 nogil:
        """Return whether the violation fell below `tolerance` before rounding errors stopped the progress."""
        cdef double violation, min_violation = INFINITY, previous_violation = 0
        cdef bint is_converging_fast, is_noisy
        cdef int stall_count = 0, max_trials, _
        if self.problem.evaluate_gradient(&self.eta[0], &self.G[0, 0]):
            return False
        for _ in range(MAX_NEWTON_STEPS):
            violation = self.compute_violation()
            if violation < tolerance or violation == INFINITY:
                return violation < tolerance
            stall_count = 0 if violation < PROGRESS_RATIO * min_violation else stall_count + 1
            is_converging_fast = violation < REUSE_MAX_RATIO * previous_violation and violation < REUSE_MAX_VIOLATION
            min_violation = min(min_violation, violation)
            previous_violation = violation
            self.exact_qp |= stall_count >= EXACT_QP_STALL_COUNT
            if stall_count > (NOISY_MAX_STALLED_STEPS if min_violation < noise_floor else MAX_STALLED_STEPS):
                break
            is_noisy = violation < noise_floor
            max_trials = NOISY_MAX_LINE_SEARCH_TRIALS if is_noisy else MAX_LINE_SEARCH_TRIALS
            if not self.take_newton_step(self.problem.keeps_hessian and is_converging_fast, max_trials):
                if self.exact_qp or is_noisy:
                    break
                self.exact_qp = True
        return False


def optimize_scales(
    ScaleProblem problem, double[::1] eta, double threshold, double tolerance, double noise_floor=DEFAULT_NOISE_FLOOR
):
    """Optimize the scales `eta` in place, and leave `problem` evaluated there. Return G and whether it converged.

    The coefficients are diag(eta) G. G is zero if `problem` could not be evaluated at the initial `eta`. Once the
    violation is below `noise_floor`, a lack of progress is attributed to rounding and ends the iteration sooner.
    """
    cdef ScaleIteration iteration = ScaleIteration(problem, eta, threshold)
    cdef int converged = True
    if problem.size:
        with nogil:
            converged = iteration.run_newton_steps(tolerance, noise_floor)
    return np.asarray(iteration.G), bool(converged)
