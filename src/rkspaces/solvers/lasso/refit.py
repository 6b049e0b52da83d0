"""Fits without shrinkage on fixed centers."""

from dataclasses import replace

import numpy as np

from ...data.problem import Problem
from ...designs.base import Design, Solution
from ...designs.markov import MarkovDesign
from ...designs.planner import plan_design, plan_restricted_design
from ...kernels.base import Kernel
from ...linalg.arrays import unstack_outputs
from ...linalg.least_squares import compute_column_scales, solve_equilibrated_least_squares, solve_normal_equations
from ...records import Array, Report
from .markov import solve_markov_least_squares
from .model import SparseModel, set_warm_start
from .working_set import WorkingSetSolver

SOLVER_NAME = "least squares"

MAX_MIXING_CONDITION = 1e8
"""Inverting a mixing matrix of higher condition number would lose half the digits, so the outputs are coupled."""

REFIT_REG_RATIO = 1e-6
REFIT_TOL = 1e-4
"""A loss without a closed form keeps this fraction of reg, so that its fit can stop on this duality gap."""


def fit_least_squares(kernel: Kernel, problem: Problem, centers: Array, p: float = 2.0) -> SparseModel:
    """Return the least-squares model on `centers`, which may be empty."""
    output_count = problem.Y.shape[1]
    zero_model = SparseModel(kernel, p, centers, np.zeros((len(centers), output_count)), np.zeros(output_count))
    return refit_model(zero_model, problem)


def refit_model(model: SparseModel, problem: Problem) -> SparseModel:
    """Minimize the loss of `model` on `problem` without shrinkage, keeping its centers and its support."""
    if not len(model.centers):
        return _refit_intercept(model, problem)
    return refit_on_design(model, plan_restricted_design(model.kernel, problem, model.centers, model.loss))


def refit_on_design(model: SparseModel, design: Design) -> SparseModel:
    """Refit `model` on a `design` whose candidates are its centers."""
    if model.loss is None:
        support = np.arange(design.candidate_count)
        solution = solve_unpenalized_problem(design, support)
        evaluation = design.evaluate_solution(support, solution, 2)
        reg = 0.0
        report = Report(evaluation.loss / design.total_weight, None, True, 1, solution.solver)
    else:
        working_set = WorkingSetSolver(design, model.p, model.loss)
        set_warm_start(working_set, model.centers, model.coef)
        reg = REFIT_REG_RATIO * (model.reg or 1.0)
        fit = working_set.compute_fit(reg, REFIT_TOL)
        support = fit.support
        solution = fit.solution
        evaluation = fit.evaluation
        report = fit.report
    center_indices = support if design.original_indices is None else design.original_indices[support]
    coef = np.zeros(model.coef.shape, design.dtype)
    coef[center_indices] = solution.coef
    return replace(
        model,
        coef=coef,
        intercept=evaluation.intercept.copy(),
        fits_intercept=design.fits_intercept,
        reg=reg,
        report=replace(report, restricted=True),
        penalty=None,
    )


def _refit_intercept(model: SparseModel, problem: Problem) -> SparseModel:
    """Fit only the intercept, using one placeholder candidate and a reg above its reg_max."""
    design = plan_design(model.kernel, problem, problem.X[:1], model.loss)
    working_set = WorkingSetSolver(design, model.p, model.loss)
    fit = working_set.compute_fit(2 * working_set.compute_reg_max() or 1.0)
    return replace(
        model,
        intercept=fit.intercept.copy(),
        fits_intercept=problem.intercept,
        reg=0.0,
        report=replace(fit.report, restricted=True),
        penalty=None,
    )


def solve_unpenalized_problem(design: Design, support: Array, use_qr: bool = True) -> Solution:
    """Return the least-squares coefficients on `support`. Without `use_qr`, try the normal equations first."""
    if not len(support):
        return Solution(np.zeros((0, design.output_count), design.dtype), SOLVER_NAME)
    coef = solve_markov_least_squares(design, support) if isinstance(design, MarkovDesign) else None
    if coef is None and not use_qr:
        coef = _solve_reduced_problem(design, support, use_qr=False)
    if coef is None:
        coef = _solve_reduced_problem(design, support, use_qr=True)
    assert coef is not None
    return Solution(coef, SOLVER_NAME)


def _solve_reduced_problem(design: Design, support: Array, use_qr: bool) -> Array | None:
    """Return the least-squares coefficients, or None if the normal equations are too ill-conditioned."""
    reduced = design.reduce_problem(support, use_qr)
    if reduced.mixing is not None and reduced.mixing_diagonal is None and _is_ill_conditioned(reduced.mixing):
        reduced = reduced.couple_outputs()
    mixed_coef = np.zeros((len(support) * reduced.width, reduced.column_count), design.dtype)
    for block in reduced.blocks:
        if use_qr:
            mixed_coef[:, block.columns] = solve_equilibrated_least_squares(block.factor, block.target)
        elif (block_coef := solve_normal_equations(block.normal, block.rhs)) is not None:
            mixed_coef[:, block.columns] = block_coef
        else:
            return None
    if reduced.mixing is None:
        return unstack_outputs(mixed_coef, reduced.width)
    row_scales = compute_column_scales(reduced.mixing.T)[:, None]
    stacked_coef = solve_equilibrated_least_squares(reduced.mixing / row_scales, mixed_coef.T / row_scales).T
    return unstack_outputs(stacked_coef, reduced.width)


def _is_ill_conditioned(mixing: Array) -> bool:
    """Test the condition number of `mixing` after scaling its rows and then its columns to unit norm."""
    equilibrated = mixing / compute_column_scales(mixing.T)[:, None]
    equilibrated /= compute_column_scales(equilibrated)
    return bool(np.linalg.cond(equilibrated) > MAX_MIXING_CONDITION)
