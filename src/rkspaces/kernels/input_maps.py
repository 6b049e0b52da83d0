"""Kernels on mapped inputs: some of the columns, a linear map, a logarithmic warping, and points on a sphere."""

import math
import numbers
from collections.abc import Hashable, Iterable, Set
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import cosdg, eval_legendre, sindg

from ..data.conversion import check_entries, convert_finite
from ..data.labels import Labels, normalize_label
from ..linalg.arrays import EPS
from ..records import Array, IllConditionedError
from .base import define_kernel
from .labeled import ColumnUse, DataLabels, LabeledArray, get_parameter_labels
from .mapped import MapDerivative, Mapped
from .parameters import broadcast_to_inputs, check_input_count, convert_length, format_setting, reduce_gradient
from .radial import Radial
from .structure import Axes, ParameterRanges

RIGHT_ANGLE = 90.0
FULL_ANGLE = 360.0
"""Angles in degrees. A latitude is at most a right angle in magnitude."""


def _is_index(column: Any) -> bool:
    """Test whether `column` is a position rather than a name."""
    return isinstance(column, numbers.Integral)


def _convert_inputs(inputs: Any) -> tuple[Hashable, ...]:
    """Return the argument `inputs` as a tuple of distinct indices and names."""
    if isinstance(inputs, str | bytes | numbers.Integral):
        inputs = [inputs]
    requirement = "but must list distinct column indices (integers from 0) or column names"
    if not isinstance(inputs, Iterable) or isinstance(inputs, Set):
        raise TypeError(f"inputs is {inputs!r}, {requirement}")
    entries = list(inputs)
    columns = tuple(map(normalize_label, entries))
    has_invalid_type = any(isinstance(entry, list | np.ndarray) for entry in entries)
    has_invalid_type |= any(isinstance(column, bool | float | None) for column in columns)
    has_negative_index = any(isinstance(column, int) and column < 0 for column in columns)
    if not columns or has_invalid_type or has_negative_index or len(set(columns)) < len(columns):
        raise ValueError(f"inputs is {inputs!r}, {requirement}")
    return columns


@define_kernel
class SelectedInputs(Mapped):
    """The kernel `base` on the columns `inputs`, which `Kernel.select_inputs` returns.

    `indices` holds the position of each of the `inputs`. It is None until the names among them are bound to a table.
    """

    inputs: tuple[Any, ...]
    indices: tuple[int, ...] | None = None

    is_linear = True

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs = _convert_inputs(self.inputs)
        indices = inputs if all(map(_is_index, inputs)) else self.indices
        if indices is not None:
            indices = _convert_inputs(indices)
            if len(indices) != len(inputs) or not all(map(_is_index, indices)):
                raise ValueError(f"indices is {indices!r}, but must hold one index for each of the inputs {inputs!r}")
        self._set_fields(inputs=inputs, indices=indices)

    def _get_indices(self, dimension: int, name: str = "X") -> tuple[int, ...]:
        """Return `indices`, and raise a ValueError unless they are known and below `dimension`."""
        if self.indices is None:
            raise ValueError(
                f"inputs is {list(self.inputs)}, but {name} has no column names; pass a data frame, or select the "
                "inputs by index"
            )
        if max(self.indices) >= dimension:
            raise ValueError(f"inputs has the index {max(self.indices)}, but {name} has only {dimension} columns")
        return self.indices

    def map_points(self, X: Array) -> Array:
        return X.take(self._get_indices(X.shape[1]), axis=1)

    def _get_image_dimension(self, dimension: int) -> int:
        return len(self.inputs)

    def _check_map_domain(self, X: Array, name: str) -> None:
        self._get_indices(X.shape[1], name)

    def _format_image_name(self, name: str) -> str:
        return f"{name}[{list(self.inputs)}]"

    def _differentiate_map(self, X: Array, axes: Axes) -> MapDerivative:
        indices = self._get_indices(X.shape[1])
        return {indices.index(axes[0]): 1.0} if len(axes) == 1 and axes[0] in indices else {}

    def strictly_definite(self, dimension: int) -> bool:
        return len(self.inputs) == dimension and self.base.strictly_definite(dimension)

    @cached_property
    def _has_labels(self) -> bool:
        return self.base._has_labels or not all(map(_is_index, self.inputs))

    def _bind_names(self, names: Labels) -> Self:
        """Return a copy whose `indices` are the positions of the `inputs` among the column `names`, if any."""
        if names is None:
            return self
        for column in self.inputs:
            if not _is_index(column) and names.count(column) != 1:
                raise ValueError(f"inputs has {column!r}, which must occur once in the columns of X, {list(names)}")
        indices = tuple(column if _is_index(column) else names.index(column) for column in self.inputs)
        return self if indices == self.indices else replace(self, indices=indices)

    def _bind_labels(self, labels: DataLabels) -> Self:
        atom = self._bind_names(labels.inputs)
        base_labels = labels.select_inputs(atom._get_indices(len(labels.categories)))
        return replace(atom, base=self.base._bind_labels(base_labels))

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        indices = self._bind_names(names)._get_indices(len(columns))
        base_names = names and tuple(names[index] for index in indices)
        return self.base._list_column_uses(tuple(columns[index] for index in indices), base_names)

    @property
    def key(self) -> Hashable:
        if not self._has_atomic_base:
            return self._build_terms_key()
        return SelectedInputs, self.base.key, self.indices or self.inputs

    def __repr__(self) -> str:
        base = repr(self.base)
        is_expression = " + " in base or " * " in base
        return f"{f'({base})' if is_expression else base}.select_inputs({list(self.inputs)})"


