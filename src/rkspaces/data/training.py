"""Conversion and validation of the training data of a public call."""

from typing import Any, NamedTuple

import numpy as np

from ..records import Array
from .alignment import Arguments, Reference, align_arguments
from .containers import compute_jointly
from .conversion import check_entries, check_finite, convert_array, convert_weights, is_certainly_finite, reshape_points
from .labels import Labels
from .problem import Problem, apply_weights, check_observed, interleave_gradients

TARGET_REQUIREMENT = "values must be finite, or NaN where missing"
NOISE_REQUIREMENT = "a standard deviation must be a positive, finite number"


class TrainingData(NamedTuple):
    """A validated `problem`, and the arguments that accompany it.

    `noise` is None, (T,) or (n, T) for the problem's rows, and is not included in its weights. `stride` is the number
    of columns of `problem.Y` for each output: 1, or 1 + d with gradients. `groups` has a label for each of the
    caller's rows. `input_shape` is the shape in which X was given, and `source` holds the caller's X, Y and groups.
    `is_distributed` is true if X was a Dask collection.
    """

    problem: Problem
    noise: Array | None
    stride: int
    groups: Array | None
    input_shape: tuple[int, ...]
    source: tuple[Any, Any, Any]
    is_distributed: bool = False

    def resolve_cv(self, cv: Any) -> Any:
        """Return the (train, test) pairs of a splitter on the caller's data, or any other `cv` unchanged."""
        return run_splitter(cv, *self.source)


def run_splitter(cv: Any, X: Any, Y: Any, groups: Any) -> Any:
    """Return `list(cv.split(X, Y, groups))` if `cv` is a splitter, or else `cv`."""
    if isinstance(cv, str) or not hasattr(cv, "split"):
        return cv
    return list(cv.split(X, Y, groups))


def _convert_targets(Y: Any, row_count: int, first_row: int) -> Array:
    targets = convert_array(Y, "Y", first_row)
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise ValueError(f"Y has shape {targets.shape}, but must be (n, T) with T >= 1, or (n,)")
    if len(targets) != row_count:
        raise ValueError(f"Y has {len(targets)} rows, but X has {row_count}; they must agree")
    return targets


def _convert_gradients(gradients: Any, shape: tuple[int, int, int], first_row: int) -> Array:
    """Return the gradients in this (n, T, d) `shape`. The caller may omit an axis of length 1."""
    array = convert_array(gradients, "gradients", first_row)
    given_lengths = [length for length in array.shape[1:] if length != 1]
    expected_lengths = [length for length in shape[1:] if length != 1]
    if array.shape[:1] != shape[:1] or given_lengths != expected_lengths:
        raise ValueError(f"gradients has shape {array.shape}, but must be {shape}: (rows, outputs, inputs)")
    check_entries(np.isinf(array), array, "gradients", TARGET_REQUIREMENT, first_row)
    return array.reshape(shape)


def _is_valid_noise(noise: Array) -> Array:
    return (noise.real > 0) & (noise.real < np.inf) & (noise.imag == 0)


def _format_noise_shape_error(shape: tuple[int, ...], row_count: int, output_count: int) -> str:
    return f"noise has shape {shape}, but must be a number, ({output_count},) or {(row_count, output_count)}"


def validate_output_noise(noise: Array, row_count: int, output_count: int) -> Array:
    """Return one standard deviation, or one for each output, as a positive (T,) array."""
    if noise.shape not in ((), (output_count,)):
        raise ValueError(_format_noise_shape_error(noise.shape, row_count, output_count))
    check_entries(~_is_valid_noise(noise), noise, "noise", NOISE_REQUIREMENT)
    return np.array(np.broadcast_to(noise.real, output_count))


def check_row_noise_shape(shape: tuple[int, ...], row_count: int, output_count: int) -> None:
    """Refuse a noise array that has neither one value for each row nor one for each entry of Y."""
    if shape not in ((row_count,), (row_count, 1), (row_count, output_count)):
        raise ValueError(_format_noise_shape_error(shape, row_count, output_count))


