"""The final ridge fit of an estimator: exact where that is affordable, and otherwise conditioned on near rows."""

from dataclasses import replace

import numpy as np

from ..data.problem import Problem
from ..factorizations.base import ConvergenceError
from ..factorizations.planner import DEFAULT_COST_MODEL, SizePlan, plan_problem_size
from ..factorizations.system import System
from ..kernels.base import Kernel
from ..records import Array
from ..solvers.likelihood.robust import compute_observation_noise
from ..solvers.ridge.local import solve_local
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.solve import solve_gaussian_process, solve_ridge
from ..spaces.neighbor_function import build_neighbor_function
from ..spaces.rkhs_function import RKHSFunction, build_rkhs_function

PREDICTION_NEIGHBOR_COUNT = 128
MIN_PREDICTION_NEIGHBOR_COUNT = 32
"""The rows on which a local prediction is conditioned. The first is divided by the number of coupled outputs."""

MAX_ITERATIVE_ORDER = 40_000
"""Without multipoles, a kernel product has quadratic cost, so an exact mean takes minutes beyond this order."""

SOLVE_TOL = 1e-6
RESIDUAL_TOL = 1e-4
"""The relative 2-norm and maximum of the residual of an iterative mean. More digits would not change a prediction."""


def plan_size(kernel: Kernel, problem: Problem) -> SizePlan:
    """Return the planner's limits on the size of a ridge fit of `problem`."""
    return plan_problem_size(System.from_problem(kernel, problem, 1.0))


def fit_exactly(kernel: Kernel, problem: Problem, reg: float) -> RKHSFunction:
    """Return the ridge fit at `reg`, whatever it costs."""
    return build_rkhs_function(solve_ridge(RidgeProblem(kernel, _restore_row_order(problem)), reg))


def fit_by_cost(
    kernel: Kernel, problem: Problem, *, reg: float | None = None, noise: Array | None = None
) -> RKHSFunction:
    """Return the ridge fit at `reg`, or the Gaussian process with the (T,) `noise` at a weight of 1.

    Where a direct solve is too expensive, the variances are local. The mean is local only if iteration is too.
    """
    problem = _restore_row_order(problem)
    ridge = RidgeProblem(kernel, problem)
    observation_noise = None if noise is None else compute_observation_noise(problem, noise)
    plan = plan_size(kernel, problem)
    neighbor_count = max(PREDICTION_NEIGHBOR_COUNT // plan.coupled_output_count, MIN_PREDICTION_NEIGHBOR_COUNT)
    row_count = len(problem.X)
    has_fast_product = DEFAULT_COST_MODEL.estimate_row_cost(ridge.build_system(1.0)) < row_count
    is_iterable = has_fast_product or row_count * plan.coupled_output_count <= MAX_ITERATIVE_ORDER
    if not plan.is_exact:
        ridge = replace(ridge, solve_tol=SOLVE_TOL, refinement_tol=RESIDUAL_TOL, residual_tol=RESIDUAL_TOL)
    if plan.is_exact or is_iterable:
        try:
            if observation_noise is None:
                assert reg is not None
                solution = solve_ridge(ridge, reg)
            else:
                solution = solve_gaussian_process(ridge, observation_noise)
        except ConvergenceError:
            pass  # the local fit needs no iteration
        else:
            return build_rkhs_function(solution, unit_noise=noise, neighbors=None if plan.is_exact else neighbor_count)
    return build_neighbor_function(solve_local(ridge, reg, neighbor_count, observation_noise), unit_noise=noise)


def _restore_row_order(problem: Problem) -> Problem:
    """Return `problem` in the caller's row order, in which a function lists its centers."""
    if problem.kept is None:
        return problem
    return problem.select_rows(np.argsort(problem.rows, kind="stable"))


def convert_alpha_to_reg(problem: Problem, alpha: float | Array) -> tuple[Problem, float]:
    """Return the problem and the `reg` of the `KernelRidge` penalty `alpha`. Per-output values become weights."""
    min_alpha = float(np.min(alpha))
    if np.ptp(alpha):
        problem = replace(problem, weights=problem.entry_weights * (min_alpha / alpha))
    return problem, min_alpha / problem.total_weight
