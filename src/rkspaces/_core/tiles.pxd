# What the instruction-set variants of the Gram loops share with their callers.

cdef enum Metric:  # the number q that a pair of points is reduced to; w = `weights`, u = x - z
    SQUARED  # scale * sum (w u)², with w = 1 if `weights` is NULL
    DOT  # x . z
    PHASE  # w . u
    CHORD  # sum coef (sin(pi w u))²
    SINC  # the product of sin(pi w u) / u
    BRIDGE  # min(x, z) - scale x z, in one input
    STEP  # 1 if x >= z, else 0, in one input

cdef enum Shape:  # the function of q, with r = sqrt(q) and P the polynomial `coef`, lowest power first
    IDENTITY  # q
    GAUSSIAN  # factor exp(-q / 2)
    DAMPED  # P(r) exp(-r) / r^pole
    COMPACT  # P(r) max(1 - r, 0)^power / r^pole
    POLYNOMIAL  # P(q) (factor + q)^power
    TABLE  # factor exp(L(q)), with L in polynomial pieces from q = 2^power on; `at_zero` at q = 0
    COSINE  # cos(2 pi q)
    SINE  # sin(pi q)

cdef enum:
    TABLE_PIECES = 4  # for each doubling of q
    TABLE_TERMS = 12

cdef struct Formula:
    Metric metric
    Shape shape
    Py_ssize_t dimension
    const double* weights
    const double* coef
    Py_ssize_t count  # of `coef`
    double scale
    double factor
    double at_zero
    int power
    int pole

cdef struct Loops:  # an int result is 0, or -1 if an allocation failed
    int (*fill_tile)(
        const Formula*, const double*, Py_ssize_t, const double*, Py_ssize_t, double*, Py_ssize_t
    ) noexcept nogil
    int (*multiply_tile)(
        const Formula*, const double*, Py_ssize_t, const double*, Py_ssize_t, const double*, Py_ssize_t, double*, int
    ) noexcept nogil
    int (*compute_moments)(
        const Formula*, const double*, Py_ssize_t, const double*, Py_ssize_t, const double*, Py_ssize_t, double*
    ) noexcept nogil
    void (*exponentiate)(double*, Py_ssize_t) noexcept nogil
