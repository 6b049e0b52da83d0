"""The negative log marginal likelihood, with its gradient and an estimate of its Hessian."""

from functools import cached_property, partial

import numpy as np

from ..._resources import split_range
from ...data.problem import Problem
from ...data.replicates import Replicates, find_replicates, multiply_at_points
from ...factorizations.base import Factorization
from ...factorizations.intercepts import eliminate_intercepts
from ...factorizations.planner import LIKELIHOOD_WORKLOAD, factorize_system, plan_factorization
from ...factorizations.separable import SeparableFactorization
from ...factorizations.system import System
from ...kernels.base import Atom
from ...kernels.multipole import select_product_kernel
from ...kernels.radial import Radial
from ...linalg.blas import multiply_matrices
from ...linalg.pair_products import multiply_by_difference_products
from ...records import Array, IllConditionedError
from ...statespace.model import is_series
from .hyperparameters import MATRIX, Hyperparameter, Hyperparameters, Model
from .scales import center_targets
from .solution import LeaveOneOut

DIFFERENCE_STEP = 1e-4
"""The forward-difference step in a coordinate of an atom. It affects the Hessian estimate only, not the gradient."""

MAX_DIFFERENCED_LENGTH_SCALES = 3
"""For more length scales, one product with the radial derivative is cheaper than a kernel product for each."""

TILE_ROW_COUNT = 256
"""The rows of the radial derivative matrix that are held at once."""


class Likelihood:
    """The likelihood of a problem's observations, whose noise variances are the model's divided by the weights.

    Outputs that share a scalar kernel, their weights and their noise are `column_count` right-hand sides of a system
    with one output.
    """

    def __init__(self, hyperparameters: Hyperparameters, problem: Problem) -> None:
        self.hyperparameters = hyperparameters
        self.problem = problem
        kernel = hyperparameters.kernel
        has_common_system = kernel.is_scalar and hyperparameters.noise_count <= 1 and problem.has_shared_weights
        self.targets = np.expand_dims(center_targets(problem, hyperparameters.stride), 1 if has_common_system else 2)
        self.column_count = self.targets.shape[2]
        self.density_exponent = 1.0 if hyperparameters.is_complex else 0.5
        self.inverse_weights = System.from_problem(kernel, problem, 1.0).noise
        self.observed_mask = np.broadcast_to(self.inverse_weights < np.inf, self.targets.shape[:2])
        self.observation_count = int(self.observed_mask.sum()) * self.column_count
        self.intercept_mask: Array = np.asarray(self.observed_mask.any(axis=0)) & problem.intercept
        self.intercept_mask &= np.arange(len(self.intercept_mask)) % hyperparameters.stride == 0
        self.check_memory()

    def check_memory(self) -> None:
        """Raise MemoryError now if the factorization is too large, before any work on smaller subsets."""
        plan_factorization(self.build_system(Model(self.hyperparameters.kernel, np.ones(1))), LIKELIHOOD_WORKLOAD)

    def factorize_model(self, model: Model) -> Factorization:
        """Factorize the covariance matrix of the observations under `model`."""
        return factorize_system(self.build_system(model), LIKELIHOOD_WORKLOAD)

    def adapt_to_model(self, x: Array) -> bool:
        """Rebuild any approximation for the model at `x`, and return whether that changed the likelihood."""
        return False

    def compute_white_noise_value(self) -> float:
        """Return the negative log likelihood if the targets are noise alone, with one variance for each output."""
        weights = np.broadcast_to(1 / self.inverse_weights, self.observed_mask.shape)
        counts = self.observed_mask.sum(axis=0) * self.column_count
        sums = np.einsum("it,itk->t", weights, abs(self.targets) ** 2)
        log_variances = np.log(np.where(sums > 0, sums / np.maximum(counts, 1), self.hyperparameters.noise_scales))
        log_determinant = counts @ log_variances - self.column_count * np.log(weights[self.observed_mask]).sum()
        constant = self.observation_count * (1 + np.log(np.pi / self.density_exponent))
        return float(self.density_exponent * (log_determinant + constant))

    @property
    def has_independent_noise_coordinates(self) -> bool:
        """Whether there are several noise variances, each of which affects only its own output."""
        return self.hyperparameters.kernel.is_scalar and self.hyperparameters.noise_count > 1

    @cached_property
    def noise_derivatives(self) -> Array:
        """The (n, T) derivatives of each observation's noise variance with respect to the model's."""
        return np.where(self.observed_mask, self.inverse_weights, 0)

    @cached_property
    def replicates(self) -> Replicates | None:
        """The repeated inputs, which a product with a Gram matrix merges unless it takes linear time without that."""
        X = self.problem.X
        return None if is_series(self.hyperparameters.kernel, X) else find_replicates(X)

    def build_system(self, model: Model) -> System:
        """Return the covariance matrix of the observations under `model`."""
        noise = self.inverse_weights * model.noise_variances
        return System(model.kernel, self.problem.X, self.targets.shape[1], noise)

    def compute_relative_residual(self, x: Array, rhs: Array, coef: Array) -> float:
        """Return the largest residual of `coef` in the system at `x`, relative to each output's largest target."""
        system = self.build_system(self.hyperparameters.decode_model(x))
        noise = np.where(self.observed_mask, system.noise, 0)[:, :, None]
        fitted = multiply_at_points(
            lambda X, c: select_product_kernel(system.kernel, X, X).apply_gram(X, X, c), system.X, coef, self.replicates
        )
        residual = abs(rhs - fitted - noise * coef)
        root_precisions = system.noise[:, :, None] ** -0.5
        max_targets = (abs(self.targets) * root_precisions).max(axis=0)
        max_residuals = (residual * root_precisions).max(axis=0)
        return float((max_residuals / np.where(max_targets > 0, max_targets, np.inf)).max())

    def __call__(self, x: Array) -> Evaluation | None:
        """Evaluate the likelihood at the coordinates `x`, or return None if that fails in double precision."""
        try:
            with np.errstate(all="ignore"):
                evaluation = Evaluation(self, x)
        except IllConditionedError:
            return None
        is_valid = np.isfinite(evaluation.value) and evaluation.quadratic_form >= 0
        return evaluation if is_valid else None


