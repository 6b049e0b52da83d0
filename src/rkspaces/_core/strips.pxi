# One strip of a Gram matrix, ROWS points against a panel of up to PANEL others, from distances to values.
# A panel holds its points in chunks of LANES, each chunk transposed, so that the inner loops run across points.
from libc.math cimport sqrt

from rkspaces._core.tiles cimport (
    BRIDGE, CHORD, COMPACT, COSINE, DAMPED, DOT, GAUSSIAN, PHASE, POLYNOMIAL, SINC, SINE, SQUARED, STEP, TABLE,
    TABLE_PIECES, TABLE_TERMS, Formula,
)

cdef enum:
    ROWS = 4
    PANEL = 256

cdef enum:  # what one input contributes to the metric
    SQUARED_DIFFERENCE = 0
    WEIGHTED_SQUARED_DIFFERENCE = 1
    INNER_PRODUCT = 2

cdef extern from *:
    """
    /* Below this value of (w u)², sin(pi w u) / u equals pi w to rounding. */
    #define SINC_SERIES_LIMIT 1e-20
    /* Below this distance, a term with a pole at r = 0 counts as 0. */
    #define MIN_POLE_DISTANCE 1e-50
    /* At this value of q, exp(-sqrt(q)) has underflowed, and the polynomial factor is still finite. */
    #define MAX_DAMPED_METRIC 1e6
    /* The points in a chunk: ROWS times this number of sums fill half of the vector registers. */
    #ifdef __AVX512F__
    #define REGISTER_LANES 32
    #else
    #define REGISTER_LANES 8
    #endif
    """
    enum: LANES "REGISTER_LANES"
    const double SINC_SERIES_LIMIT, MIN_POLE_DISTANCE, MAX_DAMPED_METRIC


