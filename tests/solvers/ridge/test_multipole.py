"""Ridge fits with fast multipole products against direct products and dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from support.point_layouts import draw_points

import rkspaces as rk
from rkspaces.multipole.product import MultipoleProduct

NOISE_VARIANCE = 0.01


@pytest.fixture
def product_calls(monkeypatch):
    """The number of rows of each multipole product."""
    calls = []
    multiply_values = MultipoleProduct.multiply_values

    def record_product(product, values):
        calls.append(len(values))
        return multiply_values(product, values)

    monkeypatch.setattr(MultipoleProduct, "multiply_values", record_product)
    return calls


def generate_data(layout, row_count):
    rng = np.random.default_rng(0)
    X = draw_points(layout, row_count, 2, rng)
    return X, np.sin(X @ rng.normal(0, 6, (2, 2))) + 0.1 * rng.normal(size=(row_count, 2))


def compute_matern_gram(X, Z):
    scaled_distances = 3**0.5 * cdist(X, Z) / 0.1
    return (1 + scaled_distances) * np.exp(-scaled_distances)


@pytest.mark.parametrize("layout", ["uniform", "clustered", "track"])
def test_fit_of_20000_rows_satisfies_directly_computed_equations(layout, product_calls):
    X, Y = generate_data(layout, 20_000)
    kernel = rk.Matern(1.5, 0.1)
    f = rk.RKHS(kernel).fit(X, Y, NOISE_VARIANCE / len(X))
    assert len(product_calls) > f.report.iterations > 0
    fitted = kernel.apply_gram(X, X, f.coef)
    assert_allclose(fitted[::200], compute_matern_gram(X[::200], X) @ f.coef, atol=1e-10)
    residual = Y - fitted - NOISE_VARIANCE * f.coef
    assert abs(residual).max() < 1e-10
    assert (residual**2).sum() / len(X) / f.report.objective <= f.report.gap < 1e-9


def test_fit_with_coupled_outputs_weights_and_intercept_is_optimal(product_calls):
    X, Y = generate_data("uniform", 9000)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(X))
    A = np.array([[1.0, 0.7], [0.7, 2.0]])
    with rk.limits(memory=5e8):
        f = rk.RKHS(rk.Matern(1.5, 0.1) * A).fit(X, Y + 5, 1e-5, weights=weights, intercept=True)
    assert product_calls
    fitted = compute_matern_gram(X[::50], X) @ f.coef @ A + f.intercept
    assert_allclose(weights[::50, None] * (Y[::50] + 5 - fitted), 1e-5 * weights.sum() * f.coef[::50], atol=1e-9)
    assert_allclose(f.coef.sum(axis=0), 0, atol=1e-7)


def test_large_prediction_and_jacobian_match_small_ones(product_calls):
    X, coef = generate_data("clustered", 12_000)
    queries = draw_points("uniform", 15_000, 2, np.random.default_rng(2))
    f = rk.RKHS(rk.Matern(1.5, 0.1)).function(X, coef)
    expected = compute_matern_gram(queries[:50], X) @ coef
    assert_allclose(f(queries)[:50], expected, rtol=0, atol=1e-11 * abs(expected).max())
    expected = f.jacobian(queries[:50])
    assert_allclose(f.jacobian(queries)[:50], expected, rtol=0, atol=1e-11 * abs(expected).max())
    assert product_calls == [len(X)] * 2
