"""The estimators follow scikit-learn's conventions, and accept every container that the spaces accept."""

import datetime
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import MultiTaskLasso
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import rkspaces as rk
from rkspaces.estimators import RKBSRegressor, RKHSRegressor

parametrize_regressors = pytest.mark.parametrize("Regressor", [RKHSRegressor, RKBSRegressor])
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (80, 2))
QUERIES = rng.uniform(-2, 2, (30, 2))
WEIGHTS = rng.uniform(0.5, 2, 80)
Y = np.column_stack([np.sin(2 * X[:, 0]), 5 + 30 * np.cos(X.sum(axis=1))]) + 0.01 * rng.normal(size=(80, 2))


@parametrize_with_checks([RKHSRegressor(), RKBSRegressor()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_regressors
def test_predict_checks_column_names(Regressor):
    check_dataframe_column_names_consistency(Regressor.__name__, Regressor(rk.Gaussian(), 0.1))
    frame = pd.DataFrame(X, columns=["east", "north"])
    model = Regressor().fit(frame, Y)
    for predict in model.predict, model.function_:
        with pytest.raises(ValueError, match=r"\['north', 'east'\].*\['east', 'north'\]"):
            predict(frame[["north", "east"]])


@pytest.mark.parametrize("alpha", [0.3, [0.01, 2.0]])
def test_rkhs_alpha_matches_kernel_ridge(alpha):
    model = RKHSRegressor(rk.Gaussian(), alpha, fit_intercept=False).fit(X, Y, WEIGHTS)
    reference = KernelRidge(alpha=np.array(alpha), kernel="rbf", gamma=0.5).fit(X, Y, WEIGHTS)
    assert_allclose(model.predict(QUERIES), reference.predict(QUERIES), atol=1e-9)


def test_rkbs_alpha_matches_multi_task_lasso():
    kernel = rk.Exponential(0.5)
    model = RKBSRegressor(kernel, 0.05, tol=1e-12).fit(X, Y)
    reference = MultiTaskLasso(alpha=0.05, tol=1e-13, max_iter=100_000).fit(kernel(X), Y)
    assert_allclose(model.predict(QUERIES), reference.predict(kernel(QUERIES, X)), atol=1e-6)
    assert_array_equal(model.function_.support, np.flatnonzero(reference.coef_.any(axis=0)))


@parametrize_regressors
def test_grid_search_sets_kernel_parameters_in_pipeline_with_missing_values(Regressor):
    step = Regressor.__name__.lower()
    Y_missing = np.where(rng.random(Y.shape) < 0.2, np.nan, Y)
    pipeline = make_pipeline(StandardScaler(), Regressor(rk.Gaussian() + rk.Constant(), 1e-3))
    name = f"{step}__kernel__term0__length_scale"
    search = GridSearchCV(pipeline, {name: [0.01, 0.8, 100.0]}, cv=3, error_score="raise").fit(X, Y_missing)
    assert search.best_params_ == {name: 0.8}
    assert search.best_score_ > 0.9
    assert (pipeline.get_params()[name], search.best_estimator_.get_params()[name]) == (1.0, 0.8)


@parametrize_regressors
def test_set_params_validates_nested_kernel_parameters(Regressor):
    with pytest.raises(ValueError, match="kernel__nu needs a kernel"):
        Regressor().set_params(kernel__nu=1.5)
    model = Regressor(rk.Gaussian(), 1.0)
    with pytest.raises(ValueError, match="no parameter 'nu'"):
        model.set_params(alpha=2.0, kernel__nu=1.5)
    assert model.alpha == 1.0
    assert clone(model.set_params(kernel=rk.Matern(2.5), kernel__nu=1.5)).kernel == rk.Matern(1.5)


@parametrize_regressors
def test_score_ignores_missing_values(Regressor):
    model = Regressor(rk.Gaussian(), 0.1).fit(X, Y)
    Y_missing = Y.copy()
    Y_missing[:20, 0] = Y_missing[10:30, 1] = np.nan
    values = model.predict(X)
    rows = np.r_[:10, 30:80]
    assert model.score(X, Y, WEIGHTS) == pytest.approx(r2_score(Y, values, sample_weight=WEIGHTS))
    expected = r2_score(Y[20:, 0], values[20:, 0]) + r2_score(Y[rows, 1], values[rows, 1])
    assert model.score(X, Y_missing) == pytest.approx(expected / 2)


@parametrize_regressors
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"alpha": -1}, {}, "alpha is -1"),
        ({"cv": 1}, {}, "cv is 1"),
        ({"kernel": rk.Gaussian() * np.eye(3)}, {}, "3 x 3"),
        ({}, {"X": np.where(np.arange(80)[:, None] == 7, np.nan, X)}, "X has nan in row 7"),
        ({}, {"X": X[:, :1].astype(str)}, "column 0 of X must hold numbers.* text .* in row 0"),
        ({}, {"y": Y[:-1]}, "79 rows"),
        ({}, {"y": Y * [1, np.nan]}, "column 1 .* never observed"),
        ({}, {"sample_weight": -WEIGHTS}, "sample_weight has .* in row 0"),
        ({}, {"groups": np.arange(5)}, "groups has shape"),
    ],
)
def test_failed_fit_leaves_estimator_unchanged(Regressor, settings, arguments, message):
    model = Regressor(rk.Gaussian(), 0.1).fit(X[:, :1], Y)
    expected = model.predict(X[:, :1])
    with pytest.raises(ValueError, match=message):
        model.set_params(**{"alpha": None} | settings).fit(**{"X": X, "y": Y} | arguments)
    assert_array_equal(model.predict(X[:, :1]), expected)


