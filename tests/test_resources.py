"""Thread and memory limits."""

import os
import subprocess
import sys

import pytest

import rkspaces as rk


@pytest.fixture(autouse=True)
def default_limits():
    yield
    rk.set_limits()


def read_child_limits(**environment):
    command = [sys.executable, "-c", "import rkspaces as rk; print(rk.thread_limit(), rk.memory_limit())"]
    output = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True).stdout
    return tuple(map(int, output.split()))


def test_set_limits_keeps_omitted_limit():
    default_memory = rk.memory_limit()
    rk.set_limits(memory=1e9)
    rk.set_limits(threads=3)
    assert (rk.thread_limit(), rk.memory_limit()) == (3, 1e9)
    rk.set_limits(memory=None)
    assert (rk.thread_limit(), rk.memory_limit()) == (3, default_memory)


def test_set_limits_changes_nothing_on_error():
    rk.set_limits(threads=3)
    with pytest.raises(ValueError, match="memory is -1"):
        rk.set_limits(threads=5, memory=-1)
    assert rk.thread_limit() == 3


def test_child_process_inherits_limits_within_its_share_of_cores():
    rk.set_limits(threads=5, memory=1e8)
    assert read_child_limits(OMP_NUM_THREADS="8") == (5, 1e8)
    assert read_child_limits(OMP_NUM_THREADS="2") == (2, 1e8)


def test_thread_limit_follows_python_cpu_count():
    assert read_child_limits(OMP_NUM_THREADS="", PYTHON_CPU_COUNT="7")[0] == 7
