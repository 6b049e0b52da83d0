"""The compiled ridge products on each instruction set, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import make_definite_matrix

from rkspaces._core.gram import VARIANTS
from rkspaces._core.ridge import products


@pytest.mark.parametrize("variant", VARIANTS)
def test_ridge_products_match_dense_on_each_instruction_set(variant, monkeypatch):
    monkeypatch.setattr(products, "passes", pytest.importorskip(f"rkspaces._core.ridge.passes_{variant}"))
    matrix = make_definite_matrix(43)
    vectors = np.random.default_rng(0).normal(size=(3, 43))
    lower = np.where(np.tri(43), matrix, np.nan)
    contributions = [products.multiply_symmetric_rows(lower, rows, vectors) for rows in np.s_[0:6, 6:6, 6:43]]
    assert_allclose(sum(contributions), vectors @ matrix, atol=1e-13)
    rows = np.arange(43)
    columns = rows[::-1]
    pivots = 1 + vectors**2
    entries = products.compute_inverse_entries(np.asfortranarray(matrix), rows, columns, vectors / 4, 1 / pivots)
    for i in range(3):
        bidiagonal = np.eye(43) + np.diag(vectors[i, 1:] / 4, -1)
        expected = matrix @ np.linalg.solve(bidiagonal * pivots[i] @ bidiagonal.T, matrix)
        assert_allclose(entries[:, i], expected[rows, columns])
