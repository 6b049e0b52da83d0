"""Numerically stable Schur updates of Cholesky and QR factorizations. schur.pxd has the contracts."""
from libc.float cimport DBL_EPSILON
from libc.math cimport log, sqrt
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memmove, memset

include "routines.pxi"

cdef enum:
    INTERLEAVED_ROW_COUNT = 8  # the rotations of one row depend on each other, so several rows are interleaved
    MAX_TRSV_COUNT = 3  # up to this number of right-hand sides, one trsv for each is faster than trsm
    MIRROR_BLOCK_SIZE = 32  # rows that are transposed together, so that they stay in the cache
    PIVOT_ERROR_FACTOR = 16  # safety factor on the first-order estimate of a pivot's rounding error

cdef double PIVOT_CHECK_RTOL = 1e-7  # a relative pivot below this value is compared with its rounding error


cdef double estimate_pivot_error(const number* L, int stride, int row, number* work) noexcept nogil:
    """Estimate the rounding error of the pivot of `row`, from its regression coefficients on the earlier rows."""
    cdef double total = compute_squared_norm(get_row(L, stride, row), row + 1)
    cdef int j
    memcpy(work, get_row(L, stride, row), row * sizeof(number))
    trsv("U", "N", row, L, stride, work, 1)
    for j in range(row):
        total += compute_modulus(work[j]) ** 2 * compute_squared_norm(get_row(L, stride, j), j + 1)
    return PIVOT_ERROR_FACTOR * DBL_EPSILON * total


cdef int cholesky_append(
    number* L, int stride, int size, int count, double tol, bint strict, number* work
) noexcept nogil:
    cdef number* rows = get_row(L, stride, size)
    cdef double pivot, entry
    cdef int failed = 0
    cdef int i
    for i in range(count):
        work[i] = get_row(rows, stride, i)[size + i]
    if count > MAX_TRSV_COUNT:
        trsm("L", "U", "C", size, count, L, stride, rows, stride)
    else:
        for i in range(count):
            trsv("U", "C", size, L, stride, get_row(rows, stride, i), 1)
    if count == 1:
        rows[size] = sqrt(get_real_part(rows[size]) - compute_squared_norm(rows, size))
    else:
        failed = factorize_complement(rows, stride, size, count)
    for i in range(failed - 1 if failed else count):
        pivot = get_real_part(get_row(rows, stride, i)[size + i]) ** 2
        entry = get_real_part(work[i])
        if not pivot > tol * entry:
            return i
        if strict and pivot < PIVOT_CHECK_RTOL * entry:
            if pivot <= estimate_pivot_error(L, stride, size + i, work + count):
                return i
    return failed - 1


cdef inline number rotate_entry(number* entry, number pending, double c, number s) noexcept nogil:
    """Rotate `entry` against its row's element `pending` of the deleted column, and return the new element."""
    cdef number old = entry[1]
    entry[0] = c * old + conjugate(s) * pending
    return c * pending - s * old


cdef void cholesky_remove(number* L, int stride, int size, int index, number* work) noexcept nogil:
    """Shift the later rows up, and rotate the deleted column into their triangle."""
    cdef number* sines = work + size
    cdef number pending[INTERLEAVED_ROW_COUNT]
    cdef number* rows
    cdef number* row
    cdef double length
    cdef int first = index
    cdef int count, i, j
    while first < size - 1:
        rows, count = get_row(L, stride, first), min(<int>INTERLEAVED_ROW_COUNT, size - 1 - first)
        for i in range(count):
            row = get_row(rows, stride, i)
            memcpy(row, row + stride, (first + i + 1) * sizeof(number))
            pending[i] = row[index]
            work[first + i] = row[stride + first + i + 1]
        for j in range(index, first):
            for i in range(count):
                pending[i] = rotate_entry(get_row(rows, stride, i) + j, pending[i], get_real_part(work[j]), sines[j])
        for i in range(count):
            row = get_row(rows, stride, i)
            for j in range(first, first + i):
                pending[i] = rotate_entry(row + j, pending[i], get_real_part(work[j]), sines[j])
            length = hypot(get_real_part(work[first + i]), compute_modulus(pending[i]))
            row[first + i] = length
            work[first + i] = work[first + i] / length
            sines[first + i] = pending[i] / length
        first += count


