"""The design of a first-order Markov kernel, on which a sparse fit is also linear in the number of centers.

The passes over the rows are in `_core.series.cells`, which defines the cells, the hat functions and the moments. They
take real arrays, in which a complex output is two columns.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._core.series import cells
from .._resources import require_memory, split_range
from ..data.problem import Problem
from ..kernels.base import Atom, Kernel
from ..linalg.arrays import compute_row_norms
from ..linalg.blas import multiply_matrices
from ..linalg.least_squares import compute_inner_product
from ..records import Array
from .base import Evaluation, ResidualLoss, Solution
from .in_memory import compute_squared_dual_norm
from .knots import KnotProblem
from .reduced import is_diagonal
from .series import SeriesDesign

KNOT_COST = 2000
KNOT_COST_PER_OUTPUT = 250
"""The cost of one more knot in the inner solver, in rows of a pass over the data."""

NEWTON_BYTES_PER_ENTRY = 8 * 40
"""The memory of a Newton step, for each knot and real output."""

SCORE_BLOCK_ENTRY_COUNT = 1 << 16
"""The scores are computed in blocks of this size, whose temporaries fit in the cache."""

# The products of a cell's functions (left hat, right hat, remainder of the constant) with each other and the targets.
LEFT_LEFT, LEFT_RIGHT, RIGHT_RIGHT, LEFT_REMAINDER, RIGHT_REMAINDER, REMAINDER_REMAINDER = range(6)
LEFT, RIGHT, REMAINDER = range(3)


class _MarkovChain(NamedTuple):
    """A kernel on n sorted points: 1 minus the decay into each point and out of the last, and the deviations."""

    decay_complements: Array
    sigma: Array | None = None
    causal: bool = False


def _get_bridge_parameter(atom: Atom) -> float | None:
    """Return t if `atom` is min(x, z) - t x z, and None otherwise."""
    form = atom.brownian(0, 1)
    if form is None or form.rate != 1 or form.linear[0].any():
        return None
    return float(-form.linear[1, 1])


def is_markov(kernel: Kernel) -> bool:
    """Return whether `kernel` is one matrix times `Step`, `BrownianBridge` or an exponential kernel."""
    if len(kernel.terms) != 1:
        return False
    atom = kernel.terms[0].atom
    form = atom.state_space()
    if form is not None:
        return form.order == 0 and form.rate > 0 and form.waves == ((0.0, 1.0),)
    return atom.is_step or _get_bridge_parameter(atom) is not None


def _build_chain(atom: Atom, x: Array) -> _MarkovChain:
    """Discretize `atom` on `x`. A bridge is an exponential kernel in the time log(x / (1 - t x)) / 2, times sigma."""
    decay_complements = np.zeros(len(x) + 1)
    if atom.is_step:
        return _MarkovChain(decay_complements, causal=True)
    sigma = None
    interior = np.subtract(x[1:], x[:-1], out=decay_complements[1:-1])  # the steps, then the logarithms of the decays
    if (t := _get_bridge_parameter(atom)) is not None:
        remaining = 1 - t * x
        with np.errstate(divide="ignore"):
            np.divide(interior, x[:-1] * remaining[1:], out=interior, where=interior > 0)
        interior[:] = np.log1p(interior) / -2
        sigma = np.sqrt(x * remaining)
    elif (form := atom.state_space()) is not None:
        interior *= -form.rate
    np.expm1(interior, out=interior)
    np.negative(interior, out=interior)
    decay_complements[[0, -1]] = 1
    return _MarkovChain(decay_complements, sigma)


@dataclass(frozen=True, eq=False)
class _CellMoments:
    """The rows reduced to the cells between the knots at `support`. `inverse_sigma` has a zero at each end."""

    support: Array
    edges: Array
    inverse_sigma: Array
    decay_complements: Array
    moments: Array
    target_moments: Array


def _sum_adjacent_cells(cell_values: Array, left_index: int, right_index: int) -> Array:
    """For each knot, add entry `left_index` of the cell that it starts and `right_index` of the cell that it ends."""
    return cell_values[1:, left_index] + cell_values[:-1, right_index]


class MarkovDesign(SeriesDesign):
    """A design for which `is_markov` holds. Its grid has the rows and, with zero weight, any supplied candidates."""

    def __init__(self, kernel: Kernel, problem: Problem, centers: Array | None = None) -> None:
        super().__init__(kernel, problem, centers)
        grid = self.x
        self._insertion_indices: Array | None = None
        self._grid_indices: Array | None = None
        if centers is not None:
            self._insertion_indices = np.searchsorted(self.x, self.z)
            self._grid_indices = self._insertion_indices + np.arange(self.candidate_count)
            grid = np.insert(self.x, self._insertion_indices, self.z)
        elif self.centers is not self.problem.X:
            self._grid_indices = np.searchsorted(self.x, self.z)
        self.output_matrix = kernel.terms[0].expand_matrix(self.output_count, 1)
        self._chain = _build_chain(kernel.terms[0].atom, grid)
        self._cell_moments: _CellMoments | None = None

    @property
    def has_independent_outputs(self) -> bool:
        """Whether a rotation decouples the outputs, as row-scale Newton requires."""
        return self.problem.has_shared_weights or is_diagonal(self.output_matrix)

    def compute_nonzero_mask(self, support: Array) -> Array:
        """Mark the nonzero columns of `support`. A warm start can include the ends of a bridge, which are zero."""
        if self._chain.sigma is None:
            return np.ones(len(support), bool)
        return self._chain.sigma[self._get_grid_indices(support)] > 0

    # Real arrays on the grid

    def _get_grid_indices(self, support: Array) -> Array:
        return support if self._grid_indices is None else self._grid_indices[support]

    def _pad_to_grid(self, values: Array) -> Array:
        if self._insertion_indices is None:
            return values
        return np.insert(values, self._insertion_indices, 0, axis=0)

    def _view_as_real(self, values: Array) -> Array:
        return np.ascontiguousarray(values, self.dtype).view(float)

    @cached_property
    def _grid_Y(self) -> Array:
        return self._view_as_real(self._pad_to_grid(self.centered_Y))

    @cached_property
    def _grid_weights(self) -> Array | None:
        weights = self.problem.weights
        if weights is None:
            if self._insertion_indices is None:
                return None
            weights = np.ones((len(self.x), 1))
        elif weights.shape[1] > 1 and self.dtype.kind == "c":
            weights = weights.repeat(2, axis=1)
        return self._pad_to_grid(weights)

    @cached_property
    def _weighted_grid_Y(self) -> Array:
        return self._grid_Y if self.problem.weights is None else self._grid_Y * self._grid_weights

    @cached_property
    def _hat_buffer(self) -> Array:
        """The hat functions of `_cell_moments`."""
        return np.empty((len(self._grid_Y), 2))

    @cached_property
    def _dual_buffer(self) -> Array:
        return np.empty(self._grid_Y.shape)

    def _compute_cell_moments(self, support: Array) -> _CellMoments:
        """Reduce the rows to the cells of `support`, and cache the result together with its hat functions."""
        chain = self._chain
        hats = self._hat_buffer
        knot_indices = self._get_grid_indices(support)
        edges = np.r_[0, knot_indices, len(self._grid_Y)]
        inverse_sigma = np.zeros(len(support) + 2)
        inverse_sigma[1:-1] = 1 if chain.sigma is None else 1 / chain.sigma[knot_indices]
        if chain.causal:
            hats[: edges[1]] = 0
            hats[edges[1] :] = (1, 0)
            decay_complements = np.zeros(len(support) + 1)
        else:
            decay_complements = cells.compute_hat_functions(chain.decay_complements, chain.sigma, edges, hats)
        moments, target_moments = cells.accumulate_cell_moments(
            hats, edges, inverse_sigma, self._grid_weights, self._weighted_grid_Y
        )
        self._cell_moments = _CellMoments(support, edges, inverse_sigma, decay_complements, moments, target_moments)
        return self._cell_moments

    def _get_covering_moments(self, support: Array) -> tuple[_CellMoments, Array]:
        """Return moments whose knots include `support`, cached if possible, and the indices of `support` in them."""
        cached = self._cell_moments
        if cached is not None and np.isin(support, cached.support, assume_unique=True).all():
            return cached, np.searchsorted(cached.support, support)
        return self._compute_cell_moments(support), np.arange(len(support))

    def _store_residual_dual(self, cell_moments: _CellMoments, knot_values: Array, shift: Array) -> tuple[float, float]:
        """Write the weighted residual U to `_dual_buffer`, and return Re <U, Y> and sum |U|^2 / w."""
        padded_values = np.zeros((len(knot_values) + 2, knot_values.shape[1]))
        padded_values[1:-1] = knot_values
        return cells.compute_weighted_residual(
            self._hat_buffer,
            cell_moments.edges,
            cell_moments.inverse_sigma,
            self._grid_weights,
            self._grid_Y,
            padded_values,
            shift,
            self._dual_buffer,
        )

    def _store_projected_dual(self, dual: Array) -> tuple[float, float]:
        """Write `compute_dual_point` of `dual` to `_dual_buffer` in place, and return Re <U, Y> and sum |U|^2 / w."""
        buffer = self._dual_buffer
        weights = self._grid_weights
        buffer[:] = self._view_as_real(self._pad_to_grid(dual))
        if self.problem.intercept:
            means = self._view_as_real(dual.sum(axis=0) / self._output_weight_sums)
            buffer -= means if weights is None else weights * means
        return compute_inner_product(buffer, self._grid_Y), compute_squared_dual_norm(buffer, weights)

    # Evaluation

    def _score_stored_dual(self, q: float) -> Array:
        """Return the scores of the dual point in `_dual_buffer`, which is overwritten."""
        chain = self._chain
        matrix = self.output_matrix
        scores = cells.apply_gram_adjoint(chain.decay_complements, chain.sigma, chain.causal, self._dual_buffer)
        if q == 2 and (matrix == matrix[0, 0] * np.eye(self.output_count)).all():
            scores *= abs(matrix[0, 0])
        else:
            for rows in split_range(len(scores), max(SCORE_BLOCK_ENTRY_COUNT // self.output_count, 1)):
                correlations = multiply_matrices(self._dual_buffer[rows].view(self.dtype), matrix.conj())
                scores[rows] = compute_row_norms(correlations, q)
        return scores if self._grid_indices is None else scores[self._grid_indices]

    def compute_scores(self, dual: Array, q: float) -> Array:
        self._dual_buffer[:] = self._view_as_real(self._pad_to_grid(dual))
        return self._score_stored_dual(q)

    def evaluate_solution(
        self, support: Array, solution: Solution, q: float, loss: ResidualLoss | None = None
    ) -> Evaluation:
        if loss is not None or not self.compute_nonzero_mask(support).all():
            return super().evaluate_solution(support, solution, q, loss)
        cell_moments, indices = self._get_covering_moments(support)
        inverse_sigma = cell_moments.inverse_sigma[1:-1, None]
        mixed_coef = self._view_as_real(multiply_matrices(solution.coef, self.output_matrix.T))
        knot_values = np.zeros((len(cell_moments.support), self._grid_Y.shape[1]))
        knot_values[indices] = mixed_coef / inverse_sigma[indices]
        if self._chain.causal:
            knot_values = knot_values.cumsum(axis=0)
        else:
            cells.apply_gram_adjoint(cell_moments.decay_complements, None, False, knot_values)

        shift = self._compute_intercept_shift(cell_moments, knot_values)
        intercept = self.output_means + shift.view(self.dtype)
        shifted_values = knot_values + inverse_sigma * shift
        target_product, squared_norm = self._store_residual_dual(cell_moments, shifted_values, shift)
        loss_value = squared_norm / 2
        if solution.dual is not None:
            target_product, squared_norm = self._store_projected_dual(solution.dual)
        scores = self._score_stored_dual(q)
        return Evaluation.from_squared_loss(loss_value, intercept, scores, target_product, squared_norm)

    def _compute_intercept_shift(self, cell_moments: _CellMoments, knot_values: Array) -> Array:
        """Return the optimal intercept for the centered targets."""
        if not self.problem.intercept:
            return np.zeros(knot_values.shape[1])
        moments = cell_moments.moments
        inverse_sigma = cell_moments.inverse_sigma[:, None]
        hat_sums = _sum_adjacent_cells(moments, LEFT_REMAINDER, RIGHT_REMAINDER)
        hat_sums += _sum_adjacent_cells(moments, LEFT_LEFT, RIGHT_RIGHT) * inverse_sigma[1:-1]
        hat_sums += moments[1:, LEFT_RIGHT] * inverse_sigma[2:] + moments[:-1, LEFT_RIGHT] * inverse_sigma[:-2]
        fitted_sums = (hat_sums * knot_values).sum(axis=0).view(self.dtype)
        return self._view_as_real(-fitted_sums / self._output_weight_sums)

    def select_candidates(self, support: Array, scores: Array, threshold: float) -> Array:
        """Select the local maxima, and as many evenly spaced violators as cost less than a pass over the rows."""
        peak_indices = self._find_peaks(support, scores, threshold)
        max_count = len(self.x) // (KNOT_COST + KNOT_COST_PER_OUTPUT * self.output_count)
        if max_count <= len(peak_indices):
            return peak_indices
        violators = np.flatnonzero(scores > threshold)
        stride = len(violators) // max_count + 1
        return np.union1d(peak_indices, violators[::stride])

    # Reduction to the knots

    def reduce_to_knots(self, support: Array) -> KnotProblem:
        """Reduce the squared loss to the knots at `support`, whose columns must be nonzero."""
        knot_count = len(support)
        column_count = self._grid_Y.shape[1]
        byte_count = NEWTON_BYTES_PER_ENTRY * knot_count * column_count
        require_memory(byte_count, f"a Newton step on {knot_count:,} centers", "raise reg")
        cell_moments = self._compute_cell_moments(support)
        moments = cell_moments.moments
        mass = np.broadcast_to(moments[:, : RIGHT_RIGHT + 1], (knot_count + 1, RIGHT_RIGHT + 1, column_count))
        border = np.empty((0, 2, column_count))
        corner = None
        if self.problem.intercept:
            border = np.empty((knot_count, 2, column_count))
            border[:, 0] = -self._expand_constant(cell_moments)[:, None]
            border[:, 1] = _sum_adjacent_cells(moments, LEFT_REMAINDER, RIGHT_REMAINDER)
            corner = moments[:, REMAINDER_REMAINDER].sum(axis=0) + np.zeros(column_count)
        knot_rhs = _sum_adjacent_cells(cell_moments.target_moments, LEFT, RIGHT)
        intercept_rhs = cell_moments.target_moments[:, REMAINDER].sum(axis=0)
        return KnotProblem(
            decay_complements=cell_moments.decay_complements[1:],
            mass=np.ascontiguousarray(mass),
            causal=self._chain.causal,
            border=border,
            corner=corner,
            rhs=np.vstack([knot_rhs, intercept_rhs]),
            sigma=1 / cell_moments.inverse_sigma[1:-1, None],
            matrix=self.output_matrix,
            dtype=self.dtype,
        )

    def _expand_constant(self, cell_moments: _CellMoments) -> Array:
        """Return the scaled coefficients of the expansion that equals 1 at every knot."""
        increments = np.diff(cell_moments.inverse_sigma)
        if not self._chain.causal:
            complements = cell_moments.decay_complements
            increments += complements * cell_moments.inverse_sigma[:-1]
            increments /= complements * (2 - complements)
            increments[:-1] -= (1 - complements[1:]) * increments[1:]
        return increments[:-1]

    def lift_knot_values(self, support: Array, values: Array) -> Array:
        """Return the (n, T) dual point for the knot `values` of a solution of `reduce_to_knots(support)`."""
        cell_moments = self._cell_moments
        if cell_moments is None or not np.array_equal(cell_moments.support, support):
            cell_moments = self._compute_cell_moments(support)
        self._store_residual_dual(cell_moments, values[:-1], values[-1])
        if self._insertion_indices is None:
            return self._dual_buffer.copy().view(self.dtype)
        assert self._grid_indices is not None
        return np.delete(self._dual_buffer, self._grid_indices, axis=0).view(self.dtype)
