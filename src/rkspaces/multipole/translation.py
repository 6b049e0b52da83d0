"""The Chebyshev series of a kernel on a pair of boxes: its length, its matrix and a bound on its error.

For boxes of equal `widths` at an integer `offset`, x - z = (offset + t) * widths with t = (xi - zeta) / 2 in [-1, 1],
where xi and zeta are the coordinates in the two boxes. The kernel is interpolated in t, and the shift table rewrites
that interpolant exactly as a series in xi and zeta, which is then truncated.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..linalg.arrays import EPS
from ..records import Array
from .chebyshev import build_shift_table, build_transform, compute_nodes, contract_axes, list_degrees
from .function import RadialFunction

ELLIPSE_PARAMETER = 2.3
"""The kernel is analytic inside this Bernstein ellipse in each entry of t, if the boxes are separated.

The nearest singularity is at 1 + sqrt(2) = 2.41 for cubes, which allows side ratios within 7% of 1.
"""

NODE_COUNT_RANGE = 16, 48
INTERPOLATION_MARGIN = 1e-3
"""The interpolant in t is made more accurate than the truncated series by this factor."""

MIN_RELATIVE_ERROR = 4 * EPS
"""The kernel's values have this relative error themselves, so a longer series would only fit rounding error."""

MAX_ENTIRE_WIDTH = 4.0
"""In boxes wider than this number of length scales, the nodes could miss the peak of an entire kernel."""


@dataclass(frozen=True, eq=False)
class Translation:
    """A series with `size` coefficients in each box. A size of 0 means that the kernel is negligible on the pair."""

    function: RadialFunction
    widths: Array
    offset: Array
    size: int
    series: Array | None = None
    """The (components, nodes, ..., nodes) Chebyshev coefficients in t."""

    @property
    def max_degree(self) -> int:
        return int(list_degrees(self.function.dimension)[: self.size].max(initial=0))

    def build_matrix(self) -> Array:
        """Return the (size, components * size) matrix from a source's moments to a target's local expansion."""
        assert self.series is not None
        degree_count = self.max_degree + 1
        node_count = self.series.shape[1]
        table = build_shift_table(node_count).coefficients[:, :degree_count, :degree_count]
        tensor = contract_axes(self.series, table.reshape(node_count, -1))
        degrees = list_degrees(self.function.dimension)[: self.size]
        source_indices = degrees @ (degree_count**2) ** np.arange(self.function.dimension)[::-1]
        indices = source_indices[:, None] + degree_count * source_indices
        matrices = tensor.reshape(len(tensor), -1)[:, indices]
        return matrices.swapaxes(0, 1).reshape(self.size, -1)

    def bound_error(self) -> float:
        """Return a bound on the error of the series at any pair of points, or inf if the kernel gives none."""
        function = self.function
        if function.bound_modulus is None or function.difference_count:
            return math.inf
        if self.series is None:
            return compute_max_modulus(function, self.widths, self.offset)
        node_count = self.series.shape[1]
        # A Chebyshev polynomial is at most 1 in modulus, and a term is dropped if its degree in xi or in zeta is.
        magnitudes = contract_axes(abs(self.series), build_shift_table(node_count).absolute_sums)[0]
        rounding_error = self.size * EPS * magnitudes.sum()
        truncation_error = 2 * _compute_tails(magnitudes)[self.size]
        # The analytic bound is loose, so it is applied to a finer interpolant, which is compared term by term.
        max_node_count = NODE_COUNT_RANGE[1]
        difference = _interpolate_kernel(function, self.widths, self.offset, max_node_count)[0][0]
        difference[(slice(node_count),) * function.dimension] -= self.series[0]
        interpolation_error = abs(difference).sum() + self._bound_interpolation_error(max_node_count)
        return float(truncation_error + rounding_error + interpolation_error)

    def _bound_interpolation_error(self, node_count: int) -> float:
        """Bound the error of the interpolant in t, one axis after the other.

        If f is at most M inside the Bernstein ellipse rho, its coefficient of degree k is at most 2 M / rho^k, and
        interpolation at most doubles the tail of the series. The earlier axes amplify that by their Lebesgue constants.
        """
        assert self.function.bound_modulus is not None
        rho = ELLIPSE_PARAMETER
        scaled_widths = self.widths / self.function.length_scales
        max_modulus = float(np.linalg.norm((self.offset + (rho + 1 / rho) / 2) * scaled_widths))
        max_imaginary = float(scaled_widths.max() * (rho - 1 / rho) / 2)
        axis_error = 4 * self.function.bound_modulus(max_modulus, max_imaginary) * rho**-node_count / (1 - 1 / rho)
        lebesgue_constant = 1 + 2 / math.pi * math.log(node_count)
        return axis_error * sum(lebesgue_constant**axis for axis in range(self.function.dimension))


