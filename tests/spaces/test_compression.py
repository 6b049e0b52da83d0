import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.center_cases import DEFINITE_KERNELS, KERNELS, MATERN, A, generate_data

import rkspaces as rk


def compute_min_error(kernel, X, Y, Z, weights=1.0, intercept=False):
    design = np.kron(kernel(X, Z), np.eye(2)) if kernel.is_scalar else kernel(X, Z)
    design = np.hstack([design, np.tile(np.eye(2), (len(X), 1))]) if intercept else design
    root = np.sqrt(weights * ~np.isnan(Y)).reshape(-1)
    design = design * root[:, None]
    y = np.nan_to_num(Y).reshape(-1) * root
    return np.linalg.norm(design @ np.linalg.lstsq(design, y, rcond=1e-12)[0] - y) ** 2


def compute_squared_error(f, X, Y, weights=1.0, **_):
    return np.nansum(weights * abs(f(X) - Y) ** 2)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_compress_matches_exhaustive_greedy_search_and_moving_lowers_error(name, is_weighted):
    kernel = KERNELS[name]
    X, Y, options = generate_data(30, is_weighted)
    rows = []
    for _ in range(4):
        rows.append(np.argmin([compute_min_error(kernel, X, Y, X[[*rows, j]], **options) for j in range(len(X))]))
    f = rk.compress(kernel, X, Y, 4, **options)
    assert_array_equal(f.support, rows)
    assert_array_equal(f.centers, X[rows])
    moved = rk.compress(kernel, X, Y, 4, move=True, max_iter=15, **options)
    for fit in f, moved:
        assert_allclose(
            compute_squared_error(fit, X, Y, **options),
            compute_min_error(kernel, X, Y, fit.centers, **options),
            rtol=1e-8,
        )
        assert (fit.report.gap, fit.kernel) == (None, kernel)
    assert compute_squared_error(moved, X, Y, **options) < compute_squared_error(f, X, Y, **options)
    assert moved.support is None


def test_compress_recovers_true_centers_at_unix_times():
    X = 1.7e9 + 60 * np.arange(50.0)
    true_centers = 1.7e9 + np.array([530.0, 1415, 2310])
    kernel = rk.Gaussian(200.0)
    f = rk.compress(kernel, X, kernel(X, true_centers) @ [1e-8, -2e-8, 1.5e-8], 3, move=True)
    assert_allclose(np.sort(f.centers[:, 0]), true_centers, rtol=0, atol=1e-2)
    assert f(X).shape == (50,)


def test_compress_finds_change_points_and_stops_early():
    X = np.arange(300.0)
    Y = np.outer(X >= 70, [1, -2]) + np.outer(X >= 200, [3, 1]) + 5
    for move in False, True:
        f = rk.compress(rk.Step(), X, Y, 10, intercept=True, move=move)
        assert sorted(np.ceil(f.centers[:, 0])) == [70, 200]
        assert_allclose(f(X), Y)


def test_compress_keeps_centers_in_domain_and_fits_noise_free_data():
    X = np.linspace(0, 1, 200)
    f = rk.compress(rk.BrownianBridge(), X, np.sqrt(X), 6, move=True)
    assert 0 <= f.centers.min() <= f.centers.max() <= 1
    assert abs(rk.compress(rk.Gaussian(0.1), X, np.sin(9 * X), 40)(X) - np.sin(9 * X)).max() < 1e-6


def test_compress_with_reg_equals_ridge_fit_on_its_centers(tmp_path):
    X, Y, options = generate_data(80, is_weighted=True)
    f, unmoved = (rk.compress(MATERN * A, X, Y, 6, move=move, reg=1e-3, **options) for move in (True, False))
    assert_allclose(f(X), rk.RKHS(MATERN * A).fit(X, Y, 1e-3, centers=f.centers, **options)(X))
    assert f.report.objective < unmoved.report.objective
    for fit in f, rk.compress(MATERN, X, Y, 6):
        fit.save(tmp_path / "f")
        assert_array_equal(rk.load(tmp_path / "f")(X), fit(X))


def test_compress_fits_degenerate_data():
    X, Y, _ = generate_data(8)
    for options in {}, {"move": True}, {"reg": 1e-3}:
        assert_allclose(rk.compress(MATERN, X, np.full(8, 2.5), 3, intercept=True, **options)(X), 2.5)
    f = rk.compress(MATERN, np.vstack([X, X]), np.vstack([Y, Y]), 50, move=True)
    assert len(f.centers) == 8
    assert_allclose(f(X), Y, atol=1e-6)
    with_outlier = rk.compress(
        MATERN, np.vstack([[0.5, 0.5], X]), np.vstack([[1e6, 1e6], Y]), 4, weights=np.arange(9) > 0
    )
    assert_array_equal(with_outlier.support, rk.compress(MATERN, X, Y, 4).support + 1)
    Z = Y[:, 0] + 1j * Y[:, 1]
    assert_allclose(
        rk.compress(MATERN, X, Z, 3, move=True)(X).imag, rk.compress(MATERN, X, Y, 3, move=True)(X)[:, 1], atol=1e-3
    )


