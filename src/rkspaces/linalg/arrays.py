"""Row norms, block layouts and real views of arrays."""

import numpy as np

from ..records import Array

EPS = float(np.finfo(float).eps)


def compute_conjugate_exponent(p: float) -> float:
    """Return the q with 1/p + 1/q = 1."""
    if p == 1:
        return np.inf
    if p == np.inf:
        return 1.0
    return p / (p - 1)


def compute_row_norms(values: Array, p: float) -> Array:
    """Return the p-norm of each row of a real or complex matrix."""
    if p == 2:
        real_values = np.ascontiguousarray(values).view(float)
        return np.sqrt(np.einsum("ij,ij->i", real_values, real_values))
    magnitudes = abs(values)
    if p == 1:
        return magnitudes.sum(axis=1)
    maxima = magnitudes.max(axis=1)
    if p == np.inf:
        return maxima
    scaled = magnitudes / np.where(maxima > 0, maxima, 1)[:, None]
    return maxima * (scaled**p).sum(axis=1) ** (1 / p)


def compute_column_inner_products(a: Array, b: Array) -> Array:
    """Return the real part of the inner product of each column of `a` with the same column of `b`."""
    return np.einsum("ij,ij->j", a.conj(), b).real


def stack_outputs(values: Array, width: int) -> Array:
    """Reshape (n, k * width) to (n * width, k): output a * width + i of point j goes to row j * width + i, column a."""
    point_count = len(values)
    column_count = values.shape[1] // width
    blocks = values.reshape(point_count, column_count, width)
    return blocks.transpose(0, 2, 1).reshape(point_count * width, column_count)


def unstack_outputs(values: Array, width: int) -> Array:
    """Invert `stack_outputs`."""
    point_count = len(values) // width
    column_count = values.shape[1]
    blocks = values.reshape(point_count, width, column_count)
    return blocks.transpose(0, 2, 1).reshape(point_count, width * column_count)


def expand_block_indices(indices: Array, width: int) -> Array:
    """Return the matrix rows of the points `indices`, where each point has `width` consecutive rows."""
    return (indices[:, None] * width + np.arange(width)).ravel()


def reshape_in_place(array: Array, *shape: int) -> Array:
    """Reshape a newly allocated `array` so that it still owns its memory, and a model can keep it without a copy."""
    if not (array.flags.owndata and array.flags.c_contiguous):
        return array.reshape(shape)
    array.resize(shape, refcheck=False)
    return array


def split_complex_columns(rhs: Array, matrix: Array) -> Array:
    """View each column of a complex `rhs` as two real columns, if `matrix` is real."""
    if rhs.dtype.kind == "c" and matrix.dtype.kind != "c":
        return np.ascontiguousarray(rhs).view(float)
    return rhs


def merge_complex_columns(solution: Array, rhs: Array) -> Array:
    """Invert `split_complex_columns` on the `solution` for the original `rhs`."""
    if rhs.dtype.kind == "c" and solution.dtype.kind != "c":
        return np.ascontiguousarray(solution).view(complex)
    return solution


def compute_equilibration_scale(diagonal: Array) -> Array:
    """Return the s for which a Hermitian matrix with this `diagonal`, divided by outer(s, s), has a unit diagonal.

    An entry of `diagonal` that is not positive gets the scale 1.
    """
    return np.sqrt(np.where(diagonal.real > 0, diagonal.real, 1))
