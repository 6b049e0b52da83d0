"""The gradient of a Gaussian log-likelihood with respect to the terms of a kernel."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from .._resources import run_tasks, split_range
from ..kernels.base import Kernel, Term
from ..linalg.blas import multiply_matrices
from ..records import Array

STRIP_ENTRY_COUNT = 1 << 17
MIN_STRIP_ROW_COUNT = 16
"""The Gram matrix is differentiated in strips that fit in the CPU cache, of at least this many points."""

MIN_THREADED_STRIP_COUNT = 5
"""With fewer strips, starting threads costs more than it saves."""


class TermGradient(NamedTuple):
    """The gradient for one summand: by each learnable parameter of its `atom`, and by its `matrix`.

    `matrix` has the shape of the summand's matrix B. A Hermitian dB changes the objective by Re sum(matrix * dB).
    """

    atom: dict[str, Array]
    matrix: Array


class KernelGradient(NamedTuple):
    """The gradient for each of `kernel.summands`, and by the (n, T) noise variances, with 0 at missing values."""

    terms: list[TermGradient]
    noise: Array


def _add_term_gradients(first: TermGradient, second: TermGradient) -> TermGradient:
    parameter_gradients = {name: value + second.atom[name] for name, value in first.atom.items()}
    return TermGradient(parameter_gradients, first.matrix + second.matrix)


def sum_term_gradients(contributions: list[list[TermGradient]]) -> list[TermGradient]:
    """Add several `contributions`, each with one gradient for each summand."""
    return [reduce(_add_term_gradients, gradients) for gradients in zip(*contributions)]


def differentiate_weighted_gram(kernel: Kernel, X: Array, lower: Array) -> list[TermGradient]:
    """Return the gradient of trace(W K(X, X)) for a Hermitian W.

    `lower` holds the lower triangle of W with zeros above it, and is overwritten.
    """
    output_count = len(lower) // len(X)
    np.einsum("ii->i", lower)[...] /= 2

    def differentiate_strip(rows: slice) -> list[TermGradient]:
        weights = 2 * lower[rows.start * output_count : rows.stop * output_count, : rows.stop * output_count].conj()
        return [_differentiate_term(term, X[rows], X[: rows.stop], weights) for term in kernel.summands]

    strips = split_range(len(X), max(STRIP_ENTRY_COUNT // (len(lower) * output_count), MIN_STRIP_ROW_COUNT))
    if len(strips) >= MIN_THREADED_STRIP_COUNT and all(atom.thread_safe for atom, _ in kernel.summands):
        return sum_term_gradients(run_tasks(differentiate_strip, strips))
    return sum_term_gradients([differentiate_strip(rows) for rows in strips])


def _differentiate_term(term: Term, X: Array, Z: Array, weights: Array) -> TermGradient:
    """Return the gradient of Re sum(`weights` * G), where G is the Gram matrix of `term` at `X` and `Z`."""
    n, dimension = X.shape
    tile = term.atom.tile(X, Z)
    width = term.atom.width(dimension)
    matrix = term.expand_matrix(len(weights) // n, dimension)
    order = len(matrix)
    blocks = weights.reshape(n, order, width, len(Z), order, width)
    weights_by_entry = blocks.transpose(1, 4, 0, 2, 3, 5).reshape(order**2, -1)
    matrix_gradient = np.einsum("pe,e->p", weights_by_entry, tile.reshape(-1)).reshape(order, order)
    if not term.matrix.ndim:
        matrix_gradient = np.asarray(matrix_gradient.trace())
    if not term.atom.learnable:
        return TermGradient({}, matrix_gradient)
    if order == 1:
        tile_weights = weights_by_entry * matrix
    else:
        tile_weights = multiply_matrices(matrix.reshape(1, -1), weights_by_entry)
    return TermGradient(term.atom.pullback(X, Z, tile_weights.reshape(1, *tile.shape)), matrix_gradient)
