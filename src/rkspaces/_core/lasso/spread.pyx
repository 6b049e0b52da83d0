"""Greedy selection of mutually distant points."""

import numpy as np

from libc.math cimport INFINITY


cdef void compute_squared_distances(
    const float[:, ::1] points, Py_ssize_t start, const float* offsets, float* distances
) noexcept nogil:
    """Write the squared distance from point `start` to each later point, plus that point's entry of `offsets`."""
    cdef Py_ssize_t axis, j, point_count = points.shape[1]
    cdef const float* coordinates
    cdef float origin
    for j in range(start, point_count):
        distances[j] = offsets[j]
    for axis in range(points.shape[0]):
        coordinates = &points[axis, 0]
        origin = coordinates[start]
        for j in range(start, point_count):
            distances[j] += (coordinates[j] - origin) * (coordinates[j] - origin)


cdef float find_order_statistic(const float* values, Py_ssize_t size, Py_ssize_t rank, float* smallest) noexcept nogil:
    """Return the value of this zero-based `rank`, by insertion into the buffer `smallest`; for a small `rank`."""
    cdef Py_ssize_t j, index
    for index in range(rank + 1):
        smallest[index] = INFINITY
    for j in range(size):
        if values[j] < smallest[rank]:
            index = rank
            while index and smallest[index - 1] > values[j]:
                smallest[index] = smallest[index - 1]
                index -= 1
            smallest[index] = values[j]
    return smallest[rank]


def select_spread_points(const float[:, ::1] points, Py_ssize_t max_count):
    """Return the indices of at most `max_count` columns of `points` (d, n).

    Each step selects the first remaining point and excludes its nearest neighbors. Their number is that of the
    remaining points divided by the number of remaining steps.
    """
    cdef Py_ssize_t point_count = points.shape[1], i, j, rank
    cdef Py_ssize_t remaining_count = point_count
    cdef Py_ssize_t selected_count = 0
    cdef Py_ssize_t[::1] selected = np.empty(max_count, np.intp)
    cdef float[::1] excluded, distances, smallest  # `excluded` is infinite for an excluded point, and otherwise 0
    cdef float squared_radius
    excluded, distances, smallest = np.zeros((3, point_count), np.float32)
    with nogil:
        for i in range(point_count):
            if excluded[i] or selected_count == max_count:
                continue
            compute_squared_distances(points, i, &excluded[0], &distances[0])
            rank = (remaining_count - 1) // (max_count - selected_count)
            squared_radius = find_order_statistic(&distances[i], point_count - i, rank, &smallest[0])
            for j in range(i, point_count):
                if distances[j] <= squared_radius:
                    excluded[j] = INFINITY
                    remaining_count -= 1
            selected[selected_count] = i
            selected_count += 1
    return np.asarray(selected)[:selected_count]
