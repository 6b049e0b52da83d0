"""The p-norm of a row for 1 <= p <= inf: its value, its proximal map and the Jacobian of that map.

The proximal map preserves the sign or phase of each entry, so it is computed on the moduli z, divided by the
threshold. Each special case writes the mapped moduli c, and the vectors a and v of the Jacobian diag(a) + v v'.
"""

from libc.math cimport INFINITY, fabs, pow, sqrt
from libc.string cimport memset

cdef enum:
    MAX_NEWTON_STEPS = 100

cdef const double ROUNDING_RTOL = 4e-16
# Newton's method converges quadratically, so the error after a relative step of these sizes is rounding error.
cdef const double ENTRY_STEP_RTOL = 1e-8
cdef const double RADIUS_STEP_RTOL = 1e-9


cdef inline double compute_power(double x, double exponent) noexcept nogil:
    """Return x^exponent, without calling `pow` for the common exponents."""
    if exponent == 2:
        return x * x
    if exponent == 3:
        return x * x * x
    if exponent == 1.5:
        return x * sqrt(x)
    return pow(x, exponent)


cdef inline double compute_conjugate_exponent(double p) noexcept nogil:
    if p == 1:
        return INFINITY
    if p == INFINITY:
        return 1
    return p / (p - 1)


cdef double compute_row_norm(const double* x, Py_ssize_t size, int part_count, double p) noexcept nogil:
    cdef double max_modulus = 0, total = 0, modulus
    cdef Py_ssize_t t
    for t in range(size):
        modulus = compute_modulus(x + t * part_count, part_count)
        max_modulus = max(max_modulus, modulus)
        total += modulus
    if p == 1:
        return total
    if p == INFINITY or max_modulus == 0:
        return max_modulus
    total = 0
    for t in range(size):
        total += compute_power(compute_modulus(x + t * part_count, part_count) / max_modulus, p)
    return max_modulus * (sqrt(total) if p == 2 else pow(total, 1 / p))


cdef void apply_soft_threshold(const double* z, Py_ssize_t size, double* c, double* a, double* v) noexcept nogil:
    """Apply the proximal map for p = 1."""
    cdef Py_ssize_t t
    for t in range(size):
        c[t] = max(z[t] - 1, 0)
        a[t] = z[t] > 1
        v[t] = 0


cdef void apply_group_soft_threshold(
    const double* z, Py_ssize_t size, double norm, double* c, double* a, double* v
) noexcept nogil:
    """Apply the proximal map for p = 2, where `norm` is the Euclidean norm of `z`."""
    cdef double scale = (norm - 1) / norm
    cdef double rank_one_scale = 1 / (norm * sqrt(norm))
    cdef Py_ssize_t t
    for t in range(size):
        c[t] = scale * z[t]
        a[t] = scale
        v[t] = rank_one_scale * z[t]


cdef void apply_max_norm_prox(const double* z, Py_ssize_t size, double* c, double* a, double* v) noexcept nogil:
    """Apply the proximal map for p = inf: clip `z` at the cutoff above which it sums to 1 (Michelot's algorithm)."""
    cdef double cutoff = 0, total
    cdef Py_ssize_t t, clipped_count, previous_count = size + 1
    while True:
        clipped_count = 0
        total = 0
        for t in range(size):
            if z[t] >= cutoff:
                clipped_count += 1
                total += z[t]
        if clipped_count >= previous_count or clipped_count == 0:
            break
        previous_count = clipped_count
        cutoff = (total - 1) / clipped_count
    cdef double rank_one_entry = 1 / sqrt(<double>max(clipped_count, 1))
    for t in range(size):
        c[t] = min(z[t], cutoff)
        a[t] = z[t] < cutoff
        v[t] = rank_one_entry if z[t] >= cutoff else 0


cdef inline double solve_power_equation(
    double z, double linear_weight, double power_weight, double exponent, double* power
) noexcept nogil:
    """Return the x >= 0 with linear_weight x + power_weight x^exponent = z, and set `power` to x^exponent.

    `exponent` exceeds 1, so the left side is convex, and Newton's method converges monotonically from above.
    """
    cdef double x, residual, relative_step
    cdef int _
    if exponent == 2 or z == 0:
        x = 2 * z / (linear_weight + sqrt(linear_weight * linear_weight + 4 * power_weight * z))
        power[0] = x * x
        return x
    power[0] = z / power_weight
    x = pow(power[0], 1 / exponent)
    if z < linear_weight * x:
        x = z / linear_weight
        power[0] = pow(x, exponent)
    for _ in range(MAX_NEWTON_STEPS):
        residual = linear_weight * x + power_weight * power[0] - z
        relative_step = residual / (linear_weight * x + power_weight * exponent * power[0])
        x -= relative_step * x
        if not relative_step > max(ENTRY_STEP_RTOL / exponent, ROUNDING_RTOL):
            power[0] = max(power[0] * (1 - exponent * relative_step), 0)
            break
        power[0] = pow(x, exponent)
    return x


