"""The ordering and the conditioning sets of a block Vecchia approximation."""

import numpy as np
import pytest

import rkspaces as rk
from rkspaces.vecchia.conditioning import build_conditioned_blocks


@pytest.mark.parametrize(("n", "d"), [(5, 2), (700, 2), (300, 9)])
def test_conditioned_blocks_partition_rows_and_condition_on_predecessors(n, d):
    X = np.random.default_rng(0).random((n, d))
    ordered_rows = []
    for rows, conditioning_rows in build_conditioned_blocks(rk.Matern(1.5, np.arange(1.0, d + 1)), X, 16):
        assert 0 < len(rows) <= 16
        assert len(set(conditioning_rows)) == len(conditioning_rows) <= 32
        assert set(conditioning_rows) <= set(ordered_rows)
        assert len(conditioning_rows) or not ordered_rows
        ordered_rows += rows.tolist()
    assert sorted(ordered_rows) == list(range(n))
