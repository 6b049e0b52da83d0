"""The data arguments of sparse fits: containers, labels, scales and invalid values."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk

REG = 1e-3
LINE = np.arange(20.0)[:, None]
Y = np.column_stack([np.sin(LINE / 3), np.cos(LINE / 3)])
PLANE = np.column_stack([LINE, LINE % 3])
CASES = {
    "line": (rk.Gaussian(3), LINE),
    "markov": (rk.Exponential(3), LINE),
    "matrix": (rk.Matern(2.5, 3) * np.array([[1, 0.4], [-0.2, 2]]), PLANE),
}


@pytest.fixture(params=CASES)
def fit_and_inputs(request):
    kernel, X = CASES[request.param]
    space = rk.RKBS(kernel)
    return lambda X, Y, reg=REG, **options: space.fit(X, Y, reg, **{"tol": 1e-11} | options), X


def assert_close(actual, expected, atol=1e-6):
    assert_allclose(actual, expected, rtol=0, atol=atol)


def test_fit_is_invariant_to_large_input_offset(fit_and_inputs):
    fit, X = fit_and_inputs
    assert_close(fit(X + 1.7e9, Y)(X + 1.7e9), fit(X, Y)(X))


def test_fit_treats_duplicate_input_as_double_weight(fit_and_inputs):
    fit, X = fit_and_inputs
    mean = Y.copy()
    weights = np.ones(20)
    mean[5] = Y[5] + 0.25
    weights[5] = 2
    assert_close(fit(np.vstack([X, X[5]]), np.vstack([Y, Y[5] + 0.5]))(X), fit(X, mean, weights=weights)(X))


def test_fit_ignores_nan_masked_and_zero_weight_entries(fit_and_inputs):
    fit, X = fit_and_inputs
    missing_mask = np.zeros(Y.shape, bool)
    missing_mask[::2, 1] = True
    Y_outliers = np.where(missing_mask, 1e3, Y)
    expected = fit(X, np.where(missing_mask, np.nan, Y), intercept=True)(X)
    assert abs(expected - Y).max() < 0.3
    assert_close(fit(X, np.ma.array(Y_outliers, mask=missing_mask), intercept=True)(X), expected)
    assert_close(fit(X, Y_outliers, weights=np.where(missing_mask, 0, 1), intercept=True)(X), expected)
    assert_close(
        fit(X, Y_outliers, weights=np.where(missing_mask, 1e-14, 1), intercept=True, tol=1e-9)(X), expected, 1e-3
    )


@pytest.mark.parametrize("reg", [REG, None])
def test_fit_ignores_zero_weight_row(fit_and_inputs, reg):
    fit, X = fit_and_inputs
    extended = np.vstack([X[7] + 0.5, X]), np.vstack([[1e6, -1e6], Y + 0.1 * np.sin(LINE**2)])
    f = fit(*extended, reg, weights=np.arange(21) > 0, tol=1e-8)
    g = fit(extended[0][1:], extended[1][1:], reg, tol=1e-8)
    assert_close(f(X), g(X))
    assert f.reg == g.reg
    assert_array_equal(f.support, g.support + 1)


def test_fit_intercept_absorbs_target_offset(fit_and_inputs):
    fit, X = fit_and_inputs
    f = fit(X, Y, intercept=True)
    g = fit(X, np.add(Y, [1000, -50]), intercept=True)
    assert_close(g(X) - [1000, -50], f(X))
    assert_array_equal(f.support, g.support)


@pytest.mark.parametrize("reg", [REG, None])
def test_fit_of_constant_outputs_has_no_centers(fit_and_inputs, reg):
    fit, X = fit_and_inputs
    f = fit(X, np.full(Y.shape, 0.1), reg, intercept=True)
    assert_array_equal(f(X + 0.5), 0.1)
    assert not len(f.centers)


def test_fit_reproduces_constant_output_exactly():
    f = rk.RKBS(rk.Gaussian(3)).fit(LINE, np.column_stack([Y[:, 0], np.full(20, 7.1)]), REG, intercept=True)
    assert_array_equal(f(LINE + 0.5)[:, 1], 7.1)


@pytest.mark.parametrize("scale", [1e-100, 1e-8, 1e8, 1e100])
def test_fit_is_equivariant_to_target_and_weight_scale(fit_and_inputs, scale):
    fit, X = fit_and_inputs
    expected = fit(X, Y)(X)
    assert_close(fit(X, Y * scale, REG * scale)(X) / scale, expected)
    assert_close(fit(X, Y, weights=np.full(20, scale**0.5))(X), expected)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_fit_is_invariant_to_joint_scale_of_kernel_and_reg(scale):
    k = rk.Gaussian(3)
    assert_close(
        rk.RKBS(scale * k).fit(PLANE, Y, scale * REG, tol=1e-11)(PLANE), rk.RKBS(k).fit(PLANE, Y, REG, tol=1e-11)(PLANE)
    )


def test_fit_gives_same_result_for_each_container(fit_and_inputs, tmp_path):
    fit, X = fit_and_inputs
    targets = Y.astype(np.float32)
    expected = fit(X, targets.astype(float))(X)
    np.save(tmp_path / "X.npy", X)
    for points in X.astype(int), X.tolist(), np.asfortranarray(X), np.load(tmp_path / "X.npy", "r"), pd.DataFrame(X):
        assert_array_equal(fit(points, targets)(points), expected)


def test_fit_neither_modifies_nor_references_arguments(fit_and_inputs):
    fit, X = fit_and_inputs
    arrays = X.copy(), Y.copy(), X.copy(), np.arange(1.0, 21)
    f = fit(*arrays[:2], centers=arrays[2], weights=arrays[3], intercept=True)
    before = f(X)
    for array, original in zip(arrays, (X, Y, X, np.arange(1, 21))):
        assert_array_equal(array, original)
        array[...] = 0
    assert_array_equal(f(X), before)


def test_prediction_shape_follows_target_shape():
    space = rk.RKBS(rk.Gaussian(3))
    assert space.fit(LINE[:, 0], Y[:, 0], REG)(LINE[:7]).shape == (7,)
    assert space.fit(LINE[:, 0], Y[:, :1], REG)(LINE[:7]).shape == (7, 1)
    assert_allclose(space.fit([2.0], [[3.0, 4.0]], 1.0)([2.0]), [[2.4, 3.2]])


def test_fit_warns_with_gap_at_max_iter():
    X = np.random.default_rng(0).uniform(0, 20, (200, 2))
    with pytest.warns(rk.ConvergenceWarning, match=r"gap of [\d.e-]+, above tol=1e-06.*raise max_iter") as caught:
        f = rk.RKBS(rk.Gaussian(3)).fit(X, np.sin(X), 1e-8, max_iter=1)
    assert caught[0].filename == __file__
    assert (f.report.converged, f.report.iterations) == (False, 1)
    assert "NOT CONVERGED" in repr(f)


def test_fit_result_is_independent_of_warm_start(fit_and_inputs):
    fit, X = fit_and_inputs
    cold = fit(X, Y)
    other = rk.RKBS(rk.Gaussian(1))
    starts = fit(X[::2], -1e6 * Y[::2], 1e3), fit(X + 0.5, Y), fit(X, 1j * Y), other.fit(X, Y[:, 0], REG)
    for start in *starts, other.fit(np.tile(X, 3), Y, REG), rk.RKHS(rk.Gaussian(1)).fit(X, Y, REG), fit(X, Y, 1e9):
        assert_close(fit(X, Y, warm_start=start)(X), cold(X))
    assert fit(X, Y, warm_start=cold, tol=1e-9).report.iterations == 0


def test_fit_is_reproduced_by_copies_files_and_threads(fit_and_inputs, tmp_path):
    fit, X = fit_and_inputs
    f = fit(X, Y + 0.1 * np.sin(LINE**2), None, intercept=True, tol=1e-6)
    f.save(tmp_path / "f")
    for g in pickle.loads(pickle.dumps(f)), copy.deepcopy(f), rk.load(tmp_path / "f"):
        assert_array_equal(g(X), f(X))
        assert_array_equal(g.report.validation.errors, f.report.validation.errors)
    with ThreadPoolExecutor(3) as pool:
        for values in pool.map(lambda _: fit(X, Y)(X), range(6)):
            assert_array_equal(values, fit(X, Y)(X))


def test_function_rejects_reordered_input_columns():
    frame = pd.DataFrame(PLANE, columns=["east", "north"])
    f = rk.RKBS(rk.Gaussian(3)).fit(frame, Y, REG)
    for call in f, lambda X: f.refit(X, Y):
        with pytest.raises(ValueError, match="'north', 'east'"):
            call(frame[["north", "east"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.where(LINE == 4, np.nan, LINE)}, "X has nan in row 4"),
        ({"Y": np.where(LINE == 6, np.inf, Y)}, "Y has inf in row 6"),
        ({"Y": Y * [1, np.nan]}, "column 1 of Y is never observed"),
        ({"Y": Y[1:]}, "Y has 19 rows, but X has 20"),
        ({"Y": Y * 1e200}, "rescale Y"),
        ({"Y": Y * 1e-200, "reg": 1e-203}, "rescale Y"),
        ({"X": LINE[:0], "Y": Y[:0]}, "X has no rows"),
        ({"weights": 3 - LINE}, "weights has -1.0 in row 4"),
        ({"centers": PLANE}, "centers has shape"),
        ({"reg": -1}, r"reg is -1.0.*\(0, inf\)"),
        ({"tol": 0}, "tol is 0"),
        ({"max_iter": 0}, "max_iter is 0"),
        ({"cv": 3}, "omit either"),
        ({"kernel": rk.Gaussian() * np.eye(3)}, "3"),
        ({"kernel": rk.BrownianBridge()}, r"\[0, 1\]"),
    ],
)
def test_fit_error_names_invalid_argument(change, message):
    arguments = {"X": LINE, "Y": Y, "reg": REG} | change
    with pytest.raises(ValueError, match=message):
        rk.RKBS(arguments.pop("kernel", rk.Gaussian(3))).fit(**arguments)


def make_frames():
    """Return the inputs and the targets as data frames with a shared row index."""
    index = pd.Index(np.arange(100, 120))
    return pd.DataFrame(PLANE, index, ["east", "north"]), pd.DataFrame(Y, index, ["a", "b"])


SPACE = rk.RKBS(rk.Matern(1.5, 3) * np.array([[1, 0.4], [-0.2, 2]]))
DOMAIN = rk.Points(PLANE + 0.5)
FUNCTION_CALLS = {
    "refit": lambda f, X, Y, **options: f.refit(X, Y, **options)(PLANE),
    "space_gap": lambda f, X, Y, **options: f.space_gap(X, Y, DOMAIN, **options).upper,
    "relaxed_bound": lambda f, X, Y, **options: f.relaxed_bound(X, Y, DOMAIN, **options).lower,
}
FITS = {
    "fit": lambda X, Y: SPACE.fit(X, Y, REG),
    "validated": lambda X, Y: SPACE.fit(X, Y, cv=3),
    "center count": lambda X, Y: SPACE.fit(X, Y, REG, centers=8),
    "centers": lambda X, Y: SPACE.fit(X, Y, REG, centers=PLANE[::2]),
    "domain": lambda X, Y: SPACE.fit(X, Y, REG, domain=DOMAIN),
    "path": lambda X, Y: SPACE.path(X, Y, [REG])[0],
    "interpolate": SPACE.interpolate,
}
CALLS = {name: lambda X, Y, fit=fit: fit(X, Y)(PLANE) for name, fit in FITS.items()}
CALLS |= {name: partial(call, SPACE.fit(PLANE, Y, REG)) for name, call in FUNCTION_CALLS.items()}
CALLS["reg_max"] = SPACE.reg_max


@pytest.mark.parametrize("name", FITS)
def test_function_stores_column_labels(name):
    f = FITS[name](*make_frames())
    assert f.columns == ("east", "north")
    assert f.output_names == ("a", "b")


@pytest.mark.parametrize("reg", [REG, 1e3])
@pytest.mark.parametrize("name", FUNCTION_CALLS)
def test_function_methods_match_outputs_by_name(name, reg):
    inputs, targets = make_frames()
    weights = targets.abs() + 0.5
    f = SPACE.fit(inputs, targets, reg, weights=weights[["b", "a"]], intercept=True)
    unlabeled = SPACE.fit(PLANE, Y, reg, weights=weights.to_numpy(), intercept=True)
    call = FUNCTION_CALLS[name]
    expected = call(unlabeled, PLANE, Y, weights=weights.to_numpy())
    assert_close(call(f, inputs, targets[["b", "a"]], weights=weights), expected, 1e-9)
    with pytest.raises(ValueError, match="'c'"):
        call(f, inputs, targets.rename(columns={"b": "c"}))


def test_warm_start_matches_outputs_by_name():
    inputs, targets = make_frames()
    space = rk.RKBS(rk.Gaussian(3))
    start = space.fit(inputs, targets, REG, tol=1e-9)
    assert space.fit(inputs, targets[["b", "a"]], REG, warm_start=start).report.iterations == 0
    renamed = space.fit(inputs, targets.rename(columns={"b": "c"}), REG, warm_start=start, tol=1e-9)
    assert_close(renamed(inputs), start(inputs))


@pytest.mark.parametrize("name", CALLS)
def test_calls_reject_mismatched_row_indexes(name):
    inputs, targets = make_frames()
    with pytest.raises(ValueError, match="index"):
        CALLS[name](inputs, targets.sort_values("a"))


@pytest.mark.parametrize("name", CALLS)
def test_calls_ignore_empty_rows(name):
    padded = [frame.reindex(np.arange(100, 122)) for frame in make_frames()]
    assert_close(CALLS[name](*padded), CALLS[name](PLANE, Y), 1e-9)


@pytest.mark.parametrize("scale", [1e-310, 1e-170, 1e170, 1e307])
@pytest.mark.parametrize("name", CALLS)
def test_calls_reject_targets_out_of_range(name, scale):
    with pytest.raises(ValueError, match="rescale Y"):
        CALLS[name](PLANE, scale * Y)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_fit_rejects_weights_out_of_range(scale):
    with pytest.raises(ValueError, match="rescale Y or weights"):
        SPACE.fit(PLANE, Y, REG, weights=np.full(20, scale))


@pytest.mark.parametrize("scale", [1e-138, 1e138])
@pytest.mark.parametrize("p", [1, 1.5, 2, np.inf])
@pytest.mark.parametrize("name", CASES)
def test_validated_fit_is_equivariant_at_limits_of_target_range(name, p, scale):
    kernel, X = CASES[name]
    space = rk.RKBS(kernel, p)
    targets = Y + 0.1 * np.sin(LINE**2)
    expected = space.fit(X, targets, intercept=True, tol=1e-9)
    actual = space.fit(X, scale * targets, intercept=True, tol=1e-9)
    assert actual.reg / scale == pytest.approx(expected.reg)
    assert_close(actual(X) / scale, expected(X), 1e-4)


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e300])
def test_norm_neither_underflows_nor_overflows(scale):
    f = rk.RKBS(rk.Gaussian()).function([0.0], [[3 * scale, 4 * scale]])
    assert f.norm() / scale == pytest.approx(5)
