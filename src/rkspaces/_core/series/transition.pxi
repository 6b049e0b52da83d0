# The state transition of a damped oscillation over one step.
#
# A state has `order` + 1 derivative levels. Each level has `part_count` parts (2 for the real and the imaginary part of
# an oscillation, otherwise 1) of `length` contiguous numbers. Over a step h, with r = rate h, level a becomes
# exp(-r) sum_k r^k / k! times level a + k, rotated by the angle frequency h. If white noise drives the last level,
# level 0 has the Matern covariance with nu = order + 1/2.

from libc.math cimport cos, exp, expm1, fabs, sin

cdef enum:
    MAX_LEVELS = 3

cdef double MAX_TAYLOR_EXPONENT = 0.004  # below this, six Taylor terms give 1 - exp(-r) to double precision
cdef double MAX_EXPM1_EXPONENT = 0.5  # above this, 1 - exp(-r) has no cancellation, and exp is faster than expm1
cdef double MAX_EXPONENT = 1e3  # exp(-r) is 0 beyond this, and the cap keeps the powers of r finite
cdef double MAX_TAYLOR_ANGLE = 0.02  # below this, four Taylor terms give sine and cosine to double precision
cdef double SERIES_RTOL = 1e-17  # a smaller term cannot change the sum in double precision

cdef double[64] RECIPROCALS
RECIPROCALS[:] = [1.0 / max(k, 1) for k in range(64)]

# Tag types whose sizeof is a compile-time constant, so that a fused function is specialized for each state shape.
cdef struct One:
    char size[1]

cdef struct Two:
    char size[2]

cdef struct Three:
    char size[3]

ctypedef fused Levels:
    One
    Two
    Three

ctypedef fused Parts:
    One
    Two

cdef struct Transition:
    double decay, complement  # exp(-r) and 1 - exp(-r)
    double shear        # r, or h for a Brownian component
    double cosine, sine


cdef inline double compute_decay_complement(double r) noexcept nogil:
    """Return 1 - exp(-r) to full relative accuracy."""
    if r < MAX_TAYLOR_EXPONENT:
        return r - r * r * ((1 / 2.0 - r * (1 / 6.0)) + r * r * ((1 / 24.0 - r * (1 / 120.0)) + r * r * (1 / 720.0)))
    return -expm1(-r) if r < MAX_EXPM1_EXPONENT else 1 - exp(-r)


cdef inline void compute_transition(
    Transition* transition, double rate, double frequency, double step
) noexcept nogil:
    transition.shear = min(rate * step, MAX_EXPONENT)
    if transition.shear < MAX_EXPM1_EXPONENT:
        transition.complement = compute_decay_complement(transition.shear)
        transition.decay = 1 - transition.complement
    else:
        transition.decay = exp(-transition.shear)
        transition.complement = 1 - transition.decay
    cdef double angle = frequency * step
    cdef double square = angle * angle
    if frequency == 0:
        transition.cosine = 1
        transition.sine = 0
    elif fabs(angle) < MAX_TAYLOR_ANGLE:
        transition.cosine = 1 - square * (1 / 2.0 - square * (1 / 24.0 - square * (1 / 720.0)))
        transition.sine = angle - angle * square * (1 / 6.0 - square * (1 / 120.0 - square * (1 / 5040.0)))
    else:
        transition.cosine = cos(angle)
        transition.sine = sin(angle)


cdef inline void advance_column(
    Levels* levels, Parts* parts, double* state, Py_ssize_t stride, const Transition* transition, bint transposed
) noexcept nogil:
    """Apply `transition`, or its transpose, in place to one state column with the given `stride`.

    The factor 1 - complement is not formed, because its rounding error would accumulate over a regular grid.
    """
    cdef double sheared[2]
    cdef double damped_cosine, damped_sine
    cdef double sine = -transition.sine if transposed else transition.sine
    cdef Py_ssize_t part, higher_levels
    cdef Py_ssize_t count = sizeof(Levels)
    cdef Py_ssize_t width = sizeof(Parts)
    cdef Py_ssize_t level_stride = (-width if transposed else width) * stride
    cdef double* level = state - (count - 1) * level_stride if transposed else state
    for higher_levels in range(count - 1, -1, -1):
        for part in range(width):
            sheared[part] = level[part * stride]
            if higher_levels > 0:
                sheared[part] += transition.shear * level[level_stride + part * stride]
            if higher_levels > 1:
                sheared[part] += (transition.shear * transition.shear / 2) * level[2 * level_stride + part * stride]
        if width == 2:
            damped_cosine = transition.decay * transition.cosine
            damped_sine = transition.decay * sine
            level[0] = damped_cosine * sheared[0] - damped_sine * sheared[1]
            level[stride] = damped_sine * sheared[0] + damped_cosine * sheared[1]
        else:
            level[0] = sheared[0] - transition.complement * sheared[0]
        level += level_stride


cdef inline void advance_columns(
    Levels* levels, Parts* parts, double* state, Py_ssize_t length, Transition transition, bint transposed
) noexcept nogil:
    cdef Py_ssize_t j
    if length == 1:
        advance_column(levels, parts, state, 1, &transition, transposed)
    else:
        for j in range(length):
            advance_column(levels, parts, state + j, length, &transition, transposed)


cdef inline void dispatch_advance(
    Levels* levels, int part_count, double* state, Py_ssize_t length, Transition transition, bint transposed
) noexcept nogil:
    if part_count == 1:
        advance_columns(levels, <One*>NULL, state, length, transition, transposed)
    else:
        advance_columns(levels, <Two*>NULL, state, length, transition, transposed)


cdef inline void advance_state(
    double* state, const Transition* transition, int order, int part_count, Py_ssize_t length, bint transposed
) noexcept nogil:
    """Apply `transition`, or its transpose, in place to a state whose shape is known only at run time."""
    if order == 0:
        dispatch_advance(<One*>NULL, part_count, state, length, transition[0], transposed)
    elif order == 1:
        dispatch_advance(<Two*>NULL, part_count, state, length, transition[0], transposed)
    else:
        dispatch_advance(<Three*>NULL, part_count, state, length, transition[0], transposed)


cdef inline void compute_gammainc(const Transition* transition, int count, double* gammainc) noexcept nogil:
    """Set gammainc[k] to the regularized incomplete gamma function P(k + 1, 2r) for k < count, without cancellation."""
    cdef double x = 2 * transition.shear
    cdef double term = transition.decay * transition.decay
    cdef double tail = 0
    cdef double terms[2 * MAX_LEVELS]
    cdef int k
    cdef int j = count
    if count == 1:
        gammainc[0] = transition.complement * (2 - transition.complement)
        return
    for k in range(count):
        terms[k] = term
        term *= x * RECIPROCALS[k + 1]
    if x > count:
        tail = 1
        for k in range(count):
            tail -= terms[k]
    while x <= count and term > SERIES_RTOL * tail:
        j += 1
        tail += term
        term *= x * RECIPROCALS[j]
    for k in range(count - 1, -1, -1):
        gammainc[k] = tail
        tail += terms[k]
