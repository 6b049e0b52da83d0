"""Rows of Dask data frames stay paired, whether they are gathered or streamed."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from rkspaces.data.dataset import FoldSelector, build_dataset
from rkspaces.data.training import build_problem

ROW_COUNT = 2000
KEYS = np.random.default_rng(0).permutation(ROW_COUNT)
FRAME = pd.DataFrame({"key": KEYS, "bucket": KEYS % 7, "x": KEYS + 1.0, "y": 2 * (KEYS + 1.0), "unused": "text"})
LAZY = dd.from_pandas(FRAME, npartitions=8)
SHUFFLED = {
    "merge": LAZY[["key", "x"]].merge(dd.from_pandas(FRAME[["key", "y"]][::-1], npartitions=7), on="key"),
    "shuffle": LAZY.shuffle("bucket"),
    "set_index": LAZY.set_index("bucket"),
    "sort_values": LAZY.sort_values("bucket"),
}


def read_gathered_blocks(*arguments):
    return [build_problem(*arguments)]


def read_streamed_blocks(*arguments):
    return build_dataset(*arguments).reduce_blocks(list, "Reading")


every_reader = pytest.mark.parametrize("read_blocks", [read_gathered_blocks, read_streamed_blocks])


@every_reader
@pytest.mark.parametrize("frame", SHUFFLED.values(), ids=SHUFFLED)
def test_shuffled_rows_stay_paired(read_blocks, frame):
    blocks = read_blocks(frame[["x"]], frame.y + 1, frame.assign(weight=frame.key + 2)[["weight"]])
    assert sum(len(block.X) for block in blocks) == ROW_COUNT
    for block in blocks:
        assert_array_equal(block.Y, 2 * block.X + 1)
        assert_array_equal(block.entry_weights, block.X + 1)


@every_reader
@pytest.mark.parametrize("Y", [FRAME.y, dd.from_pandas(FRAME.y, npartitions=3), FRAME.y.to_numpy()])
def test_other_partitioning_pairs_by_position(read_blocks, Y):
    for block in read_blocks(LAZY[["x"]], Y):
        assert_array_equal(block.Y, 2 * block.X)


@every_reader
@pytest.mark.parametrize("Y", [FRAME.y[::-1], dd.from_pandas(FRAME.y[::-1], npartitions=8, sort=False)])
def test_other_row_index_is_refused(read_blocks, Y):
    with pytest.raises(ValueError, match="row index of Y differs"):
        read_blocks(LAZY[["x"]], Y)


@every_reader
def test_invalid_cell_has_global_row_number(read_blocks):
    frame = dd.from_pandas(FRAME.assign(y=[None] * 1500 + ["n/a"] * 500), npartitions=4)
    with pytest.raises(ValueError, match="column 'y' of Y .* 'n/a' in row 1500"):
        read_blocks(frame[["x"]], frame[["y"]])


def test_streamed_noise_per_output_may_be_lazy():
    dataset = build_dataset(LAZY[["key"]], LAZY[["x", "y"]], noise=LAZY[["y", "x"]].max())
    assert_array_equal(dataset.output_noise, [ROW_COUNT, 2 * ROW_COUNT])


def test_streamed_dask_array_has_no_output_name():
    assert read_streamed_blocks(FRAME.x, LAZY.y.to_dask_array())[0].output_names is None


def test_streamed_text_groups_stay_paired():
    frame = LAZY.assign(site=LAZY.bucket.astype(str)).shuffle("key")
    dataset = build_dataset(frame[["bucket"]], frame.y * 1j, groups=frame.site)
    selector = FoldSelector(np.arange(7) == 3, dataset.find_group_labels())
    blocks = dataset.select_rows(selector).reduce_blocks(list, "Reading")
    assert_array_equal(np.concatenate([block.X[:, 0] for block in blocks]), np.full((KEYS % 7 == 3).sum(), 3))
