"""The factorization of k * (W W' + diag(a)) for many outputs, with any weights and missing values.

Given r latent functions, the outputs are independent. So the matrix is block diagonal, with one block B_t for each
output, plus a term of rank r n, and Woodbury's identity solves it in O((T + r³) n³) in place of O(T³ n³).
"""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._resources import split_range
from ..kernels.base import Kernel, Sum, Term
from ..kernels.terms import factor_common_matrix
from ..linalg.arrays import EPS, compute_column_inner_products
from ..linalg.blas import multiply_matrices
from ..linalg.cholesky import compute_pivoted_cholesky, solve_lower, solve_lower_adjoint
from ..linalg.decompositions import compute_eigendecomposition
from ..records import Array
from .base import DIRECT_CAPABILITIES, Capability, Factorization, LinearSolution
from .cholesky import compute_cholesky_log_determinant
from .differentiable import factorize_covariance, invert_in_place
from .gradient import TermGradient, differentiate_weighted_gram
from .system import WORK_ENTRY_COUNT, System

RANK_RTOL = 8 * EPS
"""Times T: a smaller eigenvalue of an equilibrated output matrix, relative to the largest, is rounding error."""

AMPLITUDE_RTOL = 16 * EPS
"""The tolerance to which the terms of the shared and of the independent part have the same amplitudes."""


class FactorModel(NamedTuple):
    """A real scalar `kernel` times W W' + diag(a), for the (T, r) `loadings` W and the (T,) `amplitudes` a."""

    kernel: Kernel
    loadings: Array
    amplitudes: Array

    @property
    def output_variances(self) -> Array:
        """The diagonal of W W' + diag(a)."""
        return (self.loadings**2).sum(axis=1) + self.amplitudes

    def build_output_matrix(self) -> Array:
        """Return W W' + diag(a)."""
        return self.loadings @ self.loadings.T + np.diag(self.amplitudes)

    def build_kernel(self) -> Kernel:
        """Return k * W W' + k * diag(a) with separate summands, from which `find_factor_model` recovers the model."""
        matrices = [self.loadings @ self.loadings.T] if self.loadings.size else []
        matrices.append(np.diag(self.amplitudes))
        summands = self.kernel.summands
        return Sum(tuple(Term(atom, amplitude * matrix) for matrix in matrices for atom, amplitude in summands))


class FactorGradient(NamedTuple):
    """The gradient by the `terms` of the scalar kernel, the `loadings`, the `amplitudes` and the (n, T) `noise`."""

    terms: list[TermGradient]
    loadings: Array
    amplitudes: Array
    noise: Array


def find_factor_model(kernel: Kernel) -> FactorModel | None:
    """Return the model of a kernel of the form k * L + k * D with a diagonal D, or None if it has another form."""
    summands = kernel.summands
    term_count = len(summands) // 2
    if len(summands) % 2 or not term_count or not kernel.is_real or not all(atom.scalar for atom, _ in summands):
        return None
    shared = summands[:term_count]
    independent = summands[term_count:]
    if _is_diagonal(shared[0].matrix):
        shared, independent = independent, shared
    if [atom for atom, _ in shared] != [atom for atom, _ in independent]:
        return None
    shared_factors = factor_common_matrix(shared)
    independent_factors = factor_common_matrix(independent)
    if shared_factors is None or independent_factors is None:
        return None
    amplitudes, low_rank = shared_factors
    independent_amplitudes, diagonal = independent_factors
    if not low_rank.ndim or low_rank.dtype.kind == "c" or not _is_diagonal(diagonal):
        return None
    if not np.allclose(amplitudes, independent_amplitudes, rtol=AMPLITUDE_RTOL, atol=0):
        return None
    scalar_kernel = Sum(tuple(Term(atom, np.asarray(amplitude)) for (atom, _), amplitude in zip(shared, amplitudes)))
    output_amplitudes = diagonal.diagonal() if diagonal.ndim else np.full(len(low_rank), diagonal)
    return FactorModel(scalar_kernel, _compute_loadings(low_rank), output_amplitudes.real)


def _is_diagonal(matrix: Array) -> bool:
    return not matrix.ndim or np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal())


