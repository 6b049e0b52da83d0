"""Finite-rank terms beside infinite-dimensional ones: derived verdicts, and norms on grids."""

import numpy as np
import pytest
from support.refinement_cases import (
    CENTERED_INTERVAL,
    CONSTANT,
    E1,
    E2,
    LINEAR,
    MATERN,
    PLANE,
    REAL_LINE,
    UNIT_INTERVAL,
    UNIT_SQUARE,
    J,
    bridge,
    cos,
    features,
    gaussian,
    poly,
)

import rkspaces as rk

EXPONENTIAL = rk.Exponential()
ABS = features(np.abs)
HAT = features(lambda X: abs(X - 1) - 2 * abs(X) + abs(X + 1))
RIDGE = features(lambda X: abs(X[:, 0] - 0.3))

CASES = {
    "kink, Gaussian": (gaussian(1), ABS, CENTERED_INTERVAL, True),
    "kink, Matern": (MATERN, ABS, CENTERED_INTERVAL, True),
    "kink, exponential": (EXPONENTIAL, ABS, CENTERED_INTERVAL, False),
    "kink, exponential on the line": (EXPONENTIAL, ABS, REAL_LINE, True),
    "kink at the boundary": (MATERN, ABS, UNIT_INTERVAL, False),
    "kink outside, Gaussian": (gaussian(1), rk.Cusp(2), UNIT_INTERVAL, True),
    "kink outside, Gaussian and line": (gaussian(1) + poly(1), rk.Cusp(2), UNIT_INTERVAL, False),
    "kink that K has": (MATERN + rk.Cusp(0.25), features(lambda X: X + abs(4 * X - 1)), UNIT_INTERVAL, False),
    "kinks that differ by rounding": (MATERN + rk.Cusp(0.1 + 0.2), rk.Cusp(0.3), UNIT_INTERVAL, None),
    "kinks that cancel": (MATERN, features(lambda X: np.c_[abs(X) + X, abs(X)]), CENTERED_INTERVAL, False),
    "hat, exponential on the line": (EXPONENTIAL, HAT, REAL_LINE, None),
    "hat, Matern on the line": (MATERN, HAT, REAL_LINE, True),
    "critical exponent": (MATERN, rk.Cusp(0.5, 1.5), UNIT_INTERVAL, True),
    "above the critical exponent": (MATERN, rk.Cusp(0.5, 1.501), UNIT_INTERVAL, False),
    "even exponent": (rk.Matern(3.5), rk.Cusp(0.5, 2), UNIT_INTERVAL, False),
    "odd cusp": (rk.Matern(2.5), features(lambda X: X * abs(X)), CENTERED_INTERVAL, True),
    "odd cusp, rougher kernel": (MATERN, features(lambda X: X * abs(X)), CENTERED_INTERVAL, False),
    "root at the boundary": (EXPONENTIAL, features(np.sqrt), UNIT_INTERVAL, True),
    "root outside": (EXPONENTIAL, features(np.sqrt), rk.Box(0.1, 1), False),
    "root of a kink": (EXPONENTIAL, features(lambda X: np.sqrt(abs(X))), CENTERED_INTERVAL, True),
    "cone in a corner": (MATERN, rk.Cusp([0, 0]), UNIT_SQUARE, True),
    "cone, exponential": (EXPONENTIAL, rk.Cusp([0.5, 0.5]), UNIT_SQUARE, False),
    "cone as a formula": (
        MATERN + rk.Cusp(0.5),
        features(lambda X: np.sqrt(((X - 0.5) ** 2).sum(axis=1))),
        UNIT_SQUARE,
        False,
    ),
    "cone, anisotropic": (rk.Anisotropic(MATERN, [[1, 2], [0, 1]]), rk.Cusp(0.5), UNIT_SQUARE, True),
    "kink, warped exponential": (rk.Warped(EXPONENTIAL, 0.1), ABS, CENTERED_INTERVAL, False),
    "ridge in two inputs": (EXPONENTIAL, RIDGE, UNIT_SQUARE, True),
    "ridge, rougher kernel": (rk.Matern(0.4), RIDGE, UNIT_SQUARE, False),
    "Wendland, kink": (rk.Wendland(0.5, 1), ABS, CENTERED_INTERVAL, True),
    "triangle, kink": (rk.Wendland(0.5), ABS, CENTERED_INTERVAL, False),
    "product, kink": (MATERN * EXPONENTIAL, ABS, CENTERED_INTERVAL, False),
    "locally periodic, kink": (MATERN * rk.Periodic(1), ABS, CENTERED_INTERVAL, True),
    "bridge, kink": (bridge(1), rk.Cusp(0.5), UNIT_INTERVAL, True),
    "bridge, tent": (bridge(1), features(lambda X: abs(X - 0.5) - 0.5), UNIT_INTERVAL, False),
    "bridge, sine": (bridge(1), features(lambda X: np.sin(np.pi * X)), UNIT_INTERVAL, False),
    "exp, Matern": (MATERN, features(np.exp), CENTERED_INTERVAL, False),
    "exp, Matern on the line": (MATERN, features(np.exp), REAL_LINE, True),
    "exp, Gaussian": (gaussian(1), features(np.exp), CENTERED_INTERVAL, True),
    "harmonic": (rk.Periodic(2 * np.pi), features(lambda X: np.sin(X) ** 2), CENTERED_INTERVAL, False),
    "not a harmonic": (rk.Periodic(1), features(np.sin), CENTERED_INTERVAL, True),
    "trigonometric identity": (
        gaussian(1) + CONSTANT,
        features(lambda X: np.sin(X) ** 2 + np.cos(X) ** 2),
        REAL_LINE,
        False,
    ),
    "smooth formula": (MATERN, features(lambda X: np.log(2 + X) / (1 + X**2)), CENTERED_INTERVAL, False),
    "smooth formula and kink": (MATERN, features(lambda X: np.tanh(X) + abs(X)), CENTERED_INTERVAL, True),
    "smooth formula that is zero": (MATERN, features(lambda X: np.tanh(X) + np.tanh(-X)), CENTERED_INTERVAL, None),
    "smooth formula, Gaussian": (gaussian(1), features(np.tanh), CENTERED_INTERVAL, None),
    "unknown singularity": (MATERN, features(lambda X: abs(np.sin(X))), CENTERED_INTERVAL, None),
    "untraced term in K": (MATERN + features(np.sign), CONSTANT, CENTERED_INTERVAL, False),
    "kink in a new direction": (EXPONENTIAL * E1 + MATERN * E2, ABS * J, CENTERED_INTERVAL, True),
    "kink in an old direction": (EXPONENTIAL * E1 + MATERN * E2, ABS * E1, CENTERED_INTERVAL, False),
    "two Gaussians and a kink": (gaussian(1), gaussian(2) + ABS, CENTERED_INTERVAL, False),
    "weighted Gaussian, constants": (gaussian(1) * poly(1), CONSTANT, REAL_LINE, False),
    "weighted Gaussian as a sum": (gaussian(1) * (CONSTANT + LINEAR), CONSTANT, CENTERED_INTERVAL, False),
    "weighted Gaussian, line": (gaussian(1) * poly(1), LINEAR, CENTERED_INTERVAL, True),
    "weighted Gaussian, two inputs": (gaussian(1) * poly(1), CONSTANT, PLANE, True),
    "weighted Gaussian, degree 2": (gaussian(1) * poly(2), CONSTANT, PLANE, False),
    "weighted Gaussian, sine": (gaussian(1) * LINEAR, cos(1), REAL_LINE, False),
    "weighted Gaussian, Gaussian": (gaussian(1), gaussian(2) * LINEAR, REAL_LINE, False),
    "weighted Gaussian, new direction": (gaussian(1) * E1, gaussian(2) * LINEAR * J + CONSTANT * E1, REAL_LINE, True),
    "weighted Matern, constants": (MATERN * LINEAR, CONSTANT, CENTERED_INTERVAL, True),
    "weighted Matern, no zero": (MATERN * LINEAR, CONSTANT, rk.Box(1, 2), False),
    "centers, new degree": (gaussian(1) + poly(1), rk.Trend(2, 3), CENTERED_INTERVAL, True),
    "centers, old degree": (gaussian(1) + poly(2), rk.Trend(2, 3), CENTERED_INTERVAL, False),
    "three centers": (gaussian(1) + rk.Trend(2, 1) + rk.Trend(2, 2), rk.Trend(2, 3), REAL_LINE, True),
    "three centers, dependent": (gaussian(1) + rk.Trend(1, 1) + rk.Trend(1, 2), rk.Trend(1, 3), REAL_LINE, False),
    "centers, Matern": (MATERN + LINEAR, rk.Trend(2, 3), CENTERED_INTERVAL, False),
    "centers that are dates": (
        gaussian(1) + rk.Trend(2, 1.7e9, 1e4) + rk.Trend(2, 1.7e9 + 1e3, 1e4),
        rk.Trend(2, 1.7e9 + 2e3, 1e3),
        REAL_LINE,
        True,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_is_refinement_returns_expected_verdict_for_added_term(name):
    K, D, domain, expected = CASES[name]
    verdict = rk.is_refinement(K, K + D, domain)
    assert verdict.holds is expected, verdict


def test_is_refinement_compares_polynomials_after_change_of_center():
    shifted_line = rk.Trend(1, 1) + rk.Trend(1, -1)  # equals 2 + 2 x z
    assert rk.is_refinement(gaussian(1) + 2 * CONSTANT, gaussian(1) + shifted_line, CENTERED_INTERVAL)
    assert not rk.is_refinement(gaussian(1) + CONSTANT, gaussian(1) + shifted_line, CENTERED_INTERVAL)
    assert not rk.is_refinement(gaussian(1) + 3 * CONSTANT, gaussian(1) + shifted_line, CENTERED_INTERVAL)


def compute_min_squared_norm(K, D, X, jitter):
    """Return the smallest squared K-norm, on the grid `X`, of a function with norm 1 under the finite-rank `D`."""
    columns, weights = D.features(X.reshape(len(X), -1))
    values, vectors = np.linalg.eigh(weights)
    root = columns @ (vectors * np.sqrt(abs(values)))[:, values > 1e-12]
    lower = np.linalg.cholesky(K(X) + jitter * np.eye(len(root)))
    return np.linalg.svdvals(np.linalg.solve(lower, root))[-1] ** 2


def has_unbounded_norms(K, D, grids, jitters):
    """Return whether the smallest norm diverges along three successively finer grids, or None if that is unclear."""
    coarse, medium, fine = (compute_min_squared_norm(K, D, X, jitter) for X, jitter in zip(grids, jitters))
    if fine > 1e6:  # only the jitter keeps it finite
        return True
    if fine - medium < max(0.8 * (medium - coarse), 1e-3 * fine):
        return False
    return True if fine - medium > max(1.1 * (medium - coarse), 0.05 * fine) else None


def draw_finite_term(rng):
    center = rng.choice([0, 0.25, 0.5, 1])
    exponent = rng.choice([0.1, 1, 2, 3])
    return [
        rk.Cusp(center, exponent),
        features(lambda X: abs(X - center) ** exponent + np.exp(X)),
        features(lambda X: (X - 0.5) * abs(X - center)),
        features(lambda X: np.sin(np.pi * X)),
        rk.Trend(rng.integers(1, 3), center),
    ][rng.integers(5)]


def draw_output_matrix(rng):
    return [E1, E2, J, np.eye(2)][rng.integers(4)]


def test_is_refinement_matches_grid_norms_for_random_features(trial_count=30):
    rng = np.random.default_rng(0)
    atoms = [EXPONENTIAL, rk.Matern(1.5, 0.2), rk.Wendland(0.5), rk.Wendland(0.5, 1), bridge(1), bridge(0)]
    grids = [np.linspace(0, 1, count + 1) for count in (32, 64, 128)]
    outcomes = []
    for _ in range(trial_count):
        K = sum(atoms[rng.integers(len(atoms))] * draw_output_matrix(rng) for _ in range(2))
        K = K + draw_finite_term(rng) * draw_output_matrix(rng)
        D = draw_finite_term(rng) * draw_output_matrix(rng)
        holds = rk.is_refinement(K, K + D, UNIT_INTERVAL).holds
        expected = has_unbounded_norms(K, D, grids, [1e-9] * 3)
        assert holds is expected or None in (holds, expected), (K, D)
        outcomes.append(None if expected is None else holds)
    assert min(outcomes.count(True), outcomes.count(False)) > trial_count / 6


@pytest.mark.parametrize("kernel", [rk.Exponential(0.5), rk.Wendland(0.5), rk.Matern(1, 0.3), rk.Wendland(0.4, 1)])
def test_cusp_exponent_range_matches_grid_norms_in_two_inputs(kernel):
    nu = kernel.differentiability / 2
    axes = [np.linspace(0, 1, count + 1) for count in (4, 8, 16)]
    grids = [np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2) / 16 for axis in axes]
    square = rk.Box([0, 0], 1 / 16)
    for center in (0, 1 / 32):
        for exponent, expected in ((nu - 0.2, True), (nu + 0.3, False)):
            cusp = rk.Cusp(center, exponent)
            assert rk.is_refinement(kernel, kernel + cusp, square).holds is expected
            assert has_unbounded_norms(kernel, cusp, grids, [0, 0, 0]) is expected


def test_is_refinement_matches_grid_norms_for_weighted_densities(trial_count=16):
    rng = np.random.default_rng(0)
    weights = [poly(1), poly(2), LINEAR, poly(2, 0), rk.Trend(1, 1)]
    modes = [CONSTANT, LINEAR, poly(2, 0), cos(1), features(np.sin), rk.Trend(1, 1), CONSTANT + cos(0.5)]
    # The grids grow, and they become finer at the zeros of the weights.
    grids = [
        np.r_[
            np.arange(-6 * 2**level, 6 * 2**level, 0.5), np.add.outer([0, 1], 0.25 ** np.arange(1, level + 1)).ravel()
        ]
        for level in (1, 2, 3)
    ]
    outcomes = []
    for _ in range(trial_count):
        K = [gaussian(0.5), EXPONENTIAL][rng.integers(2)] * weights[rng.integers(len(weights))]
        D = modes[rng.integers(len(modes))]
        holds = rk.is_refinement(K, K + D, REAL_LINE).holds
        assert holds is has_unbounded_norms(K, D, grids, [1e-8, 1e-9, 1e-10]), (K, D)
        outcomes.append(holds)
    assert len(set(outcomes)) == 2
