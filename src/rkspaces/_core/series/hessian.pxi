# The Hessian H = sum_t S_t * d_t d_t' (entrywise product), where -S_t is the derivative of output t's g with respect
# to its coefficients.
#
# H is semiseparable: H_jk = left_j' F_j ... F_(k - 1) right_k for j <= k, where F is the saddle's transfer matrix,
# which acts on each output independently. A state holds g for each output, then v unless the kernel is causal, then a
# constant entry for each intercept. A Cholesky factorization therefore takes O(s T^2), against O(s T^3) if banded.

cdef int ONE_COLUMN = 1  # LAPACK takes the number of right-hand sides by address
cdef Py_ssize_t INTERRUPT_CHECK_FLOPS = 1 << 24  # a few milliseconds between checks for Ctrl-C
cdef Py_ssize_t MAX_DENSE_KNOTS_PER_OUTPUT = 10  # below this ratio, forming H is faster than the semiseparable sweep


cdef class Hessian:
    """Products with H, and solves with H + diag(ridge) on the `free` rows and columns."""

    cdef Saddle saddle
    cdef Py_ssize_t size, output_count, dynamic_count
    cdef int rank
    cdef double[:, ::1] left, right, work
    cdef double[::1] diagonal, state

    def __init__(self, Saddle saddle):
        self.saddle = saddle
        self.size = saddle.size
        self.output_count = saddle.output_count
        self.dynamic_count = 2 - saddle.causal
        self.rank = (self.dynamic_count + saddle.bordered) * self.output_count
        self.left = np.zeros((self.size, self.rank))
        self.right = np.zeros((self.size, self.rank))
        self.work = np.empty((4, self.output_count))
        self.diagonal = np.empty(self.size)
        self.state = np.empty(self.rank)

    cdef int compute_generators(self, const double* directions) except -1 nogil:
        """Compute the generators of H from the saddle's current factorization and the (s, T) `directions`."""
        cdef Py_ssize_t j, t
        cdef Py_ssize_t T = self.output_count
        cdef Py_ssize_t intercept_offset = self.dynamic_count * T
        cdef double d, gg, gv, vg, vv, border_entry
        cdef const double* F
        memset(&self.work[0, 0], 0, 3 * T * sizeof(double))  # the next diagonal block of the saddle's inverse
        for j in range(self.size - 1, -1, -1):
            for t in range(T):
                d = directions[j * T + t]
                F = &self.saddle.transfer[j, 0, t]
                gg = F[GG * T] * self.work[GG, t] + F[GV * T] * self.work[GV, t]
                gv = F[GG * T] * self.work[GV, t] + F[GV * T] * self.work[VV, t]
                vg = F[VG * T] * self.work[GG, t] + F[VV * T] * self.work[GV, t]
                vv = F[VG * T] * self.work[GV, t] + F[VV * T] * self.work[VV, t]
                self.work[GG, t] = self.saddle.inverse[j, GG, t] + gg * F[GG * T] + gv * F[GV * T]
                self.work[GV, t] = self.saddle.inverse[j, GV, t] + gg * F[VG * T] + gv * F[VV * T]
                self.work[VV, t] = self.saddle.inverse[j, VV, t] + vg * F[VG * T] + vv * F[VV * T]
                self.left[j, t] = d
                self.right[j, t] = -d * self.work[GG, t]
                if self.dynamic_count == 2:
                    self.right[j, T + t] = -d * self.work[GV, t]
                if self.saddle.bordered:
                    border_entry = d * self.saddle.border_solution[j, 0, t]
                    self.left[j, intercept_offset + t] = border_entry
                    self.right[j, intercept_offset + t] = -border_entry * self.saddle.inverse_corner[t]
            self.diagonal[j] = compute_dot(&self.left[j, 0], &self.right[j, 0], self.rank)
        return 0

    cdef inline void apply_transfer(self, const double* F, double* state, bint forward) noexcept nogil:
        """Overwrite `state` with F' state if `forward`, and otherwise with F state."""
        cdef Py_ssize_t t
        cdef Py_ssize_t T = self.output_count
        cdef double g, v
        cdef const double* upper = F + (VG if forward else GV) * T
        cdef const double* lower = F + (GV if forward else VG) * T
        if self.dynamic_count == 1:
            for t in range(T):
                state[t] *= F[t]
            return
        for t in range(T):
            g = state[t]
            v = state[T + t]
            state[t] = F[t] * g + upper[t] * v
            state[T + t] = lower[t] * g + F[VV * T + t] * v

    cdef void subtract_product(self, const double* x, double* out) noexcept nogil:
        """Subtract H x from `out`."""
        cdef Py_ssize_t j
        cdef double* state = &self.state[0]
        memset(state, 0, self.rank * sizeof(double))
        for j in range(self.size):
            add_scaled_vector(state, &self.left[j, 0], x[j], self.rank)
            out[j] -= compute_dot(state, &self.right[j, 0], self.rank)
            self.apply_transfer(&self.saddle.transfer[j, 0, 0], state, True)
        memset(state, 0, self.rank * sizeof(double))
        for j in range(self.size - 1, -1, -1):
            self.apply_transfer(&self.saddle.transfer[j, 0, 0], state, False)
            out[j] -= compute_dot(state, &self.left[j, 0], self.rank)
            add_scaled_vector(state, &self.right[j, 0], x[j], self.rank)

    cdef int solve_free(self, const char* free, const double* ridge, double* x) except -1 nogil:
        """Solve in place on the free entries, and zero the others. Return 1 if a pivot is not positive."""
        return 1


