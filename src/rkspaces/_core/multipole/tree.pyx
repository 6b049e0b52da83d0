"""One level of a dual tree traversal: split boxes into children, and pairs of boxes into pairs of children."""
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

cdef enum:
    MAX_CHILD_COUNT = 8


cdef inline int find_child(const double* point, const double* center, Py_ssize_t dimension) noexcept nogil:
    """Return the child that holds `point`. Bit a of the result is set in the upper half of axis a."""
    cdef int child = 0
    cdef Py_ssize_t axis
    for axis in range(dimension):
        child |= (point[axis] >= center[axis]) << axis
    return child


def partition_boxes(
    double[:, ::1] points,
    int64_t[::1] order,
    const int64_t[::1] starts,
    const int64_t[::1] counts,
    const double[:, ::1] centers,
    double[:, ::1] point_buffer,
    int64_t[::1] order_buffer,
    int64_t[:, ::1] child_counts,
):
    """Sort each box's range of `points` and `order` by child, in place, and add its sizes to `child_counts`.

    `child_counts` is (box count, 2**d) and zero on entry. The two buffers hold at least the largest box.
    """
    cdef Py_ssize_t dimension = points.shape[1]
    cdef Py_ssize_t box, row, axis, start, stop, slot
    cdef Py_ssize_t[MAX_CHILD_COUNT] next_slots
    cdef int child
    with nogil:
        for box in range(starts.shape[0]):
            start = starts[box]
            stop = start + counts[box]
            for row in range(start, stop):
                child_counts[box, find_child(&points[row, 0], &centers[box, 0], dimension)] += 1
            slot = 0
            for child in range(child_counts.shape[1]):
                next_slots[child] = slot
                slot += child_counts[box, child]
            for row in range(start, stop):
                child = find_child(&points[row, 0], &centers[box, 0], dimension)
                slot = next_slots[child]
                next_slots[child] += 1
                order_buffer[slot] = order[row]
                for axis in range(dimension):
                    point_buffer[slot, axis] = points[row, axis]
            memcpy(&points[start, 0], &point_buffer[0, 0], counts[box] * dimension * sizeof(double))
            memcpy(&order[start], &order_buffer[0], counts[box] * sizeof(int64_t))


def expand_pairs(
    const int32_t[::1] targets,
    const int32_t[::1] sources,
    const int64_t[::1] first_target_child,
    const int64_t[::1] first_source_child,
    const int64_t[:, ::1] target_cells,
    const int64_t[:, ::1] source_cells,
    int max_offset,
    int32_t[:, ::1] out,
):
    """Write every pair of children of the pairs (`targets`, `sources`) to the columns of `out`, sorted by target.

    `targets` is sorted. The children of box b are first_child[b]:first_child[b + 1], with integer coordinates in
    `cells`. The rows of `out` are the target, the source, and the C-order index of the offset from source to target
    in a cube of offsets from -`max_offset` to `max_offset`.
    """
    cdef Py_ssize_t group_start = 0
    cdef Py_ssize_t column = 0
    cdef Py_ssize_t group_stop, parent, pair, target, source, axis
    cdef int64_t code, offset
    with nogil:
        while group_start < targets.shape[0]:
            parent = targets[group_start]
            group_stop = group_start
            while group_stop < targets.shape[0] and targets[group_stop] == parent:
                group_stop += 1
            for target in range(first_target_child[parent], first_target_child[parent + 1]):
                for pair in range(group_start, group_stop):
                    for source in range(first_source_child[sources[pair]], first_source_child[sources[pair] + 1]):
                        code = 0
                        for axis in range(target_cells.shape[1]):
                            offset = target_cells[target, axis] - source_cells[source, axis]
                            code = code * (2 * max_offset + 1) + offset + max_offset
                        out[0, column] = <int32_t>target
                        out[1, column] = <int32_t>source
                        out[2, column] = <int32_t>code
                        column += 1
            group_start = group_stop
