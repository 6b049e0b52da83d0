"""The working-set solver on degenerate and ill-conditioned problems."""

import _thread
import gc
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces._core.lasso import newton
from rkspaces.designs.diversity import label_near_duplicates, select_distant_points

N = 240
rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (N, 2))
CLEAN = np.sin(X @ rng.normal(size=(2, 4)) * 2)
NOISE = 0.1 * rng.normal(size=(N, 4))
REPEATED_X = np.tile(X[: N // 2], (2, 1))
REPEATED_Y = np.tile(CLEAN[: N // 2], (2, 1)) + NOISE
GAUSSIAN = rk.Gaussian(0.4)
CASES = {
    "wide kernel": (rk.Gaussian(30), X, CLEAN + NOISE),
    "narrow kernel": (rk.Gaussian(0.01), X, CLEAN + NOISE),
    "duplicates": (GAUSSIAN, REPEATED_X, REPEATED_Y),
    "near duplicates": (rk.Matern(1.5, 0.4), REPEATED_X + 1e-8 * rng.normal(size=X.shape), REPEATED_Y),
    "one output": (GAUSSIAN, X, (CLEAN + NOISE)[:, :1]),
    "rank one": (GAUSSIAN, X, (CLEAN + NOISE)[:, :1] * [1, 2, -1, 3]),
    "unequal scales": (GAUSSIAN, X, (CLEAN + NOISE) * [1e9, 1, 1, 1]),
    "no noise": (GAUSSIAN, X, CLEAN),
    "rough kernel": (rk.Exponential(1.0), X, 30 * (CLEAN + NOISE)),
    "finite rank": (rk.Polynomial(3), X, CLEAN + NOISE),
}


def compute_gap_and_objective(D, Y, reg, fit):
    """Return the duality gap and the objective of `fit`, in extended precision where that is available."""
    D, Y, C, U = (np.asarray(a, np.longdouble) for a in (D, Y, fit.coef, fit.dual))
    primal = ((Y - D @ C) ** 2).sum() / 2 + len(Y) * reg * np.sqrt((C**2).sum(axis=1)).sum()
    U = U * min(1, len(Y) * reg / np.sqrt(((D.T @ U) ** 2).sum(axis=1)).max())
    return float(1 - (U * (Y - U / 2)).sum() / primal), float(primal) / len(Y)


@pytest.mark.parametrize("ratio", [0.9, 1e-2, 1e-4, 1e-6, 1e-8])
@pytest.mark.parametrize("case", CASES)
def test_fit_reaches_and_certifies_gap(case, ratio):
    kernel, X, Y = CASES[case]
    space = rk.RKBS(kernel)
    reg = ratio * space.reg_max(X, Y)
    f = space.fit(X, Y, reg)
    fit = rk.group_lasso(kernel(X), Y, reg)
    gap, objective = compute_gap_and_objective(kernel(X), Y, reg, fit)
    assert f.report.converged
    assert gap <= 1.1e-6
    assert f.report.iterations <= 20
    assert_allclose(((f(X) - Y) ** 2).sum() / (2 * N) + reg * f.norm(), objective, rtol=2e-6)


@pytest.mark.parametrize("ratio", [1e-10, 1e-15, 1e-100])
@pytest.mark.parametrize("case", CASES)
def test_fit_converges_or_warns_for_tiny_reg(case, ratio):
    kernel, X, Y = CASES[case]
    X = X[::3]
    Y = Y[::3]
    space = rk.RKBS(kernel)
    reg_max = space.reg_max(X, Y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f = space.fit(X, Y, ratio * reg_max)
    assert [w.category for w in caught] == ([] if f.report.converged else [rk.ConvergenceWarning])
    assert f.report.iterations <= 40
    assert ((f(X) - Y) ** 2).sum() <= 1.01 * ((space.fit(X, Y, 1e-6 * reg_max)(X) - Y) ** 2).sum()


@pytest.mark.parametrize("solver", ["auto", "newton"])
def test_fit_handles_nearly_constant_columns_with_intercept(solver):
    D = GAUSSIAN(X, X[:60])
    Y = CLEAN + NOISE
    shifted = rk.group_lasso(1 + 1e-9 * D, Y, 1e-12, solver=solver, tol=1e-3, intercept=True)
    assert_allclose(shifted.report.objective, rk.group_lasso(D, Y, 1e-3, intercept=True).report.objective, rtol=1e-3)


def test_fit_selects_one_center_among_duplicates():
    space = rk.RKBS(GAUSSIAN)
    for reg in 1e-2, 1e-4, 1e-6:
        centers = space.fit(REPEATED_X, REPEATED_Y, reg).centers
        assert len(np.unique(centers, axis=0)) == len(centers)


def test_label_near_duplicates_is_robust_to_outlier():
    assert label_near_duplicates(np.vstack([X, [1e12, 1e12]]), 1e9) is None
    assert list(label_near_duplicates(np.vstack([X, X[7] + 1e-13]), 1.0)[[7, -1]]) == [7, 7]


def test_select_distant_points_covers_every_cluster():
    points = np.repeat(np.arange(5.0), 20)[:, None] + 1e-3 * np.random.default_rng(1).random((100, 1)) + 1.7e9
    assert list(select_distant_points(points, np.arange(100), 5)) == [0, 20, 40, 60, 80]
    assert list(select_distant_points(np.zeros((100, 1)), np.arange(100), 5)) == [0]


@pytest.mark.parametrize("solver", ["auto", "cd", "newton"])
def test_fit_is_zero_for_zero_targets_or_zero_kernel(solver):
    for kernel, Y in (GAUSSIAN, np.zeros((N, 2))), (0 * GAUSSIAN, CLEAN):
        f = rk.RKBS(kernel).fit(X, Y, 1e-3, solver=solver)
        assert (len(f.centers), f.report.gap, f.report.converged) == (0, 0, True)
        assert not f(X).any()


@pytest.mark.parametrize("solver", ["cd", "newton"])
def test_compiled_solver_is_interruptible(solver, monkeypatch):
    """The signal is sent once the solver has released the GIL, from a start far from the solution."""
    X = np.random.default_rng(1).uniform(-1, 1, (900, 3))
    entered = threading.Event()
    results = []
    module, name = ("descent", "CoordinateDescent") if solver == "cd" else ("row_scale", "optimize_scales")
    original = getattr(getattr(rk.solvers.lasso, module), name)

    def call_and_record(call, *arguments):
        entered.set()
        results.append(call(*arguments))

    class RecordingDescent:
        def __init__(self, *arguments):
            self.solver = original(*arguments)

        def run_epochs(self, _tolerance, _max_epochs, early_stopping):
            call_and_record(self.solver.run_epochs, 0, 10**5, early_stopping)

    def optimize_and_record(*arguments):
        call_and_record(newton.optimize_scales, *arguments[:3], 0)

    replacement = RecordingDescent if solver == "cd" else optimize_and_record
    monkeypatch.setattr(f"rkspaces.solvers.lasso.{module}.{name}", replacement)
    sender = threading.Thread(target=lambda: entered.wait(60) and _thread.interrupt_main())
    sender.start()
    with pytest.raises(KeyboardInterrupt):
        rk.group_lasso(rk.Exponential()(X), np.sin(3 * X), 1e-5, solver=solver, warm_start=np.ones((900, 3)))
    sender.join()
    assert not results


@pytest.mark.parametrize("reg", [1e-3, None])
def test_fit_frees_gram_matrix_without_garbage_collection(reg):
    space = rk.RKBS(GAUSSIAN)
    space.fit(X[:20], CLEAN[:20] + NOISE[:20], reg)
    gc.disable()
    tracemalloc.start()
    try:
        space.fit(X, CLEAN + NOISE, reg)
        assert tracemalloc.get_traced_memory()[0] < 8 * N**2 / 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_working_set_raises_above_memory_limit():
    X = np.random.default_rng(1).uniform(-1, 1, (3000, 2))
    with rk.limits(memory=4e6), pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.*raise reg"):
        rk.RKBS(rk.Gaussian(0.001)).fit(X, np.sin(X), 1e-9)
