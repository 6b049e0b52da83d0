"""Block coordinate descent for the group lasso with any p, on normal matrices, with Anderson extrapolation."""

import numpy as np

from libc.math cimport INFINITY, log
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm, dgemv
from scipy.linalg.cython_lapack cimport dposv

from .newton cimport check_interrupt
from .norms cimport apply_row_prox, compute_row_norm

include "blas_scalars.pxi"

cdef enum:
    PANEL_SIZE = 16  # candidates whose gradients are computed by one matrix product
    CYCLE_LENGTH = 5  # epochs between two extrapolations
    CYCLES_PER_INTERRUPT_CHECK = 16
    LARGE_EPOCH_FLOPS = 1 << 20  # above this cost, each epoch checks for an interrupt

cdef const double ANDERSON_JITTER = 1e-12  # relative diagonal shift, since successive steps are nearly parallel


cdef class CoordinateDescent:
    """The minimization of sum(gain^2 x' N x / 2 - rhs' x) over the rows x of `X`, plus `threshold` times the norms.

    Each row of `X` and of `rhs` has `width` entries for each candidate. Block b consists of the rows from
    `block_starts[b]` to `block_starts[b + 1]`, with N = `normals[normal_indices[b]]` and gain = `gains[b]`.
    `lipschitz[j]` bounds the curvature of candidate j. If `part_count` is 2, the entries are complex pairs.
    `X` is updated in place, and `G` holds the negative gradient.
    """

    cdef const double[:, :, ::1] normals
    cdef const double[:, ::1] rhs
    cdef const double[::1] gains, lipschitz
    cdef const int[::1] block_starts, normal_indices
    cdef double[:, ::1] X, G, history
    cdef double[::1] row, work
    cdef int candidate_count, order, rhs_count, width, part_count, entry_count
    cdef double p, q, threshold

    def __init__(
        self, normals, normal_indices, block_starts, gains, rhs, lipschitz, X, int part_count, double p, double q,
        double threshold
    ):
        self.normals = normals
        self.normal_indices = normal_indices
        self.block_starts = block_starts
        self.gains = gains
        self.rhs = rhs
        self.lipschitz = lipschitz
        self.X = X
        self.part_count = part_count
        self.p = p
        self.q = q
        self.threshold = threshold
        self.candidate_count = len(lipschitz)
        self.rhs_count, self.order = X.shape
        self.width = self.order // self.candidate_count
        self.entry_count = self.rhs_count * self.width // part_count
        self.G = np.empty(X.shape)
        self.history = np.empty((CYCLE_LENGTH + 1, X.size))
        self.row = np.empty(self.rhs_count * self.width)
        self.work = np.empty(4 * self.rhs_count * self.width)

    cdef void compute_gradient(self, int start, int stop) noexcept nogil:
        """Write the negative gradient into the columns `start:stop` of `G`."""
        cdef int a, b, row_count, column_count = stop - start
        cdef double scale
        for a in range(self.rhs_count):
            memcpy(&self.G[a, start], &self.rhs[a, start], column_count * sizeof(double))
        for b in range(self.normal_indices.shape[0]):
            a = self.block_starts[b]
            row_count = self.block_starts[b + 1] - a
            scale = -self.gains[b] * self.gains[b]
            dgemm("T", "N", &column_count, &row_count, &self.order, &scale,
                  <double*>&self.normals[self.normal_indices[b], start, 0], &self.order, &self.X[a, 0], &self.order,
                  &ONE, &self.G[a, start], &self.order)

    cdef void compute_gradient_step(self, int j, double step) noexcept nogil:
        """Write the coefficients of candidate `j`, after a gradient step of length `step`, into `row`."""
        cdef int a, i, offset = j * self.width
        for a in range(self.rhs_count):
            for i in range(self.width):
                self.row[a * self.width + i] = self.X[a, offset + i] + step * self.G[a, offset + i]

    cdef void compute_proximal_step(self, int j) noexcept nogil:
        """Write the coefficients of candidate `j`, after a proximal gradient step, into `row`."""
        self.compute_gradient_step(j, 1 / self.lipschitz[j])
        apply_row_prox(&self.row[0], self.entry_count, self.part_count, self.p, self.threshold / self.lipschitz[j],
                       &self.row[0], &self.work[0])

    cdef void update_candidate(self, int j, int stop) noexcept nogil:
        """Set the coefficients of candidate `j` to `row`, and update the later columns of `G` up to `stop`."""
        cdef int a, b, i, column
        cdef double value, change
        cdef double* gradient
        cdef const double* normal_row
        for b in range(self.normal_indices.shape[0]):
            for a in range(self.block_starts[b], self.block_starts[b + 1]):
                for i in range(j * self.width, (j + 1) * self.width):
                    value = self.row[(a - j) * self.width + i]
                    change = value - self.X[a, i]
                    if change == 0:
                        continue
                    self.X[a, i] = value
                    change *= self.gains[b] * self.gains[b]
                    gradient = &self.G[a, 0]
                    normal_row = &self.normals[self.normal_indices[b], i, 0]
                    for column in range((j + 1) * self.width, stop):
                        gradient[column] -= change * normal_row[column]

    cdef void run_epoch(self) noexcept nogil:
        cdef int panel, j, start, stop
        for panel in range((self.candidate_count + PANEL_SIZE - 1) // PANEL_SIZE):
            start = panel * PANEL_SIZE
            stop = min(start + PANEL_SIZE, self.candidate_count)
            self.compute_gradient(start * self.width, stop * self.width)
            for j in range(start, stop):
                self.compute_proximal_step(j)
                self.update_candidate(j, stop * self.width)

    cdef double compute_objective(self) noexcept nogil:
        """Return the objective at `X`, and recompute all of `G`."""
        cdef double total = 0
        cdef int a, j
        self.compute_gradient(0, self.order)
        for a in range(self.rhs_count):
            for j in range(self.order):
                total -= self.X[a, j] * (self.rhs[a, j] + self.G[a, j]) / 2
        for j in range(self.candidate_count):
            self.compute_gradient_step(j, 0)
            total += self.threshold * compute_row_norm(&self.row[0], self.entry_count, self.part_count, self.p)
        return total

    cdef double compute_violation(self) noexcept nogil:
        """Return the largest violation of the optimality conditions, relative to `threshold`. `G` must be current."""
        cdef double max_violation = 0, step_norm
        cdef int a, i, j
        for j in range(self.candidate_count):
            self.compute_proximal_step(j)
            for a in range(self.rhs_count):
                for i in range(self.width):
                    self.row[a * self.width + i] -= self.X[a, j * self.width + i]
            step_norm = compute_row_norm(&self.row[0], self.entry_count, self.part_count, self.q)
            max_violation = max(max_violation, self.lipschitz[j] * step_norm)
        return max_violation / self.threshold

    cdef bint extrapolate_iterate(self) noexcept nogil:
        """Apply Anderson extrapolation to `X`, from the steps in `history`. Return whether that succeeded."""
        cdef double[CYCLE_LENGTH * CYCLE_LENGTH] gram
        cdef double[CYCLE_LENGTH] weights
        cdef double weight_sum = 0, cumulative_weight = 0, weight
        cdef int i, step_count = CYCLE_LENGTH, length = self.history.shape[1], info = 0, rhs_count = 1
        cdef double* steps = &self.history[0, 0]
        dgemm("T", "N", &step_count, &step_count, &length, &ONE, steps, &length, steps, &length, &ZERO, gram,
              &step_count)
        for i in range(CYCLE_LENGTH):
            weights[i] = 1
            gram[i * CYCLE_LENGTH + i] *= 1 + ANDERSON_JITTER
        dposv("L", &step_count, &rhs_count, gram, &step_count, weights, &step_count, &info)
        if info:
            return False
        for i in range(CYCLE_LENGTH):
            weight_sum += weights[i]
        for i in range(CYCLE_LENGTH):  # iterate i equals X minus the steps after step i
            weight = weights[i]
            weights[i] = cumulative_weight
            cumulative_weight += weight / weight_sum
        dgemv("N", &length, &step_count, &MINUS_ONE, steps, &length, weights, &UNIT_STRIDE, &ONE, &self.X[0, 0],
              &UNIT_STRIDE)
        return True

    cdef int run_cycle(self, double* violation) except -1 nogil:
        """Run `CYCLE_LENGTH` epochs, set `violation`, and extrapolate if that lowers the objective."""
        cdef Py_ssize_t i, length = self.history.shape[1]
        cdef double* X = &self.X[0, 0]
        cdef double* step
        cdef int epoch
        for epoch in range(CYCLE_LENGTH):
            step = &self.history[epoch, 0]
            memcpy(step, X, length * sizeof(double))
            self.run_epoch()
            for i in range(length):
                step[i] = X[i] - step[i]
            if length * self.order > LARGE_EPOCH_FLOPS:
                check_interrupt()
        cdef double objective = self.compute_objective()
        violation[0] = self.compute_violation()
        memcpy(&self.history[CYCLE_LENGTH, 0], X, length * sizeof(double))
        if not (self.extrapolate_iterate() and self.compute_objective() < objective):
            self.undo_extrapolation()
        return 0

    cdef void undo_extrapolation(self) noexcept nogil:
        memcpy(&self.X[0, 0], &self.history[CYCLE_LENGTH, 0], self.history.shape[1] * sizeof(double))

    def run_epochs(self, double tolerance, Py_ssize_t max_epochs, bint early_stopping):
        """Return whether the violation fell below `tolerance` within `max_epochs`.

        With `early_stopping`, stop once the current convergence rate would not reach `tolerance` in time.
        """
        cdef double violation = INFINITY, previous_violation, rate
        cdef Py_ssize_t cycle, max_cycles = max(max_epochs // CYCLE_LENGTH, 1)
        with nogil:
            for cycle in range(max_cycles):
                previous_violation = violation
                self.run_cycle(&violation)
                if violation < tolerance:
                    break
                if early_stopping and cycle:
                    rate = log(previous_violation / violation)
                    if log(violation / tolerance) > (max_cycles - cycle) * rate:
                        break
                if (cycle + 1) % CYCLES_PER_INTERRUPT_CHECK == 0:
                    check_interrupt()
            self.undo_extrapolation()  # an extrapolated iterate has no exact zeros
        return violation < tolerance
