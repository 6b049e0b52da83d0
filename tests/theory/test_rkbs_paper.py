"""The numbered results of the RKBS paper, as properties of random functions. See docs/rkbs-paper.md."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import rkspaces as rk

UNIT_INTERVAL = rk.Box(0, 1)
SHEAR = np.array([[1.0, 2.0], [0.0, 1.0]])
COMPLEX_MATRIX = np.array([[1.0, 2j], [-0.5, 1 + 1j]])
EXPONENTS = pytest.mark.parametrize("p", [1, 1.5, 2, 3, np.inf])
ANY_KERNEL = pytest.mark.parametrize(
    "kernel",
    [
        rk.Exponential(0.3),
        rk.Gaussian(0.2) * COMPLEX_MATRIX,
        rk.Step() * SHEAR,
        rk.BrownianBridge(-1) * SHEAR - rk.Matern(1.5, 0.3),
        rk.WithGradient(rk.Gaussian(0.4)),
        rk.Exponential() * rk.Fourier([2.0], [1.0]),
    ],
    ids=repr,
)
ADMISSIBLE = pytest.mark.parametrize(
    "kernel",
    [
        rk.Exponential(0.3) * COMPLEX_MATRIX,
        rk.BrownianBridge(0.4) * SHEAR,
        rk.Wendland(),
        2 * rk.BrownianBridge(0.5) + rk.Wendland(),
        rk.Step(),
    ],
    ids=repr,
)


def compute_conjugate_exponent(p):
    if p == 1:
        return np.inf
    return 1 if p == np.inf else p / (p - 1)


def compute_row_norms(rows, p):
    return np.linalg.norm(rows, p, axis=1)


def generate_expansion_pairs(kernel, count=5):
    """Yield pairs of (centers, coef) for two outputs, with complex coefficients if `kernel` is complex."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        size = rng.integers(1, 9)
        coef = rng.normal(size=(2, size, 2)) + (0 if kernel.is_real else 1j * rng.normal(size=(2, size, 2)))
        yield tuple(zip(rng.uniform(0.02, 0.98, (2, size)), coef))


def test_definition_2_3_classifies_kernels():
    verdicts = [rk.RKBS(k).admissibility(UNIT_INTERVAL) for k in (rk.Exponential(), rk.Gaussian(), rk.Polynomial(2))]
    assert [[part.holds for part in verdict.parts.values()] for verdict in verdicts] == [
        [True, True, True, True],
        [True, True, True, False],
        [False, True, False, False],
    ]


@EXPONENTS
def test_inequality_2_bounds_interpolant_norm(p):
    kernel = rk.Gaussian(0.3) * SHEAR + rk.Exponential()
    nodes = [0.1, 0.5, 0.7]
    space = rk.RKBS(kernel, p)
    for (centers, coef), _ in generate_expansion_pairs(kernel):
        image = np.linalg.solve(kernel(nodes), kernel(nodes, centers) @ coef.ravel()).reshape(3, 2)
        assert (
            compute_row_norms(image, p).sum()
            <= space.lebesgue_function(nodes, centers).upper.max() * compute_row_norms(coef, p).sum()
        )


def test_formula_3_matches_dense_inverse():
    kernel = rk.Exponential() * SHEAR
    points = [0.1, 0.5, 0.7]
    inverse = rk.SchurInverse(rk.Exponential() * SHEAR)
    for point in points:
        inverse.append([point])
    assert_allclose(inverse.inverse(), np.linalg.inv(kernel(points)), atol=1e-12)


@ANY_KERNEL
def test_bilinear_form_9_has_reproducing_property_12(kernel):
    space = rk.RKBS(kernel)
    for (z, a), (x, b) in generate_expansion_pairs(kernel):
        f = space.function(z, a)
        g = space.dual.function(x, b)
        gram = np.kron(kernel(x, z), np.eye(2)) if kernel.is_scalar else kernel(x, z)
        assert space.pair(f, g) == approx(b.ravel() @ gram @ a.ravel())
        assert space.pair(f, space.dual.function(x[:1], b[:1])) == approx(f(x[:1])[0] @ b[0])
        assert space.pair(space.function(z[:1], a[:1]), g) == approx(a[0] @ g(z[:1])[0])
        assert space.pair(2j * f - f, g + 3j * g) == approx((2j - 1) * (1 + 3j) * space.pair(f, g))


