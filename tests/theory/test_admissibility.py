"""Verdicts on (A1) to (A4)."""

import numpy as np
import pytest
from support.certificate_cases import SHEAR, UNIT_INTERVAL

import rkspaces as rk


def test_admissibility_does_not_accept_violation_on_tiny_interval():
    assert rk.RKBS(rk.BrownianBridge(-1)).admissibility(rk.Box(0.5, 0.5 + 1e-7)).holds is not True
    assert rk.RKBS(rk.BrownianBridge(0)).admissibility(rk.Box(0.5, 0.5 + 1e-7))


@pytest.mark.parametrize(
    ("kernel", "domain", "expected"),
    [
        (rk.Step() * SHEAR, rk.Reals(1), "++++"),
        (rk.Exponential() * rk.Fourier([2.0], [1.0]), rk.Reals(1), "++++"),
        (rk.Exponential(), rk.Points(np.arange(5000.0)), "++++"),
        (rk.Exponential(), rk.Points([[0, 0], [1, 2], [2, 4], [5, 10]]), "++++"),
        (rk.Gaussian(1e4), rk.Reals(1), "+++-"),
        (rk.Gaussian(1e-4), UNIT_INTERVAL, "+++-"),
        (rk.Gaussian(5), rk.Points(np.arange(500.0)), "+++-"),
        (rk.Matern(1.5) * np.diag([1, 0]) + rk.Wendland() * np.diag([0, 1]), rk.Reals(3), "+++-"),
        (rk.Sinc(2), UNIT_INTERVAL, "+++-"),
        (rk.Sinc(2), rk.Reals(1), "++?-"),
        (rk.Cosine(2), UNIT_INTERVAL, "-+--"),
        (rk.Periodic(1.5), UNIT_INTERVAL, "+++-"),
        (rk.Periodic(0.5), UNIT_INTERVAL, "-+--"),
        (rk.DivergenceFree(rk.Gaussian()), rk.Reals(2), "+++-"),
        (rk.Polynomial(2), rk.Reals(2), "----"),
        (rk.Exponential() * np.ones((2, 2)), UNIT_INTERVAL, "-+-?"),
        (rk.Exponential() + rk.Exponential(3), UNIT_INTERVAL, "++++"),
        (rk.Exponential() + rk.Constant(), rk.Reals(1), "++++"),
        (rk.Matern(0.3) * rk.Exponential() + rk.Exponential(3), rk.Reals(1), "++++"),
        (rk.Matern(0.51), UNIT_INTERVAL, "+++-"),
        (rk.Exponential() + 2 * rk.BrownianBridge(), UNIT_INTERVAL, "++++"),
        (rk.Exponential() + 2.1 * rk.BrownianBridge(), UNIT_INTERVAL, "+++-"),
        (rk.Exponential() + 50 * rk.BrownianBridge(0), rk.Box(0, 1), "+++-"),
        (rk.Exponential() * rk.Cosine(0.377), rk.Reals(1), "++++"),
        (rk.Exponential() * rk.Cosine(0.38), rk.Reals(1), "+++-"),
        (rk.Exponential() * rk.Cosine(0.41), UNIT_INTERVAL, "++++"),
        (rk.Exponential() * rk.Cosine(0.44), UNIT_INTERVAL, "+++-"),
        (rk.Exponential() * np.diag([1, 0]) + rk.Exponential(3) * np.diag([0, 1]), rk.Reals(1), "++++"),
        (rk.Exponential() * np.diag([1, 0]) + rk.BrownianBridge() * np.diag([0, 1]), rk.Box(0.1, 0.9), "++++"),
        (rk.Wendland() * np.diag([1, 0]) + rk.BrownianBridge(0) * np.diag([0, 1]), rk.Box(0.1, 0.9), "+++-"),
        (rk.Custom(rk.Exponential()), rk.Points(np.arange(40.0)), "?+++"),
        (rk.Custom(rk.Exponential()), UNIT_INTERVAL, "????"),
        (rk.Custom(rk.Gaussian()), rk.Reals(1), "???-"),
    ],
    ids=repr,
)
def test_admissibility_returns_expected_verdicts(kernel, domain, expected):
    space = rk.RKBS(kernel)
    verdict = space.admissibility(domain)
    assert "".join({True: "+", False: "-", None: "?"}[part.holds] for part in verdict.parts.values()) == expected
    weakest_symbol = min(expected, key="-?+".index)
    assert verdict.holds is {"-": False, "?": None, "+": True}[weakest_symbol]
    if (witness := verdict.parts["A4"].witness) is not None:
        assert domain.contains(witness).all()
        assert space.lebesgue_function(witness[:-1], witness[-1:]).lower > 1


def test_admissibility_supports_matrix_valued_custom_kernel():
    kernel = rk.Custom(rk.Exponential() * SHEAR)
    assert rk.RKBS(kernel, p=1).admissibility(rk.Points([0, 0.5, 2])).holds is True


def compute_max_row_excess(kernel, x):
    """Return the largest leave-one-out Lebesgue function on the grid `x`, minus 1, in units of the squared spacing."""
    precision = np.linalg.inv(kernel(x))
    return (abs(precision).sum(axis=1) / precision.diagonal() - 2).max() / (x[1] - x[0]) ** 2


def draw_markov_sum(rng, family):
    exponential = rk.Exponential(10 ** rng.uniform(-1, 0.7))
    match family:
        case "mixture":
            return exponential + rng.uniform(0, 9) * rk.Matern(rng.uniform(0.1, 0.5), 2.0) + 3 * rk.Constant()
        case "cosine":
            return exponential * rk.Cosine(rng.uniform(0.3, 0.5) / exponential.length_scale)
    weight = 10 ** rng.uniform(-0.3, 1.5) / exponential.length_scale
    return exponential + weight * rk.BrownianBridge(rng.choice([0, 1, rng.random()]))


@pytest.mark.parametrize("family", ["mixture", "cosine", "bridge"])
def test_admissibility_of_markov_sums_matches_fine_grid(family, trial_count=10):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(trial_count):
        kernel = draw_markov_sum(rng, family)
        low = rng.choice([0, rng.uniform(0, 0.4)])
        high = rng.choice([1, rng.uniform(0.6, 1)])
        space = rk.RKBS(kernel)
        verdict = space.admissibility(rk.Box(low, high))
        coarse, fine = (compute_max_row_excess(kernel, np.linspace(low, high, count)) for count in (61, 121))
        assert verdict.holds is bool(2 * fine - coarse < 1e-6), kernel  # the limit, by Richardson extrapolation
        if verdict.witness is not None:
            assert space.lebesgue_function(verdict.witness[:-1], verdict.witness[-1:]).lower > 1
        outcomes.append(verdict.holds)
    assert any(outcomes) and all(outcomes) == (family == "mixture")


@pytest.mark.parametrize("p", [1.5, 2, np.inf])
def test_admissible_diagonal_kernel_has_bounded_lebesgue_function(p):
    rng = np.random.default_rng(1)
    scalar_kernels = [rk.Exponential(0.1), rk.Exponential(5), rk.BrownianBridge(0.4)]
    space = rk.RKBS(sum(kernel * np.diag(row) for kernel, row in zip(scalar_kernels, np.eye(3))), p)
    assert space.admissibility(rk.Box(0.01, 1))
    for node_count in (1, 2, 5):
        nodes = rng.uniform(0.01, 1, node_count)
        assert space.lebesgue_function(nodes, np.linspace(0.01, 1, 30)).lower.max() < 1 + 1e-9
