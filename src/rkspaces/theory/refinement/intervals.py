"""Interval arithmetic on traced formulas, which proves that a formula is smooth on a box."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...kernels.domains import Box
from ...kernels.matrices import ROUNDING_RTOL
from .basis import UnsupportedFormulaError
from .formulas import Monomial

type Interval = tuple[float, float]


def _bound_power(base: Interval, power: float) -> Interval:
    """Enclose the values of a power. Unless `power` is a positive integer, `base` must exclude 0."""
    values = np.power(base, power).tolist()
    if base[0] < 0 < base[1]:
        values.append(0.0)
    return min(values), max(values)


def _bound_symbol(symbol: Any, box: Box) -> Interval:
    """Enclose the values of one symbol, or raise UnsupportedFormulaError if it may be singular on `box`."""
    if isinstance(symbol, int):
        return box.low[symbol], box.high[symbol]
    function, argument_terms = symbol
    low, high = bound_smooth_formula(argument_terms, box)
    if function in ("sin", "cos"):
        return -1.0, 1.0
    is_smooth_everywhere = function in ("exp", "tanh")
    allows_negative_argument = function == "abs" or (isinstance(function, float) and function.is_integer())
    if not (is_smooth_everywhere or low > 0 or (high < 0 and allows_negative_argument)):
        raise UnsupportedFormulaError
    if isinstance(function, float):
        return _bound_power((low, high), function)
    values = getattr(np, function)([low, high])  # each remaining function is monotonic on the interval
    return values.min(), values.max()


def bound_smooth_formula(terms: Iterable[tuple[Monomial, complex]], box: Box) -> Interval:
    """Enclose the values of the sum of `terms`, or raise UnsupportedFormulaError unless it is real and smooth."""
    bounds = np.zeros(2)
    magnitude = 0.0
    for monomial, coefficient in terms:
        if coefficient.imag:
            raise UnsupportedFormulaError
        term_bounds = np.full(2, coefficient.real)
        for symbol, power in monomial:
            products = np.outer(term_bounds, _bound_power(_bound_symbol(symbol, box), power))
            term_bounds = np.array([products.min(), products.max()])
        bounds += term_bounds
        magnitude += abs(term_bounds).max()
    if not np.isfinite(magnitude):
        raise UnsupportedFormulaError
    return bounds[0] - ROUNDING_RTOL * magnitude, bounds[1] + ROUNDING_RTOL * magnitude
