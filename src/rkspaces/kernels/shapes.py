"""The radial shape functions and their derivatives, as keyword arguments of a `Profile`.

A derivative is with respect to r² / 2, that is (1 / r) d/dr. Polynomials are arrays of coefficients, lowest power
first, and are exact fractions until they are returned.
"""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from numpy.polynomial import polynomial as poly
from scipy.special import gammaln, kve

from .._core.gram import TABLE_LAYOUT
from ..records import Array

SHAPE_CACHE_SIZE = 64
"""The number of shapes of each family that are kept, since a likelihood search rebuilds its kernel at every step."""

MAX_CLOSED_FORM_NU = 7.5
"""The largest half-integer nu that is evaluated as a polynomial times exp(-r); any other nu uses a table."""

UNDERFLOW_DISTANCE = 800
UNDERFLOW_DISTANCE_PER_ROOT_NU = 60
"""These bound where a Matern profile underflows: it decays like exp(-r), and for a large nu like a Gaussian."""

MAX_DIRECT_BESSEL_NU = 2
"""Above this order, K_nu(r) can overflow at small r."""

MIN_NORMAL_EXPONENT = -1022
"""The binary exponent of the smallest normal float64."""

SIGNIFICAND_BITS = 56
MAX_CONVERGENCE_RATE = 0.9
"""The table starts where 1 - profile, which is O(q^min(mu, 0.9)) in q = r², falls below 2^-56."""

SINGULAR_START_EXPONENT = -200
"""The table of a derivative with a pole starts at q = 2^-200, where its product with a difference has vanished."""


def _build_exact_polynomial(*coefficients: int | Fraction) -> Array:
    """Return the `coefficients` as an array of fractions."""
    return np.array([Fraction(coefficient) for coefficient in coefficients], object)


def _differentiate_quotient(coef: Array, pole: int) -> Array:
    """Return the polynomial r^(pole + 1) d/dr (P(r) / r^pole), where P has the coefficients `coef`."""
    return coef * np.array([k - pole for k in range(len(coef))], object)


def _reduce_quotient(coef: Array, pole: int) -> dict[str, Any]:
    """Cancel the common powers of r in P(r) / r^pole, and return it as `Profile` arguments."""
    while pole and not coef[0]:
        coef = coef[1:]
        pole -= 1
    return {"coef": coef.astype(float), "pole": pole}


@lru_cache(maxsize=SHAPE_CACHE_SIZE)
def build_wendland_shape(dimension: int, smoothness: int, derivative: int) -> dict[str, Any]:
    """Build Wendland's function of minimal degree: (1 - r)^l, integrated `smoothness` times against r dr."""
    power = dimension // 2 + smoothness + 1
    one_minus_variable = _build_exact_polynomial(1, -1)
    # The integrals are taken as t^power P(t) in t = 1 - r.
    t_coef = _build_exact_polynomial(1)
    for _ in range(smoothness):
        power += 1
        integrand = np.convolve(t_coef, one_minus_variable)
        t_coef = np.array([coefficient / (power + k) for k, coefficient in enumerate(integrand)])
    r_coef = _build_exact_polynomial(0)
    for coefficient in t_coef[::-1]:
        r_coef = poly.polyadd(np.convolve(r_coef, one_minus_variable), _build_exact_polynomial(coefficient))
    coef = r_coef / r_coef[0]
    pole = 0
    for _ in range(derivative):
        quotient_term = np.convolve(_differentiate_quotient(coef, pole), one_minus_variable)
        power_term = np.convolve(coef, _build_exact_polynomial(0, power))
        coef = poly.polysub(quotient_term, power_term)
        power -= 1
        pole += 2
    return {"shape": "compact", "power": max(power, 0)} | _reduce_quotient(coef, pole)


