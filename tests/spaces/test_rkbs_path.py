"""Regularization paths and `reg_max`, against dense certificates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.sparse_cases import KERNELS, check_report, make_data

import rkspaces as rk

space = rk.RKBS(KERNELS["scalar"])


@pytest.mark.parametrize("kernel", ["scalar", "full", "sum"])
def test_reg_max_is_threshold_of_first_center(kernel):
    X, Y, weights = make_data(30, "entries")
    space = rk.RKBS(KERNELS[kernel])
    options = {"weights": weights, "intercept": True}
    reg_max = space.reg_max(X, Y, **options)
    assert [len(space.fit(X, Y, reg_max * r, tol=1e-12, **options).centers) for r in (1, 0.999)] == [0, 1]


@pytest.mark.parametrize(
    ("kernel", "weighting"), [("scalar", "none"), ("diagonal", "entries"), ("complex matrix", "rows")]
)
def test_path_certifies_each_fit_in_few_rounds(kernel, weighting):
    X, Y, weights = make_data(60, weighting)
    space = rk.RKBS(KERNELS[kernel])
    path = space.path(X, Y, weights=weights, intercept=True)
    assert_allclose(path.regs, space.reg_max(X, Y, weights=weights, intercept=True) * np.geomspace(1, 1e-3, 50))
    assert sum(f.report.iterations for f in path) <= 70
    for f in path[1::6]:
        check_report(f, X, Y, weights)


def test_path_accepts_regs_in_any_order_and_spacing():
    X, Y, _ = make_data()
    path = space.path(X, Y, [1e-3, 1e3, 1e-2, 1e-2, 1e-2, 9e-3, 8e-3, 1e-6, 2e3])
    assert list(path.regs) == sorted(path.regs, reverse=True)
    for f in path:
        check_report(f, X, Y, None)
    with pytest.raises(ValueError, match=r"regs has 0\.0 in row 1"):
        space.path(X, Y, [1, 0])
