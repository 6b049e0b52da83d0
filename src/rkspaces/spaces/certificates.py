"""Properties of a group-lasso space that need no fit. `RKBS` inherits these methods."""

from numpy.typing import ArrayLike

from .._checks import check_count
from ..data.conversion import convert_points
from ..data.labels import check_labels_equal, find_label_order, get_column_labels
from ..kernels.base import Kernel, bind_names
from ..kernels.domains import Domain
from ..records import Bounds, Verdict
from ..theory.admissibility import check_admissibility
from ..theory.domains import bind_to_domain, validate_domain
from ..theory.kappa import bound_kappa
from ..theory.lebesgue import LebesgueValues, bound_lebesgue_constant, evaluate_lebesgue_function
from ..theory.supremum import StoppingCriteria
from .dual import DualFunction, DualSpace
from .function import Function


class Certificates:
    """Compute the quantities of "Vector-valued Reproducing Kernel Banach Spaces with Group Lasso Norms"."""

    kernel: Kernel
    p: float

    @property
    def dual(self) -> DualSpace:
        """The space B#: expansions in the transposed kernel, under the supremum of the q-norm."""
        return DualSpace(self.kernel, self.p)

    def pair(self, f: Function, g: DualFunction) -> complex:
        """Evaluate the bilinear form (9) of a function of this space and a function of its `dual`.

        The form is ``sum_j f(x_j).T @ b_j`` over the centers x_j and coefficients b_j of `g`. Nothing is conjugated.

        Parameters
        ----------
        f : SparseFunction
            A function of this space, without an intercept.
        g : DualFunction
            A function of `dual`.

        Returns
        -------
        float or complex
            The value, which is a float if the kernel and both functions are real.

        Raises
        ------
        TypeError
            If `f` or `g` has another type.
        ValueError
            If they belong to another space or differ in shape, or if `f` has an intercept.

        Notes
        -----
        The cost is one evaluation of `f` at the centers of `g`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> space = rk.RKBS(rk.Exponential())
        >>> space.pair(space.function([0.0], [2.0]), space.dual.function([0.0], [3.0]))
        6.0
        """
        if isinstance(f, DualFunction) or not isinstance(f, Function) or not isinstance(g, DualFunction):
            raise TypeError(
                "pair takes a function of the space and then one of its `dual`, "
                f"but got a {type(f).__name__} and a {type(g).__name__}"
            )
        for name, function in (("f", f), ("g", g)):
            kernel = bind_names(self.kernel, function.columns, function.output_names, function.centers.shape[1])
            if function.kernel != kernel or getattr(function, "p", None) != self.p:
                raise ValueError(f"{name} is {function!r}, but must have the kernel {self.kernel!r} and p={self.p!r}")
        f_shape = f.centers.shape[1], f.coef.shape[1]
        g_shape = g.centers.shape[1], g.coef.shape[1]
        if f_shape != g_shape:
            raise ValueError(f"f and g have {f_shape} and {g_shape} (inputs, outputs), which must agree")
        check_labels_equal(g.columns, f.columns, "g")
        output_order = find_label_order(g.output_names, f.output_names, "g")
        if output_order is not None and not f.kernel.is_scalar:
            raise ValueError(f"g has the outputs {g.output_names}, but must have {f.output_names}, in that order")
        if f.intercept.any():
            raise ValueError("f has an intercept, which is no part of the space; use space.function(f.centers, f.coef)")
        dual_coef = g.coef if output_order is None else g.coef[:, output_order]
        return (f.evaluate(g.centers) * dual_coef).sum().item()

    def kappa(self, domain: Domain, outputs: int | None = None) -> Bounds:
        """Bound the constant of (A2), the largest norm of K(x, z) as an operator from l_p to l_q.

        Every function of the space satisfies ``||f(x)||_q <= kappa ||f||`` (Proposition 3.1).

        Parameters
        ----------
        domain : Box, Points or Reals
            The set over which x and z range.
        outputs : int, optional
            The number of outputs T. For p > 2 the constant of a scalar kernel grows with it. The default is the
            kernel's own number.

        Returns
        -------
        Bounds
            The bounds, with the maximizing pair (x, z) as `at`.

        Raises
        ------
        ValueError
            If the kernel is not defined on `domain`, or does not have that number of `outputs`.

        Notes
        -----
        The value is in closed form for a stationary positive definite kernel, and needs a search otherwise.

        Examples
        --------
        >>> import rkspaces as rk
        >>> round(rk.RKBS(2 * rk.Gaussian()).kappa(rk.Reals(1)).upper, 6)
        2.0
        """
        domain = validate_domain(domain, self.kernel)
        kernel = bind_to_domain(self.kernel, domain)
        outputs = kernel.get_block_size(domain.dimension) if outputs is None else check_count(outputs, "outputs")
        kernel.check_outputs(outputs, domain.dimension)
        return bound_kappa(kernel, self.p, domain, outputs)

    def admissibility(self, domain: Domain) -> Verdict:
        """Decide whether the kernel is admissible (Definition 2.3), so that centers off the data never help.

        Parameters
        ----------
        domain : Box, Points or Reals
            The input set.

        Returns
        -------
        Verdict
            The verdict, with those of the axioms "A1" to "A4" as `parts`. A witness against (A4) lists nodes,
            followed by a point at which their Lebesgue function exceeds 1.

        Raises
        ------
        ValueError
            If the kernel is not defined on `domain`.

        Notes
        -----
        A proof is immediate; a search for a witness takes up to a few seconds.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKBS(rk.Exponential()).admissibility(rk.Box(0, 1)).holds
        True
        """
        domain = validate_domain(domain, self.kernel)
        return check_admissibility(bind_to_domain(self.kernel, domain), self.p, domain)

    def lebesgue_function(self, X: ArrayLike, Z: ArrayLike) -> LebesgueValues:
        """Bound the Lebesgue function of (A4) for the nodes `X` at the points `Z`.

        Its value at z is the norm of the expansion on the nodes that interpolates one center of norm 1 at z.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            Distinct nodes.
        Z : array-like of shape (m, d) or (m,)
            Evaluation points.

        Returns
        -------
        LebesgueValues
            The (m,) arrays `lower` and `upper`. They are equal for ``k * A``, for p = 1, and for real kernels with
            p = inf and up to ten outputs, unless the Gram matrix is ill-conditioned.

        Raises
        ------
        IllConditionedError
            If the Gram matrix of the nodes is singular.

        Notes
        -----
        The cost is O(n³ + m n²), or O((n + m) log n) for a first-order Markov kernel in one input.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKBS(rk.Exponential()).lebesgue_function([0.0, 1.0], [0.5]).upper.round(3)
        array([0.887])
        """
        kernel, X = self.kernel.bind_table(X)
        nodes = convert_points(X)
        kernel = kernel.bind_inputs(nodes)
        Z = kernel.encode_categories(Z, nodes.shape[1])
        points = convert_points(Z, "Z", dimension=nodes.shape[1], columns=get_column_labels(X), allow_empty=True)
        kernel.check_points(points, "Z")
        return evaluate_lebesgue_function(kernel, self.p, nodes, points)

    def lebesgue_constant(self, X: ArrayLike, domain: Domain, *, tol: float = 1e-6, effort: float = 1.0) -> Bounds:
        """Bound the supremum of `lebesgue_function` over a domain, which is beta in Theorem 6.2.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            Distinct nodes.
        domain : Box, Points or Reals
            The set over which the supremum is taken.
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
        IllConditionedError
            If the Gram matrix of the nodes is singular.

        Notes
        -----
        The cost is O(n³) and a branch-and-bound search limited by `effort`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> round(rk.RKBS(rk.Exponential()).lebesgue_constant([0.0, 1.0], rk.Reals(1)).upper, 6)
        1.0
        """
        kernel, X = self.kernel.bind_table(X)
        nodes = convert_points(X)
        kernel = kernel.bind_inputs(nodes)
        domain = validate_domain(domain, kernel, nodes.shape[1])
        return bound_lebesgue_constant(kernel, self.p, nodes, domain, StoppingCriteria(tol, effort))
