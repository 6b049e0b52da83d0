"""Closed forms for the scalar kernels of one input whose interpolation weights are supported on two nodes.

These are the exponential kernel (optionally modulated by exp(i w (x - z))), the step kernel, and Brownian motion
plus a bilinear form.
"""

import numpy as np

from ..kernels.base import Kernel
from ..kernels.structure import Brownian
from ..records import Array

CLOSED_FORM_TOL = 1e-13
"""A normalized quantity of at most this magnitude is treated as zero in a closed-form criterion."""


def get_exponential_rate(kernel: Kernel) -> float | None:
    """Return the rate a > 0 if, in one input, `kernel` is a matrix times exp(-a |x - z| + i w (x - z))."""
    if len(kernel.terms) != 1:
        return None
    form = kernel.terms[0].atom.state_space()
    if form is not None and form.order == 0 and len(form.waves) == 1 and form.rate > 0:
        return form.rate
    return None


def is_step_kernel(kernel: Kernel) -> bool:
    """Return whether `kernel` is a matrix times the step kernel."""
    return len(kernel.terms) == 1 and kernel.terms[0].atom.is_step


def compute_brownian_form(kernel: Kernel, low: float, high: float) -> Brownian | None:
    """Write a real scalar `kernel` on [low, high] as Brownian motion plus a bilinear form, if that is possible."""
    if not (kernel.is_scalar and kernel.is_real and np.isfinite(high - low)):
        return None
    rate = 0.0
    linear = np.zeros((2, 2))
    for atom, amplitude in kernel.terms:
        form = atom.brownian(low, high)
        if form is None:
            return None
        rate = rate + float(amplitude) * form.rate
        linear = linear + amplitude * form.linear
    return Brownian(rate, linear)


def evaluate_exponential_lebesgue(rate: float, nodes: Array, points: Array) -> Array:
    """Evaluate the Lebesgue function of the exponential kernel for sorted (n,) `nodes` at (m,) `points`.

    It is (u + v) / (1 + u v), where u and v are the kernel's moduli at the adjacent nodes, or 0 if there is none.
    """
    padded_nodes = np.r_[-np.inf, nodes, np.inf]
    indices = np.searchsorted(nodes, points)
    left_values = np.exp(rate * (padded_nodes[indices] - points))
    right_values = np.exp(rate * (points - padded_nodes[indices + 1]))
    return (left_values + right_values) / (1 + left_values * right_values)


def find_extremum_candidates(form: Array) -> Array:
    """Return rows (s, t) that include the extrema of (1, s) `form` (1, t)' over the triangle 0 <= s <= t <= 1.

    The function is affine in each variable, so an extremum is at a vertex or on the edge s = t, where it is quadratic.
    """
    stationary_point = 0.0
    if form[1, 1]:
        stationary_point = np.clip(-(form[0, 1] + form[1, 0]) / (2 * form[1, 1]), 0, 1)
    return np.array([[0, 0], [0, 1], [1, 1], [stationary_point, stationary_point]], float)


def _evaluate_at_candidates(form: Array) -> Array:
    """Evaluate (1, s) `form` (1, t)' at the rows of `find_extremum_candidates`."""
    s, t = find_extremum_candidates(form).T
    return form[0, 0] + form[1, 0] * s + form[0, 1] * t + form[1, 1] * s * t


