"""The Lebesgue function L(z) = ||K[x]^-1 K(x, z)||_{p,1} of a set of nodes, and its supremum."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._resources import require_memory, split_range
from ..data.conversion import copy_readonly
from ..data.duplicates import find_unique_rows
from ..kernels.base import Kernel
from ..kernels.domains import Domain, Points
from ..linalg.lu import BalancedLU
from ..records import Array, Bounds, IllConditionedError
from . import markov
from .domains import get_bounding_box
from .operator_norms import POWER_ITERATIONS, compute_norm_lower_bound, compute_norm_upper_bound
from .sections import MAX_BLOCK_ENTRIES, MULTIPLY_ADDS_PER_EVALUATION, ExpansionNorm
from .supremum import StoppingCriteria, bound_supremum

NEGLIGIBLE_ERROR = 1e-10
"""A relative error of a linear solve up to this value does not widen the bounds."""

MATRIX_COPY_COUNT = 6
"""The peak memory of a factorization, or of the bounds for one term, in Gram matrices."""

MIN_SOLVE_COLUMNS = 256
"""The minimum number of right-hand sides per solve for a scalar kernel, which keeps LAPACK efficient."""

NORM_COST = 10
"""The cost per interpolation weight of one pass of a norm computation, in kernel evaluations."""


class LebesgueValues(NamedTuple):
    """Pointwise bounds `lower` <= L <= `upper`, each of shape (m,). They are equal where L is computed exactly."""

    lower: Array
    upper: Array


def factorize_node_gram(kernel: Kernel, nodes: Array) -> BalancedLU:
    """Factorize the Gram matrix of `nodes`, or raise IllConditionedError if it is singular in double precision."""
    order = len(nodes) * kernel.get_block_size(nodes.shape[1])
    byte_count = MATRIX_COPY_COUNT * kernel.dtype.itemsize * order**2
    require_memory(byte_count, f"interpolation on {len(nodes):,} points", "use fewer rows of X")
    factorization = BalancedLU(kernel.compute_gram(nodes))
    if not factorization.is_invertible:
        raise IllConditionedError(
            "the Gram matrix of X is singular in double precision, so (A1) fails at X; remove near-duplicate rows and "
            "rows at which the kernel vanishes, or use a less smooth kernel or a shorter length_scale"
        )
    return factorization


def remove_matrix_factor(kernel: Kernel) -> Kernel:
    """Return k if `kernel` is k * A for a scalar k and an invertible A, and otherwise `kernel` itself.

    Both have the same Lebesgue function (Lemma 5.4).
    """
    factors = kernel.split_separable()
    if factors is None:
        return kernel
    base_kernel, matrix = factors
    if base_kernel.is_scalar and BalancedLU(np.atleast_2d(matrix)).is_invertible:
        return base_kernel
    return kernel


def _widen_bounds(lower: Array, upper: Array, relative_error: float) -> LebesgueValues:
    """Widen the bounds by the `relative_error` of an ill-conditioned solve."""
    if relative_error <= NEGLIGIBLE_ERROR:
        relative_error = 0.0
    return LebesgueValues(np.minimum(lower, upper) * (1 - relative_error), upper * (1 + relative_error))


class CardinalBasis:
    """The blocks B_i(z) with K(x, z) = sum_i K(x, x_i) B_i(z) at each node x. L(z) is their (p, 1) norm."""

    def __init__(self, kernel: Kernel, p: float, nodes: Array) -> None:
        self.kernel = kernel
        self.p = p
        self.nodes = nodes
        self.block_size = kernel.get_block_size(nodes.shape[1])
        self.factorization = factorize_node_gram(kernel, nodes)

    def _compute_norms(self, bound_norm: Callable[[Array, float], Array], points: Array) -> Array:
        """Apply `bound_norm` to the blocks at each of the `points`. For scalar blocks the norm is exact."""
        node_count = len(self.nodes)
        size = self.block_size
        batch_size = max(MAX_BLOCK_ENTRIES // (node_count * size**3), MIN_SOLVE_COLUMNS // size**2)
        norms = np.empty(len(points))
        for rows in split_range(len(points), batch_size):
            weights = self.factorization.solve_system(self.kernel.compute_gram(self.nodes, points[rows]))
            if size == 1:
                norms[rows] = abs(weights).sum(axis=0)
            else:
                blocks = weights.reshape(node_count, size, -1, size).transpose(2, 0, 1, 3)
                norms[rows] = bound_norm(blocks, self.p)
        return norms

    def compute_upper_bounds(self, points: Array) -> Array:
        """Return upper bounds on L at `points`, without an allowance for the error of the solve."""
        return self._compute_norms(compute_norm_upper_bound, points)

    def compute_bounds(self, points: Array) -> LebesgueValues:
        """Return lower and upper bounds on L at `points`."""
        upper = self.compute_upper_bounds(points)
        lower = upper if self.block_size == 1 else self._compute_norms(compute_norm_lower_bound, points)
        return _widen_bounds(lower, upper, self.factorization.relative_error)

    def build_expansion_norm(self) -> ExpansionNorm:
        """Return the upper bound on L as the norm of an expansion whose coefficients are the inverse Gram matrix."""
        node_count = len(self.nodes)
        order = node_count * self.block_size
        byte_count = MATRIX_COPY_COUNT * self.kernel.dtype.itemsize * order**2 * (len(self.kernel.terms) + 1)
        require_memory(
            byte_count,
            f"the Lebesgue constant of {node_count:,} points",
            "use fewer rows of X, or pass rk.Points as domain",
        )
        inverse = self.factorization.solve_system(np.eye(order))
        coef = inverse.conj().T.reshape(node_count, self.block_size, order)
        norm_pass_count = 1 if self.block_size == 1 else 1 + POWER_ITERATIONS
        cost_per_weight = NORM_COST * norm_pass_count + order / MULTIPLY_ADDS_PER_EVALUATION
        cost = order * self.block_size * cost_per_weight
        return ExpansionNorm(self.kernel, self.nodes, coef, 1, self.compute_upper_bounds, cost)


def _evaluate_closed_form(kernel: Kernel, nodes: Array, points: Array) -> LebesgueValues | None:
    """Evaluate L in O((n + m) log n) if `kernel` has one input and interpolation weights on two nodes."""
    if nodes.shape[1] > 1 or not kernel.is_scalar:
        return None
    x = np.sort(nodes[:, 0])
    z = points[:, 0]
    if (rate := markov.get_exponential_rate(kernel)) is not None:
        values = markov.evaluate_exponential_lebesgue(rate, x, z)
        return LebesgueValues(values, values.copy())
    if markov.is_step_kernel(kernel):
        values = (z <= x[-1]).astype(float)
        return LebesgueValues(values, values.copy())
    form = markov.compute_brownian_form(kernel, z.min(initial=x[0]), z.max(initial=x[-1]))
    if form is None or not form.rate:
        return None
    # L is 1 between the nodes. Outside them, only the two outermost nodes have weights.
    outermost_nodes = np.unique(x[[0, -1]])[:, None]
    lower, upper = CardinalBasis(kernel, 1, outermost_nodes).compute_bounds(points)
    interior_mask = (x[0] <= z) & (z <= x[-1])
    return LebesgueValues(np.where(interior_mask, 1.0, lower), np.where(interior_mask, 1.0, upper))


def _remove_duplicate_nodes(nodes: Array) -> Array:
    unique_indices, _ = find_unique_rows(nodes)
    return nodes[unique_indices]


def evaluate_lebesgue_function(kernel: Kernel, p: float, nodes: Array, points: Array) -> LebesgueValues:
    """Return bounds on L at (m, d) `points`. A repeated node counts once."""
    kernel = remove_matrix_factor(kernel)
    nodes = _remove_duplicate_nodes(nodes)
    values = _evaluate_closed_form(kernel, nodes, points)
    if values is not None:
        return values
    return CardinalBasis(kernel, p, nodes).compute_bounds(points)


def _find_closed_form_candidates(kernel: Kernel, nodes: Array, domain: Domain) -> Array | None:
    """Return the nodes and endpoints in `domain`, which include the maximizer of L if it has a closed form."""
    if domain.dimension > 1:
        return None
    endpoints = get_bounding_box(domain)
    is_defined_on_reals = markov.get_exponential_rate(kernel) is not None or markov.is_step_kernel(kernel)
    if not is_defined_on_reals and np.isinf(np.array(endpoints)).any():
        return None
    points = np.vstack([nodes[domain.contains(nodes)], *endpoints])
    return points[np.isfinite(points[:, 0])]


def _bound_maximum(values: LebesgueValues, points: Array) -> Bounds:
    """Return bounds on the maximum of L over `points`, given its `values` there."""
    best_point = points[values.lower.argmax()]
    return Bounds(float(values.lower.max()), float(values.upper.max()), copy_readonly(best_point))


def bound_lebesgue_constant(
    kernel: Kernel, p: float, nodes: Array, domain: Domain, criteria: StoppingCriteria
) -> Bounds:
    """Return bounds on the supremum of L over `domain`."""
    kernel = remove_matrix_factor(kernel)
    nodes = _remove_duplicate_nodes(nodes)
    if isinstance(domain, Points):
        return _bound_maximum(evaluate_lebesgue_function(kernel, p, nodes, domain.X), domain.X)
    candidates = _find_closed_form_candidates(kernel, nodes, domain)
    if candidates is not None and (values := _evaluate_closed_form(kernel, nodes, candidates)) is not None:
        return _bound_maximum(values, candidates)

    basis = CardinalBasis(kernel, p, nodes)
    bounds = bound_supremum(basis.build_expansion_norm(), domain, criteria)
    assert bounds.at is not None
    # The search maximizes an upper bound on L, so its attained value is not a lower bound on L.
    lower = basis.compute_bounds(bounds.at[None]).lower
    upper = _widen_bounds(np.zeros(1), np.array([bounds.upper]), basis.factorization.relative_error).upper
    return Bounds(float(lower[0]), float(upper[0]), bounds.at)
