"""The base class of the kernels k(g(x), g(z)), which apply a map g to the inputs of another kernel k.

A subclass defines the map, its derivatives and its gradient with respect to its parameter. This module derives the
rest by the chain rule. Tiles and products are those of k at the images, so they use the same compiled loops.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..data.conversion import check_finite
from ..data.labels import Labels
from ..linalg.blas import multiply_matrices
from ..records import Array
from .base import Atom, Kernel, LengthScale, Product, define_kernel
from .derived import Derived
from .labeled import ColumnUse, DataLabels, LabeledArray
from .products import multiply_atom, multiply_atom_gradient
from .radial import Radial
from .structure import VALUE, Axes, FeatureMap, Order, ParameterRanges

BASE_PREFIX = "base__"
"""The prefix of a parameter of the base kernel whose name the map's own parameter has."""

type MapDerivative = Mapping[int, Array | float]
"""A derivative of g: for each image axis on which it is not identically 0, a constant or an (n,) array."""


class _Factor(NamedTuple):
    """The `value` of the derivative of the component `image_axis` of g by the inputs `axes`."""

    axes: Axes
    image_axis: int
    value: Array | float


type _ChainTerm = tuple[_Factor, ...]
"""A term of Faa di Bruno's formula: the product of the factors, times the derivative of k by their image axes."""


def _generate_partitions(axes: Axes) -> Iterator[tuple[Axes, ...]]:
    """Yield every partition of the entries of `axes` into nonempty blocks."""
    if not axes:
        yield ()
        return
    first = axes[:1]
    for blocks in _generate_partitions(axes[1:]):
        yield first, *blocks
        for index, block in enumerate(blocks):
            yield *blocks[:index], first + block, *blocks[index + 1 :]


def _list_image_axes(term: _ChainTerm, *extra_axes: int) -> Axes:
    """Return the sorted image axes of the factors of `term`, together with `extra_axes`."""
    return tuple(sorted([*(factor.image_axis for factor in term), *extra_axes]))


def _multiply_factors(factors: _ChainTerm, width: int = 1) -> Any:
    """Return the product of `factors`: a constant, or an array that repeats each point's value `width` times."""
    weight = math.prod(factor.value for factor in factors)
    return np.repeat(weight, width) if np.ndim(weight) else weight


def _scale_rows(values: Array, weights: Any) -> Array:
    """Multiply the rows of the matrix `values` by `weights`, a constant or one number for each row."""
    return values * np.reshape(weights, (-1, 1))


def _has_partials(atom: Atom, total_order: int) -> bool:
    """Test whether `atom.partials` gives the derivatives of `total_order`, at least between distinct points."""
    match atom:
        case Radial():
            return True
        case Product():
            return all(_has_partials(factor, total_order) for factor in atom.factors)
        case Mapped():
            return _has_partials(atom.base, total_order)
    return atom.differentiability > total_order


def _compute_radial_gradients(atom: Radial, X: Array, Z: Array, weights: Array) -> Array:
    """Return the (n + m, e) gradient of Re sum(`weights` * atom.tile(X, Z)) with respect to the rows of X and Z.

    Expanding x - z gives it from one tile. That is stable if the shape's derivative is bounded, as for a twice
    differentiable `atom`.
    """
    slopes = atom.compute_shape_tile(X, Z, 1)
    slopes *= weights.real
    points = X - X[0]
    centers = Z - X[0]
    point_gradients = slopes.sum(axis=1)[:, None] * points - multiply_matrices(slopes, centers)
    center_gradients = slopes.sum(axis=0)[:, None] * centers - multiply_matrices(slopes.T, points)
    return np.vstack([point_gradients, center_gradients]) * atom._compute_metric_weights(X.shape[1])


class _BaseDerivative(NamedTuple):
    """One addend of the derivative at `order_index`: the derivative `order` of k, times an `x_term` and a `z_term`."""

    order_index: int
    order: Order
    x_term: _ChainTerm
    z_term: _ChainTerm


