"""Ridge fits with an explicit cost model or factorization."""

from rkspaces.data.training import build_problem
from rkspaces.factorizations.iterative import IterationSettings, IterativeFactorization
from rkspaces.factorizations.operators import MatrixFreeOperator
from rkspaces.factorizations.planner import DEFAULT_COST_MODEL
from rkspaces.factorizations.vecchia_preconditioner import VecchiaPreconditioner
from rkspaces.solvers.ridge.problem import RidgeProblem
from rkspaces.solvers.ridge.solve import solve_ridge
from rkspaces.spaces.rkhs_function import build_rkhs_function


def build_ridge_problem(kernel, X, Y, weights=None, intercept=False, cost_model=DEFAULT_COST_MODEL):
    """Return the argument of `solve_ridge`."""
    return RidgeProblem(kernel, build_problem(X, Y, weights, intercept), cost_model=cost_model)


def fit_with_cost_model(cost_model, kernel, X, Y, reg, weights=None, intercept=False):
    """Return `RKHS(kernel).fit(...)` as planned with `cost_model`."""
    return build_rkhs_function(solve_ridge(build_ridge_problem(kernel, X, Y, weights, intercept, cost_model), reg))


def build_matrix_free_factorization(system, **preconditioner_options):
    """Return conjugate gradients whose iterations are so cheap that the planner never replaces them."""
    settings = IterationSettings(tolerance=1e-12, max_iterations=2000, fixed_cost=1e-12, column_cost=0)
    preconditioner = VecchiaPreconditioner(system, **preconditioner_options)
    return IterativeFactorization("conjugate gradients", MatrixFreeOperator(system), preconditioner, settings)
