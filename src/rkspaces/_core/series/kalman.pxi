# The factorization L F L' of a Gram matrix plus noise, by a Kalman filter that processes one observation at a time.
#
# h selects an output from the state, P is the state covariance, `gains` holds P h before each observation, and
# `precisions` holds 1 / (h'P h + noise), which is 0 at a missing value. Every method takes a chunk of rows with the
# steps that lead to them, and keeps its state in the caller's arrays, from which the next chunk continues.

from cython cimport final
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

cdef double DECAY_CUTOFF = 60  # after this many length scales, a step's derivative is below rounding

cdef struct Block:
    int order, part_count
    bint is_brownian  # Brownian motion plus a linear trend: the levels are the value and the slope
    double rate, frequency, intensity
    Py_ssize_t start, width  # in the state; the width is that of one level
    Py_ssize_t noise_offset  # of the width x width covariance in `process_noise`
    double stationary[MAX_LEVELS * MAX_LEVELS]
    Transition transition
    double noise_weights[MAX_LEVELS * MAX_LEVELS]  # multiples of the process noise that a step adds, by level pair

cdef struct Adjoint:  # the state of a reverse-mode pass
    double* W
    double* costate
    const double* P
    const double* mean
    Py_ssize_t columns
    double count


cdef inline void set_block_transition(Block* block, double step) noexcept nogil:
    compute_transition(&block.transition, block.rate, block.frequency, step)
    if block.is_brownian:
        block.transition.shear = step


cdef inline void discretize_block(Block* block, int level_count, double step) noexcept nogil:
    cdef double gammainc[2 * MAX_LEVELS]
    cdef int a, b, index
    set_block_transition(block, step)
    if block.is_brownian:
        block.noise_weights[0] = step
        return
    compute_gammainc(&block.transition, 2 * level_count - 1, gammainc)
    for a in range(level_count):
        for b in range(level_count):
            index = a * level_count + b
            block.noise_weights[index] = block.stationary[index] * gammainc[2 * level_count - 2 - a - b]


cdef void transpose_in_place(double* square, Py_ssize_t order) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(order):
        for j in range(i):
            square[i * order + j], square[j * order + i] = square[j * order + i], square[i * order + j]


