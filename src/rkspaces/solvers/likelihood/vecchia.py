"""The block Vecchia likelihood, whose cost is linear in the number of rows."""

import numpy as np

from ...data.problem import Problem
from ...data.subsampling import sample_clustered_rows
from ...factorizations.base import Factorization
from ...factorizations.vecchia.factorization import Perturbation, VecchiaPlan, estimate_information
from ...kernels.base import Kernel, Term
from ...records import Array
from ...vecchia.metric import compute_metric_distortion
from .hyperparameters import Hyperparameters, Model
from .objective import DIFFERENCE_STEP, Evaluation, Likelihood

MAX_METRIC_DISTORTION = 0.1
"""Conditioning sets are rebuilt once distances change by this relative amount, as when one of two inputs is stretched
by a third."""

MIN_SUBSET_ROWS_PER_TERM = 200
MIN_SUBSET_ROWS_PER_INPUT = 8
SUBSET_RATIO = 4
"""The size of the first subset of a search, whose likelihood is exact, and the ratio between the later ones."""

OBSERVATIONS_PER_TOL = 10
"""Beyond this number of observations the tolerance grows in proportion to them, as the approximation's error does."""


def build_likelihood(
    hyperparameters: Hyperparameters,
    problem: Problem,
    neighbor_count: int | None,
    is_distributed: bool = False,
    plan: VecchiaPlan | None = None,
) -> Likelihood:
    """Return the Vecchia likelihood, or the exact one if `neighbor_count` is None or includes every other row.

    An earlier `plan` with this `neighbor_count` provides the first conditioning sets.
    """
    if neighbor_count is None or neighbor_count >= len(problem.X) - 1:
        return Likelihood(hyperparameters, problem)
    likelihood = VecchiaLikelihood(hyperparameters, problem, neighbor_count, is_distributed)
    if plan is not None and plan.neighbor_count == neighbor_count and plan.has_points(problem.X):
        likelihood.plan = plan
    return likelihood


def _find_changed_terms(kernel: Kernel, perturbed: Kernel) -> dict[int, Term]:
    """Return the summands of `perturbed` that differ from those of `kernel`, with its atoms where they are equal."""
    terms = {}
    for index, (old, new) in enumerate(zip(kernel.summands, perturbed.summands)):
        if new.atom != old.atom:
            terms[index] = new
        elif not np.array_equal(new.matrix, old.matrix):
            terms[index] = Term(old.atom, new.matrix)
    return terms


class VecchiaLikelihood(Likelihood):
    """The likelihood with each block of rows conditioned on `neighbor_count` near rows of earlier blocks.

    The conditioning sets change only in `adapt_to_model`, so that the objective of a local search is smooth.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, problem: Problem, neighbor_count: int, is_distributed: bool = False
    ) -> None:
        self.plan = VecchiaPlan(hyperparameters.kernel, neighbor_count, is_distributed=is_distributed)
        super().__init__(hyperparameters, problem)

    def build_schedule(self) -> list[Likelihood]:
        """Return the likelihoods of growing nested subsets of the rows, and then this one.

        The first is exact, because the metric of the conditioning sets is not known before the length scales are.
        """
        hyperparameters = self.hyperparameters
        problem = self.problem
        n, d = problem.X.shape
        min_rows = max(MIN_SUBSET_ROWS_PER_TERM * len(hyperparameters.kernel.summands), MIN_SUBSET_ROWS_PER_INPUT * d)
        schedule: list[Likelihood] = [self]
        for exponent in range(1, round(np.log(n / min_rows) / np.log(SUBSET_RATIO))):
            problem = problem.select_rows(sample_clustered_rows(problem, n // SUBSET_RATIO**exponent))
            schedule.insert(0, build_likelihood(hyperparameters, problem, self.plan.neighbor_count))
        return [Likelihood(hyperparameters, problem.select_rows(sample_clustered_rows(problem, min_rows))), *schedule]

    def scale_tolerance(self, tol: float) -> float:
        """Return the gain in log-likelihood below which a search with the option `tol` stops."""
        return tol * self.observation_count / OBSERVATIONS_PER_TOL

    def check_memory(self) -> None:
        """Do nothing, since each pass over the blocks checks its own memory."""

    def factorize_model(self, model: Model) -> Factorization:
        return self.plan.factorize_system(self.build_system(model))

    def adapt_to_model(self, x: Array) -> bool:
        plan = self.plan
        kernel = self.hyperparameters.decode_model(x).kernel
        if compute_metric_distortion(kernel, plan.metric_kernel, self.problem.X) <= MAX_METRIC_DISTORTION:
            return False
        self.plan = VecchiaPlan(kernel, plan.neighbor_count, is_distributed=plan.is_distributed)
        return True

    def compute_relative_residual(self, x: Array, rhs: Array, coef: Array) -> float:
        """Return 0, since no system on all rows is solved."""
        return 0.0

    def compute_information(self, evaluation: Evaluation) -> Array:
        """Estimate the information matrix from forward differences of the covariances of a sample of blocks."""
        x = evaluation.x
        output_count = self.targets.shape[1]
        steps = np.where(x + DIFFERENCE_STEP <= self.hyperparameters.high, DIFFERENCE_STEP, -DIFFERENCE_STEP)
        models = [self.hyperparameters.decode_model(x + step) for step in np.diag(steps)]
        noise_ratios = np.array([model.noise_variances for model in models]) / evaluation.model.noise_variances
        noise_ratios = np.broadcast_to(noise_ratios, (len(x), output_count))
        perturbations = [
            Perturbation(_find_changed_terms(evaluation.model.kernel, model.kernel), ratios)
            for model, ratios in zip(models, noise_ratios)
        ]
        information = estimate_information(evaluation.factorization, evaluation.rhs, perturbations)
        return self.density_exponent * (information + information.T) / (2 * np.outer(steps, steps))
