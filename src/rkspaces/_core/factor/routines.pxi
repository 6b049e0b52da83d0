# BLAS and LAPACK for either type. They see a matrix in C order as its transpose.
from libc.math cimport hypot
from scipy.linalg cimport cython_blas as blas
from scipy.linalg cimport cython_lapack as lapack


cdef inline number* get_row(const number* matrix, Py_ssize_t stride, Py_ssize_t row) noexcept nogil:
    return <number*>matrix + row * stride


cdef inline double get_real_part(number x) noexcept nogil:
    if number is double:
        return x
    else:
        return x.real


cdef inline number conjugate(number x) noexcept nogil:
    if number is double:
        return x
    else:
        return x.conjugate()


cdef inline double compute_modulus(number x) noexcept nogil:
    if number is double:
        return abs(x)
    else:
        return hypot(x.real, x.imag)


cdef inline double compute_squared_norm(const number* x, int count) noexcept nogil:
    cdef int one = 1
    count *= sizeof(number) // sizeof(double)
    return blas.ddot(&count, <double*>x, &one, <double*>x, &one)


cdef inline void trsv(char* uplo, char* trans, int n, const number* A, int lda, number* x, int step) noexcept nogil:
    if number is double:
        blas.dtrsv(uplo, trans, "N", &n, <double*>A, &lda, x, &step)
    else:
        blas.ztrsv(uplo, trans, "N", &n, <double complex*>A, &lda, x, &step)


cdef inline void trsm(
    char* side, char* uplo, char* trans, int m, int n, const number* A, int lda, number* B, int ldb
) noexcept nogil:
    cdef number one = 1
    if number is double:
        blas.dtrsm(side, uplo, trans, "N", &m, &n, &one, <double*>A, &lda, B, &ldb)
    else:
        blas.ztrsm(side, uplo, trans, "N", &m, &n, &one, <double complex*>A, &lda, B, &ldb)


cdef inline void multiply_square(
    const number* A, int stride, int size, const number* B, int columns, number* out, int step
) noexcept nogil:
    """Set out = A B in C order, for a square A. `step` is the row stride of `out`."""
    cdef number one = 1, zero = 0
    cdef number* a = <number*>A
    cdef number* b = <number*>B
    if number is double:
        if columns == 1:
            blas.dgemv("T", &size, &size, &one, a, &stride, b, &columns, &zero, out, &step)
        else:
            blas.dgemm("N", "N", &columns, &size, &size, &one, b, &columns, a, &stride, &zero, out, &step)
    elif columns == 1:
        blas.zgemv("T", &size, &size, &one, a, &stride, b, &columns, &zero, out, &step)
    else:
        blas.zgemm("N", "N", &columns, &size, &size, &one, b, &columns, a, &stride, &zero, out, &step)


cdef inline int factorize_complement(number* rows, int stride, int size, int count) noexcept nogil:
    """Factorize the Schur complement of the first `size` columns, and return LAPACK's status."""
    cdef double one = 1, minus_one = -1
    cdef int status = 0
    if number is double:
        blas.dsyrk("U", "T", &count, &size, &minus_one, rows, &stride, &one, rows + size, &stride)
        lapack.dpotrf("U", &count, rows + size, &stride, &status)
    else:
        blas.zherk("U", "C", &count, &size, &minus_one, rows, &stride, &one, rows + size, &stride)
        lapack.zpotrf("U", &count, rows + size, &stride, &status)
    return status


cdef inline void potri(number* L, int size) noexcept nogil:
    cdef int status
    if number is double:
        lapack.dpotri("U", &size, L, &size, &status)
    else:
        lapack.zpotri("U", &size, L, &size, &status)


cdef struct Rotation:  # (x, y) becomes (c x + s y, c y - conj(s) x)
    double c
    double complex s


cdef inline Rotation compute_rotation(number x, number y) noexcept nogil:
    """Return the Givens rotation that maps y to 0."""
    cdef Rotation rotation
    cdef number s, r
    if number is double:
        lapack.dlartg(&x, &y, &rotation.c, &s, &r)
    else:
        lapack.zlartg(&x, &y, &rotation.c, &s, &r)
    rotation.s = s
    return rotation


cdef inline void apply_rotation(Rotation rotation, number* x, number* y, int count) noexcept nogil:
    cdef int one = 1
    cdef double s = rotation.s.real
    if number is double:
        blas.drot(&count, x, &one, y, &one, &rotation.c, &s)
    else:
        lapack.zrot(&count, x, &one, y, &one, &rotation.c, &rotation.s)
