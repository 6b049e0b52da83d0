# Factors of a square matrix A that gains and loses rows and columns, for other Cython modules.
#
# Every array is the caller's, in C order with `stride` numbers from one row to the next, so it can grow in place
# up to `stride` rows. `size` is the order of A before the call. Nothing here allocates or needs the GIL.

ctypedef fused number:
    double
    double complex


# A = L L* is Hermitian and positive definite. Only the lower triangle of L is read or written.

# Rows size:size + count of L hold the new rows of A up to the diagonal, and become those of L; the others stay as
# they are. Returns -1, or the first new row (from 0) whose pivot, the Schur complement of the rows before it, is at
# most `tol` times its entry of A. With `strict`, a pivot is also refused if rounding alone could have made it.
# `work` holds size + 2 count numbers. O(count (size + count)^2).
cdef int cholesky_append(
    number* L, int stride, int size, int count, double tol, bint strict, number* work
) noexcept nogil

# Delete row and column `index` of A. `work` holds 2 size numbers. O(size (size - index)).
cdef void cholesky_remove(number* L, int stride, int size, int index, number* work) noexcept nogil

# B = A^-1 B, for B of size x columns without padding.
cdef void cholesky_solve(const number* L, int stride, int size, number* B, int columns) noexcept nogil

# out = A^-1, size x size without padding.
cdef void cholesky_inverse(const number* L, int stride, int size, number* out) noexcept nogil

# log det A
cdef double cholesky_logdet(const number* L, int stride, int size) noexcept nogil


# U A = R for any A, with U unitary and R upper triangular with zeros below. det A = prod(diag R) / det U.

# Add a row and a column, keeping det U. `column` has size numbers, and `row` size + 1 with the corner last. O(size^2).
cdef void qr_append(number* U, number* R, int stride, int size, const number* column, const number* row) noexcept nogil

# Delete row and column `index` of A, and return the old det U divided by the new. O(size^2).
cdef number qr_remove(number* U, number* R, int stride, int size, int index) noexcept nogil

# out = A^-1 B, both size x columns without padding.
cdef void qr_solve(
    const number* U, const number* R, int stride, int size, const number* B, int columns, number* out
) noexcept nogil
