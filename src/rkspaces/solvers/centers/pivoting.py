"""Centers from the inputs alone: the pivots of a partial Cholesky factorization of the Gram matrix."""

import numpy as np

from ..._core.factor.schur import complete_cholesky
from ..._progress import track_progress
from ..._resources import memory_limit, require_memory
from ...data.duplicates import find_unique_rows
from ...kernels.base import Kernel, Term, build_kernel
from ...kernels.magnitude import normalize_kernel
from ...kernels.matrices import is_hermitian, is_semidefinite
from ...linalg.blas import get_routine, multiply_matrices
from ...linalg.cholesky import solve_lower
from ...linalg.partial_cholesky import iterate_partial_cholesky
from ...records import Array
from .greedy import select_greedy_pivots

PIVOT_RTOL = 1e-11
"""A point whose residual variance is below this fraction of its prior variance is not a pivot."""

SAMPLE_ROWS_PER_CENTER = 20
MIN_SAMPLE_ENTRY_COUNT = 1 << 22
"""The sample has this many rows for each center, or more while the factor has fewer entries than this."""

WORK_BYTES_PER_ENTRY = 32
"""The memory for each entry of the factor, including temporary arrays."""

MIN_TEST_POINTS = 1000
TEST_POINTS_PER_CENTER = 10
"""The number of points on which the trace reduction of a candidate is estimated."""

MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 48
"""The pivots of one round. Early rounds are small, because each pivot then changes the residual variances most."""

CANDIDATES_PER_PIVOT = 2
EXTRA_CANDIDATE_COUNT = 16
"""The oversampling that gives the greedy step a choice."""

RELATIVE_JITTER = 1e-12
ABSOLUTE_JITTER = 1e-200
"""Added to the diagonal of a semidefinite matrix so that its Cholesky factorization succeeds."""


def is_known_definite(kernel: Kernel, dimension: int) -> bool:
    """Return whether every term of `kernel` is known to be positive semidefinite in `dimension` inputs."""
    return all(atom.definite(dimension) and is_hermitian(A) and is_semidefinite(A) for atom, A in kernel.terms)


