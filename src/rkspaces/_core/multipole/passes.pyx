"""The passes of a fast multipole product over one level: moments, translations, local expansions and the near field.

An expansion on a box has one coefficient for each row of `degrees`, that of the product of Chebyshev polynomials of
those degrees in the box's coordinates, which range over [-1, 1]. A segment is a row (start, stop, box): a range of the
sorted points that lies in one box.
"""
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm

from rkspaces._core.gram cimport Profile, multiply_tile_by_differences

import numpy as np

cdef enum:
    CHUNK_SIZE = 64  # points whose basis values stay in the cache together
    BATCH_ROW_COUNT = 96  # rows of moments that one matrix product translates
    SOURCE_BUFFER_SIZE = 2048  # near sources that are gathered for one tile product


cdef class Basis:
    """The workspace in which the basis functions are evaluated at up to CHUNK_SIZE points."""

    cdef const int32_t[:, ::1] degrees
    cdef const double[::1] half_widths
    cdef double[:, :, ::1] polynomials
    cdef double[:, ::1] values

    def __init__(self, degrees, half_widths):
        self.degrees = degrees
        self.half_widths = half_widths
        self.polynomials = np.ones((len(half_widths), degrees.max() + 2, CHUNK_SIZE))
        self.values = np.empty((len(degrees), CHUNK_SIZE))

    cdef void evaluate_polynomials(self, const double* points, int count, const double* center) noexcept nogil:
        """Fill `polynomials` by the three-term recurrence. Degree 0 stays at 1."""
        cdef Py_ssize_t dimension = self.half_widths.shape[0]
        cdef Py_ssize_t axis, degree, j
        cdef double scale
        cdef double* coordinates
        cdef double* current
        for axis in range(dimension):
            scale = 1 / self.half_widths[axis]
            coordinates = &self.polynomials[axis, 1, 0]
            for j in range(count):
                coordinates[j] = (points[j * dimension + axis] - center[axis]) * scale
            for degree in range(2, self.polynomials.shape[1] - 1):
                current = &self.polynomials[axis, degree, 0]
                for j in range(count):
                    current[j] = 2 * coordinates[j] * current[j - CHUNK_SIZE] - current[j - 2 * CHUNK_SIZE]

    cdef void evaluate_basis(self, const double* points, int count, const double* center) noexcept nogil:
        """Fill the first `count` columns of `values`."""
        cdef Py_ssize_t index, j
        cdef const double* first
        cdef const double* second
        cdef const double* third
        cdef double* row
        self.evaluate_polynomials(points, count, center)
        for index in range(self.degrees.shape[0]):
            row = &self.values[index, 0]
            first = &self.polynomials[0, self.degrees[index, 0], 0]
            second = &self.polynomials[1, self.degrees[index, 1], 0]
            if self.degrees.shape[1] == 2:
                for j in range(count):
                    row[j] = first[j] * second[j]
            else:
                third = &self.polynomials[2, self.degrees[index, 2], 0]
                for j in range(count):
                    row[j] = first[j] * second[j] * third[j]


def compute_moments(
    Basis basis,
    const double[:, ::1] points,
    const double[:, ::1] values,
    const int64_t[:, ::1] segments,
    const double[:, ::1] centers,
    double[:, :, ::1] out,
):
    """Add to out[segment, column] the sum over the segment of `values[:, column]` times each basis function."""
    cdef int size = out.shape[2]
    cdef int column_count = values.shape[1]
    cdef int stride = CHUNK_SIZE
    cdef int count
    cdef double one = 1
    cdef Py_ssize_t segment, start
    with nogil:
        for segment in range(segments.shape[0]):
            start = segments[segment, 0]
            while start < segments[segment, 1]:
                count = min(stride, segments[segment, 1] - start)
                basis.evaluate_basis(&points[start, 0], count, &centers[segments[segment, 2], 0])
                dgemm(
                    "T", "T", &size, &column_count, &count, &one, &basis.values[0, 0], &stride,
                    <double*>&values[start, 0], &column_count, &one, &out[segment, 0, 0], &size,
                )
                start += count


def evaluate_expansions(
    Basis basis,
    const double[:, ::1] points,
    const double[:, :, ::1] expansions,
    const int64_t[:, ::1] segments,
    const double[:, ::1] centers,
    double[:, ::1] out,
):
    """Add to `out` the local `expansions` (box, column, coefficient) at the points of each segment."""
    cdef int size = expansions.shape[2]
    cdef int column_count = out.shape[1]
    cdef int stride = CHUNK_SIZE
    cdef int count
    cdef double one = 1
    cdef Py_ssize_t segment, start, box
    with nogil:
        for segment in range(segments.shape[0]):
            start = segments[segment, 0]
            box = segments[segment, 2]
            while start < segments[segment, 1]:
                count = min(stride, segments[segment, 1] - start)
                basis.evaluate_basis(&points[start, 0], count, &centers[box, 0])
                dgemm(
                    "T", "T", &column_count, &count, &size, &one, <double*>&expansions[box, 0, 0], &size,
                    &basis.values[0, 0], &stride, &one, &out[start, 0], &column_count,
                )
                start += count


