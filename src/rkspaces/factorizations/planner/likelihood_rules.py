"""The rules for a workload that requires the capability GRADIENT."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._resources import memory_limit, require_memory
from ...records import Array
from ...statespace.model import is_series
from ..base import Factorization
from ..differentiable import DifferentiableCholesky, PerOutputFactorization
from ..separable import (
    CholeskyInverses,
    SeparableFactorization,
    SeparableMissingValueFactorization,
    SpectralInverses,
    is_separable,
)
from ..series import SeriesFactorization
from ..system import System, fill_missing_values
from .request import Builder, Request


def _split_scalar_outputs(system: System, factorize: Callable[[System], Factorization]) -> Builder:
    """Apply `factorize` to each output of a scalar kernel, and to the whole system otherwise."""
    if system.kernel.is_scalar and system.output_count > 1:
        return partial(PerOutputFactorization, system, factorize)
    return partial(factorize, system)


def _compute_dense_orders(system: System) -> Array:
    """Return the orders of the matrices that `plan_dense_likelihood` factorizes, as floats."""
    if system.kernel.is_scalar:
        return system.observed_mask.sum(axis=0, dtype=float)
    return np.array([system.observed_count], float)


def plan_series_likelihood(request: Request) -> Builder | None:
    """Differentiate the Kalman filter."""
    system, _, _, cost_model = request
    if system.observed_count < cost_model.min_series_likelihood_order or not is_series(system.kernel, system.X):
        return None
    return _split_scalar_outputs(system, partial(SeriesFactorization, is_differentiable=True))


def plan_separable_likelihood(request: Request) -> Builder | None:
    """Use the Kronecker structure of k * A, if few values are missing."""
    system, _, _, cost_model = request
    n, output_count = system.shape
    if output_count == 1:
        return None
    filled = fill_missing_values(system)
    if not is_separable(filled):
        return None
    missing_count = system.entry_count - system.observed_count
    basis_size = system.entry_count * missing_count
    factor_count = min(output_count, cost_model.reduction_cost)
    cost = float(factor_count * n**3)
    cost += cost_model.likelihood_missing_solve_cost * basis_size * (n + missing_count)
    cost += cost_model.likelihood_missing_capacitance_cost * missing_count**3
    entry_count = (factor_count + cost_model.separable_gram_copies) * n**2
    entry_count += cost_model.separable_basis_copies * basis_size
    if cost > (_compute_dense_orders(system) ** 3).sum() or system.kernel.dtype.itemsize * entry_count > memory_limit():
        return None
    inverses_class = CholeskyInverses if output_count <= cost_model.reduction_cost else SpectralInverses
    if not missing_count:
        return partial(SeparableFactorization, system, inverses_class)
    return lambda: SeparableMissingValueFactorization(SeparableFactorization(filled, inverses_class), system)


def plan_dense_likelihood(request: Request) -> Builder:
    """Differentiate dense Cholesky factorizations, or raise `MemoryError` if they exceed the memory limit."""
    system = request.system
    orders = _compute_dense_orders(system)
    entry_count = (orders**2).sum()
    if not system.is_complete:  # the Gram matrix and the gradient weights are also held with their missing entries
        entry_count += 2 * (system.entry_count / len(orders)) ** 2
    require_memory(
        system.kernel.dtype.itemsize * entry_count,
        f"the likelihood of {system.observed_count:,} observations",
        "learn from a subset of the rows",
    )
    return _split_scalar_outputs(system, DifferentiableCholesky)
