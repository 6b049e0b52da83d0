"""Weak log-normal priors on the length scales and the noise, which decide where the likelihood is flat."""

from typing import NamedTuple

import numpy as np

from ...records import Array

SHARED_LENGTH_SCALE_MEDIAN = 1.0
PER_INPUT_LENGTH_SCALE_MEDIAN = 5.0
"""The medians relative to the spread of the points, which grows with the square root of the number of inputs.

That of one input among several is longer, so that an input is inactive unless the data shows an effect.
"""

LOG_LENGTH_SCALE_STD = 1.7
"""A length scale 30 times from its median costs two units of log likelihood."""

NOISE_FRACTION_MEDIAN = 0.03
LOG_NOISE_VARIANCE_STD = 3.5
"""The prior of the noise variance as a fraction of the targets' variance: pure noise is one deviation above it."""


class Prior(NamedTuple):
    """Independent normal distributions of the coordinates. An entry 0 of `precisions` is a flat prior."""

    means: Array
    precisions: Array

    def compute_penalty(self, x: Array) -> float:
        """Return the negative log density at the coordinates `x`, relative to that at the mode."""
        return float(self.precisions @ (x - self.means) ** 2) / 2

    def compute_gradient(self, x: Array) -> Array:
        """Return the gradient of `compute_penalty`."""
        return self.precisions * (x - self.means)


def build_length_scale_prior(spread: Array) -> Prior:
    """Return the prior of the logarithm of a length scale, for points with this scalar or per-input `spread`."""
    median = PER_INPUT_LENGTH_SCALE_MEDIAN if spread.size > 1 else SHARED_LENGTH_SCALE_MEDIAN
    return Prior(np.log(median * spread).reshape(-1), np.full(spread.size, LOG_LENGTH_SCALE_STD**-2))


def build_noise_prior(target_variances: Array) -> Prior:
    """Return the prior of the logarithms of the noise variances."""
    precisions = np.full(len(target_variances), LOG_NOISE_VARIANCE_STD**-2)
    return Prior(np.log(NOISE_FRACTION_MEDIAN * target_variances), precisions)
