"""Maximum likelihood for the output covariance W W' + diag(a), whose thousands of parameters rule out Newton steps.

The search starts from principal components. L-BFGS then runs on a surrogate in which the missing values are free
variables, so that the covariance is a Kronecker product, and finally on the likelihood itself.
"""

from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from ..._checks import check_count
from ..._progress import track_progress
from ..._resources import require_memory
from ...data.problem import Problem, apply_noise
from ...data.statistics import compute_weighted_means
from ...factorizations.factor_model import (
    FactorGradient,
    FactorModel,
    count_factor_model_entries,
    find_factor_model,
)
from ...factorizations.system import System
from ...kernels.base import Kernel, Sum, Term
from ...kernels.parameters import build_prefixes
from ...kernels.terms import factor_common_matrix
from ...linalg.blas import multiply_matrices
from ...linalg.decompositions import compute_svd
from ...records import Array, IllConditionedError
from ...vecchia.conditioning import ConditionedBlock
from .factor_density import FactorDensity, compute_factor_density, plan_blocks
from .hyperparameters import MATRIX, NOISE, Hyperparameters, Model, matches_parameter
from .scales import center_targets, clip_weights, compute_median_weights
from .search import LikelihoodSearch
from .solution import LeaveOneOut, LikelihoodSolution

NOISE_FLOOR = 1e-8
"""The minimum ratio of the noise variance to the kernel's. Woodbury's identity loses more digits than Cholesky's."""

IMPUTATION_ITER = 20
"""The number of truncated SVDs by which the missing values are imputed for the principal components."""

INITIAL_INDEPENDENT_FRACTION = 0.2
MIN_RESIDUAL_FRACTION = 1e-4
"""The independent functions start with this part of the residual variance, which is bounded below by the second."""

MIN_SURROGATE_WEIGHT = 0.2
"""The surrogate treats an observation as missing below this fraction of the typical weight of its row and output."""

SURROGATE_ROUND_COUNT = 3
MAX_SURROGATE_ITER = 25
"""The preconditioner is rebuilt for each round of the surrogate, since the variances move by orders of magnitude."""

TOL_PER_PARAMETER = 10
"""The search stops at a gain of this multiple of `tol` for each parameter, far below their statistical error."""

CURVATURE_STEP = 1e-3
"""The finite-difference step by which the curvature in a coordinate of the scalar kernel is measured."""

HISTORY_LENGTH = 20
FAILED_VALUE_INCREASE = 1e6
"""L-BFGS keeps this many steps. A singular trial point gets this increase, since the line search needs a number."""


class _Value(NamedTuple):
    """The negative log likelihood, and its `gradient` by the coordinates."""

    value: float
    gradient: Array


class _Descent(NamedTuple):
    x: Array
    value: float
    converged: bool
    iteration_count: int


class _Coordinates(NamedTuple):
    """The parts of a coordinate vector: those of `Hyperparameters`, W, sqrt(a), and the imputed targets."""

    shared: Array
    loadings: Array
    roots: Array
    imputed: Array

    def flatten(self) -> Array:
        """Return the parts as one vector."""
        return np.concatenate([part.ravel() for part in self])


