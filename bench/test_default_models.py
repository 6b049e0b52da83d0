"""Default models on raw columns of every data set: error, negative log predictive density (NLPD), coverage and time.

A peer fits each output separately on standardized columns, and the time includes the prediction.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.preprocessing import StandardScaler

from rkspaces.estimators import RKHSRegressor

MAX_DENSE_PEER_ROWS = 3000
"""scikit-learn's gradient holds an (n, n, d) array, and takes minutes for each output beyond this size."""

EXPONENTIAL_GPBOOST = "GPBoost, exponential"
"""GPBoost does not select the smoothness, so it is also run with the one that suits the satellite data."""

MAX_EXACT_GPBOOST_ROWS = 1000
GPBOOST_NEIGHBOR_COUNT = 20
TIDE_TRAINING_DAYS = 30
SECONDS_PER_DAY = 86_400


class Task(NamedTuple):
    """Training data with NaN for missing values, and test data in which only the observed entries are scored."""

    X: np.ndarray
    Y: np.ndarray
    X_test: np.ndarray
    Y_test: np.ndarray


def split_rows(X, Y, test_mask):
    return Task(X[~test_mask], Y[~test_mask], X[test_mask], Y[test_mask])


def split_entries(X, Y, test_mask):
    return Task(X, np.where(test_mask, np.nan, Y), X, np.where(test_mask, Y, np.nan))


def load_task(name, data_directory, load_columns):
    if (path := data_directory / f"{name}.npz").exists():
        data = np.load(path)
        split = split_rows if data["is_test"].ndim == 1 else split_entries
        return split(data["X"].astype(float), data["Y"].astype(float), data["is_test"])
    X, Y = load_columns(name, "x_", "y_")
    rows = np.arange(len(X))
    rng = np.random.default_rng(0)
    match name:
        case "jura":  # Cd from Ni and Zn
            test_mask = load_columns(name, "split")[0] == "test"
            return split_entries(X, Y[:, [0, 4, 6]], test_mask & [True, False, False])
        case "indoor_magnetic":  # the last run
            return split_rows(X, Y, rows >= 17_980)
        case "california_gps":  # whole sites, since most repeated rows are copies
            sites = np.unique(X.round(3), axis=0, return_inverse=True)[1]
            return split_rows(X, Y, (rng.random(sites.max() + 1) < 0.2)[sites])
        case "sarcos" | "b777_engine":
            return split_rows(X, Y, ~np.isin(rows, rng.permutation(rows)[: 2000 if name == "sarcos" else 700]))
    return split_rows(X, Y, rng.random(len(X)) < 0.2)


def predict_gaussian_process(X, y, X_test):
    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(X.shape[1]), nu=1.5) + kernels.WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel).fit(X, y).predict(X_test, return_std=True)


def predict_gpboost(X, y, X_test, nu=1.5):
    gpboost = pytest.importorskip("gpboost")
    options = (
        {"gp_approx": "vecchia", "num_neighbors": GPBOOST_NEIGHBOR_COUNT} if len(X) > MAX_EXACT_GPBOOST_ROWS else {}
    )
    covariance = "matern_ard" if X.shape[1] > 1 else "matern"
    model = gpboost.GPModel(gp_coords=X, cov_function=covariance, cov_fct_shape=nu, **options)
    model.fit(y=y, X=np.ones((len(X), 1)))
    result = model.predict(gp_coords_pred=X_test, X_pred=np.ones((len(X_test), 1)), predict_var=True)
    return result["mu"], np.sqrt(result["var"])


def predict_gradient_boosting(X, y, X_test):
    """Take the error on every tenth row as a constant standard deviation, and then refit on all rows."""
    held_out_mask = np.arange(len(X)) % 10 == 0
    model = HistGradientBoostingRegressor(max_iter=500, random_state=0).fit(X[~held_out_mask], y[~held_out_mask])
    std = np.sqrt(np.mean((model.predict(X[held_out_mask]) - y[held_out_mask]) ** 2))
    return model.fit(X, y).predict(X_test), np.full(len(X_test), std)


PEERS = {
    "GaussianProcessRegressor": predict_gaussian_process,
    "GPBoost": predict_gpboost,
    EXPONENTIAL_GPBOOST: partial(predict_gpboost, nu=0.5),
    "gradient boosting": predict_gradient_boosting,
}


def predict_task(implementation, task, **settings):
    """Return the (m, T) means and standard deviations of a new observation."""
    if implementation == "rkspaces":
        return RKHSRegressor(**settings).fit(task.X, task.Y).predict(task.X_test, return_std=True)
    if implementation == "GaussianProcessRegressor" and len(task.X) > MAX_DENSE_PEER_ROWS:
        pytest.skip(f"more than {MAX_DENSE_PEER_ROWS:,} rows")
    scaler = StandardScaler().fit(task.X)
    mean, std = np.full((2, *task.Y_test.shape), np.nan)
    for output in np.flatnonzero(np.isfinite(task.Y_test).any(axis=0)):
        observed_mask = np.isfinite(task.Y[:, output])
        y = task.Y[observed_mask, output]
        X = scaler.transform(task.X[observed_mask])
        unit_mean, unit_std = PEERS[implementation](X, (y - y.mean()) / y.std(), scaler.transform(task.X_test))
        mean[:, output] = y.mean() + y.std() * unit_mean
        std[:, output] = y.std() * unit_std
    return mean, std


