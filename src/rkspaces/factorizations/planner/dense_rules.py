"""The rules for a system without algebraic structure: direct, compressed and iterative solvers."""

from functools import partial

import numpy as np

from ..._resources import memory_limit
from ...kernels.compiled import Compiled
from ...records import Array, IllConditionedError
from ..aggregation import AggregationPreconditioner, aggregate_system
from ..banded import factorize_banded_system, find_band_layout
from ..cholesky import factorize_cholesky
from ..gradient_subspace import GradientSubspacePreconditioner, compute_derivative_noise, find_radial_base
from ..iterative import IterationSettings, IterativeFactorization
from ..low_rank import LowRankFactorization, find_low_rank_spectrum, find_whitened_root
from ..operators import MatrixFreeOperator, MultipoleOperator, StoredOperator
from ..preconditioners import LowRankPreconditioner, Preconditioner, SinglePrecisionPreconditioner
from ..system import System
from ..tridiagonal import TridiagonalFactorization
from ..vecchia_preconditioner import VecchiaPreconditioner
from .cost_model import CostModel, estimate_cholesky_flops
from .request import Builder, Request

MATRIX_FREE_NAME = "conjugate gradients"
LOW_RANK_PRECONDITIONED_NAME = "low rank + conjugate gradients"
GRADIENT_SUBSPACE_NAME = "gradient subspace + conjugate gradients"
SINGLE_PRECISION_NAME = "single precision + conjugate gradients"


def plan_tiny_cholesky(request: Request) -> Builder | None:
    """Skip the search for structure in a tiny system."""
    system, _, _, cost_model = request
    max_order = cost_model.max_tiny_order if system.kernel.is_scalar else cost_model.max_tiny_matrix_valued_order
    if system.entry_count > max_order or not system.kernel.terms or not system.observed_count:
        return None
    return partial(factorize_cholesky, system)


def plan_cholesky(request: Request) -> Builder | None:
    """Factorize any system whose Gram matrix fits in memory."""
    system = request.system
    return partial(factorize_cholesky, system) if system.gram_bytes <= memory_limit() else None


def has_comparable_noise(system: System, cost_model: CostModel) -> bool:
    """Return whether the Gram matrix can be whitened by the noise without losing entries to rounding."""
    noise = system.observed_noise
    return bool(noise.min() > cost_model.min_noise_ratio * np.median(noise))


def is_reducible(system: System, cost_model: CostModel) -> bool:
    """Return whether a tridiagonal reduction of `system` is accurate and fits in memory."""
    return (
        system.observed_count >= cost_model.min_reduction_order
        and has_comparable_noise(system, cost_model)
        and cost_model.reduction_gram_copies * system.gram_bytes <= memory_limit()
    )


def plan_tridiagonal(request: Request) -> Builder | None:
    """Use the cached reduction, unless the shifted tridiagonal matrix is singular."""
    system, _, cache, cost_model = request
    if cache is None or not is_reducible(system, cost_model):
        return None
    try:
        factorization = TridiagonalFactorization(system, cache.get_entry(system))
    except IllConditionedError:
        return None
    return lambda: factorization


def _find_compression_trace(request: Request) -> float | None:
    """Return the whitened trace if the matrix should be tested for a band or a low rank, and otherwise None."""
    system, workload, cache, cost_model = request
    if cache is not None and (workload.is_reused or not cache.is_empty):
        return None
    if system.observed_count < cost_model.min_compression_order or not system.observed_noise.min() > 0:
        return None
    trace = system.compute_whitened_trace()
    return trace if 1 < trace < cost_model.max_compression_whitened_trace else None


def plan_banded_cholesky(request: Request) -> Builder | None:
    """Factorize the band of a kernel that is negligible beyond a few neighbors along one input."""
    system, _, _, cost_model = request
    if _find_compression_trace(request) is None or (layout := find_band_layout(system)) is None:
        return None
    order = system.observed_count
    band_bytes = system.kernel.dtype.itemsize * layout.bandwidth * order
    if layout.bandwidth > cost_model.max_bandwidth_fraction * order or band_bytes > memory_limit():
        return None
    factorization = factorize_banded_system(system, layout)
    return None if factorization is None else lambda: factorization


