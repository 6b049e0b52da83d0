"""The posterior of the Gaussian process whose mean is a ridge fit."""

from collections.abc import Callable, Sequence
from copy import replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from scipy.special import xlogy

from ..._resources import split_range
from ...factorizations.base import Capability, Factorization, UnsupportedWorkloadError
from ...factorizations.intercepts import InterceptSolver, eliminate_intercepts
from ...factorizations.planner import (
    Workload,
    append_rows,
    call_with_fallback,
    factorize_system,
    select_append_factorization,
    select_factorization,
)
from ...factorizations.system import System
from ...kernels.multipole import select_product_kernel
from ...records import Array
from .kriging import (
    compute_cross_covariance,
    compute_exact_variance_jacobian,
    convert_variance_jacobian,
    join_variance_jacobians,
    solve_with_refinement,
    tile_cross_covariance,
)
from .problem import lift_kernel
from .sampling import SampleRequest, draw_by_matheron, draw_from_covariances
from .scaling import label_coupled_outputs, restore_squares
from .solve import RidgeSolution

MIN_QUERY_BLOCK_SIZE = 1 << 16
"""Variances are computed for this number of queries at a time, or for as many as there are rows."""
MAX_JOINT_SIZE_RATIO = 8
"""If one point set is more than this many times larger, a cross-covariance is cheaper by solves for the smaller."""


