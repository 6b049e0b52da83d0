"""Split plans, and the arguments that splitters receive."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.selection.splits import SPATIAL_BLOCKS, SplitPlan, plan_replicate_splits, plan_splits

SPACE = rk.RKHS(rk.Matern(2.5, 5.0))


class YearSplitter:
    def split(self, X, y, groups):
        self.arguments = X, y, groups
        yield np.flatnonzero(X["year"] < 2020), np.flatnonzero(X["year"] >= 2020)


@pytest.mark.parametrize("centers", [None, 10])
@pytest.mark.parametrize("has_groups", [False, True])
def test_splitter_receives_original_arguments(centers, has_groups):
    X = pd.DataFrame({"year": np.arange(2000, 2040)})
    y = np.sin(X.year / 3).where(X.year % 7 > 0)
    groups = X.year.astype(str) if has_groups else None
    splitter = YearSplitter()
    f = SPACE.fit(X, y, cv=splitter, groups=groups, centers=centers)
    assert all(actual is expected for actual, expected in zip(splitter.arguments, (X, y, groups)))
    expected = SPACE.fit(X, y, cv=[(np.arange(20), np.arange(20, 40))], centers=centers)
    assert_allclose(f.report.validation.errors, expected.report.validation.errors)


def test_build_splits_partitions_rows_by_group():
    groups = np.random.default_rng(0).integers(0, 12, 100)
    splits = plan_splits(build_problem(np.arange(100), np.zeros(100)), 4, groups).build_splits()
    assert len(splits) == 4
    assert_array_equal(np.sort(np.concatenate([test for _, test in splits])), np.arange(100))
    assert not any(set(groups[train]) & set(groups[test]) for train, test in splits)


def test_replicate_splits_hold_out_every_input_in_every_fold():
    inputs = np.arange(60) % 3
    problem = build_problem(inputs, np.random.default_rng(0).normal(size=60))
    for _, test in plan_replicate_splits(problem, inputs, None).build_splits():
        assert_array_equal(np.bincount(inputs[test]), [4, 4, 4])
    assert plan_replicate_splits(problem, np.arange(60), None) is None


def test_select_best_prefers_larger_reg_on_spatial_blocks():
    errors = np.array([10, 2, 1.05, 1, np.nan])
    assert SplitPlan(10).select_best_index(errors) == 3
    assert SplitPlan(10, unit=SPATIAL_BLOCKS).select_best_index(errors) == 2


def test_restricted_fit_applies_spatial_block_rule():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 1, 700)
    X = np.column_stack([np.sin(19 * t), np.sin(27 * t + 1)])
    f = rk.RKHS(rk.Gaussian(0.4)).fit(X, np.sin(3 * X[:, 0]) + 0.3 * rng.normal(size=700), centers=60)
    validation = f.report.validation
    assert validation.method == "cross-validation by spatial blocks"
    assert f.reg == validation.regs[validation.errors <= 1.1 * validation.errors.min()].max()
    assert f.reg > validation.regs[validation.errors.argmin()]
