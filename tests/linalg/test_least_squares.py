"""Weighted centering and the forms of a least-squares problem, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rkspaces.linalg.least_squares import (
    LeastSquaresBlock,
    center_columns,
    eliminate_intercepts,
    solve_equilibrated_least_squares,
    solve_normal_equations,
)


def make_matrix(shape, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    real = rng.normal(size=shape)
    return real + 1j * rng.normal(size=shape) if dtype is complex else real


def test_center_columns_subtracts_mean_of_each_block_row():
    values = make_matrix((20, 3))
    weights = np.arange(1.0, 21)
    actual = center_columns(values, weights, width=2)
    for row in range(2):
        means = np.average(values[row::2], axis=0, weights=weights[row::2])
        assert_allclose(actual[row::2], values[row::2] - means, atol=1e-14)


@pytest.mark.parametrize("is_triangular", [False, True])
def test_eliminate_intercepts_matches_centered_columns(is_triangular):
    values = make_matrix((20, 3)) + 5
    augmented = np.column_stack([np.ones(20), values])
    matrix = np.linalg.qr(augmented, "r") if is_triangular else augmented.T @ augmented
    remainder, means, weight_sums = eliminate_intercepts(matrix, 1, is_triangular)
    normal = remainder.T @ remainder if is_triangular else remainder
    assert_allclose(normal, 20 * np.cov(values.T, bias=True), atol=1e-11)
    assert_allclose(means, [values.mean(axis=0)])
    assert_allclose(weight_sums, [20])


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("rank", [0, 3, 6])
def test_block_factor_reproduces_singular_normal_equations(rank, dtype):
    matrix = make_matrix((rank, 6), dtype) * np.logspace(-3, 3, 6)
    normal = matrix.conj().T @ matrix
    rhs = matrix.conj().T @ make_matrix((rank, 2), dtype, seed=1)
    block = LeastSquaresBlock.from_normal(np.arange(2), normal, rhs)
    assert_allclose(block.factor.conj().T @ block.factor, normal, rtol=1e-9)
    assert_allclose(block.factor.conj().T @ block.target, rhs, rtol=1e-9)


@pytest.mark.parametrize("dtype", [float, complex])
def test_solvers_match_lstsq(dtype):
    matrix = make_matrix((12, 4), dtype)
    targets = make_matrix((12, 2), complex, seed=1)
    expected = np.linalg.lstsq(matrix, targets)[0]
    assert_allclose(solve_equilibrated_least_squares(matrix, targets), expected)
    assert_allclose(solve_normal_equations(matrix.conj().T @ matrix, matrix.conj().T @ targets), expected)


def test_solve_normal_equations_returns_none_if_singular():
    assert solve_normal_equations(np.ones((2, 2)), np.ones((2, 1))) is None
