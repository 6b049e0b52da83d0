"""Exact ridge fits: factorize, solve, and verify the solution by its residual."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._progress import track_items
from ...data.conversion import copy_readonly
from ...data.problem import apply_noise, merge_interpolation_rows
from ...factorizations.base import Factorization
from ...factorizations.cholesky import factorize_cholesky
from ...factorizations.intercepts import InterceptSolution, InterceptSolver, eliminate_intercepts
from ...factorizations.planner import Workload, call_with_fallback, can_retry_with_cholesky, factorize_system
from ...factorizations.reductions import ReductionCache
from ...factorizations.system import System
from ...kernels.base import Kernel, Sum, Term
from ...kernels.multipole import bound_product_errors, select_product_kernel
from ...kernels.polynomials import Constant
from ...linalg.arrays import compute_column_inner_products, compute_row_norms, reshape_in_place
from ...records import Array, IllConditionedError, Report
from .problem import RidgeProblem
from .scaling import restore_squares

DEFAULT_PATH = np.logspace(0, -8, 20)
"""The default values of `reg` on a path, relative to the kernel's scale: from strong shrinkage to almost none."""

MAX_REFINEMENT_STEPS = 10
MIN_CORRECTION_TOL = 1e-3
CORRECTION_TOL_MARGIN = 0.1
"""An iterative correction aims this factor below the refinement tolerance, but at no more than three digits."""
MIN_MEAN_FRACTION = 1e-4
"""The residual of an output that is constant except for rounding is measured against this fraction of its mean."""

SAFE_RELATIVE_REG = 1e-9
MIN_REG_INCREASE = 100
HINT_SAMPLE_SIZE = 1000
"""An error message suggests this multiple of the mean of K(x, x) on a sample, and at least this increase of `reg`."""


@dataclass(frozen=True, eq=False)
class RidgeSolution:
    """The minimizer of `ridge` at `reg`. `coef` and `intercept` have an entry for each column of Y.

    `solver` solves the system including the intercepts. `misfits` holds Re(Y* coef) for each column, in units of
    `target_scales` squared. `noise` holds the known standard deviations of a Gaussian process, and otherwise is None.
    """

    ridge: RidgeProblem
    reg: float
    coef: Array
    intercept: Array
    report: Report
    solver: InterceptSolver
    misfits: Array
    target_scales: Array | float = 1.0
    noise: Array | None = None

    @property
    def factorization(self) -> Factorization:
        """The factorization of the system without the intercepts."""
        return self.solver.factorization


class _Iterate(NamedTuple):
    """An approximate solution for the centered targets. `residual` is None if it was not computed."""

    coef: Array
    intercept: Array
    iteration_count: int
    residual: Array | None = None
    residual_errors: Array | None = None
    """A bound on the norm of the error of each row of `residual`, or None if its product was direct."""


def solve_ridge(
    ridge: RidgeProblem,
    reg: float,
    *,
    reuse_factorization: bool = False,
    factorization: Factorization | None = None,
    cache: ReductionCache | None = None,
    shift_count: int = 1,
) -> RidgeSolution:
    """Minimize (1/W) sum w |f(x) - y|² + reg ||f||². At `reg` = 0, interpolate the distinct rows.

    A given `factorization` is tried first. `reuse_factorization` declares that more solves will follow, and
    `shift_count` that this number of values of `reg` share the `cache`.
    """
    if not reg:
        distinct = merge_interpolation_rows(ridge.problem)
        if distinct is not ridge.problem:
            ridge = replace(ridge, problem=distinct)
            factorization = None
    workload = Workload(is_reused=reuse_factorization, shift_count=shift_count)
    scales = ridge.find_target_scales()
    if scales is None:
        return _solve_with_fallback(ridge, reg, workload, factorization, cache)
    scaled_solution = _solve_with_fallback(ridge.divide_targets(scales), reg, workload, factorization, cache)
    return restore_units(scaled_solution, ridge, scales)


def solve_gaussian_process(ridge: RidgeProblem, noise: Array) -> RidgeSolution:
    """Compute the posterior mean for the standard deviations `noise`, (T,) or (n, T), which replace the weights."""
    problem = apply_noise(ridge.problem, noise, ridge.stride)
    solution = solve_ridge(replace(ridge, problem=problem), 1 / problem.total_weight, reuse_factorization=True)
    return replace(solution, noise=copy_readonly(noise))


def solve_path(ridge: RidgeProblem, regs: Array | None) -> Iterator[RidgeSolution]:
    """Yield the solution at each of the descending `regs`, by default those of `DEFAULT_PATH`."""
    if regs is None:
        regs = ridge.compute_kernel_scale() * DEFAULT_PATH
    cache = ReductionCache()
    for reg in track_items(regs.tolist(), "Ridge path"):
        yield solve_ridge(ridge, reg, cache=cache, shift_count=len(regs))


