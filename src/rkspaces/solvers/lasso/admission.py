"""The input of the next working-set round: its new candidates, its initial coefficients and its tolerance."""

import math
from dataclasses import dataclass

import numpy as np

from ...designs.base import Design
from ...linalg.arrays import compute_row_norms
from ...records import Array

VIOLATION_MARGIN = 0.01
"""A candidate is a violator if its score exceeds the threshold by more than this multiple of `tol`, relatively."""

DUPLICATE_MARGIN = 0.1
"""A near-duplicate of an active candidate enters only if its score is higher by this multiple of `tol`, relatively."""

FINAL_TOLERANCE_RATIO = 0.1
NEWTON_FINAL_TOLERANCE_RATIO = 0.2
"""The tolerance of a round that may be the last, as a multiple of `tol`: in general, and for row-scale Newton."""

GAP_TOLERANCE_RATIO = 0.03
VIOLATION_TOLERANCE_RATIO = 0.1
"""An intermediate round is solved to these multiples of the current gap and of the largest relative violation."""

SMALL_TOLERANCE = 1e-3
"""From an intermediate tolerance below this, reaching the final one takes only about one more Newton step."""

NEAR_VIOLATOR_RATIO = 0.8
"""A candidate that is not a violator is admitted only if its score is above this fraction of the threshold."""

NEAR_VIOLATOR_GROWTH = 1.5
"""The violators and the near-violators may together number this multiple of the violators."""

EXTRAPOLATED_BATCH_FACTOR = 2
EXTRAPOLATED_MAX_GROWTH = 40
"""After an extrapolation the batch is larger by this factor, but at most the support size plus the second number."""

SMALL_WORKING_SET = 64
"""Up to this many candidates, another round costs more than all the Newton steps that it could save."""

LARGE_WORKING_SET_BATCHES = 4
"""From a support of this many batches, Newton steps cost much more than a pass over the data."""

MAX_STEP_RATIO = 2.5
MAX_LOG_STEP = 1.0
"""The path is extrapolated by at most this multiple of its previous step in log(threshold), and this absolute step."""


@dataclass(frozen=True)
class PathState:
    """The `coef` on `support` and the `scores` of all candidates, for the problem at `threshold`."""

    support: Array
    coef: Array
    scores: Array
    threshold: float
    is_extrapolated: bool = False

    def compute_inactive_scores(self, duplicate_labels: Array | None, tol: float) -> Array:
        """Return the scores, with zeros on `support` and on all but the best candidate of each set of duplicates."""
        scores = self.scores.copy()
        if duplicate_labels is not None:
            scores[self.support] += DUPLICATE_MARGIN * tol * self.threshold
            order = np.lexsort((-scores, duplicate_labels))
            repeated_mask = np.diff(duplicate_labels[order]) == 0
            scores[order[1:][repeated_mask]] = 0
        scores[self.support] = 0
        return scores


def select_violators(design: Design, state: PathState, gap: float, tol: float) -> tuple[Array, float]:
    """Return the new candidates and the tolerance, for an inner solver whose cost grows with each candidate."""
    scores = state.compute_inactive_scores(design.duplicate_labels, tol)
    candidates = design.select_candidates(state.support, scores, state.threshold * (1 + VIOLATION_MARGIN * tol))
    final_tolerance = FINAL_TOLERANCE_RATIO * tol
    if not len(candidates):
        return candidates, final_tolerance
    return candidates, max(final_tolerance, GAP_TOLERANCE_RATIO * min(gap, 1))


def select_near_violators(
    design: Design, state: PathState, gap: float, tol: float, batch_size: int
) -> tuple[Array, float]:
    """Return the new candidates and the tolerance for row-scale Newton, in which inactive candidates cost little.

    Once all violators fit in one batch, the near-violators are added too, which saves passes over the data. The
    round may then be the last, and gets the final tolerance unless its Newton steps cost much more than a pass.
    """
    scores = state.compute_inactive_scores(design.duplicate_labels, tol)
    violators = np.flatnonzero(scores > state.threshold * (1 + VIOLATION_MARGIN * tol))
    final_tolerance = NEWTON_FINAL_TOLERANCE_RATIO * tol
    if not len(violators) and not state.is_extrapolated:
        return violators, final_tolerance

    support_size = len(state.support)
    tolerance = VIOLATION_TOLERANCE_RATIO * (scores.max() / state.threshold - 1)
    capacity = batch_size * (EXTRAPOLATED_BATCH_FACTOR if state.is_extrapolated else 1)
    max_violator_count = max(batch_size, support_size // 2)
    if len(violators) > max(max_violator_count, capacity):
        violators = violators[np.argsort(-scores[violators])]
        return design.select_from_violators(violators, max_violator_count), max(tolerance, final_tolerance)

    if state.is_extrapolated:
        capacity = min(capacity, support_size + EXTRAPOLATED_MAX_GROWTH)
    max_count = min(max(capacity, int(NEAR_VIOLATOR_GROWTH * len(violators))), design.candidate_count)
    candidates = np.argpartition(-scores, max_count - 1)[:max_count]
    is_dense = 2 * len(violators) > design.candidate_count
    min_score = 0 if is_dense else NEAR_VIOLATOR_RATIO * state.threshold
    candidates = candidates[scores[candidates] > min_score]

    may_be_last = (
        state.is_extrapolated
        or 2 * len(violators) <= capacity
        or support_size + max_count >= design.candidate_count
        or support_size + len(candidates) <= SMALL_WORKING_SET
    )
    has_low_step_cost = support_size < LARGE_WORKING_SET_BATCHES * max(capacity, batch_size)
    if may_be_last and (has_low_step_cost or tolerance < SMALL_TOLERANCE):
        return candidates, final_tolerance
    return candidates, max(min(tolerance, GAP_TOLERANCE_RATIO * gap), final_tolerance)


def extrapolate_state(previous: PathState, last: PathState, threshold: float) -> PathState:
    """Extrapolate two solutions linearly to `threshold`. Return the values of `last` if that would be unreliable."""
    step = math.log(threshold / last.threshold)
    previous_step = math.log(last.threshold / previous.threshold)
    if not (0 < step * previous_step <= MAX_STEP_RATIO * previous_step**2 and abs(step) < MAX_LOG_STEP):
        return PathState(last.support, last.coef, last.scores, threshold)

    score_changes = (last.scores - previous.scores) * (threshold - last.threshold)
    scores = last.scores + score_changes / (last.threshold - previous.threshold)
    previous_norms = np.zeros(len(scores))
    previous_norms[previous.support] = compute_row_norms(previous.coef, 2)
    relative_changes = 1 - previous_norms[last.support] / compute_row_norms(last.coef, 2)
    growth = np.maximum(1 + relative_changes * step / previous_step, 0)
    return PathState(last.support, last.coef * growth[:, None], np.maximum(scores, 0), threshold, is_extrapolated=True)
