"""Kernels whose functions are polynomials."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from .._checks import check_count, check_number
from .._core.gram import Profile
from .._resources import split_range
from ..data.conversion import check_entries, copy_readonly
from ..linalg.blas import multiply_matrices
from ..records import Array
from .base import Atom, Kernel, Term, define_kernel
from .compiled import Compiled, evaluate_profile
from .matrices import convert_matrices
from .parameters import (
    broadcast_to_inputs,
    build_per_input_key,
    check_input_count,
    convert_length,
    convert_position,
    convert_vectors,
)
from .spectrum import Mode, Spectrum, build_vector
from .structure import MAX_FEATURE_COUNT, VALUE, Axes, Brownian, FeatureMap, Order, ParameterRanges, StateSpace

MAX_DEGREE = 500
"""Up to this degree, the binomial coefficients and their products with each other are finite in float64."""

MIN_LOW_RANK_POINT_COUNT = 200
"""Up to this number of points or centers, listing the monomials costs more than the tiles."""

MIN_POINTS_PER_MONOMIAL = 40
MAX_LOW_RANK_MONOMIAL_COUNT = 200
"""A product goes through the monomials if there are more points for each of them, and fewer of them, than this."""

MONOMIAL_BLOCK_ROWS = 4096
"""The number of points whose monomials are held at once in such a product."""


def evaluate_monomials(X: Array, exponents: Array) -> Array:
    """Return the (n, r) values x^a for each point x and each row a of the (r, d) `exponents`."""
    values = np.ones((len(X), len(exponents)))
    for column, column_exponents in zip(X.T, exponents.T):
        powers = np.ones((column_exponents.max(initial=0) + 1, len(X)))
        for k in range(1, len(powers)):
            np.multiply(powers[k - 1], column, out=powers[k])
        values *= powers[column_exponents].T
    return values


def _differentiate_dot_kernel(
    compute_shape_tile: Callable[[int], Array], X: Array, Z: Array, shape_order: int, x_axes: Axes, z_axes: Axes
) -> Array:
    """Differentiate h(x·z) by `x_axes` and `z_axes`, where h is the derivative of order `shape_order` of the shape.

    `compute_shape_tile(k)` returns the tile of the k-th derivative of the shape.
    """
    if not x_axes:
        return compute_shape_tile(shape_order + len(z_axes)) * X[:, list(z_axes)].prod(axis=1)[:, None]
    axis = x_axes[0]
    other_x_axes = x_axes[1:]
    value = Z[:, axis] * _differentiate_dot_kernel(compute_shape_tile, X, Z, shape_order + 1, other_x_axes, z_axes)
    if axis in z_axes:
        index = z_axes.index(axis)
        other_z_axes = z_axes[:index] + z_axes[index + 1 :]
        lower = _differentiate_dot_kernel(compute_shape_tile, X, Z, shape_order + 1, other_x_axes, other_z_axes)
        value += z_axes.count(axis) * lower
    return value


def _build_bilinear_form(coefficients: Array, low: float) -> Brownian | None:
    """Return c_0 + c_1 x z expanded about `low`, or None if `coefficients` has a higher power."""
    if coefficients[2:].any():
        return None
    return Brownian(0.0, np.diag([coefficients[0], 0.0]) + coefficients[1] * np.outer([low, 1], [low, 1]))


@define_kernel
class Polynomial(Compiled):
    """Define the polynomial kernel (offset + x·z)^degree.

    Parameters
    ----------
    degree : int
        The degree, from 0 to 500.
    offset : float, default 1.0
        A nonnegative number. With 0, the kernel has only the monomials of exactly this degree.
    max_power : int, optional
        If given, keep only the terms up to (x·z)^max_power.

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    See Also
    --------
    Trend : Monomials about a point, for inputs far from the origin.

    Notes
    -----
    The rank is binomial(d + degree, degree). One value costs O(d), and products take linear time if the rank is small.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Polynomial(2)([1.0], [2.0, 3.0]).tolist()
    [[9.0, 16.0]]
    """

    degree: int
    offset: float = 1.0
    max_power: int | None = field(default=None, kw_only=True)

    differentiability = math.inf

    def __post_init__(self) -> None:
        self._set_fields(degree=check_count(self.degree, "degree", 0, MAX_DEGREE))
        self._set_fields(offset=check_number(self.offset, "offset", ends="[)"))
        if self.max_power is not None:
            max_power = check_count(self.max_power, "max_power", 0)
            self._set_fields(max_power=max_power if max_power < self.degree else None)

    def truncated(self, power: int) -> Polynomial:
        """Return the kernel with only the terms up to (x·z)^power, each with its present weight.

        Parameters
        ----------
        power : int
            The highest power to keep, at least 0.

        Returns
        -------
        Polynomial
            The truncated kernel.

        Raises
        ------
        ValueError
            If `power` is not a nonnegative integer.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Polynomial(3).truncated(1).coefficients.tolist()
        [1.0, 3.0]
        """
        return replace(self, max_power=min(check_count(power, "power", 0), len(self.coefficients) - 1))

    @property
    def coefficients(self) -> Array:
        """The weights of 1, x·z, (x·z)² and so on."""
        max_power = self.degree if self.max_power is None else self.max_power
        return np.array([math.comb(self.degree, k) * self.offset ** (self.degree - k) for k in range(max_power + 1)])

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        if self.max_power is not None:
            coef = np.polynomial.polynomial.polyder(self.coefficients, derivative)
            return Profile("dot", "polynomial", dimension, coef=coef)
        coef = np.array([math.perm(self.degree, derivative)], float)
        power = max(self.degree - derivative, 0)
        return Profile("dot", "polynomial", dimension, coef=coef, factor=self.offset, power=power)

    def _compute_derivatives(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        @cache
        def compute_shape_tile(shape_order: int) -> Array:
            return evaluate_profile(self.profile(X.shape[1], shape_order), X, Z)

        return np.array([_differentiate_dot_kernel(compute_shape_tile, X, Z, 0, *order) for order in orders])

    @property
    def learnable(self) -> ParameterRanges:
        return {"offset": "positive"} if self.offset and self.degree else {}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        if not self.learnable:
            return {}
        lower_degree_values = replace(self, degree=self.degree - 1).partials(X, Z, orders)
        return {"offset": np.asarray(self.degree * (weights.real * lower_degree_values).sum())}

    def spectrum(self, dimension: int) -> tuple[tuple[Mode, float], ...]:
        weights = enumerate(self.coefficients.tolist())
        return tuple((Mode.from_frequency(dimension, power=power), weight) for power, weight in weights if weight)

    def _count_monomials(self, dimension: int) -> int:
        """Return the number of monomials with a positive weight."""
        return sum(mode.rank for mode, _ in self.spectrum(dimension))

    def _list_monomials(self, dimension: int) -> tuple[Array, Array]:
        """Return the (r, d) exponents a and the (r,) positive weights of the terms x^a z^a."""
        exponents = []
        weights = []
        for mode, weight in self.spectrum(dimension):
            for monomial, coefficient in mode.expand_monomials():
                exponents.append(monomial.exponent)
                weights.append(weight * coefficient)
        return np.array(exponents, int).reshape(-1, dimension), np.array(weights)

    def _count_features(self, point: Array) -> int | None:
        monomial_count = self._count_monomials(point.shape[1])
        return monomial_count if monomial_count <= MAX_FEATURE_COUNT else None

    def feature_map(self, X: Array) -> FeatureMap | None:
        if self._count_features(X[:1]) is None:
            return None
        exponents, weights = self._list_monomials(X.shape[1])
        return FeatureMap(evaluate_monomials(X, exponents), np.diag(weights))

    def _is_low_rank(self, point_count: int, dimension: int) -> bool:
        """Test whether a product through the monomials is faster than the tiles, for `point_count` = min(n, m)."""
        if point_count <= MIN_LOW_RANK_POINT_COUNT:
            return False
        rank = self._count_monomials(dimension)
        return rank < MAX_LOW_RANK_MONOMIAL_COUNT and MIN_POINTS_PER_MONOMIAL * rank < point_count

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        if not self._is_low_rank(min(len(X), len(Z)), X.shape[1]):
            return super().multiply_gram(X, Z, V, adjoint)
        if adjoint:
            X, Z = Z, X
        exponents, weights = self._list_monomials(X.shape[1])
        moments = sum(
            multiply_matrices(evaluate_monomials(Z[rows], exponents).T, V[rows])
            for rows in split_range(len(Z), MONOMIAL_BLOCK_ROWS)
        )
        coef = weights[:, None] * moments
        row_blocks = split_range(len(X), MONOMIAL_BLOCK_ROWS)
        return np.concatenate([multiply_matrices(evaluate_monomials(X[rows], exponents), coef) for rows in row_blocks])

    def peak(self, low: Array, high: Array) -> Array:
        return np.maximum(abs(low), abs(high))

    def brownian(self, low: float, high: float) -> Brownian | None:
        return _build_bilinear_form(np.r_[self.coefficients, 0], low)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings.items() if value is not None}


@define_kernel
class Trend(Atom):
    """Define the kernel (u·v)^degree, with u = (x - center) / scale and v = (z - center) / scale.

    Its functions are the homogeneous polynomials of one degree about a point. It serves inputs far from the origin,
    such as dates, at which the monomials of `Polynomial` are nearly linearly dependent.

    Parameters
    ----------
    degree : int, default 1
        The degree, from 1 to 500.
    center : float, date or array-like of shape (d,), default 0.0
        The origin of the monomials. A date is converted to Unix seconds.
    scale : float, duration or array-like of shape (d,), default 1.0
        The unit of each input. A duration is converted to seconds.

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    Notes
    -----
    The cost is that of `Polynomial`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Trend(1, center=2000, scale=10)([2010], [2020, 2030]).tolist()
    [[2.0, 3.0]]
    """

    degree: int = 1
    center: Any = 0.0
    scale: Any = 1.0

    hermitian = True
    thread_safe = True
    differentiability = math.inf

    def __post_init__(self) -> None:
        self._set_fields(degree=check_count(self.degree, "degree", 1, MAX_DEGREE))
        self._set_fields(scale=convert_length(self.scale, "scale"))
        self._set_fields(center=convert_position(self.center, "center"))

    @cached_property
    def _polynomial(self) -> Polynomial:
        """The same kernel as a function of u and v."""
        return Polynomial(self.degree, 0.0)

    def _normalize_points(self, X: Array) -> Array:
        """Return u for each point x."""
        return (X - self.center) / self.scale

    def check_domain(self, X: Array, name: str) -> None:
        check_input_count(vars(self), X, name)

    def tile(self, X: Array, Z: Array) -> Array:
        return self._polynomial.tile(self._normalize_points(X), self._normalize_points(Z))

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        scale = broadcast_to_inputs(self.scale, X.shape[1])
        divisors = np.array([scale[[*x_axes, *z_axes]].prod() for x_axes, z_axes in orders])
        derivatives = self._polynomial.partials(self._normalize_points(X), self._normalize_points(Z), orders)
        return derivatives / divisors[:, None, None]

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        return self._polynomial.multiply_gram(self._normalize_points(X), self._normalize_points(Z), V, adjoint)

    def _count_features(self, point: Array) -> int | None:
        return self._polynomial._count_features(point)

    def feature_map(self, X: Array) -> FeatureMap | None:
        return self._polynomial.feature_map(self._normalize_points(X))

    def spectrum(self, dimension: int) -> Spectrum:
        mode = Mode.from_frequency(dimension, power=self.degree)
        frame = build_vector(self.center, dimension), build_vector(self.scale, dimension)
        identity_frame = build_vector(0.0, dimension), build_vector(1.0, dimension)
        if frame != identity_frame:
            mode = replace(mode, frame=frame)
        return ((mode, 1.0),)

    def peak(self, low: Array, high: Array) -> Array:
        return np.where(abs(low - self.center) > abs(high - self.center), low, high)

    def brownian(self, low: float, high: float) -> Brownian | None:
        if self.degree != 1:
            return None
        line = np.r_[low - self.center, 1] / self.scale
        return Brownian(0.0, np.outer(line, line))

    def definite(self, dimension: int) -> bool:
        return True

    @property
    def key(self) -> Hashable:
        return Trend, self.degree, build_per_input_key(self.center), build_per_input_key(self.scale)


class _RankOne(Atom):
    """The atom x^a z^a for one exponent a."""

    hermitian = True
    thread_safe = True
    differentiability = math.inf

    def _get_exponent(self, dimension: int) -> Array:
        """Return the (d,) exponent a."""
        raise NotImplementedError

    def _compute_feature(self, X: Array, axes: Axes = ()) -> Array:
        """Return the (n, 1) derivative of x^a by `axes`."""
        exponent = self._get_exponent(X.shape[1])
        counts = np.bincount(np.array(axes, int), minlength=X.shape[1])
        coefficient = math.prod(map(math.perm, exponent, counts))
        return coefficient * evaluate_monomials(X, np.maximum(exponent - counts, 0)[None])

    def tile(self, X: Array, Z: Array) -> Array:
        return self._compute_feature(X) * self._compute_feature(Z).T

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        tiles = [self._compute_feature(X, x_axes) * self._compute_feature(Z, z_axes).T for x_axes, z_axes in orders]
        return np.array(tiles)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        if adjoint:
            X, Z = Z, X
        return self._compute_feature(X) * (self._compute_feature(Z) * V).sum(axis=0)

    def spectrum(self, dimension: int) -> Spectrum:
        return ((Mode(build_vector(0.0, dimension), tuple(self._get_exponent(dimension).tolist())), 1.0),)

    def feature_map(self, X: Array) -> FeatureMap:
        return FeatureMap(self._compute_feature(X), np.ones((1, 1)))

    def peak(self, low: Array, high: Array) -> Array:
        return np.where(self._get_exponent(len(low)), np.maximum(abs(low), abs(high)), 0.0)

    def brownian(self, low: float, high: float) -> Brownian | None:
        power = self._get_exponent(1)[0]
        return _build_bilinear_form(np.eye(2)[power], low) if power <= 1 else None

    def definite(self, dimension: int) -> bool:
        return True


@define_kernel
class Constant(_RankOne):
    """Define the kernel 1, whose functions are the constants.

    Notes
    -----
    The kernel has rank 1, so products take linear time.

    Examples
    --------
    >>> import rkspaces as rk
    >>> (3 * rk.Constant())([0.0], [1.0, 2.0]).tolist()
    [[3.0, 3.0]]
    """

    stationary = True
    is_one = True

    def _get_exponent(self, dimension: int) -> Array:
        return np.zeros(dimension, int)

    def state_space(self) -> StateSpace:
        return StateSpace(0, 0.0)


@define_kernel
class Monomial(_RankOne):
    """x^a z^a for the `exponent` a, with one nonnegative integer for each input: the atom of `Monomials`."""

    exponent: tuple[int, ...]

    def _get_exponent(self, dimension: int) -> Array:
        return np.array(self.exponent)

    def check_domain(self, X: Array, name: str) -> None:
        if X.shape[1] != len(self.exponent):
            raise ValueError(f"each exponent has {len(self.exponent)} entries, but {name} has {X.shape[1]} inputs")

    @property
    def key(self) -> Hashable:
        return (Monomial, self.exponent) if any(self.exponent) else Constant().key


@define_kernel
class Monomials(Kernel):
    """Define the sum of x^a z^a B_a over a finite set of exponents a.

    Parameters
    ----------
    exponents : array-like of shape (J,) or (J, d)
        The exponents a, integers from 0 to 500.
    matrices : array-like of shape (J, T, T) or (J,)
        The matrix or the number B_a of each exponent.

    Raises
    ------
    ValueError
        If an exponent is outside its range, or the shapes do not match.

    Notes
    -----
    The kernel has rank at most J T, and products take linear time.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Monomials([0, 2], [1.0, 0.5])([1.0], [2.0]).tolist()
    [[3.0]]
    """

    exponents: Any
    matrices: Any

    def __post_init__(self) -> None:
        exponents = convert_vectors(self.exponents, "exponents")
        invalid_mask = (exponents < 0) | (exponents > MAX_DEGREE) | (exponents % 1 != 0)
        check_entries(invalid_mask, exponents, "exponents", f"each must be an integer from 0 to {MAX_DEGREE}")
        self._set_fields(exponents=copy_readonly(exponents.astype(int)))
        self._set_fields(matrices=convert_matrices(self.matrices, len(exponents)))

    @cached_property
    def summands(self) -> tuple[Term, ...]:
        atoms = [Monomial(tuple(exponent)) for exponent in self.exponents.tolist()]
        return tuple(map(Term.from_values, atoms, self.matrices))
