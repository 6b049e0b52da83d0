# The Newton system for any operator and loss, with one unknown for each direction in the range of a row's Jacobian.

cdef enum:
    # LAPACK's optimal workspace for `dgeqrf`: a block of columns, and the triangular factor of a block reflector.
    QR_BLOCK_SIZE = 64
    QR_EXTRA_WORK = (QR_BLOCK_SIZE + 1) * QR_BLOCK_SIZE

cdef const double JACOBIAN_RANK_TOL = 1e-14  # absolute, since the Jacobian of a proximal map has norm at most 1


cdef class NewtonSystem:
    """The operator L (I + L' D' W D L)^-1 L', where L L' is the penalty's Jacobian with each row times its step."""

    cdef DesignOperator operator

    cdef int set_weights(self, const double* W, bint recompute) except -1 nogil:
        """Set W. `recompute` indicates that most of its entries have changed."""
        return self.operator.set_weights(W, recompute)

    cdef int factorize_matrix(self, ProximalVariable coef) except -1 nogil:
        """Factorize the system at the argument of `coef` that was mapped last. Return 1 on failure."""
        return 1

    cdef void solve_system(self, double* coef) noexcept nogil:
        """Apply the operator to `coef` in place."""


cdef class GeneralSystem(NewtonSystem):
    """The system as one dense matrix of this `order`.

    Column i of L is `directions[i]` in the row `row_indices[i]`. `mixed_directions[i]` is it after the mixing.
    """

    cdef int order
    cdef int[::1] row_indices
    cdef double[:, ::1] directions, mixed_directions, jacobian, products
    cdef double[::1] matrix, rhs

    def __init__(self, DesignOperator operator):
        self.operator = operator
        length = operator.length
        max_order = operator.size * length
        self.row_indices = np.empty(max_order, np.intc)
        self.rhs = np.empty(max_order)
        self.directions, self.mixed_directions = np.empty((2, max_order, length))
        self.jacobian = np.empty((length, length))
        self.products = np.empty((length, operator.size))
        self.matrix = np.empty((max_order, max_order)).reshape(-1)

    cdef void add_directions(self, int j, double step) noexcept nogil:
        """Append the directions of row `j`, from a pivoted Cholesky factorization of `jacobian`."""
        cdef int a, b, pivot, _, length = self.operator.length
        cdef double* direction
        cdef double* mixed_direction
        cdef double pivot_root
        for _ in range(length):
            pivot = 0
            for a in range(length):
                if self.jacobian[a, a] > self.jacobian[pivot, pivot]:
                    pivot = a
            if not self.jacobian[pivot, pivot] > JACOBIAN_RANK_TOL:
                return
            direction = &self.directions[self.order, 0]
            mixed_direction = &self.mixed_directions[self.order, 0]
            pivot_root = sqrt(self.jacobian[pivot, pivot])
            for a in range(length):
                direction[a] = self.jacobian[pivot, a] / pivot_root
            for a in range(length):
                for b in range(length):
                    self.jacobian[a, b] -= direction[a] * direction[b]
            for a in range(length):
                direction[a] *= sqrt(step)
            for a in range(length):
                if j < self.operator.mixed_count:
                    mixed_direction[a] = compute_dot_product(&self.operator.mixing[a, 0], direction, length)
                else:
                    mixed_direction[a] = direction[a]
            self.row_indices[self.order] = j
            self.order += 1

    cdef void collect_directions(self, ProximalVariable coef) noexcept nogil:
        """Collect the directions of all active rows, in descending row order."""
        cdef int j, start
        self.order = 0
        for j in reversed(range(self.operator.size)):
            if (<NormMap>coef.prox).active_mask[j]:
                start = j * self.operator.length
                coef.prox.compute_jacobian(j, &coef.argument[start], &coef.image[start], &self.jacobian[0, 0])
                self.add_directions(j, coef.step * coef.step_scales[start])

    cdef void fill_column(self, int i) noexcept nogil:
        """Compute column `i` of the lower triangle of `matrix`."""
        cdef int a, b, k, length = self.operator.length
        cdef int j = self.row_indices[i]
        cdef double* column = &self.matrix[<Py_ssize_t>i * self.order]
        cdef double* products
        cdef const double* normal_row
        cdef double weight
        memset(column + i, 0, (self.order - i) * sizeof(double))
        column[i] = 1
        for b in range(length):
            products = &self.products[b, 0]
            memset(products, 0, (j + 1) * sizeof(double))
            for a in range(length):
                normal_row = self.operator.get_normal_row(a, b, j)
                weight = self.mixed_directions[i, a]
                if normal_row != NULL and weight:
                    for k in range(j + 1):
                        products[k] += weight * normal_row[k]
            for k in range(i, self.order):
                column[k] += products[self.row_indices[k]] * self.mixed_directions[k, b]

    cdef int factorize_matrix(self, ProximalVariable coef) except -1 nogil:
        cdef int i
        self.collect_directions(coef)
        for i in range(self.order):
            self.fill_column(i)
        return factorize_cholesky(&self.matrix[0], self.order, self.order)

    cdef void solve_system(self, double* coef) noexcept nogil:
        cdef int i, length = self.operator.length
        for i in range(self.order):
            self.rhs[i] = compute_dot_product(&self.directions[i, 0], coef + self.row_indices[i] * length, length)
        solve_cholesky(&self.matrix[0], self.order, &self.rhs[0])
        self.combine_directions(coef)

    cdef void combine_directions(self, double* coef) noexcept nogil:
        """Set `coef` to L `rhs`."""
        cdef int i, a, length = self.operator.length
        memset(coef, 0, self.operator.size * length * sizeof(double))
        for i in range(self.order):
            for a in range(length):
                coef[self.row_indices[i] * length + a] += self.rhs[i] * self.directions[i, a]


