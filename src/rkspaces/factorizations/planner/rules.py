"""The ordered table of solvers, and the rules that exploit the algebraic structure of a system."""

from copy import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._resources import limits, memory_limit
from ...data.replicates import find_replicates
from ...kernels.base import Kernel, build_kernel
from ...statespace.model import is_series
from ..banded import BandedFactorization
from ..base import (
    DIRECT_CAPABILITIES,
    LIKELIHOOD_CAPABILITIES,
    Capability,
    ConvergenceError,
    Factorization,
    UnsupportedWorkloadError,
)
from ..channels import ChannelFactorization
from ..decoupling import Decoupling, decouple_outputs
from ..diagonal import DiagonalFactorization
from ..factor_model import FactorModelFactorization
from ..imputation import ImputationFactorization
from ..iterative import IterativeFactorization
from ..reductions import ReductionCache
from ..replicates import ReplicateFactorization, merge_replicates
from ..series import SeriesFactorization
from ..system import System, fill_missing_values, find_scale_factors
from ..woodbury import FiniteRankFactorization, MissingValueFactorization
from . import dense_rules, likelihood_rules
from .cost_model import DEFAULT_COST_MODEL, CostModel, estimate_cholesky_flops
from .factor_model_rules import plan_factor_model
from .imputation_rules import estimate_missing_value_cost, find_imputation_plan
from .request import Builder, FactorizationPlan, Request, Rule, Workload


def plan_factorization(
    system: System,
    workload: Workload,
    cache: ReductionCache | None = None,
    cost_model: CostModel = DEFAULT_COST_MODEL,
) -> FactorizationPlan:
    """Select the first of `RULES` that offers the capabilities of `workload` and applies to `system`.

    Calls whose systems differ only in reg share their work through `cache`, if `workload.shift_count` justifies it.
    Raise `UnsupportedWorkloadError` if no rule applies.
    """
    if cache is not None and workload.shift_count < cost_model.reduction_cost and not cache.is_shared:
        cache = None
    return _plan_request(Request(system, workload, cache, cost_model))


def factorize_system(
    system: System,
    workload: Workload,
    cache: ReductionCache | None = None,
    cost_model: CostModel = DEFAULT_COST_MODEL,
) -> Factorization:
    """Build the plan of `plan_factorization`, or a direct one if the solves of its construction do not converge."""
    try:
        return plan_factorization(system, workload, cache, cost_model).build_factorization()
    except ConvergenceError as error:
        message = str(error)  # the traceback would keep the failed factorization in memory
    direct_workload = workload._replace(capabilities=workload.capabilities | {Capability.DIRECT})
    try:
        return plan_factorization(system, direct_workload, cache, cost_model).build_factorization()
    except UnsupportedWorkloadError:
        raise ConvergenceError(message) from None


def _plan_request(request: Request) -> FactorizationPlan:
    required = request.workload.required_capabilities
    disabled_solvers = request.cost_model.disabled_solvers
    for rule in RULES:
        if rule.supports_capabilities(required) and rule.name not in disabled_solvers:
            builder = rule.plan_request(request)
            if builder is not None:
                return FactorizationPlan(rule.name, builder)
    raise UnsupportedWorkloadError(
        f"a factorization with the capabilities {', '.join(sorted(capability.name for capability in required))} needs "
        f"the dense Gram matrix of {request.system.gram_bytes:,} bytes, which exceeds the memory limit; "
        "raise the limit with rk.set_limits(memory=...), or validate with cv="
    )


def _factorize_base(request: Request, system: System) -> Factorization:
    """Factorize the `system` on which a Woodbury correction is built, for the many solves that this takes."""
    workload = request.workload._replace(is_reused=True)
    return _plan_request(Request(system, workload, request.cache, request.cost_model)).build_factorization()


def plan_diagonal(request: Request) -> Builder | None:
    """Invert the noise of a system without a kernel or without observations."""
    system = request.system
    if system.kernel.terms and system.observed_count:
        return None
    return partial(DiagonalFactorization, system)


def plan_series(request: Request) -> Builder | None:
    """Run a Kalman filter on a kernel in one input that has a state-space model."""
    system = request.system
    return partial(SeriesFactorization, system) if is_series(system.kernel, system.X) else None


class FiniteRankSplit(NamedTuple):
    """A kernel as the sum of a `finite` part, whose Gram matrix has at most this `rank`, and a `remainder`."""

    finite: Kernel
    remainder: Kernel
    rank: int


def _split_finite_rank(system: System) -> FiniteRankSplit | None:
    """Split the kernel of `system`, or return None if it has no term of finite rank."""
    finite_terms = []
    other_terms = []
    rank = 0
    for term in system.kernel.terms:
        atom_rank = term.atom.compute_rank(system.X[:1])
        if atom_rank is None:
            other_terms.append(term)
        else:
            finite_terms.append(term)
            rank += atom_rank * system.output_count // term.atom.width(system.X.shape[1])
    return FiniteRankSplit(build_kernel(finite_terms), build_kernel(other_terms), rank) if rank else None


