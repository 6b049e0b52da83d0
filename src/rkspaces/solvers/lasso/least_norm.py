"""Least-norm interpolation: minimize sum_j ||c_j||_p subject to D C + b = Y.

Any U that is orthogonal to the intercept gives the lower bound Re <U, Y> / max_j ||(D* U)_j||_q on the norm.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._resources import require_memory
from ...data.problem import Problem
from ...designs.base import Solution
from ...designs.coupled import CoupledDesign
from ...designs.in_memory import InMemoryDesign
from ...designs.kernel import KernelDesign, split_mixing
from ...designs.orthonormal import OrthonormalDesign
from ...designs.series import is_semiseparable
from ...factorizations.planner import Workload, factorize_system
from ...factorizations.system import System
from ...kernels.base import Kernel
from ...linalg.arrays import compute_row_norms, stack_outputs, unstack_outputs
from ...linalg.blas import multiply_matrices
from ...linalg.decompositions import solve_least_squares
from ...linalg.least_squares import compute_inner_product
from ...linalg.lu import BalancedLU
from ...records import Array, IllConditionedError, Report
from .losses import NormLoss
from .working_set import SparseFit, WorkingSetSolver

TARGET_RELATIVE_RESIDUAL = 1e-11
MAX_RELATIVE_RESIDUAL = 1e-6
"""The residual, relative to each output's largest magnitude, that is sought, and the largest that is accepted."""

EQUIVALENT_RESIDUAL_RATIO = 10
"""If no residual reaches that target, those within this factor of the smallest are considered equal."""

MAX_AMPLIFIED_RESIDUAL = 1e-2
"""A residual of the orthonormal equations below this value may consist of amplified rounding errors of Y."""

MAX_SOLVE_ERROR = 0.02
"""A matrix whose solves have a larger estimated relative error may be singular, with many solutions."""

MIN_NOISE_SEPARATION = 1 / MAX_SOLVE_ERROR
"""Rows of a linear solve may be rounding errors if their norms are below those of all the others by this factor."""

MAX_REFIT_ROWS = 200
"""At most this many rows are refitted, which keeps the cost below that of the linear solve on many points."""

NOISE_TOL_RATIO = 0.1
"""Such rows are left in place if their fraction of the norm is below this multiple of `tol`."""

MAX_DENSE_SERIES_ROWS = 500
"""Up to this many points, a dense solve is as fast as a Kalman filter."""

GRAM_COPIES = 3
"""The LU factorization holds this many copies of the Gram matrix."""

MAX_PATH_DECADES = 13
"""Below reg_max / 10^this, the group lasso is limited by rounding errors."""

PATH_TOL_RATIO = 10
"""The path fits are solved to `tol` divided by this."""

MAX_PATH_GAP = 1e-3
"""The path ends at a fit with a larger gap, since rounding errors then dominate."""

MIN_EXTRAPOLATED_RATIO = 0.1
"""A row whose norm extrapolates to less than this fraction of its current norm probably vanishes at reg = 0."""

NEGLIGIBLE_ROW_RTOL = 1e-12
"""A row of an interpolant is dropped if its norm is below this fraction of the largest."""

CORRECTION_RCOND = 1e-14
"""The relative cutoff for singular values in the least-squares correction."""

type LinearSolver = Callable[[Array, bool], Array]
"""A function of (rhs, adjoint) that solves a system with a matrix, or with its adjoint."""


@dataclass(frozen=True, eq=False)
class Interpolant:
    """The `coef` on the candidates `support`, and a dual point `dual` (n, T) with scores of at most 1.

    `relative_residual` is the largest residual, relative to the largest magnitude of its output.
    """

    support: Array
    coef: Array
    intercept: Array
    dual: Array
    relative_residual: float
    report: Report

    @property
    def gap(self) -> float:
        """The relative duality gap."""
        assert self.report.gap is not None
        return self.report.gap


class _Expansion(NamedTuple):
    """A candidate for the interpolant, with its residual in the equations that it was projected onto."""

    support: Array
    coef: Array
    norm: float
    relative_residual: float


