"""Banded and low-rank factorizations against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.factorizations.base import Capability
from rkspaces.factorizations.planner import Workload, factorize_system, plan_factorization, select_factorization
from rkspaces.factorizations.system import System

INVERSE_WORKLOAD = Workload(capabilities=frozenset({Capability.LOG_DETERMINANT, Capability.INVERSE_BLOCKS}))


@pytest.mark.parametrize(
    ("kernel", "dimension", "name"),
    [
        (rk.Gaussian(0.2), 1, "low rank"),
        (rk.Gaussian(1.0) * rk.Fourier([[3.0, 1.0]], [1.0]), 2, "low rank"),
        (rk.Gaussian(0.002) + 3 * rk.Wendland(0.03, 1), 1, "banded"),
        (rk.Wendland([2.0, 0.04], 1), 2, "banded"),
    ],
    ids=repr,
)
def test_compressed_factorization_matches_dense_inverse(kernel, dimension, name):
    rng = np.random.default_rng(0)
    X = rng.random((1050, dimension))
    Z = rng.random((5, dimension))
    noise = 10 ** rng.uniform(-4, -2, (1050, 1))
    noise[::40] = np.inf
    X[1] = X[2]
    observed_mask = np.isfinite(noise[:, 0])
    rhs = rng.normal(size=(1050, 1, 2)) + 1j
    factorization = factorize_system(System(kernel, X, 1, noise), Workload())
    assert factorization.name == name
    matrix = kernel(X[observed_mask]) + np.diag(noise[observed_mask, 0])
    cross = kernel(X[observed_mask], Z)
    expected = np.linalg.solve(matrix, np.hstack([rhs[observed_mask, 0], cross]))
    solution = factorization.solve_system(rhs).values[:, 0]
    assert_allclose(solution[observed_mask], expected[:, :2], atol=1e-7 * abs(expected).max())
    assert not solution[~observed_mask].any()
    expected_variance = (kernel(Z) - cross.conj().T @ expected[:, 2:]).diagonal().real
    assert_allclose(factorization.compute_schur_diagonal(Z)[:, 0], expected_variance, rtol=1e-5)
    assert_allclose(factorization.compute_log_determinant(), np.linalg.slogdet(matrix).logabsdet, rtol=1e-9)
    inverse = np.zeros((1050, 1050), matrix.dtype)
    inverse[np.ix_(observed_mask, observed_mask)] = np.linalg.inv(matrix)
    rows = np.array([[39, 40, 41], [1, 2, 700]])
    blocks = select_factorization(factorization, INVERSE_WORKLOAD, 0).compute_inverse_blocks(rows)
    assert_allclose(blocks, inverse[rows[:, :, None], rows[:, None]], atol=1e-7 * abs(inverse).max())


def test_ill_conditioned_low_rank_factorization_declares_no_inverse_blocks():
    X = np.linspace(0, 1, 1000)[:, None]
    factorization = factorize_system(System(rk.Gaussian(0.2), X, 1, np.full((1000, 1), 1e-7)), Workload())
    assert factorization.name == "low rank"
    assert not factorization.capabilities & INVERSE_WORKLOAD.capabilities
    assert select_factorization(factorization, INVERSE_WORKLOAD, 0).name == "cholesky"


def test_matrix_without_band_or_low_rank_is_not_compressed():
    X = np.random.default_rng(0).random((1000, 3))
    system = System(rk.Matern(1.5, 0.5), X, 1, np.full((1000, 1), 0.01))
    assert plan_factorization(system, Workload(is_reused=True)).name == "cholesky"
