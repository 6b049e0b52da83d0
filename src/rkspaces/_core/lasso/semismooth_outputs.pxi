# The Newton system output by output, for real coefficients and a diagonal mixing.
#
# The Jacobian of a row is diag(a) + v v'. Each direction of diag(a) belongs to one output, and is eliminated there.
# That leaves a Schur complement with one unknown for each v.

cdef const double MIN_JACOBIAN_DIAGONAL = 1e-13  # a lower bound on a, which keeps v / sqrt(a) finite


cdef inline double get_diagonal_term(ProximalVariable coef, int j, int t) noexcept nogil:
    """Return a[t] for row `j`."""
    return (<NormMap>coef.prox).jacobian_terms[j, t] if (<NormMap>coef.prox).active_mask[j] else 0


cdef inline double get_rank_one_term(ProximalVariable coef, int j, int t) noexcept nogil:
    """Return |v[t]| for row `j`."""
    return get_diagonal_term(coef, j, (<NormMap>coef.prox).entry_count + t)


cdef class SeparableSystem(NewtonSystem):
    """Output t has `orders[t]` unknowns, in the rows `row_indices[t]`. `weights[t]` holds their entries of L."""

    cdef int[::1] orders, schur_indices
    cdef int[:, ::1] row_indices
    cdef double[:, ::1] weights, factors, rhs
    cdef double[::1] schur, schur_rhs, work
    cdef int schur_order

    def __init__(self, DesignOperator operator):
        self.operator = operator
        size = operator.size
        length = operator.length
        self.orders = np.empty(length, np.intc)
        self.schur_indices = np.empty(size, np.intc)
        self.row_indices = np.empty((length, size), np.intc)
        self.weights, self.rhs = np.empty((2, length, size))
        self.factors = np.empty((length, size * size))
        self.schur = np.empty(size * size)
        self.schur_rhs, self.work = np.empty((2, size))

    cdef inline void add_unknown(self, ProximalVariable coef, int j, int t, double weight) noexcept nogil:
        """Append row `j` to the unknowns of output `t`."""
        self.row_indices[t, self.orders[t]] = j
        self.weights[t, self.orders[t]] = weight * sqrt(coef.step * coef.step_scales[j * self.operator.length])
        self.orders[t] += 1

    cdef void gather_matrix(self, int t, int local_count) noexcept nogil:
        """Write the lower triangle of the matrix of output `t`, plus the identity on its first `local_count` rows."""
        cdef int i, k, j, order = self.orders[t]
        cdef const int* rows = &self.row_indices[t, 0]
        cdef const double* normal = self.operator.get_normal_row(t, t, 0)
        cdef Py_ssize_t stride = self.operator.stride
        cdef double* scales = &self.work[0]
        cdef double* column
        for i in range(order):
            scales[i] = self.weights[t, i]
            if rows[i] < self.operator.mixed_count:
                scales[i] *= self.operator.mixing[t, t]
        for i in range(order):
            column = &self.factors[t, <Py_ssize_t>i * order]
            j = rows[i]
            if i < local_count:
                for k in range(i, local_count):
                    column[k] = scales[i] * scales[k] * normal[j * stride + rows[k]]
                column[i] += 1
            for k in range(max(i, local_count), order):
                column[k] = scales[i] * scales[k] * normal[max(j, rows[k]) * stride + min(j, rows[k])]

    cdef void reset_schur_complement(self) noexcept nogil:
        """Set the Schur complement to the identity."""
        cdef Py_ssize_t i
        memset(&self.schur[0], 0, <Py_ssize_t>self.schur_order * self.schur_order * sizeof(double))
        for i in range(self.schur_order):
            self.schur[i * self.schur_order + i] = 1


