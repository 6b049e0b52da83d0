"""Forward orthogonal least squares: sequential selection of the centers that reduce the squared error most."""

import numpy as np

from ..._progress import track_progress
from ..._resources import require_memory
from ...linalg.arrays import expand_block_indices
from ...linalg.blas import get_routine, multiply_matrices
from ...linalg.decompositions import compute_qr
from ...records import Array
from .decomposition import Decomposition, OutputGroup
from .greedy import compute_gains, compute_inverse_roots, select_greedy_pivots

RANK_TOL = 1e-22
"""A unit column whose squared norm has fallen below this lies in the span of the selected columns."""

PIVOT_RTOL = 1e-11
"""Updates of inner products square the rounding error, so a round ignores pivots that fall by more than this."""

GAIN_RTOL = 1e-28
"""A reduction of the error below this fraction of the targets' sum of squares is rounding error."""

MAX_BATCH_SIZE = 32
"""The centers that one round selects before all candidates are orthogonalized against them."""

POOL_COLUMN_COUNT = 160
MIN_POOL_SIZE = 16
"""The size of the candidate pool that one round searches exactly, in columns and in candidates."""

MIN_GAIN_RATIO = 0.5
"""A round ends when the gain falls below this fraction of its first, as one outside the pool may gain more."""


class _DeflatedGroup:
    """A group's candidate columns, initially of unit norm, and its targets, orthogonal to the selected columns."""

    def __init__(self, group: OutputGroup, gram: Array) -> None:
        weights = group.root_weights.reshape(-1) ** 2
        norms = np.sqrt(np.einsum("i,ij,ij->j", weights, gram, gram.conj()).real)
        dtype = np.result_type(gram, group.targets)
        self.columns = group.whiten_columns(gram).astype(dtype, copy=False)
        self.columns /= np.where(norms > 0, norms, 1)
        self.targets = group.targets.astype(dtype)
        self.width = group.root_weights.shape[1]

    def compute_diagonal_blocks(self) -> Array:
        """Return the (w, w) inner products of each candidate's columns."""
        blocks = self.columns.reshape(len(self.columns), -1, self.width)
        return np.einsum("ica,icb->cab", blocks.conj(), blocks)

    def compute_rhs(self, target_count: int) -> Array:
        """Return the inner products of the columns with the targets, zero-padded to `target_count` targets."""
        rhs = multiply_matrices(self.targets.conj().T, self.columns).conj().T
        return np.pad(rhs, ((0, 0), (0, target_count - rhs.shape[1])))

    def compute_gram(self, indices: Array) -> Array:
        """Return the inner products of the columns `indices`."""
        columns = self.columns[:, indices]
        return multiply_matrices(columns.conj().T, columns)

    def deflate_columns(self, indices: Array) -> None:
        """Project the span of the columns `indices` out of all columns and targets."""
        basis, triangle, _ = compute_qr(self.columns[:, indices], mode="economic", pivoting=True)
        basis = basis[:, abs(triangle.diagonal()) ** 2 > RANK_TOL]
        if basis.size:
            self.columns = _subtract_projection(self.columns, basis)
            self.targets = _subtract_projection(self.targets, basis)


def _subtract_projection(matrix: Array, basis: Array) -> Array:
    """Return `matrix` minus its projection onto the orthonormal `basis`, overwriting `matrix` if it is in C order."""
    coordinates = multiply_matrices(basis.conj().T, matrix)
    return get_routine("gemm", basis)(-1.0, coordinates.T, basis, 1.0, matrix.T, trans_b=1, overwrite_c=True).T


def select_candidates(decomposition: Decomposition, candidates: Array, center_count: int) -> Array:
    """Return the indices of up to `center_count` of the points `candidates`, in the order of selection."""
    groups = decomposition.groups
    width = decomposition.width
    dtype = np.result_type(decomposition.kernel.dtype, groups[0].Y)
    gram_bytes = dtype.itemsize * len(decomposition.X) * len(candidates) * width**2
    require_memory((len(groups) + 1) * gram_bytes, f"choosing {center_count:,} centers", "request fewer centers")
    gram = decomposition.compute_gram(decomposition.X, candidates)
    deflated_groups = [_DeflatedGroup(group, gram) for group in groups]
    del gram
    min_gain = GAIN_RTOL * sum(np.vdot(group.targets, group.targets).real for group in groups)
    selected = list[int]()
    with track_progress("Choosing centers", center_count) as progress:
        while len(selected) < center_count:
            batch_size = min(center_count - len(selected), MAX_BATCH_SIZE)
            batch = _select_batch(deflated_groups, selected, batch_size, min_gain)
            if not len(batch):
                break
            selected += batch.tolist()
            if len(selected) < center_count:
                for group in deflated_groups:
                    group.deflate_columns(expand_block_indices(batch, width))
            progress.advance(len(batch))
    return np.array(selected, np.intp)


def _select_batch(groups: list[_DeflatedGroup], selected: list[int], batch_size: int, min_gain: float) -> Array:
    """Select up to `batch_size` further candidates by an exact search in a pool of those with high gains."""
    width = groups[0].width
    target_count = max(group.targets.shape[1] for group in groups)
    blocks = np.array([group.compute_diagonal_blocks() for group in groups])
    rhs = np.array([group.compute_rhs(target_count) for group in groups])
    min_pivots = np.maximum(PIVOT_RTOL * np.einsum("pcaa->pc", blocks).real, RANK_TOL)
    gains = compute_gains(compute_inverse_roots(blocks, min_pivots), rhs)
    gains[selected] = 0
    pool = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > min_gain)]
    if not len(pool):
        return pool
    pool_size = max(POOL_COLUMN_COUNT // width, MIN_POOL_SIZE)
    if len(pool) > pool_size:  # candidates of adjacent rank are often neighbors, so space the ranks geometrically
        ranks = np.geomspace(1, len(pool), 2 * pool_size).astype(int) - 1
        pool = pool[np.unique(ranks)]
    indices = expand_block_indices(pool, width)
    grams = np.array([group.compute_gram(indices) for group in groups])
    stop_gain = MIN_GAIN_RATIO * gains[pool[0]]
    return pool[select_greedy_pivots(grams, rhs[:, indices], min_pivots[:, pool], batch_size, stop_gain)]
