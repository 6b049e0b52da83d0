# The most common case of `KalmanFilter`: one output and one component. The loops are unrolled for each state shape.

cdef enum:
    MAX_STATE_SIZE = 2 * MAX_LEVELS
    BATCH_COLUMNS = 64  # right-hand sides processed in one pass
    FACTORIZE, FORWARD, BACKWARD

cdef double MIN_DENOMINATOR = 1e-60  # outside this range the fraction is renormalized, long before it can overflow
cdef double MAX_DENOMINATOR = 1e60

cdef struct FilterPass:  # over a chunk of rows; `state` is the covariance, or has as many columns as `values`
    int task
    Py_ssize_t rows, columns, noise_stride, failed
    const double* steps
    const double* noise
    const double* observations
    double* gains
    double* precisions
    double* state
    double* values


cdef inline void predict_covariance(
    Levels* levels, Parts* parts, const Block* block, const double* process_noise, double* P
) noexcept nogil:
    cdef int a, b
    cdef int count = sizeof(Levels)
    cdef int width = sizeof(Parts)
    cdef int size = count * width
    cdef double weight
    for a in range(size):
        advance_column(levels, parts, P + a * size, 1, &block.transition, False)
    for a in range(size):
        advance_column(levels, parts, P + a, size, &block.transition, False)
    for a in range(size):
        for b in range(size):
            weight = block.noise_weights[a // width * count + b // width]
            P[a * size + b] += weight * process_noise[a % width * width + b % width]


cdef void factorize_single(
    Levels* levels, Parts* parts, Block block, const double* process_noise, FilterPass* job
) noexcept nogil:
    cdef int a, b
    cdef int size = sizeof(Levels) * sizeof(Parts)
    cdef double P[MAX_STATE_SIZE * MAX_STATE_SIZE]
    cdef double gain[MAX_STATE_SIZE]
    cdef double precision, noise, normalized_gain
    cdef double cached_step = -1
    cdef Py_ssize_t i
    memcpy(P, job.state, size * size * sizeof(double))
    for i in range(job.rows):
        if job.steps[i] != cached_step:
            cached_step = job.steps[i]
            discretize_block(&block, sizeof(Levels), cached_step)
        predict_covariance(levels, parts, &block, process_noise, P)
        noise = job.noise[i * job.noise_stride]
        precision = 1 / (P[0] + noise)
        job.precisions[i] = precision
        if job.failed < 0 and not 0 <= precision < INFINITY:
            job.failed = i
        for a in range(size):
            gain[a] = P[a]
            job.gains[i * size + a] = gain[a]
        if precision == 0:
            continue
        for a in range(size):
            # The product of two covariances could underflow or overflow, so one is normalized first.
            normalized_gain = gain[a] * precision
            P[a] = normalized_gain * noise
            P[a * size] = P[a]
            for b in range(1, a + 1):
                P[a * size + b] -= normalized_gain * gain[b]
                P[b * size + a] = P[a * size + b]
    memcpy(job.state, P, size * size * sizeof(double))


cdef void factorize_scalar(double rate, double prior_variance, FilterPass* job) noexcept nogil:
    """Filter a scalar state, with the variance stored as a fraction to keep divisions out of the recurrence."""
    cdef double complement, variance, noise, precision
    cdef double numerator = job.state[0]
    cdef double denominator = 1
    cdef Py_ssize_t i
    for i in range(job.rows):
        complement = compute_decay_complement(2 * rate * job.steps[i])
        noise = job.noise[i * job.noise_stride]
        numerator = (numerator - complement * numerator) + (complement * prior_variance) * denominator
        variance = numerator / denominator
        precision = 1 / (variance + noise)
        job.gains[i] = variance
        job.precisions[i] = precision
        if job.failed < 0 and not 0 <= precision < INFINITY:
            job.failed = i
        denominator = numerator + denominator * noise
        numerator *= noise
        if not MIN_DENOMINATOR < denominator < MAX_DENOMINATOR:
            numerator = variance * (noise * precision) if precision != 0 else variance
            denominator = 1
    job.state[0] = numerator / denominator


cdef void solve_forward_single(
    Levels* levels, Parts* parts, Block block, FilterPass job, Py_ssize_t first, Py_ssize_t count, double* mean
) noexcept nogil:
    cdef int a
    cdef int size = sizeof(Levels) * sizeof(Parts)
    cdef double gain[MAX_STATE_SIZE]
    cdef double precision, innovation
    cdef double cached_step = -1
    cdef Py_ssize_t i, j
    for i in range(job.rows):
        if job.steps[i] != cached_step:
            cached_step = job.steps[i]
            set_block_transition(&block, cached_step)
        precision = job.precisions[i]
        for a in range(size):
            gain[a] = job.gains[i * size + a] * precision
        for j in range(count):
            advance_column(levels, parts, mean + j, BATCH_COLUMNS, &block.transition, False)
            innovation = job.observations[i * job.columns + first + j] - mean[j]
            for a in range(size):
                mean[a * BATCH_COLUMNS + j] += gain[a] * innovation
            job.values[i * job.columns + first + j] = precision * innovation


cdef void solve_backward_single(
    Levels* levels, Parts* parts, Block block, FilterPass job, Py_ssize_t first, Py_ssize_t count, double* costate
) noexcept nogil:
    cdef int a
    cdef int size = sizeof(Levels) * sizeof(Parts)
    cdef double gain[MAX_STATE_SIZE]
    cdef double value
    cdef double cached_step = -1
    cdef Py_ssize_t i, j
    for i in range(job.rows - 1, -1, -1):
        if job.steps[i] != cached_step:
            cached_step = job.steps[i]
            set_block_transition(&block, cached_step)
        for a in range(size):
            gain[a] = job.gains[i * size + a] * job.precisions[i]
        for j in range(count):
            value = job.values[i * job.columns + first + j]
            for a in range(size):
                value -= gain[a] * costate[a * BATCH_COLUMNS + j]
            costate[j] += value
            advance_column(levels, parts, costate + j, BATCH_COLUMNS, &block.transition, True)
            job.values[i * job.columns + first + j] = value


cdef void run_specialized_pass(
    Levels* levels, Parts* parts, Block* block, const double* process_noise, FilterPass* job
) noexcept nogil:
    cdef double state[MAX_STATE_SIZE * BATCH_COLUMNS]
    cdef Py_ssize_t a, count
    cdef Py_ssize_t first = 0
    if job.task == FACTORIZE and sizeof(Levels) * sizeof(Parts) == 1:
        factorize_scalar(block.rate, process_noise[0], job)
    elif job.task == FACTORIZE:
        factorize_single(levels, parts, block[0], process_noise, job)
    while first < job.columns:
        count = min(BATCH_COLUMNS, job.columns - first)
        for a in range(sizeof(Levels) * sizeof(Parts)):
            memcpy(state + a * BATCH_COLUMNS, job.state + a * job.columns + first, count * sizeof(double))
        if job.task == FORWARD:
            solve_forward_single(levels, parts, block[0], job[0], first, count, state)
        else:
            solve_backward_single(levels, parts, block[0], job[0], first, count, state)
        for a in range(sizeof(Levels) * sizeof(Parts)):
            memcpy(job.state + a * job.columns + first, state + a * BATCH_COLUMNS, count * sizeof(double))
        first += count


cdef void dispatch_pass(Levels* levels, Block* block, const double* process_noise, FilterPass* job) noexcept nogil:
    if block.part_count == 1:
        run_specialized_pass(levels, <One*>NULL, block, process_noise, job)
    else:
        run_specialized_pass(levels, <Two*>NULL, block, process_noise, job)


cdef class SingleOutputFilter:
    """The factorization and solves of a `KalmanFilter` with one output and one component, without a history."""

    cdef KalmanFilter general_filter

    def __init__(self, KalmanFilter general_filter):
        self.general_filter = general_filter

    cdef void run_pass(self, FilterPass* job):
        cdef Block* block = self.general_filter.blocks
        cdef const double* process_noise = &self.general_filter.process_noise[0]
        with nogil:
            if block.order == 0:
                dispatch_pass(<One*>NULL, block, process_noise, job)
            elif block.order == 1:
                dispatch_pass(<Two*>NULL, block, process_noise, job)
            else:
                dispatch_pass(<Three*>NULL, block, process_noise, job)

    def factorize_rows(
        self, const double[::1] steps, const double[:, :] noise, double[:, ::1] P, const double[:, :, ::1] gains,
        const double[:, ::1] precisions,
    ):
        cdef FilterPass job = build_pass(FACTORIZE, steps, gains, precisions, &P[0, 0])
        job.noise = &noise[0, 0]
        job.noise_stride = noise.strides[0] // <Py_ssize_t>sizeof(double)
        self.run_pass(&job)
        return job.failed

    def solve_forward(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        const double[:, :, ::1] B, double[:, ::1] mean, double[:, :, ::1] out,
    ):
        cdef FilterPass job = build_pass(FORWARD, steps, gains, precisions, &mean[0, 0])
        job.columns = B.shape[2]
        job.observations = &B[0, 0, 0]
        job.values = &out[0, 0, 0]
        self.run_pass(&job)

    def solve_backward(
        self, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions,
        double[:, ::1] costate, double[:, :, ::1] values,
    ):
        cdef FilterPass job = build_pass(BACKWARD, steps, gains, precisions, &costate[0, 0])
        job.columns = values.shape[2]
        job.values = &values[0, 0, 0]
        self.run_pass(&job)


cdef FilterPass build_pass(
    int task, const double[::1] steps, const double[:, :, ::1] gains, const double[:, ::1] precisions, double* state
):
    cdef FilterPass job
    memset(&job, 0, sizeof(FilterPass))
    job.task = task
    job.rows = steps.shape[0]
    job.failed = -1
    job.steps = &steps[0]
    job.gains = <double*>&gains[0, 0, 0]
    job.precisions = <double*>&precisions[0, 0]
    job.state = state
    return job
