"""The group lasso for an explicit design matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_number
from ...data.containers import compute_jointly
from ...data.conversion import check_finite, convert_array, convert_finite, is_certainly_finite
from ...data.labels import check_row_indexes, get_column_labels
from ...data.problem import Problem
from ...data.training import build_problem
from ...designs.planner import plan_matrix_design
from ...records import Array, Report
from .losses import resolve_loss
from .penalized import compute_penalized_fit
from .penalties import resolve_penalty
from .working_set import WorkingSetSolver


@dataclass(frozen=True, eq=False, repr=False)
class GroupLassoFit:
    """Hold the result of `group_lasso`.

    For a one-dimensional `Y`, the arrays have no axis of length T.

    Parameters
    ----------
    coef : ndarray of shape (m, T)
        The coefficients C, in the column orders of `D` and `Y`.
    intercept : ndarray of shape (T,)
        The intercept b, which is zero unless it was requested.
    support : ndarray of shape (s,)
        The ascending indices of the nonzero rows of `coef`.
    dual : ndarray of shape (n, T)
        The feasible dual point U that certifies ``report.gap``. Each row of ``D* U`` has a q-norm of at most
        ``W * reg``. For the squared loss, ``(Re <U, Y> - sum(|U|^2 / w) / 2) / W`` is a lower bound on the objective.
        U is the scaled weighted residual, unless the rounding error of `coef` makes that too inaccurate.
    report : Report
        The objective, the duality gap and the solver.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> fit = rk.group_lasso(np.eye(2), [3.0, 0.5], reg=0.5)
    >>> fit.support
    array([0])
    >>> fit.dual.round(3)
    array([1. , 0.5])
    """

    coef: Array
    intercept: Array
    support: Array
    dual: Array
    report: Report

    def __repr__(self) -> str:
        status = "" if self.report.converged else ", NOT CONVERGED"
        details = f"gap={self.report.gap:.1e}, solver={self.report.solver!r}{status}"
        return f"<GroupLassoFit: {len(self.support)} of {len(self.coef)} rows, {details}>"


def group_lasso(
    D: ArrayLike,
    Y: ArrayLike,
    reg: float,
    p: float = 2,
    solver: str = "auto",
    tol: float = 1e-6,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    loss: Any = "squared",
    penalty: Any = None,
    max_iter: int | None = None,
    warm_start: GroupLassoFit | ArrayLike | None = None,
) -> GroupLassoFit:
    """Solve the group lasso for a design matrix.

    The objective is ``sum_it w_it |(D C + b - Y)_it|^2 / (2 W) + reg * sum_j ||c_j||_p``, where ``c_j`` is row j of
    C, and ``W = sum_i max_t w_it``.

    Parameters
    ----------
    D : array-like of shape (n, m)
        The real or complex design matrix. A float64 or complex128 array is not copied.
    Y : array-like of shape (n, T) or (n,)
        The real or complex targets, with NaN for missing values. A row that is missing in both `D` and `Y` is ignored.
    reg : float
        The positive regularization strength. For ``p=2`` it equals `alpha` of scikit-learn's ``MultiTaskLasso``.
    p : float, default=2
        The exponent of the norm of each row of coefficients, from 1 to ``np.inf``.
    solver : {"auto", "cd", "newton", "semismooth", "general"}, default="auto"
        The solver for each working set.
    tol : float, default=1e-6
        The relative duality gap at which to stop.
    weights : array-like of shape (n,) or (n, T), optional
        The nonnegative weights w. Named columns are matched to those of `Y` by name.
    intercept : bool, default=False
        Whether to fit an unpenalized intercept b.
    loss : {"squared", "norm"}, Huber, NormLoss or Loss, default="squared"
        The loss on the residuals.
    penalty : Power or Penalty, optional
        A convex function to apply to the sum of the norms.
    max_iter : int, optional
        The maximum number of working-set rounds. The default is 200.
    warm_start : GroupLassoFit or array-like of shape (m, T) or (m,), optional
        The initial coefficients. They affect only the running time, and are ignored if their shape differs.

    Returns
    -------
    GroupLassoFit
        The coefficients, the intercept, a dual point and the report.

    Raises
    ------
    ValueError
        If an argument is invalid, if the row indexes of `D`, `Y` and `weights` differ, if `solver` does not support
        the problem, or if the scale of the data makes the objective overflow or underflow.
    MemoryError
        If a Newton step would exceed the memory limit.

    Warns
    -----
    ConvergenceWarning
        If the duality gap remains above `tol`.

    Notes
    -----
    A round costs O(n m T), and a Newton step on s rows O(s^3).

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> Y = np.array([[3.0, 4.0], [0.3, 0.4]])
    >>> rk.group_lasso(np.eye(2), Y, reg=0.5).coef.round(3)
    array([[2.4, 3.2],
           [0. , 0. ]])
    """
    p = check_number(p, "p", 1, ends="[]")
    matrix, problem = _convert_data(D, Y, weights, intercept)
    design = plan_matrix_design(matrix, problem)
    working_set = WorkingSetSolver(design, p, resolve_loss(loss, p), solver)
    coef_shape = (design.candidate_count, design.output_count)
    if warm_start is not None:
        given_coef = warm_start.coef if isinstance(warm_start, GroupLassoFit) else warm_start
        initial_coef = convert_finite(given_coef, "warm_start")
        if initial_coef.shape == (coef_shape[:1] if problem.flat else coef_shape):
            working_set.set_start(np.arange(design.candidate_count), initial_coef.reshape(coef_shape))
    fit = compute_penalized_fit(working_set, resolve_penalty(penalty), reg, tol, max_iter)

    coef = np.zeros(coef_shape, design.dtype)
    coef[fit.support] = fit.coef
    residual, _ = design.compute_residual(fit.support, fit.solution)
    dual = np.zeros((problem.given_rows, design.output_count), design.dtype)
    dual[problem.rows] = design.compute_dual_point(residual, fit.solution, working_set.loss)
    threshold = fit.reg * fit.penalty_derivative * design.total_weight
    dual /= max(1, fit.evaluation.scores.max() / threshold)
    outputs = 0 if problem.flat else slice(None)
    return GroupLassoFit(coef[:, outputs], fit.intercept[outputs], fit.support, dual[:, outputs], fit.report)


def _convert_data(D: Any, Y: Any, weights: Any, intercept: bool) -> tuple[Array, Problem]:
    """Return the observed rows of `D` as a finite matrix, and the validated targets and weights."""
    D, Y, weights = compute_jointly(D, Y, weights)
    check_row_indexes({"D": D, "Y": Y, "weights": weights})
    is_column_major = type(D) is np.ndarray and D.ndim == 2 and D.flags.f_contiguous and D.dtype.kind in "biufc"
    matrix = convert_array(D.T, "D").T if is_column_major else convert_array(D, "D")
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"D has shape {matrix.shape}, but must be (n, m) with at least one row and one column")
    targets = convert_array(Y, "Y")
    if targets.ndim and len(targets) != len(matrix):
        raise ValueError(f"Y has {len(targets)} rows, but D has {len(matrix)}; they must agree")
    problem = build_problem(np.zeros(len(matrix)), Y, weights, intercept)
    if not is_certainly_finite(matrix.T if is_column_major else matrix):
        empty_rows = np.isnan(matrix).all(axis=1) & np.isnan(targets.reshape(len(matrix), -1)).all(axis=1)
        check_finite(np.where(empty_rows[:, None], 0, matrix), "D", columns=get_column_labels(D))
    return matrix if problem.kept is None else matrix[problem.kept], problem
