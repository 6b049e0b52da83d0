"""The convex losses other than the squared loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._checks import check_number
from ..._core.lasso.semismooth import HuberMap, NormMap, ProximalMap
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ...linalg.least_squares import compute_inner_product
from ...records import Array, Storable


class LossFunction(ABC):
    """The interface of a convex loss for the working-set solver and the semismooth Newton solvers."""

    @abstractmethod
    def compute_value(self, residual: Array, weights: Array | None) -> float:
        """Compute the weighted sum of the loss over the rows.

        Parameters
        ----------
        residual : ndarray of shape (n, T)
            The targets minus the predictions.
        weights : ndarray of shape (n, 1) or (n, T), or None
            The nonnegative weights. None means that all are 1.

        Returns
        -------
        float
            The sum, which is not divided by the total weight.

        Notes
        -----
        The cost is O(n T).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Huber(1.0).compute_value(np.array([[0.5], [3.0]]), None)
        2.625
        """

    @abstractmethod
    def compute_subgradient(self, residual: Array, weights: Array | None) -> Array:
        """Compute a subgradient of the loss with respect to the weighted residual.

        Parameters
        ----------
        residual : ndarray of shape (n, T)
            The targets minus the predictions.
        weights : ndarray of shape (n, 1) or (n, T), or None
            The nonnegative weights. None means that all are 1.

        Returns
        -------
        ndarray of shape (n, T)
            The subgradient, before it is multiplied by `weights`.

        Notes
        -----
        The cost is O(n T).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Huber(1.0).compute_subgradient(np.array([[0.5, -4.0]]), None)
        array([[ 0.5, -1. ]])
        """

    def compute_gradient(self, residual: Array, weights: Array | None) -> Array:
        """Compute a subgradient of `compute_value` with respect to the residual.

        Parameters
        ----------
        residual : ndarray of shape (n, T)
            The targets minus the predictions.
        weights : ndarray of shape (n, 1) or (n, T), or None
            The nonnegative weights. None means that all are 1.

        Returns
        -------
        ndarray of shape (n, T)
            The result of `compute_subgradient`, times `weights`.

        Notes
        -----
        The cost is O(n T).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Huber(1.0).compute_gradient(np.array([[0.5, -4.0]]), np.array([[2.0]]))
        array([[ 1., -2.]])
        """
        subgradient = self.compute_subgradient(residual, weights)
        return subgradient if weights is None else weights * subgradient

    @abstractmethod
    def compute_dual_value(self, dual: Array, Y: Array, weights: Array | None, max_scale: float) -> float:
        """Compute a lower bound on the dual objective ``Re <t U, Y> - loss*(t U)``.

        Parameters
        ----------
        dual : ndarray of shape (n, T)
            The dual point U, which includes the weights.
        Y : ndarray of shape (n, T)
            The targets.
        weights : ndarray of shape (n, 1) or (n, T), or None
            The nonnegative weights. None means that all are 1.
        max_scale : float
            The scale t is the largest value in [0, `max_scale`] at which the convex conjugate ``loss*`` is finite.

        Returns
        -------
        float
            The lower bound.

        Raises
        ------
        ValueError
            If a user-defined loss does not grow on both sides of 0.

        Notes
        -----
        The cost is O(n T).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Huber(1.0).compute_dual_value(np.array([[1.0]]), np.array([[3.0]]), None, 1.0)
        2.5
        """

    @abstractmethod
    def build_proximal_map(self, weights: Array, part_count: int) -> ProximalMap:
        """Build the compiled proximal map of the loss, as a function of the weighted residual.

        Parameters
        ----------
        weights : ndarray of shape (n, T)
            The nonnegative weights.
        part_count : {1, 2}
            The number of doubles in a residual: 1 if it is real, and 2 if it is complex.

        Returns
        -------
        ProximalMap
            The map that the semismooth Newton solvers apply.

        Notes
        -----
        The cost is O(n T).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.NormLoss(2).build_proximal_map(np.ones((10, 3)), 1).block_size
        3
        """


def compute_weighted_sum(values: Array, weights: Array | None) -> float:
    """Return the sum of `values` times `weights`, where None means weights of 1."""
    return float((values if weights is None else weights * values).sum())


def divide_by_weights(dual: Array, weights: Array | None) -> Array:
    """Return `dual` / `weights`, with zeros where the weight is zero."""
    return dual if weights is None else dual / np.where(weights > 0, weights, np.inf)


def compute_phases(values: Array) -> Array:
    """Return `values` / abs(`values`), which is the sign of a real number, with zeros where `values` is zero."""
    return values / np.where(values != 0, abs(values), 1)


def clip_scale(max_scale: float, magnitude: float, radius: float) -> float:
    """Return the largest t <= `max_scale` with t * `magnitude` <= `radius`."""
    return max_scale if max_scale * magnitude <= radius else float(radius / magnitude)


@dataclass(frozen=True)
class Huber(LossFunction, Storable):
    """Apply the Huber loss to each entry r of the residual.

    The loss is ``|r|^2 / 2`` for ``|r| <= delta``, and ``delta * (|r| - delta / 2)`` otherwise.

    Parameters
    ----------
    delta : float, default=1.0
        The magnitude of the residual at which the loss becomes linear, in the units of `Y`.

    Raises
    ------
    ValueError
        If `delta` is not positive and finite.

    Notes
    -----
    Compared with the squared loss, a Newton step on s centers costs an additional O(n s T).

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> y = np.array([1.0, 1.0, 1.0, 1.0, 100.0])
    >>> rk.group_lasso(np.ones((5, 1)), y, reg=1e-4, loss=rk.Huber(0.4)).coef.round(2)
    array([1.1])
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", check_number(self.delta, "delta"))

    def compute_value(self, residual: Array, weights: Array | None) -> float:
        magnitudes = abs(residual)
        clipped = np.minimum(magnitudes, self.delta)
        return compute_weighted_sum(clipped * (magnitudes - clipped / 2), weights)

    def compute_subgradient(self, residual: Array, weights: Array | None) -> Array:
        return residual * (self.delta / np.maximum(abs(residual), self.delta))

    def compute_dual_value(self, dual: Array, Y: Array, weights: Array | None, max_scale: float) -> float:
        magnitudes = abs(divide_by_weights(dual, weights))
        scale = clip_scale(max_scale, float(magnitudes.max()), self.delta)
        return scale * (compute_inner_product(dual, Y) - scale * compute_weighted_sum(magnitudes**2, weights) / 2)

    def build_proximal_map(self, weights: Array, part_count: int) -> ProximalMap:
        return HuberMap(np.where(weights > 0, weights, 1).ravel(), part_count, self.delta)


