"""The functions of a reproducing kernel Hilbert space, and their construction from the solvers' records."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import check_count, check_flag
from .._resources import require_memory, split_range
from ..data.conversion import convert_groups, copy_readonly
from ..data.problem import Problem, get_label_fields, interleave_gradients, separate_gradients
from ..data.training import convert_training_data
from ..kernels.base import Kernel, check_is_kernel
from ..kernels.domains import Domain
from ..linalg.gaussian import combine_real_samples, draw_standard_normal
from ..records import Array
from ..selection.grouping import find_near_duplicates
from ..selection.splits import bucket_groups_by_size, encode_groups
from ..solvers.ridge.local import LocalPosterior, LocalSolution, estimate_local_prior_scales
from ..solvers.ridge.posterior import ExactPosterior, Posterior
from ..solvers.ridge.problem import RESIDUAL_TOL, RidgeProblem, lift_kernel
from ..solvers.ridge.restricted import RestrictedSolution
from ..solvers.ridge.restricted_posterior import RestrictedPosterior
from ..solvers.ridge.sampling import SampleRequest
from ..solvers.ridge.scaling import compute_common_scale, is_in_range
from ..solvers.ridge.solve import RidgeSolution, solve_ridge
from ..solvers.ridge.update import extend_gaussian_process, recover_targets, solve_with_kernel, solve_with_rows
from ..solvers.ridge.value_posterior import ValuePosterior, build_exact_posterior
from ..theory.refinement.difference import compute_kernel_difference
from .function import MIN_QUERY_BLOCK_SIZE, Function, merge_centers
from .refinement import bind_to_function, check_refinement
from .refinement_record import Selection
from .rkhs_checks import check_fit_fields, check_kernel_for_problem

REFACTORIZATION_RESIDUAL_TOL = 100 * RESIDUAL_TOL
"""A fit that passed its residual check must not fail it by rounding when its system is factorized again."""
COVARIANCE_COPY_COUNT = 3
"""The number of matrices of the covariance's size that `cov` holds at once."""
SAMPLE_COPY_COUNT = 2
"""The number of arrays of the samples' size that `draw_samples` holds at once."""