def compute_scores(task, mean, std):
    """Return each score, averaged over the outputs that have test entries."""
    outputs = np.isfinite(task.Y_test).any(axis=0)
    Y, Y_test, mean, std = (values[:, outputs] for values in (task.Y, task.Y_test, mean, std))
    errors = mean - Y_test
    mse = np.nanmean(errors**2, axis=0)
    baseline_mse = np.nanmean((np.nanmean(Y, axis=0) - Y_test) ** 2, axis=0)
    scores = {
        "RMSE": np.sqrt(mse),
        "MAE": np.nanmean(abs(errors), axis=0),
        "standardized RMSE": np.sqrt(mse) / np.nanstd(Y, axis=0),
        "relative RMSE": np.sqrt(mse / baseline_mse),
        "SMSE": mse / baseline_mse,
        "normalized MSE": mse / np.nanvar(Y_test, axis=0),
        "NLPD": -np.nanmean(norm.logpdf(errors, scale=std), axis=0),
        "coverage": (abs(errors) < 1.96 * std).sum(axis=0) / np.isfinite(errors).sum(axis=0),
    }
    return {name: float(values.mean()) for name, values in scores.items()}


def build_case(name, metric, bound=np.inf, *, is_slow=False, is_met=True):
    marks = [pytest.mark.slow] * is_slow + [pytest.mark.xfail(not is_met, reason=f"{metric} is above {bound}")]
    return pytest.param(name, metric, bound, id=name, marks=marks)


@pytest.mark.parametrize("implementation", ["rkspaces", *PEERS])
@pytest.mark.parametrize(
    ("name", "metric", "bound"),
    [
        build_case("concrete", "NLPD", 3.0),
        build_case("building_energy", "relative RMSE", 0.08),
        build_case("eeg", "normalized MSE", 0.22, is_met=False),
        build_case("exchange_2007", "SMSE", 0.025, is_met=False),
        build_case("air_temperature", "SMSE", 0.085),
        build_case("jura", "MAE", 0.40, is_met=False),
        build_case("b777_engine", "normalized MSE", 4e-5),
        build_case("california_gps", "relative RMSE"),
        build_case("sarcos", "normalized MSE", 0.022, is_slow=True),
        build_case("acgh_bladder", "relative RMSE", is_slow=True),
        build_case("exchange_rate", "relative RMSE", is_slow=True),
        build_case("indoor_magnetic", "RMSE", 6, is_slow=True),
        build_case("satellite_temperature", "RMSE", 1.45, is_slow=True, is_met=False),
        build_case("pol", "standardized RMSE", 0.080, is_slow=True),
        build_case("kin40k", "standardized RMSE", 0.075, is_slow=True),
        build_case("protein", "standardized RMSE", 0.530, is_slow=True),
    ],
)
def test_default_model(run_benchmark, data_directory, load_columns, name, metric, bound, implementation):
    if implementation == EXPONENTIAL_GPBOOST and name != "satellite_temperature":
        pytest.skip("only for the satellite data")
    task = load_task(name, data_directory, load_columns)
    settings = {"target_transform": "log"} if name == "jura" else {}
    target = 15 if name == "satellite_temperature" else None
    mean, std = run_benchmark(
        f"default model, {name}",
        implementation,
        lambda: predict_task(implementation, task, **settings),
        target=target,
        rounds=1,
        warmup=0,
    )
    scores = compute_scores(task, mean, std)
    run_benchmark.notes.update({key: scores[key] for key in (metric, "NLPD", "coverage")})
    if implementation == "rkspaces":
        assert scores[metric] <= bound


def build_tide_tasks(load_columns):
    """Return forecasts of the next day at Chimet from 30 days, at start dates 30 days apart."""
    X, Y = load_columns("solent_tides", "x_", "y_chimet")
    observed_mask = np.isfinite(Y[:, 0])
    days = (X[:, 0] - X[0, 0]) / SECONDS_PER_DAY
    tasks = []
    for start in range(2, int(days[-1]) - TIDE_TRAINING_DAYS, TIDE_TRAINING_DAYS):
        end = start + TIDE_TRAINING_DAYS
        window_mask = observed_mask & (start <= days) & (days < end + 1)
        tasks.append(split_rows(X[window_mask], Y[window_mask], days[window_mask] >= end))
    return tasks


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["rkspaces", "GPBoost", "gradient boosting"])
def test_tide_forecast(run_benchmark, load_columns, implementation):
    tasks = build_tide_tasks(load_columns)
    predictions = run_benchmark(
        "default model, solent_tides, next 24 hours",
        implementation,
        lambda: [predict_task(implementation, task) for task in tasks],
        rounds=1,
        warmup=0,
    )
    scores = [compute_scores(task, *prediction) for task, prediction in zip(tasks, predictions)]
    run_benchmark.notes.update({key: np.median([row[key] for row in scores]) for key in ("RMSE", "NLPD", "coverage")})
    if implementation == "rkspaces":
        assert run_benchmark.notes["RMSE"] <= 0.2
