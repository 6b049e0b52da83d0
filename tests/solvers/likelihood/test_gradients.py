import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.likelihood_cases import compute_rmse

import rkspaces as rk

SPACE = rk.RKHS(rk.Gaussian(np.ones(2)))


def evaluate_function(X):
    value = np.sin(3 * X[:, 0]) * np.exp(X[:, 1])
    return 5 + value + 4 * X[:, 1], np.column_stack([3 * np.cos(3 * X[:, 0]) * np.exp(X[:, 1]), value + 4])


def sample_data(n=40):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 2))
    y, gradients = evaluate_function(X)
    return X, y + 0.1 * rng.normal(size=n), gradients + [0.02, 0.3] * rng.normal(size=(n, 2))


def compute_likelihood(kernel, X, observations, variances):
    observed_mask = ~np.isnan(observations.ravel())
    gram = rk.WithGradient(kernel)(X)[np.ix_(observed_mask, observed_mask)]
    root = np.linalg.cholesky(gram + np.diag(variances.ravel()[observed_mask]))
    indicator = np.linalg.solve(root, np.tile([1.0, 0, 0], len(X))[observed_mask])
    whitened = np.linalg.solve(root, observations.ravel()[observed_mask])
    whitened -= indicator * (indicator @ whitened) / (indicator @ indicator)
    return -(whitened @ whitened + np.log(2 * np.pi * root.diagonal() ** 2).sum()) / 2


def test_learn_with_gradients_maximizes_dense_likelihood():
    X, y, gradients = sample_data()
    y[:2] = np.nan
    gradients[5:9, 1] = np.nan
    weights = np.linspace(1, 1.2, 40)
    f = SPACE.learn(X, y, gradients=gradients, weights=weights)
    variances = weights[-1] / f.weights[-1] / weights[:, None]
    assert_allclose(np.sqrt(variances[0]), [0.1, 0.02, 0.3], rtol=0.35)
    assert_allclose(f.noise**2, variances[0, 0])
    observations = np.column_stack([y, gradients])
    assert_allclose(f.log_likelihood, compute_likelihood(f.kernel, X, observations, variances))
    for factors in np.exp(0.05 * np.random.default_rng(0).normal(size=(8, 6))):
        kernel = f.kernel.with_parameters(length_scale=f.kernel.parameters["length_scale"] * factors[:2]) * factors[2]
        assert compute_likelihood(kernel, X, observations, variances * factors[3:]) < f.log_likelihood + 1e-3


def test_learn_with_gradients_is_invariant_to_input_units():
    X, y, gradients = sample_data(25)
    units = np.array([1e-5, 1e6])
    f = SPACE.learn(X, y, gradients=gradients)
    scaled = SPACE.learn(X * units, y, gradients=gradients / units)
    assert_allclose(scaled(X * units), f(X), atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"neighbors": 20}, {"robust": True}, {"noise": 0.2}, {"tied_noise": True}])
def test_learn_with_gradients_reduces_error(options, tmp_path):
    X, y, gradients = sample_data(30)
    X_test = np.random.default_rng(1).uniform(-1, 1, (200, 2))
    expected, _ = evaluate_function(X_test)
    if "robust" in options:
        gradients[3, 0] += 50
    f = SPACE.learn(X, y, gradients=gradients, **options)
    assert compute_rmse(f(X_test), expected) < 0.6 * compute_rmse(SPACE.learn(X, y)(X_test), expected)
    f.save(tmp_path / "model.rks")
    assert_allclose(rk.load(tmp_path / "model.rks").std(X_test[:5]), f.std(X_test[:5]), rtol=1e-6)


@pytest.mark.parametrize("matrix", [1.0, np.eye(2)], ids=["scalar", "matrix"])
def test_learn_with_gradients_fits_outputs_of_different_scales(matrix):
    X, y, gradients = sample_data(20)
    units = np.array([1, 1e-6])
    f = rk.RKHS(SPACE.kernel * matrix).learn(
        X,
        np.column_stack([y, y + np.sin(9 * y) / 10]) * units,
        gradients=(gradients[:, None] + [[0], [0.01]] * np.sin(99 * X[:, None])) * units[:, None],
    )
    assert compute_rmse(f(X) / units, evaluate_function(X)[0][:, None]) < 0.08


def test_update_gives_new_derivatives_their_learned_noise():
    X, y, gradients = sample_data(25)
    updated = SPACE.learn(X[:20], y[:20], gradients=gradients[:20]).update(X[20:], y[20:], gradients=gradients[20:])
    assert_allclose(updated.weights[-1], updated.weights[0])
