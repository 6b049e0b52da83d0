"""A test of the kernel contract, for the built-in kernels and for a user's own."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.testing import assert_allclose
from numpy.typing import ArrayLike

from .data.conversion import convert_points
from .kernels.base import Atom, Kernel, check_is_kernel
from .kernels.structure import VALUE, FeatureMap, Order
from .records import Array

__all__ = ["check_kernel"]

VALUE_RTOL = 1e-10
"""The tolerance between two ways to compute the same values, relative to the largest of them."""

TRANSLATION_RTOL = 1e-7
"""The tolerance after a translation, which rounds the points."""

DIFFERENCE_STEP = 1e-6
"""The step of a central difference, relative to the extent of the points."""

DERIVATIVE_RTOL = 1e-5
PULLBACK_RTOL = 1e-4
"""The tolerances against central differences in the inputs and in the parameters."""

MAX_DERIVATIVE_ORDER = 3
"""The highest total order that is tested; `jacobian` of a derivative kernel needs this order of its base."""


def check_kernel(kernel: Kernel, X: ArrayLike | None = None) -> None:
    """Test a kernel against the contract of `Kernel` and `Atom` at sample points.

    It compares every way of evaluating the kernel, tests each property that its atoms declare, and compares the
    derivatives with finite differences. Passing is evidence at those points, not a proof.

    Parameters
    ----------
    kernel : Kernel
        The kernel to test.
    X : array-like of shape (n, d) or (n,), optional
        A few dozen distinct points inside the domain, spaced at about the scale of the kernel. The default is 23
        points of (0, 1) in one input.

    Raises
    ------
    AssertionError
        At the first check that fails, with the name of the atom and of the property.
    TypeError
        If `kernel` is not a `Kernel`.
    ValueError
        If `X` is not finite or lies outside the domain.

    Notes
    -----
    The cost is a few dozen Gram matrices of `X` and one eigenvalue problem for each atom.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces.testing import check_kernel
    >>> check_kernel(rk.Matern(2.5) * rk.Cosine(3.0) + rk.Constant())
    """
    rng = np.random.default_rng(0)
    if X is None:
        # Unsorted and unevenly spaced, so that a kernel cannot pass by relying on either.
        X = rng.permutation(np.linspace(0.1, 0.98, 23) ** 1.3)
    kernel, X = check_is_kernel(kernel).bind_table(X)
    points = convert_points(X)
    kernel = kernel.bind_inputs(points)
    for atom, _ in kernel.summands:
        _check_tile(atom, points)
        _check_declared_properties(atom, points)
        _check_derivatives(atom, points[1::2], points[::2], rng)
        if points.shape[1] == 1:
            _check_univariate_forms(atom, points)
    _check_evaluation(kernel, points, rng)
    rebuilt = kernel.with_parameters(**kernel.parameters)
    _assert_close(rebuilt(points), kernel(points), f"{kernel!r}: with_parameters(**parameters) changes the values")


def _assert_true(condition: object, message: str) -> None:
    """Raise an AssertionError unless `condition` holds, also under `python -O`."""
    if not condition:
        raise AssertionError(message)


def _assert_close(actual: ArrayLike, expected: Array, message: str, rtol: float = VALUE_RTOL) -> None:
    """Compare the shapes, and the values within `rtol` times the largest `expected` entry."""
    _assert_true(np.shape(actual) == expected.shape, f"{message}: shape {np.shape(actual)}, not {expected.shape}")
    scale = abs(expected).max(initial=0) or 1
    assert_allclose(np.asarray(actual), expected, rtol=0, atol=rtol * scale, equal_nan=False, err_msg=message)


def _check_features(kernel: Kernel, features: FeatureMap | None, gram: Array) -> None:
    """Check that the `features`, if there are any, reproduce `gram`."""
    if features is not None:
        _assert_close(
            features.values @ features.weights @ features.values.conj().T, gram, f"{kernel!r}: wrong features"
        )


def _check_tile(atom: Atom, X: Array) -> None:
    """Check the shape and the dtype of a tile, and that each value depends only on its own pair of points."""
    width = atom.width(X.shape[1])
    tile = atom.tile(X, X)
    order = len(X) * width
    _assert_true(tile.shape == (order, order), f"{atom!r}: tile has shape {tile.shape}, not (n width, m width)")
    _assert_true(np.isfinite(tile).all(), f"{atom!r}: tile is not finite")
    _assert_true(atom.real == (tile.dtype.kind != "c"), f"{atom!r}: real is {atom.real}, but the tile is {tile.dtype}")
    _assert_true(width == 1 or not atom.scalar, f"{atom!r}: scalar is true, but the width is {width}")
    submatrix = tile[2 * width :, : 3 * width]
    _assert_close(atom.tile(X[2:], X[:3]), submatrix, f"{atom!r}: a value depends on the other points")


def _check_declared_properties(atom: Atom, X: Array) -> None:
    """Check `hermitian`, `definite`, `stationary`, `conjugate` and `feature_map`."""
    tile = atom.tile(X, X)
    is_definite = atom.definite(X.shape[1])
    if atom.hermitian or is_definite:
        _assert_close(tile.conj().T, tile, f"{atom!r} is not Hermitian")
    if is_definite:
        eigenvalues = np.linalg.eigvalsh(tile)
        message = f"{atom!r} is not positive semi-definite: {eigenvalues[0]:.3g}"
        _assert_true(eigenvalues[0] >= -VALUE_RTOL * eigenvalues[-1], message)
    if atom.stationary:
        # Both sets lie in the convex hull of X, and so inside the domain.
        mean = X.mean(axis=0)
        contracted = mean + (X - mean) / 2
        translated = contracted + (X[0] - mean) / 2
        expected = atom.tile(contracted, contracted)
        _assert_close(atom.tile(translated, translated), expected, f"{atom!r} is not stationary", TRANSLATION_RTOL)
    if (conjugate := atom.conjugate()) is not None:
        _assert_close(conjugate.tile(X, X), tile.conj(), f"{atom!r}: conjugate() is wrong")
    _check_features(atom, atom.feature_map(X), tile)


def _check_univariate_forms(atom: Atom, X: Array) -> None:
    """Check `state_space` and `brownian` at points `X` of one input."""
    tile = atom.tile(X, X)
    low = float(X.min())
    lags = X - X.T
    if (state_space := atom.state_space()) is not None:
        r = state_space.rate * abs(lags)
        profile = (1 + (state_space.order > 0) * r + (state_space.order > 1) * r * r / 3) * np.exp(-r)
        waves = sum(amplitude * np.exp(1j * frequency * lags) for frequency, amplitude in state_space.waves)
        _assert_close(profile * waves, tile, f"{atom!r}: wrong state_space()")
    if (brownian := atom.brownian(low, float(X.max()))) is not None:
        basis = np.hstack([np.ones_like(X), X - low])
        values = brownian.rate * (np.minimum(X, X.T) - low) + basis @ brownian.linear @ basis.T
        _assert_close(values, tile, f"{atom!r}: wrong brownian()")


def _check_derivatives(atom: Atom, X: Array, Z: Array, rng: np.random.Generator) -> None:
    """Check `partials` along a random chain of derivatives of increasing order, and `pullback`."""
    extents = np.ptp(X, axis=0)
    steps = DIFFERENCE_STEP * np.diag(np.where(extents > 0, extents, 1))
    max_order = math.ceil(min(atom.differentiability - 1, MAX_DERIVATIVE_ORDER))
    orders = [VALUE]
    for total_order in range(1, max_order + 1):
        x_axes, z_axes = orders[-1]
        axis = int(rng.integers(X.shape[1]))
        x_derivative = (*x_axes, axis), z_axes
        z_derivative = x_axes, (*z_axes, axis)
        no_step = np.zeros(X.shape[1])
        _check_partial_derivative(atom, X, Z, orders[-1], x_derivative, steps[axis], no_step)
        _check_partial_derivative(atom, X, Z, orders[-1], z_derivative, no_step, steps[axis])
        orders.append(x_derivative if total_order % 2 else z_derivative)
    _check_pullback(atom, X, Z, [VALUE], rng)
    _check_pullback(atom, X, Z, orders[:3], rng)


def _check_partial_derivative(
    atom: Atom, X: Array, Z: Array, lower_order: Order, order: Order, dx: Array, dz: Array
) -> None:
    """Compare the derivative `order` with the central difference of `lower_order` along the step (`dx`, `dz`)."""
    step = (dx + dz).max()
    forward = atom.partials(X + dx, Z + dz, [lower_order])
    backward = atom.partials(X - dx, Z - dz, [lower_order])
    expected = (forward - backward) / (2 * step)
    actual = atom.partials(X, Z, [order])
    # The offset makes the tolerance cover the rounding error of the difference where the derivative is 0.
    offset = abs(forward).max() / step * DIFFERENCE_STEP
    _assert_close(actual + offset, expected + offset, f"{atom!r}: wrong derivative {order}", DERIVATIVE_RTOL)


def _check_pullback(atom: Atom, X: Array, Z: Array, orders: Sequence[Order], rng: np.random.Generator) -> None:
    """Compare `pullback` with the central differences of `Atom.pullback`, for random weights."""
    components = rng.normal(size=(*atom.partials(X, Z, orders).shape, 2))
    weights = components @ np.array([1, 0 if atom.real else 1j])
    actual = atom.pullback(X, Z, weights, orders)
    expected = Atom.pullback(atom, X, Z, weights, orders)
    _assert_true(actual.keys() == expected.keys(), f"{atom!r}: pullback gives {list(actual)}, not {list(expected)}")
    for name, gradient in expected.items():
        _assert_close(actual[name], gradient, f"{atom!r}: wrong gradient with respect to {name}", PULLBACK_RTOL)


def _check_evaluation(kernel: Kernel, X: Array, rng: np.random.Generator) -> None:
    """Compare the Gram matrices, the diagonal, the products and the features with the sum of the tiles."""
    n, d = X.shape
    size = kernel.get_block_size(d)
    blocks = np.zeros((n, size, n, size), complex)
    for term in kernel.summands:
        width = term.atom.width(d)
        tile = term.atom.tile(X, X).reshape(n, width, n, width)
        blocks += np.einsum("st,iajb->isajtb", term.expand_matrix(size, d), tile).reshape(blocks.shape)
    gram = blocks.reshape(n * size, -1)
    Z = X[: n // 2]
    cross_blocks = blocks[:, :, : n // 2]
    coef = rng.normal(size=(len(Z), size))
    values = rng.normal(size=(n, size))
    diagonal = np.einsum("isit->ist", blocks)
    product = np.einsum("isjt,jt->is", cross_blocks, coef)
    adjoint_product = np.einsum("isjt,is->jt", cross_blocks.conj(), values)
    _assert_close(kernel(X), gram, f"{kernel!r}: the Gram matrix differs from its tiles")
    _assert_close(kernel(X, Z), cross_blocks.reshape(n * size, -1), f"{kernel!r}: K(X, Z) differs from its tiles")
    _assert_close(np.tril(kernel.compute_gram(X, lower=True)), np.tril(gram), f"{kernel!r}: wrong lower triangle")
    _assert_close(kernel.diagonal(X).reshape(n, size, size), diagonal, f"{kernel!r}: wrong diagonal")
    _assert_close(kernel.apply_gram(X, Z, coef), product, f"{kernel!r}: wrong product")
    _assert_close(kernel.apply_adjoint(X, Z, values), adjoint_product, f"{kernel!r}: wrong adjoint")
    _check_features(kernel, kernel.features(X), gram)
