"""Sparse fits in one input, against the dense design and against gaps computed from the Gram matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.series_cases import DEFINITE_KERNELS, LAYOUTS, A, B, make_points

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.designs.base import Solution
from rkspaces.designs.kernel import StoredDesign
from rkspaces.designs.markov import MarkovDesign
from rkspaces.designs.planner import plan_design
from rkspaces.designs.series import SeriesDesign
from rkspaces.solvers.lasso.markov import solve_markov_least_squares

MARKOV_KERNELS = {"exponential": rk.Exponential(0.3), "bridge": rk.BrownianBridge(), "motion": rk.BrownianBridge(0.0)}
MARKOV_KERNELS |= {"step": rk.Step()}
MATRICES = {"number": -2.0, "diagonal": np.diag([1.0, -0.3]), "full": np.array([[1.0, 2], [0, 1]]), "complex": B}
MATRICES |= {"singular": np.ones((2, 2)), "phases": np.diag([1j, 0.5])}


def make_targets(X, output_count=2, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    return (
        1 + np.sin(X * rng.uniform(5, 20, output_count)) + (X > 0.4) + noise * rng.normal(size=(len(X), output_count))
    )


def make_weights(kind, shape, seed=1):
    rng = np.random.default_rng(seed)
    if kind == "missing":
        return rng.uniform(0.2, 3, shape) * (rng.random(shape) > 0.25)
    return rng.uniform(0.2, 3, (shape[0], 1)) if kind == "rows" else np.ones((shape[0], 1))


def compute_dense_gap(f, X, Y, weights=1.0, centers=None, intercept=False):
    """Compute the relative duality gap from the dense Gram matrix."""
    w = np.broadcast_to(weights, Y.shape)
    Z = X if centers is None else centers
    output_count = Y.shape[1]
    gram = f.kernel(X, Z) if not f.kernel.is_scalar else np.kron(f.kernel(X, Z), np.eye(output_count))
    coef = np.zeros((len(Z), output_count), f.coef.dtype)
    coef[f.support] = f.coef
    residual = Y - (gram @ coef.ravel()).reshape(Y.shape) - f.intercept
    threshold = f.reg * w.max(axis=1).sum()
    dual = w * residual
    assert not intercept or abs(dual.sum(axis=0)).max() < 1e-9 * abs(dual).sum()
    q = {1: np.inf, np.inf: 1}.get(f.p) or f.p / (f.p - 1)
    t = min(1, threshold / np.linalg.norm((gram.conj().T @ dual.ravel()).reshape(coef.shape), q, axis=1).max())
    squared_error = np.vdot(dual, residual).real
    objective = squared_error / 2 + threshold * np.linalg.norm(coef, f.p, axis=1).sum()
    assert_allclose(f.report.objective * threshold / f.reg, objective, rtol=1e-8)
    return 1 - t * (np.vdot(dual, Y).real - t * squared_error / 2) / objective


def fit_and_check_gap(kernel, X, Y, ratio, p=2, **options):
    space = rk.RKBS(kernel, p)
    arguments = options | ({"weights": np.broadcast_to(options["weights"], Y.shape)} if "weights" in options else {})
    f = space.fit(X, Y, ratio * space.reg_max(X, Y, **arguments), **arguments)
    assert compute_dense_gap(f, X, Y, **options) < 1.01e-6
    return f


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("weights", ["none", "rows", "missing"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MARKOV_KERNELS)
def test_markov_fit_has_certified_gap(name, layout, weights, intercept):
    X = make_points(layout, 150)
    Y = make_targets(X)
    w = make_weights(weights, (150, 2))
    assert type(plan_design(MARKOV_KERNELS[name], build_problem(X, Y))) is MarkovDesign
    for ratio in 0.1, 1e-4:
        fit_and_check_gap(MARKOV_KERNELS[name], X, Y, ratio, weights=w, intercept=intercept)


@pytest.mark.parametrize("weights", ["rows", "missing"])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("name", ["exponential", "step"])
def test_markov_fit_with_output_matrix_has_certified_gap(name, matrix, weights):
    X = make_points("scattered", 80)
    Y = make_targets(X) + (1j * make_targets(X, seed=5) if matrix in ("number", "phases") else 0)
    fit_and_check_gap(
        MARKOV_KERNELS[name] * MATRICES[matrix], X, Y, 1e-3, weights=make_weights(weights, Y.shape), intercept=True
    )


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", MARKOV_KERNELS)
def test_markov_fit_accepts_candidates_off_the_inputs(name, intercept):
    X = 0.2 + 0.6 * make_points("repeated", 60)
    centers = np.vstack([make_points("grid", 41), X[:5], [[0.5]]])[::-1]
    fit_and_check_gap(MARKOV_KERNELS[name], X, make_targets(X), 1e-3, centers=centers, intercept=intercept)


@pytest.mark.parametrize("output_count", [1, 7, 60])
@pytest.mark.parametrize("name", ["exponential", "step"])
def test_markov_fit_handles_many_outputs(name, output_count):
    X = make_points("scattered", 100)
    fit_and_check_gap(MARKOV_KERNELS[name], X, make_targets(X, output_count), 1e-3, intercept=True)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("layout", ["scattered", "repeated", "close"])
@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1, 1e3])
def test_markov_fit_converges_at_extreme_length_scales_and_reg(scale, layout, intercept):
    X = make_points(layout, 400)
    space = rk.RKBS(rk.Exponential(scale))
    Y = make_targets(X, 3)
    regs = space.reg_max(X, Y, intercept=intercept) * np.array([1e-2, 1e-5, 1e-8])
    for f in [*space.path(X, Y, regs, intercept=intercept), space.fit(X, Y, regs[-1], intercept=intercept)]:
        assert f.report.converged
        objective = ((f(X) - Y) ** 2).sum() / 800 + f.reg * f.norm()
        assert_allclose(f.report.objective, objective, rtol=1e-6)


def test_markov_warm_start_accepts_zero_columns_of_bridge():
    X = make_points("grid", 50)
    space = rk.RKBS(rk.BrownianBridge())
    start = space.function(X[[0, 20, 49]], np.ones((3, 2)))
    assert compute_dense_gap(space.fit(X, make_targets(X), 1e-3, warm_start=start), X, make_targets(X)) < 1e-6


@pytest.mark.parametrize("use_qr", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*DEFINITE_KERNELS, "step"])
def test_series_reduction_matches_dense_reduction(name, layout, use_qr):
    kernel = DEFINITE_KERNELS.get(name, rk.Step() * A + rk.Exponential(1e-5))
    X = make_points(layout, 4200)
    problem = build_problem(X, make_targets(X), make_weights("missing", (4200, 2)), intercept=layout != "grid")
    design = SeriesDesign(kernel, problem)
    support = np.array([0, 1, 2, *np.linspace(4, design.candidate_count - 1, 8)], int)
    actual = design.reduce_problem(support, use_qr)
    assert "_column_cache" not in vars(design)
    expected = StoredDesign(kernel, design.problem, design.centers[support]).reduce_problem(
        np.arange(len(support)), use_qr
    )
    for block, dense_block in zip(actual.blocks, expected.blocks, strict=True):
        assert_allclose(block.normal, dense_block.normal, atol=1e-8)
        assert_allclose(block.rhs, dense_block.rhs, atol=1e-8)
    if use_qr:
        duals = [
            reduced.lift_dual([block.target - block.factor[:, [5]] for block in reduced.blocks])
            for reduced in (actual, expected)
        ]
        assert_allclose(*duals, atol=1e-10)


@pytest.mark.parametrize("name", DEFINITE_KERNELS)
def test_series_fit_has_certified_gap(name):
    X = make_points("close", 700)
    Y = make_targets(X)
    assert isinstance(plan_design(DEFINITE_KERNELS[name], build_problem(X, Y)), SeriesDesign)
    fit_and_check_gap(DEFINITE_KERNELS[name], X, Y, 0.02, intercept=True)


@pytest.mark.parametrize("p", [1, 1.5, 3, np.inf])
@pytest.mark.parametrize("matrix", ["number", "diagonal", "full", "singular", "complex"])
@pytest.mark.parametrize("name", ["exponential", "bridge", "step"])
def test_markov_fit_uses_semismooth_solver_for_general_p(name, matrix, p):
    X = make_points("close" if p < 2 else "repeated", 60)
    Y = make_targets(X)
    options = {"weights": make_weights("missing", (60, 2)), "intercept": p in (1, 3)}
    assert (
        fit_and_check_gap(MARKOV_KERNELS[name] * MATRICES[matrix], X, Y, 1e-3, p, **options).report.solver
        == "semismooth"
    )


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize("scale", [1, 1e3])
def test_markov_fit_converges_with_coupled_outputs_at_small_reg(scale, p):
    X = make_points("scattered", 100)
    space = rk.RKBS(rk.Exponential(scale) * A, p)
    Y = np.where(make_weights("missing", (100, 2)) > 0, make_targets(X), np.nan)
    assert space.fit(X, Y, 1e-7 * space.reg_max(X, Y, intercept=True), intercept=True).report.converged


@pytest.mark.parametrize("p", [1, 2])
def test_markov_fit_uses_memory_linear_in_center_count(p):
    X = make_points("scattered", 4000)
    space = rk.RKBS(rk.Exponential(1e-3), p)
    Y = make_targets(X, noise=1)
    with rk.limits(memory=5e6):
        f = space.fit(X, Y, 1e-2 * space.reg_max(X, Y))
    assert len(f.centers) > 1500
    assert f.report.converged


@pytest.mark.parametrize(("solver", "p"), [("cd", 2), ("newton", 2), ("cd", 1)])
def test_markov_fit_with_named_solver_matches_auto(solver, p):
    X = make_points("scattered", 3000)
    space = rk.RKBS(rk.Exponential(0.05), p)
    Y = make_targets(X)
    reg = 0.5 * space.reg_max(X, Y)
    named = space.fit(X, Y, reg, solver=solver, tol=1e-4)
    automatic = space.fit(X, Y, reg)
    assert named.report.solver == solver
    assert_allclose(named.report.objective, automatic.report.objective, rtol=1e-4)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("center_count", [12, 80])
@pytest.mark.parametrize("matrix", ["number", "diagonal", "complex"])
@pytest.mark.parametrize("name", MARKOV_KERNELS)
def test_markov_least_squares_matches_dense_lstsq(name, matrix, center_count, intercept):
    X = make_points("grid" if name == "bridge" else "scattered", 80)
    kernel = MARKOV_KERNELS[name] * MATRICES[matrix]
    problem = build_problem(X, make_targets(X), make_weights("missing", (80, 2)), intercept)
    design = MarkovDesign(kernel, problem, X[:center_count])
    coef = solve_markov_least_squares(design, np.arange(center_count))
    gram = kernel(problem.X, design.centers)
    gram = np.kron(gram, np.eye(2)) if kernel.is_scalar else gram
    root_weights = np.sqrt(problem.weights).reshape(-1, 1)
    columns = root_weights * np.hstack([gram, intercept * np.tile(np.eye(2), (len(problem.X), 1))])
    target = root_weights[:, 0] * problem.Y.ravel()
    residual = (
        target
        - columns @ np.r_[coef.ravel(), design.evaluate_solution(np.arange(center_count), Solution(coef), 2).intercept]
    )
    assert_allclose(residual, target - columns @ np.linalg.lstsq(columns, target, rcond=1e-12)[0], atol=1e-7)
    assert abs(coef).max() < 1e6
