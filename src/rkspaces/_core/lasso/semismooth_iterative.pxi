# The Newton system for a smooth norm as the loss, when only that loss couples the outputs.
#
# Each block of W is then a diagonal matrix minus a rank-one term. The diagonal alone gives a separable system, which
# preconditions conjugate gradients. The more outputs there are, the better that preconditioner is.

cdef enum:
    MAX_CG_ITERATIONS = 80

cdef const double CG_SQUARED_RTOL = 1e-18
# The preconditioner keeps a weight while its ratio to the true one is within these limits, which saves updates.
cdef const double MIN_WEIGHT_RATIO = 0.6
cdef const double MAX_WEIGHT_RATIO = 1.6


cdef void compute_rank_one_weights(ProximalVariable residual, double rho, double* W) noexcept nogil:
    """Write d and then u to `W`, where diag(d) - u u' inverts each block of rho I + step J, by Sherman-Morrison."""
    cdef Py_ssize_t i, start
    cdef int t, block_size = residual.prox.block_size
    cdef double* d
    cdef double* u
    cdef double v, denominator, scale
    for i in range(residual.prox.block_count):
        start = i * block_size
        d = W + start
        u = W + residual.length + start
        denominator = 1
        for t in range(block_size):
            v = copysign(get_rank_one_term(residual, i, t), residual.argument[start + t])
            d[t] = 1 / (rho + residual.step * get_diagonal_term(residual, i, t))
            u[t] = d[t] * v
            denominator += residual.step * v * u[t]
        scale = sqrt(residual.step / denominator)
        for t in range(block_size):
            u[t] *= scale


cdef void apply_rank_one_weights(
    const double* W, Py_ssize_t length, Py_ssize_t block_size, const double* values, double* out
) noexcept nogil:
    """Set `out` to the product of a result of `compute_rank_one_weights` with `values`, which has this `length`."""
    cdef Py_ssize_t i, k
    cdef const double* u = W + length
    cdef double projection
    for i in range(length // block_size):
        projection = compute_dot_product(u + i * block_size, values + i * block_size, block_size)
        for k in range(i * block_size, (i + 1) * block_size):
            out[k] = W[k] * values[k] - projection * u[k]


cdef class IterativeSystem(NewtonSystem):
    """The system by conjugate gradients. The operator of the `preconditioner` holds only the `diagonal` of W.

    W is a result of `compute_rank_one_weights`. `direction_image` is the preconditioner's matrix times `direction`,
    and is updated by a recurrence.
    """

    cdef SeparableSystem preconditioner
    cdef const double* W
    cdef double[::1] diagonal, values, weighted_values
    cdef double[::1] residual, preconditioned, direction, direction_image, product

    def __init__(self, SeparableSystem preconditioner):
        self.preconditioner = preconditioner
        self.operator = preconditioner.operator
        value_count = self.operator.row_count * self.operator.length
        coef_count = self.operator.size * self.operator.length
        self.diagonal, self.values, self.weighted_values = np.zeros((3, value_count))
        self.residual, self.preconditioned = np.zeros((2, coef_count))
        self.direction, self.direction_image, self.product = np.zeros((3, coef_count))

    cdef int set_weights(self, const double* W, bint recompute) except -1 nogil:
        cdef Py_ssize_t k, count = self.diagonal.shape[0]
        cdef double weight
        self.W = W
        for k in range(count):
            weight = max(W[k] - W[count + k] * W[count + k], 0)
            if not MIN_WEIGHT_RATIO * weight < self.diagonal[k] < MAX_WEIGHT_RATIO * weight:
                self.diagonal[k] = weight
        return self.operator.set_weights(&self.diagonal[0], False)

    cdef int factorize_matrix(self, ProximalVariable coef) except -1 nogil:
        return self.preconditioner.factorize_matrix(coef)

    cdef void multiply_direction(self) noexcept nogil:
        """Set `product` to the matrix times `direction`, as `direction_image` + D' (W - diagonal) D `direction`."""
        cdef Py_ssize_t k, count = self.values.shape[0]
        self.operator.apply_design(&self.direction[0], &self.values[0])
        apply_rank_one_weights(self.W, count, self.operator.length, &self.values[0], &self.weighted_values[0])
        for k in range(count):
            self.weighted_values[k] -= self.diagonal[k] * self.values[k]
        self.operator.apply_adjoint(&self.weighted_values[0], &self.product[0])
        for k in range(self.product.shape[0]):
            self.product[k] += self.direction_image[k]

    cdef void solve_system(self, double* coef) noexcept nogil:
        cdef Py_ssize_t k, count = self.residual.shape[0]
        cdef double squared_norm = 0, previous_squared_norm, initial_squared_norm = 0, alpha, beta
        cdef int iteration
        memcpy(&self.residual[0], coef, count * sizeof(double))
        memset(coef, 0, count * sizeof(double))
        for iteration in range(MAX_CG_ITERATIONS):
            memcpy(&self.preconditioned[0], &self.residual[0], count * sizeof(double))
            self.preconditioner.solve_system(&self.preconditioned[0])
            previous_squared_norm = squared_norm
            squared_norm = compute_dot_product(&self.residual[0], &self.preconditioned[0], count)
            if not iteration:
                initial_squared_norm = squared_norm
            if not squared_norm > CG_SQUARED_RTOL * initial_squared_norm:
                return
            beta = squared_norm / previous_squared_norm if iteration else 0
            for k in range(count):
                self.direction[k] = self.preconditioned[k] + beta * self.direction[k]
                self.direction_image[k] = self.residual[k] + beta * self.direction_image[k]
            self.multiply_direction()
            alpha = squared_norm / compute_dot_product(&self.direction[0], &self.product[0], count)
            for k in range(count):
                coef[k] += alpha * self.direction[k]
                self.residual[k] -= alpha * self.product[k]
