"""Forward selection among a few candidates, by Schur complement updates of their inner products."""

import numpy as np

from ...linalg.blas import get_routine
from ...records import Array


def select_greedy_pivots(grams: Array, rhs: Array, min_pivots: Array, max_count: int, min_gain: float = 0.0) -> Array:
    """Select up to `max_count` candidates, each with the largest reduction of the remaining sum of squares.

    Each of c candidates has w columns in each of g independent problems. `grams` (g, c w, c w) holds their inner
    products, and `rhs` (g, c w, k) their inner products with the targets; both may be overwritten. A direction whose
    pivot does not exceed `min_pivots` (g, c) is ignored. Every candidate after the first must gain over `min_gain`.
    """
    problem_count, candidate_count = min_pivots.shape
    width = grams.shape[1] // candidate_count
    if problem_count == width == 1:
        return _select_scalar_pivots(grams[0], rhs[0], min_pivots[0], max_count, min_gain)
    blocks = grams.reshape(problem_count, candidate_count, width, candidate_count, width)
    diagonal_blocks = np.einsum("pcacb->pcab", blocks)  # a view, which follows the updates of `grams`
    selected = list[int]()
    for _ in range(max_count):
        inverse_roots = compute_inverse_roots(diagonal_blocks, min_pivots)
        gains = compute_gains(inverse_roots, rhs)
        gains[selected] = 0
        best = int(np.argmax(gains))
        if not gains[best] > (min_gain if selected else 0):
            break
        selected.append(best)
        pivot_rows = slice(best * width, (best + 1) * width)
        factor_rows = inverse_roots[:, best] @ grams[:, pivot_rows]
        factor_rhs = inverse_roots[:, best] @ rhs[:, pivot_rows]
        for axis in range(width):
            column = factor_rows[:, axis, :, None].conj()
            grams -= column * factor_rows[:, None, axis]
            rhs -= column * factor_rhs[:, None, axis]
    return np.array(selected, np.intp)


def _select_scalar_pivots(gram: Array, rhs: Array, min_pivots: Array, max_count: int, min_gain: float) -> Array:
    """Run `select_greedy_pivots` for one problem with one column for each candidate, by rank-one BLAS updates."""
    augmented = np.ascontiguousarray(np.hstack([gram, rhs]))
    ger = get_routine("ger", augmented)
    pivots = augmented.diagonal().real
    real_rhs = augmented[:, len(gram) :].view(float)
    min_pivots = min_pivots.copy()
    selected = list[int]()
    for _ in range(max_count):
        gains = np.einsum("ij,ij->i", real_rhs, real_rhs) / np.where(pivots > min_pivots, pivots, np.inf)
        best = int(gains.argmax())
        if not gains[best] > (min_gain if selected else 0):
            break
        selected.append(best)
        min_pivots[best] = np.inf
        ger(-1 / pivots[best], augmented[best].copy(), augmented[:, best].copy(), a=augmented.T, overwrite_a=True)
    return np.array(selected, np.intp)


def compute_inverse_roots(blocks: Array, min_eigenvalues: Array) -> Array:
    """Return H with H* H the pseudoinverse of each semidefinite (w, w) block, truncated at `min_eigenvalues`."""
    if blocks.shape[-1] == 1:
        values = blocks[..., 0].real
        vectors = np.ones(blocks.shape)
    else:
        values, vectors = np.linalg.eigh(blocks)
    scale = np.where(values > min_eigenvalues[..., None], values, np.inf) ** -0.5
    return scale[..., None] * vectors.conj().swapaxes(-1, -2)


def compute_gains(inverse_roots: Array, rhs: Array) -> Array:
    """Return the reduction of the sum of squares that each candidate would give on its own."""
    rhs = rhs.reshape(*inverse_roots.shape[:3], -1)
    whitened = inverse_roots * rhs if inverse_roots.shape[-1] == 1 else inverse_roots @ rhs
    return np.einsum("pcak,pcak->c", whitened, whitened.conj()).real
