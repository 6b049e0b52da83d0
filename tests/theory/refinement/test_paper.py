"""The results, corrections and experiments of the refinement paper that no other test covers."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.refinement_cases import (
    CENTERED_INTERVAL,
    CONSTANT,
    E1,
    E2,
    LINEAR,
    NAMED_CASES,
    NUMBERED_CASES,
    REAL_LINE,
    J,
    compute_quadratic_features,
    cos,
    gaussian,
    poly,
    sinc,
)

import rkspaces as rk

ROOT = Path(__file__).parents[3]
X = np.linspace(-1, 1, 9)[:, None]
COUPLED_MATRIX = np.array([[2.0, 1], [1, 1]])


def test_lemma_3_2_norm_equals_minimum_coefficient_norm():
    def compute_features(X):
        return np.hstack([compute_quadratic_features(X), 1 + X])

    values = compute_features(X) @ [1, -2, 3, 0.5]
    norm = rk.RKHS(rk.Features(compute_features)).interpolate(X, values).norm()
    assert_allclose(norm, np.linalg.norm(np.linalg.pinv(compute_features(X)) @ values))


def test_theorem_3_3_feature_isometry_gives_refinement():
    isometry = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 2)))[0]
    for scale, expected in ([1, 1], True), ([1, 0.9], False):
        K = rk.Features(lambda X, scale=scale: compute_quadratic_features(X) @ (isometry * scale))
        assert rk.is_refinement(K, rk.Features(compute_quadratic_features), CENTERED_INTERVAL).holds is expected


def test_proposition_3_4_features_factorize_finite_rank_kernel():
    K = poly(1) * COUPLED_MATRIX + cos(3) * E1
    values, weights = K.features(X)
    assert_allclose(values @ weights @ values.T, K(X), atol=1e-12)
    assert np.linalg.matrix_rank(np.hstack([K(X), values @ weights])) == np.linalg.matrix_rank(K(X)) == 6


@pytest.mark.parametrize(("masses", "expected"), [([1, 2, 5], True), ([1, 3, 5], False), ([1, 0, 5], False)])
def test_theorem_4_1_refinement_preserves_scalar_masses(masses, expected):
    def compute_features(X, t):
        return np.hstack([np.exp(t * X), t * X**2])[:, :, None]

    mu = rk.DiscreteMeasure([1, 2], [1, 2])
    nu = rk.DiscreteMeasure([1, 2, 3], masses)
    assert rk.measure_order(mu, nu).holds is expected
    assert (
        rk.is_refinement(
            mu.feature_kernel(compute_features), nu.feature_kernel(compute_features), CENTERED_INTERVAL
        ).holds
        is expected
    )


def test_lemma_4_3_measure_kernel_has_expected_norm():
    mu = rk.DiscreteMeasure([-2, 3], [COUPLED_MATRIX, J])
    coef = np.array([[1, 2j], [-1, 0.5]])
    assert np.linalg.eigvalsh(mu.kernel(lambda t: gaussian(abs(t)))(X))[0] > -1e-12
    amplitudes = np.einsum("jst,jt->js", mu.matrices, coef)
    f = rk.RKHS(mu.kernel()).interpolate(X, np.exp(1j * X * mu.nodes.T) @ amplitudes)
    assert_allclose(f.norm() ** 2, np.vdot(coef, amplitudes).real)


def test_proposition_5_4_spectral_parts_refine_independently():
    for continuous, is_continuous_refined in (sinc(2), True), (2 * sinc(2), False):
        for singular, is_singular_refined in (cos(1) + CONSTANT, True), (2 * cos(1), False):
            assert rk.is_refinement(sinc(1) + cos(1), continuous + singular, REAL_LINE).holds is (
                is_continuous_refined and is_singular_refined
            )


def test_proposition_5_9_condition_is_not_sufficient():
    K, G, *_ = NUMBERED_CASES["35"]
    assert_allclose(K(X)[1::2, 1::2], G(X)[1::2, 1::2])
    assert not rk.is_refinement(K, G, REAL_LINE)
    assert not rk.is_refinement(K, rk.Transformed(gaussian(1), [1, 2]), REAL_LINE)


def test_theorem_5_10_partial_sums_form_chain():
    terms = [gaussian(1) * COUPLED_MATRIX, LINEAR * (J + E1), cos(2) * (J + E2)]
    assert all(rk.is_refinement(sum(terms[:k]), sum(terms[: k + 1]), CENTERED_INTERVAL) for k in (1, 2))
    assert not rk.is_refinement(sum(terms[:2]), sum(terms) + LINEAR * E2, CENTERED_INTERVAL)
    assert rk.is_refinement(gaussian(1) * E1 + LINEAR * J, sum(terms), CENTERED_INTERVAL)


def test_proposition_6_5_requires_universal_kernel():
    fit = rk.RKHS(CONSTANT).fit(X, X**2, 1e-9).refine(poly(1), CENTERED_INTERVAL)
    assert abs(fit(X) - X**2).max() > 0.5


def test_transformed_gram_is_indefinite_with_swapped_arguments():
    gram = rk.Transformed(gaussian(1), [1, 2])([0.0, 1.0])
    center_first = gram.reshape(2, 2, 2, 2).transpose(2, 1, 0, 3).reshape(4, 4)
    assert np.linalg.eigvalsh(gram)[0] > -1e-12
    assert_allclose(np.linalg.eigvalsh(center_first)[0], -0.148166, atol=1e-6)


@pytest.mark.parametrize("index", [0, 1])
def test_experiment_errors_match_dense_solution(index, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "refinement_experiments.py"))
    experiment = example["EXPERIMENTS"][index]
    rng = np.random.default_rng(0)
    target, _, kernel = experiment.draw_problem(2, rng)
    x = rng.uniform(-1, 1, 20)
    nodes = example["NODES"]
    fit = kernel(nodes, x) @ np.linalg.solve(kernel(x) + 20 * 0.01 * np.eye(40), target(x).ravel())
    squared_error, squared_norm = (
        example["WEIGHTS"] @ (v**2).sum(1) for v in (fit.reshape(-1, 2) - target(nodes), target(nodes))
    )
    actual = example["compute_min_error"](kernel, x, target(x), target(nodes), [0.01])
    assert_allclose(actual, squared_error / squared_norm, rtol=1e-6)
    example["print_tables"](experiment, np.tile([0.03, 0.01], (3, 4, 5, 1)) + 1e-6 * rng.random((3, 4, 5, 2)))
    assert f"mean gain 0.0200; the paper's is {(0.0119, 0.0449)[index]}" in capsys.readouterr().out


@pytest.mark.parametrize(("index", "run_count", "expected_gain"), [(0, 3, 0.0119), (1, 2, 0.0449)])
def test_experiment_reproduces_mean_gain(index, run_count, expected_gain):
    """Section 7, with `run_count` runs in each of the 12 groups. The gains are heavy-tailed, hence the factor of 2."""
    example = runpy.run_path(str(ROOT / "examples" / "refinement_experiments.py"))
    experiment = example["EXPERIMENTS"][index]
    gains = example["compute_gains"](experiment, example["simulate_errors"](experiment, seed=0, runs=run_count))
    assert expected_gain / 2 < np.nanmean(gains) < 2 * expected_gain
    assert np.count_nonzero(gains > 0) > 2 * np.count_nonzero(gains < 0)


def test_refinement_paper_page_cites_existing_tests():
    page = (ROOT / "docs" / "refinement-paper.md").read_text(encoding="utf-8")
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    test_cells = re.findall(r"\| (`[^|]*`) \|$", page, re.MULTILINE)
    for name in re.findall("`(.*?)`", " ".join(test_cells)):
        assert f"def test_{name}(" in code or name[len("case[") : -1] in NUMBERED_CASES | NAMED_CASES, name
