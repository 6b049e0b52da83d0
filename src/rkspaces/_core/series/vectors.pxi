# Operations on vectors so short that the overhead of a BLAS call would dominate.


cdef inline void add_scaled_vector(
    double* target, const double* source, double factor, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[i] += factor * source[i]


cdef inline double compute_dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil:
    """Return a . b, with four accumulators to break the dependency between additions."""
    cdef double s0 = 0
    cdef double s1 = 0
    cdef double s2 = 0
    cdef double s3 = 0
    cdef Py_ssize_t i
    for i in range(count // 4):
        s0 += a[4 * i] * b[4 * i]
        s1 += a[4 * i + 1] * b[4 * i + 1]
        s2 += a[4 * i + 2] * b[4 * i + 2]
        s3 += a[4 * i + 3] * b[4 * i + 3]
    for i in range(count - count % 4, count):
        s0 += a[i] * b[i]
    return (s0 + s2) + (s1 + s3)
