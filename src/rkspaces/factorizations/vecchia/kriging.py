"""Local kriging: each query is conditioned on the rows near it, and near queries share one factorization."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from ..._progress import track_items
from ..._resources import memory_limit, require_memory, split_range
from ...data.replicates import find_all_replicates
from ...kernels.base import Kernel
from ...linalg.arrays import expand_block_indices
from ...linalg.cholesky import solve_cholesky
from ...records import Array
from ...vecchia.layout import iterate_slices
from ...vecchia.metric import compute_search_coordinates
from ...vecchia.neighborhoods import NeighborhoodIndex
from ..replicates import compute_precision_fractions, merge_replicates
from ..system import WORK_ENTRY_COUNT, System
from .blocks import BlockBatch, FactorizedBlock, Queries
from .scheduling import BatchSchedule, build_batch, gather_system

MAX_QUERY_COUNT = 1 << 16
BYTES_PER_NEIGHBOR = 64
"""Neighborhoods are found for at most this many queries at a time, which needs this much memory for each neighbor."""

MIN_DENSE_FRACTION = 0.1
"""A matrix with a larger fraction of nonzero entries is multiplied faster as a dense one."""

type NeighborhoodCache = dict[bytes, NeighborhoodIndex]
"""The search trees for each pattern of missing values, which the channels of one system share."""


class LocalKriging:
    """Predictions in `system` from `neighbor_count` near rows, in the metric of `metric_kernel`.

    The outputs in the (T,) `intercept_mask` have an unknown constant. The variances estimate it from the same rows, so
    they are those of an exact posterior given a subset of the data, and never below those given all of it.
    """

    def __init__(
        self,
        system: System,
        intercept_mask: Array,
        metric_kernel: Kernel,
        neighbor_count: int,
        cache: NeighborhoodCache,
    ) -> None:
        self._replicates = find_all_replicates(system.X)
        if self._replicates is not None:  # they would otherwise fill a neighborhood
            merged = merge_replicates(system, self._replicates)
            self._fractions = compute_precision_fractions(system, merged, self._replicates)
            system = merged
        key = np.packbits(system.observed_mask).tobytes()
        self._observed_rows = np.flatnonzero(system.observed_mask.any(axis=1))
        self._system = gather_system(system, self._observed_rows)
        self._metric_kernel = metric_kernel
        self._indicators = np.eye(system.output_count)[:, intercept_mask]
        if key not in cache:
            points = compute_search_coordinates(metric_kernel, self._system.X)
            cache[key] = NeighborhoodIndex(points, self._system.observed_mask, neighbor_count)
        self._index = cache[key]

    def _iterate_batches[Result](
        self, task: Callable[[BlockBatch, Queries], Result], Z: Array, column_count: int
    ) -> Iterator[tuple[Array, Result]]:
        """Yield the indices in `Z` of the queries of each batch of neighborhoods, and `task` of that batch."""
        query_count = min(MAX_QUERY_COUNT, memory_limit() // (BYTES_PER_NEIGHBOR * self._index.max_row_count))
        for rows in track_items(split_range(len(Z), query_count), "Predicting"):
            for indices, result in self._run_neighborhoods(task, Z[rows], column_count):
                yield rows.start + indices, result

    def _run_neighborhoods[Result](
        self, task: Callable[[BlockBatch, Queries], Result], Z: Array, column_count: int
    ) -> Iterator[tuple[Array, Result]]:
        coordinates = compute_search_coordinates(self._metric_kernel, Z)
        layout, query_order, query_starts = self._index.find_neighborhoods(coordinates)

        def run_batch(blocks: slice) -> tuple[Array, Result]:
            batch_layout = layout.slice_blocks(blocks)
            batch = build_batch(gather_system(self._system, batch_layout.rows), batch_layout, allow_decoupling=False)
            starts = query_starts[blocks.start : blocks.stop + 1]
            indices = query_order[starts[0] : starts[-1]]
            return indices, task(batch, Queries(Z.take(indices, axis=0), starts - starts[0]))

        schedule = BatchSchedule(self._system, layout, column_count)
        return (result for _, result in schedule.map_batches(run_batch, "Predicting"))

    def _map_queries(self, task: Callable[[BlockBatch, Queries], Array], Z: Array, column_count: int) -> Array:
        """Return the rows of `task` in the order of the nonempty `Z`."""
        indices, results = zip(*self._iterate_batches(task, Z, column_count))
        return np.concatenate(results)[np.argsort(np.concatenate(indices))]

    def merge_values(self, values: Array) -> Array:
        """Convert (n, T, k) centered targets to the `means` at the distinct points that the predictions take."""
        if self._replicates is not None:
            values = self._replicates.reduce_rows(self._fractions * values)
        return values.take(self._observed_rows, axis=0)

    def compute_means(self, Z: Array, means: Array) -> Array:
        """Return the (m, T, k) predictions of a process of mean zero."""

        def predict_batch(batch: BlockBatch, queries: Queries) -> Array:
            coef = batch.solve_blocks(means.take(batch.layout.rows, axis=0)).values
            return batch.multiply_kernel(batch.system.kernel, coef, queries)

        return self._map_queries(predict_batch, Z, means.shape[2])

    def compute_jacobians(self, Z: Array, means: Array) -> Array:
        """Return the (m, T, k, d) derivatives of `compute_means` for fixed neighborhoods."""
        _, output_count, column_count = means.shape

        def differentiate_batch(batch: BlockBatch, queries: Queries) -> Array:
            kernel = batch.system.kernel
            coef = batch.solve_blocks(means.take(batch.layout.rows, axis=0)).values
            coef = coef.swapaxes(1, 2).reshape(len(coef), -1)  # the columns are independent copies of the outputs
            pairs = zip(iterate_slices(queries.starts), iterate_slices(batch.layout.starts))
            jacobians = [
                kernel.compute_jacobian(queries.points[indices], batch.system.X[rows], coef[rows])
                for indices, rows in pairs
            ]
            return np.concatenate(jacobians).reshape(-1, column_count, output_count, Z.shape[1]).swapaxes(1, 2)

        return self._map_queries(differentiate_batch, Z, column_count)

    def compute_variances(self, Z: Array) -> Array:
        """Return the (m, T) posterior variances."""
        return self._map_queries(self._compute_batch_variances, Z, self._indicators.shape[1])

    def _compute_batch_variances(self, batch: BlockBatch, queries: Queries) -> Array:
        indicators = self._indicators
        basis = np.broadcast_to(indicators, (len(batch.layout.rows), *indicators.shape))
        explained, solved_basis = batch.explain_variances(queries, basis)
        variances = batch.system.compute_prior_variance(queries.points) - explained
        if not indicators.size:
            return variances
        residuals = indicators - batch.multiply_kernel(batch.system.kernel, solved_basis, queries)
        precisions = indicators.T @ np.add.reduceat(solved_basis, batch.layout.starts[:-1])
        covariances = np.linalg.inv(precisions).repeat(np.diff(queries.starts), axis=0)
        return variances + np.vecdot(residuals, residuals @ covariances).real

    def map_weights(self, task: Callable[[System, Array, Array, Array], Array], Z: Array) -> Array:
        """Return the rows of `task(system, rows, weights, points)` for each neighborhood, in the order of `Z`.

        `system` is that of the distinct `rows`, and `weights` maps its observed entries to the best unbiased
        predictions at its query `points`.
        """

        def process_batch(batch: BlockBatch, queries: Queries) -> Array:
            results = []
            for block, indices in zip(batch.factorize_blocks(), iterate_slices(queries.starts)):
                points = queries.points[indices]
                weights = self._compute_block_weights(block, points)
                results.append(task(block.system, batch.layout.rows[block.rows], weights, points))
            return np.concatenate(results)

        return self._map_queries(process_batch, Z, self._system.output_count)

    def compute_unbiased_means(self, Z: Array, means: Array) -> Array:
        """Return the (m, T, k) predictions that estimate the unknown constants from each neighborhood."""

        def predict_block(system: System, rows: Array, weights: Array, points: Array) -> Array:
            return (weights @ system.gather_observed_entries(means[rows])).reshape(len(points), *means.shape[1:])

        return self.map_weights(predict_block, Z) if self._indicators.size else self.compute_means(Z, means)

    def _compute_weights(self, Z: Array) -> csr_array:
        """Return the sparse (m T, n T) matrix that maps the observations at the distinct points to the predictions."""
        output_count = self._system.output_count
        entry_count = self._system.entry_count

        def compute_batch_weights(batch: BlockBatch, queries: Queries) -> csr_array:
            matrices = []
            for block, indices in zip(batch.factorize_blocks(), iterate_slices(queries.starts)):
                weights = self._compute_block_weights(block, queries.points[indices])
                entries = expand_block_indices(batch.layout.rows[block.rows], output_count)
                columns = np.tile(entries[block.system.observed_indices], len(weights))
                starts = np.arange(len(weights) + 1) * weights.shape[1]
                matrices.append(csr_array((weights.ravel(), columns, starts), shape=(len(weights), entry_count)))
            return vstack(matrices, format="csr")

        indices, results = zip(*self._iterate_batches(compute_batch_weights, Z, output_count))
        return vstack(results, format="csr")[expand_block_indices(np.argsort(np.concatenate(indices)), output_count)]

    def _compute_block_weights(self, block: FactorizedBlock, points: Array) -> Array:
        """Return the weights of the observed entries of `block` in the best unbiased prediction at `points`."""
        system = block.system
        solved = solve_cholesky(block.lower, system.compute_gram(system.X, points)[system.observed_indices])
        if self._indicators.size:
            basis = np.tile(self._indicators, (len(system.X), 1))[system.observed_indices]
            solved_basis = solve_cholesky(block.lower, basis)
            residuals = np.tile(self._indicators.T, len(points)) - basis.T @ solved
            solved += solved_basis @ np.linalg.solve(basis.T @ solved_basis, residuals)
        return solved.conj().T

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance of the prediction errors, whose diagonal is `compute_variances`.

        Each error is a linear combination of observations and of the value at its query, so the matrix is positive
        semi-definite even though the neighborhoods differ.
        """
        system = self._system
        output_count = system.output_count
        order = len(Z) * output_count
        byte_count = BYTES_PER_NEIGHBOR * order * self._index.max_row_count * output_count
        require_memory(byte_count, f"the covariance of {len(Z):,} points", "take fewer points, or use std")
        weights = self._compute_weights(Z)
        rows = np.unique(weights.indices // output_count)
        points = np.vstack([system.X[rows], Z])
        noise = np.append(np.where(system.observed_mask, system.noise, 0)[rows], np.zeros(order))
        errors = hstack([-weights[:, expand_block_indices(rows, output_count)], eye_array(order)], format="csc")
        if errors.nnz > MIN_DENSE_FRACTION * order * len(noise):
            errors = errors.toarray()
        covariance = np.zeros((order, order), system.kernel.dtype)
        strip_size = WORK_ENTRY_COUNT // (len(noise) * output_count)
        for strip in track_items(split_range(len(points), strip_size), "Covariance"):
            entries = slice(strip.start * output_count, strip.stop * output_count)
            gram = system.compute_gram(points, points[strip])
            np.einsum("ii->i", gram[entries])[...] += noise[entries]
            covariance += (errors @ gram) @ errors[:, entries].conj().T
        return covariance
