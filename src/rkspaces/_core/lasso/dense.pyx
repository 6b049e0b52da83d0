"""Row-scale Newton on a dense reduced problem: a sum of independent real blocks that share one scale per row."""

import numpy as np

cimport cython
from libc.math cimport sqrt
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dgemm, dgemv, dnrm2, dsymv, dsyrk, dtrmm, dtrsm, dtrsv
from scipy.linalg.cython_lapack cimport dgemqrt, dgeqrt, dgesv, dlauum, dpotrf, dpotrs, dtrti2

from .newton cimport ScaleProblem, check_interrupt

from .newton import optimize_scales

include "blas_scalars.pxi"
include "dense_blocks.pxi"
include "dense_faces.pxi"

cdef enum:
    # A workspace is overallocated by this factor, up to a limit in doubles. Untouched pages are never mapped.
    WORKSPACE_GROWTH = 6
    MAX_WORKSPACE_SLACK = 1 << 24
    INTERRUPTIBLE_BLOCK_ORDER = 100  # above this order, each solve with a block checks for an interrupt

cdef enum:  # the status of a candidate
    ACTIVE  # its scale is positive
    NEAR_ACTIVE  # its scale is zero, and its score is above NEAR_ACTIVE_RATIO * threshold
    INACTIVE

cdef const double NEAR_ACTIVE_RATIO = 0.99


class Workspace:
    """Memory that successive problems reuse, since faulting in new pages costs as much as a factorization."""

    def __init__(self):
        self._buffer = np.empty(0)

    def allocate_buffers(self, sizes):
        """Return disjoint arrays of these `sizes`, which are valid until the next call."""
        total_size = sum(sizes)
        if total_size > len(self._buffer):
            self._buffer = np.empty(min(WORKSPACE_GROWTH * total_size, total_size + MAX_WORKSPACE_SLACK))
        stops = np.cumsum(sizes).tolist()
        return [self._buffer[stop - size : stop] for size, stop in zip(sizes, stops)]


