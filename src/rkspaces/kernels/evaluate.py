"""The Gram matrix, the diagonal and the features of a kernel, assembled from those of its terms."""

from functools import partial

import numpy as np

from ..linalg.decompositions import build_block_diagonal
from ..records import Array
from .blocks import fill_by_blocks
from .matrices import expand_matrix
from .protocol import AtomProtocol, Terms
from .structure import FeatureMap


def _compute_tile(terms: Terms, block_size: int, is_real: bool, X: Array, Z: Array) -> Array:
    """Return the (n block_size, m block_size) tile of the sum of the `terms`."""
    n, d = X.shape
    m = len(Z)
    shape = n * block_size, m * block_size
    total: Array | None = None
    scalar_terms = [(atom, matrix) for atom, matrix in terms if atom.scalar and block_size > 1]
    if scalar_terms:
        # All scalar atoms are combined by one small matrix product for each row of the result.
        tiles = np.stack([atom.tile(X, Z) for atom, _ in scalar_terms], axis=-1)
        matrices = np.stack([expand_matrix(matrix, block_size) for _, matrix in scalar_terms], axis=1)
        total = (tiles[:, None] @ matrices).reshape(shape)
    for atom, matrix in terms:
        if block_size == 1 or not atom.scalar:
            width = atom.width(d)
            expanded = expand_matrix(matrix, block_size // width)
            blocks = atom.tile(X, Z).reshape(n, 1, width, m, 1, width) * expanded[:, None, None, :, None]
            total = blocks.reshape(shape) if total is None else total + blocks.reshape(shape)
    assert total is not None
    return total.real if is_real else total


def fill_gram(
    terms: Terms, X: Array, Z: Array | None, out: Array, *, block_size: int, is_real: bool, lower: bool, hermitian: bool
) -> None:
    """Write the Gram matrix of the sum of the nonempty `terms` to `out`."""
    atom, matrix = terms[0]
    if len(terms) == 1 and matrix.size == 1 and atom.width(X.shape[1]) == block_size:
        _fill_scaled_atom(atom, matrix.item(), X, Z, out, lower)
        return
    compute_tile = partial(_compute_tile, terms, block_size, is_real)
    thread_safe = all(atom.thread_safe for atom, _ in terms)
    fill_by_blocks(compute_tile, X, Z, out, lower=lower, hermitian=hermitian, thread_safe=thread_safe)


def _fill_scaled_atom(
    atom: AtomProtocol, amplitude: complex, X: Array, Z: Array | None, out: Array, lower: bool
) -> None:
    """Write `amplitude` times the Gram matrix of `atom` to `out`."""
    is_real = out.dtype.kind != "c"
    if atom.real and is_real:
        amplitude = amplitude.real
    if amplitude == 1 and atom.real == is_real:
        atom.fill_gram(X, Z, out, lower)
        return

    def compute_tile(points: Array, centers: Array) -> Array:
        return amplitude * atom.tile(points, centers)

    hermitian = atom.hermitian and not amplitude.imag
    fill_by_blocks(compute_tile, X, Z, out, lower=lower, hermitian=hermitian, thread_safe=atom.thread_safe)


def compute_diagonal(terms: Terms, X: Array, block_size: int, is_real: bool) -> Array:
    """Return the (n, block_size, block_size) values K(x, x) of the sum of the `terms`."""
    n, d = X.shape
    total = np.zeros((n, block_size, block_size), float if is_real else complex)
    if not n:
        return total
    for atom, matrix in terms:
        expanded = expand_matrix(matrix, block_size // atom.width(d))
        blocks = atom.compute_diagonal_blocks(X)[:, None, :, None, :] * expanded[:, None, :, None]
        total += (blocks.real if is_real else blocks).reshape(total.shape)
    return total


def compute_features(terms: Terms, X: Array, block_size: int, is_real: bool) -> FeatureMap | None:
    """Return the features of the sum of the `terms` at `X`, or None unless each atom has a feature map."""
    n, d = X.shape
    values: list[Array] = [np.zeros((n * block_size, 0))]
    weights: list[Array] = [np.zeros((0, 0))]
    for atom, matrix in terms:
        features = atom.feature_map(X)
        if features is None:
            return None
        width = atom.width(d)
        expanded = expand_matrix(matrix, block_size // width)
        rank = len(features.weights)
        copies = features.values.reshape(n, 1, width, 1, rank) * np.eye(len(expanded))[:, None, :, None]
        values.append(copies.reshape(n * block_size, len(expanded) * rank))
        weights.append(np.kron(expanded, features.weights))
    F = np.hstack(values)
    W = build_block_diagonal(*weights)
    if is_real and "c" in (F.dtype.kind, W.dtype.kind):
        # These real features give the real part of F W F*.
        return FeatureMap(np.hstack([F.real, F.imag]), np.block([[W.real, W.imag], [-W.imag, W.real]]))
    return FeatureMap(F, W)