class Evaluation:
    """The negative log likelihood `value` at the coordinates `x`, minimized over the intercepts, plus the `penalty`.

    `rhs` holds the targets minus the intercepts, and `coef` the inverse covariance times `rhs`. The gradient
    overwrites the factorization, so `compute_information` must be called first.
    """

    def __init__(self, likelihood: Likelihood, x: Array) -> None:
        self.likelihood = likelihood
        self.x = x
        self.hyperparameters = likelihood.hyperparameters
        self.model = self.hyperparameters.decode_model(x)
        self.X = likelihood.problem.X
        self.factorization = likelihood.factorize_model(self.model)
        self.coef, intercept = self._solve_targets()
        self.rhs = likelihood.targets - likelihood.observed_mask[:, :, None] * intercept
        self.quadratic_form = float(np.einsum("itk,itk->", self.rhs.conj(), self.coef).real)
        log_determinant = likelihood.column_count * self.factorization.compute_log_determinant()
        normalization = likelihood.observation_count * np.log(np.pi / likelihood.density_exponent)
        self.penalty = self.hyperparameters.prior.compute_penalty(x)
        self.value = (
            likelihood.density_exponent * (log_determinant + self.quadratic_form + normalization) + self.penalty
        )

    def _solve_targets(self) -> tuple[Array, Array]:
        """Return the (n, T, k) coefficients and the (T, k) intercepts, in O(n T) memory if the outputs decouple."""
        targets = self.likelihood.targets
        intercept_mask = self.likelihood.intercept_mask
        if isinstance(self.factorization, SeparableFactorization) and intercept_mask.all():
            return self.factorization.solve_with_intercepts(targets)
        if self.model.kernel.is_scalar and len(intercept_mask) > 1 and intercept_mask.all():
            solved = self.factorization.solve_system(np.concatenate([targets, np.ones(targets.shape)], axis=2)).values
            coef, solved_ones = np.split(solved, 2, axis=2)
            intercept = coef.sum(axis=0) / solved_ones.sum(axis=0).real
            return coef - solved_ones * intercept, intercept
        _, solution = eliminate_intercepts(self.factorization, intercept_mask, targets)
        return solution.coef, solution.intercept

    def compute_leave_one_out(self) -> LeaveOneOut:
        """Return the leave-one-out distribution of each observation. This overwrites the factorization."""
        zeros = np.zeros((*self.coef.shape[:2], 1), self.model.kernel.dtype)
        diagonal = self.factorization.compute_gradient(zeros, 1).noise  # the gradient of log det by the noise
        coef = self.coef.reshape(len(self.coef), -1)
        return LeaveOneOut.from_inverse_diagonal(coef, np.broadcast_to(diagonal, coef.shape))

    def _multiply_atom(self, atom: Atom) -> Array:
        """Return the Gram matrix of `atom` times the coefficients."""
        return multiply_at_points(lambda X, c: atom.apply_gram(X, X, c), self.X, self.coef, self.likelihood.replicates)

    def _apply_noise_derivatives(self, tangents: Array) -> Array:
        """Return the (n, T, k, p) products of the coefficients with p changes `tangents` of the noise variances."""
        weighted_coef = self.likelihood.noise_derivatives[:, :, None] * self.coef
        return weighted_coef[..., None] * tangents.T[:, None]

    def _apply_covariance_derivatives(self, entry: Hyperparameter, atom_products: dict[int, Array]) -> Array:
        """Return the derivative of the covariance by each of the p coordinates of `entry`, times `coef`: (n, T, k, p).

        Independent noise coordinates share one column, in which each fills the entries of its output.
        `atom_products` caches `_multiply_atom` for each term.
        """
        term, name, transform, coordinates = entry
        tangents = transform.compute_tangents(self.x[coordinates])
        if entry.is_noise and self.likelihood.has_independent_noise_coordinates:
            return self._apply_noise_derivatives(tangents.sum(axis=0, keepdims=True))
        if entry.is_noise:
            return self._apply_noise_derivatives(tangents)
        atom, matrix = self.model.kernel.summands[term]
        if term not in atom_products:
            atom_products[term] = self._multiply_atom(atom)
        if name == MATRIX:
            products = _apply_matrices(atom_products[term], tangents)
            if self.hyperparameters.noise_count:
                floor_tangents = self.hyperparameters.compute_noise_floors(term, tangents)
                products = products + self._apply_noise_derivatives(floor_tangents)
        elif isinstance(atom, Radial) and len(tangents) > MAX_DIFFERENCED_LENGTH_SCALES:
            multiply = partial(_apply_length_scale_derivatives, atom)
            derivatives = multiply_at_points(multiply, self.X, self.coef, self.likelihood.replicates)
            products = _apply_matrices(derivatives, matrix[None]).reshape(*self.coef.shape, -1)
        else:
            value = np.asarray(atom.parameters[name])
            columns = []
            for tangent in tangents:
                perturbed = atom.with_parameters(**{name: (value + DIFFERENCE_STEP * tangent)[()]})
                derivative = (self._multiply_atom(perturbed) - atom_products[term]) / DIFFERENCE_STEP
                columns.append(_apply_matrices(derivative, matrix[None]))
            products = np.concatenate(columns, axis=3)
        has_conjugate = term in self.hyperparameters.conjugates.values()
        return 2 * products.real if has_conjugate else products

    def compute_information(self) -> Array:
        """Return the average of the observed and the expected information matrix, which needs no trace.

        It is proportional to V* P V, for the inverse covariance P and the covariance derivatives times `coef`, V.
        """
        atom_products: dict[int, Array] = {}
        blocks = [self._apply_covariance_derivatives(entry, atom_products) for entry in self.hyperparameters.entries]
        products = np.concatenate(blocks, axis=3)
        del blocks
        if not self.hyperparameters.is_complex:
            products = products.real
        solved = self.factorization.solve_system(products.reshape(*products.shape[:2], -1)).values
        size = products.shape[3]
        information = multiply_matrices(products.reshape(-1, size).conj().T, solved.reshape(-1, size)).real
        if self.likelihood.has_independent_noise_coordinates:  # they are the last ones
            by_output = np.einsum("it,itp->tp", products[:, :, 0, -1].conj(), solved).real
            cross_terms = by_output[:, :-1]
            information = np.block([[information[:-1, :-1], cross_terms.T], [cross_terms, np.diag(by_output[:, -1])]])
        return self.likelihood.density_exponent * (information + information.T) / 2

    @cached_property
    def _parameter_gradients(self) -> list[Array]:
        """The gradient with respect to the value of each hyperparameter."""
        likelihood = self.likelihood
        hyperparameters = self.hyperparameters
        rhs = self.rhs
        if self.model.kernel.is_real and rhs.dtype.kind == "c":
            rhs = np.ascontiguousarray(rhs).view(float)
        kernel_gradient = self.factorization.compute_gradient(rhs, likelihood.column_count)
        del self.factorization
        noise_gradient = (kernel_gradient.noise * likelihood.noise_derivatives).sum(axis=0)
        if hyperparameters.noise_count <= 1:
            noise_gradient = noise_gradient.sum(keepdims=True)
        gradients = []
        for entry in hyperparameters.entries:
            if entry.is_noise:
                gradient = noise_gradient
            elif entry.name == MATRIX:
                gradient = kernel_gradient.terms[entry.term].matrix
                if hyperparameters.noise_count:
                    gradient = gradient + self._compute_floor_gradient(entry.term, gradient.shape, noise_gradient)
            else:
                gradient = kernel_gradient.terms[entry.term].atom[entry.name]
            # For real observations, a conjugate term contributes as much as the original.
            multiplicity = 2 if entry.term in hyperparameters.conjugates.values() else 1
            gradients.append(np.asarray(likelihood.density_exponent * multiplicity * gradient))
        return gradients

    def _compute_floor_gradient(self, term: int, shape: tuple[int, ...], noise_gradient: Array) -> Array:
        """Return the gradient with respect to the matrix or amplitude of `term` through the noise floor."""
        if not shape:
            return self.hyperparameters.compute_noise_floors(term, np.ones(1))[0] @ noise_gradient
        identity = np.eye(shape[0])
        diagonal_units = identity[:, None] * identity
        return np.diag(self.hyperparameters.compute_noise_floors(term, diagonal_units) @ noise_gradient)

    def compute_gradient(self) -> Array:
        """Return the gradient with respect to the coordinates."""
        result = np.empty(len(self.x))
        for entry, gradient in zip(self.hyperparameters.entries, self._parameter_gradients):
            tangents = entry.transform.compute_tangents(self.x[entry.coordinates])
            result[entry.coordinates] = np.tensordot(tangents, gradient, gradient.ndim).real
        return result + self.hyperparameters.prior.compute_gradient(self.x)

    def compute_transform_curvature(self) -> Array:
        """Return what the nonlinear transforms and the prior add to `compute_information` in the Hessian estimate."""
        curvature = np.zeros((len(self.x), len(self.x)))
        for (_, _, transform, coordinates), gradient in zip(self.hyperparameters.entries, self._parameter_gradients):
            curvature[coordinates, coordinates] = transform.compute_curvature(self.x[coordinates], gradient)
        curvature.reshape(-1)[:: len(curvature) + 1] += self.hyperparameters.prior.precisions
        return curvature


