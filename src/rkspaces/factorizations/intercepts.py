"""Eliminates unpenalized intercepts from the saddle-point system [[K + noise, U], [U*, 0]] [coef; b] = [y; 0].

U has one indicator column for each output with an intercept, so the elimination is a `WoodburyCorrection`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..linalg.blas import multiply_matrices
from ..records import Array
from .base import Factorization, LinearSolution, solve_systems
from .channels import ChannelFactorization
from .decoupling import Decoupling, Part
from .factor_model import FactorModelFactorization
from .imputation import ImputationFactorization
from .leave_out import find_undetermined_entries, solve_group_blocks
from .reductions import ShiftedInverse
from .system import System
from .woodbury import WoodburyCorrection, WoodburyFactorization


class InterceptSolution(NamedTuple):
    """The (n, T, k) `coef` and the (T, k) `intercept` of a solve, and its `iteration_count`."""

    coef: Array
    intercept: Array
    iteration_count: int


def _build_indicators(intercept_mask: Array) -> Array:
    """Return the (T, c) rows of U at one point, for the c outputs in the (T,) `intercept_mask`."""
    return np.eye(len(intercept_mask))[:, intercept_mask]


def _restrict_to_observed(intercept_mask: Array, system: System) -> Array:
    """Remove the outputs without an observation from `intercept_mask`."""
    return intercept_mask & (system.noise < np.inf).any(axis=0)


class _ProjectedFactorization(WoodburyFactorization):
    """The block of the inverse saddle-point matrix that maps y to the coefficients. `solved_basis` is P U."""

    def __init__(self, base: Factorization, intercept_mask: Array, solved_basis: Array) -> None:
        super().__init__(base, base.system, solved_basis, solved_basis.sum(axis=0)[intercept_mask])
        self.intercept_mask = intercept_mask

    def evaluate_basis(self, Z: Array) -> Array:
        return _build_indicators(self.intercept_mask)


class InterceptSolver:
    """The saddle-point system of a `factorization`, as built by `eliminate_intercepts`.

    Decoupled outputs are eliminated part by part, so that the cost is linear in T.
    """

    def __init__(self, factorization: Factorization) -> None:
        self.factorization = factorization
        self._decoupling = None
        self._bases: Sequence[Factorization] = (factorization,)
        if isinstance(factorization, ChannelFactorization):
            self._decoupling = factorization.decoupling
            self._bases = factorization.components
        self._projections: dict[int, _ProjectedFactorization] = {}

    def _split_rhs(self, rhs: Array) -> list[Array]:
        return [rhs] if self._decoupling is None else self._decoupling.split_rhs(rhs)

    def _split_mask(self, intercept_mask: Array) -> list[Array]:
        if self._decoupling is None:
            return [intercept_mask]
        channel_masks = intercept_mask.reshape(self._decoupling.channel_count, -1)
        return [channel_masks[part.channels].any(axis=0) for part in self._decoupling.parts]

    def split_parts(self) -> tuple[Decoupling, list[InterceptSolver]]:
        """Return the independent parts of the system, which may be only one, and the solver of each."""
        if self._decoupling is None:
            system = self.factorization.system
            return Decoupling(system, 1, (Part([0], system),)), [self]
        solvers = [InterceptSolver(base) for base in self._bases]
        for index, projection in self._projections.items():
            solvers[index]._decoupling = None
            solvers[index]._bases = (projection.base,)
            solvers[index]._projections[0] = projection
        return self._decoupling, solvers

    def _eliminate_and_solve(self, intercept_mask: Array, rhs: Array, tolerance: float | None) -> InterceptSolution:
        """Build the projections, with U and `rhs` in one solve, which takes an iterative solver the time of either."""
        rhs_list = self._split_rhs(rhs)
        systems = [base.system for base in self._bases]
        masks = list(map(_restrict_to_observed, self._split_mask(intercept_mask), systems))
        augmented_rhs_list = []
        for part_rhs, mask in zip(rhs_list, masks):
            indicators = _build_indicators(mask)
            basis = np.broadcast_to(indicators, (len(part_rhs), *indicators.shape))
            augmented_rhs_list.append(np.concatenate([part_rhs, basis], axis=2))
        solutions = solve_systems(self._bases, augmented_rhs_list, tolerance)
        for index, (base, mask) in enumerate(zip(self._bases, masks)):
            if not mask.any():
                continue
            values, iteration_count = solutions[index]
            column_count = rhs_list[index].shape[2]
            solved_basis = values[:, :, column_count:]
            if base.system.kernel.is_real:
                solved_basis = solved_basis.real
            self._projections[index] = _ProjectedFactorization(base, mask, solved_basis.copy())
            solutions[index] = LinearSolution(values[:, :, :column_count], iteration_count)
        return self._assemble_solution(solutions, rhs_list)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> InterceptSolution:
        """Return the coefficients and the intercepts that fit the (n, T, k) `rhs`."""
        if not self._projections:
            values, iteration_count = self.factorization.solve_system(rhs, tolerance=tolerance)
            return InterceptSolution(values, np.zeros(rhs.shape[1:]), iteration_count)
        rhs_list = self._split_rhs(rhs)
        return self._assemble_solution(solve_systems(self._bases, rhs_list, tolerance), rhs_list)

    def _assemble_solution(self, solutions: Sequence[LinearSolution], rhs_list: Sequence[Array]) -> InterceptSolution:
        """Correct the `solutions` of the parts for their intercepts, and join them."""
        coefs = [solution.values for solution in solutions]
        intercepts = [np.zeros(rhs.shape[1:]) for rhs in rhs_list]
        for index, projection in self._projections.items():
            parameters = projection.compute_parameters(rhs_list[index])
            coefs[index] = projection.correction.correct_solution(coefs[index], parameters)
            intercepts[index] = np.zeros(intercepts[index].shape, parameters.dtype)
            intercepts[index][projection.intercept_mask] = parameters
        iteration_count = max(solution.iteration_count for solution in solutions)
        decoupling = self._decoupling
        if decoupling is None:
            return InterceptSolution(coefs[0], intercepts[0], iteration_count)
        intercept = decoupling.join_channels([piece[None] for piece in intercepts], decoupling.mixing)[0]
        return InterceptSolution(decoupling.join_coefficients(coefs), intercept, iteration_count)

    @cached_property
    def _projected(self) -> Factorization:
        """The map from y to the coefficients, for all parts together."""
        if not self._projections:
            return self.factorization
        parts = [self._projections.get(index, base) for index, base in enumerate(self._bases)]
        return parts[0] if self._decoupling is None else ChannelFactorization(self._decoupling, parts)

    def compute_schur_complement(self, Z: Array) -> Array:
        """Return the (m T, m T) Schur complement of the saddle-point matrix, bordered by m points `Z`."""
        return self._projected.compute_schur_complement(Z)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        """Return the diagonal of `compute_schur_complement`, with shape (m, T)."""
        return self._projected.compute_schur_diagonal(Z)

    def compute_leave_out_residuals(self, coef: Array, row_groups: Sequence[Array]) -> Array:
        """Return y - f(x) at each row for the fit without its group, with shape (n, T, k) and NaN where undefined.

        `coef` is the solution for y. `row_groups` holds a (g, s) array of rows for each group size s, and covers each
        row once. The factorization needs `Capability.INVERSE_BLOCKS`.
        """
        decoupling = self._decoupling
        if decoupling is None:
            return self._compute_part_residuals(0, coef, row_groups)
        part_coefs = decoupling.split_channels(coef, decoupling.mixing)
        pieces = [self._compute_part_residuals(index, piece, row_groups) for index, piece in enumerate(part_coefs)]
        return decoupling.join_channels(pieces, decoupling.mixing)

    def _compute_part_residuals(self, index: int, coef: Array, row_groups: Sequence[Array]) -> Array:
        projection = self._projections.get(index)
        if projection is None:
            return _solve_leave_out(self._bases[index], None, coef, row_groups)
        return _solve_leave_out(projection, projection.intercept_mask, coef, row_groups)


class _FactorModelInterceptSolver(InterceptSolver):
    """An intercept for every output of a factor model, which eliminates them without an (n, T, T) array."""

    _projected: FactorModelFactorization

    def __init__(self, factorization: FactorModelFactorization) -> None:
        super().__init__(factorization)
        self._projected = factorization.project_intercepts()

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> InterceptSolution:
        return InterceptSolution(*self._projected.solve_with_intercepts(rhs), iteration_count=0)

    def _compute_part_residuals(self, index: int, coef: Array, row_groups: Sequence[Array]) -> Array:
        return _solve_leave_out(self._projected, np.ones(coef.shape[1], bool), coef, row_groups)


def _solve_leave_out(
    factorization: Factorization, intercept_mask: Array | None, coef: Array, row_groups: Sequence[Array]
) -> Array:
    """Return the leave-out residuals of a `factorization` from which the intercepts, if any, are eliminated."""
    system = factorization.system
    residuals = np.empty(coef.shape, coef.dtype)
    for rows in row_groups:
        undetermined_mask = None
        if intercept_mask is not None:
            undetermined_mask = find_undetermined_entries(system, intercept_mask, rows)
        blocks = factorization.compute_inverse_blocks(rows)
        residuals[rows] = solve_group_blocks(blocks, coef[rows], system.observed_mask[rows], undetermined_mask)
    return residuals


class _ImputingSolver(InterceptSolver):
    """Eliminates the intercepts from the filled system, whose outputs decouple, and imputes with that solver.

    The T right-hand sides of the intercepts are solved only for the first Schur complement.
    """

    def __init__(self, factorization: ImputationFactorization, intercept_mask: Array) -> None:
        super().__init__(factorization)
        del self._projections
        self._imputation = factorization
        self._intercept_mask = intercept_mask
        self._filled_solver = self._build_plain_solver(factorization.filled)

    def _build_plain_solver(self, factorization: Factorization) -> InterceptSolver:
        solver = InterceptSolver(factorization)
        solver._eliminate_and_solve(self._intercept_mask, np.zeros((*factorization.system.shape, 1)), None)
        return solver

    @cached_property
    def _projections(self) -> dict[int, _ProjectedFactorization]:  # type: ignore[override]
        return self._build_plain_solver(self.factorization)._projections

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> InterceptSolution:
        completed, iteration_count = self._imputation.impute_values(rhs, self._filled_solver._projected)
        coef, intercept, _ = self._filled_solver.solve_system(completed)
        return InterceptSolution(self._imputation.clear_missing(coef), intercept, iteration_count)


def eliminate_intercepts(
    factorization: Factorization, intercept_mask: Array, rhs: Array, *, tolerance: float | None = None
) -> tuple[InterceptSolver, InterceptSolution]:
    """Return the solver with an intercept for each output in the (T,) `intercept_mask`, and its solution for `rhs`.

    An output without an observation gets the intercept 0. Apart from that, the mask must be the same for all
    channels of a decoupled system.
    """
    solver = InterceptSolver(factorization)
    if not np.count_nonzero(intercept_mask):
        return solver, solver.solve_system(rhs, tolerance=tolerance)
    if isinstance(factorization, FactorModelFactorization) and intercept_mask.all():
        solver = _FactorModelInterceptSolver(factorization)
        return solver, solver.solve_system(rhs)
    if isinstance(factorization, ImputationFactorization):
        solver = _ImputingSolver(factorization, intercept_mask)
        return solver, solver.solve_system(rhs)
    return solver, solver._eliminate_and_solve(intercept_mask, rhs, tolerance)


class ShiftedFits:
    """The fits of the (n, T, k) `rhs` for g multiples `regs` of the noise of `inverse.system`.

    `coef` has shape (n, T, g, k), and `intercept` broadcasts to (T, g, k).
    """

    def __init__(self, inverse: ShiftedInverse, rhs: Array, intercept_mask: Array, regs: Array) -> None:
        system = inverse.system
        column_count = rhs.shape[2]
        self._inverse = inverse
        self._intercept_mask = intercept_mask
        self._shifts = inverse.shift * regs
        self._correction = None
        self.intercept: Array = np.zeros((system.output_count, 1, 1))
        indicators = _build_indicators(_restrict_to_observed(intercept_mask, system))
        basis = system.gather_observed_entries(np.broadcast_to(indicators, (len(system.X), *indicators.shape)))
        augmented_rhs = np.hstack([system.gather_observed_entries(rhs), basis])
        solved = inverse.reduction.solve_shifted(augmented_rhs, inverse.amplitude, self._shifts)
        coef = solved[:, :, :column_count]
        if indicators.size:
            projected = multiply_matrices(basis.T, solved.reshape(len(basis), -1))
            projected = projected.reshape(-1, *solved.shape[1:]).swapaxes(0, 1)
            solved_basis = solved[:, :, column_count:].swapaxes(0, 1)
            self._correction = WoodburyCorrection(solved_basis, projected[:, :, column_count:])
            parameters = self._correction.compute_parameters(projected[:, :, :column_count])
            coef = self._correction.correct_solution(coef.swapaxes(0, 1), parameters).swapaxes(0, 1)
            self.intercept = np.einsum("tc,gck->tgk", indicators, parameters)
        scattered = system.scatter_observed_entries(coef.reshape(len(coef), -1))
        self.coef = scattered.reshape(*system.shape, len(regs), column_count)

    def compute_leave_out_residuals(self, rows: Array) -> Array:
        """Return the (groups, s, T, g, k) residuals of the (groups, s) `rows`, each in the fits without its group."""
        system, reduction, amplitude, _ = self._inverse
        shift_count = len(self._shifts)
        indices = system.locate_rows(rows)
        blocks = reduction.compute_inverse_blocks(indices, amplitude, self._shifts)
        if self._correction is not None:
            blocks = blocks - self._correction.compute_blocks(indices).swapaxes(0, 1)
        observed_mask = system.observed_mask[rows].repeat(shift_count, axis=0)
        undetermined_mask = find_undetermined_entries(system, self._intercept_mask, rows).repeat(shift_count, axis=0)
        coef = np.moveaxis(self.coef[rows], 3, 1)
        flat_blocks = blocks.reshape(-1, *blocks.shape[2:])
        flat_coef = coef.reshape(-1, *coef.shape[2:])
        residuals = solve_group_blocks(flat_blocks, flat_coef, observed_mask, undetermined_mask)
        return np.moveaxis(residuals.reshape(coef.shape), 1, 3)
