"""The interfaces between the working-set solver and a design matrix D of m candidate centers, bound to its data.

All quantities are sums over the rows, not means. With `threshold` = W * reg, the problem is to minimize

    loss(Y - D C - b) + threshold * sum_j ||c_j||_p.

A dual point U is (n, T), includes the weights and has the sign of the residual: for the squared loss the optimal one
is w * (Y - D C - b). It is feasible if each score ||(D* U)_j||_q is at most `threshold`, and if its columns sum to zero
where there is an intercept. A `support` is an ascending array of candidate indices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from .._core.lasso.dense import Workspace
from ..kernels.base import Kernel
from ..records import Array
from .reduced import ReducedProblem

MIN_BATCH_SIZE = 20
"""With fewer new candidates per round, the passes over the data dominate the cost."""


def mask_scores(scores: Array, shortlist: Array) -> Array:
    """Return a copy of `scores` with zeros outside `shortlist`."""
    masked = np.zeros(len(scores))
    masked[shortlist] = scores[shortlist]
    return masked


class ResidualLoss(Protocol):
    """What a design needs of a convex loss. The squared loss is represented by None.

    `weights` is None, (n, 1) or (n, T).
    """

    def compute_value(self, residual: Array, weights: Array | None) -> float:
        """Return the weighted sum of the loss over the rows."""

    def compute_gradient(self, residual: Array, weights: Array | None) -> Array:
        """Return a subgradient with respect to `residual`, which is the dual point if the solver gives none."""

    def compute_dual_value(self, dual: Array, Y: Array, weights: Array | None, max_scale: float) -> float:
        """Return Re <t U, Y> - loss*(t U) for U = `dual`, at a t in [0, `max_scale`] where the conjugate is finite."""


@dataclass(frozen=True)
class Solution:
    """The coefficients (s, T) on a support, with exact zeros in inactive rows, and the name of their `solver`.

    `dual` (n, T) is a more accurate dual point than the residual gives. For the squared loss `intercept` is None, and
    the design computes it.
    """

    coef: Array
    solver: str = ""
    dual: Any = None
    intercept: Array | None = None


@dataclass(frozen=True)
class Evaluation:
    """The `loss` of a solution, its `intercept` (T,), and the `scores` (m,) of its dual point.

    `compute_dual_value(t)` is the dual objective with that point scaled by t, or by less if the loss requires it.
    """

    loss: float
    intercept: Array
    scores: Array
    compute_dual_value: Callable[[float], float]

    @classmethod
    def from_squared_loss(
        cls, loss: float, intercept: Array, scores: Array, target_product: float, squared_norm: float
    ) -> Self:
        """Build an evaluation from `target_product` = Re <U, Y> and `squared_norm` = sum |U|^2 / w."""
        return cls(loss, intercept, scores, lambda scale: scale * (target_product - scale * squared_norm / 2))

    def restrict_scores(self, shortlist: Array) -> Evaluation:
        """Return the evaluation in the problem whose only candidates are `shortlist`."""
        return replace(self, scores=mask_scores(self.scores, shortlist))

    def compute_lower_bound(self, threshold: float, max_score: float) -> float:
        """Return the dual objective after scaling the dual point so that `max_score` is at most `threshold`."""
        return self.compute_dual_value(threshold / max_score if max_score > threshold else 1.0)


class Design(ABC):
    """A design matrix and its data. No method returns an array of n rows, so the rows need not be in memory."""

    candidate_count: int
    output_count: int
    total_weight: float
    """W, the sum over the rows of each row's largest weight."""
    fits_intercept: bool
    dtype: np.dtype[Any]
    """The dtype of the coefficients."""
    kernel: Kernel
    """The kernel, for a design that has one."""
    centers: Array
    """The (m, d) candidates, for a design that has a kernel."""
    is_restricted = False
    """Whether the caller supplied the candidates, which otherwise are the inputs."""
    original_indices: Array | None = None
    """The index of each candidate in the caller's `X` or `centers`, or None if that is the identity."""
    batch_size: int = MIN_BATCH_SIZE
    """The number of new candidates that cost row-scale Newton about as much as one `evaluate_solution`."""
    selects_peaks = False
    """Whether `select_candidates` must select all new candidates, because it finds the local maxima of the scores."""
    scoring_cost = 0.0
    """The cost of scoring all candidates, in candidates of `evaluate_shortlist`; 0 if a shortlist saves nothing."""

    @cached_property
    def duplicate_labels(self) -> Array | None:
        """A label for each candidate, equal for near-duplicates; None if there are no known duplicates."""
        return None

    @cached_property
    def workspace(self) -> Workspace:
        """The buffers that the Newton steps of all rounds reuse."""
        return Workspace()

    @abstractmethod
    def evaluate_solution(
        self, support: Array, solution: Solution, q: float, loss: ResidualLoss | None = None
    ) -> Evaluation:
        """Compute the loss and the q-norm scores in one pass over the data, using `solution.dual` if it is set."""

    def evaluate_shortlist(
        self, shortlist: Array, support: Array, solution: Solution, q: float, loss: ResidualLoss | None
    ) -> Evaluation:
        """Evaluate the problem whose only candidates are `shortlist`, so that all other scores are zero."""
        return self.evaluate_solution(support, solution, q, loss).restrict_scores(shortlist)

    @abstractmethod
    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        """Reduce the squared loss to a problem of the size of `support`, with the intercept eliminated."""

    def compute_intercept(self, support: Array, solution: Solution) -> Array:
        """Return the optimal intercept for `solution` under the squared loss."""
        return self.evaluate_solution(support, solution, 2).intercept

    def select_candidates(self, support: Array, scores: Array, threshold: float) -> Array:
        """Select candidates to add among those with a score above `threshold`. `scores` is zero on `support`."""
        violators = np.flatnonzero(scores > threshold)
        violators = violators[np.argsort(-scores[violators])]
        return self.select_from_violators(violators, max(MIN_BATCH_SIZE, len(support) // 2))

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        """Select at most `max_count` of the `violators`, which are sorted by decreasing score."""
        return violators[:max_count]

    def prepare_path(self, fit_count: int) -> None:  # noqa: B027 (an optional hook)
        """Take into account that `fit_count` warm-started fits follow."""
