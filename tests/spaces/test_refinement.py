"""`refine`, `coarsen`, `split` and `select_refinement` against dense solves."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.refinement_cases import CENTERED_INTERVAL, CONSTANT, E1, MATERN, REAL_LINE, cos, gaussian, poly

import rkspaces as rk

A = np.array([[2.0, 1], [1, 1]])
B = np.array([[1.0, -0.5], [-0.5, 3]])
C = np.array([[2, 1j], [-1j, 1]])
QUERIES = np.linspace(-1, 1, 9)
PAIRS = {
    "scalar": (gaussian(0.3), gaussian(0.3) + poly(3), "finite rank"),
    "matrices": (gaussian(0.3) * A, gaussian(0.3) * A + poly(3) * B, "finite rank"),
    "matrix on a scalar": (gaussian(0.3), gaussian(0.3) + cos(4) * B, "finite rank"),
    "truncation": (gaussian(1) * A + poly(8).truncated(3) * B, gaussian(1) * A + poly(8) * B, "finite rank"),
    "complex": (gaussian(0.3) * A, gaussian(0.3) * A + rk.Fourier([3], [C]), "finite rank"),
    "finite": (poly(1) * A, poly(1) * A + rk.Features(np.abs) * B, "finite rank"),
    "series": (MATERN * A, MATERN * A + poly(1) * B, "finite rank"),
    "bands": (rk.Sinc(3) * A, rk.Sinc(9) * A, ""),
    "outputs": (gaussian(0.3) * E1, gaussian(0.3) * A, ""),
}


def generate_data(n=70, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, n)
    return X, np.column_stack([abs(X), np.sin(4 * X)]) + 0.1 * rng.normal(size=(n, 2))


def predict_with_numpy(kernel, X, Y, reg):
    full = kernel * np.eye(2) if kernel.is_scalar else kernel
    return (full(QUERIES, X) @ np.linalg.solve(full(X) + reg * len(X) * np.eye(Y.size), Y.ravel())).reshape(-1, 2)


@pytest.mark.parametrize("name", PAIRS)
def test_refine_and_coarsen_match_dense_fits(name):
    K, G, solver = PAIRS[name]
    X, Y = generate_data()
    refined = rk.RKHS(K).fit(X, Y, 1e-3).refine(G, REAL_LINE)
    assert refined.kernel == G and solver in refined.report.solver
    assert_allclose(refined(QUERIES), predict_with_numpy(G, X, Y, 1e-3), atol=1e-9)
    for fit in refined, rk.RKHS(G).fit(X, Y, 1e-3), pickle.loads(pickle.dumps(refined)):
        assert_allclose(fit.coarsen(K, REAL_LINE)(QUERIES), predict_with_numpy(K, X, Y, 1e-3), atol=1e-9)


@pytest.mark.parametrize(
    "option", ["weights", "intercept", "missing values", "noise", "gradients", "validated", "flat"]
)
def test_refine_keeps_fit_options(option):
    K, G, _ = PAIRS["scalar" if option == "flat" else "matrices"]
    X, Y = generate_data()
    rng = np.random.default_rng(1)
    options = {
        "weights": {"weights": np.r_[0, rng.random(69)]},
        "intercept": {"intercept": True},
        "noise": {"reg": None, "noise": [0.1, 0.3]},
        "gradients": {"gradients": rng.normal(size=(70, 2, 1)), "intercept": True},
        "validated": {"reg": None},
    }.get(option, {})
    Y = {"missing values": np.where(rng.random(Y.shape) < 0.2, np.nan, Y), "flat": Y[:, 0]}.get(option, Y)
    f = rk.RKHS(K).fit(X, Y, **{"reg": 1e-3} | options)
    refined = f.refine(G, CENTERED_INTERVAL)
    fresh = rk.RKHS(G).fit(X, Y, **options | {"reg": None if option == "noise" else f.reg})
    assert refined.report.solver.endswith("finite rank")
    assert_allclose(refined(QUERIES), fresh(QUERIES), atol=1e-9)
    assert_allclose(refined.std(QUERIES), fresh.std(QUERIES), rtol=1e-6)
    assert_allclose(refined.loo_residuals(), fresh.loo_residuals(), atol=1e-7)


@pytest.mark.parametrize("weight", [1, 1e3, 1e5])
@pytest.mark.parametrize("K", [gaussian(0.3), MATERN, cos(3), cos(3) * np.diag([1, 2])], ids=repr)
def test_coarsen_keeps_std_accurate_without_dominant_term(K, weight):
    X, Y = generate_data(200)
    heavy = weight * poly(8)
    fit = rk.RKHS(K + heavy).fit(X, Y, 1e-3)
    for smaller in K, K + poly(8).truncated(2) * weight:
        coarse = fit.coarsen(smaller, REAL_LINE)
        fresh = rk.RKHS(smaller).fit(X, Y, 1e-3)
        assert_allclose(coarse(QUERIES), fresh(QUERIES), atol=1e-8)
        assert_allclose(coarse.std(QUERIES), fresh.std(QUERIES), rtol=1e-7)


def test_refine_does_not_increase_interpolant_norm():
    X, Y = generate_data(8)
    f = rk.RKHS(MATERN).interpolate(X, Y)
    refined = f.refine(MATERN + poly(2), REAL_LINE)
    assert_allclose(refined(X), Y, atol=1e-7)
    assert refined.norm() < f.norm()


@pytest.mark.parametrize("name", PAIRS)
def test_split_returns_orthogonal_parts(name):
    K, G, _ = PAIRS[name]
    X, Y = generate_data(30)
    fit = rk.RKHS(G).fit(X, Y, 1e-3, intercept=True)
    inside, rest = fit.split(K, REAL_LINE)
    assert inside.kernel == K and not rest.intercept.any()
    assert_allclose(inside(QUERIES) + rest(QUERIES), fit(QUERIES), atol=1e-9)
    assert_allclose(inside.norm() ** 2 + rest.norm() ** 2, fit.norm() ** 2, rtol=1e-8)
    assert min(inside.norm(), rest.norm()) > 0


def test_split_projects_in_refined_space():
    """In the monomials' coordinates, the inner product of G is the inverse of its matrix."""
    X, Y = generate_data()
    weights = rk.augment_matrix(A, [3.0], [[1.0], [-2.0]])

    def compute_monomials(X):
        return np.vander(X[:, 0], 3, increasing=True)

    fit = rk.RKHS(rk.Features(compute_monomials, weights)).fit(X, Y[:, 0], 1e-3)
    parts = fit.split(rk.Features(lambda X: compute_monomials(X)[:, :2], A), CENTERED_INTERVAL)
    a, b = (np.polynomial.polynomial.polyfit(QUERIES, part(QUERIES), 2) for part in parts)
    assert_allclose([a[2], a @ np.linalg.solve(weights, b)], 0, atol=1e-9)
    assert_allclose(a @ np.linalg.solve(weights, a), parts[0].norm() ** 2)


