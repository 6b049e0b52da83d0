"""The batched and the sequential search over `reg`, on error curves with a known minimum."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rkspaces import IllConditionedError
from rkspaces.selection.search import SearchGrid, select_regularization, solve_at_best_reg
from rkspaces.selection.splits import SplitPlan

PLAN = SplitPlan(10)


@dataclass
class ParabolaScorer:
    grid: SearchGrid
    is_batched: bool
    best_exponent: float
    min_reg: float = 0.0

    def compute_errors(self, regs):
        regs = regs[regs >= self.min_reg]
        return 1 + (np.log10(regs) - self.best_exponent) ** 2

    def should_stop(self, errors):
        return len(errors) > 1 and errors[-1] > errors[-2]


@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize("best_exponent", [-0.75, -3.0, -7.25])
def test_select_regularization_refines_minimum_to_quarter_decade(is_batched, best_exponent):
    scorer = ParabolaScorer(SearchGrid(1.0, np.arange(0, -15, -1), refine=True), is_batched, best_exponent)
    reg, validation = select_regularization(scorer, PLAN)
    assert_allclose(reg, 10**best_exponent)
    assert (np.diff(validation.regs) < 0).all()
    assert_allclose(validation.errors, scorer.compute_errors(validation.regs))


def test_sequential_search_extends_grid_upward():
    scorer = ParabolaScorer(SearchGrid(1.0, np.arange(0, -15, -1), refine=True), False, 2.5)
    assert_allclose(select_regularization(scorer, PLAN)[0], 10**2.5)


def test_sequential_search_ends_before_value_without_error():
    scorer = ParabolaScorer(SearchGrid.build_descending(1.0, 2), False, -9.0, min_reg=0.005)
    assert_allclose(select_regularization(scorer, PLAN)[1].regs, np.logspace(0, -2, 5))


def test_solve_at_best_reg_retries_with_larger_reg():
    def solve_above_threshold(reg):
        if reg < 0.05:
            raise IllConditionedError("singular")
        return reg

    regs = np.array([1, 0.1, 0.01, 0.001])
    assert solve_at_best_reg(solve_above_threshold, regs, regs, PLAN) == 0.1
    with pytest.raises(IllConditionedError, match="singular"):
        solve_at_best_reg(solve_above_threshold, regs[2:], regs[2:], PLAN)
