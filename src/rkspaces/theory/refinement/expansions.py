"""Expansion of modes, cusps and traced formulas in the functions of `basis`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cusp import Cusp
from ...kernels.domains import Box
from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.parameters import broadcast_to_inputs
from ...kernels.spectrum import Mode, build_vector
from ...linalg.arrays import EPS
from ...records import Array
from .basis import (
    Coefficient,
    CuspFunction,
    Expansion,
    ExponentialMonomial,
    Frame,
    Hyperplane,
    SmoothFunction,
    UnsupportedFormulaError,
    Vertex,
)
from .formulas import Formula, Monomial
from .intervals import bound_smooth_formula

SQUARED_DISTANCE_RTOL = 8 * EPS
"""The rounding error in the constant term of an expanded squared distance."""

type Terms = Iterable[tuple[Monomial, complex]]


class DistancePower(NamedTuple):
    """`factor` |t|^`exponent`, for the coordinate t of `singularity`."""

    factor: float
    singularity: Hyperplane | Vertex
    exponent: float

    def raise_to_power(self, power: float) -> DistancePower:
        """Return this function to a real `power`."""
        return DistancePower(self.factor**power, self.singularity, self.exponent * power)


def _parse_separable_polynomial(terms: Terms, dimension: int, max_degree: int) -> tuple[complex, Array]:
    """Return the constant and the (`max_degree`, d) coefficients of the powers of a polynomial without cross terms."""
    constant = 0j
    coefficients = np.zeros((max_degree, dimension), complex)
    for monomial, coefficient in terms:
        match tuple(monomial):
            case ():
                constant = coefficient
            case ((int(axis), power),) if power <= max_degree:
                coefficients[power - 1, axis] = coefficient
            case _:
                raise UnsupportedFormulaError
    return constant, coefficients


def _build_distance(center: Array, scale: Array) -> DistancePower:
    """Return the function ||(x - `center`) / `scale`||."""
    dimension = len(center)
    if dimension == 1:
        return DistancePower(1 / scale[0], Hyperplane((1.0,), float(center[0])), 1.0)
    vertex = Vertex(build_vector(center, dimension), build_vector(scale / scale[0], dimension))
    return DistancePower(1 / scale[0], vertex, 1.0)


class BasisExpander:
    """Expands functions on a `box`, or on R^d if that is None, with monomials in the coordinates of `frame`."""

    def __init__(self, frame: Frame, box: Box | None) -> None:
        self.frame = frame
        self.box = box
        self.dimension = len(frame.center)
        self.unit = self._expand_exponential(np.zeros(self.dimension))

    def _expand_exponential(self, rate: Array) -> Expansion:
        """Expand exp(`rate`·x)."""
        return Expansion.from_function(ExponentialMonomial((0,) * self.dimension, tuple((rate + 0j).tolist())))

    def expand_coordinate(self, axis: int, center: float = 0.0, scale: float = 1.0) -> Expansion:
        """Expand (x[`axis`] - `center`) / `scale`."""
        exponent = tuple(int(index == axis) for index in range(self.dimension))
        monomial = ExponentialMonomial(exponent, (0j,) * self.dimension)
        slope = float(self.frame.scale[axis] / scale)
        offset = float((self.frame.center[axis] - center) / scale)
        return Expansion.from_function(monomial, slope) + offset * self.unit

    def expand_mode(self, mode: Mode) -> list[Expansion]:
        """Expand each feature of `mode`, including the square root of its multinomial coefficient."""
        centers, scales = mode.frame or (build_vector(0.0, self.dimension), build_vector(1.0, self.dimension))
        coordinates = list(map(self.expand_coordinate, range(self.dimension), centers, scales))
        wave = self._expand_exponential(1j * np.array(mode.frequency))
        expansions = []
        for monomial, multiplicity in mode.expand_monomials():
            expansion = math.sqrt(multiplicity) * wave
            for coordinate, power in zip(coordinates, monomial.exponent):
                expansion = expansion.multiply_power(coordinate, power)
            expansions.append(expansion)
        return expansions

    def expand_cusp(self, cusp: Cusp) -> Expansion:
        """Expand the feature of `cusp`."""
        center = broadcast_to_inputs(cusp.center, self.dimension)
        scale = broadcast_to_inputs(cusp.scale, self.dimension)
        return self._expand_distance_power(_build_distance(center, scale).raise_to_power(cusp.exponent), self.unit)

    def expand_formula(self, formula: Formula) -> Expansion:
        """Expand a traced `formula`. A monomial without an expansion becomes a basis function if it is smooth."""
        total = Expansion()
        for monomial, coefficient in formula.terms.items():
            try:
                expansion = self._expand_monomial(monomial)
            except UnsupportedFormulaError:
                if self.box is None:
                    raise
                bound_smooth_formula([(monomial, 1.0)], self.box)
                expansion = Expansion.from_function(SmoothFunction(monomial))
            total = total + coefficient * expansion
        return total

    def _expand_monomial(self, monomial: Monomial) -> Expansion:
        """Expand a product of coordinates, of exp, sin and cos of affine functions, and of powers of one distance."""
        analytic_factor = self.unit
        distance_powers = []
        for symbol, power in monomial:
            match symbol:
                case int(axis):
                    analytic_factor = analytic_factor.multiply_power(self.expand_coordinate(axis), power)
                case ("exp" | "sin" | "cos" as function, argument):
                    analytic_factor = analytic_factor.multiply_power(self._expand_wave(function, argument), power)
                case _:
                    distance_powers.append(self._parse_distance_power(symbol).raise_to_power(power))
        if not distance_powers:
            return analytic_factor
        factors, singularities, exponents = zip(*distance_powers)
        if len(set(singularities)) > 1 or sum(exponents) <= 0:
            raise UnsupportedFormulaError
        product = DistancePower(math.prod(factors), singularities[0], sum(exponents))
        return self._expand_distance_power(product, analytic_factor)

    def _expand_wave(self, function: str, argument: Any) -> Expansion:
        """Expand exp, sin or cos of an affine `argument`."""
        phase, (rate,) = _parse_separable_polynomial(argument, self.dimension, 1)
        if function == "exp":
            amplitude = complex(np.exp(phase))
            if not amplitude:  # underflow
                raise UnsupportedFormulaError
            return amplitude * self._expand_exponential(rate)
        positive_wave = complex(np.exp(1j * phase)) * self._expand_exponential(1j * rate)
        negative_wave = complex(np.exp(-1j * phase)) * self._expand_exponential(-1j * rate)
        if function == "cos":
            return 0.5 * (positive_wave + negative_wave)
        return -0.5j * positive_wave + 0.5j * negative_wave

    def _parse_distance_power(self, symbol: Any) -> DistancePower:
        """Parse `abs`, `sqrt` or a power of an affine function, of a squared distance, or of another such symbol."""
        function, argument = symbol
        power = {"abs": 1.0, "sqrt": 0.5}.get(function, function)
        if isinstance(power, str) or any(coefficient.imag for _, coefficient in argument):
            raise UnsupportedFormulaError
        match [(tuple(monomial), coefficient.real) for monomial, coefficient in argument]:
            case [(((tuple() as inner_symbol, inner_power),), factor)] if factor > 0:
                inner = self._parse_distance_power(inner_symbol).raise_to_power(inner_power)
                return inner._replace(factor=factor * inner.factor).raise_to_power(power)
        constant, coefficients = _parse_separable_polynomial(argument, self.dimension, 2)
        slopes, curvatures = coefficients.real
        if curvatures.any():
            return self._parse_squared_distance(constant.real, slopes, curvatures).raise_to_power(power)
        if not slopes.any():
            raise UnsupportedFormulaError
        leading_slope = float(slopes[slopes != 0][0])
        hyperplane = Hyperplane(build_vector(slopes / leading_slope, self.dimension), -constant.real / leading_slope)
        if function != "abs" and min(leading_slope * bound for bound in self._bound_coordinate(hyperplane)) < 0:
            raise UnsupportedFormulaError
        return DistancePower(abs(leading_slope), hyperplane, 1.0).raise_to_power(power)

    def _parse_squared_distance(self, constant: float, slopes: Array, curvatures: Array) -> DistancePower:
        """Parse a quadratic without cross terms whose minimum is 0, and is attained at one point."""
        if curvatures.min() <= 0:
            raise UnsupportedFormulaError
        center = -slopes / (2 * curvatures)
        if abs(constant - curvatures @ center**2) > SQUARED_DISTANCE_RTOL * abs(constant):
            raise UnsupportedFormulaError
        return _build_distance(center, curvatures**-0.5).raise_to_power(2)

    def _bound_coordinate(self, hyperplane: Hyperplane) -> tuple[float, float]:
        """Return the range of the coordinate t on the box. A bound is 0 only if `hyperplane` contains a face."""
        if self.box is None:
            return -math.inf, math.inf
        products = np.array([self.box.low, self.box.high]) * hyperplane.normal
        low = float(products.min(axis=0).sum() - hyperplane.offset)
        high = float(products.max(axis=0).sum() - hyperplane.offset)
        is_parallel_to_face = np.count_nonzero(hyperplane.normal) == 1
        tolerance = ROUNDING_RTOL * abs(products).max(axis=0).sum()
        for bound in (low, high):
            if abs(bound) <= tolerance and (bound or not is_parallel_to_face):
                raise UnsupportedFormulaError
        return low, high

    def _expand_distance_power(self, power: DistancePower, analytic_factor: Expansion) -> Expansion:
        """Expand the product of `power` and `analytic_factor`."""
        if isinstance(power.singularity, Vertex):
            expansion = self._expand_radial_power(power.singularity, power.exponent, analytic_factor)
        else:
            expansion = self._expand_ridge_power(power.singularity, power.exponent, analytic_factor)
        if not 0 < power.factor < math.inf:
            raise UnsupportedFormulaError
        return float(power.factor) * expansion

    def _expand_radial_power(self, vertex: Vertex, exponent: float, analytic_factor: Expansion) -> Expansion:
        """Expand a power of the distance to `vertex`, times `analytic_factor`."""
        if exponent % 2 == 0:
            coordinates = map(self.expand_coordinate, range(self.dimension), vertex.center, vertex.scale)
            squared_distance = sum((coordinate * coordinate for coordinate in coordinates), Expansion())
            return analytic_factor.multiply_power(squared_distance, int(exponent) // 2)
        if analytic_factor.terms.keys() != self.unit.terms.keys():
            raise UnsupportedFormulaError
        (coefficient,) = analytic_factor.terms.values()
        is_singular = self.box is None or self.box.contains(np.array([vertex.center]))[0]
        critical_nu = exponent if is_singular else math.inf
        return Expansion([(CuspFunction(vertex, exponent, False, critical_nu), coefficient)])

    def _expand_ridge_power(self, hyperplane: Hyperplane, exponent: float, analytic_factor: Expansion) -> Expansion:
        """Expand a power of the distance to `hyperplane`, times `analytic_factor`."""
        low, high = self._bound_coordinate(hyperplane)
        is_one_sided = low >= 0 or high <= 0
        sign = -1.0 if high <= 0 else 1.0
        if exponent % 2 == 0 or (is_one_sided and exponent % 1 == 0):
            coordinate = -hyperplane.offset * self.unit
            for axis, slope in enumerate(hyperplane.normal):
                coordinate = coordinate + slope * self.expand_coordinate(axis)
            return analytic_factor.multiply_power(sign * coordinate, int(exponent))
        summands = []
        for degree, (value, magnitude) in self._convert_to_powers(analytic_factor, hyperplane):
            total_exponent = exponent + degree
            critical_nu = total_exponent - (self.dimension - 1) / 2 if low <= 0 <= high else math.inf
            is_odd = degree % 2 == 1 and not is_one_sided
            function = CuspFunction(hyperplane, total_exponent, is_odd, critical_nu)
            summands.append((function, Coefficient(sign**degree * value, magnitude)))
        return Expansion(summands)

    def _convert_to_powers(self, factor: Expansion, hyperplane: Hyperplane) -> list[tuple[int, Coefficient]]:
        """Write `factor` as a sum of powers of t. It must be a constant, or a polynomial in a single input."""
        slope = float(self.frame.scale[0] ** -1)
        offset = float((hyperplane.offset - self.frame.center[0]) * slope)
        summands = []
        for function, (value, magnitude) in factor.terms.items():
            assert isinstance(function, ExponentialMonomial)
            degree = sum(function.exponent)
            if any(function.rate) or (degree and self.dimension > 1):
                raise UnsupportedFormulaError
            for power in range(degree + 1):
                weight = math.comb(degree, power) * slope**power * offset ** (degree - power)
                summands.append((power, Coefficient(weight * value, abs(weight) * magnitude)))
        return summands
