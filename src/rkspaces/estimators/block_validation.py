"""Checks of a selected model on held-out blocks of rows.

The likelihood assumes independent errors, so it takes those that the rows of a track, run or subject share for signal.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..kernels.base import Kernel, Term, build_kernel
from ..records import Array
from ..selection.grouping import find_near_duplicates, find_spatial_blocks
from ..selection.splits import SPATIAL_BLOCKS, SplitPlan
from .model_selection import (
    OutputGroup,
    SelectedModel,
    SelectionOptions,
    fit_given_model,
    select_default_model,
)
from .penalty import convert_reg_to_alpha, validate_alpha
from .summary import Trial
from .training import TrainingSet

THINNING_RATIO = 5
MIN_THINNED_ROWS = 200
"""Rows along tracks are thinned by powers of this ratio, down to this count."""

MAX_FINER_ERROR_RATIO = 1.05
"""Once denser rows raise the held-out squared error by this factor, still denser ones are not tried."""

BLOCK_SAMPLE_SIZE = 1_200
"""The rows on which thinned models are compared."""

MAX_OVERRIDE_ERROR_RATIO = 0.9
"""Validation overrides the noise level of the likelihood if it lowers the squared error to this fraction."""

MAX_PREDICTABLE_ERROR_RATIO = 0.8
"""If no penalty lowers the squared error of the mean to this fraction, the held-out rows are out of reach."""

TIE_FACTOR = 0.5
"""Validation errors on n rows are tied within this multiple of 1 / sqrt(n), which is about their standard error."""


class _NoiseCurve(NamedTuple):
    """The held-out squared `errors` at `factors` on the noise variance, measured under a split `plan`."""

    factors: Array
    errors: Array
    plan: SplitPlan


def select_model(
    observations: Problem,
    training: TrainingSet,
    scales: Array,
    kernel: Kernel | None,
    options: SelectionOptions,
    *,
    learns_kernel: bool = True,
) -> SelectedModel:
    """Select the model of `observations` with the outputs divided by `scales`: the default one, or one for `kernel`."""
    observations = replace(observations, Y=observations.Y / scales)
    if kernel is None:
        return _select_row_density(observations, training.divide_targets(scales), options)
    return fit_given_model(observations, kernel, options.robust, learns_kernel)


def _select_row_density(observations: Problem, training: TrainingSet, options: SelectionOptions) -> SelectedModel:
    """Select the default model. Along tracks, learn it on thinned rows if that predicts held-out blocks better."""
    X = observations.X
    if options.robust is True or find_spatial_blocks(X, find_near_duplicates(X)) is None:
        return select_default_model(observations, options)
    sample = training.sample_rows(BLOCK_SAMPLE_SIZE)
    max_exponent = max(int(math.log(len(X) / MIN_THINNED_ROWS, THINNING_RATIO)), 0)
    row_counts = [len(X) // THINNING_RATIO**exponent for exponent in range(max_exponent, -1, -1)]
    models = []
    errors = []
    for row_count in row_counts:
        model = select_default_model(observations, options, row_count)
        models.append(model)
        errors.append(_compute_block_error(model, sample))
        if errors[-1] > MAX_FINER_ERROR_RATIO * min(errors):
            break
    best = int(np.argmin(errors))
    outputs = tuple(range(observations.Y.shape[1]))
    trials = [
        Trial(outputs, f"learned on {row_count:,} rows", np.nan, index == best, (error / errors[best]) ** 0.5)
        for index, (row_count, error) in enumerate(zip(row_counts, errors))
    ]
    return replace(models[best], trials=[*models[best].trials, *trials])


def _compute_block_error(model: SelectedModel, training: TrainingSet) -> float:
    """Return the held-out squared error of the standardized outputs at the best noise level, summed over them."""
    error = np.finfo(float).tiny
    for group in model.groups:
        curve = _compute_noise_curve(group, training.select_outputs(group.outputs))
        if curve is not None:
            error += curve.errors.min() * np.mean(group.noise**2) * len(group.outputs)
    return float(error)


def _compute_noise_curve(group: OutputGroup, training: TrainingSet) -> _NoiseCurve | None:
    """Return the validation errors of `group` in units of its noise variances, or None if there is only one row."""
    if training.plan is None:
        return None
    if group.kernel.is_scalar:
        kernel = group.kernel / float(group.noise[0]) ** 2
    else:
        scaling = np.outer(group.noise, group.noise)
        kernel = build_kernel([Term.from_values(atom, matrix / scaling) for atom, matrix in group.kernel.summands])
    _, validation, sample = validate_alpha(kernel, training.divide_targets(group.noise))
    assert sample.plan is not None
    errors = np.where(np.isnan(validation.errors), np.inf, validation.errors)
    return _NoiseCurve(convert_reg_to_alpha(1.0, sample, training) * validation.regs, errors, sample.plan)


def validate_noise(model: SelectedModel, training: TrainingSet) -> SelectedModel:
    """Raise each group's noise if that clearly lowers the error on held-out blocks of the standardized `training`."""
    if training.plan is None or not training.holds_out_blocks:
        return model
    groups = []
    trials = list(model.trials)
    for group in model.groups:
        factor, error_ratio = _select_noise_factor(_compute_noise_curve(group, training.select_outputs(group.outputs)))
        groups.append(group._replace(noise=group.noise * factor**0.5))
        description = f"noise validated on {training.plan.unit}: x {factor**0.5:.3g}"
        trials.append(Trial(tuple(group.outputs.tolist()), description, np.nan, factor > 1, error_ratio**0.5))
    return replace(model, groups=groups, trials=trials)


def _select_noise_factor(curve: _NoiseCurve | None) -> tuple[float, float]:
    """Return the factor on the noise variance, and the ratio of the best validation error to that at a factor of 1."""
    if curve is None or not 0 < curve.errors.min() < np.inf:
        return 1.0, 1.0
    factors, errors, plan = curve
    current_error = errors[np.argmin(abs(np.log(factors)))]
    best_error = errors.min()
    error_ratio = float(best_error / current_error)
    mean_error = errors[np.argmax(factors)]
    if best_error > MAX_PREDICTABLE_ERROR_RATIO * mean_error:
        return 1.0, error_ratio
    if plan.unit == SPATIAL_BLOCKS:  # errors are shared across the borders of blocks, for which the plan allows
        return max(float(factors[plan.select_best_index(errors)]), 1.0), error_ratio
    if error_ratio > MAX_OVERRIDE_ERROR_RATIO:
        return 1.0, error_ratio
    tied_mask = errors <= best_error * (1 + TIE_FACTOR / np.sqrt(plan.row_count))
    return max(float(factors[tied_mask].min()), 1.0), error_ratio
