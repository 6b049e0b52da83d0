"""Centers for given targets: forward selection among the inputs, followed by optional optimization."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.duplicates import find_unique_rows
from ...data.problem import Problem
from ...data.subsampling import permute_rows, sample_observed_rows
from ...kernels.base import Kernel
from ...kernels.magnitude import normalize_kernel
from ...records import Array
from .decomposition import decompose_problem
from .forward_selection import select_candidates
from .optimization import optimize_centers

MAX_CANDIDATE_ENTRY_COUNT = 1 << 24
MIN_CANDIDATES_PER_CENTER = 3
"""The candidates' columns have at most this many entries, unless that leaves too few candidates for each center."""

MIN_SELECTION_ROWS = 4096
MIN_OPTIMIZATION_ROWS = 8192
OBSERVATIONS_PER_PARAMETER = 10
"""The sizes of the row samples, which keep the centers from overfitting the sample."""


class CenterSolution(NamedTuple):
    """The `centers`, the problem's `rows` at which they started, and the number of iterations that moved them."""

    centers: Array
    rows: Array
    iteration_count: int


def find_centers(kernel: Kernel, problem: Problem, center_count: int, reg: float, max_iter: int) -> CenterSolution:
    """Find up to `center_count` centers with a low mean squared error plus `reg` ||f||².

    With `max_iter` = 0 the centers are rows of `problem.X`.
    """
    row_count, dimension = problem.X.shape
    output_count = problem.Y.shape[1]
    if not kernel.terms:
        return CenterSolution(problem.X[:0], np.empty(0, np.intp), 0)
    kernel, kernel_scale = normalize_kernel(kernel, problem.X)
    order = permute_rows(row_count)
    sample = _sample_problem(problem, order, max(MIN_SELECTION_ROWS, OBSERVATIONS_PER_PARAMETER * center_count))
    decomposition = decompose_problem(kernel, sample, is_penalized=False)
    entries_per_candidate = len(sample.X) * decomposition.width**2 * len(decomposition.groups)
    candidate_count = max(MAX_CANDIDATE_ENTRY_COUNT // entries_per_candidate, MIN_CANDIDATES_PER_CENTER * center_count)
    unique_rows, _ = find_unique_rows(problem.X[order])
    candidates = order[unique_rows[:candidate_count]]
    rows = candidates[select_candidates(decomposition, problem.X[candidates], center_count)]
    if not (max_iter and len(rows)):
        return CenterSolution(problem.X[rows], rows, 0)

    parameter_count = len(rows) * (dimension + output_count)
    sample_size = max(MIN_OPTIMIZATION_ROWS, OBSERVATIONS_PER_PARAMETER * parameter_count // output_count)
    sample = _sample_problem(problem, order, sample_size)
    shift = reg / kernel_scale * sample.total_weight / sample.entry_weights.max()
    decomposition = decompose_problem(kernel, sample, is_penalized=bool(reg))
    centers, iteration_count = optimize_centers(decomposition, problem.X[rows], shift, max_iter)
    return CenterSolution(centers, rows, iteration_count)


def _sample_problem(problem: Problem, order: Array, count_per_output: int) -> Problem:
    """Return the first `count_per_output` observations of each output in `order`, with targets of order 1.

    The best centers do not depend on a common factor of the targets, whose squares could underflow or overflow.
    """
    if count_per_output < len(order):
        problem = problem.select_rows(sample_observed_rows(problem, order, count_per_output))
    _, exponent = np.frexp(abs(problem.Y).max())
    real_targets = np.ascontiguousarray(problem.Y).view(float)
    return replace(problem, Y=np.ldexp(real_targets, -exponent).view(problem.Y.dtype))
