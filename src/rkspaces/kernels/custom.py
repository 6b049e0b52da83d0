"""Kernels that are defined by a user's function."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ..data.conversion import convert_finite, copy_readonly
from ..data.labels import check_square_labels
from ..linalg.blas import multiply_matrices
from ..records import Array
from .base import Atom, define_kernel
from .matrices import ONE, convert_matrix, expand_matrix, is_hermitian, is_semidefinite
from .structure import FeatureMap


def check_callable(function: Any, name: str) -> Any:
    """Return the argument `function`, and raise a TypeError that calls it `name` if it is not callable."""
    if not callable(function):
        raise TypeError(f"{name} is {function!r}, but must be a function")
    return function


class _Binding(NamedTuple):
    """The order of the blocks that a user's function returns, and whether its results are real."""

    width: int
    is_real: bool


class _UserAtom(Atom):
    """An atom that counts as real and scalar until `Kernel.bind_inputs` returns a copy with another binding."""

    _binding = _Binding(width=1, is_real=True)

    def _detect_binding(self, point: Array) -> _Binding:
        """Call the user's function at the (1, d) `point`, and describe its result."""
        raise NotImplementedError

    def _bind_functions(self, point: Array) -> Self:
        return self._replace_binding(self._detect_binding(point))

    def _replace_binding(self, binding: _Binding) -> Self:
        """Return an equal atom with this `binding`."""
        if binding == self._binding:
            return self
        bound = copy.copy(self)
        bound._set_fields(_binding=binding)
        return bound

    def with_parameters(self, **values: Any) -> Atom:
        atom = super().with_parameters(**values)
        assert isinstance(atom, _UserAtom)
        return atom._replace_binding(self._binding)

    def width(self, dimension: int) -> int:
        return self._binding.width

    @property
    def scalar(self) -> bool:
        return self._binding.width == 1

    @property
    def real(self) -> bool:
        return self._binding.is_real

    def _cast_result(self, values: Array, name: str) -> Array:
        """Return the `values` of the function `name` in the dtype of the atom."""
        if self._binding.is_real and values.dtype.kind == "c":
            raise ValueError(f"{name} returned real values and then complex ones, but must always return one dtype")
        return values if self.real else values.astype(complex)


@define_kernel
class Custom(_UserAtom):
    """Define a kernel by a function that returns its Gram matrix.

    The kernel may be complex, indefinite or not symmetric.

    Parameters
    ----------
    function : callable
        A function of (n, d) points X and (m, d) centers Z that returns an (n, m) array, or an (n T, m T) array in
        which row i T + t belongs to output t at point i.

    Raises
    ------
    TypeError
        If `function` is not callable.
    ValueError
        When the kernel is evaluated, if the result is not finite or has the wrong shape.

    Notes
    -----
    The function is called on blocks of the points, from one thread. T and the dtype are read from its result at one
    point: see `Kernel.bind_inputs`. A model with this kernel cannot be saved.

    Examples
    --------
    >>> import rkspaces as rk
    >>> cauchy = rk.Custom(lambda X, Z: 1 / (1 + ((X[:, None] - Z) ** 2).sum(axis=2)))
    >>> cauchy([0.0], [0.0, 1.0]).tolist()
    [[1.0, 0.5]]
    """

    function: Callable[[Array, Array], Any]

    def __post_init__(self) -> None:
        check_callable(self.function, "function")

    def _call_function(self, X: Array, Z: Array) -> Array:
        """Return the finite result of `function` on read-only copies of the points."""
        return convert_finite(self.function(copy_readonly(X), copy_readonly(Z)), "the kernel function's result")

    def _detect_binding(self, point: Array) -> _Binding:
        value = self._call_function(point, point)
        if value.ndim != 2 or value.shape[0] != value.shape[1] or not value.size:
            raise ValueError(f"the kernel function gave shape {value.shape} for one point, but must give (T, T)")
        return _Binding(len(value), value.dtype.kind != "c")

    def tile(self, X: Array, Z: Array) -> Array:
        values = self._call_function(X, Z)
        expected_shape = len(X) * self._binding.width, len(Z) * self._binding.width
        if values.shape != expected_shape:
            raise ValueError(f"the kernel function gave shape {values.shape}, but must give {expected_shape}")
        return self._cast_result(values, "the kernel function").copy()


