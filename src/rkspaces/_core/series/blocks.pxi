# The system of saddle.pxi with full T x T blocks of variances E, which couple the outputs. A solve takes O(s T^3).
#
# With X = [[0, I], [I, 0]], the decay phi and D = 1 - phi^2, a pivot is (phi^2 X + D U) / D, where U is `schur_update`.
# The off-diagonal block is (D C - phi X) / D, where C is the mass matrix between the two knots. With W the inverse of
# D times the pivot, the next U is X W U + phi (X W C + C W X) - D C W C, which needs no division by D.


cdef class BlockSaddle:
    """A `Saddle` with coupled outputs and no border: the caller eliminates the intercept."""

    cdef const double[::1] complements
    cdef const double[:, :, ::1] mass
    cdef bint causal
    cdef int output_count, order
    cdef double[:, :, ::1] inverses
    cdef double[:, ::1] schur_update, product
    cdef int[::1] pivots

    def __init__(self, complements, mass, bint causal):
        self.complements = complements
        self.mass = mass
        self.causal = causal
        self.output_count = mass.shape[2]
        self.order = 2 * mass.shape[2]
        self.inverses = np.empty((len(complements), self.order, self.order))
        self.pivots = np.empty(self.order, np.intc)
        self.schur_update = np.empty((self.order, self.order))
        self.product = np.empty((self.order, self.order))

    cdef inline double compute_innovation_variance(self, Py_ssize_t j) noexcept nogil:
        return 1 if self.causal else self.complements[j] * (2 - self.complements[j])

    cdef int invert_pivot(self, Py_ssize_t j, const double* variances) noexcept nogil:
        """Store the inverse W for knot j, and return LAPACK's status."""
        cdef int a, b
        cdef int status = 0
        cdef int T = self.output_count
        cdef int entry_count = self.order * self.order
        cdef double decay = 0 if self.causal else 1 - self.complements[j]
        cdef double* W = &self.inverses[j, 0, 0]
        for a in range(T):
            add_scaled_vector(&self.schur_update[a, 0], variances + a * T, -1, T)
            self.schur_update[T + a, T + a] += self.mass[j + 1, 0, a]
        for b in range(entry_count):
            W[b] = self.compute_innovation_variance(j) * (&self.schur_update[0, 0])[b]
        for a in range(T):
            self.inverses[j, a, T + a] += decay * decay
            self.inverses[j, T + a, a] += decay * decay
        dgetrf(&self.order, &self.order, W, &self.order, &self.pivots[0], &status)
        if not status:
            dgetri(&self.order, W, &self.order, &self.pivots[0], &self.product[0, 0], &entry_count, &status)
        return status

    cdef void eliminate_knot(self, Py_ssize_t j) noexcept nogil:
        """Compute `schur_update` for knot j + 1."""
        cdef int a, b
        cdef int T = self.output_count
        cdef double inverse_vv, mass_term
        cdef double decay = 1 - self.complements[j]
        cdef double variance = self.compute_innovation_variance(j)
        cdef const double* cross = &self.mass[j + 1, 1, 0]
        if not self.causal:
            multiply_square(
                &self.inverses[j, 0, 0], &self.schur_update[0, 0], self.order, self.order, &self.product[0, 0]
            )
        for a in range(T):
            for b in range(T):
                inverse_vv = (self.inverses[j, T + a, T + b] + self.inverses[j, T + b, T + a]) / 2
                if self.causal:
                    self.schur_update[a, b] = -inverse_vv
                    continue
                self.schur_update[a, b] = (self.product[T + a, b] + self.product[T + b, a]) / 2
                self.schur_update[a, T + b] = self.product[T + a, T + b] + decay * inverse_vv * cross[b]
                self.schur_update[T + b, a] = self.schur_update[a, T + b]
                mass_term = self.inverses[j, a, T + b] * cross[b] + self.inverses[j, b, T + a] * cross[a]
                mass_term = decay * mass_term - variance * cross[a] * inverse_vv * cross[b]
                self.schur_update[T + a, T + b] = (self.product[a, T + b] + self.product[b, T + a]) / 2 + mass_term
        for a in range(T):
            if self.causal:
                self.schur_update[T + a, T + a] = 0
            else:
                self.schur_update[T + a, T + a] += self.mass[j + 1, 2, a]

    cdef void subtract_coupling(
        self, Py_ssize_t j, const double* u, Py_ssize_t k, bint transposed, double* out
    ) noexcept nogil:
        """Subtract from `out` D times the off-diagonal block of pivot j, or its transpose, times the k columns `u`."""
        cdef Py_ssize_t a, start
        cdef Py_ssize_t offset = self.output_count * k
        cdef double decay = 1 - self.complements[j]
        cdef double variance = self.compute_innovation_variance(j)
        if transposed or not self.causal:
            add_scaled_vector(out, u + offset, decay, offset)
        if not (transposed and self.causal):
            add_scaled_vector(out + offset, u, decay, offset)
        for a in range(self.output_count):
            start = offset + a * k
            add_scaled_vector(out + start, u + start, -variance * self.mass[j + 1, 1, a], k)

    def solve_system(self, const double[:, :, ::1] variances, double[:, :, ::1] rhs):
        """Overwrite the (s, 2 T, k) `rhs` with the solution, and return whether every pivot was invertible."""
        cdef Py_ssize_t j, a
        cdef Py_ssize_t size = rhs.shape[0]
        cdef int k = rhs.shape[2]
        cdef int status = 0
        cdef double[:, ::1] work = np.empty((self.order, k))
        self.schur_update[:] = 0
        for a in range(self.output_count):
            self.schur_update[a, self.output_count + a] = 1
            self.schur_update[self.output_count + a, a] = 1
            self.schur_update[self.output_count + a, self.output_count + a] = self.mass[0, 2, a]
        with nogil:
            for j in range(size):
                if (j + 1) % INTERRUPT_CHECK_INTERVAL == 0:
                    check_interrupt()
                status |= self.invert_pivot(j, &variances[j, 0, 0])
                if j + 1 < size:
                    self.eliminate_knot(j)
                    multiply_square(&self.inverses[j, 0, 0], &rhs[j, 0, 0], self.order, k, &work[0, 0])
                    self.subtract_coupling(j, &work[0, 0], k, True, &rhs[j + 1, 0, 0])
            for j in range(size - 1, -1, -1):
                memset(&work[0, 0], 0, self.order * k * sizeof(double))
                add_scaled_vector(&work[0, 0], &rhs[j, 0, 0], self.compute_innovation_variance(j), self.order * k)
                if j + 1 < size:
                    self.subtract_coupling(j, &rhs[j + 1, 0, 0], k, False, &work[0, 0])
                multiply_square(&self.inverses[j, 0, 0], &work[0, 0], self.order, k, &rhs[j, 0, 0])
        return not status


cdef inline void multiply_square(
    const double* a, const double* b, int order, int k, double* out
) noexcept nogil:
    """Set `out` to a @ b, where `a` is square and `b` has k columns, all in C order."""
    cdef double one = 1
    cdef double zero = 0
    dgemm("N", "N", &k, &order, &order, &one, <double*>b, &k, <double*>a, &order, &zero, out, &k)
