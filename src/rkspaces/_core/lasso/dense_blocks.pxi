# The independent blocks of a dense least-squares loss. All matrices are in column-major order.

cdef enum:
    PANEL_SIZE = 32  # columns in one BLAS-3 update
    STAGE_SIZE = 4 * PANEL_SIZE  # columns in one call of LAPACK's blocked QR
    MAX_UNBLOCKED_ORDER = 24  # up to this order, the unblocked triangular inverse is faster

# Below this value of N[j, j] * eta[j], the formula for S[j, j] cancels, and N[j, j] is the more accurate value.
cdef const double CANCELLATION_RATIO = 1e-10


cdef void invert_lower_triangle(double* matrix, int order, int stride) noexcept nogil:
    """Invert a lower triangular `matrix` in place. Recursion puts more of the work in BLAS-3 than `dtrtri` does."""
    cdef int info = 0
    cdef int top_order = order // 16 * 8  # about half, and a multiple of 8 for alignment
    cdef int bottom_order = order - top_order
    cdef double* bottom_left = matrix + top_order
    cdef double* bottom_right = bottom_left + <Py_ssize_t>top_order * stride
    if order <= MAX_UNBLOCKED_ORDER:
        dtrti2("L", "N", &order, matrix, &stride, &info)
        return
    invert_lower_triangle(matrix, top_order, stride)
    invert_lower_triangle(bottom_right, bottom_order, stride)
    dtrmm("R", "L", "N", "N", &bottom_order, &top_order, &ONE, matrix, &stride, bottom_left, &stride)
    dtrmm("L", "L", "N", "N", &bottom_order, &top_order, &MINUS_ONE, bottom_right, &stride, bottom_left, &stride)