@parametrize_regressors
def test_fit_holds_out_rows_by_cv_and_groups(Regressor):
    """Each subject has a random offset, and fitting it lowers the validation error only if subjects are split."""
    subject_rng = np.random.default_rng(1)
    subjects = np.repeat(np.arange(30), 8)
    points = np.linspace(0, 10, 240)[:, None]
    values = subject_rng.normal(size=30)[subjects]
    prediction_std = {
        name: Regressor(rk.Exponential(0.1), cv=cv).fit(points, values, groups=groups).predict(points).std()
        for name, cv, groups in [
            ("rows", KFold(5, shuffle=True, random_state=0), None),
            ("groups", None, subjects.astype(str)),
            ("splitter", GroupKFold(5), subjects),
        ]
    }
    assert prediction_std["rows"] > 0.9 * values.std()
    assert max(prediction_std["groups"], prediction_std["splitter"]) < 0.9 * prediction_std["rows"]


@parametrize_regressors
def test_function_attribute_reproduces_predictions_after_saving(Regressor, tmp_path):
    model = Regressor().fit(X, Y)
    model.function_.save(tmp_path / "f")
    assert_array_equal(rk.load(tmp_path / "f")(QUERIES), model.predict(QUERIES))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(QUERIES), model.predict(QUERIES))
    assert_array_equal(model.function_.centers, X[model.function_.support])


TIMES = pd.date_range("2024-03-01", periods=80, freq="6h")
SECONDS = (TIMES - pd.Timestamp("1970-01-01")).total_seconds().to_numpy()
TABLE_BUILDERS = {
    "pandas": lambda frame: frame,
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "mixed labels": lambda frame: frame.set_axis(["time", 1], axis=1),
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
    "nested lists": lambda frame: [[time.to_pydatetime(), load] for time, load in frame.itertuples(index=False)],
}


@parametrize_regressors
@pytest.mark.parametrize("container", TABLE_BUILDERS)
@pytest.mark.filterwarnings("error")
def test_fit_on_date_table_matches_float_array(Regressor, container):
    loads = np.arange(80) % 7
    table = TABLE_BUILDERS[container](pd.DataFrame({"time": TIMES, "load": loads}))
    array = np.column_stack([SECONDS, loads])
    kernel = rk.Matern(1.5, [2e5, 5])
    expected = Regressor(kernel, 0.01).fit(array, Y)
    actual = Regressor(kernel, 0.01).fit(table, Y)
    assert_array_equal(actual.predict(table), expected.predict(array))
    assert actual.score(table, Y) == expected.score(array, Y)


