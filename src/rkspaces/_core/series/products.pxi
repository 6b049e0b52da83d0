# Products with a kernel that is a polynomial times a damped oscillation on one side of its center.

import numpy as np

cdef struct OneSidedProduct:  # the arguments of `add_one_sided_product`
    const double* x
    const double* z
    const double* V
    double* out
    double* state
    Py_ssize_t n, m, length
    double rate, frequency
    double polynomial[MAX_LEVELS]
    int side
    bint include_ties


cdef inline void add_state_contribution(
    Levels* levels, Parts* parts, const double* state, Transition transition, const double* polynomial,
    Py_ssize_t length, double* out,
) noexcept nogil:
    """Add to `out` the contribution of the sources in `state` after one more `transition`.

    Level a holds the sum of r^k / k! exp(-r) V_j with k = order - a, so its weight is the polynomial's k-th derivative.
    """
    cdef double real, imag
    cdef double r = transition.shear
    cdef double weights[MAX_LEVELS]
    cdef Py_ssize_t j, k
    cdef Py_ssize_t count = sizeof(Levels)
    cdef Py_ssize_t width = sizeof(Parts)
    weights[0] = transition.decay * (polynomial[0] + r * (polynomial[1] + r * polynomial[2]))
    weights[1] = transition.decay * (polynomial[1] + 2 * r * polynomial[2])
    weights[2] = transition.decay * 2 * polynomial[2]
    for j in range(length):
        real = imag = 0
        for k in range(count):
            real += weights[k] * state[(count - 1 - k) * width * length + j]
            imag += weights[k] * state[((count - k) * width - 1) * length + j]
        if width == 2:
            out[j] += transition.cosine * real - transition.sine * imag
            out[length + j] += transition.sine * real + transition.cosine * imag
        else:
            out[j] += real


cdef void sweep_sources(Levels* levels, Parts* parts, OneSidedProduct job) noexcept nogil:
    cdef Py_ssize_t _
    cdef Py_ssize_t length = job.length
    cdef Py_ssize_t width = sizeof(Parts) * length
    cdef Py_ssize_t source_count = 0
    cdef Py_ssize_t i = 0 if job.side > 0 else job.n - 1
    cdef Py_ssize_t j = 0 if job.side > 0 else job.m - 1
    cdef double distance
    cdef double position = 0
    cdef double cached_distance = 0
    cdef double side = job.side
    cdef Transition transition, identity
    compute_transition(&transition, job.rate, job.frequency, 0)
    identity = transition
    for _ in range(job.n):
        while source_count < job.m and (
            side * (job.x[i] - job.z[j]) > 0 or (job.include_ties and job.x[i] == job.z[j])
        ):
            distance = side * (job.z[j] - position) if source_count else 0
            if distance != cached_distance:
                cached_distance = distance
                compute_transition(&transition, job.rate, job.frequency, distance)
            advance_columns(levels, parts, job.state, length, transition, False)
            add_scaled_vector(job.state + (sizeof(Levels) - 1) * width, job.V + j * width, 1, width)
            position = job.z[j]
            j += job.side
            source_count += 1
        if source_count:
            distance = side * (job.x[i] - position)
            if distance != cached_distance and distance != 0:
                cached_distance = distance
                compute_transition(&transition, job.rate, job.frequency, distance)
            add_state_contribution(
                levels, parts, job.state, transition if distance else identity, job.polynomial, length,
                job.out + i * width,
            )
        i += job.side


cdef void dispatch_sweep(Levels* levels, int part_count, OneSidedProduct job) noexcept nogil:
    if part_count == 1:
        sweep_sources(levels, <One*>NULL, job)
    else:
        sweep_sources(levels, <Two*>NULL, job)


def add_one_sided_product(
    const double[::1] x, const double[::1] z, const double[:, :, ::1] V, double[:, :, ::1] out, polynomial,
    double rate, double frequency, int side, bint include_ties,
):
    """Add polynomial(rate d) exp((i frequency - rate) d) V_j to out_i, for every j with d = side (x_i - z_j) > 0.

    `include_ties` adds the pairs with d = 0. Both `x` and `z` ascend. The middle axis of `V` and `out` holds the real
    and the imaginary part, or has length 1 if `frequency` is 0. `polynomial` has 1 to 3 coefficients, lowest first.
    """
    cdef int level_count = len(polynomial)
    cdef int part_count = V.shape[1]
    cdef double[::1] state = np.zeros(level_count * part_count * V.shape[2])
    cdef OneSidedProduct job
    job.x = &x[0]
    job.z = &z[0]
    job.V = &V[0, 0, 0]
    job.out = &out[0, 0, 0]
    job.state = &state[0]
    job.n = x.shape[0]
    job.m = z.shape[0]
    job.length = V.shape[2]
    job.polynomial = [*polynomial, 0, 0][:MAX_LEVELS]
    job.rate = rate
    job.frequency = frequency
    job.side = side
    job.include_ties = include_ties
    with nogil:
        if level_count == 1:
            dispatch_sweep(<One*>NULL, part_count, job)
        elif level_count == 2:
            dispatch_sweep(<Two*>NULL, part_count, job)
        else:
            dispatch_sweep(<Three*>NULL, part_count, job)
