"""Oscillating kernels: single frequencies, their sums, frequency bands and periodic functions."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy.special import ive, spherical_jn

from .._core.gram import Profile
from ..data.conversion import copy_readonly
from ..records import Array
from .base import Atom, Kernel, Term, define_kernel
from .compiled import evaluate_profile
from .matrices import convert_matrices
from .parameters import (
    broadcast_to_inputs,
    build_per_input_key,
    convert_length,
    convert_per_input,
    convert_vectors,
    reduce_gradient,
)
from .spectrum import Comb, Density, Mode, Spectrum, build_vector
from .stationary import Stationary, compute_differences, compute_weighted_sum
from .structure import VALUE, Axes, FeatureMap, Order, ParameterRanges, StateSpace

VELTKAMP_FACTOR = 2.0**27 + 1
"""The multiplier that splits a float64 significand into two halves."""


def _split_significand(values: Array) -> tuple[Array, Array]:
    """Split `values` into a high and a low part of 26 bits each, whose products are exact."""
    scaled = values * VELTKAMP_FACTOR
    high = scaled - (scaled - values)
    return high, values - high


def compute_phases(X: Array, frequency: Any) -> Array:
    """Return exp(i w·x) for each row x. The products are exact, so that points far from the origin lose no digits."""
    w = broadcast_to_inputs(frequency, X.shape[1])
    x_high, x_low = _split_significand(X)
    w_high, w_low = _split_significand(w)
    angles = X * w
    errors = (x_high * w_high - angles) + x_high * w_low + x_low * w_high + x_low * w_low
    return np.exp(1j * angles).prod(axis=1) * np.exp(1j * errors.sum(axis=1))


@define_kernel
class Wave(Atom):
    """exp(i w·(x - z)), the complex atom of `Fourier`."""

    frequency: Any

    hermitian = True
    stationary = True
    thread_safe = True
    differentiability = math.inf

    def __post_init__(self) -> None:
        self._set_fields(frequency=convert_per_input(self.frequency, "frequency", positive=False))

    @cached_property
    def _cosine(self) -> Cosine:
        """The real part."""
        return Cosine(self.frequency)

    def tile(self, X: Array, Z: Array) -> Array:
        if self.real:
            return np.ones((len(X), len(Z)))
        out = np.empty((len(X), len(Z)), complex)
        out.real = self._cosine.tile(X, Z)
        out.imag = evaluate_profile(self._cosine.profile(X.shape[1], 1), X, Z)
        return out

    def _compute_chain_factors(self, order: Order, dimension: int) -> list[complex]:
        """Return the factor that each single derivative in `order` contributes."""
        w = broadcast_to_inputs(self.frequency, dimension)
        x_axes, z_axes = order
        return [1j * w[axis] for axis in x_axes] + [-1j * w[axis] for axis in z_axes]

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        factors = [math.prod(self._compute_chain_factors(order, X.shape[1])) for order in orders]
        values = np.multiply.outer(factors, self.tile(X, Z))
        return values.real if self.real else values

    @property
    def learnable(self) -> ParameterRanges:
        return {"frequency": "real"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        d = X.shape[1]
        tile = self.tile(X, Z)
        gradient = np.zeros(d)
        for weight, (x_axes, z_axes) in zip(weights, orders):
            weighted_tile = weight * tile
            factors = self._compute_chain_factors((x_axes, z_axes), d)
            phase_weights = 1j * math.prod(factors) * weighted_tile
            for axis in range(d):
                gradient[axis] += compute_weighted_sum(phase_weights, compute_differences(X, Z, axis))
            for index, axis in enumerate(x_axes + z_axes):
                factor_derivative = 1j if index < len(x_axes) else -1j
                other_factors = math.prod(factors[:index] + factors[index + 1 :])
                gradient[axis] += (factor_derivative * other_factors * weighted_tile.sum()).real
        return {"frequency": reduce_gradient(self.frequency, gradient)}

    @cached_property
    def real(self) -> bool:
        return not np.any(self.frequency)

    def conjugate(self) -> Atom:
        return Wave(-self.frequency)

    def definite(self, dimension: int) -> bool:
        return True

    def check_domain(self, X: Array, name: str) -> None:
        self._cosine.check_domain(X, name)

    def feature_map(self, X: Array) -> FeatureMap:
        values = np.ones(len(X)) if self.real else compute_phases(X, self.frequency)
        return FeatureMap(values[:, None], np.ones((1, 1)))

    def spectrum(self, dimension: int) -> Spectrum:
        return ((Mode.from_frequency(dimension, self.frequency), 1.0),)

    def state_space(self) -> StateSpace | None:
        if np.size(self.frequency) > 1:
            return None
        return StateSpace(0, 0.0, ((float(np.max(self.frequency)), 1.0),))

    @cached_property
    def key(self) -> Hashable:
        return Wave, build_per_input_key(self.frequency)


@define_kernel
class Cosine(Stationary):
    """Define the kernel cos(w·(x - z)) of one angular frequency w.

    Parameters
    ----------
    frequency : float or array-like of shape (d,)
        The angular frequency, in radians per unit of each input (per second for dates).

    Raises
    ------
    ValueError
        If `frequency` is not finite and real.

    Notes
    -----
    The kernel has rank 2. One value costs O(d).

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> rk.Cosine(np.pi)([0.0], [1.0, 2.0]).round(3).tolist()
    [[-1.0, 1.0]]
    """

    frequency: Any

    def __post_init__(self) -> None:
        self._set_fields(frequency=convert_per_input(self.frequency, "frequency", positive=False))

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        """Build the profile of the cosine, or with `derivative=1` that of the sine."""
        cycles = broadcast_to_inputs(self.frequency, dimension) / (2 * np.pi)
        if derivative:
            return Profile("phase", "sine", dimension, weights=2 * cycles)
        return Profile("phase", "cosine", dimension, weights=cycles)

    def _compute_derivatives(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        return Wave(self.frequency).partials(X, Z, orders).real

    @property
    def learnable(self) -> ParameterRanges:
        return {"frequency": "real"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        return Wave(self.frequency).pullback(X, Z, weights.real, orders)

    def feature_map(self, X: Array) -> FeatureMap:
        return FeatureMap(compute_phases(X, self.frequency)[:, None].view(float), np.eye(2))

    def spectrum(self, dimension: int) -> Spectrum:
        return tuple((Mode.from_frequency(dimension, sign * self.frequency), 0.5) for sign in (1, -1))

    def state_space(self) -> StateSpace | None:
        if np.size(self.frequency) > 1:
            return None
        w = float(np.max(self.frequency))
        return StateSpace(0, 0.0, ((w, 0.5), (-w, 0.5))) if w else StateSpace(0, 0.0)

    @property
    def key(self) -> Hashable:
        return Cosine, frozenset((build_per_input_key(self.frequency), build_per_input_key(-self.frequency)))


@define_kernel
class Fourier(Kernel):
    """Define the sum of exp(i w·(x - z)) B_w over a finite set of angular frequencies w.

    The kernel is real if each term comes with its conjugate: the opposite frequency, with the conjugate matrix.

    Parameters
    ----------
    frequencies : array-like of shape (J,) or (J, d)
        The angular frequencies w.
    matrices : array-like of shape (J, T, T) or (J,)
        The matrix or the number B_w of each frequency.

    Raises
    ------
    ValueError
        If an entry is not finite, or the shapes do not match.

    Notes
    -----
    The kernel has rank at most J T. One value costs O(J (d + T²)).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Fourier([1.0, -1.0], [0.5, 0.5])([0.0], [0.0, 1.0]).round(3).tolist()
    [[1.0, 0.54]]
    """

    frequencies: Any
    matrices: Any

    def __post_init__(self) -> None:
        frequencies = copy_readonly(convert_vectors(self.frequencies, "frequencies"))
        self._set_fields(frequencies=frequencies, matrices=convert_matrices(self.matrices, len(frequencies)))

    @cached_property
    def summands(self) -> tuple[Term, ...]:
        frequencies = self.frequencies if self.frequencies.shape[1] > 1 else self.frequencies[:, 0]
        return tuple(Term.from_values(Wave(frequency), matrix) for frequency, matrix in zip(frequencies, self.matrices))

    def check_points(self, X: Array, name: str = "X") -> None:
        dimension = self.frequencies.shape[1]
        if X.shape[1] != dimension:
            raise ValueError(f"each frequency has {dimension} entries, but {name} has {X.shape[1]} inputs")


def _multiply_factors(factors: list[list[Array]], axes: Axes) -> Array:
    """Return the derivative by `axes` of a tensor product, where `factors[a][k]` is the k-th derivative in input a."""
    return reduce(np.multiply, (derivatives[axes.count(axis)] for axis, derivatives in enumerate(factors)))


def _differentiate_product(first: list[Array], second: list[Array], order: int) -> Array:
    """Return a derivative of a product by the Leibniz rule, from the lists of the derivatives of its factors."""
    return reduce(np.add, (math.comb(order, k) * first[k] * second[order - k] for k in range(order + 1)))


class _TensorProduct(Stationary):
    """A product of one function of the difference in each input."""

    def _compute_factor(self, u: Array, axis: int, dimension: int, max_order: int) -> list[Array]:
        """Compute the function of the input `axis` at the differences `u`, and its derivatives up to `max_order`."""
        raise NotImplementedError

    def _compute_factors(self, X: Array, Z: Array, axes_list: Sequence[Axes]) -> list[list[Array]]:
        """Compute the function of each input, with the derivatives that `axes_list` needs."""
        d = X.shape[1]
        factors = []
        for axis in range(d):
            max_order = max(axes.count(axis) for axes in axes_list)
            factors.append(self._compute_factor(compute_differences(X, Z, axis), axis, d, max_order))
        return factors

    def _compute_lag_derivatives(self, X: Array, Z: Array, axes_list: Sequence[Axes]) -> Sequence[Array]:
        factors = self._compute_factors(X, Z, axes_list)
        return [_multiply_factors(factors, axes) for axes in axes_list]


@define_kernel
class Sinc(_TensorProduct):
    """Define the band-limited kernel: the product over the inputs of sin(band (x - z)) / (x - z).

    Parameters
    ----------
    band : float or array-like of shape (d,)
        The largest angular frequency, in radians per unit of each input (per second for dates).

    Raises
    ------
    ValueError
        If `band` is not positive.

    Notes
    -----
    One value costs O(d).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Sinc(2.0)([0.0], [0.0, 1.0]).round(3).tolist()
    [[2.0, 0.909]]
    """

    band: Any

    def __post_init__(self) -> None:
        self._set_fields(band=convert_per_input(self.band, "band"))

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        return Profile("sinc", "identity", dimension, weights=broadcast_to_inputs(self.band, dimension) / np.pi)

    def _compute_factor(self, u: Array, axis: int, dimension: int, max_order: int) -> list[Array]:
        band = broadcast_to_inputs(self.band, dimension)[axis]
        bessel = [spherical_jn(k, band * abs(u)) * np.sign(u) ** k for k in range(max_order + 1)]
        derivatives = []
        for _ in range(max_order + 1):
            derivatives.append(band * bessel[0])
            # The spherical Bessel functions satisfy (2k + 1) j_k' = k j_(k-1) - (k + 1) j_(k+1).
            bessel = [
                band * (k * bessel[k - 1] - (k + 1) * bessel[k + 1]) / (2 * k + 1) for k in range(len(bessel) - 1)
            ]
        return derivatives

    @property
    def learnable(self) -> ParameterRanges:
        return {"band": "positive"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        weighted_sum = sum(map(compute_weighted_sum, weights, self.partials(X, Z, orders)))
        log_band_gradient = weighted_sum - self._compute_log_scale_gradient(X, Z, weights, orders)
        return {"band": reduce_gradient(self.band, log_band_gradient / self.band)}

    def strictly_definite(self, dimension: int) -> bool:
        return True

    def spectrum(self, dimension: int) -> Spectrum:
        return ((Density.from_band(build_vector(self.band, dimension)), 0.5**dimension),)

    @property
    def key(self) -> Hashable:
        return Sinc, build_per_input_key(self.band)


@define_kernel
class Periodic(_TensorProduct):
    """Define the periodic kernel: the product over the inputs of exp(-2 sin²(pi (x - z) / period) / length_scale²).

    Parameters
    ----------
    period : float, duration or array-like of shape (d,)
        The period, in the units of each input. A duration is converted to seconds.
    length_scale : float or array-like of shape (d,), default 1.0
        The smoothness within one period. It is dimensionless, as in scikit-learn's `ExpSineSquared`.

    Raises
    ------
    ValueError
        If a parameter is not positive.

    Notes
    -----
    One value costs O(d).

    Examples
    --------
    >>> import datetime
    >>> import rkspaces as rk
    >>> rk.Periodic(2.0)([0.0], [1.0, 2.0]).round(3).tolist()
    [[0.135, 1.0]]
    >>> rk.Periodic(datetime.timedelta(days=1))
    Periodic(period=86400, length_scale=1)
    """

    period: Any
    length_scale: Any = 1.0

    def __post_init__(self) -> None:
        self._set_fields(period=convert_length(self.period, "period"))
        self._set_fields(length_scale=convert_per_input(self.length_scale, "length_scale"))

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        period = broadcast_to_inputs(self.period, dimension)
        length_scale = broadcast_to_inputs(self.length_scale, dimension)
        return Profile("chord", "gaussian", dimension, weights=1 / period, coef=4 / length_scale**2)

    def _compute_exponent(self, u: Array, axis: int, dimension: int, max_order: int) -> list[Array]:
        """Compute the logarithm of the function of the input `axis`, and its derivatives up to `max_order`."""
        w = 2 * np.pi / broadcast_to_inputs(self.period, dimension)[axis]
        length_scale = broadcast_to_inputs(self.length_scale, dimension)[axis]
        exponent = -2 * (np.sin(w * u / 2) / length_scale) ** 2
        derivatives = [w**k * np.cos(w * u + k * np.pi / 2) / length_scale**2 for k in range(1, max_order + 1)]
        return [exponent, *derivatives]

    def _compute_factor(self, u: Array, axis: int, dimension: int, max_order: int) -> list[Array]:
        exponent, *exponent_derivatives = self._compute_exponent(u, axis, dimension, max_order)
        derivatives = [np.exp(exponent)]
        for order in range(max_order):
            derivatives.append(_differentiate_product(exponent_derivatives, derivatives, order))
        return derivatives

    @property
    def learnable(self) -> ParameterRanges:
        return {"period": "positive", "length_scale": "positive"}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        d = X.shape[1]
        axes_list = [x_axes + z_axes for x_axes, z_axes in orders]
        factors = self._compute_factors(X, Z, axes_list)
        log_length_gradient = np.zeros(d)
        for axis, factor in enumerate(factors):
            # The exponent is proportional to 1 / length_scale², so d factor / d log length_scale = -2 exponent factor.
            exponent = self._compute_exponent(compute_differences(X, Z, axis), axis, d, len(factor) - 1)
            modified_factors = factors.copy()
            modified_factors[axis] = [_differentiate_product(exponent, factor, k) for k in range(len(factor))]
            for weight, axes, (_, z_axes) in zip(weights, axes_list, orders):
                weighted_sum = compute_weighted_sum(weight, _multiply_factors(modified_factors, axes))
                log_length_gradient[axis] -= 2 * (-1) ** len(z_axes) * weighted_sum
        log_period_gradient = self._compute_log_scale_gradient(X, Z, weights, orders)
        return {
            "period": reduce_gradient(self.period, log_period_gradient / self.period),
            "length_scale": reduce_gradient(self.length_scale, log_length_gradient / self.length_scale),
        }

    def spectrum(self, dimension: int) -> Spectrum:
        def compute_weight(harmonics: Array) -> float:
            return float(ive(abs(harmonics), self.length_scale**-2).prod())

        return ((Comb(self.key, build_vector(2 * np.pi / self.period, dimension), compute_weight), 1.0),)

    @property
    def key(self) -> Hashable:
        return Periodic, build_per_input_key(self.period), build_per_input_key(self.length_scale)
