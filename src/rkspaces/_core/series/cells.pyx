"""Passes over the rows for a first-order Markov kernel: sigma(x) sigma(z) times the product of decays from x to z.

The decay from row i - 1 to row i is 1 - `complements`[i]. The s knots are the rows `edges`[1:-1], and cell c holds the
rows `edges`[c]:`edges`[c + 1]. Within a cell, the kernel column of every knot is a combination of two hat functions,
`hats`, which peak at the left and the right knot. The third basis function of a cell is the remainder of the constant,
1 - hats . `constant_values`. Arrays indexed by knot are padded with a row of zeros at each end. A `causal` kernel is 0
left of its center.
"""

import numpy as np

from libc.math cimport sqrt

include "vectors.pxi"

cdef double FLUSH_THRESHOLD = 1e-140  # products of smaller numbers would be subnormal, and slow


cdef struct CumulativeDecay:  # the product of the decays since a knot, and 1 minus that product
    double decay, complement


cdef inline void extend_decay(CumulativeDecay* path, double complement) noexcept nogil:
    cdef double decrease = complement * path.decay
    path.complement += decrease
    path.decay -= decrease


cdef inline double flush_to_zero(double value) noexcept nogil:
    return value if value > FLUSH_THRESHOLD else 0


def compute_hat_functions(
    const double[::1] complements, const double[::1] sigma, const Py_ssize_t[::1] edges, double[:, ::1] hats
):
    """Fill the (n, 2) `hats` with ratios of hyperbolic sines, and return 1 minus the decay across each cell."""
    cdef Py_ssize_t c, i
    cdef Py_ssize_t last_cell = edges.shape[0] - 2
    cdef double[::1] cell_complements = np.ones(last_cell + 1)
    cdef double normalization, scale
    cdef CumulativeDecay path
    with nogil:
        for c in range(last_cell + 1):
            path = CumulativeDecay(1, 0) if c else CumulativeDecay(0, 1)
            for i in range(edges[c], edges[c + 1]):
                hats[i, 0] = flush_to_zero(path.decay)
                hats[i, 1] = path.complement * (2 - path.complement)
                extend_decay(&path, complements[i + 1])
            cell_complements[c] = path.complement
            normalization = 1 / (path.complement * (2 - path.complement))
            path = CumulativeDecay(1, 0)
            for i in range(edges[c + 1] - 1, edges[c] - 1, -1):
                extend_decay(&path, complements[i + 1])
                scale = normalization if sigma is None else normalization * sigma[i]
                hats[i, 0] *= scale * (path.complement * (2 - path.complement))
                hats[i, 1] *= scale * flush_to_zero(path.decay)
    return np.asarray(cell_complements)


cdef inline void add_moments(
    double* sums, Py_ssize_t stride, double weight, double a, double b, double c
) noexcept nogil:
    sums[0] += weight * a * a
    sums[stride] += weight * a * b
    sums[2 * stride] += weight * b * b
    sums[3 * stride] += weight * a * c
    sums[4 * stride] += weight * b * c
    sums[5 * stride] += weight * c * c


def accumulate_cell_moments(
    const double[:, ::1] hats, const Py_ssize_t[::1] edges, const double[::1] constant_values,
    const double[:, ::1] weights, const double[:, ::1] weighted_Y,
):
    """Return, for each cell, the inner products of its basis functions with each other and with `weighted_Y`.

    The first array is (cells, 6, columns of `weights`), ordered 00, 01, 11, 02, 12, 22. The second is (cells, 3, T).
    """
    cdef Py_ssize_t c, i, t
    cdef Py_ssize_t cell_count = edges.shape[0] - 1
    cdef Py_ssize_t output_count = weighted_Y.shape[1]
    cdef Py_ssize_t weight_columns = 1 if weights is None else weights.shape[1]
    cdef double[:, :, ::1] moments = np.zeros((cell_count, 6, weight_columns))
    cdef double[:, :, ::1] rhs = np.zeros((cell_count, 3, output_count))
    cdef double left, right, remainder, weight
    cdef double sums[6]
    with nogil:
        for c in range(cell_count):
            sums[:] = [0, 0, 0, 0, 0, 0]
            for i in range(edges[c], edges[c + 1]):
                left = hats[i, 0]
                right = hats[i, 1]
                remainder = 1 - left * constant_values[c] - right * constant_values[c + 1]
                add_scaled_vector(&rhs[c, 0, 0], &weighted_Y[i, 0], left, output_count)
                add_scaled_vector(&rhs[c, 1, 0], &weighted_Y[i, 0], right, output_count)
                add_scaled_vector(&rhs[c, 2, 0], &weighted_Y[i, 0], remainder, output_count)
                if weight_columns == 1:
                    weight = 1 if weights is None else weights[i, 0]
                    add_moments(sums, 1, weight, left, right, remainder)
                else:
                    for t in range(weight_columns):
                        add_moments(&moments[c, 0, t], weight_columns, weights[i, t], left, right, remainder)
            if weight_columns == 1:
                for t in range(6):
                    moments[c, t, 0] = sums[t]
    return np.asarray(moments), np.asarray(rhs)


