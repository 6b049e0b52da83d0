"""SciPy's dense decompositions and solves, for operands that are already known to be finite."""

from functools import partial

import scipy.linalg

from ..records import Array

MAX_DIVIDE_AND_CONQUER_ORDER = 32_766
"""Above this order, the workspace size of LAPACK's `syevd` overflows a 32-bit integer."""

compute_qr = partial(scipy.linalg.qr, check_finite=False)
compute_svd = partial(scipy.linalg.svd, check_finite=False)
compute_singular_values = partial(scipy.linalg.svdvals, check_finite=False)
compute_tridiagonal_eigenvalues = partial(scipy.linalg.eigvalsh_tridiagonal, check_finite=False)
solve_least_squares = partial(scipy.linalg.lstsq, check_finite=False)
solve_triangular = partial(scipy.linalg.solve_triangular, check_finite=False)
build_block_diagonal = scipy.linalg.block_diag


def compute_eigendecomposition(matrix: Array, *, overwrite: bool = False) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of a Hermitian `matrix`, read from its lower triangle."""
    driver = "evd" if len(matrix) <= MAX_DIVIDE_AND_CONQUER_ORDER else "evr"
    values, vectors = scipy.linalg.eigh(matrix, overwrite_a=overwrite, check_finite=False, driver=driver)
    return values, vectors
