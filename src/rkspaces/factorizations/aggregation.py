"""A two-level preconditioner for points in the plane that are much denser than the fit can resolve.

Nearest neighbors screen poorly there, because their noise dominates the differences between them. On a box that is
small enough, however, the function is affine to within the noise, so the box's observations are equivalent to three
observations at sigma points, which have its mean and covariance. With Q the orthonormal basis of those affine functions
and M the noise at the sigma points, the inverse of the whitened matrix is close to
I - Q Q' + Q sqrt(M) inv(K + M) sqrt(M) Q', and the inner inverse has a preconditioner of its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..kernels.base import Kernel
from ..multipole.tree import PointTree, compute_root_box
from ..records import Array
from ..vecchia.metric import compute_search_coordinates
from .preconditioners import Preconditioner, RealPreconditioner
from .system import System

MAX_BOX_SIGNAL = 3.0
"""A box is aggregated if its total precision times the variogram at its typical radius is at most this value."""

MIN_BOX_COUNT = 5
"""The points of a smaller box are kept."""

MAX_COARSE_FRACTION = 0.5
"""Aggregation is used if it leaves at most this fraction of the points."""

MIN_VARIANCE_RATIO = 1e-8
"""A direction with less than this fraction of a box's variance is dropped, as for collinear points."""

RELATIVE_METRIC_STEP = 1e-3
"""The kernel's metric is measured over this fraction of the extent of the points, which is short beside a period."""

_ANGLES = 2 * np.pi * np.arange(3) / 3
SIMPLEX = 2**0.5 * np.array([np.cos(_ANGLES), np.sin(_ANGLES)])
"""The three columns have zero mean and unit covariance."""

TYPICAL_OFFSETS = np.array([[1, 0], [0, 1], [0.5**0.5, 0.5**0.5], [0.5**0.5, -(0.5**0.5)]]) / 6**0.5
"""Offsets at the root mean square radius of the unit square."""


class Aggregation(NamedTuple):
    """The `coarse_system` at the sigma points and the kept points, and the (n, m) `basis` Q."""

    coarse_system: System
    basis: csr_array


def aggregate_system(system: System) -> Aggregation | None:
    """Return the aggregation of `system`, or None if it does not apply or removes too few points."""
    kernel = system.kernel
    if system.X.shape[1] != 2 or system.output_count != 1 or not system.observed_noise.min() > 0:
        return None
    if not (kernel.is_real and all(atom.stationary for atom, _ in kernel.terms)):
        return None
    points = system.X[system.observed_indices]
    precisions = 1 / system.observed_noise
    labels = _label_boxes(system, points, precisions)
    aggregated_rows = np.flatnonzero(labels >= 0)
    kept_rows = np.flatnonzero(labels < 0)
    sigma_count = 3 * (int(labels.max()) + 1)
    coarse_count = sigma_count + len(kept_rows)
    if coarse_count > MAX_COARSE_FRACTION * len(points):
        return None
    labels = labels[aggregated_rows]
    sigma_points, sigma_noise, values = _fit_affine_basis(points[aggregated_rows], precisions[aggregated_rows], labels)
    rows = np.concatenate([np.repeat(aggregated_rows, 3), kept_rows])
    columns = np.concatenate([(3 * labels[:, None] + np.arange(3)).ravel(), np.arange(sigma_count, coarse_count)])
    entries = np.concatenate([values.ravel(), np.ones(len(kept_rows))])
    basis = csr_array((entries, (rows, columns)), shape=(len(points), coarse_count))
    noise = np.concatenate([sigma_noise, system.observed_noise[kept_rows]])
    return Aggregation(System(kernel, np.vstack([sigma_points, points[kept_rows]]), 1, noise[:, None]), basis)


def _measure_length_scales(kernel: Kernel, points: Array) -> Array:
    """Return the length scale of each input relative to the shortest, or ones if `kernel` ignores an input."""
    step = RELATIVE_METRIC_STEP * np.ptp(points, axis=0).max()
    coordinates = compute_search_coordinates(kernel, points[0] + step * np.eye(3, 2, -1))
    distances = np.linalg.norm(coordinates[1:] - coordinates[0], axis=1)
    return distances.max() / distances if distances.all() else np.ones(2)


