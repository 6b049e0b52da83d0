"""The product of a kernel with coefficients, without its Gram matrix.

Every such product in the library is `Kernel.apply_gram`, `apply_adjoint` or `compute_jacobian`, and these call this
module. It applies each term's matrix to the coefficients, and `multiply_atom` then selects the algorithm for the atom.
A new algorithm is one more branch there.
"""

import numpy as np

from ..linalg.blas import multiply_matrices
from ..records import Array
from . import sweeps
from .protocol import AtomProtocol, Terms
from .structure import Brownian, StateSpace


def multiply_atom(atom: AtomProtocol, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
    """Return `atom.tile(X, Z) @ V`, or with `adjoint` `atom.tile(X, Z)* @ V`, by the cheapest applicable algorithm."""
    if sweeps.is_sweep_cheaper(X, Z):
        targets, sources = (Z, X) if adjoint else (X, Z)
        if atom.is_step:
            return sweeps.multiply_step(targets, sources, V, adjoint)
        low, high = _compute_range(X, Z)
        match sweeps.find_semiseparable_form(atom, low, high):
            case StateSpace() as form:
                return sweeps.multiply_state_space(form, targets, sources, V, atom.real)
            case Brownian() as form:
                return sweeps.multiply_brownian(form, low, targets, sources, V)
    return atom.multiply_gram(X, Z, V, adjoint)


def multiply_atom_gradient(atom: AtomProtocol, X: Array, Z: Array, V: Array) -> Array:
    """Return the derivatives of `atom.tile(X, Z) @ V` with respect to x, stacked along a first axis of length d."""
    if sweeps.is_sweep_cheaper(X, Z):
        form = sweeps.find_semiseparable_form(atom, *_compute_range(X, Z))
        if isinstance(form, StateSpace):
            return sweeps.multiply_state_space_derivative(form, X, Z, V, atom.real)[None]
    return atom.multiply_gradient(X, Z, V)


def _compute_range(X: Array, Z: Array) -> tuple[float, float]:
    """Return the smallest and the largest entry of `X` and `Z`."""
    return min(X.min(), Z.min()), max(X.max(), Z.max())


def pack_coefficients(coef: Array, matrix: Array, width: int) -> Array:
    """Apply a term's `matrix` to the (m, T, k) `coef`, and return them as (m width, T k / width)."""
    m, output_count, batch_size = coef.shape
    if not matrix.ndim:
        mixed = coef if matrix == 1 else coef * matrix
    elif width * batch_size == 1:
        mixed = multiply_matrices(coef[:, :, 0], matrix.T)
    else:
        mixed = matrix @ coef.reshape(m, len(matrix), width * batch_size)
    by_component = mixed.reshape(m, output_count // width, width, batch_size).swapaxes(1, 2)
    return np.ascontiguousarray(by_component).reshape(m * width, -1)


def _unpack_values(values: Array, n: int, output_count: int, width: int) -> Array:
    """Invert the layout of `pack_coefficients`, from (..., n width, T k / width) to (..., n, T, k)."""
    stack_shape = values.shape[:-2]
    by_component = values.reshape(*stack_shape, n, width, output_count // width, -1)
    return by_component.swapaxes(-2, -3).reshape(*stack_shape, n, output_count, -1)


def _sum_products(products: list[Array], is_real: bool) -> Array:
    """Add the `products` of the terms, and drop the imaginary part if the result `is_real`."""
    total = sum(products[1:], products[0])
    return np.ascontiguousarray(total.real if is_real else total)


def multiply_terms(terms: Terms, X: Array, Z: Array, coef: Array, *, is_real: bool, adjoint: bool) -> Array:
    """Return K(X, Z) or its `adjoint` times `coef`, where K is the sum of the `terms` and may be known to be real."""
    X = np.ascontiguousarray(X)
    Z = np.ascontiguousarray(Z)
    has_real_result = is_real and coef.dtype.kind != "c"
    row_count = len(Z if adjoint else X)
    shape = (row_count, *coef.shape[1:])
    if not (row_count and coef.size and terms):
        return np.zeros(shape, float if has_real_result else complex)
    batch = coef.reshape(*coef.shape[:2], -1)
    products = []
    for atom, matrix in terms:
        width = atom.width(X.shape[1])
        V = pack_coefficients(batch, matrix.T.conj() if adjoint else matrix, width)
        values = multiply_atom(atom, X, Z, V, adjoint)
        products.append(_unpack_values(values, row_count, coef.shape[1], width))
    return _sum_products(products, has_real_result).reshape(shape)


def multiply_term_gradients(terms: Terms, X: Array, Z: Array, coef: Array, *, is_real: bool) -> Array:
    """Return the (n, T, d) derivative of `multiply_terms` with respect to x, for (m, T) `coef`."""
    for atom, _ in terms:
        if atom.differentiability <= 1:
            raise ValueError(f"{atom!r} has no known derivative at its centers; use a smoother kernel")
    X = np.ascontiguousarray(X)
    Z = np.ascontiguousarray(Z)
    has_real_result = is_real and coef.dtype.kind != "c"
    n, d = X.shape
    output_count = coef.shape[1]
    if not (n and coef.size and terms):
        return np.zeros((n, output_count, d), float if has_real_result else complex)
    products = []
    for atom, matrix in terms:
        width = atom.width(d)
        V = pack_coefficients(coef[:, :, None], matrix, width)
        gradients = _unpack_values(multiply_atom_gradient(atom, X, Z, V), n, output_count, width)
        products.append(np.moveaxis(gradients[..., 0], 0, -1))
    return _sum_products(products, has_real_result)
