"""The choice of the inner solver, with every threshold that it depends on."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..._checks import check_choice
from ...designs.base import Design, Solution
from ...designs.markov import MarkovDesign
from ...designs.reduced import ReducedProblem
from .averaged import prefers_averaged_newton
from .descent import run_coordinate_descent, solve_by_descent
from .knots import solve_knots_by_newton
from .losses import LossFunction
from .markov import solve_on_knots
from .markov_semismooth import solve_knots_by_semismooth
from .row_scale import solve_by_newton
from .semismooth import SemismoothSolver
from .subproblem import InnerSolver, Subproblem, has_euclidean_penalty

SOLVER_NAMES = ("auto", "cd", "newton", "semismooth", "general")

MIN_EPOCH_BUDGET = 15
"""Coordinate descent is not tried if a second-order solve costs fewer epochs than this."""

DESCENT_RETRY_GROWTH = 4
"""After coordinate descent has failed, it is retried only on a working set that is this many times as large."""

NEWTON_EPOCHS_PER_ROW = 2
"""Row-scale Newton with one factorization and one output costs this many epochs per row of the working set."""

SEMISMOOTH_EPOCHS_PER_ROW = 4
MIN_SEMISMOOTH_EPOCHS = 50
"""Semismooth Newton costs this many epochs per row of the working set, and at least the second number in all."""


def select_inner_solver(name: Any, design: Design, p: float, loss: LossFunction | None) -> InnerSolver:
    """Return a new inner solver for `solver=name`, or raise ValueError if it does not support the problem."""
    name = check_choice(name, "solver", SOLVER_NAMES)
    if name in ("cd", "newton") and loss is not None:
        raise ValueError(f'solver="{name}" needs the squared loss, but loss is {loss!r}; use solver="auto"')
    if name == "newton" and p != 2:
        raise ValueError(f'solver="newton" needs p = 2, but p is {p:g}; use solver="auto"')

    if name in ("auto", "newton") and loss is None and isinstance(design, MarkovDesign):
        if design.has_independent_outputs and has_euclidean_penalty(design, p):
            return partial(solve_on_knots, solve_knots_by_newton)
        if name == "auto":
            return partial(solve_on_knots, solve_knots_by_semismooth)

    match name:
        case "auto":
            return AdaptiveSolver() if loss is None else SemismoothSolver()
        case "cd":
            return solve_by_descent
        case "newton":
            return solve_by_newton
        case _:
            return SemismoothSolver(name)


class AdaptiveSolver:
    """Coordinate descent while it is predicted to cost less than a second-order solver, and that solver otherwise.

    Coordinate descent is faster on well-conditioned designs, and converges slowly on nearly collinear columns.
    """

    def __init__(self) -> None:
        self._semismooth_solver = SemismoothSolver()
        self._min_descent_size = 0

    def __call__(self, subproblem: Subproblem) -> Solution:
        size = len(subproblem.support)
        if subproblem.use_qr or size < self._min_descent_size:
            return self._solve_second_order(subproblem)
        reduced = subproblem.design.reduce_problem(subproblem.support)
        if prefers_averaged_newton(subproblem, reduced):
            return self._solve_second_order(subproblem, reduced)
        epoch_budget = _estimate_epoch_budget(subproblem, reduced)
        if epoch_budget >= MIN_EPOCH_BUDGET:
            coef, converged = run_coordinate_descent(subproblem, reduced, epoch_budget, early_stopping=True)
            if converged:
                return Solution(coef, "cd")
            subproblem = replace(subproblem, coef=coef)
            self._min_descent_size = DESCENT_RETRY_GROWTH * size
        return self._solve_second_order(subproblem, reduced)

    def _solve_second_order(self, subproblem: Subproblem, reduced: ReducedProblem | None = None) -> Solution:
        if has_euclidean_penalty(subproblem.design, subproblem.p):
            return solve_by_newton(subproblem, reduced)
        return self._semismooth_solver(subproblem, reduced)


def _estimate_epoch_budget(subproblem: Subproblem, reduced: ReducedProblem) -> int:
    """Return the cost of a second-order solve, in coordinate descent epochs of 2 s^2 T operations."""
    size = len(subproblem.support)
    if not has_euclidean_penalty(subproblem.design, subproblem.p):
        return max(SEMISMOOTH_EPOCHS_PER_ROW * size, MIN_SEMISMOOTH_EPOCHS)
    if reduced.mixing is None:
        factorization_count = len(reduced.blocks)
    elif reduced.mixing_diagonal is None and len(reduced.blocks) > 1:
        factorization_count = len(reduced.mixing) ** 2  # the equivalent of one factorization of the coupled outputs
    else:
        factorization_count = len(reduced.mixing)
    return NEWTON_EPOCHS_PER_ROW * size * factorization_count * reduced.width**2 // subproblem.design.output_count
