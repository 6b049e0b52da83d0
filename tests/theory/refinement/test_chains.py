"""Chains of refinements and of coarsenings."""

import re
from itertools import pairwise

import numpy as np
import pytest
from support.refinement_cases import (
    CENTERED_INTERVAL,
    CONSTANT,
    MATERN,
    PLANE,
    REAL_LINE,
    UNIT_INTERVAL,
    UNIT_SQUARE,
    bridge,
    cos,
    gaussian,
    poly,
    sinc,
)

import rkspaces as rk

COUPLED_MATRIX = np.array([[2.0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("K", "domain", "options", "steps"),
    [
        (
            gaussian(1) * COUPLED_MATRIX,
            CENTERED_INTERVAL,
            {},
            ["add the constants", "add degree 1", "add degree 2", "add degree 3"],
        ),
        (poly(2), UNIT_SQUARE, {"steps": 2}, ["add degree 3", "add degree 4"]),
        (cos(2), REAL_LINE, {"steps": 2}, ["add the frequency 4", "add the frequency 6"]),
        (
            gaussian(1) + cos(2),
            REAL_LINE,
            {"frequencies": [3, 2, 0.5]},
            ["add the frequency 3", "add the frequency 0.5"],
        ),
        (sinc(1) * COUPLED_MATRIX, UNIT_INTERVAL, {"steps": 2}, ["widen the band 1 to 2", "widen the band 2 to 4"]),
        (
            gaussian(1) * np.ones((3, 3)),
            REAL_LINE,
            {"by": "outputs"},
            ["add an output direction to Gaussian(length_scale=1)"] * 2,
        ),
        (rk.CurlFree(gaussian(1)), PLANE, {"steps": 2}, ["add degree 1", "add degree 2"]),
        (rk.Transformed(gaussian(1), [1, 2]), UNIT_INTERVAL, {"steps": 1}, ["add the constants"]),
        (bridge(1), UNIT_INTERVAL, {"steps": 3}, ["add the constants", "add degree 1", "add a cusp at 0.5"]),
        (MATERN, UNIT_INTERVAL, {"steps": 2}, ["add a cusp at 0.5", "add a cusp at 0.914214"]),
        (rk.Matern(0.3) * COUPLED_MATRIX, UNIT_SQUARE, {"steps": 1}, ["add a cusp at [0.5, 0.5]"]),
        (rk.Wendland(0.5), CENTERED_INTERVAL, {"by": "cusps", "steps": 1}, ["add a cusp at 0"]),
        (gaussian(1), REAL_LINE, {"by": "cusps", "steps": 1, "exponent": 3}, ["add a cusp at 0"]),
        (CONSTANT, rk.Points([0, 1, 3]), {}, ["add degree 1", "add degree 2"]),
    ],
)
def test_refinements_take_expected_steps(K, domain, options, steps):
    chain = rk.refinements(K, domain, **options)
    assert chain[0] is K and list(chain.steps) == steps
    for smaller, larger in pairwise(chain):
        assert rk.is_refinement(smaller, larger, domain) and not rk.is_refinement(larger, smaller, domain)


@pytest.mark.parametrize(
    ("K", "domain", "options", "expected_last"),
    [
        (gaussian(1) + poly(18), CENTERED_INTERVAL, {"steps": 8}, gaussian(1) + poly(18).truncated(10)),
        (gaussian(1) + poly(1) + cos(1) + cos(2), REAL_LINE, {"steps": 9}, gaussian(1)),
        (rk.Fourier([1, -1, 2, -2], [1, 1, 3, 3]), REAL_LINE, {}, rk.Fourier([1, -1], [1, 1])),
        (MATERN + rk.Cusp(0.2) + rk.Cusp(0.6), UNIT_INTERVAL, {"by": "cusps"}, MATERN),
        (sinc(4), REAL_LINE, {"steps": 2}, sinc(1)),
        (MATERN * COUPLED_MATRIX, UNIT_INTERVAL, {}, None),
    ],
)
def test_coarsenings_reach_expected_kernel(K, domain, options, expected_last):
    chain = rk.coarsenings(K, domain, **options)
    assert len(chain) > 1 and (expected_last is None or chain[-1] == expected_last)
    for larger, smaller in pairwise(chain):
        assert rk.is_refinement(smaller, larger, domain) and not rk.is_refinement(larger, smaller, domain)


def test_chain_reason_explains_termination():
    for chain, pattern in [
        (rk.refinements(gaussian(1), rk.Points(np.linspace(0, 1, 200))), "there is none.*6.2"),
        (rk.refinements(MATERN, UNIT_INTERVAL, "degrees"), "every smooth function.*6.1 and 6.3"),
        (rk.refinements(MATERN, UNIT_INTERVAL, "cusps", exponent=1.6), "add a cusp at 0.5 fails"),
        (rk.refinements(gaussian(1), UNIT_INTERVAL, "bands"), "both contain functions with frequencies"),
        (rk.coarsenings(gaussian(1), REAL_LINE), "none to drop"),
    ]:
        assert len(chain) == 1 and re.search(pattern, chain.reason), chain
    with pytest.raises(ValueError, match="one of 'degrees'"):
        rk.refinements(gaussian(1), REAL_LINE, "degree")


def test_refinements_do_not_increase_fit_objective():
    """Proposition 6.5: the larger space contains the smaller, so its fit has no larger objective at any reg."""
    X = np.linspace(-1, 1, 40)
    for reg in 1e-2, 1e-6:
        objectives = [
            rk.RKHS(K).fit(X, abs(X), reg).report.objective for K in rk.refinements(gaussian(0.5), CENTERED_INTERVAL)
        ]
        assert (np.diff(objectives) < 1e-12).all() and objectives[-1] < objectives[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 101}, "steps is 101.* from 1 to 100"),
        ({"steps": 10**9}, "steps is 1000000000.* from 1 to 100"),
        ({"frequencies": np.arange(1, 102)}, "frequencies has 101 entries.*at most 100 steps"),
    ],
)
def test_refinements_reject_too_many_steps(options, message):
    with pytest.raises(ValueError, match=message):
        rk.refinements(gaussian(1), REAL_LINE, **options)


def test_refinements_reject_invalid_cusp_options():
    with pytest.raises(ValueError, match="exponent is 0"):
        rk.refinements(MATERN, UNIT_INTERVAL, "cusps", exponent=0)
    with pytest.raises(ValueError, match="derived kernel"):
        rk.refinements(rk.CurlFree(MATERN), UNIT_SQUARE, "cusps")


def test_refinements_accept_maximum_steps():
    chain = rk.refinements(sinc(1), REAL_LINE, steps=100)
    assert chain[-1] == sinc(2.0**100)


def test_refinements_support_matrix_valued_features():
    K = rk.Features(lambda X: np.stack([X, 2 * X], axis=1))
    chain = rk.refinements(K, CENTERED_INTERVAL, steps=2)
    assert chain[0] == K
    assert chain.steps == ("add the constants", "add degree 2")
