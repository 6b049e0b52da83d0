"""Weighted means and spreads of columns."""

import numpy as np

from ..records import Array

TINY = np.finfo(float).tiny


def _get_anchors(values: Array, weights: Array | None) -> Array:
    """Return each column's entry with the largest weight. Subtracting it makes the mean of a constant exact."""
    if weights is None:
        return values[0]
    return values[weights.argmax(axis=0), np.arange(values.shape[1])]


def compute_weighted_means(values: Array, weights: Array | None) -> Array:
    """Return the weighted mean of each column of the finite (n, T) `values`, or 0 for a column without weight.

    `weights` is None, (n, 1) or (n, T).
    """
    if not len(values):
        return np.zeros(values.shape[1], values.dtype)
    anchors = _get_anchors(values, weights)
    offsets = values - anchors
    if weights is None:
        return anchors + np.einsum("it->t", offsets) / len(values)
    totals = weights.sum(axis=0)
    weighted_sums = np.einsum("it,it->t", np.broadcast_to(weights, values.shape), offsets)
    return np.where(totals > 0, anchors + weighted_sums / np.maximum(totals, TINY), 0)


def compute_weighted_moments(values: Array, weights: Array | None, centered: bool = True) -> tuple[Array, Array]:
    """Return the weighted mean of each column (0 unless `centered`), and the root mean square about that mean."""
    means = compute_weighted_means(values, weights) if centered else np.zeros(values.shape[1], values.dtype)
    if weights is None:
        weights = np.ones((len(values), 1))
    fractions = weights / np.maximum(weights.sum(axis=0), TINY)
    deviations = np.where(weights > 0, abs(values - means), 0)
    scales = np.maximum(deviations.max(axis=0), TINY)  # so that no square overflows or underflows
    return means, scales * np.sqrt((fractions * (deviations / scales) ** 2).sum(axis=0))
