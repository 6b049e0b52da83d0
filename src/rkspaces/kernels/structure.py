"""Records of the structure that an atom can declare, so that a faster solver or a proof applies to it."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress, product
from typing import Literal, NamedTuple

from ..records import Array

type Axes = tuple[int, ...]
"""The inputs to differentiate by, each listed once for each derivative."""

type Order = tuple[Axes, Axes]
"""A derivative, as the inputs of x and of z to differentiate by: ((0,), (2,)) is d²/dx_0 dz_2."""

type ParameterRanges = Mapping[str, Literal["positive", "real", "fraction", "invertible", "metric"]]
"""The range of each learnable parameter, by name.

A "fraction" is in [0, 1]. The last two are square matrices M, and for "metric" the kernel depends only on M' M.
"""

VALUE: Order = ((), ())
"""The derivative of order zero."""

MAX_FEATURE_COUNT = 5000
"""A built-in atom with more features declares none: their weight matrix alone would exceed 200 MB."""


def _split_axes(axes: Axes) -> Iterator[tuple[Axes, Axes]]:
    """Yield every partition of `axes` into two subsequences."""
    for mask in product((True, False), repeat=len(axes)):
        complement = [not is_selected for is_selected in mask]
        yield tuple(compress(axes, mask)), tuple(compress(axes, complement))


def split_order(order: Order) -> Iterator[tuple[Order, Order]]:
    """Yield the terms of the Leibniz rule: each way to distribute the derivative `order` over two factors."""
    x_axes, z_axes = order
    for (first_x, second_x), (first_z, second_z) in product(_split_axes(x_axes), _split_axes(z_axes)):
        yield (first_x, first_z), (second_x, second_z)


class FeatureMap(NamedTuple):
    """A kernel of finite rank r at given points: K(X, Z) = values(X) @ weights @ values(Z)*."""

    values: Array
    weights: Array


class StateSpace(NamedTuple):
    """In one input, k(x, z) = m(`rate` |x - z|) sum_j amplitude_j exp(i frequency_j (x - z)).

    m is the Matern profile with nu = `order` + 1/2: exp(-r), (1 + r) exp(-r), (1 + r + r²/3) exp(-r), and so on.
    A rate of 0 stands for m = 1. `waves` holds the pairs (frequency, amplitude).
    """

    order: int
    rate: float
    waves: tuple[tuple[float, float], ...] = ((0.0, 1.0),)


class Brownian(NamedTuple):
    """On an interval [a, b], with u = x - a and v = z - a: k(x, z) = `rate` min(u, v) + (1, u) `linear` (1, v)'."""

    rate: float
    linear: Array


class Envelope(NamedTuple):
    """The value is `profile`(r) for r = |(x - z) / `scales`|, and the profile decreases to 0.

    `curvature_bound`(r) bounds the absolute second derivative along any unit direction of the scaled inputs, at all
    distances of at least r > 0. It is None if the profile is max(1 - r, 0) in one input.
    """

    scales: Array
    profile: Callable[[Array], Array]
    curvature_bound: Callable[[Array], Array] | None
