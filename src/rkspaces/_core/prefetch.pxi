cdef extern from *:
    """
    #ifdef __GNUC__
    #define prefetch(address) __builtin_prefetch(address, 1, 2)
    #else
    #define prefetch(address)
    #endif
    """
    void prefetch(const double* address) noexcept nogil


cdef inline void prefetch_rows(const double* first, Py_ssize_t n, Py_ssize_t m, Py_ssize_t stride) noexcept nogil:
    """Prefetch an n x m block for writing, since its rows are too short for the hardware prefetcher."""
    cdef Py_ssize_t i, j
    for i in range(n):
        for j in range(0, m, 8):
            prefetch(first + i * stride + j)
