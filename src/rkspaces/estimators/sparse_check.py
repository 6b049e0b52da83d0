"""The comparison of a sparse model with the ridge posterior, and the compressed ridge model that may replace it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem, apply_noise, apply_weights
from ..data.subsampling import permute_rows, sample_covering_rows
from ..records import Array
from ..selection.splits import Split, compute_squared_error
from ..solvers.centers.fit import solve_compressed_ridge
from ..solvers.lasso.model import SparseModel
from ..solvers.likelihood.robust import compute_observation_noise
from ..solvers.ridge.posterior import ExactPosterior
from ..solvers.ridge.solve import RidgeSolution
from ..statespace.model import is_series
from .fitting import fit_by_cost
from .held_out import MIN_SAMPLE_ROWS, predict_values, solve_loosely
from .model_selection import SelectedModel, average_outputs

MAX_REFERENCE_ORDER = 2_500
"""The order of the dense systems of the ridge model."""

PROBE_ROW_COUNT = 200
"""The number of training rows at which the models are compared, of midpoints, and of rows with missing values."""

MAX_DISCREPANCY = 0.3
MAX_SAMPLED_DISCREPANCY = 2.0
"""A sparse model is far worse if its mean squared distance to the ridge mean is this multiple of the tolerance.

A ridge model on a sample of the rows is itself about one tolerance from that on all rows.
"""

NEGLIGIBLE_VARIANCE = 1e-4
"""The tolerance is the ridge model's predictive variance, plus this fraction of the variance of the output."""

MIN_IMPROVEMENT_FACTOR = 2
"""The compressed ridge model replaces a sparse one if it is this many times closer to the ridge mean."""


class _Probes(NamedTuple):
    """The ridge `mean` at some `points`, and (k, m, T) `weights` that give k relative mean squared distances."""

    points: Array
    mean: Array
    weights: Array


class RidgeReference:
    """The posterior of a selected `model` of standardized outputs, which allows `center_count` centers at most."""

    def __init__(self, model: SelectedModel, center_count: int) -> None:
        self.model = model
        problem = model.problem
        self.kernel = model.build_offset_covariance(np.ones(problem.Y.shape[1]))
        self.center_count = center_count
        self.max_row_count = max(MAX_REFERENCE_ORDER // model.coupled_output_count, MIN_SAMPLE_ROWS)
        if is_series(self.kernel, problem.X):
            self.max_row_count = len(problem.X)

    def _solve_sample(self, problem: Problem) -> RidgeSolution:
        """Return the ridge fit on an affordable sample of the rows of `problem`."""
        sample = problem.select_rows(sample_covering_rows(problem, self.max_row_count))
        return solve_loosely(self.kernel, sample, self.model.noise)

    def compute_validation_error(self, problem: Problem, splits: Sequence[Split]) -> float:
        """Return the total squared error of the ridge model on the test rows of `splits` of `problem`."""
        error = 0.0
        for train_rows, test_rows in splits:
            test = problem.select_rows(test_rows)
            solution = self._solve_sample(problem.select_rows(train_rows))
            error += compute_squared_error(test, predict_values(solution, test.X))
        return error

    @cached_property
    def _probes(self) -> _Probes:
        """The comparison at and between training rows, and that at missing values."""
        problem = self.model.problem
        order = permute_rows(len(problem.X))
        points = problem.X[order[:PROBE_ROW_COUNT]]
        missing_mask = problem.entry_weights[order] == 0
        incomplete = np.flatnonzero(missing_mask.any(axis=1))[:PROBE_ROW_COUNT]
        points = np.vstack([points, (points + np.roll(points, 1, axis=0)) / 2, problem.X[order[incomplete]]])
        masks = np.zeros((2, len(points), problem.Y.shape[1]))
        first_incomplete = len(points) - len(incomplete)
        masks[0, :first_incomplete] = 1
        masks[1, first_incomplete:] = missing_mask[incomplete]
        solution = self._solve_sample(problem)
        typical_weight = np.median(problem.entry_weights[problem.entry_weights > 0])
        variances = ExactPosterior(solution).compute_std(points) ** 2 + self.model.noise**2 / typical_weight
        tolerances = (masks * (variances + NEGLIGIBLE_VARIANCE)).sum(axis=1, keepdims=True)
        return _Probes(points, predict_values(solution, points), masks / np.where(tolerances > 0, tolerances, 1))

    def compute_discrepancy(self, sparse: SparseModel) -> float:
        """Return the largest mean squared distance of an output from the ridge mean, relative to its tolerance."""
        points, mean, weights = self._probes
        return float((weights * (sparse.compute_values(points) - mean) ** 2).sum(axis=1).max())

    def _impute_targets(self) -> Problem:
        """Return the problem with the ridge mean at its missing values, where forward selection would ignore it."""
        problem = self.model.problem
        weights = problem.entry_weights
        mean = fit_by_cost(self.kernel, problem, noise=self.model.noise)(problem.X).reshape(problem.Y.shape)
        filled_weights = np.where(weights > 0, weights, weights.max(axis=1, keepdims=True))
        return apply_weights(replace(problem, Y=np.where(weights > 0, problem.Y, mean)), filled_weights)

    def compress_model(self, p: float) -> SparseModel:
        """Return the ridge fit on greedy centers, as a model of the space with the exponent `p`."""
        problem = self.model.problem
        kernel = self.kernel
        noise = self.model.noise
        if self.model.coupled_output_count > 1 and not problem.entry_weights.all():
            problem = self._impute_targets()
            kernel = average_outputs(kernel)
            noise = np.full(len(noise), np.exp(np.log(noise).mean()))
        problem = apply_noise(problem, compute_observation_noise(problem, noise))
        solution, support = solve_compressed_ridge(kernel, problem, self.center_count, 1 / problem.total_weight, 0)
        return SparseModel(
            kernel=kernel,
            p=p,
            centers=solution.restricted.centers,
            coef=solution.coef,
            intercept=solution.intercept,
            fits_intercept=problem.intercept,
            support=support,
            reg=0.0,
            report=solution.report,
        )

    def find_replacement(self, sparse: SparseModel) -> SparseModel | None:
        """Return the result of `compress_model`, if `sparse` is far from the posterior and that is far closer."""
        discrepancy = self.compute_discrepancy(sparse)
        has_all_rows = len(self.model.problem.X) <= self.max_row_count
        if discrepancy <= (MAX_DISCREPANCY if has_all_rows else MAX_SAMPLED_DISCREPANCY):
            return None
        compressed = self.compress_model(sparse.p)
        return compressed if MIN_IMPROVEMENT_FACTOR * self.compute_discrepancy(compressed) < discrepancy else None