def find_least_norm_interpolant(
    kernel: Kernel, problem: Problem, centers: Array | None, p: float, tol: float
) -> Interpolant:
    """Return the best function found on `centers`, or on the inputs. The caller must check its `relative_residual`."""
    if centers is None:
        interpolant = _solve_square_system(kernel, problem, p, tol)
        if interpolant is not None and interpolant.relative_residual <= MAX_RELATIVE_RESIDUAL:
            return interpolant
    design = KernelDesign(kernel, problem, centers)
    interpolant = _follow_path(OrthonormalDesign(design), p, tol)
    if interpolant.report.converged or design.mixing is None:
        return interpolant
    # An ill-conditioned mixing matrix keeps these equations ill-conditioned. Orthonormalizing it along with the Gram
    # matrix corrects that, at T^3 times the cost.
    with suppress(MemoryError):
        coupled = _follow_path(OrthonormalDesign(CoupledDesign(design)), p, tol)
        if coupled.relative_residual <= MAX_RELATIVE_RESIDUAL and coupled.gap < interpolant.gap:
            return coupled
    return interpolant


def _compute_relative_residual(problem: Problem, residual: Array) -> float:
    """Return the largest observed entry of `residual`, relative to the largest magnitude of its output."""
    magnitudes = abs(problem.Y).max(axis=0)
    scales = np.where(magnitudes > 0, magnitudes, magnitudes.max() or 1)
    max_residuals = abs(residual * (problem.entry_weights > 0)).max(axis=0)
    return float((max_residuals / scales).max())


