"""Passes over a stored matrix for which BLAS has no fast routine. They are called through `products`."""

cdef enum:
    LANES = 32  # pairs that are processed together, which fills the vector registers

PAIRS = LANES


cdef inline void add_four_rows(
    const double* a, Py_ssize_t stride, Py_ssize_t row, const double* v, double* out
) noexcept nogil:
    """Add the products with four rows, up to column `row`, and with their mirror image."""
    cdef const double* a0 = a + row * stride
    cdef const double* a1 = a0 + stride
    cdef const double* a2 = a1 + stride
    cdef const double* a3 = a2 + stride
    cdef double v0 = v[row], v1 = v[row + 1], v2 = v[row + 2], v3 = v[row + 3]
    cdef double s0 = 0, s1 = 0, s2 = 0, s3 = 0
    cdef Py_ssize_t j
    for j in range(row):
        s0 += a0[j] * v[j]
        s1 += a1[j] * v[j]
        s2 += a2[j] * v[j]
        s3 += a3[j] * v[j]
        out[j] += a0[j] * v0 + a1[j] * v1 + a2[j] * v2 + a3[j] * v3
    out[row] += s0
    out[row + 1] += s1
    out[row + 2] += s2
    out[row + 3] += s3


cdef void add_row_tail(const double* a, Py_ssize_t row, Py_ssize_t start, const double* v, double* out) noexcept nogil:
    """Add the products with one row `a`, from column `start` up to the diagonal, and with its mirror image."""
    cdef double total = a[row] * v[row]
    cdef double row_value = v[row]
    cdef Py_ssize_t j
    for j in range(start, row):
        total += a[j] * v[j]
        out[j] += a[j] * row_value
    out[row] += total


def add_symmetric_product(
    const double[:, ::1] lower, Py_ssize_t first, Py_ssize_t last, const double[:, ::1] vectors, double[:, ::1] out
):
    """Add to `out` the terms of the symmetric product with `vectors` that use rows `first` to `last` of `lower`."""
    cdef Py_ssize_t n = lower.shape[0]
    cdef Py_ssize_t row = first
    cdef Py_ssize_t start, i, t
    with nogil:
        while row < last:
            start = row if row + 4 <= last else 0
            for t in range(vectors.shape[0] if start else 0):
                add_four_rows(&lower[0, 0], n, row, &vectors[t, 0], &out[t, 0])
            for i in range(row, min(row + 4, last)):
                for t in range(vectors.shape[0]):
                    add_row_tail(&lower[i, 0], i, start, &vectors[t, 0], &out[t, 0])
            row += 4


cdef void compute_bilinear_forms(
    const double* panel, Py_ssize_t n, const double* multipliers, const double* weights, double* out
) noexcept nogil:
    """Compute p' inv(L D L') q for the LANES pairs (p, q) in `panel`. L is bidiagonal, and `weights` is 1 / D."""
    cdef double[LANES] p, q, total
    cdef Py_ssize_t k, j
    for j in range(LANES):
        p[j] = q[j] = total[j] = 0
    for k in range(n):
        for j in range(LANES):
            p[j] = panel[2 * LANES * k + j] - multipliers[k] * p[j]
            q[j] = panel[2 * LANES * k + LANES + j] - multipliers[k] * q[j]
            total[j] += weights[k] * p[j] * q[j]
    for j in range(LANES):
        out[j] = total[j]


def compute_inverse_entries(
    const double[:, ::1] columns,
    const Py_ssize_t[:, ::1] indices,
    const double[:, ::1] multipliers,
    const double[:, ::1] weights,
    double[:, ::1] panel,
    double[:, :, ::1] out,
):
    """Compute entries of Q inv(L D L') Q' for several factorizations. The rows of `columns` are the columns of Q.

    A row of `indices` holds PAIRS row indices and then as many column indices. `panel` is an (n, 2 PAIRS) workspace,
    and `out` is (len(indices), factorization count, PAIRS).
    """
    cdef Py_ssize_t n = columns.shape[0]
    cdef Py_ssize_t batch, k, j, g
    with nogil:
        for batch in range(indices.shape[0]):
            for k in range(n):
                for j in range(2 * LANES):
                    panel[k, j] = columns[k, indices[batch, j]]
            for g in range(weights.shape[0]):
                compute_bilinear_forms(&panel[0, 0], n, &multipliers[g, 0], &weights[g, 0], &out[batch, g, 0])