def _check_nonsingular_matrix(matrix: Array) -> None:
    """Raise an IllConditionedError if `matrix` is numerically singular after its columns and rows are scaled."""
    equilibrated = matrix
    for axis in 0, 1:
        scales = abs(equilibrated).max(axis=axis, keepdims=True)
        equilibrated = equilibrated / np.where(scales > 0, scales, 1)
    singular_values = np.linalg.svd(equilibrated, compute_uv=False)
    if singular_values[-1] <= len(matrix) * EPS * singular_values[0]:
        raise IllConditionedError(
            f"matrix is {format_setting(matrix)}, which is singular, but must be invertible; to ignore an input, use "
            "select_inputs"
        )


@define_kernel
class Anisotropic(Mapped):
    """Define the kernel k(M x, M z), whose principal directions need not be the coordinate axes.

    Parameters
    ----------
    base : Kernel
        The kernel k.
    matrix : array_like of shape (d, d)
        The invertible matrix M. For a radial k, each row is a principal direction divided by the length scale along
        it. The labeled columns of a data frame are matched to the inputs by name.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `matrix` is not square, real, finite and invertible.

    Notes
    -----
    The cost is that of `base`, plus O(d²) for each point. In `parameters`, `fixed` and `bounds`, M has the name
    `input_matrix`. `RKHS.learn` fits it together with the length scale of k, so the metric is M / `length_scale`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> k = rk.Anisotropic(rk.Exponential(), [[0.1, 0.1], [-1.0, 1.0]])
    >>> k([[0, 0]], [[1, 1], [1, -1]]).round(3).tolist()
    [[0.819, 0.135]]
    """

    matrix: Any

    is_linear = True
    is_injective = True

    def __post_init__(self) -> None:
        super().__post_init__()
        matrix = convert_finite(self.matrix, "matrix", real=True, allow_times=False)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
            raise ValueError(f"matrix has shape {matrix.shape}, but must be square, (d, d) for d inputs")
        _check_nonsingular_matrix(matrix)
        self._set_fields(matrix=LabeledArray.from_labels(matrix, get_parameter_labels(self.matrix, 1)))

    def map_points(self, X: Array) -> Array:
        # Unlike a BLAS product, this rounds equal points to equal images in every array.
        return np.einsum("ij,kj->ik", np.ascontiguousarray(X), self.matrix, order="C")

    def _translate_points(self, X: Array, Z: Array) -> tuple[Array, Array]:
        if not (len(X) and len(Z) and self.base.stationary):
            return X, Z
        # The origin moves to the nearest point of the bounding box, so that Unix times, for example, lose no digits.
        coordinates = np.ascontiguousarray(np.hstack([X.T, Z.T]))
        origin = np.maximum(coordinates.min(axis=1), np.minimum(coordinates.max(axis=1), 0))
        return (X - origin, Z - origin) if origin.any() else (X, Z)

    def _check_map_domain(self, X: Array, name: str) -> None:
        if X.shape[1] != len(self.matrix):
            raise ValueError(f"matrix has shape {self.matrix.shape}, but {name} has {X.shape[1]} inputs")

    def _differentiate_map(self, X: Array, axes: Axes) -> MapDerivative:
        return dict(enumerate(self.matrix[:, axes[0]].tolist())) if len(axes) == 1 else {}

    @property
    def _map_parameters(self) -> dict[str, Any]:
        return {"input_matrix": self.matrix}

    @property
    def _map_ranges(self) -> ParameterRanges:
        return {"input_matrix": "metric" if isinstance(self.base, Radial) else "invertible"}

    def _replace_map_parameter(self, value: Any) -> Self:
        return replace(self, matrix=value)

    def _pull_back_map(self, X: Array, axes: Axes, image_axis: int, weights: Array) -> Array:
        gradient = np.zeros(self.matrix.shape)
        if axes:
            gradient[image_axis, axes[0]] = weights.sum()
        else:
            gradient[image_axis] = np.einsum("i,ij->j", weights, X)
        return gradient