def compute_storable_rank(system: System, cost_model: CostModel) -> int:
    """Return the largest rank of a low-rank root that fits in memory."""
    return memory_limit() // (cost_model.low_rank_copies * system.kernel.dtype.itemsize * system.entry_count)


def plan_low_rank(request: Request) -> Builder | None:
    """Use Woodbury's identity if the Gram matrix is of low rank to within rounding."""
    system, workload, _, cost_model = request
    trace = _find_compression_trace(request)
    if trace is None:
        return None
    fraction = cost_model.max_rank_fraction_one_input if system.X.shape[1] == 1 else cost_model.max_rank_fraction
    max_rank = min(
        int(fraction * system.observed_count), cost_model.max_rank, compute_storable_rank(system, cost_model)
    )
    spectrum = find_low_rank_spectrum(system, trace, max_rank)
    if spectrum is None:
        return None
    factorization = LowRankFactorization(system, spectrum)
    return (lambda: factorization) if workload.capabilities <= factorization.capabilities else None


def plan_gradient_subspace(request: Request) -> Builder | None:
    """Iterate on gradients at fewer points than inputs, with a factorization in the span of the points."""
    system, _, cache, cost_model = request
    row_count, dimension = system.X.shape
    order = row_count * (row_count + 1)
    if cache is not None or order > cost_model.max_subspace_fraction * system.entry_count:
        return None
    if system.entry_count < cost_model.min_compression_order or (base := find_radial_base(system)) is None:
        return None
    noise = compute_derivative_noise(system, base)
    has_uneven_noise = (noise.max(axis=1) > cost_model.max_subspace_noise_ratio * noise.min(axis=1)).any()
    if has_uneven_noise or cost_model.reduction_gram_copies * noise.itemsize * order**2 > memory_limit():
        return None
    try:
        preconditioner = GradientSubspacePreconditioner(system, base)
    except np.linalg.LinAlgError:
        return None
    column_flops = cost_model.subspace_pair_flops * row_count**2 * dimension
    column_flops += cost_model.subspace_factor_flops * order**2
    fixed_flops = cost_model.subspace_call_flops + cost_model.subspace_fixed_column_count * column_flops
    cholesky_flops = estimate_cholesky_flops(system.entry_count)
    settings = IterationSettings(
        tolerance=cost_model.matrix_free_tolerance,
        max_iterations=cost_model.max_iterations,
        fixed_cost=fixed_flops / cholesky_flops,
        column_cost=column_flops / cholesky_flops,
        max_cost=cost_model.max_iteration_cost,
    )
    return partial(IterativeFactorization, GRADIENT_SUBSPACE_NAME, MatrixFreeOperator(system), preconditioner, settings)


def prefers_matrix_free(system: System, cost_model: CostModel) -> bool:
    """Return whether the Gram matrix exceeds the memory limit, or iteration is likely faster than factorizing it."""
    if system.gram_bytes > memory_limit():
        return True
    if system.observed_count <= cost_model.max_direct_order or not system.noise.min() > 0:
        return False
    return cost_model.min_iterations_per_cholesky * cost_model.estimate_matrix_free_iteration_cost(system) < 1


def _build_multipole_preconditioner(system: System, row_cost: int, cost_model: CostModel) -> Preconditioner:
    """Return a preconditioner that suits cheap iterations, on aggregated points if they are dense."""
    create_preconditioner = partial(
        VecchiaPreconditioner,
        max_block_size=cost_model.multipole_block_size,
        min_iterations=cost_model.multipole_upgrade_iterations,
        initial_rank=cost_model.multipole_preconditioner_rank,
        row_cost=row_cost,
    )
    aggregation = aggregate_system(system)
    if aggregation is None:
        return create_preconditioner(system)
    return AggregationPreconditioner(system, aggregation, create_preconditioner)


