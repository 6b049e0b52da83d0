"""The functions of an `RKBS`."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from ..data.problem import Problem, get_label_fields
from ..data.training import build_problem
from ..kernels.domains import Domain
from ..linalg.arrays import compute_row_norms
from ..records import Bounds
from ..solvers.lasso.certificates import bound_relaxed_objective, bound_space_gap
from ..solvers.lasso.model import SparseModel
from ..solvers.lasso.refit import refit_model, refit_on_design
from ..theory.domains import validate_domain
from ..theory.supremum import StoppingCriteria
from .function import Function, merge_centers
from .sparse_arguments import convert_sparse_data

MODEL_FIELDS = tuple(field.name for field in fields(SparseModel))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SparseFunction(Function):
    """Represent a function f(x) = sum_j K(x, z_j) c_j + b of `RKBS(kernel, p)`.

    It is immutable, and stores its centers but no other training data. The methods of `RKBS` create it, and each
    parameter is an attribute.

    Parameters
    ----------
    kernel : Kernel
        The kernel K.
    centers : ndarray of shape (s, d)
        The centers z_j.
    coef : ndarray of shape (s, T)
        The coefficients c_j.
    intercept : ndarray of shape (T,)
        The intercept b.
    support : ndarray of shape (s,) or None
        The indices of the centers in `X`, or in `centers` if that was given.
    reg : float or None
        The regularization strength of the fit.
    report : Report or None
        The objective, the duality gap and the solver of the fit.
    flat : bool
        Whether predictions omit the output axis, as after a fit to a one-dimensional `Y`.
    columns : tuple of length d or None
        The column labels that a table of inputs must have.
    output_names : tuple of length T or None
        The column labels of `Y`.
    date_columns : tuple of int
        The indices of the inputs that were given as dates.
    p : float
        The exponent of the norm.
    loss : Huber, NormLoss, Loss or None
        The loss of the fit, with None for the squared loss.
    penalty : Power, Penalty or None
        The function of the norm that the fit penalized, with None for the norm itself.
    fits_intercept : bool
        Whether the fit had an intercept.

    Notes
    -----
    The function takes O(s (d + T)) memory, and a prediction costs s kernel evaluations.

    Examples
    --------
    >>> import rkspaces as rk
    >>> f = rk.RKBS(rk.Gaussian()).fit([0.0], [[3.0, 4.0]], reg=1.0)
    >>> f([0.0]).round(3)
    array([[2.4, 3.2]])
    """

    p: float = 2.0
    loss: Any = None
    penalty: Any = None
    fits_intercept: bool = False

    space_fields: ClassVar[tuple[str, ...]] = ("kernel", "p")

    def norm(self) -> float:
        """Compute the norm sum_j ||c_j||_p over the distinct centers, excluding the intercept.

        Returns
        -------
        float
            The norm.

        Notes
        -----
        The cost is O(s (d log s + T)) for s centers.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKBS(rk.Gaussian()).function([0.0, 1.0], [[3.0, 4.0], [0.0, 1.0]]).norm()
        6.0
        """
        _, coef = merge_centers(self.centers, self.coef)
        _, exponent = math.frexp(abs(coef).max(initial=0))
        scale = math.ldexp(1.0, exponent - 1)  # a power of two keeps the squares in range without rounding error
        return scale * float(compute_row_norms(coef / scale, self.p).sum())

    def space_gap(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        domain: Domain,
        *,
        weights: ArrayLike | None = None,
        tol: float = 1e-6,
        effort: float = 1.0,
    ) -> Bounds:
        """Bound the relative duality gap of this fit against its candidates and all centers in a domain.

        For an admissible kernel this is the gap of the report. The objective of an interpolant is its norm.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs of the fit.
        Y : array-like of shape (n, T) or (n,)
            The targets of the fit. Named columns are matched to the outputs by name.
        domain : Box, Reals or Points
            The set of additional centers.
        weights : array-like of shape (n,) or (n, T), optional
            The weights of the fit.
        tol : float, default 1e-6
            The difference between the two bounds at which to stop.
        effort : float, default 1.0
            The evaluation budget, in units of 5e9 kernel values.

        Returns
        -------
        Bounds
            No function has an objective below 1 - `upper` times that of this one. `at` is the point that violates
            the optimality condition most.

        Raises
        ------
        ValueError
            If the data does not match the function, or the function has no `reg` and does not interpolate `Y`.
        TypeError
            If `domain` is not a domain.

        Notes
        -----
        With the squared loss, the cost is one round of `RKBS.fit` and O(n T) for each point searched, within
        `effort`. With another loss it is that of a fit over the domain.

        Examples
        --------
        >>> import rkspaces as rk
        >>> X, y = [0.4, 0.6], [1.0, 1.0]
        >>> f = rk.RKBS(rk.Gaussian(0.2)).fit(X, y, reg=0.1)
        >>> f.space_gap(X, y, rk.Box(0, 1)).at.round(2)
        array([0.5])
        """
        criteria = StoppingCriteria(tol, effort)
        problem = self._build_certificate_problem(X, Y, weights)
        domain = validate_domain(domain, self.kernel, problem.X.shape[1])
        return bound_space_gap(self._build_merged_model(), problem, domain, criteria)

    def relaxed_bound(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        domain: Domain,
        *,
        weights: ArrayLike | None = None,
        tol: float = 1e-6,
        effort: float = 1.0,
    ) -> Bounds:
        """Bound the minimum objective over centers anywhere in a domain, by the relaxed representer theorem.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs of the fit.
        Y : array-like of shape (n, T) or (n,)
            The targets of the fit. Named columns are matched to the outputs by name.
        domain : Box, Reals or Points
            The set in which the centers may lie.
        weights : array-like of shape (n,) or (n, T), optional
            The weights of the fit.
        tol : float, default 1e-6
            The relative tolerance of the Lebesgue constant.
        effort : float, default 1.0
            The evaluation budget, in units of 5e9 kernel values.

        Returns
        -------
        Bounds
            `lower` is the minimum objective with centers at `X`, divided by the Lebesgue constant of `X`. `upper` is
            the objective of this function.

        Raises
        ------
        ValueError
            If the fit had a `penalty`, the data does not match the function, or the function has no `reg` and does
            not interpolate `Y`.
        IllConditionedError
            If the Gram matrix of `X` is singular in double precision.

        Notes
        -----
        The cost is that of `RKBS.lebesgue_constant`: O(n^3), and O(n^2) for each point searched.

        Examples
        --------
        >>> import rkspaces as rk
        >>> X, y = [0.0, 0.3, 0.6], [1.0, -1.0, 2.0]
        >>> f = rk.RKBS(rk.Gaussian(0.3)).fit(X, y, reg=0.01)
        >>> bounds = f.relaxed_bound(X, y, rk.Box(-0.5, 1))
        >>> round(bounds.upper / bounds.lower, 2)
        1.87
        """
        if self.penalty is not None:
            raise ValueError(
                f"penalty is {self.penalty!r}, but the relaxed representer theorem needs the norm itself; use space_gap"
            )
        criteria = StoppingCriteria(tol, effort)
        problem = self._build_certificate_problem(X, Y, weights)
        domain = validate_domain(domain, self.kernel, problem.X.shape[1])
        return bound_relaxed_objective(self._build_merged_model(), problem, domain, criteria)

    def refit(self, X: ArrayLike, Y: ArrayLike, *, weights: ArrayLike | None = None) -> SparseFunction:
        """Fit the same centers again without shrinkage, with an intercept if this function has one.

        For the squared loss this is least squares, and the result has `reg` 0. Any other loss is kept, and is
        minimized with 1e-6 times the `reg` of this function.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The inputs, which may differ from those of the original fit.
        Y : array-like of shape (n, T) or (n,)
            The targets, with NaN for missing values. Named columns are matched to the outputs by name.
        weights : array-like of shape (n,) or (n, T), optional
            Non-negative weights.

        Returns
        -------
        SparseFunction
            A function with the same `centers` and `support`.

        Raises
        ------
        ValueError
            If the data is invalid, or its columns do not match those of the function.

        Notes
        -----
        Least squares costs O(n s^2) for s centers, by QR.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKBS(rk.Gaussian()).fit([0.0], [[3.0, 4.0]], reg=1.0)
        >>> f.refit([0.0], [[3.0, 4.0]]).coef.round(3)
        array([[3., 4.]])
        """
        model = build_sparse_model(self)
        if not len(self.centers):
            problem = self._build_problem(X, Y, weights, self._has_intercept)
            return build_sparse_function(refit_model(model, problem), problem)
        data = convert_sparse_data(
            self.kernel, X, Y, weights, self._has_intercept, self.centers, self.loss, reference=self
        )
        return build_sparse_function(refit_on_design(model, data.design), data.problem)

    @property
    def _has_intercept(self) -> bool:
        return self.fits_intercept or bool(self.intercept.any())

    def _build_problem(self, X: ArrayLike, Y: ArrayLike, weights: ArrayLike | None, intercept: bool) -> Problem:
        problem = build_problem(X, Y, weights, intercept, reference=self)
        self.kernel.check_points(problem.X)
        return problem

    def _build_certificate_problem(self, X: ArrayLike, Y: ArrayLike, weights: ArrayLike | None) -> Problem:
        intercept = self.fits_intercept if self.reg else self._has_intercept
        return self._build_problem(X, Y, weights, intercept)

    def _build_merged_model(self) -> SparseModel:
        centers, coef = merge_centers(self.centers, self.coef)
        return replace(build_sparse_model(self), centers=centers, coef=coef, support=None)


def build_sparse_function(model: SparseModel, problem: Problem) -> SparseFunction:
    """Wrap a solver's `model` as a function with the labels of `problem`."""
    return SparseFunction(**{name: getattr(model, name) for name in MODEL_FIELDS}, **get_label_fields(problem))


def build_sparse_model(function: SparseFunction) -> SparseModel:
    """Return the record of `function` that the solvers take."""
    return SparseModel(**{name: getattr(function, name) for name in MODEL_FIELDS})
