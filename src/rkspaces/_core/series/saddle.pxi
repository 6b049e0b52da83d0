# Ridge regression on the knots of a first-order Markov kernel, for each output independently.
#
# With the tridiagonal mass matrix M, the inverse P of the knots' Gram matrix, and the variances E of the
# coefficients, the values v at the knots and the correlations g of the residual solve the saddle-point system
#
#     M v + P' g = rhs,    P v - E g = 0.
#
# This is block tridiagonal in u = (g, v). The entries of P diverge as knots approach each other, so the elimination is
# expressed in the decays, where it adds only positive numbers. An intercept borders the system.

cdef enum:
    GG, GV, VV, VG


cdef class Saddle:
    """The system for knots with the decays 1 - `complements` and the (s + 1, 3, T) `mass` of each cell.

    `border` (s, 2, T) is the intercept's column and `corner` (T,) its diagonal entry, or None without an intercept.
    """

    cdef Py_ssize_t size, output_count
    cdef bint causal, bordered
    cdef const double[::1] complements, corner
    cdef const double[:, :, ::1] mass, border
    cdef double[:, :, ::1] inverse  # of each pivot
    cdef double[:, :, ::1] transfer  # u_j = inverse_j rhs_j + transfer_j u_(j + 1)
    cdef double[:, :, ::1] border_solution  # the solution with `border` as the right-hand side
    cdef double[::1] inverse_corner  # 1 over the intercept's pivot
    cdef double[:, ::1] schur_update

    def __init__(self, complements, mass, bint causal, border, corner):
        self.size = len(mass) - 1
        self.output_count = mass.shape[2]
        self.causal = causal
        self.bordered = corner is not None
        self.complements = complements
        self.mass = mass
        self.border = border
        self.corner = corner
        self.inverse = np.empty((self.size, 3, self.output_count))
        self.transfer = np.zeros((self.size, 4, self.output_count))
        self.border_solution = np.empty((self.size * self.bordered, 2, self.output_count))
        self.inverse_corner = np.zeros(self.output_count)
        self.schur_update = np.empty((3, self.output_count))

    cdef inline void eliminate_knot(self, Py_ssize_t j, Py_ssize_t t, double variance) noexcept nogil:
        """Eliminate knot j of output t, to whose pivot the earlier knots add `schur_update` = [[-e, p], [p, m]]."""
        cdef double complement = self.complements[j]
        cdef double decay = 1 - complement
        cdef double innovation_variance = complement * (2 - complement)
        cdef double cross = self.mass[j + 1, 1, t]
        cdef double e = self.schur_update[GG, t] + variance
        cdef double p = self.schur_update[GV, t]
        cdef double m = self.schur_update[VV, t] + self.mass[j + 1, 0, t]
        cdef double off_diagonal = innovation_variance * p + decay * decay
        cdef double scale = 1 / (off_diagonal * off_diagonal + innovation_variance * innovation_variance * m * e)
        self.inverse[j, GG, t] = -innovation_variance * innovation_variance * m * scale
        self.inverse[j, VV, t] = innovation_variance * innovation_variance * e * scale
        self.inverse[j, GV, t] = innovation_variance * off_diagonal * scale
        self.transfer[j, GG, t] = decay * off_diagonal * scale
        self.transfer[j, VG, t] = decay * innovation_variance * e * scale
        self.transfer[j, GV, t] = -innovation_variance * (off_diagonal * cross + decay * m) * scale
        self.transfer[j, VV, t] = (decay * off_diagonal - innovation_variance * innovation_variance * e * cross) * scale
        self.schur_update[GG, t] = decay * decay * e * scale
        self.schur_update[GV, t] = (off_diagonal * p + innovation_variance * e * (m + decay * cross)) * scale
        m = cross * self.transfer[j, VV, t] + decay * (off_diagonal * cross + decay * m) * scale
        self.schur_update[VV, t] = max(self.mass[j + 1, 2, t] + m, 0)

    cdef inline void eliminate_causal_knot(self, Py_ssize_t j, Py_ssize_t t, double variance) noexcept nogil:
        cdef double e = self.schur_update[GG, t] + variance
        cdef double m = self.mass[j + 1, 0, t]
        cdef double scale = 1 / (1 + m * e)
        self.inverse[j, GG, t] = -m * scale
        self.inverse[j, GV, t] = scale
        self.inverse[j, VV, t] = e * scale
        self.transfer[j, GG, t] = scale
        self.transfer[j, VG, t] = e * scale
        self.schur_update[GG, t] = e * scale

    cdef void factorize_system(self, const double* variances) noexcept nogil:
        """Factorize the system for the (s, T) diagonals `variances` of E."""
        cdef Py_ssize_t j, t
        cdef Py_ssize_t T = self.output_count
        for t in range(T):
            self.schur_update[GG, t] = 0
            self.schur_update[GV, t] = 1
            self.schur_update[VV, t] = self.mass[0, 2, t]
        for j in range(self.size):
            for t in range(T):
                if self.causal:
                    self.eliminate_causal_knot(j, t, variances[j * T + t])
                else:
                    self.eliminate_knot(j, t, variances[j * T + t])
        if self.bordered:
            memcpy(&self.border_solution[0, 0, 0], &self.border[0, 0, 0], 2 * self.size * T * sizeof(double))
            self.solve_unbordered(&self.border_solution[0, 0, 0])
            memcpy(&self.inverse_corner[0], &self.corner[0], T * sizeof(double))
            self.subtract_border_product(&self.border_solution[0, 0, 0], &self.inverse_corner[0])
            for t in range(T):
                self.inverse_corner[t] = 1 / self.inverse_corner[t] if self.inverse_corner[t] > 0 else 0

    cdef void subtract_border_product(self, const double* u, double* sums) noexcept nogil:
        cdef Py_ssize_t j, t
        cdef Py_ssize_t T = self.output_count
        cdef const double* border = &self.border[0, 0, 0]
        for j in range(2 * self.size):
            for t in range(T):
                sums[t] -= border[j * T + t] * u[j * T + t]

    cdef void solve_unbordered(self, double* u) noexcept nogil:
        """Solve in place, without the border."""
        cdef Py_ssize_t j, t
        cdef Py_ssize_t T = self.output_count
        cdef double rhs_g, rhs_v
        cdef double* g
        cdef double* v
        for j in range(self.size):
            g = u + 2 * j * T
            v = u + (2 * j + 1) * T
            if j + 1 < self.size:
                for t in range(T):
                    g[2 * T + t] += self.transfer[j, GG, t] * g[t] + self.transfer[j, VG, t] * v[t]
                    v[2 * T + t] += self.transfer[j, GV, t] * g[t] + self.transfer[j, VV, t] * v[t]
            for t in range(T):
                rhs_g = g[t]
                rhs_v = v[t]
                g[t] = self.inverse[j, GG, t] * rhs_g + self.inverse[j, GV, t] * rhs_v
                v[t] = self.inverse[j, GV, t] * rhs_g + self.inverse[j, VV, t] * rhs_v
        for j in range(self.size - 2, -1, -1):
            g = u + 2 * j * T
            v = u + (2 * j + 1) * T
            for t in range(T):
                g[t] += self.transfer[j, GG, t] * g[2 * T + t] + self.transfer[j, GV, t] * v[2 * T + t]
                v[t] += self.transfer[j, VG, t] * g[2 * T + t] + self.transfer[j, VV, t] * v[2 * T + t]

    cdef void solve_system(self, double* u, double* intercept) noexcept nogil:
        """Overwrite the right-hand sides `u` (s, 2, T) and `intercept` (T,) with the solution."""
        cdef Py_ssize_t j, t
        cdef Py_ssize_t T = self.output_count
        self.solve_unbordered(u)
        if self.bordered:
            self.subtract_border_product(u, intercept)
        for t in range(T):
            intercept[t] *= self.inverse_corner[t]
        if not self.bordered:
            return
        for j in range(self.size):
            for t in range(T):
                u[2 * j * T + t] -= intercept[t] * self.border_solution[j, 0, t]
                u[(2 * j + 1) * T + t] -= intercept[t] * self.border_solution[j, 1, t]
