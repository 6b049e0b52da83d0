"""Bounds on the pointwise norm of an expansion in kernel sections, h(z) = sum_i K(x_i, z)* c_i.

In a cell (a box), h differs from the multilinear interpolant of its corner values by at most an interpolation error
that the properties of the atoms bound. The interpolant is a convex combination of the corner values, so a norm of h
exceeds its largest corner value by at most that error. Along an axis of width w, linear interpolation of a function
with second derivative at most M has an error of at most M w² / 8.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from .._resources import split_range
from ..kernels.base import Kernel, Term
from ..kernels.matrices import ROUNDING_RTOL
from ..kernels.products import multiply_atom
from ..linalg.blas import multiply_matrices
from ..records import Array
from .operator_norms import compute_vector_norms

MAX_BLOCK_ENTRIES = 1 << 17
"""The target number of entries in a temporary array."""

MAX_RKHS_NORM_NODES = 30_000
"""Above this number of nodes, an RKHS norm (n² kernel evaluations) is replaced by the triangle inequality."""

MAX_COLUMN_GRAM_ORDER = 1500
"""The Gram matrix of the component functions is formed if its order is at most this, or at most the row count."""

BISECTION_DEPTH = 12
"""The number of bisections in the bound on the distance between a section and its chord."""

MULTIPLY_ADDS_PER_EVALUATION = 8
"""The number of multiply-adds that cost as much as one kernel evaluation."""

WIDE_CELL_RATIO = 2
"""In a cell wider than this many length scales, the per-node error bound can be tighter than the global one."""

MIN_DISTANCE = 1e-100
"""Replaces the distance 0, at which the curvature of a radial profile may be singular."""

MIN_SQUARED_DIAMETER = 1e-300
"""Prevents division by zero for a cell that is a single point."""


@dataclass(frozen=True, eq=False)
class ExpansionNorm:
    """A pointwise norm of h, for (n, d) `nodes` and (n, T, k) `coef`.

    `evaluate_norm` maps (m, d) points to their (m,) norms, at a `cost` per point that is measured in kernel
    evaluations. The norm must be at most the sum of the l_`exponent` norms of the k columns of h.
    """

    kernel: Kernel
    nodes: Array
    coef: Array
    exponent: float
    evaluate_norm: Callable[[Array], Array]
    cost: float


def build_adjoint_norm(kernel: Kernel, nodes: Array, coef: Array, exponent: float) -> ExpansionNorm:
    """Return the l_`exponent` norm of h for (n, T) `coef`."""

    def evaluate_norm(points: Array) -> Array:
        return compute_vector_norms(kernel.apply_adjoint(nodes, points, coef), exponent)

    cost = len(nodes) * (1 + coef.shape[1] / MULTIPLY_ADDS_PER_EVALUATION)
    return ExpansionNorm(kernel, nodes, coef[:, :, None], exponent, evaluate_norm, cost)


class TermBounds:
    """Bounds on the contribution of one `term` to the norm of h, on the box from `low` to `high`.

    A bound that the properties of the atom do not prove is infinite.
    """

    def __init__(self, expansion: ExpansionNorm, term: Term, low: Array, high: Array) -> None:
        self.expansion = expansion
        self.term = term
        self.atom = term.atom
        self.low = low
        self.high = high
        self.dimension = len(low)
        self.block_size = self.atom.width(self.dimension)
        self.envelope = self.atom.envelope(self.dimension)
        self.peak = self.atom.peak(low, high) if self.atom.definite(self.dimension) else None

    @cached_property
    def coef(self) -> Array:
        """The coefficients times the adjoint of the term's matrix, of shape (n, block_size, T / block_size, k)."""
        node_count, _, column_count = self.expansion.coef.shape
        coef = self.expansion.coef.reshape(node_count, -1, self.block_size, column_count)
        matrix = self.term.matrix.conj()
        if matrix.ndim:
            return np.einsum("st,isak->iatk", matrix, coef)
        return matrix * coef.swapaxes(1, 2)

    def _bound_norm(self, entry_bounds: Array) -> Array:
        """Bound the norm, given (..., T / block_size, k) bounds that hold for each entry in a block of outputs."""
        exponent = self.expansion.exponent
        column_norms = compute_vector_norms(entry_bounds, exponent, axis=-2)
        return self.block_size ** (1 / exponent) * column_norms.sum(axis=-1)

    @cached_property
    def node_weights(self) -> Array:
        """For each node, the Lipschitz constant of the norm with respect to the atom's values at that node."""
        return self._bound_norm(abs(self.coef).sum(axis=1))

    @cached_property
    def rkhs_norm(self) -> float:
        """A Lipschitz constant of the norm with respect to the section k(., z), in the RKHS of the atom.

        Each entry of h(z) is the inner product of a component function f_j with a section, so the Cauchy-Schwarz
        inequality bounds it by ||f_j||.
        """
        nodes = self.expansion.nodes
        exponent = self.expansion.exponent
        node_count, block_size, block_count, column_count = self.coef.shape
        component_shape = (block_count, column_count)
        components = np.ascontiguousarray(self.coef).reshape(node_count * block_size, -1)
        diagonal = np.einsum("iaa->ia", self.atom.compute_diagonal_blocks(nodes)).real.reshape(-1, 1)
        triangle_bounds = (abs(components) * np.sqrt(abs(diagonal))).sum(axis=0)
        if node_count > MAX_RKHS_NORM_NODES:
            return float(self._bound_norm(triangle_bounds.reshape(component_shape)))

        node_values = multiply_atom(self.atom, nodes, nodes, components)
        squared_norms = abs(np.einsum("ij,ij->j", components.conj(), node_values)) + ROUNDING_RTOL * triangle_bounds**2
        componentwise_bound = float(self._bound_norm(np.sqrt(squared_norms).reshape(component_shape)))
        if len(triangle_bounds) > max(len(components), MAX_COLUMN_GRAM_ORDER):
            return componentwise_bound

        # By duality, the norm is the value of sum_j u_j f_j for some weights with |u_j| <= 1, so u* C u is at most the
        # sum of the magnitudes in the Gram matrix C of the f_j. For one column and exponent >= 2, even ||u||_2 <= 1,
        # and the largest row sum bounds the spectral radius of C.
        component_gram = multiply_matrices(components.conj().T, node_values)
        row_sums = abs(component_gram).sum(axis=1) + ROUNDING_RTOL * triangle_bounds * triangle_bounds.sum()
        squared_joint_bound = row_sums.max() if exponent >= 2 and column_count == 1 else row_sums.sum()
        return min(componentwise_bound, block_size ** (1 / exponent) * math.sqrt(squared_joint_bound))

    def _compute_moments(self, order: int) -> Array:
        """Return, for each axis, the largest squared RKHS norm of a section's derivative of this `order`."""
        if self.peak is None or not np.isfinite(self.peak).all() or self.atom.differentiability <= 2 * order:
            return np.full(self.dimension, math.inf)
        derivatives = [((axis,) * order, (axis,) * order) for axis in range(self.dimension)]
        values = self.atom.partials(self.peak[None], self.peak[None], derivatives)
        return abs(np.einsum("jaa->ja", values)).max(axis=1)

    @cached_property
    def moments(self) -> list[Array]:
        """The squared RKHS norms of the derivatives of orders 0, 1 and 2: the even spectral moments, if stationary."""
        return [self._compute_moments(order) for order in range(3)]

    @cached_property
    def is_piecewise_linear(self) -> bool:
        """Whether there is one input and each section is affine between consecutive knots."""
        if self.dimension > 1:
            return False
        is_triangular = self.envelope is not None and self.envelope.curvature_bound is None
        if self.atom.is_step or is_triangular:
            return True
        coordinates = np.r_[self.low, self.high, self.expansion.nodes[:, 0]]
        if not np.isfinite(coordinates).all():
            return False
        return self.atom.brownian(coordinates.min(), coordinates.max()) is not None

    @cached_property
    def damped_wave_curvature(self) -> float:
        """A bound on the second derivative between the nodes, if the atom is a sum of damped waves in one input."""
        form = self.atom.state_space() if self.dimension == 1 else None
        if form is None or form.order:
            return math.inf
        return sum(abs(amplitude) * (form.rate + abs(frequency)) ** 2 for frequency, amplitude in form.waves)

    @property
    def is_nonsmooth(self) -> bool:
        """Whether the sections are not known to be differentiable in the RKHS norm."""
        return not np.isfinite(self.moments[1]).all()

    @property
    def has_error_bound(self) -> bool:
        """Whether `bound_interpolation_error` is finite."""
        return (
            self.is_piecewise_linear
            or not self.is_nonsmooth
            or self.envelope is not None
            or self.damped_wave_curvature < math.inf
        )

    def compute_knots(self) -> Array:
        """Return the points of one input at which a section is not smooth. No cell may have one in its interior."""
        nodes = self.expansion.nodes[:, 0]
        if self.atom.is_step:
            return np.r_[nodes, np.nextafter(nodes, np.inf)]
        if self.envelope is not None and self.envelope.curvature_bound is None:
            return np.r_[nodes, nodes - self.envelope.scales, nodes + self.envelope.scales]
        if self.is_nonsmooth or self.is_piecewise_linear:
            return nodes
        return nodes[:0]

    def compute_global_bound(self) -> float:
        """Return an upper bound on the norm over the whole box."""
        weight_sum = float(self.node_weights.sum())
        if self.atom.is_step or not self.node_weights.any():
            return weight_sum
        max_diagonal = float(self.moments[0][0])
        if max_diagonal == math.inf:
            return math.inf
        triangle_bound = weight_sum * max_diagonal if self.atom.stationary else math.inf
        return min(triangle_bound, self.rkhs_norm * math.sqrt(max_diagonal))

    def compute_tail_bound(self, margin: Array) -> float:
        """Return an upper bound on the norm outside the bounding box of the nodes, padded by the (d,) `margin`."""
        if self.envelope is None:
            return self.compute_global_bound()
        min_distance = (margin / self.envelope.scales).min(keepdims=True)
        return float(self.node_weights.sum() * self.envelope.profile(min_distance)[0])

    def bound_interpolation_error(self, centers: Array, widths: Array) -> Array:
        """Return a (cells, d) array whose row sums bound the error in each cell; column j is due to `widths[:, j]`."""
        if self.is_piecewise_linear or not self.node_weights.any():
            return np.zeros(widths.shape)
        if not self.is_nonsmooth:
            errors = np.column_stack(
                [self._bound_smooth_error(axis, widths[:, axis]) for axis in range(self.dimension)]
            )
        elif self.envelope is None:
            return self.node_weights.sum() * self.damped_wave_curvature * widths**2 / 8
        else:
            errors = np.full(widths.shape, math.inf)
        per_node_cells = np.flatnonzero(self.select_per_node_cells(widths))
        for block in split_range(len(per_node_cells), MAX_BLOCK_ENTRIES // len(self.node_weights)):
            rows = per_node_cells[block]
            radial_errors = self._bound_radial_error(centers[rows], widths[rows])
            tighter_mask = radial_errors.sum(axis=1) < errors[rows].sum(axis=1)
            errors[rows[tighter_mask]] = radial_errors[tighter_mask]
        return errors

    def select_per_node_cells(self, widths: Array) -> Array:
        """Return the mask of cells whose error is summed over the nodes: all if nonsmooth, else the wide ones."""
        if self.envelope is None or self.is_piecewise_linear:
            return np.zeros(len(widths), bool)
        wide_mask = (widths / self.envelope.scales).max(axis=1) > WIDE_CELL_RATIO
        return self.is_nonsmooth | wide_mask

    def _bound_smooth_error(self, axis: int, widths: Array) -> Array:
        """Return the smaller of the triangle-inequality bound and the RKHS bound, which allows for cancellation."""
        widths, inverse_indices = np.unique(widths, return_inverse=True)
        first_moment = self.moments[1][axis]
        second_moment = self.moments[2][axis]
        # The second derivative of a stationary positive semi-definite kernel has its largest magnitude at lag 0.
        triangle_bound = self.node_weights.sum() * first_moment * widths**2 / 8 if self.atom.stationary else math.inf
        if second_moment < math.inf:
            chord_distances = math.sqrt(second_moment) * widths**2 / 8
        elif self.atom.stationary:
            chord_distances = self._bound_chord_distance(axis, widths)
        else:
            chord_distances = math.sqrt(first_moment) * widths / 2
        return np.minimum(triangle_bound, self.rkhs_norm * chord_distances)[inverse_indices]

    def _bound_chord_distance(self, axis: int, widths: Array) -> Array:
        """Bound the RKHS distance between the sections of a stationary atom and their chord over each of `widths`.

        For width w, it is at most the distance at the midpoint, sqrt(1.5 k(0) - 2 k(w / 2) + 0.5 k(w)), plus the same
        bound for w / 2. The recursion can stop at any depth with the Lipschitz bound sqrt(first moment) w / 2.
        """
        lags = np.outer(0.5 ** np.arange(BISECTION_DEPTH + 1), widths)
        points = np.zeros((lags.size, self.dimension))
        points[:, axis] = lags.ravel()
        origin = np.zeros((1, self.dimension))
        blocks = self.atom.compute_gram(points, origin).reshape(*lags.shape, self.block_size, -1)
        lag_values = np.einsum("lwaa->lwa", blocks).real
        origin_values = self.atom.compute_gram(origin).diagonal().real
        squared_distances = abs(1.5 * origin_values - 2 * lag_values[1:] + 0.5 * lag_values[:-1])
        midpoint_distances = np.sqrt(squared_distances + ROUNDING_RTOL * origin_values).max(axis=2)
        partial_sums = np.cumsum(np.vstack([np.zeros_like(widths), midpoint_distances]), axis=0)
        remainders = math.sqrt(self.moments[1][axis]) * lags / 2
        return (partial_sums + remainders).min(axis=0)

    def _bound_radial_error(self, centers: Array, widths: Array) -> Array:
        """Sum over the nodes the smaller of a section's curvature bound and its oscillation in each cell."""
        envelope = self.envelope
        assert envelope is not None and envelope.curvature_bound is not None
        nodes = self.expansion.nodes
        origin = nodes[0]  # subtracted before scaling, to avoid cancellation for large coordinates
        squared_widths = (widths / envelope.scales) ** 2
        diameters = np.sqrt(squared_widths.sum(axis=1, keepdims=True))
        center_distances = cdist((centers - origin) / envelope.scales, (nodes - origin) / envelope.scales)
        min_distances = np.maximum(center_distances - diameters / 2, MIN_DISTANCE)
        errors = envelope.curvature_bound(min_distances) * (diameters**2 / 8)

        close_pairs = np.nonzero(min_distances < diameters)
        max_distances = center_distances[close_pairs] + diameters[close_pairs[0], 0] / 2
        oscillations = envelope.profile(min_distances[close_pairs]) - envelope.profile(max_distances)
        errors[close_pairs] = np.minimum(errors[close_pairs], oscillations)
        cell_errors = np.einsum("ci,i->c", errors, self.node_weights)
        return cell_errors[:, None] * squared_widths / np.maximum(diameters**2, MIN_SQUARED_DIAMETER)
