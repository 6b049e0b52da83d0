"""The nearest-neighbor model that `RKHS.fit` and `RKHS.learn` return with `neighbors`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

from ..data.conversion import check_finite, copy_readonly
from ..kernels.base import Kernel
from ..records import Array
from ..solvers.ridge.local import LocalMean, LocalSolution, solve_local
from ..solvers.ridge.posterior import ExactPosterior
from ..solvers.ridge.problem import RidgeProblem
from .rkhs_checks import check_array_field, check_kernel_for_problem
from .rkhs_function import RKHSFunction, get_solution_fields


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NeighborFunction(RKHSFunction):
    """Represent a Gaussian process that predicts each point from the training rows near it (local kriging).

    Obtain one from `RKHS.fit` or `RKHS.learn` with ``neighbors=``. It evaluates, differentiates and saves like any
    `RKHSFunction`, and has `std`, `cov`, `noise` and `log_likelihood`. It is a different kernel expansion in each
    region, with jumps between regions, so it has no norm, no arithmetic and no leave-one-out residuals.

    Parameters
    ----------
    kernel, centers, coef, intercept, support, reg, report, flat, columns, output_names, date_columns : object
        The fields of `Function`. `coef` approximates the coefficients of the exact fit; predictions do not use it.
    gradient_coef, weights, fits_intercept, given_rows, known_noise, unit_noise, known_log_likelihood : object
        Fields of `RKHSFunction`.
    selection, posterior, shares_amplitude, neighbors : object
        The other fields of `RKHSFunction`. `neighbors` applies to the predictions too.
    targets : ndarray of shape (n_centers, n_columns)
        The training targets, with 0 for a missing value.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> X = np.random.default_rng(0).random((2000, 2))
    >>> f = rk.RKHS(rk.Matern(2.5)).fit(X, X[:, 0] * X[:, 1], noise=0.01, neighbors=32)
    >>> f([[0.5, 0.5]]).round(2), f.report.approximate
    (array([0.25]), True)
    """

    targets: Array

    def check_fields(self) -> None:
        """Check the fields of an `RKHSFunction`, and the targets.

        Raises
        ------
        ValueError
            If no fit with ``neighbors=`` has these fields.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).fit([0.0, 1.0, 2.0], [0.0, 1.0, 0.0], 0.1, neighbors=2).check_fields()
        """
        super().check_fields()
        if self.neighbors is None or not len(self.centers):
            raise ValueError("a NeighborFunction needs neighbors and at least one center")
        shape = len(self.centers), len(self.intercept) * self._stride
        check_finite(check_array_field(self.__getstate__(), "targets", ["f8", "c16"], [shape]), "targets")

    @cached_property
    def _mean(self) -> LocalMean:
        assert self.neighbors is not None
        return LocalMean(self._get_local_posterior(self.neighbors), self.targets - self._lift_intercept())

    def evaluate(self, points: Array) -> Array:
        return self._mean.compute_values(points)[:, :: self._stride] + self.intercept

    def differentiate(self, points: Array) -> Array:
        if self._stride == 1:
            return self._mean.compute_jacobian(points)
        return self._mean.compute_values(points).reshape(len(points), len(self.intercept), self._stride)[:, :, 1:]

    def _get_ridge_problem(self) -> RidgeProblem:
        return self._build_ridge_problem(self.targets)

    def _refit_kernel(self, kernel: Kernel, posterior: ExactPosterior | None) -> RKHSFunction:
        assert self.neighbors is not None
        ridge = self._get_ridge_problem()
        ridge = replace(ridge, kernel=check_kernel_for_problem(kernel, ridge.problem, ridge.stride))
        return build_neighbor_function(
            solve_local(ridge, self.reg, self.neighbors, self.known_noise), unit_noise=self.unit_noise
        )

    def _drop_fit(self) -> Self:
        return self

    def _refuse_operation(self, operation: str) -> NoReturn:
        raise ValueError(
            f"a fit with neighbors= is not one kernel expansion, so it does not support {operation}; "
            "fit again without neighbors"
        )

    def _get_exact_posterior(self) -> NoReturn:
        self._refuse_operation("exact leave-one-out residuals")

    def _check_update_options(self, weights: Any, noise: Any, gradients: Any) -> NoReturn:
        raise ValueError("a fit with neighbors= has no factorization to update; fit all rows again with neighbors=")

    def _align_operand(self, other: Self) -> NoReturn:
        self._refuse_operation("sums or inner products")

    def __mul__(self, number: complex) -> NoReturn:
        self._refuse_operation("multiplication")

    __rmul__ = __mul__

    def norm(self) -> NoReturn:
        self._refuse_operation("norm")

    def split(self, K: Kernel, domain: Any) -> NoReturn:
        self._refuse_operation("split")


def build_neighbor_function(
    solution: LocalSolution, *, log_likelihood: float | None = None, **fields: Any
) -> NeighborFunction:
    """Wrap the `solution` of a problem whose `rows` ascend. `fields` add to or replace the function's fields."""
    return NeighborFunction(
        known_log_likelihood=solution.log_likelihood if log_likelihood is None else log_likelihood,
        neighbors=solution.neighbor_count,
        targets=copy_readonly(solution.ridge.problem.Y),
        **get_solution_fields(solution) | fields,
    )