@define_kernel
class Mapped(Derived):
    """The kernel `base`(g(x), g(z)) of a smooth map g. It is scalar if `base` is."""

    is_linear: ClassVar[bool] = False
    """Whether g is linear, so that it preserves stationarity."""

    is_injective: ClassVar[bool] = False
    """Whether g maps distinct points to distinct images, so that it preserves strict definiteness."""

    # The map

    def map_points(self, X: Array) -> Array:
        """Apply the map g to checked points.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.

        Returns
        -------
        ndarray of shape (n, e)
            The images, in C order.

        Notes
        -----
        The cost is linear in n.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Anisotropic(rk.Gaussian(), [[1, 1], [0, 2]]).map_points(np.array([[1.0, 3.0]]))
        array([[4., 6.]])
        """
        raise NotImplementedError

    def _get_image_dimension(self, dimension: int) -> int:
        """Return the number of columns of the images of points with `dimension` inputs."""
        return dimension

    def _check_map_domain(self, X: Array, name: str) -> None:
        """Raise a ValueError unless g is defined at the points `X`, whose parameter name is `name`."""
        raise NotImplementedError

    def _differentiate_map(self, X: Array, axes: Axes) -> MapDerivative:
        """Return the derivative of g at `X` by the nonempty `axes`."""
        raise NotImplementedError

    @property
    def _map_parameters(self) -> dict[str, Any]:
        """The parameter of g by name. There is at most one."""
        return {}

    @property
    def _map_ranges(self) -> ParameterRanges:
        """The range of the parameter of g by name."""
        return {}

    def _replace_map_parameter(self, value: Any) -> Self:
        """Return a copy in which the parameter of g is `value`."""
        raise NotImplementedError

    def _pull_back_map(self, X: Array, axes: Axes, image_axis: int, weights: Array) -> Array:
        """Return the gradient, by the parameter of g, of `weights` @ (the derivative of g[`image_axis`] by `axes`)."""
        raise NotImplementedError

    def _translate_points(self, X: Array, Z: Array) -> tuple[Array, Array]:
        """Return points with the same kernel values as `X` and `Z`, whose images have a smaller rounding error."""
        return X, Z

    def map_point_sets(self, X: Array, Z: Array) -> tuple[Array, Array]:
        """Compute the arguments at which `base` has the values that this kernel has at `X` and `Z`.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The checked evaluation points.
        Z : ndarray of shape (m, d)
            The checked centers.

        Returns
        -------
        points : ndarray of shape (n, e)
            The images of `X`. If `base` is stationary, both sets may be translated to reduce their rounding error.
        centers : ndarray of shape (m, e)
            The images of `Z`.

        Notes
        -----
        The cost is linear in n + m.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Anisotropic(rk.Gaussian(), [[2]]).map_point_sets(np.array([[101.0]]), np.array([[100.0]]))
        (array([[2.]]), array([[0.]]))
        """
        points, centers = self._translate_points(X, Z)
        images = self.map_points(points)
        return images, images if X is Z else self.map_points(centers)

    # Declared properties

    @property
    def scalar(self) -> bool:  # type: ignore[override]
        return self.base.is_scalar

    def width(self, dimension: int) -> int:
        return self.base.width(self._get_image_dimension(dimension))

    @property
    def is_repeatable(self) -> bool:
        return self.base.is_repeatable

    @property
    def stationary(self) -> bool:
        return self.is_linear and self.base.stationary

    @property
    def thread_safe(self) -> bool:
        return self.base.thread_safe

    @property
    def differentiability(self) -> float:
        return self.base.differentiability

    def definite(self, dimension: int) -> bool | None:
        return self.base.definite(self._get_image_dimension(dimension))

    def strictly_definite(self, dimension: int) -> bool:
        return self.is_injective and self.base.strictly_definite(self._get_image_dimension(dimension))

    def check_domain(self, X: Array, name: str) -> None:
        self._check_map_domain(X, name)
        image_name = self._format_image_name(name)
        with np.errstate(over="ignore", invalid="ignore"):
            images = self.map_points(X)
        check_finite(images, image_name)
        self.base.check_points(images, image_name)

    def _format_image_name(self, name: str) -> str:
        """Return the name by which an error message refers to the images of the argument `name`."""
        return f"the image of {name} in {type(self).__name__}"

    def _bind_functions(self, point: Array) -> Self:
        self._check_map_domain(point, "X")
        return super()._bind_functions(self.map_points(point))

    # Labels

    def _map_labels(self, labels: DataLabels) -> DataLabels:
        """Return the labels of the images, whose columns by default have no names and hold no categories."""
        return DataLabels(None, labels.outputs, ((),) * self._get_image_dimension(len(labels.categories)))

    def _bind_labels(self, labels: DataLabels) -> Self:
        atom = replace(self, base=self.base._bind_labels(self._map_labels(labels)))
        for name, value in self._map_parameters.items():
            if isinstance(value, LabeledArray):
                atom = atom._replace_map_parameter(value.reorder_entries(labels, name))
        return atom

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return Atom._list_column_uses(self, columns, names)

    # Parameters

    def _rename_base_entries[V](self, values: Mapping[str, V]) -> dict[str, V]:
        """Add `BASE_PREFIX` to the names in `values` that collide with the name of the parameter of g."""
        own_names = self._map_parameters.keys()
        return {
            BASE_PREFIX + name if name.replace(BASE_PREFIX, "") in own_names else name: value
            for name, value in values.items()
        }

    @property
    def parameters(self) -> dict[str, Any]:
        if not self._has_atomic_base:
            return super(Atom, self).parameters
        return self._rename_base_entries(self.base.parameters) | self._map_parameters

    def with_parameters(self, **values: Any) -> Any:
        if not self._has_atomic_base:
            return Kernel.with_parameters(self, **values)
        self._check_parameter_names(values)
        base_names = self._rename_base_entries({name: name for name in self.base.parameters})
        base_values = {base_names[name]: value for name, value in values.items() if name in base_names}
        atom = replace(self, base=self.base.with_parameters(**base_values)) if base_values else self
        for name in self._map_parameters.keys() & values.keys():
            atom = atom._replace_map_parameter(values[name])
        return atom

    @property
    def learnable(self) -> ParameterRanges:
        return {**self._rename_base_entries(self.base.learnable), **self._map_ranges}

    def get_length_scales(self) -> dict[str, LengthScale]:
        return {
            name: scale._replace(transforms=(self.map_points, *scale.transforms))
            for name, scale in self._rename_base_entries(self.base.get_length_scales()).items()
        }

    # Values

    def tile(self, X: Array, Z: Array) -> Array:
        return self.base.tile(*self.map_point_sets(X, Z))

    def fill_gram(self, X: Array, Z: Array | None, out: Array, lower: bool = False) -> None:
        points, centers = self.map_point_sets(X, X if Z is None else Z)
        self.base.fill_gram(points, None if Z is None else centers, out, lower)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        return multiply_atom(self.base, *self.map_point_sets(X, Z), V, adjoint)

    def compute_diagonal_blocks(self, X: Array) -> Array:
        return self.base.compute_diagonal_blocks(self.map_points(X))

    def _count_features(self, point: Array) -> int | None:
        return self.base._count_features(self.map_points(point))

    def feature_map(self, X: Array) -> FeatureMap | None:
        return self.base.feature_map(self.map_points(X))

    # Derivatives

    def _apply_chain_rule(self, X: Array, axes: Axes) -> list[_ChainTerm]:
        """List the terms of the derivative of f(g(x)) by `axes` at the points `X`, for any function f."""
        terms: list[_ChainTerm] = []
        for blocks in _generate_partitions(axes):
            choices = [
                [_Factor(block, image_axis, value) for image_axis, value in self._differentiate_map(X, block).items()]
                for block in blocks
            ]
            terms += product(*choices)
        return terms

    def _expand_orders(self, X: Array, Z: Array, orders: Sequence[Order]) -> list[_BaseDerivative]:
        """Express each of the derivatives `orders` as a weighted sum of derivatives of `base`."""
        x_terms = {axes: self._apply_chain_rule(X, axes) for axes in {axes for axes, _ in orders}}
        z_terms = {axes: self._apply_chain_rule(Z, axes) for axes in {axes for _, axes in orders}}
        return [
            _BaseDerivative(index, (_list_image_axes(x_term), _list_image_axes(z_term)), x_term, z_term)
            for index, (x_axes, z_axes) in enumerate(orders)
            for x_term, z_term in product(x_terms[x_axes], z_terms[z_axes])
        ]

    def _scale_tile(self, tile: Array, addend: _BaseDerivative, width: int) -> Array:
        """Multiply the rows of `tile` by the x term of `addend`, and its columns by the z term."""
        x_weights = _multiply_factors(addend.x_term, width)
        z_weights = _multiply_factors(addend.z_term, width)
        if np.ndim(z_weights):
            return _scale_rows(tile, x_weights) * z_weights
        return _scale_rows(tile, x_weights * z_weights)

    def _compute_base_partials(self, X: Array, Z: Array, base_orders: set[Order]) -> dict[Order, Array]:
        """Return each of the derivatives `base_orders` of `base` at the images of `X` and `Z`."""
        sorted_orders = sorted(base_orders)
        if not sorted_orders:
            return {}
        return dict(zip(sorted_orders, self.base.partials(*self.map_point_sets(X, Z), sorted_orders)))

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        if list(orders) == [VALUE]:
            return self.tile(X, Z)[None]
        addends = self._expand_orders(X, Z, orders)
        base_partials = self._compute_base_partials(X, Z, {addend.order for addend in addends})
        width = self.width(X.shape[1])
        out = np.zeros((len(orders), len(X) * width, len(Z) * width), float if self.real else complex)
        for addend in addends:
            out[addend.order_index] += self._scale_tile(base_partials[addend.order], addend, width)
        return out

    def _get_max_fused_order(self, dimension: int) -> int:
        return self.base._get_max_fused_order(self._get_image_dimension(dimension))

    def multiply_partials(self, X: Array, Z: Array, V: Array, orders: Sequence[Order]) -> Array:
        points, centers = self.map_point_sets(X, Z)
        width = self.width(X.shape[1])
        # Weights that vary with z must scale V, so the addends share a product only if these weights are the same.
        groups = defaultdict[Any, list[_BaseDerivative]](list)
        for addend in self._expand_orders(X, Z, orders):
            varying_factors = tuple(factor[:2] for factor in addend.z_term if np.ndim(factor.value))
            groups[varying_factors].append(addend)
        out = np.zeros((len(orders), len(X) * width, V.shape[1]), V.dtype if self.real else complex)
        for addends in groups.values():
            z_factors = tuple(factor for factor in addends[0].z_term if np.ndim(factor.value))
            scaled_V = _scale_rows(V, _multiply_factors(z_factors, width))
            base_orders = sorted({addend.order for addend in addends})
            products = dict(zip(base_orders, self.base.multiply_partials(points, centers, scaled_V, base_orders)))
            for addend in addends:
                constant_factors = tuple(factor for factor in addend.z_term if not np.ndim(factor.value))
                weights = _multiply_factors(addend.x_term + constant_factors, width)
                out[addend.order_index] += _scale_rows(products[addend.order], weights)
        return out

    def multiply_gradient(self, X: Array, Z: Array, V: Array) -> Array:
        image_gradients = multiply_atom_gradient(self.base, *self.map_point_sets(X, Z), V)
        width = self.width(X.shape[1])
        out = np.zeros((X.shape[1], *image_gradients.shape[1:]), image_gradients.dtype)
        for axis in range(X.shape[1]):
            for term in self._apply_chain_rule(X, (axis,)):
                out[axis] += _scale_rows(image_gradients[term[0].image_axis], _multiply_factors(term, width))
        return out

    # Gradients with respect to the parameters

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        max_order = max(len(x_axes + z_axes) for x_axes, z_axes in orders)
        if self._map_parameters and not _has_partials(self.base, max_order + 1):
            return Atom.pullback(self, X, Z, weights, orders)
        X, Z = self._translate_points(X, Z)
        addends = self._expand_orders(X, Z, orders)
        gradients = self._rename_base_entries(self._pull_back_base(X, Z, weights, addends))
        for name in self._map_parameters:
            if max_order == 0 and isinstance(self.base, Radial) and self.base.differentiability > 2:
                image_gradients = _compute_radial_gradients(self.base, *self.map_point_sets(X, Z), weights.sum(axis=0))
                gradients[name] = self.pull_back_images(np.vstack([X, Z]), image_gradients)[name]
            else:
                gradients[name] = self._compute_map_gradient(X, Z, weights, addends)
        return gradients

    def pull_back_images(self, X: Array, image_gradients: Array) -> dict[str, Array]:
        """Convert a gradient with respect to the images to the gradient with respect to the parameter of the map.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The checked points.
        image_gradients : ndarray of shape (n, e)
            The gradient of a function with respect to ``map_points(X)``.

        Returns
        -------
        dict of str to ndarray
            The gradient by the name of the parameter. It is empty if the map has none.

        Notes
        -----
        The cost is linear in n.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Anisotropic(rk.Gaussian(), [[2]]).pull_back_images(np.array([[3.0]]), np.array([[0.5]]))
        {'input_matrix': array([[1.5]])}
        """
        gradients = {name: np.zeros(np.shape(value)) for name, value in self._map_parameters.items()}
        for gradient in gradients.values():
            for axis, weights in enumerate(image_gradients.T):
                gradient += self._pull_back_map(X, (), axis, weights)
        return gradients

    def _pull_back_base(self, X: Array, Z: Array, weights: Array, addends: list[_BaseDerivative]) -> dict[str, Array]:
        """Return the gradients with respect to the parameters of `base`."""
        if not (addends and self.base.learnable):
            return {name: np.zeros(np.shape(self.base.parameters[name])) for name in self.base.learnable}
        base_orders = sorted({addend.order for addend in addends})
        if base_orders == [VALUE] and len(weights) == 1:
            return self.base.pullback(*self.map_point_sets(X, Z), weights)
        indices = {order: index for index, order in enumerate(base_orders)}
        width = self.width(X.shape[1])
        base_weights = np.zeros((len(base_orders), *weights.shape[1:]), weights.dtype)
        for addend in addends:
            base_weights[indices[addend.order]] += self._scale_tile(weights[addend.order_index], addend, width)
        return self.base.pullback(*self.map_point_sets(X, Z), base_weights, base_orders)

    def _compute_map_gradient(self, X: Array, Z: Array, weights: Array, addends: list[_BaseDerivative]) -> Array:
        """Return the gradient with respect to the parameter of g, which moves the images and changes the factors."""
        width = self.width(X.shape[1])
        image_axes = range(self._get_image_dimension(X.shape[1]))
        base_orders = set()
        for _, order, x_term, z_term in addends:
            base_orders |= {(_list_image_axes(x_term, axis), order[1]) for axis in image_axes}
            base_orders |= {(order[0], _list_image_axes(z_term, axis)) for axis in image_axes}
            if order != VALUE:
                base_orders.add(order)
        base_partials = self._compute_base_partials(X, Z, base_orders)

        def sum_weighted_partials(index: int, order: Order, other_term: _ChainTerm, is_x_side: bool) -> Array:
            """Sum the weighted derivative `order`, times `other_term`, over the points of the other argument."""
            partial = base_partials[order]
            other_weights = _multiply_factors(other_term, width)
            subscripts = "ij,ij->i" if is_x_side else "ij,ij->j"
            if np.ndim(other_weights):
                partial = partial * other_weights if is_x_side else _scale_rows(partial, other_weights)
                other_weights = 1.0
            sums = other_weights * np.einsum(subscripts, weights[index], partial).real
            return sums.reshape(-1, width).sum(axis=1)

        (value,) = self._map_parameters.values()
        gradient = np.zeros(np.shape(value))
        for index, order, x_term, z_term in addends:
            for is_x_side, points, term, other_term in (True, X, x_term, z_term), (False, Z, z_term, x_term):
                for axis in image_axes:
                    axes = _list_image_axes(term, axis)
                    next_order = (axes, order[1]) if is_x_side else (order[0], axes)
                    sums = sum_weighted_partials(index, next_order, other_term, is_x_side)
                    gradient += self._pull_back_map(points, (), axis, sums * _multiply_factors(term))
                for position, factor in enumerate(term):
                    sums = sum_weighted_partials(index, order, other_term, is_x_side)
                    cofactor = _multiply_factors(term[:position] + term[position + 1 :])
                    gradient += self._pull_back_map(points, factor.axes, factor.image_axis, sums * cofactor)
        return gradient
