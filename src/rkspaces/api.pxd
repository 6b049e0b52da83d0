# The compiled interface for other libraries: `from rkspaces.api cimport ...`. docs/extending.md describes it, and
# each function's contract stands beside its declaration in the file named here.
from rkspaces._core.factor.schur cimport (
    cholesky_append,
    cholesky_inverse,
    cholesky_logdet,
    cholesky_remove,
    cholesky_solve,
    qr_append,
    qr_remove,
    qr_solve,
)
from rkspaces._core.gram cimport Profile, exponentiate, fill_tile, multiply_tile
from rkspaces._core.lasso.dense cimport solve_group_lasso
from rkspaces._core.tiles cimport Formula
