"""`select_refinement` locates the cusps of a chain from its data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk

KERNEL = rk.Matern(2.5)
DOMAIN = rk.Box(0, 1)
TEST_POINTS = np.linspace(0, 1, 1001)


def evaluate_kinked_function(x, kinks):
    return np.sin(3 * x) + 2 * abs(x - kinks[0]) - 3 * abs(x - kinks[1])


def get_cusp_centers(f):
    return np.array([atom.center for atom, _ in f.kernel.terms if isinstance(atom, rk.Cusp)])


@pytest.mark.parametrize(("seed", "kinks"), [(0, (0.3, 0.7)), (1, (0.15, 0.55)), (2, (0.42, 0.83))])
def test_select_refinement_halves_test_error_with_cusps(seed, kinks):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, 150)
    y = evaluate_kinked_function(x, kinks) + 0.003 * rng.normal(size=len(x))
    refined = rk.select_refinement(rk.refinements(KERNEL, DOMAIN, by="cusps"), x, y, DOMAIN)
    expected = evaluate_kinked_function(TEST_POINTS, kinks)
    plain_error, refined_error = (
        np.mean((f(TEST_POINTS) - expected) ** 2) for f in (rk.RKHS(KERNEL).fit(x, y), refined)
    )
    assert refined_error < plain_error / 2
    assert_allclose(np.sort(get_cusp_centers(refined)[:2]), kinks, atol=0.01)
    assert refined.selection.steps[1] == f"add a cusp at {get_cusp_centers(refined)[0]:.6g}"


def test_select_refinement_locates_cusp_with_missing_values_and_intercept():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (120, 2))
    cone = np.linalg.norm(X - [0.3, 0.6], axis=1)
    Y = np.column_stack([100 + cone + X[:, 0] ** 2, np.sin(X[:, 1]) - 2 * cone])
    Y[::7, 0] = np.nan
    K = KERNEL * np.array([[1, 0.3], [0.3, 2]])
    chain = rk.refinements(K, rk.Box([0, 0], 1), "cusps", steps=1)
    f = rk.select_refinement(chain, X, Y, reg=1e-6, intercept=True)
    assert_allclose(get_cusp_centers(f), [[0.3, 0.6]], atol=0.005)
    assert_allclose(f(X), rk.RKHS(f.kernel).fit(X, Y, 1e-6, intercept=True)(X), atol=1e-6)


def test_select_refinement_locates_cusp_from_gradients():
    x = np.linspace(0, 1, 15)
    offsets = x - 0.37
    chain = rk.refinements(rk.Matern(3.5), DOMAIN, "cusps", steps=1, exponent=3)
    f = rk.select_refinement(chain, x, abs(offsets) ** 3, reg=1e-8, gradients=3 * offsets * abs(offsets))
    assert_allclose(get_cusp_centers(f), [0.37], atol=0.005)


def test_select_refinement_rejects_gradients_with_kinks():
    x = np.linspace(0, 1, 15)
    with pytest.raises(ValueError, match="exponent=1, but a fit with gradients needs more than 2"):
        rk.select_refinement(rk.refinements(KERNEL, DOMAIN, steps=1), x, x**2, gradients=2 * x)


def test_select_refinement_keeps_centers_of_plain_list():
    x = np.linspace(0, 1, 40)
    chain = rk.refinements(KERNEL, DOMAIN, steps=1)
    assert rk.select_refinement(list(chain), x, abs(x - 0.49), reg=1e-6).kernel == chain[1]


def test_load_restores_function_with_cusp(tmp_path):
    x = np.linspace(0, 1, 40)
    f = rk.RKHS(KERNEL).fit(x, abs(x - 0.3), 1e-6).refine(KERNEL + rk.Cusp(0.3, 1, 0.5), DOMAIN)
    f.save(tmp_path / "cusp.rks")
    loaded = rk.load(tmp_path / "cusp.rks")
    assert loaded.kernel == f.kernel
    assert_allclose(loaded(TEST_POINTS), abs(TEST_POINTS - 0.3), atol=1e-3)
    assert_allclose(loaded.std(TEST_POINTS), f.std(TEST_POINTS), rtol=1e-4)
