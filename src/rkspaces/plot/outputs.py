"""The observations that a plot shows, and the selection and the names of their outputs."""

from copy import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import check_count
from ..data.labels import Labels, are_default_labels, normalize_label
from ..data.problem import Problem
from ..data.training import build_problem
from ..spaces.function import Function


def format_names(labels: Labels, default_names: list[str]) -> list[str]:
    if labels is None or are_default_labels(labels):
        return default_names
    return [str(label) for label in labels]


def resolve_output_names(labels: Any, stored_names: Labels, output_count: int) -> list[str]:
    if labels is None:
        return format_names(stored_names, [f"output {output}" for output in range(output_count)])
    names = [labels] if isinstance(labels, str) else [str(label) for label in labels]
    if len(names) != output_count:
        raise ValueError(f"labels has {len(names)} entries, but must have {output_count}, one for each output")
    return names


def resolve_outputs(outputs: Any, output_names: Labels, output_count: int) -> list[int]:
    """Return the indices of `outputs`. An integer is an index, and anything else is an output's name."""
    names = list(output_names or ())
    is_single = (
        not np.iterable(outputs) or isinstance(outputs, str) or (isinstance(outputs, tuple) and outputs in names)
    )
    indices = []
    for output in [outputs] if is_single else outputs:
        if isinstance(output, int | float | np.number):
            indices.append(check_count(output, "outputs", 0, output_count - 1))
        elif normalize_label(output) in names:
            indices.append(names.index(normalize_label(output)))
        else:
            raise ValueError(f"outputs has {output!r}, but must hold indices or names from {names}")
    return indices


def select_named_outputs(data: Problem, outputs: Any, labels: Any, is_map: bool) -> dict[int, str]:
    """Return the name of each of `outputs` by its index. The default is all outputs, or the first for a map."""
    output_count = data.Y.shape[1]
    all_names = resolve_output_names(labels, data.output_names, output_count)
    if outputs is None:
        outputs = 0 if is_map else range(output_count)
    names = {output: all_names[output] for output in resolve_outputs(outputs, data.output_names, output_count)}
    if is_map and len(names) != 1:
        raise ValueError(f"outputs is {outputs!r}, but a map over two inputs shows one output")
    return names


def convert_observations(f: Function, X: ArrayLike | None, Y: ArrayLike | None) -> Problem:
    """Return the data in the order of the outputs of `f`, with NaN where Y is missing. It has no rows if X is None."""
    if not isinstance(f, Function):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function of a space; an estimator holds one")
    if (X is None) != (Y is None):
        raise ValueError("give both X and Y, or neither")
    if X is None:
        X = f.centers[:0]
        Y = f.coef[:0]
    problem = build_problem(X, Y, reference=f, allow_empty=True)
    f.kernel.check_points(problem.X)
    return replace(problem, Y=np.where(problem.entry_weights > 0, problem.Y, np.nan))