def test_split_supports_gradient_fit():
    X, Y = generate_data(20)
    fit = rk.RKHS(gaussian(0.5) + poly(2)).fit(X, Y, 1e-3, gradients=np.ones((20, 2, 1)))
    inside, rest = fit.split(gaussian(0.5) + CONSTANT, REAL_LINE)
    assert_allclose(inside.jacobian(QUERIES) + rest.jacobian(QUERIES), fit.jacobian(QUERIES), atol=1e-9)
    assert_allclose(inside.norm() ** 2 + rest.norm() ** 2, fit.norm() ** 2)


def test_refine_refuses_non_refinement_with_reason():
    X, Y = generate_data(20)
    f = rk.RKHS(MATERN).fit(X, Y, 1e-3)
    for call, message in [
        (
            lambda: f.refine(MATERN + CONSTANT, CENTERED_INTERVAL),
            "false: .*both (hold|contain) the constants.*with_kernel",
        ),
        (lambda: f.coarsen(MATERN + CONSTANT, REAL_LINE), "must refine K.*false"),
        (lambda: f.split(0.1 * CONSTANT, CENTERED_INTERVAL), "false: by the closed form of its norm"),
        (lambda: f.split(1e-3 * rk.Features(np.tanh), CENTERED_INTERVAL), "undecided"),
        (lambda: f.refine(MATERN + CONSTANT, rk.Box(0, 1)), "lies outside Box"),
        (lambda: f.refine(MATERN + CONSTANT, rk.Reals(2)), "dimension 2"),
        (lambda: f.refine(MATERN + CONSTANT * np.eye(3), REAL_LINE), "3 x 3"),
        (lambda: rk.RKHS(MATERN).function(X, Y).refine(MATERN + CONSTANT, REAL_LINE), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


CHAIN = [gaussian(0.05), gaussian(0.05) + cos(4), gaussian(0.05) + cos(4) + 100 * poly(12)]


@pytest.mark.parametrize("options", [{}, {"cv": 4}, {"groups": np.arange(70) % 3, "intercept": True}], ids=str)
def test_selection_matches_best_separate_fit(options, tmp_path):
    X, Y = generate_data()
    fits = [rk.RKHS(kernel).fit(X, Y, **options) for kernel in CHAIN]
    errors = [fit.report.validation.errors.min() for fit in fits]
    chosen = rk.select_refinement(CHAIN, X, Y, **options)
    assert chosen.selection.best == np.argmin(errors) > 0
    assert_allclose(chosen.selection.errors, errors)
    assert_allclose(chosen(QUERIES), fits[np.argmin(errors)](QUERIES), atol=1e-9)
    chosen.save(tmp_path / "model")
    assert repr(rk.load(tmp_path / "model").selection) == repr(chosen.selection)


@pytest.mark.parametrize("cv", [None, [(np.arange(50), np.arange(50, 70))]])
def test_selection_at_one_reg_reports_held_out_errors(cv):
    X, Y = generate_data()
    reg = 1e-3
    splits = cv or [(np.delete(np.arange(70), i), [i]) for i in range(70)]

    def compute_error(gram):
        solved = (np.linalg.solve(gram[np.ix_(a, a)] + 70 * reg * np.eye(len(a)), Y[a]) for a, _ in splits)
        return np.mean([((gram[np.ix_(b, a)] @ c - Y[b]) ** 2).sum(1) for (a, b), c in zip(splits, solved)])

    chosen = rk.select_refinement(CHAIN[::-1], X, Y, CENTERED_INTERVAL, reg=reg, cv=cv)
    assert_allclose(chosen.selection.errors, [compute_error(kernel(X)) for kernel in CHAIN[::-1]], rtol=1e-6)


@pytest.mark.parametrize("rough", [False, True])
def test_selection_finds_trend_in_timestamps(rough):
    rng = np.random.default_rng(0)
    X = 1.7e9 + 86400 * np.arange(120.0)
    Y = np.sin(np.arange(120) / 2) + (np.arange(120) / 30) ** 2 + 0.05 * rng.normal(size=120)
    chain = rk.refinements(gaussian(3 * 86400.0), rk.Box(X[0], X[-1]))
    if rough:
        chain = rk.refinements(rk.Matern(1.5, 3 * 86400.0), REAL_LINE, around=X)
    chosen = rk.select_refinement(chain, X, Y, groups=np.arange(120) // 20)
    assert chosen.selection.best >= 3 and chosen.selection.errors.min() < chosen.selection.errors[0] / 5
    assert chosen.selection.steps[3] == "add degree 2"


def test_selection_refuses_invalid_chain():
    X, Y = generate_data(20)
    with pytest.raises(ValueError, match=r"kernels\[2\] must refine K = kernels\[1\].*false"):
        rk.select_refinement([gaussian(1) * E1, gaussian(1) * A, gaussian(1) * A + gaussian(2) * B], X, Y)
    with pytest.raises(ValueError, match="empty"):
        rk.select_refinement([], X, Y)
    with pytest.raises(TypeError, match="list of kernels"):
        rk.select_refinement(gaussian(1), X, Y)
    assert rk.select_refinement(
        [rk.BrownianBridge(0), rk.BrownianBridge(0) + CONSTANT], np.r_[0, abs(X[1:])], Y
    ).selection


@pytest.mark.parametrize("amplitude", [100, 1e4])
@pytest.mark.parametrize(("frequencies", "trend"), [(None, np.square), ([0.6], lambda x: np.cos(0.6 * x))])
def test_select_refinement_does_not_shrink_strong_trend(amplitude, frequencies, trend):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 150)
    y = np.sin(5 * x) + amplitude * trend(x) + 0.1 * rng.normal(size=150)
    chain = rk.refinements(rk.Gaussian(0.4), rk.Box(0, 10), frequencies=frequencies)
    f = rk.select_refinement(chain, x, y)
    outside = np.linspace(11, 12, 5)
    assert_allclose(f(outside), amplitude * trend(outside), atol=5)
    assert rk.is_refinement(chain[0], f.kernel, rk.Box(0, 10))


def test_select_refinement_keeps_given_matrix():
    x = np.linspace(0, 10, 60)
    chain = rk.refinements(rk.Gaussian(0.4), rk.Box(0, 10), matrix=2.0)
    f = rk.select_refinement(chain, x, np.sin(5 * x) + 100 * x**2)
    assert f.kernel == chain[f.selection.best]
