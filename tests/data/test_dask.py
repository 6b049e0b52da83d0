"""Dask arrays on a cluster of this machine, against the same calls in memory."""

import threading

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.comm.tcp import TCP
from numpy.testing import assert_allclose, assert_array_equal
from support.large_cases import generate_samples
from support.ridge_cases import make_definite_matrix
from threadpoolctl import threadpool_info, threadpool_limits

import rkspaces as rk
from rkspaces import _progress
from rkspaces.data.dataset import build_dataset

KERNEL = rk.Matern(2.5, 0.7)
X, Y = generate_samples(900)
Y[:400:3, 0] = np.nan
CENTERS = X[:20]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 900)
LAZY = da.from_array(X, (300, 1)), da.from_array(Y, ((100, 0, 500, 300), 2))


@pytest.fixture(scope="module")
def cluster():
    """Start workers in this process. They communicate over loopback sockets, so all messages are serialized."""
    addresses = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "worker_dashboard_address": None}
    http = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "scheduler_kwargs": scheduler}
    with (
        dask.config.set(http | {"distributed.scheduler.work-stealing": False}),
        LocalCluster(**options, **addresses) as local,
    ):
        yield local


@pytest.fixture
def client(cluster):
    with Client(cluster) as active:
        yield active


@pytest.fixture
def without_cluster():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("space", [rk.RKHS(KERNEL * make_definite_matrix(2)), rk.RKBS(KERNEL)], ids=["ridge", "sparse"])
def test_dask_fit_and_prediction_match_in_memory(space):
    options = {"reg": 1e-3, "weights": WEIGHTS, "centers": CENTERS, "intercept": True}
    f = space.fit(*LAZY, **options)
    expected = space.fit(X, Y, **options)
    assert f.report.restricted
    assert f.report.objective == pytest.approx(expected.report.objective)
    values = f(LAZY[0])
    derivatives = f.jacobian(LAZY[0])
    assert isinstance(values, da.Array) and values.shape == (900, 2)
    assert_allclose(values.compute(), expected(X), atol=1e-5)
    assert_allclose(derivatives.compute(), f.jacobian(X), atol=1e-12)


@pytest.mark.usefixtures("client")
def test_dask_fit_does_not_transfer_chunks(monkeypatch):
    message_sizes = []
    write = TCP.write

    async def write_and_count(*args, **options):
        message_sizes.append(await write(*args, **options))
        return message_sizes[-1]

    monkeypatch.setattr(TCP, "write", write_and_count)
    inputs = da.random.default_rng(0).uniform(size=(400_000, 2), chunks=(100_000, 2))
    f = rk.RKHS(KERNEL).fit(inputs, da.sin(inputs), 1e-6, centers=CENTERS)
    assert 20 * 20 * 8 < sum(message_sizes) < inputs.blocks[0].nbytes / 5
    assert_allclose(f([[0.5, 0.5]]), np.sin(0.5), atol=0.05)


@pytest.mark.usefixtures("client")
def test_dask_fit_counts_chunks_and_propagates_errors(monkeypatch):
    snapshots = []
    monkeypatch.setattr(_progress, "DELAY", 0)
    monkeypatch.setattr(
        _progress.Progress, "_draw_bar", lambda bar: snapshots.append((bar._label, bar._step_count, bar._total))
    )
    invalid_X = da.from_array(np.where(np.arange(900)[:, None] == 700, np.inf, X), 300)
    with pytest.raises(ValueError, match="X has inf in row 700"):
        rk.RKHS(KERNEL).fit(invalid_X, Y, 1e-3, centers=CENTERS)
    rk.RKHS(KERNEL).fit(*LAZY, 1e-3, centers=CENTERS)
    assert ("Reducing the rows", 3, 3) in snapshots


task_started = threading.Event()
task_released = threading.Event()
killed_workers = []


def evaluate_kernel_blocking(points, centers):
    """Return the kernel's values, but block the first calling worker until it has been removed."""
    if threading.current_thread() is not threading.main_thread() and not killed_workers:
        killed_workers.append(get_worker())
        task_started.set()
        task_released.wait(30)
    return KERNEL(points, centers)


