# Gram tiles for compiled code. Points are rows of `formula.dimension` numbers in C order. Nothing here needs the
# GIL or starts a thread. A function that returns int gives 0, or -1 if it could not allocate its small workspace.
from rkspaces._core.tiles cimport Formula


cdef class Profile:
    cdef Formula formula  # valid while the object lives
    cdef const double[::1] weights, coef


# out[i * stride + j] = k(x_i, z_j)
cdef int fill_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, double* out, Py_ssize_t stride
) noexcept nogil

# out (n x columns) = k(X, Z) V, for V of m x columns, without storing k(X, Z)
cdef int multiply_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* V,
    Py_ssize_t columns, double* out,
) noexcept nogil

# The same with k times each product of `difference_count` (0 to 2) entries of x - z, side by side in `out`
cdef int multiply_tile_by_differences(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* V,
    Py_ssize_t columns, double* out, int difference_count,
) noexcept nogil

# x = exp(x), vectorized; 0 where that is below 1e-290
cdef void exponentiate(double* x, Py_ssize_t count) noexcept nogil
