"""Derivative-free multistart maximization on a box or on R^d. It gives only lower bounds on a supremum."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ..kernels.domains import Domain
from ..records import Array
from .domains import compute_sampling_box, get_bounding_box

type Objective = Callable[[Array], Array]
"""A function from (m, d) points to their (m,) values."""

SAMPLE_COUNT = 2048
"""The number of uniform samples, and the minimum number of samples near the nodes."""

BOUNDARY_PADDING = 0.02
"""Samples are drawn from a box that is wider by this fraction and then clipped, so that some lie on its faces."""

SPACING_NEIGHBOR_RANK = 3
"""The local spacing at a node is the distance to its nearest node of this rank; the node itself has rank 1."""

MAX_SAMPLE_NEIGHBORS = 7
"""A sample is a start point if it has the largest value among this many nearest samples, itself included."""

MAX_ITERATIONS = 80

STEP_RTOL = 1e-6
"""A search stops once its step size is below this fraction of the initial step size."""

STEP_GROWTH = 1.25
"""The next step size as a multiple of the accepted displacement, before `STEP_FACTOR_RANGE` is applied."""

STEP_FACTOR_RANGE = (0.2, 2.0)
"""The smallest and largest factor by which one iteration changes a step size."""

MIN_CURVATURE = 1e-300
"""Prevents division by zero where the objective is constant."""

MERGE_DISTANCE_RATIO = 0.05
"""Two searches have reached the same maximum if their distance has shrunk to this fraction of its initial value."""

MAX_MERGE_NEIGHBORS = 8


class LocalMaxima(NamedTuple):
    """Distinct local maxima and their `values`. `labels[i]` is the index of the maximum reached from start point i."""

    points: Array
    values: Array
    labels: Array


def _draw_samples(nodes: Array, low: Array, high: Array) -> Array:
    """Return nodes, perturbations of them on the scale of their spacing, and uniform samples of the box."""
    rng = np.random.default_rng(0)
    dimension = len(low)
    widths = high - low
    selected_nodes = nodes[rng.permutation(len(nodes))[: 2 * SAMPLE_COUNT]]
    unit_nodes = selected_nodes / widths
    neighbor_rank = min(SPACING_NEIGHBOR_RANK, len(selected_nodes))
    unit_distances, _ = KDTree(unit_nodes).query(unit_nodes, [neighbor_rank])
    spacing = unit_distances * widths / np.sqrt(dimension)
    copy_count = 1 + SAMPLE_COUNT // len(selected_nodes)
    perturbed_nodes = selected_nodes + spacing * rng.normal(size=(copy_count, *selected_nodes.shape))
    uniform_samples = low + widths * rng.uniform(-BOUNDARY_PADDING, 1 + BOUNDARY_PADDING, (SAMPLE_COUNT, dimension))
    samples = np.vstack([selected_nodes, *perturbed_nodes, uniform_samples])
    return np.unique(np.clip(samples, low, high), axis=0)


def _run_compass_search(
    objective: Objective, points: Array, values: Array, step_sizes: Array, low: Array, high: Array
) -> None:
    """Maximize `objective` from all `points` at once, updating `points`, `values` and `step_sizes` in place.

    An iteration tries one step in both directions of each axis, and the vertex of the separable quadratic model
    through those values. It accepts the best trial if that increases the value.
    """
    dimension = len(low)
    min_step_sizes = STEP_RTOL * step_sizes[:, 0]
    directions = np.vstack([np.eye(dimension), -np.eye(dimension)])
    for _ in range(MAX_ITERATIONS):
        active = np.flatnonzero(step_sizes[:, 0] > min_step_sizes)
        if not len(active):
            return
        trials = np.clip(points[active, None] + step_sizes[active, None] * directions, low, high)
        trial_values = objective(trials.reshape(-1, dimension)).reshape(len(active), -1)

        forward_values = trial_values[:, :dimension]
        backward_values = trial_values[:, dimension:]
        central_differences = forward_values - backward_values
        curvatures = 2 * values[active, None] - forward_values - backward_values
        # This lower bound makes the model concave and keeps its vertex within two steps.
        curvatures = np.maximum(curvatures, abs(central_differences) / 4 + MIN_CURVATURE)
        vertices = np.clip(points[active] + step_sizes[active] * central_differences / (2 * curvatures), low, high)
        trials = np.concatenate([trials, vertices[:, None]], axis=1)
        trial_values = np.c_[trial_values, objective(vertices)]

        best = (np.arange(len(active)), trial_values.argmax(axis=1))
        improved_mask = trial_values[best] > values[active]
        displacements = abs(trials[best] - points[active]) / step_sizes[active]
        accepted_displacements = displacements.max(axis=1) * improved_mask
        points[active[improved_mask]] = trials[best][improved_mask]
        values[active[improved_mask]] = trial_values[best][improved_mask]
        step_sizes[active] *= np.clip(STEP_GROWTH * accepted_displacements, *STEP_FACTOR_RANGE)[:, None]


def _label_maxima(start_points: Array, final_points: Array) -> Array:
    """Return one label for each search, equal for searches that converged to the same maximum."""
    count = len(final_points)
    neighbor_ranks = range(1, min(count, MAX_MERGE_NEIGHBORS) + 1)
    final_distances, neighbors = KDTree(final_points).query(final_points, neighbor_ranks)
    start_distances = np.linalg.norm(start_points[:, None] - start_points[neighbors], axis=2)
    rows, ranks = np.nonzero(final_distances <= MERGE_DISTANCE_RATIO * start_distances)
    adjacency = coo_array((np.ones(len(rows)), (rows, neighbors[rows, ranks])), shape=(count, count))
    _, labels = connected_components(adjacency, directed=False)
    return labels


class LocalMaximizer:
    """Multistart search on a box or on R^d, for objectives that vary on the scale of the spacing of `nodes`."""

    def __init__(self, nodes: Array, domain: Domain) -> None:
        low, high = compute_sampling_box(domain, nodes)
        self._domain = domain
        self._low = low
        self._widths = high - low
        self._samples = _draw_samples(nodes, low, high)
        self._tree = KDTree(self._scale_to_unit_box(self._samples))
        neighbor_count = min(2 * len(low) + 1, MAX_SAMPLE_NEIGHBORS, len(self._samples))
        _, self._neighbors = self._tree.query(self._tree.data, neighbor_count)

    def _scale_to_unit_box(self, points: Array) -> Array:
        return (points - self._low) / self._widths

    def select_start_points(self, objective: Objective, count: int) -> Array:
        """Return the `count` best samples among those that maximize `objective` over their nearest neighbors."""
        values = objective(self._samples)
        maximum_indices = np.flatnonzero(values >= values[self._neighbors].max(axis=1))
        descending_order = np.argsort(-values[maximum_indices])
        return self._samples[maximum_indices[descending_order[:count]]]

    def find_local_maxima(self, objective: Objective, start_points: Array) -> LocalMaxima:
        """Maximize `objective` from each of the `start_points`, which lie in the domain, and merge equal results."""
        points = start_points.copy()
        values = objective(start_points)
        unit_start_points = self._scale_to_unit_box(start_points)
        unit_distances, _ = self._tree.query(unit_start_points, [2])  # the nearest sample may be the point itself
        step_sizes = unit_distances * self._widths / np.sqrt(len(self._widths))
        _run_compass_search(objective, points, values, step_sizes, *get_bounding_box(self._domain))
        labels = _label_maxima(unit_start_points, self._scale_to_unit_box(points))
        descending_order = np.argsort(-values)
        _, first_occurrences = np.unique(labels[descending_order], return_index=True)
        best_indices = descending_order[first_occurrences]
        return LocalMaxima(points[best_indices], values[best_indices], labels)
