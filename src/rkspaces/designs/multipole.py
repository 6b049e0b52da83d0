"""The design that scores its candidates by the fast multipole product, and still finds the largest score exactly."""

import numpy as np

from ..data.problem import Problem
from ..kernels.base import Atom, Kernel
from ..kernels.mapped import Mapped
from ..kernels.multipole import CategoryProduct, MultipoleMatern, accelerate_kernel, bound_product_errors
from ..kernels.transformed import Transformed
from ..linalg.arrays import compute_row_norms
from ..multipole.costs import ProductCosts
from ..multipole.planner import MIN_TOLERANCE, ProductSettings
from ..records import Array
from .estimated import ScoreEstimates, find_uncertain_scores, replace_uncertain_scores
from .in_memory import compute_batch_size
from .matrix_free import MatrixFreeDesign

INITIAL_TOLERANCE = {2: 1e-9, 3: 1e-6}
"""By dimension, the tolerance at which the product and the direct evaluations of a typical fit cost least."""

TOLERANCE_STEP = 1e-2
MIN_SAVED_PRODUCTS = 3
"""The tolerance is multiplied by this step if that saves direct evaluations worth this number of products."""

EXPECTED_PRODUCT_COUNT = 10
"""The number of products of a typical fit, over which the setup of the tree is amortized."""

MIN_BATCH_SIZE = 150
"""With fewer new candidates in a round, the additional rounds cost more than the smaller normal matrices save."""


class MultipoleDesign(MatrixFreeDesign):
    """A design whose scores are multipole estimates, except those that could be the largest."""

    def __init__(
        self, kernel: Kernel, problem: Problem, centers: Array | None, max_column_bytes: int, dimension: int
    ) -> None:
        super().__init__(kernel, problem, centers, max_column_bytes)
        self._plan_product(INITIAL_TOLERANCE[dimension])

    def _plan_product(self, tolerance: float) -> None:
        """Build the trees for `tolerance`, and update the costs that depend on them."""
        column_count = self.output_count * (2 if self.dtype.kind == "c" else 1)
        settings = ProductSettings(tolerance, column_count, EXPECTED_PRODUCT_COUNT)
        self._tolerance = tolerance
        self._fast_kernel = accelerate_kernel(self.kernel, settings)
        cost_ratios = [
            _estimate_cost_ratio(atom, self.centers, self.problem.X, column_count)
            for atom, _ in self._fast_kernel.terms
            if atom.compute_rank(self.centers[:1]) is None
        ]
        self.scoring_cost = self.candidate_count * float(np.mean(cost_ratios))
        if not np.isfinite(self._bound_errors(np.ones(self.problem.Y.shape), 2)).all():
            self.scoring_cost += self.candidate_count
        self.batch_size = max(MIN_BATCH_SIZE, compute_batch_size(self.scoring_cost, len(self.problem.Y), self.width))

    def _bound_errors(self, dual: Array, q: float) -> Array:
        return bound_product_errors(self._fast_kernel, self.problem.X, self.centers, dual, q, adjoint=True)

    def estimate_scores(self, dual: Array, q: float) -> ScoreEstimates:
        """Return the scores by the multipole product, and the bounds on their errors."""
        correlations = self._fast_kernel.apply_adjoint(self.problem.X, self.centers, dual)
        return ScoreEstimates(compute_row_norms(correlations, q), self._bound_errors(dual, q))

    def compute_scores(self, dual: Array, q: float) -> Array:
        candidates = np.arange(self.candidate_count)
        while True:
            estimates = self.estimate_scores(dual, q)
            uncertain_mask = find_uncertain_scores(self, candidates, estimates, dual, q)
            scores, error_bounds = estimates
            separable_mask = uncertain_mask & (scores + TOLERANCE_STEP * error_bounds < scores.max())
            if separable_mask.sum() <= MIN_SAVED_PRODUCTS * self.scoring_cost or self._tolerance <= MIN_TOLERANCE:
                return replace_uncertain_scores(self, candidates, estimates, uncertain_mask, dual, q)
            self._plan_product(max(TOLERANCE_STEP * self._tolerance, MIN_TOLERANCE))


def _estimate_cost_ratio(atom: Atom, targets: Array, sources: Array, column_count: int) -> float:
    """Return the cost of the product with an accelerated `atom`, relative to the direct product."""
    match atom:
        case MultipoleMatern():
            product = atom.find_product(targets, sources)
            if product is not None:
                entry_cost = ProductCosts(targets.shape[1], column_count, 1).entry_cost
                return product.cost / (entry_cost * len(targets) * len(sources))
        case CategoryProduct():
            return _estimate_cost_ratio(atom.factors[0], targets, sources, column_count)
        case Mapped():
            return _estimate_cost_ratio(atom.base, *atom.map_point_sets(targets, sources), column_count)
        case Transformed():
            images = atom.compute_images(targets), atom.compute_images(sources)
            return _estimate_cost_ratio(atom.base, *images, column_count)
    return 1.0
