"""The channels of continuous spectra (Proposition 5.5): spheres, and cells bounded by the edges of bands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.parameters import format_setting
from ...kernels.spectrum import Density, Shell
from ...records import Array
from .channels import ChannelVerdict, check_channel, draw_generic_points
from .components import SpectralComponent, have_same_operator
from .matrix_pairs import (
    MatrixPair,
    Side,
    are_differences_semidefinite,
    are_ranges_independent,
    is_pair_ordered,
    sum_pairs,
    sum_pairs_by_key,
)
from .ranks import MARGIN, compute_conjunction, has_directions_outside, has_full_rank
from .rational import has_subtractive_ranks

MAX_CELLS = 5000

FREQUENCY_EXPONENTS = np.arange(-9, 9.5, 0.5)
"""A cell is sampled at distances of these powers of 10 from its point nearest to the origin."""

MAX_LOG_DENSITY = 500
"""A frequency is skipped if a log density has a larger magnitude, which is close to underflow or overflow."""

MIN_DENSITY_RATIO = 1e-5
"""Ranges are compared at a frequency only if each density matrix has at least this size relative to the largest."""

type Densities = Sequence[SpectralComponent[Density]]
type SupportMask = tuple[bool, ...]
type Interval = tuple[float, float]


class Cell(NamedTuple):
    """A set of frequencies that contains the (d, 2) `box`.

    The `certain` densities are positive almost everywhere on it, and all but the `possible` densities vanish on it.
    """

    certain: Densities
    possible: Densities
    box: Array


def _partition_axis(centers: Array, radii: Array, min_relative_width: float) -> dict[SupportMask, Interval]:
    """Cut one axis at the edges of the bands, and return one interval for each set of bands that cover it."""
    starts = centers - radii
    stops = centers + radii
    descending_edges = np.unique(np.r_[starts, stops]).tolist()[::-1]
    intervals = {}
    for high, low in pairwise(descending_edges):
        finite_magnitude = min(abs(low), abs(high), np.finfo(float).max)
        if high - low > min_relative_width * finite_magnitude:
            intervals[tuple((starts <= low) & (high <= stops))] = (low, high)
    return intervals


def partition_frequencies(densities: Densities, dimension: int) -> list[Cell] | None:
    """Return one cell for each set of `densities` that are positive together.

    Return None if there are too many cells, or if a band is narrower than the rounding error of its edges.
    """
    pieces = [density.piece for density in densities]
    # Each density has two bands: the inner bands of all densities come first, then the outer bands.
    centers = np.array([piece.center for piece in pieces] * 2)
    radii = np.array([piece.inner for piece in pieces] + [piece.outer for piece in pieces])
    min_relative_width = ROUNDING_RTOL if centers.any() else 0.0  # the edges of a shifted band are rounded sums
    boxes: dict[SupportMask, list[Interval]] = {(True,) * len(centers): []}
    for axis in range(dimension):
        intervals = _partition_axis(centers[:, axis], radii[:, axis], min_relative_width)
        if len(boxes) * len(intervals) > MAX_CELLS:
            return None
        boxes = {
            tuple(np.logical_and(box_mask, interval_mask)): [*box, interval]
            for box_mask, box in boxes.items()
            for interval_mask, interval in intervals.items()
        }
    if not np.any(list(boxes), axis=0).all():
        return None
    cells = []
    for mask, box in boxes.items():
        if any(mask):
            certain = list(compress(densities, mask[: len(densities)]))
            possible = list(compress(densities, mask[len(densities) :]))
            cells.append(Cell(certain, possible, np.array(box)))
    return cells


def _merge_flat_densities(densities: Densities) -> Densities:
    """Add the matrices of the flat densities of each operator. Within a cell, flat densities are the same function."""
    flat_densities = [density for density in densities if density.piece.is_flat]
    other_densities = [density for density in densities if not density.piece.is_flat]
    sums = sum_pairs_by_key((density.operator, density.pair) for density in flat_densities)
    merged = [SpectralComponent(flat_densities[0].piece, operator, pair) for operator, pair in sums.items()]
    return other_densities + merged


def _evaluate_generic_pairs(densities: Densities, dimension: int, ignore_operator: bool) -> list[list[MatrixPair]]:
    """Return the matrices of the `densities` at each generic frequency.

    An operator that is common to all densities changes no verdict, so the caller can set `ignore_operator`.
    """
    if ignore_operator:
        return [[density.pair for density in densities]]
    frequencies = draw_generic_points(dimension)
    return [[density.evaluate_pair(frequency) for density in densities] for frequency in frequencies]


def is_density_span_full(densities: Densities, side: Side, dimension: int, *, ignore_operator: bool) -> bool:
    """Return whether the matrices on this `side` sum to full rank at a generic frequency."""
    if not densities:
        return False
    pairs = _evaluate_generic_pairs(densities, dimension, ignore_operator)[0]
    return has_full_rank([pair.compute_range(side) for pair in pairs], len(pairs[0].old))


def _describe_cell(box: Array) -> str:
    if np.isfinite(box).all():
        low, high = box.T
        return f"functions with frequencies from {format_setting(low.squeeze())} to {format_setting(high.squeeze())}"
    return "functions with a spectral density"


def check_cell(cell: Cell) -> ChannelVerdict:
    """Test the channel of `cell`. A proof uses all possible densities, and a refutation only the certain ones."""
    certain = _merge_flat_densities(cell.certain)
    possible = _merge_flat_densities(cell.possible)
    dimension = len(cell.box)
    description = _describe_cell(cell.box)
    has_common_operator = have_same_operator(possible)
    certain_samples = _evaluate_generic_pairs(certain, dimension, has_common_operator)
    possible_samples = _evaluate_generic_pairs(possible, dimension, has_common_operator)

    if are_differences_semidefinite(density.pair for density in possible):
        if compute_conjunction(map(are_ranges_independent, possible_samples)):
            return ChannelVerdict(True, True, description)
        is_refuted = all(are_ranges_independent(pairs) is False for pairs in certain_samples)
        return ChannelVerdict(False if is_refuted else None, True, description)

    if all(map(_has_missing_directions, certain_samples, possible_samples)):
        return ChannelVerdict(False, False, description)
    if len(certain) < len(possible) or any(density.piece.log_value is None for density in certain):
        return ChannelVerdict(None, False, description)
    # If the density of K has full rank, that of G must equal it. Distinct densities are linearly independent, so
    # equality excludes a change in any of their matrices.
    has_changed = any(density.pair.is_unchanged is False for density in certain)
    if has_common_operator and has_changed and is_density_span_full(certain, "old", dimension, ignore_operator=True):
        return ChannelVerdict(False, False, description)
    is_refuted = any(_is_order_violated(certain, frequency) for frequency in _sample_frequencies(cell.box))
    if is_refuted:
        return ChannelVerdict(False, False, description)
    is_proved = has_common_operator and has_subtractive_ranks(certain)
    return ChannelVerdict(True if is_proved else None, False, description)


def _has_missing_directions(certain_pairs: Sequence[MatrixPair], possible_pairs: Sequence[MatrixPair]) -> bool:
    """Return whether K certainly has output directions that G cannot have."""
    old_ranges = [pair.compute_range("old") for pair in certain_pairs]
    new_ranges = [pair.compute_range("new") for pair in possible_pairs]
    return has_directions_outside(old_ranges, new_ranges)


def _sample_frequencies(box: Array) -> Iterator[Array]:
    """Yield frequencies inside the (d, 2) `box` at many scales."""
    low, high = box.T
    start = np.clip(0, low, high)
    signed_widths = np.where(high > start, high, low) - start
    for fractions, exponent in zip(draw_generic_points(len(box), len(FREQUENCY_EXPONENTS)), FREQUENCY_EXPONENTS):
        radius = 10**exponent
        yield start + fractions * np.clip(signed_widths, -radius, radius)


def _is_order_violated(densities: Densities, frequency: Array) -> bool:
    """Return whether the spectral density matrices of K and G at `frequency` certainly violate the matrix order."""
    log_values = np.array([piece.log_value(frequency - piece.center) for piece, _, _ in densities if piece.log_value])
    if abs(log_values).max() > MAX_LOG_DENSITY:
        return False
    weights = np.exp(log_values - log_values.max())
    pairs = [density.evaluate_pair(frequency) * weight for density, weight in zip(densities, weights)]
    total = sum_pairs(pairs)
    total = replace(total, reference=MARGIN * total.reference)  # computed weights are less accurate than input matrices
    if total.difference_eigensystem.is_semidefinite is False:
        return True
    magnitudes = [max(abs(pair.old).max(), abs(pair.new).max()) for pair in pairs]
    return min(magnitudes) > MIN_DENSITY_RATIO * max(magnitudes) and is_pair_ordered(total) is False


def check_shells(shells: Sequence[SpectralComponent[Shell]], rough_densities: Densities) -> Iterator[ChannelVerdict]:
    """Test the channel of each distinct sphere, at one generic frequency on it."""
    for shell in dict.fromkeys(component.piece for component in shells):
        components = [component for component in shells if component.piece == shell]
        direction = draw_generic_points(len(shell.radii))[0]
        frequency = shell.center + shell.radii * direction / np.linalg.norm(direction)
        description = (
            f"functions with frequencies on the sphere of radius {format_setting(np.unique(shell.radii).squeeze())}"
        )
        pairs = [component.evaluate_pair(frequency) for component in components]
        rough_pairs = [density.evaluate_pair(frequency) for density in rough_densities]
        verdict = check_channel(description, pairs, rough_pairs, is_finite_dimensional=False)
        if are_differences_semidefinite(component.pair for component in components):
            yield verdict
        else:  # one frequency can refute, but cannot prove that the sum is semi-definite on the whole sphere
            yield ChannelVerdict(False if verdict.holds is False else None, False, description)
