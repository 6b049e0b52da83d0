"""Ridge fits and posteriors in which each prediction is conditioned on the rows near it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...data.conversion import copy_readonly
from ...data.problem import apply_noise, merge_interpolation_rows
from ...factorizations.decoupling import Decoupling, Part, decouple_outputs
from ...factorizations.intercepts import eliminate_intercepts
from ...factorizations.system import System
from ...factorizations.vecchia.factorization import VecchiaPlan
from ...factorizations.vecchia.kriging import LocalKriging, NeighborhoodCache
from ...linalg.arrays import compute_column_inner_products
from ...records import Array, IllConditionedError, Report
from .kriging import (
    compute_variance_jacobian,
    convert_variance_jacobian,
    join_variance_jacobians,
    split_jacobian_queries,
    tile_cross_covariance,
)
from .posterior import compute_log_density, compute_scaled_log_density, pool_prior_scales
from .problem import RidgeProblem
from .sampling import SampleRequest, draw_by_matheron, draw_from_covariances
from .scaling import label_coupled_outputs, restore_squares

SINGULAR_HINT = "raise reg or noise, shorten the length scale, or use a less smooth kernel"


@dataclass(frozen=True, eq=False)
class LocalSolution:
    """The Vecchia approximation of a ridge fit. `coef` and `intercept` have an entry for each column of Y."""

    ridge: RidgeProblem
    reg: float
    neighbor_count: int
    coef: Array
    intercept: Array
    report: Report
    noise: Array | None
    log_likelihood: float


def solve_local(
    ridge: RidgeProblem,
    reg: float | None,
    neighbor_count: int,
    noise: Array | None = None,
    *,
    is_distributed: bool = False,
    plan: VecchiaPlan | None = None,
) -> LocalSolution:
    """Estimate the intercepts and the likelihood by one Vecchia pass, at `reg` or at the standard deviations `noise`.

    With `is_distributed`, the blocks are computed by the active Dask scheduler. The `plan` of a likelihood search
    on the same points saves finding the conditioning sets again.
    """
    if noise is not None:
        ridge = replace(ridge, problem=apply_noise(ridge.problem, noise, ridge.stride))
        noise = copy_readonly(noise)
        reg = 1 / ridge.problem.total_weight
    elif not reg:
        ridge = replace(ridge, problem=merge_interpolation_rows(ridge.problem))
        reg = 0.0
    system = ridge.build_system(reg)
    if plan is None or plan.neighbor_count != neighbor_count or not plan.has_points(system.X):
        plan = VecchiaPlan(ridge.kernel, neighbor_count, is_distributed=is_distributed)
    factorization = plan.factorize_channels(system)
    Y, means = ridge.center_targets()
    try:
        _, solution = eliminate_intercepts(factorization, ridge.intercept_mask, Y[:, :, None])
    except IllConditionedError as error:
        raise IllConditionedError(f"{error}: {SINGULAR_HINT}") from None
    coef = solution.coef[:, :, 0]
    intercept = solution.intercept[:, 0] + means
    misfits, target_scales = _compute_misfits(ridge, coef, intercept)
    misfit = float(restore_squares(misfits, target_scales).sum())

    log_determinant = factorization.compute_log_determinant()
    is_complex = coef.dtype.kind == "c"
    if noise is None:
        scales = estimate_local_prior_scales(ridge, coef, intercept)
        log_likelihood = compute_scaled_log_density(system, log_determinant, scales, ridge.intercept_mask, is_complex)
    else:
        log_likelihood = compute_log_density(system, log_determinant, misfit, is_complex)
    report = Report((reg or 1) * misfit, None, converged=True, iterations=0, solver="vecchia", approximate=True)
    return LocalSolution(ridge, reg, neighbor_count, coef, intercept, report, noise, log_likelihood)


def _compute_misfits(ridge: RidgeProblem, coef: Array, intercept: Array) -> tuple[Array, Array]:
    """Return Re((Y - intercept)* coef) for each column in units of the second result squared, which keeps it finite."""
    scales = ridge.find_target_scales()
    if scales is None:
        scales = np.ones(len(intercept))
    residuals = (ridge.problem.Y - intercept) / scales
    return compute_column_inner_products(residuals, coef / scales), scales


def estimate_local_prior_scales(
    ridge: RidgeProblem, coef: Array, intercept: Array, shares_amplitude: bool = False
) -> Array:
    """Return the prior scales of `ExactPosterior` from a solution alone, with NaN where the data determines none."""
    problem = ridge.problem
    misfits, target_scales = _compute_misfits(ridge, coef, intercept)
    labels = label_coupled_outputs(ridge.kernel, len(misfits) // ridge.stride, problem.X.shape[1])
    if shares_amplitude:
        labels = np.zeros_like(labels)
        misfits = misfits * (target_scales / target_scales.max()) ** 2
        target_scales = target_scales.max()
    counts = np.count_nonzero(problem.entry_weights, axis=0) - ridge.intercept_mask
    scales, degrees_of_freedom = pool_prior_scales(misfits, counts, labels.repeat(ridge.stride))
    return np.where(degrees_of_freedom < 1, np.nan, scales * target_scales)


class LocalPosterior:
    """Local kriging on `neighbor_count` rows of `ridge` at `reg`. It reads the points and weights, but not the targets.

    The prior standard deviation of each column is that of the kernel times its entry of `prior_scales`.
    """

    def __init__(self, ridge: RidgeProblem, reg: float, neighbor_count: int, prior_scales: Array) -> None:
        self.neighbor_count = neighbor_count
        self.prior_scales = prior_scales
        system = ridge.build_system(reg)
        self.decoupling = decouple_outputs(system) or Decoupling(system, 1, (Part([0], system),))
        channel_masks = ridge.intercept_mask.reshape(self.decoupling.channel_count, -1)
        cache: NeighborhoodCache = {}
        self.components = [
            LocalKriging(part.system, channel_masks[part.channels].any(axis=0), ridge.kernel, neighbor_count, cache)
            for part in self.decoupling.parts
        ]

    def _check_prior_scales(self) -> None:
        if np.isnan(self.prior_scales).any():
            raise ValueError(
                "the intercept leaves no observation of an output to estimate the kernel's amplitude from; "
                "fit with noise="
            )

    def compute_std(self, Z: Array) -> Array:
        """Return the (m, T) standard deviations at `Z`."""
        self._check_prior_scales()
        decoupling = self.decoupling
        if not len(Z):
            return np.empty((0, decoupling.system.output_count))
        pieces = [
            np.repeat(component.compute_variances(Z)[:, :, None], len(part.channels), axis=2)
            for part, component in zip(decoupling.parts, self.components)
        ]
        squared_mixing = None if decoupling.mixing is None else abs(decoupling.mixing) ** 2
        variances = decoupling.join_channels(pieces, squared_mixing)[:, :, 0]
        return np.sqrt(np.maximum(variances, 0)) * self.prior_scales

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance of the errors of the local predictions at `Z`."""
        self._check_prior_scales()
        pieces = [component.compute_covariance(Z)[None] for component in self.components]
        scales = np.tile(self.prior_scales, len(Z))
        return self.decoupling.join_blocks(pieces, self.decoupling.mixing)[0] * scales * scales[:, None]

    def compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        """Return the covariance between the errors at `X` and at the fewer points `Z`."""
        return tile_cross_covariance(self.compute_covariance, X, Z)

    def compute_std_jacobian(self, Z: Array, stride: int) -> Array:
        """Return the (m, T / `stride`, d) derivatives of every `stride`-th standard deviation."""
        std = self.compute_std(Z)[:, ::stride]
        scales = self.prior_scales[::stride]
        variances = (std / np.where(scales > 0, scales, 1)) ** 2
        task = partial(_differentiate_block_variances, stride=stride)
        jacobians = [component.map_weights(task, Z) for component in self.components]
        variance_jacobian = join_variance_jacobians(self.decoupling, jacobians, stride)
        return scales[:, None] * convert_variance_jacobian(variance_jacobian, variances)

    def draw_errors(self, Z: Array, stride: int, request: SampleRequest) -> Array:
        """Draw (m, T / `stride`, k) joint samples of the prediction errors of every `stride`-th column."""
        self._check_prior_scales()
        errors = draw_by_matheron(self.decoupling, self._predict_values, Z, stride, request)
        if errors is None:
            covariances = (component.compute_covariance(Z) for component in self.components)
            errors = draw_from_covariances(self.decoupling, covariances, Z, stride, request)
        errors *= self.prior_scales[::stride, None]
        return errors

    def _predict_values(self, values: Array, Z: Array) -> Array:
        """Return the (m, T, k) predictions from the (n, T, k) `values` that `compute_covariance` describes."""
        pairs = zip(self.components, self.decoupling.split_rhs(values))
        pieces = [kriging.compute_unbiased_means(Z, kriging.merge_values(piece)) for kriging, piece in pairs]
        return self.decoupling.join_channels(pieces, self.decoupling.mixing)


