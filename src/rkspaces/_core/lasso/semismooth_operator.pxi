# The design D on a working set as a real operator, and the normal matrix D' W D.

cdef enum:
    PANEL_SIZE = 256  # rows that one matrix product adds to D' W D


cdef class DesignOperator:
    """A linear map from coefficients (size, length) to values (row_count, length).

    The first `mixed_count` rows of coefficients are multiplied by `mixing`, which gives V. Column a of the values is
    `matrices[matrix_indices[a]]` times column a of V. If `matrix_indices` is None, the operator is dense: one matrix
    maps the concatenated columns of V to all the values. Finally the values are multiplied by `value_scales`, if given.

    Block (a, b) of D' W D, before the mixing, starts at `normal_offsets[a, b]` in `normal_buffer`, or is zero if that
    offset is negative. Only its lower triangle is read. If `normals` gives the normal matrix of each matrix, W is the
    identity. Otherwise W is block diagonal with blocks of order `block_size`, and `set_weights` sets it.
    """

    cdef const double[:, :, ::1] matrices
    cdef const double[:, ::1] mixing, value_scales
    cdef const int[::1] matrix_indices
    cdef readonly int row_count, size, length
    cdef int mixed_count, block_size, stride
    cdef bint is_dense, is_scaled, has_gram, has_diagonal_mixing
    cdef Py_ssize_t[:, ::1] normal_offsets
    cdef double[::1] normal_buffer, V, values, weights, weight_changes, gram
    cdef double[:, ::1] panel

    def __init__(self, matrices, matrix_indices, mixing, int mixed_count, value_scales, normals, int block_size):
        self.matrices = matrices
        self.matrix_indices = matrix_indices
        self.mixing = mixing
        self.mixed_count = mixed_count
        self.value_scales = value_scales
        self.block_size = block_size
        self.is_dense = matrix_indices is None
        self.is_scaled = value_scales is not None
        self.has_diagonal_mixing = np.count_nonzero(mixing) == np.count_nonzero(mixing.diagonal())
        self.length = len(mixing)
        self.stride = matrices.shape[2]
        coupled_count = self.length if self.is_dense else 1
        self.row_count = matrices.shape[1] // coupled_count
        self.size = matrices.shape[2] // coupled_count
        self.V = np.empty(self.size * self.length)
        self.values = np.empty(self.row_count * self.length)
        offsets = self.compute_normal_offsets(None if normals is None else matrix_indices)
        self.normal_offsets = offsets
        if normals is not None:
            self.normal_buffer = normals.reshape(-1)
            return
        self.normal_buffer = np.zeros(self.stride ** 2 if self.is_dense else offsets.max() + self.size ** 2)
        self.weights, self.weight_changes = np.zeros((2, self.row_count * self.length * block_size))
        self.panel = np.empty((2 * PANEL_SIZE, self.stride))
        self.gram = np.zeros(self.size ** 2)

    cdef object compute_normal_offsets(self, normal_indices):
        """Return `normal_offsets`. `normal_indices` gives each output's matrix in `normals`, or is None."""
        a, b = np.indices((self.length, self.length), np.intp)
        if self.is_dense:
            return (a * self.stride + b) * self.size
        if normal_indices is not None:
            return np.where(a == b, normal_indices.astype(np.intp) * self.size ** 2, -1)
        # The pairs of outputs within each block of W are stored as a packed lower triangle.
        row_block, row = np.divmod(np.maximum(a, b), self.block_size)
        column_block, column = np.divmod(np.minimum(a, b), self.block_size)
        pairs_per_block = self.block_size * (self.block_size + 1) // 2
        pair_indices = row_block * pairs_per_block + row * (row + 1) // 2 + column
        return np.where(row_block == column_block, pair_indices * self.size ** 2, -1)

    def compute_product(self, const double[:, ::1] coef):
        """Return D `coef`."""
        cdef double[:, ::1] values = np.empty((self.row_count, self.length))
        self.apply_design(&coef[0, 0], &values[0, 0])
        return np.asarray(values)

    def compute_adjoint_product(self, const double[:, ::1] values):
        """Return D' `values`."""
        cdef double[:, ::1] coef = np.empty((self.size, self.length))
        self.apply_adjoint(&values[0, 0], &coef[0, 0])
        return np.asarray(coef)

    cdef void apply_matrices(self, bint transpose, double* V, double* values) noexcept nogil:
        """Map `V` (length, size) to `values`, or with `transpose` map `values` to `V`."""
        cdef int a, row_count = self.matrices.shape[1]
        cdef int product_count = 1 if self.is_dense else self.length
        cdef double* G = <double*>&self.matrices[0, 0, 0]
        if not self.is_dense and self.matrices.shape[0] == 1:
            if transpose:
                dgemm("N", "T", &self.size, &self.length, &row_count, &ONE, G, &self.size, values, &self.length, &ZERO,
                      V, &self.size)
            else:
                dgemm("T", "N", &self.length, &row_count, &self.size, &ONE, V, &self.size, G, &self.size, &ZERO, values,
                      &self.length)
            return
        for a in range(product_count):
            if not self.is_dense:
                G = <double*>&self.matrices[self.matrix_indices[a], 0, 0]
            if transpose:
                dgemv("N", &self.stride, &row_count, &ONE, G, &self.stride, values + a, &product_count, &ZERO,
                      V + a * self.size, &UNIT_STRIDE)
            else:
                dgemv("T", &self.stride, &row_count, &ONE, G, &self.stride, V + a * self.size, &UNIT_STRIDE, &ZERO,
                      values + a, &product_count)

    cdef void scale_values(self, double* values) noexcept nogil:
        cdef Py_ssize_t i
        cdef const double* scales
        if self.is_scaled:
            scales = &self.value_scales[0, 0]
            for i in range(self.values.shape[0]):
                values[i] *= scales[i]

    cdef void apply_design(self, const double* coef, double* values) noexcept nogil:
        """Set `values` to D `coef`."""
        cdef int a, j
        if self.has_diagonal_mixing:
            for a in range(self.length):
                for j in range(self.mixed_count):
                    self.V[a * self.size + j] = self.mixing[a, a] * coef[j * self.length + a]
        else:
            dgemm("T", "N", &self.mixed_count, &self.length, &self.length, &ONE, <double*>coef, &self.length,
                  <double*>&self.mixing[0, 0], &self.length, &ZERO, &self.V[0], &self.size)
        for j in range(self.mixed_count, self.size):
            for a in range(self.length):
                self.V[a * self.size + j] = coef[j * self.length + a]
        self.apply_matrices(False, &self.V[0], values)
        self.scale_values(values)

    cdef void apply_adjoint(self, const double* values, double* coef) noexcept nogil:
        """Set `coef` to D' `values`."""
        cdef int a, j
        memcpy(&self.values[0], values, self.values.shape[0] * sizeof(double))
        self.scale_values(&self.values[0])
        self.apply_matrices(True, &self.V[0], &self.values[0])
        if self.has_diagonal_mixing:
            for a in range(self.length):
                for j in range(self.mixed_count):
                    coef[j * self.length + a] = self.mixing[a, a] * self.V[a * self.size + j]
        else:
            dgemm("N", "T", &self.length, &self.mixed_count, &self.length, &ONE, <double*>&self.mixing[0, 0],
                  &self.length, &self.V[0], &self.size, &ZERO, coef, &self.length)
        for j in range(self.mixed_count, self.size):
            for a in range(self.length):
                coef[j * self.length + a] = self.V[a * self.size + j]

    cdef inline const double* get_normal_row(self, int a, int b, int j) noexcept nogil:
        """Return row `j` of block (a, b) of D' W D, or NULL if that block is zero."""
        cdef Py_ssize_t offset = self.normal_offsets[a, b]
        return NULL if offset < 0 else &self.normal_buffer[offset + <Py_ssize_t>j * self.stride]

    cdef int set_weights(self, const double* W, bint recompute) except -1 nogil:
        """Update D' W D for a new `W`, at a cost proportional to the number of changed rows, or `recompute` it."""
        cdef Py_ssize_t i, k, block, start
        cdef int a, b, block_size = self.block_size
        cdef const double* scales
        if recompute:
            memset(&self.normal_buffer[0], 0, self.normal_buffer.shape[0] * sizeof(double))
            memset(&self.weights[0], 0, self.weights.shape[0] * sizeof(double))
        for k in range(self.weights.shape[0]):
            self.weight_changes[k] = W[k] - self.weights[k]
            self.weights[k] = W[k]
        if self.is_scaled:
            scales = &self.value_scales[0, 0]
            for block in range(self.values.shape[0] // block_size):
                start = block * block_size
                for i in range(start, start + block_size):
                    for b in range(block_size):
                        self.weight_changes[i * block_size + b] *= scales[i] * scales[start + b]
        if self.is_dense:
            return self.update_dense_normal()
        for a in range(self.length):
            if recompute and block_size == 1:
                self.apply_majority_weight(a)
            for b in range(a - a % block_size, a + 1):
                self.add_outer_products(&self.weight_changes[a * block_size + b % block_size], self.length * block_size,
                                        &self.normal_buffer[self.normal_offsets[a, b]])
        return 0

    cdef int apply_majority_weight(self, int a) except -1 nogil:
        """If most rows of output `a` have one weight, apply it to all rows by scaling the cached Gram matrix."""
        cdef Py_ssize_t i, vote_count = 0
        cdef double majority_weight = 0
        cdef double* changes = &self.weight_changes[a]
        for i in range(self.row_count):  # the Boyer-Moore majority vote
            if not vote_count:
                majority_weight = changes[i * self.length]
            vote_count += 1 if changes[i * self.length] == majority_weight else -1
        vote_count = 0
        for i in range(self.row_count):
            vote_count += changes[i * self.length] == majority_weight
        if 2 * vote_count < self.row_count:
            return 0
        if not self.has_gram:
            self.add_outer_products(&ONE, 0, &self.gram[0])
            self.has_gram = True
        for i in range(self.row_count):
            changes[i * self.length] -= majority_weight
        for i in range(self.gram.shape[0]):
            self.normal_buffer[self.normal_offsets[a, a] + i] = majority_weight * self.gram[i]
        return 0

    cdef int add_outer_products(self, const double* weights, Py_ssize_t weight_stride, double* out) except -1 nogil:
        """Add each row's weighted outer product to `out`. The second half of `panel` buffers negative weights."""
        cdef int i, j, is_negative
        cdef int[2] counts = [0, 0]
        cdef double weight, root_weight
        cdef double* target
        cdef const double* source
        for i in range(self.row_count):
            weight = weights[i * weight_stride]
            if not weight:
                continue
            is_negative = weight < 0
            target = &self.panel[is_negative * PANEL_SIZE + counts[is_negative], 0]
            source = &self.matrices[0, i, 0]
            root_weight = sqrt(fabs(weight))
            for j in range(self.size):
                target[j] = root_weight * source[j]
            counts[is_negative] += 1
            if counts[is_negative] == PANEL_SIZE:
                self.flush_panel(is_negative, PANEL_SIZE, out)
                counts[is_negative] = 0
        self.flush_panel(False, counts[0], out)
        return self.flush_panel(True, counts[1], out)

    cdef int flush_panel(self, int is_negative, int count, double* out) except -1 nogil:
        """Add or subtract the outer products of the first `count` rows of one half of `panel`."""
        cdef double sign = -1 if is_negative else 1
        if count:
            dsyrk("U", "N", &self.size, &count, &sign, &self.panel[is_negative * PANEL_SIZE, 0], &self.size, &ONE, out,
                  &self.size)
        return check_interrupt_after(<double>count * self.size * self.size)

    cdef int update_dense_normal(self) except -1 nogil:
        """Add D' `weight_changes` D to the normal matrix of a dense operator."""
        cdef int b, count = 0
        cdef Py_ssize_t i, row_count = self.values.shape[0]
        cdef double* changes
        cdef double* block_rows
        for i in range(row_count):
            changes = &self.weight_changes[i * self.block_size]
            block_rows = <double*>&self.matrices[0, i - i % self.block_size, 0]
            for b in range(self.block_size):
                if changes[b]:
                    memcpy(&self.panel[count, 0], &self.matrices[0, i, 0], self.stride * sizeof(double))
                    dgemv("N", &self.stride, &self.block_size, &ONE, block_rows, &self.stride, changes, &UNIT_STRIDE,
                          &ZERO, &self.panel[PANEL_SIZE + count, 0], &UNIT_STRIDE)
                    count += 1
                    break
            if count == PANEL_SIZE or (count and i == row_count - 1):
                dgemm("N", "T", &self.stride, &self.stride, &count, &ONE, &self.panel[0, 0], &self.stride,
                      &self.panel[PANEL_SIZE, 0], &self.stride, &ONE, &self.normal_buffer[0], &self.stride)
                check_interrupt_after(<double>count * self.stride * self.stride)
                count = 0
        return 0