def plan_finite_rank(request: Request) -> Builder | None:
    """Add the terms of finite rank by Woodbury's identity, if the remainder is zero, decouples or is a series."""
    system = request.system
    split = _split_finite_rank(system)
    if split is None or split.rank > request.cost_model.max_finite_rank_fraction * system.observed_count:
        return None
    base_system = replace(system, kernel=split.remainder)
    if not split.remainder.terms:
        if not system.noise.all():
            return None
        return lambda: FiniteRankFactorization(DiagonalFactorization(base_system), system.kernel, split.finite)
    if decouple_outputs(base_system) is None and not is_series(split.remainder, system.X):
        return None
    return lambda: FiniteRankFactorization(_factorize_base(request, base_system), system.kernel, split.finite)


def plan_missing_values(request: Request) -> Builder | None:
    """Remove a few missing values by Woodbury's identity, if the outputs decouple once those are filled."""
    system, _, _, cost_model = request
    if system.is_complete or system.output_count == 1:
        return None
    filled = fill_missing_values(system)
    decoupling = decouple_outputs(filled)
    if decoupling is None:
        return None
    flops, byte_count = estimate_missing_value_cost(system, decoupling, cost_model)
    if flops > estimate_cholesky_flops(system.observed_count) or byte_count > memory_limit():
        return None
    return lambda: MissingValueFactorization(_factorize_base(request, filled), system)


def plan_imputation(request: Request) -> Builder | None:
    """Iterate on the system with its missing values filled, if that decouples many outputs."""
    system, workload, _, cost_model = request
    reuse_count = cost_model.imputation_reuse_count if workload.is_reused else 1
    plan = find_imputation_plan(system, workload.rhs_count * reuse_count, cost_model)
    if plan is None:
        return None
    capabilities = frozenset({Capability.DIRECT, Capability.INVERSE_BLOCKS})
    filled_request = request._replace(workload=Workload(is_reused=True, capabilities=capabilities))

    def build_factorization() -> Factorization:
        filled = ChannelFactorization(plan.decoupling, _factorize_channels(filled_request, plan.decoupling))
        return ImputationFactorization(system, filled, plan.settings, plan.direct_bytes)

    return build_factorization


def plan_replicates(request: Request) -> Builder | None:
    """Merge the rows at each distinct point, unless a Kalman filter takes linear time without that."""
    system, _, cache, cost_model = request
    if is_series(system.kernel, system.X):
        return None
    replicates = find_replicates(system.X) if cache is None else cache.find_replicates(system.X)
    if replicates is None or not system.noise.min() > 0:
        return None
    # The inverse blocks of a series require distinct rows in each group.
    merged_cost_model = replace(cost_model, disabled_solvers=cost_model.disabled_solvers | {SeriesFactorization.name})
    merged_request = request._replace(system=merge_replicates(system, replicates), cost_model=merged_cost_model)
    merged_plan = _plan_request(merged_request)
    return lambda: ReplicateFactorization(merged_plan.build_factorization(), system, replicates)


def find_structured_solver(system: System, cost_model: CostModel) -> str | None:
    """Return the name of the rule that avoids a dense matrix of the order of `system`, which must not decouple."""
    request = Request(system, Workload(), None, cost_model)
    for rule in STRUCTURED_RULES:
        if rule.name not in cost_model.disabled_solvers and rule.plan_request(request) is not None:
            return rule.name
    return None


def uses_kalman_filter(system: System, cost_model: CostModel) -> bool:
    """Return whether the factorization of `system`, which must not decouple, is built on a Kalman filter."""
    solver = find_structured_solver(system, cost_model)
    if solver == "finite rank" and (split := _split_finite_rank(system)) is not None:
        return SeriesFactorization.name not in cost_model.disabled_solvers and is_series(split.remainder, system.X)
    return solver == SeriesFactorization.name


def find_common_system(decoupling: Decoupling, cost_model: CostModel) -> System | None:
    """Return the union of parts that differ only in a few missing values, if sharing its factorization is faster."""
    systems = decoupling.systems
    if len(systems) == 1 or any(system.kernel is not systems[0].kernel for system in systems):
        return None
    noise = np.minimum.reduce([system.noise for system in systems])
    if any(((system.noise != noise) & system.observed_mask).any() for system in systems):
        return None
    common = replace(systems[0], noise=noise)
    order = common.observed_count
    shared_flops = estimate_cholesky_flops(order)
    separate_flops = 0.0
    for system in systems:
        shared_flops += cost_model.estimate_missing_value_flops(order**2, order - system.observed_count)
        separate_flops += estimate_cholesky_flops(system.observed_count)
    if shared_flops > separate_flops or find_structured_solver(common, cost_model) is not None:
        return None
    if dense_rules.prefers_matrix_free(common, cost_model) or find_replicates(common.X) is not None:
        return None
    return common


