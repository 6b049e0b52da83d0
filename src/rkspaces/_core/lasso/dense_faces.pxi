# The linear systems on the faces of the quadratic program of a Newton step.

cdef enum:
    BORDER_DIVISOR = 6  # once more than size / 6 variables have changed, refactorizing is cheaper than bordering
    INTERRUPTIBLE_FACE_SIZE = 200  # above this size, each solve checks for an interrupt


@cython.final
cdef class FaceSolver:
    """A solver for principal submatrices of a damped `hessian`, of which the lower triangle is stored.

    One face is factorized as L L'. A face that differs from it in few variables is solved by bordering: with a
    column of the Hessian for each added variable, and a unit vector for each removed one. `border` holds L^-1 times
    those columns, and `border_gram` their inner products. For each variable, `factor_index` and `border_index` give
    its column in L and in `border`, or -1. `factor_size` is -1 if no face is factorized.
    """

    cdef int size, factor_size, border_size, max_border_size
    cdef double damping
    cdef double[::1] hessian, factor, border, border_gram, schur, schur_rhs, border_weights
    cdef int[::1] factor_variables, changed_variables, factor_index, border_index, pivots

    def __init__(self, int capacity, double[::1] hessian, double[::1] factor):
        cdef Py_ssize_t border_capacity = capacity // BORDER_DIVISOR + 1
        self.hessian = hessian
        self.factor = factor
        self.border = np.empty(capacity * border_capacity)
        self.border_gram, self.schur = np.empty((2, border_capacity * border_capacity))
        self.schur_rhs, self.border_weights = np.empty((2, capacity))
        self.factor_variables, self.changed_variables = np.empty((2, capacity), np.intc)
        self.factor_index, self.border_index, self.pivots = np.empty((3, capacity), np.intc)

    cdef void reset_hessian(self, int size) noexcept nogil:
        """Set the Hessian to a zero matrix of order `size`."""
        cdef int j
        self.size = size
        self.factor_size = -1
        self.max_border_size = size // BORDER_DIVISOR
        for j in range(size):
            memset(self.get_column(j) + j, 0, (size - j) * sizeof(double))

    cdef inline double* get_column(self, Py_ssize_t j) noexcept nogil:
        return &self.hessian[j * self.size]

    cdef inline double get_damped_entry(self, int i, int j) noexcept nogil:
        if i == j:
            return self.get_column(i)[i] * (1 + self.damping)
        return self.get_column(min(i, j))[max(i, j)]

    cdef int factorize_face(self, const char* free_mask) except -1 nogil:
        """Factorize the face `free_mask`, and empty the border. Return 1 on failure."""
        cdef int i, j, info = 0, count = 0
        cdef double* target
        cdef const double* source
        cdef int* variables = &self.factor_variables[0]
        for i in range(self.size):
            self.factor_index[i] = count if free_mask[i] else -1
            self.border_index[i] = -1
            variables[count] = i
            count += free_mask[i]
        for j in range(count):
            source = self.get_column(variables[j])
            target = &self.factor[<Py_ssize_t>j * self.size]
            for i in range(j, count):
                target[i] = source[variables[i]]
            target[j] *= 1 + self.damping
        dpotrf("L", &count, &self.factor[0], &self.size, &info)
        self.factor_size = -1 if info else count
        self.border_size = 0
        return info != 0

    cdef int collect_changed_variables(self, const char* free_mask) noexcept nogil:
        """Return the number of variables that differ from the factorized face, or -1 if the border would overflow."""
        cdef int i, change_count = 0, required_size = self.border_size
        for i in range(self.size):
            if free_mask[i] != (self.factor_index[i] >= 0):
                self.changed_variables[change_count] = i
                change_count += 1
                required_size += self.border_index[i] < 0
        return change_count if required_size <= self.max_border_size else -1

    cdef void extend_border(self, int change_count) noexcept nogil:
        """Add a column to the border for each changed variable that has none."""
        cdef int a, i, j, old_size = self.border_size
        cdef double* column
        for a in range(change_count):
            j = self.changed_variables[a]
            if self.border_index[j] >= 0:
                continue
            column = &self.border[<Py_ssize_t>self.border_size * self.size]
            self.border_index[j] = self.border_size
            self.border_size += 1
            for i in range(self.factor_size):
                if self.factor_index[j] < 0:
                    column[i] = self.get_damped_entry(j, self.factor_variables[i])
                else:
                    column[i] = i == self.factor_index[j]
        cdef double* new_columns = &self.border[<Py_ssize_t>old_size * self.size]
        cdef int new_count = self.border_size - old_size
        if new_count == 1:
            dtrsv("L", "N", "N", &self.factor_size, &self.factor[0], &self.size, new_columns, &UNIT_STRIDE)
        else:
            dtrsm("L", "L", "N", "N", &self.factor_size, &new_count, &ONE, &self.factor[0], &self.size, new_columns,
                  &self.size)
        dgemm("T", "N", &self.border_size, &new_count, &self.factor_size, &ONE, &self.border[0], &self.size,
              new_columns, &self.size, &ZERO, &self.border_gram[old_size * self.max_border_size],
              &self.max_border_size)

    cdef int solve_border(self, int change_count, const double* rhs, double* x) noexcept nogil:
        """Solve for the changed variables, into `schur_rhs`, and eliminate them from `x` = L^-1 rhs."""
        cdef int a, b, i, j, info = 0, rhs_count = 1
        cdef double value
        cdef int* index = &self.border_index[0]
        cdef double* weights = &self.border_weights[0]
        self.extend_border(change_count)
        memset(weights, 0, self.border_size * sizeof(double))
        dgemv("T", &self.factor_size, &self.border_size, &ONE, &self.border[0], &self.size, x, &UNIT_STRIDE, &ZERO,
              weights, &UNIT_STRIDE)
        for a in range(change_count):
            i = self.changed_variables[a]
            for b in range(change_count):
                j = self.changed_variables[b]
                value = self.get_damped_entry(i, j) if self.factor_index[i] < 0 and self.factor_index[j] < 0 else 0
                value -= self.border_gram[max(index[i], index[j]) * self.max_border_size + min(index[i], index[j])]
                self.schur[a * change_count + b] = value
            value = rhs[i] if self.factor_index[i] < 0 else 0
            self.schur_rhs[a] = value - weights[index[i]]
        dgesv(&change_count, &rhs_count, &self.schur[0], &change_count, &self.pivots[0], &self.schur_rhs[0],
              &change_count, &info)
        memset(weights, 0, self.border_size * sizeof(double))
        for a in range(change_count):
            weights[index[self.changed_variables[a]]] = -self.schur_rhs[a]
        dgemv("N", &self.factor_size, &self.border_size, &ONE, &self.border[0], &self.size, weights, &UNIT_STRIDE, &ONE,
              x, &UNIT_STRIDE)
        return info != 0

    cdef int solve_face(self, const char* free_mask, double damping, double* rhs, double* work) except -1 nogil:
        """Overwrite the entries `free_mask` of `rhs` with the solution on that face. Return 1 on failure."""
        cdef int i, j, change_count = -1
        if self.size > INTERRUPTIBLE_FACE_SIZE:
            check_interrupt()
        if self.factor_size >= 0 and damping == self.damping:
            change_count = self.collect_changed_variables(free_mask)
        if change_count < 0:
            change_count = 0
            self.damping = damping
            if self.factorize_face(free_mask):
                return 1
        for i in range(self.factor_size):
            j = self.factor_variables[i]
            work[i] = rhs[j] if free_mask[j] else 0
        dtrsv("L", "N", "N", &self.factor_size, &self.factor[0], &self.size, work, &UNIT_STRIDE)
        if change_count and self.solve_border(change_count, rhs, work):
            return 1
        dtrsv("L", "T", "N", &self.factor_size, &self.factor[0], &self.size, work, &UNIT_STRIDE)
        for i in range(self.factor_size):
            rhs[self.factor_variables[i]] = work[i]
        for i in range(change_count):
            rhs[self.changed_variables[i]] = self.schur_rhs[i]
        return 0

    cdef void subtract_product(self, double damping, double* x, double* out) noexcept nogil:
        """Subtract the damped Hessian times `x` from `out`."""
        cdef int i
        dsymv("L", &self.size, &MINUS_ONE, self.get_column(0), &self.size, x, &UNIT_STRIDE, &ONE, out, &UNIT_STRIDE)
        for i in range(self.size):
            out[i] -= damping * self.get_column(i)[i] * x[i]