@final
cdef class KalmanFilter:
    """The filter for a sum of state-space `components`.

    An instance caches the transition of its last step, so it is not thread-safe.
    """

    cdef Block* blocks
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t block_count, output_count
    cdef double cached_step
    cdef double[::1] process_noise, gain_product

    def __cinit__(self, components, Py_ssize_t output_count):
        cdef Block* block
        cdef Py_ssize_t c
        cdef Py_ssize_t noise_offset = 0
        self.block_count = len(components)
        self.output_count = output_count
        self.cached_step = -1
        self.blocks = <Block*>calloc(self.block_count, sizeof(Block))
        if self.blocks == NULL:
            raise MemoryError
        for c, component in enumerate(components):
            block = &self.blocks[c]
            block.order = component.order
            block.part_count = component.part_count
            block.is_brownian = component.is_brownian
            block.rate = component.rate
            block.frequency = component.frequency
            block.intensity = 2 * component.order_covariance[-1, -1]
            block.start = self.size
            block.width = block.part_count * output_count
            block.noise_offset = noise_offset
            for index, value in enumerate(component.order_covariance.flat):
                block.stationary[index] = value
            self.size += (block.order + 1) * block.width
            noise_offset += block.width * block.width
        self.process_noise = np.concatenate([component.process_noise.ravel() for component in components])
        self.gain_product = np.empty(self.size)

    def __dealloc__(self):
        free(self.blocks)

    cdef inline void cache_transition(self, double step) noexcept nogil:
        cdef Py_ssize_t c
        if step != self.cached_step:
            self.cached_step = step
            for c in range(self.block_count):
                discretize_block(&self.blocks[c], self.blocks[c].order + 1, step)

    cdef inline void apply_transition(self, double* rows, Py_ssize_t columns, bint transposed) noexcept nogil:
        """Multiply the size x `columns` matrix `rows` in place by the cached transition, or by its transpose."""
        cdef Py_ssize_t c
        cdef Block* block
        for c in range(self.block_count):
            block = &self.blocks[c]
            advance_state(
                rows + block.start * columns, &block.transition, block.order, block.part_count,
                self.output_count * columns, transposed,
            )

    cdef inline void transform_covariance(self, double* square, bint transposed) noexcept nogil:
        self.apply_transition(square, self.size, transposed)
        transpose_in_place(square, self.size)
        self.apply_transition(square, self.size, transposed)

    cdef inline void add_process_noise(self, double* square, double* process_noise, bint adjoint) noexcept nogil:
        """Add the cached step's process noise to `square`, or if `adjoint`, add `square` to `process_noise`."""
        cdef Py_ssize_t c, a, b, i, row_index
        cdef double weight
        cdef Block* block
        cdef double* row
        cdef double* noise_row
        for c in range(self.block_count):
            block = &self.blocks[c]
            for a in range(block.order + 1):
                for b in range(block.order + 1):
                    weight = block.noise_weights[a * (block.order + 1) + b]
                    for i in range(block.width):
                        row_index = block.start + a * block.width + i
                        row = square + row_index * self.size + block.start + b * block.width
                        noise_row = process_noise + block.noise_offset + i * block.width
                        if adjoint:
                            add_scaled_vector(noise_row, row, weight, block.width)
                        else:
                            add_scaled_vector(row, noise_row, weight, block.width)

    cdef inline double select_output(self, const double* state, Py_ssize_t output) noexcept nogil:
        """Return h' state."""
        cdef double total = 0
        cdef Py_ssize_t c
        for c in range(self.block_count):
            total += state[self.blocks[c].start + output]
        return total

    cdef inline void compute_gain(self, const double* P, Py_ssize_t output, double* gain) noexcept nogil:
        """Set `gain` to P h."""
        cdef Py_ssize_t c
        memcpy(gain, P + output * self.size, self.size * sizeof(double))
        for c in range(1, self.block_count):
            add_scaled_vector(gain, P + (self.blocks[c].start + output) * self.size, 1, self.size)

    def factorize_rows(
        self, const double[::1] steps, const double[:, :] noise, double[:, ::1] P, double[:, :, ::1] gains,
        double[:, ::1] precisions, double[:, :, ::1] history=None,
    ):
        """Fill `gains`, `precisions` and the `history` of predicted covariances. Return the first failed row, or -1."""
        cdef Py_ssize_t i, t, j
        cdef Py_ssize_t size = self.size
        cdef Py_ssize_t failed = -1
        cdef double pivot, precision
        cdef double* gain
        cdef bint has_history = history is not None
        with nogil:
            for i in range(steps.shape[0]):
                self.cache_transition(steps[i])
                self.transform_covariance(&P[0, 0], False)
                self.add_process_noise(&P[0, 0], &self.process_noise[0], False)
                if has_history:
                    memcpy(&history[i, 0, 0], &P[0, 0], size * size * sizeof(double))
                for t in range(self.output_count):
                    gain = &gains[i, t, 0]
                    self.compute_gain(&P[0, 0], t, gain)
                    pivot = self.select_output(gain, t) + noise[i, t]
                    precision = 1 / pivot
                    precisions[i, t] = precision
                    if failed < 0 and not 0 <= precision < INFINITY:
                        failed = i
                    if precision != 0:
                        for j in range(size):
                            add_scaled_vector(&P[j, 0], gain, -precision * gain[j], size)
        return failed

    def solve_forward(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        const double[:, :, ::1] B, double[:, ::1] mean, double[:, :, ::1] out, double[:, :, ::1] history=None,
    ):
        """Set `out` to (L F)^-1 B, and record the predicted state `mean` at each row in `history`."""
        cdef Py_ssize_t i, t, j
        cdef Py_ssize_t columns = B.shape[2]
        cdef double* row
        cdef bint has_history = history is not None
        with nogil:
            for i in range(steps.shape[0]):
                self.cache_transition(steps[i])
                self.apply_transition(&mean[0, 0], columns, False)
                if has_history:
                    memcpy(&history[i, 0, 0], &mean[0, 0], self.size * columns * sizeof(double))
                for t in range(self.output_count):
                    row = &out[i, t, 0]
                    for j in range(columns):
                        row[j] = precisions[i, t] * B[i, t, j]
                    for j in range(self.block_count):
                        add_scaled_vector(row, &mean[self.blocks[j].start + t, 0], -precisions[i, t], columns)
                    if columns == 1:
                        add_scaled_vector(&mean[0, 0], &gains[i, t, 0], row[0], self.size)
                    else:
                        for j in range(self.size):
                            add_scaled_vector(&mean[j, 0], row, gains[i, t, j], columns)

    cdef inline void substitute_row(
        self, const double* gain, double precision, Py_ssize_t output, double* costate, Py_ssize_t columns, double* row
    ) noexcept nogil:
        """Complete one `row` of a back substitution, and update `costate`, the adjoint of the state mean."""
        cdef Py_ssize_t j
        if columns == 1:
            row[0] -= precision * compute_dot(gain, costate, self.size)
        else:
            for j in range(self.size):
                add_scaled_vector(row, costate + j * columns, -precision * gain[j], columns)
        for j in range(self.block_count):
            add_scaled_vector(costate + (self.blocks[j].start + output) * columns, row, 1, columns)

    def solve_backward(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        double[:, ::1] costate, double[:, :, ::1] values,
    ):
        """Overwrite `values` with L'^-1 values."""
        cdef Py_ssize_t i, t
        cdef Py_ssize_t columns = values.shape[2]
        with nogil:
            for i in range(steps.shape[0] - 1, -1, -1):
                for t in range(self.output_count - 1, -1, -1):
                    self.substitute_row(
                        &gains[i, t, 0], precisions[i, t], t, &costate[0, 0], columns, &values[i, t, 0]
                    )
                self.cache_transition(steps[i])
                self.apply_transition(&costate[0, 0], columns, True)

    cdef inline double multiply_gain(self, const double* N, const double* gain, double factor) noexcept nogil:
        """Set `gain_product` to N g for g = factor * gain, and return g'N g."""
        cdef Py_ssize_t j
        for j in range(self.size):
            self.gain_product[j] = factor * compute_dot(N + j * self.size, gain, self.size)
        return factor * compute_dot(&self.gain_product[0], gain, self.size)

    cdef inline void update_information(self, double* N, Py_ssize_t output, double diagonal) noexcept nogil:
        """Add h diagonal h' - h gain_product' - gain_product h' to N."""
        cdef Py_ssize_t c, j, index
        cdef Py_ssize_t size = self.size
        for c in range(self.block_count):
            index = self.blocks[c].start + output
            for j in range(size):
                N[index * size + j] -= self.gain_product[j]
                N[j * size + index] -= self.gain_product[j]
        for c in range(self.block_count):
            for j in range(self.block_count):
                N[(self.blocks[c].start + output) * size + self.blocks[j].start + output] += diagonal

    def compute_smoothed_variances(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        double[:, ::1] N, double[:, ::1] variances,
    ):
        """Write the posterior variance at each missing value. N is the information matrix of the later observations."""
        cdef Py_ssize_t i, t
        cdef const double* gain
        cdef double explained, diagonal
        with nogil:
            for i in range(steps.shape[0] - 1, -1, -1):
                for t in range(self.output_count - 1, -1, -1):
                    gain = &gains[i, t, 0]
                    if precisions[i, t] == 0:
                        explained = self.multiply_gain(&N[0, 0], gain, 1)
                        variances[i, t] = self.select_output(gain, t) - explained
                    else:
                        diagonal = precisions[i, t] + self.multiply_gain(&N[0, 0], gain, precisions[i, t])
                        self.update_information(&N[0, 0], t, diagonal)
                self.cache_transition(steps[i])
                self.transform_covariance(&N[0, 0], True)

    def compute_inverse_blocks(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        const Py_ssize_t[::1] out_rows, double[:, ::1] N, double[:, ::1] costate, double[:, ::1] out,
    ):
        """Write the upper triangles of the inverse's diagonal blocks on runs of consecutive rows to the zeroed `out`.

        `out_rows` holds the row of `out` for each row's first output, or -1. `costate` has as many columns as `out`.
        """
        cdef Py_ssize_t i, t, j, entry
        cdef Py_ssize_t order = out.shape[1]
        cdef double diagonal
        with nogil:
            for i in range(steps.shape[0] - 1, -1, -1):
                entry = out_rows[i] % order
                if out_rows[i] >= 0 and entry + self.output_count == order:
                    memset(&costate[0, 0], 0, self.size * order * sizeof(double))
                for t in range(self.output_count - 1, -1, -1):
                    diagonal = precisions[i, t] + self.multiply_gain(&N[0, 0], &gains[i, t, 0], precisions[i, t])
                    self.update_information(&N[0, 0], t, diagonal)
                    if out_rows[i] >= 0:
                        self.substitute_row(
                            &gains[i, t, 0], precisions[i, t], t, &costate[0, 0], order, &out[out_rows[i] + t, 0]
                        )
                        out[out_rows[i] + t, entry + t] = diagonal
                        for j in range(self.size):
                            costate[j, entry + t] = -self.gain_product[j]
                        for j in range(self.block_count):
                            costate[self.blocks[j].start + t, entry + t] += diagonal
                self.cache_transition(steps[i])
                self.transform_covariance(&N[0, 0], True)
                if out_rows[i] >= 0 and entry:
                    self.apply_transition(&costate[0, 0], order, True)

    cdef inline double compute_block_trace(
        self, Adjoint* adjoint, Py_ssize_t left, Py_ssize_t right, Py_ssize_t rows
    ) noexcept nogil:
        """Return the trace of the `rows` x `rows` block of W P - costate mean' that starts at (left, right)."""
        cdef Py_ssize_t size = self.size
        cdef Py_ssize_t columns = adjoint.columns
        return (
            compute_dot(adjoint.W + left * size, adjoint.P + right * size, rows * size)
            - compute_dot(adjoint.costate + left * columns, adjoint.mean + right * columns, rows * columns)
        )

    cdef inline void differentiate_step(
        self, Block* block, Adjoint* adjoint, double step, double* gradient
    ) noexcept nogil:
        """Add the derivatives with respect to the block's rate and frequency, which both act as a change of step."""
        cdef Py_ssize_t i, level
        cdef Py_ssize_t width = block.width
        cdef Py_ssize_t last = block.start + block.order * width
        cdef Py_ssize_t part_width = self.output_count
        cdef double rate_gradient = 0
        cdef double frequency_gradient = 0
        if block.is_brownian or block.transition.shear > DECAY_CUTOFF:
            return
        if block.rate != 0:
            rate_gradient = self.compute_block_trace(adjoint, block.start, block.start + width, last - block.start)
            rate_gradient -= self.compute_block_trace(adjoint, block.start, block.start, last + width - block.start)
            for i in range(width):
                rate_gradient += block.intensity / 2 * compute_dot(
                    adjoint.W + (last + i) * self.size + last,
                    &self.process_noise[block.noise_offset + i * width],
                    width,
                )
        if block.part_count == 2:
            for i in range(block.order + 1):
                level = block.start + i * width
                frequency_gradient += (
                    self.compute_block_trace(adjoint, level + part_width, level, part_width)
                    - self.compute_block_trace(adjoint, level, level + part_width, part_width)
                )
        gradient[0] += 2 * step * rate_gradient
        gradient[1] += 2 * step * frequency_gradient

    cdef inline double differentiate_observation(
        self, Adjoint* adjoint, const double* gain, double precision, Py_ssize_t output, const double* whitened,
        double* row,
    ) noexcept nogil:
        """Propagate W and `costate` back across one observation, and return the derivative with respect to its noise.

        `row` receives the observation's row of the solution.
        """
        cdef Py_ssize_t j
        cdef Py_ssize_t columns = adjoint.columns
        cdef double diagonal = adjoint.count * precision + self.multiply_gain(adjoint.W, gain, precision)
        for j in range(self.size):
            self.gain_product[j] += compute_dot(adjoint.costate + j * columns, whitened, columns)
        memcpy(row, whitened, columns * sizeof(double))
        self.substitute_row(gain, precision, output, adjoint.costate, columns, row)
        for j in range(columns):
            diagonal += whitened[j] * (whitened[j] - 2 * row[j])
        self.update_information(adjoint.W, output, diagonal)
        return diagonal

    def accumulate_gradient(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        const double[:, :, ::1] whitened, const double[:, :, ::1] covariances, const double[:, :, ::1] means,
        double count, double[:, ::1] W, double[:, ::1] costate,
        double[:, ::1] noise_gradient, double[::1] process_noise_gradient, double[:, ::1] transition_gradient,
    ):
        """Accumulate the reverse-mode gradient of count * logdet + trace(B' inverse B) from the recorded histories.

        W is the gradient with respect to the state covariance. `transition_gradient` has a row (rate, frequency) for
        each component.
        """
        cdef Py_ssize_t i, t, c
        cdef double[::1] row = np.empty(costate.shape[1])
        cdef Adjoint adjoint = Adjoint(&W[0, 0], &costate[0, 0], NULL, NULL, costate.shape[1], count)
        with nogil:
            for i in range(steps.shape[0] - 1, -1, -1):
                for t in range(self.output_count - 1, -1, -1):
                    if precisions[i, t] == 0:
                        noise_gradient[i, t] = 0
                    else:
                        noise_gradient[i, t] = self.differentiate_observation(
                            &adjoint, &gains[i, t, 0], precisions[i, t], t, &whitened[i, t, 0], &row[0]
                        )
                self.cache_transition(steps[i])
                self.add_process_noise(adjoint.W, &process_noise_gradient[0], True)
                adjoint.P = &covariances[i, 0, 0]
                adjoint.mean = &means[i, 0, 0]
                for c in range(self.block_count):
                    self.differentiate_step(&self.blocks[c], &adjoint, steps[i], &transition_gradient[c, 0])
                self.transform_covariance(adjoint.W, True)
                self.apply_transition(adjoint.costate, adjoint.columns, True)
