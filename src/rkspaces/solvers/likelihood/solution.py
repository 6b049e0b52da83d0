"""The result of a maximization of the likelihood, and the interface of the searches that produce one."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ...data.problem import Problem
from ...factorizations.vecchia.factorization import VecchiaPlan
from ...kernels.base import Kernel
from ...records import Array


class LikelihoodSolution(NamedTuple):
    """The learned model. `noise` is the given standard deviation, or the learned (T,) one at a weight of 1.

    `log_prior` is relative to the mode of the prior. The (n, T) `robust_weights` multiply the weights of the
    observations, and are None unless the noise is heavy-tailed. `vecchia_plan` holds the conditioning sets of
    the last search with `neighbors`.
    """

    kernel: Kernel
    noise: Array
    log_likelihood: float
    converged: bool
    iteration_count: int
    log_prior: float = 0.0
    robust_weights: Array | None = None
    vecchia_plan: VecchiaPlan | None = None

    @property
    def evidence(self) -> float:
        """The objective of the search: the log marginal likelihood plus the log prior."""
        return self.log_likelihood + self.log_prior


class StartHints(NamedTuple):
    """What a caller knows about a warm start.

    The length scales of the term at the index `changed_term` may be far from their optimum. The conditioning sets of
    `vecchia_plan` are kept while they suit the metric. The search is abandoned if it cannot reach `min_evidence`.
    """

    changed_term: int | None = None
    vecchia_plan: VecchiaPlan | None = None
    min_evidence: float = -np.inf


NO_HINTS = StartHints()


class LeaveOneOut(NamedTuple):
    """The (n, T) `residuals` of each observation given all others, and their `variances`, which include the noise."""

    residuals: Array
    variances: Array

    @classmethod
    def from_inverse_diagonal(cls, coef: Array, diagonal: Array) -> Self:
        """Build it from P y and the `diagonal` of the inverse covariance P, which is 0 at a missing value."""
        variances = 1 / np.where(diagonal > 0, diagonal, np.inf)
        return cls(coef * variances, variances)


class Search(Protocol):
    """A method of maximizing a Gaussian likelihood. A known `noise` is (T,) or (n, T), and replaces the weights."""

    def maximize_likelihood(
        self, kernel: Kernel, problem: Problem, noise: Array | None, start_noise: Any = None
    ) -> LikelihoodSolution:
        """Search from several starts, or from `kernel` and `start_noise` alone if that is given."""

    def compute_log_likelihood(self, kernel: Kernel, problem: Problem, noise: Array) -> float:
        """Return the log marginal likelihood of a learned `kernel`."""

    def compute_leave_one_out(self, kernel: Kernel, problem: Problem, noise: Array) -> LeaveOneOut:
        """Return the leave-one-out distribution of each observation under a learned `kernel`."""
