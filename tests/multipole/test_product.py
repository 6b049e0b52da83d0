"""The fast multipole product against dense NumPy."""

import math
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from support.point_layouts import draw_points

import rkspaces as rk
from rkspaces.multipole.function import RadialFunction
from rkspaces.multipole.product import MultipoleProduct

LAYOUTS = ["uniform", "clustered", "track", "distant point", "offset", "duplicates", "line"]


def build_function(family, length_scales, difference_count=0):
    """Return the radial function, and its radial factor in NumPy as a function of the scaled distance."""
    kernel, formula, bound_modulus = {
        "exponential": (rk.Exponential(length_scales), lambda r: np.exp(-r), lambda modulus, imaginary: 1.0),
        "matern": (
            rk.Matern(1.5, length_scales),
            lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
            lambda modulus, imaginary: 1 + 3**0.5 * modulus,
        ),
        "gaussian": (
            rk.Gaussian(length_scales),
            lambda r: np.exp(-(r**2) / 2),
            lambda modulus, imaginary: math.exp(min(imaginary**2 / 2, 700)),
        ),
    }[family]
    profile = kernel.profile(len(length_scales))
    return RadialFunction(profile, length_scales, difference_count, family == "gaussian", bound_modulus), formula


def compute_dense_gram(formula, length_scales, targets, sources):
    return formula(cdist(targets, sources, "seuclidean", V=length_scales**2))


@pytest.mark.parametrize(("layout", "family"), list(zip(LAYOUTS, cycle(["exponential", "matern", "gaussian"]))))
@pytest.mark.parametrize(("dimension", "tolerance"), [(2, 1e-5), (2, 1e-12), (3, 1e-4)])
def test_product_meets_tolerance_and_bound(layout, family, dimension, tolerance):
    rng = np.random.default_rng(0)
    points = draw_points(layout, 12_000, dimension, rng)
    values = rng.normal(size=(len(points), 2))
    length_scales = np.array([0.1, 0.23, 0.4][:dimension])
    function, formula = build_function(family, length_scales)
    product = MultipoleProduct(function, points, points, tolerance, 2)
    expected = compute_dense_gram(formula, length_scales, points[::60], points) @ values
    errors = np.linalg.norm(product.multiply_values(values)[::60] - expected, axis=1)
    assert np.linalg.norm(errors) < 2 * tolerance * np.linalg.norm(expected)
    bounds = product.bound_errors(np.linalg.norm(values, axis=1))[::60]
    assert np.isfinite(bounds).all()
    assert (errors <= bounds + 1e-14 * len(points)).all()
    assert product.cost < len(points) ** 2 * 3


@pytest.mark.parametrize("seed", range(12))
def test_error_bound_holds_for_each_source(seed):
    """A single unit source leaves no cancellation for the bound to profit from."""
    rng = np.random.default_rng(seed)
    dimension = 2 + seed % 2
    length_scales = 10 ** rng.uniform(-1.7, 0) * rng.uniform(0.5, 2, dimension)
    function, formula = build_function(["exponential", "matern", "gaussian"][seed % 3], length_scales)
    targets = draw_points(LAYOUTS[seed % 4], 6000, dimension, rng)
    sources = draw_points("uniform", 5000, dimension, rng)
    product = MultipoleProduct(function, targets, sources, 10 ** rng.uniform(-5, -2))
    values = np.eye(len(sources), 8)
    errors = abs(product.multiply_values(values) - compute_dense_gram(formula, length_scales, targets, sources[:8]))
    bounds = np.column_stack([product.bound_errors(column) for column in values.T])
    assert errors.max() > 1e-13
    assert (errors <= bounds + 1e-15).all()


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("difference_count", [1, 2])
def test_product_with_differences_matches_dense(dimension, difference_count):
    rng = np.random.default_rng(1)
    targets = rng.uniform(size=(9000, dimension))
    sources = rng.uniform(-0.5, 1, size=(11_000, dimension))
    values = rng.normal(size=(len(sources), 1)) + 1j * rng.normal(size=(len(sources), 1))
    length_scales = np.full(dimension, 0.3)
    function, formula = build_function("matern", length_scales, difference_count)
    tolerance = 1e-8 if dimension == 2 else 1e-3
    product = MultipoleProduct(function, targets, sources, tolerance, 2)
    gram = compute_dense_gram(formula, length_scales, targets[:40], sources)
    differences = targets[:40, None] - sources
    expected = np.hstack([gram * np.prod(differences**powers, axis=2) @ values for powers in function.component_powers])
    assert_allclose(product.multiply_values(values)[:40], expected, atol=3 * tolerance * abs(expected).max(), rtol=0)
    assert np.isinf(product.bound_errors(abs(values[:, 0]))).any()


def test_product_is_independent_of_threads_and_column_blocks():
    rng = np.random.default_rng(2)
    points = draw_points("clustered", 20_000, 2, rng)
    values = rng.normal(size=(len(points), 35))
    product = MultipoleProduct(build_function("matern", np.full(2, 0.2))[0], points, points, 1e-6, 35)
    with rk.limits(threads=1):
        expected = product.multiply_values(values)
    with rk.limits(threads=3):
        assert_array_equal(product.multiply_values(values), expected)
    assert_allclose(product.multiply_values(values[:, 30:]), expected[:, 30:], atol=1e-10)


@pytest.mark.parametrize(("target_count", "source_count"), [(1, 1), (1, 3000), (3000, 1), (50, 50)])
def test_product_handles_few_points(target_count, source_count):
    rng = np.random.default_rng(3)
    targets = rng.uniform(size=(target_count, 2))
    sources = rng.uniform(size=(source_count, 2))
    values = rng.normal(size=(source_count, 2))
    function, formula = build_function("matern", np.ones(2))
    actual = MultipoleProduct(function, targets, sources, 1e-12, 2).multiply_values(values)
    assert_allclose(actual, compute_dense_gram(formula, np.ones(2), targets, sources) @ values, atol=1e-10)
