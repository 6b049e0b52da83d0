"""The compiled Gram loops on every instruction set that this processor supports, and their threading."""

import multiprocessing
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import rkspaces as rk
from rkspaces._core import gram
from rkspaces.testing import check_kernel

rng = np.random.default_rng(0)


@pytest.fixture(params=gram.VARIANTS)
def variant(request):
    gram.select_variant(request.param)
    yield
    gram.select_variant(gram.VARIANTS[-1])


@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (3, 33, 2), (17, 7, 5), (261, 515, 3), (130, 64, 70)])
def test_gram_and_product_match_reference_at_ragged_sizes(variant, n, m, d):
    X = rng.normal(size=(n, d))
    Z = rng.normal(size=(m, d))
    scales = rng.uniform(1, 2, d) * d**0.5
    r = 5**0.5 * cdist(X / scales, Z / scales)
    for kernel, expected in (
        (rk.Matern(2.5, scales), (1 + r + r * r / 3) * np.exp(-r)),
        (rk.Gaussian(d), np.exp(-cdist(X, Z, "sqeuclidean") / (2 * d * d))),
    ):
        assert_allclose(kernel(X, Z), expected, rtol=1e-13)
        for outputs in 1, 9, 60:
            coef = rng.normal(size=(m, outputs))
            assert_allclose(kernel.apply_gram(X, Z, coef), expected @ coef, atol=1e-12)
        square = kernel(Z)
        assert_array_equal(square, square.T)
        assert_array_equal(square.diagonal(), 1)
        assert_allclose(square, kernel(Z, Z.copy()), rtol=1e-15)


def test_variant_matches_baseline_for_every_shape(variant):
    shapes = rk.Matern(1.3) + rk.Wendland(1, 2) + rk.Polynomial(3) + rk.Sinc(9) + rk.Periodic(0.3) + rk.Step()
    kernel = shapes + rk.Fourier([7], [1]) + rk.BrownianBridge()
    x = rng.uniform(size=40)
    check_kernel(kernel)
    values = kernel(x)
    gram.select_variant("baseline")
    assert_allclose(values, kernel(x), rtol=1e-13)


def test_exponential_is_accurate_and_never_subnormal(variant):
    r = np.r_[0, rng.uniform(0, 760, 20000), 1e200]
    exact = np.exp(-r.astype(np.longdouble)).astype(float)
    values = rk.Exponential()([0.0], r)[0]
    assert (abs(values - exact) <= 2 * np.spacing(exact))[r < 668].all()
    assert not values[r > 668].any()


@pytest.mark.parametrize(
    "kernel",
    [rk.Gaussian(3), rk.Matern(1.2, [3, 7]), rk.Wendland(7), rk.Cosine(0.7), rk.Periodic(3.3), rk.Sinc(0.3)],
    ids=repr,
)
def test_gram_is_exact_under_large_translation(variant, kernel):
    X = rng.integers(0, 2**20, (40, 2)) / 2**16
    assert_array_equal(kernel(X + 1.7e9), kernel(X))
    if (features := kernel.features(X + 1.7e9)) is not None:
        assert_allclose(features.values @ features.values.T, kernel(X), atol=1e-13)


def test_exponential_resolves_nearly_equal_points(variant):
    X = np.array([[1.0, 5.0], [1.0 + 2**-40, 5.0]])
    assert_allclose(1 - rk.Exponential()(X)[0, 1], 2**-40, rtol=1e-3)


def test_product_does_not_allocate_gram_matrix():
    X = rng.normal(size=(5000, 2))
    coef = rng.normal(size=(5000, 2))
    tracemalloc.start()
    (rk.Gaussian() + rk.Cosine(1) * rk.Gaussian()).apply_gram(X[:1500], X, coef)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


def test_gram_above_memory_limit_raises():
    with pytest.raises(MemoryError, match="8,000,000,000,000 bytes"):
        rk.Gaussian()(np.arange(1e6))


def compute_in_two_threads():
    X = np.random.default_rng(0).normal(size=(1800, 3))
    with rk.limits(threads=2):
        return rk.Gaussian()(X)[::7, ::5], rk.Gaussian().apply_gram(X, X, X)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threaded_results_equal_serial_results_after_fork():
    X = np.random.default_rng(0).normal(size=(1800, 3))
    with rk.limits(threads=1):
        expected = rk.Gaussian()(X)[::7, ::5], rk.Gaussian().apply_gram(X, X, X)

    def assert_results_equal():
        for actual, reference in zip(compute_in_two_threads(), expected):
            assert_array_equal(actual, reference)

    assert_results_equal()
    child = multiprocessing.get_context("fork").Process(target=assert_results_equal, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_thread_limit_prefers_setting_to_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert rk.thread_limit() == 5
    rk.set_limits(threads=3)
    try:
        with rk.limits(threads=7, memory=1e6):
            assert (rk.thread_limit(), rk.memory_limit()) == (7, 10**6)
        with pytest.raises(ValueError, match="threads is 0"):
            rk.set_limits(threads=0)
        assert rk.thread_limit() == 3
    finally:
        rk.set_limits()
    assert rk.thread_limit() == 5


@pytest.mark.parametrize("n", [127, 128, 129, 130, 257, 391])
def test_mirrored_gram_equals_full_gram(n):
    X = np.random.default_rng(n).normal(size=(n, 2))
    kernel = rk.Matern(1.5)
    assert (kernel(X, out=np.full((n, n), np.nan)) == kernel(X, X.copy())).all()
