"""Symbolic tracing of a user's function, by calling it on symbols.

Samples can prove that functions are linearly independent, but never that they are equal; formulas can. An operation
that symbols do not support, such as a comparison or a conversion to float, aborts the trace.
"""

import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partialmethod, reduce
from typing import Any, NoReturn

import numpy as np

from ...data.conversion import copy_readonly
from ...records import Array

type Monomial = frozenset[tuple[Hashable, int]]
"""A product of symbols, as pairs (symbol, power)."""

CONSTANT_MONOMIAL: Monomial = frozenset()

MAX_PRODUCT_TERMS = 20_000

MAX_EXPANDED_POWER = 500
"""A larger power, like a negative or a fractional one, becomes a new symbol."""

TRACE_RTOL = 1e-9
"""A traced formula must reproduce the numerical values of the function to this relative tolerance."""


class Formula:
    """A polynomial in symbols. A symbol is the index of an input, or a pair (function, terms of its argument)."""

    def __init__(self, terms: dict[Monomial, complex]) -> None:
        self.terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}

    @classmethod
    def from_symbol(cls, symbol: Hashable) -> Formula:
        return cls({frozenset({(symbol, 1)}): 1.0})

    @classmethod
    def from_value(cls, value: Any) -> Formula:
        if isinstance(value, Formula):
            return value
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"value has type {type(value).__name__}, but must be a number or a Formula")
        return cls({CONSTANT_MONOMIAL: complex(value)})

    def apply_function(self, function: str | float) -> Formula:
        """Return the symbol for `function` of this formula: the name of a NumPy function, or an exponent."""
        return Formula.from_symbol((function, frozenset(self.terms.items())))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, coefficient in Formula.from_value(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return Formula(terms)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented
        factor = Formula.from_value(other)
        if len(self.terms) * len(factor.terms) > MAX_PRODUCT_TERMS:
            raise TypeError(f"the product has more than {MAX_PRODUCT_TERMS:,} terms")
        terms: dict[Monomial, complex] = {}
        for left_monomial, left_coefficient in self.terms.items():
            for right_monomial, right_coefficient in factor.terms.items():
                powers = Counter(dict(left_monomial)) + Counter(dict(right_monomial))
                monomial = frozenset(powers.items())
                terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
        return Formula(terms)

    def __pow__(self, power: float) -> Formula:
        if 0 <= power <= MAX_EXPANDED_POWER and power % 1 == 0:
            return reduce(Formula.__mul__, [self] * int(power), Formula.from_value(1))
        return self.apply_function(float(power))

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Any) -> Formula:
        return self + -other

    def __rsub__(self, other: Any) -> Formula:
        return -self + other

    def __truediv__(self, other: Any) -> Formula:
        return self * other**-1.0

    def __rtruediv__(self, other: Any) -> Formula:
        return self**-1.0 * other

    def _reject_comparison(self, *_: Any) -> NoReturn:
        raise TypeError("a Formula cannot be compared or converted to bool")

    __radd__ = __add__
    __rmul__ = __mul__
    __bool__ = __eq__ = __ne__ = _reject_comparison
    __abs__ = partialmethod(apply_function, "abs")
    # On an object array, a NumPy ufunc calls the method of the same name.
    sin = partialmethod(apply_function, "sin")
    cos = partialmethod(apply_function, "cos")
    tanh = partialmethod(apply_function, "tanh")
    exp = partialmethod(apply_function, "exp")
    log = partialmethod(apply_function, "log")
    sqrt = partialmethod(apply_function, "sqrt")


def _evaluate_symbol(symbol: Any, X: Array) -> Array:
    if isinstance(symbol, int):
        return X[:, symbol]
    function, argument_terms = symbol
    argument = evaluate_terms(argument_terms, X)
    if isinstance(function, str):
        return getattr(np, function)(argument)
    return argument**function


def evaluate_terms(terms: Iterable[tuple[Monomial, complex]], X: Array) -> Array:
    """Return the (n,) values of the sum of `terms` at the (n, d) points `X`."""
    values = np.zeros(len(X), complex)
    for monomial, coefficient in terms:
        factors = [_evaluate_symbol(symbol, X) ** power for symbol, power in monomial]
        values = values + coefficient * np.prod(factors, axis=0)
    return values


def build_symbolic_point(dimension: int) -> Array:
    """Return the (d,) object array of the input symbols."""
    return np.array([Formula.from_symbol(axis) for axis in range(dimension)], object)


def trace_function(function: Callable[[Array], Any], X: Array) -> list[Formula] | None:
    """Return a formula for each entry of the value of `function` at one point, or None if tracing fails.

    A few NumPy operations, such as `.real`, treat objects differently from numbers, so the result is verified at `X`.
    """
    try:
        with warnings.catch_warnings(action="error"):
            entries = np.asarray(function(build_symbolic_point(X.shape[1])[None]), object).ravel()
            formulas = [Formula.from_value(entry) for entry in entries]
            expected = np.reshape(function(copy_readonly(X)), (len(X), len(formulas)))
            actual = np.column_stack([evaluate_terms(formula.terms.items(), X) for formula in formulas])
            is_verified = (abs(actual - expected) <= TRACE_RTOL * abs(expected).max(axis=0)).all()
    except Exception:  # a user's function is written for numbers, and may raise any exception on symbols
        return None
    return formulas if is_verified else None


def trace_affine_map(function: Callable[[Array], Any], X: Array) -> tuple[Array, Array] | None:
    """Return the matrix and the offset of `function`, if tracing shows that it is affine."""
    linear_monomials = [monomial for symbol in build_symbolic_point(X.shape[1]) for monomial in symbol.terms]
    basis = [*linear_monomials, CONSTANT_MONOMIAL]
    formulas = trace_function(function, X)
    if formulas is None or any(formula.terms.keys() - basis for formula in formulas):
        return None
    coefficients = np.real([[formula.terms.get(monomial, 0) for monomial in basis] for formula in formulas])
    return coefficients[:, :-1], coefficients[:, -1]
