"""`learn` fits input matrices, warping scales and category correlations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import rkspaces as rk
from rkspaces.solvers.likelihood.input_maps import InputMatrixTransform, LogitTransform

ANGLE = np.radians(35)
STRETCH = np.diag([1 / 0.8, 1 / 0.1]) @ [[np.cos(ANGLE), np.sin(ANGLE)], [-np.sin(ANGLE), np.cos(ANGLE)]]
X = np.random.default_rng(0).uniform(size=(400, 2))
NOISE = 0.02
TRAINING_ROWS = slice(150)


def sample_field(kernel, points):
    rng = np.random.default_rng(1)
    return np.linalg.cholesky(kernel(points) + NOISE**2 * np.eye(len(points))) @ rng.normal(size=len(points))


def learn_field(kernel, points, y, **options):
    return rk.RKHS(kernel).learn(points[TRAINING_ROWS], y[TRAINING_ROWS], intercept=False, **options)


def compute_log_likelihood(kernel, points, y, noise=NOISE):
    gram = kernel(points[TRAINING_ROWS])
    return multivariate_normal(cov=gram + noise**2 * np.eye(len(gram))).logpdf(y[TRAINING_ROWS])


@pytest.mark.parametrize(
    ("transform", "value"),
    [
        (LogitTransform((), 0.0, 1.0), np.array(0.3)),
        (InputMatrixTransform.from_matrix(STRETCH, True, np.ones(2), np.ones(2)), STRETCH * [2, 3]),
        (InputMatrixTransform.from_matrix(STRETCH, False, np.ones(2), np.ones(2)), STRETCH + 0.5),
    ],
)
def test_transform_inverts_and_has_exact_tangents(transform, value):
    x = transform.encode_value(value)
    assert_allclose(transform.decode_value(x), value)
    x = x + 0.3
    steps = 1e-6 * np.eye(len(x))
    differences = [(transform.decode_value(x + step) - transform.decode_value(x - step)) / 2e-6 for step in steps]
    assert_allclose(transform.compute_tangents(x), differences, atol=1e-7)


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-6, 1e5)])
def test_learn_recovers_rotation_in_any_units(units):
    true_kernel = rk.Anisotropic(rk.Matern(2.5), STRETCH)
    y = sample_field(true_kernel, X)
    points = X * units
    f = learn_field(rk.Anisotropic(rk.Matern(2.5), np.eye(2)), points, y)
    assert f.log_likelihood == pytest.approx(compute_log_likelihood(f.kernel, points, y, f.noise[0]))
    assert f.log_likelihood > compute_log_likelihood(true_kernel, X, y)
    _, inverse_lengths, directions = np.linalg.svd(f.kernel.parameters["input_matrix"] * units)
    assert np.degrees(np.arctan(directions[1, 1] / directions[1, 0])) == pytest.approx(35, abs=1.5)
    assert inverse_lengths[0] / inverse_lengths[1] == pytest.approx(8, rel=0.2)
    per_input = learn_field(rk.Matern(2.5, [1.0, 1.0]), points, y)
    assert np.std(f(points[150:]) - y[150:]) < 0.7 * np.std(per_input(points[150:]) - y[150:])


def test_learn_rotates_axes_of_product_kernel():
    base = rk.Matern(1.5).select_inputs(0) * rk.Matern(2.5).select_inputs(1)
    y = sample_field(rk.Anisotropic(base, STRETCH), X)
    f = learn_field(rk.Anisotropic(base, np.eye(2)), X, y)
    assert f.log_likelihood > compute_log_likelihood(rk.Anisotropic(base, STRETCH), X, y)


def test_learn_converges_for_function_of_one_direction():
    y = np.sin(6 * X @ [0.6, 0.8]) + NOISE * np.random.default_rng(1).normal(size=400)
    f = learn_field(rk.Anisotropic(rk.Gaussian(), np.eye(2)), X, y)
    assert f.report.converged
    assert np.std(f(X[150:]) - y[150:]) < 1.2 * NOISE


@pytest.mark.parametrize("initial_scale", [1e-9, 1.0, 1e9])
def test_learn_finds_warping_from_any_initial_scale(initial_scale):
    points = np.column_stack([10 ** (6 * X[:, 0] - 3), X[:, 1]])
    true_kernel = rk.Warped(rk.Matern(2.5, [3.0, 0.05]), [0.01, 10.0])
    y = sample_field(true_kernel, points)
    f = learn_field(rk.Warped(rk.Matern(2.5, [1.0, 1.0]), [initial_scale] * 2), points, y)
    assert f.log_likelihood > compute_log_likelihood(true_kernel, points, y)
    assert 0.003 < f.kernel.parameters["scale"][0] < 0.03


@pytest.mark.parametrize("initial_correlation", [0.0, 0.5, 1.0])
def test_learn_finds_correlation(initial_correlation):
    points = np.column_stack([X[:, 0], np.floor(5 * X[:, 1])])
    smooth = rk.Matern(2.5, 0.1).select_inputs(0)
    true_kernel = smooth * rk.Categorical(0.8).select_inputs(1)
    y = sample_field(true_kernel, points)
    f = learn_field(smooth * rk.Categorical(initial_correlation).select_inputs(1), points, y)
    assert f.log_likelihood > compute_log_likelihood(true_kernel, points, y)
    assert f.kernel.parameters["factor1__correlation"] == pytest.approx(0.8, abs=0.15)


def test_learn_fits_length_scale_on_sphere():
    points = (X - 0.5) * [360, 180]
    true_kernel = rk.Spherical(rk.Matern(1.5, 0.4))
    y = sample_field(true_kernel, points)
    f = learn_field(rk.Spherical(rk.Matern(1.5, 500.0)), points, y)
    assert f.log_likelihood > compute_log_likelihood(true_kernel, points, y)


def test_learn_respects_fixed_and_bounded_map_parameters():
    points = np.column_stack([X, np.arange(400) % 3])
    kernel = rk.Warped(rk.Anisotropic(rk.Matern(2.5), STRETCH)).select_inputs([0, 1]) * rk.Categorical().select_inputs(
        2
    )
    y = sample_field(kernel, points)
    f = learn_field(kernel, points, y, fixed=["input_matrix"], bounds={"correlation": (0.9, 1), "scale": (2, 3)})
    assert_array_equal(f.kernel.parameters["factor0__input_matrix"], STRETCH)
    assert f.kernel.parameters["factor1__correlation"] == pytest.approx(0.9)
    assert 2 <= f.kernel.parameters["factor0__scale"] <= 3
    f = learn_field(kernel, points, y, bounds={"input_matrix": (1, 1)})
    assert_allclose(np.linalg.norm(f.kernel.parameters["factor0__input_matrix"], axis=0), 1)
