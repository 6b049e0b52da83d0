"""Detection of equal rows, against a dictionary."""

import numpy as np
from numpy.testing import assert_array_equal

from rkspaces.data.duplicates import find_unique_rows, hash_rows

# The signs make both 0.0 and -0.0 occur.
POINTS = np.random.default_rng(0).integers(-1, 2, (60, 2)) * np.random.default_rng(1).choice([-1.0, 1.0], (60, 2))


def find_first_occurrences(keys):
    first_rows = {}
    return [first_rows.setdefault(key, row) for row, key in enumerate(keys)]


def test_find_unique_rows_matches_dictionary():
    unique_rows, inverse = find_unique_rows(POINTS)
    assert_array_equal(unique_rows[inverse], find_first_occurrences(map(tuple, POINTS)))


def test_hash_rows_is_equal_exactly_for_equal_rows():
    assert find_first_occurrences(hash_rows(POINTS)) == find_first_occurrences(map(tuple, POINTS))
