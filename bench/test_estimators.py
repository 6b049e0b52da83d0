"""The estimators with no arguments on raw columns, beside a grid search on scaled ones."""

import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rkspaces.estimators import RKBSRegressor, RKHSRegressor

GRID_SEARCH = "KernelRidge grid search"
TRAINING_ROW_COUNTS = {"sarcos": 2000, "b777_engine": 700}


def build_grid_search(inputs):
    grid = {"alpha": np.logspace(-6, 0, 7), "gamma": np.logspace(-1.5, 0.5, 5) / inputs}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=5)
    return TransformedTargetRegressor(make_pipeline(StandardScaler(), search), transformer=StandardScaler())


def measure_test_errors(run_benchmark, load_columns, name, title, implementation, model, **options):
    """Fit the model on seeded random rows, and return it with each output's normalized MSE on the other rows."""
    X, Y = load_columns(name, "x_", "y_")
    train, test = np.split(np.random.default_rng(0).permutation(len(X)), [TRAINING_ROW_COUNTS[name]])
    model = model or build_grid_search(X.shape[1])
    run_benchmark(title, implementation, lambda: model.fit(X[train], Y[train]), rounds=1, warmup=0, **options)
    errors = np.mean((model.predict(X[test]) - Y[test]) ** 2, axis=0) / Y[test].var(axis=0)
    run_benchmark.notes["normalized MSE"] = (
        errors.mean() if len(errors) > 2 else " and ".join(f"{e:.2g}" for e in errors)
    )
    return model, errors


@pytest.mark.parametrize("implementation", ["rkspaces", GRID_SEARCH])
@pytest.mark.parametrize(("name", "bound"), [("sarcos", 0.022), ("b777_engine", 4e-5)])
def test_ridge(run_benchmark, load_columns, name, bound, implementation):
    model = RKHSRegressor() if implementation == "rkspaces" else None
    title = f"RKHSRegressor(), {name}, {TRAINING_ROW_COUNTS[name]:,} rows"
    errors = measure_test_errors(
        run_benchmark, load_columns, name, title, implementation, model, target=2 if name == "sarcos" else None
    )[1]
    assert errors.mean() < (bound if model else 0.05)


@pytest.mark.parametrize(("name", "bound"), [("sarcos", 0.028), ("b777_engine", 4e-5)])
def test_sparse(run_benchmark, load_columns, name, bound):
    title = f"RKBSRegressor(), {name}, {TRAINING_ROW_COUNTS[name]:,} rows"
    model, errors = measure_test_errors(run_benchmark, load_columns, name, title, "rkspaces", RKBSRegressor())
    run_benchmark.notes["centers"] = len(model.function_.centers)
    assert errors.mean() < bound
    assert run_benchmark.notes["centers"] <= TRAINING_ROW_COUNTS[name] / 2


@pytest.mark.parametrize(("metals", "columns"), [("Ni and Zn", [0, 4, 6]), ("six metals", slice(None))])
def test_cadmium_imputation(run_benchmark, load_columns, metals, columns):
    X, Y, split = load_columns("jura", "x_", "y_", "split")
    test = split[:, 0] == "test"
    Y_train = Y[:, columns].copy()
    Y_train[test, 0] = np.nan
    title = f"RKHSRegressor(), jura, Cd from {metals}"
    model = run_benchmark(title, "rkspaces", lambda: RKHSRegressor().fit(X, Y_train), rounds=1, warmup=0)
    run_benchmark.notes["mean absolute error"] = abs(model.predict(X[test])[:, 0] - Y[test, 0]).mean()
    assert run_benchmark.notes["mean absolute error"] <= 0.48


@pytest.mark.parametrize("estimator_class", [RKHSRegressor, RKBSRegressor])
def test_tracks(run_benchmark, load_columns, estimator_class):
    X, Y = load_columns("indoor_magnetic", "x_", "y_")
    last_run = 17_980
    title = f"{estimator_class.__name__}(), indoor_magnetic, last run held out"
    model = run_benchmark(
        title, "rkspaces", lambda: estimator_class().fit(X[:last_run], Y[:last_run]), rounds=1, warmup=0
    )
    run_benchmark.notes["RMSE"] = np.sqrt(np.mean((model.predict(X[last_run:]) - Y[last_run:]) ** 2))
    assert run_benchmark.notes["RMSE"] < 6
