"""Equivalent forms of the data give the same fit, in every space, solver and estimator."""

import copy
import pickle
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk
from rkspaces.estimators import RKBSRegressor, RKHSRegressor

SMOOTH = rk.Gaussian(3)
ROUGH = rk.Matern(1.5, 3)
MARKOV = rk.Exponential(3)
A = np.array([[1.0, 0.3], [0.3, 0.5]])
CENTERS = np.arange(0.0, 20, 2)
QUERIES = np.arange(0.25, 19, 0.5)


class FitCase(NamedTuple):
    """fit(X, Y, weights, shift=0, unit=1) with an intercept, for inputs moved by `shift` and targets in a `unit`."""

    fit: object
    rows: int = 20
    tolerance: float = 1e-6
    merges_duplicates: bool = True  # whether two observations at one input count as their mean


def build_space_fitter(space, reg, power=0, memory=None, **options):
    """Return a fit function whose `reg` scales with this `power` of the targets' unit."""

    def fit(X, Y, weights=None, shift=0, unit=1):
        fit_options = options | ({"centers": CENTERS + shift} if "centers" in options else {})
        fit_options |= {"loss": rk.Huber(0.1 * unit)} if options.get("loss") == "huber" else {}
        fit_options |= {"tol": 1e-11} if isinstance(space, rk.RKBS) and "tol" not in fit_options else {}
        with rk.limits(memory=memory):
            return space.fit(X, Y, reg and reg * unit**power, weights=weights, intercept=True, **fit_options)

    return fit


def build_estimator_fitter(model):
    return lambda X, Y, weights=None, shift=0, unit=1: (
        copy.copy(model).fit(X[:, None] if np.ndim(X) == 1 and isinstance(X, np.ndarray) else X, Y, weights).function_
    )


def fit_compressed_function(X, Y, weights=None, shift=0, unit=1):
    return rk.compress(SMOOTH, X, Y, 8, weights=weights, intercept=True)


def fit_learned_kernel(X, Y, weights=None, shift=0, unit=1):
    return rk.RKHS(ROUGH).learn(X, Y, weights=weights)


CASES = {
    "sparse": FitCase(build_space_fitter(rk.RKBS(SMOOTH), 1e-3, 1), tolerance=1e-5),
    "sparse descent": FitCase(build_space_fitter(rk.RKBS(rk.Gaussian(0.7)), 1e-3, 1, solver="cd"), tolerance=1e-5),
    "sparse p=1": FitCase(build_space_fitter(rk.RKBS(SMOOTH, 1), 1e-3, 1, tol=1e-9), tolerance=1e-4),
    "sparse p=inf": FitCase(build_space_fitter(rk.RKBS(SMOOTH, np.inf), 1e-3, 1, tol=1e-9), tolerance=1e-4),
    "sparse huber": FitCase(
        build_space_fitter(rk.RKBS(SMOOTH), 1e-3, 1, loss="huber", tol=1e-9), tolerance=1e-4, merges_duplicates=False
    ),
    "sparse norm": FitCase(
        build_space_fitter(rk.RKBS(ROUGH), 1e-2, loss="norm", tol=1e-9), tolerance=1e-3, merges_duplicates=False
    ),
    "sparse validated": FitCase(
        build_space_fitter(rk.RKBS(ROUGH), None, tol=1e-9), tolerance=1e-3, merges_duplicates=False
    ),
    "sparse markov": FitCase(build_space_fitter(rk.RKBS(MARKOV), 1e-3, 1), 1200, 1e-5),
    "sparse series": FitCase(build_space_fitter(rk.RKBS(ROUGH), 1e-3, 1), 1200, 1e-5),
    "sparse tiles": FitCase(build_space_fitter(rk.RKBS(SMOOTH), 1e-3, 1, memory=6e6), 600, 1e-5),
    "sparse centers": FitCase(build_space_fitter(rk.RKBS(SMOOTH), 1e-3, 1, centers=True), tolerance=1e-5),
    "ridge": FitCase(build_space_fitter(rk.RKHS(SMOOTH), 1e-3)),
    "ridge validated": FitCase(build_space_fitter(rk.RKHS(ROUGH), None), merges_duplicates=False),
    "ridge series": FitCase(build_space_fitter(rk.RKHS(ROUGH), 1e-3), 600),
    "ridge iterative": FitCase(build_space_fitter(rk.RKHS(rk.Matern(1.2, 3)), 1e-3, memory=2e6), 600),
    "ridge centers": FitCase(build_space_fitter(rk.RKHS(SMOOTH), 1e-3, centers=True)),
    "learn": FitCase(fit_learned_kernel, tolerance=2e-3, merges_duplicates=False),
    "compress": FitCase(fit_compressed_function, tolerance=1e-5),
    "RKHSRegressor": FitCase(build_estimator_fitter(RKHSRegressor()), tolerance=2e-3, merges_duplicates=False),
    "RKBSRegressor": FitCase(build_estimator_fitter(RKBSRegressor()), tolerance=2e-3, merges_duplicates=False),
}
COUPLED_CASES = {
    "sparse coupled": FitCase(build_space_fitter(rk.RKBS(SMOOTH * A), 1e-3, 1), tolerance=1e-5),
    "ridge coupled": FitCase(build_space_fitter(rk.RKHS(SMOOTH * A), 1e-3), 120),
    "ridge sum": FitCase(build_space_fitter(rk.RKHS(SMOOTH * A + MARKOV), 1e-3), 120),
    "ridge coupled series": FitCase(build_space_fitter(rk.RKHS(ROUGH * A + MARKOV), 1e-3), 600),
}
every_case = pytest.mark.parametrize("case", (CASES | COUPLED_CASES).values(), ids=list(CASES | COUPLED_CASES))


