"""The Banach space of kernel expansions with a group-lasso norm."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from .._checks import check_count, check_number
from ..data.conversion import convert_regs
from ..data.training import build_problem
from ..kernels.base import Kernel, check_is_kernel
from ..kernels.domains import Domain
from ..selection.splits import SplitPlan
from ..solvers.lasso.fit import fit_interpolant, fit_path, fit_sparse
from ..solvers.lasso.losses import resolve_loss
from ..solvers.lasso.model import set_warm_start
from ..solvers.lasso.penalized import compute_equivalent_reg, compute_penalized_reg_max
from ..solvers.lasso.penalties import resolve_penalty
from ..solvers.lasso.validation import cross_validate_streamed_fit, validate_in_memory
from ..solvers.lasso.working_set import WorkingSetSolver
from ..theory.domains import validate_domain
from .certificates import Certificates
from .function import Path
from .sparse_arguments import bind_kernel_and_centers, convert_sparse_data, convert_warm_start
from .sparse_function import SparseFunction, build_sparse_function

__all__ = ["RKBS", "SparseFunction"]


@dataclass(frozen=True)
class RKBS(Certificates):
    """Define the Banach space of the functions f(x) = sum_j K(x, z_j) c_j with the norm sum_j ||c_j||_p.

    Its fits keep few centers, which all outputs share if p > 1.

    Parameters
    ----------
    kernel : Kernel
        Any kernel. It need be neither symmetric nor positive definite.
    p : float, default 2.0
        The exponent of the norm of each center's coefficients, from 1 to infinity.

    Raises
    ------
    TypeError
        If `kernel` is not a kernel.
    ValueError
        If `p` is not in [1, inf].

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> space = rk.RKBS(rk.Exponential(0.2))
    >>> x = np.linspace(0, 1, 11)
    >>> Y = space.function([0.3, 0.8], [[1.0, 2.0], [-1.0, 1.0]])(x)
    >>> space.fit(x, Y, reg=1e-6).centers.ravel().round(1)
    array([0.3, 0.8])
    """

    kernel: Kernel
    p: float = 2.0

    def __post_init__(self) -> None:
        check_is_kernel(self.kernel)
        object.__setattr__(self, "p", check_number(self.p, "p", 1, ends="[]"))

    def fit(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        reg: float | None = None,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        centers: ArrayLike | int | None = None,
        domain: Domain | None = None,
        loss: Any = "squared",
        penalty: Any = None,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: SparseFunction | None = None,
        cv: Any = None,
        groups: ArrayLike | None = None,
    ) -> SparseFunction:
        """Minimize ``(1/2W) sum_it w_it |f_t(x_i) - y_it|² + reg ||f||``, where ``W = sum_i max_t w_it``.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs.
        Y : array-like of shape (n, T) or (n,)
            The real or complex targets, with NaN for missing values.
        reg : float, optional
            The positive regularization strength. By default it is selected by cross-validation along a path, and
            `report.validation` holds the errors.
        weights : array-like of shape (n,) or (n, T), optional
            Non-negative weights. Named columns are matched to those of `Y` by name.
        intercept : bool, default False
            Whether to fit an unpenalized constant for each output.
        centers : array-like of shape (m, d) or int, optional
            The candidate centers instead of the inputs, or how many to select. Large data is then streamed.
        domain : Box, Reals or Points, optional
            Centers may also lie anywhere in this set, and `report.gap` is the gap against all of them.
        loss : {"squared", "norm"}, Huber, NormLoss or Loss, default "squared"
            The loss on the residuals.
        penalty : Power or Penalty, optional
            A convex increasing function phi, to penalize reg * phi(||f||) instead of reg * ||f||.
        solver : {"auto", "cd", "newton", "semismooth", "general"}, default "auto"
            The inner solver.
        tol : float, default 1e-6
            The duality gap over all candidates, divided by the objective, at which to stop.
        max_iter : int, optional
            The maximum number of working-set rounds of a fit, 200 by default.
        warm_start : Function, optional
            The initial function. It affects the time, not the result.
        cv : int, splitter or iterable of (train, test) index arrays, optional
            The cross-validation splits, if `reg` is not given. The default is five folds.
        groups : array-like of shape (n,), optional
            Labels of the rows that are held out together, if `reg` is not given.

        Returns
        -------
        SparseFunction
            The fitted function, with the duality gap in its `report`.

        Raises
        ------
        ValueError
            If an argument is invalid, the row indexes of the arguments disagree, or the sum of the squares of `Y` is
            outside [1e-280, 1e280].
        MemoryError
            If the working set would exceed the memory limit.

        Warns
        -----
        ConvergenceWarning
            If the fit stops at a gap above `tol`.

        Notes
        -----
        A round costs one product with the n x m Gram matrix, and a Newton step on s centers costs O(s^3).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> x = np.linspace(0, 1, 50)
        >>> Y = np.column_stack([np.sin(6 * x), np.cos(6 * x)])
        >>> f = rk.RKBS(rk.Gaussian(0.2)).fit(x, Y, reg=1e-3)
        >>> f.report.converged, len(f.centers) < 15
        (True, True)
        >>> f([0.25]).round(1)
        array([[1. , 0.1]])
        """
        tol = check_number(tol, "tol")
        max_iter = None if max_iter is None else check_count(max_iter, "max_iter")
        penalty = resolve_penalty(penalty)
        loss = resolve_loss(loss, self.p)
        if reg is not None:
            reg = check_number(reg, "reg")
            if cv is not None or groups is not None:
                raise ValueError(f"reg is {reg:g}, but cv and groups are used only to select reg; omit either")
        design, problem, plan_splits = convert_sparse_data(
            self.kernel, X, Y, weights, intercept, centers, loss, groups=groups, allow_streaming=domain is None
        )
        start = convert_warm_start(warm_start, problem)
        if domain is not None:
            domain = validate_domain(domain, design.kernel, problem.X.shape[1])

        working_set = WorkingSetSolver(design, self.p, loss, solver)
        validation = None
        if reg is None:
            splits = plan_splits(cv)
            if isinstance(splits, SplitPlan):
                curve = validate_in_memory(working_set, problem, splits, solver, tol)
            else:
                curve = cross_validate_streamed_fit(working_set, splits, solver, tol)
            validation = curve.validation
            reg = compute_equivalent_reg(working_set, penalty, curve.best_reg, tol)
        if start is not None:
            set_warm_start(working_set, *start)
        model = fit_sparse(
            working_set,
            reg,
            penalty=penalty,
            tol=tol,
            max_iter=max_iter,
            domain=domain,
            solver=solver,
            validation=validation,
        )
        return build_sparse_function(model, problem)

    def reg_max(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        centers: ArrayLike | int | None = None,
        loss: Any = "squared",
        penalty: Any = None,
    ) -> float:
        """Compute the smallest `reg` for which all coefficients of `fit` are zero.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs.
        Y : array-like of shape (n, T) or (n,)
            The real or complex targets, with NaN for missing values.
        weights : array-like of shape (n,) or (n, T), optional
            Non-negative weights. Named columns are matched to those of `Y` by name.
        intercept : bool, default False
            Whether to fit an unpenalized constant for each output.
        centers : array-like of shape (m, d) or int, optional
            The candidate centers instead of the inputs, or how many to select. Large data is then streamed.
        loss : {"squared", "norm"}, Huber, NormLoss or Loss, default "squared"
            The loss on the residuals.
        penalty : Power or Penalty, optional
            A convex increasing function phi, to penalize reg * phi(||f||) instead of reg * ||f||.

        Returns
        -------
        float
            The value of `reg`. It is infinite if the derivative of `penalty` at 0 is zero.

        Raises
        ------
        ValueError
            If an argument is invalid, the row indexes of the arguments disagree, or the sum of the squares of `Y` is
            outside [1e-280, 1e280].

        Notes
        -----
        The cost is one product with the n x m Gram matrix.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKBS(rk.Gaussian()).reg_max([0.0], [[3.0, 4.0]])
        5.0
        """
        penalty = resolve_penalty(penalty)
        loss = resolve_loss(loss, self.p)
        data = convert_sparse_data(self.kernel, X, Y, weights, intercept, centers, loss)
        return compute_penalized_reg_max(WorkingSetSolver(data.design, self.p, loss), penalty)

    def path(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        regs: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        centers: ArrayLike | int | None = None,
        loss: Any = "squared",
        penalty: Any = None,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
    ) -> Path[SparseFunction]:
        """Compute a certified `fit` for each value of `reg`, each warm-started from the previous ones.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs.
        Y : array-like of shape (n, T) or (n,)
            The real or complex targets, with NaN for missing values.
        regs : array-like of shape (k,), optional
            Positive values in any order. The default is 50 log-spaced values from `reg_max` down to 1e-3 times it,
            or, with a `penalty`, the values that give those same functions.
        weights : array-like of shape (n,) or (n, T), optional
            Non-negative weights. Named columns are matched to those of `Y` by name.
        intercept : bool, default False
            Whether to fit an unpenalized constant for each output.
        centers : array-like of shape (m, d) or int, optional
            The candidate centers instead of the inputs, or how many to select. Large data is then streamed.
        loss : {"squared", "norm"}, Huber, NormLoss or Loss, default "squared"
            The loss on the residuals.
        penalty : Power or Penalty, optional
            A convex increasing function phi, to penalize reg * phi(||f||) instead of reg * ||f||.
        solver : {"auto", "cd", "newton", "semismooth", "general"}, default "auto"
            The inner solver.
        tol : float, default 1e-6
            The duality gap over all candidates, divided by the objective, at which to stop.
        max_iter : int, optional
            The maximum number of working-set rounds of a fit, 200 by default.

        Returns
        -------
        Path of SparseFunction
            The fits, in descending order of `reg`.

        Raises
        ------
        ValueError
            If an argument is invalid, the row indexes of the arguments disagree, or the sum of the squares of `Y` is
            outside [1e-280, 1e280].
        MemoryError
            If the working set would exceed the memory limit.

        Warns
        -----
        ConvergenceWarning
            If a fit stops at a gap above `tol`.

        Notes
        -----
        Each value typically costs one to three rounds of `fit`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> path = rk.RKBS(rk.Gaussian()).path([0.0], [[3.0, 4.0]], regs=[1.0, 5.0, 3.0])
        >>> [round(f.norm(), 3) for f in path]
        [0.0, 2.0, 4.0]
        """
        tol = check_number(tol, "tol")
        max_iter = None if max_iter is None else check_count(max_iter, "max_iter")
        descending_regs = None if regs is None else convert_regs(regs)
        penalty = resolve_penalty(penalty)
        loss = resolve_loss(loss, self.p)
        data = convert_sparse_data(self.kernel, X, Y, weights, intercept, centers, loss)
        working_set = WorkingSetSolver(data.design, self.p, loss, solver)
        models = fit_path(working_set, descending_regs, penalty=penalty, tol=tol, max_iter=max_iter)
        return Path(tuple(build_sparse_function(model, data.problem) for model in models))

    def interpolate(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        *,
        centers: ArrayLike | None = None,
        intercept: bool = False,
        tol: float = 1e-6,
    ) -> SparseFunction:
        """Compute the function of least norm that interpolates the data.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs.
        Y : array-like of shape (n, T) or (n,)
            The real or complex targets, with NaN for missing values.
        centers : array-like of shape (m, d), optional
            The candidate centers instead of the inputs.
        intercept : bool, default False
            Whether to add an unpenalized constant for each output.
        tol : float, default 1e-6
            The relative duality gap at which to stop.

        Returns
        -------
        SparseFunction
            The interpolant. `report.objective` is its norm, and `report.gap` bounds the fraction by which that can
            exceed the minimum.

        Raises
        ------
        ValueError
            If an argument is invalid, equal inputs have different targets, or the sum of the squares of `Y` is
            outside [1e-280, 1e280].
        IllConditionedError
            If no function on the candidates interpolates the data in double precision.

        Warns
        -----
        ConvergenceWarning
            If the proved gap is above `tol`.

        Notes
        -----
        An invertible Gram matrix determines the interpolant, and costs one linear solve. Otherwise the cost is that
        of about eight fits.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKBS(rk.Exponential()).interpolate([0.0, 1.0], [1.0, 3.0])
        >>> f([0.0, 1.0]).round(6)
        array([1., 3.])
        """
        tol = check_number(tol, "tol")
        kernel, X = self.kernel.bind_table(X, Y)
        problem = build_problem(X, Y, None, intercept)
        kernel, candidates = bind_kernel_and_centers(kernel, problem, centers)
        return build_sparse_function(fit_interpolant(kernel, problem, candidates, self.p, tol), problem)

    def function(self, centers: ArrayLike, coef: ArrayLike, intercept: ArrayLike | None = None) -> SparseFunction:
        """Build the function of this space with the given expansion.

        Parameters
        ----------
        centers : array-like of shape (s, d) or (s,)
            The centers z_j.
        coef : array-like of shape (s, T) or (s,)
            The coefficients c_j.
        intercept : float or array-like of shape (T,), optional
            A constant for each output, zero by default.

        Returns
        -------
        SparseFunction
            The function, which holds copies of the arrays.

        Raises
        ------
        ValueError
            If an array is not finite, or the shapes do not match each other or the kernel.

        Notes
        -----
        The cost is O(s (d + T)).

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKBS(rk.Gaussian()).function([0.0], [2.0], intercept=1.0)
        >>> f([0.0])
        array([3.])
        """
        return SparseFunction.from_arguments(self.kernel, centers, coef, intercept, p=self.p)