@parametrize_regressors
@pytest.mark.parametrize(
    "column", [TIMES, TIMES.to_numpy(), pd.Series(TIMES, name="time"), pd.Index(SECONDS)], ids=type
)
@pytest.mark.filterwarnings("error")
def test_index_or_series_is_one_input(Regressor, column):
    kernel = rk.Matern(1.5, datetime.timedelta(days=2))
    expected = Regressor(kernel, 0.01).fit(SECONDS[:, None], Y).predict(SECONDS[:, None])
    assert_array_equal(Regressor(kernel, 0.01).fit(column, Y).predict(column), expected)


@parametrize_regressors
def test_fit_encodes_text_categories_for_given_kernel(Regressor):
    frame = pd.DataFrame({"x": X[:, 0], "site": np.where(X[:, 1] > 0, "north", "south")})
    targets = np.sin(X[:, 0]) + (X[:, 1] > 0)
    kernel = rk.Matern(2.5).select_inputs(["x"]) * rk.Categorical().select_inputs(["site"])
    model = Regressor(kernel).fit(frame[:60], targets[:60])
    assert_allclose(model.predict(frame[60:]), targets[60:], atol=0.05)
    assert model.score(frame[60:], targets[60:]) > 0.99


@parametrize_regressors
def test_predict_refuses_permuted_columns_with_integer_labels(Regressor):
    frame = pd.DataFrame(X, columns=[10, 20])
    model = Regressor(rk.Gaussian(), 0.1).fit(frame, Y)
    with pytest.raises(ValueError, match=r"\[20, 10\].*\[10, 20\]"):
        model.predict(frame[[20, 10]])


@parametrize_regressors
@pytest.mark.parametrize("settings", [{}, {"kernel": rk.Gaussian(), "alpha": 0.1}, {"refit": True}], ids=str)
def test_score_and_weights_match_outputs_by_name(Regressor, settings):
    model = Regressor()
    model.set_params(**{name: value for name, value in settings.items() if name in model.get_params()})
    targets = pd.DataFrame(Y, columns=["a", "b"])
    weights = pd.DataFrame({"b": WEIGHTS, "a": WEIGHTS[::-1]})
    model.fit(X, targets)
    assert model.function_.output_names == ("a", "b")
    assert model.score(X, targets[["b", "a"]], weights) == model.score(X, Y, weights[["a", "b"]].to_numpy())
    with pytest.raises(ValueError, match=r"\['a', 'c'\].*\['a', 'b'\]"):
        model.score(X, targets.rename(columns={"b": "c"}))


@pytest.mark.parametrize("alpha", [pd.Series({"b": 2.0, "a": 0.01}), {"b": 2.0, "a": 0.01}], ids=type)
def test_rkhs_alpha_matches_outputs_by_name(alpha):
    actual = RKHSRegressor(rk.Gaussian(), alpha).fit(X, pd.DataFrame(Y, columns=["a", "b"]))
    expected = RKHSRegressor(rk.Gaussian(), [0.01, 2.0]).fit(X, Y)
    assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES))


@parametrize_regressors
def test_empty_rows_are_ignored_and_predicted_as_nan(Regressor):
    table = pd.DataFrame(np.insert(np.hstack([X, Y]), [3, 80], np.nan, axis=0), columns=["x", "z", "a", "b"])
    inputs = table[["x", "z"]]
    targets = table[["a", "b"]]
    expected = Regressor(rk.Matern(1.5)).fit(X, Y)
    actual = Regressor(rk.Matern(1.5)).fit(inputs, targets)
    assert_allclose(actual.predict(inputs), np.insert(expected.predict(X), [3, 80], np.nan, axis=0))
    assert actual.score(inputs, targets) == pytest.approx(expected.score(X, Y))
    assert_array_equal(actual.function_.centers, inputs.iloc[actual.function_.support])


