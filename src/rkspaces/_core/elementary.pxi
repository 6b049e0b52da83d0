# Elementary functions without branches or library calls, so that loops over them vectorize.
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    #define RK_PI 3.141592653589793
    /* Adding 1.5 * 2**52 shifts the fraction out of the significand. */
    #define ROUNDING_SHIFT 6755399441055744.0
    /* Below this argument the exponential is under 1e-290 and is returned as 0, since subnormal numbers are slow. */
    #define MIN_EXP_ARGUMENT (-668.0)
    /* At this argument the exponential has overflowed. */
    #define MAX_EXP_ARGUMENT 710.0
    """
    const double PI "RK_PI"
    const double ROUNDING_SHIFT, MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT


cdef inline double round_to_integer(double x) noexcept nogil:
    """Round `x` to the nearest integer."""
    return (x + ROUNDING_SHIFT) - ROUNDING_SHIFT


cdef inline double compute_power_of_two(double exponent) noexcept nogil:
    """Return 2^exponent for an integer `exponent`, by writing the exponent field."""
    cdef uint64_t bits = 0
    cdef double value = exponent + ROUNDING_SHIFT
    memcpy(&bits, &value, 8)
    bits = (bits + 1023) << 52
    memcpy(&value, &bits, 8)
    return value


cdef inline double reduce_exp_argument(double x, double* remainder) noexcept nogil:
    """Return the integer k of exp(x) = 2^k exp(r) with |r| <= log(2) / 2, and store r in `remainder`."""
    cdef double k = round_to_integer(x * 1.4426950408889634)
    remainder[0] = (x - k * 6.93147180369123816490e-01) - k * 1.90821492927058770002e-10
    return k


cdef inline double sum_exp_series(double r) noexcept nogil:
    """Return exp(r) to within an ulp for |r| <= log(2) / 2. Estrin's scheme keeps the dependency chains short."""
    cdef double r2 = r * r
    cdef double r4 = r2 * r2
    cdef double low = (0.5 + 0.1666666666666667 * r) + r2 * (0.04166666666666667 + 0.008333333333326136 * r)
    cdef double middle = (0.0013888888888883748 + 0.00019841269874820627 * r) + r2 * (
        2.4801587325547743e-05 + 2.7557255400206422e-06 * r
    )
    cdef double high = (2.75572736431103e-07 + 2.5105217004720745e-08 * r) + r2 * 2.0914686968086876e-09
    return 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)))


cdef inline double split_decay(double x, double* remainder) noexcept nogil:
    """Return the power of two s of exp(-x) = s exp(r) for 0 <= x < 1e9, and store r in `remainder`."""
    cdef double scale = compute_power_of_two(reduce_exp_argument(-x, remainder))
    return 0.0 if x > -MIN_EXP_ARGUMENT else scale


cdef inline double compute_exp(double x) noexcept nogil:
    """Return exp(x) to within an ulp."""
    cdef double multiplier = 0.0 if x < MIN_EXP_ARGUMENT else 2.0
    cdef double remainder = 0
    cdef double k
    x = MIN_EXP_ARGUMENT if x < MIN_EXP_ARGUMENT else x
    x = MAX_EXP_ARGUMENT if x > MAX_EXP_ARGUMENT else x
    k = reduce_exp_argument(x, &remainder)
    return sum_exp_series(remainder) * multiplier * compute_power_of_two(k - 1)  # 2^k itself may overflow


cdef inline double compute_sinpi(double t) noexcept nogil:
    """Return sin(pi t), by a Taylor series on the nearest half period."""
    cdef double k = round_to_integer(t)
    cdef double x = t - k
    cdef double s, tail
    x = 0.0 if x * x > 0.25 else PI * x  # beyond 2**51 the phase has no significant digits
    s = x * x
    tail = (1.9572941063391263e-20 * s - 8.22063524662433e-18) * s + 2.8114572543455206e-15
    tail = ((tail * s - 7.647163731819816e-13) * s + 1.6059043836821613e-10) * s - 2.505210838544172e-08
    tail = ((tail * s + 2.7557319223985893e-06) * s - 0.0001984126984126984) * s + 0.008333333333333333
    x = x + x * s * (tail * s - 0.16666666666666666)
    return x if round_to_integer(0.5 * k) == 0.5 * k else -x