def _solve_square_system(kernel: Kernel, problem: Problem, p: float, tol: float) -> Interpolant | None:
    """Return the unique interpolant with the inputs as centers, or None if it may not be unique."""
    if problem.intercept or problem.weights is not None:
        return None
    X = problem.X
    Y = problem.Y
    base_kernel, mixing = split_mixing(kernel)
    width = base_kernel.get_block_size(X.shape[1])
    solve_mixing = _build_lu_solver(np.eye(Y.shape[1] // width) if mixing is None else mixing)
    if solve_mixing is None:
        return None
    solve_gram = _build_gram_solver(base_kernel, problem)
    if solve_gram is None:
        return None

    def solve_system(rhs: Array, adjoint: bool) -> Array:
        mixed = solve_gram(stack_outputs(rhs, width), adjoint)
        stacked = solve_mixing(mixed.T, adjoint).T
        return unstack_outputs(np.ascontiguousarray(stacked), width)

    coef = solve_system(Y, adjoint=False)
    with suppress(MemoryError):  # a long series has no memory for the columns of a refit
        coef = _remove_noise_rows(kernel, problem, coef, p, tol)
    dual = solve_system(NormLoss(p).compute_subgradient(coef, None), adjoint=True)
    relative_residual = _compute_relative_residual(problem, Y - kernel.apply_gram(X, X, coef))
    report = Report(float(compute_row_norms(coef, p).sum()), 0.0, True, 1, "linear solve")
    support = np.flatnonzero(coef.any(axis=1))
    return Interpolant(support, coef[support], np.zeros(Y.shape[1], coef.dtype), dual, relative_residual, report)


def _remove_noise_rows(kernel: Kernel, problem: Problem, coef: Array, p: float, tol: float) -> Array:
    """Return `coef` refitted on its large rows, if the others are amplified rounding errors that inflate its norm."""
    norms = compute_row_norms(coef, p)
    order = np.argsort(-norms)
    sorted_norms = norms[order]
    max_size = min(len(norms) // 2, MAX_REFIT_ROWS)
    jump_indices = np.flatnonzero(sorted_norms[:max_size] > MIN_NOISE_SEPARATION * sorted_norms[1 : max_size + 1])
    for size in jump_indices + 1:
        if sorted_norms[size:].sum() <= NOISE_TOL_RATIO * tol * norms.sum():
            break
        support = order[:size]
        design = KernelDesign(kernel, problem, problem.X[support])
        refitted = _project_onto_constraints(design, np.arange(size), coef[support], norms[support])
        expansion = _build_expansion(design, p, np.arange(size), refitted)
        if expansion.relative_residual <= TARGET_RELATIVE_RESIDUAL and expansion.norm < norms.sum():
            coef = np.zeros_like(coef)
            coef[support] = refitted
            break
    return coef


def _build_gram_solver(kernel: Kernel, problem: Problem) -> LinearSolver | None:
    """Return a solver for the Gram matrix of the inputs, or None if that matrix may be singular."""
    X = problem.X
    if len(X) > MAX_DENSE_SERIES_ROWS and is_semiseparable(kernel, X) and _is_strictly_definite(kernel, X):
        with suppress(IllConditionedError):
            factorization = factorize_system(System.from_problem(kernel, problem, 0.0), Workload(is_reused=True))
            return lambda rhs, _: factorization.solve_system(rhs[..., None]).values[..., 0]
    order = len(X) * kernel.get_block_size(X.shape[1])
    require_memory(GRAM_COPIES * kernel.dtype.itemsize * order**2, f"interpolation at {len(X):,} points", "use fit")
    return _build_lu_solver(kernel.compute_gram(X))


def _is_strictly_definite(kernel: Kernel, X: Array) -> bool:
    """Test a semiseparable `kernel`, whose definite terms have singular Gram matrices only if their rank is finite."""
    for atom, amplitude in kernel.terms:
        if not (atom.definite(1) and np.ndim(amplitude) == 0 and np.isreal(amplitude) and amplitude > 0):
            return False
    return any(atom.compute_rank(X) is None for atom, _ in kernel.terms)


def _build_lu_solver(matrix: Array) -> LinearSolver | None:
    """Return a solver for a square `matrix`, or None if it may be singular."""
    lu = BalancedLU(matrix)
    if not lu.relative_error < MAX_SOLVE_ERROR:
        return None
    return lambda rhs, adjoint: lu.solve_transposed_system(rhs.conj()).conj() if adjoint else lu.solve_system(rhs)


def _follow_path(design: OrthonormalDesign, p: float, tol: float) -> Interpolant:
    """Follow the group lasso path toward reg = 0, one decade at a time, and return the best extrapolated limit."""
    solver = WorkingSetSolver(design, p)
    reg_max = solver.compute_reg_max() or 1.0
    previous_fit = solver.compute_fit(reg_max, tol, warn=False)
    round_count = 0
    limits: list[_Expansion] = []
    lower_bound = 0.0
    best_dual = np.zeros(design.problem.Y.shape, design.dtype)
    for decade in range(1, MAX_PATH_DECADES + 1):
        fit = solver.compute_fit(reg_max * 0.1**decade, tol / PATH_TOL_RATIO, warn=False)
        round_count += fit.report.iterations
        new_limits = list(_extrapolate_to_zero(design, p, previous_fit, fit))
        limits += new_limits
        best = _select_least_norm(limits)

        residual, _ = design.compute_residual(fit.support, fit.solution)
        dual = design.compute_dual_point(residual, fit.solution) / (fit.evaluation.scores.max() or 1)
        bound = _compute_lower_bound(design, dual, [best, *new_limits])
        if bound > lower_bound:
            lower_bound = bound
            best_dual = dual
        gap = max(1 - lower_bound / best.norm, 0.0) if best.norm else 0.0
        is_solved = best.relative_residual <= TARGET_RELATIVE_RESIDUAL and gap <= tol
        if is_solved or fit.gap > MAX_PATH_GAP:
            break
        previous_fit = fit

    residual, intercept = design.original.compute_residual(best.support, Solution(best.coef))
    relative_residual = _compute_relative_residual(design.original.problem, residual)
    report = Report(best.norm, gap, gap <= tol, round_count, fit.report.solver)
    dual = design.compute_original_dual(best_dual)
    return Interpolant(best.support, best.coef, intercept, dual, relative_residual, report)


def _select_least_norm(expansions: list[_Expansion]) -> _Expansion:
    """Return the expansion of least norm among those whose residual is negligible, or else nearly the smallest."""
    min_residual = min(expansion.relative_residual for expansion in expansions)
    max_residual = TARGET_RELATIVE_RESIDUAL
    if min_residual > max_residual:
        max_residual = EQUIVALENT_RESIDUAL_RATIO * min_residual
    feasible = [expansion for expansion in expansions if not expansion.relative_residual > max_residual]
    return min(feasible, key=lambda expansion: expansion.norm)


def _compute_lower_bound(design: InMemoryDesign, dual: Array, expansions: list[_Expansion]) -> float:
    """Return a lower bound on the norm of an interpolant, from a feasible `dual` point.

    If D is rank deficient, the rounding errors of Y outside its range inflate Re <U, Y> without limit as reg -> 0.
    The bound is therefore capped by Re <U, D C>, for nearly interpolating `expansions` C.
    """
    correlations = design.apply_adjoint(dual)
    range_bound = max(compute_inner_product(correlations[support], coef) for support, coef, *_ in expansions)
    return min(compute_inner_product(dual, design.centered_Y), range_bound)


def _extrapolate_to_zero(
    design: OrthonormalDesign, p: float, previous_fit: SparseFit, fit: SparseFit
) -> Iterator[_Expansion]:
    """Extrapolate two fits linearly to reg = 0, and yield interpolants without and with the vanishing rows."""
    previous_coef = np.zeros_like(fit.coef)
    _, indices, previous_indices = np.intersect1d(fit.support, previous_fit.support, True, return_indices=True)
    previous_coef[indices] = previous_fit.coef[previous_indices]
    limit_coef = fit.coef + (fit.coef - previous_coef) * (fit.reg / (previous_fit.reg - fit.reg))
    fit_norms = compute_row_norms(fit.coef, p)
    masks = [compute_row_norms(limit_coef, p) > MIN_EXTRAPOLATED_RATIO * fit_norms]
    if not masks[0].all():
        masks.append(np.ones(len(fit.support), bool))
    for mask in masks:
        support = fit.support[mask]
        # A projection can move far along nearly null directions only to remove a residual that is already negligible.
        expansion = _build_expansion(design, p, support, limit_coef[mask])
        if expansion.relative_residual <= TARGET_RELATIVE_RESIDUAL:
            yield expansion
        coef = _project_onto_constraints(design, support, limit_coef[mask], fit_norms[mask])
        expansion = _build_expansion(design, p, support, coef)
        yield expansion
        if TARGET_RELATIVE_RESIDUAL < expansion.relative_residual < MAX_AMPLIFIED_RESIDUAL:
            # Orthonormalization amplifies the rounding errors of Y, so the original equations may be solvable here.
            coef = _project_onto_constraints(design.original, support, coef, fit_norms[mask])
            expansion = _build_expansion(design.original, p, support, coef)
            if expansion.relative_residual <= TARGET_RELATIVE_RESIDUAL:
                yield expansion


def _build_expansion(design: InMemoryDesign, p: float, support: Array, coef: Array) -> _Expansion:
    """Drop the negligible rows of `coef`, and measure the norm and the residual in the equations of `design`."""
    norms = compute_row_norms(coef, p)
    active_mask = norms > NEGLIGIBLE_ROW_RTOL * norms.max(initial=0)
    support = support[active_mask]
    coef = coef[active_mask]
    residual, _ = design.compute_residual(support, Solution(coef))
    relative_residual = _compute_relative_residual(design.problem, residual)
    return _Expansion(support, coef, float(norms[active_mask].sum()), relative_residual)


def _project_onto_constraints(design: InMemoryDesign, support: Array, coef: Array, row_norms: Array) -> Array:
    """Return the least-squares solution on `support` that minimizes sum_j |change in c_j|^2 / row_norms[j]."""
    if not len(support):
        return coef
    reduced = design.reduce_problem(support, use_qr=True)
    mixed = design.apply_mixing(coef)
    scales = np.sqrt(np.repeat(row_norms, reduced.width))
    change = np.zeros(mixed.shape, design.dtype)
    for block in reduced.blocks:
        residual = block.target - multiply_matrices(block.factor, np.ascontiguousarray(mixed[:, block.columns]))
        scaled_change = solve_least_squares(block.factor * scales, residual, CORRECTION_RCOND, lapack_driver="gelsy")[0]
        change[:, block.columns] = scales[:, None] * scaled_change
    if reduced.mixing is not None:
        change = solve_least_squares(reduced.mixing, change.T, CORRECTION_RCOND)[0].T
    return coef + unstack_outputs(change, reduced.width)
