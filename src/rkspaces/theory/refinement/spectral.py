"""The rule for kernels with declared spectra, on a region with a nonempty interior.

On R^d the channels are independent, and G refines K exactly if it does so in each channel. Analytic functions that
agree on a box agree everywhere, so the same holds on a box if all terms are analytic. A *rough* term (Matern, Wendland,
Brownian) is the exception: on a bounded region its space contains every smooth function, so it enters every channel.
"""

from collections.abc import Sequence

import numpy as np

from ...kernels.spectrum import Comb, Density, Mode, Piece, Shell
from ...records import Verdict
from .cells import Cell, Densities, check_cell, check_shells, is_density_span_full, partition_frequencies
from .channels import ChannelVerdict
from .components import (
    SpectralComponent,
    collect_components,
    get_declared_spectrum,
    have_identity_operator,
    have_same_operator,
    select_components,
)
from .interval import decide_by_boundary_values
from .matrix_pairs import Side
from .modes import check_modes, has_near_duplicates
from .problem import RefinementProblem, format_names
from .ranks import has_directions_outside
from .witness import has_nonzero_difference

ROUGH_KERNEL_EXPLANATION = (
    "on a bounded domain the space of a rough kernel (Matern, Wendland, Brownian) contains every smooth function"
)

type Components = Sequence[SpectralComponent[Piece]]


def decide_by_spectra(problem: RefinementProblem) -> Verdict | None:
    """Decide `problem` channel by channel, or return None if the rule does not apply."""
    dimension = problem.dimension
    components = collect_components(problem.terms, dimension)
    if components is None:
        return None
    modes = [component.piece for component in select_components(components, Mode)]
    if len({mode.frame for mode in modes if mode.degree}) > 1:
        return Verdict(None, "the polynomial terms differ in center or scale, and their expansion is inconclusive")
    densities = select_components(components, Density)
    cells = partition_frequencies(densities, dimension) if densities else []
    frequencies = [mode.frequency for mode in modes]
    centers = [piece.center for piece, _, _ in components if isinstance(piece, Density | Shell)]
    if cells is None or has_near_duplicates(frequencies) or has_near_duplicates(centers):
        return Verdict(None, "two frequencies differ only by rounding error, or the bands form too many cells")

    rough_densities = [density for density in densities if density.piece.rough]
    if rough_densities and problem.region.extent != "reals":
        return _decide_with_rough_terms(problem, components, cells, rough_densities)
    verdict = combine_channels(check_channels(components, cells, [], dimension))
    if verdict.holds is None and _has_changed_full_rank_density(problem, densities):
        return Verdict(False, "the spectral density of K has full rank everywhere, and that of G differs from it")
    return verdict


def check_channels(
    components: Components, cells: Sequence[Cell], rough_densities: Densities, dimension: int
) -> list[ChannelVerdict]:
    """Test all channels. The `rough_densities` also enter the channels of spheres and modes."""
    shells = select_components(components, Shell)
    modes = select_components(components, Mode)
    combs = select_components(components, Comb)
    return [
        *map(check_cell, cells),
        *check_shells(shells, rough_densities),
        *check_modes(modes, combs, rough_densities, dimension),
    ]


def combine_channels(channels: Sequence[ChannelVerdict], explanation: str = "") -> Verdict:
    """Return the conjunction of the `channels`. `explanation` is appended if the spaces of K and G - K intersect."""
    refuted = [channel for channel in channels if channel.holds is False]
    if common := format_names(channel.description for channel in refuted if channel.is_difference_semidefinite):
        reason = f"the spaces of K and G - K both contain {common}, whose norm is therefore smaller under G"
        return Verdict(False, reason + explanation)
    if refuted:
        descriptions = format_names(channel.description for channel in refuted)
        return Verdict(False, f"G does not preserve the spectral weights that K assigns to {descriptions}")
    if undecided := format_names(channel.description for channel in channels if channel.holds is None):
        return Verdict(None, f"no rule determines whether G preserves the norm of {undecided}")
    return Verdict(True, "G - K is positive semi-definite, and its space intersects that of K only in 0")