@ANY_KERNEL
@EXPONENTS
def test_proposition_3_1_kappa_bounds_values(kernel, p):
    space = rk.RKBS(kernel, p)
    kappa = space.kappa(UNIT_INTERVAL, outputs=2)
    assert 0 < kappa.lower <= kappa.upper < 3 * kappa.lower
    for (centers, coef), _ in generate_expansion_pairs(kernel):
        f = space.function(centers, coef)
        assert f.norm() == approx(compute_row_norms(coef, p).sum())
        assert (
            compute_row_norms(f(np.r_[centers, np.linspace(0, 1, 101)]), compute_conjugate_exponent(p)).max()
            <= kappa.upper * f.norm() + 1e-12
        )


@ANY_KERNEL
@EXPONENTS
def test_inequality_13_is_attained_at_dual_norm(kernel, p):
    space = rk.RKBS(kernel, p)
    q = compute_conjugate_exponent(p)
    for first, second in generate_expansion_pairs(kernel, 3):
        f = space.function(*first)
        g = space.dual.function(*second)
        bounds = g.norm(UNIT_INTERVAL)
        assert bounds.upper == approx(bounds.lower, rel=1.1e-6)
        assert abs(space.pair(f, g)) <= f.norm() * bounds.upper * (1 + 1e-12)
        value = g(bounds.at)[0]
        weights = abs(value) == abs(value).max() if p == 1 else abs(value) ** (q - 1)
        extremal = space.function(bounds.at, [weights * np.exp(-1j * np.angle(value))])
        assert abs(space.pair(extremal, g)) == approx(extremal.norm() * bounds.lower)


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_theorem_4_4_fit_matches_minimum_norm_interpolant(p):
    space = rk.RKBS(rk.Gaussian(0.3) * SHEAR, p)
    nodes = [0, 0.3, 0.6]
    centers = np.linspace(-0.5, 1, 16)
    Y = np.random.default_rng(3).normal(size=(3, 2))
    f = space.fit(nodes, Y, reg=1e-3, loss="norm", centers=centers, tol=1e-8)
    assert_allclose(f(nodes), Y, atol=1e-6)
    assert f.norm() == approx(space.interpolate(nodes, Y, centers=centers).norm(), rel=1e-5)


@ADMISSIBLE
@EXPONENTS
def test_theorem_4_6_nodal_interpolant_has_minimum_norm(kernel, p):
    space = rk.RKBS(kernel, p)
    for (centers, coef), (nodes, _) in generate_expansion_pairs(kernel):
        alternative = space.function(centers, coef)
        assert space.interpolate(nodes, alternative(nodes)).norm() <= alternative.norm() * (1 + 1e-9)


@pytest.mark.parametrize(
    ("kernel", "domain"),
    [
        (rk.Gaussian(), UNIT_INTERVAL),
        (rk.Exponential(), rk.Reals(2)),
        (rk.Wendland(0.5), UNIT_INTERVAL),
        (rk.BrownianBridge(-0.5), UNIT_INTERVAL),
    ],
    ids=repr,
)
def test_lemma_4_5_witness_gives_smaller_norm(kernel, domain):
    space = rk.RKBS(kernel)
    *nodes, point = space.admissibility(domain).witness
    alternative = space.function([point], [1.0])
    assert space.interpolate(nodes, alternative(nodes)).norm() > 1.005 * alternative.norm()


@ADMISSIBLE
@pytest.mark.parametrize(("p", "loss"), [(1, "squared"), (2, "norm"), (3, "huber"), (np.inf, "squared")])
def test_theorem_4_7_extra_centers_do_not_reduce_objective(kernel, p, loss):
    rng = np.random.default_rng(1)
    space = rk.RKBS(kernel, p)
    X = rng.uniform(0.05, 0.95, 8)
    Y = rng.normal(size=(8, 2))
    options = {"reg": 0.01, "loss": rk.Huber(0.3) if loss == "huber" else loss}
    assert space.admissibility(UNIT_INTERVAL)
    f = space.fit(X, Y, **options)
    extended_fit = space.fit(X, Y, centers=np.r_[X, rng.uniform(size=20)], **options)
    assert f.report.objective == approx(extended_fit.report.objective, rel=2e-6)
    assert f.space_gap(X, Y, UNIT_INTERVAL).upper < 2e-6