class Posterior(Protocol):
    """The uncertainty of a fit at checked points. Each output is followed by its derivatives if the fit had any."""

    def compute_std(self, Z: Array) -> Array:
        """Return the (m, T) standard deviations, which stay in range where the variances would underflow."""

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance matrix, in which row i T + t belongs to point i and output t."""

    def compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        """Return the covariance between the values at `X` and at the nonempty `Z`, which has no more points."""

    def compute_std_jacobian(self, Z: Array, stride: int) -> Array:
        """Return the (m, T / `stride`, d) derivatives of every `stride`-th standard deviation."""

    def draw_errors(self, Z: Array, stride: int, request: SampleRequest) -> Array:
        """Draw (m, T / `stride`, k) joint samples of every `stride`-th column, minus the mean."""


class ExactPosterior:
    """The posterior of an exact fit. It keeps the factorization of the `solution`, but not the targets.

    Before each query, the planner may replace the factorization by one that suits all queries so far. With
    `shares_amplitude`, all outputs have one amplitude, even if the kernel does not couple them.
    """

    def __init__(self, solution: RidgeSolution, *, shares_amplitude: bool = False) -> None:
        ridge = solution.ridge
        self.cost_model = ridge.cost_model
        self.iteration_count = solution.report.iterations
        self._solver = solution.solver
        self._coef = solution.coef
        self._misfits = solution.misfits
        self._target_scales = solution.target_scales
        self._has_known_noise = solution.noise is not None
        self._has_shared_amplitude = shares_amplitude
        self._kernel = ridge.kernel
        self._stride = ridge.stride
        self._intercept_mask = ridge.intercept_mask
        self._query_count = 0
        self._solve_count = 0

    @property
    def factorization(self) -> Factorization:
        """The current factorization of the system without the intercepts."""
        return self._solver.factorization

    def compute_std(self, Z: Array) -> Array:
        """Return the (m, T) standard deviations at `Z`."""
        prior_scales = self._prior_scales
        variances = self._run_query(lambda solver: _compute_variances(solver, Z), self._record_queries(len(Z)))
        return np.sqrt(np.maximum(variances, 0)) * prior_scales

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance matrix at `Z`."""
        scales = np.tile(self._prior_scales, len(Z))
        covariance = self._run_query(lambda solver: solver.compute_schur_complement(Z), self._record_queries(len(Z)))
        if self._has_known_noise:
            return covariance
        covariance *= scales
        covariance *= scales[:, None]
        return covariance

    def compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        """Return the covariance between the values at `X` and at the fewer points `Z`."""
        if len(X) <= MAX_JOINT_SIZE_RATIO * len(Z):
            return tile_cross_covariance(self.compute_covariance, X, Z)
        query = partial(compute_cross_covariance, intercept_mask=self._intercept_mask, X=X, Z=Z)
        covariance = self._run_query(query, self._record_queries(len(Z)))
        covariance *= np.tile(self._prior_scales, len(Z))
        covariance *= np.tile(self._prior_scales, len(X))[:, None]
        return covariance

    def compute_std_jacobian(self, Z: Array, stride: int) -> Array:
        """Return the (m, T / `stride`, d) derivatives of every `stride`-th standard deviation."""

        def differentiate_std(solver: InterceptSolver) -> Array:
            decoupling, parts = solver.split_parts()
            intercept_mask = self._intercept_mask[: decoupling.width]
            jacobians = [compute_exact_variance_jacobian(part, intercept_mask, stride, Z) for part in parts]
            variances = _compute_variances(solver, Z)[:, ::stride]
            return convert_variance_jacobian(join_variance_jacobians(decoupling, jacobians, stride), variances)

        return self._prior_scales[::stride, None] * self._run_query(differentiate_std, self._record_queries(len(Z)))

    def draw_errors(self, Z: Array, stride: int, request: SampleRequest) -> Array:
        """Draw (m, T / `stride`, k) joint samples of every `stride`-th column, minus the mean."""
        prior_scales = self._prior_scales[::stride, None]
        decoupling = self._solver.split_parts()[0]
        errors = draw_by_matheron(decoupling, self._predict_values, Z, stride, request)
        if errors is None:
            query = partial(_draw_from_solver, Z=Z, stride=stride, request=request)
            errors = self._run_query(query, self._record_queries(len(Z)))
        errors *= prior_scales
        return errors

    def compute_log_likelihood(self) -> float:
        """Return the log marginal likelihood at the fitted intercepts, or NaN if the data determines no amplitude."""
        system = self.factorization.system
        log_determinant = self._compute_log_determinant()
        is_complex = self._coef.dtype.kind == "c"
        if self._has_known_noise:
            misfit = float(restore_squares(self._misfits, self._target_scales).sum())
            return compute_log_density(system, log_determinant, misfit, is_complex)
        scales, degrees_of_freedom = self.estimate_prior_scales()
        scales = np.where(degrees_of_freedom < 1, np.nan, scales)
        return compute_scaled_log_density(system, log_determinant, scales, self._intercept_mask, is_complex)

    def _compute_log_determinant(self) -> float:
        """Return the log-determinant of the system, for which an iterative solver is replaced by a direct one."""
        workload = Workload(is_reused=True, capabilities=frozenset({Capability.LOG_DETERMINANT}))
        system = self.factorization.system
        kernel = lift_kernel(self._kernel, self._stride)
        try:
            if system.kernel != kernel:  # an ill-conditioned fit adds a constant term, which its intercept absorbs
                return factorize_system(replace(system, kernel=kernel), workload).compute_log_determinant()
            return self._run_query(lambda solver: solver.factorization.compute_log_determinant(), workload)
        except UnsupportedWorkloadError as error:
            raise MemoryError(
                f"the exact log_likelihood of {len(system.X):,} rows needs a direct factorization, which exceeds the "
                "memory limit: fit with neighbors=64 for an approximation, or raise the limit with rk.set_limits"
            ) from error

    def compute_leave_out_residuals(self, row_groups: Sequence[Array]) -> Array:
        """Return the (n, T) residual of each row in the fit without its group, with NaN for missing values."""
        workload = Workload(is_reused=True, capabilities=frozenset({Capability.INVERSE_BLOCKS}), row_groups=row_groups)
        coef = self._coef[:, :, None]
        return self._run_query(lambda solver: solver.compute_leave_out_residuals(coef, row_groups), workload)[:, :, 0]

    def estimate_prior_scales(self) -> tuple[Array, Array]:
        """Return for each column the square root of its maximum-likelihood amplitude, and its degrees of freedom.

        Outputs that the kernel couples share one amplitude.
        """
        system = self.factorization.system
        misfits = self._misfits
        target_scales = self._target_scales
        if self._has_shared_amplitude:
            labels = np.zeros(system.output_count, np.intp)
            target_scales = np.max(target_scales)
            misfits = misfits * (self._target_scales / target_scales) ** 2
        else:
            output_labels = label_coupled_outputs(self._kernel, system.output_count // self._stride, system.X.shape[1])
            labels = output_labels.repeat(self._stride)
        counts = len(system.X) if system.is_complete else np.count_nonzero(system.observed_mask, axis=0)
        scales, degrees_of_freedom = pool_prior_scales(misfits, counts - self._intercept_mask, labels)
        return scales * target_scales, degrees_of_freedom

    @cached_property
    def _prior_scales(self) -> Array:
        if self._has_known_noise:
            return np.ones(len(self._intercept_mask))
        scales, degrees_of_freedom = self.estimate_prior_scales()
        if degrees_of_freedom.min() < 1:
            output = np.argmin(degrees_of_freedom) // self._stride
            raise ValueError(
                f"the intercept leaves no observation of output {output} to estimate the kernel's amplitude from; "
                "fit with noise="
            )
        return scales

    def _predict_values(self, values: Array, Z: Array) -> Array:
        """Return the (m, T, k) predictions at `Z` of the fits of the (n, T, k) `values`."""
        solution = self._run_query(partial(solve_with_refinement, rhs=values), self._record_queries(values.shape[2]))
        system = self.factorization.system
        return (
            select_product_kernel(system.kernel, Z, system.X).apply_gram(Z, system.X, solution.coef)
            + solution.intercept
        )

    def _record_queries(self, query_count: int) -> Workload:
        """Count a call with `query_count` points, and return the workload of all calls so far."""
        self._query_count += query_count
        self._solve_count += 1
        return Workload(query_count=self._query_count, solve_count=self._solve_count)

    def append_rows(self, system: System) -> Factorization | None:
        """Return a factorization of `system`, which has further rows, or None if it should be planned from scratch.

        A direct factorization that this needs is kept, so that further updates of the same fit are fast.
        """
        selected = select_append_factorization(self.factorization, system, self.iteration_count, self.cost_model)
        return append_rows(self._replace_factorization(selected).factorization, system, self.cost_model)

    def _replace_factorization(self, factorization: Factorization) -> InterceptSolver:
        """Return the solver on `factorization`, which is used from now on."""
        solver = self._solver
        if factorization is not solver.factorization:
            solver = eliminate_intercepts(factorization, self._intercept_mask, self._coef[:, :, None])[0]
            self._solver = solver
        return solver

    def _run_query[Result](self, query: Callable[[InterceptSolver], Result], workload: Workload) -> Result:
        """Return `query(solver)` on the factorization that the planner selects for `workload`."""

        def apply_query(factorization: Factorization) -> Result:
            return query(self._replace_factorization(factorization))

        selected = select_factorization(self.factorization, workload, self.iteration_count, cost_model=self.cost_model)
        return call_with_fallback(apply_query, selected, cost_model=self.cost_model)[1]


def compute_log_density(system: System, log_determinant: float, misfit: float, is_complex: bool) -> float:
    """Return the log of the normal density on the observed entries of `system`, at the quadratic form `misfit`."""
    exponent = 1.0 if is_complex else 0.5
    return -exponent * float(log_determinant + misfit + system.observed_count * np.log(np.pi / exponent))


def compute_scaled_log_density(
    system: System, log_determinant: float, prior_scales: Array, intercept_mask: Array, is_complex: bool
) -> float:
    """Return `compute_log_density` for the estimated `prior_scales`, at which the misfit is the degrees of freedom."""
    counts = system.observed_mask.sum(axis=0)
    with np.errstate(divide="ignore"):
        scaled_log_determinant = log_determinant + 2 * xlogy(counts, prior_scales).sum()
    return compute_log_density(system, scaled_log_determinant, (counts - intercept_mask).sum(), is_complex)


def pool_prior_scales(misfits: Array, degrees_of_freedom: Array, labels: Array) -> tuple[Array, Array]:
    """Return sqrt(misfit / degrees of freedom) and the degrees of freedom, both summed over columns of equal label."""
    pooled_misfits = np.bincount(labels, misfits)[labels]
    pooled_degrees = np.bincount(labels, degrees_of_freedom)[labels]
    return np.sqrt(np.maximum(pooled_misfits, 0) / np.maximum(pooled_degrees, 1)), pooled_degrees


def estimate_prior_scales(solution: RidgeSolution) -> Array:
    """Return the square root of the maximum-likelihood amplitude of the kernel, for each column of Y."""
    return ExactPosterior(solution).estimate_prior_scales()[0]


def _compute_variances(solver: InterceptSolver, Z: Array) -> Array:
    system = solver.factorization.system
    block_size = max(MIN_QUERY_BLOCK_SIZE, len(system.X))
    if 0 < len(Z) <= block_size:
        return solver.compute_schur_diagonal(Z)
    variances = np.empty((len(Z), system.output_count))
    for rows in split_range(len(Z), block_size):
        variances[rows] = solver.compute_schur_diagonal(Z[rows])
    return variances


def _draw_from_solver(solver: InterceptSolver, Z: Array, stride: int, request: SampleRequest) -> Array:
    decoupling, parts = solver.split_parts()
    covariances = (part.compute_schur_complement(Z) for part in parts)
    return draw_from_covariances(decoupling, covariances, Z, stride, request)
