"""`is_universal` against derived verdicts, and against least-squares approximation on grids."""

import numpy as np
import pytest
from support.refinement_cases import (
    CENTERED_INTERVAL,
    CONSTANT,
    E1,
    E2,
    LINEAR,
    MATERN,
    OPAQUE,
    PLANE,
    REAL_LINE,
    UNIT_INTERVAL,
    UNIT_SQUARE,
    J,
    bridge,
    build_shifted_kernel,
    cos,
    curl,
    div,
    gaussian,
    jet,
    periodic,
    poisson,
    poly,
    sinc,
)

import rkspaces as rk

CASES = {
    "Gaussian": (gaussian(1), rk.Reals(5), True),
    "Wendland": (rk.Wendland(0.1), UNIT_SQUARE, True),
    "band": (sinc(1), REAL_LINE, True),
    "zero": (0 * gaussian(1), UNIT_INTERVAL, False),
    "polynomial": (poly(3) + cos(1) + rk.Cusp(0.5), UNIT_INTERVAL, False),
    "large polynomial": (poly(9), rk.Reals(12), False),
    "features": (rk.Features(np.tanh), REAL_LINE, False),
    "less than a period": (periodic(2), UNIT_SQUARE, True),
    "one period": (periodic(1), UNIT_INTERVAL, False),
    "one period and a line": (periodic(1) + LINEAR, UNIT_INTERVAL, True),
    "two periods and a line": (periodic(0.5) + LINEAR, UNIT_INTERVAL, False),
    "two periodic terms": (periodic(1) + periodic(np.sqrt(2)), REAL_LINE, False),
    "two periodic terms on a short box": (periodic(0.7) + periodic(0.9), UNIT_INTERVAL, None),
    "locally periodic": (periodic(1) * gaussian(5), REAL_LINE, True),
    "sphere": (poisson(2) + poly(2), UNIT_SQUARE, False),
    "disc": (poisson(3), UNIT_SQUARE, True),
    "bridge": (bridge(1), UNIT_INTERVAL, False),
    "bridge inside": (bridge(1), rk.Box(0.1, 0.9), True),
    "bridge and constants": (bridge(1) + CONSTANT, UNIT_INTERVAL, False),
    "bridge and lines": (bridge(1) + poly(1), UNIT_INTERVAL, True),
    "motion and constants": (bridge(0) + CONSTANT, UNIT_INTERVAL, True),
    "product with a zero": (gaussian(1) * LINEAR, PLANE, False),
    "product without a zero": (gaussian(1) * LINEAR, rk.Box(1, 2), True),
    "product and constants": (gaussian(1) * rk.Trend(1, 0.3) + CONSTANT, UNIT_INTERVAL, True),
    "product with a zero line": (gaussian(1) * rk.Monomials([[1, 0]], [1]), UNIT_SQUARE, False),
    "full matrix": (gaussian(1) * (J + E1), REAL_LINE, True),
    "singular matrix": (gaussian(1) * J + poly(2), UNIT_INTERVAL, False),
    "complementary matrices": (sinc(1) * J + MATERN * E2, PLANE, True),
    "disjoint bands": (sinc(1) * E1 + sinc(1) * cos(5) * E2, REAL_LINE, True),
    "curl-free": (curl(gaussian(1)), UNIT_SQUARE, False),
    "derivative": (curl(gaussian(1)), UNIT_INTERVAL, True),
    "Helmholtz": (curl(gaussian(1)) + div(MATERN), PLANE, True),
    "gradients": (jet(gaussian(1)), UNIT_INTERVAL, False),
    "disjoint images": (build_shifted_kernel(gaussian(1), 0, 2), UNIT_INTERVAL, True),
    "overlapping images": (build_shifted_kernel(gaussian(1), 0, 0.5), UNIT_INTERVAL, False),
    "images on the line": (build_shifted_kernel(gaussian(1), 0, 2), REAL_LINE, False),
    "projection": (rk.Transformed(gaussian(1), [[[1, 0]]]), UNIT_SQUARE, False),
    "anisotropic": (rk.Anisotropic(MATERN, [[1, 2], [0, 1]]), PLANE, True),
    "warped": (rk.Warped(gaussian(1), 0.1), REAL_LINE, True),
    "selected input": (MATERN.select_inputs([0]), UNIT_SQUARE, False),
    "additive": (MATERN.select_inputs([0]) + MATERN.select_inputs([1]) + poly(2), UNIT_SQUARE, False),
    "tensor product": (MATERN.select_inputs([0]) * gaussian(1).select_inputs([1]), PLANE, True),
    "part of a sphere": (rk.Spherical(MATERN), rk.Box([0, -60], [90, 60]), True),
    "sphere with poles": (rk.Spherical(MATERN), rk.Box([0, -90], [90, 90]), None),
    "opaque": (OPAQUE, CENTERED_INTERVAL, None),
    "opaque, singular matrix": (OPAQUE * J, CENTERED_INTERVAL, False),
    "many points": (gaussian(1), rk.Points(np.linspace(0, 1, 5000)), True),
    "few points": (poly(2), rk.Points([0, 1, 2]), True),
    "too many points": (poly(2), rk.Points([0, 1, 2, 3]), False),
}


@pytest.mark.parametrize("name", CASES)
def test_is_universal_returns_expected_verdict(name):
    K, domain, expected = CASES[name]
    verdict = rk.is_universal(K, domain)
    assert verdict.holds is expected, verdict
    if verdict.witness is not None:
        assert domain.contains(verdict.witness).all()
        assert len(np.unique(verdict.witness, axis=0)) == len(verdict.witness)
        eigenvalues = np.linalg.eigvalsh(K(verdict.witness))
        assert eigenvalues[0] <= 1e-13 * eigenvalues[-1]


def test_is_universal_matches_gram_rank_for_random_kernels(trial_count=60):
    """The grid contains all zeros and periods, so its Gram matrix is singular unless K is universal."""
    rng = np.random.default_rng(0)
    rough = rk.Exponential(0.5)
    atoms = [rough, rough * LINEAR, rough * rk.Cusp(0.5), bridge(1), bridge(0), bridge(1) * cos(2), CONSTANT, poly(1)]
    atoms += [periodic(1, 0.1), periodic(0.5, 0.1), periodic(1.5, 0.1), cos(3)]
    matrices = [E1, E2, J, np.eye(2)]
    x = np.linspace(0, 1, 25)
    outcomes = []
    for _ in range(trial_count):
        K = sum(atoms[rng.integers(len(atoms))] * matrices[rng.integers(4)] for _ in range(3))
        holds = rk.is_universal(K, UNIT_INTERVAL).holds
        assert holds in (None, bool(np.linalg.eigvalsh(K(x))[0] > 1e-9)), K
        outcomes.append(holds)
    assert min(outcomes.count(True), outcomes.count(False)) > trial_count / 5 > outcomes.count(None)


def test_refinement_of_universal_kernel_is_universal():
    """Proposition 6.5."""
    assert all(rk.is_universal(K, UNIT_INTERVAL) for K in rk.refinements(MATERN, UNIT_INTERVAL, steps=2))


def test_is_universal_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="K is 'Gaussian'"):
        rk.is_universal("Gaussian", REAL_LINE)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        rk.is_universal(rk.Step(), REAL_LINE)
