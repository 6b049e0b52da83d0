"""The calibration of intervals where predictions are made far from the data: on blocks, and in runs of missing values.

The likelihood is dominated by the nearest rows, so it says little about the variance at a distance. A common factor on
the kernel and the noise corrects that variance, and leaves the mean unchanged.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..data.problem import Problem, apply_weights
from ..records import IllConditionedError
from ..solvers.ridge.posterior import ExactPosterior
from ..statespace.model import is_series
from .held_out import CALIBRATED_COVERAGE, MIN_SAMPLE_ROWS, NORMAL_QUANTILE, predict_values, solve_loosely
from .model_selection import MAX_MATRIX_OUTPUTS, OutputGroup, SelectedModel
from .summary import Trial
from .training import TrainingSet

MAX_CALIBRATION_ORDER = 1_200
"""The order of the dense systems from which held-out values are predicted."""

MAX_CALIBRATION_SERIES_SIZE = 500_000
"""The limit on rows times squared outputs of a series, to which the memory of its variances is proportional."""

PATTERN_SHIFT_COUNT = 6
"""The pattern of the missing values is held out at this many other positions."""

MIN_HELD_OUT_COUNT = 100
"""With fewer held-out values, the upper quantile of their errors is too uncertain to act on."""

type ProblemSplit = tuple[Problem, Problem]
"""The training data and the test data."""


def calibrate_intervals(model: SelectedModel, training: TrainingSet) -> SelectedModel:
    """Widen the intervals of each group until they cover held-out blocks, or else held-out runs of values.

    The outputs of `training` are standardized.
    """
    has_missing_values = not training.problem.entry_weights.all()
    if training.plan is None or model.is_robust or not (training.holds_out_blocks or has_missing_values):
        return model
    if len(model.noise) > MAX_MATRIX_OUTPUTS:  # the ridge fit then estimates the amplitudes itself
        return model
    unit = training.plan.unit if training.holds_out_blocks else "runs of missing values"
    generate_splits = _generate_block_splits if training.holds_out_blocks else _generate_pattern_splits
    groups = []
    trials = list(model.trials)
    for group in model.groups:
        sample = _sample_training_set(group, training.select_outputs(group.outputs))
        width = _compute_interval_width(group, generate_splits(sample))
        groups.append(OutputGroup(group.outputs, group.kernel * width**2, group.noise * width))
        if width > 1:
            description = f"intervals calibrated on {unit}: x {width:.3g}"
            trials.append(Trial(tuple(group.outputs.tolist()), description, np.nan, True))
    is_calibrated = training.holds_out_blocks or len(trials) > len(model.trials)
    return replace(model, groups=groups, trials=trials, is_calibrated=is_calibrated)


def _sample_training_set(group: OutputGroup, training: TrainingSet) -> TrainingSet:
    """Return the rows of `training` on which `group` can be fitted quickly."""
    output_count = len(group.outputs)
    if is_series(group.kernel, training.problem.X):
        row_count = MAX_CALIBRATION_SERIES_SIZE / output_count**2
    elif not group.kernel.is_scalar:
        row_count = MAX_CALIBRATION_ORDER / output_count
    else:
        factorization_count = 1 if training.problem.has_shared_weights else output_count
        row_count = MAX_CALIBRATION_ORDER / factorization_count ** (1 / 3)
    return training.sample_rows(max(int(row_count), MIN_SAMPLE_ROWS))


def _generate_block_splits(training: TrainingSet) -> Iterator[ProblemSplit]:
    """Yield the folds of the split plan."""
    for train_rows, test_rows in [] if training.plan is None else training.plan.build_splits():
        yield training.problem.select_rows(train_rows), training.problem.select_rows(test_rows)


def _generate_pattern_splits(training: TrainingSet) -> Iterator[ProblemSplit]:
    """Yield splits that hold out the pattern of the missing values, shifted along the sorted rows."""
    problem = training.problem
    weights = problem.entry_weights
    for index in range(1, PATTERN_SHIFT_COUNT + 1):
        shift = index * len(weights) // (PATTERN_SHIFT_COUNT + 1)
        test_mask = np.roll(weights == 0, shift, axis=0) & (weights > 0)
        if test_mask.any():
            train = apply_weights(problem, weights * ~test_mask, allow_unobserved=True)
            yield train, apply_weights(problem, weights * test_mask, allow_unobserved=True)


def _compute_interval_width(group: OutputGroup, splits: Iterable[ProblemSplit]) -> float:
    """Return the factor, at least 1, on the standard deviations of `group` at which they cover the test values."""
    z_scores = [np.empty(0)]
    for train, test in splits:
        if not train.entry_weights.any(axis=0).all():
            continue
        try:
            solution = solve_loosely(group.kernel, train, group.noise)
        except IllConditionedError:  # the final fit raises the noise in that case
            continue
        residuals = predict_values(solution, test.X) - test.Y
        function_variances = ExactPosterior(solution).compute_std(test.X) ** 2
        precisions = test.entry_weights / (test.entry_weights * function_variances + group.noise**2)
        z_scores.append((abs(residuals) * np.sqrt(precisions))[precisions > 0])
    if sum(map(len, z_scores)) < MIN_HELD_OUT_COUNT:
        return 1.0
    return max(float(np.quantile(np.concatenate(z_scores), CALIBRATED_COVERAGE)) / NORMAL_QUANTILE, 1.0)