cdef class DenseProblem(ScaleProblem):
    """A sum of `Block`s. Each row of `coef`, the solution evaluated last, concatenates the entries of the blocks.

    The Hessian omits the inactive candidates, so they cost little.
    """

    cdef Block first_block
    cdef FaceSolver face_solver
    cdef double threshold
    cdef int[::1] solve_order, hessian_order  # permutations of the candidates, sorted by status
    cdef char[::1] status, free_mask
    cdef double[::1] rhs, step, work, products
    cdef double[:, ::1] solution

    def __init__(self, list blocks, double threshold, workspace):
        cdef Block block, previous_block = None
        self.first_block = blocks[0]
        self.threshold = threshold
        self.keeps_hessian = True
        cdef Py_ssize_t order = self.first_block.order
        self.size = order // self.first_block.width
        self.length = 0
        buffer_sizes = [self.size * self.size] * 2 + [order * order] * len(blocks)
        hessian, factor, *matrices = workspace.allocate_buffers(buffer_sizes)
        for block, matrix in zip(blocks, matrices):
            block.offset = self.length
            block.matrix = matrix.reshape(order, order)
            self.length += block.width * block.rhs_count
            if previous_block is not None:
                previous_block.next_block = block
            previous_block = block
        self.face_solver = FaceSolver(self.size, hessian, factor)
        self.solution = np.zeros((self.size, self.length))
        self.solve_order, self.hessian_order = np.empty((2, self.size), np.intc)
        self.rhs, self.step, self.work = np.empty((3, self.size))
        self.status, self.free_mask = np.empty((2, self.size), np.int8)
        self.products = np.empty(PANEL_SIZE * order)

    @property
    def coef(self):
        return np.asarray(self.solution)

    cdef int collect_indices(self, int* indices, int count, char status) noexcept nogil:
        """Append the candidates with this `status` to the first `count` of `indices`. Return the new count."""
        cdef int j
        for j in range(self.size):
            if self.status[j] == status:
                indices[count] = j
                count += 1
        return count

    cdef int evaluate_gradient(self, const double* eta, double* G) except -1 nogil:
        cdef int j
        for j in range(self.size):
            self.status[j] = ACTIVE if eta[j] > 0 else INACTIVE
        cdef int active_count = self.collect_indices(&self.solve_order[0], 0, ACTIVE)
        self.collect_indices(&self.solve_order[0], active_count, INACTIVE)
        return self.solve_blocks(self.first_block, active_count, eta, G)

    cdef int solve_blocks(self, Block block, int active_count, const double* eta, double* G) except -1 nogil:
        """Solve `block` and its successors. Recursion replaces a loop, whose variable would need the GIL."""
        if block.order > INTERRUPTIBLE_BLOCK_ORDER:
            check_interrupt()
        block.permute_rows(&self.solve_order[0], active_count, active_count, eta)
        if block.solve_ridge():
            return 1
        block.scatter_solution(&self.solution[0, 0], G, self.length)
        if block.next_block is None:
            return 0
        return self.solve_blocks(block.next_block, active_count, eta, G)

    cdef int prepare_hessian(self, const double* eta, const double* G) except -1 nogil:
        cdef int j, length = self.length
        cdef double min_score = NEAR_ACTIVE_RATIO * self.threshold
        for j in range(self.size):
            if eta[j] > 0:
                self.status[j] = ACTIVE
            elif dnrm2(&length, <double*>G + j * length, &UNIT_STRIDE) > min_score:
                self.status[j] = NEAR_ACTIVE
            else:
                self.status[j] = INACTIVE
        cdef int active_count = self.collect_indices(&self.hessian_order[0], 0, ACTIVE)
        cdef int hessian_size = self.collect_indices(&self.hessian_order[0], active_count, NEAR_ACTIVE)
        self.collect_indices(&self.hessian_order[0], hessian_size, INACTIVE)
        self.face_solver.reset_hessian(hessian_size)
        return self.add_block_hessians(self.first_block, active_count, eta, G)

    cdef int add_block_hessians(
        self, Block block, int active_count, const double* eta, const double* G
    ) except -1 nogil:
        """For `block` and its successors, add the Hadamard product S * G G', summed over each pair of candidates."""
        cdef int panel, start, column_count, row_count, column, n = block.order
        block.permute_rows(&self.hessian_order[0], active_count, self.face_solver.size, eta)
        block.gather_gradient(G, self.length)
        block.compute_curvature()
        for panel in range((block.hessian_rows + PANEL_SIZE - 1) // PANEL_SIZE):
            start = panel * PANEL_SIZE
            row_count = block.hessian_rows - start
            column_count = min(PANEL_SIZE, row_count)
            dgemm("N", "T", &row_count, &column_count, &block.rhs_count, &ONE, &block.G[0, start], &n,
                  &block.G[0, start], &n, &ZERO, &self.products[start], &n)
            for column in range(start, start + column_count):
                add_hessian_column(&block.matrix[column, 0], &self.products[(column - start) * n], column,
                                   block.hessian_rows, block.width, self.face_solver.get_column(column // block.width))
        if block.next_block is None:
            return 0
        return self.add_block_hessians(block.next_block, active_count, eta, G)

    cdef int solve_face(
        self, const char* free_mask, const double* rhs, double damping, double* step, double* residual
    ) except -1 nogil:
        cdef int i, j, hessian_size = self.face_solver.size
        for i in range(hessian_size, self.size):
            residual[self.hessian_order[i]] = 0
        for i in range(hessian_size):
            j = self.hessian_order[i]
            # With zero curvature only the penalty depends on the scale, so the scale goes to zero.
            self.free_mask[i] = free_mask[j] and self.face_solver.get_column(i)[i] != 0
            self.rhs[i] = rhs[j]
            self.step[i] = 0 if self.free_mask[i] else step[j]
        self.face_solver.subtract_product(damping, &self.step[0], &self.rhs[0])
        if self.face_solver.solve_face(&self.free_mask[0], damping, &self.rhs[0], &self.work[0]):
            return 1
        for i in range(hessian_size):
            j = self.hessian_order[i]
            if self.free_mask[i]:
                step[j] = self.step[i] = self.rhs[i]
            self.rhs[i] = rhs[j]
        self.face_solver.subtract_product(damping, &self.step[0], &self.rhs[0])
        for i in range(hessian_size):
            residual[self.hessian_order[i]] = self.rhs[i]
        return 0


cdef inline void add_hessian_column(
    const double* curvature, const double* products, int column, int order, int width, double* hessian
) noexcept nogil:
    """Add one column of a block's lower triangle. Off-diagonal entries within one candidate count twice."""
    cdef int row, j, candidate = column // width
    if width == 1:
        for row in range(column, order):
            hessian[row] += curvature[row] * products[row]
        return
    for row in range(column, (candidate + 1) * width):
        hessian[candidate] += (1 if row == column else 2) * curvature[row] * products[row]
    for j in range(candidate + 1, order // width):
        for row in range(j * width, (j + 1) * width):
            hessian[j] += curvature[row] * products[row]


cdef int solve_group_lasso(
    const double* normal, const double* rhs, int size, int output_count, double threshold, double tolerance,
    double* coef
) except -1 nogil:
    if size <= 0 or output_count <= 0:
        return 0
    with gil:
        coef_array = np.asarray(<double[:size, :output_count]>coef)
        transposed_rhs = np.asarray(<double[:size, :output_count]><double*>rhs).T.copy()
        block = NormalBlock(<double[:size, :size]><double*>normal, transposed_rhs, 1, 1)
        problem = DenseProblem([block], threshold, Workspace())
        eta = np.linalg.norm(coef_array, axis=1) / threshold
        converged = optimize_scales(problem, eta, threshold, tolerance)[1]
        coef_array[:] = problem.coef
        return not converged
