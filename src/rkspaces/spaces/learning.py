"""The Gaussian process whose kernel and noise maximize the marginal likelihood."""

from dataclasses import replace
from typing import Any

from .._checks import check_count
from ..data.conversion import copy_readonly
from ..data.problem import Problem, apply_noise
from ..data.training import TrainingData
from ..kernels.base import Kernel
from ..records import warn_unconverged
from ..solvers.likelihood.learn import LikelihoodSolution, compute_observation_noise, learn_hyperparameters
from ..solvers.ridge.local import solve_local
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.solve import solve_ridge
from .neighbor_function import build_neighbor_function
from .rkhs_function import RKHSFunction, build_rkhs_function


def learn_function(
    kernel: Kernel, data: TrainingData, *, bounds: Any = None, rank: Any = None, neighbors: Any = None, **options: Any
) -> RKHSFunction:
    """Return the fit at the maximum of the likelihood. `options` are those of the likelihood solver."""
    problem = data.problem
    if neighbors is not None:
        neighbors = check_count(neighbors, "neighbors")
        if rank is not None:  # a local prediction would solve for all outputs at every neighbor
            raise ValueError("rank and neighbors cannot be combined; omit rank to learn the full output matrix")
    result = learn_hyperparameters(
        kernel,
        problem,
        noise=None if data.noise is None else data.noise.repeat(data.stride, axis=-1),
        bounds=bounds,
        rank=rank,
        stride=data.stride,
        neighbors=neighbors,
        is_distributed=data.is_distributed,
        **options,
    )
    f = build_learned_function(
        problem,
        result,
        stride=data.stride,
        neighbors=neighbors,
        is_distributed=data.is_distributed,
        is_approximate=rank is not None,
    )
    if not result.converged:
        warn_unconverged(
            f"the log-likelihood was still rising at {result.log_likelihood:.6g} after {result.iteration_count} "
            "steps: raise max_iter, start from the kernel that was reached, or fix or bound some parameters"
        )
    return f


def build_learned_function(
    problem: Problem,
    result: LikelihoodSolution,
    *,
    stride: int = 1,
    neighbors: int | None = None,
    is_distributed: bool = False,
    is_approximate: bool = False,
) -> RKHSFunction:
    """Fit `problem` under the kernel and the noise of `result`: exactly, or locally on that many `neighbors`."""
    column_noise = compute_observation_noise(problem, result.noise, result.robust_weights)
    ridge = RidgeProblem(result.kernel, apply_noise(problem, column_noise), stride)
    reg = 1 / ridge.problem.total_weight
    noise = copy_readonly(column_noise[..., ::stride])  # that of the derivatives is in the weights
    unit_noise = result.noise[::stride] if noise.ndim > result.noise.ndim else None
    fields: dict[str, Any] = {"unit_noise": unit_noise, "log_likelihood": result.log_likelihood}
    progress: dict[str, Any] = {"converged": result.converged, "iterations": result.iteration_count}
    if neighbors is not None:
        local = solve_local(ridge, reg, neighbors, is_distributed=is_distributed, plan=result.vecchia_plan)
        local = replace(local, noise=noise)
        return build_neighbor_function(local, report=replace(local.report, **progress), **fields)
    solution = replace(solve_ridge(ridge, reg, reuse_factorization=True), noise=noise)
    report = replace(solution.report, approximate=is_approximate, **progress)
    return build_rkhs_function(solution, report=report, **fields)
