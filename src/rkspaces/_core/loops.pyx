"""The Gram loops. This source is compiled once for each instruction set, and `gram` selects one at import."""
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from rkspaces._core.tiles cimport Loops

include "prefetch.pxi"
include "elementary.pxi"
include "strips.pxi"

cdef enum:
    DEPTH = 2 * ROWS  # the number of centers that a product accumulates at once
    ALIGNMENT = 64  # bytes in a cache line
    PADDING = 8  # extra doubles in each allocation, so that it can be aligned


cdef inline double* align_pointer(void* memory) noexcept nogil:
    """Return the first cache line boundary in `memory`, which was allocated with PADDING."""
    return <double*>((<size_t>memory + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)


cdef int fill_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, double* out, Py_ssize_t stride
) noexcept nogil:
    """Write k(X, Z) to `out`, whose rows are `stride` entries apart."""
    cdef Py_ssize_t d = formula.dimension
    cdef Py_ssize_t block, first, count, padded, group, row_start, i
    cdef void* memory = malloc((PADDING + PANEL * (ROWS + d)) * sizeof(double))
    if memory == NULL:
        return -1
    cdef double* values = align_pointer(memory)
    cdef double* panel = values + ROWS * PANEL
    for block in range(count_blocks(m, PANEL)):
        first = block * PANEL
        count = min(PANEL, m - first)
        padded = pack_panel(Z + first * d, count, d, panel)
        for group in range(count_blocks(n, ROWS)):
            row_start = group * ROWS
            prefetch_rows(out + (row_start + ROWS) * stride + first, min(ROWS, n - row_start - ROWS), count, stride)
            evaluate_strip(formula, X + row_start * d, n - row_start, panel, padded, -1, values)
            for i in range(min(ROWS, n - row_start)):
                memcpy(out + (row_start + i) * stride + first, values + i * PANEL, count * sizeof(double))
    free(memory)
    return 0


cdef void accumulate_columns(
    const double* values, Py_ssize_t depth, Py_ssize_t padded, const double* V, Py_ssize_t columns, double* sums
) noexcept nogil:
    """Add sum_i V[i, t] values[i] to sums[t] for each column t, over `depth` <= DEPTH centers."""
    cdef double[DEPTH] c
    cdef Py_ssize_t t, i, j
    cdef double* total
    for t in range(columns):
        total = sums + t * PANEL
        if depth < DEPTH:
            for i in range(depth):
                c[0] = V[i * columns + t]
                for j in range(padded):
                    total[j] += c[0] * values[i * PANEL + j]
            continue
        for i in range(DEPTH):
            c[i] = V[i * columns + t]
        for j in range(padded):
            total[j] += (
                c[0] * values[j] + c[1] * values[PANEL + j] + c[2] * values[2 * PANEL + j]
                + c[3] * values[3 * PANEL + j] + c[4] * values[4 * PANEL + j] + c[5] * values[5 * PANEL + j]
                + c[6] * values[6 * PANEL + j] + c[7] * values[7 * PANEL + j]
            )


