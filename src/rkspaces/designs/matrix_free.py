"""The design of a kernel whose Gram matrix is too large to store."""

from functools import cached_property, partial

import numpy as np

from .._resources import require_memory
from ..data.dataset import wrap_problem
from ..data.problem import Problem
from ..kernels.base import Kernel
from ..linalg.arrays import compute_row_norms
from ..nystrom.layout import FeatureMap, Layout
from ..nystrom.moments import estimate_working_bytes
from ..records import Array
from .base import Evaluation, ResidualLoss, Solution
from .kernel import KernelDesign
from .moment_cache import MomentCache
from .reduced import ReducedProblem

QR_COLUMN_COPIES = 2
"""An in-memory QR factorization holds this number of copies of the columns, and one for each output group."""

QR_MEMORY_FACTOR = 3
"""It may take this multiple of `max_column_bytes`, because its dual point is more accurate than that of tiles."""


class MatrixFreeDesign(KernelDesign):
    """A design that can score a shortlist of its candidates, at a cost proportional to the length of that list.

    It stores the columns of a working set while they take at most `max_column_bytes`. Above that it recomputes them in
    tiles, and its memory is O(n T + s^2).
    """

    def __init__(self, kernel: Kernel, problem: Problem, centers: Array | None, max_column_bytes: int) -> None:
        super().__init__(kernel, problem, centers)
        self.scoring_cost = float(self.candidate_count)
        self._max_column_bytes = max_column_bytes
        self._stores_columns = False

    def compute_direct_scores(self, candidates: Array, dual: Array, q: float) -> Array:
        """Return the scores of `candidates`, from every kernel value of their columns."""
        return compute_row_norms(self.kernel.apply_adjoint(self.problem.X, self.centers[candidates], dual), q)

    def compute_shortlist_scores(self, shortlist: Array, dual: Array, q: float) -> Array:
        """Return the scores of `shortlist`. They only guide the search, so a subclass may estimate them."""
        return self.compute_direct_scores(shortlist, dual, q)

    def evaluate_shortlist(
        self, shortlist: Array, support: Array, solution: Solution, q: float, loss: ResidualLoss | None
    ) -> Evaluation:
        return self.build_evaluation(support, solution, loss, partial(self._compute_padded_scores, shortlist, q=q))

    def _compute_padded_scores(self, shortlist: Array, dual: Array, q: float) -> Array:
        scores = np.zeros(self.candidate_count)
        scores[shortlist] = self.compute_shortlist_scores(shortlist, dual, q)
        return scores

    def apply_columns(self, support: Array, coef: Array) -> Array:
        if self._stores_columns and self._can_store_columns(len(support)):
            return super().apply_columns(support, coef)
        return self.kernel.apply_gram(self.problem.X, self.centers[support], coef)

    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        copy_count = (QR_COLUMN_COPIES + len(self.output_groups)) / QR_MEMORY_FACTOR if use_qr else 1
        fits_in_memory = self._can_store_columns(copy_count * len(support))
        self._stores_columns = fits_in_memory and not use_qr
        if not self._stores_columns:
            vars(self).pop("_column_cache", None)
        if fits_in_memory:
            return super().reduce_problem(support, use_qr)
        byte_count = estimate_working_bytes(FeatureMap(self.base_kernel, self.centers[support]), self._layout)
        require_memory(byte_count, f"a working set of {len(support):,} centers", "raise reg, or pass centers=")
        indices = self._moment_cache.load_support(support, use_qr)
        return ReducedProblem(self._moment_cache.build_blocks(indices), self.width, self.mixing)

    def _can_store_columns(self, center_count: float) -> bool:
        entry_count = len(self.problem.Y) * center_count * self.width**2
        return self.dtype.itemsize * entry_count <= self._max_column_bytes

    @cached_property
    def _layout(self) -> Layout:
        return Layout(
            width=self.width,
            patterns=tuple(group.columns for group in self.output_groups),
            constants=np.arange(self.width if self.fits_intercept else 0),
            offset=self.output_means,
            scales=np.ones(self.output_count // self.width),
        )

    @cached_property
    def _moment_cache(self) -> MomentCache:
        return MomentCache(wrap_problem(self.problem), FeatureMap(self.base_kernel, self.centers), self._layout)
