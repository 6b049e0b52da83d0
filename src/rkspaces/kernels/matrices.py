"""Conversion and tests of the matrix that multiplies an atom. A 0-d matrix is a multiple of an identity."""

from typing import Any

import numpy as np

from ..data.conversion import convert_finite, copy_readonly
from ..data.labels import Labels, check_square_labels, find_label_order
from ..linalg.arrays import EPS
from ..records import Array
from .labeled import LabeledMatrix, get_parameter_labels

ONE = copy_readonly(1.0)
"""The matrix of an atom that stands alone."""

ROUNDING_RTOL = 64 * EPS
"""The relative error that a few matrix operations on the user's side can introduce."""


def convert_matrix(values: Any, name: str = "a kernel's matrix") -> Array:
    """Return `values` as a read-only number or square matrix, with a real dtype if its imaginary part is 0."""
    check_square_labels(values, name)
    matrix = convert_finite(values, name, allow_times=False)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0
    if matrix.ndim and not is_square:
        raise ValueError(f"{name} has shape {matrix.shape}, but must be a number or square, (T, T)")
    if matrix.dtype.kind == "c" and not matrix.imag.any():
        matrix = matrix.real
    return LabeledMatrix.from_labels(matrix, get_parameter_labels(values, 1))


def convert_matrices(values: Any, count: int) -> Array:
    """Return `values` as a read-only array of `count` numbers or `count` square matrices."""
    if isinstance(values, list | tuple):
        for index, matrix in enumerate(values):
            check_square_labels(matrix, f"matrices[{index}]")
    matrices = convert_finite(values, "matrices", allow_times=False)
    has_valid_blocks = matrices.ndim == 1 or (matrices.ndim == 3 and matrices.shape[1] == matrices.shape[2])
    if not has_valid_blocks or len(matrices) != count:
        raise ValueError(f"matrices has shape {matrices.shape}, but must be ({count}, T, T) or ({count},)")
    if matrices.ndim == 1 or not isinstance(values, list | tuple):
        return LabeledMatrix.from_labels(matrices, getattr(values, "labels", None))
    return _stack_labeled_matrices(matrices, [get_parameter_labels(matrix, 1) for matrix in values])


def _stack_labeled_matrices(matrices: Array, all_labels: list[Labels]) -> Array:
    """Put each of `matrices` in the order of the first labeled one, whose labels the result has."""
    labels = next(filter(None, all_labels), None)
    aligned = matrices.copy()
    for index, matrix_labels in enumerate(all_labels):
        if order := find_label_order(matrix_labels, labels, f"matrices[{index}]"):
            aligned[index] = matrices[index][np.ix_(order, order)]
    return LabeledMatrix.from_labels(aligned, labels)


def expand_matrix(matrix: Array, order: int) -> Array:
    """Return `matrix`, or if it is 0-d, that multiple of the identity of this `order`."""
    return matrix if matrix.ndim else matrix * np.eye(order)


def are_close(a: Array, b: Array) -> bool:
    """Test `a == b` within `ROUNDING_RTOL`, at the scale of each entry's own row and column."""
    if a.shape != b.shape:
        return False
    magnitudes = abs(a)
    if a.ndim:
        scale = np.sqrt(magnitudes.diagonal())
        magnitudes = np.maximum(magnitudes, np.outer(scale, scale))
    return bool((abs(a - b) <= ROUNDING_RTOL * magnitudes).all())


def is_hermitian(matrix: Array) -> bool:
    """Test whether `matrix` equals its conjugate transpose up to rounding."""
    return are_close(matrix, matrix.conj().T) if matrix.ndim else not matrix.imag


def is_semidefinite(matrix: Array) -> bool:
    """Test whether the Hermitian `matrix` has no negative eigenvalue beyond rounding."""
    if not matrix.ndim:
        return bool(matrix.real >= 0)
    # Equilibration makes the test independent of the units of each output.
    scale = np.sqrt(abs(matrix.diagonal()))
    scale[scale == 0] = scale.max() or 1
    min_eigenvalue = np.linalg.eigvalsh(matrix / np.outer(scale, scale))[0]
    return bool(min_eigenvalue >= -ROUNDING_RTOL * len(matrix))
