"""`fit` and `std` with `neighbors`, against the exact fit."""

import pickle
from copy import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from support.vecchia_cases import KERNELS, LAYOUTS, build_case, build_covariance

import rkspaces as rk
from rkspaces.factorizations.vecchia.blocks import BlockSolution

QUERIES = np.random.default_rng(5).uniform(-0.2, 1.2, (9, 2))


def build_surface(row_count, dimension=2):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, dimension))
    return X, np.sin(5 * X[:, 0]) * X[:, -1] + 0.05 * rng.normal(size=row_count)


def assert_same_posterior(f, expected, queries=QUERIES):
    assert_allclose(f(queries), expected(queries), atol=1e-8)
    assert_allclose(f.std(queries), expected.std(queries), atol=1e-8)
    assert_allclose(f.cov(queries), expected.cov(queries), atol=1e-8)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_fit_with_every_row_as_a_neighbor_is_exact(name, layout):
    kernel, X, Y, noise = build_case(name, layout)
    space = rk.RKHS(kernel)
    weights = np.broadcast_to(noise**-2, Y.shape)
    for options in {"noise": noise}, {"reg": 1e-3, "weights": weights, "intercept": True}:
        exact = space.fit(X, Y, **options)
        f = space.fit(X, Y, neighbors=len(X), **options)
        assert_same_posterior(f, exact)
        assert_allclose(f.coef, exact.coef, atol=1e-7)
        assert_allclose(f.intercept, exact.intercept, atol=1e-9)
        assert f.log_likelihood == pytest.approx(exact.log_likelihood, 1e-9)
        assert_allclose(f.noise, exact.noise)
        assert f.report.objective == pytest.approx(exact.report.objective)
    if all(atom.differentiability > 1 for atom, _ in kernel.terms):
        assert_allclose(f.jacobian(QUERIES), exact.jacobian(QUERIES), atol=1e-7)


def test_fit_with_every_row_as_a_neighbor_has_the_exact_likelihood():
    kernel, X, Y, noise = build_case("coregionalized", "irregular")
    f = rk.RKHS(kernel).fit(X, Y, noise=noise, intercept=True, neighbors=len(X))
    mask = ~np.isnan(Y).ravel()
    density = multivariate_normal(cov=build_covariance(kernel, X, Y, noise)[np.ix_(mask, mask)])
    assert f.log_likelihood == pytest.approx(density.logpdf((Y - f.intercept).ravel()[mask]), 1e-10)


def test_fit_with_gradients_and_every_row_as_a_neighbor_is_exact():
    X, y = build_surface(25)
    space = rk.RKHS(rk.Gaussian(0.3))
    options = {"reg": 1e-3, "gradients": np.cos(X), "intercept": True}
    f = space.fit(X, y, neighbors=25, **options)
    exact = space.fit(X, y, **options)
    assert_same_posterior(f, exact)
    assert_allclose(f.jacobian(QUERIES), exact.jacobian(QUERIES), atol=1e-8)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_std_with_neighbors_is_never_below_the_exact_one(name, layout):
    kernel, X, Y, noise = build_case(name, layout)
    f = rk.RKHS(kernel).fit(X, Y, 1e-3, weights=np.broadcast_to(noise**-2, Y.shape), intercept=True)
    exact = f.std(QUERIES)
    for neighbor_count in 1, 12:
        assert (f.std(QUERIES, neighbors=neighbor_count) >= exact * (1 - 1e-10)).all()
    assert_allclose(f.std(QUERIES, neighbors=len(X)), exact, atol=1e-8)


@pytest.mark.parametrize("name", ["radial", "coregionalized", "complex"])
def test_cov_matches_std_and_dominates_exact_covariance(name):
    kernel, X, Y, noise = build_case(name, "irregular", 200)
    exact = rk.RKHS(kernel).fit(X, Y, noise=noise, intercept=True)
    f = rk.RKHS(kernel).fit(X, Y, noise=noise, intercept=True, neighbors=6)
    covariance = f.cov(QUERIES)
    assert_allclose(covariance.diagonal(), f.std(QUERIES).ravel() ** 2, atol=1e-10)
    assert np.linalg.eigvalsh(covariance - exact.cov(QUERIES)).min() > -1e-10


