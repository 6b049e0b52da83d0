"""Ridge fits on given centers, from data that is read one block at a time."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._progress import track_items
from ...data.conversion import copy_readonly
from ...data.dataset import Dataset, wrap_problem
from ...data.problem import Problem, apply_noise
from ...data.summary import DataSummary, summarize_dataset
from ...kernels.base import Kernel
from ...kernels.magnitude import normalize_kernel
from ...linalg.arrays import compute_column_inner_products, unstack_outputs
from ...nystrom.basis import CenterBasis
from ...nystrom.layout import Layout, get_variances, split_output_matrix
from ...nystrom.moments import Moments, estimate_moment_bytes
from ...records import Array, IllConditionedError, Report
from ...selection.search import MAX_DECADES, MAX_EXPONENT, SearchGrid, select_regularization, solve_at_best_reg
from ...selection.streamed_splits import FoldMoments, plan_streamed_splits
from .normal_equations import NormalEquations
from .posterior import pool_prior_scales
from .problem import lift_kernel
from .restricted_posterior import RestrictedPosterior
from .scaling import compute_common_scale, compute_target_scales, label_components, restore_squares
from .solve import DEFAULT_PATH

STEPS_PER_DECADE = 4
"""The resolution of the search over `reg`, from ten times the scale of the features downward."""


@dataclass(frozen=True, eq=False)
class RestrictedProblem:
    """A checked `dataset` and its `summary`, to be fitted with an expansion at `centers`.

    If `has_known_noise`, the weights are inverse variances. `noise` then holds the standard deviations if there is one
    for each output.
    """

    kernel: Kernel
    dataset: Dataset
    summary: DataSummary
    centers: Array
    has_known_noise: bool = False
    noise: Array | None = None

    @classmethod
    def from_problem(
        cls, kernel: Kernel, problem: Problem, centers: Array, noise: Array | None = None
    ) -> RestrictedProblem:
        """Wrap data in memory that has no gradients. `noise`, (T,) or (n, T), replaces the weights."""
        output_noise = None
        if noise is not None:
            problem = apply_noise(problem, noise)
            output_noise = copy_readonly(noise) if noise.ndim == 1 else None
        dataset = wrap_problem(problem)
        summary = summarize_dataset(dataset, kernel.check_points)
        return cls(kernel, dataset, summary, copy_readonly(centers), noise is not None, output_noise)

    @property
    def stride(self) -> int:
        """The number of columns of Y for each output."""
        return 1 + self.summary.dimension if self.dataset.has_gradients else 1


@dataclass(frozen=True, eq=False)
class RestrictedSolution:
    """The minimizer of `restricted` at `reg`. `coef` and `intercept` have an entry for each column of Y.

    `unit_noise` holds the estimated standard deviation of each output at weight 1, or is None if the noise is known.
    """

    restricted: RestrictedProblem
    reg: float
    coef: Array
    intercept: Array
    report: Report
    posterior: RestrictedPosterior
    unit_noise: Array | None


def solve_restricted(restricted: RestrictedProblem, reg: float | None = None) -> RestrictedSolution:
    """Solve at `reg`. The default, 1 / W, gives the Gaussian process if the noise is known."""
    if reg is None:
        reg = 1 / restricted.summary.total_weight
    return solve_restricted_path(restricted, np.array([reg]))[0]


def solve_restricted_path(restricted: RestrictedProblem, regs: Array | None) -> list[RestrictedSolution]:
    """Solve at each of the descending `regs` from one pass over the data, by default at those of `DEFAULT_PATH`."""
    model = _FeatureModel(restricted, min_reg=0.0 if regs is None else regs[-1])
    moments = model.compute_moments(restricted.dataset)
    if regs is None:
        regs = model.compute_feature_scales(moments).max() * DEFAULT_PATH
    solver = _RestrictedSolver(model, moments, shift_count=len(regs))
    return [solver.solve_at_reg(reg) for reg in track_items(regs.tolist(), "Ridge path")]


def solve_restricted_validated(restricted: RestrictedProblem, cv: Any = None) -> RestrictedSolution:
    """Solve at the `reg` with the best validation error, among those at which the equations are well conditioned."""
    splits = plan_streamed_splits(restricted.dataset, cv, restricted.kernel)
    model = _FeatureModel(restricted, min_reg=0.0)
    moment_bytes = estimate_moment_bytes(model.basis.features, model.layout, use_qr=False)
    folds = FoldMoments(restricted.dataset, splits, model.compute_moments, moment_bytes)
    moments = folds.compute_total_moments()
    validation = select_regularization(_FoldScorer(model, folds, moments), splits.plan, splits.method)[1]
    solver = _RestrictedSolver(model, moments, shift_count=1)
    solution = solve_at_best_reg(solver.solve_at_reg, validation.regs, validation.errors, splits.plan)
    validation = replace(validation, errors=restore_squares(validation.errors, model.common_scale))
    return replace(solution, report=replace(solution.report, validation=validation))


class _FeatureModel:
    """The basis and the layout of a problem, accurate for every reg >= `min_reg`.

    `matrix` is the output matrix of the columns after their weights are equalized, and `labels` numbers its independent
    blocks. The targets of each block are also divided by its entry of `target_scales`. `error_weights` converts the
    squared errors of the columns to units of `common_scale`.
    """

    def __init__(self, restricted: RestrictedProblem, min_reg: float) -> None:
        summary = restricted.summary
        output_count = len(summary.output_weights)
        kernel = lift_kernel(restricted.kernel, restricted.stride)
        base, matrix = split_output_matrix(kernel, output_count, summary.dimension)
        base, kernel_scale = normalize_kernel(base, restricted.centers)
        matrix = matrix * kernel_scale
        self.restricted = restricted
        self.basis = CenterBasis.from_centers(base, restricted.centers)
        self.intercept_mask = (np.arange(output_count) % restricted.stride == 0) & summary.template.intercept
        layout = Layout.from_summary(summary, self.basis.width, self.intercept_mask, rescale=True)
        self.weight_scales = layout.scales
        if matrix.ndim == 1:
            self.matrix = matrix * layout.scales**2
            self.labels = np.arange(len(matrix))
        else:
            self.matrix = matrix * np.outer(layout.scales, layout.scales)
            self.labels = label_components(matrix)
        magnitudes = summary.output_magnitudes.reshape(-1, layout.width).max(axis=1)
        self.target_scales = compute_target_scales(magnitudes, self.labels)
        self.common_scale = compute_common_scale(magnitudes)
        self.error_weights = (np.minimum(self.target_scales, self.common_scale) / self.common_scale) ** 2
        self.layout = replace(layout, scales=layout.scales / self.target_scales)
        basis_reg = min_reg * layout.scales.max() ** 2 / (abs(self.matrix).max() or 1)
        self._head_size = self.basis.select_head_size(summary.sample.points, basis_reg)

    def compute_moments(self, dataset: Dataset) -> Moments:
        """Return the moments of `dataset` in the orthonormal basis."""
        return self.basis.compute_moments(dataset, self.layout, self._head_size)

    def compute_feature_scales(self, moments: Moments) -> Array:
        """Return the mean prior variance that the centers span, for each column where it is positive."""
        features = slice(len(self.layout.constants), None)
        scales = get_variances(self.matrix).copy()
        for normal, columns in zip(moments.matrices, self.layout.patterns):
            scales[columns] *= normal.diagonal()[features].real.sum()
        positive_scales = scales[scales > 0]
        return positive_scales / moments.total_weight if positive_scales.size else np.ones(1)


class _FoldScorer:
    """The `ValidationScorer` of a restricted fit. Each fold keeps reg W, and costs one eigendecomposition."""

    is_batched = True

    def __init__(self, model: _FeatureModel, folds: FoldMoments, moments: Moments) -> None:
        self._model = model
        self._folds = folds
        self._total_weight = moments.total_weight
        scales = model.compute_feature_scales(moments)
        min_exponent = np.log10(scales.min() / scales.max()) - MAX_DECADES
        fine_steps = np.arange(STEPS_PER_DECADE, STEPS_PER_DECADE * min_exponent - 1, -1)
        self.grid = SearchGrid(scales.max(), np.r_[MAX_EXPONENT:1:-1, fine_steps / STEPS_PER_DECADE])

    def compute_errors(self, regs: Array) -> Array:
        """Return the mean test error for each of the descending `regs`."""
        errors = np.zeros(len(regs))
        test_weight = 0.0
        for train, test in track_items(self._folds, "Choosing reg"):
            errors += self._compute_fold_errors(train, test, regs * self._total_weight)
            test_weight += test.total_weight
        return errors / test_weight

    def should_stop(self, errors: Array) -> bool:
        """Return False, since the whole grid costs as much as one value."""
        return False

    def _compute_fold_errors(self, train: Moments, test: Moments, shifts: Array) -> Array:
        model = self._model
        equations = NormalEquations(train, model.layout, model.matrix, len(shifts))
        errors = np.full(len(shifts), np.inf)
        with suppress(IllConditionedError):  # every smaller shift is singular too
            for index, shift in enumerate(shifts):
                solution = equations.solve_shifted(shift)
                column_errors = test.compute_column_errors(model.layout, solution.intercepts, solution.mixed)
                errors[index] = column_errors @ model.error_weights
        return errors


class _RestrictedSolver:
    """The solutions for the `moments` of all rows, at `shift_count` values of `reg`."""

    def __init__(self, model: _FeatureModel, moments: Moments, shift_count: int) -> None:
        self._model = model
        self._moments = moments
        self._equations = NormalEquations(moments, model.layout, model.matrix, shift_count)
        self._posterior = RestrictedPosterior.from_moments(model.basis, moments, model.layout, model.matrix)

    def solve_at_reg(self, reg: float) -> RestrictedSolution:
        """Return the solution at `reg`."""
        model = self._model
        layout = model.layout
        total_weight = self._moments.total_weight
        shift = reg * total_weight
        solution = self._equations.solve_shifted(shift)
        column_objectives = self._moments.compute_column_errors(layout, solution.intercepts, solution.mixed)
        column_objectives += shift * compute_column_inner_products(solution.coordinates, solution.mixed)
        scaled_objective = float(column_objectives.sum())
        with np.errstate(over="ignore"):
            stacked_coef = model.basis.compute_coefficients(solution.coordinates * model.weight_scales)
            coef = unstack_outputs(stacked_coef * model.target_scales, layout.width)
        if not np.isfinite(scaled_objective) or not np.isfinite(coef).all():
            raise ValueError("the solution is not finite in double precision: rescale Y, weights or the kernel")
        mean_objective = column_objectives @ model.error_weights / total_weight
        objective = float(restore_squares(mean_objective, model.common_scale))
        gap = self._equations.compute_gap(solution, shift) / scaled_objective if scaled_objective else 0.0
        report = Report(objective, gap, converged=True, iterations=0, solver="normal equations", restricted=True)
        intercept = layout.offset + layout.expand_intercept(solution.intercepts)
        posterior = self._build_posterior(shift, column_objectives)
        unit_noise = None
        if not model.restricted.has_known_noise:
            column_noise = np.sqrt(posterior.amplitude * shift) * model.weight_scales / posterior.scales
            unit_noise = column_noise.repeat(layout.width)[:: model.restricted.stride]
        return RestrictedSolution(model.restricted, reg, coef, intercept, report, posterior, unit_noise)

    def _build_posterior(self, shift: float, column_objectives: Array) -> RestrictedPosterior:
        """Return the posterior, with the maximum-likelihood amplitude of each block unless the noise is known."""
        model = self._model
        posterior = replace(self._posterior, shift=shift, scales=model.weight_scales)
        if model.restricted.has_known_noise:
            return posterior
        output_degrees = model.restricted.summary.output_counts - model.intercept_mask
        column_degrees = output_degrees.reshape(-1, model.layout.width).sum(axis=1)
        objective_scales, pooled_degrees = pool_prior_scales(column_objectives, column_degrees, model.labels)
        if not shift or pooled_degrees.min() < 1:
            return replace(posterior, amplitude=np.nan)
        with np.errstate(divide="ignore", over="ignore"):
            return replace(posterior, scales=model.layout.scales * (np.sqrt(shift) / objective_scales))
