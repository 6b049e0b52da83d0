"""Decides whether an existing factorization is kept, updated or replaced by a direct one."""

from collections.abc import Callable
from copy import replace

from ..._resources import memory_limit
from ...kernels.base import Kernel, build_kernel
from ...kernels.matrices import is_semidefinite
from ...theory.refinement.difference import compute_kernel_difference
from ..base import Capability, ConvergenceError, Factorization, UnsupportedWorkloadError
from ..bordered import BorderedFactorization
from ..cholesky import CholeskyFactorization
from ..imputation import ImputationFactorization
from ..iterative import IterativeFactorization
from ..replicates import ReplicateFactorization
from ..series import SeriesFactorization
from ..system import System
from ..woodbury import FiniteRankFactorization
from .cost_model import DEFAULT_COST_MODEL, CostModel
from .dense_rules import MATRIX_FREE_NAME
from .request import Workload
from .rules import factorize_system
from .search import exceeds_interleaved_limit

type IterativeSolver = IterativeFactorization | ImputationFactorization

COMPRESSED_SOLVERS = frozenset({"banded", "low rank"})
"""A replacement skips these rules: the first plan has already rejected them, or they lack the required capability."""

SOLVES_PER_APPEND = 2
"""Appending rows takes one solve for the border and one for the new fit."""


def _find_components[Kind: Factorization](factorization: Factorization, kind: type[Kind]) -> list[Kind]:
    return [component for component in factorization.iterate_tree() if isinstance(component, kind)]


def _find_replaceable_solvers(factorization: Factorization) -> list[IterativeSolver]:
    """Return the iterative components, or an empty list if their direct replacements exceed the memory limit."""
    if Capability.DIRECT in factorization.capabilities:
        return []
    iterative_solvers = _find_components(factorization, IterativeFactorization)
    imputation_solvers = _find_components(factorization, ImputationFactorization)
    byte_count = sum(solver.system.gram_bytes for solver in iterative_solvers)
    byte_count += sum(solver.direct_bytes for solver in imputation_solvers)
    return [*iterative_solvers, *imputation_solvers] if byte_count <= memory_limit() else []