cdef class PolyhedralSystem(SeparableSystem):
    """The system for p = 1 and p = inf, where each entry is local (a > 0), shared through v, or fixed."""

    cdef int[::1] local_counts

    def __init__(self, DesignOperator operator):
        super().__init__(operator)
        self.local_counts = np.empty(operator.length, np.intc)

    cdef void collect_unknowns(self, ProximalVariable coef) noexcept nogil:
        """Collect the local and then the shared unknowns of each output, each in descending row order."""
        cdef int t, j, length = self.operator.length
        cdef double v
        self.schur_order = 0
        for j in reversed(range(self.operator.size)):
            self.schur_indices[j] = self.schur_order
            for t in range(length):
                if get_rank_one_term(coef, j, t) > 0:
                    self.schur_order = self.schur_indices[j] + 1
        for t in range(length):
            self.orders[t] = 0
            for j in reversed(range(self.operator.size)):
                if get_diagonal_term(coef, j, t) > 0:
                    self.add_unknown(coef, j, t, 1)
            self.local_counts[t] = self.orders[t]
            for j in reversed(range(self.operator.size)):
                v = get_rank_one_term(coef, j, t)
                if v > 0:
                    self.add_unknown(coef, j, t, copysign(v, coef.argument[j * length + t]))

    cdef int factorize_matrix(self, ProximalVariable coef) except -1 nogil:
        cdef int t, i, k, order, local_count, shared_count
        cdef double* matrix
        cdef double* cross
        cdef double* column
        self.collect_unknowns(coef)
        self.reset_schur_complement()
        for t in range(self.operator.length):
            order = self.orders[t]
            local_count = self.local_counts[t]
            shared_count = order - local_count
            matrix = &self.factors[t, 0]
            cross = matrix + local_count
            self.gather_matrix(t, local_count)
            if factorize_cholesky(matrix, local_count, order):
                return 1
            if local_count and shared_count:
                dtrsm("R", "L", "T", "N", &shared_count, &local_count, &ONE, matrix, &order, cross, &order)
                dsyrk("L", "N", &shared_count, &local_count, &MINUS_ONE, cross, &order, &ONE,
                      cross + <Py_ssize_t>local_count * order, &order)
            for i in range(local_count, order):
                column = &self.schur[<Py_ssize_t>self.schur_indices[self.row_indices[t, i]] * self.schur_order]
                for k in range(i, order):
                    column[self.schur_indices[self.row_indices[t, k]]] += matrix[<Py_ssize_t>i * order + k]
        return factorize_cholesky(&self.schur[0], self.schur_order, self.schur_order)

    cdef void substitute_forward(self, int t, const double* coef) noexcept nogil:
        """Eliminate the local unknowns of output `t`, and add the remainder to `schur_rhs`."""
        cdef int i, order = self.orders[t]
        cdef int local_count = self.local_counts[t]
        cdef int shared_count = order - local_count
        cdef double* factor = &self.factors[t, 0]
        cdef double* rhs = &self.rhs[t, 0]
        for i in range(order):
            rhs[i] = self.weights[t, i] * coef[self.row_indices[t, i] * self.operator.length + t]
        if local_count:
            dtrsv("L", "N", "N", &local_count, factor, &order, rhs, &UNIT_STRIDE)
            dgemv("N", &shared_count, &local_count, &MINUS_ONE, factor + local_count, &order, rhs, &UNIT_STRIDE, &ONE,
                  rhs + local_count, &UNIT_STRIDE)
        for i in range(local_count, order):
            self.schur_rhs[self.schur_indices[self.row_indices[t, i]]] += rhs[i]

    cdef void substitute_backward(self, int t, double* coef) noexcept nogil:
        """Solve for the local unknowns of output `t`, given the shared ones in `schur_rhs`, and write `coef`."""
        cdef int i, order = self.orders[t]
        cdef int local_count = self.local_counts[t]
        cdef int shared_count = order - local_count
        cdef double* factor = &self.factors[t, 0]
        cdef double* rhs = &self.rhs[t, 0]
        for i in range(local_count, order):
            rhs[i] = self.schur_rhs[self.schur_indices[self.row_indices[t, i]]]
        if local_count:
            dgemv("T", &shared_count, &local_count, &MINUS_ONE, factor + local_count, &order, rhs + local_count,
                  &UNIT_STRIDE, &ONE, rhs, &UNIT_STRIDE)
            dtrsv("L", "T", "N", &local_count, factor, &order, rhs, &UNIT_STRIDE)
        for i in range(order):
            coef[self.row_indices[t, i] * self.operator.length + t] = self.weights[t, i] * rhs[i]

    cdef void solve_system(self, double* coef) noexcept nogil:
        cdef int t, length = self.operator.length
        memset(&self.schur_rhs[0], 0, self.schur_order * sizeof(double))
        for t in range(length):
            self.substitute_forward(t, coef)
        solve_cholesky(&self.schur[0], self.schur_order, &self.schur_rhs[0])
        memset(coef, 0, self.operator.size * length * sizeof(double))
        for t in range(length):
            self.substitute_backward(t, coef)


