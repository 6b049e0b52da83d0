"""The search for the `reg` with the best validation error, shared by all solvers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .._progress import track_progress
from ..records import Array, IllConditionedError, Validation
from .splits import SplitPlan

MAX_DECADES = 14
"""More decades than this below the scale of the kernel, `reg` is smaller than the rounding error of a Gram matrix."""
MAX_EXPONENT = 6
"""This number of decades above the scale of the kernel, a ridge fit is almost zero."""

BATCH_REFINEMENT_OFFSETS = np.array([3, 2, 1, -1, -2, -3]) / 4
BISECTION_STEPS = (0.5, 0.25)
EXTENSION_STEP = 2
"""The exponent steps by which a grid of whole decades is refined around its best value, or extended upward."""

MIN_RETRY_FACTOR = 3
"""After an ill-conditioned fit, the next `reg` to try is larger by more than this factor."""


@dataclass(frozen=True, eq=False)
class SearchGrid:
    """The candidates reg = `scale` * 10**`exponents`, in descending order.

    With `refine`, the exponents are integers, and the search adds quarter decades around the best candidate.
    """

    scale: float
    exponents: Array
    refine: bool = False

    @classmethod
    def build_descending(cls, max_reg: float, steps_per_decade: int) -> SearchGrid:
        """Build an evenly spaced grid from `max_reg` down to the limit of double precision."""
        return cls(max_reg, -np.arange(MAX_DECADES * steps_per_decade + 1) / steps_per_decade)

    @property
    def regs(self) -> Array:
        return self.compute_regs(self.exponents)

    def compute_regs(self, exponents: Array) -> Array:
        """Return the values of `reg` at `exponents`."""
        return self.scale * 10.0**exponents


class ValidationScorer(Protocol):
    """The validation error of one model on one data set, as a function of `reg`."""

    @property
    def grid(self) -> SearchGrid:
        """The candidates to evaluate."""

    @property
    def is_batched(self) -> bool:
        """Whether many values of `reg` cost about as much as one. Otherwise each call receives one value."""

    def compute_errors(self, regs: Array) -> Array:
        """Return the weighted mean validation error for each of `regs`, or infinity where no fit exists.

        A sequential scorer returns an empty array to end the descent before this value.
        """

    def should_stop(self, errors: Array) -> bool:
        """Test whether a sequential descent with these `errors` so far has passed its minimum."""


def select_regularization(
    scorer: ValidationScorer, plan: SplitPlan, method: str | None = None
) -> tuple[float, Validation]:
    """Return the best `reg` under `plan`, and the record of the search. `method` defaults to `plan.method`."""
    search = _search_grid_in_batches if scorer.is_batched else _search_grid_sequentially
    exponents, errors = search(scorer, plan)
    regs = scorer.grid.compute_regs(exponents)
    return float(regs[plan.select_best_index(errors)]), Validation(method or plan.method, regs, errors)


def solve_at_best_reg[Solution](
    solve: Callable[[float], Solution], regs: Array, errors: Array, plan: SplitPlan
) -> Solution:
    """Return `solve(reg)` for the best of the descending `regs` at which it raises no `IllConditionedError`."""
    candidate_count = len(regs)
    while True:
        reg = float(regs[plan.select_best_index(errors[:candidate_count])])
        try:
            return solve(reg)
        except IllConditionedError:
            candidate_count = int(np.count_nonzero(regs > MIN_RETRY_FACTOR * reg))
            if not candidate_count:
                raise


def _search_grid_in_batches(scorer: ValidationScorer, plan: SplitPlan) -> tuple[Array, Array]:
    """Evaluate the whole grid in one call, and its refinement in a second. Return the exponents and their errors."""
    grid = scorer.grid
    errors = scorer.compute_errors(grid.regs)
    if not grid.refine:
        return grid.exponents, errors
    fine_exponents = grid.exponents[plan.select_best_index(errors)] + BATCH_REFINEMENT_OFFSETS
    inside_mask = (grid.exponents[-1] < fine_exponents) & (fine_exponents < grid.exponents[0])
    fine_exponents = fine_exponents[inside_mask]
    fine_errors = scorer.compute_errors(grid.compute_regs(fine_exponents))
    return _sort_descending(np.r_[grid.exponents, fine_exponents], np.r_[errors, fine_errors])


def _search_grid_sequentially(scorer: ValidationScorer, plan: SplitPlan) -> tuple[Array, Array]:
    """Descend the grid until the scorer stops, then refine the best value. Return the exponents and their errors."""
    grid = scorer.grid
    exponents: list[float] = []
    errors: list[float] = []

    def evaluate_exponent(exponent: float) -> bool:
        regs = grid.compute_regs(np.array([exponent]))
        result = scorer.compute_errors(regs)
        if len(result):
            exponents.append(exponent)
            errors.append(float(result[0]))
            progress_bar.advance(reg=float(regs[0]))
        return bool(len(result))

    def find_best_exponent() -> float:
        sorted_exponents, sorted_errors = _sort_descending(np.array(exponents), np.array(errors))
        return float(sorted_exponents[plan.select_best_index(sorted_errors)])

    with track_progress("Choosing reg") as progress_bar:
        for exponent in grid.exponents.tolist():
            if not evaluate_exponent(exponent) or scorer.should_stop(np.array(errors)):
                break
        if grid.refine:
            while find_best_exponent() == max(exponents) < MAX_EXPONENT:
                if not evaluate_exponent(max(exponents) + EXTENSION_STEP):
                    break
            for step in BISECTION_STEPS:
                best_exponent = find_best_exponent()
                for exponent in best_exponent + step, best_exponent - step:
                    if min(exponents) < exponent < max(exponents):
                        evaluate_exponent(exponent)
    return _sort_descending(np.array(exponents), np.array(errors))


def _sort_descending(exponents: Array, errors: Array) -> tuple[Array, Array]:
    order = np.argsort(-exponents)
    return exponents[order], errors[order]