@ADMISSIBLE
@EXPONENTS
def test_dual_nodal_interpolant_has_minimum_norm(kernel, p):
    space = rk.RKBS(kernel, p)
    for (centers, coef), (nodes, _) in generate_expansion_pairs(kernel):
        alternative = space.dual.function(centers, coef)
        g = space.dual.interpolate(nodes, alternative(nodes))
        assert_allclose(g(nodes), alternative(nodes), atol=1e-10)
        assert g.norm(UNIT_INTERVAL).upper == approx(
            compute_row_norms(alternative(nodes), compute_conjugate_exponent(p)).max()
        )
        assert g.norm(UNIT_INTERVAL).upper <= alternative.norm(UNIT_INTERVAL).upper * (1 + 1e-9)


def test_dual_representer_theorem_fails_without_a4():
    space = rk.RKBS(rk.Gaussian(0.3))
    nodes = [0, 0.3, 0.6]
    beta = space.lebesgue_constant(nodes, rk.Reals(1))
    signs = np.sign(np.linalg.solve(space.kernel(nodes), space.kernel(nodes, beta.at)))
    assert space.dual.interpolate(nodes, signs).norm(rk.Reals(1)).lower == approx(beta.lower, rel=1e-5)
    assert space.dual.interpolate([-0.3, *nodes, 0.9], [[0], *signs, [0]]).norm(rk.Reals(1)).upper < 0.7 * beta.lower


@EXPONENTS
def test_theorem_5_5_invertible_matrix_preserves_admissibility(p):
    nodes = [0.1, 0.2, 0.7]
    points = np.linspace(0, 1, 9)
    scalar = rk.Matern(1.5, 0.4)
    expected = rk.RKBS(scalar).lebesgue_function(nodes, points)
    assert_allclose(rk.RKBS(rk.Custom(scalar * COMPLEX_MATRIX), p).lebesgue_function(nodes, points), expected)
    assert rk.RKBS(rk.Exponential() * COMPLEX_MATRIX, p).admissibility(rk.Reals(1))
    assert not rk.RKBS(rk.Exponential() * np.ones((2, 2)), p).admissibility(rk.Reals(1))


@pytest.mark.parametrize("loss", ["squared", "norm"])
@pytest.mark.parametrize("p", [1, 2])
def test_theorem_6_2_relaxed_bound_encloses_optimum(p, loss):
    space = rk.RKBS(rk.Gaussian(0.3) * SHEAR, p)
    X = np.array([0, 0.3, 0.6])
    domain = rk.Box(-0.5, 1)
    Y = np.random.default_rng(2).normal(size=(3, 2))
    beta = space.lebesgue_constant(X, domain).upper
    f = space.fit(X, Y, reg=0.02, loss=loss)
    best = space.fit(X, Y, reg=0.02, loss=loss, domain=domain)
    bounds = f.relaxed_bound(X, Y, domain)
    assert bounds.lower <= best.report.objective < bounds.upper
    assert bounds.upper == approx(f.report.objective) == approx(beta * bounds.lower, rel=1e-5)
    assert f.report.objective <= space.fit(X, Y, reg=0.02 * beta, loss=loss, domain=domain).report.objective
    min_norm = space.interpolate(X, Y, centers=np.linspace(-0.5, 1, 16)).norm()
    bounds = space.interpolate(X, Y).relaxed_bound(X, Y, domain)
    assert bounds.lower <= min_norm <= bounds.upper


def test_rkbs_paper_page_cites_existing_tests():
    test_directory = Path(__file__).parent
    page = (test_directory.parents[1] / "docs" / "rkbs-paper.md").read_text(encoding="utf-8")
    source = "".join(file.read_text(encoding="utf-8") for file in test_directory.glob("test_rkbs_*.py"))
    names = re.findall(r"`(\w+)` \|$", page, re.MULTILINE)
    assert len(names) > 20 and [name for name in names if f"def test_{name}(" not in source] == []
