"""The reproducing kernel Hilbert space of a positive semi-definite kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from .._checks import check_count, check_number
from ..data.conversion import convert_regs
from ..data.dataset import Dataset, build_dataset
from ..data.training import TrainingData, convert_training_data
from ..kernels.base import Kernel, bind_names, check_is_kernel
from ..selection.splits import plan_splits
from ..solvers.ridge.local import solve_local
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.restricted import (
    RestrictedProblem,
    solve_restricted,
    solve_restricted_path,
    solve_restricted_validated,
)
from ..solvers.ridge.solve import solve_gaussian_process, solve_path, solve_ridge
from ..solvers.ridge.validation import solve_validated
from .centers import summarize_with_centers
from .function import Path
from .learning import learn_function
from .neighbor_function import build_neighbor_function
from .rkhs_checks import check_definite, check_kernel_for_problem
from .rkhs_function import RKHSFunction, build_restricted_function, build_rkhs_function


@dataclass(frozen=True)
class RKHS:
    """Represent the Hilbert space of a kernel, for ridge fits, interpolants and Gaussian processes.

    Every fit is exact. It uses the cheapest solver that the kernel's structure allows, which ``report.solver`` names.

    Parameters
    ----------
    kernel : Kernel
        A positive semi-definite kernel, scalar or matrix-valued.

    Raises
    ------
    TypeError
        If `kernel` is not a `Kernel`.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> x = np.linspace(0, 3, 30)
    >>> f = rk.RKHS(rk.Matern(2.5)).fit(x, np.sin(x))
    >>> f([np.pi / 2]).round(3)
    array([1.])
    """

    kernel: Kernel

    def __post_init__(self) -> None:
        check_is_kernel(self.kernel)

    def fit(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        reg: float | None = None,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        noise: ArrayLike | None = None,
        gradients: ArrayLike | None = None,
        centers: ArrayLike | int | None = None,
        cv: Any = None,
        groups: ArrayLike | None = None,
        neighbors: int | None = None,
    ) -> RKHSFunction:
        """Minimize ``(1/W) sum_it w_it |f_t(x_i) - y_it|² + reg ||f||²``, where ``W = sum_i max_t w_it``.

        Per-output arguments are matched to the columns of `Y` by name if both have names, and row indexes must agree.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_inputs) or (n_samples,)
            The training inputs.
        Y : array-like of shape (n_samples, n_outputs) or (n_samples,)
            The targets, with NaN for a missing value.
        reg : float, optional
            The non-negative regularization strength; 0 interpolates. By default it is selected by exact leave-one-out,
            in which near-duplicate rows are held out together, or as `cv` and `groups` specify.
        weights : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The non-negative weights w. All are 1 by default.
        intercept : bool, default=False
            Whether to fit an unpenalized constant for each output.
        noise : float or array-like of shape (n_outputs,), (n_samples,) or (n_samples, n_outputs), optional
            Known standard deviations, in place of `reg` and `weights`.
        gradients : array-like of shape (n_samples, n_outputs, n_inputs), optional
            Observed derivatives, with NaN for a missing one. Each has the weight of its output.
        centers : int or array-like of shape (n_centers, n_inputs), optional
            The points to which the expansion is restricted, or the number of inputs to select for that. The data is
            then streamed, and may be memory-mapped or held by Dask.
        cv : int, splitter or iterable of (train, test) index pairs, optional
            The splits on which `reg` is selected. A splitter receives `X`, `Y` and `groups` as they were given.
        groups : array-like of shape (n_samples,), optional
            Labels of the rows that are held out together when `reg` is selected.
        neighbors : int, optional
            Approximate the fit by local kriging: each prediction is conditioned on about this many near rows. It needs
            `reg` or `noise`, and returns a `NeighborFunction`. With Dask inputs, the scheduler computes its likelihood.

        Returns
        -------
        RKHSFunction
            The minimizer. If `reg` was selected, ``report.validation`` holds the errors.

        Raises
        ------
        ValueError
            If an argument is invalid, or the kernel is not positive semi-definite.
        IllConditionedError
            If the system cannot be solved in double precision.
        MemoryError
            If the fit exceeds the memory limit.

        Notes
        -----
        For n rows and T outputs, a scalar kernel or ``k * A`` costs O(n³) for any T, and fully coupled outputs cost
        O((n T)³). Selecting `reg` costs about ten factorizations. With m `centers`, a fit costs O(n m²).
        With k `neighbors` it costs O(n k²), and each prediction at most O(k³).

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> x = np.linspace(0, 3, 30)
        >>> Y = np.column_stack([np.sin(x), 5 + np.cos(x)])
        >>> rk.RKHS(rk.Gaussian()).fit(x, Y, 1e-8, intercept=True)([1.0]).round(2)
        array([[0.84, 5.54]])
        """
        if reg is not None:
            reg = check_number(reg, "reg", ends="[)")
        _check_exclusive_options(reg=reg, weights=weights, noise=noise, cv=cv, groups=groups)
        selects_reg = reg is None and noise is None
        if neighbors is not None:
            neighbors = _check_neighbors(neighbors, centers, selects_reg)
        kernel, X = self.kernel.bind_table(X, Y)
        if centers is not None:
            dataset = build_dataset(X, Y, weights, intercept, noise=noise, gradients=gradients, groups=groups)
            restricted = _build_restricted_problem(kernel, dataset, centers, has_known_noise=noise is not None)
            if selects_reg:
                return build_restricted_function(solve_restricted_validated(restricted, cv))
            return build_restricted_function(solve_restricted(restricted, reg))
        data = convert_training_data(X, Y, weights, intercept, noise=noise, gradients=gradients, groups=groups)
        ridge = build_ridge_problem(kernel, data)
        if neighbors is not None:
            solution = solve_local(ridge, reg, neighbors, data.noise, is_distributed=data.is_distributed)
            return build_neighbor_function(solution)
        if data.noise is not None:
            return build_rkhs_function(solve_gaussian_process(ridge, data.noise))
        if reg is not None:
            return build_rkhs_function(solve_ridge(ridge, reg))
        plan = plan_splits(ridge.problem, data.resolve_cv(cv), data.groups, ridge.kernel)
        return build_rkhs_function(solve_validated(ridge, plan))

    def interpolate(
        self, X: ArrayLike, Y: ArrayLike, *, intercept: bool = False, gradients: ArrayLike | None = None
    ) -> RKHSFunction:
        """Find the function of minimal norm that takes the given values, and the given derivatives if any.

        The Gram matrix may be singular, as long as such a function exists.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_inputs) or (n_samples,)
            The inputs. A repeated input must have the same values each time.
        Y : array-like of shape (n_samples, n_outputs) or (n_samples,)
            The values, with NaN for a missing one.
        intercept : bool, default=False
            Whether to add a constant, which does not count in the norm, to each output.
        gradients : array-like of shape (n_samples, n_outputs, n_inputs), optional
            The derivatives, with NaN for a missing one.

        Returns
        -------
        RKHSFunction
            The interpolant. ``report.objective`` is its squared norm.

        Raises
        ------
        ValueError
            If an argument is invalid, or one input has two different values.
        IllConditionedError
            If no interpolant exists within double precision.

        Notes
        -----
        The cost is that of `fit` with a given ``reg``.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Matern(1.5)).interpolate([0.0, 1.0, 2.0], [1.0, 3.0, 2.0])([1.0]).round(6)
        array([3.])
        """
        return self.fit(X, Y, 0.0, intercept=intercept, gradients=gradients)

    def path(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        regs: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = False,
        gradients: ArrayLike | None = None,
        centers: ArrayLike | int | None = None,
    ) -> Path[RKHSFunction]:
        """Fit the same data at several values of ``reg``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_inputs) or (n_samples,)
            The training inputs.
        Y : array-like of shape (n_samples, n_outputs) or (n_samples,)
            The targets, with NaN for a missing value.
        regs : array-like of shape (n_regs,), optional
            Positive values. By default, 20 values over the eight decades below the mean of K(x, x).
        weights : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The non-negative weights of the observations.
        intercept : bool, default=False
            Whether to fit an unpenalized constant for each output.
        gradients : array-like of shape (n_samples, n_outputs, n_inputs), optional
            Observed derivatives, as for `fit`.
        centers : int or array-like of shape (n_centers, n_inputs), optional
            The points to which the expansion is restricted, or their number, as for `fit`.

        Returns
        -------
        Path
            The fits, in descending order of ``reg``.

        Raises
        ------
        ValueError
            If an argument is invalid, or the kernel is not positive semi-definite.
        IllConditionedError
            If one of `regs` is too small for double precision.

        Notes
        -----
        Many values share one O(n³) reduction of the Gram matrix, after which each costs O(n²).

        Examples
        --------
        >>> import rkspaces as rk
        >>> path = rk.RKHS(rk.Constant()).path([0.0, 1.0], [2.0, 4.0], [1.0, 2.0])
        >>> [f([0.5]).round(3) for f in path]
        [array([1.]), array([1.5])]
        """
        values = None if regs is None else convert_regs(regs)
        kernel, X = self.kernel.bind_table(X, Y)
        if centers is not None:
            dataset = build_dataset(X, Y, weights, intercept, gradients=gradients)
            restricted = _build_restricted_problem(kernel, dataset, centers, has_known_noise=False)
            return Path(tuple(map(build_restricted_function, solve_restricted_path(restricted, values))))
        ridge = build_ridge_problem(kernel, convert_training_data(X, Y, weights, intercept, gradients=gradients))
        fits = []
        for solution in solve_path(ridge, values):
            fits.append(build_rkhs_function(solution, cache_solution=False))
            del solution  # frees its factorization before the next one is built
        return Path(tuple(fits))

    def learn(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        intercept: bool = True,
        noise: ArrayLike | None = None,
        fixed: str | Iterable[str] | None = None,
        bounds: Mapping[str, Any] | None = None,
        restarts: int = 0,
        tied_noise: bool = False,
        tol: float = 1e-4,
        max_iter: int = 200,
        gradients: ArrayLike | None = None,
        robust: bool = False,
        rank: int | None = None,
        neighbors: int | None = None,
    ) -> RKHSFunction:
        """Fit a Gaussian process whose kernel parameters and noise maximize the marginal likelihood.

        The length scales, frequencies, amplitudes and matrices of this space's kernel are learned. Their given values
        are one starting point among several; a period also starts from the peaks of the periodogram.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_inputs) or (n_samples,)
            The training inputs.
        Y : array-like of shape (n_samples, n_outputs) or (n_samples,)
            The targets, with NaN for a missing value.
        weights : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The noise variance of an observation is that of its output divided by its weight.
        intercept : bool, default=True
            Whether to fit a constant for each output.
        noise : float or array-like of shape (n_outputs,), (n_samples,) or (n_samples, n_outputs), optional
            Known standard deviations, in place of `weights`. By default one is learned for each output.
        fixed : str or iterable of str, optional
            The names in ``kernel.parameters`` that keep their values.
        bounds : mapping, optional
            A pair (low, high) for names in ``kernel.parameters``, or for "noise".
        restarts : int, default=0
            The number of further searches from seeded random starting points, at most 10,000.
        tied_noise : bool, default=False
            Whether all outputs have the same noise.
        tol : float, default=1e-4
            A search stops when the predicted gain in log-likelihood is below this value.
        max_iter : int, default=200
            The maximum number of steps of a search.
        gradients : array-like of shape (n_samples, n_outputs, n_inputs), optional
            Observed derivatives, with NaN for a missing one. Each partial derivative gets its own noise level, unless
            `noise` is given, which then applies to them too, or `tied_noise` is true.
        robust : bool, default=False
            Whether to allow heavy-tailed noise, which downweights outliers. ``noise`` is then that of the inliers, and
            ``log_likelihood`` an expectation propagation estimate. Without evidence of outliers it has no effect.
        rank : int, optional
            Learn the matrix of a real kernel ``k * A`` as ``W W' + diag(a)``, where W has this many columns. The
            learned kernel has these two terms. It cannot be combined with `gradients` or `neighbors`.
        neighbors : int, optional
            Maximize the block Vecchia likelihood of all rows, in which each block is conditioned on this many near
            rows, and return a `NeighborFunction`. With Dask inputs, the scheduler computes the blocks.

        Returns
        -------
        RKHSFunction
            The posterior mean, with the learned ``kernel`` and ``noise``, and the ``log_likelihood`` at them and at its
            intercept.

        Raises
        ------
        ValueError
            If an argument is invalid, or the kernel is not positive semi-definite.
        MemoryError
            If the likelihood exceeds the memory limit.

        Warns
        -----
        ConvergenceWarning
            If the search reaches `max_iter`.

        Notes
        -----
        Each step costs about three factorizations, or O(n k²) for n rows with k `neighbors`. With T outputs and a
        `rank` r, it costs O((T + r³) n³), or O(n³ + T³) if no value is missing. `robust` takes about five searches.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> x = np.linspace(0, 6, 200)
        >>> y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=200)
        >>> rk.RKHS(rk.Matern(2.5)).learn(x, y).noise.round(1)
        array([0.1])
        """
        _check_exclusive_options(weights=weights, noise=noise)
        kernel, X = self.kernel.bind_table(X, Y)
        data = convert_training_data(X, Y, weights, intercept, noise=noise, gradients=gradients)
        return learn_function(
            check_kernel_for_problem(kernel, data.problem, data.stride),
            data,
            fixed=fixed,
            bounds=bounds,
            restarts=restarts,
            tied_noise=tied_noise,
            tol=tol,
            max_iter=max_iter,
            robust=robust,
            rank=rank,
            neighbors=neighbors,
        )

    def function(self, centers: ArrayLike, coef: ArrayLike, intercept: ArrayLike | None = None) -> RKHSFunction:
        """Build the function ``sum_j K(x, centers[j]) coef[j] + intercept``.

        Parameters
        ----------
        centers : array-like of shape (n_centers, n_inputs) or (n_centers,)
            The points of the expansion.
        coef : array-like of shape (n_centers, n_outputs) or (n_centers,)
            The coefficients.
        intercept : float or array-like of shape (n_outputs,), optional
            The constant term. Zero by default.

        Returns
        -------
        RKHSFunction
            The function, which holds copies of the arguments.

        Raises
        ------
        ValueError
            If an argument is invalid, or the kernel is not positive semi-definite.

        Notes
        -----
        The cost is linear in the size of the arguments.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [2.0], intercept=1.0)([0.0])
        array([3.])
        """
        f = RKHSFunction.from_arguments(self.kernel, centers, coef, intercept)
        check_definite(f.kernel, f.centers)
        return f

    def inner(self, f: RKHSFunction, g: RKHSFunction) -> complex:
        """Compute the inner product of two functions of this space, ignoring their intercepts.

        Parameters
        ----------
        f : RKHSFunction
            The argument in which the product is linear.
        g : RKHSFunction
            The argument in which the product is conjugate linear.

        Returns
        -------
        float or complex
            The inner product.

        Raises
        ------
        ValueError
            If a function is not of this space, or their inputs or outputs differ.

        Notes
        -----
        The cost is the product of the two numbers of centers.

        Examples
        --------
        >>> import rkspaces as rk
        >>> space = rk.RKHS(rk.Gaussian())
        >>> space.inner(space.function([0.0], [2.0]), space.function([0.0], [3.0]))
        6.0
        """
        return self._check_member(f, "f").inner(self._check_member(g, "g"))

    def norm(self, f: RKHSFunction) -> float:
        """Compute the norm of a function of this space, ignoring its intercept.

        Parameters
        ----------
        f : RKHSFunction
            The function.

        Returns
        -------
        float
            The norm.

        Raises
        ------
        ValueError
            If `f` is not a function of this space.

        Notes
        -----
        The cost is quadratic in the number of centers.

        Examples
        --------
        >>> import rkspaces as rk
        >>> space = rk.RKHS(rk.Gaussian())
        >>> space.norm(space.function([0.0], [-2.0]))
        2.0
        """
        return self._check_member(f, "f").norm()

    def _check_member(self, f: Any, name: str) -> RKHSFunction:
        is_function = isinstance(f, RKHSFunction)
        if not is_function or f.kernel != bind_names(self.kernel, f.columns, f.output_names, f.centers.shape[1]):
            raise ValueError(f"{name} is {f!r}, but must be a function of {self!r}")
        return f


def build_ridge_problem(kernel: Kernel, data: TrainingData) -> RidgeProblem:
    """Check `kernel` against `data`, and return the problem of an exact fit."""
    return RidgeProblem(check_kernel_for_problem(kernel, data.problem, data.stride), data.problem, data.stride)


def _build_restricted_problem(
    kernel: Kernel, dataset: Dataset, centers: Any, *, has_known_noise: bool
) -> RestrictedProblem:
    summary, points = summarize_with_centers(kernel, dataset, centers)
    kernel = kernel.bind_inputs(points, "centers")
    check_definite(kernel, points)
    return RestrictedProblem(kernel, dataset, summary, points, has_known_noise, dataset.output_noise)


def _check_neighbors(neighbors: Any, centers: Any, selects_reg: bool) -> int:
    neighbor_count = check_count(neighbors, "neighbors")
    if centers is not None:
        raise ValueError("neighbors and centers are different approximations, so they cannot be given together")
    if selects_reg:
        raise ValueError("neighbors needs reg or noise; to estimate the noise, use learn(X, Y, neighbors=...)")
    return neighbor_count


def _check_exclusive_options(*, weights: Any, noise: Any, reg: Any = None, cv: Any = None, groups: Any = None) -> None:
    if noise is not None and (reg is not None or weights is not None):
        raise ValueError("noise replaces reg and weights, so it cannot be given with them")
    if (cv is not None or groups is not None) and (reg is not None or noise is not None):
        raise ValueError("cv and groups choose reg, so they cannot be given with reg or noise")