def _label_boxes(system: System, points: Array, precisions: Array) -> Array:
    """Return for each point the index of the largest quadtree box that can be aggregated, or -1 if there is none."""
    tree = PointTree(points)
    length_scales = _measure_length_scales(system.kernel, points)
    boxes = tree.create_root(*compute_root_box(points.min(axis=0), points.max(axis=0), length_scales))
    origin = np.zeros((1, 2))
    variance = system.compute_gram(origin).item()
    labels = np.full(len(points), -1)
    box_count = 0
    while True:
        variogram = variance - system.compute_gram(origin, TYPICAL_OFFSETS * boxes.widths).min()
        cumulative_precisions = np.concatenate([[0], np.cumsum(precisions[tree.order])])
        box_precisions = cumulative_precisions[boxes.starts + boxes.counts] - cumulative_precisions[boxes.starts]
        is_large = boxes.counts >= MIN_BOX_COUNT
        is_aggregated = is_large & (variogram * box_precisions <= MAX_BOX_SIGNAL)
        positions, _, indices = boxes.split_segments(np.flatnonzero(is_aggregated), 1).T
        labels[tree.order[positions]] = box_count + np.cumsum(is_aggregated)[indices] - 1
        box_count += int(is_aggregated.sum())
        split_mask = is_large & ~is_aggregated & boxes.find_divisible_boxes()
        if not split_mask.any():
            return labels
        boxes = tree.split_boxes(boxes, split_mask)[0]


def _fit_affine_basis(points: Array, precisions: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the sigma points of each box, their noise variances, and each point's three entries of Q."""
    box_precisions = np.bincount(labels, precisions)
    fractions = precisions / box_precisions[labels]
    averaging = csr_array((fractions, (labels, np.arange(len(points)))))
    means = averaging @ points
    offsets = points - means[labels]
    offsets -= (averaging @ offsets)[labels]  # far from the origin, the rounded means are not exact enough
    covariances = (averaging @ (offsets[:, :, None] * offsets[:, None]).reshape(-1, 4)).reshape(-1, 2, 2)
    variances, axes = np.linalg.eigh(covariances)
    is_resolved = variances > MIN_VARIANCE_RATIO * variances[:, -1:]
    deviations = np.sqrt(np.where(is_resolved, variances, 0))
    sigma_points = means[:, :, None] + axes * deviations[:, None] @ SIMPLEX
    inverse_deviations = np.divide(1, deviations, out=np.zeros_like(deviations), where=is_resolved)
    whitening = axes * inverse_deviations[:, None] @ SIMPLEX
    values = np.sqrt(fractions / 3)[:, None] * (1 + np.einsum("ia,iab->ib", offsets, whitening[labels]))
    return sigma_points.swapaxes(1, 2).reshape(-1, 2), np.repeat(3 / box_precisions, 3), values


class AggregationPreconditioner(RealPreconditioner):
    """The preconditioner of this module. `create_coarse` makes that of the coarse system."""

    def __init__(
        self, system: System, aggregation: Aggregation, create_coarse: Callable[[System], Preconditioner]
    ) -> None:
        self.system = system
        self._basis = aggregation.basis
        self._coarse = create_coarse(aggregation.coarse_system)
        self._scale = system.observed_noise[:, None] ** -0.5
        self._coarse_deviations = np.sqrt(aggregation.coarse_system.noise)

    def solve_observed_system(self, rhs: Array) -> Array:
        whitened = rhs * self._scale
        projection = self._basis.T @ whitened
        coarse_solution = self._coarse_deviations * self._coarse.apply_inverse(self._coarse_deviations * projection)
        return (whitened + self._basis @ (coarse_solution - projection)) * self._scale

    def upgrade_after(self, iteration_count: int) -> bool:
        return self._coarse.upgrade_after(iteration_count)

    def release_memory(self) -> None:
        self._coarse.release_memory()
