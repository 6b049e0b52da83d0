"""Products with Matern and Gaussian kernels in single precision, compiled once for each instruction set.

`designs.single_precision` bounds their rounding error from the order of the operations here, so a change to either
must be made in both.
"""

from libc.math cimport sqrtf
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

cdef enum:
    PANEL_SIZE = 256  # sources whose kernel values stay in the L1 cache
    LANE_COUNT = 16  # independent partial sums of a target
    STRIP_SIZE = 32  # targets whose terms a source sums in single precision
    MAX_COLUMN_COUNT = 16
    GAUSSIAN = -1  # in place of the degree of a Matern kernel's polynomial factor
    MANTISSA_BITS = 23

cdef const float MAX_EXPONENT = 40  # keeps the products with the values from becoming subnormal, which is slow
cdef const float LOG2_E = 1.4426950408889634
cdef const float LOG_2 = 0.6931471805599453
cdef const float ROOT_HALF = 0.7071067811865476


cdef inline float compute_decay(float exponent) noexcept nogil:
    """Return exp(-`exponent`) for an exponent in [0, MAX_EXPONENT], by a Taylor polynomial of degree 6."""
    cdef float binary_exponent = exponent * LOG2_E
    cdef int32_t bits, power = <int32_t>binary_exponent
    cdef float x = (<float>0.5 - (binary_exponent - <float>power)) * LOG_2
    cdef float value = <float>(ROOT_HALF / 120.0) + x * <float>(ROOT_HALF / 720.0)
    value = <float>(ROOT_HALF / 24.0) + x * value
    value = <float>(ROOT_HALF / 6.0) + x * value
    value = <float>(ROOT_HALF / 2.0) + x * value
    value = ROOT_HALF + x * value
    value = ROOT_HALF + x * value
    memcpy(&bits, &value, sizeof(float))
    bits -= power << MANTISSA_BITS
    memcpy(&value, &bits, sizeof(float))
    return value


cdef inline void compute_squared_distances(
    const float* target, const float* panel, Py_ssize_t dimension, float* out
) noexcept nogil:
    """Write the squared distances from `target` to a (dimension, PANEL_SIZE) `panel`. `dimension` is even."""
    cdef Py_ssize_t j, pair
    cdef float first = target[0], second = target[1], u, v
    for j in range(PANEL_SIZE):
        u = panel[j] - first
        v = panel[PANEL_SIZE + j] - second
        out[j] = u * u + v * v
    for pair in range(1, dimension // 2):
        panel += 2 * PANEL_SIZE
        first = target[2 * pair]
        second = target[2 * pair + 1]
        for j in range(PANEL_SIZE):
            u = panel[j] - first
            v = panel[PANEL_SIZE + j] - second
            out[j] = out[j] + u * u + v * v


cdef inline void apply_shape(int degree, float* row) noexcept nogil:
    """Replace each squared distance r^2 by exp(-r^2), or by exp(-r) times the Matern polynomial of this `degree`."""
    cdef Py_ssize_t j
    cdef float r
    cdef float linear = degree >= 1
    cdef float quadratic = (degree == 2) / 3.0
    if degree == GAUSSIAN:
        for j in range(PANEL_SIZE):
            row[j] = min(row[j], MAX_EXPONENT)
        for j in range(PANEL_SIZE):
            row[j] = compute_decay(row[j])
        return
    for j in range(PANEL_SIZE):
        row[j] = min(sqrtf(row[j]), MAX_EXPONENT)
    for j in range(PANEL_SIZE):
        r = row[j]
        row[j] = compute_decay(r) * (<float>1 + r * (linear + r * quadratic))


cdef inline double sum_products(const float* row, const float* values) noexcept nogil:
    """Return the inner product. Each term passes through at most 2 * LANE_COUNT single-precision additions."""
    cdef float[LANE_COUNT] sums
    cdef Py_ssize_t lane, step
    cdef float total
    for lane in range(LANE_COUNT):
        total = 0
        for step in range(PANEL_SIZE // LANE_COUNT):
            total += row[step * LANE_COUNT + lane] * values[step * LANE_COUNT + lane]
        sums[lane] = total
    for lane in range(LANE_COUNT // 2):
        sums[lane] += sums[LANE_COUNT // 2 + lane]
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


def add_product(
    int degree,
    const float[:, ::1] targets,
    const float[:, :, ::1] sources,
    const float[:, :, ::1] source_values,
    double[:, ::1] target_sums,
    const float[:, ::1] target_values=None,
    double[:, :, ::1] source_sums=None,
):
    """Add K `source_values` to `target_sums`, and K' `target_values` to `source_sums` if those are given.

    The arrays of the targets have one row for each. Those of the sources are (panels, entries, PANEL_SIZE). The
    points have an even number of entries, and the values at most MAX_COLUMN_COUNT.
    """
    cdef float[PANEL_SIZE] row
    cdef float[MAX_COLUMN_COUNT][PANEL_SIZE] strip_sums
    cdef Py_ssize_t panel, strip, i, j, column
    cdef Py_ssize_t target_count = targets.shape[0], column_count = source_values.shape[1]
    cdef bint is_symmetric = source_sums is not None
    cdef float value
    with nogil:
        for panel in range(sources.shape[0]):
            for strip in range((target_count + STRIP_SIZE - 1) // STRIP_SIZE):
                memset(strip_sums, 0, is_symmetric * column_count * PANEL_SIZE * sizeof(float))
                for i in range(strip * STRIP_SIZE, min((strip + 1) * STRIP_SIZE, target_count)):
                    compute_squared_distances(&targets[i, 0], &sources[panel, 0, 0], targets.shape[1], row)
                    apply_shape(degree, row)
                    for column in range(column_count):
                        target_sums[i, column] += sum_products(row, &source_values[panel, column, 0])
                    for column in range(is_symmetric * column_count):
                        value = target_values[i, column]
                        for j in range(PANEL_SIZE):
                            strip_sums[column][j] += value * row[j]
                for column in range(is_symmetric * column_count):
                    for j in range(PANEL_SIZE):
                        source_sums[panel, column, j] += strip_sums[column][j]
