# Proximal maps of block-separable functions: the penalty on the coefficients, and the loss on the residuals.


cdef class ProximalMap:
    """The proximal map of a sum of convex functions of `block_count` blocks, each of `block_size` doubles."""

    cdef readonly Py_ssize_t block_count
    cdef readonly int block_size

    cdef int apply_map(self, const double* x, double step, double* out) except -1 nogil:
        """Set `out` to the proximal map of `step` times the function at `x`."""
        return 0

    cdef int prepare_jacobian(self, const double* x, const double* out, double step) except -1 nogil:
        """Prepare `compute_jacobian` at the point that was mapped last."""
        return 0

    cdef void compute_jacobian(self, Py_ssize_t i, const double* x, const double* out, double* matrix) noexcept nogil:
        """Write the Jacobian of block `i`, whose argument and image are `x` and `out`, to `matrix`."""

    cdef bint apply_jacobian(self, const double* x, const double* change, double* out) noexcept nogil:
        """Set `out` to the Jacobian at `x` times `change` and return True, if that is possible in linear time."""
        return False

    cdef const double* get_diagonal_jacobian(self) noexcept nogil:
        """Return the diagonal of the whole Jacobian, or NULL if the Jacobian is not diagonal."""
        return NULL


cdef class NormMap(ProximalMap):
    """The map for the sum of `thresholds` times the p-norms of rows of `entry_count` real or complex entries."""

    cdef const double[::1] thresholds
    cdef double[:, ::1] jacobian_terms  # for each row, a and then v, as `apply_row_prox` writes them
    cdef char[::1] active_mask
    cdef int entry_count, part_count
    cdef double p

    def __init__(self, const double[::1] thresholds, int entry_count, int part_count, double p):
        self.thresholds = thresholds
        self.entry_count = entry_count
        self.part_count = part_count
        self.p = p
        self.block_count = len(thresholds)
        self.block_size = entry_count * part_count
        self.jacobian_terms = np.zeros((self.block_count + 1, 2 * entry_count))
        self.active_mask = np.zeros(self.block_count, np.int8)

    cdef int apply_map(self, const double* x, double step, double* out) except -1 nogil:
        cdef Py_ssize_t i, start
        for i in range(self.block_count):  # row i + 1 of `jacobian_terms` is the scratch space of row i
            start = i * self.block_size
            self.active_mask[i] = apply_row_prox(x + start, self.entry_count, self.part_count, self.p,
                                                 step * self.thresholds[i], out + start, &self.jacobian_terms[i, 0])
        return 0

    cdef void compute_jacobian(self, Py_ssize_t i, const double* x, const double* out, double* matrix) noexcept nogil:
        cdef const double* a = &self.jacobian_terms[i, 0]
        if self.active_mask[i]:
            compute_row_jacobian(x, out, a, a + self.entry_count, self.entry_count, self.part_count, matrix)
        else:
            memset(matrix, 0, self.block_size * self.block_size * sizeof(double))

    cdef bint apply_jacobian(self, const double* x, const double* change, double* out) noexcept nogil:
        if self.part_count != 1:
            return False
        cdef Py_ssize_t i, t, start
        cdef const double* a
        cdef const double* v
        cdef double projection
        for i in range(self.block_count):
            start = i * self.block_size
            if not self.active_mask[i]:
                memset(out + start, 0, self.block_size * sizeof(double))
                continue
            a = &self.jacobian_terms[i, 0]
            v = a + self.entry_count
            projection = 0
            for t in range(self.block_size):
                out[start + t] = copysign(v[t], x[start + t]) if x[start + t] else 0
                projection += out[start + t] * change[start + t]
            for t in range(self.block_size):
                out[start + t] = a[t] * change[start + t] + projection * out[start + t]
        return True


cdef class ElementwiseMap(ProximalMap):
    """A map of single entries that preserves the phase of complex ones. `derivatives` are those of the moduli."""

    cdef double[::1] derivatives

    cdef void compute_jacobian(self, Py_ssize_t i, const double* x, const double* out, double* matrix) noexcept nogil:
        compute_row_jacobian(x, out, &self.derivatives[i], &ZERO, 1, self.block_size, matrix)

    cdef const double* get_diagonal_jacobian(self) noexcept nogil:
        return &self.derivatives[0] if self.block_size == 1 else NULL


cdef void apply_real_huber_prox(
    const double* x, const double* weights, Py_ssize_t count, double delta, double step, double* out,
    double* derivatives
) noexcept nogil:
    """Apply the proximal map of `HuberMap` to real entries, without branches so that the loop is vectorized."""
    cdef Py_ssize_t i
    cdef double scale, quadratic_value, linear_value, value
    for i in range(count):
        value = x[i]
        scale = weights[i] / (weights[i] + step)
        quadratic_value = scale * fabs(value)
        linear_value = fabs(value) - step * delta
        derivatives[i] = 1 if linear_value > quadratic_value else scale
        out[i] = copysign(linear_value if linear_value > quadratic_value else quadratic_value, value)


cdef class HuberMap(ElementwiseMap):
    """The map for the sum of w huber(|e| / w) over the entries e and `weights` w. For w = 0, the term is delta |e|."""

    cdef const double[::1] weights
    cdef double delta

    def __init__(self, const double[::1] weights, int part_count, double delta):
        self.weights = weights
        self.delta = delta
        self.block_count = len(weights)
        self.block_size = part_count
        self.derivatives = np.zeros(self.block_count)

    cdef int apply_map(self, const double* x, double step, double* out) except -1 nogil:
        cdef Py_ssize_t i, k
        cdef double modulus, scale
        if self.block_size == 1:
            apply_real_huber_prox(x, &self.weights[0], self.block_count, self.delta, step, out, &self.derivatives[0])
            return 0
        for i in range(self.block_count):
            modulus = compute_modulus(x + i * self.block_size, self.block_size)
            if modulus <= self.delta * (self.weights[i] + step):
                scale = self.weights[i] / (self.weights[i] + step)
                self.derivatives[i] = scale
            else:
                scale = (modulus - step * self.delta) / modulus
                self.derivatives[i] = 1
            for k in range(i * self.block_size, (i + 1) * self.block_size):
                out[k] = scale * x[k]
        return 0


cdef class CallbackMap(ElementwiseMap):
    """A map given by Python functions, which are called with the GIL.

    `compute_image(x, step)` returns an array like `x`, and `compute_derivatives(x, image, step)` one value per entry.
    """

    cdef object compute_image, compute_derivatives

    def __init__(self, Py_ssize_t entry_count, int part_count, compute_image, compute_derivatives):
        self.block_count = entry_count
        self.block_size = part_count
        self.compute_image = compute_image
        self.compute_derivatives = compute_derivatives

    cdef int apply_map(self, const double* x, double step, double* out) except -1 nogil:
        cdef Py_ssize_t length = self.block_count * self.block_size
        with gil:
            argument = np.array(<double[:length]><double*>x)
            np.asarray(<double[:length]>out)[:] = self.compute_image(argument, step)
        return 0

    cdef int prepare_jacobian(self, const double* x, const double* out, double step) except -1 nogil:
        cdef Py_ssize_t length = self.block_count * self.block_size
        with gil:
            argument = np.array(<double[:length]><double*>x)
            image = np.array(<double[:length]><double*>out)
            self.derivatives = self.compute_derivatives(argument, image, step)
        return 0
