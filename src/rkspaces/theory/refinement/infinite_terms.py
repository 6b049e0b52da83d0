"""The basis functions that the space of an infinite-dimensional term contains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...kernels.base import Atom, Product
from ...kernels.domains import Box
from ...kernels.mapped import Mapped
from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.spectrum import Comb, Density, Mode, Piece, Shell, multiply_spectra
from ...linalg.decompositions import compute_svd
from ...records import Array
from .basis import BasisFunction, CuspFunction, ExponentialMonomial
from .components import IDENTITY, SpectralComponent, get_polynomial_degree
from .coordinates import CoordinateTables
from .matrix_pairs import MatrixPair
from .modes import extract_harmonic
from .ranks import Range, bound_rank

MIN_CONDITION_SINGULAR_VALUE = 1e-2
"""The error of a computed null space is EPS over this value, which stays below the tolerance of the rank tests."""


class Zero(NamedTuple):
    """A (d,) `point` at which all derivatives of total order below `order` vanish."""

    point: Array
    order: int


def find_sobolev_order(atom: Atom, dimension: int) -> float | None:
    """Return the order nu of the Matern kernel whose space on a box is that of a rough `atom`, apart from zeros.

    The injective maps are diffeomorphisms, which preserve Sobolev spaces.
    """
    if isinstance(atom, Mapped):
        has_stationary_base = atom.is_injective and atom.base.stationary
        return find_sobolev_order(atom.base, dimension) if has_stationary_base else None
    pieces = [piece for piece, _ in atom.spectrum(dimension) or () if isinstance(piece, Density)]
    return min((piece.nu for piece in pieces if piece.nu is not None), default=None)


def split_weighted_density(atom: Atom, dimension: int) -> list[tuple[Density, Mode, float]] | None:
    """Write a product of polynomial kernels and densities of full support as a sum of (density, mode, weight)."""
    if not isinstance(atom, Product):
        return None
    polynomials = [factor for factor in atom.factors if get_polynomial_degree(factor, dimension) is not None]
    other_factors = [factor for factor in atom.factors if factor not in polynomials]
    if not polynomials or not other_factors:
        return None
    mode_spectrum = multiply_spectra(factor.spectrum(dimension) for factor in polynomials)
    density_spectrum = multiply_spectra(factor.spectrum(dimension) for factor in other_factors)
    if mode_spectrum is None or density_spectrum is None:
        return None
    summands = []
    for density, density_weight in density_spectrum:
        if not isinstance(density, Density) or density.zeros or min(density.inner) < math.inf:
            return None
        for mode, mode_weight in mode_spectrum:
            assert isinstance(mode, Mode)
            summands.append((density, mode, density_weight * mode_weight))
    return summands


@dataclass(frozen=True, eq=False)
class InfiniteTerm:
    """The kernel of `piece` times that of the polynomial mode `weight`, if any, on a `box` or (None) on R^d."""

    piece: Density | Shell | Comb
    weight: Mode | None
    pair: MatrixPair
    box: Box | None

    @property
    def component(self) -> SpectralComponent[Piece]:
        """The term without its weight. Both have the same intersections with other densities."""
        return SpectralComponent(self.piece, IDENTITY, self.pair)

    @property
    def is_rough(self) -> bool:
        """Whether the space contains non-analytic functions."""
        return isinstance(self.piece, Density) and self.piece.rough

    @property
    def is_sobolev(self) -> bool:
        """Whether the space is a Sobolev space of a box, apart from its `zeros`."""
        return self.is_rough and self.box is not None

    @property
    def has_positive_density(self) -> bool:
        """Whether the density is known to be bounded below on every compact set of frequencies."""
        piece = self.piece
        return isinstance(piece, Density) and piece.log_value is not None and min(piece.inner) == math.inf

    @property
    def has_radial_weight(self) -> bool:
        """Whether the weight has all monomials of its degree, so that they have a single common zero."""
        return self.weight is not None and (len(self.weight.exponent) == 1 or not any(self.weight.exponent))

    @property
    def zeros(self) -> list[Zero]:
        """The isolated zeros of all functions of the space."""
        zeros = []
        if self.weight is not None and self.has_radial_weight:
            center = np.array(self.weight.frame[0]) if self.weight.frame else np.zeros(len(self.weight.exponent))
            zeros = [Zero(center, self.weight.degree)]
        elif isinstance(self.piece, Density):
            zeros = [Zero(np.array([zero]), 1) for zero in self.piece.zeros]
        if self.box is None or not self.is_rough:
            return zeros
        return [zero for zero in zeros if self.box.contains(zero.point[None])[0]]

    def has_local_regularity(self, function: BasisFunction) -> bool | None:
        """Decide whether `function` lies in the Sobolev space of a rough term on a box."""
        assert isinstance(self.piece, Density)
        if function.critical_nu == math.inf:
            return True
        nu = self.piece.nu
        if nu is None or 0 < abs(nu - function.critical_nu) <= ROUNDING_RTOL * nu:
            return None
        return nu < function.critical_nu

    def contains_function(self, function: BasisFunction) -> bool | None:
        """Decide whether the space contains `function`, if the conditions at its `zeros` are disregarded."""
        if self.is_sobolev:
            is_member = self.has_local_regularity(function)
            is_certain = self.weight is None or (self.has_radial_weight and not self.zeros)
            is_certain |= self.has_radial_weight and isinstance(function, ExponentialMonomial)
        elif not isinstance(function, ExponentialMonomial) or any(rate.real for rate in function.rate):
            return False
        elif isinstance(self.piece, Comb):
            frequency = tuple(rate.imag for rate in function.rate)
            comb = SpectralComponent(self.piece, IDENTITY, self.pair)
            return not any(function.exponent) and extract_harmonic(comb, frequency) is not None
        else:
            weight_degree = 0 if self.weight is None else self.weight.degree
            is_member = sum(function.exponent) + len(function.exponent) / 2 < weight_degree
            is_certain = self.has_radial_weight and self.has_positive_density
        return None if is_member and not is_certain else is_member


def compute_vanishing_subspace(coordinates: CoordinateTables, mask: Array, zeros: Sequence[Zero]) -> Array | None:
    """Return a basis, as columns, of the combinations of the functions in `mask` that vanish at the `zeros`.

    Return None if the dimension of that subspace is unknown.
    """
    identity = np.eye(len(mask))[:, mask]
    if not zeros or not mask.any():
        return identity
    functions = [function for function, is_selected in zip(coordinates.functions, mask) if is_selected]
    rows = []
    for point, order in zeros:
        if order > 1 and not all(isinstance(function, ExponentialMonomial) for function in functions):
            return None
        for degree in range(order):
            for monomial, _ in Mode.from_frequency(len(point), power=degree).expand_monomials():
                rows.append([_evaluate_derivative(f, coordinates, point, monomial.exponent) for f in functions])
    values, magnitudes = np.moveaxis(np.array(rows, complex), 2, 0) * coordinates.scales[mask]
    if not np.isfinite(magnitudes).all():
        return None
    row_maxima = magnitudes.real.max(axis=1, keepdims=True)
    conditions = values / np.where(row_maxima > 0, row_maxima, 1)
    rank = bound_rank([Range(values[None], magnitudes.real)], require_separation=True)
    _, singular_values, adjoint_vectors = compute_svd(conditions)
    # The null space is accurate only if the rank is also evident without the column scaling of `bound_rank`.
    if rank.low < rank.high or singular_values[: rank.low].min(initial=1) < MIN_CONDITION_SINGULAR_VALUE:
        return None
    return identity @ adjoint_vectors[rank.low :].conj().T


def _evaluate_derivative(
    function: BasisFunction, coordinates: CoordinateTables, point: Array, orders: Sequence[int]
) -> tuple[complex, float]:
    """Return a derivative at `point`, and its magnitude. Only an exponential monomial has nonzero `orders`."""
    with np.errstate(all="ignore"):
        if isinstance(function, ExponentialMonomial):
            values, magnitudes = function.evaluate_derivative(point[None], coordinates.frame, orders)
            return values[0], magnitudes[0]
        value = function.evaluate_points(point[None], coordinates.frame)[0]
    # The rounding error of a general formula is unknown, so its value cannot be compared with 0.
    return value, abs(value) if isinstance(function, CuspFunction) else math.inf