@dataclass(frozen=True)
class NormLoss(LossFunction, Storable):
    """Use the q-norm of each row of the weighted residual as the loss.

    ``loss="norm"`` selects this loss, with the exponent q that is conjugate to the p of the space.

    Parameters
    ----------
    q : float, default=2.0
        The exponent, from 1 to ``np.inf``. The value 1 gives least absolute deviations.

    Raises
    ------
    ValueError
        If `q` is not a number of at least 1.

    Notes
    -----
    For ``q > 1`` the loss couples the outputs, and a Newton step on s centers costs up to O(n s^2 T^2 + s^3 T^3).

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> y = np.array([1.0, 2.0, 3.0, 4.0, 100.0])
    >>> rk.group_lasso(np.ones((5, 1)), y, reg=1e-3, loss=rk.NormLoss(1)).coef.round(2)  # the median
    array([3.])
    """

    q: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", check_number(self.q, "q", 1, ends="[]"))

    def compute_value(self, residual: Array, weights: Array | None) -> float:
        weighted = residual if weights is None else weights * residual
        return float(compute_row_norms(weighted, self.q).sum())

    def compute_subgradient(self, residual: Array, weights: Array | None) -> Array:
        weighted = residual if weights is None else weights * residual
        norms = compute_row_norms(weighted, self.q)[:, None]
        ratios = abs(weighted) / np.where(norms > 0, norms, 1)
        if self.q < math.inf:
            return compute_phases(weighted) * ratios ** (self.q - 1)
        maximum_mask = ratios == 1
        return compute_phases(weighted) * maximum_mask / np.maximum(maximum_mask.sum(axis=1, keepdims=True), 1)

    def compute_dual_value(self, dual: Array, Y: Array, weights: Array | None, max_scale: float) -> float:
        dual_norms = compute_row_norms(divide_by_weights(dual, weights), compute_conjugate_exponent(self.q))
        return clip_scale(max_scale, dual_norms.max(), 1) * compute_inner_product(dual, Y)

    def build_proximal_map(self, weights: Array, part_count: int) -> ProximalMap:
        row_count, output_count = weights.shape
        if self.q == 1 or output_count == 1:
            return HuberMap(np.zeros(weights.size), part_count, 1)
        return NormMap(np.ones(row_count), output_count, part_count, self.q)


def resolve_loss(loss: Any, p: float) -> LossFunction | None:
    """Return the loss that the argument `loss` specifies, or None for the squared loss."""
    if isinstance(loss, LossFunction):
        return loss
    if isinstance(loss, str) and loss in ("squared", "norm"):
        return None if loss == "squared" else NormLoss(compute_conjugate_exponent(p))
    raise ValueError(f'loss is {loss!r}, but must be "squared", "norm", or a rk.Huber, rk.NormLoss or rk.Loss')
