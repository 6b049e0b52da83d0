"""The space B# that pairs with an RKBS: its functions and their supremum norm."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..data.problem import get_label_fields, merge_interpolation_rows
from ..data.training import build_problem
from ..kernels.base import Kernel
from ..kernels.domains import Domain
from ..linalg.arrays import compute_conjugate_exponent, stack_outputs, unstack_outputs
from ..records import Array, Bounds
from ..theory.domains import validate_domain
from ..theory.lebesgue import factorize_node_gram
from ..theory.sections import build_adjoint_norm
from ..theory.supremum import StoppingCriteria, bound_supremum
from .function import Function


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DualFunction(Function):
    """Represent the function ``g(z) = sum_j K(x_j, z).T @ b_j`` of the space B#.

    The x_j are `centers` and the b_j are `coef`; the transpose does not conjugate. Instances come from
    ``RKBS.dual.function`` and ``RKBS.dual.interpolate``.

    Parameters
    ----------
    kernel : Kernel
        The kernel K.
    centers : ndarray of shape (s, d)
        The points x_j.
    coef : ndarray of shape (s, T)
        The coefficients b_j.
    intercept : ndarray of shape (T,)
        Zeros.
    support, reg, report : None
        Unused fields of `Function`.
    flat, columns, output_names, date_columns : optional
        The shape and the labels of the data, as in `Function`.
    p : float
        The exponent of the paired `RKBS`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> g = rk.RKBS(rk.Exponential()).dual.function([0.0], [2.0])
    >>> g([0.0])
    array([2.])
    """

    p: float

    space_fields: ClassVar[tuple[str, ...]] = ("kernel", "p")

    def evaluate(self, points: Array) -> Array:
        return self.kernel.apply_adjoint(self.centers, points, self.coef.conj()).conj()

    def differentiate(self, points: Array) -> Array:
        if not self.kernel.is_hermitian:
            raise ValueError("a function of B# has a jacobian only if the kernel is known to be symmetric (Hermitian)")
        return self.kernel.compute_jacobian(points, self.centers, self.coef.conj()).conj()

    def norm(self, domain: Domain, *, tol: float = 1e-6, effort: float = 1.0) -> Bounds:
        """Bound the supremum of ``||g(z)||_q`` over a domain, where q is conjugate to p (Proposition 3.2).

        Parameters
        ----------
        domain : Box, Points or Reals
            The set over which z ranges.
        tol : float, default=1e-6
            Relative distance at which the two bounds are accepted.
        effort : float, default=1.0
            Evaluation budget of the search; one unit takes a few seconds.

        Returns
        -------
        Bounds
            The bounds. `upper` is infinite if the kernel declares no bound from which to prove one.

        Raises
        ------
        ValueError
            If `domain` has another dimension than the centers.

        Notes
        -----
        The cost is that of a branch-and-bound search limited by `effort`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> g = rk.RKBS(rk.Exponential()).dual.function([0.0], [2.0])
        >>> round(g.norm(rk.Reals(1)).upper, 4)
        2.0
        """
        domain = validate_domain(domain, self.kernel, self.centers.shape[1])
        precision = StoppingCriteria(tol, effort)
        if not len(self.centers):
            return Bounds(0.0, 0.0)
        sections = build_adjoint_norm(self.kernel, self.centers, self.coef.conj(), compute_conjugate_exponent(self.p))
        return bound_supremum(sections, domain, precision)


@dataclass(frozen=True)
class DualSpace:
    """Represent B#, the expansions in the transposed kernel under the supremum norm.

    Attributes
    ----------
    kernel : Kernel
        The kernel of the paired `RKBS`.
    p : float
        Its exponent.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.RKBS(rk.Exponential(), p=1).dual.p
    1.0
    """

    kernel: Kernel
    p: float

    def function(self, centers: ArrayLike, coef: ArrayLike) -> DualFunction:
        """Build the function ``z -> sum_j K(centers[j], z).T @ coef[j]``.

        Parameters
        ----------
        centers : array-like of shape (s, d) or (s,)
            The expansion points.
        coef : array-like of shape (s, T) or (s,)
            Their coefficients.

        Returns
        -------
        DualFunction
            The function. Building it costs O(s (d + T)).

        Raises
        ------
        ValueError
            If the shapes disagree or an entry is not finite.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKBS(rk.Exponential()).dual.function([0.0], [2.0])([1.0]).round(3)
        array([0.736])
        """
        return DualFunction.from_arguments(self.kernel, centers, coef, p=self.p)

    def interpolate(self, X: ArrayLike, Y: ArrayLike) -> DualFunction:
        """Interpolate data with centers at the inputs.

        For an admissible kernel it has the least norm of all interpolants in B#, that of the largest row of `Y`.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            Inputs.
        Y : array-like of shape (n, T) or (n,)
            Targets. A row is either complete or entirely missing.

        Returns
        -------
        DualFunction
            The interpolant.

        Raises
        ------
        ValueError
            If a row of `Y` is partially observed.
        IllConditionedError
            If the Gram matrix is singular.

        Notes
        -----
        The cost is O(n³ T³), or O(n³) for a scalar kernel.

        Examples
        --------
        >>> import rkspaces as rk
        >>> g = rk.RKBS(rk.Exponential()).dual.interpolate([0.0, 1.0], [1.0, 3.0])
        >>> g([0.0, 1.0]).round(6)
        array([1., 3.])
        """
        kernel, X = self.kernel.bind_table(X, Y)
        problem = merge_interpolation_rows(build_problem(X, Y))
        if problem.weights is not None:
            row, column = np.argwhere(problem.entry_weights == 0)[0]
            raise ValueError(
                f"Y[{problem.rows[row]}, {column}] is NaN, but dual.interpolate needs whole rows without missing values"
            )
        kernel = kernel.bind_inputs(problem.X)
        kernel.check_outputs(problem.Y.shape[1], problem.X.shape[1])
        coef = _solve_transposed_system(kernel, problem.X, problem.Y)
        intercept = np.zeros(coef.shape[1])
        labels = get_label_fields(problem)
        return DualFunction(kernel=kernel, p=self.p, centers=problem.X, coef=coef, intercept=intercept, **labels)


def _solve_transposed_system(kernel: Kernel, X: Array, Y: Array) -> Array:
    """Return the b with sum_j K(x_j, x_i).T @ b_j = y_i."""
    width = kernel.get_block_size(X.shape[1])
    solution = factorize_node_gram(kernel, X).solve_transposed_system(stack_outputs(Y, width))
    return unstack_outputs(solution, width)
