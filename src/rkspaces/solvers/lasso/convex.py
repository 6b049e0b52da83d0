"""Root finding and conjugates for a convex function of one real variable, given its values and derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...records import Array

type ElementwiseFunction = Callable[[Array], Any]

type ResidualFunction = Callable[[Array, Array], Array]
"""A family of equations, evaluated at some points for the equations with the corresponding indices."""

TEST_POINTS = np.geomspace(1e-4, 1e4, 33)
"""The positive arguments at which a user's function is checked."""

CONVEXITY_RTOL = 1e-6
CONVEXITY_ROUNDING_RTOL = 1e-12
"""The tolerances of that check: relative to the change in the function, and relative to 1 + its value."""

TABLE_DEPTH = 8
"""The table of derivatives has 2^TABLE_DEPTH points, and is searched by this many bisections."""

UNIT_GRID = np.r_[0, np.geomspace(1e-24, 1, 239)]
"""The fixed points of the table, as fractions of the search radius. Its other points are kinks."""

MAX_ROOT_STEPS = 200

ROOT_RTOL = 4e-16
RESIDUAL_RTOL = 1e-15
"""A search ends at this bracket width relative to the root, or at this residual relative to the target."""

SECANT_PROGRESS_RATIO = 0.5
"""A secant step that does not reduce the residual by this factor is followed by a bisection."""


def evaluate_function(function: ElementwiseFunction, points: Array) -> Array:
    """Evaluate a user's `function` at `points`, without warnings, since it may overflow far from the data."""
    with np.errstate(all="ignore"):
        return np.broadcast_to(np.asarray(function(points), float), points.shape)


def check_convexity(function: Any, derivative: Any, points: Array, name: str) -> None:
    """Raise an error if the ascending `points` show that `function` is not convex with this `derivative`."""
    if not callable(function) or not callable(derivative):
        raise TypeError(
            f"function and derivative of a {name} must be callable, but they are {function!r} and {derivative!r}"
        )
    values = evaluate_function(function, points)
    derivatives = evaluate_function(derivative, points)
    with np.errstate(all="ignore"):
        changes = np.diff(values)
        widths = np.diff(points)
        tolerances = CONVEXITY_RTOL * abs(changes) + CONVEXITY_ROUNDING_RTOL * (1 + abs(values[1:]))
        min_changes = derivatives[:-1] * widths - tolerances
        max_changes = derivatives[1:] * widths + tolerances
        invalid_mask = (changes < min_changes) | (changes > max_changes)
    if invalid_mask.any():
        i = int(invalid_mask.argmax())
        raise ValueError(
            f"the {name} has the secant slope {changes[i] / widths[i]:g} on [{points[i]:g}, {points[i + 1]:g}], but "
            f"its derivative is {derivatives[i]:g} and {derivatives[i + 1]:g} at the endpoints: the function must be "
            "convex, with that derivative"
        )


class _Samples(NamedTuple):
    """One point for each equation, and the residual of that equation there."""

    points: Array
    residuals: Array