cdef void cholesky_solve(const number* L, int stride, int size, number* B, int columns) noexcept nogil:
    cdef int j
    if number is double and columns <= MAX_TRSV_COUNT:
        for j in range(columns):
            trsv("U", "T", size, L, stride, B + j, columns)
            trsv("U", "N", size, L, stride, B + j, columns)
    elif columns:
        trsm("R", "U", "N", columns, size, L, stride, B, columns)
        trsm("R", "U", "C", columns, size, L, stride, B, columns)


cdef void cholesky_inverse(const number* L, int stride, int size, number* out) noexcept nogil:
    cdef int block, first, last, i, j
    if not size:
        return
    for i in range(size):
        memcpy(get_row(out, size, i), get_row(L, stride, i), (i + 1) * sizeof(number))
    potri(out, size)
    for block in range((size - 1) // MIRROR_BLOCK_SIZE + 1):
        first = block * MIRROR_BLOCK_SIZE
        last = min(first + MIRROR_BLOCK_SIZE, size)
        for j in range(last):
            for i in range(max(first, j + 1), last):
                get_row(out, size, j)[i] = conjugate(get_row(out, size, i)[j])


cdef double cholesky_logdet(const number* L, int stride, int size) noexcept nogil:
    cdef double total = 0
    cdef int i
    for i in range(size):
        total += 2 * log(get_real_part(get_row(L, stride, i)[i]))
    return total


cdef inline void rotate_rows(
    Rotation rotation, number* U, number* R, int stride, int upper, int lower, int size, int columns
) noexcept nogil:
    """Rotate two rows of U, and of R from the upper row's diagonal to its last column."""
    apply_rotation(rotation, get_row(U, stride, upper), get_row(U, stride, lower), size)
    apply_rotation(rotation, get_row(R, stride, upper) + upper, get_row(R, stride, lower) + upper, columns - upper)


cdef inline void eliminate_entry(
    number* U, number* R, int stride, int upper, int lower, int size, int columns
) noexcept nogil:
    """Clear the entry of the lower row of R that lies under the upper row's diagonal."""
    cdef Rotation rotation = compute_rotation(get_row(R, stride, upper)[upper], get_row(R, stride, lower)[upper])
    rotate_rows(rotation, U, R, stride, upper, lower, size, columns)
    get_row(R, stride, lower)[upper] = 0


cdef void qr_append(number* U, number* R, int stride, int size, const number* column, const number* row) noexcept nogil:
    cdef int j
    multiply_square(U, stride, size, column, 1, R + size, stride)
    memcpy(get_row(R, stride, size), row, (size + 1) * sizeof(number))
    memset(get_row(U, stride, size), 0, size * sizeof(number))
    for j in range(size + 1):
        get_row(U, stride, j)[size] = j == size
    for j in range(size):
        eliminate_entry(U, R, stride, j, size, size + 1, size + 1)


cdef number qr_remove(number* U, number* R, int stride, int size, int index) noexcept nogil:
    """Drop the column from R. Then rotate U's column into a unit vector, and drop that row from both."""
    cdef size_t tail_bytes = (size - 1 - index) * sizeof(number)
    cdef number phase
    cdef Rotation rotation
    cdef int j
    for j in range(size):
        memmove(get_row(R, stride, j) + index, get_row(R, stride, j) + index + 1, tail_bytes)
    for j in range(index, size - 1):
        eliminate_entry(U, R, stride, j, j + 1, size, size - 1)
    for j in range(size - 2, -1, -1):
        rotation = compute_rotation(get_row(U, stride, j)[index], get_row(U, stride, j + 1)[index])
        rotate_rows(rotation, U, R, stride, j, j + 1, size, size - 1)
    phase = -U[index] if index % 2 else U[index]
    for j in range(size - 1):
        memcpy(get_row(R, stride, j), get_row(R, stride, j + 1), (size - 1) * sizeof(number))
        memcpy(get_row(U, stride, j), get_row(U, stride, j + 1), index * sizeof(number))
        memcpy(get_row(U, stride, j) + index, get_row(U, stride, j + 1) + index + 1, tail_bytes)
    return phase


cdef void qr_solve(
    const number* U, const number* R, int stride, int size, const number* B, int columns, number* out
) noexcept nogil:
    if columns:
        multiply_square(U, stride, size, B, columns, out, columns)
    if columns == 1:
        trsv("L", "T", size, R, stride, out, 1)
    elif columns:
        trsm("R", "L", "N", columns, size, R, stride, out, columns)


cdef void* allocate_workspace(size_t size) except NULL:
    cdef void* memory = malloc(size + 1)
    if memory == NULL:
        raise MemoryError(f"cannot allocate {size} bytes for the workspace of a Schur update")
    return memory


def complete_cholesky(number[:, ::1] L, int size, double tol=4 * DBL_EPSILON, bint strict=False):
    """Apply `cholesky_append` to the rows from `size` on. Return -1, or the offset of the first dependent one."""
    cdef int count = L.shape[0] - size
    cdef int status
    cdef number* work = <number*>allocate_workspace((size + 2 * count) * sizeof(number))
    with nogil:
        status = cholesky_append(&L[0, 0], L.shape[1], size, count, tol, strict, work)
    free(work)
    return status


# The factors that the functions below take are the first rows of their arrays, and are not empty.

def shrink_cholesky(number[:, ::1] L, int index):
    cdef number* work = <number*>allocate_workspace(2 * L.shape[0] * sizeof(number))
    with nogil:
        cholesky_remove(&L[0, 0], L.shape[1], L.shape[0], index, work)
    free(work)


def solve_cholesky(number[:, ::1] L, number[:, ::1] B):
    with nogil:
        cholesky_solve(&L[0, 0], L.shape[1], L.shape[0], &B[0, 0], B.shape[1])


def invert_cholesky(number[:, ::1] L, number[:, ::1] out):
    with nogil:
        cholesky_inverse(&L[0, 0], L.shape[1], L.shape[0], &out[0, 0])


def compute_log_determinant(number[:, ::1] L):
    return cholesky_logdet(&L[0, 0], L.shape[1], L.shape[0])


def extend_qr(number[:, ::1] U, number[:, ::1] R, number[::1] column, number[::1] row):
    """Apply `qr_append`. The arrays include the new row, and `column` includes the corner."""
    with nogil:
        qr_append(&U[0, 0], &R[0, 0], U.shape[1], U.shape[0] - 1, &column[0], &row[0])


def shrink_qr(number[:, ::1] U, number[:, ::1] R, int index):
    cdef number phase
    with nogil:
        phase = qr_remove(&U[0, 0], &R[0, 0], U.shape[1], U.shape[0], index)
    return phase


def solve_qr(number[:, ::1] U, number[:, ::1] R, number[:, ::1] B, number[:, ::1] out):
    with nogil:
        qr_solve(&U[0, 0], &R[0, 0], U.shape[1], U.shape[0], &B[0, 0], B.shape[1], &out[0, 0])


def divide_by_triangle(number[:, ::1] R, number[:, ::1] B):
    """Overwrite B by B R^-1."""
    with nogil:
        if B.shape[0] == 1:
            trsv("L", "N", R.shape[0], &R[0, 0], R.shape[1], &B[0, 0], 1)
        else:
            trsm("L", "L", "N", R.shape[0], B.shape[0], &R[0, 0], R.shape[1], &B[0, 0], B.shape[1])