cdef class QRSystem(GeneralSystem):
    """The system by QR factorization of [F D L; I], with F'F = W, for when I is negligible beside L' D' W D L.

    The Newton direction is F' times the residual of a least-squares problem, which Q gives accurately.
    """

    cdef double[::1] single_direction, reflector_scales, work, weight_factors
    cdef int block_size

    def __init__(self, DesignOperator operator, int block_size):
        super().__init__(operator)
        max_order = operator.size * operator.length
        equation_count = operator.row_count * operator.length
        self.matrix = np.empty((max_order, equation_count + max_order)).reshape(-1)
        self.rhs = np.empty(equation_count + max_order)
        self.single_direction, self.reflector_scales = np.zeros((2, max_order))
        self.work = np.empty(QR_BLOCK_SIZE * max_order + QR_EXTRA_WORK)
        self.weight_factors = np.empty(equation_count * block_size)
        self.block_size = block_size

    cdef void whiten_values(self, bint transpose, double* values) noexcept nogil:
        """Multiply `values` in place by F, or by F' with `transpose`."""
        cdef Py_ssize_t i
        cdef int n = self.block_size
        cdef char operation = b"N" if transpose else b"T"
        for i in range(self.operator.row_count * self.operator.length // n):
            if n == 1:
                values[i] *= self.weight_factors[i]
            else:
                dtrmv("L", &operation, "N", &n, &self.weight_factors[i * n * n], &n, values + i * n, &UNIT_STRIDE)

    cdef int factorize_weights(self, const double* W) except -1 nogil:
        """Compute F from `W`, which is NULL for the identity. Return 1 on failure."""
        cdef Py_ssize_t k
        cdef int n = self.block_size
        for k in range(self.weight_factors.shape[0]):
            self.weight_factors[k] = 1 if W == NULL else W[k]
        if W != NULL:
            for k in range(self.operator.row_count * self.operator.length // n):
                if factorize_cholesky(&self.weight_factors[k * n * n], n, n):
                    return 1
        return 0

    cdef int compute_qr(self, const double* W) except -1 nogil:
        """Factorize [F D L; I] for the collected directions. `W` is NULL for the identity. Return 1 on failure."""
        cdef int i, info = 0, length = self.operator.length, work_size = self.work.shape[0]
        cdef int equation_count = self.operator.row_count * length
        cdef int height = equation_count + self.order
        cdef double* column
        cdef double* row
        if self.factorize_weights(W):
            return 1
        for i in range(self.order):
            column = &self.matrix[<Py_ssize_t>i * height]
            row = &self.single_direction[self.row_indices[i] * length]
            memcpy(row, &self.directions[i, 0], length * sizeof(double))
            self.operator.apply_design(&self.single_direction[0], column)
            memset(row, 0, length * sizeof(double))
            self.whiten_values(False, column)
            memset(column + equation_count, 0, self.order * sizeof(double))
            column[equation_count + i] = 1
        dgeqrf(&height, &self.order, &self.matrix[0], &height, &self.reflector_scales[0], &self.work[0], &work_size,
               &info)
        return check_interrupt_after(<double>height * self.order * self.order)

    cdef void solve_least_squares(
        self, const double* negative_gradient, double* direction, double* coef
    ) noexcept nogil:
        """Write the Newton `direction`, and the change `coef` in the coefficients along it."""
        cdef int i, info = 0, rhs_count = 1
        cdef int equation_count = self.operator.row_count * self.operator.length
        cdef int height = equation_count + self.order
        cdef double* rhs = &self.rhs[0]
        memcpy(rhs, negative_gradient, equation_count * sizeof(double))
        memset(rhs + equation_count, 0, self.order * sizeof(double))
        self.whiten_values(False, rhs)
        dorm2r("L", "T", &height, &rhs_count, &self.order, &self.matrix[0], &height, &self.reflector_scales[0], rhs,
               &height, &self.work[0], &info)
        memset(rhs, 0, self.order * sizeof(double))
        dorm2r("L", "N", &height, &rhs_count, &self.order, &self.matrix[0], &height, &self.reflector_scales[0], rhs,
               &height, &self.work[0], &info)
        self.whiten_values(True, rhs)
        memcpy(direction, rhs, equation_count * sizeof(double))
        for i in range(self.order):
            rhs[i] = -rhs[equation_count + i]
        self.combine_directions(coef)