@dataclass(eq=False)
class FitCache:
    """The state of an exact fit that can be computed again from the function's fields."""

    ridge: RidgeProblem | None = None
    posterior: ExactPosterior | None = None
    local_posterior: LocalPosterior | None = None
    noise: Array | None = None
    log_likelihood: float | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RKHSFunction(Function):
    """Represent ``f(x) = sum_j K(x, z_j) c_j + b``, with the norm ``||f||² = sum_ij c_i* K(z_i, z_j) c_j``.

    Obtain one from the methods of `RKHS`. The centers, coefficients and weights of a fit determine its training data,
    unless it was made with ``centers=``.

    Parameters
    ----------
    kernel, centers, coef, intercept, support, reg, report, flat, columns, output_names, date_columns : object
        The fields of `Function`.
    gradient_coef : ndarray of shape (n_centers, n_outputs, n_inputs), optional
        For a fit with ``gradients``, the coefficients of the derivatives of K(x, z_j) with respect to z_j.
    weights : ndarray of shape (n_centers, 1) or (n_centers, n_columns), optional
        The weights of the observations, with 0 for a missing value. None if all are 1.
    fits_intercept : bool, default=False
        Whether the intercept was fitted.
    given_rows : int, default=0
        The number of training rows, including those without weight.
    known_noise : ndarray of shape (n_outputs,) or (n_centers, n_outputs), optional
        The standard deviations of the training values, if they were given or learned.
    unit_noise : ndarray of shape (n_outputs,), optional
        The value of `noise`, where the other fields do not determine it.
    known_log_likelihood : float, optional
        The value of `log_likelihood`, if the fit computed it.
    selection : Selection, optional
        The steps of `select_refinement`.
    posterior : RestrictedPosterior, optional
        For a fit with ``centers=``, the arrays from which `std` and `cov` are computed.
    shares_amplitude : bool, default=False
        Whether `std` and `cov` use one amplitude for all outputs, as they do for a model file of format 1.
    neighbors : int, optional
        The number of near rows on which `std` and `cov` condition by default. None conditions on all rows.

    Examples
    --------
    >>> import rkspaces as rk
    >>> f = rk.RKHS(rk.Gaussian()).fit([0.0, 1.0, 2.0], [0.0, 1.0, 0.0], noise=0.1)
    >>> f([1.0]).round(2), f.std([1.0]).round(2)
    (array([0.97]), array([0.1]))
    """

    gradient_coef: Array | None = None
    weights: Array | None = None
    fits_intercept: bool = False
    given_rows: int = 0
    known_noise: Array | None = field(default=None, metadata={"stored_name": "noise"})
    unit_noise: Array | None = None
    known_log_likelihood: float | None = field(default=None, metadata={"stored_name": "log_likelihood"})
    selection: Selection | None = None
    posterior: RestrictedPosterior | None = None
    shares_amplitude: bool = False
    neighbors: int | None = None
    _cache: FitCache = field(default_factory=FitCache, init=False)

    @property
    def noise(self) -> Array | None:
        """The (n_outputs,) standard deviations of a new observation of weight 1: given, learned or implied by `reg`.

        The shape is (n_centers, n_outputs) if the fit was given a noise for each row; with ``centers=``, which keeps no
        rows, the value is then None. It is None without a fit, and NaN if the data does not determine it.
        """
        if self.unit_noise is not None:
            return self.unit_noise
        if self.known_noise is not None:
            return self.known_noise
        if self._cache.noise is None and (noise := self._estimate_noise()) is not None:
            self._cache.noise = copy_readonly(noise)
        return self._cache.noise

    @property
    def log_likelihood(self) -> float | None:
        """The log marginal likelihood of the training data under the prior of `std`, at the fitted intercept.

        It is None if the function is not a fit, or has ``centers=``. Unless the fit computed it, the first access does:
        that takes a direct factorization if the fit was iterative or loaded, and can raise `MemoryError`.
        """
        if self.known_log_likelihood is not None:
            return self.known_log_likelihood
        if self._cache.log_likelihood is None and self._holds_data:
            self._cache.log_likelihood = self._get_exact_posterior().compute_log_likelihood()
        return self._cache.log_likelihood

    def check_fields(self) -> None:
        """Check the fields of a `Function`, and those of a ridge fit."""
        super().check_fields()
        check_fit_fields(self.__getstate__(), self._stride)

    def evaluate(self, points: Array) -> Array:
        """Compute the values at checked points, including the terms of `gradient_coef`."""
        if self.gradient_coef is None or not len(points):
            return super().evaluate(points)
        blocks = split_range(len(points), MIN_QUERY_BLOCK_SIZE)
        values = [self._evaluate_lifted_outputs(points[rows])[:, :: self._stride] + self.intercept for rows in blocks]
        return np.concatenate(values)

    def differentiate(self, points: Array) -> Array:
        """Compute the derivatives at checked points, including the terms of `gradient_coef`."""
        if self.gradient_coef is None:
            return super().differentiate(points)
        return self._evaluate_lifted_outputs(points).reshape(len(points), len(self.intercept), self._stride)[:, :, 1:]

    def inner(self, other: Self) -> complex:
        """Compute the inner product with another function of the same space, ignoring the intercepts.

        Parameters
        ----------
        other : RKHSFunction
            The second argument, in which the product is conjugate linear. Named outputs are matched by name.

        Returns
        -------
        float or complex
            The inner product.

        Raises
        ------
        ValueError
            If `other` has another kernel, or other inputs or outputs.

        Notes
        -----
        The cost is the product of the two numbers of centers.

        Examples
        --------
        >>> import rkspaces as rk
        >>> space = rk.RKHS(rk.Gaussian())
        >>> round(space.function([0.0], [1.0]).inner(space.function([1.0], [1.0])), 3)
        0.607
        """
        other = self._align_operand(other)
        stride = max(self._stride, other._stride)
        values = lift_kernel(self.kernel, stride).apply_gram(other.centers, self.centers, self._lift_coef(stride))
        return np.vdot(other._lift_coef(stride), values).item()

    def norm(self) -> float:
        """Compute the norm in the Hilbert space, ignoring the intercept.

        Returns
        -------
        float
            The norm.

        Notes
        -----
        The cost is quadratic in the number of centers.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [-3.0]).norm()
        3.0
        """
        coef = self._lift_coef(self._stride)
        scale = 1.0
        if not is_in_range(abs(np.vdot(coef, coef)) ** 0.5):
            scale = compute_common_scale(abs(coef).max(axis=0, initial=0))
            coef = coef / scale
        values = lift_kernel(self.kernel, self._stride).apply_gram(self.centers, self.centers, coef)
        return scale * max(float(np.vdot(coef, values).real), 0.0) ** 0.5

    def std(self, X: ArrayLike, include_noise: bool = False, neighbors: int | None = None) -> Array:
        """Compute the posterior standard deviation of the function, or of a new observation.

        After a fit with ``noise``, or `RKHS.learn`, the prior covariance is K. After a fit by ``reg``, it is K times
        the maximum-likelihood amplitude of each group of outputs that K couples; with a scalar kernel, each output has
        its own. An intercept has a flat prior.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points.
        include_noise : bool, default=False
            Whether to add the variance `noise` squared, that of a new observation of weight 1.
        neighbors : int, optional
            Condition each point on about this many near rows. The result is never below that for all rows. By default
            it is the function's own `neighbors`.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs) or (n_queries,)
            The standard deviations, in the shape of ``f(X)``.

        Raises
        ------
        ValueError
            If `X` is invalid, the function is not a fit, or the data does not determine an amplitude. With
            `include_noise`, also if the fit was given a noise for each row.

        Notes
        -----
        Each point costs one solve: O(n²) for n rows with a dense factorization, or O(m²) with m given centers.
        With k `neighbors` it costs at most O(k³ + k log n).

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).fit([0.0, 1.0], [0.0, 1.0], noise=0.1)
        >>> f.std([0.0, 10.0]).round(2)
        array([0.1, 1. ])
        >>> f.std([0.0], include_noise=True).round(2)
        array([0.14])
        """
        if neighbors is not None:
            neighbors = check_count(neighbors, "neighbors")

        def compute_std(points: Array) -> Array:
            noise = self._get_included_noise(include_noise)
            posterior = self._get_posterior(neighbors)
            std = posterior.compute_std(points)[:, :: self._get_result_stride(posterior)]
            return std if noise is None else np.hypot(std, noise)

        return self._map_queries(compute_std, X)

    def std_jacobian(self, X: ArrayLike) -> Array:
        """Compute the derivative of `std`, without the noise, with respect to each input.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs, n_inputs) or (n_queries, n_inputs)
            The derivatives, in the shape of ``f.jacobian(X)``. They are 0 where `std` is 0.

        Raises
        ------
        ValueError
            If `std` would raise it, or the kernel has no derivative.

        Notes
        -----
        The cost is about three times that of `std`. In a series of n rows it is O(n) for each point.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).fit([0.0], [1.0], noise=0.1)
        >>> f.std_jacobian([1.0]).round(3)
        array([[0.457]])
        """

        def differentiate_std(points: Array) -> Array:
            posterior = self._get_posterior()
            if not len(points):
                return np.empty((0, len(self.intercept), points.shape[1]))
            return posterior.compute_std_jacobian(points, self._stride)

        return self._map_queries(differentiate_std, X)

    def cov(self, X: ArrayLike, Z: ArrayLike | None = None, include_noise: bool = False) -> Array:
        """Compute the posterior covariance of the values at some points, under the prior that `std` describes.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points of the rows.
        Z : array-like of shape (n_others, n_inputs) or (n_others,), optional
            The points of the columns, for a cross-covariance. By default they are `X`.
        include_noise : bool, default=False
            Whether to add `noise` squared to the diagonal, as for one new observation at each point. Observations at
            `X` and at `Z` have independent noise, so it does not change a cross-covariance.

        Returns
        -------
        ndarray of shape (n_queries * n_outputs, n_others * n_outputs)
            The covariance matrix. Row or column ``i * n_outputs + t`` belongs to point i and output t.

        Raises
        ------
        ValueError
            If `Z` is invalid, or `std` would raise it.
        MemoryError
            If the matrix exceeds the memory limit.

        Notes
        -----
        The cost is that of `std`, plus O(n n_queries n_others) for n rows.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).fit([0.0, 1.0], [0.0, 1.0], noise=0.1)
        >>> f.cov([10.0, 11.0]).round(2)
        array([[1.  , 0.61],
               [0.61, 1.  ]])
        >>> f.cov([10.0], [11.0, 12.0]).round(2)
        array([[0.61, 0.14]])
        """
        points = self.convert_queries(X)
        if Z is not None:
            return self._compute_cross_covariance(points, self._convert_second_queries(Z))
        noise = self._get_included_noise(include_noise)
        posterior = self._get_posterior()
        stride = self._get_result_stride(posterior)
        self._require_covariance_memory(len(points), len(points), stride)
        if not len(points):
            return np.empty((0, 0), self.kernel.dtype)
        covariance = posterior.compute_covariance(points)[::stride, ::stride]
        covariance = covariance + covariance.conj().T
        covariance /= 2
        if noise is not None:
            covariance[np.diag_indices_from(covariance)] += np.tile(noise**2, len(points))
        return covariance.real if self.kernel.is_real else covariance

    def draw_samples(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        *,
        include_noise: bool = False,
        rng: Any = None,
        neighbors: int | None = None,
    ) -> Array:
        """Draw samples of the posterior, jointly over all points and outputs.

        Their mean is ``f(X)`` and their covariance is ``f.cov(X)``. Complex samples are circular.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points.
        n_samples : int, default=1
            The number of independent samples.
        include_noise : bool, default=False
            Whether to add independent `noise` to each value, as for new observations of weight 1.
        rng : int, numpy.random.Generator or None, optional
            The seed or the generator, as for `numpy.random.default_rng`.
        neighbors : int, optional
            Request an approximation for large scattered sets: condition on about this many near rows, and simulate
            the prior sequentially in blocks of this size. By default it is the function's own `neighbors`.

        Returns
        -------
        ndarray of shape (n_samples, n_queries, n_outputs) or (n_samples, n_queries)
            The samples, each in the shape of ``f(X)``.

        Raises
        ------
        ValueError
            If an argument is invalid, or `std` would raise it.
        MemoryError
            If exact samples need a covariance matrix that exceeds the memory limit.

        Notes
        -----
        For m points and n rows, the cost is that of `cov` plus O(m³). No covariance matrix is formed for many points
        if the kernel has a state-space model, which costs O(n + m) for each sample, or a low numerical rank r, which
        costs O((n + m) r²) and one solve for each sample. With `neighbors` the cost is nearly linear in n + m.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).fit([0.0, 1.0], [0.0, 1.0], noise=0.1)
        >>> samples = f.draw_samples([1.0, 10.0], 5000, rng=0)
        >>> samples.shape, samples.std(axis=0).round(1)
        ((5000, 2), array([0.1, 1. ]))
        """
        sample_count = check_count(n_samples, "n_samples")
        neighbor_count = self.neighbors if neighbors is None else check_count(neighbors, "neighbors")
        try:
            generator = np.random.default_rng(rng)
        except (TypeError, ValueError) as error:
            raise ValueError(f"rng is {rng!r}, but must be a non-negative integer, a Generator or None") from error
        request = SampleRequest(sample_count, generator, not self.kernel.is_real, neighbor_count)
        samples = self._map_queries(lambda points: self._sample_values(points, request, include_noise), X)
        return np.moveaxis(samples, -1, 0)

    def loo_residuals(self, groups: ArrayLike | None = None) -> Array:
        """Compute the exact residual ``y - f(x)`` of each training row in the fit that leaves out its group.

        Each such fit keeps ``reg * W`` and fits the intercept again.

        Parameters
        ----------
        groups : array-like of shape (n_samples,), optional
            A label for each training row. By default, a group is a row and its near-duplicates.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs) or (n_samples,)
            The residuals, in the shape of ``Y``, with NaN for missing values and for rows without weight.

        Raises
        ------
        ValueError
            If `groups` is invalid, or the function is not an exact fit.
        NotImplementedError
            If the required blocks of the inverse are too expensive for this system.

        Notes
        -----
        The cost is about that of two factorizations.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Constant()).fit([0.0, 1.0, 2.0], [1.0, 2.0, 6.0], 1e-6)
        >>> f.loo_residuals().round(3)
        array([-3. , -1.5,  4.5])
        """
        problem = self._get_ridge_problem().problem
        if groups is None:
            labels = find_near_duplicates(problem.X, self.kernel)
        else:
            labels = encode_groups(convert_groups(groups), problem)
        row_groups = bucket_groups_by_size(labels, len(problem.X))
        residuals = self._get_exact_posterior().compute_leave_out_residuals(row_groups)[:, :: self._stride]
        all_rows = np.full((problem.given_rows, len(self.intercept)), np.nan, self.coef.dtype)
        all_rows[problem.rows] = residuals if all_rows.dtype.kind == "c" else residuals.real
        return self._restore_shape(all_rows)

    def update(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        gradients: ArrayLike | None = None,
    ) -> RKHSFunction:
        """Fit the earlier data together with new rows, at the same ``reg * W``. This function is unchanged.

        Parameters
        ----------
        X : array-like of shape (n_new, n_inputs) or (n_new,)
            The new inputs.
        Y : array-like of shape (n_new, n_outputs) or (n_new,)
            The new targets, with NaN for a missing value. Named columns are matched to the outputs by name.
        weights : array-like of shape (n_new,) or (n_new, n_outputs), optional
            The weights of the new rows, for a fit by ``reg`` or one learned with weights.
        noise : float or array-like of shape (n_outputs,), (n_new,) or (n_new, n_outputs), optional
            The standard deviations of the new rows, for a fit with ``noise``. They are required unless the fit has one
            for each output, which is then the default.
        gradients : array-like of shape (n_new, n_outputs, n_inputs), optional
            The derivatives at the new rows, for a fit with ``gradients``. By default they are missing.

        Returns
        -------
        RKHSFunction
            The fit on all rows.

        Raises
        ------
        ValueError
            If the arguments do not match the fit, or the function is not an exact fit.
        IllConditionedError
            If the larger system cannot be solved in double precision.

        Notes
        -----
        A cached factorization of n rows is extended in O(n² n_new). The first update of a loaded fit is a new fit.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).interpolate([0.0, 1.0], [0.0, 1.0])
        >>> f.update([2.0], [5.0])([1.0, 2.0]).round(3)
        array([1., 5.])
        """
        ridge = self._get_ridge_problem()
        self._check_update_options(weights, noise, gradients)
        data = convert_training_data(X, Y, weights, noise=noise, gradients=gradients, reference=self, allow_empty=True)
        self.kernel.check_points(data.problem.X)
        if self.known_noise is None:
            solution = solve_with_rows(ridge, self._get_fitted_reg(), data.problem, self._cache.posterior)
        else:
            new_noise = self._compute_row_noise(data.problem) if data.noise is None else data.noise
            solution = extend_gaussian_process(ridge, self.known_noise, data.problem, new_noise, self._cache.posterior)
        return build_rkhs_function(solution, unit_noise=self.unit_noise)

    def with_kernel(self, kernel: Kernel) -> RKHSFunction:
        """Fit the same data, at the same ``reg``, under another kernel.

        Parameters
        ----------
        kernel : Kernel
            A positive semi-definite kernel for the same inputs and outputs.

        Returns
        -------
        RKHSFunction
            The new fit.

        Raises
        ------
        ValueError
            If `kernel` does not suit the data, or the function is not an exact fit.
        IllConditionedError
            If the new system cannot be solved in double precision.

        Notes
        -----
        The cost is that of a new fit.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).interpolate([0.0, 1.0], [1.0, 3.0])
        >>> f.with_kernel(rk.Polynomial(1))([2.0]).round(3)
        array([5.])
        """
        return self._refit_kernel(bind_to_function(check_is_kernel(kernel), self), None)

    def refine(self, G: Kernel, domain: Domain) -> RKHSFunction:
        """Fit the same data, at the same ``reg``, in the larger space of a refinement of the kernel.

        Parameters
        ----------
        G : Kernel
            A kernel that provably refines this function's kernel on `domain`.
        domain : Box, Points or Reals
            A set that contains the training inputs.

        Returns
        -------
        RKHSFunction
            The fit in the space of `G`.

        Raises
        ------
        ValueError
            If the refinement is false or undecided, `domain` lacks an input, or the function is not an exact fit.

        Notes
        -----
        A difference of finite rank r costs r solves with the cached factorization. Any other costs a new fit.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Constant()).fit([0.0, 1.0, 2.0], [1.0, 3.0, 5.0], 1e-6)
        >>> f.refine(rk.Polynomial(1), rk.Reals(1))([3.0]).round(3)
        array([7.])
        """
        kernel = check_refinement(self, self._stride, G, domain, is_finer=True)
        return self._refit_kernel(kernel, self._cache.posterior)

    def coarsen(self, K: Kernel, domain: Domain) -> RKHSFunction:
        """Fit the same data, at the same ``reg``, in the smaller space of a kernel that this one refines.

        Parameters
        ----------
        K : Kernel
            A kernel that this function's kernel provably refines on `domain`.
        domain : Box, Points or Reals
            A set that contains the training inputs.

        Returns
        -------
        RKHSFunction
            The fit in the space of `K`.

        Raises
        ------
        ValueError
            If the refinement is false or undecided, `domain` lacks an input, or the function is not an exact fit.

        Notes
        -----
        The cost is as for `refine`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> g = rk.RKHS(rk.Polynomial(1)).fit([0.0, 1.0, 2.0], [1.0, 3.0, 5.0], 1e-6)
        >>> g.coarsen(rk.Constant(), rk.Reals(1))([3.0]).round(3)
        array([3.])
        """
        kernel = check_refinement(self, self._stride, K, domain, is_finer=False)
        return self._refit_kernel(kernel, self._cache.posterior)

    def split(self, K: Kernel, domain: Domain) -> tuple[RKHSFunction, RKHSFunction]:
        """Decompose the function orthogonally into its parts in the spaces of K and of G - K, where G is its kernel.

        Parameters
        ----------
        K : Kernel
            A kernel that G provably refines on `domain`.
        domain : Box, Points or Reals
            A set that contains the centers.

        Returns
        -------
        coarse : RKHSFunction
            The projection on the space of `K`, with the intercept.
        remainder : RKHSFunction
            The rest. The values of the two parts sum to this function's, and so do their squared norms.

        Raises
        ------
        ValueError
            If the refinement is false or undecided, or `domain` lacks a center.

        Notes
        -----
        No system is solved: the projection of G(., z) is K(., z), so both parts keep the coefficients.

        Examples
        --------
        >>> import rkspaces as rk
        >>> g = rk.RKHS(rk.Polynomial(1)).interpolate([0.0, 1.0], [1.0, 3.0])
        >>> [part([2.0]).round(3) for part in g.split(rk.Constant(), rk.Reals(1))]
        [array([1.]), array([4.])]
        """
        kernel = check_refinement(self, self._stride, K, domain, is_finer=False, hint="")
        remainder_kernel = compute_kernel_difference(kernel, self.kernel, self.centers.shape[1])
        expansion = self._drop_fit()
        zeros = np.zeros(len(self.intercept))
        return replace(expansion, kernel=kernel), replace(expansion, kernel=remainder_kernel, intercept=zeros)

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Function):
            return NotImplemented
        other = self._align_operand(other)
        stride = max(self._stride, other._stride)
        stacked_coef = np.vstack([self._lift_coef(stride), other._lift_coef(stride)])
        centers, lifted_coef = merge_centers(np.vstack([self.centers, other.centers]), stacked_coef)
        coef, gradient_coef = separate_gradients(lifted_coef, stride)
        total = self._build_expansion(centers, coef, self.intercept + other.intercept)
        return total if gradient_coef is None else replace(total, gradient_coef=gradient_coef)

    def __mul__(self, number: complex) -> Self:
        scaled = super().__mul__(number)
        if scaled is NotImplemented or self.gradient_coef is None:
            return scaled
        return replace(scaled, gradient_coef=self.gradient_coef * number)

    __rmul__ = __mul__

    @property
    def _stride(self) -> int:
        """The number of observations of each output at a point: 1, or 1 + d with gradients."""
        return 1 if self.gradient_coef is None else 1 + self.centers.shape[1]

    @property
    def _holds_data(self) -> bool:
        """Whether the fields determine the training data."""
        return self.reg is not None and self.report is not None and not self.report.restricted

    def _lift_coef(self, stride: int) -> Array:
        """Return the coefficients for `lift_kernel(self.kernel, stride)`."""
        if stride == 1:
            return self.coef
        if self.gradient_coef is None:
            return interleave_gradients(self.coef, np.zeros((*self.coef.shape, stride - 1)))
        return interleave_gradients(self.coef, self.gradient_coef)

    def _evaluate_lifted_outputs(self, points: Array) -> Array:
        """Return each output, without its intercept, followed by its derivatives."""
        return lift_kernel(self.kernel, self._stride).apply_gram(points, self.centers, self._lift_coef(self._stride))

    def _permute_outputs(self, order: list[int]) -> Self:
        permuted = super()._permute_outputs(order)
        if self.gradient_coef is None:
            return permuted
        return replace(permuted, gradient_coef=self.gradient_coef[:, order])

    def _get_fitted_reg(self) -> float:
        """Return `reg`, or refuse a function whose fields do not determine its training data."""
        if self.reg is None or self.report is None:
            raise ValueError("this function was not fitted, so it has no data; use RKHS.fit")
        if self.report.restricted:
            raise ValueError("a fit with centers= or of a given size does not hold its data; fit again without them")
        return self.reg

    def _build_ridge_problem(self, Y: Array) -> RidgeProblem:
        """Return the problem with the points and weights of this fit, and the targets `Y`."""
        problem = Problem(
            self.centers,
            Y,
            self.weights,
            self.fits_intercept,
            kept=self.support,
            given_rows=self.given_rows,
            **get_label_fields(self),
        )
        return RidgeProblem(self.kernel, problem, self._stride)

    def _get_ridge_problem(self) -> RidgeProblem:
        """Return the problem that the fit solves. Unless it is cached, it is recovered from the fields."""
        reg = self._get_fitted_reg()
        if self._cache.ridge is None:
            ridge = self._build_ridge_problem(self._lift_coef(self._stride))
            if self._cache.posterior is not None:
                ridge = replace(ridge, cost_model=self._cache.posterior.cost_model)
            self._cache.ridge = recover_targets(ridge, reg, self.intercept)
        return self._cache.ridge

    def _get_exact_posterior(self) -> ExactPosterior:
        """Return the posterior of an exact fit. Unless it is cached, the system is factorized again."""
        if self._cache.posterior is None:
            ridge = replace(self._get_ridge_problem(), residual_tol=REFACTORIZATION_RESIDUAL_TOL)
            solution = solve_ridge(ridge, self._get_fitted_reg(), reuse_factorization=True)
            solution = replace(solution, noise=self.known_noise)
            self._cache.posterior = build_exact_posterior(solution, shares_amplitude=self.shares_amplitude)
        return self._cache.posterior

    def _get_local_posterior(self, neighbor_count: int) -> LocalPosterior:
        """Return the posterior given `neighbor_count` near rows. The most recent one is cached."""
        posterior = self._cache.local_posterior
        if posterior is None or posterior.neighbor_count != neighbor_count:
            reg = self._get_fitted_reg()
            ridge = self._build_ridge_problem(self._lift_coef(self._stride))
            posterior = LocalPosterior(ridge, reg, neighbor_count, self._estimate_prior_scales())
            self._cache.local_posterior = posterior
        return posterior

    def _estimate_prior_scales(self) -> Array:
        """Return the factor on the prior standard deviation of each column, without a factorization."""
        coef = self._lift_coef(self._stride)
        if self.known_noise is not None:
            return np.ones(coef.shape[1])
        ridge = self._get_ridge_problem()
        return estimate_local_prior_scales(ridge, coef, self._lift_intercept(), self.shares_amplitude)

    def _lift_intercept(self) -> Array:
        """Return the intercept of each column, which is 0 for a derivative."""
        return np.kron(self.intercept, np.eye(self._stride)[0])

    def _get_posterior(self, neighbor_count: int | None = None) -> Posterior:
        if neighbor_count := neighbor_count or self.neighbors:
            return self._get_local_posterior(neighbor_count)
        return self._get_exact_posterior() if self.posterior is None else self.posterior

    def _estimate_noise(self) -> Array | None:
        """Return the noise that `reg` implies at the maximum-likelihood amplitudes, or None if there is none."""
        if self.posterior is not None and self.posterior.amplitude != 1:  # only a file of format 1 has such a value
            return np.full(len(self.intercept), np.sqrt(self.posterior.amplitude * self.posterior.shift))
        if not self._holds_data:
            return None
        if not self.reg:
            return np.zeros(len(self.intercept))
        shift = self.reg * self._get_ridge_problem().problem.total_weight
        return np.sqrt(shift) * self._estimate_prior_scales()[:: self._stride]

    def _get_included_noise(self, include_noise: bool) -> Array | None:
        """Return the (T,) `noise` if `include_noise`, and refuse a fit that has no such value."""
        if not check_flag(include_noise, "include_noise"):
            return None
        noise = self.noise
        if noise is None and self.posterior is None:
            self._get_fitted_reg()
        if noise is None or noise.ndim == 2:
            raise ValueError(
                "include_noise is True, but this fit was given a noise for each row, so that of a new observation is "
                "unknown; add it yourself, as in np.hypot(f.std(X), new_noise)"
            )
        return noise

    def _compute_row_noise(self, problem: Problem) -> Array:
        """Return the standard deviations of the new rows in `problem`, from `noise` and their weights."""
        noise = self.noise
        assert noise is not None
        if self.unit_noise is None or not len(problem.X):
            return noise
        weights = problem.entry_weights.reshape(len(problem.X), len(noise), -1).max(axis=2)
        return noise / np.sqrt(np.where(weights > 0, weights, 1))

    def _convert_second_queries(self, Z: ArrayLike) -> Array:
        try:
            return self.convert_queries(Z)
        except ValueError as error:
            raise ValueError(f"Z must be valid as X, but {error}") from None

    def _get_result_stride(self, posterior: Posterior) -> int:
        """Return the number of columns for each output in the results of `posterior`."""
        return 1 if isinstance(posterior, ValuePosterior) else self._stride

    def _require_covariance_memory(self, point_count: int, other_count: int, stride: int) -> None:
        entry_count = point_count * other_count * (len(self.intercept) * stride) ** 2
        byte_count = COVARIANCE_COPY_COUNT * self.kernel.dtype.itemsize * entry_count
        description = f"the covariance of {max(point_count, other_count):,} points"
        require_memory(byte_count, description, "take fewer points, or use std")

    def _compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        if len(X) < len(Z):
            return self._compute_cross_covariance(Z, X).conj().T
        posterior = self._get_posterior()
        stride = self._get_result_stride(posterior)
        self._require_covariance_memory(len(X), len(Z), stride)
        if not len(Z):
            return np.empty((len(X) * len(self.intercept), 0), self.kernel.dtype)
        covariance = posterior.compute_cross_covariance(X, Z)[::stride, ::stride]
        return np.ascontiguousarray(covariance.real if self.kernel.is_real else covariance)

    def _sample_values(self, points: Array, request: SampleRequest, include_noise: bool) -> Array:
        """Draw (m, T, k) posterior samples at checked points."""
        noise = self._get_included_noise(include_noise)
        posterior = self._get_posterior(request.neighbor_count) if self.posterior is None else self.posterior
        mean = self.evaluate(points)[:, :, None]
        is_complex = mean.dtype.kind == "c"
        description = f"drawing {request.sample_count:,} samples at {len(points):,} points"
        require_memory(SAMPLE_COPY_COUNT * mean.nbytes * request.sample_count, description, "draw fewer at a time")
        if not len(points):
            return mean.repeat(request.sample_count, axis=2)
        if is_complex and not request.is_complex:
            part_request = replace(request, sample_count=2 * request.sample_count)
            samples = combine_real_samples(posterior.draw_errors(points, self._stride, part_request))
        else:
            samples = posterior.draw_errors(points, self._stride, request)
        samples += mean
        if noise is not None:
            noise_samples = draw_standard_normal(request.rng, samples.shape, is_complex)
            samples += np.multiply(noise_samples, noise[:, None], out=noise_samples)
        return samples

    def _check_update_options(self, weights: Any, noise: Any, gradients: Any) -> None:
        if gradients is not None and self.gradient_coef is None:
            raise ValueError("gradients are given, but this fit was made without; fit all the data with gradients=")
        if self.known_noise is None:
            if noise is not None:
                raise ValueError("noise is given, but this fit was made with reg; give weights instead")
        elif weights is not None and (self.unit_noise is None or noise is not None):
            raise ValueError("weights are given, but this fit was made with noise; give noise instead")
        elif noise is None and self.unit_noise is None and self.known_noise.ndim == 2:
            raise ValueError("this fit has a noise for each observation, so the new rows need noise= too")

    def _refit_kernel(self, kernel: Kernel, posterior: ExactPosterior | None) -> RKHSFunction:
        """Fit the same data under `kernel`, starting from the factorization of `posterior` if there is one."""
        ridge = self._get_ridge_problem()
        kernel = check_kernel_for_problem(kernel, ridge.problem, ridge.stride)
        solution = solve_with_kernel(replace(ridge, kernel=kernel), self._get_fitted_reg(), posterior)
        return build_rkhs_function(replace(solution, noise=self.known_noise), unit_noise=self.unit_noise)