@define_kernel
class Warped(Mapped):
    """Define the kernel k on the inputs asinh(x / scale): linear below the scale, and logarithmic above it.

    Parameters
    ----------
    base : Kernel
        The kernel k. Its length scales are in units of the natural logarithm: 2.3 is one decade.
    scale : float or array_like of shape (d,), default=1.0
        The positive magnitude at which the map turns logarithmic: one for all inputs, or one for each.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `scale` is not positive.

    Notes
    -----
    The cost is that of `base`, plus O(d) for each point. Inputs may be zero or negative. `RKHS.learn` fits `scale`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> k = rk.Warped(rk.Exponential(), scale=1e-3)
    >>> k([1.0, 100.0], [10.0, 1000.0]).diagonal().round(3).tolist()
    [0.1, 0.1]
    """

    scale: Any = 1.0

    is_injective = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(scale=convert_length(self.scale, "scale"))

    def map_points(self, X: Array) -> Array:
        return np.arcsinh(np.ascontiguousarray(X) / self.scale)

    def _check_map_domain(self, X: Array, name: str) -> None:
        check_input_count({"scale": self.scale}, X, name)

    def _differentiate_input(self, X: Array, axis: int, order: int) -> Array:
        """Return the derivative of a positive `order` of asinh(x / scale) for the input `axis`."""
        x = X[:, axis]
        radius = np.hypot(x, broadcast_to_inputs(self.scale, X.shape[1])[axis])
        degree = order - 1
        # The first derivative is 1 / radius, the generating function of the Legendre polynomials.
        return (-1) ** degree * math.factorial(degree) * eval_legendre(degree, x / radius) * (1 / radius) ** order

    def _differentiate_map(self, X: Array, axes: Axes) -> MapDerivative:
        return {axes[0]: self._differentiate_input(X, axes[0], len(axes))} if len(set(axes)) == 1 else {}

    @property
    def _map_parameters(self) -> dict[str, Any]:
        return {"scale": self.scale}

    @property
    def _map_ranges(self) -> ParameterRanges:
        return {"scale": "positive"}

    def _replace_map_parameter(self, value: Any) -> Self:
        return replace(self, scale=value)

    def _pull_back_map(self, X: Array, axes: Axes, image_axis: int, weights: Array) -> Array:
        # Euler's theorem applies, since the derivative of each order is homogeneous of degree -order in (x, scale).
        order = len(axes)
        log_derivatives = -X[:, image_axis] * self._differentiate_input(X, image_axis, order + 1)
        if order:
            log_derivatives -= order * self._differentiate_input(X, image_axis, order)
        log_gradient = np.zeros(X.shape[1])
        log_gradient[image_axis] = np.einsum("i,i->", weights, log_derivatives)
        return reduce_gradient(self.scale, log_gradient / self.scale)

    def _map_labels(self, labels: DataLabels) -> DataLabels:
        return labels

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return {use._replace(is_category=False) for use in self.base._list_column_uses(columns, names)}


