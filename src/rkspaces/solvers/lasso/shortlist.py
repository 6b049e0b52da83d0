"""Shortlists: the candidates with the highest scores, on which several rounds cost less than one round on all."""

import numpy as np

from ...records import Array
from .admission import PathState

SHORTLIST_FRACTION = 0.25
"""Scoring a shortlist costs this fraction of scoring the candidates from which it is selected."""

MIN_SHORTLIST_SIZE = 500
MIN_CANDIDATES_PER_CENTER = 2
"""On a shorter list, in all or for each center, the inner solver costs much more than the scores."""

INCOMPLETE_GAP_RATIO = 0.1
"""A shortlist that omits violators is solved only to this fraction of the current gap."""


def select_shortlist(state: PathState, scoring_cost: float) -> Array | None:
    """Return the support and the candidates with the highest scores, or None if scoring all of them is cheap.

    `scoring_cost` is that of the current candidates, in units of one directly scored candidate.
    """
    size = int(SHORTLIST_FRACTION * scoring_cost)
    if size < max(MIN_SHORTLIST_SIZE, MIN_CANDIDATES_PER_CENTER * len(state.support)):
        return None
    return np.union1d(state.support, np.argpartition(-state.scores, size)[:size])


def select_shortlist_tol(state: PathState, shortlist: Array, gap: float, tol: float) -> float:
    """Return the gap to which the problem on `shortlist` is solved: `tol`, unless it omits a violator."""
    max_omitted_score = np.delete(state.scores, shortlist).max(initial=0)
    return tol if max_omitted_score <= state.threshold else max(tol, INCOMPLETE_GAP_RATIO * gap)
