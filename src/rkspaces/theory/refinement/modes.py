"""The channels of single frequencies (Proposition 5.6) and of monomials (Corollary 5.12)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.parameters import format_setting
from ...kernels.spectrum import Comb, Density, Mode, Vector, apply_lifting, build_vector
from ...records import Array
from .channels import ChannelVerdict, check_channel
from .components import SpectralComponent, have_identity_operator, have_same_operator
from .matrix_pairs import MatrixPair, are_differences_semidefinite, are_ranges_independent, sum_pairs_by_key

MAX_BLOCK_ORDER = 600
"""The order of the largest matrix over pairs (output, monomial)."""

MIN_HARMONIC_WEIGHT = 1e-100
"""Replaces the weight of a harmonic that has underflowed; the exact weight is positive."""

type Modes = Sequence[SpectralComponent[Mode]]
type Combs = Sequence[SpectralComponent[Comb]]


def _describe_monomials(mode: Mode) -> str:
    if len(mode.exponent) == 1:
        return f"x^{mode.degree}" if mode.degree > 1 else "x"
    if mode.power:
        return f"monomials of degree {mode.degree}"
    return f"the monomial x^{mode.exponent}"


def _describe_mode(mode: Mode) -> str:
    """Name the functions of `mode`, for the reason of a verdict."""
    if not any(mode.frequency):
        return _describe_monomials(mode) if mode.degree else "the constants"
    wave = f"the wave of frequency {format_setting(np.squeeze(mode.frequency))}"
    return f"{_describe_monomials(mode)} times {wave}" if mode.degree else wave


def has_near_duplicates(frequencies: Sequence[Vector], rtol: float = ROUNDING_RTOL) -> bool:
    """Return whether two distinct `frequencies` differ only by rounding, so that they may be meant to be equal."""
    distinct = np.array(list(set(frequencies)))
    if len(distinct) < 2:
        return False
    cluster_labels = np.empty(distinct.shape, int)
    for axis, coordinates in enumerate(distinct.T):
        order = np.argsort(coordinates)
        is_new_cluster = np.diff(coordinates[order]) > rtol * abs(coordinates).max()
        cluster_labels[order, axis] = np.r_[0, np.cumsum(is_new_cluster)]
    return len(np.unique(cluster_labels, axis=0)) < len(distinct)


def extract_harmonic(comb: SpectralComponent[Comb], frequency: Vector) -> SpectralComponent[Mode] | None:
    """Return the mode of `comb` at `frequency`, if that is a multiple of its fundamental frequency up to rounding.

    An exact test is impossible, because no nonzero float is a multiple of 2 pi / period.
    """
    multiples = np.divide(frequency, comb.piece.step)
    nearest_integers = multiples.round()
    if (abs(multiples - nearest_integers) > ROUNDING_RTOL * abs(multiples)).any():
        return None
    weight = max(comb.piece.weight(nearest_integers), MIN_HARMONIC_WEIGHT)
    return SpectralComponent(Mode(frequency, (0,) * len(frequency)), comb.operator, comb.pair * weight)


def check_modes(
    modes: Modes, combs: Combs, rough_densities: Sequence[SpectralComponent[Density]], dimension: int
) -> Iterator[ChannelVerdict]:
    """Test the channels of all `modes` and of all harmonics of the `combs`."""
    modes_by_frequency: dict[Vector, list[SpectralComponent[Mode]]] = defaultdict(list)
    for mode in modes:
        modes_by_frequency[mode.piece.frequency].append(mode)
    extra_frequencies = [comb.piece.step for comb in combs]
    if combs or not have_identity_operator(rough_densities):
        extra_frequencies.append(build_vector(0.0, dimension))

    for frequency in dict.fromkeys([*modes_by_frequency, *extra_frequencies]):
        is_extra = frequency not in modes_by_frequency
        if is_extra and any(has_near_duplicates([frequency, other]) for other in modes_by_frequency):
            continue
        harmonics = [harmonic for comb in combs if (harmonic := extract_harmonic(comb, frequency))]
        components = modes_by_frequency.get(frequency, []) + harmonics
        if have_identity_operator([*components, *rough_densities]):
            yield from _check_monomials(components, [density.pair for density in rough_densities])
        else:
            yield _check_polynomial_block(frequency, components, rough_densities)
    if combs:
        yield _check_remaining_harmonics(combs, rough_densities)


def _check_monomials(modes: Modes, rough_pairs: Sequence[MatrixPair]) -> Iterator[ChannelVerdict]:
    """Test undifferentiated `modes` of one frequency, for which each distinct mode is a channel."""
    channels: dict[Mode, list[MatrixPair]] = defaultdict(list)
    for mode, _, pair in modes:
        channels[mode].append(pair)
    for mode, pairs in channels.items():
        yield check_channel(_describe_mode(mode), pairs, rough_pairs)


def _check_remaining_harmonics(combs: Combs, rough_densities: Sequence[SpectralComponent[Density]]) -> ChannelVerdict:
    """Test the infinitely many frequencies that have no mode, at each of which some of the `combs` have a harmonic."""
    description = "periodic functions"
    if not are_differences_semidefinite(comb.pair for comb in combs):
        return ChannelVerdict(None, False, description)
    components: list[SpectralComponent[Any]] = [*combs, *rough_densities]
    pairs = [component.pair for component in components]
    if not have_same_operator(components):
        is_trivial = not any(pair.old.any() for pair in pairs) or all(pair.is_unchanged for pair in pairs)
        return ChannelVerdict(True if is_trivial else None, True, description)
    holds = are_ranges_independent(pairs)
    if holds is False and len(combs) > 1:  # the combs need not have a common harmonic
        holds = None
    return ChannelVerdict(holds, True, description)


def _build_derivative_matrices(monomial_indices: dict[tuple[int, ...], int], frequency: Vector) -> Array:
    """Return the (d, m, m) matrices of the partial derivatives in the basis x^a exp(i `frequency`·x)."""
    wave_factors = 1j * np.array(frequency) if any(frequency) else np.zeros(len(frequency))
    derivatives = np.multiply.outer(wave_factors, np.eye(len(monomial_indices)))
    for exponent, column in monomial_indices.items():
        for axis in np.flatnonzero(exponent):
            reduced_exponent = list(exponent)
            reduced_exponent[axis] -= 1
            row = monomial_indices[tuple(reduced_exponent)]
            derivatives[axis, row, column] = exponent[axis]
    return derivatives


def _check_polynomial_block(
    frequency: Vector, modes: Modes, rough_densities: Sequence[SpectralComponent[Density]]
) -> ChannelVerdict:
    """Test the `modes` of one frequency as a single channel, because derivatives couple the monomials.

    The matrices of the channel are indexed by pairs (output, monomial).
    """
    dimension = len(frequency)
    is_oscillating = any(frequency)
    max_degree = max((mode.piece.degree for mode in modes), default=0)
    if max_degree and not is_oscillating:
        description = "polynomial fields"
    else:
        description = _describe_mode(Mode.from_frequency(dimension, np.array(frequency)))
    if rough_densities and not is_oscillating:
        max_degree += 1  # a rough term contains the derivatives of the polynomials of the next degree
    components: list[SpectralComponent[Any]] = [*modes, *rough_densities]
    output_count = len(components[0].evaluate_pair(np.ones(dimension)).old)
    block_order = math.comb(dimension + max_degree, max_degree) * output_count
    if (is_oscillating and max_degree) or block_order > MAX_BLOCK_ORDER:
        is_semidefinite = bool(are_differences_semidefinite(mode.pair for mode in modes))
        return ChannelVerdict(None, is_semidefinite, description, is_finite_dimensional=True)

    monomials = [
        monomial
        for degree in range(max_degree + 1)
        for monomial, _ in Mode.from_frequency(dimension, power=degree).expand_monomials()
    ]
    monomial_indices = {monomial.exponent: index for index, monomial in enumerate(monomials)}
    input_scale = next((mode.frame[1] for mode, _, _ in modes if mode.frame), 1.0)
    derivatives = _build_derivative_matrices(monomial_indices, frequency) / np.reshape(input_scale, (-1, 1, 1))
    operator_matrices = {
        operator: np.vstack(list(apply_lifting(operator, np.eye(len(monomials)), derivatives)))
        for operator in {component.operator for component in components}
    }

    def build_block_pair(operator: str, pair: MatrixPair, monomial_weights: dict[int, float]) -> MatrixPair:
        """Return `pair` times the coefficient matrix of `operator` applied to the weighted monomials."""
        weight_roots = np.sqrt(list(monomial_weights.values()))
        columns = operator_matrices[operator][:, list(monomial_weights)] * weight_roots[:, None]
        columns = columns.reshape(len(columns), -1)
        return pair.compute_kronecker_product(columns @ columns.conj().T)

    block_pairs = []
    for mode, operator, pair in modes:
        weights = {
            monomial_indices[monomial.exponent]: multiplicity for monomial, multiplicity in mode.expand_monomials()
        }
        block_pairs.append((operator, build_block_pair(operator, pair, weights)))
    unit_weights = dict.fromkeys(monomial_indices.values(), 1.0)
    rough_pairs = [build_block_pair(operator, pair, unit_weights) for _, operator, pair in rough_densities]
    return check_channel(description, list(sum_pairs_by_key(block_pairs).values()), rough_pairs)
