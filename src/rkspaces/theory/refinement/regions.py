"""The properties of a domain, or of its image under maps, that the rules use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from ...kernels.domains import Box, Domain, Points
from ...records import Array

SAMPLE_COUNT = 24
"""The number of points at which a kernel is tested for being nonzero or positive semi-definite."""

MAX_SCALE_EXPONENT = 9
"""Samples are drawn at scales from 10^-9 to 10^9, because the length scale of a kernel is unknown."""

REALS_SAMPLE_RADIUS = 2
"""At scale 1, the samples of R^d have coordinates of at most this magnitude."""

CONTRACTION_CENTER = 0.618
"""Samples of a box contract to this relative position, chosen away from the center and other points of symmetry."""


@dataclass(frozen=True, eq=False)
class Region:
    """A subset of R^d, which `sampler(count, scale)` samples.

    The `extent` is one of:

    - "finite": the set of `points`;
    - "bounded": bounded with a nonempty interior, and equal to `box` and to `interval` if they are given;
    - "reals": all of R^d;
    - "unknown": with a nonempty interior, and not known to be bounded.
    """

    dimension: int
    extent: Literal["finite", "bounded", "reals", "unknown"]
    sampler: Callable[[int, float], Array]
    points: Array | None = None
    interval: tuple[float, float] | None = None
    box: Box | None = None

    @classmethod
    def from_domain(cls, domain: Domain) -> Region:
        dimension = domain.dimension
        if isinstance(domain, Points):
            return cls(dimension, "finite", partial(_sample_rows, domain.X), domain.X)
        if isinstance(domain, Box):
            interval = (domain.low.item(), domain.high.item()) if dimension == 1 else None
            return cls(dimension, "bounded", partial(_sample_box, domain), interval=interval, box=domain)
        return cls(dimension, "reals", partial(_sample_reals, dimension))

    def draw_points(self, count: int, scale: float = 1.0) -> Array:
        """Return about `count` reproducible points of the set, with a spread that is proportional to `scale`."""
        return self.sampler(count, scale)

    def list_scales(self, count: int) -> list[float]:
        """Return the scales at which to draw `count` points, in order of their distance from 1."""
        if self.points is not None and len(self.points) <= count:
            return [1.0]
        max_exponent = MAX_SCALE_EXPONENT if self.extent in ("reals", "unknown") else 0
        exponents = sorted(range(-MAX_SCALE_EXPONENT, max_exponent + 1), key=abs)
        return [10.0**exponent for exponent in exponents]


def _sample_unit_cube(count: int, dimension: int) -> Array:
    return np.random.default_rng(count).random((count, dimension))


def _sample_reals(dimension: int, count: int, scale: float) -> Array:
    return scale * REALS_SAMPLE_RADIUS * (2 * _sample_unit_cube(count, dimension) - 1)


def _sample_box(box: Box, count: int, scale: float) -> Array:
    """Return points of `box` that include two opposite corners if `scale` is 1."""
    fractions = _sample_unit_cube(count, box.dimension)
    fractions[0] = 0
    fractions[-1] = 1
    fractions = scale * fractions + (1 - scale) * CONTRACTION_CENTER
    return np.clip(box.low * (1 - fractions) + box.high * fractions, box.low, box.high)


def _sample_rows(X: Array, count: int, scale: float) -> Array:
    """Return `count` rows from the fraction `scale` of `X` that is nearest to a random row."""
    if len(X) <= count:
        return X
    rng = np.random.default_rng(int(1 / scale))
    center = X[rng.integers(len(X))]
    distances = abs(X - center).max(axis=1)
    neighbor_count = max(int(scale * len(X)), count)
    neighbors = np.argsort(distances)[:neighbor_count]
    return X[rng.choice(neighbors, count, replace=False)]