@parametrize_regressors
@pytest.mark.parametrize("permuted", ["y", "sample_weight"])
def test_fit_and_score_refuse_disagreeing_row_indexes(Regressor, permuted):
    arguments = {"X": pd.DataFrame(X), "y": pd.DataFrame(Y), "sample_weight": pd.Series(WEIGHTS)}
    model = Regressor(rk.Gaussian(), 0.1).fit(**arguments)
    arguments[permuted] = arguments[permuted][::-1]
    for method in model.fit, model.score:
        with pytest.raises(ValueError, match="index"):
            method(**arguments)


@parametrize_regressors
def test_fit_and_predict_name_the_invalid_cell(Regressor):
    frame = pd.DataFrame({"x": X[:, 0], "depth": X[:, 1]})
    model = Regressor(rk.Gaussian(), 0.1).fit(frame, Y)
    invalid = frame.astype(object)
    invalid.loc[25, "depth"] = "#DIV/0!"
    for call in lambda: model.fit(invalid, Y), lambda: model.fit(X, invalid), lambda: model.predict(invalid):
        with pytest.raises(ValueError, match=r"(?=.*'depth')(?=.*row 25)(?=.*#DIV/0!)"):
            call()


@parametrize_regressors
def test_fit_refuses_masked_input_in_dask_array(Regressor):
    masked = np.ma.masked_array(X, np.arange(160).reshape(80, 2) == 14)
    with pytest.raises(ValueError, match="X has nan in row 7"):
        Regressor(rk.Gaussian(), 0.1).fit(da.from_array(masked, chunks=20), Y)


class RecordingSplitter:
    def __init__(self):
        self.calls = []

    def split(self, X, y, groups):
        self.calls.append((X, y, groups))
        return KFold(3).split(X)


@parametrize_regressors
def test_splitter_receives_the_original_arguments(Regressor):
    frame = pd.DataFrame(X, columns=["east", "north"])
    targets = np.where(np.arange(80)[:, None] == 5, np.nan, Y)
    groups = [f"run {row // 8}" for row in range(80)]
    splitter = RecordingSplitter()
    Regressor(rk.Gaussian(), cv=splitter).fit(frame, targets, groups=groups)
    (arguments,) = splitter.calls
    assert all(actual is expected for actual, expected in zip(arguments, (frame, targets, groups)))


@parametrize_regressors
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_metadata_routing_passes_groups_by_default(Regressor, in_pipeline):
    model = Regressor(rk.Gaussian(), cv=GroupKFold(3))
    with sklearn.config_context(enable_metadata_routing=True):
        if in_pipeline:
            model = make_pipeline(StandardScaler(), model)
        parameters = {"groups": np.arange(80) // 8}
        scores = cross_val_score(model, X, Y[:, 1], cv=GroupKFold(3), params=parameters, error_score="raise")
    assert scores.min() > 0.9


@parametrize_regressors
@pytest.mark.parametrize("scale", [2.0**-400, 2.0**400])
def test_default_fit_and_score_are_equivariant_to_extreme_target_scales(Regressor, scale):
    expected = Regressor().fit(X, Y)
    actual = Regressor().fit(X, scale * Y)
    assert_allclose(actual.predict(QUERIES) / scale, expected.predict(QUERIES), atol=1e-6)
    assert actual.score(X, scale * Y) == pytest.approx(expected.score(X, Y))


@parametrize_regressors
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_default_fit_refuses_targets_whose_variance_is_not_representable(Regressor, scale):
    with pytest.raises(ValueError, match=r"column 1 of Y has the scale .* rescale Y"):
        Regressor().fit(X, Y * [1, scale])


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
@pytest.mark.parametrize("settings", [{"alpha": 0.1}, {"kernel": rk.Gaussian()}], ids=str)
def test_rkhs_with_kernel_or_alpha_accepts_any_target_scale(settings, scale):
    expected = RKHSRegressor(**settings).fit(X, Y)
    actual = RKHSRegressor(**settings).fit(X, scale * Y)
    assert_allclose(np.divide(actual.predict(QUERIES, True), scale), expected.predict(QUERIES, True), atol=1e-6)
    assert actual.score(X, scale * Y) == pytest.approx(expected.score(X, Y))
