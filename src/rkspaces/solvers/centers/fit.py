"""Least-squares fits on a bounded number of selected centers."""

from dataclasses import replace

import numpy as np

from ...data.problem import Problem
from ...kernels.base import Kernel
from ...kernels.magnitude import normalize_kernel
from ...records import Array, Report
from ..lasso.model import SparseModel
from ..lasso.refit import fit_least_squares
from ..ridge.restricted import RestrictedProblem, RestrictedSolution, solve_restricted
from .search import CenterSolution, find_centers


def fit_compressed_model(kernel: Kernel, problem: Problem, center_count: int, max_iter: int = 0) -> SparseModel:
    """Fit by least squares on up to `center_count` centers, which move for up to `max_iter` iterations."""
    selection = find_centers(kernel, problem, center_count, 0.0, max_iter)
    normalized_kernel, kernel_scale = normalize_kernel(kernel, problem.X)
    model = fit_least_squares(normalized_kernel, problem, selection.centers)
    assert model.report is not None
    report = _build_report(model.report, selection, max_iter)
    support = _get_support(problem, selection, max_iter)
    return replace(model, kernel=kernel, coef=model.coef / kernel_scale, support=support, report=report)


def solve_compressed_ridge(
    kernel: Kernel, problem: Problem, center_count: int, reg: float, max_iter: int
) -> tuple[RestrictedSolution, Array | None]:
    """Fit as `fit_compressed_model` does with the ridge penalty `reg`, and return the solution and its support."""
    selection = find_centers(kernel, problem, center_count, reg, max_iter)
    if not len(selection.rows):  # a restricted fit needs a center, even if its coefficients are zero
        selection = CenterSolution(problem.X[:1], np.zeros(1, np.intp), 0)
    solution = solve_restricted(RestrictedProblem.from_problem(kernel, problem, selection.centers), reg)
    report = _build_report(solution.report, selection, max_iter)
    return replace(solution, report=report), _get_support(problem, selection, max_iter)


def _get_support(problem: Problem, selection: CenterSolution, max_iter: int) -> Array | None:
    """Return the caller's row index of each center, or None if the centers were allowed to move."""
    return None if max_iter else problem.rows[selection.rows]


def _build_report(report: Report, selection: CenterSolution, max_iter: int) -> Report:
    """Describe the selection in `report`. It has no duality gap, since other centers may give a lower error."""
    if max_iter:
        solver = "forward selection, moved centers"
        return replace(report, gap=None, iterations=selection.iteration_count, solver=solver)
    return replace(report, gap=None, iterations=len(selection.rows), solver="forward selection")
