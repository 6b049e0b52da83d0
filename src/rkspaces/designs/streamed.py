"""The designs for the squared loss on supplied candidates, whose rows are read one block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._resources import memory_limit
from ..data.dataset import Dataset
from ..data.problem import Problem
from ..data.summary import DataSummary
from ..kernels.base import Kernel
from ..linalg.arrays import compute_row_norms, expand_block_indices, stack_outputs, unstack_outputs
from ..linalg.blas import multiply_matrices
from ..linalg.least_squares import compute_inner_product
from ..nystrom.layout import FeatureMap, Layout
from ..nystrom.moments import Moments, compute_intercepts, compute_moments, estimate_working_bytes
from ..records import Array
from .base import Design, Evaluation, ResidualLoss, Solution
from .kernel import KernelDesign
from .moment_cache import MomentCache
from .reduced import ReducedProblem
from .target_scale import check_summary_scale

KERNEL_EVALUATION_COST = 130
"""The time of one kernel evaluation, in floating-point operations of a matrix product."""

QR_UPDATE_COST = 3
"""The time of a QR update relative to that of a normal-matrix update."""

TYPICAL_ROUND_COUNT = 12
"""The number of working-set rounds of a typical fit."""

ROUNDS_PER_PATH_FIT = 3
"""The number of rounds of a warm-started fit on a path."""

MAX_STALLED_ROUNDS = 2
"""After this many QR rounds without a new candidate, only a dual point from the full QR factor makes progress."""


class QRReducedDesign(KernelDesign):
    """All rows reduced to their triangular QR factors: a problem of order m with the same loss and scores."""

    def __init__(self, kernel: Kernel, centers: Array, layout: Layout, factors: Moments) -> None:
        self._layout = layout
        self._centered_factors = factors.center_patterns(layout)
        first = self._centered_factors[0]
        feature_count = first.feature_count
        width = layout.width
        padded_row_count = math.ceil(len(first.matrix) / width) * width
        shape = (len(self._centered_factors), padded_row_count)
        adjoint = np.zeros((feature_count, *shape), first.matrix.dtype)
        targets = np.zeros((*shape, layout.column_count), first.matrix.dtype)
        observed = np.zeros(targets.shape)
        for index, factor in enumerate(self._centered_factors):
            row_count = len(factor.matrix)
            adjoint[:, index, :row_count] = factor.matrix[:, :feature_count].conj().T
            targets[index][:row_count, factor.columns] = factor.matrix[:, feature_count + factor.columns]
            observed[index][:, factor.columns] = 1
        Y = unstack_outputs(targets.reshape(-1, layout.column_count), width)
        weights = None if observed.all() else unstack_outputs(observed.reshape(-1, layout.column_count), width)
        super().__init__(kernel, Problem(centers[:0], Y, weights), centers)
        self._adjoint_matrix = adjoint.reshape(feature_count, -1)
        self.total_weight = factors.total_weight

    def compute_columns(self, support: Array) -> Array:
        return self._adjoint_matrix[expand_block_indices(support, self.width)].conj().T

    def apply_adjoint(self, values: Array) -> Array:
        return self.apply_mixing_adjoint(multiply_matrices(self._adjoint_matrix, stack_outputs(values, self.width)))

    def _compute_constant_coef(self, support: Array, coef: Array) -> Array:
        """Return the optimal coefficients of the constant columns of the layout."""
        return compute_intercepts(
            self._centered_factors, self.apply_mixing(coef), expand_block_indices(support, self.width)
        )

    def compute_squared_error(self, support: Array, coef: Array, held_out: Moments) -> float:
        """Return the weighted squared error of `coef` and its optimal intercept on the rows of `held_out`."""
        constant_coef = self._compute_constant_coef(support, coef)
        feature_coef = np.zeros((len(self._adjoint_matrix), constant_coef.shape[1]), self.dtype)
        feature_coef[expand_block_indices(support, self.width)] = self.apply_mixing(coef)
        return held_out.compute_squared_error(self._layout, constant_coef, feature_coef)

    def evaluate_solution(
        self, support: Array, solution: Solution, q: float, loss: ResidualLoss | None = None
    ) -> Evaluation:
        shift = self._layout.expand_intercept(self._compute_constant_coef(support, solution.coef))
        evaluation = super().evaluate_solution(support, solution, q)
        return replace(evaluation, intercept=self._layout.offset + shift)


@dataclass(frozen=True, eq=False)
class _ResidualSums:
    """Sums over the rows for U = w (Y - D C - b): D* U, and the inner products of U with the residual and with Y."""

    correlations: Array
    squared_error: float
    target_product: float

    def __add__(self, other: _ResidualSums) -> _ResidualSums:
        return _ResidualSums(
            self.correlations + other.correlations,
            self.squared_error + other.squared_error,
            self.target_product + other.target_product,
        )


def _sum_residuals(
    kernel: Kernel, centers: Array, support: Array, coef: Array, means: Array, shift: Array, blocks: Iterator[Problem]
) -> _ResidualSums:
    """Accumulate the residual sums of the function with `coef` on `support` and the intercept `means` + `shift`."""
    sums = _ResidualSums(np.zeros((len(centers), len(means))), 0.0, 0.0)
    active_centers = centers[support]
    for block in blocks:
        Y = block.Y - means
        residual = Y - kernel.apply_gram(block.X, active_centers, coef) - shift
        dual = residual if block.weights is None else block.weights * residual
        correlations = kernel.apply_adjoint(block.X, centers, dual)
        sums += _ResidualSums(correlations, compute_inner_product(dual, residual), compute_inner_product(dual, Y))
    return sums


class StreamedDesign(Design):
    """A round takes two passes: O(n s^2) to reduce a support of size s, and O(n m) to score all m candidates.

    One pass of O(n m^2) gives the `qr_design`, after which no round reads the data. If it fits in memory, it is built
    once the past rounds and `expected_round_count` more would cost as much, or when rounding error stalls them.
    """

    is_restricted = True

    def __init__(self, kernel: Kernel, dataset: Dataset, summary: DataSummary, centers: Array) -> None:
        check_summary_scale(summary)
        self.kernel = kernel
        self.dataset = dataset
        self.centers = centers
        self.total_weight = summary.total_weight
        self.fits_intercept = summary.template.intercept
        self._empty_design = KernelDesign(
            kernel, summary.template, centers
        )  # the structure of the design, without rows
        self.candidate_count = self._empty_design.candidate_count
        self.output_count = self._empty_design.output_count
        self.dtype = self._empty_design.dtype
        intercept_mask = np.full(self.output_count, self.fits_intercept)
        self.layout = Layout.from_summary(summary, self._empty_design.width, intercept_mask)
        self.features = FeatureMap(self._empty_design.base_kernel, centers)
        self.expected_round_count = TYPICAL_ROUND_COUNT
        self.qr_design: QRReducedDesign | None = None
        self._moment_cache = MomentCache(dataset, self.features, self.layout)
        self._accumulated_cost = 0.0
        self._stall_count = 0

    def prepare_path(self, fit_count: int) -> None:
        self.expected_round_count += ROUNDS_PER_PATH_FIT * fit_count

    def compute_qr_factors(self, dataset: Dataset) -> Moments:
        """Reduce the rows of `dataset` to triangular factors on all candidates."""
        return compute_moments(dataset, self.features, self.layout, use_qr=True)

    def build_qr_design(self, factors: Moments) -> QRReducedDesign:
        """Return the in-memory design of a result of `compute_qr_factors`."""
        return QRReducedDesign(self.kernel, self.centers, self.layout, factors)

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        return self._empty_design.select_from_violators(violators, max_count)

    def evaluate_solution(
        self, support: Array, solution: Solution, q: float, loss: ResidualLoss | None = None
    ) -> Evaluation:
        if self.qr_design is not None:
            return self.qr_design.evaluate_solution(support, solution, q)
        means = self.layout.offset
        shift = np.zeros(self.output_count)
        if len(support) and len(self.layout.constants):
            indices = self._load_moments(support, use_qr=False)
            mixed_coef = self._empty_design.apply_mixing(solution.coef)
            shift = self.layout.expand_intercept(compute_intercepts(self._moment_cache.moments, mixed_coef, indices))
        reducer = partial(_sum_residuals, self.kernel, self.centers, support, solution.coef, means, shift)
        sums = self.dataset.reduce_blocks(reducer, "Scoring the candidates")
        self._accumulated_cost += self._evaluation_cost
        scores = compute_row_norms(sums.correlations, q)
        return Evaluation.from_squared_loss(
            sums.squared_error / 2, means + shift, scores, sums.target_product, sums.squared_error
        )

    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        is_stalled = use_qr and self._moment_cache.has_support(support, use_qr)
        self._stall_count = self._stall_count + 1 if is_stalled else 0
        if self.qr_design is None and self._should_build_qr_design():
            self.qr_design = self.build_qr_design(self.compute_qr_factors(self.dataset))
            self._moment_cache = MomentCache(self.dataset, self.features, self.layout)  # releases the moments
        if self.qr_design is not None:
            return self.qr_design.reduce_problem(support, use_qr)
        indices = self._load_moments(support, use_qr)
        blocks = self._moment_cache.build_blocks(indices)
        return ReducedProblem(blocks, self._empty_design.width, self._empty_design.mixing)

    @property
    def _evaluation_cost(self) -> float:
        """The operations of `evaluate_solution` for each stacked row."""
        return len(self.features) * (KERNEL_EVALUATION_COST + 4 * self.layout.column_count)

    def _should_build_qr_design(self) -> bool:
        qr_cost = QR_UPDATE_COST * len(self.features) ** 2
        streaming_cost = self._accumulated_cost + self.expected_round_count * self._evaluation_cost
        is_preferred = qr_cost <= streaming_cost or self._stall_count >= MAX_STALLED_ROUNDS
        return is_preferred and estimate_working_bytes(self.features, self.layout) <= memory_limit()

    def _load_moments(self, support: Array, use_qr: bool) -> Array:
        """Return the indices of `support` in the cached moments, and account for the pass if one is needed."""
        if not self._moment_cache.has_support(support, use_qr):
            feature_count = len(support) * self._empty_design.width
            update_cost = feature_count * (QR_UPDATE_COST if use_qr else 1)
            self._accumulated_cost += feature_count * (KERNEL_EVALUATION_COST + update_cost)
        return self._moment_cache.load_support(support, use_qr)
