"""Candidate models: their hyperparameters, their penalized evidence, and the likelihood solver that each can afford."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._resources import memory_limit
from ..data.problem import Problem
from ..factorizations.vecchia.factorization import VecchiaPlan
from ..kernels.base import Kernel, Term, build_kernel
from ..records import Array
from ..solvers.likelihood.learn import learn_hyperparameters
from ..solvers.likelihood.solution import StartHints
from ..statespace.model import is_series

PARAMETER_PENALTY = 1.5
"""The log likelihood that each hyperparameter must gain: between the penalties of the AIC and the BIC."""

NEIGHBOR_COUNT = 64
MIN_NEIGHBOR_COUNT = 16
"""The conditioning rows of the Vecchia likelihood. Coupled outputs take fewer, since each row holds T observations."""

LOW_RANK_NEIGHBOR_COUNT = 40
"""The conditioning rows under a low-rank covariance, at which a block's cubic cost about equals its overhead."""

MIN_ROWS_PER_NEIGHBOR = 4
"""With fewer rows for each conditioning row, the Vecchia likelihood is no cheaper than the exact one."""

COUPLED_ORDER_FACTOR = 2
"""Coupled outputs stay dense up to this multiple of the order, since their Vecchia likelihood is less accurate."""

DENSE_BYTES_PER_ENTRY = 32
"""The memory of a dense likelihood for each entry of the covariance matrix."""


@dataclass(frozen=True)
class Effort:
    """The largest order of a dense likelihood, and the `tol` and `max_iter` of its maximization.

    The searches of the Vecchia likelihood and of a low-rank covariance multiply their tolerance by the size of the
    problem, so they take `relative_tol`.
    """

    max_dense_order: int
    tol: float
    relative_tol: float
    max_iter: int


SCREENING = Effort(max_dense_order=350, tol=0.3, relative_tol=0.02, max_iter=15)
"""Compares candidates, for which a difference below one unit of log likelihood is immaterial."""

FINISHING = Effort(max_dense_order=1_200, tol=0.1, relative_tol=0.01, max_iter=40)
"""Refines the selected candidate on all rows."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A `kernel` and the (T,) `noise` at a weight of 1. `evidence` is -inf until they are fitted.

    A matrix-valued kernel couples the outputs, through `rank` factors if that is set, or through one
    amplitude for each component if it `has_principal_components`. Outputs under a scalar kernel share their noise
    level. `robust_weights` are the (n, T) factors on the weights that heavy-tailed noise implies.
    `bounds` constrain the kernel's parameters. In a start, `changed_term` indexes a term of a new form.
    `vecchia_plan` holds the conditioning sets of the last fit, which the next one keeps while they suit its metric.
    """

    kernel: Kernel
    noise: Array | None = None
    evidence: float = -math.inf
    rank: int | None = None
    has_principal_components: bool = False
    is_robust: bool = False
    robust_weights: Array | None = None
    bounds: Mapping[str, Any] | None = None
    changed_term: int | None = None
    vecchia_plan: VecchiaPlan | None = None

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms of the kernel, in which the factors and the diagonal of a low-rank covariance are one term."""
        return self.kernel.summands if self.rank is None else self.kernel.terms

    @property
    def parameter_count(self) -> int:
        """The number of hyperparameters."""
        count = 1 + self.is_robust
        for atom, matrix in self.terms:
            count += sum(np.size(atom.parameters[name]) for name in atom.learnable)
            if not matrix.ndim or self.has_principal_components:
                count += 1
            elif self.rank is None:
                count += len(matrix) * (len(matrix) + 1) // 2
            else:
                count += len(matrix) * (self.rank + 1)
        if self.has_principal_components:
            count += len(self.fitted_noise) - 1
        if not self.kernel.is_scalar:
            count += len(self.fitted_noise) - 1
        return int(count)

    @property
    def score(self) -> float:
        """The evidence minus the penalty for the hyperparameters."""
        return self.evidence - PARAMETER_PENALTY * self.parameter_count

    @property
    def fitted_noise(self) -> Array:
        """The `noise` of a fitted candidate."""
        assert self.noise is not None
        return self.noise

    def apply_robust_weights(self, problem: Problem) -> Problem:
        """Return the `problem` of the fit, with its outliers downweighted."""
        if self.robust_weights is None:
            return problem
        return replace(problem, weights=problem.entry_weights * self.robust_weights)


def plan_neighbors(kernel: Kernel, problem: Problem, effort: Effort) -> int | None:
    """Return the neighbor count of the Vecchia likelihood, or None if the exact likelihood is affordable."""
    row_count = 1 + np.count_nonzero(np.diff(problem.X, axis=0).any(axis=1))  # sorted replicates are solved together
    coupled_count = 1 if kernel.is_scalar else problem.Y.shape[1]
    neighbor_count = max(round(NEIGHBOR_COUNT / math.sqrt(coupled_count)), MIN_NEIGHBOR_COUNT)
    order = row_count * coupled_count
    max_order = effort.max_dense_order * min(coupled_count, COUPLED_ORDER_FACTOR)
    is_within_budget = order <= max_order and DENSE_BYTES_PER_ENTRY * order**2 <= memory_limit()
    if is_within_budget or row_count <= MIN_ROWS_PER_NEIGHBOR * neighbor_count or is_series(kernel, problem.X):
        return None
    return neighbor_count


def plan_candidate_neighbors(candidate: Candidate, problem: Problem, effort: Effort) -> int | None:
    """Return `plan_neighbors`, also for a low-rank covariance, whose algorithm must not depend on its rank."""
    if candidate.rank is None:
        return plan_neighbors(candidate.kernel, problem, effort)
    is_dense = COUPLED_ORDER_FACTOR * len(problem.X) <= effort.max_dense_order
    return None if is_dense else LOW_RANK_NEIGHBOR_COUNT


def fit_candidate(
    start: Candidate, problem: Problem, effort: Effort, fixed: list[str] | None = None, min_evidence: float = -math.inf
) -> Candidate:
    """Maximize the evidence from `start`, or from several starts at the scale of the data if it has no `noise`.

    The search from `start` is abandoned if its first steps do not reach `min_evidence`.
    """
    hints = StartHints()
    if start.noise is not None and start.rank is None:
        hints = StartHints(start.changed_term, start.vecchia_plan, min_evidence)
    is_factored = start.rank is not None
    neighbors = plan_candidate_neighbors(start, problem, effort)
    solution = learn_hyperparameters(
        build_kernel(start.terms) if is_factored else start.kernel,
        problem,
        fixed=fixed,
        bounds=start.bounds,
        tied_noise=start.kernel.is_scalar,
        start_noise=start.noise,
        hints=hints,
        tol=effort.tol if neighbors is None and not is_factored else effort.relative_tol,
        max_iter=effort.max_iter,
        priors=True,
        robust=start.is_robust,
        rank=start.rank,
        neighbors=neighbors,
    )
    return replace(
        start,
        kernel=solution.kernel,
        noise=solution.noise,
        evidence=solution.evidence,
        vecchia_plan=solution.vecchia_plan,
        changed_term=None,
        robust_weights=solution.robust_weights,
    )
