"""Spatial partitions of points into blocks, and the selection of conditioning sets from neighbor lists."""


cdef Py_ssize_t find_longest_axis(
    const double[:, ::1] points, const Py_ssize_t* rows, Py_ssize_t count
) noexcept nogil:
    """Return the input in which the bounding box of `count` `rows` is longest."""
    cdef Py_ssize_t longest_axis = 0
    cdef double longest_side = 0
    cdef Py_ssize_t axis, i
    cdef double low, high
    for axis in range(points.shape[1]):
        low = high = points[rows[0], axis]
        for i in range(count):
            low = min(low, points[rows[i], axis])
            high = max(high, points[rows[i], axis])
        if high - low > longest_side:
            longest_side = high - low
            longest_axis = axis
    return longest_axis


cdef void partition_at_rank(
    const double[:, ::1] points, Py_ssize_t axis, Py_ssize_t* rows, Py_ssize_t count, Py_ssize_t rank
) noexcept nogil:
    """Move the `rank` rows with the smallest coordinates in `axis` to the front, by Hoare's quickselect."""
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = count - 1
    cdef Py_ssize_t i, j
    cdef double pivot
    while low < high:
        pivot = points[rows[rank], axis]
        i = low
        j = high
        while i <= j:
            while points[rows[i], axis] < pivot:
                i += 1
            while points[rows[j], axis] > pivot:
                j -= 1
            if i <= j:
                rows[i], rows[j] = rows[j], rows[i]
                i += 1
                j -= 1
        if j < rank:
            low = i
        if rank < i:
            high = j


cdef void bisect_rows(
    const double[:, ::1] points, Py_ssize_t* rows, Py_ssize_t count, Py_ssize_t block_size
) noexcept nogil:
    """Split `count` `rows` recursively at a multiple of `block_size`."""
    if count <= block_size:
        return
    cdef Py_ssize_t split_index = (count + 2 * block_size - 1) // (2 * block_size) * block_size
    partition_at_rank(points, find_longest_axis(points, rows, count), rows, count, split_index)
    bisect_rows(points, rows, split_index, block_size)
    bisect_rows(points, rows + split_index, count - split_index, block_size)


def partition_rows(const double[:, ::1] points, Py_ssize_t[::1] rows, Py_ssize_t block_size):
    """Permute the nonempty `rows` in place, so that each run of `block_size` of them is spatially compact."""
    with nogil:
        bisect_rows(points, &rows[0], rows.shape[0], block_size)


cdef inline bint contains_value(const Py_ssize_t* values, Py_ssize_t count, Py_ssize_t value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if values[i] == value:
            return True
    return False


def select_predecessors(
    const Py_ssize_t[:, ::1] candidates, Py_ssize_t first_index, Py_ssize_t block_size, Py_ssize_t[:, ::1] out
):
    """Write to each row of `out` the first distinct `candidates` of one block that precede that block.

    Row i of `candidates` belongs to the point at `first_index` + i in the ordering, and holds indices in the ordering.
    The columns are read from left to right. Entries of `out` for which no candidate is left keep their values.
    """
    cdef Py_ssize_t block, start, count, column, i, candidate
    with nogil:
        for block in range(out.shape[0]):
            start = block * block_size
            count = 0
            for column in range(candidates.shape[1]):
                for i in range(start, min(start + block_size, candidates.shape[0])):
                    candidate = candidates[i, column]
                    if count == out.shape[1] or candidate >= first_index + start:
                        continue
                    if not contains_value(&out[block, 0], count, candidate):
                        out[block, count] = candidate
                        count += 1