def select_center_rows(kernel: Kernel, X: Array, center_count: int) -> Array:
    """Return the indices of up to `center_count` distinct rows of `X`, in decreasing order of importance."""
    rng = np.random.default_rng(0)
    sample_size = max(SAMPLE_ROWS_PER_CENTER * center_count, MIN_SAMPLE_ENTRY_COUNT // center_count)
    sample_size = min(sample_size, memory_limit() // (WORK_BYTES_PER_ENTRY * center_count))
    sample_size = max(sample_size, CANDIDATES_PER_PIVOT * center_count)
    unique_rows, _ = find_unique_rows(X)
    rows = rng.permutation(unique_rows)[:sample_size]
    points = X[rows]
    center_count = min(center_count, len(rows))
    pivots = np.empty(0, np.intp)
    dimension = X.shape[1]
    if kernel.terms and is_known_definite(kernel, dimension):
        kernel, _ = normalize_kernel(kernel, points)
        pivots = _select_pivots(_reduce_to_trace(kernel, dimension), points, center_count, rng)
    return rows[_append_farthest_points(points, pivots, center_count)]


def _reduce_to_trace(kernel: Kernel, dimension: int) -> Kernel:
    """Return the scalar kernel trace K(x, z) if all atoms are scalar, and otherwise `kernel` itself."""
    if not all(atom.scalar for atom, _ in kernel.terms):
        return kernel
    block_size = kernel.get_block_size(dimension)
    return build_kernel(
        [Term.from_values(term.atom, term.expand_matrix(block_size, dimension).trace()) for term in kernel.terms]
    )


def _compute_trace_gram(kernel: Kernel, X: Array, Z: Array) -> Array:
    """Return the Gram matrix of the scalar kernel trace K(x, z)."""
    block_size = kernel.get_block_size(X.shape[1])
    gram = kernel.compute_gram(X, Z)
    if block_size == 1:
        return gram
    return np.einsum("itjt->ij", gram.reshape(len(X), block_size, len(Z), block_size))


class _TraceReductionRule:
    """The pivot rule that samples candidates by residual variance and keeps those that reduce the trace most."""

    def __init__(self, prior_variances: Array, pivot_count: int, rng: np.random.Generator) -> None:
        self.min_pivots = PIVOT_RTOL * prior_variances
        self.pivot_count = pivot_count
        self.rng = rng
        self.pivots = list[int]()

    @property
    def batch_size(self) -> int:
        selected_count = len(self.pivots)
        return min(self.pivot_count - selected_count, selected_count // 2 + MIN_BATCH_SIZE, MAX_BATCH_SIZE)

    def draw_candidates(self, residual_diagonal: Array) -> Array:
        """Sample rows without replacement, with probabilities proportional to `residual_diagonal`."""
        if not self.batch_size:
            return np.empty(0, np.intp)
        eligible_mask = residual_diagonal > self.min_pivots
        eligible_mask[self.pivots] = False
        eligible_rows = np.flatnonzero(eligible_mask)
        keys = self.rng.exponential(size=len(eligible_rows)) / residual_diagonal[eligible_rows]
        candidate_count = CANDIDATES_PER_PIVOT * self.batch_size + EXTRA_CANDIDATE_COUNT
        return eligible_rows[np.argsort(keys)[:candidate_count]]

    def compute_panel(self, candidates: Array, residual_columns: Array) -> Array:
        """Select pivots among `candidates`, and return their columns of the Cholesky factor."""
        residual_rows = residual_columns.conj().T
        test_count = max(MIN_TEST_POINTS, TEST_POINTS_PER_CENTER * self.pivot_count)
        rhs = _compress_rows(residual_rows[:, :test_count])
        gram = np.ascontiguousarray(residual_rows[:, candidates])
        selected = select_greedy_pivots(gram[None], rhs[None], self.min_pivots[None, candidates], self.batch_size)
        pivot_block = np.ascontiguousarray(residual_rows[np.ix_(selected, candidates[selected])])
        if len(selected) and (failed_index := complete_cholesky(pivot_block, 0)) >= 0:
            selected = selected[:failed_index]
            pivot_block = pivot_block[:failed_index, :failed_index].copy()
        self.pivots += candidates[selected].tolist()
        return solve_lower(pivot_block, residual_rows[selected]).conj().T


def _select_pivots(kernel: Kernel, X: Array, pivot_count: int, rng: np.random.Generator) -> Array:
    """Return up to `pivot_count` pivots of a partial Cholesky factorization of the trace kernel's Gram matrix."""
    diagonal = kernel.compute_diagonal(X).real
    factor_bytes = kernel.dtype.itemsize * len(X) * pivot_count
    require_memory(factor_bytes, f"choosing {pivot_count:,} centers", "request fewer centers")
    variances = diagonal if diagonal.ndim == 1 else np.einsum("itt->i", diagonal)
    rule = _TraceReductionRule(variances, pivot_count, rng)

    def compute_columns(indices: Array) -> Array:
        return _compute_trace_gram(kernel, X[indices], X).conj().T  # in Fortran order, so each column is contiguous

    with track_progress("Choosing centers", pivot_count) as progress:
        for panel in iterate_partial_cholesky(variances.copy(), compute_columns, rule):
            progress.advance(panel.shape[1])
    return np.array(rule.pivots, np.intp)


def _compress_rows(rows: Array) -> Array:
    """Return a square matrix whose rows have the same inner products as `rows`, up to the jitter."""
    products = multiply_matrices(rows, rows.conj().T)
    products[np.diag_indices(len(rows))] += RELATIVE_JITTER * products.diagonal() + ABSOLUTE_JITTER
    lower, _ = get_routine("potrf", products)(products, lower=True)
    return lower.copy()


def _append_farthest_points(X: Array, selected: Array, center_count: int) -> Array:
    """Extend the row indices `selected` to `center_count` of them by farthest-point sampling."""
    if len(selected) == center_count:
        return selected
    rows = selected.tolist() or [0]
    squared_distances = np.full(len(X), np.inf)
    X = X - X[0]
    for index in range(center_count - 1):
        offsets = X - X[rows[index]]
        np.minimum(squared_distances, np.einsum("ij,ij->i", offsets, offsets), out=squared_distances)
        squared_distances[rows[index]] = -1
        if index + 1 == len(rows):
            rows.append(int(np.argmax(squared_distances)))
    return np.array(rows, np.intp)