def _estimate_iterative_cost(
    system: System, solvers: list[IterativeSolver], workload: Workload, iteration_count: int
) -> float:
    """Return the largest cost of `workload` on any of `solvers`, in Cholesky factorizations of its own system."""
    costs = []
    for solver in solvers:
        width = solver.system.output_count
        channel_count = max(system.output_count // (width * len(solvers)), 1)
        column_count = workload.rhs_count * channel_count + workload.query_count * width
        costs.append(iteration_count * solver.settings.estimate_iteration_cost(column_count, workload.solve_count))
    return max(costs)


def _refactorize_system(
    current: Factorization, system: System, workload: Workload, cost_model: CostModel
) -> Factorization:
    """Factorize `system` without iteration, in the memory that the iterative components of `current` release."""
    for solver in _find_replaceable_solvers(current):
        if isinstance(solver, IterativeFactorization):
            solver.release_memory()
    direct_workload = workload._replace(is_reused=True, capabilities=workload.capabilities | {Capability.DIRECT})
    direct_cost_model = replace(cost_model, disabled_solvers=cost_model.disabled_solvers | COMPRESSED_SOLVERS)
    return factorize_system(system, direct_workload, None, direct_cost_model)


def _try_direct_factorization(current: Factorization, system: System, cost_model: CostModel) -> Factorization | None:
    """Return `_refactorize_system`, or None if the dense matrices of all components together exceed the limit."""
    try:
        return _refactorize_system(current, system, Workload(), cost_model)
    except UnsupportedWorkloadError:
        return None


def select_factorization(
    current: Factorization, workload: Workload, iteration_count: int, cost_model: CostModel = DEFAULT_COST_MODEL
) -> Factorization:
    """Return `current` if it has the capabilities of `workload` and is fast enough, and else a direct factorization.

    `iteration_count` is that of a previous solve with `current`. Raise `UnsupportedWorkloadError` if the workload
    cannot be served at this problem size.
    """
    if workload.row_groups:
        _check_row_groups(current, workload, cost_model)
    if not workload.required_capabilities <= current.capabilities:
        return _refactorize_system(current, current.system, workload, cost_model)
    solvers = _find_replaceable_solvers(current)
    if not solvers:
        return current
    if _estimate_iterative_cost(current.system, solvers, workload, iteration_count) <= cost_model.max_query_cost:
        return current
    return _try_direct_factorization(current, current.system, cost_model) or current


def _check_row_groups(current: Factorization, workload: Workload, cost_model: CostModel) -> None:
    for series in _find_components(current, SeriesFactorization):
        if exceeds_interleaved_limit(series.system, workload.row_groups, cost_model.max_interleaved_entry_count):
            raise UnsupportedWorkloadError(
                f"with over {cost_model.max_interleaved_entry_count:,} observations in one input, only contiguous "
                "groups are left out exactly; make each group a stretch of the series, or use cv="
            )


def call_with_fallback[Result](
    task: Callable[[Factorization], Result], factorization: Factorization, cost_model: CostModel = DEFAULT_COST_MODEL
) -> tuple[Factorization, Result]:
    """Return `factorization` and the result of `task` on it.

    If an iterative solve does not converge, use a direct factorization instead, or re-raise if none fits in memory.
    """
    try:
        return factorization, task(factorization)
    except ConvergenceError as error:
        if not _find_replaceable_solvers(factorization):
            raise
        message = str(error)  # the traceback would keep the iteration's arrays in memory
    fallback = _try_direct_factorization(factorization, factorization.system, cost_model)
    if fallback is None:
        raise ConvergenceError(message)
    return fallback, task(fallback)


def can_retry_with_cholesky(system: System, cost_model: CostModel = DEFAULT_COST_MODEL) -> bool:
    """Return whether `system` is small enough to repeat an inaccurate solve with a plain Cholesky factorization."""
    return system.gram_bytes <= min(memory_limit(), cost_model.max_retry_bytes)


def select_append_factorization(
    current: Factorization, system: System, iteration_count: int, cost_model: CostModel = DEFAULT_COST_MODEL
) -> Factorization:
    """Return `current`, or a direct factorization of its system if appending the rows of `system` justifies one.

    `iteration_count` is that of a previous solve with `current`.
    """
    is_iterative = Capability.APPEND_ROWS in current.capabilities and Capability.DIRECT not in current.capabilities
    if is_iterative and _should_refactorize_on_append(current, system, iteration_count, cost_model):
        return _try_direct_factorization(current, current.system, cost_model) or current
    return current


def append_rows(
    factorization: Factorization, system: System, cost_model: CostModel = DEFAULT_COST_MODEL
) -> Factorization | None:
    """Return a factorization of `system`, which has further rows, or None if it should be planned from scratch."""
    if Capability.APPEND_ROWS not in factorization.capabilities:
        return None
    if any(component.name == MATRIX_FREE_NAME for component in factorization.iterate_tree()):
        return None
    if _exceeds_border_limit(factorization, system, cost_model):
        return None
    return factorization.append_rows(system)


def _should_refactorize_on_append(
    factorization: Factorization, system: System, iteration_count: int, cost_model: CostModel
) -> bool:
    """Return whether the updates of an iterative `factorization` so far, and this one, justify a direct one."""
    solvers = _find_replaceable_solvers(factorization)
    if not solvers:
        return False
    if any(solver.name == MATRIX_FREE_NAME for solver in solvers):
        solve_cost = _estimate_iterative_cost(system, solvers, Workload(), iteration_count)
        return solve_cost > cost_model.max_matrix_free_append_cost
    borders = _find_components(factorization, BorderedFactorization)
    append_count = 1 + max((border.append_count for border in borders), default=0)
    appended_row_count = len(system.X) - len(solvers[0].system.X)
    workload = Workload(append_count, query_count=appended_row_count, solve_count=SOLVES_PER_APPEND * append_count)
    return _estimate_iterative_cost(system, solvers, workload, iteration_count) > cost_model.max_append_cost


def _exceeds_border_limit(factorization: Factorization, system: System, cost_model: CostModel) -> bool:
    """Return whether a component that appends through a Schur complement would get too large a border."""
    for component in factorization.iterate_tree():
        appends_to_components = component.components and not isinstance(component, ReplicateFactorization)
        if appends_to_components or isinstance(component, CholeskyFactorization) or not component.system.kernel.terms:
            continue
        row_count = len(component.system.X)
        if len(system.X) - row_count > cost_model.max_border_fraction * row_count:
            return True
    return False


def update_kernel(
    factorization: Factorization, kernel: Kernel, iteration_count: int, cost_model: CostModel = DEFAULT_COST_MODEL
) -> Factorization | None:
    """Return the factorization for another `kernel` by a finite-rank update, or None if a new one is preferable.

    `iteration_count` is that of a previous solve with `factorization`.
    """
    system = factorization.system
    dimension = system.X.shape[1]
    change = compute_kernel_difference(system.kernel, kernel, dimension)
    if not change.terms:
        return factorization
    removed = build_kernel([term for term in change.terms if not is_semidefinite(term.matrix)])
    if removed.terms and isinstance(factorization, FiniteRankFactorization):
        return update_kernel(factorization.base, kernel, iteration_count, cost_model)
    kernel_rank = change.compute_rank(system.X[:1])
    if kernel_rank is None or (removed.terms and not _can_subtract_kernel(factorization, removed, cost_model)):
        return None
    if isinstance(factorization, FiniteRankFactorization) and factorization.base.system.kernel == kernel:
        return factorization.base
    rank = kernel_rank * system.output_count // change.get_block_size(dimension)
    if rank > max(cost_model.max_finite_rank_fraction * system.observed_count, cost_model.small_update_rank):
        return None
    base = select_factorization(factorization, Workload(rhs_count=rank), iteration_count, cost_model)
    return call_with_fallback(lambda base: FiniteRankFactorization(base, kernel, change), base, cost_model)[1]


def _can_subtract_kernel(factorization: Factorization, removed: Kernel, cost_model: CostModel) -> bool:
    """Return whether subtracting `removed` is accurate. From a finite-rank update it would lose twice the digits."""
    system = factorization.system
    if not system.noise.all() or _find_components(factorization, FiniteRankFactorization):
        return False
    variance = replace(system, kernel=removed).compute_prior_variance(system.X)
    return bool((abs(variance) / system.noise).sum() < cost_model.max_removed_whitened_trace)