def restore_units(solution: RidgeSolution, ridge: RidgeProblem, scales: Array | float) -> RidgeSolution:
    """Convert the `solution` of `ridge.divide_targets(scales)` to that of `ridge`."""
    with np.errstate(over="ignore"):
        coef = solution.coef * scales
    if not np.isfinite(coef).all():
        raise IllConditionedError("the coefficients overflow double precision: rescale Y, or raise reg")
    target_scales = np.broadcast_to(solution.target_scales * scales, coef.shape[1])
    group_scales, labels = np.unique(target_scales, return_inverse=True)
    group_misfits = np.maximum(np.bincount(labels, solution.misfits), 0)  # that of one coupled output may be negative
    objective = sum(restore_squares((solution.reg or 1) * group_misfits, group_scales).tolist())
    report = replace(solution.report, objective=objective)
    if report.validation is not None:
        errors = restore_squares(report.validation.errors, float(np.max(scales)))
        report = replace(report, validation=replace(report.validation, errors=errors))
    intercept = solution.intercept * scales
    return replace(solution, ridge=ridge, coef=coef, intercept=intercept, report=report, target_scales=target_scales)


def _solve_with_fallback(
    ridge: RidgeProblem,
    reg: float,
    workload: Workload,
    factorization: Factorization | None,
    cache: ReductionCache | None,
) -> RidgeSolution:
    """Try the given `factorization`, the planned one, and a dense Cholesky factorization, until one is accurate."""
    solve = partial(_solve_with_factorization, ridge, reg)
    if factorization is not None:
        with suppress(IllConditionedError):
            return call_with_fallback(solve, factorization, cost_model=ridge.cost_model)[1]
    system = ridge.build_system(reg)
    is_dense = False
    try:
        factorization = factorize_system(system, workload, cache, cost_model=ridge.cost_model)
        is_dense = factorization.name in ("cholesky", "pivoted cholesky")
        return call_with_fallback(solve, factorization, cost_model=ridge.cost_model)[1]
    except IllConditionedError as error:
        cause = str(error)
    del factorization  # frees its memory for the dense factorization
    is_new_attempt = ridge.problem.intercept or not is_dense
    if is_new_attempt and can_retry_with_cholesky(system, cost_model=ridge.cost_model):
        with suppress(IllConditionedError):
            return solve(factorize_cholesky(replace(system, kernel=_add_constant_term(ridge, system))))
    raise IllConditionedError(f"{cause}. {_format_hint(system, reg)}")


def _add_constant_term(ridge: RidgeProblem, system: System) -> Kernel:
    """Return a kernel whose Gram matrix spans the constants. With an unpenalized intercept it gives the same fit."""
    if not ridge.problem.intercept:
        return system.kernel
    variances = system.compute_prior_variance(system.X).max(axis=0)
    amplitudes = np.where(variances > 0, variances, 1) * ridge.intercept_mask
    return Sum((*system.kernel.summands, Term(Constant(), np.diag(amplitudes))))


