# Scalar arguments that BLAS and LAPACK take by address.

cdef double ONE = 1
cdef double ZERO = 0
cdef double MINUS_ONE = -1
cdef int UNIT_STRIDE = 1
