"""Models with a given number of centers."""

from numpy.typing import ArrayLike

from .._checks import check_count, check_flag, check_number
from ..data.conversion import convert_queries, reshape_points
from ..data.training import build_problem
from ..kernels.base import Kernel, check_is_kernel
from ..records import Array
from ..solvers.centers.fit import fit_compressed_model, solve_compressed_ridge
from ..solvers.centers.pivoting import select_center_rows
from .function import Function
from .rkhs_checks import check_definite
from .rkhs_function import build_restricted_function
from .sparse_function import build_sparse_function


def choose_centers(kernel: Kernel, X: ArrayLike, n_centers: int) -> Array:
    """Select distinct rows of `X` whose kernel functions nearly span those of all rows.

    The centers are the pivots of a partial Cholesky factorization of the Gram matrix, selected to leave a small
    residual trace. Beyond the numerical rank, and for a kernel that is not known to be positive semidefinite,
    farthest-point sampling is used. The result is deterministic.

    Parameters
    ----------
    kernel : Kernel
        The kernel that measures the similarity of the points.
    X : array-like of shape (n, d) or (n,)
        The points. Entirely empty rows of a table are ignored.
    n_centers : int
        The number of centers, m. If `X` has fewer distinct rows, all of them are returned.

    Returns
    -------
    ndarray of shape (m, d)
        The centers, in decreasing order of importance.

    Raises
    ------
    ValueError
        If `X` is empty, not finite or outside the kernel's domain, or `n_centers` is not a positive integer.
    MemoryError
        If the Cholesky factor exceeds the memory limit.

    Notes
    -----
    The cost is O(n m²). A large `X` is replaced by a sample of about 20 rows for each center.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> X = np.random.default_rng(0).uniform(size=(200, 2))
    >>> rk.choose_centers(rk.Gaussian(0.3), X, 10).shape
    (10, 2)
    """
    kernel, X = check_is_kernel(kernel).bind_table(X)
    points = reshape_points(convert_queries(X).points, "X")
    center_count = check_count(n_centers, "n_centers")
    kernel = kernel.bind_inputs(points, "X")
    return points[select_center_rows(kernel, points, center_count)]


def compress(
    kernel: Kernel,
    X: ArrayLike,
    Y: ArrayLike,
    n_centers: int,
    *,
    move: bool = False,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    reg: float = 0.0,
    max_iter: int = 100,
) -> Function:
    """Fit a function with at most `n_centers` centers and a low weighted squared error.

    Forward selection takes the centers from `X` one at a time, each with the largest reduction of the error, and stops
    early if no further center reduces it. This is a heuristic, so `report.gap` is None.

    Parameters
    ----------
    kernel : Kernel
        Any kernel. It must be positive semidefinite if `reg` is positive.
    X : array-like of shape (n, d) or (n,)
        Training inputs.
    Y : array-like of shape (n, T) or (n,)
        Targets, with NaN for missing values.
    n_centers : int
        The maximum number of centers, m.
    move : bool, default False
        Whether to optimize the locations of the centers after the selection. `support` is then None.
    weights : array-like of shape (n,) or (n, T), optional
        Non-negative weights of the squared errors.
    intercept : bool, default False
        Whether to fit an unpenalized constant for each output.
    reg : float, default 0.0
        The coefficient of a penalty on the squared RKHS norm, as in `RKHS.fit`, which limits overfitting.
    max_iter : int, default 100
        The maximum number of L-BFGS iterations that move the centers.

    Returns
    -------
    Function
        A function of `RKBS(kernel)`, or of `RKHS(kernel)` if `reg` is positive.

    Raises
    ------
    ValueError
        If an argument is invalid, or the kernel does not match the inputs and outputs.
    MemoryError
        If the columns of the candidates exceed the memory limit.

    Notes
    -----
    Selection among c candidates costs O(n c m), and an iteration of moving O(n m (m + d T)). Both use a sample if
    there are many rows; the final coefficients are fitted to all rows.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> X = np.linspace(0, 6, 200)
    >>> f = rk.compress(rk.Gaussian(1.5), X, np.sin(X), 6, move=True)
    >>> len(f.centers)
    6
    >>> f([1.0]).round(2)
    array([0.84])
    """
    center_count = check_count(n_centers, "n_centers")
    max_iter = check_count(max_iter, "max_iter")
    if not check_flag(move, "move"):
        max_iter = 0
    reg = check_number(reg, "reg", ends="[)")
    kernel, X = check_is_kernel(kernel).bind_table(X, Y)
    problem = build_problem(X, Y, weights, intercept)
    kernel = kernel.bind_inputs(problem.X, "X")
    kernel.check_outputs(problem.Y.shape[1], problem.X.shape[1])
    if not reg:
        return build_sparse_function(fit_compressed_model(kernel, problem, center_count, max_iter), problem)
    check_definite(kernel, problem.X)
    solution, support = solve_compressed_ridge(kernel, problem, center_count, reg, max_iter)
    return build_restricted_function(solution, support=support)
