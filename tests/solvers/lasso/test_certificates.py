"""The duality gap over a domain, and fits with centers in a domain, against dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import rkspaces as rk

UNIT_INTERVAL = rk.Box(0, 1)
GRID = np.linspace(0, 1, 4001)
SHEAR = np.array([[1.0, 2.0], [0.0, 1.0]])
RNG = np.random.default_rng(0)
X = RNG.uniform(0.05, 0.95, 12)
Y = np.c_[np.sin(9 * X), np.cos(7 * X)] + 0.1 * RNG.normal(size=(12, 2))
Y_MISSING = np.where(RNG.uniform(size=Y.shape) < 0.2, np.nan, Y)
WEIGHTS = RNG.uniform(0.2, 3, Y.shape)
SPACE = rk.RKBS(rk.Gaussian(0.1))
CASES = pytest.mark.parametrize(
    ("kernel", "p", "targets", "options"),
    [
        (rk.Gaussian(0.1), 2, Y, {}),
        (rk.Gaussian(0.1), 2, Y_MISSING + 50, {"weights": WEIGHTS, "intercept": True}),
        (rk.Matern(1.5, 0.2) * SHEAR, 1, Y, {}),
        (rk.Gaussian(0.15) * (SHEAR + 1j), 3, 1j * Y + 1, {}),
        (rk.Wendland(0.25), np.inf, Y, {}),
        (rk.WithGradient(rk.Gaussian(0.2)), 2, Y, {}),
        (rk.BrownianBridge(-1), 2, np.c_[X, -X], {}),
    ],
    ids=["plain", "missing values", "coupled", "complex", "piecewise linear", "matrix", "beyond the data"],
)


@CASES
def test_space_gap_matches_dense_grid(kernel, p, targets, options):
    f = rk.RKBS(kernel, p).fit(X, targets, 0.003, tol=1e-9, **options)
    weights = np.where(np.isnan(targets), 0, options.get("weights", 1.0))
    residual = np.nan_to_num(targets - f(X))
    threshold = 0.003 * weights.max(axis=1).sum()
    grid = np.clip(np.r_[GRID, X, X - 0.25, X + 0.25], 0, 1)
    gram = np.kron(kernel(X, grid), np.eye(2)) if kernel.is_scalar else kernel(X, grid)
    q = np.inf if p == 1 else 1 / (1 - 1 / p)
    scores = np.linalg.norm((gram.conj().T @ (weights * residual).ravel()).reshape(-1, 2), q, axis=1)
    t = threshold / scores.max()
    squared_error = np.sum(weights * abs(residual) ** 2)
    dual = t * np.vdot(weights * residual, np.nan_to_num(targets)).real - t**2 * squared_error / 2
    bounds = f.space_gap(X, targets, UNIT_INTERVAL, weights=options.get("weights"))
    assert [bounds.lower, bounds.upper] == approx([1 - dual / (squared_error / 2 + threshold * f.norm())] * 2, abs=2e-5)
    assert bounds.lower > 1e-3 and bounds.at == approx(grid[scores.argmax()], abs=1e-3)


@CASES
def test_domain_fit_closes_space_gap(kernel, p, targets, options):
    space = rk.RKBS(kernel, p)
    weights = options.get("weights")
    on_inputs, f = (space.fit(X, targets, 0.003, domain=domain, **options) for domain in (None, UNIT_INTERVAL))
    on_grid = space.fit(X, targets, 0.003, centers=np.r_[X, GRID[::4]], **options).report.objective
    assert on_grid * (1 - 1e-3) < f.report.objective < on_grid * (1 + 1e-6)
    assert f.report.converged and f.report.gap <= 1e-6 and f.support is None and UNIT_INTERVAL.contains(f.centers).all()
    assert f.space_gap(X, targets, UNIT_INTERVAL, weights=weights).upper <= 1e-6
    relative_loss = 1 - f.report.objective / on_inputs.report.objective
    assert 0 < relative_loss <= on_inputs.space_gap(X, targets, UNIT_INTERVAL, weights=weights).upper + 1e-12


@pytest.mark.parametrize("loss", ["norm", "huber"])
def test_domain_fit_closes_space_gap_for_robust_losses(loss):
    options = {"reg": 0.01, "loss": rk.Huber(0.1) if loss == "huber" else loss}
    on_inputs = SPACE.fit(X, Y, **options)
    f = SPACE.fit(X, Y, domain=UNIT_INTERVAL, **options)
    on_grid = SPACE.fit(X, Y, centers=GRID[::8], **options).report.objective
    assert on_grid * (1 - 1e-3) < f.report.objective < on_grid * (1 + 1e-6)
    assert f.space_gap(X, Y, UNIT_INTERVAL).upper < 2e-6
    assert on_inputs.space_gap(X, Y, UNIT_INTERVAL).upper == approx(
        1 - f.report.objective / on_inputs.report.objective, abs=1e-5
    )


def test_domain_fit_closes_space_gap_for_power_penalty():
    options = {"reg": 0.001, "penalty": rk.Power(2)}
    on_inputs = SPACE.fit(X, Y, **options)
    f = SPACE.fit(X, Y, domain=UNIT_INTERVAL, **options)
    on_grid = SPACE.fit(X, Y, centers=GRID[::8], **options).report.objective
    assert on_grid * (1 - 1e-3) < f.report.objective < on_grid * (1 + 1e-6)
    assert f.space_gap(X, Y, UNIT_INTERVAL).upper < 2e-6
    assert 1e-3 < 1 - f.report.objective / on_inputs.report.objective <= on_inputs.space_gap(X, Y, UNIT_INTERVAL).upper
    with pytest.raises(ValueError, match="the norm itself"):
        on_inputs.relaxed_bound(X, Y, UNIT_INTERVAL)


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize(("targets", "intercept"), [(Y, False), (Y_MISSING, True)], ids=["complete", "missing values"])
def test_space_gap_bounds_excess_norm_of_interpolant(targets, intercept, p):
    f = rk.RKBS(rk.Exponential(0.2) * SHEAR, p).interpolate(X, targets, intercept=intercept)
    assert f.space_gap(X, targets, rk.Reals(1)).upper < 2e-6
    space = rk.RKBS(rk.Wendland(0.25), p)
    grid = np.r_[X, GRID[::200]]
    f, extended = (space.interpolate(X, targets, centers=centers, intercept=intercept) for centers in (None, grid))
    assert 1e-4 < 1 - extended.norm() / f.norm() <= f.space_gap(X, targets, UNIT_INTERVAL).upper < 1
    assert extended.space_gap(X, targets, rk.Points(grid)).upper < 2e-6


@pytest.mark.parametrize("domain", [rk.Box([0, 0], 1), rk.Reals(2)], ids=repr)
def test_domain_fit_recovers_centers_between_inputs(domain):
    space = rk.RKBS(rk.Gaussian(0.15))
    centers = np.array([[0.21, 0.33], [0.72, 0.78]])
    points = np.random.default_rng(1).uniform(size=(60, 2))
    f = space.fit(points, space.function(centers, [[1, 2], [-2, 1]])(points), 1e-5, domain=domain)
    large = f.centers[np.linalg.norm(f.coef, axis=1) > 0.01]
    assert_allclose(large[np.argsort(large[:, 0])], centers, atol=1e-3)


@pytest.mark.parametrize("kernel", [rk.Exponential(0.2) * SHEAR, rk.Step()], ids=repr)
def test_domain_fit_keeps_support_for_admissible_kernel(kernel):
    on_inputs, f = (rk.RKBS(kernel).fit(X, Y_MISSING, 0.01, domain=domain) for domain in (None, rk.Reals(1)))
    assert_array_equal(f.support, on_inputs.support)
    assert on_inputs.space_gap(X, Y_MISSING, rk.Reals(1)).upper == approx(on_inputs.report.gap, abs=1e-12)


def test_finite_domain_extends_candidates():
    f = SPACE.fit(X, Y, 0.003, domain=rk.Points(GRID[::100]))
    assert f.report.objective == approx(SPACE.fit(X, Y, 0.003, centers=np.r_[X, GRID[::100]]).report.objective)
    restricted = SPACE.fit(X, Y, 0.003, centers=[0.2, 0.8])
    assert (
        restricted.space_gap(X, Y, rk.Points([0.2, 0.8])).upper < 1e-6 < restricted.space_gap(X, Y, UNIT_INTERVAL).lower
    )


def test_domain_fit_starts_from_empty_support():
    reg = 1.001 * SPACE.reg_max([0.45, 0.55], [1, 1])
    assert not len(SPACE.fit([0.45, 0.55], [1, 1], reg).centers)
    assert SPACE.fit([0.45, 0.55], [1, 1], reg, domain=UNIT_INTERVAL).centers.ravel() == approx([0.5], abs=1e-3)
    zero = SPACE.fit(X, 0 * Y, 0.01, domain=UNIT_INTERVAL)
    assert zero.report.gap == zero.space_gap(X, 0 * Y, UNIT_INTERVAL).upper == 0


def test_domain_fit_is_equivariant_to_input_offset_and_target_scale():
    space = rk.RKBS(rk.Gaussian(3))
    x = np.arange(0.0, 24, 2)
    f = space.fit(x, Y, 0.003, domain=rk.Box(0, 22))
    transformed = space.fit(x + 1.7e9, 1e8 * Y, 0.003e8, domain=rk.Box(1.7e9, 1.7e9 + 22))
    assert transformed.report.objective == approx(1e16 * f.report.objective, rel=2e-6)


def test_domain_fit_reports_only_proved_gap():
    space = rk.RKBS(rk.Custom(SPACE.kernel))
    with pytest.warns(rk.ConvergenceWarning, match="found no better center"):
        f = space.fit(X, Y, 0.003, domain=UNIT_INTERVAL)
    assert f.report.objective == approx(SPACE.fit(X, Y, 0.003, domain=UNIT_INTERVAL).report.objective, rel=2e-6)
    assert not f.report.converged and f.report.gap == 1
    bounds = f.space_gap(X, Y, UNIT_INTERVAL)
    assert bounds.lower < 1e-6 and bounds.upper == np.inf


def test_domain_fit_warns_at_max_iter():
    with pytest.warns(rk.ConvergenceWarning, match="raise max_iter"):
        f = SPACE.fit(X, Y, 0.003, domain=UNIT_INTERVAL, max_iter=1)
    best = SPACE.fit(X, Y, 0.003, domain=UNIT_INTERVAL).report.objective
    assert not f.report.converged and f.report.objective * (1 - f.report.gap) <= best


def test_loaded_domain_fit_keeps_space_gap(tmp_path):
    SPACE.fit(X, Y, domain=UNIT_INTERVAL).save(tmp_path / "fit")
    f = rk.load(tmp_path / "fit")
    assert f.reg in f.report.validation.regs and f.space_gap(X, Y, UNIT_INTERVAL).upper <= 1e-6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: SPACE.fit(X, Y, 0.01, domain=(0, 1)), TypeError, "rk.Box"),
        (lambda f: SPACE.fit(X, Y, 0.01, domain=rk.Reals(2)), ValueError, "dimension 2"),
        (lambda f: rk.RKBS(rk.Polynomial(2)).fit(X, Y, 0.01, domain=rk.Reals(1)), ValueError, "unbounded"),
        (lambda f: f.space_gap(X, Y[:, 0], UNIT_INTERVAL), ValueError, "Y has 1 columns, but the function has 2"),
        (lambda f: f.space_gap(X, Y, UNIT_INTERVAL, effort=0), ValueError, "effort"),
        (lambda f: (2 * f).space_gap(X, Y, UNIT_INTERVAL), ValueError, "no objective"),
        (lambda f: SPACE.fit(X, Y, 0.1).refit(X, Y).relaxed_bound(X, Y, UNIT_INTERVAL), ValueError, "no objective"),
    ],
)
def test_certificate_calls_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(SPACE.fit(X, Y, 0.01))