def _compute_loadings(matrix: Array) -> Array:
    """Return W of full column rank with W W' = `matrix`, which is positive semidefinite."""
    scales = np.sqrt(matrix.diagonal())
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = compute_eigendecomposition(matrix / np.outer(divisors, divisors))
    nonzero_mask = values > RANK_RTOL * len(values) * values[-1]
    return scales[:, None] * vectors[:, nonzero_mask] * np.sqrt(values[nonzero_mask])


def _invert_from_cholesky(lower: Array) -> Array:
    """Return inv(L L') for the Cholesky factor L in `lower`, which is overwritten."""
    triangle = invert_in_place(lower)
    inverse = triangle + triangle.T
    inverse.reshape(-1)[:: len(inverse) + 1] /= 2
    return inverse


class _OutputBlock(NamedTuple):
    """The observed `rows` of an output, and the `inverse` of its covariance there given the latent functions.

    The intercept of residuals y has the estimate `mean_weights` @ y, with the variance `mean_variance`.
    """

    rows: Array
    inverse: Array
    mean_weights: Array
    mean_variance: float


class FactorModelFactorization(Factorization):
    """A `system` whose kernel is that of `model`, and whose noise variances are positive.

    The latent functions at the n rows are `root` @ v for standard normal v, with m <= n columns for each of the r
    functions. The capacitance matrix, of order r m, is the posterior precision of v.
    """

    name = "factor model"
    capabilities = DIRECT_CAPABILITIES - {Capability.APPEND_ROWS}

    def __init__(self, system: System, model: FactorModel) -> None:
        self.system = system
        self.model = model
        self._has_intercepts = False
        self._gram = model.kernel.compute_gram(system.X)
        pivoted = compute_pivoted_cholesky(self._gram.copy())
        self._pivots = pivoted.pivots
        self._root = pivoted.lower[np.argsort(pivoted.order)]
        self._pairs = np.tril_indices(model.loadings.shape[1])
        self._pair_loadings = model.loadings[:, self._pairs[0]] * model.loadings[:, self._pairs[1]]
        self._block_log_determinant = 0.0
        self._blocks = [self._invert_block(output) for output in range(system.output_count)]
        self._latent_products, self._latent_trace = self._multiply_latent_precision()
        self._capacitance = self._assemble_capacitance()

    def _invert_block(self, output: int) -> _OutputBlock:
        rows = np.flatnonzero(self.system.observed_mask[:, output])
        if not len(rows):
            return _OutputBlock(rows, np.empty((0, 0)), np.empty(0), 0.0)
        matrix = self._gram.take(rows, axis=0).take(rows, axis=1)
        matrix *= self.model.amplitudes[output]
        matrix.reshape(-1)[:: len(rows) + 1] += self.system.entry_noise[rows, output]
        lower = factorize_covariance(matrix)
        self._block_log_determinant += compute_cholesky_log_determinant(lower)
        inverse = _invert_from_cholesky(lower)
        row_sums = inverse.sum(axis=1)
        return _OutputBlock(rows, inverse, row_sums / row_sums.sum(), 1 / row_sums.sum())

    def _split_outputs(self, entries_per_output: int) -> list[slice]:
        """Split the outputs into batches whose temporary arrays have a bounded size."""
        return split_range(self.system.output_count, max(WORK_ENTRY_COUNT // max(entries_per_output, 1), 1))

    def _pad_inverses(self, outputs: slice) -> Array:
        """Return the inverse blocks of `outputs` with zeros at the missing values, each flattened to n² entries."""
        n = len(self._gram)
        blocks = self._blocks[outputs]
        padded = np.zeros((len(blocks), n, n))
        for matrix, block in zip(padded, blocks):
            matrix[np.ix_(block.rows, block.rows)] = block.inverse
        return padded.reshape(len(blocks), -1)

    def _multiply_latent_precision(self) -> tuple[Array, Array]:
        """Return the (pairs, n, m) products M_ab `root` for a >= b, and sum_a M_aa.

        M_ab is sum_t W_ta W_tb inv(B_t).
        """
        n, m = self._root.shape
        pair_count = len(self._pairs[0])
        sums = np.zeros((pair_count, n * n))
        for outputs in self._split_outputs(n * n) if pair_count else ():
            sums += multiply_matrices(self._pair_loadings[outputs].T, self._pad_inverses(outputs))
        products = multiply_matrices(sums.reshape(-1, n), self._root).reshape(pair_count, n, m)
        return products, sums[self._pairs[0] == self._pairs[1]].sum(axis=0).reshape(n, n)

    def _assemble_capacitance(self) -> Array:
        """Return the lower block triangle of the capacitance matrix."""
        rank = self.model.loadings.shape[1]
        m = self._root.shape[1]
        capacitance = np.eye(rank * m)
        blocks = capacitance.reshape(rank, m, rank, m)
        for a, b, product in zip(*self._pairs, self._latent_products):
            blocks[a, :, b] += multiply_matrices(self._root.T, product)
        return capacitance

    @cached_property
    def _capacitance_factor(self) -> Array:
        matrix = self._capacitance.copy()
        if not matrix.size:
            return matrix
        if self._has_intercepts:
            weights = np.zeros(self.system.shape)
            for output, block in enumerate(self._blocks):
                weights[block.rows, output] = block.mean_weights / np.sqrt(block.mean_variance)
            columns = self.model.loadings.T[:, None] * multiply_matrices(self._root.T, weights)
            columns = columns.reshape(len(matrix), -1)
            matrix -= multiply_matrices(columns, columns.T)
        return factorize_covariance(matrix)

    def project_intercepts(self) -> FactorModelFactorization:
        """Return the map from targets to coefficients with an intercept for each output. It shares the blocks."""
        projected = copy(self)
        projected._has_intercepts = True
        for cached_name in "_capacitance_factor", "_latent_covariances":
            vars(projected).pop(cached_name, None)
        return projected

    def _solve_block(self, block: _OutputBlock, rhs: Array) -> Array:
        """Solve one output for `rhs` at its observed rows, as if the latent functions were 0."""
        if not self._has_intercepts:
            return multiply_matrices(block.inverse, rhs)
        return multiply_matrices(block.inverse, rhs - block.mean_weights @ rhs)

    def _solve_blocks(self, rhs: Array) -> Array:
        solution = np.zeros(rhs.shape, np.result_type(rhs, float))
        for output, block in enumerate(self._blocks):
            solution[block.rows, output] = self._solve_block(block, rhs[block.rows, output])
        return solution

    def _subtract_latent_mean(self, rhs: Array) -> Array:
        """Return the (n, T, k) `rhs` minus the posterior mean of the part that the latent functions contribute."""
        loadings = self.model.loadings
        if not loadings.size:
            return rhs
        n, m = self._root.shape
        column_count = rhs.shape[2]
        pooled = (loadings.T @ self._solve_blocks(rhs)).reshape(n, -1)
        projected = multiply_matrices(self._root.T, pooled).reshape(m, -1, column_count).swapaxes(0, 1)
        lower = self._capacitance_factor
        mean = solve_lower_adjoint(lower, solve_lower(lower, projected.reshape(len(lower), column_count)))
        latent_values = multiply_matrices(self._root, mean.reshape(-1, m, column_count).swapaxes(0, 1).reshape(m, -1))
        return rhs - loadings @ latent_values.reshape(n, -1, column_count)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        return LinearSolution(self._solve_blocks(self._subtract_latent_mean(rhs)))

    def solve_with_intercepts(self, rhs: Array) -> tuple[Array, Array]:
        """Return the (n, T, k) coefficients and the (T, k) intercepts, for the result of `project_intercepts`."""
        residuals = self._subtract_latent_mean(rhs)
        intercepts = [block.mean_weights @ residuals[block.rows, output] for output, block in enumerate(self._blocks)]
        return self._solve_blocks(residuals), np.array(intercepts)

    def compute_log_determinant(self) -> float:
        return self._block_log_determinant + compute_cholesky_log_determinant(self._capacitance_factor)

    @cached_property
    def _latent_covariances(self) -> Array:
        """The (pairs, m, m) blocks (a, b) of the inverse of the capacitance matrix."""
        rank = self.model.loadings.shape[1]
        m = self._root.shape[1]
        if not rank:
            return np.empty((0, m, m))
        inverse = _invert_from_cholesky(self._capacitance_factor.copy())
        return inverse.reshape(rank, m, rank, m)[self._pairs[0], :, self._pairs[1]]

    def _generate_output_covariances(self, covariances: Array) -> Iterator[Array]:
        """Yield sum_ab W_ta W_tb S_ab for each output t, from the blocks S_ab with a >= b in `covariances`."""
        order = covariances.shape[1]
        off_diagonal_mask = self._pairs[0] != self._pairs[1]
        symmetrized = covariances + covariances.mT * off_diagonal_mask[:, None, None]
        for outputs in self._split_outputs(order**2):
            batch = multiply_matrices(self._pair_loadings[outputs], symmetrized.reshape(-1, order**2))
            yield from batch.reshape(-1, order, order)

    def _compute_query_features(self, cross_gram: Array) -> Array:
        """Return the (m, q) rows of `root` that q points would have, from their (n, q) kernel values."""
        return solve_lower(self._root[self._pivots], cross_gram[self._pivots])

    def _condition_output(self, output: int, cross_gram: Array, features: Array) -> tuple[Array, Array, Array]:
        """Condition one output at q points on its own data and on the latent functions.

        Return the kriging weights at its rows, the (m, q) dependence of its error on v per unit loading, and the (q,)
        multiples of the error of the intercept.
        """
        block = self._blocks[output]
        cross_covariance = self.model.amplitudes[output] * cross_gram[block.rows]
        weights = multiply_matrices(block.inverse, cross_covariance)
        deficits = (1 - weights.sum(axis=0)) * self._has_intercepts
        total_weights = weights + np.outer(block.mean_weights, deficits)
        return weights, features - multiply_matrices(self._root[block.rows].T, total_weights), deficits

    def compute_schur_diagonal(self, Z: Array) -> Array:
        kernel, loadings, amplitudes = self.model
        diagonal = np.empty((len(Z), self.system.output_count))
        for points in split_range(len(Z), max(WORK_ENTRY_COUNT // len(self._gram), 1)):
            cross_gram = kernel.compute_gram(self.system.X, Z[points])
            features = self._compute_query_features(cross_gram)
            prior = System(kernel, Z[points], 1, np.zeros((1, 1))).compute_prior_variance(Z[points])[:, 0]
            variances = np.outer(prior - (features**2).sum(axis=0), (loadings**2).sum(axis=1))
            for output, covariance in enumerate(self._generate_output_covariances(self._latent_covariances)):
                block = self._blocks[output]
                weights, dependence, deficits = self._condition_output(output, cross_gram, features)
                variances[:, output] += amplitudes[output] * (
                    prior - compute_column_inner_products(weights, cross_gram[block.rows])
                )
                variances[:, output] += block.mean_variance * deficits**2
                variances[:, output] += compute_column_inner_products(
                    dependence, multiply_matrices(covariance, dependence)
                )
            diagonal[points] = variances
        return diagonal

    def compute_schur_complement(self, Z: Array) -> Array:
        kernel, loadings, amplitudes = self.model
        output_count, rank = loadings.shape
        cross_gram = kernel.compute_gram(self.system.X, Z)
        features = self._compute_query_features(cross_gram)
        prior = kernel.compute_gram(Z)
        complement = np.kron(prior - features.T @ features, loadings @ loadings.T)
        by_output = complement.reshape(len(Z), output_count, len(Z), output_count)
        columns = np.empty((rank, *features.shape, output_count))
        for output, block in enumerate(self._blocks):
            weights, dependence, deficits = self._condition_output(output, cross_gram, features)
            by_output[:, output, :, output] += amplitudes[output] * (prior - cross_gram[block.rows].T @ weights)
            by_output[:, output, :, output] += block.mean_variance * np.outer(deficits, deficits)
            columns[..., output] = loadings[output, :, None, None] * dependence
        whitened = solve_lower(self._capacitance_factor, columns.reshape(-1, len(complement)))
        complement += multiply_matrices(whitened.T, whitened)
        return complement

    def compute_inverse_blocks(self, rows: Array) -> Array:
        output_count = self.system.output_count
        group_count, group_size = rows.shape
        order = len(self._capacitance)
        blocks = np.zeros((group_count, group_size, output_count, group_size, output_count))
        for groups in split_range(group_count, max(WORK_ENTRY_COUNT // max(order * group_size * output_count, 1), 1)):
            self._fill_inverse_blocks(blocks[groups], rows[groups])
        return blocks.reshape(group_count, group_size * output_count, -1)

    def _fill_inverse_blocks(self, blocks: Array, rows: Array) -> None:
        """Add the blocks of P on the (g, s) `rows` to `blocks`, which has the shape (g, s, T, s, T)."""
        loadings = self.model.loadings
        n, m = self._root.shape
        selectors = np.equal.outer(np.arange(n), rows.ravel()).astype(float)
        columns = np.empty((loadings.shape[1], m, rows.size, len(loadings)))
        for output, block in enumerate(self._blocks):
            solved = np.zeros(selectors.shape)
            solved[block.rows] = self._solve_block(block, selectors[block.rows])
            blocks[:, :, output, :, output] = solved[rows[:, :, None], np.arange(rows.size).reshape(len(rows), 1, -1)]
            columns[..., output] = loadings[output, :, None, None] * multiply_matrices(self._root.T, solved)
        lower = self._capacitance_factor
        whitened = solve_lower(lower, columns.reshape(len(lower), rows.size * len(loadings)))
        whitened = whitened.reshape(len(lower), len(rows), rows.shape[1] * len(loadings)).swapaxes(0, 1)
        blocks -= (whitened.mT @ whitened).reshape(blocks.shape)

    def compute_factor_gradient(self, coef: Array) -> FactorGradient:
        """Return the gradient of log det + y' P y, for the (n, T) solution `coef` = P y."""
        kernel, loadings, amplitudes = self.model
        n = len(self._gram)
        covariances = np.empty((len(self._pairs[0]), n, n))
        for covariance, latent_covariance in zip(covariances, self._latent_covariances):
            covariance[...] = multiply_matrices(multiply_matrices(self._root, latent_covariance), self._root.T)
        kernel_products = multiply_matrices(self._gram, coef)
        scores = multiply_matrices(coef, loadings)
        gram_weights = self._sum_latent_inverse() - multiply_matrices(scores, scores.T)
        gram_weights -= multiply_matrices(coef * amplitudes, coef.T)
        amplitude_gradient = -compute_column_inner_products(coef, kernel_products)
        noise_gradient = -(coef**2)
        for output, covariance in enumerate(self._generate_output_covariances(covariances)):
            rows, inverse, _, _ = self._blocks[output]
            if loadings.size:
                observed_covariance = covariance.take(rows, axis=0).take(rows, axis=1)
                inverse = inverse - multiply_matrices(multiply_matrices(inverse, observed_covariance), inverse)
            noise_gradient[rows, output] += inverse.diagonal()
            amplitude_gradient[output] += np.einsum(
                "ij,ij->", inverse, self._gram.take(rows, axis=0).take(rows, axis=1)
            )
            gram_weights[np.ix_(rows, rows)] += amplitudes[output] * inverse
        loading_gradient = 2 * (self._differentiate_capacitance(covariances) - kernel_products.T @ scores)
        terms = differentiate_weighted_gram(kernel, self.system.X, np.tril(gram_weights))
        return FactorGradient(terms, loading_gradient, amplitude_gradient, noise_gradient)

    def _differentiate_capacitance(self, covariances: Array) -> Array:
        """Return half of the gradient of its log-determinant by W: sum_b W_tb trace(S_ab inv(B_t))."""
        loadings = self.model.loadings
        output_count, rank = loadings.shape
        traces = np.empty((output_count, rank, rank))
        for outputs in self._split_outputs(self._gram.size) if rank else ():
            pair_traces = multiply_matrices(self._pad_inverses(outputs), covariances.reshape(len(covariances), -1).T)
            traces[outputs, self._pairs[0], self._pairs[1]] = pair_traces
            traces[outputs, self._pairs[1], self._pairs[0]] = pair_traces
        return np.matvec(traces, loadings)

    def _sum_latent_inverse(self) -> Array:
        """Return the (n, n) sum over the latent functions a of W_a' P W_a."""
        rank = self.model.loadings.shape[1]
        n, m = self._root.shape
        total = self._latent_trace.copy()
        pair_indices = np.empty((rank, rank), np.intp)
        pair_indices[self._pairs] = pair_indices[self._pairs[::-1]] = np.arange(len(self._pairs[0]))
        for indices in pair_indices:
            whitened = solve_lower(self._capacitance_factor, self._latent_products[indices].mT.reshape(rank * m, n))
            total -= multiply_matrices(whitened.T, whitened)
        return total


def count_factor_model_entries(row_counts: Sequence[int] | Array, n: int, rank: int) -> float:
    """Return the peak number of stored entries, for outputs that are observed at `row_counts` of the n rows."""
    latent_copy_count = 6  # the capacitance matrix, two factors, an inverse with its copy, and the products
    return float(np.square(row_counts, dtype=float).sum() + latent_copy_count * float(max(rank, 1) * n) ** 2)
