"""Memory-bound operations on large symmetric matrices."""

from scipy.linalg.cython_blas cimport dgemm

include "blas_scalars.pxi"

cdef enum:
    TILE_WIDTH = 128  # a tile of this many columns stays in the cache between its two products

ctypedef fused scalar:
    double
    double complex


def add_strip_product(const double[:, ::1] strip, const double[:, ::1] values, double[:, ::1] out):
    """Add to `out` the product of `values` with some rows of a symmetric matrix, and with their transpose.

    `strip` holds those rows up to the end of their diagonal block. Each tile is read once for both products.
    """
    cdef int row_count = strip.shape[0]
    cdef int stop = strip.shape[1]
    cdef int start = stop - row_count
    cdef int rhs_count = values.shape[1]
    cdef int tile, column, width
    with nogil:
        for tile in range((stop + TILE_WIDTH - 1) // TILE_WIDTH):
            column = tile * TILE_WIDTH
            width = min(TILE_WIDTH, stop - column)
            dgemm("N", "N", &rhs_count, &row_count, &width, &ONE, <double*>&values[column, 0], &rhs_count,
                  <double*>&strip[0, column], &stop, &ONE, &out[start, 0], &rhs_count)
            width = min(TILE_WIDTH, start - column)
            if width > 0:
                dgemm("N", "T", &rhs_count, &width, &row_count, &ONE, <double*>&values[start, 0], &rhs_count,
                      <double*>&strip[0, column], &stop, &ONE, &out[column, 0], &rhs_count)


def copy_submatrix(const scalar[:, ::1] matrix, const Py_ssize_t[::1] indices, scalar[:, ::1] out):
    """Set `out` to `matrix[indices][:, indices]`."""
    cdef Py_ssize_t i, j
    with nogil:
        for i in range(indices.shape[0]):
            for j in range(indices.shape[0]):
                out[i, j] = matrix[indices[i], indices[j]]
