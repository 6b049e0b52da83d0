"""The posterior of the values alone, for a fit to gradients in several inputs.

Each output has d + 1 columns in such a fit. The Schur complements of a factorization solve for all of them at every
query, whereas the kriging weights of the values take one solve for each output.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..._resources import require_memory, split_range
from ...factorizations.decoupling import Decoupling
from ...factorizations.intercepts import InterceptSolver
from ...factorizations.planner import Workload
from ...factorizations.system import System, compute_work_entry_count
from ...kernels.base import Term, build_kernel
from ...kernels.differential import WithGradient
from ...linalg.arrays import compute_column_inner_products
from ...linalg.blas import multiply_matrices
from ...linalg.gaussian import compute_covariance_root, draw_from_root
from ...records import Array
from .kriging import (
    compute_gram_jacobian,
    compute_variance_jacobian,
    convert_variance_jacobian,
    join_variance_jacobians,
    solve_kriging_system,
    split_jacobian_queries,
    tile_cross_covariance,
)
from .posterior import ExactPosterior
from .sampling import MAX_EXACT_ORDER, SampleRequest
from .solve import RidgeSolution

MIN_STRIDE = 4
"""Kriging weights cost twice a Schur complement for each column, so they are faster from this number of columns."""

COLUMN_COPY_COUNT = 4
"""The number of arrays of the size of the kernel columns that a covariance holds at once."""


class ValuePosterior(ExactPosterior):
    """The posterior of an exact fit to gradients, whose results have one column for each output."""

    def compute_std(self, Z: Array) -> Array:
        """Return the (m, T) standard deviations at `Z`."""
        variances = self._run_query(partial(self._compute_variances, Z=Z), self._record_queries(len(Z)))
        return np.sqrt(np.maximum(variances, 0)) * self._value_scales

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance matrix at `Z`."""
        scales = np.tile(self._value_scales, len(Z))
        return self._compute_unscaled_covariance(Z) * scales * scales[:, None]

    def compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        """Return the covariance between the values at `X` and at the fewer points `Z`."""
        return tile_cross_covariance(self.compute_covariance, X, Z)

    def compute_std_jacobian(self, Z: Array, stride: int) -> Array:
        """Return the (m, T, d) derivatives of the standard deviations."""

        def differentiate_std(solver: InterceptSolver) -> Array:
            decoupling, parts = self._split_parts(solver)
            jacobians = [part.compute_variance_jacobian(Z) for part in parts]
            variance_jacobian = join_variance_jacobians(decoupling, jacobians, 1)
            return convert_variance_jacobian(variance_jacobian, self._compute_variances(solver, Z))

        return self._value_scales[:, None] * self._run_query(differentiate_std, self._record_queries(len(Z)))

    def draw_errors(self, Z: Array, stride: int, request: SampleRequest) -> Array:
        """Draw (m, T, k) joint samples, minus the mean."""
        scales = self._value_scales
        if len(Z) * len(scales) > MAX_EXACT_ORDER:
            return super().draw_errors(Z, stride, request)
        prior_variances = _build_value_system(self.factorization.system, stride).compute_prior_variance(Z)
        root = compute_covariance_root(self._compute_unscaled_covariance(Z), prior_variances.ravel())
        errors = draw_from_root(root, request.sample_count, request.rng, request.is_complex)
        return errors.reshape(len(Z), len(scales), -1) * scales[:, None]

    @property
    def _value_scales(self) -> Array:
        return self._prior_scales[:: self._stride]

    def _record_queries(self, query_count: int) -> Workload:
        """Count a call in the unit of the planner, which is a point with all of its columns."""
        return super()._record_queries(math.ceil(query_count / self._stride))

    def _split_parts(self, solver: InterceptSolver) -> tuple[Decoupling, list[_ValueKriging]]:
        """Return the decoupling of the values, and the kriging of each of its parts."""
        decoupling, solvers = solver.split_parts()
        intercept_mask = self._intercept_mask[: decoupling.width]
        parts = [_ValueKriging(part_solver, intercept_mask, self._stride) for part_solver in solvers]
        return replace(decoupling, system=_build_value_system(decoupling.system, self._stride)), parts

    def _compute_variances(self, solver: InterceptSolver, Z: Array) -> Array:
        if not len(Z):
            return np.empty((0, len(self._value_scales)))
        decoupling, parts = self._split_parts(solver)
        variances = [part.compute_variances(Z)[:, :, None] for part in parts]
        return join_variance_jacobians(decoupling, variances, 1)[:, :, 0]

    def _compute_unscaled_covariance(self, Z: Array) -> Array:
        def join_covariances(solver: InterceptSolver) -> Array:
            decoupling, parts = self._split_parts(solver)
            return decoupling.join_blocks([part.compute_covariance(Z)[None] for part in parts], decoupling.mixing)[0]

        return self._run_query(join_covariances, self._record_queries(len(Z)))


