"""Products with a semiseparable kernel of one input in O(n + m), by a forward and a backward sweep."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._core.series.sweeps import add_one_sided_product
from ..linalg.blas import multiply_matrices
from ..records import Array
from .protocol import AtomProtocol
from .structure import Brownian, StateSpace

PROFILE_POLYNOMIALS = ((1.0,), (1.0, 1.0), (1.0, 1.0, 1 / 3))
"""The polynomial that multiplies exp(-r) in the Matern profile of each order."""

DERIVATIVE_POLYNOMIALS = ((-1.0,), (0.0, -1.0), (0.0, -1 / 3, -1 / 3))
"""The polynomial that multiplies exp(-r) in the derivative of that profile."""

SORTED_POINT_COST = 25
UNSORTED_POINT_COST = 75
"""The cost of one point of a sweep, in tile entries, without and with sorting."""

OVERHEAD_POINT_COUNT = 200
"""The fixed cost of a sweep, in points."""

type SortedProduct = Callable[[Array, Array, Array], Array]
"""A function that maps ascending (n,) points, ascending (m,) centers and (m, k) coefficients to (n, k) values."""


def _is_sorted(x: Array) -> bool:
    """Test whether `x` is nondecreasing."""
    return bool((x[1:] >= x[:-1]).all())


def compute_sort_order(x: Array, stable: bool = False) -> Array | None:
    """Return the permutation that sorts `x`, or None if `x` is sorted. With `stable`, ties keep their order."""
    if _is_sorted(x):
        return None
    order = np.argsort(x)
    if stable and not np.diff(x[order]).all():
        return np.argsort(x, kind="stable")
    return order


def permute_rows(values: Array, order: Array | None) -> Array:
    """Return the rows of `values` in this `order`; None stands for the identity."""
    return values if order is None else values.take(order, axis=0)


def unpermute_rows(values: Array, order: Array | None) -> Array:
    """Invert `permute_rows`."""
    if order is None:
        return values
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return values.take(inverse, axis=0)


def find_semiseparable_form(atom: AtomProtocol, low: float, high: float) -> StateSpace | Brownian | None:
    """Return the structure that makes `atom` semiseparable on [low, high], or None if it declares none."""
    if not atom.scalar:
        return None
    form = atom.state_space()
    if form is not None and form.order < len(PROFILE_POLYNOMIALS):
        return form
    return atom.brownian(low, high)


def is_sweep_cheaper(X: Array, Z: Array) -> bool:
    """Test whether the points have one input and a sweep over them costs less than their tiles."""
    entries_per_point = len(X) * len(Z) / (len(X) + len(Z) + OVERHEAD_POINT_COUNT)
    if X.shape[1] != 1 or entries_per_point <= SORTED_POINT_COST:
        return False
    return entries_per_point > UNSORTED_POINT_COST or _is_sorted(max(X, Z, key=len)[:, 0])


def multiply_step(X: Array, Z: Array, V: Array, reverse: bool) -> Array:
    """Return the sum of the rows of `V` with z <= x, or with `reverse` z >= x, for each point x."""
    return _multiply_at_unsorted_points(partial(_sum_one_side, side=-1 if reverse else 1, include_ties=True), X, Z, V)


def multiply_brownian(form: Brownian, low: float, X: Array, Z: Array, V: Array) -> Array:
    """Return k(X, Z) @ V for the kernel k that `form` describes on an interval that starts at `low`."""
    return _multiply_at_unsorted_points(partial(_sweep_brownian, form, low), X, Z, V)


def multiply_state_space(form: StateSpace, X: Array, Z: Array, V: Array, is_real: bool) -> Array:
    """Return k(X, Z) @ V for the kernel k that `form` describes."""
    return _multiply_at_unsorted_points(partial(_sweep_waves, form), X, Z, V, is_real)


def multiply_state_space_derivative(form: StateSpace, X: Array, Z: Array, V: Array, is_real: bool) -> Array:
    """Return the derivative of `multiply_state_space` with respect to x."""
    return _multiply_at_unsorted_points(partial(_sweep_wave_derivatives, form), X, Z, V, is_real)


def _multiply_at_unsorted_points(
    multiply_sorted: SortedProduct, X: Array, Z: Array, V: Array, is_real: bool = True
) -> Array:
    """Sort the points for `multiply_sorted`, which gets real columns if the kernel `is_real`, else complex ones."""
    x = X[:, 0]
    z = Z[:, 0]
    x_order = compute_sort_order(x)
    z_order = x_order if X is Z else compute_sort_order(z)
    sorted_V = np.ascontiguousarray(permute_rows(V, z_order), None if is_real else complex)
    columns = sorted_V.view(float) if is_real else sorted_V
    values = multiply_sorted(permute_rows(x, x_order), permute_rows(z, z_order), columns)
    return unpermute_rows(values, x_order).view(sorted_V.dtype)


def _sum_one_side(x: Array, z: Array, V: Array, side: int, include_ties: bool) -> Array:
    """Return the sum of the rows of `V` whose centers lie before (`side=1`) or after (`side=-1`) each point."""
    out = np.zeros((len(x), V.shape[1]))
    add_one_sided_product(x, z, V[:, None], out[:, None], (1.0,), 0, 0, side, include_ties)
    return out


def _sweep_brownian(form: Brownian, low: float, x: Array, z: Array, V: Array) -> Array:
    """Multiply by a Brownian motion plus a bilinear part, at sorted points."""
    u = (x - low)[:, None]
    v = (z - low)[:, None]
    moments = multiply_matrices(np.hstack([np.ones_like(v), v]).T, V)
    values = multiply_matrices(np.hstack([np.ones_like(u), u]), form.linear @ moments)
    if form.rate:
        from_earlier = _sum_one_side(x, z, v * V, 1, include_ties=True)
        from_later = u * _sum_one_side(x, z, V, -1, include_ties=False)
        values += form.rate * (from_earlier + from_later)
    return values


def _sweep_waves(form: StateSpace, x: Array, z: Array, V: Array, differentiate_profile: bool = False) -> Array:
    """Multiply by a sum of damped waves, at sorted points. A real `V` implies a real kernel.

    With `differentiate_profile`, the Matern profile is replaced by its derivative with respect to x.
    """
    is_real = V.dtype.kind != "c"
    has_oscillation = any(frequency for frequency, _ in form.waves)
    components = V[:, None] if is_real and not has_oscillation else np.stack([V.real, V.imag], axis=1)
    profile = (DERIVATIVE_POLYNOMIALS if differentiate_profile else PROFILE_POLYNOMIALS)[form.order]
    out = np.zeros((len(x), *components.shape[1:]))
    for frequency, amplitude in form.waves:
        # In a real kernel, each positive frequency also stands for its conjugate.
        if is_real and frequency < 0:
            continue
        multiplicity = 2 if is_real and frequency else 1
        for side in (1, -1):
            chain_factor = side * form.rate if differentiate_profile else 1
            polynomial = [amplitude * multiplicity * chain_factor * coefficient for coefficient in profile]
            add_one_sided_product(x, z, components, out, polynomial, form.rate, side * frequency, side, side > 0)
    return np.ascontiguousarray(out[:, 0]) if is_real else out[:, 0] + 1j * out[:, 1]


def _sweep_wave_derivatives(form: StateSpace, x: Array, z: Array, V: Array) -> Array:
    """Multiply by the derivative of a sum of damped waves with respect to x, by the product rule."""
    values = _sweep_waves(form, x, z, V, differentiate_profile=True)
    scaled_waves = tuple((frequency, frequency * amplitude) for frequency, amplitude in form.waves if frequency)
    if scaled_waves:
        phase_term = 1j * _sweep_waves(form._replace(waves=scaled_waves), x, z, V.astype(complex))
        values += phase_term if V.dtype.kind == "c" else phase_term.real
    return values