def compute_max_modulus(function: RadialFunction, widths: Array, offset: Array) -> float:
    """Return the largest modulus of any component on a pair of boxes, or an upper bound on it."""
    nearest = np.maximum(offset - 1, 0) * widths
    radial_factor = np.empty((1, 1))
    function.profile.fill_tile(np.zeros((1, function.dimension)), nearest[None], radial_factor)
    return abs(radial_factor.item()) * float(((offset + 1) * widths).max()) ** function.difference_count


def is_expandable(function: RadialFunction, widths: Array, offset: Array) -> bool:
    """Return whether the kernel is analytic on a pair of boxes, and wide enough for the nodes to resolve it."""
    if offset.max() > 1:
        return True
    return function.is_entire and bool((widths <= MAX_ENTIRE_WIDTH * function.length_scales).all())


def plan_translation(function: RadialFunction, widths: Array, offset: Array, max_error: float) -> Translation | None:
    """Return the shortest series whose estimated root mean square error is at most `max_error`, if there is one."""
    max_modulus = compute_max_modulus(function, widths, offset)
    is_separated = offset.max() > 1
    if is_separated and max_modulus <= max_error:
        return Translation(function, widths, offset, 0)
    node_count = _count_nodes(max_error / max_modulus if is_separated else 0)
    series, max_value = _interpolate_kernel(function, widths, offset, node_count)
    energies = contract_axes((series**2).sum(axis=0, keepdims=True), build_shift_table(node_count).mean_squares)[0]
    max_error = max(max_error, MIN_RELATIVE_ERROR * max_value)
    is_accurate = 2 * _compute_tails(energies)[1:] <= max_error**2
    if not is_accurate.any():
        return None
    return Translation(function, widths, offset, 1 + int(np.argmax(is_accurate)), series)


def _interpolate_kernel(function: RadialFunction, widths: Array, offset: Array, node_count: int) -> tuple[Array, float]:
    """Return the Chebyshev coefficients in t of each component, and the largest modulus at the nodes."""
    dimension = function.dimension
    axes = (offset[:, None] + compute_nodes(node_count)) * widths[:, None]
    differences = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, dimension)
    values = function.evaluate_components(differences).reshape(-1, *[node_count] * dimension)
    return contract_axes(values, build_transform(node_count)), float(abs(values).max())


def _count_nodes(relative_error: float) -> int:
    """Return the number of nodes for each axis of t, as a multiple of four so that few shift tables are built."""
    required_error = max(relative_error * INTERPOLATION_MARGIN, EPS)
    node_count = math.log(required_error) / -math.log(ELLIPSE_PARAMETER)
    return int(np.clip(4 * math.ceil(node_count / 4), *NODE_COUNT_RANGE))


def _compute_tails(tensor: Array) -> Array:
    """Return, for each size from 0, the sum of the entries of `tensor` outside that prefix of the basis.

    The prefixes end before the first degree that `tensor` lacks. `tensor` is overwritten.
    """
    degrees = list_degrees(tensor.ndim)
    is_missing = np.asarray((degrees >= len(tensor)).any(axis=1))
    if is_missing.any():
        degrees = degrees[: np.argmax(is_missing)]
    indices = tuple(degrees.T)
    entries = tensor[indices]
    tensor[indices] = 0
    return np.append(entries, tensor.sum())[::-1].cumsum()[::-1]