def build_data(case):
    """Return data whose inputs stay exact in float32 and after a shift by 1.7e9."""
    X = np.round(np.linspace(0, 19, case.rows) * 1024) / 1024
    return X, np.column_stack([np.sin(X / 3), np.cos(X / 3)]) + 0.03 * np.random.default_rng(0).normal(size=(len(X), 2))


@cache
def fit_baseline(case):
    return case.fit(*build_data(case))


def assert_matches_baseline(case, values, expected=None):
    assert_allclose(values, fit_baseline(case)(QUERIES) if expected is None else expected, rtol=0, atol=case.tolerance)


@every_case
def test_fit_is_invariant_to_unix_time_offset(case):
    X, Y = build_data(case)
    assert_matches_baseline(case, case.fit(X + 1.7e9, Y, shift=1.7e9)(QUERIES + 1.7e9))


@every_case
def test_fit_is_invariant_to_row_order(case):
    if case is CASES["sparse validated"]:
        pytest.skip("the folds follow the order of the rows")
    (X, Y) = build_data(case)
    order = np.random.default_rng(1).permutation(case.rows)
    assert_matches_baseline(case, case.fit(X[order], Y[order])(QUERIES))


@pytest.mark.parametrize("name", [name for name, case in (CASES | COUPLED_CASES).items() if case.merges_duplicates])
def test_repeated_input_equals_its_mean_with_weight_two(name):
    case = (CASES | COUPLED_CASES)[name]
    (X, Y) = build_data(case)
    first = np.arange(case.rows) == 5
    repeated = case.fit(np.r_[X, X[5]], np.vstack([Y - 0.1 * first[:, None], Y[5] + 0.1]))
    assert_matches_baseline(case, repeated(QUERIES), case.fit(X, Y, 1.0 + first)(QUERIES))


@every_case
def test_nan_mask_and_zero_weight_give_same_fit(case):
    X, Y = build_data(case)
    missing = np.column_stack([np.zeros(len(X), bool), np.arange(len(X)) % 2 == 0])
    expected = case.fit(X, np.where(missing, np.nan, Y))(QUERIES)
    assert abs(expected - fit_baseline(case)(QUERIES)).mean() < 0.1
    assert_matches_baseline(case, case.fit(X, np.ma.array(np.where(missing, 1e6, Y), mask=missing))(QUERIES), expected)
    assert_matches_baseline(case, case.fit(X, np.where(missing, 1e6, Y), 1.0 - missing)(QUERIES), expected)