cdef inline Py_ssize_t count_blocks(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    """Return the number of blocks of this `size` that cover `count` items."""
    return (count + size - 1) // size


cdef Py_ssize_t pack_panel(const double* points, Py_ssize_t count, Py_ssize_t d, double* panel) noexcept nogil:
    """Copy `count` points to a `panel`, repeat the last up to a whole chunk, and return the padded count."""
    cdef Py_ssize_t padded = count_blocks(count, LANES) * LANES
    cdef Py_ssize_t j, a
    cdef const double* point
    cdef double* destination
    for j in range(padded):
        point = points + min(j, count - 1) * d
        destination = panel + j // LANES * LANES * d + j % LANES
        for a in range(d):
            destination[a * LANES] = point[a]
    return padded


cdef inline double compute_metric_term(double x, double z, double weight, int kind) noexcept nogil:
    """Return the contribution of one input to a metric of this `kind`."""
    cdef double u = (z - x) * weight if kind == WEIGHTED_SQUARED_DIFFERENCE else z - x
    return x * z if kind == INNER_PRODUCT else u * u


cdef inline void sum_over_inputs(
    const Formula* formula, const double** x, const double* chunk, double* out, int kind
) noexcept nogil:
    """Write the metric of this `kind` between the ROWS points `x` and one `chunk` to `out`.

    Differences are taken before any scaling, so that points far from the origin lose no digits.
    """
    cdef double[LANES] s0, s1, s2, s3
    cdef double x0, x1, x2, x3, z, weight
    cdef double scale = formula.scale
    cdef Py_ssize_t a, j
    for j in range(LANES):
        s0[j] = s1[j] = s2[j] = s3[j] = 0
    for a in range(formula.dimension):
        x0 = x[0][a]
        x1 = x[1][a]
        x2 = x[2][a]
        x3 = x[3][a]
        weight = formula.weights[a] if kind == WEIGHTED_SQUARED_DIFFERENCE else 1
        for j in range(LANES):
            z = chunk[a * LANES + j]
            s0[j] += compute_metric_term(x0, z, weight, kind)
            s1[j] += compute_metric_term(x1, z, weight, kind)
            s2[j] += compute_metric_term(x2, z, weight, kind)
            s3[j] += compute_metric_term(x3, z, weight, kind)
    for j in range(LANES):
        out[j] = scale * s0[j]
        out[PANEL + j] = scale * s1[j]
        out[2 * PANEL + j] = scale * s2[j]
        out[3 * PANEL + j] = scale * s3[j]


cdef void compute_general_metric(
    const Formula* formula, const double* x, const double* chunk, double sign, double* out
) noexcept nogil:
    """Write any other metric between one point `x` and one `chunk` to `out`.

    `sign` is 1 if the chunk holds the evaluation points, and -1 if it holds the centers.
    """
    cdef double[LANES] q
    cdef double u, w, c, coordinate
    cdef const double* z
    cdef Py_ssize_t a, j
    for j in range(LANES):
        q[j] = formula.metric == SINC
    for a in range(formula.dimension):
        z = chunk + a * LANES
        coordinate = x[a]
        w = formula.weights[a] if formula.weights != NULL else formula.scale
        if formula.metric == PHASE:
            for j in range(LANES):
                q[j] += sign * w * (z[j] - coordinate)
        elif formula.metric == CHORD:
            c = formula.coef[a]
            for j in range(LANES):
                u = compute_sinpi(w * (z[j] - coordinate))
                q[j] += c * u * u
        elif formula.metric == SINC:
            for j in range(LANES):
                u = z[j] - coordinate
                q[j] *= PI * w if (w * u) * (w * u) < SINC_SERIES_LIMIT else compute_sinpi(w * u) / u
        elif formula.metric == BRIDGE:
            for j in range(LANES):
                q[j] = min(z[j], coordinate) * (1 - w * max(z[j], coordinate))
        elif formula.metric == STEP:
            for j in range(LANES):
                q[j] = 1.0 if sign * (z[j] - coordinate) >= 0 else 0.0
    memcpy(out, q, sizeof(q))


cdef void evaluate_polynomial(const Formula* formula, double* r, double* out, Py_ssize_t count) noexcept nogil:
    """Write P(r) / r^pole to `out`. At the pole it is set to 0, since every caller multiplies it by x - z = 0."""
    cdef Py_ssize_t j, k
    cdef double c = formula.coef[formula.count - 1]
    for j in range(count):
        out[j] = c
    for k in range(formula.count - 2, -1, -1):
        c = formula.coef[k]
        for j in range(count):
            out[j] = out[j] * r[j] + c
    for k in range(formula.pole):
        for j in range(count):
            out[j] = out[j] / r[j] if r[j] > MIN_POLE_DISTANCE else 0.0


cdef void multiply_by_power(double* out, double* base, int power, Py_ssize_t count) noexcept nogil:
    """Multiply `out` by base^power, by repeated squaring; `base` is overwritten."""
    cdef Py_ssize_t j
    while power:
        if power & 1:
            for j in range(count):
                out[j] *= base[j]
        power >>= 1
        if power:
            for j in range(count):
                base[j] *= base[j]


cdef void evaluate_table(const Formula* formula, const double* q, double* out, Py_ssize_t count) noexcept nogil:
    """Write L(q) to `out`. The exponent and the two leading bits of q select the piece; the rest is its argument."""
    cdef long long first = (formula.power + 1023) * TABLE_PIECES
    cdef long long last = formula.count // TABLE_TERMS - 1
    cdef long long piece
    cdef uint64_t bits = 0
    cdef const double* c
    cdef double t = 0
    cdef double t2, t4
    cdef Py_ssize_t j
    for j in range(count):
        memcpy(&bits, &q[j], 8)
        piece = <long long>(bits >> 50) - first
        bits = (bits << 14 >> 12) | (<uint64_t>1024 << 52)
        memcpy(&t, &bits, 8)
        t -= 3  # from [2, 4) to [-1, 1)
        t2 = t * t
        t4 = t2 * t2
        c = formula.coef + TABLE_TERMS * max(0, min(piece, last))
        out[j] = c[0] + (c[1] * t + (c[2] + c[3] * t) * t2 + t4 * (
            (c[4] + c[5] * t + (c[6] + c[7] * t) * t2) + t4 * (c[8] + c[9] * t + (c[10] + c[11] * t) * t2)
        ))


cdef inline void split_exponential_shape(
    const Formula* formula, double* q, double* remainders, Py_ssize_t count
) noexcept nogil:
    """Replace the metric `q` by the factors f of the shape f exp(r), and write the small r to `remainders`.

    The series for exp(r) is summed in a separate loop, because the processor overlaps the iterations of short loops.
    """
    cdef double factor = formula.factor
    cdef double linear, quadratic, distance
    cdef Py_ssize_t j
    if formula.shape == GAUSSIAN:
        for j in range(count):
            q[j] = factor * split_decay(0.5 * min(q[j], MAX_DAMPED_METRIC), &remainders[j])
    elif formula.count <= 3 and not formula.pole:
        factor = formula.coef[0]
        linear = formula.coef[1] if formula.count > 1 else 0
        quadratic = formula.coef[2] if formula.count > 2 else 0
        for j in range(count):
            distance = sqrt(min(q[j], MAX_DAMPED_METRIC))
            q[j] = ((quadratic * distance + linear) * distance + factor) * split_decay(distance, &remainders[j])
    else:
        for j in range(count):
            remainders[j] = sqrt(min(q[j], MAX_DAMPED_METRIC))
        evaluate_polynomial(formula, remainders, q, count)
        for j in range(count):
            q[j] *= split_decay(remainders[j], &remainders[j])


cdef void apply_shape(const Formula* formula, double* q, Py_ssize_t count) noexcept nogil:
    """Replace `count` <= PANEL values of the metric `q` by the shape function of them."""
    cdef double[PANEL] r
    cdef double factor = formula.factor
    cdef double at_zero = formula.at_zero
    cdef double s
    cdef Py_ssize_t j
    if formula.shape == GAUSSIAN or formula.shape == DAMPED:
        split_exponential_shape(formula, q, r, count)
        for j in range(count):
            q[j] *= sum_exp_series(r[j])
    elif formula.shape == COMPACT:
        for j in range(count):
            r[j] = sqrt(min(q[j], 1.0))
        evaluate_polynomial(formula, r, q, count)
        for j in range(count):
            q[j] = q[j] if r[j] < 1 else 0.0
            r[j] = 1 - r[j]
        multiply_by_power(q, r, formula.power, count)
    elif formula.shape == POLYNOMIAL:
        memcpy(r, q, count * sizeof(double))
        evaluate_polynomial(formula, r, q, count)
        for j in range(count):
            r[j] += factor
        multiply_by_power(q, r, formula.power, count)
    elif formula.shape == TABLE:
        evaluate_table(formula, q, r, count)
        for j in range(count):
            q[j] = factor * compute_exp(r[j]) if q[j] > 0 else at_zero
    elif formula.shape == COSINE:
        for j in range(count):
            s = compute_sinpi(q[j])
            q[j] = 1 - 2 * s * s
    elif formula.shape == SINE:
        for j in range(count):
            q[j] = compute_sinpi(q[j])


cdef void evaluate_strip(
    const Formula* formula, const double* points, Py_ssize_t rows, const double* panel, Py_ssize_t padded, double sign,
    double* out,
) noexcept nogil:
    """Write the values of the first ROWS of `rows` points against a `panel` to the ROWS x PANEL array `out`."""
    cdef const double* x[ROWS]
    cdef Py_ssize_t d = formula.dimension
    cdef Py_ssize_t i, j, chunk
    rows = min(rows, ROWS)
    for i in range(ROWS):
        x[i] = points + min(i, rows - 1) * d
    for chunk in range(padded // LANES):
        j = chunk * LANES
        if formula.metric == SQUARED and formula.weights == NULL:
            sum_over_inputs(formula, x, panel + j * d, out + j, SQUARED_DIFFERENCE)
        elif formula.metric == SQUARED:
            sum_over_inputs(formula, x, panel + j * d, out + j, WEIGHTED_SQUARED_DIFFERENCE)
        elif formula.metric == DOT:
            sum_over_inputs(formula, x, panel + j * d, out + j, INNER_PRODUCT)
        else:
            for i in range(rows):
                compute_general_metric(formula, x[i], panel + j * d, sign, out + i * PANEL + j)
    for i in range(rows):
        apply_shape(formula, out + i * PANEL, padded)
