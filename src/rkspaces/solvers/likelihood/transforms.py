"""Smooth maps from box-constrained real coordinates to real, positive and positive semidefinite parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...records import Array

MAX_STEP = 3.0
"""The largest change of a coordinate in one Newton step. A logarithm moves this far where the objective is linear."""

TINY = 1e-300
"""Replaces 0 as a divisor or as the argument of a logarithm."""

CORRELATION_SHRINKAGE = 1e-6
"""Moves a singular correlation matrix toward the identity, so that its Cholesky factor exists."""


@dataclass(frozen=True, eq=False)
class LinearTransform:
    """An array of the given `shape` between `low` and `high`, in multiples of `unit`."""

    shape: tuple[int, ...]
    low: Any
    high: Any
    unit: Any = 1.0

    def encode_value(self, value: Any) -> Array:
        """Return the coordinates of `value`."""
        return np.full(self.shape, value / self.unit).reshape(-1)

    def decode_value(self, x: Array) -> Array:
        """Return the value at the coordinates `x`."""
        return x.reshape(self.shape) * self.unit

    def compute_bounds(self) -> tuple[Array, Array]:
        """Return the lower and upper bounds of the coordinates."""
        return self.encode_value(self.low), self.encode_value(self.high)

    def compute_tangents(self, x: Array) -> Array:
        """Return the derivatives of the value with respect to each coordinate, stacked along the first axis."""
        return np.eye(len(x)).reshape(len(x), *self.shape) * self.unit

    def compute_curvature(self, x: Array, gradient: Array) -> Array:
        """Return a positive semidefinite surrogate of the Hessian term that this map's second derivative adds.

        `gradient` is that of the objective with respect to the value.
        """
        return np.zeros((len(x), len(x)))


class LogTransform(LinearTransform):
    """Positive numbers, with their logarithms as coordinates."""

    def encode_value(self, value: Any) -> Array:
        return super().encode_value(np.log(np.maximum(value, TINY)))

    def decode_value(self, x: Array) -> Array:
        return np.minimum(np.maximum(np.exp(super().decode_value(x)), self.low), self.high)

    def compute_tangents(self, x: Array) -> Array:
        return super().compute_tangents(x) * self.decode_value(x)

    def compute_curvature(self, x: Array, gradient: Array) -> Array:
        return np.diag(abs(gradient.real * self.decode_value(x)).reshape(-1) / MAX_STEP)


class _OffDiagonalLayout(NamedTuple):
    """For each off-diagonal coordinate: its row, its column, and its phase, which is 1 or i."""

    rows: Array
    columns: Array
    phases: Array


@dataclass(frozen=True, eq=False)
class SemidefiniteTransform:
    """L L*, where row t of the triangular L is a norm times a point of a sphere in stereographic projection.

    The first coordinates are those of the `diagonal`. Singular matrices have finite coordinates. The methods are
    those of `LinearTransform`.
    """

    diagonal: LogTransform
    is_complex: bool

    @property
    def _order(self) -> int:
        return self.diagonal.shape[0]

    @cached_property
    def _layout(self) -> _OffDiagonalLayout:
        rows, columns = np.tril_indices(self._order, -1)
        phases = np.array([1, 1j] if self.is_complex else [1.0])
        return _OffDiagonalLayout(
            np.tile(rows, len(phases)), np.tile(columns, len(phases)), np.repeat(phases, len(rows))
        )

    @property
    def _coordinate_rows(self) -> Array:
        """The row of L on which each coordinate acts."""
        return np.r_[np.arange(self._order), self._layout.rows]

    def _compute_factor(self, x: Array) -> tuple[Array, Array]:
        """Return L, and for each coordinate the derivative of the one row of L that depends on it."""
        order = self._order
        identity = np.eye(order)
        rows, columns, phases = self._layout
        projected = x[order:]
        norms = np.sqrt(self.diagonal.decode_value(x[:order]))
        contraction = 2 / (1 + np.bincount(rows, projected**2, order))
        plane_points = np.eye(order, dtype=phases.dtype)
        np.add.at(plane_points, (rows, columns), projected * phases)
        factor = norms[:, None] * (contraction[:, None] * plane_points - identity)
        radial_parts = (contraction[rows] * projected)[:, None] * plane_points[rows]
        directions = identity[columns] * phases[:, None] - radial_parts
        return factor, np.vstack([factor / 2, (norms * contraction)[rows, None] * directions])

    def encode_value(self, value: Array) -> Array:
        variances = np.maximum(value.diagonal().real, TINY)
        std = np.sqrt(variances)
        correlation = value / np.outer(std, std) * (1 - CORRELATION_SHRINKAGE)
        np.fill_diagonal(correlation, 1)
        factor = np.linalg.cholesky(correlation)
        rows, columns, phases = self._layout
        projected = (factor[rows, columns] / phases).real / (1 + factor[rows, rows].real)
        return np.r_[self.diagonal.encode_value(variances), projected]

    def decode_value(self, x: Array) -> Array:
        factor, _ = self._compute_factor(x)
        product = factor @ factor.conj().T
        return (product + product.conj().T) / 2

    def compute_bounds(self) -> tuple[Array, Array]:
        low, high = self.diagonal.compute_bounds()
        unbounded = np.full(len(self._layout.rows), np.inf)
        return np.r_[low, -unbounded], np.r_[high, unbounded]

    def compute_tangents(self, x: Array) -> Array:
        factor, row_derivatives = self._compute_factor(x)
        row_selectors = np.eye(self._order)[self._coordinate_rows, :, None]
        one_sided = row_selectors * (row_derivatives @ factor.conj().T)[:, None]
        return one_sided + one_sided.conj().swapaxes(1, 2)

    def compute_curvature(self, x: Array, gradient: Array) -> Array:
        factor, row_derivatives = self._compute_factor(x)
        norms = np.linalg.norm(factor, axis=1)
        scale = np.outer(norms, norms)
        hermitian = gradient + gradient.conj().T
        if not self.is_complex:
            hermitian = hermitian.real
        values, vectors = np.linalg.eigh(hermitian * scale)
        absolute = (vectors * abs(values)) @ vectors.conj().T / scale
        rows = self._coordinate_rows
        return (absolute[np.ix_(rows, rows)] * (row_derivatives @ row_derivatives.conj().T)).real


type Transform = LinearTransform | SemidefiniteTransform
