import numpy as np
from numpy.testing import assert_allclose

from rkspaces.linalg.pair_products import multiply_by_difference_products


def test_multiply_by_difference_products_matches_explicit_sum():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(12, 12))
    left, right = rng.normal(size=(2, 12, 3))
    columns = rng.normal(size=(12, 2)) + 1j * rng.normal(size=(12, 2))
    expected = np.einsum("ij,ijq,ijq,jc->icq", matrix, left[:, None] - left, right[:, None] - right, columns)
    assert_allclose(multiply_by_difference_products(matrix.__matmul__, left, right, columns), expected, atol=1e-12)
