"""The group lasso solver, for other Cython modules."""

# Minimize tr(C' N C) / 2 - tr(B' C) + threshold * sum_j |c_j|_2 over the rows c_j of C, by row-scale Newton.
#
# For the loss |Y - D C|^2 / 2, `normal` is N = D'D (size x size, both triangles) and `rhs` is B = D'Y. `rhs` and
# `coef` are size x output_count in C order. `coef` holds the initial value, which may be zero, and receives the
# result. `threshold` must be positive.
#
# Return 0 once |B - N C|_j / threshold is within `tolerance` of 1 on each nonzero row and below 1 + tolerance on the
# others, and 1 if rounding errors prevented that. A step costs O(size^3). The GIL is acquired only to allocate
# and to check for interrupts; exceptions propagate.
cdef int solve_group_lasso(
    const double* normal, const double* rhs, int size, int output_count, double threshold, double tolerance,
    double* coef
) except -1 nogil
