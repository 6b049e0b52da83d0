# Dense linear algebra. Matrices are in column-major order, and symmetric ones store their lower triangle.

cdef const double INTERRUPTIBLE_FLOPS = 1e7  # a few milliseconds, beside which acquiring the GIL is negligible


cdef inline int check_interrupt_after(double flop_count) except -1 nogil:
    """Check for an interrupt if the preceding operation, of cost `flop_count`, was expensive."""
    return check_interrupt() if flop_count > INTERRUPTIBLE_FLOPS else 0


cdef int factorize_cholesky(double* matrix, int order, int stride) except -1 nogil:
    """Overwrite `matrix` with its Cholesky factor. Return 1 on failure."""
    cdef int info = 0
    if order:
        dpotrf("L", &order, matrix, &stride, &info)
    check_interrupt_after(<double>order * order * order)
    return info != 0


cdef void solve_cholesky(double* factor, int order, double* rhs) noexcept nogil:
    """Overwrite `rhs` with the solution for the matrix with this Cholesky `factor`."""
    if order:
        dtrsv("L", "N", "N", &order, factor, &order, rhs, &UNIT_STRIDE)
        dtrsv("L", "T", "N", &order, factor, &order, rhs, &UNIT_STRIDE)


cdef void invert_cholesky(const double* factor, int order, double* inverse) noexcept nogil:
    """Write the `inverse` of the matrix with this Cholesky `factor`."""
    cdef int info = 0
    memcpy(inverse, factor, <Py_ssize_t>order * order * sizeof(double))
    dpotri("L", &order, inverse, &order, &info)


cdef void invert_small_matrix(double* matrix, int order) noexcept nogil:
    """Invert a positive definite `matrix`, with both triangles stored, in place by Gauss-Jordan elimination."""
    cdef int i, j, k
    cdef double multiplier
    for k in range(order):
        multiplier = 1 / matrix[k * order + k]
        matrix[k * order + k] = 1
        for j in range(order):
            matrix[k * order + j] *= multiplier
        for i in range(order):
            if i != k:
                multiplier = matrix[i * order + k]
                matrix[i * order + k] = 0
                for j in range(order):
                    matrix[i * order + j] -= multiplier * matrix[k * order + j]
