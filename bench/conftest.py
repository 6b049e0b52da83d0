"""Fixtures of the benchmarks. Each comparison is one test per implementation, timed by `run_benchmark`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import rkspaces as rk


def pytest_addoption(parser):
    parser.addoption(
        "--data", type=Path, help="directory of the public data sets; benchmarks that need them skip without it"
    )
    parser.addoption("--threads", type=int, default=1, help="threads for rkspaces, BLAS and OpenMP alike")
    parser.addoption("--slow", action="store_true", help="also run the comparisons that take many minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes many minutes; runs only with --slow")


@pytest.fixture(autouse=True)
def threads(request):
    """Give every implementation the same number of threads."""
    if request.node.get_closest_marker("slow") and not request.config.getoption("--slow"):
        pytest.skip("needs --slow")
    count = request.config.getoption("--threads")
    with threadpool_limits(count), rk.limits(threads=count):
        yield count


@pytest.fixture(scope="session")
def data_directory(request):
    directory = request.config.getoption("--data")
    if directory is None:
        pytest.skip("needs --data")
    return directory


@pytest.fixture(scope="session")
def load_columns(data_directory):
    """Return a loader: load_columns("sarcos", "x_", "y_") gives the columns with each prefix as one array."""

    def load_csv(name, *prefixes):
        with open(data_directory / f"{name}.csv", newline="") as file:
            header, *rows = csv.reader(file)
        table = np.array(rows)
        arrays = []
        for prefix in prefixes:
            cells = table[:, [label.startswith(prefix) for label in header]]
            if prefix != "split":
                cells = np.where(cells == "", "nan", cells).astype(float)
            arrays.append(cells)
        return arrays

    return load_csv


@pytest.fixture
def run_benchmark(benchmark):
    """Return a timer: run_benchmark(title, implementation, call) times `call` and returns its result.

    The table compares the implementation "rkspaces" with the fastest other one of the same `title`. `target` is the
    required speedup. The entries of `run_benchmark.notes`, such as an error or a duality gap, are printed in the row.
    `time_scale` multiplies the time of a call that does only a known fraction of the work.
    """

    def time_call(title, implementation, call, *, target=None, rounds=3, warmup=1, time_scale=1):
        benchmark.group = title
        benchmark.extra_info.update(
            implementation=implementation, target=target, time_scale=time_scale, notes=time_call.notes
        )
        return benchmark.pedantic(call, rounds=rounds, warmup_rounds=warmup)

    time_call.notes = {}
    return time_call
