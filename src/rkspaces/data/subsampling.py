"""Seeded samples of rows. Each function returns row indices, and the same ones on every call."""

import numpy as np

from ..records import Array
from .neighbors import standardize_points
from .problem import Problem

SEED = 0

CLUSTER_COUNT = 6
"""The number of clusters in `sample_clustered_rows`."""

MIN_OUTPUT_FRACTION = 1 / 8
"""In a clustered sample, each output is observed in at least this fraction of the rows, if the data allow."""


def permute_rows(row_count: int) -> Array:
    """Return a random permutation of the rows."""
    return np.random.default_rng(SEED).permutation(row_count)


def sample_rows(row_count: int, size: int) -> Array:
    """Return at most `size` distinct rows, in random order."""
    return np.random.default_rng(SEED).choice(row_count, min(row_count, size), replace=False)


def sample_observed_rows(problem: Problem, order: Array, count_per_output: int) -> Array:
    """Return, sorted, the first `count_per_output` rows of `order` at which each output is observed."""
    if count_per_output >= len(order):
        return np.sort(order)
    observed_mask = problem.entry_weights[order] > 0
    return np.unique(np.concatenate([order[column][:count_per_output] for column in observed_mask.T]))


def sample_covering_rows(problem: Problem, size: int) -> Array:
    """Return about `size` sorted rows, up to half of which are chosen so that every output is observed."""
    order = permute_rows(len(problem.X))
    if not problem.has_shared_weights:
        count_per_output = max(size // (2 * problem.Y.shape[1]), 1)
        required_mask = np.isin(order, sample_observed_rows(problem, order, count_per_output))
        order = order[np.argsort(~required_mask, kind="stable")]
        size = max(size, int(required_mask.sum()))
    return np.sort(order[:size])


def sample_clustered_rows(problem: Problem, size: int) -> Array:
    """Return about `size` sorted rows: half at random, and half in clusters, which retain short-range variation."""
    row_count = len(problem.X)
    if row_count <= size:
        return np.arange(row_count)
    order = permute_rows(row_count)
    points = standardize_points(problem.X)
    cluster_size = size // (2 * CLUSTER_COUNT)
    selected_mask = np.zeros(row_count, bool)
    selected_mask[order[: size // 2]] = True
    for center in order[:CLUSTER_COUNT]:
        squared_distances = np.where(selected_mask, np.inf, ((points - points[center]) ** 2).sum(axis=1))
        selected_mask[np.argpartition(squared_distances, cluster_size)[:cluster_size]] = True
    selected_mask[sample_observed_rows(problem, order, int(size * MIN_OUTPUT_FRACTION))] = True
    return np.flatnonzero(selected_mask)