class _FactorLikelihood:
    """The likelihood of a factor model of some `rank`, whose scalar kernel and noise are `hyperparameters`.

    It is exact unless there are Vecchia `blocks`.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, rank: int, blocks: list[ConditionedBlock] | None = None
    ) -> None:
        self.blocks = blocks
        self.hyperparameters = hyperparameters
        self.problem = problem = hyperparameters.problem
        self.rank = rank
        self.targets = center_targets(problem)
        self.inverse_weights = System.from_problem(hyperparameters.kernel, problem, 1.0).entry_noise
        self.imputed_mask = np.zeros(problem.Y.shape, bool)
        self.floor_factors = np.zeros(problem.Y.shape[1])
        if hyperparameters.noise_count and NOISE not in hyperparameters.bounds:
            kernel_variance = sum(
                amplitude * variances.mean()
                for (_, amplitude), variances in zip(hyperparameters.kernel.summands, hyperparameters.atom_variances)
            )
            self.floor_factors = NOISE_FLOOR * kernel_variance * compute_median_weights(problem)

    def split_coordinates(self, x: Array) -> _Coordinates:
        """Return views of the parts of `x`."""
        output_count = self.problem.Y.shape[1]
        sizes = [len(self.hyperparameters.low), output_count * self.rank, output_count]
        shared, loadings, roots, imputed = np.split(x, np.cumsum(sizes))
        return _Coordinates(shared, loadings.reshape(output_count, self.rank), roots, imputed)

    def _pool_outputs(self, values: Array) -> Array:
        """Return (T,) `values`, or their mean if the outputs share one noise variance."""
        return values if self.hyperparameters.noise_count > 1 else np.full(len(values), values.mean())

    def decode_model(self, x: Array) -> tuple[FactorModel, Array]:
        """Return the model at `x` and its (T,) noise variances, which include the floor."""
        shared, loadings, roots, _ = self.split_coordinates(x)
        kernel, noise_variances = self.hyperparameters.decode_model(shared)
        model = FactorModel(kernel, loadings, roots**2)
        return model, noise_variances + self._pool_outputs(self.floor_factors * model.output_variances)

    def __call__(self, x: Array) -> _Value:
        """Return the objective at `x`. Raise `IllConditionedError` if it cannot be evaluated in double precision."""
        coordinates = self.split_coordinates(x)
        model, noise_variances = self.decode_model(x)
        targets = self.targets.copy()
        targets[self.imputed_mask] = coordinates.imputed
        system = System(model.kernel, self.problem.X, targets.shape[1], self.inverse_weights * noise_variances)
        with np.errstate(all="ignore"):
            value, coef, gradient = compute_factor_density(system, model, targets, self.problem.intercept, self.blocks)
        if not np.isfinite(value):
            raise IllConditionedError("the covariance of the observations is singular in double precision")
        # Integrating an imputed value out removes its normalization, if the other data determine the function there.
        imputed_counts = self.imputed_mask.sum(axis=0)
        value -= imputed_counts @ np.log(noise_variances)
        noise_gradient = (gradient.noise * np.where(system.observed_mask, self.inverse_weights, 0)).sum(axis=0)
        noise_gradient -= imputed_counts / noise_variances
        floor_gradient = self.floor_factors * self._pool_outputs(noise_gradient)
        parts = _Coordinates(
            self._pull_back_shared(coordinates.shared, gradient, noise_gradient),
            gradient.loadings + 2 * floor_gradient[:, None] * model.loadings,
            2 * (gradient.amplitudes + floor_gradient) * coordinates.roots,
            2 * coef[self.imputed_mask],
        )
        prior = self.hyperparameters.prior
        parts = parts._replace(shared=parts.shared + 2 * prior.compute_gradient(coordinates.shared))
        return _Value(value / 2 + prior.compute_penalty(coordinates.shared), parts.flatten() / 2)

    def _pull_back_shared(self, shared: Array, gradient: FactorGradient, noise_gradient: Array) -> Array:
        """Return the gradient by the coordinates `shared` of the scalar kernel and the noise."""
        result = np.empty(len(shared))
        for entry in self.hyperparameters.entries:
            x = shared[entry.coordinates]
            if entry.is_noise:
                result[entry.coordinates] = noise_gradient.reshape(len(x), -1).sum(axis=1) * np.exp(x)
                continue
            term_gradient = gradient.terms[entry.term]
            value_gradient = term_gradient.matrix if entry.name == MATRIX else term_gradient.atom[entry.name]
            tangents = entry.transform.compute_tangents(x)
            multiplicity = 2 if entry.term in self.hyperparameters.conjugates.values() else 1
            result[entry.coordinates] = multiplicity * np.tensordot(tangents, value_gradient, value_gradient.ndim).real
        return result


class _SurrogateLikelihood(_FactorLikelihood):
    """The likelihood with weights that are a row factor times an output factor, and free values where none is given."""

    def __init__(
        self, hyperparameters: Hyperparameters, rank: int, blocks: list[ConditionedBlock] | None = None
    ) -> None:
        super().__init__(hyperparameters, rank, blocks)
        output_weights = compute_median_weights(self.problem)
        weights = self.problem.entry_weights / output_weights
        row_weights = np.nanmedian(np.where(weights > 0, weights, np.nan), axis=1, keepdims=True)
        self.imputed_mask = weights < MIN_SURROGATE_WEIGHT * row_weights
        self.inverse_weights = 1 / (row_weights * output_weights)


class _Preconditioner:
    """A linear map from variables of about unit curvature to steps from `x`, by the Fisher information.

    Given the latent functions, the parameters of different outputs are nearly independent. The r² additional variables
    mix the columns of W, which changes the likelihood far less than the information of its rows predicts.
    """

    def __init__(self, surrogate: _SurrogateLikelihood, x: Array, imputed_mask: Array) -> None:
        hyperparameters = surrogate.hyperparameters
        model, noise_variances = surrogate.decode_model(x)
        self._loadings = loadings = model.loadings
        rank = surrogate.rank
        row_noise = surrogate.inverse_weights[:, 0] / surrogate.inverse_weights[0, 0]
        output_noise = surrogate.inverse_weights[0] * noise_variances
        row_sets = [np.arange(len(row_noise))] if surrogate.blocks is None else [rows for rows, _ in surrogate.blocks]
        eigenvalues = np.concatenate(
            [
                _compute_whitened_eigenvalues(model.kernel, surrogate.problem.select_rows(rows), row_noise[rows])
                for rows in row_sets
            ]
        )[:, None]
        precisions = 1 / (eigenvalues * model.amplitudes + output_noise)
        observed_fractions = np.maximum(1 - surrogate.imputed_mask.mean(axis=0), 1 / len(row_noise))

        loading_products = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        signal_ratios = (eigenvalues * (precisions @ loading_products)).reshape(len(eigenvalues), rank, rank)
        resolved = np.eye(rank) - np.linalg.inv(np.eye(rank) + signal_ratios)
        information = precisions.T @ (eigenvalues * resolved.reshape(len(eigenvalues), -1))
        information = (observed_fractions[:, None] * information).reshape(len(loadings), rank, rank)
        information += np.eye(rank) * (eigenvalues.mean() * precisions.mean(axis=0) / len(row_noise))[:, None, None]
        self._row_maps = np.linalg.inv(np.linalg.cholesky(information)).mT
        self._mixing_scales = (1 + 2 * (resolved.diagonal(axis1=1, axis2=2) ** 2).sum(axis=0))[:, None] ** -0.5

        sensitivities = eigenvalues * precisions
        max_sensitivities = sensitivities.max(axis=0)  # their squares may overflow
        relative_information = observed_fractions * ((sensitivities / max_sensitivities) ** 2).sum(axis=0) / 2
        amplitude_errors = relative_information**-0.5 / max_sensitivities
        self._root_scales = amplitude_errors / np.sqrt(model.amplitudes + amplitude_errors) / 2
        self._imputed_scales = np.sqrt(row_noise[:, None] / precisions.mean(axis=0))[imputed_mask]
        curvatures = _measure_kernel_curvatures(surrogate, x)
        noise_curvatures = observed_fractions * ((output_noise * precisions) ** 2).sum(axis=0) / 2
        for entry in hyperparameters.entries:
            if entry.is_noise:
                curvatures[entry.coordinates] = noise_curvatures.reshape(hyperparameters.noise_count, -1).sum(axis=1)
        self.shared_scales = (1 + curvatures) ** -0.5
        self._split_coordinates = surrogate.split_coordinates

    def apply_map(self, variables: Array) -> Array:
        """Return the step in the coordinates. The `variables` have their layout, followed by the r² mixing ones."""
        rank = self._loadings.shape[1]
        own_variables, mixing = np.split(variables, [len(variables) - rank**2])
        shared, loadings, roots, imputed = self._split_coordinates(own_variables)
        loading_step = np.matvec(self._row_maps, loadings)
        loading_step += self._loadings @ (self._mixing_scales * mixing.reshape(rank, rank))
        parts = shared * self.shared_scales, loading_step, roots * self._root_scales, imputed * self._imputed_scales
        return _Coordinates(*parts).flatten()

    def apply_transpose(self, gradient: Array) -> Array:
        """Return the gradient by the variables."""
        shared, loadings, roots, imputed = self._split_coordinates(gradient)
        rows = np.matvec(self._row_maps.mT, loadings)
        parts = _Coordinates(
            shared * self.shared_scales, rows, roots * self._root_scales, imputed * self._imputed_scales
        )
        return np.r_[parts.flatten(), (self._mixing_scales * (self._loadings.T @ loadings)).ravel()]


def _compute_whitened_eigenvalues(kernel: Kernel, problem: Problem, row_noise: Array) -> Array:
    """Return the eigenvalues of the Gram matrix relative to `row_noise`, apart from what an intercept absorbs."""
    gram = kernel.compute_gram(problem.X)
    floor = np.finfo(float).eps * gram.diagonal().max() / row_noise.max()
    if problem.intercept:
        gram = gram - gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
    return np.maximum(np.linalg.eigvalsh(gram / np.sqrt(np.outer(row_noise, row_noise))), floor)


def _measure_kernel_curvatures(likelihood: _FactorLikelihood, x: Array) -> Array:
    """Return the absolute second derivative in each coordinate of the scalar kernel, and 0 in those of the noise."""
    hyperparameters = likelihood.hyperparameters
    curvatures = np.zeros(len(hyperparameters.low))
    gradient = likelihood(x).gradient
    for index in range(len(curvatures) - hyperparameters.noise_count):
        shifted = x.copy()
        shifted[index] += CURVATURE_STEP
        curvatures[index] = abs(likelihood(shifted).gradient[index] - gradient[index]) / CURVATURE_STEP
    return curvatures


def _run_lbfgs(
    likelihood: _FactorLikelihood, preconditioner: _Preconditioner, start: Array, tol: float, max_iter: int
) -> _Descent:
    """Minimize `likelihood` from `start` until a step predicts, or two steps achieve, a gain of less than `tol`."""
    initial = likelihood(start)
    initial_gradient = preconditioner.apply_transpose(initial.gradient)
    # The first step of L-BFGS-B has the length 1, which this unit makes the preconditioned Newton step.
    unit = float(np.linalg.norm(initial_gradient))
    if unit**2 < tol or not max_iter:
        return _Descent(start, initial.value, True, 0)
    hyperparameters = likelihood.hyperparameters
    shared_count = len(hyperparameters.low)
    bounds = np.tile([-np.inf, np.inf], (len(initial_gradient), 1))
    limits = np.column_stack([hyperparameters.low, hyperparameters.high]) - start[:shared_count, None]
    bounds[:shared_count] = limits / (unit * preconditioner.shared_scales[:, None])
    values = [initial.value]
    predicted_gains = [unit**2]

    def evaluate_variables(variables: Array) -> tuple[float, Array]:
        if not variables.any():
            return initial.value, unit * initial_gradient
        try:
            value, gradient = likelihood(start + preconditioner.apply_map(unit * variables))
        except IllConditionedError:
            return initial.value + FAILED_VALUE_INCREASE, np.zeros(len(variables))
        gradient = preconditioner.apply_transpose(gradient)
        predicted_gains.append(float(gradient @ gradient))
        return value, unit * gradient

    with track_progress("Learning") as progress:

        def check_convergence(intermediate_result: OptimizeResult) -> None:
            values.append(intermediate_result.fun)
            progress.advance(log_likelihood=-values[-1])
            if predicted_gains[-1] < tol or (len(values) > 2 and values[-3] - values[-1] < tol):
                raise StopIteration

        result = minimize(
            evaluate_variables,
            np.zeros(len(bounds)),
            method="L-BFGS-B",
            jac=True,
            bounds=bounds,
            callback=check_convergence,
            options={"maxiter": max_iter, "maxcor": HISTORY_LENGTH, "ftol": 0, "gtol": 0},
        )
    x = start + preconditioner.apply_map(unit * result.x)
    return _Descent(x, values[-1], result.nit < max_iter, result.nit)


def _compute_principal_components(standardized: Array, weights: Array, rank: int) -> tuple[Array, Array]:
    """Return (n, r) scores of unit mean square and (T, r) loadings that fit `standardized` with `weights` in [0, 1]."""
    filled = weights * standardized
    for _ in range(IMPUTATION_ITER if (weights < 1).any() else 1):
        left, values, right = compute_svd(filled, full_matrices=False)
        scores = left[:, :rank] * np.sqrt(len(left))
        loadings = right[:rank].T * values[:rank] / np.sqrt(len(left))
        filled = weights * standardized + (1 - weights) * multiply_matrices(scores, loadings.T)
    return scores, loadings


def _extract_scalar_kernel(kernel: Kernel) -> Kernel:
    """Return k for a `kernel` of the form k * A, or raise ValueError if it has another form."""
    if (model := find_factor_model(kernel)) is not None:
        return model.kernel
    factors = factor_common_matrix(kernel.summands)
    if factors is None or not all(atom.scalar for atom, _ in kernel.summands):
        raise ValueError(f"rank requires a scalar kernel times one matrix, such as k * np.eye(T), but it is {kernel!r}")
    return Sum(tuple(Term(atom, np.asarray(amplitude)) for (atom, _), amplitude in zip(kernel.summands, factors[0])))


@dataclass(frozen=True)
class LowRankSearch:
    """The search for a factor model of some `rank`, with the options of `search`. It implements `Search`."""

    search: LikelihoodSearch
    rank: int

    def maximize_likelihood(
        self, kernel: Kernel, problem: Problem, noise: Array | None, start_noise: Any = None
    ) -> LikelihoodSolution:
        """Search from the principal components, or from `kernel` if that has this rank and there is a `start_noise`."""
        n, output_count = problem.Y.shape
        if self.search.neighbors is not None:
            n = min(n, 2 * self.search.neighbors)
        observed_counts = np.minimum(np.count_nonzero(problem.entry_weights, axis=0), n)
        entry_count = count_factor_model_entries(observed_counts, n, self.rank)
        if problem.has_shared_weights and (noise is None or noise.ndim == 1):
            entry_count = count_factor_model_entries([n, output_count], n, 1)
        require_memory(8 * entry_count, f"a model of rank {self.rank} on {n:,} rows", "learn from a subset of the rows")
        noise_count = 1 if self.search.tied_noise else output_count
        if noise is not None:
            noise_count = 0
            problem = apply_noise(problem, noise)
        model = None if start_noise is None else find_factor_model(kernel)
        if model is not None and model.loadings.shape[1] == self.rank:
            noise_variances = np.square(np.resize(start_noise, output_count))
            surrogate_round_count = 0
        else:
            model, noise_variances = self._initialize_model(_extract_scalar_kernel(kernel), problem, start_noise)
            surrogate_round_count = SURROGATE_ROUND_COUNT
        # W and a carry the overall scale, so the first amplitude is redundant.
        fixed = [*self.search.fixed, build_prefixes("term", len(model.kernel.summands))[0] + "amplitude"]
        hyperparameters = replace(self.search, fixed=fixed).build_hyperparameters(model.kernel, problem, noise_count)
        hyperparameters.noise_floor = 0.0
        pooled_variances = noise_variances.reshape(max(noise_count, 1), -1).mean(axis=1)
        shared = hyperparameters.encode_model(Model(model.kernel, pooled_variances))
        start = _Coordinates(shared, model.loadings, np.sqrt(model.amplitudes), np.empty(0)).flatten()
        likelihood = _FactorLikelihood(
            hyperparameters, self.rank, plan_blocks(model.kernel, problem.X, self.search.neighbors)
        )
        descent = self._descend(likelihood, start, surrogate_round_count)
        model, noise_variances = likelihood.decode_model(descent.x)
        penalty = hyperparameters.prior.compute_penalty(descent.x[: len(shared)])
        noise = np.sqrt(noise_variances) if noise is None else noise
        return LikelihoodSolution(
            model.build_kernel(), noise, penalty - descent.value, descent.converged, descent.iteration_count, -penalty
        )

    def _initialize_model(self, kernel: Kernel, problem: Problem, start_noise: Any) -> tuple[FactorModel, Array]:
        """Return a model from the principal components with `kernel` fitted to their scores, and noise variances."""
        weights = clip_weights(problem)
        targets = center_targets(problem)
        variances = compute_weighted_means(targets**2, weights)
        scales = np.sqrt(np.where(variances > 0, variances, variances.max() or 1))
        component_count = min(max(self.rank, 1), len(targets))
        scores, components = _compute_principal_components(targets / scales, weights, component_count)
        score_problem = Problem(problem.X, scores, intercept=problem.intercept)
        bounds = {name: pair for name, pair in self.search.bounds.items() if name != NOISE}
        score_search = replace(self.search, bounds=bounds, tied_noise=False)
        score_noise = None if start_noise is None else np.sqrt(INITIAL_INDEPENDENT_FRACTION)
        kernel = score_search.maximize_likelihood(kernel, score_problem, None, score_noise).kernel
        loadings = np.zeros((len(scales), self.rank))
        loadings[:, :component_count] = scales[:, None] * components[:, : self.rank]
        residuals = targets - scores[:, : self.rank] @ loadings[:, :component_count].T
        residual_variances = np.maximum(
            compute_weighted_means(residuals**2, weights), MIN_RESIDUAL_FRACTION * scales**2
        )
        model = FactorModel(kernel, loadings, INITIAL_INDEPENDENT_FRACTION * residual_variances)
        return model, residual_variances * compute_median_weights(problem)

    def _descend(self, likelihood: _FactorLikelihood, start: Array, surrogate_round_count: int) -> _Descent:
        """Minimize the surrogate from `start` in some rounds, and then `likelihood` itself."""
        tol = TOL_PER_PARAMETER * self.search.tol * len(start)
        surrogate = _SurrogateLikelihood(likelihood.hyperparameters, self.rank, likelihood.blocks)
        imputed_mask = surrogate.imputed_mask
        x = np.r_[start, _impute_targets(surrogate, start)[imputed_mask]]
        iteration_count = 0
        for _ in range(surrogate_round_count):
            preconditioner = _Preconditioner(surrogate, x, imputed_mask)
            descent = _run_lbfgs(surrogate, preconditioner, x, tol, min(MAX_SURROGATE_ITER, self.search.max_iter))
            x = descent.x
            iteration_count += descent.iteration_count
        preconditioner = _Preconditioner(surrogate, x, likelihood.imputed_mask)
        descent = _run_lbfgs(likelihood, preconditioner, x[: len(start)], tol, self.search.max_iter)
        return descent._replace(iteration_count=iteration_count + descent.iteration_count)

    def _differentiate_at(self, kernel: Kernel, problem: Problem, noise: Array) -> FactorDensity:
        """Return the density under a `kernel` that this search returned."""
        model = find_factor_model(kernel)
        if model is None:
            first_matrix = kernel.summands[0].matrix
            model = FactorModel(
                _extract_scalar_kernel(kernel), np.empty((len(first_matrix), 0)), first_matrix.diagonal()
            )
        system = System.from_problem(model.kernel, apply_noise(problem, noise), 1.0)
        blocks = plan_blocks(model.kernel, problem.X, self.search.neighbors)
        return compute_factor_density(system, model, center_targets(problem), problem.intercept, blocks)

    def compute_log_likelihood(self, kernel: Kernel, problem: Problem, noise: Array) -> float:
        """Return the log marginal likelihood of a learned `kernel`."""
        return -self._differentiate_at(kernel, problem, noise).value / 2

    def compute_leave_one_out(self, kernel: Kernel, problem: Problem, noise: Array) -> LeaveOneOut:
        """Return the leave-one-out distribution of each observation under a learned `kernel`."""
        _, coef, gradient = self._differentiate_at(kernel, problem, noise)
        return LeaveOneOut.from_inverse_diagonal(coef, gradient.noise + coef**2)


def build_low_rank_search(search: LikelihoodSearch, kernel: Kernel, problem: Problem, rank: Any) -> LowRankSearch:
    """Return the search for a model of this `rank`, or raise ValueError if the other options rule that out."""
    if search.stride > 1:
        raise ValueError("rank and gradients cannot be combined; omit rank to learn the full output matrix")
    rank = check_count(rank, "rank", 0, problem.Y.shape[1])
    if problem.Y.dtype.kind == "c" or not kernel.is_real:
        raise ValueError(f"rank is {rank}, which requires a real kernel and real targets")
    for pattern in *search.fixed, *search.bounds:
        if matches_parameter(MATRIX, str(pattern)):
            raise ValueError(
                f"fixed and bounds must not contain {pattern!r} when rank is given, which learns the matrix"
            )
    return LowRankSearch(search, rank)


def _impute_targets(surrogate: _SurrogateLikelihood, x: Array) -> Array:
    """Return the (n, T) fit of each row of the targets by the loadings at `x`, ignoring the other rows."""
    model, noise_variances = surrogate.decode_model(x)
    loadings = model.loadings
    precisions = ~surrogate.imputed_mask / (surrogate.inverse_weights * noise_variances)
    kernel_variance = model.kernel.compute_gram(surrogate.problem.X[:1])[0, 0] or 1
    information = np.einsum("it,ta,tb->iab", precisions, loadings, loadings) + np.eye(surrogate.rank) / kernel_variance
    scores = np.linalg.solve(information, ((precisions * surrogate.targets) @ loadings)[:, :, None])[:, :, 0]
    return scores @ loadings.T
