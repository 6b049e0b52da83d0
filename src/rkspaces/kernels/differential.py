"""Matrix-valued kernels whose entries are derivatives of another kernel."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from .._resources import split_range
from ..records import Array
from .base import Lifting, define_kernel
from .compiled import MIN_FUSED_POINT_COUNT
from .derived import Derived
from .modal import compute_lifted_features
from .structure import VALUE, FeatureMap, Order

MAX_FUSED_COLUMN_COUNT = 16
"""With more columns than this, it is faster to assemble the tiles before multiplying."""

FUSED_BLOCK_SIZE = 1 << 22
"""The number of entries of the intermediate products that a fused product holds at once."""

MIN_JET_DIMENSION = 8
"""From this many inputs on, array operations over whole blocks are faster than a loop over their d² entries."""

type Entry = tuple[int, int, Order, int]
"""One addend of the kernel's matrix: (row, column, derivative of the base, sign)."""

type Addend = tuple[int, int, int, int, int]
"""One addend of a requested derivative: (index of that derivative, row, column, index of the base's, sign)."""


class Differential(Derived):
    """A kernel whose entry (a, b) is a sum of signed derivatives of `base`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for atom, _ in self.base.terms:
            if atom.differentiability <= 2:
                raise ValueError(
                    f"{atom!r} is too rough for {type(self).__name__}, which needs known second derivatives: "
                    "use a Gaussian, a Matern with nu > 1 or a Wendland with smoothness >= 1"
                )

    def _generate_entries(self, dimension: int) -> Iterator[Entry]:
        """Yield the addends of the kernel's matrix."""
        raise NotImplementedError

    def _convert_jet(self, jet: Array) -> Array:
        """Return the kernel's (n, b, m, b) blocks from the (n, d + 1, m, d + 1) blocks of `WithGradient(base)`."""
        raise NotImplementedError

    def _count_components(self, dimension: int) -> int:
        """Return the number of rows of the matrix for each row of the matrix of `base`."""
        return dimension

    def width(self, dimension: int) -> int:
        return self._count_components(dimension) * self.base.width(dimension)

    def _expand_orders(self, orders: Sequence[Order], dimension: int) -> tuple[list[Order], list[Addend]]:
        """Return the distinct derivatives of `base` that the derivatives `orders` need, and how they are added."""
        base_indices: dict[Order, int] = {}
        addends = []
        entries = list(self._generate_entries(dimension))
        for index, (x_axes, z_axes) in enumerate(orders):
            for row, column, (entry_x_axes, entry_z_axes), sign in entries:
                base_order = tuple(sorted(x_axes + entry_x_axes)), tuple(sorted(z_axes + entry_z_axes))
                base_index = base_indices.setdefault(base_order, len(base_indices))
                addends.append((index, row, column, base_index, sign))
        return list(base_indices), addends

    def tile(self, X: Array, Z: Array) -> Array:
        return self.partials(X, Z, [VALUE])[0]

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        size = self._count_components(X.shape[1])
        if X.shape[1] >= MIN_JET_DIMENSION and list(orders) == [VALUE]:
            jet = self.base._compute_jet_tile(X, Z)
            if jet is not None:
                return self._convert_jet(jet).reshape(1, len(X) * size, len(Z) * size)
        base_orders, addends = self._expand_orders(orders, X.shape[1])
        base_values = self.base.partials(X, Z, base_orders)
        _, n, m = base_values.shape
        out = np.zeros((len(orders), n, size, m, size), base_values.dtype)
        for index, row, column, base_index, sign in addends:
            entry = out[index, :, row, :, column]
            accumulate = np.add if sign > 0 else np.subtract
            accumulate(entry, base_values[base_index], out=entry)
        return out.reshape(len(orders), n * size, m * size)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        if adjoint and not self.hermitian:
            return super().multiply_gram(X, Z, V, adjoint)
        if adjoint:
            X, Z = Z, X
        return self.multiply_partials(X, Z, V, [VALUE])[0]

    def multiply_partials(self, X: Array, Z: Array, V: Array, orders: Sequence[Order]) -> Array:
        n, d = X.shape
        size = self._count_components(d)
        column_count = V.shape[1]
        max_order = 2 + max(len(x_axes + z_axes) for x_axes, z_axes in orders)
        can_fuse = max_order <= self.base._get_max_fused_order(d)
        if not can_fuse or column_count > MAX_FUSED_COLUMN_COUNT or n < MIN_FUSED_POINT_COUNT:
            return super().multiply_partials(X, Z, V, orders)
        base_orders, addends = self._expand_orders(orders, d)
        base_V = V.reshape(-1, size * column_count)
        row_blocks = []
        for rows in split_range(n, FUSED_BLOCK_SIZE // (len(base_orders) * size * column_count)):
            products = self.base.multiply_partials(X[rows], Z, base_V, base_orders)
            products = products.reshape(len(base_orders), -1, size, column_count)
            block = np.zeros((len(orders), *products.shape[1:]), products.dtype)
            for index, row, column, base_index, sign in addends:
                block[index, :, row] += sign * products[base_index, :, column]
            row_blocks.append(block)
        return np.concatenate(row_blocks, axis=1).reshape(len(orders), -1, column_count)

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        size = self._count_components(X.shape[1])
        base_orders, addends = self._expand_orders(orders, X.shape[1])
        n = weights.shape[1] // size
        m = weights.shape[2] // size
        weight_blocks = weights.reshape(-1, n, size, m, size)
        base_weights = np.zeros((len(base_orders), n, m), weights.dtype)
        for index, row, column, base_index, sign in addends:
            base_weights[base_index] += sign * weight_blocks[index, :, row, :, column]
        return self.base.pullback(X, Z, base_weights, base_orders)

    def feature_map(self, X: Array) -> FeatureMap | None:
        lifting = self.get_lifting()
        return None if lifting is None else compute_lifted_features(lifting, X)

    @property
    def differentiability(self) -> float:
        return self.base.differentiability - 2

    @property
    def stationary(self) -> bool:
        return self.base.stationary

    @property
    def thread_safe(self) -> bool:
        return self.base.thread_safe


@define_kernel
class CurlFree(Differential):
    """Define the d x d kernel of gradient fields, H_ab = d²k / dx_a dz_b.

    For a stationary k it is minus the Hessian. The derivatives are with respect to the unscaled inputs.

    Parameters
    ----------
    base : Kernel
        The scalar kernel k of the potential, with second derivatives.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `base` is matrix-valued or not twice differentiable.

    Notes
    -----
    One value costs O(d²).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.CurlFree(rk.Gaussian(0.5))([[0.0, 0.0]]).tolist()
    [[4.0, 0.0], [0.0, 4.0]]
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base()

    def _generate_entries(self, dimension: int) -> Iterator[Entry]:
        for a, b in product(range(dimension), repeat=2):
            yield a, b, ((a,), (b,)), 1

    def _convert_jet(self, jet: Array) -> Array:
        return jet[:, 1:, :, 1:]

    def get_lifting(self) -> Lifting:
        return Lifting("gradient", self.base)


@define_kernel
class DivergenceFree(Differential):
    """Define the d x d kernel of divergence-free fields, tr(H) I - H, with H as in `CurlFree`.

    Parameters
    ----------
    base : Kernel
        The scalar kernel of the potential, with second derivatives.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `base` is matrix-valued or not twice differentiable, or when the kernel is evaluated with one input.

    Notes
    -----
    One value costs O(d²).

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> rk.DivergenceFree(rk.Gaussian())(np.zeros((1, 3))).diagonal().tolist()
    [2.0, 2.0, 2.0]
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base()

    def _generate_entries(self, dimension: int) -> Iterator[Entry]:
        # H is transposed, which keeps the divergence zero for a base that is not stationary.
        for a, b in product(range(dimension), repeat=2):
            if a != b:
                yield a, b, ((b,), (a,)), -1
                yield a, a, ((b,), (b,)), 1

    def _convert_jet(self, jet: Array) -> Array:
        hessians = jet[:, 1:, :, 1:]
        blocks = np.negative(hessians.swapaxes(1, 3), order="C")
        axes = np.arange(hessians.shape[1])
        blocks[:, axes, :, axes] += np.einsum("iaja->ij", hessians)
        return blocks

    def get_lifting(self) -> Lifting:
        return Lifting("curl", self.base)

    def check_domain(self, X: Array, name: str) -> None:
        super().check_domain(X, name)
        if X.shape[1] < 2:
            raise ValueError(f"{name} has one input, but a divergence-free field needs at least two")


@define_kernel
class WithGradient(Differential):
    """Define the kernel of a function together with its gradient: each output is followed by its d derivatives.

    Parameters
    ----------
    base : Kernel
        The kernel of the function, scalar or T x T, with second derivatives.

    Raises
    ------
    TypeError
        If `base` is not a kernel.
    ValueError
        If `base` is not twice differentiable.

    Notes
    -----
    The values are matrices of order T (d + 1), and one costs O(T² d²).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.WithGradient(rk.Polynomial(1))([2.0], [3.0]).tolist()
    [[7.0, 2.0], [3.0, 1.0]]
    """

    def _count_components(self, dimension: int) -> int:
        return dimension + 1

    def _generate_entries(self, dimension: int) -> Iterator[Entry]:
        component_axes = [(), *((axis,) for axis in range(dimension))]
        for (a, x_axes), (b, z_axes) in product(enumerate(component_axes), repeat=2):
            yield a, b, (x_axes, z_axes), 1

    def _convert_jet(self, jet: Array) -> Array:
        return jet

    def multiply_partials(self, X: Array, Z: Array, V: Array, orders: Sequence[Order]) -> Array:
        n, d = X.shape
        if d >= MIN_JET_DIMENSION and list(orders) == [VALUE]:
            product = self.base._multiply_jet(X, Z, V.reshape(-1, d + 1, V.shape[1]))
            if product is not None:
                return product.reshape(1, n * (d + 1), V.shape[1])
        return super().multiply_partials(X, Z, V, orders)

    def get_lifting(self) -> Lifting:
        return Lifting("jet", self.base)

    @property
    def is_repeatable(self) -> bool:
        return self.base.is_repeatable
