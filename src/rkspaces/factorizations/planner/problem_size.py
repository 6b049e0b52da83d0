"""Selects how much of a large problem an estimator solves exactly."""

from typing import NamedTuple

import numpy as np

from ..._resources import memory_limit
from ...statespace.model import is_series
from ..decoupling import decouple_outputs
from ..system import System
from .cost_model import DEFAULT_COST_MODEL, CostModel


class SizePlan(NamedTuple):
    """The limits of an estimator's ridge fits."""

    is_exact: bool
    """Whether a direct solve on all rows is within the budget."""
    has_linear_cost: bool
    """Whether an exact fit takes time linear in n, so that no search needs a subsample."""
    search_row_count: int
    """The number of rows on which every value of reg is tried."""
    coupled_output_count: int
    """The number of outputs that a solve treats together."""


def _count_coupled_outputs(system: System) -> int:
    dimension = system.X.shape[1]
    terms = system.kernel.terms
    if all(np.count_nonzero(matrix) == np.count_nonzero(np.atleast_2d(matrix).diagonal()) for _, matrix in terms):
        return max((atom.width(dimension) for atom, _ in terms), default=1)
    decoupling = decouple_outputs(system)
    return system.output_count if decoupling is None else decoupling.width


def _has_linear_cost(system: System, cost_model: CostModel) -> bool:
    if is_series(system.kernel, system.X):
        return True
    rank = system.kernel.compute_rank(system.X[:1])
    return rank is not None and rank <= cost_model.always_exact_order


def plan_problem_size(system: System, cost_model: CostModel = DEFAULT_COST_MODEL) -> SizePlan:
    """Return the limits for `system`, which do not depend on its value of reg."""
    coupled_output_count = _count_coupled_outputs(system)
    order = len(system.X) * coupled_output_count
    has_linear_cost = _has_linear_cost(system, cost_model)
    fits_in_memory = cost_model.exact_bytes_per_entry * order**2 <= memory_limit()
    is_dense_within_budget = fits_in_memory and order <= cost_model.max_exact_order
    return SizePlan(
        is_exact=has_linear_cost or is_dense_within_budget or order <= cost_model.always_exact_order,
        has_linear_cost=has_linear_cost,
        search_row_count=cost_model.max_search_order // coupled_output_count,
        coupled_output_count=coupled_output_count,
    )
