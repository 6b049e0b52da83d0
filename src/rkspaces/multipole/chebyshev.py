"""Tensor Chebyshev bases, and the identity that turns a series in x - z into a series in x and z."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..records import Array

MAX_BASIS_SIZE = 1000
"""Above this number of coefficients, splitting a pair of boxes is cheaper than translating an expansion."""

MAX_DEGREE = 31


class ShiftTable(NamedTuple):
    """T_g((x - z) / 2) = sum_ab `coefficients`[g, a, b] T_a(x) T_b(z), and two reductions of it over b."""

    coefficients: Array
    absolute_sums: Array
    mean_squares: Array


@cache
def list_degrees(dimension: int) -> Array:
    """Return the (size, d) degrees of the basis by ascending Euclidean norm. Each expansion uses a prefix of them."""
    degrees = np.indices((MAX_DEGREE + 1,) * dimension).reshape(dimension, -1).T
    squared_norms = (degrees**2).sum(axis=1)
    order = np.argsort(squared_norms, kind="stable")
    size = min(MAX_BASIS_SIZE, np.count_nonzero(squared_norms <= MAX_DEGREE**2))
    return np.ascontiguousarray(degrees[order[:size]], np.int32)


@cache
def compute_reflection_signs(dimension: int) -> Array:
    """Return the sign of each basis function under each reflection, whose bit a reverses axis a."""
    return compute_parities(list_degrees(dimension))


def compute_parities(powers: Array) -> Array:
    """Return the (2**d, n) signs under each reflection of the monomials with these (n, d) `powers`."""
    dimension = powers.shape[1]
    is_reversed = np.arange(2**dimension)[:, None] >> np.arange(dimension) & 1
    return 1.0 - 2.0 * (is_reversed @ powers.T % 2)


@cache
def compute_nodes(node_count: int) -> Array:
    """Return the roots of the Chebyshev polynomial of degree `node_count`."""
    return np.cos(np.pi * (np.arange(node_count) + 0.5) / node_count)


@cache
def build_transform(node_count: int) -> Array:
    """Return the (node, degree) matrix that maps values at the nodes to Chebyshev coefficients."""
    quarter_turns = np.outer(2 * np.arange(node_count) + 1, np.arange(node_count)) % (4 * node_count)
    transform = np.cos(np.pi * quarter_turns / (2 * node_count)) * 2 / node_count
    transform[:, 0] /= 2
    return transform


@cache
def build_shift_table(node_count: int) -> ShiftTable:
    """Tabulate the expansion of T_g((x - z) / 2) for the degrees g below `node_count`."""
    identity = np.eye(node_count)
    times_x = (np.eye(node_count, k=1) + np.eye(node_count, k=-1)) / 2
    times_x[1, 0] = 1
    coefficients = np.zeros((node_count,) * 3)
    coefficients[0] = np.outer(identity[0], identity[0])
    for degree in range(1, node_count):  # the three-term recurrence, which is exact in dyadic rationals
        previous = coefficients[degree - 1]
        product = times_x @ previous - previous @ times_x.T
        coefficients[degree] = product / 2 if degree == 1 else product - coefficients[degree - 2]
    weights = np.where(np.arange(node_count), 0.5, 1)
    return ShiftTable(coefficients, abs(coefficients).sum(axis=2), coefficients**2 @ weights * weights)


def contract_axes(tensor: Array, matrix: Array) -> Array:
    """Apply the (old, new) `matrix` along every axis of `tensor` but the first."""
    for _ in range(tensor.ndim - 1):
        batch_count, old_size, *other_sizes = tensor.shape
        product = tensor.reshape(batch_count, old_size, -1).swapaxes(1, 2) @ matrix
        tensor = product.reshape(batch_count, *other_sizes, matrix.shape[1])
    return tensor