def _differentiate_cosine(degrees: Array, order: int) -> Array:
    """Return a derivative of the cosine of an angle in `degrees`, which is exact at multiples of 90."""
    return math.radians(1) ** order * cosdg(degrees + order * RIGHT_ANGLE)


def _differentiate_sine(degrees: Array, order: int) -> Array:
    """Return a derivative of the sine of an angle in `degrees`, which is exact at multiples of 90."""
    return math.radians(1) ** order * sindg(degrees + order * RIGHT_ANGLE)


@define_kernel
class Spherical(Mapped):
    """Define a kernel of longitude and latitude in degrees, as the kernel k between points of the unit sphere in R³.

    Parameters
    ----------
    base : Kernel
        The kernel k of three inputs. A radial one acts on the chord, so a length scale is in radii of the sphere:
        500 km on the Earth is 500 / 6371.

    Raises
    ------
    TypeError
        If `base` is not a kernel.

    Notes
    -----
    The cost is that of `base` in three inputs. The points have two columns: any longitude, then a latitude in
    [-90, 90]. The kernel is continuous across the date line and at the poles, and positive definite if `base` is.
    Derivatives are per degree.

    Examples
    --------
    >>> import rkspaces as rk
    >>> k = rk.Spherical(rk.Gaussian(500 / 6371))
    >>> k([[179.5, 0]], [[-179.5, 0], [178.5, 0]]).round(3).tolist()
    [[0.976, 0.976]]
    """

    def _differentiate_components(self, X: Array, longitude_order: int, latitude_order: int) -> dict[int, Array]:
        """Return a derivative of each Cartesian component on which it is not identically 0."""
        longitude = np.fmod(X[:, 0], FULL_ANGLE)
        latitude = X[:, 1]
        radius = _differentiate_cosine(latitude, latitude_order)
        components = {
            0: radius * _differentiate_cosine(longitude, longitude_order),
            1: radius * _differentiate_sine(longitude, longitude_order),
        }
        if not longitude_order:
            components[2] = _differentiate_sine(latitude, latitude_order)
        return components

    def map_points(self, X: Array) -> Array:
        return np.stack(list(self._differentiate_components(X, 0, 0).values()), axis=1)

    def _differentiate_map(self, X: Array, axes: Axes) -> MapDerivative:
        return self._differentiate_components(X, axes.count(0), axes.count(1))

    def _get_image_dimension(self, dimension: int) -> int:
        return 3

    def _check_map_domain(self, X: Array, name: str) -> None:
        if X.shape[1] != 2:
            raise ValueError(
                f"{name} has {X.shape[1]} inputs, but Spherical needs 2, longitude and latitude; choose them with "
                "select_inputs"
            )
        latitude = X[:, 1]
        requirement = "a latitude must be in [-90, 90] degrees; the columns are longitude, then latitude"
        check_entries(abs(latitude) > RIGHT_ANGLE, latitude, f"the latitude column of {name}", requirement)
