"""The adapter from a `MarkovDesign` to the solvers on its knots, whose cost is linear in the size of the support."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...designs.base import Solution
from ...designs.knots import KnotProblem
from ...designs.markov import MarkovDesign
from ...designs.reduced import is_diagonal
from ...records import Array
from .knots import KnotSolution, solve_knot_least_squares
from .subproblem import Subproblem

MAX_OUTPUT_CONDITION = 1e8
"""Above this condition number, inverting a full output matrix would lose half of the digits."""


def solve_on_knots(knot_solver: Callable[[KnotProblem, Subproblem], KnotSolution], subproblem: Subproblem) -> Solution:
    """Solve a squared-loss `subproblem` of a `MarkovDesign` with `knot_solver`."""
    design = subproblem.design
    assert isinstance(design, MarkovDesign)
    nonzero_mask = design.compute_nonzero_mask(subproblem.support)
    coef = np.zeros(subproblem.coef.shape, design.dtype)
    if not nonzero_mask.any():
        return Solution(coef, "newton")
    support = subproblem.support[nonzero_mask]
    subproblem = replace(subproblem, support=support, coef=subproblem.coef[nonzero_mask])
    solution = knot_solver(design.reduce_to_knots(support), subproblem)
    coef[nonzero_mask] = solution.coef
    dual = None if solution.knot_values is None else design.lift_knot_values(support, solution.knot_values)
    return Solution(coef, solution.solver, dual)


def solve_markov_least_squares(design: MarkovDesign, support: Array) -> Array | None:
    """Return the unpenalized coefficients on `support`, or None if the output matrix is too ill-conditioned."""
    if not is_diagonal(design.output_matrix) and np.linalg.cond(design.output_matrix) > MAX_OUTPUT_CONDITION:
        return None
    nonzero_mask = design.compute_nonzero_mask(support)
    coef = np.zeros((len(support), design.output_count), design.dtype)
    if nonzero_mask.any():
        coef[nonzero_mask] = solve_knot_least_squares(design.reduce_to_knots(support[nonzero_mask]))
    return coef
