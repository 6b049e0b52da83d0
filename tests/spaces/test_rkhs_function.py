"""Posteriors, vector fields, gradients and the selection of `reg`, against scikit-learn and known functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge

import rkspaces as rk


def sample_points(n, d=2, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (n, d))


def compute_rmse(f, truth, Z):
    return np.sqrt(np.mean((f(Z) - truth(Z)) ** 2))


def compute_finite_differences(f, Z, step=1e-5):
    return np.stack([(f(Z + h) - f(Z - h)) / (2 * step) for h in step * np.eye(Z.shape[1])], axis=-1)


def compute_waves(X):
    return np.column_stack([np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1]), np.cos(X @ [2, -3])])


def test_fit_matches_scikit_learn_kernel_ridge():
    X = sample_points(80)
    Z = sample_points(9, seed=1)
    weights = np.linspace(1, 3, 80)
    reference = KernelRidge(alpha=1e-3 * weights.sum(), kernel="rbf", gamma=2).fit(
        X, compute_waves(X), sample_weight=weights
    )
    assert_allclose(rk.RKHS(rk.Gaussian(0.5)).fit(X, compute_waves(X), 1e-3, weights=weights)(Z), reference.predict(Z))


@pytest.mark.parametrize("input_count", [1, 3])
def test_posterior_matches_scikit_learn_gaussian_process(input_count):
    X = sample_points(90, input_count)
    Z = sample_points(9, input_count, 1)
    noise = np.linspace(0.05, 0.3, 90)
    y = np.sin(3 * X.sum(axis=1))
    reference = GaussianProcessRegressor(2.0 * kernels.Matern(0.7, nu=2.5), alpha=noise**2, optimizer=None).fit(X, y)
    f = (
        rk.RKHS(2.0 * rk.Matern(2.5, 0.7))
        .fit(X[:-5], y[:-5], noise=noise[:-5])
        .update(X[-5:], y[-5:], noise=noise[-5:])
    )
    assert_allclose([f(Z), f.std(Z)], reference.predict(Z, return_std=True), atol=1e-10)
    assert_allclose(f.cov(Z), reference.predict(Z, return_cov=True)[1], atol=1e-10)


@pytest.mark.parametrize("has_known_noise", [True, False], ids=["noise given", "reg chosen"])
def test_std_is_calibrated_on_held_out_values(has_known_noise):
    kernel = rk.Matern(1.5, 0.4) * [[1, 0.8], [0.8, 1]]
    rng = np.random.default_rng(0)
    covered = []
    X = sample_points(250)
    root = np.linalg.cholesky(25 * kernel(X))
    for _ in range(12):
        truth = (root @ rng.normal(size=500)).reshape(250, 2) + 40
        Y = truth[:150] + rng.normal(size=(150, 2))
        space, options = (rk.RKHS(25 * kernel), {"noise": 1.0}) if has_known_noise else (rk.RKHS(kernel), {})
        f = space.fit(X[:150], Y, intercept=True, **options)
        covered.append(abs(f(X[150:]) - truth[150:]) < 1.96 * f.std(X[150:]))
    assert 0.93 < np.mean(covered) < 0.97


@pytest.mark.parametrize("input_count", [2, 3])
@pytest.mark.parametrize("base", [rk.Gaussian(0.8), rk.Matern(2.5, 0.8), rk.Wendland(2.0, 2)], ids=repr)
def test_vector_field_fit_has_zero_curl_or_divergence(base, input_count):
    X = sample_points(40, input_count)
    Y = sample_points(40, input_count, 1)
    Z = sample_points(9, input_count, 2)
    f, g = (rk.RKHS(kind(base)).fit(X, Y, 1e-2, intercept=True) for kind in (rk.CurlFree, rk.DivergenceFree))
    gradient = compute_finite_differences(f, Z)
    solenoidal = compute_finite_differences(g, Z)
    assert_allclose(gradient, gradient.swapaxes(1, 2), atol=1e-6)
    assert_allclose(np.trace(solenoidal, axis1=1, axis2=2), 0, atol=1e-6)
    assert min(abs(gradient).max(), abs(solenoidal).max()) > 1
    assert_allclose([f.jacobian(Z), g.jacobian(Z)], [gradient, solenoidal], atol=1e-6)


def test_interpolate_matches_values_and_gradients():
    X = sample_points(15)
    Z = sample_points(9, seed=1)
    gradients = compute_finite_differences(compute_waves, X)
    gradients[3, 1] = np.nan
    f = rk.RKHS(rk.Matern(2.5) * [[1, 0.5], [0.5, 1]]).interpolate(
        X, compute_waves(X), gradients=gradients, intercept=True
    )
    assert_allclose(f(X), compute_waves(X), atol=1e-9)
    assert_allclose(np.where(np.isnan(gradients), np.nan, f.jacobian(X)), gradients, atol=1e-9)
    assert_allclose(f.jacobian(Z), compute_finite_differences(f, Z), atol=1e-6)
    assert f.std(X).max() < 1e-5 < f.std(Z).min()


def test_gradients_reduce_error_in_fit_and_update():
    X = sample_points(30)
    Z = sample_points(200, seed=1)
    space = rk.RKHS(rk.Gaussian(0.8))
    Y = compute_waves(X)
    gradients = compute_finite_differences(compute_waves, X)
    assert 10 * compute_rmse(space.fit(X, Y, gradients=gradients), compute_waves, Z) < compute_rmse(
        space.fit(X, Y), compute_waves, Z
    )
    f = space.fit(X[:25], Y[:25], 1e-4, gradients=gradients[:25]).update(X[25:], Y[25:], gradients=gradients[25:])
    assert_allclose(f(Z), space.fit(X, Y, f.reg, gradients=gradients)(Z), atol=1e-10)


def test_inner_product_reproduces_values():
    X = sample_points(20)
    space = rk.RKHS(rk.Gaussian() * [[1, 0.5j], [-0.5j, 1]])
    direction = np.array([1 + 2j, -1j])
    for f in (
        space.fit(X, compute_waves(X), 1e-2),
        space.fit(X, compute_waves(X), 1e-2, gradients=compute_finite_differences(compute_waves, X)),
    ):
        section = space.function([[0.3, 0.1]], [direction])
        assert_allclose(space.inner(f, section), np.vdot(direction, f([[0.3, 0.1]])))
        assert_allclose(space.norm(f + f - 3j * f), abs(2 - 3j) * space.norm(f))


def compute_min_rmse(space, X, Y, Z):
    return min(compute_rmse(f, compute_waves, Z) for f in space.path(X, Y))


@pytest.mark.parametrize("jitter", [0, 1e-8, 1e-4])
def test_reg_selection_holds_out_near_duplicates_together(jitter):
    rng = np.random.default_rng(1)
    sites = sample_points(100)
    Z = sample_points(200, seed=1)
    space = rk.RKHS(rk.Matern(2.5, 0.5))
    site = rng.permutation(np.repeat(np.arange(100), rng.integers(1, 5, 100)))
    X = sites[site] + jitter * rng.normal(size=(len(site), 2))
    Y = (compute_waves(sites) + 0.3 * rng.normal(size=(100, 2)))[site]
    f = space.fit(X, Y)
    best = compute_min_rmse(space, X, Y, Z)
    assert f.report.validation.method == "leave-one-out by near-duplicates"
    assert compute_rmse(f, compute_waves, Z) < 1.1 * best
    assert compute_rmse(space.fit(X, Y, groups=np.arange(len(X))), compute_waves, Z) > 1.5 * best


def test_reg_selection_holds_out_spatial_blocks_of_tracks():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 1, 700)
    space = rk.RKHS(rk.Gaussian(0.4))
    X = np.column_stack([np.sin(19 * t), np.sin(27 * t + 1)])
    Z = 0.9 * sample_points(200)
    Y = compute_waves(X) + 0.03 * np.sin(t[:, None, None] * rng.uniform(50, 200, (2, 20)) + rng.uniform(0, 7, 20)).sum(
        axis=2
    )
    f = space.fit(X, Y)
    assert f.report.validation.method == "leave-one-out by spatial blocks"
    assert compute_rmse(f, compute_waves, Z) < 2 * compute_min_rmse(space, X, Y, Z)
    assert compute_rmse(space.fit(X, Y, groups=np.arange(700)), compute_waves, Z) > 3 * compute_rmse(
        f, compute_waves, Z
    )
