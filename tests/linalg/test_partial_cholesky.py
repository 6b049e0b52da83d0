"""The partial Cholesky loop with a greedy pivot rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import make_definite_matrix

from rkspaces.linalg.partial_cholesky import iterate_partial_cholesky


class GreedyPivotRule:
    def draw_candidates(self, residual_diagonal):
        index = residual_diagonal.argmax()
        return np.array([index] if residual_diagonal[index] > 1e-12 else [], np.intp)

    def compute_panel(self, candidates, residual_columns):
        return residual_columns / np.sqrt(residual_columns[candidates].real)


@pytest.mark.parametrize("dtype", [float, complex])
def test_partial_cholesky_reconstructs_low_rank_matrix(dtype):
    matrix = make_definite_matrix(12, rank=4, kind=dtype)
    diagonal = matrix.diagonal().real.copy()
    residual = matrix.copy()
    panel_count = 0
    for panel in iterate_partial_cholesky(diagonal, lambda indices: matrix[:, indices], GreedyPivotRule()):
        residual -= panel @ panel.conj().T
        panel_count += 1
        assert_allclose(diagonal, residual.diagonal().real, atol=1e-14)
    assert panel_count == 4
    assert_allclose(residual, 0, atol=1e-14)
