"""Scores from a fast product with an error bound, of which those that could be the largest are evaluated directly.

The largest score, and with it `reg_max` and the duality gap, is then the same as with the direct product.
"""

from typing import NamedTuple

import numpy as np

from ..data.duplicates import find_unique_rows
from ..records import Array
from .matrix_free import MatrixFreeDesign


class ScoreEstimates(NamedTuple):
    """Estimated `scores`, and bounds on their absolute errors, which may be infinite."""

    scores: Array
    error_bounds: Array | float


def find_uncertain_scores(
    design: MatrixFreeDesign, candidates: Array, estimates: ScoreEstimates, dual: Array, q: float
) -> Array:
    """Mark the `candidates` whose score could reach the directly evaluated score of the one with the best estimate."""
    best_index = np.argmax(estimates.scores, keepdims=True)
    best_score = design.compute_direct_scores(candidates[best_index], dual, q)
    uncertain_mask = estimates.scores + estimates.error_bounds > best_score
    uncertain_mask[best_index] = True
    return uncertain_mask


def replace_uncertain_scores(
    design: MatrixFreeDesign, candidates: Array, estimates: ScoreEstimates, uncertain_mask: Array, dual: Array, q: float
) -> Array:
    """Return the scores of `candidates`, evaluated directly on `uncertain_mask`, once for each distinct point."""
    uncertain_candidates = candidates[uncertain_mask]
    first_rows, inverse = find_unique_rows(design.centers[uncertain_candidates])
    scores = estimates.scores.copy()
    scores[uncertain_mask] = design.compute_direct_scores(uncertain_candidates[first_rows], dual, q)[inverse]
    return scores
