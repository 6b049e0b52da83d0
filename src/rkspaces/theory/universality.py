"""Universality: whether the sections of a kernel are dense in the continuous functions (Lemma 6.4).

A kernel is universal exactly if no nonzero vector measure of compact support annihilates its space, that is, the
spaces of all its terms. docs/refinement-paper.md has the proofs of the rules.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy.optimize import linprog

from ..data.conversion import copy_readonly
from ..kernels.base import Atom, Kernel, Product, check_is_kernel
from ..kernels.cusp import Cusp
from ..kernels.domains import Box, Domain, Points, Reals, check_is_domain
from ..kernels.input_maps import FULL_ANGLE, SelectedInputs, Spherical
from ..kernels.mapped import Mapped
from ..kernels.spectrum import Comb, Density, Mode, Piece, Shell
from ..records import Array, Verdict
from .domains import get_bounding_box
from .far_field import find_periodic_pair
from .refinement.channels import draw_generic_points
from .refinement.components import IDENTITY, SpectralComponent, get_declared_spectrum
from .refinement.decide import build_problem
from .refinement.lifted import extract_base_kernel, find_common_maps
from .refinement.problem import MAX_MATRIX_ORDER, RefinementProblem, format_names, format_point_count
from .refinement.ranks import INCONCLUSIVE_REASON, Range, RankBounds, bound_rank, has_full_rank
from .refinement.regions import Region
from .refinement.tables import tabulate_terms

PERIOD_RTOL = 1e-9
"""A side of a box is shorter or longer than a period only if they differ by this fraction."""

MIN_OVERLAP_MARGIN = 1e-6
"""Two images of a box certainly overlap, or are disjoint, if that persists when its sides change by this fraction."""


def is_universal(K: Kernel, domain: Domain) -> Verdict:
    """Decide whether the functions of a kernel approximate every continuous function on a domain.

    `K` is universal if, on each compact subset of `domain`, the span of its sections is dense in the continuous
    functions under the maximum norm. Every continuous refinement of a universal kernel is universal.

    Parameters
    ----------
    K : Kernel
        A positive semi-definite kernel, scalar or matrix-valued.
    domain : Box, Reals or Points
        The set on which the functions are defined. On `Points`, universal means strictly positive definite.

    Returns
    -------
    Verdict
        `holds` is True only with a proof and False only with a refutation; otherwise it is None. If `witness` is
        given, it has shape (n_points, n_features), and the Gram matrix of `K` at those points is singular.

    Raises
    ------
    TypeError
        If `K` is not a kernel, or `domain` is not a domain.
    ValueError
        If `K` is not defined or not positive semi-definite on `domain`.

    See Also
    --------
    is_refinement : Decide whether one kernel refines another.

    Notes
    -----
    On a `Box` or `Reals` the cost is O(T^3) per term for T outputs. On n `Points` it is up to O((n T)^3).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.is_universal(rk.Gaussian(), rk.Reals(3)).holds
    True
    >>> verdict = rk.is_universal(rk.BrownianBridge(0), rk.Box(0, 1))
    >>> verdict.holds, verdict.witness.tolist()
    (False, [[0.0]])
    """
    K = check_is_kernel(K, "K")
    domain = check_is_domain(domain)
    return _decide_universality(build_problem(K, K, Region.from_domain(domain)), domain)


def _decide_universality(problem: RefinementProblem, domain: Domain) -> Verdict:
    """Return the first conclusive verdict on the kernel `problem.K`."""
    if not problem.terms:
        return Verdict(False, "K is zero", copy_readonly(problem.region.draw_points(2)[:1]))
    if isinstance(domain, Points):
        return _check_gram_rank(problem, domain.X)
    terms = _ClassifiedTerms(problem, domain)
    for rule in (
        terms.decide_by_dense_terms,
        terms.refute_by_annihilator,
        terms.refute_at_points,
        terms.decide_by_maps,
    ):
        if (verdict := rule()) is not None:
            return verdict
    names = format_names(repr(atom) for atom, _ in problem.terms)
    return Verdict(None, f"the declared properties of {names} do not determine whether the space of K is dense")


def _check_gram_rank(problem: RefinementProblem, X: Array) -> Verdict:
    """Decide whether the Gram matrix of `problem.K` at the distinct points `X` is positive definite."""
    tabulation = tabulate_terms(problem.restrict_to_points(X), X)
    if tabulation is None:
        return Verdict(None, "the Gram matrix is too large or too badly scaled to determine its rank")
    rank = tabulation.bound_rank("old")
    order = len(X) * problem.output_count
    location = format_point_count(len(X))
    if rank.low == order:
        return Verdict(True, f"the Gram matrix at {location} is positive definite")
    if rank.high < order:
        reason = f"the Gram matrix at {location} in `witness` has order {order:,} and rank at most {rank.high:,}"
        return Verdict(False, reason, copy_readonly(X))
    return Verdict(None, INCONCLUSIVE_REASON)


def _get_image_space(atom: Mapped, domain: Domain) -> Reals:
    """Return the space R^e into which `atom` maps `domain`."""
    return Reals(atom.map_points(np.zeros((1, domain.dimension))).shape[1])


def _list_factors(atom: Atom) -> tuple[Atom, ...]:
    """Return the factors of a product, or any other `atom` as its only factor."""
    return atom.factors if isinstance(atom, Product) else (atom,)


def _collect_used_inputs(atoms: Iterable[Atom], dimension: int) -> set[int]:
    """Return the indices of the inputs on which any of the `atoms` may depend."""
    indices = np.arange(dimension)[None]
    selections = (atom.map_points(indices) if isinstance(atom, SelectedInputs) else indices for atom in atoms)
    return {index for selection in selections for index in selection[0].tolist()}


def _is_universal_in_used_inputs(atom: Mapped, domain: Domain) -> bool:
    """Return whether the base of `atom` is universal, and its map is injective in the inputs that it uses."""
    is_injective = atom.is_injective or isinstance(atom, SelectedInputs)
    if isinstance(atom, Spherical):
        low, high = get_bounding_box(domain)
        is_injective = high[0] - low[0] < FULL_ANGLE and max(-low[1], high[1]) < FULL_ANGLE / 4
    return is_injective and _find_exceptional_points(atom.base, _get_image_space(atom, domain)) == []


def _find_diagonal_zeros(atom: Atom, domain: Domain) -> list[Array] | None:
    """Return (d,) points that include all zeros of k(x, x) in `domain`, if they are known to be finitely many."""
    dimension = domain.dimension
    if isinstance(atom, Cusp):
        return [np.broadcast_to(atom.center, dimension)]
    if isinstance(atom, Mapped):
        return [] if _find_diagonal_zeros(atom.base, _get_image_space(atom, domain)) == [] else None
    low, high = get_bounding_box(domain)
    candidates = []
    for piece, _ in atom.spectrum(dimension) or ():
        if not isinstance(piece, Mode):
            zeros = piece.zeros if isinstance(piece, Density) else ()
            candidates.append([np.array([zero]) for zero in zeros])
            continue
        center = np.array(piece.frame[0]) if piece.frame else np.zeros(dimension)
        crossing_mask = np.array(piece.exponent, bool) & (low <= center) & (center <= high)
        if dimension == 1 or not crossing_mask.any():
            candidates.append([center] if piece.degree else [])
    return min(candidates, key=len, default=None)


def _has_dense_spectrum(piece: Piece, domain: Domain) -> bool:
    """Return whether the Fourier transform on the support of `piece` determines a measure on `domain`."""
    if isinstance(piece, Comb):
        return bool((_count_periods(piece, domain) < 1 - PERIOD_RTOL).all())
    return isinstance(piece, Density) and not piece.zeros


def _count_periods(comb: Comb, domain: Domain) -> Array:
    """Return the (d,) sides of `domain` in units of the periods of `comb`."""
    low, high = get_bounding_box(domain)
    return (high - low) * comb.step / (2 * np.pi)


def _find_exceptional_points(atom: Atom, domain: Domain) -> list[Array] | None:
    """Return finitely many points that support every measure that annihilates the space of a scalar `atom`."""
    mapped_factors = [factor for factor in _list_factors(atom) if isinstance(factor, Mapped)]
    universal_factors = [factor for factor in mapped_factors if _is_universal_in_used_inputs(factor, domain)]
    # Products of functions of subsets of the inputs are dense if the subsets cover all inputs.
    covers_inputs = len(_collect_used_inputs(universal_factors, domain.dimension)) == domain.dimension
    if isinstance(atom, Mapped):
        return [] if covers_inputs else None
    if isinstance(atom, Product):
        zeros_by_factor = [_find_diagonal_zeros(factor, domain) for factor in atom.factors]
        exceptions = (_find_exceptional_points(factor, domain) for factor in atom.factors)
        default: list[Array] | None = [] if covers_inputs else None
        points = next((factor_points for factor_points in exceptions if factor_points is not None), default)
        if points is None or any(zeros is None for zeros in zeros_by_factor):
            return None
        return points + [zero for zeros in zeros_by_factor for zero in zeros or ()]
    for piece, _ in atom.spectrum(domain.dimension) or ():
        if _has_dense_spectrum(piece, domain):
            return []
        if isinstance(piece, Density):
            return [np.array([zero]) for zero in piece.zeros]
        if isinstance(piece, Comb) and domain.dimension == 1:
            period = 2 * np.pi / piece.step[0]
            low, high = get_bounding_box(domain)
            if abs(high - low - period)[0] <= np.spacing(period):
                return [low, high]
    return None


class _ClassifiedTerms:
    """The terms of `problem.K` on an infinite `domain`, sorted by the measures that annihilate them."""

    def __init__(self, problem: RefinementProblem, domain: Domain) -> None:
        self.problem = problem
        self.domain = domain
        self.dense_components: list[SpectralComponent[Piece]] = []
        self.singular_pieces: set[Comb | Shell] = set()
        self.other_ranges: list[Range] = []
        self.finite_rank = 0
        self.has_unused_inputs = False
        dimension = domain.dimension
        for atom, pair in problem.terms:
            rank = atom.compute_rank(problem.region.draw_points(2))
            declaration = get_declared_spectrum(atom, dimension)
            if rank is not None:
                self.finite_rank += rank * len(pair.old)
                continue
            if len(_collect_used_inputs(_list_factors(atom), dimension)) < dimension:
                self.has_unused_inputs = True  # the derivative by an unused input annihilates the term
                continue
            if declaration is None:
                self.other_ranges.append(pair.expand_blocks(atom.width(dimension)).compute_range("old"))
                continue
            operator, spectrum = declaration
            for piece, _ in spectrum:
                if _has_dense_spectrum(piece, domain):
                    self.dense_components.append(SpectralComponent(piece, operator, pair))
                elif isinstance(piece, Mode):
                    self.finite_rank += piece.rank * len(pair.old) * atom.width(dimension) ** 2
                elif isinstance(piece, Comb | Shell):
                    self.singular_pieces.add(piece)
                else:
                    self.other_ranges.append(pair.expand_blocks(atom.width(dimension)).compute_range("old"))

    def _bound_generic_rank(self, extra_ranges: list[Range]) -> RankBounds:
        """Bound the generic rank of the spectral matrices of the dense terms, together with `extra_ranges`."""
        frequency = draw_generic_points(self.domain.dimension)[0]
        ranges = [component.evaluate_pair(frequency).compute_range("old") for component in self.dense_components]
        return bound_rank([*ranges, *extra_ranges])

    def decide_by_dense_terms(self) -> Verdict | None:
        """Decide if the terms that are universal, apart from finitely many points, span the outputs."""
        problem = self.problem
        if not all(atom.definite(problem.dimension) for atom, _ in problem.terms):
            return None
        if self._bound_generic_rank([]).low == problem.output_count:
            reason = "the Fourier transform on the spectral support of K determines every measure of compact support"
            return Verdict(True, reason)
        ranges = []
        points = []
        for atom, pair in problem.terms:
            exceptional_points = _find_exceptional_points(atom, self.domain) if atom.scalar else None
            if exceptional_points is not None:
                ranges.append(pair.compute_range("old"))
                points += [point for point in exceptional_points if self.domain.contains(point[None])[0]]
        if not has_full_rank(ranges, problem.output_count):
            return None
        if not points:
            return Verdict(True, "the terms that are universal on the domain span the outputs")
        X = Points(points).X
        point_verdicts = (_check_gram_rank(problem, point[None]) for point in X)
        refutation = next((verdict for verdict in point_verdicts if verdict.holds is False), None)
        verdict = _check_gram_rank(problem, X) if refutation is None else refutation
        return replace(verdict, reason=f"K is universal apart from finitely many points, and {verdict.reason}")

    def refute_by_annihilator(self) -> Verdict | None:
        """Refute if a differential or difference operator annihilates the space of K, up to finite rank."""
        output_count = self.problem.output_count
        if self._bound_generic_rank(self.other_ranges).high == output_count:
            return None
        periods_by_step = {p.step: _count_periods(p, self.domain) for p in self.singular_pieces if isinstance(p, Comb)}
        # The difference operators shift by one period each, and all shifts together must fit into one side.
        if np.min(sum(1 / periods for periods in periods_by_step.values())) > 1 - PERIOD_RTOL:
            return None
        has_operators = any(component.operator != IDENTITY for component in self.dense_components)
        if self.singular_pieces or self.has_unused_inputs or has_operators:
            reason = (
                "apart from a finite-dimensional subspace, all functions of K satisfy one linear differential or "
                "difference equation, which persists in uniform limits"
            )
            return self.refute_at_points() or Verdict(False, reason)
        reason = f"in one output direction, the space of K has a dimension of at most {self.finite_rank:,}"
        has_only_finite_terms = not (self.dense_components or self.other_ranges)
        point_count = self.finite_rank // (output_count if has_only_finite_terms else 1) + 1
        if point_count > MAX_MATRIX_ORDER:
            return Verdict(False, reason)
        witness = copy_readonly(self.problem.region.draw_points(point_count))
        return Verdict(False, f"{reason}, so the Gram matrix at `witness` is singular", witness)

    def refute_at_points(self) -> Verdict | None:
        """Refute by two points that differ by a period, or by a point at which K(x, x) has a zero diagonal entry."""
        kernel = self.problem.K
        periodic_pair = find_periodic_pair(kernel, self.domain)
        if periodic_pair is not None:
            return Verdict(False, "the points in `witness` differ by a period of K", copy_readonly(periodic_pair))
        # Monomials vanish at the coordinates nearest to 0. Underflow at other points would not be a zero.
        point = np.clip(0.0, *get_bounding_box(self.domain))[None]
        if (point == 0).any() and not np.diagonal(kernel.compute_gram(point)).all():
            return Verdict(False, "K(x, x) is singular at the point in `witness`", copy_readonly(point))
        return None

    def decide_by_maps(self) -> Verdict | None:
        """Decide if all terms are transformation kernels with the same affine maps."""
        problem = self.problem
        maps = find_common_maps(problem)
        if maps is None or any(map(callable, maps)):
            return None
        ranks = [bound_rank([Range(matrix[None], abs(matrix))]) for matrix, _ in maps]
        if any(rank.high < problem.dimension for rank in ranks):
            return Verdict(False, "a map is not injective, so one output is constant along a line")
        margins = [_compute_overlap_margin(first, second, self.domain) for first, second in combinations(maps, 2)]
        if any(margin > MIN_OVERLAP_MARGIN for margin in margins):
            return Verdict(False, "the images of two maps overlap, so two outputs have equal values at two points")
        if any(rank.low < problem.dimension for rank in ranks) or not all(
            margin < -MIN_OVERLAP_MARGIN for margin in margins
        ):
            return None
        image_domain = _enclose_images(maps, self.domain)
        base_kernel = extract_base_kernel(problem.K)
        base_problem = RefinementProblem(base_kernel, base_kernel, Region.from_domain(image_domain))
        verdict = _ClassifiedTerms(base_problem, image_domain).decide_by_dense_terms()
        if verdict is None or not verdict.holds:
            return None
        return Verdict(True, "the maps are injective with disjoint images, on which the scalar kernel is universal")


def _enclose_images(maps: list[Any], domain: Domain) -> Domain:
    """Return a box or R^e that contains the images of `domain` under the affine `maps`."""
    if not isinstance(domain, Box):
        return Reals(len(maps[0][0]))
    centers = np.array([matrix @ (domain.low + domain.high) / 2 + offset for matrix, offset in maps])
    radii = np.array([abs(matrix) @ (domain.high - domain.low) / 2 for matrix, _ in maps])
    low = (centers - radii).min(axis=0)
    high = (centers + radii).max(axis=0)
    return Box(low, np.maximum(high, np.nextafter(low, np.inf)))


def _compute_overlap_margin(first_map: Any, second_map: Any, domain: Domain) -> float:
    """Return the largest s <= 1 for which the images of `domain`, scaled by 1 - s about its center, intersect.

    Return NaN if the images span different affine subspaces, where a linear program cannot decide that reliably.
    """
    first_matrix, first_offset = first_map
    second_matrix, second_offset = second_map
    constraints = np.hstack([first_matrix, -second_matrix])
    if not has_full_rank([Range(constraints[None], abs(constraints))], len(constraints)):
        return np.nan
    if not isinstance(domain, Box):
        return 1.0
    centers = np.tile(domain.low + domain.high, 2) / 2
    radii = np.tile(domain.high - domain.low, 2) / 2
    rhs = second_offset - first_offset - constraints @ centers
    constraints = constraints * radii
    row_scales = abs(constraints).max(axis=1)
    # The variables are two points in normalized coordinates, and the bound 1 - s on their moduli.
    identity = np.eye(len(radii))
    result = linprog(
        np.r_[np.zeros(len(radii)), 1.0],
        A_ub=np.c_[np.vstack([identity, -identity]), -np.ones(2 * len(radii))],
        b_ub=np.zeros(2 * len(radii)),
        A_eq=np.c_[constraints / row_scales[:, None], np.zeros(len(rhs))],
        b_eq=rhs / row_scales,
        bounds=(None, None),
    )
    return 1 - result.fun if result.success else np.nan
