"""Sparse fits by fast products, shortlists and subsamples, against directly computed scores and the plain solver."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces._progress import Progress
from rkspaces.data.training import build_problem
from rkspaces.designs import planner
from rkspaces.designs.kernel import KernelDesign
from rkspaces.designs.matrix_free import MatrixFreeDesign
from rkspaces.designs.multipole import MultipoleDesign
from rkspaces.designs.single_precision import SinglePrecisionDesign, SinglePrecisionProduct
from rkspaces.linalg.arrays import compute_conjugate_exponent
from rkspaces.solvers.lasso import shortlist
from rkspaces.solvers.lasso.working_set import WorkingSetSolver

MIXING = np.array([[1.0, 0.4, 0.0], [-0.2, 1.0, 0.3], [0.1, 0.0, 0.8]])


def generate_points(shape, n, d=2):
    rng = np.random.default_rng(0)
    if shape == "uniform":
        return rng.uniform(-1, 1, (n, d))
    if shape == "clustered":
        labels = rng.integers(12, size=n)
        spreads = np.geomspace(1e-3, 0.2, 12)[labels, None]
        return rng.uniform(-1, 1, (12, d))[labels] + spreads * rng.normal(size=(n, d))
    times = np.linspace(0, 2 * np.pi, n)[:, None]
    return np.sin(times * np.arange(3, 3 + d) + np.arange(d)) + 1e-4 * rng.normal(size=(n, d))


def generate_targets(X):
    rng = np.random.default_rng(1)
    signal = np.sin(2 * X @ rng.normal(size=(X.shape[1], 3)) / X.shape[1] ** 0.5)
    return signal + 0.1 * signal.std() * rng.normal(size=signal.shape)


def compute_direct_gap(f, X, Y):
    """Return the duality gap of an unweighted fit with p = 2, from the direct product with its residual."""
    residual = Y - f(X)
    threshold = f.reg * len(X)
    scores = np.linalg.norm(f.kernel.apply_adjoint(X, X, residual), axis=1)
    dual = residual * min(threshold / scores.max(), 1)
    objective = (residual**2).sum() / 2 + threshold * np.linalg.norm(f.coef, axis=1).sum()
    return 1 - (dual * (Y - dual / 2)).sum() / objective


@pytest.mark.parametrize("shape", ["uniform", "clustered", "track"])
def test_multipole_fit_agrees_with_direct_solver(shape):
    X = generate_points(shape, 20_000)
    Y = generate_targets(X)
    kernel = rk.Matern(1.5, 0.5)
    problem = build_problem(X, Y)
    assert isinstance(planner.plan_design(kernel, problem), MultipoleDesign)
    f = rk.RKBS(kernel).fit(X, Y, 1e-3)
    assert f.report.gap <= 1e-6
    assert_allclose(f.report.gap, compute_direct_gap(f, X, Y), atol=1e-11)

    candidates = np.union1d(f.support, np.arange(0, len(X), 100))
    direct = WorkingSetSolver(planner.plan_design(kernel, problem, X[candidates])).compute_fit(1e-3, 1e-7)
    assert_allclose(f.report.objective, direct.report.objective, rtol=1e-6)
    assert_allclose(f(X), kernel.apply_gram(X, X[candidates[direct.support]], direct.coef), atol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "d", "p"),
    [
        (rk.Exponential([0.3, 0.6]) * MIXING + rk.Gaussian(0.4), 2, 1),
        (rk.Matern(2.5, 0.5), 3, np.inf),
        (rk.Matern(1.5, 0.5).select_inputs([0, 3]) + rk.Constant(), 4, 2),
        (rk.Matern(0.5, 2.0) * (1j * MIXING) + rk.Gaussian(), 5, 2),
    ],
)
def test_fast_scores_have_exact_maximum(kernel, d, p):
    X = np.tile(generate_points("clustered", 2000, d), (2, 1))
    Y = generate_targets(X)
    q = compute_conjugate_exponent(p)
    with rk.limits(memory=1e8):
        design = planner.plan_design(kernel, build_problem(X, Y))
    assert isinstance(design, MultipoleDesign | SinglePrecisionDesign)
    expected = np.linalg.norm(kernel.apply_adjoint(X, X, Y), q, axis=1)
    estimates = design.estimate_scores(Y, q)
    assert (abs(estimates.scores - expected) <= estimates.error_bounds + 1e-13 * expected.max()).all()
    with rk.limits(memory=1e8):
        assert_allclose(rk.RKBS(kernel, p).reg_max(X, Y), expected.max() / len(X), rtol=1e-13)


def test_multipole_scores_stay_exact_when_bounds_exceed_scores():
    X = generate_points("uniform", 3000)
    kernel = rk.Matern(2.5, 2.0)
    Y = generate_targets(X)
    dual = Y - rk.RKHS(kernel).fit(X, Y, 1e-10, centers=X[:300])(X)
    design = MultipoleDesign(kernel, build_problem(X, Y), None, 1 << 20, 2)
    expected = np.linalg.norm(kernel.apply_adjoint(X, X, dual), axis=1).max()
    assert np.max(design.estimate_scores(dual, 2).error_bounds) > expected / 10
    assert_allclose(design.compute_scores(dual, 2).max(), expected, rtol=1e-6)


def test_planner_uses_direct_product_without_error_bound():
    X = generate_points("uniform", 3000)
    with rk.limits(memory=1e7):
        design = planner.plan_design(rk.CurlFree(rk.Gaussian()), build_problem(X, X))
    assert type(design) is MatrixFreeDesign


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
@pytest.mark.parametrize("length_scale", [0.002, 0.1, 5.0])
def test_single_precision_entries_are_within_error_bound(nu, length_scale):
    X = 1e6 + generate_points("clustered", 700, 3)
    kernel = rk.Matern(nu, length_scale)
    product = SinglePrecisionProduct(kernel.terms[0].atom, X, X)
    columns = 1e200 * np.eye(len(X))[:, ::50]
    assert abs(product.multiply_values(columns) / 1e200 - kernel(X, X[::50])).max() <= product.error_ratio


def test_single_precision_product_does_not_depend_on_threads():
    X = generate_points("uniform", 4500, 4)
    values = generate_targets(X)
    kernel = rk.Matern(1.5)
    product = SinglePrecisionProduct(kernel.terms[0].atom, X, X)
    with rk.limits(threads=1):
        expected = product.multiply_values(values)
    with rk.limits(threads=2):
        assert np.array_equal(product.multiply_values(values), expected)
    assert_allclose(expected[::40], kernel(X[::40], X) @ values, atol=1e-4)


@pytest.fixture
def small_thresholds(monkeypatch):
    """Make a fit of a thousand rows use subsamples, shortlists and, within a few rounds, recomputed columns."""
    monkeypatch.setattr(planner, "MIN_SUBSAMPLED_ROW_COUNT", 500)
    monkeypatch.setattr(planner, "MAX_STORED_GRAM_BYTES", 1 << 16)
    monkeypatch.setattr(planner, "MEMORY_DIVISOR", 500)
    monkeypatch.setattr(shortlist, "MIN_SHORTLIST_SIZE", 20)
    with rk.limits(memory=2e8):
        yield


@pytest.mark.usefixtures("small_thresholds")
@pytest.mark.parametrize(
    ("kernel", "p", "loss", "has_missing"),
    [
        (rk.Matern(1.5), 2, "squared", True),
        (rk.Matern(2.5) * MIXING, 1, "squared", False),
        (rk.Matern(1.5) * 1j + rk.Polynomial(1), 1.5, "squared", True),
        (rk.Matern(1.5), np.inf, rk.Huber(0.1), True),
        (rk.Gaussian(), 2, rk.NormLoss(1), False),
    ],
)
def test_matrix_free_fit_agrees_with_plain_design(kernel, p, loss, has_missing, monkeypatch):
    X = generate_points("uniform", 1000, 4)
    Y = generate_targets(X) + 5
    rng = np.random.default_rng(2)
    if has_missing:
        Y[rng.random(Y.shape) < 0.2] = np.nan
    arguments = {"weights": rng.uniform(0.5, 2, len(X)), "intercept": True, "loss": loss}
    space = rk.RKBS(kernel, p)
    reg = space.reg_max(X, Y, **arguments) / 20
    f = space.fit(X, Y, reg, **arguments)
    monkeypatch.setattr(planner, "MIN_SUBSAMPLED_ROW_COUNT", np.inf)
    monkeypatch.setattr(planner, "_plan_matrix_free_design", KernelDesign)
    expected = space.fit(X, Y, reg, **arguments)
    assert f.report.converged
    assert_allclose(f.report.objective, expected.report.objective, rtol=1e-6)
    assert_allclose(f(X), expected(X), atol=1e-2)


@pytest.mark.usefixtures("small_thresholds")
def test_matrix_free_path_reports_direct_gaps():
    X = generate_points("track", 1000, 4)
    Y = generate_targets(X)
    space = rk.RKBS(rk.Matern(1.5))
    reg_max = space.reg_max(X, Y)
    assert not len(space.fit(X, Y, reg_max).centers)
    for f in [*space.path(X, Y, reg_max * np.geomspace(0.5, 1e-3, 12)), space.fit(X, Y, reg_max * 1e-5)]:
        assert f.report.converged
        assert_allclose(f.report.gap, compute_direct_gap(f, X, Y), atol=1e-8)


def test_fit_recomputes_columns_above_memory_limit():
    X = generate_points("uniform", 6000, 4)
    Y = generate_targets(X)
    limit = 1e7
    tracemalloc.start()
    with rk.limits(memory=limit):
        f = rk.RKBS(rk.Matern(1.5)).fit(X, Y, 1e-3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f.report.converged
    assert peak < 3 * limit


@pytest.mark.parametrize("kernel", [rk.Matern(1.5), rk.Matern(3.5)])
def test_scoring_reports_progress_and_resumes_after_interrupt(kernel, monkeypatch):
    X = generate_points("uniform", 4200, 4)
    Y = generate_targets(X)
    with rk.limits(memory=1e7):
        solver = WorkingSetSolver(planner.plan_design(kernel, build_problem(X, Y)))

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            solver.compute_reg_max()
    expected = np.linalg.norm(kernel.apply_gram(X, X, Y), axis=1).max() / len(X)
    assert_allclose(solver.compute_reg_max(), expected, rtol=1e-12)
