"""The entry points of sparse kernel fits: one fit, a regularization path, and least-norm interpolation."""

from dataclasses import replace

import numpy as np

from ..._progress import track_items
from ...data.problem import Problem, merge_interpolation_rows
from ...designs.target_scale import check_target_scale
from ...kernels.base import Kernel
from ...kernels.domains import Domain
from ...records import Array, IllConditionedError, Validation, warn_unconverged
from .exchange import fit_in_domain
from .least_norm import MAX_RELATIVE_RESIDUAL, find_least_norm_interpolant
from .model import SparseModel, build_model
from .penalized import compute_equivalent_reg, compute_penalized_fit
from .penalties import NormPenalty
from .working_set import WorkingSetSolver

DEFAULT_PATH_LENGTH = 50
DEFAULT_MIN_REG_RATIO = 1e-3
"""The default path has this many values of reg, from reg_max down to this fraction of it."""


def fit_sparse(
    working_set: WorkingSetSolver,
    reg: float,
    *,
    penalty: NormPenalty | None = None,
    tol: float = 1e-6,
    max_iter: int | None = None,
    domain: Domain | None = None,
    solver: str = "auto",
    validation: Validation | None = None,
) -> SparseModel:
    """Solve at `reg` from the current state of `working_set`, and record `validation` in the report.

    With a validated `domain`, centers may also lie anywhere in it, and `solver` names the inner solver for them.
    """
    if domain is None:
        return build_model(working_set, compute_penalized_fit(working_set, penalty, reg, tol, max_iter), validation)
    return fit_in_domain(working_set, reg, domain, penalty, solver, tol, max_iter, validation)


def fit_path(
    working_set: WorkingSetSolver,
    regs: Array | None = None,
    *,
    penalty: NormPenalty | None = None,
    tol: float = 1e-6,
    max_iter: int | None = None,
) -> list[SparseModel]:
    """Solve at each of the descending `regs`. The default path has the same models under every `penalty`."""
    is_default_path = regs is None
    if regs is None:
        reg_max = working_set.compute_reg_max() or 1.0
        regs = reg_max * np.geomspace(1, DEFAULT_MIN_REG_RATIO, DEFAULT_PATH_LENGTH)
    working_set.design.prepare_path(len(regs))
    models = []
    for value in track_items(regs.tolist(), "Sparse path"):
        reg = compute_equivalent_reg(working_set, penalty, value, tol) if is_default_path else value
        models.append(fit_sparse(working_set, reg, penalty=penalty, tol=tol, max_iter=max_iter))
    return models


def fit_interpolant(kernel: Kernel, problem: Problem, centers: Array | None, p: float, tol: float) -> SparseModel:
    """Return the interpolant of least norm with centers among `centers`, or else among the inputs."""
    problem = merge_interpolation_rows(problem)
    check_target_scale(problem.Y)
    interpolant = find_least_norm_interpolant(kernel, problem, centers, p, tol)
    if not interpolant.relative_residual <= MAX_RELATIVE_RESIDUAL:
        raise IllConditionedError(
            f"the best function found on these centers has a relative residual of {interpolant.relative_residual:.1e}. "
            "Either no interpolant exists, or the kernel is too ill-conditioned for double precision: use fit, add "
            "centers, shorten the length scale or use a less smooth kernel"
        )
    if not interpolant.report.converged:
        warn_unconverged(
            f"the interpolant's norm is proved minimal only to a gap of {interpolant.gap:.2g}, above tol={tol:g}, "
            "because of rounding error: raise tol, shorten the length scale or use a less smooth kernel"
        )
    support = interpolant.support
    candidates = problem.X if centers is None else centers
    return SparseModel(
        kernel=kernel,
        p=p,
        centers=candidates[support],
        coef=interpolant.coef,
        intercept=interpolant.intercept.copy(),
        fits_intercept=problem.intercept,
        support=problem.rows[support] if centers is None else support,
        reg=0.0,
        report=replace(interpolant.report, restricted=centers is not None),
    )
