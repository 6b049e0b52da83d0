"""Detection of rows that are copies of other rows, as opposed to independent replicates.

A copy repeats the noise of its original, so the likelihood would infer that there is no noise. A replicate has its
own noise, and its scatter is the most direct information on the noise level.
"""

import numpy as np
from scipy.special import pdtrc

from ...data.duplicates import find_unique_rows
from ...data.problem import Problem
from ...records import Array
from ...selection.grouping import find_near_duplicates

MIN_COPY_FRACTION = 0.75
"""If a larger fraction of the repeated inputs also repeat every target, they are copies and not rounded replicates."""

MIN_TIE_EXCESS = 3
MAX_P_VALUE = 1e-3
"""Fewer ties are copies if they exceed this multiple of the number that rounding explains, at this significance."""


def find_originals(problem: Problem) -> Array | None:
    """Return for each row the row of which it is a copy, or else its own index. Return None if there is no copy.

    A copy has the targets of an earlier row. It also has the same inputs, or belongs to a cluster of near-duplicate
    inputs in which no target varies.
    """
    if len(np.unique(problem.Y[:, 0])) == len(problem.Y):
        return None
    labels = find_near_duplicates(problem.X)
    if labels is None:
        return None
    observed_mask = problem.entry_weights > 0
    first_rows = np.unique(labels, return_index=True)[1][labels]
    repeat_mask = first_rows != np.arange(len(first_rows))
    differing_mask = ((problem.Y[first_rows] != problem.Y) | (observed_mask[first_rows] != observed_mask)).any(axis=1)
    varying_mask = np.bincount(labels, differing_mask)[labels] > 0
    unique_rows, inverse = find_unique_rows(np.hstack([problem.X, problem.Y.real, problem.Y.imag, observed_mask]))
    equal_rows = unique_rows[inverse]
    exact_mask = equal_rows != np.arange(len(labels))
    tied_mask = exact_mask | (repeat_mask & ~varying_mask)
    if tied_mask.sum() > MIN_COPY_FRACTION * repeat_mask.sum():
        return np.where(varying_mask, equal_rows, first_rows)
    expected_count = repeat_mask.sum() * _estimate_tie_probability(problem, first_rows, differing_mask)
    exact_count = exact_mask.sum()
    if exact_count > MIN_TIE_EXCESS * expected_count and pdtrc(exact_count - 1, expected_count) < MAX_P_VALUE:
        return equal_rows
    return None


def drop_copied_rows(problem: Problem) -> Problem:
    """Return `problem` without its copies, or `problem` itself if it has none."""
    originals = find_originals(problem)
    return problem if originals is None else problem.select_rows(np.unique(originals))


def _estimate_tie_probability(problem: Problem, first_rows: Array, differing_mask: Array) -> float:
    """Return the probability that a replicate equals an earlier one by chance, from the resolution and the scatter.

    `first_rows` maps each row to the first of its cluster, and `differing_mask` marks the rows that differ from it.
    """
    group_sizes = np.bincount(first_rows)
    pair_count = group_sizes @ (group_sizes - 1) / 2
    pairs_per_repeat = pair_count / (len(first_rows) - np.count_nonzero(group_sizes))
    probabilities = [1.0]
    for column in problem.Y.real.T:
        differences = abs(column - column[first_rows])[differing_mask]
        if not differences.any():
            continue
        values, counts = np.unique(column, return_counts=True)
        rounding_probability = np.diff(values).min() / (2 * np.median(differences[differences > 0]))
        point_mass_probability = (counts @ (counts - 1)) / len(column) ** 2  # such as that of a censored value
        probabilities.append(pairs_per_repeat * (rounding_probability + point_mass_probability))
    return float(min(probabilities))
