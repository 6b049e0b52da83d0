"""Independent groups of outputs, and the rescaling of targets whose squares would underflow or overflow.

A ridge fit is linear in the targets of each group that the kernel does not couple with other outputs. Each group can
therefore be divided by its own power of two without changing any digit of the result.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from ...kernels.base import Kernel
from ...records import Array

MAX_UNSCALED_MAGNITUDE = 1e60
"""Targets between the reciprocal of this value and this value are not rescaled: all their products are in range."""
MAX_SCALE_EXPONENT = 960
"""The binary exponent of a scale is bounded so that its reciprocal, times a weight ratio, is finite."""


def label_components(matrix: Array) -> Array:
    """Return labels from 0 of the independent diagonal blocks of a Hermitian `matrix`."""
    entry_count = np.count_nonzero(matrix)
    if entry_count == matrix.size:
        return np.zeros(len(matrix), np.intp)
    if entry_count == np.count_nonzero(matrix.diagonal()):
        return np.arange(len(matrix))
    return connected_components(matrix != 0, directed=False)[1]


def label_coupled_outputs(kernel: Kernel, output_count: int, dimension: int) -> Array:
    """Return (T,) labels from 0 that are equal for the outputs that `kernel` couples."""
    if kernel.is_scalar:
        return np.arange(output_count)
    adjacency = np.eye(output_count, dtype=bool)
    for atom, matrix in kernel.terms:
        width = atom.width(dimension)
        block_mask = matrix != 0 if matrix.ndim else np.eye(output_count // width, dtype=bool)
        adjacency |= np.kron(block_mask, np.ones((width, width), bool))
    return label_components(adjacency)


def is_in_range(magnitude: float) -> bool:
    """Test whether a nonzero value of this `magnitude` needs no rescaling."""
    return 1 / MAX_UNSCALED_MAGNITUDE < magnitude < MAX_UNSCALED_MAGNITUDE


def compute_group_maxima(magnitudes: Array, labels: Array) -> Array:
    """Return, for each output, the largest of the `magnitudes` among the outputs with its label."""
    maxima = np.zeros(labels.max() + 1)
    np.maximum.at(maxima, labels, magnitudes)
    return maxima[labels]


def compute_target_scales(magnitudes: Array, labels: Array) -> Array:
    """Return a power of two for each output, from the largest of the `magnitudes` among outputs with its label.

    The scale is 1 for a group that is zero or within the range of `MAX_UNSCALED_MAGNITUDE`.
    """
    if all(map(is_in_range, magnitudes.tolist())):
        return np.ones(len(labels))
    group_magnitudes = compute_group_maxima(magnitudes, labels)
    is_extreme = (group_magnitudes < 1 / MAX_UNSCALED_MAGNITUDE) | (group_magnitudes > MAX_UNSCALED_MAGNITUDE)
    exponents = np.clip(np.frexp(group_magnitudes)[1], -MAX_SCALE_EXPONENT, MAX_SCALE_EXPONENT)
    return np.ldexp(1.0, exponents * is_extreme)


def compute_common_scale(magnitudes: Array) -> float:
    """Return the result of `compute_target_scales` for one group of all outputs."""
    return float(compute_target_scales(magnitudes, np.zeros(len(magnitudes), np.intp))[0])


def restore_squares(squares: Array, scales: Array | float) -> Array:
    """Convert quadratic quantities of scaled targets to the original units, in which they may round to 0 or inf."""
    with np.errstate(over="ignore", under="ignore"):
        return squares * scales * scales
