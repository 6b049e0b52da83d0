"""A search for a counterexample to (A4), over small sets of nodes and over the leave-one-out subsets of grids.

(A4) holds on a finite set exactly if it holds at each point with all other points as nodes, so one inverse of the Gram
matrix of a grid tests all its subsets.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..kernels.base import Kernel
from ..kernels.domains import Box, Domain, Points
from ..linalg.arrays import EPS, expand_block_indices
from ..linalg.decompositions import compute_singular_values
from ..records import Array
from .lebesgue import NEGLIGIBLE_ERROR
from .operator_norms import compute_norm_lower_bound, compute_norm_upper_bound

MAX_POOL_SIZE = 10
"""The number of points whose subsets are tested together. A finite domain up to this size is searched exhaustively."""

POOL_SIZES = ((6, MAX_POOL_SIZE), (16, 6), (math.inf, 4))
"""Pairs (largest block size T, pool size). The cost of a subset is cubic in T, so pools shrink as T grows."""

MAX_NODE_COUNT = 4
"""The size of the largest node set in a search that is not exhaustive."""

SCALE_COUNT = 13
SCALE_RATIO = 4.0
"""Pools are drawn at `SCALE_COUNT` scales with this ratio, because the length scale of the kernel is unknown."""

POOLS_PER_SCALE = 4
"""On a finite domain, the number of pools drawn before the size of the neighborhood is halved."""

MAX_CONDITION = 1e10
"""Node sets whose Gram matrix has a larger condition number are skipped."""

MIN_GRAM_NORM = 1e-200
"""The condition number is measured against at least this norm, so that Gram matrices near underflow are skipped."""

SOLVE_ERROR_FACTOR = 100
"""The relative error of the interpolation weights is taken to be this multiple of EPS times the condition number."""

CONTRACTION_TOL = 10 * NEGLIGIBLE_ERROR
"""A Lebesgue function counts as at most 1 if its upper bound, error included, is at most 1 plus this value."""

REFINED_CANDIDATE_COUNT = 16
"""The number of pairs (node set, point) for which the power iteration is run."""

TARGET_WITNESS_VALUE = 1.01
"""The search stops at the first value of the Lebesgue function above this one."""


MAX_GRID_SIZE = 33
MAX_GRID_ORDER = 400
"""A grid on an interval has this number of points, or fewer if its Gram matrix would have a larger order."""

MAX_DOMAIN_ORDER = 1000
"""The order of the largest Gram matrix of a finite domain that is inverted."""


class Witness(NamedTuple):
    """With `points[:-1]` as nodes, the Lebesgue function at `points[-1]` is at least `value`."""

    value: float
    points: Array


class NodeSubsets:
    """The cardinal blocks of each subset of `node_count` points of `pool`, evaluated at each point of `pool`.

    Subsets with an ill-conditioned Gram matrix are skipped; `is_complete` is true if none was.
    """

    def __init__(self, kernel: Kernel, pool: Array, node_count: int) -> None:
        size = kernel.get_block_size(pool.shape[1])
        pool_gram = kernel.compute_gram(pool)
        subsets = np.array(list(itertools.combinations(range(len(pool)), node_count)))
        rows = expand_block_indices(subsets.ravel(), size).reshape(len(subsets), -1)
        grams = pool_gram[rows[:, :, None], rows[:, None, :]]
        singular_values = np.linalg.svd(grams, compute_uv=False)
        largest = singular_values[:, 0]
        smallest = singular_values[:, -1]
        regular_mask = smallest * MAX_CONDITION > np.maximum(largest, MIN_GRAM_NORM)
        conditions = largest[regular_mask] / smallest[regular_mask]
        weights = np.linalg.solve(grams[regular_mask], pool_gram[rows[regular_mask]])
        weights = weights.reshape(-1, node_count, size, len(pool), size)
        self.pool = pool
        self.subsets = subsets[regular_mask]
        self.is_complete = bool(regular_mask.all())
        # Both arrays have one entry for each pair (subset, point of the pool), in row-major order.
        self.blocks = weights.transpose(0, 3, 1, 2, 4).reshape(-1, node_count, size, size)
        self.relative_errors = np.repeat(NEGLIGIBLE_ERROR + SOLVE_ERROR_FACTOR * EPS * conditions, len(pool))

    def find_witness(self, p: float) -> Witness | None:
        """Return the best of the pairs with the largest estimates, if its value exceeds 1 by more than its error."""
        non_node_mask = (self.subsets[:, :, None] != np.arange(len(self.pool))).all(axis=1)
        pairs = np.flatnonzero(non_node_mask)
        if not len(pairs):
            return None
        estimates = compute_norm_lower_bound(self.blocks[pairs], p, iterations=0) * (1 - self.relative_errors[pairs])
        candidates = pairs[np.argsort(-estimates)[:REFINED_CANDIDATE_COUNT]]
        values = compute_norm_lower_bound(self.blocks[candidates], p) * (1 - self.relative_errors[candidates])
        if values.max() > 1:
            subset_index, point_index = divmod(candidates[values.argmax()], len(self.pool))
            return Witness(float(values.max()), self.pool[[*self.subsets[subset_index], point_index]])
        return None

    def is_contractive(self, p: float) -> bool:
        """Return whether the Lebesgue function of each subset is at most 1 on the pool, up to rounding."""
        if not self.is_complete:
            return False
        upper_bounds = compute_norm_upper_bound(self.blocks, p) + self.relative_errors
        return bool((upper_bounds <= 1 + CONTRACTION_TOL).all())


def _select_pool_size(kernel: Kernel, domain: Domain) -> int:
    block_size = kernel.get_block_size(domain.dimension)
    return next(pool_size for max_block_size, pool_size in POOL_SIZES if block_size <= max_block_size)


def enumerate_node_subsets(kernel: Kernel, domain: Domain) -> list[NodeSubsets] | None:
    """Return all nonempty subsets of `domain`, grouped by size, or None if it has more points than one pool."""
    if not isinstance(domain, Points) or len(domain.X) > _select_pool_size(kernel, domain):
        return None
    return [NodeSubsets(kernel, domain.X, node_count) for node_count in range(1, len(domain.X) + 1)]


def _generate_finite_pools(X: Array, pool_size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield random subsets of shrinking neighborhoods of random rows of `X`."""
    scale_count = int(math.log2(1 + len(X) / pool_size))
    for pool_index in range(1 + POOLS_PER_SCALE * scale_count):
        squared_distances = ((X - rng.choice(X)) ** 2).sum(axis=1)
        neighbor_count = max(pool_size, len(X) >> (pool_index // POOLS_PER_SCALE))
        neighbors = np.argsort(squared_distances)[:neighbor_count]
        yield X[rng.permutation(neighbors)[:pool_size]]


def generate_pools(domain: Domain, pool_size: int) -> Iterator[Array]:
    """Yield sets of `pool_size` points at many scales. In a box they cluster at two corners or at the center."""
    rng = np.random.default_rng(0)
    if isinstance(domain, Points):
        yield from _generate_finite_pools(domain.X, pool_size, rng)
        return
    half_size = pool_size // 2
    for scale_index in range(SCALE_COUNT):
        unit_points = rng.uniform(size=(pool_size, domain.dimension))
        scale = SCALE_RATIO**-scale_index
        if isinstance(domain, Box):
            unit_points[[0, -1]] = 0  # these become the two corners
            near_corners = np.r_[scale * unit_points[:half_size], 1 - scale * unit_points[half_size:]]
            near_center = 0.5 + scale * (unit_points - 0.5)
            for fractions in (near_corners, near_center):
                yield np.clip(domain.low + (domain.high - domain.low) * fractions, domain.low, domain.high)
        else:
            centered_points = 2 * unit_points - 1
            yield centered_points * scale
            yield centered_points * SCALE_RATIO / scale


def _sample_node_subsets(kernel: Kernel, domain: Domain) -> Iterator[NodeSubsets]:
    """Yield the small proper subsets of each pool."""
    for pool in generate_pools(domain, _select_pool_size(kernel, domain)):
        max_node_count = min(len(pool) - 1, MAX_NODE_COUNT)
        for node_count in range(1, max_node_count + 1):
            yield NodeSubsets(kernel, pool, node_count)


def _compute_leave_one_out_blocks(kernel: Kernel, X: Array) -> tuple[Array, float] | None:
    """Return the (n, n, T, T) cardinal blocks of each point of `X` on the others, and their relative error.

    Return None if the Gram matrix is too large or ill-conditioned.
    """
    size = kernel.get_block_size(X.shape[1])
    if len(X) * size > MAX_DOMAIN_ORDER:
        return None
    gram = kernel.compute_gram(X)
    singular_values = compute_singular_values(gram)
    if not singular_values[-1] * MAX_CONDITION > max(singular_values[0], MIN_GRAM_NORM):
        return None
    inverse = np.linalg.inv(gram).reshape(len(X), size, len(X), size).transpose(2, 0, 1, 3)
    indices = np.arange(len(X))
    pivots = inverse[indices, indices]
    pivot_conditions = np.linalg.norm(inverse.reshape(len(X), -1), axis=1) / np.linalg.svdvals(pivots)[:, -1]
    condition = singular_values[0] / singular_values[-1] * pivot_conditions.max()
    if not condition < MAX_CONDITION:
        return None
    blocks = -inverse @ np.linalg.inv(pivots)[:, None]
    blocks[indices, indices] = 0
    return blocks, NEGLIGIBLE_ERROR + SOLVE_ERROR_FACTOR * EPS * condition


def has_dominant_inverse(kernel: Kernel, p: float, X: Array) -> bool:
    """Return whether the Lebesgue function is below 1 at each point of `X`, with the other points as nodes."""
    with np.errstate(divide="ignore"):
        leave_one_out = _compute_leave_one_out_blocks(kernel, X)
    if leave_one_out is None:
        return False
    blocks, relative_error = leave_one_out
    return bool(compute_norm_upper_bound(blocks, p).max() + relative_error < 1)


def _evaluate_witness(kernel: Kernel, p: float, points: Array) -> Witness:
    """Bound the Lebesgue function of the nodes `points[:-1]` at `points[-1]` from below."""
    gram = kernel.compute_gram(points[:-1])
    condition = np.linalg.cond(gram)
    if not condition < MAX_CONDITION:
        return Witness(0.0, points)
    size = len(gram) // (len(points) - 1)
    blocks = np.linalg.solve(gram, kernel.compute_gram(points[:-1], points[-1:])).reshape(1, -1, size, size)
    relative_error = NEGLIGIBLE_ERROR + SOLVE_ERROR_FACTOR * EPS * condition
    return Witness(float(compute_norm_lower_bound(blocks, p)[0] * (1 - relative_error)), points)


def _find_leave_one_out_witness(kernel: Kernel, p: float, X: Array) -> Witness | None:
    """Find the point of `X` with the largest Lebesgue function, and drop the nodes that do not increase it."""
    with np.errstate(divide="ignore"):
        leave_one_out = _compute_leave_one_out_blocks(kernel, X)
    if leave_one_out is None:
        return None
    blocks, relative_error = leave_one_out
    index = compute_norm_lower_bound(blocks, p, iterations=0).argmax()
    if compute_norm_lower_bound(blocks[index, None], p)[0] * (1 - relative_error) <= 1:
        return None
    ascending_nodes = np.argsort(abs(blocks[index]).max(axis=(1, 2)))
    witness = _evaluate_witness(kernel, p, X[[*ascending_nodes[ascending_nodes != index], index]])
    drop_count = (len(X) - 1) // 2
    while drop_count:
        candidate = _evaluate_witness(kernel, p, witness.points[drop_count:])
        if candidate.value >= witness.value:
            witness = candidate
        drop_count = min(drop_count, len(witness.points) - 1) // 2
    return witness if witness.value > 1 else None


def _generate_grids(kernel: Kernel, domain: Domain) -> Iterator[Array]:
    """Yield a finite `domain`, or uniform grids of one input at many scales, at the center and the ends."""
    if isinstance(domain, Points):
        yield domain.X
        return
    point_count = min(MAX_GRID_SIZE, MAX_GRID_ORDER // kernel.get_block_size(domain.dimension))
    if domain.dimension > 1 or point_count <= MAX_NODE_COUNT:
        return
    unit_grid = np.linspace(0, 1, point_count)[:, None]
    for scale in SCALE_RATIO ** -np.arange(SCALE_COUNT):
        if not isinstance(domain, Box):
            yield unit_grid * scale
            yield unit_grid * SCALE_RATIO / scale
            continue
        # The grid with both ends finds couplings between them. The central grid suits a kernel that is 0 at an end.
        near_low = scale * unit_grid
        near_ends = np.unique(np.r_[near_low[::2], 1 - near_low[::2]], axis=0)
        for fractions in (near_low, 1 - near_low, near_ends, 0.5 + scale * (unit_grid[1:-1] - 0.5)):
            yield np.clip(domain.low + (domain.high - domain.low) * fractions, domain.low, domain.high)


def find_lebesgue_witness(kernel: Kernel, p: float, domain: Domain) -> Witness | None:
    """Search `domain` for nodes and a point at which the Lebesgue function exceeds 1."""
    groups: Iterable[NodeSubsets] = enumerate_node_subsets(kernel, domain) or _sample_node_subsets(kernel, domain)
    best_witness = None
    for subsets in groups:
        witness = subsets.find_witness(p)
        if witness is not None and (best_witness is None or witness.value > best_witness.value):
            best_witness = witness
        if best_witness is not None and best_witness.value > TARGET_WITNESS_VALUE:
            break
    if best_witness is not None:
        return best_witness
    witnesses = (_find_leave_one_out_witness(kernel, p, grid) for grid in _generate_grids(kernel, domain))
    return next((witness for witness in witnesses if witness is not None), None)
