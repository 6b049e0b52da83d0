"""Kernels of the Euclidean distance r, taken after each input is divided by its length scale."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from functools import cache, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.special import hyp0f1, j0

from .._checks import check_count, check_number
from .._core.gram import Profile
from .._resources import run_tasks, split_range
from ..records import Array
from .base import Atom, define_kernel
from .compiled import evaluate_profile, multiply_profile, split_row_tasks
from .parameters import broadcast_to_inputs, build_per_input_key, convert_length, reduce_gradient
from .shapes import build_matern_shape, build_wendland_shape
from .spectrum import Density, Shell, Spectrum, build_vector
from .stationary import Stationary, compute_differences
from .structure import VALUE, Axes, Brownian, Envelope, FeatureMap, Order, ParameterRanges, StateSpace
from .waves import Cosine

MAX_FUSED_DIMENSION = 10
"""Up to this many inputs, fused products with all pairs of differences are faster than tiles of second derivatives."""

JET_BLOCK_SIZE = 1 << 17
"""The number of point pairs times inputs in a block of a product with gradients, which then stays in the cache."""

MAX_NU = 1e4
"""The Matern table takes O(nu) steps to build; at this value the kernel is already close to the Gaussian."""

MAX_SMOOTHNESS = 30
MAX_POISSON_DIMENSION = 100
"""The largest `smoothness` of `Wendland` and `dim` of `PoissonRadial`, which bound the orders of their shapes."""

MATERN_CURVATURE_FACTOR = 3.2
"""A Matern profile is a mixture of exp(-u) with u = t r², and max(2u, 4u² - 2u) exp(-3u / 4) is below this value."""


class Radial(Stationary):
    """A shape function of q = `metric_scale` r². A subclass has a `length_scale`: a number, or one for each input."""

    length_scale: Any

    def __post_init__(self) -> None:
        self._set_fields(length_scale=convert_length(self.length_scale, "length_scale"))

    @property
    def metric_scale(self) -> float:
        """The factor in the argument q = metric_scale r² of the shape function."""
        return 1.0

    def _build_shape(self, dimension: int, derivative: int) -> dict[str, Any]:
        """Build the `Profile` arguments of this `derivative` of the shape function with respect to q / 2."""
        raise NotImplementedError

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        shape = self._build_shape(dimension, derivative)
        if np.ndim(self.length_scale):
            weights = 1 / self.length_scale
            return Profile("squared", dimension=dimension, weights=weights, scale=self.metric_scale, **shape)
        return Profile("squared", dimension=dimension, scale=self.metric_scale / self.length_scale**2, **shape)

    def compute_shape_tile(self, X: Array, Z: Array, derivative: int) -> Array:
        """Compute a derivative of the shape function with respect to q / 2, where q = `metric_scale` r².

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        derivative : int
            The order of the derivative. With 0 the result is the `tile`.

        Returns
        -------
        ndarray of shape (n, m)
            The derivative at each pair.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Gaussian().compute_shape_tile(np.zeros((1, 1)), np.zeros((1, 1)), 1).tolist()
        [[-1.0]]
        """
        return evaluate_profile(self.profile(X.shape[1], derivative), X, Z)

    def _evaluate_shape(self, r: Array, dimension: int, derivative: int = 0) -> Array:
        """Evaluate a `derivative` of the shape function at distances `r` that are in units of the length scale."""
        profile = Profile("squared", dimension=1, scale=self.metric_scale, **self._build_shape(dimension, derivative))
        distances = np.asarray(r, float).reshape(-1, 1)
        return evaluate_profile(profile, np.zeros((1, 1)), distances).reshape(np.shape(r))

    def _compute_metric_weights(self, dimension: int) -> Array:
        """Return the second derivative of q / 2 in each input."""
        return self.metric_scale / broadcast_to_inputs(self.length_scale, dimension) ** 2

    def _compute_lag_derivatives(self, X: Array, Z: Array, axes_list: Sequence[Axes]) -> Sequence[Array]:
        metric_weights = self._compute_metric_weights(X.shape[1])

        @cache
        def compute_metric_gradient(axis: int) -> Array:
            return compute_differences(X, Z, axis) * metric_weights[axis]

        @cache
        def differentiate_shape(shape_order: int, axes: Axes) -> Array:
            """Differentiate the shape's derivative of order `shape_order` by `axes`, one input at a time."""
            if not axes:
                return self.compute_shape_tile(X, Z, shape_order)
            axis = axes[0]
            rest = axes[1:]
            value = compute_metric_gradient(axis) * differentiate_shape(shape_order + 1, rest)
            if axis in rest:
                value += rest.count(axis) * metric_weights[axis] * differentiate_shape(shape_order + 1, rest[1:])
            return value

        derivatives = [differentiate_shape(0, axes) for axes in axes_list]
        # The recursive closure is a reference cycle, so its arrays would otherwise wait for the garbage collector.
        differentiate_shape.cache_clear()
        compute_metric_gradient.cache_clear()
        return derivatives

    def _compute_jet_tile(self, X: Array, Z: Array) -> Array:
        n, d = X.shape
        metric_weights = self._compute_metric_weights(d)
        metric_gradients = (X[:, None] - Z) * metric_weights
        first_derivative = self.compute_shape_tile(X, Z, 1)[:, :, None]
        second_derivative = self.compute_shape_tile(X, Z, 2)[:, :, None]
        gradients = first_derivative * metric_gradients
        out = np.empty((n, d + 1, len(Z), d + 1))
        blocks = out.swapaxes(1, 2)
        blocks[:, :, 0, 0] = self.tile(X, Z)
        blocks[:, :, 1:, 0] = gradients
        blocks[:, :, 0, 1:] = -gradients
        scaled_gradients = -second_derivative * metric_gradients
        np.multiply(scaled_gradients[..., None], metric_gradients[:, :, None], out=blocks[:, :, 1:, 1:])
        components = np.arange(1, d + 1)
        blocks[:, :, components, components] -= first_derivative * metric_weights
        return out

    def _multiply_jet(self, X: Array, Z: Array, V: Array) -> Array:
        n, d = X.shape
        column_count = V.shape[2]
        out = np.zeros((n, d + 1, column_count), V.dtype)
        pair_count = max(JET_BLOCK_SIZE // max(d, column_count), 1)
        center_blocks = split_range(len(Z), max(math.isqrt(pair_count), pair_count // max(n, 1)))

        def multiply_rows(rows: slice) -> None:
            for centers in center_blocks:
                out[rows] += self._multiply_jet_block(X[rows], Z[centers], V[centers])

        run_tasks(multiply_rows, split_range(n, math.isqrt(pair_count)))
        return out

    def _multiply_jet_block(self, X: Array, Z: Array, V: Array) -> Array:
        """Multiply by the blocks of `_compute_jet_tile`, each of which is a diagonal matrix plus one of low rank."""
        n, d = X.shape
        metric_weights = self._compute_metric_weights(d)
        metric_gradients = (X[:, None] - Z) * metric_weights
        first_derivative = self.compute_shape_tile(X, Z, 1)
        second_derivative = self.compute_shape_tile(X, Z, 2)
        value_coef = V[:, 0]
        gradient_coef = V[:, 1:]
        projections = (metric_gradients.swapaxes(0, 1) @ gradient_coef).swapaxes(0, 1)
        out = np.empty((n, d + 1, V.shape[2]), V.dtype)
        out[:, 0] = self.tile(X, Z) @ value_coef - (first_derivative[:, None] @ projections)[:, 0]
        factors = first_derivative[:, :, None] * value_coef - second_derivative[:, :, None] * projections
        diagonal_part = np.tensordot(first_derivative, gradient_coef, 1) * metric_weights[:, None]
        out[:, 1:] = metric_gradients.swapaxes(1, 2) @ factors - diagonal_part
        return out

    def _get_max_fused_order(self, dimension: int) -> int:
        return 2 if dimension <= MAX_FUSED_DIMENSION else 1

    def _multiply_shape(self, X: Array, Z: Array, V: Array, derivative: int, degree: int) -> Array:
        """Multiply `V` by a `derivative` of the shape times each monomial of this `degree` in x - z."""
        return multiply_profile(self.profile(X.shape[1], derivative), X, Z, V, degree)

    def multiply_partials(self, X: Array, Z: Array, V: Array, orders: Sequence[Order]) -> Array:
        n, d = X.shape
        axes_list = [tuple(sorted(x_axes + z_axes)) for x_axes, z_axes in orders]
        if not 0 < max(map(len, axes_list)) <= self._get_max_fused_order(d):
            return super().multiply_partials(X, Z, V, orders)
        metric_weights = self._compute_metric_weights(d)
        out = np.empty((len(orders), n, V.shape[1]), V.dtype)

        @cache
        def compute_products(shape_order: int, degree: int) -> dict[Axes, Array]:
            products = self._multiply_shape(X, Z, V, shape_order, degree).reshape(n, -1, V.shape[1])
            return dict(zip(combinations_with_replacement(range(d), degree), products.swapaxes(0, 1)))

        for destination, axes, (_, z_axes) in zip(out, axes_list, orders):
            sign = (-1.0) ** len(z_axes)
            product = compute_products(len(axes), len(axes))[axes]
            np.multiply(product, sign * metric_weights[list(axes)].prod(), out=destination)
            if len(set(axes)) < len(axes):
                destination += sign * metric_weights[axes[0]] * compute_products(1, 0)[()]
        return out

    def _compute_log_scale_gradient(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order]) -> Array:
        if list(orders) != [VALUE]:
            return super()._compute_log_scale_gradient(X, Z, weights, orders)
        X = np.ascontiguousarray(X)
        Z = np.ascontiguousarray(Z)
        d = X.shape[1]
        profile = self.profile(d, 1)
        real_weights = weights[0].real
        if real_weights.strides[1] != real_weights.itemsize:
            real_weights = np.ascontiguousarray(real_weights)

        def compute_row_moments(rows: slice) -> Array:
            moments = np.empty(d)
            profile.compute_moments(X[rows], Z, real_weights[rows], moments)
            return moments

        row_moments = run_tasks(compute_row_moments, split_row_tasks(len(X), len(Z), 2 * d))
        return -np.sum(row_moments, axis=0) * self._compute_metric_weights(d)

    @property
    def learnable(self) -> ParameterRanges:
        return {"length_scale": "positive"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        log_gradient = self._compute_log_scale_gradient(X, Z, weights, orders)
        return {"length_scale": reduce_gradient(self.length_scale, log_gradient / self.length_scale)}

    def strictly_definite(self, dimension: int) -> bool:
        return True

    @property
    def key(self) -> Hashable:
        other_settings = (value for name, value in self.settings.items() if name != "length_scale")
        return type(self), build_per_input_key(self.length_scale), *other_settings


@define_kernel
class Matern(Radial):
    """Define the Matern kernel 2^(1 - nu) s^nu K_nu(s) / Gamma(nu), with s = sqrt(2 nu) r, as in scikit-learn.

    r is the Euclidean distance after each input is divided by its length scale.

    Parameters
    ----------
    nu : float
        The smoothness, in (0, 10000], or infinity for the Gaussian.
    length_scale : float, duration or array-like of shape (d,), default 1.0
        The unit of distance in each input. A duration is converted to seconds.

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    Notes
    -----
    One value costs O(d). Half-integers up to 7.5 have closed forms. Any other `nu` uses a table that is built on first
    use and is as accurate as SciPy's Bessel function. In one input with `nu` of 0.5, 1.5 or 2.5, products and fits take
    linear time after sorting.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Matern(1.5, length_scale=2.0)([0.0], [0.0, 2.0]).round(3).tolist()
    [[1.0, 0.483]]
    """

    nu: float
    length_scale: Any = 1.0

    def __post_init__(self) -> None:
        self._set_fields(nu=math.inf if self.nu == math.inf else check_number(self.nu, "nu", 0, MAX_NU, "(]"))
        super().__post_init__()

    @property
    def metric_scale(self) -> float:
        return 1.0 if self.nu == math.inf else 2 * self.nu

    def _build_shape(self, dimension: int, derivative: int) -> dict[str, Any]:
        if self.nu == math.inf:
            return {"shape": "gaussian", "factor": (-1.0) ** derivative}
        return build_matern_shape(self.nu, derivative)

    @property
    def differentiability(self) -> float:
        return 2 * self.nu

    def envelope(self, dimension: int) -> Envelope:
        def bound_curvature(r: Array) -> Array:
            if self.nu != 0.5:
                return MATERN_CURVATURE_FACTOR * self._evaluate_shape(r / 2, dimension) / r**2
            return np.exp(-r) * np.maximum(1, 1 / r) if dimension > 1 else np.exp(-r)

        scales = broadcast_to_inputs(self.length_scale, dimension)
        return Envelope(scales, partial(self._evaluate_shape, dimension=dimension), bound_curvature)

    def spectrum(self, dimension: int) -> Spectrum:
        is_rough = self.nu < math.inf
        density = Density.with_full_support(self.key, dimension, is_rough, self._compute_log_density)
        return ((replace(density, nu=self.nu if is_rough else None), 1.0),)

    def _compute_log_density(self, frequency: Array) -> float:
        """Return the logarithm of the spectral density at the (d,) `frequency`."""
        scales = broadcast_to_inputs(self.length_scale, len(frequency))
        nu = self.nu
        half_dimension = len(frequency) / 2
        squared_norm = np.sum((scales * frequency) ** 2)
        log_volume = np.log(scales).sum() - half_dimension * math.log(2 * math.pi)
        if nu == math.inf:
            return log_volume - squared_norm / 2
        log_normalization = math.lgamma(nu + half_dimension) - math.lgamma(nu) - half_dimension * math.log(nu)
        return log_volume + log_normalization - (nu + half_dimension) * math.log1p(squared_norm / (2 * nu))

    def state_space(self) -> StateSpace | None:
        if self.nu not in (0.5, 1.5, 2.5) or np.size(self.length_scale) > 1:
            return None
        return StateSpace(int(self.nu), math.sqrt(2 * self.nu) / float(np.max(self.length_scale)))

    @property
    def key(self) -> Hashable:
        return Matern, build_per_input_key(self.length_scale), self.nu


@define_kernel
class Gaussian(Matern):
    """Define the Gaussian kernel exp(-r² / 2), the Matern kernel with infinite nu.

    r is the Euclidean distance after each input is divided by its length scale.

    Parameters
    ----------
    length_scale : float, duration or array-like of shape (d,), default 1.0
        The unit of distance in each input. A duration is converted to seconds.

    Raises
    ------
    ValueError
        If `length_scale` is not positive.

    Notes
    -----
    One value costs O(d).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Gaussian([1.0, 2.0])([[0.0, 0.0]], [[1.0, 2.0]]).round(3).tolist()
    [[0.368]]
    """

    nu: float = field(default=math.inf, init=False)


@define_kernel
class Exponential(Matern):
    """Define the exponential kernel exp(-r), the Matern kernel with nu = 1/2.

    r is the Euclidean distance after each input is divided by its length scale.

    Parameters
    ----------
    length_scale : float, duration or array-like of shape (d,), default 1.0
        The unit of distance in each input. A duration is converted to seconds.

    Raises
    ------
    ValueError
        If `length_scale` is not positive.

    Notes
    -----
    One value costs O(d). In one input, products and fits take linear time after sorting.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> rk.Exponential(np.timedelta64(2, "h"))([0.0], [7200.0]).round(3).tolist()
    [[0.368]]
    """

    nu: float = field(default=0.5, init=False)


@define_kernel
class Wendland(Radial):
    """Define Wendland's compactly supported kernel, which is positive definite in the dimension of the data.

    It is 0 from r = 1 on, where r is the Euclidean distance after each input is divided by its length scale. In one
    input with no smoothness it is max(1 - r, 0).

    Parameters
    ----------
    length_scale : float, duration or array-like of shape (d,), default 1.0
        The radius of the support in each input. A duration is converted to seconds.
    smoothness : int, default 0
        Half the number of continuous derivatives, from 0 to 30.

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    Notes
    -----
    One value costs O(d + smoothness).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Wendland(2.0)([0.0], [1.0, 3.0]).tolist()
    [[0.5, 0.0]]
    """

    length_scale: Any = 1.0
    smoothness: int = 0

    def __post_init__(self) -> None:
        self._set_fields(smoothness=check_count(self.smoothness, "smoothness", 0, MAX_SMOOTHNESS))
        super().__post_init__()

    def _build_shape(self, dimension: int, derivative: int) -> dict[str, Any]:
        return build_wendland_shape(dimension, self.smoothness, derivative)

    @property
    def differentiability(self) -> float:
        return 2 * self.smoothness + 1

    def envelope(self, dimension: int) -> Envelope:
        def bound_curvature(r: Array) -> Array:
            if self.smoothness:
                # The curvature of a positive definite kernel is largest at 0.
                return np.where(r < 1, -self._evaluate_shape(np.zeros(()), dimension, 1), 0)
            power = dimension // 2 + 1
            return np.where(r < 1, power * np.maximum(power - 1, 1 / r), 0)

        scales = broadcast_to_inputs(self.length_scale, dimension)
        profile = partial(self._evaluate_shape, dimension=dimension)
        is_triangular = not self.smoothness and dimension == 1
        return Envelope(scales, profile, None if is_triangular else bound_curvature)

    def spectrum(self, dimension: int) -> Spectrum:
        density = Density.with_full_support(self.key, dimension, rough=True)
        return ((replace(density, nu=self.smoothness + 0.5), 1.0),)

    def brownian(self, low: float, high: float) -> Brownian | None:
        radius = np.max(self.length_scale)
        if self.smoothness or np.size(self.length_scale) > 1 or high - low > radius:
            return None
        return Brownian(2 / radius, np.array([[1, -1 / radius], [-1 / radius, 0]]))


@define_kernel
class PoissonRadial(Radial):
    """Define the mean of the plane waves of unit frequency: Gamma(dim / 2) (2 / r)^(dim / 2 - 1) J_(dim / 2 - 1)(r).

    r is the Euclidean distance after each input is divided by its length scale. With ``dim=1`` the kernel is cos r.

    Parameters
    ----------
    dim : int
        The dimension of the space of the waves, from 1 to 100. The kernel is defined for up to `dim` inputs.
    length_scale : float, duration or array-like of shape (d,), default 1.0
        The wavelength divided by 2 pi in each input. A duration is converted to seconds.

    Raises
    ------
    ValueError
        If a parameter is outside its range, or when the kernel is evaluated with more than `dim` inputs.

    Notes
    -----
    One value costs O(d) plus one call of a SciPy Bessel function.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.PoissonRadial(3)([0.0], [0.0, 1.0]).round(3).tolist()
    [[1.0, 0.841]]
    """

    dim: int
    length_scale: Any = 1.0

    def __post_init__(self) -> None:
        self._set_fields(dim=check_count(self.dim, "dim", 1, MAX_POISSON_DIMENSION))
        super().__post_init__()

    # The compiled loops compute only r², and SciPy the Bessel function, so the fused methods do not apply.
    fill_gram = Atom.fill_gram
    multiply_gram = Atom.multiply_gram
    _get_max_fused_order = Atom._get_max_fused_order
    _compute_log_scale_gradient = Stationary._compute_log_scale_gradient

    def _build_shape(self, dimension: int, derivative: int) -> dict[str, Any]:
        return {"shape": "identity"}

    def compute_shape_tile(self, X: Array, Z: Array, derivative: int) -> Array:
        q = super().compute_shape_tile(X, Z, 0)
        order = self.dim / 2 + derivative
        factor = math.prod(-1 / (self.dim + 2 * k) for k in range(derivative))
        if order == 1:
            return factor * j0(np.sqrt(q))
        if order == 1.5:
            return factor * np.sinc(np.sqrt(q) / np.pi)
        return factor * hyp0f1(order, -q / 4)

    def tile(self, X: Array, Z: Array) -> Array:
        return self.compute_shape_tile(X, Z, 0)

    def strictly_definite(self, dimension: int) -> bool:
        return self.dim > 1

    def feature_map(self, X: Array) -> FeatureMap | None:
        return Cosine(1 / self.length_scale).feature_map(X) if self.dim == 1 else None

    def spectrum(self, dimension: int) -> Spectrum:
        radii = 1 / broadcast_to_inputs(self.length_scale, dimension)
        origin = build_vector(0.0, dimension)
        if self.dim == 1:
            return Cosine(radii).spectrum(1)
        if self.dim == dimension:
            return ((Shell(build_vector(radii, dimension), origin), 1.0),)
        # In fewer inputs than `dim`, the sphere of frequencies projects to a density on a ball.
        if (self.dim, dimension) == (3, 1):
            return ((Density.from_band(build_vector(radii, 1)), 0.5 / radii[0]),)
        inscribed_radii = build_vector(radii / math.sqrt(dimension), dimension)
        return ((Density(self.key, origin, inscribed_radii, build_vector(radii, dimension)), 1.0),)

    def check_domain(self, X: Array, name: str) -> None:
        super().check_domain(X, name)
        if X.shape[1] > self.dim:
            raise ValueError(f"{name} has {X.shape[1]} inputs, but {self!r} is defined for at most {self.dim}")
