"""The test of one channel.

A channel is a subspace of functions that is linearly independent of all other channels: a cell or a sphere of
frequency space, a single frequency, or a monomial. Whether G refines K on it depends only on the channel's matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...records import Array
from .matrix_pairs import MatrixPair, are_differences_semidefinite, are_ranges_independent, sum_pairs

GENERIC_COORDINATE_RANGE = (0.15, 0.85)
"""Generic points stay away from 0 and 1, so that they lie well inside a cell and off the coordinate planes."""


class ChannelVerdict(NamedTuple):
    """Whether G refines K on the functions that `description` names.

    `is_difference_semidefinite` is true if G - K is known to be positive semi-definite on the channel. A refutation
    then means that the spaces of K and G - K intersect.
    """

    holds: bool | None
    is_difference_semidefinite: bool
    description: str
    is_finite_dimensional: bool = False


def check_channel(
    description: str,
    pairs: Sequence[MatrixPair],
    rough_pairs: Sequence[MatrixPair],
    *,
    is_finite_dimensional: bool = True,
) -> ChannelVerdict:
    """Test a channel whose spectral weights are included in `pairs`.

    `rough_pairs` belong to rough terms, whose spaces also contain the functions of the channel on a bounded domain.
    """
    if not are_differences_semidefinite(pairs):
        pairs = [sum_pairs(pairs)]
        is_sum_semidefinite = are_differences_semidefinite(pairs)
        if not is_sum_semidefinite:
            return ChannelVerdict(is_sum_semidefinite, False, description, is_finite_dimensional)
    holds = are_ranges_independent([*pairs, *rough_pairs])
    return ChannelVerdict(holds, True, description, is_finite_dimensional)


def draw_generic_points(dimension: int, count: int = 2) -> Array:
    """Return points of the unit cube at which a polynomial matrix has, almost surely, its generic rank."""
    low, high = GENERIC_COORDINATE_RANGE
    return np.random.default_rng(1).uniform(low, high, (count, dimension))
