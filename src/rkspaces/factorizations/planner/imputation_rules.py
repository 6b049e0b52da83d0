"""Decides when coupled outputs with missing values are solved by iteration on the complete system."""

from typing import NamedTuple

import numpy as np

from ..._resources import memory_limit
from ...statespace.model import is_series
from ..decoupling import Decoupling, decouple_outputs
from ..iterative import IterationSettings
from ..system import System, fill_missing_values
from .cost_model import CostModel, estimate_cholesky_flops


class ImputationPlan(NamedTuple):
    """The `decoupling` of the filled system, and the other arguments of an `ImputationFactorization`."""

    decoupling: Decoupling
    settings: IterationSettings
    direct_bytes: int


class _Costs(NamedTuple):
    """The flops of an iteration on one column and of the fastest direct factorization, and the latter's memory."""

    column_flops: float
    direct_flops: float
    direct_bytes: int


def estimate_missing_value_cost(system: System, decoupling: Decoupling, cost_model: CostModel) -> tuple[float, int]:
    """Return the flops and the required memory limit of a `MissingValueFactorization` on the filled `decoupling`."""
    missing_count = system.entry_count - system.observed_count
    channel_order = len(system.X) * decoupling.width
    flops = min(len(decoupling.parts), cost_model.reduction_cost) * estimate_cholesky_flops(channel_order)
    flops += cost_model.estimate_missing_value_flops(decoupling.channel_count * channel_order**2, missing_count)
    basis_bytes = system.kernel.dtype.itemsize * system.entry_count * missing_count
    return flops, int(cost_model.missing_basis_copies * basis_bytes / cost_model.missing_memory_fraction)


def _estimate_costs(system: System, decoupling: Decoupling, cost_model: CostModel) -> _Costs | None:
    """Return the costs, or None if the filled system has no direct factorization."""
    row_count, output_count = system.shape
    term_count = len(system.kernel.terms)
    mixing_flops = cost_model.imputation_product_flops * system.entry_count * output_count
    if is_series(system.kernel, system.X):
        sweep_flops = cost_model.series_entry_flops * system.entry_count * term_count
        joint_flops = cost_model.joint_state_flops * row_count * output_count**3 * term_count**2
        return _Costs(mixing_flops + sweep_flops, joint_flops, 0)
    channel = decoupling.systems[-1]
    gram_count = cost_model.inverse_gram_copies * (1 if term_count == 1 else len(decoupling.parts))
    if channel.observed_count > cost_model.max_direct_order or gram_count * channel.gram_bytes > memory_limit():
        return None
    flops_per_entry = cost_model.imputation_product_flops * decoupling.channel_count
    column_flops = mixing_flops + flops_per_entry * channel.observed_count**2
    cholesky_cost = estimate_cholesky_flops(system.observed_count), system.gram_bytes
    direct_costs = [cholesky_cost, estimate_missing_value_cost(system, decoupling, cost_model)]
    return _Costs(column_flops, *min(direct_costs, key=lambda cost: (cost[1] > memory_limit(), cost[0])))


def find_imputation_plan(system: System, column_count: float, cost_model: CostModel) -> ImputationPlan | None:
    """Return the plan if iteration on `column_count` right-hand sides is clearly faster than a direct factorization."""
    missing_count = system.entry_count - system.observed_count
    if not 0 < missing_count <= cost_model.max_imputed_fraction * system.entry_count:
        return None
    if system.output_count < cost_model.min_imputed_output_count or not system.noise.min() > 0:
        return None
    if not system.observed_mask.any(axis=0).all():
        return None
    decoupling = decouple_outputs(fill_missing_values(system))
    costs = None if decoupling is None else _estimate_costs(system, decoupling, cost_model)
    if decoupling is None or costs is None:
        return None
    settings = IterationSettings(
        tolerance=cost_model.imputation_tolerance,
        max_iterations=cost_model.max_iterations,
        fixed_cost=cost_model.imputation_part_flops * len(decoupling.parts) / costs.direct_flops,
        column_cost=costs.column_flops / costs.direct_flops,
        max_cost=cost_model.max_imputation_cost if costs.direct_bytes <= memory_limit() else np.inf,
    )
    iteration_cost = column_count * settings.estimate_iteration_cost(1)
    if costs.direct_bytes <= memory_limit() and cost_model.min_imputation_iterations * iteration_cost > 1:
        return None
    return ImputationPlan(decoupling, settings, costs.direct_bytes)
