"""Access to SciPy's BLAS and LAPACK.

NumPy and SciPy each load their own BLAS with its own thread pool, and a loop that alternates between the two pools is
several times slower than one that uses either alone. The solvers call SciPy's LAPACK, so they multiply here too.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from ..records import Array

MIN_BLAS_PRODUCT_SIZE = 1 << 15
"""Below this number of multiplications neither library starts threads, and NumPy has the lower call overhead."""

MAX_THIN_COLUMN_COUNT = 24
MIN_TRANSPOSED_ORDER = 97
"""A product with few columns and a large left operand is faster when it is computed as its transpose."""

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_COMPLEX_NAMES = {
    "syrk": "herk",
    "ger": "geru",
    "sytrd": "hetrd",
    "ormqr": "unmqr",
    "orgqr": "ungqr",
}


def get_routine(name: str, matrix: Array) -> Any:
    """Return the BLAS or LAPACK routine `name` (without its type prefix) for the dtype of `matrix`.

    For a complex `matrix`, a real routine's name such as "syrk" selects its Hermitian or unitary counterpart.
    """
    return _find_routine(name, _PREFIXES[matrix.dtype.char])


@cache
def _find_routine(name: str, prefix: str) -> Any:
    if prefix in "cz":
        name = _COMPLEX_NAMES.get(name, name)
    return getattr(blas, prefix + name, None) or getattr(lapack, prefix + name)


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b` in C order. An operand that is contiguous in either order is not copied."""
    if a.size * b.shape[1] < MIN_BLAS_PRODUCT_SIZE:
        return a @ b
    is_real = a.dtype.kind != "c"
    if is_real and b.dtype.kind == "c":
        return multiply_matrices(a, np.ascontiguousarray(b).view(float)).view(complex)
    if is_real and b.shape[1] <= MAX_THIN_COLUMN_COUNT and min(a.shape) >= MIN_TRANSPOSED_ORDER:
        return np.ascontiguousarray(multiply_matrices(b.T, a.T).T)
    gemm = blas.dgemm if is_real else blas.zgemm
    transpose_a = not a.flags.c_contiguous
    transpose_b = not b.flags.c_contiguous
    fortran_a = a if transpose_a else a.T
    fortran_b = b if transpose_b else b.T
    return gemm(1.0, fortran_b, fortran_a, trans_a=transpose_b, trans_b=transpose_a).T
