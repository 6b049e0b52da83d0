"""The matrix-free product that evaluates only one triangle of the Gram matrix."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.large_cases import generate_samples

import rkspaces as rk
from rkspaces.kernels.symmetric import multiply_symmetric


@pytest.mark.parametrize(("row_count", "dtype"), [(1, float), (300, complex), (2200, float)])
def test_symmetric_product_matches_gram_for_any_thread_count(row_count, dtype):
    X, coef = generate_samples(row_count)
    kernel = rk.Matern(1.5)
    if dtype is complex:
        coef = coef * (1 + 2j)
    products = []
    for thread_count in 1, 2:
        with rk.limits(threads=thread_count):
            products.append(multiply_symmetric(kernel.profile(2).fill_tile, X, coef))
    assert_allclose(products[0], kernel(X) @ coef)
    assert_array_equal(*products)
