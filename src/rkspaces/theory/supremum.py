"""The supremum of the pointwise norm of a kernel expansion over a domain, by branch and bound."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._checks import check_number
from ..data.conversion import copy_readonly
from ..data.duplicates import find_unique_rows
from ..kernels.domains import Box, Domain, Points, Reals
from ..records import Array, Bounds
from .ascent import SAMPLE_COUNT, LocalMaximizer
from .domains import get_bounding_box
from .far_field import find_periods
from .markov import get_exponential_rate, is_step_kernel
from .sections import ExpansionNorm, TermBounds

MAX_DIMENSION = 6
"""The largest dimension for branch and bound, in which a cell has 2^d corners."""

EVALUATIONS_PER_EFFORT = 5e9
"""The budget for `effort=1`, in kernel evaluations: a few seconds."""

CORNER_COST = 500
"""The bookkeeping cost of one cell corner, in kernel evaluations."""

PER_NODE_BOUND_COST = 20
"""The cost of the radial error bound for one cell and one node, in kernel evaluations."""

BATCH_BUDGET = EVALUATIONS_PER_EFFORT / 128
"""The target cost of a batch of cells that are bisected together."""

BATCH_SIZE_RANGE = (16, 1 << 14)

MIN_BATCH_FRACTION = 0.25
"""A batch has at least this fraction of the active cells, which amortizes the cost of sorting them."""

FAR_FIELD_DISTANCE = 64
"""The limit at infinity is sampled this many length scales beyond the nodes."""

START_POINT_COUNT = 32
"""The number of local searches that improve the lower bound if branch and bound does not converge."""


@dataclass(frozen=True)
class StoppingCriteria:
    """The relative tolerance `tol` between the bounds, and the budget `effort` in units of `EVALUATIONS_PER_EFFORT`."""

    tol: float = 1e-6
    effort: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "tol", check_number(self.tol, "tol"))
        object.__setattr__(self, "effort", check_number(self.effort, "effort"))


def _merge_knots(terms: list[TermBounds], low: Array, high: Array) -> Array:
    """Return the endpoints of the interval and the knots of all `terms` inside it, sorted."""
    knots = np.concatenate([low, high, *(term.compute_knots() for term in terms)])
    return np.unique(np.clip(knots, low, high))


def find_maximizer_candidates(expansion: ExpansionNorm, domain: Domain) -> Array | None:
    """Return a finite subset of `domain` on which the supremum is attained for all coefficients, if one is known."""
    if isinstance(domain, Points):
        return domain.X
    if domain.dimension > 1:
        return None
    low, high = get_bounding_box(domain)
    kernel = expansion.kernel
    if get_exponential_rate(kernel) is not None or is_step_kernel(kernel):
        # Between two nodes, a section is a combination of the sections at these nodes with weights of l_1 norm <= 1.
        points = np.unique(np.clip(np.r_[low, high, expansion.nodes[:, 0]], low, high))
    else:
        terms = [TermBounds(expansion, term, low, high) for term in kernel.terms]
        if not all(term.is_piecewise_linear for term in terms):
            return None
        points = _merge_knots(terms, low, high)
    return points[np.isfinite(points), None]


class Cells(NamedTuple):
    """Boxes with the norm at their 2^d corners, an upper bound in each, and the axis with the largest error."""

    low: Array
    high: Array
    corner_values: Array
    upper_bounds: Array
    split_axes: Array

    def select_rows(self, rows: Array) -> Cells:
        return Cells(*(field[rows] for field in self))

    def append_cells(self, other: Cells) -> Cells:
        return Cells(*(np.concatenate(fields) for fields in zip(self, other)))


class BranchAndBound:
    """The state of a search: the incumbent (`best_value` at `best_point`) and the remaining `budget`."""

    def __init__(self, expansion: ExpansionNorm, domain: Domain, criteria: StoppingCriteria) -> None:
        low, high = get_bounding_box(domain)
        self.expansion = expansion
        self.domain = domain
        self.tol = criteria.tol
        self.terms = [TermBounds(expansion, term, low, high) for term in expansion.kernel.terms]
        self.budget = EVALUATIONS_PER_EFFORT * criteria.effort
        self.best_value = -math.inf
        self.best_point = np.nan_to_num(low, neginf=0)
        # Entry (c, j) is true if corner c of a cell has the upper coordinate on axis j.
        self._corner_mask = np.array(list(itertools.product((False, True), repeat=min(len(low), MAX_DIMENSION))))

    def evaluate_points(self, points: Array) -> Array:
        """Return the norm at `points`, which lie in the domain, and update the incumbent."""
        if not len(points):
            return np.empty(0)
        values = self.expansion.evaluate_norm(points)
        if values.max() > self.best_value:
            self.best_value = float(values.max())
            self.best_point = points[values.argmax()]
        return values

    def is_within_tolerance(self, upper_bound: float) -> bool:
        """Return whether `upper_bound` exceeds the incumbent by at most the relative tolerance."""
        return upper_bound <= self.best_value * (1 + self.tol)

    def compute_upper_bound(self) -> float:
        """Return the smallest upper bound on the supremum that can be proved within the budget."""
        upper_bound = math.inf
        if self.domain.dimension <= MAX_DIMENSION and all(term.has_error_bound for term in self.terms):
            if isinstance(self.domain, Reals):
                upper_bound = self._bound_over_reals()
            else:
                upper_bound = self._bound_over_box(*get_bounding_box(self.domain))
        if self.is_within_tolerance(upper_bound):
            return upper_bound
        return min(upper_bound, sum(term.compute_global_bound() for term in self.terms))

    def _build_cells(self, low: Array, high: Array, corner_values: Array) -> Cells:
        centers = low + (high - low) / 2
        # Between adjacent floats there is no point at which to interpolate, so the width counts as 0.
        widths = np.where((low < centers) & (centers < high), high - low, 0)
        errors = sum((term.bound_interpolation_error(centers, widths) for term in self.terms), np.zeros(low.shape))
        upper_bounds = corner_values.max(axis=1) + errors.sum(axis=1)
        return Cells(low, high, corner_values, upper_bounds, np.argmax(errors, axis=1))

    def _build_initial_cells(self, low: Array, high: Array) -> Cells:
        """Return the whole box, or in one input the intervals between the knots."""
        if len(low) > 1:
            corner_values = self.evaluate_points(np.where(self._corner_mask, high, low))
            return self._build_cells(low[None], high[None], corner_values[None])
        knots = _merge_knots(self.terms, low, high)
        values = self.evaluate_points(knots[:, None])
        return self._build_cells(knots[:-1, None], knots[1:, None], np.c_[values[:-1], values[1:]])

    def _bisect_cells(self, cells: Cells) -> Cells:
        """Bisect each cell along its split axis. Only the distinct corners of the cutting faces are evaluated."""
        widths = cells.high - cells.low
        split_mask = np.eye(widths.shape[1], dtype=bool)[cells.split_axes]
        centers = cells.low + widths / 2
        face_low = np.where(split_mask, centers, cells.low)
        face_high = np.where(split_mask, centers, cells.high)
        upper_corner_mask = self._corner_mask.T[cells.split_axes]
        face_corners = np.where(self._corner_mask, face_high[:, None], face_low[:, None])[upper_corner_mask]

        unique_indices, inverse_indices = find_unique_rows(face_corners)
        face_values = self.evaluate_points(face_corners[unique_indices])[inverse_indices]
        lower_half_values = cells.corner_values.copy()
        lower_half_values[upper_corner_mask] = face_values
        upper_half_values = cells.corner_values.copy()
        upper_half_values[~upper_corner_mask] = face_values

        per_node_cell_count = 2 * sum(term.select_per_node_cells(widths).sum() for term in self.terms)
        evaluation_cost = len(unique_indices) * self.expansion.cost
        bound_cost = PER_NODE_BOUND_COST * len(self.expansion.nodes) * per_node_cell_count
        self.budget -= evaluation_cost + bound_cost + CORNER_COST * len(face_corners)

        low = np.vstack([cells.low, face_low])
        high = np.vstack([face_high, cells.high])
        return self._build_cells(low, high, np.vstack([lower_half_values, upper_half_values]))

    def _bound_over_box(self, low: Array, high: Array) -> float:
        """Return an upper bound over the box, by best-first bisection."""
        cells = self._build_initial_cells(low, high)
        max_pruned_bound = 0.0
        min_batch_size = int(np.clip(BATCH_BUDGET / self.expansion.cost, *BATCH_SIZE_RANGE))
        while True:
            active_mask = cells.upper_bounds > self.best_value * (1 + self.tol)
            max_pruned_bound = max(max_pruned_bound, cells.upper_bounds[~active_mask].max(initial=0))
            cells = cells.select_rows(active_mask)
            cell_count = len(cells.upper_bounds)
            if not cell_count or self.budget <= 0:
                return float(cells.upper_bounds.max(initial=max_pruned_bound))
            descending_order = np.argsort(-cells.upper_bounds)
            batch_size = max(min_batch_size, int(MIN_BATCH_FRACTION * cell_count))
            halves = self._bisect_cells(cells.select_rows(descending_order[:batch_size]))
            cells = halves.append_cells(cells.select_rows(descending_order[batch_size:]))

    def _compute_tail_bound(self, margin: Array) -> float:
        return sum(term.compute_tail_bound(margin) for term in self.terms)

    def _bound_over_reals(self) -> float:
        """Return the larger of a bound over a box around the nodes and a bound on the tail outside it.

        The margin of the box is doubled until the tail bound is below the incumbent or stops decreasing.
        """
        nodes = self.expansion.nodes
        length_scales = [term.envelope.scales for term in self.terms if term.envelope is not None]
        margin = np.max(length_scales, axis=0) if length_scales else 1 + abs(nodes).max(axis=0)
        self.evaluate_points(nodes.max(axis=0, keepdims=True) + FAR_FIELD_DISTANCE * margin)
        tail_bound = self._compute_tail_bound(margin)
        while True:
            next_tail_bound = self._compute_tail_bound(2 * margin)
            should_double = tail_bound > max(self.best_value, next_tail_bound) * (1 + self.tol)
            if not should_double:
                break
            margin = 2 * margin
            tail_bound = next_tail_bound
        if tail_bound == math.inf or not length_scales:
            return tail_bound
        low = nodes.min(axis=0) - margin
        high = nodes.max(axis=0) + margin
        self.terms = [TermBounds(self.expansion, term, low, high) for term in self.expansion.kernel.terms]
        return max(tail_bound, self._bound_over_box(low, high))


def bound_supremum(
    expansion: ExpansionNorm, domain: Domain, criteria: StoppingCriteria, hints: Array | None = None
) -> Bounds:
    """Return bounds on the supremum of the norm over `domain`, valid up to the rounding error of kernel values.

    `hints` are likely maximizers. They default to the nodes, at which a nonsmooth kernel has its cusps.
    """
    nodes = expansion.nodes
    if isinstance(domain, Reals) and (periods := find_periods(expansion.kernel, domain.dimension)) is not None:
        domain = Box(nodes[0], nodes[0] + periods)
    search = BranchAndBound(expansion, domain, criteria)
    candidates = find_maximizer_candidates(expansion, domain)
    if candidates is not None:
        search.evaluate_points(candidates)
        return Bounds(search.best_value, search.best_value, copy_readonly(search.best_point))

    if hints is None:
        has_cusps = any(term.is_nonsmooth for term in search.terms)
        stride = 1 if has_cusps else 1 + len(nodes) // SAMPLE_COUNT
        hints = nodes[::stride]
    search.evaluate_points(hints[domain.contains(hints)])
    upper_bound = search.compute_upper_bound()
    if not search.is_within_tolerance(upper_bound):
        maximizer = LocalMaximizer(nodes, domain)
        start_points = maximizer.select_start_points(expansion.evaluate_norm, START_POINT_COUNT)
        maxima = maximizer.find_local_maxima(expansion.evaluate_norm, np.vstack([search.best_point, start_points]))
        search.evaluate_points(maxima.points)
    return Bounds(search.best_value, max(upper_bound, search.best_value), copy_readonly(search.best_point))
