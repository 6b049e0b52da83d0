"""Solves at many shifts from one reduction, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import DenseReference, RidgeCase, build_system, make_definite_matrix

import rkspaces as rk
from rkspaces.factorizations.planner import Workload, append_rows, factorize_system
from rkspaces.factorizations.reductions import ReductionSet
from rkspaces.factorizations.system import System

Z = np.random.default_rng(5).uniform(-1, 1, (7, 2))
SEVEN_OUTPUTS = RidgeCase(rk.Matern(1.5) * make_definite_matrix(7), "", output_count=7, row_count=100)


@pytest.mark.parametrize("name", ["low rank", "tridiagonal", "eigen"])
def test_reduction_matches_dense_inverse(name):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (410, 2))
    noise = rng.uniform(1, 2, (410, 1))
    rhs = rng.normal(size=(410, 2)) + 1j
    reductions = ReductionSet(System(rk.Gaussian(), X, 1, noise))
    reduction = reductions.find_low_rank(205) if name == "low rank" else getattr(reductions, name)
    indices = rng.permutation(410)[:39].reshape(13, 3)
    shifts = np.array([1.0, 1e-3])
    solutions = reduction.solve_shifted(rhs, 2.0, shifts)
    blocks = reduction.compute_inverse_blocks(indices, 2.0, shifts)
    for i, shift in enumerate(shifts):
        inverse = np.linalg.inv(2 * rk.Gaussian()(X) + shift * np.diag(noise[:, 0]))
        assert_allclose(shift * solutions[:, i], shift * inverse @ rhs, atol=1e-8)
        assert_allclose(shift * blocks[:, i], shift * inverse[indices[:, :, None], indices[:, None]], atol=1e-9)


def test_repeated_updates_of_shared_reduction_match_single_fit():
    kernel = SEVEN_OUTPUTS.kernel
    X, Y, _ = SEVEN_OUTPUTS.generate_data()
    f = rk.RKHS(kernel).fit(X[:80], Y[:80], 1e-5, intercept=True)
    solvers = set()
    for row in range(80, 100, 2):
        f = f.update(X[row : row + 2], Y[row : row + 2])
        solvers.add(f.report.solver)
    assert solvers == {"kronecker tridiagonal", "kronecker tridiagonal + new rows"}
    expected = rk.RKHS(kernel).fit(X, Y, f.reg, intercept=True)
    groups = np.arange(100) % 50
    assert_allclose(f(Z), DenseReference(kernel, X, Y, 80e-5, None, True)(Z), atol=1e-9)
    assert_allclose(f.loo_residuals(groups), expected.loo_residuals(groups), atol=1e-8)


def test_bordered_reduction_has_dense_log_determinant():
    kernel = SEVEN_OUTPUTS.kernel
    X, Y, _ = SEVEN_OUTPUTS.generate_data()
    factorization = factorize_system(build_system(kernel, X[:92], Y[:92], 80e-5), Workload())
    for row_count in 94, 96, 100:
        factorization = append_rows(factorization, build_system(kernel, X[:row_count], Y[:row_count], 80e-5))
    assert factorization.name == "kronecker tridiagonal + new rows"
    expected = np.linalg.slogdet(kernel(X) + 80e-5 * np.eye(700)).logabsdet
    assert_allclose(factorization.compute_log_determinant(), expected)
