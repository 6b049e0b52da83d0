"""Every p, kernel and loss against cvxpy, and ill-conditioned problems for semismooth Newton."""

import _thread
import itertools
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.convex_cases import (
    FULL_MATRIX,
    KERNELS,
    LOSSES,
    MATERN,
    NORMS,
    CvxpyModel,
    assert_optimal,
    compute_conjugate,
    generate_data,
)

import rkspaces as rk
from rkspaces._core.lasso import semismooth


def select_pairwise_cases(*factors):
    """Select cases of the Cartesian product that cover every pair of values of any two factors."""

    def list_pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    rng = np.random.default_rng(0)
    selected = []
    cases = list(itertools.product(*factors))
    cases = [(cases[i], list_pairs(cases[i])) for i in rng.permutation(len(cases))]
    missing = set().union(*(case_pairs for _, case_pairs in cases))
    while missing:
        case, case_pairs = max(cases, key=lambda entry: len(entry[1] & missing))
        selected.append(case)
        missing -= case_pairs
    return selected


PAIRWISE_CASES = select_pairwise_cases(
    NORMS, KERNELS, LOSSES, ["none", "rows", "missing", "entries"], [False, True], [False, True]
)


@pytest.mark.parametrize(("p", "kind", "loss", "weighting", "is_complex", "intercept"), PAIRWISE_CASES)
def test_objective_matches_cvxpy(p, kind, loss, weighting, is_complex, intercept):
    X, Y, weights = generate_data(kind, weighting, is_complex)
    space = rk.RKBS(KERNELS[kind], p)
    options = {"weights": weights, "intercept": intercept, "loss": LOSSES[loss]}
    reg = space.reg_max(X, Y, **options) / 30
    f = space.fit(X, Y, reg, **options)
    reference = CvxpyModel(KERNELS[kind], X, Y, weights, intercept)
    assert_optimal(f, reference, reference.build_loss(LOSSES[loss], p) + reg * reference.build_norm(p))


@pytest.mark.parametrize("loss", ["squared", rk.Huber(0.1), rk.NormLoss(1)], ids=str)
@pytest.mark.parametrize("p", [1, 1.01, 1.5, 2, 7.3, 200, np.inf])
def test_separable_and_general_solvers_reach_same_objective(p, loss):
    X, Y, weights = generate_data(weighting="entries", n=60)
    space = rk.RKBS(KERNELS["diagonal"], p)
    options = {"weights": weights, "intercept": True, "loss": loss}
    reg = space.reg_max(X, Y, **options) / 300
    first, second = (space.fit(X, Y, reg, solver=name, **options).report for name in ("semismooth", "general"))
    assert (first.solver, second.solver) == ("semismooth", "general")
    assert max(first.gap, second.gap) <= 1e-6
    assert_allclose(first.objective, second.objective, rtol=1e-6)


@pytest.mark.parametrize(("p", "q"), [(2, 2), (1, 1.5), (np.inf, 3)])
def test_smooth_norm_loss_avoids_coupled_matrix(p, q):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, 12)
    Y = rng.normal(size=(12, 6))
    kernel = MATERN * np.diag([1, 2, -1, 1, 3, 0.5])
    Y[::5, 1] = np.nan
    f = rk.RKBS(kernel, p).fit(X, Y, 0.03, intercept=True, loss=rk.NormLoss(q))
    reference = CvxpyModel(kernel, X, Y, intercept=True)
    assert_optimal(f, reference, reference.build_loss(rk.NormLoss(q), p) + 0.03 * reference.build_norm(p))
    with rk.limits(memory=4e6):
        assert (
            rk.RKBS(MATERN, p).fit(np.arange(30), rng.normal(size=(30, 30)), 0.02, loss=rk.NormLoss(q)).report.converged
        )


@pytest.mark.parametrize(
    ("solver", "kind", "options", "is_complex"),
    [
        ("newton", "scalar", {}, False),
        ("cd", "scalar", {"loss": "norm"}, False),
        ("semismooth", "full", {}, False),
        ("semismooth", "sum", {}, False),
        ("semismooth", "scalar", {}, True),
        ("semismooth", "scalar", {"loss": "norm"}, False),
    ],
)
def test_solver_rejects_unsupported_problem(solver, kind, options, is_complex):
    X, Y, _ = generate_data(is_complex=is_complex)
    with pytest.raises(ValueError, match=f'solver="{solver}" needs'):
        rk.RKBS(KERNELS[kind], 3).fit(X, Y, 1e-3, solver=solver, **options)


@pytest.mark.parametrize("p", [1, 3, np.inf])
@pytest.mark.parametrize("loss", ["squared", "norm"])
def test_group_lasso_returns_feasible_dual_point(p, loss):
    rng = np.random.default_rng(0)
    D = (rng.normal(size=(30, 80)) + 1j * rng.normal(size=(30, 80))) * np.geomspace(0.01, 100, 80)
    D[:, 5] = 0
    Y = rng.normal(size=(30, 2))
    fit = rk.group_lasso(D, Y, 0.5, p, loss=loss)
    assert np.linalg.norm(D.conj().T @ fit.dual, compute_conjugate(p), axis=1).max() <= 30 * 0.5 * (1 + 1e-12)
    residual = Y - D @ fit.coef
    bound = np.vdot(fit.dual, Y).real
    if loss == "norm":
        value = np.linalg.norm(residual, compute_conjugate(p), axis=1).sum()
        bound /= max(1, np.linalg.norm(fit.dual, p, axis=1).max())
    else:
        value = (abs(residual) ** 2).sum() / 2
        bound = bound - (abs(fit.dual) ** 2).sum() / 2
    assert_allclose(bound, value + 30 * 0.5 * np.linalg.norm(fit.coef, p, axis=1).sum(), rtol=1e-6)


