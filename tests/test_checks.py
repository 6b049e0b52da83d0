"""Validation of scalar arguments."""

import datetime

import numpy as np
import pytest

from rkspaces._checks import check_count, check_number


@pytest.mark.parametrize("check_value", [check_number, check_count])
@pytest.mark.parametrize(
    "value", [True, "2", None, np.nan, np.timedelta64(2, "ns"), np.array(2, "m8[ns]"), datetime.timedelta(2)]
)
def test_scalar_check_refuses_non_number(check_value, value):
    with pytest.raises(ValueError, match="tol is .* but must be a"):
        check_value(value, "tol")


def test_check_number_follows_interval_brackets():
    assert check_number(0, "reg", ends="[)") == 0
    with pytest.raises(ValueError, match=r"reg is 0.0, but must be a number in \(0, inf\)"):
        check_number(0, "reg")