def _format_hint(system: System, reg: float) -> str:
    if reg:
        sample = system.X[:: len(system.X) // HINT_SAMPLE_SIZE + 1]
        kernel_scale = float(system.compute_prior_variance(sample).mean(axis=0).max())
        safe_reg = max(SAFE_RELATIVE_REG * kernel_scale, MIN_REG_INCREASE * reg)
        hint = f": raise reg from {reg:.3g} to {safe_reg:.0e} or more (or raise noise)"
    else:
        hint = ", or has no solution: use fit in place of interpolate"
    hint += ", shorten the length scale, use a less smooth kernel, or scale the inputs"
    if any(atom.definite(system.X.shape[1]) is None for atom, _ in system.kernel.terms):
        hint += "; and check that the kernel is positive semi-definite"
    return f"The system is too ill-conditioned for double precision{hint}"


def _solve_with_factorization(ridge: RidgeProblem, reg: float, factorization: Factorization) -> RidgeSolution:
    Y, means = ridge.center_targets()
    solver, solution = eliminate_intercepts(
        factorization, ridge.intercept_mask, Y[:, :, None], tolerance=ridge.solve_tol
    )
    iterate = _build_iterate(ridge, solution)
    if factorization.needs_residual_check:
        iterate = _refine_solution(ridge, solver, Y, means, iterate)
    with np.errstate(over="ignore", invalid="ignore"):
        misfits = compute_column_inner_products(Y, iterate.coef)
    misfit = sum(misfits.tolist())
    if not math.isfinite(misfit):
        raise IllConditionedError("the solution overflows")
    objective, gap = _compute_certificate(ridge, reg, iterate, misfit)
    report = Report(objective, gap, True, iterate.iteration_count, factorization.name)
    return RidgeSolution(ridge, reg, iterate.coef, iterate.intercept + means, report, solver, misfits)


def _build_iterate(ridge: RidgeProblem, solution: InterceptSolution) -> _Iterate:
    """Drop the axis of right-hand sides, and the imaginary rounding error of a real problem."""
    coef = reshape_in_place(solution.coef, *ridge.problem.Y.shape)
    intercept = solution.intercept[:, 0]
    if ridge.kernel.is_real and ridge.problem.Y.dtype.kind != "c":
        return _Iterate(coef.real, intercept.real, solution.iteration_count)
    return _Iterate(coef, intercept, solution.iteration_count)


def _refine_solution(ridge: RidgeProblem, solver: InterceptSolver, Y: Array, means: Array, start: _Iterate) -> _Iterate:
    """Run iterative refinement until the residual is negligible or stops halving, and refuse an inaccurate result."""
    compute_residual = partial(_compute_residual, solver.factorization, ridge.problem.weights, Y, means)
    coef, intercept, iteration_count, *_ = start
    residual, residual_errors, error = compute_residual(coef, intercept)
    step_count = 0
    while error > ridge.refinement_tol and step_count < MAX_REFINEMENT_STEPS:
        tolerance = max(CORRECTION_TOL_MARGIN * ridge.refinement_tol / error, MIN_CORRECTION_TOL)
        correction = _build_iterate(ridge, solver.solve_system(residual[:, :, None], tolerance=tolerance))
        iteration_count += correction.iteration_count
        next_coef = coef + correction.coef
        next_intercept = intercept + correction.intercept
        next_residual, next_residual_errors, next_error = compute_residual(next_coef, next_intercept)
        if not next_error < error / 2:
            break
        coef = next_coef
        intercept = next_intercept
        residual = next_residual
        residual_errors = next_residual_errors
        error = next_error
        step_count += 1
    if not error <= ridge.residual_tol:
        raise IllConditionedError(f"the relative residual is {error:.0e}, above the tolerance {ridge.residual_tol:.0e}")
    return _Iterate(coef, intercept, max(step_count, iteration_count), residual, residual_errors)


def _compute_residual(
    factorization: Factorization, weights: Array | None, Y: Array, means: Array, coef: Array, intercept: Array
) -> tuple[Array, Array | None, float]:
    """Return Y - K c - noise c - b, the error bounds of its rows, and its largest relative weighted entry."""
    system = factorization.system
    with np.errstate(all="ignore"):
        product, product_errors = _multiply_with_bounds(factorization, coef)
        fitted = product + intercept
        residual = Y - fitted - system.noise * coef
        if not system.is_complete:
            residual = np.where(system.observed_mask, residual, 0)
        magnitudes = abs(np.array([residual, Y, fitted]))
        if weights is not None:
            magnitudes *= np.sqrt(weights)
            means = means * np.sqrt(weights.max(axis=0))
        residual_maxima, target_maxima, fitted_maxima = magnitudes.max(axis=1)
        max_target = max(target_maxima.tolist())
        if not max_target:
            return residual, product_errors, 0.0
        scales = np.maximum(target_maxima, np.minimum(fitted_maxima, max_target))
        if np.count_nonzero(target_maxima) < len(scales):
            scales[target_maxima == 0] = max_target
        if np.count_nonzero(means):
            scales = np.maximum(scales, MIN_MEAN_FRACTION * abs(means))
        return residual, product_errors, float((residual_maxima / scales).max())


def _multiply_with_bounds(factorization: Factorization, coef: Array) -> tuple[Array, Array | None]:
    """Return K `coef`, and a bound on the norm of each row's error unless the product is direct."""
    system = factorization.system
    kernel = select_product_kernel(system.kernel, system.X, system.X)
    if kernel is system.kernel:
        return factorization.multiply_kernel(coef), None
    return kernel.apply_gram(system.X, system.X, coef), bound_product_errors(kernel, system.X, system.X, coef, 2)


def _compute_certificate(
    ridge: RidgeProblem, reg: float, iterate: _Iterate, misfit: float
) -> tuple[float, float | None]:
    """Return the objective, which is ||f||² for an interpolant, and the relative duality gap at the dual point c."""
    residual = iterate.residual
    if residual is None:
        return (reg or 1) * misfit, None
    correction = float(np.vdot(iterate.coef, residual).real)
    if reg:
        weights = ridge.problem.weights
        weighted_residual = residual if weights is None else weights * residual
        gap = float(np.vdot(residual, weighted_residual).real) / ridge.problem.total_weight
        objective = reg * (misfit + correction) + gap
    else:
        gap = 2 * abs(correction)
        objective = misfit - correction
    if iterate.residual_errors is not None:
        gap = _add_product_error(ridge, reg, iterate.coef, iterate.residual_errors, gap)
    if not math.isfinite(gap):
        return objective, None
    if objective > 0:
        return objective, gap / objective
    return 0.0, 0.0


def _add_product_error(ridge: RidgeProblem, reg: float, coef: Array, row_errors: Array, gap: float) -> float:
    """Return a bound on the absolute `gap` of a residual whose rows have errors of at most these norms."""
    if not reg:
        return gap + 2 * float(compute_row_norms(coef, 2) @ row_errors)
    weights = ridge.problem.weights
    row_weights = 1.0 if weights is None else weights.max(axis=1)
    error_norm = math.sqrt(float(np.sum(row_weights * row_errors**2)) / ridge.problem.total_weight)
    return (math.sqrt(gap) + error_norm) ** 2