def _differentiate_block_variances(system: System, rows: Array, weights: Array, Z: Array, stride: int) -> Array:
    """Return the variance derivatives at `Z`, whose `weights` apply to the observed entries of `system`."""
    columns = system.scatter_observed_entries(weights.conj().T).reshape(system.entry_count, len(Z), -1)
    blocks = [
        compute_variance_jacobian(
            system, columns[:, points, ::stride].reshape(system.entry_count, -1), stride, Z[points]
        )
        for points in split_jacobian_queries(Z, *system.shape)
    ]
    return np.concatenate(blocks)


class LocalMean:
    """The predictions of a local `posterior` from the (n, T) `residuals` of the targets about their intercepts."""

    def __init__(self, posterior: LocalPosterior, residuals: Array) -> None:
        self._decoupling = posterior.decoupling
        self._dtype = np.result_type(residuals, self._decoupling.system.kernel.dtype)
        pieces = self._decoupling.split_rhs(residuals.astype(self._dtype)[:, :, None])
        self._parts = [(kriging, kriging.merge_values(piece)) for kriging, piece in zip(posterior.components, pieces)]

    def compute_values(self, Z: Array) -> Array:
        """Return the (m, T) predictions at `Z`, without the intercepts."""
        decoupling = self._decoupling
        if not len(Z):
            return np.empty((0, decoupling.system.output_count), self._dtype)
        pieces = [kriging.compute_means(Z, means) for kriging, means in self._parts]
        return decoupling.join_channels(pieces, decoupling.mixing)[:, :, 0]

    def compute_jacobian(self, Z: Array) -> Array:
        """Return the (m, T, d) derivatives of `compute_values`."""
        decoupling = self._decoupling
        if not len(Z):
            return np.empty((0, decoupling.system.output_count, Z.shape[1]), self._dtype)
        jacobians = [kriging.compute_jacobians(Z, means) for kriging, means in self._parts]
        pieces = [jacobian.reshape(len(Z), decoupling.width, -1) for jacobian in jacobians]
        return decoupling.join_channels(pieces, decoupling.mixing)