cdef class SmoothSystem(SeparableSystem):
    """The system for 1 < p < inf, where every entry of an active row is an unknown.

    With the `ratios` f = v / sqrt(a), an output with the matrix M adds f (I - M^-1) f to the Schur complement.
    """

    cdef double[:, ::1] ratios
    cdef double[::1] inverse

    def __init__(self, DesignOperator operator):
        super().__init__(operator)
        self.ratios = np.empty((operator.length, operator.size))
        self.inverse = np.empty(operator.size ** 2)

    cdef void collect_unknowns(self, ProximalVariable coef) noexcept nogil:
        """Collect the active rows for each output, in descending order."""
        cdef int t, j, length = self.operator.length
        cdef double root_diagonal, ratio
        for t in range(length):
            self.orders[t] = 0
            for j in reversed(range(self.operator.size)):
                if (<NormMap>coef.prox).active_mask[j]:
                    root_diagonal = sqrt(max(get_diagonal_term(coef, j, t), MIN_JACOBIAN_DIAGONAL))
                    ratio = get_rank_one_term(coef, j, t) / root_diagonal
                    self.ratios[t, self.orders[t]] = copysign(ratio, coef.argument[j * length + t])
                    self.add_unknown(coef, j, t, root_diagonal)
        self.schur_order = self.orders[0]

    cdef int factorize_matrix(self, ProximalVariable coef) except -1 nogil:
        cdef int t, k
        cdef Py_ssize_t i
        cdef double* ratios
        cdef double* schur_column
        cdef double* inverse_column
        self.collect_unknowns(coef)
        self.reset_schur_complement()
        cdef int order = self.schur_order
        if not order:
            return 0
        for t in range(self.operator.length):
            self.gather_matrix(t, order)
            if factorize_cholesky(&self.factors[t, 0], order, order):
                return 1
            invert_cholesky(&self.factors[t, 0], order, &self.inverse[0])
            ratios = &self.ratios[t, 0]
            for i in range(order):
                schur_column = &self.schur[i * order]
                inverse_column = &self.inverse[i * order]
                inverse_column[i] -= 1
                for k in range(i, order):
                    schur_column[k] -= ratios[i] * ratios[k] * inverse_column[k]
        return factorize_cholesky(&self.schur[0], order, order)

    cdef void solve_system(self, double* coef) noexcept nogil:
        cdef int t, i, order = self.schur_order, length = self.operator.length
        cdef double* x = &self.work[0]
        memset(&self.schur_rhs[0], 0, order * sizeof(double))
        for t in range(length):
            for i in range(order):
                x[i] = self.rhs[t, i] = self.weights[t, i] * coef[self.row_indices[t, i] * length + t]
            solve_cholesky(&self.factors[t, 0], order, x)
            for i in range(order):
                self.schur_rhs[i] += self.ratios[t, i] * x[i]
        solve_cholesky(&self.schur[0], order, &self.schur_rhs[0])
        memset(coef, 0, self.operator.size * length * sizeof(double))
        for t in range(length):
            for i in range(order):
                x[i] = self.rhs[t, i] + self.ratios[t, i] * self.schur_rhs[i]
            solve_cholesky(&self.factors[t, 0], order, x)
            for i in range(order):
                coef[self.row_indices[t, i] * length + t] = self.weights[t, i] * x[i]