@lru_cache(maxsize=SHAPE_CACHE_SIZE)
def build_matern_shape(nu: float, derivative: int) -> dict[str, Any]:
    """Build 2^(1 - nu) r^nu K_nu(r) / Gamma(nu): a polynomial times exp(-r) for small half-integers, else a table."""
    if nu % 1 != 0.5 or nu > MAX_CLOSED_FORM_NU:
        return _build_matern_table(nu, derivative)
    p = int(nu)
    coef = _build_exact_polynomial(*(Fraction(2**k * math.comb(p, k), math.perm(2 * p, k)) for k in range(p + 1)))
    pole = 0
    for _ in range(derivative):
        exponential_term = np.convolve(coef, _build_exact_polynomial(0, 1))
        coef = poly.polysub(_differentiate_quotient(coef, pole), exponential_term)
        pole += 2
    return {"shape": "damped"} | _reduce_quotient(coef, pole)


def _compute_scaled_matern(nu: float, r: Array) -> Array:
    """Return the Matern profile times exp(r)."""
    return 2 ** (1 - nu) / math.gamma(nu) * r**nu * kve(nu, r)


def _compute_log_matern(nu: float, r: Array) -> Array:
    """Return the logarithm of the Matern profile; for a large `nu`, by an upward recurrence of positive terms."""
    if nu <= MAX_DIRECT_BESSEL_NU:
        return np.log(_compute_scaled_matern(nu, r)) - r
    step_count = math.ceil(nu) - MAX_DIRECT_BESSEL_NU
    start_order = nu - step_count
    start = _compute_scaled_matern(start_order, r)
    log_profile = np.log(start) - r
    ratio = start / _compute_scaled_matern(start_order - 1, r)
    for order in start_order + np.arange(step_count):
        increment = r * r / (4 * order * (order - 1) * ratio)
        log_profile = log_profile + np.log1p(increment)
        ratio = 1 + increment
    return log_profile


def _compute_table_range(nu: float, mu: float) -> tuple[int, int]:
    """Return the binary exponents of q = r² at which the table of r^mu K_mu(r) starts and ends."""
    underflow_distance = UNDERFLOW_DISTANCE + UNDERFLOW_DISTANCE_PER_ROOT_NU * math.sqrt(nu)
    stop = math.ceil(2 * math.log2(underflow_distance)) + 1
    if mu <= 0:
        return SINGULAR_START_EXPONENT, stop
    start = math.floor(-SIGNIFICAND_BITS / min(mu, MAX_CONVERGENCE_RATE))
    return max(start, MIN_NORMAL_EXPONENT), stop


def _build_matern_table(nu: float, derivative: int) -> dict[str, Any]:
    """Fit polynomial pieces to log |derivative|, where the derivative is a multiple of r^mu K_mu(r)."""
    mu = nu - derivative
    piece_count, term_count = TABLE_LAYOUT
    start, stop = _compute_table_range(nu, mu)
    nodes = chebyshev.chebpts1(term_count)
    significands = 1 + (np.arange(piece_count)[:, None] + (nodes + 1) / 2) / piece_count
    q = np.ldexp(significands, np.arange(start, stop)[:, None, None])
    r = np.sqrt(q.reshape(-1, term_count))
    if mu > 0:
        log_values = _compute_log_matern(mu, r)
        factor = math.prod(-0.5 / (nu - k) for k in range(1, derivative + 1))
        at_zero = factor
    else:
        log_values = mu * np.log(r) + np.log(kve(mu, r)) - r + (1 - nu) * math.log(2) - gammaln(nu)
        factor = (-1.0) ** derivative
        at_zero = 0.0
    chebyshev_to_monomial = np.zeros((term_count, term_count))
    for degree, unit_vector in enumerate(np.eye(term_count)):
        chebyshev_to_monomial[degree, : degree + 1] = chebyshev.cheb2poly(unit_vector)
    # Subtracting each piece's central value keeps the rounding error of the fit relative to its variation.
    central_values = log_values[:, term_count // 2, None]
    coef = chebyshev.chebfit(nodes, (log_values - central_values).T, term_count - 1).T @ chebyshev_to_monomial
    coef[:, :1] += central_values
    return {"shape": "table", "coef": coef.ravel(), "power": start, "factor": factor, "at_zero": at_zero}
