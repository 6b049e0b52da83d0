"""The base class of the compiled families that depend on x - z alone."""

import math
from collections.abc import Sequence

import numpy as np

from ..records import Array
from .compiled import Compiled
from .structure import Axes, Order


def compute_differences(X: Array, Z: Array, axis: int) -> Array:
    """Return the (n, m) differences x - z in the input `axis`."""
    return X[:, axis, None] - Z[:, axis]


def compute_weighted_sum(weights: Array, values: Array) -> float:
    """Return the real part of sum(weights * values) for two matrices."""
    return float(np.einsum("ij,ij->", weights, values).real)


class Stationary(Compiled):
    """A function of u = x - z, so that a derivative with respect to z is minus that with respect to x."""

    stationary = True

    @property
    def differentiability(self) -> float:
        return math.inf

    def _compute_lag_derivatives(self, X: Array, Z: Array, axes_list: Sequence[Axes]) -> Sequence[Array]:
        """Compute the derivative with respect to u for each sorted tuple of inputs in `axes_list`."""
        raise NotImplementedError

    def _compute_derivatives(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        axes_list = [tuple(sorted(x_axes + z_axes)) for x_axes, z_axes in orders]
        distinct_axes = sorted(set(axes_list))
        derivatives = dict(zip(distinct_axes, self._compute_lag_derivatives(X, Z, distinct_axes)))
        out = np.empty((len(orders), len(X), len(Z)))
        for destination, axes, (_, z_axes) in zip(out, axes_list, orders):
            np.multiply(derivatives[axes], (-1.0) ** len(z_axes), out=destination)
        return out

    def _compute_log_scale_gradient(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order]) -> Array:
        """Compute the (d,) `pullback` of the scaled atom k(u / s) with respect to log s, at s = 1."""
        gradient = np.zeros(X.shape[1])
        weighted_sums = list(map(compute_weighted_sum, weights, self.partials(X, Z, orders)))
        for axis in range(X.shape[1]):
            next_derivatives = self.partials(X, Z, [((*x_axes, axis), z_axes) for x_axes, z_axes in orders])
            weighted_derivatives = np.einsum("kij,kij->ij", weights, next_derivatives)
            gradient[axis] -= compute_weighted_sum(weighted_derivatives, compute_differences(X, Z, axis))
            # Each derivative in this input contributes one more factor 1 / s.
            counts = [(x_axes + z_axes).count(axis) for x_axes, z_axes in orders]
            gradient[axis] -= sum(count * value for count, value in zip(counts, weighted_sums))
        return gradient