def compute_weighted_residual(
    const double[:, ::1] hats, const Py_ssize_t[::1] edges, const double[::1] constant_values,
    const double[:, ::1] weights, const double[:, ::1] Y, const double[:, ::1] values, const double[::1] intercept,
    double[:, ::1] out,
):
    """Set `out` to weights * residual, and return its inner products with Y and with the residual.

    The residual is Y - hats . `values` - remainder * `intercept`.
    """
    cdef Py_ssize_t c, i, t
    cdef Py_ssize_t output_count = Y.shape[1]
    cdef bint has_shared_weights = weights is None or weights.shape[1] == 1
    cdef double left, right, remainder, weight
    cdef double target_product = 0
    cdef double residual_product = 0
    cdef double[::1] residual = np.empty(output_count)
    with nogil:
        for c in range(edges.shape[0] - 1):
            for i in range(edges[c], edges[c + 1]):
                left = hats[i, 0]
                right = hats[i, 1]
                weight = 1 if weights is None else weights[i, 0]
                remainder = 1 - left * constant_values[c] - right * constant_values[c + 1]
                for t in range(output_count):
                    residual[t] = Y[i, t] - (left * values[c, t] + right * values[c + 1, t] + remainder * intercept[t])
                for t in range(output_count):
                    out[i, t] = residual[t] * (weight if has_shared_weights else weights[i, t])
                target_product += compute_dot(&out[i, 0], &Y[i, 0], output_count)
                residual_product += compute_dot(&out[i, 0], &residual[0], output_count)
    return target_product, residual_product


def apply_gram_adjoint(const double[::1] complements, const double[::1] sigma, bint causal, double[:, ::1] values):
    """Multiply `values` in place by the adjoint of the Gram matrix, and return the norm of each new row."""
    cdef Py_ssize_t i, t
    cdef Py_ssize_t n = values.shape[0]
    cdef Py_ssize_t output_count = values.shape[1]
    cdef double[::1] norms = np.empty(n)
    cdef double[::1] state = np.zeros(output_count)
    cdef double complement, innovation_variance, scale
    with nogil:
        if not causal:
            for i in range(n):
                complement = complements[i]
                scale = 1 if sigma is None else sigma[i]
                for t in range(output_count):
                    state[t] = (state[t] + scale * values[i, t]) - complement * state[t]
                    values[i, t] = state[t]
        for i in range(n - 1, -1, -1):
            complement = complements[i + 1]
            scale = 1 if sigma is None else sigma[i]
            innovation_variance = 1 if causal else complement * (2 - complement)
            for t in range(output_count):
                state[t] = (state[t] - complement * state[t]) + innovation_variance * values[i, t]
                values[i, t] = scale * state[t]
            norms[i] = sqrt(compute_dot(&values[i, 0], &values[i, 0], output_count))
    return np.asarray(norms)


def find_segment_maxima(const double[::1] scores, const Py_ssize_t[::1] boundaries, double threshold):
    """Return the index of the highest score between consecutive `boundaries`, where it exceeds `threshold`."""
    cdef Py_ssize_t c, i
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t[::1] indices = np.empty(boundaries.shape[0], np.intp)
    cdef double max_score
    with nogil:
        for c in range(boundaries.shape[0] - 1):
            max_score = threshold
            for i in range(boundaries[c], boundaries[c + 1]):
                if scores[i] > max_score:
                    max_score = scores[i]
                    indices[count] = i
            count += max_score > threshold
    return np.asarray(indices[:count])
