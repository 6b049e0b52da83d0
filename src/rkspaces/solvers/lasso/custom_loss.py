"""A user-defined convex loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.lasso.semismooth import CallbackMap, ProximalMap
from ...linalg.least_squares import compute_inner_product
from ...records import Array
from .convex import (
    TEST_POINTS,
    DerivativeInverter,
    ElementwiseFunction,
    bound_conjugate,
    check_convexity,
    evaluate_function,
)
from .losses import LossFunction, clip_scale, compute_phases, compute_weighted_sum, divide_by_weights

SEARCH_RADIUS = 1e6
"""The range of residuals over which the convex conjugate is maximized, relative to the largest target."""

ZERO_ATOL = 1e-15
"""A value of the loss below this magnitude counts as zero."""

IMAGE_DIFFERENCE_RTOL = 1e-8
ARGUMENT_DIFFERENCE_RTOL = 1e-15
MIN_DIFFERENCE_STEP = 1e-100
"""The finite-difference step for the second derivative sums these multiples of the image, the argument and 1."""


@dataclass(frozen=True)
class Loss(LossFunction):
    """Apply a user-defined convex loss to each entry ``r = y - f(x)`` of the residual, or to its complex modulus.

    Parameters
    ----------
    function : callable
        The loss, which maps an array to one of the same shape. It must be 0 at 0, and grow on both sides.
    derivative : callable
        Its derivative, likewise elementwise. At a kink it may return any subgradient.
    prox : callable, optional
        The proximal map: ``prox(z, step)`` is the elementwise minimizer of ``step * function(r) + (r - z)^2 / 2``.
        By default it is computed by root finding, which is slower.

    Raises
    ------
    TypeError
        If `function` or `derivative` is not callable.
    ValueError
        If test points show that `function` is not convex with this `derivative`, is negative, or is not 0 at 0.

    Notes
    -----
    Each Newton step calls `derivative` or `prox` several times on all n T residuals. A model with this loss can be
    pickled if the functions can, but it cannot be saved.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> pinball = rk.Loss(lambda r: np.maximum(0.9 * r, -0.1 * r), lambda r: np.where(r > 0, 0.9, -0.1))
    >>> rk.group_lasso(np.ones((101, 1)), np.arange(101.0), reg=1e-4, loss=pinball).coef.round(1)  # the 90% quantile
    array([90.])
    """

    function: ElementwiseFunction
    derivative: ElementwiseFunction
    prox: Callable[[Array, Array], Any] | None = None

    def __post_init__(self) -> None:
        points = np.r_[-TEST_POINTS[::-1], 0, TEST_POINTS]
        check_convexity(self.function, self.derivative, points, "loss")
        values = evaluate_function(self.function, points)
        value_at_zero = values[len(TEST_POINTS)]
        if not abs(value_at_zero) <= ZERO_ATOL:
            raise ValueError(f"the loss function is {value_at_zero:g} at 0, but must be 0 there")
        if (negative_mask := values < -ZERO_ATOL).any():
            i = negative_mask.argmax()
            raise ValueError(f"the loss function is {values[i]:g} at {points[i]:g}, but must be nonnegative")

    def compute_value(self, residual: Array, weights: Array | None) -> float:
        arguments = _get_real_arguments(_mask_missing(residual, weights))
        return compute_weighted_sum(evaluate_function(self.function, arguments), weights)

    def compute_subgradient(self, residual: Array, weights: Array | None) -> Array:
        residual = _mask_missing(residual, weights)
        derivatives = evaluate_function(self.derivative, _get_real_arguments(residual))
        return _restore_phases(derivatives, residual) * (residual != 0)

    def compute_dual_value(self, dual: Array, Y: Array, weights: Array | None, max_scale: float) -> float:
        slopes = _get_real_arguments(divide_by_weights(dual, weights))
        radius, min_slope, max_slope = self._find_slope_range(SEARCH_RADIUS * (abs(Y).max() or 1.0))
        scale = clip_scale(max_scale, slopes.max(), max_slope)
        scale = clip_scale(scale, -slopes.min(), -min_slope)
        scaled_slopes = np.clip(scale * slopes.ravel(), min_slope, max_slope)
        conjugates = bound_conjugate(self.function, self.derivative, scaled_slopes, radius).reshape(slopes.shape)
        return scale * compute_inner_product(dual, Y) - compute_weighted_sum(conjugates, weights)

    def build_proximal_map(self, weights: Array, part_count: int) -> ProximalMap:
        scales = np.where(weights > 0, weights, 1).ravel()
        dtype = complex if part_count == 2 else float
        inverter = DerivativeInverter(self.derivative)

        def apply_real_prox(values: Array, steps: Array) -> Array:
            if self.prox is None:
                return inverter.bracket_roots(values, 1, steps, float(abs(values).max()))[0]
            return np.asarray(self.prox(values, steps), float)

        def compute_image(argument: Array, step: float) -> Array:
            values = argument.view(dtype) / scales
            real_image = scales * apply_real_prox(_get_real_arguments(values), step / scales)
            return _restore_phases(real_image, values).view(float)

        def compute_derivatives(argument: Array, image: Array, step: float) -> Array:
            """Return 1 / (1 + step * f''(image)), with a central difference of the derivative for f''."""
            values = _get_real_arguments(argument.view(dtype) / scales)
            points = _get_real_arguments(image.view(dtype) / scales)
            h = IMAGE_DIFFERENCE_RTOL * abs(points) + ARGUMENT_DIFFERENCE_RTOL * abs(values) + MIN_DIFFERENCE_STEP
            changes = evaluate_function(self.derivative, points + h) - evaluate_function(self.derivative, points - h)
            return 2 * h / (2 * h + step / scales * np.maximum(changes, 0))

        return CallbackMap(len(scales), part_count, compute_image, compute_derivatives)

    def _find_slope_range(self, radius: float) -> tuple[float, float, float]:
        """Halve `radius` until the derivative is finite at -radius and radius. Return it and those derivatives."""
        while True:
            slopes = evaluate_function(self.derivative, np.array([-radius, radius]))
            if np.isfinite(slopes).all() or not radius:
                break
            radius /= 2
        min_slope, max_slope = slopes
        if not min_slope < 0 < max_slope:
            raise ValueError(
                f"the derivative of the loss is {min_slope:g} at -{radius:g} and {max_slope:g} at {radius:g}, but the "
                "loss must grow on both sides of 0"
            )
        return radius, min_slope, max_slope


def _mask_missing(residual: Array, weights: Array | None) -> Array:
    """Set `residual` to zero where the weight is zero, since the loss might overflow there."""
    return residual if weights is None else np.where(weights > 0, residual, 0)


def _get_real_arguments(values: Array) -> Array:
    """Return real `values` unchanged, and the moduli of complex ones."""
    return abs(values) if values.dtype.kind == "c" else values


def _restore_phases(results: Array, values: Array) -> Array:
    """Multiply `results` by the phases that `_get_real_arguments` removed from `values`."""
    return results * compute_phases(values) if values.dtype.kind == "c" else results
