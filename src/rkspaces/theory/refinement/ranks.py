"""Two-sided bounds on numerical ranks, and the three-valued tests that are built on them.

A value within the rounding error of the input counts as zero, and a value above `MARGIN` times that error counts as
nonzero. A value in between leaves the result undecided (None). Rows and columns are equilibrated first, so the units
of the outputs have no effect.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.matrices import ROUNDING_RTOL
from ...linalg.blas import multiply_matrices
from ...linalg.decompositions import compute_singular_values, compute_svd
from ...records import Array

MARGIN = 1e3
"""The ratio between the smallest value that is certainly nonzero and the largest that counts as zero."""

MAX_ISOMETRY_ERROR = 1e-10
"""Norms that differ by more than this are never accepted as equal, however ill-conditioned the bases are."""

INCONCLUSIVE_REASON = "a singular value or an eigenvalue is too close to the rounding error to decide"


class Range(NamedTuple):
    """The span of k functions, as `columns` (points, outputs, k). Rounding is relative to `magnitudes` (outputs, k)."""

    columns: Array
    magnitudes: Array


class RankBounds(NamedTuple):
    """The bounds `low` <= rank <= `high` for a subspace of a space of dimension `ambient_dimension`.

    `well_conditioned` counts the singular values above the square root of the tolerance. Rounding errors perturb the
    corresponding directions only slightly.
    """

    low: int
    high: int
    well_conditioned: int
    ambient_dimension: int


def is_negligible(value: float, tolerance: float) -> bool | None:
    """Return True if `value` <= `tolerance`, False if it exceeds `MARGIN` * `tolerance`, and otherwise None."""
    if value <= tolerance:
        return True
    if value > MARGIN * tolerance:
        return False
    return None


def compute_conjunction(truth_values: Iterable[bool | None]) -> bool | None:
    """Return the three-valued AND: False if any value is False, else None if any is None, else True."""
    distinct_values = set(truth_values)
    if False in distinct_values:
        return False
    if None in distinct_values:
        return None
    return True


def _compute_log_spread(magnitudes: Array, axis: int) -> float:
    """Return the largest log ratio between the maximum along `axis` and a nonzero entry."""
    maxima = np.broadcast_to(magnitudes.max(axis=axis, keepdims=True), magnitudes.shape)
    nonzero_mask = magnitudes > 0
    return float(np.log(maxima[nonzero_mask] / magnitudes[nonzero_mask]).max(initial=0))


def _compute_equilibration(magnitudes: Array) -> Array:
    """Return divisors that scale the largest magnitude in each row and column to 1, the more uniform axis first."""
    axes = (0, 1) if _compute_log_spread(magnitudes, 0) < _compute_log_spread(magnitudes, 1) else (1, 0)
    divisors = np.ones(magnitudes.shape)
    for axis in axes:
        maxima = (magnitudes / divisors).max(axis=axis, keepdims=True)
        divisors *= np.where(maxima > 0, maxima, 1)
    return divisors


def _count_singular_values(values: Array, tolerance: float, *, is_sampled: bool) -> tuple[int, int, int]:
    """Return the `low`, `high` and `well_conditioned` counts for descending singular `values`.

    The singular values of smooth functions sampled at points decay steadily through any threshold. So if `is_sampled`,
    those below `tolerance` count as zero only if all the others exceed its cube root, which such a decay excludes.
    """
    low = int((values > MARGIN * tolerance).sum())
    high = int((values > tolerance).sum())
    well_conditioned = int((values > np.sqrt(tolerance)).sum())
    if is_sampled and high and values[high - 1] ** 3 < tolerance:
        high = len(values)
    return low, high, min(well_conditioned, low)


def bound_rank(
    ranges: Sequence[Range],
    pointwise_ranges: Sequence[Range] = (),
    point_count: int = 1,
    *,
    require_separation: bool = False,
) -> RankBounds:
    """Bound the dimension of a sum of spaces of functions on `point_count` points.

    The summands are the `ranges`, and the space of all functions with values in the sum of the `pointwise_ranges`.
    The latter is counted exactly, and the `ranges` are projected onto its orthogonal complement. With
    `require_separation`, singular values count as zero only if they are separated from the others, as for a sample.
    """
    all_ranges = [*pointwise_ranges, *ranges]
    if not any(span.magnitudes.size for span in all_ranges):
        return RankBounds(0, 0, 0, 0)
    magnitudes = np.hstack([span.magnitudes for span in all_ranges])
    divisors = _compute_equilibration(magnitudes)
    output_count, column_count = divisors.shape
    ambient_dimension = point_count * int(magnitudes.any(axis=1).sum())
    tolerance = ROUNDING_RTOL * np.sqrt(point_count * divisors.size)

    pointwise_column_count = sum(span.magnitudes.shape[1] for span in pointwise_ranges)
    pointwise_rank = 0
    pointwise_well_conditioned = 0
    complement_basis = np.eye(output_count)
    if pointwise_column_count:
        pointwise_columns = np.hstack([span.columns[0] for span in pointwise_ranges])
        vectors, values, _ = compute_svd(pointwise_columns / divisors[:, :pointwise_column_count])
        pointwise_tolerance = ROUNDING_RTOL * np.sqrt(output_count * pointwise_column_count)
        counts = _count_singular_values(values, pointwise_tolerance, is_sampled=False)
        pointwise_rank, max_pointwise_rank, pointwise_well_conditioned = counts
        if pointwise_rank < max_pointwise_rank:
            low = point_count * pointwise_rank
            return RankBounds(low, ambient_dimension, point_count * pointwise_well_conditioned, ambient_dimension)
        complement_basis = vectors[:, pointwise_rank:].conj().T
        tolerance = tolerance / values[:pointwise_rank].min(initial=1)  # the error of the computed complement

    base_rank = point_count * pointwise_rank
    base_well_conditioned = point_count * pointwise_well_conditioned
    if pointwise_rank == output_count or pointwise_column_count == column_count:
        return RankBounds(base_rank, base_rank, base_well_conditioned, ambient_dimension)
    columns = np.concatenate([span.columns for span in ranges], axis=2) / divisors[:, pointwise_column_count:]
    projected_columns = (complement_basis @ columns).reshape(-1, columns.shape[2])
    values = compute_singular_values(projected_columns)
    is_sampled = require_separation or point_count > 1
    low, high, well_conditioned = _count_singular_values(values, tolerance, is_sampled=is_sampled)
    high = min(base_rank + high, ambient_dimension)
    return RankBounds(base_rank + low, high, base_well_conditioned + well_conditioned, ambient_dimension)


def has_full_rank(ranges: Sequence[Range], dimension: int) -> bool:
    """Return whether the sum of the `ranges` certainly has this `dimension`."""
    return bound_rank(ranges).low == dimension


def has_directions_outside(ranges: Sequence[Range], reference_ranges: Sequence[Range]) -> bool:
    """Return whether the sum of the `ranges` is certainly not contained in the sum of the `reference_ranges`."""
    return bound_rank([*reference_ranges, *ranges]).low > bound_rank(reference_ranges).high


def is_direct_sum(first: RankBounds, second: RankBounds, total: RankBounds) -> bool | None:
    """Decide whether two subspaces intersect trivially, from their dimensions and that of their sum, `total`."""
    if total.low >= first.high + second.high or first.high == 0 or second.high == 0:
        return True
    if total.high < first.well_conditioned + second.well_conditioned:
        return False
    if total.ambient_dimension < first.low + second.low:
        return False
    return None


def is_isometric_embedding(
    old_root: Array, new_root: Array, old_rank: RankBounds, new_rank: RankBounds, error_growth: float
) -> bool | None:
    """Decide whether `old_root` = `new_root` T for a partial isometry T (Theorem 3.3).

    Equivalently, `new_root` `new_root`* refines `old_root` `old_root`*. The rounding errors of the two matrices have
    been amplified by the factor `error_growth`.
    """
    if old_rank.high == 0:
        return True
    if old_rank.low > new_rank.high:
        return False
    rank = new_rank.low
    if rank == 0 or rank < new_rank.high or rank > min(new_root.shape) or not old_root.size:
        return None
    vectors, values, _ = compute_svd(new_root, full_matrices=False)
    if values[rank - 1] <= ROUNDING_RTOL * values[0]:
        return None
    basis = vectors[:, :rank]
    coordinates = multiply_matrices(basis.conj().T, old_root)
    range_error = abs(old_root - multiply_matrices(basis, coordinates)).max() / values[0]
    # These are the singular values of T. The first `old_rank.low` must be 1, and each of the others 0 or 1.
    map_values = compute_singular_values(coordinates / values[:rank, None])
    leading_error = abs(map_values[: old_rank.low] - 1).max(initial=0)
    trailing_error = np.minimum(map_values, abs(map_values - 1)).max()
    error = max(range_error, leading_error, trailing_error)
    tolerance = ROUNDING_RTOL * error_growth * values[0] / values[rank - 1]
    if error > MARGIN * tolerance:
        return False
    if error <= min(tolerance, MAX_ISOMETRY_ERROR) and old_rank.low == old_rank.high <= len(map_values):
        return True
    return None
