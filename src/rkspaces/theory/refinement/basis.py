"""Basis functions whose membership in the spaces of the built-in kernels is known, and linear combinations of them.

Distinct exponential monomials and cusps are linearly independent, also modulo each space that contains none of them.
docs/refinement-paper.md has the proofs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...kernels.spectrum import Vector
from ...records import Array
from .formulas import Monomial, evaluate_terms

MAX_PRODUCT_TERMS = 20_000
"""A product of expansions with more pairs of terms is not expanded."""


class UnsupportedFormulaError(Exception):
    """A function has no expansion in the basis, so the rules that need one do not apply to it."""


class Frame(NamedTuple):
    """The coordinates u = (x - `center`) / `scale` of all monomials of one problem. Both have shape (d,)."""

    center: Array
    scale: Array


@dataclass(frozen=True)
class ExponentialMonomial:
    """u^`exponent` exp(`rate`·x), for a complex `rate`."""

    exponent: tuple[int, ...]
    rate: tuple[complex, ...]

    critical_nu = math.inf

    @property
    def parameters(self) -> Vector:
        """The real parameters, in which a difference at the level of rounding makes a verdict unreliable."""
        return (*np.real(self.rate).tolist(), *np.imag(self.rate).tolist())

    def evaluate_derivative(self, X: Array, frame: Frame, orders: Iterable[int]) -> tuple[Array, Array]:
        """Return the (n,) derivative with these `orders` in each input, and the magnitude of its summands."""
        values = np.exp(X @ np.array(self.rate))
        magnitudes = abs(values)
        coordinates = (X - frame.center) / frame.scale
        for u, scale, power, rate, order in zip(coordinates.T, frame.scale, self.exponent, self.rate, orders):
            summands = [
                math.comb(order, k) * math.perm(power, k) * u ** (power - k) / scale**k * rate ** (order - k)
                for k in range(min(order, power) + 1)
            ]
            values = values * np.sum(summands, axis=0)
            magnitudes = magnitudes * np.sum(np.abs(summands), axis=0)
        return values, magnitudes

    def evaluate_points(self, X: Array, frame: Frame) -> Array:
        """Return the (n,) values."""
        return self.evaluate_derivative(X, frame, [0] * X.shape[1])[0]


@dataclass(frozen=True)
class Hyperplane:
    """The zero set of t = `normal`·x - `offset`. The first nonzero entry of `normal` is 1."""

    normal: Vector
    offset: float


@dataclass(frozen=True)
class Vertex:
    """The point `center` in two or more inputs, with the distance t = ||(x - `center`) / `scale`||; scale[0] is 1."""

    center: Vector
    scale: Vector


@dataclass(frozen=True)
class CuspFunction:
    """|t|^`exponent`, times sign(t) if it `is_odd`, for the coordinate t of its `singularity`; never a polynomial.

    On the box of the problem, it lies in the space of a Matern kernel exactly if nu < `critical_nu`.
    """

    singularity: Hyperplane | Vertex
    exponent: float
    is_odd: bool
    critical_nu: float

    @property
    def parameters(self) -> Vector:
        """The real parameters, in which a difference at the level of rounding makes a verdict unreliable."""
        if isinstance(self.singularity, Hyperplane):
            return (*self.singularity.normal, self.singularity.offset, self.exponent)
        return (*self.singularity.center, *self.singularity.scale, self.exponent)

    def evaluate_points(self, X: Array, frame: Frame) -> Array:
        """Return the (n,) values."""
        if isinstance(self.singularity, Hyperplane):
            t = X @ self.singularity.normal - self.singularity.offset
        else:
            t = np.linalg.norm((X - self.singularity.center) / self.singularity.scale, axis=1)
        return abs(t) ** self.exponent * np.sign(t) ** int(self.is_odd)


@dataclass(frozen=True)
class SmoothFunction:
    """A `monomial` of a traced formula that is smooth on the box. It may depend linearly on other basis functions."""

    monomial: Monomial

    critical_nu = math.inf
    parameters = ()

    def evaluate_points(self, X: Array, frame: Frame) -> Array:
        """Return the (n,) values."""
        return evaluate_terms([(self.monomial, 1.0)], X)


type BasisFunction = ExponentialMonomial | CuspFunction | SmoothFunction


class Coefficient(NamedTuple):
    """A `value` whose rounding error is relative to `magnitude`, the sum of the moduli of its summands."""

    value: complex
    magnitude: float


class Expansion:
    """A linear combination of basis functions."""

    def __init__(self, summands: Iterable[tuple[BasisFunction, Coefficient]] = ()) -> None:
        self.terms: dict[BasisFunction, Coefficient] = {}
        for function, (value, magnitude) in summands:
            if magnitude:
                total = self.terms.get(function, Coefficient(0.0, 0.0))
                self.terms[function] = Coefficient(total.value + value, total.magnitude + magnitude)

    @classmethod
    def from_function(cls, function: BasisFunction, coefficient: complex = 1.0) -> Expansion:
        """Build the multiple of one `function`."""
        return cls([(function, Coefficient(coefficient, abs(coefficient)))])

    def __add__(self, other: Expansion) -> Expansion:
        return Expansion([*self.terms.items(), *other.terms.items()])

    def __rmul__(self, factor: complex) -> Expansion:
        return Expansion(
            (function, Coefficient(factor * value, abs(factor) * magnitude))
            for function, (value, magnitude) in self.terms.items()
        )

    def __mul__(self, other: Expansion) -> Expansion:
        if len(self.terms) * len(other.terms) > MAX_PRODUCT_TERMS:
            raise UnsupportedFormulaError
        return Expansion(
            (_multiply_functions(left, right), Coefficient(a.value * b.value, a.magnitude * b.magnitude))
            for left, a in self.terms.items()
            for right, b in other.terms.items()
        )

    def multiply_power(self, factor: Expansion, power: int) -> Expansion:
        """Return the product with `factor` to a nonnegative `power`."""
        return reduce(Expansion.__mul__, [factor] * power, self)


def _multiply_functions(left: BasisFunction, right: BasisFunction) -> ExponentialMonomial:
    """Return the product of two exponential monomials. No other product is a basis function."""
    if not (isinstance(left, ExponentialMonomial) and isinstance(right, ExponentialMonomial)):
        raise UnsupportedFormulaError
    exponent = tuple(a + b for a, b in zip(left.exponent, right.exponent))
    rate = tuple(a + b for a, b in zip(left.rate, right.rate))
    return ExponentialMonomial(exponent, rate)
