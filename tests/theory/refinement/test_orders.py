"""The order on matrices and on measures, and augmentation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.refinement_cases import (
    CENTERED_INTERVAL,
    E1,
    E2,
    REAL_LINE,
    J,
    compute_affine_features,
    cos,
    gaussian,
    poly,
)

import rkspaces as rk

COUPLED_MATRIX = np.array([[2.0, 1], [1, 1]])


def test_matrix_order_matches_pseudoinverse_condition():
    """Proposition 4.4: ran A lies in ran B, and there the inverse of B, projected back, is that of A."""
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(200):
        a, d = (rng.integers(-1, 2, (3, rng.integers(1, 3))) * np.exp(1j * np.arange(3))[:, None] for _ in range(2))
        A = a @ a.conj().T
        B = d @ d.conj().T + A * rng.choice([1, 1, 1, 0.5])
        pseudoinverse_A, pseudoinverse_B = (np.linalg.pinv(M, rcond=1e-10, hermitian=True) for M in (A, B))
        outcomes.append(
            np.allclose(B @ pseudoinverse_B @ A, A)
            and np.allclose(A @ pseudoinverse_A @ pseudoinverse_B @ A, pseudoinverse_A @ A)
        )
        assert rk.matrix_order(A, B).holds is outcomes[-1]
    assert 40 < sum(outcomes) < 160


@pytest.mark.parametrize(
    ("A", "B", "expected"),
    [
        (E1, COUPLED_MATRIX, True),
        (2 * E1, COUPLED_MATRIX, False),
        (1, 2, False),
        (0, 2, True),
        (J, J + 1e-12 * E1, None),
    ],
)
def test_matrix_order_returns_expected_verdict(A, B, expected):
    assert rk.matrix_order(A, B).holds is expected


@pytest.mark.parametrize(
    ("A", "message"), [([[1, 1], [0, 1]], "symmetric"), ([[0, 1], [1, 0]], "eigenvalue -1"), (np.eye(3), "must agree")]
)
def test_matrix_order_rejects_invalid_matrices(A, message):
    with pytest.raises(ValueError, match=message):
        rk.matrix_order(A, J)


def compute_power_feature(X, t):
    return X[:, 0] ** t


@pytest.mark.parametrize(
    ("nodes", "matrices", "expected"),
    [
        ([1, 2, 3], [COUPLED_MATRIX, J, E2], True),
        ([2, 1, 1], [J, E1, E2], True),
        ([1, 2], [2 * E1, J], False),
        ([1, 3], [E1, J], False),
    ],
)
def test_measure_order_matches_is_refinement(nodes, matrices, expected):
    mu = rk.DiscreteMeasure([1, 2], [E1, J])
    nu = rk.DiscreteMeasure(nodes, matrices)
    assert rk.measure_order(mu, nu).holds is expected
    for build_kernel in (
        lambda measure: measure.kernel(),
        lambda measure: measure.kernel(cos),
        lambda measure: measure.feature_kernel(compute_power_feature),
    ):
        assert rk.is_refinement(build_kernel(mu), build_kernel(nu), CENTERED_INTERVAL).holds is expected


def test_measure_order_does_not_imply_refinement_of_dependent_kernels():
    mu = rk.DiscreteMeasure([1], [1])
    nu = rk.DiscreteMeasure([1, 2], [1, 1])
    assert rk.measure_order(mu, nu) and not rk.is_refinement(mu.kernel(gaussian), nu.kernel(gaussian), REAL_LINE)


def test_discrete_measure_builds_kernel_and_rejects_indefinite_mass():
    mu = rk.DiscreteMeasure([1, 2], [E1, J])
    X = np.array([0.5, 2.0])
    assert_allclose(
        mu.feature_kernel(compute_power_feature)(X), np.kron(np.outer(X, X), E1) + np.kron(np.outer(X, X) ** 2, J)
    )
    with pytest.raises(ValueError, match=r"matrices\[1\] has the eigenvalue"):
        rk.DiscreteMeasure([1, 2], [E1, -J])


def test_augment_preserves_leading_block_of_inverse():
    """Proposition 3.5."""
    coupling = np.array([[1.0, 2j], [-1, 0.5]])
    X = np.linspace(-1, 1, 7)[:, None]
    B = rk.augment_matrix(COUPLED_MATRIX, [3, 0.5], coupling)
    assert_allclose(np.linalg.inv(B)[:2, :2], np.linalg.inv(COUPLED_MATRIX), atol=1e-12)

    def compute_new_features(X):
        return np.hstack([abs(X), np.maximum(X, 0) ** 2])

    G = rk.augment(
        rk.Features(compute_affine_features, COUPLED_MATRIX),
        compute_new_features,
        CENTERED_INTERVAL,
        weights=[3, 0.5],
        coupling=coupling,
    )
    features = np.hstack([compute_affine_features(X), compute_new_features(X)])
    assert_allclose(G(X), features @ B @ features.T, atol=1e-12)


def test_augment_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="must be independent.*false"):
        rk.augment(poly(1), np.abs, rk.Points([1, 2, 3]))
    with pytest.raises(ValueError, match="must be finite-dimensional"):
        rk.augment(gaussian(1), np.abs, CENTERED_INTERVAL)
    with pytest.raises(ValueError, match=r"must be \(2, 1\)"):
        rk.augment(poly(1), np.abs, CENTERED_INTERVAL, coupling=[1.0])


def test_augment_supports_complex_matrix_valued_features():
    def compute_old_features(X):
        return np.stack([np.ones_like(X), 1j * X], axis=1)

    def compute_new_features(X):
        return np.stack([X**2, 1j * X**3], axis=1)

    X = np.linspace(-1, 1, 5)[:, None]
    G = rk.augment(rk.Features(compute_old_features), compute_new_features, CENTERED_INTERVAL, coupling=[[0.5]])
    features = np.concatenate([compute_old_features(X), compute_new_features(X)], axis=2).reshape(10, 2)
    assert_allclose(G(X), features @ [[1.25, 0.5], [0.5, 1]] @ features.conj().T, atol=1e-12)
