"""The arguments of `RKHS.fit`, and its errors."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk

X = np.arange(20.0)
Y = np.column_stack([np.sin(X / 3), np.cos(X / 3)]) + 0.05 * np.random.default_rng(0).normal(size=(20, 2))
Z = np.linspace(0, 19, 31)
A = np.array([[1, 0.5], [0.5, 2]])
SPACE = rk.RKHS(rk.Gaussian(3))


@pytest.fixture(params=[rk.Gaussian(3), rk.Gaussian(3) * A], ids=["scalar", "coupled"])
def space(request):
    return rk.RKHS(request.param)


@pytest.fixture(params=[1e-3, None], ids=["given", "chosen"])
def reg(request):
    return request.param


def test_fit_is_invariant_to_large_input_offset(space, reg):
    assert_allclose(space.fit(X + 1.7e9, Y, reg)(X + 1.7e9), space.fit(X, Y, reg)(X), atol=1e-12)


def test_fit_treats_repeated_input_as_weighted_mean(space):
    repeated_data = np.r_[X, 4], np.vstack([Y, Y[4] + 1])
    weighted_fit = space.fit(X, Y + 0.5 * (X == 4)[:, None], 1e-3, weights=1 + (X == 4))
    assert_allclose(space.fit(*repeated_data, 1e-3)(Z), weighted_fit(Z), atol=1e-11)
    with pytest.raises(ValueError, match="rows 4 and 20"):
        space.interpolate(*repeated_data)


def test_fit_ignores_only_missing_entries():
    Y_missing = np.where((X[:, None] % 2 == 0) & [False, True], np.nan, Y)
    f = SPACE.fit(X, Y_missing, 1e-3)
    assert_allclose(f(Z), np.c_[SPACE.fit(X, Y[:, 0], 1e-3)(Z), SPACE.fit(X[1::2], Y[1::2, 1], 2e-3)(Z)])
    assert_array_equal(np.isnan(f.loo_residuals()), np.isnan(Y_missing))
    assert_array_equal(SPACE.fit(X, np.ma.masked_invalid(Y_missing), 1e-3)(Z), f(Z))


def test_fit_is_equivariant_to_target_shift_and_scale(space, reg):
    f = space.fit(X, Y, reg, intercept=True)
    assert_allclose(space.fit(X, Y + np.array([1000, -50]), reg, intercept=True)(Z) - [1000, -50], f(Z), atol=1e-9)
    for scale in 1e-8, 1e8:
        g = space.fit(X, scale * Y, reg, intercept=True)
        assert_allclose(np.array([g(Z), g.std(Z)]) / scale, [f(Z), f.std(Z)], atol=1e-9)


def test_fit_ignores_row_with_zero_weight(space, reg):
    f = space.fit(np.r_[7.5, X], np.vstack([[1e6, -1e6], Y]), reg, weights=np.r_[0, np.ones(20)])
    assert_array_equal(f(Z), space.fit(X, Y, reg)(Z))
    assert_array_equal(f.support, np.arange(1, 21))
    assert np.isnan(f.loo_residuals()[0]).all()


def test_fit_ignores_outlier_with_negligible_weight(space, reg):
    weights = np.ones((20, 2))
    Y_outlier = Y.copy()
    Y_missing = Y.copy()
    weights[7, 1] = 1e-14
    Y_outlier[7, 1] = 1e6
    Y_missing[7, 1] = np.nan
    assert_allclose(space.fit(X, Y_outlier, reg, weights=weights)(Z), space.fit(X, Y_missing, reg)(Z), atol=1e-5)


def test_fit_reproduces_constant_outputs(space, reg):
    f = space.fit(X, np.tile([3.0, 0.0], (20, 1)), reg, intercept=True)
    assert_allclose(np.array([f(Z) - [3, 0], f.std(Z)]), 0, atol=1e-14)
    assert_allclose(SPACE.fit(X, np.c_[Y[:, 0], 0 * X + 0.1], reg, intercept=True)(Z)[:, 1], 0.1)


def test_fit_accepts_coupled_output_that_is_constant_within_rounding():
    rounded_constant = np.where(X % 3 == 0, 0.1 + 0.2, 0.3)
    f, g = (
        rk.RKHS(rk.Gaussian(3) * A).fit(X, np.c_[Y[:, 0], y], 1e-9, intercept=True) for y in (rounded_constant, 0 * X)
    )
    assert_allclose(f(Z), g(Z) + np.array([0, 0.3]), atol=1e-8)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_results_have_dimensions_of_targets(shape, reg):
    f = SPACE.fit(X, Y[:, 0].reshape(20, *shape), reg).update([3.5], np.zeros((1, *shape)))
    assert f(Z).shape == f.std(Z).shape == f.jacobian(Z).shape[:-1] == (31, *shape)
    assert f.loo_residuals().shape == (21, *shape)
    assert f.std([]).shape == (0, *shape)


def test_fit_copies_input_arrays():
    arrays = X[:, None].copy(), Y.copy(), 1 + X
    f = SPACE.fit(*arrays[:2], 1e-3, weights=arrays[2])
    g = SPACE.fit(X, Y, 1e-3, weights=1 + X)
    for array in arrays:
        array[...] = 1
    assert_array_equal(f.update([2.5], [[0, 1]]).std(Z), g.update([2.5], [[0, 1]]).std(Z))


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_fit_accepts_fewer_rows_than_outputs(row_count):
    kernel = rk.Gaussian(3) * (np.eye(10) + 1)
    targets = np.random.default_rng(0).normal(size=(row_count, 10))
    expected = np.linalg.solve(kernel(X[:row_count]) + 0.1 * row_count * np.eye(10 * row_count), targets.ravel())
    assert_allclose(rk.RKHS(kernel).fit(X[:row_count], targets, 0.1).coef.ravel(), expected)
    if row_count > 1:
        assert np.isfinite(rk.RKHS(kernel).fit(X[:row_count], targets, intercept=True).std(Z)).all()


def test_reg_selection_reaches_both_ends_of_grid():
    x = np.linspace(0, 19, 300)
    noiseless_fit = SPACE.fit(x, np.sin(x / 3))
    assert noiseless_fit.reg < 1e-11
    assert_allclose(noiseless_fit(Z), np.sin(Z / 3), atol=1e-5)
    assert abs(SPACE.fit(X, (-1) ** X)(Z)).max() < 1e-4


def test_reg_selection_ignores_rounding_error():
    f = SPACE.fit(0 * X, Y, intercept=True, groups=X)
    assert f.reg >= 1
    assert_allclose(f.update([0], [[1, 1]])([0])[0], (Y.sum(axis=0) + 1) / 21)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reg": -1}, r"reg is -1.*\[0, inf\)"),
        ({"reg": 1, "noise": 1}, "replaces reg"),
        ({"reg": 1, "cv": 3}, "choose reg"),
        ({"noise": [1, 0]}, "noise has 0"),
        ({"noise": np.ones(3)}, "noise has shape"),
        ({"groups": np.zeros(20)}, "one label"),
        ({"groups": np.arange(5)}, "groups has shape"),
        ({"cv": 21}, "cv is 21"),
        ({"cv": [([0, 1], [1, 2])]}, "both trains and tests on row 1"),
        ({"gradients": np.ones((20, 3))}, "gradients has shape"),
    ],
)
def test_fit_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        SPACE.fit(X, Y, **options)


@pytest.mark.parametrize(
    "kernel", [rk.Gaussian() * [[1, 2], [2, 1]], rk.Gaussian() * np.eye(3), rk.Step(), rk.Custom(lambda x, z: -x @ z.T)]
)
def test_fit_rejects_indefinite_or_mismatched_kernel(kernel):
    with pytest.raises(ValueError, match=r"definite|outputs|symmetric"):
        rk.RKHS(kernel).fit(X, Y, 1e-3)


def test_ill_conditioned_error_suggests_valid_reg():
    space = rk.RKHS(rk.Gaussian(30))
    with pytest.raises(rk.IllConditionedError, match="use fit in place of interpolate"):
        space.interpolate(X, Y)
    with pytest.raises(rk.IllConditionedError, match="raise reg from 1e-20 to 1e-09"):
        space.fit(X, Y, 1e-20)
    assert space.fit(X, Y, 1e-9).report.gap < 1e-12


def test_interpolate_with_intercept_accepts_numerically_singular_matrix():
    rng = np.random.default_rng(0)
    points = X[:2]
    for _ in range(40):
        root = rng.normal(size=(8, 7))
        latent = rng.normal(size=(2, 7))
        shift = rng.normal(size=8)
        for n in (1, 2):
            space = rk.RKHS(rk.Exponential() * (root @ root.T))
            f = space.interpolate(points[:n], latent[:n] @ root.T + shift, intercept=True)
            g = rk.RKHS(rk.Exponential()).interpolate(points[:n], latent[:n], intercept=True)
            assert_allclose(f(points + 0.4), g(points + 0.4) @ root.T + shift, atol=1e-7)


def test_interpolate_accepts_singular_gram_matrix():
    f = rk.RKHS(rk.Polynomial(2)).interpolate(X / 10, (X / 10) ** 2 - 1)
    assert_allclose(f(Z), Z**2 - 1, atol=1e-8)


@pytest.mark.parametrize(
    "options",
    [{}, {"reg": 1e-3, "weights": 1 + X}, {"noise": [0.1, 0.2]}, {"reg": 1e-3, "gradients": Y[:, ::-1] * [0.3, -0.3]}],
    ids=["chosen", "weights", "noise", "gradients"],
)
def test_loaded_and_copied_fits_give_same_results(space, options, tmp_path):
    def compute_results(f):
        return np.hstack([f(Z), f.std(Z), f.update([2.5], [[0, 1]])(Z), f.loo_residuals()[Z.astype(int)]])

    f = space.fit(X, np.where(Y > 1, np.nan, Y), intercept=True, **options)
    f.save(tmp_path / "f")
    loaded = rk.load(tmp_path / "f")
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(compute_results, [loaded, loaded, pickle.loads(pickle.dumps(f)), copy.deepcopy(f)]):
            assert_allclose(actual, compute_results(f), atol=1e-10)


@pytest.mark.parametrize(
    "damage",
    [
        {"weights": np.ones((19, 1))},
        {"weights": -np.ones((20, 2))},
        {"weights": np.zeros((20, 1))},
        {"known_noise": np.zeros(2)},
        {"known_noise": np.ones(3)},
        {"gradient_coef": np.ones((20, 2, 2))},
        {"support": np.arange(1, 21)},
        {"support": None},
        {"given_rows": 3},
        {"reg": -1.0},
        {"fits_intercept": "no"},
        {"known_log_likelihood": "high"},
        {"unit_noise": -np.ones(2)},
        {"posterior": 1},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_load_rejects_invalid_fields(damage, tmp_path):
    replace(SPACE.fit(X, Y, noise=0.1), **damage).save(tmp_path / "f")
    stored_name = next(iter(damage)).removeprefix("known_")
    with pytest.raises(ValueError, match=rf"damaged: (RKHSFunction\.)?{stored_name}"):
        rk.load(tmp_path / "f")


def test_update_rejects_invalid_arguments():
    plain = SPACE.fit(X, Y, 1e-3)
    noisy = SPACE.fit(X, Y, noise=0.1 + 0 * Y)
    for f, options, message in [
        (plain, {"noise": 0.1}, "give weights"),
        (plain, {"gradients": [[0, 0]]}, "made without"),
        (noisy, {}, "need noise"),
        (noisy, {"weights": [1]}, "give noise"),
        (2 * plain, {}, "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            f.update([2.5], [[0, 1]], **options)
    with pytest.raises(ValueError, match="Y has 1 columns, but the function has 2 outputs"):
        plain.update([2.5], [1])
    assert_allclose(plain.update([], np.empty((0, 2)))(Z), plain(Z))