class NormalizedBrownian:
    """A `Brownian` form, rescaled to the interval [0, 1] and to entries of magnitude at most 1.

    On nodes that all lie on one side of z, the section k(., z) is affine, with coefficients `left` (1, z)' if z is
    left of the nodes and `right` (1, z)' otherwise. So if s and t are the outermost nodes, a point outside [s, t] has
    interpolation weights on s and t only. The Gram determinant is then proportional to the product of the node
    spacings and of (1, s) `determinant` (1, t)'. The matrix `determinant` is multiplied by `sign`, so that it is
    nonnegative on 0 <= s <= t <= 1 if it has a constant sign there.
    """

    def __init__(self, form: Brownian, width: float) -> None:
        rate = form.rate * width
        linear = form.linear * np.outer([1, width], [1, width])
        scale = max(abs(rate), abs(linear).max()) or 1.0
        self.rate = rate / scale
        self.linear = linear / scale
        self.left = self.linear + np.array([[0, self.rate], [0, 0]])
        self.right = self.linear + np.array([[0, 0], [self.rate, 0]])
        determinant = np.outer(self.left[0], self.right[1]) - np.outer(self.left[1], self.right[0])
        self.sign = np.sign(_evaluate_at_candidates(determinant).sum())
        self.determinant = self.sign * determinant

    def find_vanishing_endpoints(self) -> list[int]:
        """Return the endpoints e in {0, 1} for which k(., e) and k(e, .) are identically zero."""
        affine_coefficients = {
            0: np.r_[self.left[:, 0], self.right[0]],
            1: np.r_[self.right.sum(axis=1), self.left.sum(axis=0)],
        }
        return [endpoint for endpoint, coef in affine_coefficients.items() if abs(coef).max() <= CLOSED_FORM_TOL]

    def has_invertible_grams(self) -> bool:
        """Return whether the Gram matrix is invertible for all distinct nodes other than the vanishing endpoints."""
        candidates = find_extremum_candidates(self.determinant)
        positive_mask = _evaluate_at_candidates(self.determinant) > CLOSED_FORM_TOL
        excluded_mask = np.isin(candidates, self.find_vanishing_endpoints()).any(axis=1)
        return bool(abs(self.rate) > CLOSED_FORM_TOL and positive_mask.any() and positive_mask[~excluded_mask].all())

    def has_local_weights(self) -> bool:
        """Return whether a point outside the nodes has a weight on the nearest node only.

        That holds if the sections on each side, which are affine functions of the nodes, are all proportional.
        """
        determinants = np.linalg.det([self.left, self.right])
        return bool(abs(determinants).max() <= CLOSED_FORM_TOL * abs(self.rate))

    def _is_contractive_on_right(self) -> bool:
        """Return whether the weights a on s and b on t satisfy |a| + |b| <= 1 for all s <= t <= z <= 1.

        With D = (1, s) `determinant` (1, t)', the weights are

            |a| = (z - t) `first_slope` / D,    b = 1 + (z - t) `last_slope` (1, s)' / D.

        The condition |a| + b <= 1 is affine in s, so it is tested at s = 0 and s = 1. The condition |a| - b <= 1
        is tightest at z = 1, where it becomes a bilinear inequality in (s, t).
        """
        derivative = self.right[:, 1]
        first_slope = abs(derivative[0] * self.right[1, 0] - derivative[1] * self.right[0, 0])
        last_slope = self.sign * (self.left[0] * derivative[1] - self.left[1] * derivative[0])
        tolerance = CLOSED_FORM_TOL * abs(self.rate)
        is_sum_bounded = first_slope + max(last_slope[0], last_slope.sum()) <= tolerance
        difference_form = np.outer([first_slope - last_slope[0], -last_slope[1]], [1, -1])
        is_difference_bounded = _evaluate_at_candidates(2 * self.determinant - difference_form).min() >= -tolerance
        return bool(is_sum_bounded and is_difference_bounded)

    def is_contractive(self) -> bool:
        """Return whether the Lebesgue function is at most 1 for all nodes. Between the nodes it is exactly 1.

        Points left of the nodes are tested as points right of the nodes for the reflected kernel k(1 - u, 1 - v).
        """
        reflection = np.array([[1.0, 0.0], [1.0, -1.0]])
        # min(1 - u, 1 - v) = min(u, v) + 1 - u - v
        reflected_linear = reflection.T @ self.linear @ reflection + self.rate * np.array([[1, -1], [-1, 0]])
        reflected = NormalizedBrownian(Brownian(self.rate, reflected_linear), 1.0)
        return self.has_invertible_grams() and self._is_contractive_on_right() and reflected._is_contractive_on_right()
