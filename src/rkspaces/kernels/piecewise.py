"""Kernels of one input whose functions are piecewise linear or piecewise constant."""

import math
from dataclasses import replace

import numpy as np

from .._checks import check_number
from .._core.gram import Profile
from ..data.conversion import check_entries
from ..records import Array
from .base import define_kernel
from .compiled import Compiled
from .spectrum import Density, Mode, Spectrum
from .structure import Brownian


class _Univariate(Compiled):
    """A compiled atom that takes exactly one input."""

    def check_domain(self, X: Array, name: str) -> None:
        if X.shape[1] != 1:
            raise ValueError(f"{name} has {X.shape[1]} inputs, but {self!r} takes one")


@define_kernel
class BrownianBridge(_Univariate):
    """Define the kernel min(x, z) - t x z on [0, 1], whose functions are piecewise linear.

    Parameters
    ----------
    t : float, default 1.0
        A number of at most 1. The kernel is the Brownian bridge at 1 and the Brownian motion at 0.

    Raises
    ------
    ValueError
        If `t` exceeds 1, or when the kernel is evaluated outside [0, 1].

    Notes
    -----
    Products with the kernel take linear time after sorting.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.BrownianBridge()([0.5], [0.25, 1.0]).tolist()
    [[0.125, 0.0]]
    """

    t: float = 1.0

    def __post_init__(self) -> None:
        self._set_fields(t=check_number(self.t, "t", -math.inf, 1, "(]"))

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        return Profile("bridge", "identity", 1, scale=self.t)

    def check_domain(self, X: Array, name: str) -> None:
        super().check_domain(X, name)
        check_entries((X < 0) | (X > 1), X, name, f"{self!r} is defined on [0, 1]")

    def compute_diagonal_blocks(self, X: Array) -> Array:
        return (X * (1 - self.t * X))[:, :, None]

    def spectrum(self, dimension: int) -> Spectrum:
        bridge = replace(Density.with_full_support(BrownianBridge, 1, rough=True), zeros=(0.0, 1.0), nu=0.5)
        if self.t == 1:
            return ((bridge, 1.0),)
        return (bridge, 1.0), (Mode.from_frequency(1, power=1), 1 - self.t)

    def brownian(self, low: float, high: float) -> Brownian:
        cross_term = -self.t * low
        return Brownian(1.0, np.array([[low * (1 + cross_term), cross_term], [cross_term, -self.t]]))


@define_kernel
class Step(_Univariate):
    """Define the kernel of one input that is 1 where x >= z and 0 elsewhere.

    It is not symmetric, so it has no `RKHS`. In an `RKBS` its centers are change points.

    Notes
    -----
    Products with the kernel take linear time after sorting.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Step()([0.0, 1.0, 2.0], [1.0]).tolist()
    [[0.0], [1.0], [1.0]]
    """

    hermitian = False
    stationary = True
    is_step = True

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        return Profile("step", "identity", 1)

    def definite(self, dimension: int) -> bool:
        return False
