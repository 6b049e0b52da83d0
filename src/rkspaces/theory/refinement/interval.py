"""Rules for Brownian kernels on an interval, which reduce to a comparison at its endpoints."""

from collections.abc import Sequence

import numpy as np

from ...kernels.parameters import format_setting
from ...kernels.spectrum import Density, Mode, Piece
from ...records import Verdict
from .components import SpectralComponent, have_identity_operator, select_components
from .finite import decide_on_points
from .matrix_pairs import Side, are_differences_semidefinite, is_pair_ordered, sum_pairs
from .problem import RefinementProblem
from .ranks import bound_rank, has_full_rank
from .tables import tabulate_mode

COMPLEMENTARY_SIDES: tuple[tuple[Side, Side], ...] = (("old", "difference"), ("difference", "old"))


def decide_by_brownian_bridges(problem: RefinementProblem) -> Verdict | None:
    """Decide `problem` if each kernel is a Brownian bridge times a matrix, plus a kernel of affine functions.

    The two parts are orthogonal, and the values at the endpoints determine the affine part.
    """
    interval = problem.region.interval
    if interval is None:
        return None
    bridge_pairs = []
    for atom, pair in problem.terms:
        form = atom.brownian(*interval)
        if form is None:
            return None
        bridge_pairs.append(pair * form.rate)
    is_bridge_refined = is_pair_ordered(sum_pairs(bridge_pairs))
    if is_bridge_refined is False:
        return Verdict(False, "G changes the norm of functions that vanish at both endpoints of the interval")
    endpoint_verdict = decide_on_points(problem.restrict_to_points(np.array(interval)))
    if endpoint_verdict.holds is False:
        reason = "G changes the norm of an affine function, by a comparison at the endpoints of the interval"
        return Verdict(False, f"{reason}: {endpoint_verdict.reason}")
    if is_bridge_refined and endpoint_verdict.holds:
        return Verdict(True, "G refines the Brownian bridge part of K, and refines K at the endpoints of the interval")
    return None


def decide_by_boundary_values(
    problem: RefinementProblem, components: Sequence[SpectralComponent[Piece]], endpoints: Sequence[float]
) -> Verdict | None:
    """Decide `problem` if the space of K, or of G - K, contains every smooth function that vanishes at `endpoints`.

    The two spaces then intersect if a nonzero function of the other space vanishes at `endpoints`. If that space is
    spanned by finitely many modes and none of their combinations vanishes there, the verdict is that at `endpoints`.
    """
    if not are_differences_semidefinite(component.pair for component in components):
        return None
    if not have_identity_operator(components):
        return None
    rough_pairs = [density.pair for density in select_components(components, Density) if density.piece.rough]
    modes = select_components(components, Mode)
    other_pairs = [pair for piece, _, pair in components if not isinstance(piece, Mode)]
    points = np.array(endpoints)[:, None]
    location = f"x = {format_setting(points.squeeze())}"
    for rough_side, mode_side in COMPLEMENTARY_SIDES:
        if not has_full_rank([pair.compute_range(rough_side) for pair in rough_pairs], problem.output_count):
            continue
        boundary_ranges = [tabulate_mode(mode, points).compute_range(mode_side) for mode in modes]
        boundary_rank = bound_rank(boundary_ranges, point_count=len(points))
        mode_ranks = [bound_rank([mode.pair.compute_range(mode_side)]) for mode in modes]
        endpoint_verdict = decide_on_points(problem.restrict_to_points(points))
        if endpoint_verdict.holds is False or boundary_rank.high < sum(rank.low for rank in mode_ranks):
            explanation = f"the space of a Brownian kernel contains every smooth function that vanishes at {location}"
            return Verdict(False, f"the spaces of K and G - K have a common nonzero function: {explanation}")
        has_only_modes = all(pair.get_eigensystem(mode_side).is_zero for pair in other_pairs)
        if endpoint_verdict.holds and has_only_modes and boundary_rank.low == sum(rank.high for rank in mode_ranks):
            return Verdict(True, f"the values at {location} separate the functions of K from those of G - K")
    return None