def test_dask_fit_recovers_from_worker_loss(client, cluster):
    def remove_worker():
        task_started.wait(30)
        client.sync(killed_workers[0].close, executor_wait=False)
        task_released.set()

    (remover := threading.Thread(target=remove_worker)).start()
    f = rk.RKHS(rk.Custom(evaluate_kernel_blocking)).fit(*LAZY, 1e-3, centers=CENTERS)
    remover.join()
    assert len(cluster.scheduler.workers) == 1
    assert_allclose(f(X), rk.RKHS(KERNEL).fit(X, Y, 1e-3, centers=CENTERS)(X), atol=1e-10)


def read_blas_thread_counts(blocks):
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def test_dask_task_uses_one_blas_thread():
    with threadpool_limits(2), dask.config.set(scheduler="threads"):
        initial_counts = read_blas_thread_counts(None)
        assert set(build_dataset(*LAZY).reduce_blocks(read_blas_thread_counts, "Reading")) <= {1}
        assert read_blas_thread_counts(None) == initial_counts


@pytest.mark.usefixtures("without_cluster")
class TestAnyScheduler:
    @pytest.mark.parametrize("space", [rk.RKHS(KERNEL), rk.RKBS(KERNEL)], ids=["ridge", "sparse"])
    def test_fit_selects_reg_and_centers_as_in_memory(self, space):
        groups = np.arange(900) % 3
        f = space.fit(*LAZY, centers=15, groups=da.from_array(groups, 450))
        expected = space.fit(X, Y, centers=15, groups=groups)
        assert_array_equal(f.centers, expected.centers)
        assert f.reg == pytest.approx(expected.reg)
        assert space.fit(*LAZY, centers=15, cv=2).report.validation.method == "cross-validation by points"
        with pytest.raises(ValueError, match="number of folds"):
            space.fit(*LAZY, centers=15, cv=[(np.arange(10), np.arange(10, 20))])

    def test_fit_accepts_masks_unknown_chunks_noise_and_flat_arrays(self):
        space = rk.RKHS(KERNEL)
        row_mask = da.from_array(X[:, 1] > 0, 300)
        targets = np.ma.masked_invalid(Y[:, 0])
        noise = WEIGHTS / 10
        targets.data[targets.mask] = 1e9
        lazy = [da.from_array(values, 300, asarray=False)[row_mask] for values in (X[:, 0], targets, noise)]
        f = space.fit(*lazy[:2], noise=lazy[2], centers=CENTERS[:5, 0])
        used = X[:, 1] > 0
        expected = space.fit(X[used, 0], Y[used, 0], noise=noise[used], centers=CENTERS[:5, 0])
        assert_allclose(f(lazy[0]).compute(), expected(X[used, 0]), atol=1e-10)
        assert_allclose(f.std(lazy[0]), expected.std(X[used, 0]), atol=1e-10)

    def test_exact_fit_gathers_rows_or_raises_memory_error(self):
        space = rk.RKHS(KERNEL)
        assert_allclose(space.fit(*LAZY, 1e-3)(X), space.fit(X, Y, 1e-3)(X))
        with pytest.raises(MemoryError, match="Dask"):
            space.fit(da.zeros((10**11, 2), chunks=(10**10, 2)), da.zeros(10**11, chunks=10**10), 1e-3)

    def test_fit_and_prediction_name_invalid_input(self):
        space = rk.RKHS(KERNEL)
        invalid_X = np.where(np.arange(900)[:, None] == 700, np.inf, X)
        with pytest.raises(ValueError, match="X has inf in row 700"):
            space.fit(da.from_array(invalid_X, 300), Y, 1e-3, centers=CENTERS)
        f = space.fit(*LAZY, 1e-3, centers=CENTERS)
        with pytest.raises(ValueError, match="X has inf in row 700"):
            f(da.from_array(invalid_X, 300)).compute()
        with pytest.raises(ValueError, match="must have 2 columns"):
            f(da.zeros((10, 3)))
