"""The group lasso on the knots of a first-order Markov kernel, in time linear in the number of knots."""

import numpy as np

from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport dgemm
from scipy.linalg.cython_lapack cimport dgetrf, dgetri, dposv

from ..lasso.newton cimport ScaleProblem, check_interrupt
from ..lasso.norms cimport apply_row_prox as apply_single_row_prox
from ..lasso.norms cimport compute_row_jacobian

cdef Py_ssize_t INTERRUPT_CHECK_INTERVAL = 64  # knots between checks for Ctrl-C, in the loops with costly steps

include "vectors.pxi"
include "saddle.pxi"
include "hessian.pxi"
include "blocks.pxi"


cdef class MarkovScaleProblem(ScaleProblem):
    """The row-scale Newton problem in which coefficient (j, t) enters `saddle` multiplied by `gains`[j, t].

    `knot_rhs` (s, 2, T) and `intercept_rhs` (T,) are the right-hand sides. `knot_solution` and `intercept` hold the
    solution of the last evaluation.
    """

    cdef Saddle saddle
    cdef Hessian hessian
    cdef const double[:, ::1] gains
    cdef const double[:, :, ::1] knot_rhs
    cdef const double[::1] intercept_rhs
    cdef readonly double[:, :, ::1] knot_solution
    cdef readonly double[::1] intercept
    cdef double[:, ::1] entries
    cdef double[::1] ridge, fixed_step, free_step
    cdef char[::1] free

    def __init__(self, Saddle saddle, gains, knot_rhs, intercept_rhs):
        self.saddle = saddle
        self.hessian = build_hessian(saddle)
        self.size = saddle.size
        self.length = saddle.output_count
        self.gains = gains
        self.knot_rhs = knot_rhs
        self.intercept_rhs = intercept_rhs
        self.knot_solution = np.empty(knot_rhs.shape)
        self.intercept = np.empty(self.length)
        self.entries = np.empty(gains.shape)
        self.ridge = np.empty(self.size)
        self.fixed_step = np.empty(self.size)
        self.free_step = np.empty(self.size)
        self.free = np.empty(self.size, np.int8)

    cdef int evaluate_gradient(self, const double* eta, double* G) except -1 nogil:
        cdef Py_ssize_t j, t
        cdef Py_ssize_t entry_count = self.size * self.length
        for j in range(self.size):
            for t in range(self.length):
                self.entries[j, t] = eta[j] * self.gains[j, t] * self.gains[j, t]
        self.saddle.factorize_system(&self.entries[0, 0])
        memcpy(&self.knot_solution[0, 0, 0], &self.knot_rhs[0, 0, 0], 2 * entry_count * sizeof(double))
        memcpy(&self.intercept[0], &self.intercept_rhs[0], self.length * sizeof(double))
        self.saddle.solve_system(&self.knot_solution[0, 0, 0], &self.intercept[0])
        for j in range(self.size):
            for t in range(self.length):
                G[j * self.length + t] = self.gains[j, t] * self.knot_solution[j, 0, t]
        return 0

    cdef int prepare_hessian(self, const double* eta, const double* G) except -1 nogil:
        cdef Py_ssize_t j, t
        for j in range(self.size):
            for t in range(self.length):
                self.entries[j, t] = self.gains[j, t] * G[j * self.length + t]
        return self.hessian.compute_generators(&self.entries[0, 0])

    cdef int solve_face(
        self, const char* free, const double* rhs, double damping, double* step, double* residual
    ) except -1 nogil:
        cdef Py_ssize_t j
        for j in range(self.size):
            # A row without curvature is governed by the penalty alone.
            self.free[j] = free[j] and self.hessian.diagonal[j] > 0
            self.ridge[j] = damping * self.hessian.diagonal[j]
            self.fixed_step[j] = 0 if self.free[j] else step[j]
            residual[j] = rhs[j] - self.ridge[j] * self.fixed_step[j]
        self.hessian.subtract_product(&self.fixed_step[0], residual)
        memcpy(&self.free_step[0], residual, self.size * sizeof(double))
        if self.hessian.solve_free(&self.free[0], &self.ridge[0], &self.free_step[0]):
            return 1
        self.hessian.subtract_product(&self.free_step[0], residual)
        for j in range(self.size):
            step[j] = self.fixed_step[j] + self.free_step[j]
        return 0


cdef class RankOneSaddle:
    """A `Saddle` whose variances at each knot are diag(a) + v v', by Woodbury's identity in O(s T^2)."""

    cdef Saddle saddle
    cdef Hessian hessian

    def __init__(self, Saddle saddle):
        self.saddle = saddle
        self.hessian = build_hessian(saddle)

    def factorize_diagonal(self, const double[:, ::1] a):
        """Factorize the system with the (s, T) variances `a` and without the rank-one terms."""
        with nogil:
            self.saddle.factorize_system(&a[0, 0])

    def solve_diagonal(self, double[:, :, ::1] rhs, double[::1] intercept):
        """Solve in place with the factorization from `factorize_diagonal`."""
        with nogil:
            self.saddle.solve_system(&rhs[0, 0, 0], &intercept[0])

    def solve_capacitance(self, const double[:, ::1] v, double[::1] x):
        """Overwrite `x` with (I + H)^-1 x, for the Hessian H along `v`, and return whether I + H was definite.

        Entries of `x` whose row of `v` is zero are set to zero.
        """
        cdef char[::1] free = np.asarray(v).any(axis=1).view(np.int8)
        cdef double[::1] ones = np.ones(len(x))
        cdef int status
        with nogil:
            self.hessian.compute_generators(&v[0, 0])
            status = self.hessian.solve_free(&free[0], &ones[0], &x[0])
        return not status


def apply_row_prox(const double[:, ::1] x, int part_count, double p, double threshold):
    """Return the proximal map of each row, and the vectors a and v of its Jacobian diag(a) + v v'."""
    cdef Py_ssize_t j
    cdef Py_ssize_t size = x.shape[1] // part_count
    cdef double[:, ::1] out = np.empty((x.shape[0], x.shape[1]))
    cdef double[:, ::1] a = np.zeros((len(x), size))
    cdef double[:, ::1] v = np.zeros_like(a)
    cdef double[::1] work = np.empty(4 * size)
    with nogil:
        for j in range(x.shape[0]):
            if apply_single_row_prox(&x[j, 0], size, part_count, p, threshold, &out[j, 0], &work[0]):
                memcpy(&a[j, 0], &work[0], size * sizeof(double))
                memcpy(&v[j, 0], &work[size], size * sizeof(double))
    return np.asarray(out), np.asarray(a), np.asarray(v)


def compute_row_jacobians(
    const double[:, ::1] x, const double[:, ::1] out, const double[:, ::1] a, const double[:, ::1] v
):
    """Return the dense Jacobian of each row from the argument `x` and the results of `apply_row_prox`."""
    cdef Py_ssize_t j
    cdef Py_ssize_t size = a.shape[1]
    cdef Py_ssize_t length = x.shape[1]
    cdef double[:, :, ::1] jacobians = np.zeros((len(x), length, length))
    with nogil:
        for j in range(x.shape[0]):
            if compute_dot(&out[j, 0], &out[j, 0], length):
                compute_row_jacobian(&x[j, 0], &out[j, 0], &a[j, 0], &v[j, 0], size, length // size,
                                     &jacobians[j, 0, 0])
    return np.asarray(jacobians)
