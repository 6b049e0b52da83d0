"""Gram tiles and products with them, on the widest instruction set that the processor has."""
from cpython.pycapsule cimport PyCapsule_GetPointer

from rkspaces._core.tiles cimport TABLE_PIECES, TABLE_TERMS, Formula, Loops

from importlib import import_module

include "prefetch.pxi"

cdef extern from *:
    """
    #ifdef X86_VARIANTS
    #define cpu_has(feature) __builtin_cpu_supports(feature)
    #else
    #define cpu_has(feature) 0
    #endif
    """
    bint has_avx2 "(cpu_has(\"avx2\") && cpu_has(\"fma\"))"
    bint has_avx512 "(cpu_has(\"avx512f\") && cpu_has(\"avx512dq\"))"

# In the order of the enumerations in tiles.pxd.
METRICS = ("squared", "dot", "phase", "chord", "sinc", "bridge", "step")
SHAPES = ("identity", "gaussian", "damped", "compact", "polynomial", "table", "cosine", "sine")
TABLE_LAYOUT = (TABLE_PIECES, TABLE_TERMS)
VARIANTS = ("baseline",) + ("avx2",) * has_avx2 + ("avx512",) * (has_avx2 and has_avx512)

cdef enum:
    MIRROR_COLUMNS = 128  # the width of a block that is still in the cache when it is transposed

cdef const Loops* loops


def select_variant(variant):
    """Switch to the loops of one of `VARIANTS`; any other would crash on an illegal instruction."""
    global loops
    if variant not in VARIANTS:
        raise ValueError(f"variant is {variant!r}, but this processor supports {VARIANTS}")
    module = import_module(f"rkspaces._core.loops_{variant}")
    loops = <Loops*>PyCapsule_GetPointer(module.loops, b"rkspaces.Loops")


select_variant(VARIANTS[len(VARIANTS) - 1])


cdef int fill_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, double* out, Py_ssize_t stride
) noexcept nogil:
    return loops.fill_tile(formula, X, n, Z, m, out, stride)


cdef int multiply_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* V,
    Py_ssize_t columns, double* out,
) noexcept nogil:
    return loops.multiply_tile(formula, X, n, Z, m, V, columns, out, 0)


cdef int multiply_tile_by_differences(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* V,
    Py_ssize_t columns, double* out, int difference_count,
) noexcept nogil:
    return loops.multiply_tile(formula, X, n, Z, m, V, columns, out, difference_count)


cdef void exponentiate(double* x, Py_ssize_t count) noexcept nogil:
    loops.exponentiate(x, count)


cdef inline void transpose_2x2(const double* block, Py_ssize_t stride, double* out) noexcept nogil:
    """Transpose a 2 x 2 block. All loads precede the stores, so that the compiler can move pairs."""
    cdef double top_left = block[0]
    cdef double top_right = block[1]
    cdef double bottom_left = block[stride]
    cdef double bottom_right = block[stride + 1]
    out[0] = top_left
    out[1] = bottom_left
    out[stride] = top_right
    out[stride + 1] = bottom_right


cdef void transpose_block(
    const double* block, Py_ssize_t n, Py_ssize_t m, Py_ssize_t stride, double* out
) noexcept nogil:
    """Write the transpose of an n x m `block` to `out` in the same matrix, for m a multiple of 8."""
    cdef Py_ssize_t i, j, k
    for j in range(0, m, 8):
        prefetch_rows(out + (j + 8) * stride, min(8, m - j - 8), n, stride)
        for i in range(0, n - 1, 2):
            for k in range(4):
                transpose_2x2(block + i * stride + j + 2 * k, stride, out + (j + 2 * k) * stride + i)
        if n % 2:
            for k in range(j, j + 8):
                out[k * stride + n - 1] = block[(n - 1) * stride + k]


cdef int check_status(int status) except -1:
    """Raise a MemoryError if a loop returned a nonzero `status`."""
    if status:
        raise MemoryError("could not allocate the workspace of a Gram tile")
    return 0


cdef class Profile:
    """A scalar kernel in compiled form: a shape function of a metric of two points. tiles.pxd defines both.

    The methods take non-empty arrays whose rows are contiguous.
    """

    def __init__(
        self, metric, shape, dimension, *, weights=None, coef=None, scale=1.0, factor=1.0, at_zero=0.0, power=0, pole=0
    ):
        self.weights = weights
        self.coef = coef
        self.formula = Formula(
            METRICS.index(metric), SHAPES.index(shape), dimension, NULL, NULL, 0, scale, factor, at_zero, power, pole
        )
        if weights is not None:
            self.formula.weights = &self.weights[0]
        if coef is not None:
            self.formula.coef, self.formula.count = &self.coef[0], len(coef)

    def fill_tile(self, const double[:, ::1] X, const double[:, ::1] Z, double[:, :] out):
        """Write k(X, Z) to `out`."""
        cdef int status
        with nogil:
            status = fill_tile(
                &self.formula, &X[0, 0], X.shape[0], &Z[0, 0], Z.shape[0], &out[0, 0], out.strides[0] // 8
            )
        check_status(status)

    def fill_mirrored(self, const double[:, ::1] X, double[:, :] out, Py_ssize_t start, Py_ssize_t stop):
        """Write rows start:stop of a symmetric k(X, X) up to the diagonal, and their transpose, to `out`.

        `start` must be a multiple of 8.
        """
        cdef Py_ssize_t n = stop - start
        cdef Py_ssize_t stride = out.strides[0] // 8
        cdef Py_ssize_t block, first, count
        cdef int status
        with nogil:
            status = fill_tile(&self.formula, &X[start, 0], n, &X[start, 0], n, &out[start, start], stride)
            for block in range((start + MIRROR_COLUMNS - 1) // MIRROR_COLUMNS):
                first = block * MIRROR_COLUMNS
                count = min(MIRROR_COLUMNS, start - first)
                status |= fill_tile(&self.formula, &X[start, 0], n, &X[first, 0], count, &out[start, first], stride)
                transpose_block(&out[start, first], n, count, stride, &out[first, start])
        check_status(status)

    def multiply_tile(
        self, const double[:, ::1] X, const double[:, ::1] Z, const double[:, ::1] V, double[:, ::1] out,
        int degree=0,
    ):
        """Write k(X, Z) V to `out`.

        With u = x - z, `degree=1` writes the products (k u_a) V side by side, and `degree=2` (k u_a u_b) V for a <= b.
        """
        cdef int status
        with nogil:
            status = loops.multiply_tile(
                &self.formula, &X[0, 0], X.shape[0], &Z[0, 0], Z.shape[0], &V[0, 0], V.shape[1], &out[0, 0], degree
            )
        check_status(status)

    def compute_moments(
        self, const double[:, ::1] X, const double[:, ::1] Z, const double[:, :] weights, double[::1] out
    ):
        """Write sum_ij weights_ij k(x_i, z_j) (x_ia - z_ja)² to `out[a]` for each input a."""
        cdef int status
        with nogil:
            status = loops.compute_moments(
                &self.formula, &X[0, 0], X.shape[0], &Z[0, 0], Z.shape[0], &weights[0, 0], weights.strides[0] // 8,
                &out[0],
            )
        check_status(status)