def _validate_row_noise(noise: Any, problem: Problem, stride: int, first_row: int) -> Array:
    """Return (n, T) standard deviations for the problem's rows. They may be missing where Y is."""
    shape = (problem.given_rows, problem.Y.shape[1] // stride)
    values = convert_array(noise, "noise", first_row)
    check_row_noise_shape(values.shape, *shape)
    values = np.broadcast_to(values if values.ndim == 2 else values[:, None], shape)
    required_mask = np.zeros(shape, bool)
    required_mask[problem.rows] = problem.entry_weights.reshape(-1, shape[1], stride).any(axis=2)
    valid_mask = _is_valid_noise(values)
    check_entries(required_mask & ~valid_mask, values, "noise", NOISE_REQUIREMENT, first_row, problem.output_names)
    return np.where(valid_mask, values.real, np.nan)[problem.rows]


def _check_inputs(X: Array, unobserved_rows: Array | None, first_row: int, columns: Labels) -> Array:
    """Return finite inputs. An entirely empty row becomes 0, to be dropped with the other `unobserved_rows`."""
    if is_certainly_finite(X):
        return X
    if unobserved_rows is not None:
        empty_rows = unobserved_rows & np.isnan(X).all(axis=1)
        X = np.where(empty_rows[:, None], 0.0, X)
    check_finite(X, "X", first_row, columns)
    return X


def _build_weighted_problem(arguments: Arguments, allow_empty: bool, first_row: int) -> tuple[Problem, int]:
    """Return the validated problem and its stride."""
    arrays = arguments.arrays
    X = reshape_points(convert_array(arrays["X"], "X", first_row), "X", arguments.dimension, allow_empty)
    targets = _convert_targets(arrays["Y"], len(X), first_row)
    Y = targets if targets.ndim == 2 else targets[:, None]
    shape = (len(X), Y.shape[1])
    is_complete = is_certainly_finite(Y)
    if not is_complete:
        check_entries(np.isinf(Y), Y, "Y", TARGET_REQUIREMENT, first_row, arguments.output_names)
    stride = 1
    if "gradients" in arrays:
        stride += X.shape[1]
        Y = interleave_gradients(Y, _convert_gradients(arrays["gradients"], (*shape, X.shape[1]), first_row))
        is_complete = is_certainly_finite(Y)
    missing_mask = None if is_complete else np.isnan(Y)
    unobserved_rows = None if missing_mask is None else np.asarray(missing_mask.all(axis=1))
    problem = Problem(
        _check_inputs(X, unobserved_rows, first_row, arguments.columns),
        Y,
        intercept=arguments.intercept,
        flat=targets.ndim == 1,
        columns=arguments.columns,
        given_rows=len(X),
        output_names=arguments.output_names,
        date_columns=arguments.date_columns,
    )
    weights = None
    if "weights" in arrays:
        weights = convert_weights(arrays["weights"], shape, arguments.weights_name, first_row, unobserved_rows)
        if stride > 1:
            weights = np.broadcast_to(weights, shape).repeat(stride, axis=1)
    if missing_mask is not None:
        weights = np.where(missing_mask, 0.0, 1.0 if weights is None else weights)
    if weights is None:
        return problem, stride
    if stride > 1 and not allow_empty:  # each output needs values, but its derivatives may all be missing
        check_observed(np.asarray(weights[:, ::stride].any(axis=0)), arguments.output_names)
    return apply_weights(problem, weights, allow_unobserved=allow_empty or stride > 1), stride


def validate_arguments(
    arguments: Arguments, *, allow_empty: bool = False, first_row: int = 0
) -> tuple[Problem, Array | None, int]:
    """Return the problem, noise and stride of aligned `arguments`. Error messages count the rows from `first_row`.

    With `allow_empty`, there may be no rows, and an output may be unobserved, as in one block of a larger data set.
    """
    problem, stride = _build_weighted_problem(arguments, allow_empty, first_row)
    noise = None
    if arguments.output_noise is not None:
        noise = validate_output_noise(arguments.output_noise, problem.given_rows, problem.Y.shape[1] // stride)
    elif "noise" in arguments.arrays:
        noise = _validate_row_noise(arguments.arrays["noise"], problem, stride, first_row)
    return problem, noise, stride


def convert_training_data(
    X: Any,
    Y: Any,
    weights: Any = None,
    intercept: bool = False,
    *,
    noise: Any = None,
    gradients: Any = None,
    groups: Any = None,
    reference: Reference | None = None,
    allow_empty: bool = False,
    allow_scalar_weights: bool = False,
    weights_name: str = "weights",
) -> TrainingData:
    """Convert, align and validate the caller's original arguments.

    Dask collections are computed together, row indexes must agree, and per-output arguments are matched to the columns
    of `Y` by name. With a fitted function as `reference`, `X` must have its inputs, and the outputs take its order.
    """
    given_X = X
    X, Y, weights, noise, gradients, groups = compute_jointly(X, Y, weights, noise, gradients, groups)
    is_distributed = X is not given_X
    given = {"X": X, "Y": Y, "weights": weights, "noise": noise, "gradients": gradients, "groups": groups}
    arguments = align_arguments(given, intercept, reference=reference, weights_name=weights_name)
    arrays = arguments.arrays
    if allow_scalar_weights and weights is not None and not arrays["weights"].ndim:
        arrays["weights"] = np.full(arrays["Y"].shape[:1], arrays["weights"])
    problem, noise, stride = validate_arguments(arguments, allow_empty=allow_empty)
    return TrainingData(problem, noise, stride, arrays.get("groups"), arrays["X"].shape, (X, Y, groups), is_distributed)


def build_problem(X: Any, Y: Any, weights: Any = None, intercept: bool = False, **options: Any) -> Problem:
    """Return only the problem of `convert_training_data`, which takes the same arguments."""
    return convert_training_data(X, Y, weights, intercept, **options).problem
