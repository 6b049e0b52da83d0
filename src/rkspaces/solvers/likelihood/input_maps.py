"""Coordinates and starting values for the parameters of input maps and of categories."""

from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from ...kernels.base import Atom, Product
from ...kernels.categorical import Categorical
from ...kernels.derived import Derived
from ...kernels.input_maps import Anisotropic, Warped
from ...kernels.mapped import Mapped
from ...kernels.transformed import Transformed
from ...records import Array
from .transforms import MAX_STEP, LinearTransform

FRACTION_RANGE = (1e-9, 1 - 1e-9)
"""The default bounds of a correlation, whose logit must be finite."""

INITIAL_CORRELATION = 0.5

WARPING_STARTS = ((0.05, 1.0), (0.5, 1.0), (1.0, 3.0))
"""Pairs (quantile of |x|, factor) for the scale of a warping: nearly logarithmic, intermediate, and nearly linear."""

COLUMN_NORM_RANGE = (1e-8, 1e8)
"""The default bounds of the norm of a column of an input matrix, relative to its starting values."""


class LogitTransform(LinearTransform):
    """Numbers between 0 and 1, with their logits as coordinates."""

    def encode_value(self, value: Any) -> Array:
        return super().encode_value(logit(np.clip(value, *FRACTION_RANGE)))

    def decode_value(self, x: Array) -> Array:
        return np.clip(expit(super().decode_value(x)), self.low, self.high)

    def compute_tangents(self, x: Array) -> Array:
        return super().compute_tangents(x) * expit(x) * expit(-x)

    def compute_curvature(self, x: Array, gradient: Array) -> Array:
        return np.diag(abs(gradient.real * expit(x) * expit(-x) * np.tanh(x / 2)).reshape(-1) / MAX_STEP)


