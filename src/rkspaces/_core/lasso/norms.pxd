"""The p-norm of a row and its proximal map. A row has `size` entries of `part_count` doubles: 1 real, 2 complex."""

from libc.math cimport hypot

cdef double compute_row_norm(const double* x, Py_ssize_t size, int part_count, double p) noexcept nogil

# Set out = argmin |out - x|^2 / 2 + threshold |out|_p, and return whether it is nonzero. `out` may alias `x`.
# `work` holds 4 * size doubles. If `out` is nonzero, `work` then starts with a (size) and v (size), where
# diag(a) + v v' is the Jacobian of the map on the moduli of the entries.
cdef bint apply_row_prox(
    const double* x, Py_ssize_t size, int part_count, double p, double threshold, double* out, double* work
) noexcept nogil

# Write the real Jacobian, of order size * part_count, of a map x -> out that preserves the phase of each entry.
cdef void compute_row_jacobian(
    const double* x, const double* out, const double* a, const double* v, Py_ssize_t size, int part_count,
    double* jacobian
) noexcept nogil


cdef inline double compute_modulus(const double* x, int part_count) noexcept nogil:
    return abs(x[0]) if part_count == 1 else hypot(x[0], x[1])


cdef inline double compute_dot_product(const double* a, const double* b, Py_ssize_t size) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(size):
        total += a[i] * b[i]
    return total
