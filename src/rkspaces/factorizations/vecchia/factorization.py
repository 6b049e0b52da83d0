"""The block Vecchia approximation: the density of each block of rows given its nearest predecessors, not all of them.

It is a valid Gaussian density, whose precision matrix is a sum of one small term for each block.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from ..._resources import require_memory
from ...data.replicates import Replicates, find_all_replicates
from ...data.subsampling import SEED, permute_rows
from ...kernels.base import Kernel, Term
from ...linalg.blas import multiply_matrices
from ...records import Array
from ...vecchia.conditioning import CONDITIONING_RATIO, LEVEL_GROWTH_FACTOR, NEIGHBORS_PER_POINT, build_block_layout
from ...vecchia.layout import BlockLayout
from ...vecchia.metric import compute_search_coordinates
from ..base import LIKELIHOOD_CAPABILITIES, Capability, Factorization, LinearSolution
from ..channels import ChannelFactorization
from ..decoupling import decouple_outputs
from ..differentiable import PerOutputFactorization
from ..gradient import KernelGradient, TermGradient, sum_term_gradients
from ..replicates import ReplicateFactorization, merge_replicates
from ..system import System
from .blocks import BlockBatch, BlockSolution
from .scheduling import BATCHES_PER_GROUP, BatchSchedule, gather_system

INFORMATION_ROW_FRACTION = 1 / 100
INFORMATION_ROW_RANGE = (320, 1024)
"""The information matrix is estimated from the blocks of this many rows of each level of the ordering: a fraction of
all rows within a range. A noisier estimate takes more passes over all rows."""

PROPOSALS_PER_ROOT = 2
"""To fill a conditioning set of k rows in two inputs, each point must propose this multiple of sqrt(k) neighbors."""

RHS_COPY_COUNT = 6
"""A solve holds this many arrays of the size of its right-hand sides."""


class Perturbation(NamedTuple):
    """The changed `terms` by index, and the (T,) factors on the noise variances, after a small step in one parameter.

    Either the atom of a term has changed, or it is the same object and the matrix has changed.
    """

    terms: Mapping[int, Term]
    noise_ratios: Array


class VecchiaPlan:
    """Conditioning sets of `neighbor_count` rows in the metric of `metric_kernel`, cached for the most recent points.

    With `is_distributed`, the blocks are computed by the active Dask scheduler.
    """

    def __init__(self, metric_kernel: Kernel, neighbor_count: int, *, is_distributed: bool = False) -> None:
        self.metric_kernel = metric_kernel
        self.neighbor_count = neighbor_count
        self.is_distributed = is_distributed
        self._points = np.empty((0, 0))
        self._replicates: Replicates | None = None
        self._layouts: dict[bytes, BlockLayout] = {}

    def has_points(self, X: Array) -> bool:
        """Test whether the cached conditioning sets are those of the points `X`."""
        return np.array_equal(X, self._points)

    def factorize_system(self, system: System) -> Factorization:
        """Return the approximation of `system`. The outputs of a scalar kernel have separate conditioning sets.

        Replicates, which must have a positive noise, are merged first, since they would fill the conditioning sets.
        """
        if system.kernel.is_scalar and system.output_count > 1:
            return PerOutputFactorization(system, self.factorize_system)
        if not self.has_points(system.X):
            self._points = system.X
            self._replicates = find_all_replicates(system.X)
            self._layouts = {}
        if self._replicates is None:
            return self._factorize_distinct(system)
        base = self._factorize_distinct(merge_replicates(system, self._replicates))
        return ReplicateFactorization(base, system, self._replicates)

    def factorize_channels(self, system: System) -> Factorization:
        """Return the approximation of each independent channel of `system`, which has no gradient but is cheaper."""
        decoupling = decouple_outputs(system)
        if decoupling is None:
            return self.factorize_system(system)
        return ChannelFactorization(decoupling, [self.factorize_system(part) for part in decoupling.systems])

    def _factorize_distinct(self, system: System) -> VecchiaFactorization:
        key = b"" if system.is_complete else np.packbits(system.observed_mask).tobytes()
        if key not in self._layouts:
            rows = np.flatnonzero(system.observed_mask.any(axis=1))
            layout = self._build_layout(gather_system(system, rows))
            self._layouts[key] = replace(layout, rows=rows[layout.rows])
        return VecchiaFactorization(system, self._layouts[key], self.is_distributed)

    def _build_layout(self, system: System) -> BlockLayout:
        row_count = len(system.X)
        if self.neighbor_count >= row_count - 1:
            return BlockLayout.from_padded(np.arange(row_count)[None])
        points = compute_search_coordinates(self.metric_kernel, system.X)
        block_size = max(self.neighbor_count // CONDITIONING_RATIO, 1)
        proposal_count = max(PROPOSALS_PER_ROOT * math.isqrt(self.neighbor_count), NEIGHBORS_PER_POINT)
        permutation = _permute_observations(system)
        return build_block_layout(points, permutation, block_size, self.neighbor_count, proposal_count)


def _permute_observations(system: System) -> Array:
    """Return a random order in which rows with rarely observed outputs come early, so that they are neighbors."""
    if system.is_complete:
        return permute_rows(len(system.X))
    observed_mask = system.observed_mask
    rarest_counts = np.where(observed_mask, observed_mask.sum(axis=0), len(system.X)).min(axis=1)
    return np.argsort(np.random.default_rng(SEED).random(len(system.X)) * rarest_counts)


class VecchiaFactorization(Factorization):
    """The approximation of `system` on the blocks of `layout`, which cover the rows that have an observation.

    It stores no factors: each method is one pass over the blocks, and a singular block raises there.
    """

    name = "vecchia"
    capabilities = LIKELIHOOD_CAPABILITIES - {Capability.EXACT}
    needs_residual_check = False

    def __init__(self, system: System, layout: BlockLayout, is_distributed: bool) -> None:
        self.system = system
        self._layout = layout
        self._is_distributed = is_distributed
        self._log_determinant: float | None = None

    def _map_blocks[Result](
        self, task: Callable[[BlockBatch, Array], Result], rhs: Array
    ) -> Iterable[tuple[Array, Result]]:
        if not self._layout.rows.size:  # an output may be unobserved in a subset of the rows
            return []
        return BatchSchedule(self.system, self._layout, rhs.shape[2], self._is_distributed).map_rhs(task, rhs)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        dtype = np.result_type(rhs, self.system.kernel.dtype)
        byte_count = RHS_COPY_COUNT * dtype.itemsize * rhs.size
        require_memory(byte_count, f"the likelihood of {self.system.observed_count:,} observations", "take fewer rows")
        solution = np.zeros(rhs.shape, dtype)
        log_determinant = 0.0
        for group in batched(self._map_blocks(_solve_batch, rhs), BATCHES_PER_GROUP, strict=False):
            solution += _sum_batches([(rows, result.values) for rows, result in group], len(rhs))
            log_determinant += sum(result.log_determinant for _, result in group)
        self._log_determinant = log_determinant
        return LinearSolution(solution)

    def compute_log_determinant(self) -> float:
        if self._log_determinant is None:
            self.solve_system(np.zeros((*self.system.shape, 1)))
        assert self._log_determinant is not None
        return self._log_determinant

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        results = list(self._map_blocks(partial(_differentiate_batch, count=count), rhs))
        if not results:
            return KernelGradient(_build_zero_gradients(self.system.kernel), np.zeros(self.system.shape))
        terms = sum_term_gradients([gradient.terms for _, gradient in results])
        return KernelGradient(terms, _sum_batches([(rows, gradient.noise) for rows, gradient in results], len(rhs)))

    def estimate_information(self, rhs: Array, perturbations: Sequence[Perturbation]) -> Array:
        """Return the result of the function `estimate_information`, from a weighted sample of blocks of every level."""
        information = np.zeros((len(perturbations), len(perturbations)))
        if not self._layout.rows.size:
            return information
        block_mask, weights = _sample_blocks(self._layout)
        schedule = BatchSchedule(self.system, self._layout.select_blocks(block_mask), 2 * len(perturbations))
        task = partial(_compute_batch_information, perturbations=perturbations)
        return sum((result for _, result in schedule.map_rhs(task, rhs, np.sqrt(weights))), information)


def estimate_information(factorization: Factorization, rhs: Array, perturbations: Sequence[Perturbation]) -> Array:
    """Estimate the Hessian of log det + b* P b, summed over the columns b of `rhs`, along the `perturbations`.

    It is the average of the observed and the expected one. `factorization` is from `VecchiaPlan.factorize_system`.
    """
    if isinstance(factorization, VecchiaFactorization):
        return factorization.estimate_information(rhs, perturbations)
    if isinstance(factorization, ReplicateFactorization):
        base = factorization.base
        scatter_counts = factorization.system.observed_mask.sum(axis=0) - base.system.observed_mask.sum(axis=0)
        noise_changes = np.array([perturbation.noise_ratios for perturbation in perturbations]) - 1
        scatter_information = rhs.shape[2] * (noise_changes * scatter_counts) @ noise_changes.T
        return scatter_information + estimate_information(base, factorization.compute_means(rhs), perturbations)
    information = np.zeros((len(perturbations), len(perturbations)))
    for output, component in enumerate(factorization.components):
        own_perturbations = [Perturbation(terms, ratios[[output]]) for terms, ratios in perturbations]
        information += estimate_information(component, rhs.take([output], axis=1), own_perturbations)
    return information


def _build_zero_gradients(kernel: Kernel) -> list[TermGradient]:
    return [
        TermGradient({name: np.zeros(np.shape(atom.parameters[name])) for name in atom.learnable}, 0 * matrix)
        for atom, matrix in kernel.summands
    ]


def _sum_batches(results: Iterable[tuple[Array, Array]], row_count: int) -> Array:
    """Add the values of several pairs (rows, values) at their rows."""
    rows, values = map(np.concatenate, zip(*results))
    size = len(rows)
    summation = csc_array((np.ones(size), rows, np.arange(size + 1)), shape=(row_count, size))
    return (summation @ values.reshape(size, -1)).reshape(row_count, *values.shape[1:])


def _sample_blocks(layout: BlockLayout) -> tuple[Array, Array]:
    """Return the mask of a sample of the blocks, and the number of blocks that each sampled one represents.

    The few coarse blocks determine the long length scales, so the stride grows with the index in the ordering.
    """
    block_count = len(layout)
    block_size = (layout.sizes - layout.conditioning_counts).max()
    row_count = np.clip(INFORMATION_ROW_FRACTION * block_count * block_size, *INFORMATION_ROW_RANGE)
    relative_stride = np.log(LEVEL_GROWTH_FACTOR) * block_size / row_count
    first_blocks = []
    block = 0
    while block < block_count:
        first_blocks.append(block)
        block += max(round(block * relative_stride), 1)
    block_mask = np.zeros(block_count, bool)
    block_mask[first_blocks] = True
    return block_mask, np.diff(first_blocks, append=block_count)


def _solve_batch(batch: BlockBatch, rhs: Array) -> BlockSolution:
    return batch.solve_blocks(rhs)


def _differentiate_batch(batch: BlockBatch, rhs: Array, count: float) -> KernelGradient:
    return batch.differentiate_blocks(rhs, count)


def _compute_batch_information(batch: BlockBatch, rhs: Array, perturbations: Sequence[Perturbation]) -> Array:
    """Return V* P V, where V holds the changes of the covariance times the joint and the marginal solution."""
    system = batch.system
    if rhs.shape[2] > 1:  # a sum of the columns with random signs in each block gives an unbiased estimate
        signs = np.random.default_rng(SEED).choice([-1.0, 1.0], (len(batch.layout), rhs.shape[2], 1))
        rhs = rhs @ signs.repeat(batch.layout.sizes, axis=0)
    values, marginal, _ = batch.solve_blocks(rhs, needs_marginal=True)
    assert marginal is not None
    coef = np.concatenate([values + marginal, marginal], axis=2)
    noise_product = np.where(system.observed_mask, system.noise, 0)[:, :, None] * coef
    noise_changes = np.array([perturbation.noise_ratios for perturbation in perturbations]) - 1
    changes = noise_product[..., None] * noise_changes.T[:, None]
    for term_index, term in enumerate(system.kernel.summands):
        indices = [index for index, perturbation in enumerate(perturbations) if term_index in perturbation.terms]
        if indices:
            perturbed_terms = [perturbations[index].terms[term_index] for index in indices]
            changes[..., indices] += batch.multiply_term_changes(term, perturbed_terms, coef)
    solved = batch.solve_blocks(changes.reshape(*system.shape, -1)).values
    size = len(perturbations)
    return multiply_matrices(changes.reshape(-1, size).conj().T, solved.reshape(-1, size)).real
