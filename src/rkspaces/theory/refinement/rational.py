"""The matrix order between rational spectral densities, where that of K can be a Schur complement in that of G.

Positive semi-definite matrices are in order exactly if rank(G - K) = rank G - rank K. The last two ranks do not depend
on the frequency. The minors of G - K are rational in t = |w|², so they vanish identically if they do at enough t.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.radial import Matern
from ...kernels.spectrum import Density
from ...records import Array
from .components import SpectralComponent
from .matrix_pairs import ScaledEigensystem
from .ranks import bound_rank

MAX_NUMERATOR_DEGREE = 200
"""The largest degree of the numerator of a minor, which is the number of its eigendecompositions."""

MIN_POLE_SEPARATION = 1e-2
"""Distinct poles must differ by this fraction, or else the differences of their densities resemble rounding errors."""

MIN_TERM_FRACTION = 1e-5
"""Each term must contribute this fraction to each of its rows at some t, or else the test could not detect it."""

NODE_RANGE_FACTOR = 10.0
"""The positive values of t extend by this factor beyond the moduli of the poles."""


class RationalDensity(NamedTuple):
    """The function `peak` (1 + t / `pole`)^-`power` of t = |w|²."""

    peak: float
    pole: float
    power: int


def _parse_density(density: Density) -> RationalDensity | None:
    """Return the rational form of an isotropic, unshifted Matern density for which nu + d / 2 is an integer."""
    dimension = len(density.center)
    match density.shape:
        case (family, float(length_scale), float(nu)) if (
            family is Matern and density.log_value and not any(density.center)
        ):
            power = nu + dimension / 2
            if math.isfinite(power) and power % 1 == 0:
                peak = math.exp(density.log_value(np.zeros(dimension)))
                return RationalDensity(peak, 2 * nu / length_scale**2, int(power))
    return None


def _select_nodes(poles: Array, numerator_degree: int) -> Array:
    """Return more than `numerator_degree` values of t, among them one on either side of each pole."""
    positive_nodes = np.geomspace(poles[0] / NODE_RANGE_FACTOR, poles[-1] * NODE_RANGE_FACTOR, numerator_degree + 1)
    offset = MIN_POLE_SEPARATION / 2
    return np.r_[positive_nodes, -poles * (1 - offset), -poles * (1 + offset)]


def has_subtractive_ranks(densities: Sequence[SpectralComponent[Density]]) -> bool:
    """Return whether the `densities` are rational and rank(G - K) = rank G - rank K holds almost everywhere."""
    forms = [form for density in densities if (form := _parse_density(density.piece)) is not None]
    if len(forms) < len(densities):
        return False
    pairs = [density.pair for density in densities]
    old_rank = bound_rank([pair.compute_range("old") for pair in pairs])
    new_rank = bound_rank([pair.compute_range("new") for pair in pairs])
    if old_rank.low < old_rank.high or new_rank.low < new_rank.high or new_rank.low <= old_rank.low:
        return False
    expected_rank = new_rank.low - old_rank.low
    peaks, poles, powers = np.array(forms).T
    numerator_degree = (expected_rank + 1) * int(powers.sum())
    distinct_poles = np.unique(poles)
    has_close_poles = (np.diff(distinct_poles) < MIN_POLE_SEPARATION * distinct_poles[1:]).any()
    if numerator_degree > MAX_NUMERATOR_DEGREE or has_close_poles:
        return False

    nodes = _select_nodes(distinct_poles, numerator_degree)
    bases = 1 + nodes[:, None] / poles
    with np.errstate(all="ignore"):
        weights = peaks * bases**-powers
        references = abs(weights)[:, :, None] * np.array([pair.reference for pair in pairs])
    if not (np.isfinite(references).all() and weights.all()):
        return False
    total_references = references.sum(axis=1, keepdims=True)
    detectable_mask = (references >= MIN_TERM_FRACTION * total_references).any(axis=0)
    if not detectable_mask[references.any(axis=0)].all():
        return False
    differences = np.tensordot(weights, [pair.difference for pair in pairs], axes=1)
    error_growths = (powers / np.minimum(abs(bases), 1)).max(axis=1)  # the cancellation near a pole
    for difference, reference, error_growth in zip(differences, total_references[:, 0], error_growths):
        eigensystem = ScaledEigensystem(difference, reference)
        if np.count_nonzero(abs(eigensystem.values) > error_growth * eigensystem.tolerance) > expected_rank:
            return False
    return True
