"""The cost model of the fast multipole product, in nanoseconds on one AVX2 core. Only the ratios matter."""

from dataclasses import dataclass

import numpy as np

from .._core.gram import VARIANTS
from ..records import Array
from .translation import Translation

LANE_COUNT = 32 if "avx512" in VARIANTS else 8
"""The tile product pads its targets to a multiple of this number."""

SYMMETRIC_COST_RATIO = 0.6
"""The cost of a direct product that evaluates each pair once, relative to the general one."""

KERNEL_VALUE_COST = 2.3
TILE_COLUMN_COST = 0.12
"""For each pair of points and column of the result."""
NEAR_PAIR_COST = 30.0
FAR_PAIR_COST = 20.0
MULTIPLY_ADD_COST = 0.07
GATHER_COST = 1.0
"""For each coefficient that a translation reads and writes."""
BASIS_VALUE_COST = 1.0
MATRIX_ENTRY_COST = 5.0
"""For each entry of the tensor from which a translation matrix is taken."""
PLANNING_COSTS = {2: 2e5, 3: 1e6}
"""Of choosing the size of one translation, by dimension."""


@dataclass(frozen=True)
class ProductCosts:
    """The costs for `column_count` columns. Building a matrix is amortized over `product_count` products."""

    dimension: int
    column_count: int
    component_count: int
    product_count: int = 1

    @property
    def entry_cost(self) -> float:
        """The cost of one pair of points in a direct product."""
        return KERNEL_VALUE_COST + TILE_COLUMN_COST * self.column_count * self.component_count

    @property
    def planning_cost(self) -> float:
        return PLANNING_COSTS[self.dimension] / self.product_count

    @property
    def basis_cost(self) -> float:
        """The cost of one basis function at one point."""
        return BASIS_VALUE_COST + MULTIPLY_ADD_COST * self.column_count * self.component_count

    def estimate_direct_cost(self, target_counts: Array, source_counts: Array) -> Array:
        """Return the cost of multiplying each pair of boxes directly."""
        padded_counts = np.ceil(target_counts / LANE_COUNT) * LANE_COUNT
        return NEAR_PAIR_COST + self.entry_cost * padded_counts * source_counts

    def estimate_translation(self, sizes: Array | float) -> Array | float:
        """Return the cost of translating expansions of these `sizes`."""
        width = self.column_count * self.component_count
        return FAR_PAIR_COST + width * sizes * (GATHER_COST + MULTIPLY_ADD_COST * sizes)

    def estimate_far_field_cost(self, sizes: Array | float, point_counts: Array) -> Array:
        """Return the cost of each pair's translation, with its part of the moments and expansions of its points."""
        pairs_per_box = 6**self.dimension - 3**self.dimension
        return self.estimate_translation(sizes) + self.basis_cost / pairs_per_box * sizes * point_counts

    def estimate_build(self, translation: Translation) -> float:
        """Return the cost of building the matrix of a `translation`, for each product."""
        entry_count = self.component_count * (translation.max_degree + 1) ** (2 * self.dimension)
        return MATRIX_ENTRY_COST * entry_count / self.product_count

    def is_split_cheaper(self, target_counts: Array, source_counts: Array, child_size: float) -> Array:
        """Return where replacing adjacent boxes by their children costs less than multiplying them directly.

        On average one pair of children in 2**d is adjacent, and the others are translated.
        """
        child_count = 2**self.dimension
        target_children = np.minimum(target_counts, child_count)
        source_children = np.minimum(source_counts, child_count)
        targets_per_child = target_counts / target_children
        sources_per_child = source_counts / source_children
        # The counts of the children vary, which on average pads half a chunk of lanes.
        padded_counts = np.maximum(targets_per_child + LANE_COUNT / 2, LANE_COUNT)
        near_costs = NEAR_PAIR_COST + self.entry_cost * padded_counts * sources_per_child
        far_costs = np.minimum(
            near_costs, self.estimate_far_field_cost(child_size, targets_per_child + sources_per_child)
        )
        split_costs = target_children * source_children * (near_costs + (child_count - 1) * far_costs) / child_count
        return split_costs < self.estimate_direct_cost(target_counts, source_counts)