def _apply_length_scale_derivatives(atom: Radial, X: Array, coef: Array) -> Array:
    """Return the derivatives of K @ `coef` by the logarithm of each input's length scale, as (n, T, k d)."""

    def multiply_slopes(columns: Array) -> Array:
        row_ranges = split_range(len(X), TILE_ROW_COUNT)
        return np.vstack([multiply_matrices(atom.compute_shape_tile(X[rows], X, 1), columns) for rows in row_ranges])

    scaled = (X - X.mean(axis=0)) * (np.sqrt(atom.metric_scale) / atom.length_scale)
    derivatives = multiply_by_difference_products(multiply_slopes, scaled, -scaled, coef.reshape(len(X), -1))
    return derivatives.reshape(*coef.shape[:2], -1)


def _apply_matrices(product: Array, matrices: Array) -> Array:
    """Apply each of p output `matrices` or amplitudes to an atom's (n, T, k) `product`, giving (n, T, k, p)."""
    if matrices.ndim == 1:
        return product[..., None] * matrices
    matrix_count, order, _ = matrices.shape
    n = len(product)
    rows = product.reshape(n, order, -1).swapaxes(1, 2).reshape(-1, order)
    mixed = multiply_matrices(rows, matrices.reshape(-1, order).T).reshape(n, -1, matrix_count, order)
    return mixed.transpose(0, 3, 1, 2).reshape(*product.shape, matrix_count)
