"""The rule for many outputs whose covariance is a matrix of low rank plus a diagonal."""

from functools import partial

from ..._resources import memory_limit
from ...data.containers import FLOAT_BYTES
from ...statespace.model import is_series
from ..factor_model import FactorModelFactorization, count_factor_model_entries, find_factor_model
from .cost_model import estimate_cholesky_flops
from .request import Builder, Request

KALMAN_FLOPS_PER_CUBED_OUTPUT = 100
"""A joint Kalman filter takes about this multiple of T³ flops for each row."""


def plan_factor_model(request: Request) -> Builder | None:
    """Condition on the latent functions of k * W W' + k * diag(a), if that is cheaper than a joint factorization."""
    system = request.system
    model = find_factor_model(system.kernel)
    if model is None or not system.noise.min() > 0:
        return None
    n, output_count = system.shape
    rank = model.loadings.shape[1]
    row_counts = system.observed_mask.sum(axis=0, dtype=float)
    joint_flops = estimate_cholesky_flops(system.observed_count)
    if is_series(system.kernel, system.X):
        joint_flops = KALMAN_FLOPS_PER_CUBED_OUTPUT * n * output_count**3
    flops = (row_counts**3).sum() + 2 * rank**2 * n**3 + estimate_cholesky_flops(rank * n)
    byte_count = FLOAT_BYTES * count_factor_model_entries(row_counts, n, rank)
    if flops > joint_flops or byte_count > memory_limit():
        return None
    return partial(FactorModelFactorization, system, model)
