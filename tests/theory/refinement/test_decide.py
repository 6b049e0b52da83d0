"""`is_refinement` against analytically derived verdicts, and against direct comparisons of the norms."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.refinement_cases import (
    CENTERED_INTERVAL,
    CONSTANT,
    E1,
    E2,
    NAMED_CASES,
    NUMBERED_CASES,
    REAL_LINE,
    UNIT_INTERVAL,
    J,
    cos,
    gaussian,
    poly,
)

import rkspaces as rk
from rkspaces.kernels.spectrum import Density

CASES = NUMBERED_CASES | NAMED_CASES


@pytest.mark.parametrize("name", CASES)
def test_is_refinement_returns_expected_verdict(name):
    K, G, domain, expected = CASES[name]
    verdict = rk.is_refinement(K, G, domain)
    assert verdict.holds is expected, verdict
    if verdict.witness is not None:
        assert domain.contains(verdict.witness).all()
        assert np.linalg.eigvalsh((G - K)(verdict.witness))[0] < -1e-12 * abs(G(verdict.witness)).max()


@pytest.mark.parametrize("name", NUMBERED_CASES)
def test_is_refinement_is_invariant_to_output_units(name):
    K, G, domain, expected = NUMBERED_CASES[name]
    has_matrices = K.get_block_size(1) == 2 and K.terms[0].matrix.ndim
    units = np.diag([1e-7, 1e6])

    def rescale_kernel(kernel):
        terms = (atom * (units @ matrix @ units if has_matrices else 1e-30 * matrix) for atom, matrix in kernel.terms)
        return sum(terms)

    assert rk.is_refinement(rescale_kernel(K), rescale_kernel(G), domain).holds is expected


@pytest.mark.parametrize("name", ["5", "35"])
def test_is_refinement_returns_small_witness_for_indefinite_difference(name):
    assert len(rk.is_refinement(*NUMBERED_CASES[name][:3]).witness) <= 4


def test_undecided_verdict_rejects_bool_conversion():
    with pytest.raises(ValueError, match="undecided"):
        bool(rk.is_refinement(*NAMED_CASES["feature and Gaussian"][:3]))


def are_norms_equal(old_gram, new_gram):
    """Return whether each column of `old_gram` lies in the range of `new_gram`, with the same inner products."""
    solution = np.linalg.pinv(new_gram, rcond=1e-11, hermitian=True) @ old_gram
    return all(np.allclose(left @ solution, old_gram, atol=1e-6 * abs(old_gram).max()) for left in (new_gram, old_gram))


def draw_gaussian_matrix(rng, *shape, dtype=float):
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is complex else 0)


def draw_semidefinite_matrix(rng, order, rank, dtype=float):
    root = np.linalg.qr(draw_gaussian_matrix(rng, order, rank, dtype=dtype))[0] * rng.uniform(0.5, 2, rank)
    return root @ root.conj().T


def draw_feature_map(rng, output_count, count, dtype):
    mixing = draw_gaussian_matrix(rng, 6, output_count * count, dtype=dtype)
    return lambda X: (np.cos(X * np.arange(6) + 1) @ mixing).reshape(len(X), output_count, count)


@pytest.mark.parametrize("seed", range(4))
def test_is_refinement_matches_norms_for_random_features(seed):
    rng = np.random.default_rng(seed)
    outcomes = []
    for _ in range(60):
        output_count = rng.integers(1, 4)
        count = rng.integers(2, 6)
        dtype = (float, complex)[rng.integers(2)]
        phi, psi = (draw_feature_map(rng, output_count, count, dtype) for _ in range(2))
        A, B = (draw_semidefinite_matrix(rng, count, rng.integers(1, count + 1), dtype) for _ in range(2))
        K = rk.Features(phi, A)
        G = [
            rk.Features(phi, A + B),
            rk.Features(phi, B),
            K + rk.Features(psi, B),
            rk.Features(lambda X, phi=phi: phi(X)[:, :, ::-1], (A + B)[::-1, ::-1]),
            K + poly(rng.integers(3)) * draw_semidefinite_matrix(rng, output_count, 1),
        ][rng.integers(5)]
        X = np.linspace(0, 3, rng.integers(1, 7)) + 0.1 * rng.random()
        verdict = rk.is_refinement(K, G, rk.Points(X))
        outcomes.append(verdict.holds)
        assert verdict.holds is are_norms_equal(K(X), G(X)), verdict
    assert 10 < sum(outcomes) < 50


def draw_modal_kernel(rng, output_count):
    atoms = [
        CONSTANT,
        poly(1),
        poly(2, 0),
        rk.Monomials([1], [1]),
        cos(2),
        cos(4),
        rk.Fourier([2], [1]),
        cos(2) * poly(1),
    ]
    vectors = rng.choice([-1, 1, 2], (rng.integers(1, 4), output_count))
    return sum(atoms[rng.integers(len(atoms))] * np.outer(v, v) for v in vectors)


def test_is_refinement_matches_norms_for_random_modes():
    rng = np.random.default_rng(0)
    outcomes = []
    X = np.linspace(-2, 2, 25)
    for _ in range(120):
        output_count = rng.integers(1, 4)
        K = draw_modal_kernel(rng, output_count)
        G = draw_modal_kernel(rng, output_count) + (K if rng.random() < 0.8 else K * 0.5)
        expected = are_norms_equal(K(X), G(X))
        outcomes.append(expected)
        for domain in rk.Box(-2, 2), rk.Points(X):
            assert rk.is_refinement(K, G, domain).holds is expected, (K, G, domain)
    assert 20 < sum(outcomes) < 100


def test_is_refinement_matches_norms_for_polynomial_fields():
    rng = np.random.default_rng(1)
    outcomes = []
    X = rng.uniform(-1, 1, (20, 2))
    bases = [rk.Monomials([a], [1]) for a in [(0, 0), (1, 0), (1, 1), (2, 0), (0, 2)]] + [poly(2), cos([2, 1])]
    lifts = [rk.CurlFree, rk.DivergenceFree, lambda k: k * E1, lambda k: k * J]
    for _ in range(80):
        K, D = (sum(lifts[rng.integers(4)](bases[rng.integers(1, 7)]) for _ in range(2)) for _ in range(2))
        expected = are_norms_equal(K(X), (K + D)(X))
        outcomes.append(expected)
        assert rk.is_refinement(K, K + D, rk.Box([-1, -1], 1)).holds is expected, (K, D)
    assert 10 < sum(outcomes) < 70


def test_is_refinement_agrees_on_extended_scalar_kernel():
    """Proposition 3.6: a point of the extended kernel is a point and a vector of outputs."""
    rng = np.random.default_rng(2)
    X = np.array([-1.0, 0.0, 0.5, 1.0])
    pairs = rk.Points(np.column_stack([np.repeat(X, 3), rng.normal(size=(12, 2))]))

    def build_extended_kernel(K):
        def compute_gram(P, Q):
            return np.einsum("is,isjt,jt->ij", P[:, 1:], K(P[:, 0], Q[:, 0]).reshape(len(P), 2, -1, 2), Q[:, 1:])

        return rk.Custom(compute_gram)

    K = poly(1) * E1 + CONSTANT * E2
    for D, expected in (poly(1, 0) * J, True), (CONSTANT * J, False), (poly(2, 0) * np.eye(2), True):
        assert rk.is_refinement(K, K + D, rk.Points(X)).holds is expected
        assert rk.is_refinement(build_extended_kernel(K), build_extended_kernel(K + D), pairs).holds is expected


@pytest.mark.parametrize(
    "kernel",
    [gaussian(0.7), rk.Matern(1.5, 2.0), rk.Matern(2.3, 0.8), rk.Sinc(2.0), rk.PoissonRadial(3, 0.5)],
    ids=repr,
)
def test_declared_density_reproduces_kernel(kernel):
    ((density, weight),) = kernel.spectrum(1)
    max_frequency = min(density.outer[0], 60)
    frequencies = (np.arange(3000) + 0.5) * max_frequency / 3000
    values = weight * np.exp([density.log_value(np.array([w])) for w in frequencies])
    r = np.array([0, 0.4, 1.3])
    np.testing.assert_allclose(
        np.cos(np.outer(r, frequencies)) @ values * max_frequency / 1500, kernel(r, [0])[:, 0], atol=1e-4
    )


def test_is_refinement_uses_spectrum_of_user_atom():
    @dataclass(frozen=True, eq=False, repr=False)
    class Cauchy(rk.Atom):
        def tile(self, X, Z):
            return 1 / (1 + (X - Z.T) ** 2)

    class CauchyWithSpectrum(Cauchy):
        def spectrum(self, dimension):
            return ((Density.with_full_support(self.key, dimension, rough=False), 1.0),)

    assert rk.is_refinement(Cauchy(), Cauchy() + poly(2), CENTERED_INTERVAL).holds is None
    assert rk.is_refinement(CauchyWithSpectrum(), CauchyWithSpectrum() + poly(2), CENTERED_INTERVAL).holds is True
    assert rk.is_refinement(CauchyWithSpectrum(), CauchyWithSpectrum() + gaussian(1), CENTERED_INTERVAL).holds is False


@pytest.mark.parametrize(
    ("K", "G", "domain", "error", "message"),
    [
        (gaussian(1), "poly", REAL_LINE, TypeError, "G is 'poly'"),
        (gaussian(1), gaussian(1), (0, 1), TypeError, "must be rk.Box"),
        (gaussian(1) * J, gaussian(1) * np.eye(3), REAL_LINE, ValueError, "K has 2 outputs and G has 3"),
        (rk.BrownianBridge(), gaussian(1), REAL_LINE, ValueError, r"defined on \[0, 1\]"),
        (gaussian(1), rk.BrownianBridge(), rk.Box(0, 1.001), ValueError, r"defined on \[0, 1\]"),
        (gaussian([1, 2]), gaussian(1), UNIT_INTERVAL, ValueError, "2 entries"),
        (rk.Step(), gaussian(1), REAL_LINE, ValueError, "not positive semi-definite"),
        (gaussian(1), gaussian(1) + CONSTANT * np.diag([1, -1]), REAL_LINE, ValueError, "eigenvalue -1"),
        (
            rk.Custom(lambda X, Z: abs(X - Z.T)),
            gaussian(1),
            UNIT_INTERVAL,
            ValueError,
            "K is not positive semi-definite",
        ),
    ],
)
def test_is_refinement_rejects_invalid_arguments(K, G, domain, error, message):
    with pytest.raises(error, match=message):
        rk.is_refinement(K, G, domain)