def plan_channels(request: Request) -> Builder | None:
    """Factorize decoupled outputs part by part."""
    decoupling = decouple_outputs(request.system)
    if decoupling is None:
        return None
    return lambda: ChannelFactorization(decoupling, _factorize_channels(request, decoupling))


def _factorize_channels(request: Request, decoupling: Decoupling) -> list[Factorization]:
    """Share one factorization or one reduction between the parts if that is faster, and else share the memory."""
    cost_model = request.cost_model
    systems = decoupling.systems
    if len(systems) == 1:
        return _factorize_parts(request, decoupling)
    common = find_common_system(decoupling, cost_model)
    if common is not None:
        base = _factorize_base(request, common)
        return [
            base if system.observed_count == common.observed_count else MissingValueFactorization(base, system)
            for system in systems
        ]
    nonzero_systems = [system for system in systems if system.kernel.terms]
    if _should_share_reduction(nonzero_systems, cost_model):
        return _factorize_parts(request._replace(cache=request.cache or ReductionCache()), decoupling)
    memory_per_part = memory_limit() // max(len(nonzero_systems), 1)
    with limits(memory=max(memory_per_part, 1)):
        return _factorize_parts(request, decoupling)


def _should_share_reduction(systems: list[System], cost_model: CostModel) -> bool:
    """Return whether `systems` are proportional, and separate factorizations too slow or too large."""
    total_bytes = sum(system.gram_bytes for system in systems)
    if len(systems) < cost_model.reduction_cost and total_bytes <= memory_limit():
        return False
    reference = systems[-1]
    are_proportional = all(find_scale_factors(system, reference) for system in systems)
    return are_proportional and dense_rules.is_reducible(reference, cost_model)


def _factorize_parts(request: Request, decoupling: Decoupling) -> list[Factorization]:
    _, workload, cache, cost_model = request
    factorizations = []
    for channels, system in decoupling.parts:
        part_workload = workload._replace(rhs_count=workload.rhs_count * len(channels))
        factorizations.append(_plan_request(Request(system, part_workload, cache, cost_model)).build_factorization())
    return factorizations


_ITERATIVE_CAPABILITIES = IterativeFactorization.capabilities

RULES = (
    Rule("cholesky", DIRECT_CAPABILITIES, dense_rules.plan_tiny_cholesky),
    Rule("channels", DIRECT_CAPABILITIES, plan_channels),
    Rule(FactorModelFactorization.name, FactorModelFactorization.capabilities, plan_factor_model),
    Rule("diagonal", DIRECT_CAPABILITIES, plan_diagonal),
    Rule("finite rank", DIRECT_CAPABILITIES, plan_finite_rank),
    Rule("replicates", DIRECT_CAPABILITIES, plan_replicates),
    Rule("imputation", ImputationFactorization.capabilities, plan_imputation),
    Rule("series", SeriesFactorization.capabilities, plan_series),
    Rule("missing values", DIRECT_CAPABILITIES, plan_missing_values),
    Rule(dense_rules.GRADIENT_SUBSPACE_NAME, _ITERATIVE_CAPABILITIES, dense_rules.plan_gradient_subspace),
    Rule("banded", BandedFactorization.capabilities, dense_rules.plan_banded_cholesky),
    Rule("low rank", DIRECT_CAPABILITIES, dense_rules.plan_low_rank),
    Rule(dense_rules.MATRIX_FREE_NAME, _ITERATIVE_CAPABILITIES, dense_rules.plan_matrix_free),
    Rule("tridiagonal", DIRECT_CAPABILITIES, dense_rules.plan_tridiagonal),
    Rule(dense_rules.LOW_RANK_PRECONDITIONED_NAME, _ITERATIVE_CAPABILITIES, dense_rules.plan_low_rank_preconditioned),
    Rule(dense_rules.SINGLE_PRECISION_NAME, _ITERATIVE_CAPABILITIES, dense_rules.plan_single_precision),
    Rule("cholesky", DIRECT_CAPABILITIES, dense_rules.plan_cholesky),
    Rule("series", LIKELIHOOD_CAPABILITIES, likelihood_rules.plan_series_likelihood),
    Rule("replicates", LIKELIHOOD_CAPABILITIES, plan_replicates),
    Rule("kronecker", LIKELIHOOD_CAPABILITIES, likelihood_rules.plan_separable_likelihood),
    Rule("dense likelihood", LIKELIHOOD_CAPABILITIES, likelihood_rules.plan_dense_likelihood),
)
"""The solvers in order of preference. A composite rule passes the workload on to the plans of its components."""

STRUCTURED_RULES = tuple(
    rule
    for rule in RULES
    if rule.name in ("diagonal", "finite rank", "series", "missing values")
    and Capability.GRADIENT not in rule.capabilities
)
"""The direct rules that decide from the kernel's form and the missing values, without evaluating the matrix."""
