"""Detection of near-duplicates and of tracks."""

import numpy as np
import pytest

from rkspaces.selection.grouping import find_near_duplicates, find_spatial_blocks


@pytest.mark.parametrize("input_count", [1, 2, 5, 30])
def test_grouping_finds_no_groups_in_scattered_points_or_grids(input_count):
    rng = np.random.default_rng(input_count)
    grid = np.indices((20, 20)).reshape(2, -1).T * [1.0, 1e4]
    for X in rng.normal(size=(400, input_count)), rng.random((400, input_count)) * 10.0 ** np.arange(input_count), grid:
        assert find_near_duplicates(X) is None
        assert find_spatial_blocks(X) is None


def test_find_spatial_blocks_distinguishes_a_path_of_few_lanes_from_a_closed_curve():
    t = np.linspace(0, 1, 2000)
    lanes = np.column_stack([abs(5 * t % 2 - 1), np.floor(5 * t) / 4 + 0.01 * t])
    assert find_spatial_blocks(lanes) is not None
    for frequency in 1, 2:
        assert find_spatial_blocks(np.column_stack([np.cos(2 * np.pi * t), np.sin(2 * np.pi * frequency * t)])) is None