cdef double solve_direction(
    const double* z, Py_ssize_t size, double p, double radius, double* u, double* a, double* w, double* weighted_sum
) noexcept nogil:
    """Solve radius u + w = z with w = u^(p - 1). Return sum(u^p), and set `weighted_sum` to sum(a u^p)."""
    cdef double total = 0
    cdef Py_ssize_t t
    weighted_sum[0] = 0
    for t in range(size):
        if p > 2:
            u[t] = solve_power_equation(z[t], radius, 1, p - 1, w + t)
        else:
            w[t] = solve_power_equation(z[t], 1, radius, 1 / (p - 1), u + t)
        if z[t] > 0:
            a[t] = radius * u[t] / (radius * u[t] + (p - 1) * w[t])
        else:
            a[t] = p > 2
        total += u[t] * w[t]
        weighted_sum[0] += a[t] * u[t] * w[t]
    return total


cdef void apply_smooth_norm_prox(
    const double* z, Py_ssize_t size, double p, double dual_norm, double* c, double* a, double* v
) noexcept nogil:
    """Apply the proximal map for 1 < p < inf: c = radius u with |u|_p = 1, by safeguarded Newton on 1 / |u|_p."""
    cdef double low = 0
    cdef double high = compute_row_norm(z, size, 1, p)
    cdef double min_bracket_width = ROUNDING_RTOL * high
    cdef double radius = high * (dual_norm - 1) / dual_norm
    cdef double power_sum, weighted_sum = 0, step
    cdef Py_ssize_t t
    cdef int _
    for _ in range(MAX_NEWTON_STEPS):
        power_sum = solve_direction(z, size, p, radius, c, a, v, &weighted_sum)
        if power_sum > 1:
            low = radius
        else:
            high = radius
        step = radius * power_sum * (pow(power_sum, 1 / p) - 1) / weighted_sum
        if fabs(step) <= RADIUS_STEP_RTOL * radius / max(p, 1 / (p - 1)) or high - low <= min_bracket_width:
            break
        radius = radius + step if low < radius + step < high else (low + high) / 2
    if not fabs(step) <= radius:
        step = 0
    cdef double rank_one_scale = sqrt((p - 1) / (radius * weighted_sum)) if weighted_sum > 0 else 0
    for t in range(size):
        c[t] *= radius + step * (1 - a[t])  # the last step is small enough to apply to first order
        v[t] *= a[t] * rank_one_scale


cdef bint apply_row_prox(
    const double* x, Py_ssize_t size, int part_count, double p, double threshold, double* out, double* work
) noexcept nogil:
    cdef double* a = work
    cdef double* v = work + size
    cdef double* z = work + 2 * size
    cdef double* c = work + 3 * size
    cdef Py_ssize_t t, i
    if threshold == 0:
        for t in range(size):
            a[t] = 1
            v[t] = 0
        for i in range(size * part_count):
            out[i] = x[i]
        return True
    for t in range(size):
        z[t] = compute_modulus(x + t * part_count, part_count) / threshold
    cdef double dual_norm = compute_row_norm(z, size, 1, compute_conjugate_exponent(p))
    if not dual_norm > 1:
        memset(out, 0, size * part_count * sizeof(double))
        return False
    if p == 1 or size == 1:
        apply_soft_threshold(z, size, c, a, v)
    elif p == 2:
        apply_group_soft_threshold(z, size, dual_norm, c, a, v)
    elif p == INFINITY:
        apply_max_norm_prox(z, size, c, a, v)
    else:
        apply_smooth_norm_prox(z, size, p, dual_norm, c, a, v)
    for t in range(size):
        for i in range(t * part_count, (t + 1) * part_count):
            out[i] = x[i] * (c[t] / z[t]) if c[t] > 0 else 0
    return True


cdef void compute_row_jacobian(
    const double* x, const double* out, const double* a, const double* v, Py_ssize_t size, int part_count,
    double* jacobian
) noexcept nogil:
    cdef Py_ssize_t order = size * part_count, t, i, k
    cdef double* phased_v = jacobian + order * (order - 1)  # stored in the row that is overwritten last
    cdef double z, row_factor, tangential_scale
    for t in range(size):
        z = compute_modulus(x + t * part_count, part_count)
        for i in range(t * part_count, (t + 1) * part_count):
            phased_v[i] = v[t] * (x[i] / z) if z > 0 else 0
    for i in range(order):
        row_factor = phased_v[i]
        for k in range(order):
            jacobian[i * order + k] = row_factor * phased_v[k]
    for t in range(size):  # a complex entry is scaled by a[t] radially, and by |out| / |x| tangentially
        z = compute_modulus(x + t * part_count, part_count)
        tangential_scale = a[t]
        if part_count == 2 and z > 0:
            tangential_scale = compute_modulus(out + t * part_count, part_count) / z
        for i in range(t * part_count, (t + 1) * part_count):
            jacobian[i * order + i] += tangential_scale
            if tangential_scale != a[t]:
                for k in range(t * part_count, (t + 1) * part_count):
                    jacobian[i * order + k] += (a[t] - tangential_scale) * (x[i] / z) * (x[k] / z)