cdef class Block:
    """The loss |Z - gain R X|^2 / 2, where X has `width` rows for each candidate and `rhs_count` columns.

    Entry (j * width + i, a) of X is entry `offset` + a * width + i of row j of the coefficients. The rows are held in
    the order `permutation`: the first `active_rows` have a positive scale, and the Hessian covers the first
    `hessian_rows`. E is the diagonal matrix of the scales. The `DenseProblem` provides the buffer `matrix`.
    """

    cdef Block next_block
    cdef int order, active_rows, hessian_rows, width, rhs_count, offset
    cdef double gain
    cdef int[::1] permutation
    cdef double[::1] eta
    cdef double[:, ::1] X, G, matrix

    def __init__(self, int order, int width, int rhs_count, double gain):
        self.order = order
        self.width = width
        self.rhs_count = rhs_count
        self.gain = gain
        self.permutation = np.empty(order, np.intc)
        self.eta = np.empty(order)
        self.X, self.G = np.zeros((2, rhs_count, order))

    cdef void permute_rows(
        self, const int* candidates, int active_count, int hessian_size, const double* eta
    ) noexcept nogil:
        """Put the rows in the order of `candidates`."""
        cdef int j, i
        self.active_rows = active_count * self.width
        self.hessian_rows = hessian_size * self.width
        for j in range(self.order // self.width):
            for i in range(self.width):
                self.permutation[j * self.width + i] = candidates[j] * self.width + i
                self.eta[j * self.width + i] = eta[candidates[j]]

    cdef void gather_gradient(self, const double* G, Py_ssize_t length) noexcept nogil:
        """Copy this block's entries from the problem's `G`, whose rows have this `length`."""
        cdef int row, a
        cdef Py_ssize_t start
        for row in range(self.hessian_rows):
            start = self.permutation[row] // self.width * length + self.offset + self.permutation[row] % self.width
            for a in range(self.rhs_count):
                self.G[a, row] = G[start + a * self.width]

    cdef void scatter_solution(self, double* coef, double* G, Py_ssize_t length) noexcept nogil:
        """Copy this block's entries to the problem's `coef` and `G`, whose rows have this `length`."""
        cdef int row, a
        cdef Py_ssize_t start
        for row in range(self.order):
            start = self.permutation[row] // self.width * length + self.offset + self.permutation[row] % self.width
            for a in range(self.rhs_count):
                coef[start + a * self.width] = self.X[a, row] if row < self.active_rows else 0
                G[start + a * self.width] = self.G[a, row]

    cdef int solve_ridge(self) except -1 nogil:
        """Set the active rows of X to the ridge solution, and G to the negative gradient. Return 1 on failure."""
        return 1

    cdef int compute_curvature(self) except -1 nogil:
        """After `solve_ridge`, set the lower triangle of `matrix` to S = (N^-1 + E)^-1, for the normal matrix N."""
        return 0


cdef class NormalBlock(Block):
    """A block given by `normal` = R'R and `rhs` = (gain R'Z)'. A Newton step costs s^3, a third of a `QRBlock`'s."""

    cdef const double[:, ::1] normal, rhs

    def __init__(self, normal, rhs, int width, double gain):
        Block.__init__(self, len(normal), width, len(rhs), gain)
        self.normal = normal
        self.rhs = rhs

    cdef void gather_normal(self, int start_row, int stop_row, int column_count) noexcept nogil:
        """Copy the part [start_row:stop_row, :column_count] of the permuted lower triangle of N to `matrix`."""
        cdef int row, column
        cdef const double* source
        cdef double* target
        cdef const int* permutation = &self.permutation[0]
        cdef double squared_gain = self.gain * self.gain
        for column in range(column_count):
            source = &self.normal[permutation[column], 0]
            target = &self.matrix[column, 0]
            for row in range(max(column, start_row), stop_row):
                target[row] = squared_gain * source[permutation[row]]

    cdef int solve_ridge(self) except -1 nogil:
        cdef int row, a, info = 0, n = self.order
        cdef int active_rows = self.active_rows
        cdef int inactive_rows = n - active_rows
        cdef double* matrix = &self.matrix[0, 0]
        self.gather_normal(0, n, active_rows)
        for row in range(active_rows):
            self.matrix[row, row] += 1 / self.eta[row]
        for a in range(self.rhs_count):
            for row in range(n):
                self.X[a, row] = self.G[a, row] = self.rhs[a, self.permutation[row]]
        dpotrf("L", &active_rows, matrix, &n, &info)
        if info:
            return 1
        dpotrs("L", &active_rows, &self.rhs_count, matrix, &n, &self.X[0, 0], &n, &info)
        if active_rows and inactive_rows:
            dgemm("N", "N", &inactive_rows, &self.rhs_count, &active_rows, &MINUS_ONE, matrix + active_rows, &n,
                  &self.X[0, 0], &n, &ONE, &self.G[0, active_rows], &n)
        for a in range(self.rhs_count):
            for row in range(active_rows):
                self.G[a, row] = self.X[a, row] / self.eta[row]
        return 0

    cdef int compute_curvature(self) except -1 nogil:
        """Compute E^-1 - E^-1 B^-1 E^-1 on the active rows, with B = N + E^-1, and a Schur complement elsewhere."""
        cdef int info = 0, n = self.order
        cdef int active_rows = self.active_rows
        cdef int inactive_rows = self.hessian_rows - active_rows
        cdef double* matrix = &self.matrix[0, 0]
        cdef double* cross = matrix + active_rows
        self.gather_normal(active_rows, self.hessian_rows, self.hessian_rows)
        if not active_rows:
            return 0
        invert_lower_triangle(matrix, active_rows, n)
        check_interrupt()
        if inactive_rows:
            dtrmm("R", "L", "T", "N", &inactive_rows, &active_rows, &ONE, matrix, &n, cross, &n)
            dsyrk("L", "N", &inactive_rows, &active_rows, &MINUS_ONE, cross, &n, &ONE,
                  &self.matrix[active_rows, active_rows], &n)
            dtrmm("R", "L", "N", "N", &inactive_rows, &active_rows, &ONE, matrix, &n, cross, &n)
            check_interrupt()
        dlauum("L", &active_rows, matrix, &n, &info)
        self.apply_inverse_scales()
        return 0

    cdef void apply_inverse_scales(self) noexcept nogil:
        """Convert the active columns of `matrix` from those of B^-1 to those of S."""
        cdef int row, column
        cdef double inverse_scale, diagonal
        cdef double* target
        cdef double* row_factors = &self.X[0, 0]  # X is free, since the solution has been scattered
        for row in range(self.hessian_rows):
            row_factors[row] = -1 / self.eta[row] if row < self.active_rows else 1
        for column in range(self.active_rows):
            target = &self.matrix[column, 0]
            inverse_scale = 1 / self.eta[column]
            for row in range(column, self.hessian_rows):
                target[row] = target[row] * inverse_scale * row_factors[row]
            diagonal = self.gain * self.gain * self.normal[self.permutation[column], self.permutation[column]]
            if diagonal > CANCELLATION_RATIO * inverse_scale:
                target[column] += inverse_scale
            else:
                target[column] = diagonal


@cython.final
cdef class QRBlock(Block):
    """A block given by `factor` = R' and `target` = Z', solved by QR factorization of [gain R E^1/2; I].

    `residual` is (Z - gain R X)', computed from Q so that it is free of the rounding error of X.
    """

    cdef const double[:, ::1] factor, target
    cdef double[:, ::1] reflectors, columns, rhs
    cdef double[::1] block_reflectors, work
    cdef int rank, height

    def __init__(self, factor, target, int width, double gain):
        Block.__init__(self, len(factor), width, len(target), gain)
        self.factor = factor
        self.target = target
        self.rank = factor.shape[1]
        self.height = self.rank + self.order
        self.reflectors, self.columns = np.empty((2, self.order, self.height))
        self.rhs = np.empty((self.rhs_count, self.height))
        self.block_reflectors, self.work = np.empty((2, PANEL_SIZE * max(self.order, self.rhs_count)))

    @property
    def residual(self):
        return np.asarray(self.rhs)[:, : self.rank]

    cdef void pad_column(self, const double* source, double scale, double* column) noexcept nogil:
        """Set `column` to [scale * source; 0]."""
        cdef int i
        for i in range(self.rank):
            column[i] = scale * source[i]
        memset(column + self.rank, 0, self.order * sizeof(double))

    cdef int apply_stage(self, int stage, char* transpose, double* columns, int column_count) except -1 nogil:
        """Apply the reflectors of one `stage`. They end at the stage's last row of the identity block."""
        cdef int info = 0, stride = PANEL_SIZE
        cdef int start = stage * STAGE_SIZE
        cdef int reflector_count = min(STAGE_SIZE, self.active_rows - start)
        cdef int row_count = self.rank + reflector_count
        cdef int panel_size = min(PANEL_SIZE, reflector_count)
        dgemqrt("L", transpose, &row_count, &column_count, &reflector_count, &panel_size,
                &self.reflectors[start, start], &self.height, &self.block_reflectors[start * PANEL_SIZE], &stride,
                columns + start, &self.height, &self.work[0], &info)
        return check_interrupt() if column_count > STAGE_SIZE else 0

    cdef int factorize_columns(self) except -1 nogil:
        """Compute the QR factorization of the active columns of `reflectors` in place."""
        cdef int stage, start, stop, column_count, row_count, panel_size, info = 0, stride = PANEL_SIZE
        for stage in range((self.active_rows + STAGE_SIZE - 1) // STAGE_SIZE):
            start = stage * STAGE_SIZE
            stop = min(start + STAGE_SIZE, self.active_rows)
            column_count = stop - start
            row_count = self.rank + column_count
            panel_size = min(PANEL_SIZE, column_count)
            dgeqrt(&row_count, &column_count, &panel_size, &self.reflectors[start, start], &self.height,
                   &self.block_reflectors[start * PANEL_SIZE], &stride, &self.work[0], &info)
            if stop < self.active_rows:
                self.apply_stage(stage, "T", &self.reflectors[stop, 0], self.active_rows - stop)
        return 0

    cdef int apply_reflectors(self, bint transpose, double* columns, int column_count) except -1 nogil:
        """Multiply `columns` in place by Q, or by Q' with `transpose`."""
        cdef int stage, stage_count = (self.active_rows + STAGE_SIZE - 1) // STAGE_SIZE
        for stage in range(stage_count):
            if transpose:
                self.apply_stage(stage, "T", columns, column_count)
            else:
                self.apply_stage(stage_count - 1 - stage, "N", columns, column_count)
        return 0

    cdef int solve_ridge(self) except -1 nogil:
        cdef int row, a
        for row in range(self.order):
            self.pad_column(&self.factor[self.permutation[row], 0], self.gain, &self.columns[row, 0])
        for row in range(self.active_rows):
            self.pad_column(&self.columns[row, 0], sqrt(self.eta[row]), &self.reflectors[row, 0])
            self.reflectors[row, self.rank + row] = 1
        self.factorize_columns()
        for a in range(self.rhs_count):
            self.pad_column(&self.target[a, 0], 1, &self.rhs[a, 0])
        self.apply_reflectors(True, &self.rhs[0, 0], self.rhs_count)
        for a in range(self.rhs_count):
            for row in range(self.active_rows):
                self.X[a, row] = self.rhs[a, row]
                self.rhs[a, row] = 0
        self.apply_reflectors(False, &self.rhs[0, 0], self.rhs_count)
        dtrsm("L", "U", "N", "N", &self.active_rows, &self.rhs_count, &ONE, &self.reflectors[0, 0], &self.height,
              &self.X[0, 0], &self.order)
        for a in range(self.rhs_count):
            for row in range(self.active_rows):
                self.X[a, row] *= sqrt(self.eta[row])
        dgemm("T", "N", &self.order, &self.rhs_count, &self.rank, &ONE, &self.columns[0, 0], &self.height,
              &self.rhs[0, 0], &self.height, &ZERO, &self.G[0, 0], &self.order)
        return 0

    cdef int compute_curvature(self) except -1 nogil:
        """Compute S = V'V, where V is the part of [gain R; 0] that is orthogonal to the factorized columns."""
        cdef int row
        for row in range(self.active_rows, self.hessian_rows):
            self.pad_column(&self.factor[self.permutation[row], 0], self.gain, &self.columns[row, 0])
        self.apply_reflectors(True, &self.columns[0, 0], self.hessian_rows)
        dsyrk("L", "T", &self.hessian_rows, &self.rank, &ONE, &self.columns[0, self.active_rows], &self.height, &ZERO,
              &self.matrix[0, 0], &self.order)
        return 0