def get_solution_fields(solution: RidgeSolution | LocalSolution) -> dict[str, Any]:
    """Return the fields of the function that has a center at each row of the `solution`'s problem."""
    ridge = solution.ridge
    problem = ridge.problem
    coef, gradient_coef = separate_gradients(solution.coef, ridge.stride)
    return {
        "kernel": ridge.kernel,
        "centers": problem.X,
        "coef": coef,
        "gradient_coef": gradient_coef,
        "intercept": solution.intercept[:: ridge.stride],
        "support": problem.rows,
        "reg": solution.reg,
        "report": solution.report,
        "weights": problem.weights,
        "fits_intercept": problem.intercept,
        "given_rows": problem.given_rows,
        "known_noise": solution.noise,
        **get_label_fields(problem),
    }


def build_rkhs_function(
    solution: RidgeSolution, *, cache_solution: bool = True, log_likelihood: float | None = None, **fields: Any
) -> RKHSFunction:
    """Wrap the `solution` of a problem whose `rows` ascend. `fields` add to or replace the function's fields."""
    ridge = solution.ridge
    problem = ridge.problem
    f = RKHSFunction(known_log_likelihood=log_likelihood, **get_solution_fields(solution) | fields)
    if not cache_solution:
        return f
    f._cache.posterior = build_exact_posterior(solution)
    # The exact targets keep rounding errors out of updates. A solver that skips the residual check saves their memory.
    if solution.factorization.needs_residual_check:
        f._cache.ridge = replace(ridge, problem=replace(problem, Y=copy_readonly(problem.Y), weights=f.weights))
    return f


def build_restricted_function(solution: RestrictedSolution, **fields: Any) -> RKHSFunction:
    """Wrap the `solution` of a fit on given centers. `fields` add to or replace the function's fields."""
    restricted = solution.restricted
    template = restricted.summary.template
    coef, gradient_coef = separate_gradients(solution.coef, restricted.stride)
    support = np.arange(len(restricted.centers))
    default_fields: dict[str, Any] = {"support": support, "report": solution.report, "unit_noise": solution.unit_noise}
    return RKHSFunction(
        kernel=restricted.kernel,
        centers=restricted.centers,
        coef=coef,
        gradient_coef=gradient_coef,
        intercept=solution.intercept[:: restricted.stride],
        reg=solution.reg,
        fits_intercept=template.intercept,
        known_noise=restricted.noise,
        posterior=solution.posterior,
        **default_fields | get_label_fields(template) | fields,
    )