def test_compress_samples_rows_but_fits_coefficients_to_all():
    X, Y, _ = generate_data(8300)
    Y[20:, 1] = np.nan
    f = rk.compress(rk.Gaussian(0.4), X, Y, 12, move=True, max_iter=5)
    assert_allclose(compute_squared_error(f, X, Y), compute_min_error(f.kernel, X, Y, f.centers), rtol=1e-8)
    assert compute_squared_error(f, X, Y) / 8300 < 3 * 0.02**2


def test_compress_and_choose_centers_refuse_invalid_arguments():
    X, Y, _ = generate_data(8)
    for options, message in [({"n_centers": 0}, "n_centers"), ({"reg": -1}, "reg"), ({"move": "yes"}, "move")]:
        with pytest.raises(ValueError, match=message):
            rk.compress(MATERN, X, Y, **{"n_centers": 3} | options)
    with pytest.raises(ValueError, match="semi-?definite"):
        rk.compress(-MATERN, X, Y, 3, reg=1.0)
    with pytest.raises(ValueError, match="n_centers"):
        rk.choose_centers(MATERN, X, 2.5)


@pytest.mark.parametrize("name", DEFINITE_KERNELS)
def test_choose_centers_leaves_smaller_trace_than_random_rows(name):
    kernel = KERNELS[name]
    rng = np.random.default_rng(2)
    X = np.vstack([rng.uniform(size=(60, 2)), rng.uniform(0, 0.2, (120, 2))])

    def compute_residual_trace(Z):
        cross = kernel(Z, X)
        return (np.trace(kernel(X)) - np.vdot(cross, np.linalg.lstsq(kernel(Z), cross, rcond=1e-12)[0])).real

    Z = rk.choose_centers(kernel, X, 25)
    assert compute_residual_trace(Z) < min(compute_residual_trace(rng.permutation(X)[:25]) for _ in range(5))
    assert_array_equal(Z, rk.choose_centers(kernel, X, 25))


@pytest.mark.parametrize("kernel", [rk.Gaussian(30.0), rk.Polynomial(1), rk.Step(), rk.Gaussian(1e-3), 0 * MATERN])
@pytest.mark.parametrize(("count", "expected_count"), [(1, 1), (20, 20), (100, 30)])
def test_choose_centers_returns_distinct_rows(kernel, count, expected_count):
    X = np.tile(np.arange(30.0), 2)
    Z = rk.choose_centers(kernel, X, count)
    assert Z.shape == (expected_count, 1)
    assert len(set(Z[:, 0]) & set(X)) == expected_count


@pytest.mark.filterwarnings("error")
def test_choose_centers_accepts_matrix_hermitian_up_to_rounding():
    points = np.linspace(0, 1, 30)
    kernel = rk.Matern(1.5, 0.3)
    chosen = rk.choose_centers(kernel * np.array([[1 + 1e-17j, 0.5j], [-0.5j, 1]]), points, 3)
    assert np.array_equal(chosen, rk.choose_centers(2.0 * kernel, points, 3))


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_compress_without_reg_refuses_targets_whose_squares_are_not_representable(scale):
    X, Y, _ = generate_data()
    with pytest.raises(ValueError, match="rescale Y"):
        rk.compress(MATERN, X, scale * Y, 5, move=True, max_iter=2)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("options", "exponent"), [({}, 450), ({"move": True, "max_iter": 5}, 450), ({"reg": 1e-4}, 600)], ids=str
)
def test_compress_is_equivariant_to_extreme_target_scales(options, exponent, sign):
    scale = 2.0 ** (sign * exponent)
    X, Y, _ = generate_data()
    expected = rk.compress(MATERN, X, Y, 5, **options)
    actual = rk.compress(MATERN, X, scale * Y, 5, **options)
    assert_array_equal(actual.centers, expected.centers)
    assert_allclose(actual(X) / scale, expected(X), atol=1e-9)


@pytest.mark.parametrize("reg", [0.0, 1e-4])
def test_compress_keeps_labels_and_ignores_empty_rows(reg):
    X, Y, _ = generate_data()
    table = pd.DataFrame(np.insert(np.hstack([X, Y]), 0, np.nan, axis=0), columns=["x", "z", "a", "b"])
    inputs = table[["x", "z"]]
    f = rk.compress(MATERN, inputs, table[["a", "b"]], 5, reg=reg)
    assert (f.columns, f.output_names) == (("x", "z"), ("a", "b"))
    assert_array_equal(f.support, rk.compress(MATERN, X, Y, 5, reg=reg).support + 1)
    assert_array_equal(rk.choose_centers(MATERN, inputs, 5), rk.choose_centers(MATERN, X, 5))
    with pytest.raises(ValueError, match="index"):
        rk.compress(MATERN, inputs, table[["a", "b"]][::-1], 5, reg=reg)