def build_hard_case(name, n=300):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 2))
    clean = np.sin(X @ rng.normal(size=(2, 4)) * 2)
    Y = clean + 0.1 * rng.normal(size=clean.shape)
    smooth = rk.Gaussian(0.5)
    repeated_X = np.tile(X[:50], (2, 1))
    kernel, X, Y = {
        "wide": (rk.Gaussian(30), X, Y),
        "narrow": (rk.Gaussian(0.01), X[:100], Y[:100]),
        "duplicates": (MATERN, repeated_X, Y[:100]),
        "near duplicates": (MATERN, repeated_X + 1e-8 * rng.normal(size=repeated_X.shape), Y[:100]),
        "one output": (smooth, X, Y[:, :1]),
        "rank one": (smooth, X, Y[:, :1] * [1, 2, -1, 1]),
        "unequal scales": (smooth, X, Y * [1, 1e-3, 1e-6, 1e-9]),
        "noise-free": (smooth, X, clean),
    }[name]
    return kernel, X, Y - Y.mean(axis=0)


HARD_CASES = [
    "wide",
    "narrow",
    "duplicates",
    "near duplicates",
    "one output",
    "rank one",
    "unequal scales",
    "noise-free",
]


@pytest.mark.parametrize(
    ("name", "p", "ratio"),
    [
        *itertools.product(HARD_CASES, [1, 1.5, np.inf], [1e-6]),
        *itertools.product(["wide", "one output", "noise-free"], [1, np.inf], [1e-8]),
    ],
)
def test_semismooth_certifies_ill_conditioned_fit(name, p, ratio):
    """The certificate is checked in extended precision."""
    kernel, X, Y = build_hard_case(name)
    gram = kernel(X)
    reg = ratio * rk.RKBS(kernel, p).reg_max(X, Y)
    fit = rk.group_lasso(gram, Y, reg, p, "semismooth")
    gram, coef, dual = (array.astype(np.longdouble) for array in (gram, fit.coef, fit.dual))
    threshold = len(X) * reg
    dual /= max(1, np.linalg.norm(gram.T @ dual, compute_conjugate(p), axis=1).max() / threshold)
    objective = ((Y - gram @ coef) ** 2).sum() / 2 + threshold * np.linalg.norm(coef, p, axis=1).sum()
    assert fit.report.gap <= 1e-6
    assert 1 - (dual * (Y - dual / 2)).sum() / objective <= 2e-6


@pytest.mark.parametrize("loss", ["norm", rk.Huber(0.05)], ids=str)
@pytest.mark.parametrize(("name", "p"), list(zip(HARD_CASES, itertools.cycle([1.5, 1, np.inf, 1, 2]))))
def test_semismooth_certifies_ill_conditioned_fit_with_robust_loss(name, p, loss):
    kernel, X, Y = build_hard_case(name, n=120)
    space = rk.RKBS(kernel, p)
    assert space.fit(X, Y, 1e-4 * space.reg_max(X, Y, loss=loss), loss=loss).report.gap <= 1e-6


@pytest.mark.parametrize("p", [1, 3])
def test_fit_warns_and_reports_gap_beyond_double_precision(p):
    kernel, X, Y = build_hard_case("wide")
    space = rk.RKBS(kernel * FULL_MATRIX, p)
    with pytest.warns(rk.ConvergenceWarning, match="gap of"):
        f = space.fit(X, Y[:, :3], 1e-14 * space.reg_max(X, Y[:, :3]))
    assert f.report.gap > 1e-6
    assert ((f(X) - Y[:, :3]) ** 2).sum() < (Y[:, :3] ** 2).sum()


def test_newton_step_raises_above_memory_limit():
    X = np.arange(60.0)
    Y = np.random.default_rng(0).normal(size=(60, 40))
    with rk.limits(memory=4e6), pytest.raises(MemoryError, match="a Newton step"):
        rk.RKBS(rk.Gaussian(), 1).fit(X, Y, 1e-3, loss="norm")


def test_semismooth_iteration_is_interruptible(monkeypatch):
    """The signal comes from another thread, which runs only if the solver has released the GIL."""

    entered = threading.Event()

    def send_interrupt():
        if entered.wait(60):
            time.sleep(0.002)
            _thread.interrupt_main()

    class Interrupted(semismooth.SemismoothNewton):
        def compute_coef(self, tolerance):
            entered.set()
            return super().compute_coef(0.0)

    monkeypatch.setattr(semismooth, "SemismoothNewton", Interrupted)
    X, Y, _ = generate_data(n=3000)
    threading.Thread(target=send_interrupt).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        rk.RKBS(MATERN * FULL_MATRIX, 1.3).fit(X, Y, 1e-4, loss="norm")
    assert "semismooth.pyx" in str(raised.traceback[-1].path) or "newton.pyx" in str(raised.traceback[-1].path)