def _has_changed_full_rank_density(problem: RefinementProblem, densities: Densities) -> bool:
    """Return whether the density of K has full rank at every frequency and that of G differs from it.

    That refutes refinement, because a matrix of full rank is refined only by itself (Propositions 4.4 and 5.5).
    """
    dimension = problem.dimension
    positive_densities = [density for density in densities if min(density.piece.inner) == np.inf]
    if not is_density_span_full(positive_densities, "old", dimension, ignore_operator=have_same_operator(densities)):
        return False
    density_terms = []
    for atom, pair in problem.changed_terms:
        declaration = get_declared_spectrum(atom, dimension)
        if declaration is not None and all(isinstance(piece, Density) for piece, _ in declaration[1]):
            density_terms.append((atom, pair))
    return has_nonzero_difference(density_terms, problem.region)


def _decide_with_rough_terms(
    problem: RefinementProblem, components: Components, cells: Sequence[Cell], rough_densities: Densities
) -> Verdict | None:
    """Decide `problem` on a region other than R^d, where rough terms can enter every channel."""
    region = problem.region
    is_bounded = region.extent == "bounded"
    zeros = {zero for density in rough_densities for zero in density.piece.zeros}
    if zeros and region.interval is None:
        return None
    vanishing_endpoints = sorted(zeros.intersection(region.interval or ()))
    channels = check_channels(components, cells, rough_densities, problem.dimension)
    if not all(channel.is_difference_semidefinite for channel in channels):
        if not is_bounded:
            return None
        return _refute_by_closedness(problem, components, cells, rough_densities, bool(vanishing_endpoints))

    verdict = combine_channels(channels, f": {ROUGH_KERNEL_EXPLANATION}")
    if verdict.holds:
        # Fields of different operators, such as gradients and curls, can coincide on a bounded region.
        return verdict if have_same_operator(rough_densities) else None
    if verdict.holds is None:
        return verdict
    if not zeros:
        # An intersection that exists on R^d refutes refinement whether or not the region is bounded.
        verdict_on_reals = combine_channels(check_channels(components, cells, [], problem.dimension))
        if verdict_on_reals.holds is False:
            return verdict_on_reals
    refuted = [channel for channel in channels if channel.holds is False]
    if vanishing_endpoints and all(channel.is_finite_dimensional for channel in refuted):
        return decide_by_boundary_values(problem, components, vanishing_endpoints)
    return verdict if is_bounded else None


def _refute_by_closedness(
    problem: RefinementProblem,
    components: Components,
    cells: Sequence[Cell],
    rough_densities: Densities,
    has_vanishing_endpoint: bool,
) -> Verdict | None:
    """Refute refinement on a bounded region if G - K is not termwise positive semi-definite.

    If G refines K, the space of K is a closed subspace of that of G. If it is also dense, the kernels are equal.
    """
    if not (have_same_operator(components) or have_identity_operator(select_components(components, Density))):
        return None
    old_ranges = [density.pair.compute_range("old") for density in rough_densities]
    new_ranges = [density.pair.compute_range("new") for density in rough_densities]
    if has_directions_outside(old_ranges, new_ranges):
        reason = (
            "the space of K contains non-analytic functions in an output direction in which those of G are analytic"
        )
        return Verdict(False, reason)

    def has_full_output_rank(densities: Densities, side: Side) -> bool:
        """Test only the `densities` without a boundary condition, since the others are not dense."""
        unconstrained = [density for density in densities if not (has_vanishing_endpoint and density.piece.zeros)]
        return is_density_span_full(unconstrained, side, problem.dimension, ignore_operator=True)

    is_dense = any(has_full_output_rank(cell.certain, "old") for cell in cells)
    is_dense = is_dense and has_full_output_rank(rough_densities, "new")
    if is_dense and has_nonzero_difference(problem.changed_terms, problem.region):
        return Verdict(
            False, "the space of K would be closed and dense in that of G, which implies G = K, but they differ"
        )
    return None