class _ValueKriging:
    """The best unbiased predictions of every `stride`-th column of the system of `solver`."""

    def __init__(self, solver: InterceptSolver, intercept_mask: Array, stride: int) -> None:
        self._solver = solver
        self._intercept_mask = intercept_mask
        self._stride = stride
        self._system = solver.factorization.system
        self._value_system = _build_value_system(self._system, stride)

    def _compute_columns(self, Z: Array) -> Array:
        """Return the (n T stride, m T) prior covariance between the observations and the values at `Z`."""
        system = self._value_system
        values = system.compute_gram(system.X, Z).reshape(1, *system.shape, -1)
        derivatives = compute_gram_jacobian(system.kernel, system.output_count, 1, system.X, Z)
        return np.moveaxis(np.concatenate([values, derivatives]), 0, 2).reshape(self._system.entry_count, -1)

    def _solve_weights(self, columns: Array) -> tuple[Array, Array]:
        """Return the kriging weights, in the shape of `columns`, and the (T, m T) multipliers of the values."""
        rhs = columns.reshape(*self._system.shape, -1, self._value_system.output_count).copy()
        weights, multipliers = solve_kriging_system(self._solver, self._intercept_mask, rhs)
        return weights.reshape(columns.shape), multipliers[:: self._stride]

    def compute_variances(self, Z: Array) -> Array:
        """Return the (m, T) posterior variances."""
        output_count = self._value_system.output_count
        variances = self._value_system.compute_prior_variance(Z)
        block_size = compute_work_entry_count() // (self._system.entry_count * output_count)
        for rows in split_range(len(Z), block_size):
            columns = self._compute_columns(Z[rows])
            weights, multipliers = self._solve_weights(columns)
            variances[rows] -= compute_column_inner_products(columns, weights).reshape(-1, output_count)
            variances[rows] -= np.einsum("tit->it", multipliers.reshape(output_count, -1, output_count)).real
        return variances

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) posterior covariance."""
        byte_count = COLUMN_COPY_COUNT * self._system.kernel.dtype.itemsize * self._system.entry_count
        byte_count *= len(Z) * self._value_system.output_count
        require_memory(byte_count, f"the covariance of {len(Z):,} points", "take fewer points, or use std")
        columns = self._compute_columns(Z)
        weights, multipliers = self._solve_weights(columns)
        explained = multiply_matrices(columns.conj().T, weights) + np.tile(multipliers, (len(Z), 1))
        return self._value_system.compute_gram(Z) - explained

    def compute_variance_jacobian(self, Z: Array) -> Array:
        """Return the (m, T, d) derivatives of the posterior variances."""
        blocks = []
        for rows in split_jacobian_queries(Z, self._system.entry_count, self._value_system.output_count):
            weights = self._solve_weights(self._compute_columns(Z[rows]))[0]
            blocks.append(compute_variance_jacobian(self._system, weights, self._stride, Z[rows]))
        return np.concatenate(blocks)


def _build_value_system(system: System, stride: int) -> System:
    """Return the system of the values, whose derivatives `system` also has."""
    terms = [Term(atom.base, matrix) for atom, matrix in system.kernel.terms if isinstance(atom, WithGradient)]
    return System(build_kernel(terms), system.X, system.output_count // stride, system.noise[:, ::stride])


def build_exact_posterior(solution: RidgeSolution, *, shares_amplitude: bool = False) -> ExactPosterior:
    """Return the posterior of `solution`, which is a `ValuePosterior` if that is faster."""
    terms = solution.factorization.system.kernel.terms
    is_lifted = bool(terms) and all(isinstance(atom, WithGradient) for atom, _ in terms)
    posterior_class = ValuePosterior if solution.ridge.stride >= MIN_STRIDE and is_lifted else ExactPosterior
    return posterior_class(solution, shares_amplitude=shares_amplitude)