@dataclass(frozen=True, eq=False)
class InputMatrixTransform:
    """Q R for the fixed orthogonal `rotation` Q, where each column of R is a norm times a point of a sphere.

    The coordinates are the logarithms of the norms, between `low` and `high`, and then the stereographic projections of
    the points, so they do not depend on the units of the inputs. R is triangular if `is_triangular`, which still gives
    every metric R' R. The methods are those of `LinearTransform`.
    """

    rotation: Array
    is_triangular: bool
    low: Array
    high: Array

    @classmethod
    def from_matrix(cls, matrix: Array, is_triangular: bool, low: Array, high: Array) -> Self:
        """Build the transform in which R is triangular with a positive diagonal at `matrix`."""
        rotation, triangle = np.linalg.qr(matrix)
        return cls(rotation * np.where(triangle.diagonal() < 0, -1, 1), is_triangular, low, high)

    @cached_property
    def _off_diagonal_mask(self) -> Array:
        """The entries of R, other than the diagonal, that have a coordinate."""
        mask = ~np.eye(len(self.rotation), dtype=bool)
        return np.triu(mask) if self.is_triangular else mask

    def _split_coordinates(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the norms, the points of the projection planes as columns, and the contraction of each point."""
        order = len(self.rotation)
        plane_points = np.eye(order)
        plane_points[self._off_diagonal_mask] = x[order:]
        return np.exp(x[:order]), plane_points, 2 / (plane_points**2).sum(axis=0)

    def encode_value(self, value: Array) -> Array:
        norms = np.linalg.norm(value, axis=0)
        directions = self.rotation.T @ value / norms
        return np.r_[np.log(norms), (directions / (1 + directions.diagonal()))[self._off_diagonal_mask]]

    def decode_value(self, x: Array) -> Array:
        norms, plane_points, contractions = self._split_coordinates(x)
        return self.rotation @ (contractions * plane_points - np.eye(len(norms))) * norms

    def compute_bounds(self) -> tuple[Array, Array]:
        unbounded = np.full(np.count_nonzero(self._off_diagonal_mask), np.inf)
        return np.r_[np.log(self.low), -unbounded], np.r_[np.log(self.high), unbounded]

    def _compute_column_derivatives(self, x: Array) -> tuple[Array, Array]:
        """Return, for each coordinate, the index of the one column that depends on it and that column's derivative."""
        norms, plane_points, contractions = self._split_coordinates(x)
        order = len(norms)
        rows, columns = np.nonzero(self._off_diagonal_mask)
        radial_parts = (contractions[columns] * x[order:])[:, None] * plane_points.T[columns]
        directions = (np.eye(order)[rows] - radial_parts) @ self.rotation.T
        derivatives = np.vstack([self.decode_value(x).T, (norms * contractions)[columns, None] * directions])
        return np.r_[np.arange(order), columns], derivatives

    def compute_tangents(self, x: Array) -> Array:
        columns, derivatives = self._compute_column_derivatives(x)
        return derivatives[:, :, None] * np.eye(len(self.rotation))[columns, None, :]

    def compute_curvature(self, x: Array, gradient: Array) -> Array:
        # The objective is a function of the metric M' M, whose second derivative gives this term. Without it the
        # estimate would vanish where M is singular, which is the optimum for a function of fewer directions.
        columns, derivatives = self._compute_column_derivatives(x)
        matrix = self.decode_value(x)
        norms = np.linalg.norm(matrix, axis=0)
        metric_gradient = np.linalg.lstsq(matrix / norms, gradient.real * norms)[0]
        values, vectors = np.linalg.eigh((metric_gradient + metric_gradient.T) / 2)
        absolute = (vectors * abs(values)) @ vectors.T / np.outer(norms, norms)
        return absolute[np.ix_(columns, columns)] * (derivatives @ derivatives.T)


def _equilibrate_matrix(matrix: Array, X: Array) -> Array:
    """Scale the columns of `matrix` so that each input of `X` contributes equally to the spread of the images."""
    contributions = np.linalg.norm(matrix, axis=0) * (X - X[0]).std(axis=0)
    varying_mask = contributions > 0
    if not varying_mask.any():
        return matrix
    geometric_mean = np.exp(np.log(contributions[varying_mask]).mean())
    return matrix * (geometric_mean / np.where(varying_mask, contributions, geometric_mean))


def _estimate_warping_scale(scale: Any, X: Array, start_index: int) -> Any:
    """Return the scale of `WARPING_STARTS[start_index]` for `X`, in the shape of `scale`."""
    quantile, factor = WARPING_STARTS[start_index]
    groups = abs(X).T if np.ndim(scale) else abs(X).reshape(1, -1)
    scales = np.array(scale, ndmin=1)
    for index, magnitudes in enumerate(groups):
        if magnitudes.any():
            scales[index] = factor * np.quantile(magnitudes[magnitudes > 0], quantile)
    return scales.reshape(np.shape(scale))


def _adapt_maps(atom: Atom, X: Array, start_index: int) -> Atom:
    """Return `atom` with the parameters of its maps and categories set from the points `X` alone."""
    match atom:
        case Product():
            return Product(tuple(_adapt_maps(factor, X, start_index) for factor in atom.factors))
        case Categorical():
            return replace(atom, correlation=INITIAL_CORRELATION)
        case Anisotropic():
            atom = replace(atom, matrix=_equilibrate_matrix(atom.matrix, X))
        case Warped():
            atom = replace(atom, scale=_estimate_warping_scale(atom.scale, X, start_index))
    match atom:
        case Mapped():
            return replace(atom, base=_adapt_maps(atom.base, atom.map_points(X), start_index))
        case Transformed():
            return replace(atom, base=_adapt_maps(atom.base, atom.compute_images(X), start_index))
        case Derived():
            return replace(atom, base=_adapt_maps(atom.base, X, start_index))
    return atom


def propose_map_starts(atom: Atom, X: Array, fixed_names: set[str]) -> list[Atom]:
    """Return the distinct variants of `atom` whose maps and categories suit `X`, apart from the `fixed_names`."""
    if not isinstance(atom, Product | Derived | Categorical):
        return []
    fixed_values = {name: atom.parameters[name] for name in fixed_names}
    variants = [_adapt_maps(atom, X, index).with_parameters(**fixed_values) for index in range(len(WARPING_STARTS))]
    return [variant for variant in dict.fromkeys(variants) if variant != atom]
