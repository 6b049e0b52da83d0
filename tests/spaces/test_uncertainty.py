"""The posterior of every kind of ridge fit, against dense NumPy formulas and scikit-learn."""

import pickle
import tracemalloc
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import rkspaces as rk
from rkspaces.solvers.ridge import sampling

ROW_COUNT = 40
REAL_MATRIX = np.array([[1.0, 0.6], [0.6, 2.0]])
COMPLEX_MATRIX = np.array([[1.0, 0.5j], [-0.5j, 2.0]])
MATERN = rk.Matern(2.5, 0.6)


class Case(NamedTuple):
    kernel: rk.Kernel
    dimension: int = 2
    has_missing_values: bool = False
    has_gradients: bool = False
    has_complex_targets: bool = False
    row_count: int = ROW_COUNT


CASES = {
    "scalar": Case(MATERN),
    "separable": Case(MATERN * REAL_MATRIX, row_count=110),
    "coupled": Case(MATERN * REAL_MATRIX + rk.Gaussian(0.9) * np.diag([1.0, 0.1]) + rk.Polynomial(1)),
    "missing": Case(MATERN * REAL_MATRIX, has_missing_values=True, row_count=110),
    "scalar-missing": Case(MATERN, has_missing_values=True),
    "gradients": Case(MATERN, has_gradients=True),
    "rough-gradients": Case(rk.Matern(1.5, 0.6) * REAL_MATRIX, has_gradients=True, has_missing_values=True),
    "field": Case(rk.DivergenceFree(rk.Gaussian(0.4))),
    "complex-kernel": Case(MATERN * COMPLEX_MATRIX, has_complex_targets=True, row_count=110),
    "complex-targets": Case(MATERN, has_complex_targets=True),
    "series": Case(rk.Matern(1.5, 0.3) * REAL_MATRIX + rk.Exponential() * rk.Cosine(9.0), 1, True, row_count=110),
    "complex-series": Case(rk.Matern(2.5, 0.3) * COMPLEX_MATRIX, 1, has_complex_targets=True, row_count=110),
    "brownian": Case(rk.BrownianBridge(), 1, row_count=110),
}
NOISE = np.array([0.2, 0.3])
KINDS = {"exact": {}, "centers": {"centers": 12}, "neighbors": {"neighbors": 8}}
for_each_case = pytest.mark.parametrize("name", CASES)
for_each_kind = pytest.mark.parametrize("kind", KINDS)


@cache
def build_data(name):
    case = CASES[name]
    rng = np.random.default_rng(0)
    X = rng.random((case.row_count, case.dimension))
    Y = 3 + rng.normal(size=(case.row_count, 2)) * [1, 5]
    if case.has_complex_targets:
        Y = Y + 1j * rng.normal(size=Y.shape)
    if case.has_missing_values:
        Y[::7, 0] = np.nan
    gradients = rng.normal(size=(*Y.shape, case.dimension)) if case.has_gradients else None
    return X, Y, gradients, rng.uniform(0.01, 0.99, (5, case.dimension))


@cache
def fit_case(name, kind="exact", intercept=True, reg=None):
    X, Y, gradients, _ = build_data(name)
    noise = NOISE if reg is None else None
    return rk.RKHS(CASES[name].kernel).fit(
        X, Y, reg, noise=noise, intercept=intercept, gradients=gradients, **KINDS[kind]
    )