class DerivativeInverter:
    """A vectorized solver of linear_weight * r + step * f'(r) = target, for a convex f with its minimum at 0.

    One table of f' brackets all roots, and the secant method narrows the brackets. A root at a kink of f requires
    bisection, so the kinks that were found are added to the table of the next call.
    """

    def __init__(self, derivative: ElementwiseFunction) -> None:
        self._derivative = derivative
        self._kinks = np.zeros(2**TABLE_DEPTH - len(UNIT_GRID))

    @np.errstate(all="ignore")
    def bracket_roots(self, targets: Array, linear_weight: float, steps: Array, radius: float) -> tuple[Array, Array]:
        """Return the inner and outer ends of an interval around each root of least magnitude, up to `radius`."""
        signs = np.where(targets < 0, -1.0, 1.0)
        magnitudes = abs(targets)
        grid = np.sort(np.concatenate([radius * UNIT_GRID, np.minimum(self._kinks, radius)]))
        right_derivatives = evaluate_function(self._derivative, grid)
        left_derivatives = -evaluate_function(self._derivative, -grid)
        table = np.concatenate([right_derivatives, left_derivatives])
        table_offsets = np.where(targets < 0, len(grid), 0)

        def compute_grid_residuals(grid_indices: Array) -> Array:
            return linear_weight * grid[grid_indices] + steps * table[table_offsets + grid_indices] - magnitudes

        def compute_residuals(points: Array, indices: Array) -> Array:
            derivatives = signs[indices] * evaluate_function(self._derivative, signs[indices] * points)
            return linear_weight * points + steps[indices] * derivatives - magnitudes[indices]

        low_indices = np.zeros(len(targets), int)
        for stride in 2 ** np.arange(TABLE_DEPTH)[::-1]:
            low_indices += stride * (compute_grid_residuals(low_indices + stride) < 0)
        high_indices = np.minimum(low_indices + 1, len(grid) - 1)
        initial_low = _Samples(grid[low_indices], compute_grid_residuals(low_indices))
        initial_high = _Samples(grid[high_indices], compute_grid_residuals(high_indices))
        min_widths = np.where(initial_low.points > 0, ROOT_RTOL * linear_weight * magnitudes, np.inf)
        tolerances = RESIDUAL_RTOL * magnitudes
        low, high = _narrow_brackets(compute_residuals, initial_low, initial_high, tolerances, min_widths)
        self._record_kink(low, high, kink_mask=(low < high) & (low > initial_low.points))
        return signs * low, signs * high

    def _record_kink(self, low: Array, high: Array, kink_mask: Array) -> None:
        """Add the relatively narrowest of the brackets `kink_mask` to the table, in place of the oldest one."""
        relative_widths = np.where(kink_mask, (high - low) / np.where(high > 0, high, 1), np.inf)
        narrowest = relative_widths.argmin()
        if relative_widths[narrowest] < np.inf:
            self._kinks = np.r_[low[narrowest], high[narrowest], self._kinks[:-2]]


def _narrow_brackets(
    compute_residuals: ResidualFunction,
    initial_low: _Samples,
    initial_high: _Samples,
    tolerances: Array,
    min_widths: Array,
) -> tuple[Array, Array]:
    """Narrow brackets around the roots of increasing functions, by the secant method safeguarded with bisection.

    A search ends once its residual is below its entry of `tolerances`, or its width at most that of `min_widths`.
    """
    low = initial_low.points.copy()
    high = initial_high.points.copy()
    indices = np.arange(len(low))
    history = np.array([*initial_low, *initial_high])  # the last two samples of each unfinished search
    unfinished_mask = high - low > np.maximum(min_widths, ROOT_RTOL * high)
    allows_secant = np.ones(len(low), bool)
    for _ in range(MAX_ROOT_STEPS):
        indices = indices[unfinished_mask]
        if not len(indices):
            break
        last_points, last_residuals, previous_points, previous_residuals = history[:, unfinished_mask]
        allows_secant = allows_secant[unfinished_mask]
        a = low[indices]
        b = high[indices]
        margins = np.maximum(min_widths[indices], ROOT_RTOL * b) / 2
        secant_steps = last_residuals * (previous_points - last_points) / (previous_residuals - last_residuals)
        secant_roots = last_points - secant_steps
        uses_secant = allows_secant & (secant_roots >= a) & (secant_roots <= b)
        points = np.clip(np.where(uses_secant, secant_roots, (a + b) / 2), a + margins, b - margins)
        residuals = compute_residuals(points, indices)

        is_below = residuals < 0
        is_root = abs(residuals) < tolerances[indices]
        a = np.where(is_below | is_root, points, a)
        b = np.where(is_below & ~is_root, b, points)
        low[indices] = a
        high[indices] = b
        history = np.array([points, residuals, last_points, last_residuals])
        unfinished_mask = b - a > 2 * margins
        allows_secant = ~uses_secant | (abs(residuals) < SECANT_PROGRESS_RATIO * abs(last_residuals))
    return low, high


def bound_conjugate(
    function: ElementwiseFunction, derivative: ElementwiseFunction, slopes: Array, radius: float
) -> Array:
    """Return upper bounds on sup_r (u r - f(r)) over r of the sign of u, for `slopes` u attained within `radius`.

    The bound comes from the tangent at the inner end of a bracket around the maximizer, so it holds for any bracket.
    """
    inner, outer = DerivativeInverter(derivative).bracket_roots(slopes, 0, np.ones(len(slopes)), radius)
    inner_values = slopes * inner - evaluate_function(function, inner)
    max_increases = (slopes - evaluate_function(derivative, inner)) * (outer - inner)
    return inner_values + np.maximum(max_increases, 0)
