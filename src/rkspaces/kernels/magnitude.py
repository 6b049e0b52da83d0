"""The rescaling of a kernel whose squared values would underflow or overflow."""

import math

from ..records import Array
from .base import Kernel

MAX_UNSCALED_MAGNITUDE = 1e40
"""Kernel values between the reciprocal of this value and this value are not rescaled: their products are in range."""
MAX_SCALE_EXPONENT = 960
"""The binary exponent of a scale is bounded so that its reciprocal is finite."""
SAMPLE_SIZE = 16
"""The number of points at which the magnitude is measured."""


def normalize_kernel(kernel: Kernel, X: Array) -> tuple[Kernel, float]:
    """Return (`kernel` / scale, scale), where the scale is 1 unless K(x, x) is extreme at the points `X`.

    The scale is a power of four, so dividing by it, or by its square root, changes no digit.
    """
    sample = X[:: len(X) // SAMPLE_SIZE + 1]
    magnitude = float(abs(kernel.compute_diagonal(sample)).max(initial=0))
    if not 0 < magnitude < math.inf or 1 / MAX_UNSCALED_MAGNITUDE < magnitude < MAX_UNSCALED_MAGNITUDE:
        return kernel, 1.0
    exponent = min(max(math.frexp(magnitude)[1], -MAX_SCALE_EXPONENT), MAX_SCALE_EXPONENT)
    scale = 4.0 ** (exponent // 2)
    return kernel / scale, scale