def compute_dense_posterior(name, Z, intercept, noise=NOISE, scales=1.0):
    """Return the mean and the covariance at `Z`, and the log-likelihood, for the kernel times `scales` squared."""
    X, Y, gradients, _ = build_data(name)
    kernel = CASES[name].kernel
    stride = 1
    if gradients is not None:
        stride += X.shape[1]
        kernel = rk.WithGradient(kernel)
        Y = np.concatenate([Y[:, :, None], gradients], axis=2).reshape(len(X), -1)
    points = np.vstack([X, Z])
    width = kernel.get_block_size(X.shape[1])
    blocks = kernel(points).reshape(len(points), width, len(points), width)
    gram = np.einsum("ab,isjt->iasjbt", np.eye(Y.shape[1] // width), blocks).reshape(len(points) * Y.shape[1], -1)
    entry_scales = np.tile(np.broadcast_to(scales, 2).repeat(stride), len(points))
    gram = gram * np.outer(entry_scales, entry_scales)
    observed = np.flatnonzero(~np.isnan(Y))
    queries = np.arange(Y.size, len(gram), stride)
    basis = np.tile(np.eye(Y.shape[1])[:, ::stride], (len(points), 1))[:, : 2 * intercept]
    matrix = gram[np.ix_(observed, observed)] + np.diag(np.tile(noise.repeat(stride) ** 2, len(X))[observed])
    zeros = np.zeros((basis.shape[1], basis.shape[1]))
    saddle = np.block([[matrix, basis[observed]], [basis[observed].T, zeros]])
    border = np.vstack([gram[np.ix_(observed, queries)], basis[queries].T])
    y = Y.ravel()[observed]
    solution = np.linalg.solve(saddle, np.append(y, zeros[:1]))
    covariance = gram[np.ix_(queries, queries)] - border.conj().T @ np.linalg.solve(saddle, border)
    residual = y - basis[observed] @ solution[len(y) :]
    misfit = np.vdot(residual, solution[: len(y)]).real
    if np.iscomplexobj(residual):
        log_likelihood = -misfit - np.linalg.slogdet(np.pi * matrix).logabsdet
    else:
        log_likelihood = -(misfit + np.linalg.slogdet(2 * np.pi * matrix).logabsdet) / 2
    return border.conj().T @ solution, covariance, log_likelihood


def assert_sample_moments(f, Z, samples, covariance):
    """Assert that the mean, the covariance and the pseudo-covariance are within 5 standard errors."""
    errors = (samples - f(Z)).reshape(len(samples), -1)
    std = np.sqrt(covariance.diagonal().real)
    errors = errors / std
    tolerance = 5 * np.sqrt(2 / len(samples))
    assert abs(errors.mean(axis=0)).max() < tolerance
    assert_allclose(errors.T @ errors.conj() / len(samples), covariance / np.outer(std, std), atol=tolerance)
    if np.iscomplexobj(samples):
        assert abs(errors.T @ errors / len(samples)).max() < tolerance


def test_posterior_equals_gaussian_process_regressor():
    X, Y, _, Z = build_data("scalar")
    reference = GaussianProcessRegressor(Matern(0.6, nu=2.5), alpha=0.04, optimizer=None).fit(X, Y[:, 0])
    f = rk.RKHS(MATERN).fit(X, Y[:, 0], noise=0.2)
    mean, covariance = reference.predict(Z, return_cov=True)
    assert_allclose(f(Z), mean, rtol=1e-8)
    assert_allclose(f.std(Z), reference.predict(Z, return_std=True)[1], rtol=1e-8)
    assert_allclose(f.cov(Z), covariance, atol=1e-12)
    assert f.log_likelihood == pytest.approx(reference.log_marginal_likelihood_value_, rel=1e-10)
    assert (f.std_jacobian(Z).shape, f.draw_samples(Z, 3).shape, f.noise.shape) == ((5, 2), (3, 5), (1,))


@for_each_case
@pytest.mark.parametrize("intercept", [False, True])
def test_posterior_equals_dense_formulas(name, intercept):
    Z = build_data(name)[3]
    f = fit_case(name, intercept=intercept)
    mean, covariance, log_likelihood = compute_dense_posterior(name, Z, intercept)
    noisy_covariance = covariance + np.diag(np.tile(NOISE**2, len(Z)))
    assert_allclose(f(Z).ravel(), mean, rtol=1e-8)
    assert_allclose(f.cov(Z, include_noise=True), noisy_covariance, atol=1e-10)
    assert_allclose(f.std(Z, include_noise=True).ravel() ** 2, noisy_covariance.diagonal().real, rtol=1e-8)
    assert_allclose(f.cov(Z[:2], Z[2:], include_noise=True), covariance[:4, 4:], atol=1e-10)
    assert_allclose(f.cov(np.tile(Z, (4, 1)), Z[:2])[:10], covariance[:, :4], atol=1e-10)
    assert f.log_likelihood == pytest.approx(log_likelihood, rel=1e-9)


@for_each_case
def test_fit_by_reg_has_noise_and_likelihood_of_its_amplitudes(name):
    X, _, _, Z = build_data(name)
    f = fit_case(name, reg=1e-3)
    scales = f.noise / np.sqrt(1e-3 * len(X))
    _, covariance, log_likelihood = compute_dense_posterior(name, Z, True, f.noise, scales)
    assert_allclose(f.cov(Z), covariance, atol=1e-9 * abs(covariance).max())
    assert_allclose(f.cov(Z[:1], np.tile(Z, (2, 1)))[:, :10], covariance[:2], atol=1e-9 * abs(covariance).max())
    assert f.log_likelihood == pytest.approx(log_likelihood, rel=1e-9)


@pytest.mark.parametrize("name", ["scalar", "separable", "scalar-missing", "complex-kernel"])
def test_centers_at_all_rows_give_exact_noise(name):
    X, Y, _, _ = build_data(name)
    f = rk.RKHS(CASES[name].kernel).fit(X, Y, 1e-3, intercept=True, centers=X)
    assert_allclose(f.noise, fit_case(name, reg=1e-3).noise, rtol=1e-7)
    assert f.log_likelihood is None


@pytest.mark.parametrize("name", [name for name in CASES if name != "brownian"])
@for_each_kind
def test_std_jacobian_equals_central_differences(name, kind):
    Z = build_data(name)[3]
    f = fit_case(name, kind, reg=1e-3)
    steps = 1e-6 * np.eye(Z.shape[1])
    expected = np.stack([(f.std(Z + step) - f.std(Z - step)) / 2e-6 for step in steps], axis=2)
    assert_allclose(f.std_jacobian(Z), expected, atol=1e-5 * abs(expected).max())


@for_each_case
@pytest.mark.parametrize("kind", ["centers", "neighbors"])
def test_cross_covariance_is_block_of_joint_covariance(name, kind):
    Z = build_data(name)[3]
    f = fit_case(name, kind)
    assert_allclose(f.cov(Z[:2], Z[2:]), f.cov(Z)[:4, 4:], atol=1e-10)


@for_each_case
@for_each_kind
def test_samples_have_posterior_moments(name, kind):
    Z = build_data(name)[3]
    f = fit_case(name, kind, reg=1e-3)
    assert_sample_moments(f, Z, f.draw_samples(Z, 4000, rng=0), f.cov(Z))
    assert_sample_moments(f, Z, f.draw_samples(Z, 1000, rng=1, include_noise=True), f.cov(Z, include_noise=True))


@for_each_case
@for_each_kind
def test_corrected_prior_samples_have_posterior_moments(name, kind, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SMALL_ORDER", 0)
    monkeypatch.setattr(sampling, "MAX_RANK_FRACTION", 1000)
    Z = build_data(name)[3]
    f = fit_case(name, kind, reg=1e-3)
    assert_sample_moments(f, Z, f.draw_samples(Z, 1000, rng=0), f.cov(Z))


@pytest.mark.parametrize(
    ("kernel", "dimension", "neighbors"),
    [(rk.Matern(1.5, 0.1), 1, None), (rk.Gaussian(0.7) + rk.Polynomial(1), 2, None), (rk.Matern(1.5, 0.3), 2, 32)],
)
def test_samples_at_many_points_need_no_covariance_matrix(kernel, dimension, neighbors):
    rng = np.random.default_rng(0)
    X = rng.random((100, dimension))
    Z = rng.random((5000, dimension))
    f = rk.RKHS(kernel).fit(X, np.sin(5 * X[:, 0]), noise=0.1, intercept=True)
    with rk.limits(memory=8e7):
        samples = f.draw_samples(Z, 300, rng=0, neighbors=neighbors)
    near = np.argsort(np.linalg.norm(Z - Z[0], axis=1))[[0, 1, 5, 50, 500]]
    covariance = replace(f, neighbors=neighbors).cov(Z[near])
    assert_sample_moments(f, Z[near], samples[:, near], covariance)
    increments = samples[:, near[0]] - samples[:, near[1]]
    assert increments.var() == pytest.approx(covariance[:2, :2].ravel() @ [1, -1, -1, 1], rel=0.35)


def test_sequential_simulation_of_smooth_kernel_is_stable():
    rng = np.random.default_rng(0)
    X = rng.random((500, 2))
    Z = rng.random((5000, 2))
    f = rk.RKHS(rk.Gaussian(0.05)).fit(X, X[:, 0], noise=0.1, neighbors=32)
    scores = (f.draw_samples(Z, 20, rng=0) - f(Z)) / f.std(Z)
    assert scores.var() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["scalar", "missing"])
@pytest.mark.parametrize("kind", ["exact", "centers"])
def test_std_stays_within_memory_limit(name, kind):
    f = fit_case(name, kind)
    Z = np.random.default_rng(0).random((10_000, 2))
    expected = f.std(Z)
    with rk.limits(memory=2e6):
        tracemalloc.start()
        std = f.std(Z)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 2e6
    assert_allclose(std, expected)


def test_exact_samples_beyond_memory_name_neighbors():
    with rk.limits(memory=2e7), pytest.raises(MemoryError, match="neighbors=64"):
        fit_case("scalar").draw_samples(np.random.default_rng(0).random((3000, 2)))


def test_samples_of_interpolant_pass_through_data():
    x = np.linspace(0, 1, 8)
    f = rk.RKHS(rk.Gaussian(0.2)).interpolate(x, np.sin(6 * x), intercept=True)
    samples = f.draw_samples(np.r_[x, x[0], 0.07, 0.07], 20, rng=0, include_noise=True)
    assert_allclose(samples[:, :8], np.tile(np.sin(6 * x), (20, 1)), atol=1e-6)
    assert_allclose(samples[:, -1], samples[:, -2], atol=1e-6)
    assert samples[:, -1].std() > 1e-3
    assert np.isfinite(f.std_jacobian(x)).all()


def test_finite_rank_fit_with_small_noise_has_posterior_of_linear_regression():
    rng = np.random.default_rng(0)
    X = rng.random((1000, 2))
    Z = rng.random((600, 2))
    f = rk.RKHS(rk.Polynomial(1)).fit(X, X[:, 0], noise=1e-3)
    features = np.c_[np.ones(1000), X]
    query_features = np.c_[np.ones(600), Z]
    gains = query_features @ np.linalg.inv(np.eye(3) + 1e6 * features.T @ features)
    covariance = gains @ query_features.T
    std = np.sqrt(covariance.diagonal())
    assert_allclose(f.cov(Z, Z[:2]), covariance[:, :2], atol=1e-5 * covariance.max())
    assert_allclose(f.std_jacobian(Z[:5]), gains[:5, 1:] / std[:5, None], atol=1e-4 * std.max())
    assert_sample_moments(f, Z[:5], f.draw_samples(Z, 500, rng=0)[:, :5], covariance[:5, :5])


def test_iterative_fit_has_posterior_of_direct_fit():
    rng = np.random.default_rng(0)
    X = rng.random((500, 2))
    Z = rng.random((4, 2))
    space = rk.RKHS(MATERN)
    direct = space.fit(X, np.sin(5 * X[:, 0]), noise=0.1, intercept=True)
    with rk.limits(memory=1.5e6):
        f = space.fit(X, np.sin(5 * X[:, 0]), noise=0.1, intercept=True)
        assert "conjugate gradients" in f.report.solver
        assert_allclose(f.std_jacobian(Z), direct.std_jacobian(Z), atol=1e-7)
        assert_allclose(f.cov(X[:20], Z[:1]), direct.cov(X[:20], Z[:1]), atol=1e-10)
        assert_allclose(f.draw_samples(Z, 3, rng=0), direct.draw_samples(Z, 3, rng=0), atol=1e-7)
        with pytest.raises(MemoryError, match="log_likelihood of 500 rows"):
            _ = f.log_likelihood
    assert f.log_likelihood == pytest.approx(direct.log_likelihood, rel=1e-10)


@for_each_kind
@pytest.mark.parametrize("reg", [None, 1e-3])
def test_loaded_fit_has_same_uncertainty(kind, reg, tmp_path):
    Z = build_data("missing")[3]
    f = fit_case("missing", kind, reg=reg)
    f.save(tmp_path / "model.rks")
    for loaded in rk.load(tmp_path / "model.rks"), pickle.loads(pickle.dumps(f)):
        assert_allclose(loaded.noise, f.noise)
        assert loaded.log_likelihood == pytest.approx(f.log_likelihood)
        assert_allclose(loaded.std_jacobian(Z), f.std_jacobian(Z))
        assert_allclose(loaded.draw_samples(Z, 2, rng=0), f.draw_samples(Z, 2, rng=0))


def test_learn_with_weights_has_noise_of_weight_one():
    rng = np.random.default_rng(0)
    x = rng.random(200)
    weights = rng.uniform(1, 9, 200)
    f = rk.RKHS(MATERN).learn(x, np.sin(5 * x) + 0.1 * rng.normal(size=200) / weights**0.5, weights=weights)
    assert_allclose(f.noise, [0.1], rtol=0.15)
    updated = f.update([0.5], [3.0], weights=[4.0])
    assert_array_equal(updated.noise, f.noise)
    assert_allclose(updated(x), f.update([0.5], [3.0], noise=f.noise / 2)(x))


@pytest.mark.parametrize("centers", [None, 5])
def test_include_noise_refuses_noise_for_each_row(centers):
    X, Y, _, Z = build_data("scalar")
    f = rk.RKHS(MATERN).fit(X, Y, noise=abs(Y), centers=centers)
    for call in f.std, f.cov, f.draw_samples:
        with pytest.raises(ValueError, match="noise for each row"):
            call(Z, include_noise=True)


def test_function_without_fit_has_no_posterior():
    f = rk.RKHS(MATERN).function([0.0], [1.0])
    assert (f.noise, f.log_likelihood) == (None, None)
    for call in f.draw_samples, f.std_jacobian, lambda X: f.std(X, include_noise=True):
        with pytest.raises(ValueError, match="not fitted"):
            call([0.5])


@for_each_kind
def test_empty_queries_give_empty_results(kind):
    f = fit_case("scalar", kind)
    empty = np.empty((0, 2))
    assert f.draw_samples(empty, 3).shape == (3, 0, 2)
    assert f.std_jacobian(empty).shape == (0, 2, 2)
    assert f.cov(empty, np.zeros((3, 2))).shape == (0, 6)


def test_invalid_arguments_are_named():
    f = fit_case("scalar")
    with pytest.raises(ValueError, match="n_samples"):
        f.draw_samples([[0.0, 0.0]], 0)
    with pytest.raises(ValueError, match="rng is -1"):
        f.draw_samples([[0.0, 0.0]], rng=-1)
    with pytest.raises(ValueError, match="^Z "):
        f.cov([[0.0, 0.0]], [[np.nan, 0.0]])