@every_case
def test_fit_nearly_ignores_outlier_with_tiny_weight(case):
    X, Y = build_data(case)
    outlier_mask = np.arange(Y.size).reshape(Y.shape) == 15
    values = case.fit(X, np.where(outlier_mask, 1e4, Y), np.where(outlier_mask, 1e-14, 1))(QUERIES)
    assert_allclose(
        values, case.fit(X, np.where(outlier_mask, np.nan, Y))(QUERIES), atol=max(1e-3, 10 * case.tolerance)
    )


@every_case
def test_fit_ignores_row_without_weight(case):
    X, Y = build_data(case)
    f = case.fit(np.r_[7.3, X], np.vstack([[1e6, -1e6], Y]), np.r_[0, np.ones(len(X))])
    assert 7.3 not in f.centers
    assert_matches_baseline(case, f(QUERIES))


@every_case
def test_intercept_absorbs_offset(case):
    X, Y = build_data(case)
    assert_matches_baseline(case, case.fit(X, Y + np.array([1000, -50]))(QUERIES) - [1000, -50])


@every_case
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_predictions_scale_with_targets(case, unit):
    X, Y = build_data(case)
    assert_matches_baseline(case, case.fit(X, Y * unit, unit=unit)(QUERIES) / unit)


@every_case
def test_fit_neither_modifies_nor_retains_arguments(case, tmp_path):
    X, Y = build_data(case)
    np.save(tmp_path / "X.npy", X.astype(np.float32)[:, None])
    assert_matches_baseline(case, case.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), Y.tolist())(QUERIES))
    labeled = case.fit(pd.DataFrame({"x": X}), pd.DataFrame(Y), pd.Series(np.ones(len(X), int)))
    assert_matches_baseline(case, labeled(pd.DataFrame({"x": QUERIES})))
    with pytest.raises(ValueError, match=r"\['t'\].*\['x'\]"):
        labeled(pd.DataFrame({"t": QUERIES}))
    arguments = X[:, None].copy(), np.asfortranarray(Y), np.full(len(X), 2.0)
    f = case.fit(*arguments)
    for array, original in zip(arguments, (X[:, None], Y, 2.0)):
        assert_array_equal(array, original)
        array[...] = np.nan
    assert_matches_baseline(case, f(QUERIES))


@every_case
def test_fit_reproduces_constant_outputs(case):
    X, Y = build_data(case)
    assert_allclose(case.fit(X, 0 * Y + [0.1, -7])(QUERIES), np.tile([0.1, -7], (len(QUERIES), 1)), atol=1e-9)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_predictions_have_shape_of_targets(case):
    X, Y = build_data(case)
    flat = case.fit(X, Y[:, 0])(QUERIES)
    column = case.fit(X, Y[:, :1])(QUERIES)
    assert (flat.shape, column.shape) == (QUERIES.shape, (len(QUERIES), 1))
    assert_array_equal(flat, column[:, 0])


@every_case
def test_copies_predict_identically(case, tmp_path):
    f = fit_baseline(case)
    f.save(tmp_path / "f")
    for duplicate in pickle.loads(pickle.dumps(f)), copy.deepcopy(f), rk.load(tmp_path / "f"):
        assert_array_equal(duplicate(QUERIES), f(QUERIES))


@every_case
def test_fit_names_invalid_data(case):
    X, Y = build_data(case)
    row = np.arange(len(X)) == 3
    for arguments, message in [
        ((np.where(row, np.nan, X), Y), "X has nan in row 3"),
        ((np.where(row, np.inf, X), Y), "X has inf in row 3"),
        ((X, np.where(row[:, None], -np.inf, Y)), "Y has -inf in row 3, column 0"),
        ((X, Y, np.where(row, -1, 1)), "weights? has -1.0 in row 3"),
        ((X, Y, np.ones(3)), r"weights? has (shape \(3,\)|3 rows)"),
        ((X, Y[1:]), f"Y has {len(X) - 1} rows, but X has {len(X)}"),
        ((X[:0], Y[:0]), "no rows|0 sample"),
        ((X, Y * [1, np.nan]), "column 1 of Y is never observed"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.fit(*arguments)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), but must have 1 column"):
        fit_baseline(case)(np.ones((2, 3)))
