"""The pieces of the declared spectra, merged over all terms of both kernels."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...kernels.base import Atom
from ...kernels.spectrum import Mode, Piece, Spectrum, apply_lifting
from ...records import Array
from .matrix_pairs import MatrixPair, sum_pairs_by_key
from .problem import PairedTerm

MAX_MONOMIALS = 20_000
"""The largest number of monomials into which the modes of one degree are expanded."""

IDENTITY = "plain"
"""The name of the identity operator in `apply_lifting`."""


class SpectralComponent[PieceType](NamedTuple):
    """A `piece` of a spectrum and its matrix `pair`.

    `operator` is applied to the functions of the piece: `IDENTITY`, "jet", "gradient" or "curl".
    """

    piece: PieceType
    operator: str
    pair: MatrixPair

    def evaluate_pair(self, frequency: Array) -> MatrixPair:
        """Return the matrices over all outputs at `frequency`, which include the Fourier symbol of the operator."""
        if self.operator == IDENTITY:
            return self.pair
        derivatives = 1j * np.reshape(frequency, (-1, 1, 1))
        symbol = apply_lifting(self.operator, np.ones((1, 1)), derivatives)[:, 0, 0]
        return self.pair.compute_kronecker_product(symbol @ symbol.conj().T)


def get_declared_spectrum(atom: Atom, dimension: int) -> tuple[str, Spectrum] | None:
    """Return the operator of `atom` and the spectrum of the scalar atom that it acts on, if that is declared."""
    lifting = atom.get_lifting()
    if lifting is None:
        operator = IDENTITY
        spectrum = atom.spectrum(dimension)
    elif lifting.kind == "composition":
        return None
    else:
        operator = lifting.kind
        spectrum = lifting.base.spectrum(dimension)
    return None if spectrum is None else (operator, spectrum)


def is_sum_of_modes(atom: Atom, dimension: int) -> bool:
    """Return whether `atom` is scalar and a finite sum of modes."""
    spectrum = atom.spectrum(dimension)
    return spectrum is not None and all(isinstance(piece, Mode) for piece, _ in spectrum)


def get_polynomial_degree(atom: Atom, dimension: int) -> int | None:
    """Return the largest degree in the space of a scalar `atom`, or None unless it consists of polynomials."""
    spectrum = atom.spectrum(dimension)
    if spectrum is None:
        return None
    degrees = [piece.degree for piece, _ in spectrum if isinstance(piece, Mode) and not any(piece.frequency)]
    if len(degrees) < len(spectrum):
        return None
    return max(degrees, default=0)


def collect_components(terms: Iterable[PairedTerm], dimension: int) -> list[SpectralComponent[Piece]] | None:
    """Return the merged components of `terms`, or None if a spectrum is undeclared or has too many monomials.

    Modes of equal frequency, degree, frame and operator can overlap. They are expanded into monomials, so that no
    monomial belongs to two of them.
    """
    weighted_pairs: list[tuple[tuple[Piece, str], MatrixPair]] = []
    for atom, pair in terms:
        declaration = get_declared_spectrum(atom, dimension)
        if declaration is None:
            return None
        operator, spectrum = declaration
        weighted_pairs += [((piece, operator), pair * weight) for piece, weight in spectrum]

    components: list[SpectralComponent[Piece]] = []
    mode_groups: dict[Hashable, list[SpectralComponent[Mode]]] = defaultdict(list)
    for (piece, operator), pair in sum_pairs_by_key(weighted_pairs).items():
        if isinstance(piece, Mode):
            key = (piece.frequency, piece.degree, piece.frame, operator)
            mode_groups[key].append(SpectralComponent(piece, operator, pair))
        else:
            components.append(SpectralComponent(piece, operator, pair))
    for group in mode_groups.values():
        if len(group) == 1:
            components.append(SpectralComponent(*group[0]))
            continue
        if sum(mode.rank for mode, _, _ in group) > MAX_MONOMIALS:
            return None
        monomial_pairs = sum_pairs_by_key(
            (monomial, pair * multiplicity)
            for mode, _, pair in group
            for monomial, multiplicity in mode.expand_monomials()
        )
        operator = group[0].operator
        components += [SpectralComponent(monomial, operator, pair) for monomial, pair in monomial_pairs.items()]
    return components


def select_components[PieceType](
    components: Iterable[SpectralComponent[Piece]], piece_type: type[PieceType]
) -> list[SpectralComponent[PieceType]]:
    """Return the `components` whose piece is an instance of `piece_type`."""
    return [
        SpectralComponent(piece, operator, pair)
        for piece, operator, pair in components
        if isinstance(piece, piece_type)
    ]


def have_same_operator(components: Iterable[SpectralComponent[Any]]) -> bool:
    """Return whether exactly one operator occurs in `components`."""
    return len({component.operator for component in components}) == 1


def have_identity_operator(components: Iterable[SpectralComponent[Any]]) -> bool:
    """Return whether none of the `components` is differentiated."""
    return all(component.operator == IDENTITY for component in components)