cdef void multiply_by_difference(
    const double* values, const double* centers, Py_ssize_t depth, const double* panel, Py_ssize_t padded,
    Py_ssize_t d, double* out,
) noexcept nogil:
    """Write values * (x - z) to `out`, for the input that `centers` and `panel` point to."""
    cdef Py_ssize_t i, chunk, first, j
    cdef double z
    for i in range(depth):
        z = centers[i * d]
        for chunk in range(padded // LANES):
            first = chunk * LANES
            for j in range(LANES):
                out[i * PANEL + first + j] = values[i * PANEL + first + j] * (panel[first * d + j] - z)


cdef double* accumulate_products(
    double* values, const double* centers, Py_ssize_t depth, const double* panel, Py_ssize_t padded, Py_ssize_t d,
    const double* V, Py_ssize_t columns, double* sums, int degree, Py_ssize_t first_input,
) noexcept nogil:
    """Accumulate the values times each monomial of this `degree` in x - z, and return the end of the written `sums`."""
    cdef double* scaled = values + DEPTH * PANEL
    cdef Py_ssize_t a
    if degree == 0:
        accumulate_columns(values, depth, padded, V, columns, sums)
        return sums + columns * PANEL
    for a in range(first_input, d):
        multiply_by_difference(values, centers + a, depth, panel + a * LANES, padded, d, scaled)
        sums = accumulate_products(scaled, centers, depth, panel, padded, d, V, columns, sums, degree - 1, a)
    return sums


cdef inline Py_ssize_t count_monomials(Py_ssize_t d, int degree) noexcept nogil:
    """Return the number of monomials in d inputs of a `degree` of 0, 1 or 2."""
    if degree == 0:
        return 1
    return d if degree == 1 else d * (d + 1) // 2


cdef int multiply_tile(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* V,
    Py_ssize_t columns, double* out, int degree,
) noexcept nogil:
    """Write k(X, Z) V to `out`. The vector lanes run across the evaluation points, so no sum crosses lanes."""
    cdef Py_ssize_t d = formula.dimension
    cdef Py_ssize_t width = columns * count_monomials(d, degree)
    cdef Py_ssize_t block, first, count, padded, group, row_start, depth, i, t
    cdef void* memory = malloc((PADDING + PANEL * (3 * DEPTH + d + width)) * sizeof(double))
    if memory == NULL:
        return -1
    cdef double* values = align_pointer(memory)
    cdef double* sums = values + 3 * DEPTH * PANEL
    cdef double* panel = sums + width * PANEL
    for block in range(count_blocks(n, PANEL)):
        first = block * PANEL
        count = min(PANEL, n - first)
        padded = pack_panel(X + first * d, count, d, panel)
        memset(sums, 0, width * PANEL * sizeof(double))
        for group in range(count_blocks(m, DEPTH)):
            row_start = group * DEPTH
            depth = min(DEPTH, m - row_start)
            for i in range(count_blocks(depth, ROWS)):
                evaluate_strip(
                    formula, Z + (row_start + i * ROWS) * d, depth - i * ROWS, panel, padded, 1,
                    values + i * ROWS * PANEL,
                )
            accumulate_products(
                values, Z + row_start * d, depth, panel, padded, d, V + row_start * columns, columns, sums, degree, 0
            )
        for i in range(count):
            for t in range(width):
                out[(first + i) * width + t] = sums[t * PANEL + i]
    free(memory)
    return 0


cdef inline void add_moments(
    const double* values, const double** x, const double* chunk, Py_ssize_t d, double* sums
) noexcept nogil:
    """Add the values times the squared differences between the ROWS points `x` and a `chunk` to `sums`, by input."""
    cdef Py_ssize_t a, j
    cdef double x0, x1, x2, x3, z
    for a in range(d):
        x0 = x[0][a]
        x1 = x[1][a]
        x2 = x[2][a]
        x3 = x[3][a]
        for j in range(LANES):
            z = chunk[a * LANES + j]
            sums[a * LANES + j] += (
                values[j] * compute_metric_term(x0, z, 1, SQUARED_DIFFERENCE)
                + values[PANEL + j] * compute_metric_term(x1, z, 1, SQUARED_DIFFERENCE)
                + values[2 * PANEL + j] * compute_metric_term(x2, z, 1, SQUARED_DIFFERENCE)
                + values[3 * PANEL + j] * compute_metric_term(x3, z, 1, SQUARED_DIFFERENCE)
            )


cdef int compute_moments(
    const Formula* formula, const double* X, Py_ssize_t n, const double* Z, Py_ssize_t m, const double* weights,
    Py_ssize_t stride, double* out,
) noexcept nogil:
    """Write sum_ij weights_ij k(x_i, z_j) (x_ia - z_ja)² to out[a] for each input a."""
    cdef Py_ssize_t d = formula.dimension
    cdef Py_ssize_t block, first, count, padded, group, row_start, valid_count, chunk, i, j
    cdef const double* x[ROWS]
    cdef void* memory = calloc(PADDING + PANEL * (ROWS + d) + LANES * d, sizeof(double))
    if memory == NULL:
        return -1
    cdef double* values = align_pointer(memory)
    cdef double* panel = values + ROWS * PANEL
    cdef double* sums = panel + d * PANEL
    for block in range(count_blocks(m, PANEL)):
        first = block * PANEL
        count = min(PANEL, m - first)
        padded = pack_panel(Z + first * d, count, d, panel)
        for group in range(count_blocks(n, ROWS)):
            row_start = group * ROWS
            evaluate_strip(formula, X + row_start * d, n - row_start, panel, padded, -1, values)
            for i in range(ROWS):
                x[i] = X + min(row_start + i, n - 1) * d
                valid_count = count if row_start + i < n else 0
                for j in range(valid_count):
                    values[i * PANEL + j] *= weights[(row_start + i) * stride + first + j]
                for j in range(valid_count, padded):
                    values[i * PANEL + j] = 0
            for chunk in range(padded // LANES):
                j = chunk * LANES
                add_moments(values + j, x, panel + j * d, d, sums)
    for i in range(d):
        out[i] = 0
        for j in range(LANES):
            out[i] += sums[i * LANES + j]
    free(memory)
    return 0


cdef void exponentiate(double* x, Py_ssize_t count) noexcept nogil:
    """Replace each entry of `x` by its exponential."""
    cdef Py_ssize_t j
    for j in range(count):
        x[j] = compute_exp(x[j])


cdef Loops table = Loops(fill_tile, multiply_tile, compute_moments, exponentiate)
loops = PyCapsule_New(&table, b"rkspaces.Loops", NULL)