cdef class SemiseparableHessian(Hessian):
    """The solver for many knots: a Cholesky sweep that accumulates its Schur update in a rank x rank matrix."""

    cdef double[:, ::1] schur_update, columns

    def __init__(self, Saddle saddle):
        Hessian.__init__(self, saddle)
        self.schur_update = np.empty((self.rank, self.rank))
        self.columns = np.empty((self.size, self.rank))

    cdef inline void compose_transfer(self, const double* F) noexcept nogil:
        """Overwrite `work` with work F."""
        cdef Py_ssize_t t
        cdef Py_ssize_t T = self.output_count
        cdef double gg, gv, vg, vv
        for t in range(T):
            gg = self.work[GG, t]
            gv = self.work[GV, t]
            vg = self.work[VG, t]
            vv = self.work[VV, t]
            self.work[GG, t] = gg * F[GG * T + t] + gv * F[VG * T + t]
            self.work[GV, t] = gg * F[GV * T + t] + gv * F[VV * T + t]
            self.work[VG, t] = vg * F[GG * T + t] + vv * F[VG * T + t]
            self.work[VV, t] = vg * F[GV * T + t] + vv * F[VV * T + t]

    cdef inline void propagate_schur_update(self) noexcept nogil:
        """Overwrite `schur_update` with work' schur_update work."""
        cdef Py_ssize_t i, t
        cdef Py_ssize_t T = self.output_count
        cdef double gg, gv, vg, vv, previous_g
        cdef double* g
        cdef double* v
        for i in range(self.rank):
            self.apply_transfer(&self.work[0, 0], &self.schur_update[i, 0], True)
        for t in range(T):
            gg = self.work[GG, t]
            gv = self.work[GV, t]
            vg = self.work[VG, t]
            vv = self.work[VV, t]
            g = &self.schur_update[t, 0]
            v = g + T * self.rank
            if self.dynamic_count == 1:
                for i in range(self.rank):
                    g[i] *= gg
            else:
                for i in range(self.rank):
                    previous_g = g[i]
                    g[i] = gg * previous_g + vg * v[i]
                    v[i] = gv * previous_g + vv * v[i]

    cdef inline double eliminate_knot(self, Py_ssize_t j, double ridge) noexcept nogil:
        """Compute knot j's column of the Cholesky factor, and return its pivot."""
        cdef Py_ssize_t i
        cdef double* column = &self.columns[j, 0]
        cdef double pivot, inverse_pivot
        for i in range(self.rank):
            column[i] = self.left[j, i] - compute_dot(&self.schur_update[i, 0], &self.right[j, 0], self.rank)
        pivot = compute_dot(column, &self.right[j, 0], self.rank) + ridge
        inverse_pivot = 1 / pivot
        for i in range(self.rank):
            add_scaled_vector(&self.schur_update[i, 0], column, column[i] * inverse_pivot, self.rank)
        for i in range(self.rank):
            column[i] *= inverse_pivot
        return pivot

    cdef int solve_free(self, const char* free, const double* ridge, double* x) except -1 nogil:
        cdef Py_ssize_t j
        cdef Py_ssize_t last_free = -1
        cdef Py_ssize_t check_interval = 1 + INTERRUPT_CHECK_FLOPS // (self.rank * self.rank)
        cdef double* state = &self.state[0]
        cdef double pivot
        memset(state, 0, self.rank * sizeof(double))
        memset(&self.schur_update[0, 0], 0, self.rank * self.rank * sizeof(double))
        for j in range(self.size):
            if j % check_interval == 0:
                check_interrupt()
            if free[j]:
                if last_free >= 0:
                    self.propagate_schur_update()
                pivot = self.eliminate_knot(j, ridge[j])
                if not pivot > 0:
                    return 1
                x[j] -= compute_dot(state, &self.right[j, 0], self.rank)
                add_scaled_vector(state, &self.columns[j, 0], x[j], self.rank)
                x[j] = x[j] / pivot
                last_free = j
                memcpy(&self.work[0, 0], &self.saddle.transfer[j, 0, 0], 4 * self.output_count * sizeof(double))
            else:
                self.compose_transfer(&self.saddle.transfer[j, 0, 0])
            self.apply_transfer(&self.saddle.transfer[j, 0, 0], state, True)
        memset(state, 0, self.rank * sizeof(double))
        for j in range(self.size - 1, -1, -1):
            self.apply_transfer(&self.saddle.transfer[j, 0, 0], state, False)
            x[j] = x[j] - compute_dot(state, &self.columns[j, 0], self.rank) if free[j] else 0
            add_scaled_vector(state, &self.right[j, 0], x[j], self.rank)
        return 0