@define_kernel
class Features(_UserAtom):
    """Define the kernel phi(x) W phi(z)* of a feature map.

    Parameters
    ----------
    phi : callable
        A function of (n, d) points that returns their real or complex features: (n, r), or (n, T, r) for a
        matrix-valued kernel.
    weights : array-like of shape (r, r) or (r,), optional
        The matrix W, or its diagonal. The default is the identity.

    Raises
    ------
    TypeError
        If `phi` is not callable.
    ValueError
        If `weights` is not finite and square. When the kernel is evaluated, if the features are not finite or have
        the wrong shape.

    Notes
    -----
    The kernel has rank at most r, and a product costs O((n + m) T r + r²). T and the dtype are read from the features
    of one point: see `Kernel.bind_inputs`. A model with this kernel cannot be saved.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> quadratic = rk.Features(lambda X: np.c_[X, X**2], weights=[1.0, 0.5])
    >>> quadratic([1.0], [2.0]).tolist()
    [[4.0]]
    """

    phi: Callable[[Array], Any]
    weights: Any = None

    def __post_init__(self) -> None:
        check_callable(self.phi, "phi")
        if self.weights is not None:
            check_square_labels(self.weights, "weights")
            weights = convert_finite(self.weights, "weights", allow_times=False)
            self._set_fields(weights=convert_matrix(np.diag(weights) if weights.ndim == 1 else weights, "weights"))

    def _call_function(self, X: Array) -> Array:
        """Return the finite result of `phi` as (n, T, r)."""
        values = convert_finite(self.phi(copy_readonly(X)), "phi(X)")
        if values.ndim not in (1, 2, 3) or len(values) != len(X):
            raise ValueError(f"phi(X) has shape {values.shape}, but must be ({len(X)}, r) or ({len(X)}, T, r)")
        missing_axes = (1,) * (3 - values.ndim)
        values = values.reshape(len(X), *missing_axes, *values.shape[1:])
        if np.ndim(self.weights) and len(self.weights) != values.shape[2]:
            raise ValueError(f"phi gives {values.shape[2]} features, but weights is for {len(self.weights)}")
        return values

    def _detect_binding(self, point: Array) -> _Binding:
        values = self._call_function(point)
        return _Binding(values.shape[1], values.dtype.kind != "c")

    @property
    def real(self) -> bool:
        return self._binding.is_real and not np.iscomplexobj(self.weights)

    @property
    def feature_function(self) -> Callable[[Array], Any]:
        return self.phi

    def feature_map(self, X: Array) -> FeatureMap:
        values = self._cast_result(self._call_function(X), "phi")
        _, width, rank = values.shape
        if width != self._binding.width:
            raise ValueError(f"phi(X) has shape {values.shape}, but must be ({len(X)}, {self._binding.width}, r)")
        weights = ONE if self.weights is None else self.weights
        return FeatureMap(values.reshape(-1, rank), expand_matrix(weights, rank))

    def tile(self, X: Array, Z: Array) -> Array:
        values, weights = self.feature_map(X)
        return values @ weights @ self.feature_map(Z).values.T.conj()

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        left, weights = self.feature_map(X)
        right = self.feature_map(Z).values
        if adjoint:
            left, right = right, left
            weights = weights.T.conj()
        return multiply_matrices(left, weights @ multiply_matrices(right.T.conj(), V))

    @property
    def hermitian(self) -> bool:
        return self.weights is None or is_hermitian(self.weights)

    def definite(self, dimension: int) -> bool:
        return self.weights is None or (self.hermitian and is_semidefinite(self.weights))