@pytest.mark.parametrize("dimension", [1, 2, 5])
def test_prediction_is_near_the_exact_one_and_independent_of_other_queries(dimension):
    X, y = build_surface(1000, dimension)
    space = rk.RKHS(0.2 * rk.Matern(1.5, np.r_[0.3, np.full(dimension - 1, 2.0)]))
    exact = space.fit(X, y, noise=0.05, intercept=True)
    f = space.fit(X, y, noise=0.05, intercept=True, neighbors=64)
    queries = np.random.default_rng(1).random((200, dimension))
    std = exact.std(queries)
    assert np.sqrt(np.mean(((f(queries) - exact(queries)) / std) ** 2)) < 0.4
    assert (f.std(queries) / std).mean() < 1.05
    assert_allclose([f(queries[[index]])[0] for index in range(5)], f(queries)[:5], rtol=1e-12)
    step = 1e-7 * np.eye(dimension)[0]
    assert_allclose(f.jacobian(queries[:5])[:, 0], (f(queries[:5] + step) - f(queries[:5] - step)) / 2e-7, atol=1e-5)


def test_prediction_in_empty_region_approximates_exact_fit():
    X, y = build_surface(1500)
    outside_mask = np.linalg.norm(X - 0.5, axis=1) > 0.3
    space = rk.RKHS(rk.Exponential(0.5))
    exact = space.fit(X[outside_mask], y[outside_mask], noise=0.05)
    f = space.fit(X[outside_mask], y[outside_mask], noise=0.05, neighbors=32)
    queries = X[~outside_mask]
    assert np.sqrt(np.mean(((f(queries) - exact(queries)) / exact.std(queries)) ** 2)) < 0.045


def test_replicates_do_not_fill_the_neighborhood():
    x = np.repeat(np.linspace(0, 1, 10), 50)
    y = np.sin(4 * x) + np.random.default_rng(0).normal(size=500)
    space = rk.RKHS(rk.Gaussian(0.3))
    f = space.fit(x, y, noise=1.0, neighbors=10)
    assert_same_posterior(f, space.fit(x, y, noise=1.0), np.array([0.0, 0.52]))


def test_rarely_observed_output_is_predicted_from_its_own_rows():
    X, y = build_surface(600)
    Y = np.column_stack([y, np.where(X[:, 0] < 0.02, y + 4, np.nan)])
    space = rk.RKHS(rk.Matern(1.5, 0.5) * [[1.0, 0.9], [0.9, 1.0]])
    exact = space.fit(X, Y, noise=0.05, intercept=True)
    f = space.fit(X, Y, noise=0.05, intercept=True, neighbors=32)
    assert (abs(f(QUERIES) - exact(QUERIES))[:, 1] < exact.std(QUERIES)[:, 1]).all()
    assert (f.std(QUERIES) < 1.5 * exact.std(QUERIES)).all()


def test_fit_without_regularization_interpolates():
    X, y = build_surface(300)
    f = rk.RKHS(rk.Exponential()).fit(np.vstack([X, X[:5]]), np.r_[y, y[:5]], 0.0, neighbors=16)
    assert_allclose(f(X), y, atol=1e-10)


def test_prediction_far_from_the_data_is_the_intercept():
    f = rk.RKHS(rk.Matern(1.5)).fit(*build_surface(200), 1e-3, intercept=True, neighbors=16)
    assert_allclose(f([[1e3, 0.0], [1e200, -1e200]]), f.intercept[0])
    assert f(np.empty((0, 2))).shape == f.std(np.empty((0, 2))).shape == (0,)