cdef class DenseHessian(Hessian):
    """The solver for few knots and many outputs: H is formed explicitly, in O(s^2 T)."""

    cdef double[:, ::1] matrix
    cdef double[::1] submatrix, rhs

    def __init__(self, Saddle saddle):
        Hessian.__init__(self, saddle)
        self.matrix = np.empty((self.size, self.size))
        self.submatrix = np.empty(self.size**2)
        self.rhs = np.empty(self.size)

    cdef int compute_generators(self, const double* directions) except -1 nogil:
        cdef Py_ssize_t j, k
        Hessian.compute_generators(self, directions)
        for k in range(self.size):
            if (k + 1) % INTERRUPT_CHECK_INTERVAL == 0:
                check_interrupt()
            memcpy(&self.state[0], &self.right[k, 0], self.rank * sizeof(double))
            self.matrix[k, k] = self.diagonal[k]
            for j in range(k - 1, -1, -1):
                self.apply_transfer(&self.saddle.transfer[j, 0, 0], &self.state[0], False)
                self.matrix[k, j] = compute_dot(&self.state[0], &self.left[j, 0], self.rank)
        return 0

    cdef int solve_free(self, const char* free, const double* ridge, double* x) except -1 nogil:
        cdef int j, k, index
        cdef int count = 0
        cdef int status = 0
        cdef int stride = self.size
        for k in range(self.size):
            index = count * stride
            if free[k]:
                for j in range(k + 1):
                    self.submatrix[index] = self.matrix[k, j] + (ridge[k] if j == k else 0)
                    index += free[j]
            self.rhs[count] = x[k]
            count += free[k]
        dposv("U", &count, &ONE_COLUMN, &self.submatrix[0], &stride, &self.rhs[0], &stride, &status)
        for k in range(self.size - 1, -1, -1):
            count -= free[k]
            x[k] = self.rhs[count] if free[k] else 0
        return status != 0


cdef Hessian build_hessian(Saddle saddle):
    """Return the Hessian representation with the lower cost."""
    if saddle.size < MAX_DENSE_KNOTS_PER_OUTPUT * saddle.output_count:
        return DenseHessian(saddle)
    return SemiseparableHessian(saddle)
