"""The rule for finite-rank terms with known formulas, beside infinite-dimensional terms.

The spaces of K and G - K intersect trivially exactly if their infinite-dimensional terms do, and if their subspaces
in the span of the basis functions do. Each infinite-dimensional term adds the basis functions that it contains to
the latter. A proof uses all that it may contain, and a refutation only those that it certainly contains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...kernels.spectrum import Density, Mode, Piece
from ...records import Array, Verdict
from .basis import CuspFunction, Frame, SmoothFunction
from .cells import partition_frequencies
from .channels import ChannelVerdict
from .components import SpectralComponent, collect_components, select_components
from .coordinates import CoordinateTables, expand_features, expand_modes, tabulate_coordinates
from .expansions import BasisExpander
from .features import EXTRA_SAMPLE_COUNT, SAMPLES_PER_FEATURE
from .infinite_terms import InfiniteTerm, compute_vanishing_subspace, find_sobolev_order, split_weighted_density
from .matrix_pairs import MatrixPair, Side, are_differences_semidefinite, sum_pairs, sum_pairs_by_key
from .modes import has_near_duplicates
from .problem import PairedTerm, RefinementProblem
from .ranks import Range, bound_rank, has_full_rank, is_direct_sum
from .regions import Region
from .spectral import check_channels, combine_channels
from .tables import FunctionTable

SIDES: tuple[Side, Side] = ("old", "difference")


def decide_by_membership(problem: RefinementProblem) -> Verdict | None:
    """Decide `problem` on a box or on R^d, or return None if the rule does not apply."""
    if problem.region.box is None and problem.region.extent != "reals":
        return None
    decomposition = _decompose_problem(problem)
    return None if decomposition is None else decomposition.decide_refinement()


def _select_frame(modes: Sequence[SpectralComponent[Mode]], dimension: int) -> Frame:
    """Return the frame of the mode of the highest degree, which then needs no expansion."""
    highest_mode = max((mode for mode, _, _ in modes), key=lambda mode: mode.degree, default=None)
    if highest_mode is None or highest_mode.frame is None:
        return Frame(np.zeros(dimension), np.ones(dimension))
    return Frame(*np.array(highest_mode.frame))


def _decompose_problem(problem: RefinementProblem) -> _Decomposition | None:
    """Sort the terms of `problem` into infinite-dimensional ones, expanded ones and unknown ones."""
    dimension = problem.dimension
    box = problem.region.box
    declared_terms = [(atom, pair) for atom, pair in problem.terms if atom.spectrum(dimension) is not None]
    components = collect_components(declared_terms, dimension)
    if components is None:
        return None
    modes = select_components(components, Mode)
    expander = BasisExpander(_select_frame(modes, dimension), box)
    expanded_terms = expand_modes(modes, expander)
    if expanded_terms is None:
        return None

    infinite_pairs: list[tuple[tuple[Piece, Mode | None], MatrixPair]] = [
        ((piece, None), pair) for piece, _, pair in components
    ]
    unknown_terms = []
    for atom, pair in problem.terms:
        if atom.spectrum(dimension) is not None:
            continue
        if summands := split_weighted_density(atom, dimension):
            for density, mode, weight in summands:
                infinite_pairs.append(((density, mode if mode.degree else None), pair * weight))
        elif box is not None and (nu := find_sobolev_order(atom, dimension)):
            density = replace(Density.with_full_support(atom.key, dimension, rough=True), nu=nu)
            infinite_pairs.append(((density, None), pair))
        elif expanded_term := expand_features(problem, (atom, pair), expander):
            expanded_terms.append(expanded_term)
        else:
            unknown_terms.append((atom, pair))
    infinite_terms = [
        InfiniteTerm(piece, mode, pair, box)
        for (piece, mode), pair in sum_pairs_by_key(infinite_pairs).items()
        if not isinstance(piece, Mode)
    ]
    coordinates = None
    if expanded_terms:
        coordinates = tabulate_coordinates(expanded_terms, expander.frame, problem.output_count)
        if coordinates is None:
            return None
    return _Decomposition(problem.region, problem.output_count, infinite_terms, coordinates, unknown_terms)


def _merge_tables(tables: Sequence[FunctionTable]) -> FunctionTable:
    """Return one table whose matrices are those of the sum over the pairs (output, basis function)."""
    pairs = []
    for table in tables:
        old_root = table.compute_root("old")
        new_root = table.compute_root("new")
        old, new = (root.columns[0] @ root.columns[0].conj().T for root in (old_root, new_root))
        if table.pair.is_unchanged:
            pairs.append(MatrixPair.from_matrices(old, old))
        else:
            reference = (old_root.magnitudes**2).sum(axis=1) + (new_root.magnitudes**2).sum(axis=1)
            pairs.append(MatrixPair(old, new, new - old, reference))
    return FunctionTable(np.ones((1, 1, 1, 1)), np.ones((1, 1, 1)), sum_pairs(pairs))


@dataclass(frozen=True, eq=False)
class _Decomposition:
    """The terms of a problem. A refutation may omit the `unknown_terms`, since that only shrinks both spaces."""

    region: Region
    output_count: int
    infinite_terms: list[InfiniteTerm]
    coordinates: CoordinateTables | None
    unknown_terms: list[PairedTerm]

    @cached_property
    def has_weights(self) -> bool:
        """Whether a density is multiplied by a polynomial kernel."""
        return any(term.weight is not None for term in self.infinite_terms)

    @cached_property
    def has_only_densities(self) -> bool:
        """Whether no term is periodic or has its spectrum on a sphere."""
        return all(isinstance(term.piece, Density) for term in self.infinite_terms)

    @cached_property
    def can_cusps_cancel(self) -> bool:
        """Whether, on R^d, the growth of cusps may cancel and leave a function in the space of a rough term."""
        if self.region.box is not None or self.coordinates is None:
            return False
        cusps = [function for function in self.coordinates.functions if isinstance(function, CuspFunction)]
        if len({cusp.singularity for cusp in cusps}) <= 1 and not self.has_weights:
            return False
        rough_terms = [term for term in self.infinite_terms if term.is_rough]
        return any(term.has_local_regularity(cusp) is not False for term in rough_terms for cusp in cusps)

    def decide_refinement(self) -> Verdict | None:
        """Return the conjunction of the channels of the infinite-dimensional terms and of the basis functions."""
        dimension = self.region.dimension
        if not self.has_only_densities and (self.has_weights or self.can_cusps_cancel):
            return None
        if not all(atom.definite(dimension) and are_differences_semidefinite([p]) for atom, p in self.unknown_terms):
            return None
        channels = self._check_infinite_terms()
        if channels is None:
            return None
        is_semidefinite = are_differences_semidefinite(term.pair for term in self.infinite_terms)
        if not is_semidefinite and not self._are_terms_disjoint_from_basis():
            return None
        if not is_semidefinite and not all(channel.holds for channel in channels):
            return None
        if self.coordinates is not None:
            channels.append(self._check_basis_functions(self.coordinates))
        verdict = combine_channels(channels)
        if self.unknown_terms and not (verdict.holds is False and all(c.is_difference_semidefinite for c in channels)):
            return None
        return verdict

    def _are_terms_disjoint_from_basis(self) -> bool:
        """Return whether no infinite-dimensional term can contain a combination of basis functions."""
        has_sobolev_term = any(term.is_sobolev for term in self.infinite_terms)
        return self.has_only_densities and not (self.has_weights or has_sobolev_term or self.can_cusps_cancel)

    def _check_infinite_terms(self) -> list[ChannelVerdict] | None:
        """Test the channels of the infinite-dimensional terms alone."""
        components = [term.component for term in self.infinite_terms]
        densities = select_components(components, Density)
        if not self.has_only_densities and any(density.piece.zeros for density in densities):
            return None
        cells = partition_frequencies(densities, self.region.dimension) if densities else []
        if cells is None or has_near_duplicates([density.piece.center for density in densities]):
            return None
        sobolev_densities = [density for density in densities if density.piece.rough and self.region.box is not None]
        return check_channels(components, cells, sobolev_densities, self.region.dimension)

    def _check_basis_functions(self, coordinates: CoordinateTables) -> ChannelVerdict:
        """Test the channel that is spanned by the basis functions."""
        description = "a combination of the features of the finite-rank terms"
        has_independent_basis = not any(isinstance(function, SmoothFunction) for function in coordinates.functions)
        tables = coordinates.tables
        if not are_differences_semidefinite(table.pair for table in tables):
            tables = [_merge_tables(tables)]
            is_semidefinite = are_differences_semidefinite([tables[0].pair])
            if not is_semidefinite:
                is_refuted = (
                    is_semidefinite is False and has_independent_basis and self._are_terms_disjoint_from_basis()
                )
                return ChannelVerdict(False if is_refuted else None, False, description, True)

        holds: bool | None = None
        if has_independent_basis or self._is_sobolev_span_full():
            possible_ranges = [self._list_possible_ranges(coordinates, side) for side in SIDES]
            holds = _are_sides_independent(tables, possible_ranges) or None
        if holds is None and (has_independent_basis or self._is_basis_independent_on_sample(coordinates)):
            certain_ranges = [self._list_certain_ranges(coordinates, side) for side in SIDES]
            if _are_sides_independent(tables, certain_ranges) is False:
                holds = False
        return ChannelVerdict(holds, True, description, True)

    def _is_sobolev_span_full(self) -> bool:
        """Return whether the space of G contains every smooth function, so that relations among them are irrelevant."""
        terms = [term for term in self.infinite_terms if term.is_sobolev and term.weight is None and not term.zeros]
        return has_full_rank([term.pair.compute_range("new") for term in terms], self.output_count)

    def _is_basis_independent_on_sample(self, coordinates: CoordinateTables) -> bool:
        """Return whether a sample proves that the basis functions are linearly independent."""
        functions = coordinates.functions
        X = self.region.draw_points(SAMPLES_PER_FEATURE * len(functions) + EXTRA_SAMPLE_COUNT)
        with np.errstate(all="ignore"):
            values = np.column_stack([function.evaluate_points(X, coordinates.frame) for function in functions])
        if not np.isfinite(values).all():
            return False
        span = Range(values[:, None], abs(values).max(axis=0, keepdims=True))
        return bound_rank([span], point_count=len(X)).low == len(functions)

    def _list_possible_ranges(self, coordinates: CoordinateTables, side: Side) -> list[Range]:
        """Return spans that include each combination of basis functions in the infinite terms of `side`."""
        ranges = []
        for term in self.infinite_terms:
            is_local = term.is_rough and self.can_cusps_cancel
            decide_membership = term.has_local_regularity if is_local else term.contains_function
            mask = np.array([decide_membership(function) is not False for function in coordinates.functions])
            # A second term can supply any values at the zeros of the first.
            zeros = term.zeros if len(self.infinite_terms) == 1 else []
            subspace = compute_vanishing_subspace(coordinates, mask, zeros)
            if subspace is None:
                subspace = np.eye(len(mask))[:, mask]
            ranges.append(_build_tensor_range(term.pair.compute_range(side), subspace, mask if zeros else None))
        return ranges

    def _list_certain_ranges(self, coordinates: CoordinateTables, side: Side) -> list[Range]:
        """Return spans of basis functions that certainly lie in the infinite terms of `side`."""
        ranges = []
        for term in self.infinite_terms:
            mask = np.array([term.contains_function(function) is True for function in coordinates.functions])
            zeros = [] if self._has_complementary_terms(term, side) else term.zeros
            if zeros and not term.is_sobolev and self.region.dimension > 1:
                continue  # in several inputs, the quotients by the monomials of the weight may not be square integrable
            subspace = compute_vanishing_subspace(coordinates, mask, zeros)
            if subspace is not None:
                ranges.append(_build_tensor_range(term.pair.compute_range(side), subspace, mask if zeros else None))
        return ranges

    def _has_complementary_terms(self, term: InfiniteTerm, side: Side) -> bool:
        """Return whether unweighted terms of `side` supply any derivatives at the zeros of `term`, in its range."""
        unweighted_terms = [other for other in self.infinite_terms if other.weight is None]
        ranges = [other.pair.compute_range(side) for other in unweighted_terms if other.has_positive_density]
        return bound_rank([*ranges, term.pair.compute_range(side)]).high <= bound_rank(ranges).low


def _build_tensor_range(output_range: Range, subspace: Array, computed_mask: Array | None) -> Range:
    """Return the span of the functions in the columns of `subspace`, times the directions of `output_range`.

    If `subspace` was computed numerically, its rows in `computed_mask` have rounding errors relative to 1.
    """
    magnitudes = abs(subspace)
    if computed_mask is not None:
        magnitudes = np.broadcast_to(computed_mask[:, None], subspace.shape)
    return Range(np.kron(output_range.columns[0], subspace)[None], np.kron(output_range.magnitudes, magnitudes))


def _are_sides_independent(tables: Sequence[FunctionTable], ranges_by_side: Sequence[list[Range]]) -> bool | None:
    """Decide whether the spans of K and of G - K intersect trivially. Each is that of `tables` and further ranges."""
    old_ranges, difference_ranges = (
        [*ranges, *(table.compute_range(side) for table in tables)] for side, ranges in zip(SIDES, ranges_by_side)
    )
    total_rank = bound_rank(old_ranges + difference_ranges, require_separation=True)
    old_rank = bound_rank(old_ranges, require_separation=True)
    difference_rank = bound_rank(difference_ranges, require_separation=True)
    return is_direct_sum(old_rank, difference_rank, total_rank)