def plan_matrix_free(request: Request) -> Builder | None:
    """Iterate without a stored Gram matrix. If that matrix would fit in memory, limit the cost of a solve."""
    system, _, _, cost_model = request
    if not prefers_matrix_free(system, cost_model):
        return None
    iteration_cost = cost_model.estimate_matrix_free_iteration_cost(system)
    settings = IterationSettings(
        tolerance=cost_model.matrix_free_tolerance,
        max_iterations=cost_model.max_iterations,
        fixed_cost=iteration_cost,
        column_cost=iteration_cost / cost_model.columns_per_matrix_free_iteration,
        max_cost=cost_model.max_iteration_cost if system.gram_bytes <= memory_limit() else np.inf,
    )
    row_cost = cost_model.estimate_row_cost(system)
    if row_cost < len(system.X):
        operator: MatrixFreeOperator = MultipoleOperator(system, request.workload.rhs_count * system.output_count)
        preconditioner = _build_multipole_preconditioner(system, row_cost, cost_model)
    else:
        operator = MatrixFreeOperator(system)
        preconditioner = VecchiaPreconditioner(system)
    return partial(IterativeFactorization, MATRIX_FREE_NAME, operator, preconditioner, settings)


def _build_preconditioned_settings(system: System, cost_model: CostModel) -> IterationSettings:
    cholesky_time = system.observed_count / cost_model.orders_per_cholesky_time
    return IterationSettings(
        tolerance=cost_model.preconditioned_tolerance,
        max_iterations=cost_model.max_iterations,
        fixed_cost=cost_model.stored_iteration_time / cholesky_time,
        column_cost=cost_model.stored_column_time / cholesky_time,
        max_cost=cost_model.max_iteration_cost,
    )


def _find_signal_to_noise(request: Request) -> Array | None:
    """Return diag(K) / noise if an accurate preconditioner may be faster than Cholesky, and otherwise None."""
    system, workload, _, cost_model = request
    if workload.is_reused or system.observed_count < cost_model.min_compression_order or not system.kernel.is_real:
        return None
    if cost_model.preconditioned_gram_copies * system.gram_bytes > memory_limit():
        return None
    iteration_cost = _build_preconditioned_settings(system, cost_model).estimate_iteration_cost(workload.rhs_count)
    solve_cost = cost_model.min_expected_iteration_count * iteration_cost
    if solve_cost > cost_model.max_preconditioned_solve_cost or not system.observed_noise.min() > 0:
        return None
    ratios = system.compute_prior_variance(system.X).reshape(-1)[system.observed_indices] / system.observed_noise
    return ratios if 1 < ratios.sum() < cost_model.max_preconditioned_whitened_trace else None


def _has_fast_product(system: System, cost_model: CostModel) -> bool:
    terms = system.kernel.terms
    is_compiled = len(terms) == 1 and isinstance(terms[0].atom, Compiled)
    return is_compiled and system.is_complete and system.X.shape[1] <= cost_model.max_matrix_free_dimension


def plan_low_rank_preconditioned(request: Request) -> Builder | None:
    """Iterate if a low-rank matrix approximates the Gram matrix to below the noise."""
    system, _, _, cost_model = request
    if _find_signal_to_noise(request) is None:
        return None
    max_rank = int(cost_model.max_preconditioner_rank_fraction * system.observed_count)
    root = find_whitened_root(system, cost_model.preconditioner_trace_tolerance, max_rank)
    if root is None:
        return None
    operator = MatrixFreeOperator(system) if _has_fast_product(system, cost_model) else StoredOperator(system)
    settings = _build_preconditioned_settings(system, cost_model)
    return lambda: IterativeFactorization(
        LOW_RANK_PRECONDITIONED_NAME, operator, LowRankPreconditioner(system, root), settings
    )


def plan_single_precision(request: Request) -> Builder | None:
    """Iterate on a single-precision Cholesky factorization if that converges in a few iterations."""
    system, workload, _, cost_model = request
    ratios = _find_signal_to_noise(request)
    if ratios is None:
        return None
    contraction = cost_model.single_precision_error * np.linalg.norm(ratios)
    if contraction > cost_model.max_single_precision_contraction:
        return None
    settings = _build_preconditioned_settings(system, cost_model)
    iteration_count = 1 - cost_model.single_precision_digit_count / np.log10(contraction)
    solve_cost = iteration_count * settings.estimate_iteration_cost(workload.rhs_count)
    if solve_cost > cost_model.max_single_precision_solve_cost:
        return None
    operator = StoredOperator(system)
    preconditioner = SinglePrecisionPreconditioner(operator)
    return partial(IterativeFactorization, SINGLE_PRECISION_NAME, operator, preconditioner, settings)