cdef inline void copy_signed(const double* values, const double* signs, int size, double* out) noexcept nogil:
    cdef int index
    for index in range(size):
        out[index] = signs[index] * values[index]


cdef inline void add_signed(
    const double* values, const double* signs, double factor, int size, double* out
) noexcept nogil:
    cdef int index
    for index in range(size):
        out[index] += factor * signs[index] * values[index]


def translate_moments(
    const int32_t[:, ::1] pairs,
    const double[::1] matrices,
    const int64_t[:, ::1] layout,
    const double[:, ::1] basis_signs,
    const double[:, ::1] component_signs,
    const double[:, :, ::1] moments,
    double[:, :, ::1] expansions,
):
    """Add the translated `moments` of each pair's source box to the local `expansions` of its target box.

    A row of `pairs` is (target, source, operator, reflection); consecutive rows with one operator share a matrix
    product. A row of `layout` is an operator's (start in `matrices`, size): its matrix is size x (components * size).
    A reflection of the axes changes the signs of basis functions and components by its row of the two sign arrays.
    """
    cdef int column_count = moments.shape[1]
    cdef int component_count = component_signs.shape[1]
    cdef int batch_size = max(BATCH_ROW_COUNT // column_count, 1)
    cdef double[::1] gathered = np.empty(batch_size * column_count * moments.shape[2])
    cdef double[::1] translated = np.empty(component_count * gathered.shape[0])
    cdef double one = 1
    cdef double zero = 0
    cdef int operator, size, width, row_count, column, component, reflection
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t stop, pair
    cdef double* row
    with nogil:
        while start < pairs.shape[0]:
            operator = pairs[start, 2]
            size = layout[operator, 1]
            width = component_count * size
            stop = start
            row = &gathered[0]
            while stop < min(pairs.shape[0], start + batch_size) and pairs[stop, 2] == operator:
                for column in range(column_count):
                    copy_signed(&moments[pairs[stop, 1], column, 0], &basis_signs[pairs[stop, 3], 0], size, row)
                    row += size
                stop += 1
            row_count = (stop - start) * column_count
            dgemm(
                "N", "N", &width, &row_count, &size, &one, <double*>&matrices[layout[operator, 0]], &width,
                &gathered[0], &size, &zero, &translated[0], &width,
            )
            row = &translated[0]
            for pair in range(start, stop):
                reflection = pairs[pair, 3]
                for column in range(column_count):
                    for component in range(component_count):
                        add_signed(
                            row, &basis_signs[reflection, 0], component_signs[reflection, component], size,
                            &expansions[pairs[pair, 0], component * column_count + column, 0],
                        )
                        row += size
            start = stop


def add_near_field(
    Profile profile,
    int difference_count,
    const double[:, ::1] targets,
    const double[:, ::1] sources,
    const double[:, ::1] values,
    const int64_t[:, ::1] segments,
    const int64_t[::1] first_range,
    const int64_t[:, ::1] ranges,
    double[:, ::1] out,
):
    """Add to `out` the direct product of each segment of `targets` with the near sources of its box.

    The sources of box b are the rows (start, stop) first_range[b]:first_range[b + 1] of `ranges`.
    """
    cdef Py_ssize_t dimension = targets.shape[1]
    cdef Py_ssize_t column_count = values.shape[1]
    cdef Py_ssize_t width = out.shape[1]
    cdef Py_ssize_t max_target_count = np.diff(segments[:, :2]).max()
    cdef double[:, ::1] source_buffer = np.empty((SOURCE_BUFFER_SIZE, dimension))
    cdef double[:, ::1] value_buffer = np.empty((SOURCE_BUFFER_SIZE, column_count))
    cdef double[::1] product = np.empty(max_target_count * width)
    cdef Py_ssize_t segment, target_count, source_count, index, last_index, position, count, entry
    cdef double* out_rows
    cdef int status = 0
    with nogil:
        for segment in range(segments.shape[0]):
            target_count = segments[segment, 1] - segments[segment, 0]
            out_rows = &out[segments[segment, 0], 0]
            index = first_range[segments[segment, 2]]
            last_index = first_range[segments[segment, 2] + 1]
            position = 0
            while index < last_index:
                source_count = 0
                while index < last_index and source_count < SOURCE_BUFFER_SIZE:
                    entry = ranges[index, 0] + position
                    count = min(ranges[index, 1] - entry, SOURCE_BUFFER_SIZE - source_count)
                    memcpy(&source_buffer[source_count, 0], &sources[entry, 0], count * dimension * sizeof(double))
                    memcpy(&value_buffer[source_count, 0], &values[entry, 0], count * column_count * sizeof(double))
                    source_count += count
                    position += count
                    if entry + count == ranges[index, 1]:
                        index += 1
                        position = 0
                status |= multiply_tile_by_differences(
                    &profile.formula, &targets[segments[segment, 0], 0], target_count, &source_buffer[0, 0],
                    source_count, &value_buffer[0, 0], column_count, &product[0], difference_count,
                )
                for entry in range(target_count * width):
                    out_rows[entry] += product[entry]
    if status:
        raise MemoryError("cannot allocate the workspace of a Gram tile")