def test_saved_models_keep_their_neighbors(tmp_path):
    kernel, X, Y, noise = build_case("separable", "irregular")
    local = rk.RKHS(kernel).fit(X, Y, noise=noise, intercept=True, neighbors=8)
    exact_mean = replace(rk.RKHS(kernel).fit(X, Y, 1e-3), neighbors=8)
    for f in local, exact_mean:
        f.save(tmp_path / "model.rks")
        for restored in rk.load(tmp_path / "model.rks"), pickle.loads(pickle.dumps(f)):
            assert type(restored) is type(f)
            assert (restored.neighbors, restored.report) == (8, f.report)
            assert_same_posterior(restored, f)
    assert local.report.approximate
    assert not exact_mean.report.approximate


def test_fit_does_not_alias_the_arguments():
    X, y = build_surface(50)
    f = rk.RKHS(rk.Matern(1.5)).fit(X, y, 1e-3, neighbors=8)
    expected = rk.RKHS(rk.Matern(1.5)).fit(X.copy(), y.copy(), 1e-3, neighbors=8)(QUERIES)
    X[:] = 0
    y[:] = 0
    assert_array_equal(f(QUERIES), expected)


def test_with_kernel_keeps_the_neighbors():
    X, y = build_surface(100)
    f = rk.RKHS(rk.Gaussian()).fit(X, y, 1e-3, neighbors=8).with_kernel(rk.Exponential())
    assert_same_posterior(f, rk.RKHS(rk.Exponential()).fit(X, y, 1e-3, neighbors=8))


def test_fit_on_dask_arrays_runs_on_the_scheduler():
    da = pytest.importorskip("dask.array")
    from dask.callbacks import Callback

    X, y = build_surface(300)
    space = rk.RKHS(rk.Matern(1.5))
    results = []
    with Callback(posttask=lambda key, result, *_: results.append(result)):
        f = space.fit(da.from_array(X, chunks=100), da.from_array(y, chunks=100), 1e-3, neighbors=16)
    expected = space.fit(X, y, 1e-3, neighbors=16)
    assert any(isinstance(result, BlockSolution) for result in results)
    assert f.log_likelihood == pytest.approx(expected.log_likelihood)
    assert_allclose(f(da.from_array(QUERIES, chunks=4)).compute(), expected(QUERIES))


@pytest.mark.parametrize(
    "operation",
    [
        lambda f: f + f,
        lambda f: 2 * f,
        lambda f: f.norm(),
        lambda f: f.inner(f),
        lambda f: f.loo_residuals(),
        lambda f: f.update([[0.0, 0.0]], [1.0]),
    ],
)
def test_neighbor_function_refuses_expansion_operations(operation):
    with pytest.raises(ValueError, match="a fit with neighbors="):
        operation(rk.RKHS(rk.Matern(1.5)).fit(*build_surface(30), 1e-3, neighbors=8))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reg": 0.1, "neighbors": 0}, ValueError, "neighbors"),
        ({"reg": 0.1, "neighbors": 2.5}, ValueError, "neighbors"),
        ({"neighbors": 8}, ValueError, "needs reg or noise"),
        ({"reg": 0.1, "neighbors": 8, "centers": 5}, ValueError, "neighbors and centers"),
        ({"reg": 0.0, "neighbors": 64}, rk.IllConditionedError, "raise reg or noise"),
        ({"reg": 0.1, "neighbors": 400}, MemoryError, "lower neighbors"),
    ],
)
def test_fit_refuses_invalid_options(options, error, message):
    with rk.limits(memory=5e6), pytest.raises(error, match=message):
        rk.RKHS(rk.Gaussian(3.0)).fit(*build_surface(500), **options)


def test_interrupted_prediction_leaves_the_function_usable():
    is_interrupted = False

    def compute_gram(X, Z):
        if is_interrupted:
            raise KeyboardInterrupt
        return rk.Matern(1.5)(X, Z)

    X, y = build_surface(100)
    f = rk.RKHS(rk.Custom(compute_gram)).fit(X, y, 1e-3, neighbors=8)
    is_interrupted = True
    with pytest.raises(KeyboardInterrupt):
        f(QUERIES)
    is_interrupted = False
    assert f(QUERIES).shape == (len(QUERIES),)
    assert_allclose(f(X), y, atol=0.3)
