"""Cholesky factorizations and triangular solves against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rkspaces.linalg import cholesky


def draw_matrix(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    return values + 1j * rng.normal(size=shape) if dtype is complex else values


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("rhs_dtype", [float, complex])
@pytest.mark.parametrize("column_count", [0, 3, 40])
@pytest.mark.parametrize("order", "CF")
def test_triangular_solves_match_numpy(dtype, rhs_dtype, column_count, order):
    root = draw_matrix((7, 12), dtype)
    matrix = root @ root.conj().T
    lower = np.array(np.linalg.cholesky(matrix), order=order)
    rhs = draw_matrix((7, column_count), rhs_dtype, seed=1)
    assert_allclose(cholesky.solve_lower(lower, rhs), np.linalg.solve(lower, rhs), atol=1e-12)
    assert_allclose(cholesky.solve_lower_adjoint(lower, rhs), np.linalg.solve(lower.conj().T, rhs), atol=1e-12)
    assert_allclose(cholesky.solve_cholesky(lower, rhs), np.linalg.solve(matrix, rhs), atol=1e-12)
    assert_allclose(np.tril(cholesky.invert_cholesky(lower)), np.tril(np.linalg.inv(matrix)), atol=1e-12)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("rank", [0, 3, 8])
def test_pivoted_cholesky_finds_rank_and_reproduces_matrix(dtype, rank):
    root = draw_matrix((8, rank), dtype)
    matrix = root @ root.conj().T
    factor = cholesky.compute_pivoted_cholesky(np.tril(matrix), 1e-10)
    assert factor.rank == rank
    assert_allclose(factor.lower @ factor.lower.conj().T, matrix[np.ix_(factor.order, factor.order)], atol=1e-12)


def test_pivoted_cholesky_applies_tolerance_to_first_pivot():
    assert cholesky.compute_pivoted_cholesky(1e-6 * np.eye(3), 1e-3).rank == 0


def test_factorize_in_place_detects_singular_matrix():
    assert cholesky.factorize_in_place(np.eye(3), np.ones(3))
    assert not cholesky.factorize_in_place(np.ones((3, 3)), np.ones(3))
