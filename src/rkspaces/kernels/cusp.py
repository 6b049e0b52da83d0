"""The rank-one kernel of a power of the distance to one point."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._checks import check_number
from ..records import Array
from .base import Atom, define_kernel
from .parameters import (
    broadcast_to_inputs,
    build_per_input_key,
    check_input_count,
    convert_length,
    convert_position,
)
from .structure import Axes, FeatureMap, Order

MAX_EXPONENT = 100
"""Up to this exponent, the kernel is finite at distances of up to 30 times its scale."""

MAX_DERIVATIVE_ORDER = 2
"""`partials` computes the derivatives of the feature up to this order."""


@define_kernel
class Cusp(Atom):
    """Define the rank-one kernel phi(x) phi(z), where phi(x) = ||(x - center) / scale||^exponent.

    The space of a Matern kernel lacks phi if ``exponent <= nu`` and `exponent` is not an even integer. Adding this
    kernel then refines it, and lets a fit have a kink at `center`.

    Parameters
    ----------
    center : float or array-like of shape (n_features,), default 0.0
        The position of the cusp.
    exponent : float, default 1.0
        The power of the Euclidean distance, in (0, 100]. The value 1 gives a kink.
    scale : float or array-like of shape (n_features,), default 1.0
        The distance at which phi is 1.

    Raises
    ------
    ValueError
        If `center` is not finite, or `exponent` or `scale` is out of range.

    See Also
    --------
    refinements : Construct a chain of cusps, which `select_refinement` locates from data.

    Notes
    -----
    A product with the Gram matrix costs O(n + m), and a ridge fit adds the term by a low-rank update. Derivatives of
    order k, such as a Jacobian, require ``exponent > k``.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Cusp(1.0)([3.0], [-2.0]).tolist()
    [[6.0]]
    >>> K = rk.Matern(2.5)
    >>> rk.is_refinement(K, K + rk.Cusp(0.3), rk.Box(0, 1)).holds
    True
    """

    center: Any = 0.0
    exponent: float = 1.0
    scale: Any = 1.0

    hermitian = True
    thread_safe = True

    def __post_init__(self) -> None:
        self._set_fields(center=convert_position(self.center, "center"))
        self._set_fields(exponent=check_number(self.exponent, "exponent", 0, MAX_EXPONENT, "(]"))
        self._set_fields(scale=convert_length(self.scale, "scale"))

    def check_domain(self, X: Array, name: str) -> None:
        check_input_count(vars(self), X, name)

    @property
    def differentiability(self) -> float:
        return min(self.exponent, MAX_DERIVATIVE_ORDER + 1)

    def compute_feature(self, X: Array, axes: Axes = ()) -> Array:
        """Compute the feature phi, or one of its derivatives, at checked points.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            The points.
        axes : tuple of int, default ()
            The inputs to differentiate by.

        Returns
        -------
        ndarray of shape (n_samples, 1)
            The values.

        Raises
        ------
        ValueError
            If `axes` has more than 2 entries, or at least `exponent`.

        Notes
        -----
        The cost is O(n_samples n_features).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Cusp(1.0).compute_feature(np.array([[-2.0]])).tolist()
        [[3.0]]
        """
        scale = broadcast_to_inputs(self.scale, X.shape[1])
        offsets = (X - self.center) / scale
        distances = np.linalg.norm(offsets, axis=1, keepdims=True)
        if not axes:
            return distances**self.exponent
        if len(axes) >= self.differentiability:
            raise ValueError(f"{self!r} has no known derivative of order {len(axes)}")
        directions = offsets / np.where(distances > 0, distances, 1)
        angular_factor = directions[:, list(axes)].prod(axis=1, keepdims=True)
        if len(axes) == MAX_DERIVATIVE_ORDER:
            angular_factor = (self.exponent - 2) * angular_factor + (axes[0] == axes[1])
        radial_factor = self.exponent * distances ** (self.exponent - len(axes))
        return radial_factor * angular_factor / scale[list(axes)].prod()

    def tile(self, X: Array, Z: Array) -> Array:
        return self.compute_feature(X) * self.compute_feature(Z).T

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        tiles = [self.compute_feature(X, x_axes) * self.compute_feature(Z, z_axes).T for x_axes, z_axes in orders]
        return np.array(tiles)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        if adjoint:
            X, Z = Z, X
        return self.compute_feature(X) * (self.compute_feature(Z) * V).sum(axis=0)

    def compute_diagonal_blocks(self, X: Array) -> Array:
        return self.compute_feature(X)[:, :, None] ** 2

    def feature_map(self, X: Array) -> FeatureMap:
        return FeatureMap(self.compute_feature(X), np.ones((1, 1)))

    def peak(self, low: Array, high: Array) -> Array:
        return np.where(abs(low - self.center) > abs(high - self.center), low, high)

    def definite(self, dimension: int) -> bool:
        return True

    @property
    def key(self) -> Hashable:
        return Cusp, build_per_input_key(self.center), self.exponent, build_per_input_key(self.scale)
