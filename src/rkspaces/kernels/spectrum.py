"""The spectral description of a scalar atom, from which refinements are decided.

A `Spectrum` is a sum of pieces with positive weights. The pieces are of four kinds: modes, densities, shells, and
Dirac combs, which contain modes. Otherwise, the function spaces of different kinds on R^d intersect only in 0.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations, combinations_with_replacement, product
from typing import Self

import numpy as np

from ..records import Array

type Vector = tuple[float, ...]


def build_vector(values: Array | float, dimension: int) -> Vector:
    """Return one number, or one for each input, as a hashable tuple of length `dimension`."""
    # Adding 0.0 converts to float and turns -0.0 into 0.0.
    return tuple((np.broadcast_to(values, dimension) + 0.0).tolist())


def _add_vectors(a: Vector, b: Vector) -> Vector:
    """Return the entrywise sum."""
    return tuple(x + y for x, y in zip(a, b))


@dataclass(frozen=True)
class Mode:
    """exp(i `frequency`·(x - z)) x^a z^a (x·z)^`power`, with a the `exponent`.

    With a `frame` (center, scale), the monomials are those of (x - center) / scale.
    """

    frequency: Vector
    exponent: tuple[int, ...]
    power: int = 0
    frame: tuple[Vector, Vector] | None = None

    @classmethod
    def from_frequency(cls, dimension: int, frequency: Array | float = 0.0, power: int = 0) -> Self:
        """Build the mode with this `frequency` and `power`, and an exponent of 0."""
        return cls(build_vector(frequency, dimension), (0,) * dimension, power)

    @property
    def degree(self) -> int:
        """The total degree of its monomials."""
        return sum(self.exponent) + self.power

    @property
    def rank(self) -> int:
        """The number of its monomials."""
        return math.comb(len(self.exponent) + self.power - 1, self.power)

    def expand_monomials(self) -> list[tuple[Mode, float]]:
        """Return the same kernel as modes of rank one, each with its multinomial coefficient."""
        modes = []
        for axes in combinations_with_replacement(range(len(self.exponent)), self.power):
            counts = Counter(axes)
            coefficient = math.factorial(self.power) // math.prod(map(math.factorial, counts.values()))
            exponent = tuple(power + counts[axis] for axis, power in enumerate(self.exponent))
            modes.append((Mode(self.frequency, exponent, 0, self.frame), float(coefficient)))
        return modes


@dataclass(frozen=True)
class Density:
    """The integral of exp(i w·(x - z)) against a density, which `shape` identifies.

    In each input, the density is positive almost everywhere within `inner` of `center`, and 0 beyond `outer`.
    If it is `rough`, the space contains every smooth function on a bounded set; otherwise its functions are analytic.
    `log_value` gives its logarithm at w - `center`. Except for flat ones, different densities that have a `log_value`
    must be linearly independent. A rough nonstationary kernel of one input can also be declared as a density, with
    the `zeros` at which all its functions vanish. If a rough density gives `nu`, its space on a box is that of a Matern
    kernel of this order, the Sobolev space of order nu + d / 2.
    """

    shape: Hashable
    center: Vector
    inner: Vector
    outer: Vector
    rough: bool = False
    log_value: Callable[[Array], float] | None = field(default=None, compare=False)
    zeros: Vector = ()
    nu: float | None = None

    @classmethod
    def with_full_support(
        cls, shape: Hashable, dimension: int, rough: bool, log_value: Callable[[Array], float] | None = None
    ) -> Self:
        """Build a density that is positive almost everywhere."""
        radii = build_vector(math.inf, dimension)
        return cls(shape, build_vector(0.0, dimension), radii, radii, rough, log_value)

    @classmethod
    def from_band(cls, band: Vector) -> Self:
        """Build the flat density that is 1 within `band` of the origin."""
        return cls("flat", build_vector(0.0, len(band)), band, band, log_value=lambda _: 0.0)

    @property
    def is_flat(self) -> bool:
        """Whether the density is constant on a box."""
        return self.shape == "flat"


@dataclass(frozen=True)
class Shell:
    """The integral of exp(i w·(x - z)) over the surface of an ellipsoid with these `radii`, in two or more inputs."""

    radii: Vector
    center: Vector


@dataclass(frozen=True)
class Comb:
    """An analytic sum of waves, one at every integer multiple of `step` in each input, with the `weight` of each."""

    shape: Hashable
    step: Vector
    weight: Callable[[Array], float] = field(compare=False)


type Piece = Mode | Density | Shell | Comb
type Spectrum = tuple[tuple[Piece, float], ...]


def apply_lifting(kind: str, values: Array, gradients: Array) -> Array:
    """Apply a `Lifting` of this `kind` to r functions with (n, r) `values` and (d, n, r) `gradients`.

    The result is (width, n, r, fields), where each function yields one field, or for "curl" one for each pair of
    inputs. The kind "plain" is the identity.
    """
    if kind != "curl":
        components = {"plain": [values], "jet": [values, *gradients], "gradient": [*gradients]}[kind]
        return np.array(components)[..., None]
    dimension = len(gradients)
    fields = np.zeros((*gradients.shape, math.comb(dimension, 2)), gradients.dtype)
    for index, (a, b) in enumerate(combinations(range(dimension), 2)):
        fields[a, ..., index] = gradients[b]
        fields[b, ..., index] = -gradients[a]
    return fields


def multiply_spectra(spectra: Iterable[Spectrum | None]) -> Spectrum | None:
    """Return the spectrum of a product of atoms with these `spectra`, or None if it is unknown."""
    result, *others = spectra
    for other in others:
        if result is None or other is None:
            return None
        weights: dict[Piece, float] = {}
        for (a, a_weight), (b, b_weight) in product(result, other):
            piece = _convolve_pieces(a, b) or _convolve_pieces(b, a)
            if piece is None:
                return None
            weights[piece] = weights.get(piece, 0.0) + a_weight * b_weight
        result = tuple(weights.items())
    return result


def _convolve_pieces(a: Piece, b: Piece) -> Piece | None:
    """Return the piece of the product kernel, or None if it is unknown or is handled in the order (b, a)."""
    if any(isinstance(piece, Density) and piece.zeros for piece in (a, b)):
        return None
    match a, b:
        case Mode() as first, Mode() as second:
            if first.degree and second.degree and first.frame != second.frame:
                return None
            frequency = _add_vectors(first.frequency, second.frequency)
            exponent = tuple(x + y for x, y in zip(first.exponent, second.exponent))
            return Mode(frequency, exponent, first.power + second.power, first.frame or second.frame)
        case Comb() as comb, Mode(degree=0) as wave:
            return None if any(wave.frequency) else comb
        case (Density() | Shell()) as piece, Mode(degree=0) as wave:
            return replace(piece, center=_add_vectors(piece.center, wave.frequency))
        case Density() as density, (Density() | Comb() | Shell()) as other:
            return _convolve_density(density, other)
    return None


def _convolve_density(density: Density, other: Density | Comb | Shell) -> Density | None:
    """Return the convolution of a `density` with the measure of the `other` piece, or None if it is unknown."""
    shape = frozenset(Counter((density, other)).items())
    dimension = len(density.center)
    if isinstance(other, Density):
        center = _add_vectors(density.center, other.center)
        inner = _add_vectors(density.inner, other.inner)
        outer = _add_vectors(density.outer, other.outer)
        orders = [piece.nu for piece in (density, other) if piece.rough]
        known_orders = [order for order in orders if order is not None]
        nu = min(known_orders, default=None) if known_orders == orders else None
        return Density(shape, center, inner, outer, bool(orders), nu=nu)
    if isinstance(other, Comb):
        outer = build_vector(math.inf, dimension)
        return Density(shape, density.center, density.inner, outer, density.rough, nu=density.nu)
    if min(density.inner) == math.inf:
        return replace(Density.with_full_support(shape, dimension, density.rough), nu=density.nu)
    return None
