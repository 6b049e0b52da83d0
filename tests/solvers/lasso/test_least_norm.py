"""Least-norm interpolation in an RKBS."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.convex_cases import (
    FULL_MATRIX,
    KERNELS,
    MATERN,
    NORMS,
    CvxpyModel,
    assert_optimal,
    build_norm_sum,
    generate_data,
    solve_with_cvxpy,
)

import rkspaces as rk

KINDS = [kind for kind in KERNELS if kind != "singular"]


def assert_least_norm(space, X, Y, **options):
    cp = pytest.importorskip("cvxpy")
    f = space.interpolate(X, Y, **options)
    observed_mask = ~np.isnan(Y)
    assert_allclose(f(X)[observed_mask], Y[observed_mask], atol=1e-8)
    reference = CvxpyModel(space.kernel, X, Y, **options)
    assert_optimal(f, reference, reference.build_norm(space.p), cp.multiply(reference.weights, reference.residual) == 0)
    assert_allclose(f.norm(), f.report.objective)
    return f


@pytest.mark.parametrize("case", range(2 * len(KINDS)))
def test_interpolate_matches_cvxpy_with_more_centers_than_rows(case):
    kind = KINDS[case % len(KINDS)]
    p = NORMS[case % len(NORMS)]
    X, Y, _ = generate_data(kind, "missing" if case % 2 else "none", case % 3 == 0, n=6)
    centers = np.vstack([generate_data(kind, n=14, seed=1)[0], X])
    f = assert_least_norm(rk.RKBS(KERNELS[kind], p), X, Y, centers=centers, intercept=case % 4 == 1)
    assert_array_equal(f.centers, centers[f.support])
    assert f.report.restricted


@pytest.mark.parametrize("kind", KINDS)
def test_interpolate_solves_linear_system_for_invertible_gram(kind):
    X, Y, _ = generate_data(kind, is_complex=True, n=8)
    f = rk.RKBS(KERNELS[kind], 1.5).interpolate(X, Y)
    gram = KERNELS[kind](X)
    assert_allclose(f.coef.ravel(), np.linalg.solve(gram, Y.reshape(len(gram), -1)).ravel(), rtol=1e-7)
    assert f.report.solver == "linear solve"
    assert f.report.gap < 1e-8


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_interpolate_matches_cvxpy_when_not_unique(p):
    X, Y, _ = generate_data(weighting="missing", n=9)
    assert_least_norm(rk.RKBS(MATERN * FULL_MATRIX, p), X, Y)
    assert_least_norm(rk.RKBS(MATERN, p), X, np.nan_to_num(Y), intercept=True)
    assert_least_norm(rk.RKBS(rk.Polynomial(2), p), X, np.c_[X**2, X[:, 0] * X[:, 1] - 1])


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_interpolate_recovers_sparse_function(p):
    rng = np.random.default_rng(0)
    centers = rng.uniform(-1, 1, (90, 2))
    X = rng.uniform(-1, 1, (50, 2))
    space = rk.RKBS(rk.Gaussian(0.3), p)
    expected = space.function(centers[[3, 40]], [[1, -2], [0.5, 1]])
    f = space.interpolate(X, expected(X), centers=centers)
    assert_array_equal(f.support, [3, 40])
    assert_allclose(f.coef, expected.coef, atol=1e-7)


def test_interpolate_avoids_gram_matrix_for_long_series():
    X = np.random.default_rng(0).permutation(20_000) / 100
    Y = np.c_[np.sin(X), 1j * np.cos(X), X]
    with rk.limits(memory=1e8):
        f = rk.RKBS(rk.Exponential() * FULL_MATRIX, 1).interpolate(X, Y)
    assert_allclose(f(X), Y, atol=1e-8)
    assert f.report.converged


def test_interpolate_handles_ill_conditioned_gram():
    X = np.arange(20.0)
    Y = np.c_[np.sin(X / 3), np.cos(X / 3)]
    f = rk.RKBS(rk.Gaussian(3)).interpolate(X + 1.7e9, Y)
    assert_allclose(f(X + 1.7e9), Y, atol=1e-8)


def test_interpolate_handles_duplicate_rows_and_zero_targets():
    X = np.array([0, 1, 2, 1.0])
    space = rk.RKBS(MATERN, 3)
    f = space.interpolate(X, [1, 2, 3, 2])
    assert_allclose(f(X), [1, 2, 3, 2])
    assert_array_equal(f.support, [0, 1, 2])
    for options in ({}, {"centers": X + 0.5}, {"intercept": True}):
        zero = space.interpolate(X, np.zeros((4, 2)), **options)
        assert (len(zero.centers), zero.report.gap) == (0, 0)
    with pytest.raises(ValueError, match="rows 1 and 3"):
        space.interpolate(X, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("kernel", "count"), [(MATERN, 4), (rk.Polynomial(1), None), (KERNELS["singular"], None), (rk.Gaussian(100), None)]
)
def test_interpolate_rejects_infeasible_targets(kernel, count):
    X, Y, _ = generate_data()
    with pytest.raises(rk.IllConditionedError, match="has a relative residual of"):
        rk.RKBS(kernel, 1.5).interpolate(X, Y, centers=count and X[:count])


def generate_feasible_case(seed):
    """Return a space with a random, possibly singular output matrix, and data that a known function interpolates."""
    rng = np.random.default_rng(seed)
    input_count, output_count, row_count = (int(rng.choice(options)) for options in ([1, 2], [2, 3], [5, 10, 20, 35]))
    p = float(rng.choice([1, 1.5, 2, np.inf]))
    factor = rng.normal(size=(output_count, int(rng.integers(1, output_count + 1))))
    length_scale = float(10 ** rng.uniform(-1, 0))
    kernel = [rk.Gaussian(length_scale), rk.Matern(2.5, length_scale), rk.Exponential(length_scale)][rng.integers(3)]
    space = rk.RKBS(kernel * (factor @ factor.T), p)
    X = rng.uniform(-1, 1, (row_count, input_count))
    center_count = int(rng.choice([2, row_count]))
    feasible = space.function(X[:center_count], rng.normal(size=(center_count, output_count)))
    Y = feasible(X)
    options = {"intercept": bool(rng.random() < 0.4)}
    if rng.random() < 0.4:
        options["centers"] = np.vstack([X, rng.uniform(-1, 1, (15, input_count))])
    if rng.random() < 0.4:
        Y[rng.integers(1, row_count, 2), 0] = np.nan
    return space, X, Y, options, feasible


ILL_CONDITIONED_SEEDS = [51, 92, 118, 123, 153, 275, 298, 350, 370, 376, 426, 580, 621, 691]


@pytest.mark.parametrize("seed", [*range(30), *ILL_CONDITIONED_SEEDS])
def test_interpolant_is_certified_and_no_larger_than_feasible_function(seed):
    space, X, Y, options, feasible = generate_feasible_case(seed)
    f = space.interpolate(X, Y, **options)
    assert f.report.gap <= 1e-6
    assert f.norm() <= feasible.norm() * (1 + 1e-6)
    assert np.nanmax(abs(f(X) - Y)) <= 1e-9 * np.nanmax(abs(Y))


@pytest.mark.parametrize("seed", [59, 597])
def test_interpolate_matches_cvxpy_for_singular_output_matrix(seed):
    """The Gram matrix is invertible, so the reference constrains the coefficients without depending on it."""
    cp = pytest.importorskip("cvxpy")
    space, X, Y, _, feasible = generate_feasible_case(seed)
    output_matrix = space.kernel(X[:1])
    coef = cp.Variable(Y.shape)
    constraint = (coef - feasible.coef) @ output_matrix == 0
    expected = solve_with_cvxpy(build_norm_sum(coef, space.p), constraint)
    assert_allclose(space.interpolate(X, Y).norm(), expected, rtol=2e-6)
