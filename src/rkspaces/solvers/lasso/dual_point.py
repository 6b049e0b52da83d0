"""The dual point of a sparse fit, as a lower bound on the objective of every function with centers in a domain.

The dual point U defines g(z) = sum_i K(x_i, z)* u_i, a function of B#, whose score at z is ||g(z)||_q. After scaling
so that the supremum of the score is at most W reg, it is feasible for all centers of the domain.
"""

import math
from collections.abc import Callable

import numpy as np

from ...designs.in_memory import InMemoryDesign
from ...theory.sections import build_adjoint_norm
from .working_set import SparseFit, WorkingSetSolver


class DualPoint:
    """The dual point of a `fit` of `working_set`. `score_function` evaluates and bounds its score."""

    def __init__(self, working_set: WorkingSetSolver, fit: SparseFit) -> None:
        design = working_set.design
        assert isinstance(design, InMemoryDesign)
        residual, _ = design.compute_residual(fit.support, fit.solution)
        values = design.compute_dual_point(residual, fit.solution, working_set.loss)
        scores = fit.evaluation.scores
        self.working_set = working_set
        self.design = design
        self.fit = fit
        self.centers = design.centers[fit.support]
        self.threshold = fit.reg * fit.penalty_derivative * design.total_weight
        self.max_candidate_score = float(scores.max())
        self.start_points = design.centers[np.r_[fit.support, scores.argmax()]]
        self.score_function = build_adjoint_norm(design.kernel, design.problem.X, values, working_set.q)

    def compute_lower_bound(self, max_score: float) -> float:
        """Bound the objective of every function whose centers are candidates or score at most `max_score`."""
        max_score = max(max_score, self.max_candidate_score)
        return self.fit.evaluation.compute_lower_bound(self.threshold, max_score) / self.design.total_weight

    def compute_gap(self, max_score: float) -> float:
        """Return the relative duality gap of the fit to `compute_lower_bound(max_score)`."""
        return compute_relative_gap(self.fit.report.objective, self.compute_lower_bound, max_score)


def compute_relative_gap(objective: float, compute_lower_bound: Callable[[float], float], max_score: float) -> float:
    """Return 1 - bound / `objective` for the lower bound at `max_score`, or infinity if that score is infinite."""
    if not objective:
        return 0.0
    if not max_score < math.inf:
        return math.inf
    return max(1 - compute_lower_bound(max_score) / objective, 0.0)
