"""Selects how the fits and the leave-out residuals for many values of reg are computed."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._resources import memory_limit
from ...records import Array
from ..decoupling import Decoupling, decouple_outputs
from ..reductions import LowRankReduction, Reduction, ReductionCache, ReductionSet, ShiftedInverse
from ..series import has_interleaved_groups
from ..system import System
from .cost_model import DEFAULT_COST_MODEL, CostModel
from .dense_rules import compute_storable_rank, has_comparable_noise
from .imputation_rules import find_imputation_plan
from .rules import find_common_system, find_structured_solver, uses_kalman_filter

SEARCH_SHIFT_COUNT = 12
"""The typical `Workload.shift_count` of a sequential search over reg."""


class SpectralPlan(NamedTuple):
    """The independent `systems` to reduce, and the `decoupling` that gave them, if there is one."""

    systems: list[System]
    decoupling: Decoupling | None

    def split_rhs(self, rhs: Array) -> list[Array]:
        """Transform an (n, T, k) right-hand side into one for each of `systems`."""
        return [rhs] if self.decoupling is None else self.decoupling.split_rhs(rhs)


def _is_dense_inverse_within_budget(system: System, cost_model: CostModel) -> bool:
    fits_in_memory = cost_model.inverse_gram_copies * system.gram_bytes <= memory_limit()
    return fits_in_memory and system.observed_count <= cost_model.max_direct_order


def _prefers_imputed_folds(system: System, cost_model: CostModel) -> bool:
    """Return whether iterating on each fold is faster than one direct factorization."""
    return find_imputation_plan(system, cost_model.imputation_reuse_count, cost_model) is not None


def exceeds_interleaved_limit(system: System, row_groups: Sequence[Array], max_entry_count: int) -> bool:
    """Return whether the inverse blocks of a series on `row_groups` take a solve for each of too many entries."""
    return system.entry_count > max_entry_count and has_interleaved_groups(system, row_groups)


def is_inverse_within_budget(
    system: System, row_groups: Sequence[Array] = (), cost_model: CostModel = DEFAULT_COST_MODEL
) -> bool:
    """Return whether the inverse blocks on `row_groups` can be computed for one value of reg after another."""
    decoupling = decouple_outputs(system)
    parts = [system] if decoupling is None else decoupling.systems
    return all(_is_part_inverse_within_budget(part, row_groups, cost_model) for part in parts)


def _is_part_inverse_within_budget(system: System, row_groups: Sequence[Array], cost_model: CostModel) -> bool:
    if _prefers_imputed_folds(system, cost_model):
        return False
    if system.X.shape[1] == 1 and row_groups and uses_kalman_filter(system, cost_model):
        max_entry_count = min(cost_model.max_interleaved_entry_count, cost_model.max_interleaved_search_entry_count)
        return not exceeds_interleaved_limit(system, row_groups, max_entry_count)
    return _is_dense_inverse_within_budget(system, cost_model) or find_structured_solver(system, cost_model) is not None


def _find_low_rank_reduction(reductions: ReductionSet, cost_model: CostModel) -> LowRankReduction | None:
    system = reductions.system
    if system.observed_count < cost_model.min_low_rank_reduction_order:
        return None
    max_rank = int(cost_model.max_reduction_rank_fraction * system.observed_count)
    max_rank = min(max_rank, cost_model.max_reduction_rank, compute_storable_rank(system, cost_model))
    return reductions.find_low_rank(max_rank)


def plan_spectral_search(
    system: System, cache: ReductionCache | None = None, cost_model: CostModel = DEFAULT_COST_MODEL
) -> SpectralPlan | None:
    """Return the parts of `system`, if reducing their Gram matrices is the fastest way to try many values of reg.

    With a `cache` to keep the result in, a matrix that is too large for a dense reduction is tested for a low rank.
    """
    decoupling = decouple_outputs(system)
    if decoupling is not None and _prefers_common_system(decoupling, cost_model):
        return None
    systems = [system] if decoupling is None else decoupling.systems
    if all(_prefers_reduction(part, cache, cost_model) for part in systems if part.observed_count):
        return SpectralPlan(systems, decoupling)
    return None


def _prefers_common_system(decoupling: Decoupling, cost_model: CostModel) -> bool:
    return (
        len(decoupling.system.X) > cost_model.max_unstructured_search_order
        and len(decoupling.parts) >= cost_model.min_shared_search_part_count
        and find_common_system(decoupling, cost_model) is not None
    )


def _prefers_reduction(system: System, cache: ReductionCache | None, cost_model: CostModel) -> bool:
    if not has_comparable_noise(system, cost_model) or _prefers_imputed_folds(system, cost_model):
        return False
    is_large = system.observed_count > cost_model.max_unstructured_search_order
    if is_large and system.kernel.terms and find_structured_solver(system, cost_model) is not None:
        return False
    if _is_dense_inverse_within_budget(system, cost_model):
        return True
    return cache is not None and _find_low_rank_reduction(cache.get_entry(system).reductions, cost_model) is not None


def select_shifted_inverse(
    system: System, cache: ReductionCache, entry_count: int = 0, cost_model: CostModel = DEFAULT_COST_MODEL
) -> ShiftedInverse:
    """Return the fastest reduction of `system`, if `entry_count` entries of the inverse are needed for each reg."""
    reductions, amplitude, shift = cache.get_entry(system)
    return ShiftedInverse(system, _select_reduction(reductions, entry_count, cost_model), amplitude, shift)


def _select_reduction(reductions: ReductionSet, entry_count: int, cost_model: CostModel) -> Reduction:
    order = reductions.system.observed_count
    if entry_count:
        low_rank = _find_low_rank_reduction(reductions, cost_model)
        if low_rank is not None:
            return low_rank
        has_many_entries = entry_count > cost_model.max_tridiagonal_entries_per_row * order
        if has_many_entries or not reductions.system.kernel.is_real:
            return reductions.eigen
    return reductions.eigen if order <= cost_model.max_eigen_order else reductions.tridiagonal
