"""The transformation kernel, whose outputs are one scalar function composed with several maps."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, Self

import numpy as np

from ..data.conversion import convert_finite, convert_points, copy_readonly
from ..records import Array
from .base import Atom, LengthScale, Lifting, define_kernel
from .derived import Derived
from .matrices import expand_matrix
from .structure import VALUE, Axes, FeatureMap, Order


def _convert_map(value: Any, name: str) -> Any:
    """Return a function unchanged, and an affine map as the read-only pair (matrix, offset)."""
    if callable(value):
        return value
    has_offset = isinstance(value, tuple) and len(value) == 2
    matrix = convert_finite(value[0] if has_offset else value, name, real=True, allow_times=False)
    offset = convert_finite(value[1] if has_offset else 0.0, name, real=True)
    if matrix.ndim not in (0, 2) or offset.ndim > 1 or (matrix.ndim and offset.size not in (1, len(matrix))):
        raise ValueError(f"{name} must be a function, a number, a matrix (e, d), or a pair of one and an offset (e,)")
    return copy_readonly(matrix), copy_readonly(offset)


@define_kernel
class Transformed(Derived):
    """Define the matrix-valued kernel with the entries k(T_p x, T_q z), which has one output for each map T_p.

    Parameters
    ----------
    base : Kernel
        The scalar kernel k.
    maps : sequence of length P
        Each map is a function from (n, d) to (n, e) arrays, or is affine: a number, an (e, d) matrix, or a tuple of
        one of these and an offset of shape (e,). An offset may be a duration.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `base` is matrix-valued or a map is invalid.

    Notes
    -----
    The cost is that of `base` at n P points. Only a kernel whose maps are all affine has derivatives and can be saved.

    Examples
    --------
    >>> import rkspaces as rk
    >>> delayed = rk.Transformed(rk.Gaussian(), [1, (1, -1.0)])
    >>> delayed([0.0]).round(3).tolist()
    [[1.0, 0.607], [0.607, 1.0]]
    """

    maps: tuple[Any, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base()
        if callable(self.maps) or not len(self.maps):
            raise ValueError("maps must be a sequence with one map for each output")
        self._set_fields(maps=tuple(_convert_map(value, f"maps[{index}]") for index, value in enumerate(self.maps)))

    def _build_map_matrix(self, index: int, dimension: int) -> Array:
        """Return the (e, d) matrix of the affine map at `index`."""
        matrix, offset = self.maps[index]
        matrix = expand_matrix(matrix, dimension)
        if matrix.shape[1] != dimension or offset.size not in (1, len(matrix)):
            raise ValueError(f"maps[{index}] does not fit points of {dimension} inputs")
        return matrix

    def _apply_map(self, index: int, X: Array) -> Array:
        """Return the checked (n, e) images of `X` under the map at `index`."""
        transform = self.maps[index]
        if callable(transform):
            images = transform(copy_readonly(X))
        else:
            _, offset = transform
            images = X @ self._build_map_matrix(index, X.shape[1]).T + offset
        return convert_points(images, f"maps[{index}](X)", allow_empty=True)

    def compute_images(self, X: Array) -> Array:
        """Apply every map to every point.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.

        Returns
        -------
        ndarray of shape (n P, e)
            The images, where row i P + p is map p at point i.

        Raises
        ------
        ValueError
            If an image is not finite, or the maps return different shapes.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Transformed(rk.Gaussian(), [1, np.square]).compute_images(np.array([[3.0]])).tolist()
        [[3.0], [9.0]]
        """
        images = [self._apply_map(index, X) for index in range(len(self.maps))]
        shapes = [image.shape for image in images]
        image_dimension = shapes[0][1]
        if any(shape != (len(X), image_dimension) for shape in shapes):
            raise ValueError(f"the maps returned shapes {shapes}, but all must return ({len(X)}, e)")
        return np.stack(images, axis=1).reshape(-1, image_dimension)

    def _bind_functions(self, point: Array) -> Self:
        return super()._bind_functions(self.compute_images(point)[:1])

    # The images have no column names, and are computed from every input as a number.
    _has_labels = False
    _list_column_uses = Atom._list_column_uses

    def get_length_scales(self) -> dict[str, LengthScale]:
        return {
            name: scale._replace(transforms=(self.compute_images, *scale.transforms))
            for name, scale in super().get_length_scales().items()
        }

    def width(self, dimension: int) -> int:
        return len(self.maps)

    def check_domain(self, X: Array, name: str) -> None:
        self.base.check_domain(self.compute_images(X), f"the image of {name}")

    def tile(self, X: Array, Z: Array) -> Array:
        return self.base.tile(self.compute_images(X), self.compute_images(Z))

    def fill_gram(self, X: Array, Z: Array | None, out: Array, lower: bool = False) -> None:
        centers = None if Z is None else self.compute_images(Z)
        self.base.fill_gram(self.compute_images(X), centers, out, lower)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        return self.base.multiply_gram(self.compute_images(X), self.compute_images(Z), V, adjoint)

    def _count_features(self, point: Array) -> int | None:
        return self.base._count_features(self.compute_images(point)[:1])

    def feature_map(self, X: Array) -> FeatureMap | None:
        return self.base.feature_map(self.compute_images(X))

    def get_lifting(self) -> Lifting:
        return Lifting("composition", self.base, self.maps)

    @property
    def _is_affine(self) -> bool:
        """Whether no map is a function."""
        return not any(map(callable, self.maps))

    @property
    def differentiability(self) -> float:
        return self.base.differentiability if self._is_affine else 1

    def _apply_chain_rule(self, X: Array, axes: Axes) -> list[tuple[Axes, Any]]:
        """Express the derivative by `axes` as a sum of derivatives in the image, each with a weight for every row."""
        if not axes:
            return [((), np.ones(1))]
        if not self._is_affine:
            raise ValueError(f"{self!r} has no known derivatives; give its maps as matrices")
        matrices = np.array([self._build_map_matrix(index, X.shape[1]) for index in range(len(self.maps))])
        terms = []
        for image_axes in product(range(matrices.shape[1]), repeat=len(axes)):
            map_weights = math.prod(matrices[:, image_axis, axis] for image_axis, axis in zip(image_axes, axes))
            terms.append((image_axes, np.tile(map_weights, len(X))))
        return terms

    def _expand_order(self, X: Array, Z: Array, order: Order) -> tuple[list[Order], Array]:
        """Return the derivatives of `base` that make up the derivative `order`, and their stacked entrywise weights."""
        x_terms = self._apply_chain_rule(X, order[0])
        z_terms = self._apply_chain_rule(Z, order[1])
        base_orders = []
        weights = []
        for (x_axes, x_weights), (z_axes, z_weights) in product(x_terms, z_terms):
            base_orders.append((x_axes, z_axes))
            weights.append(np.outer(x_weights, z_weights))
        return base_orders, np.array(weights)

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        points = self.compute_images(X)
        centers = self.compute_images(Z)
        derivatives = []
        for order in orders:
            base_orders, chain_weights = self._expand_order(X, Z, order)
            derivatives.append((chain_weights * self.base.partials(points, centers, base_orders)).sum(axis=0))
        return np.array(derivatives)

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        all_base_orders = []
        base_weights = []
        for order, weight in zip(orders, weights):
            base_orders, chain_weights = self._expand_order(X, Z, order)
            all_base_orders += base_orders
            base_weights.append(chain_weights * weight)
        points = self.compute_images(X)
        centers = self.compute_images(Z)
        return self.base.pullback(points, centers, np.concatenate(base_weights), all_base_orders)
