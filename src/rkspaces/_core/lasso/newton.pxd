"""Row-scale Newton for the group lasso with p = 2, on any loss that implements `ScaleProblem`."""

cdef int check_interrupt() except -1 nogil


cdef class ScaleProblem:
    # The number of rows of coefficients, and the number of doubles in each row.
    cdef readonly Py_ssize_t size, length

    # Whether `solve_face` can still use the last Hessian after another `evaluate_gradient`. If so, steps reuse that
    # Hessian while they converge fast, and each quadratic program is solved exactly.
    cdef bint keeps_hessian

    # Write G (size x length, C order), the negative gradient of the loss at the minimizer C = diag(eta) G of
    # loss(C) + sum |c_j|^2 / (2 eta_j). Return 0, or 1 if a factorization failed.
    cdef int evaluate_gradient(self, const double* eta, double* G) except -1 nogil

    # Prepare the Hessian H at the point that was evaluated last.
    cdef int prepare_hessian(self, const double* eta, const double* G) except -1 nogil

    # Let H' = H + damping * (its diagonal, or an estimate of it). Given `step` outside `free_mask`, solve
    # H' step = rhs inside it, and write residual = rhs - H' step outside it. Return 0, or 1 if a factorization failed.
    cdef int solve_face(
        self, const char* free_mask, const double* rhs, double damping, double* step, double* residual
    ) except -1 nogil
