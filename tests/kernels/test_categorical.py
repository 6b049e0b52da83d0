"""The kernel of categories, and category columns in every container and kind of fit."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import rkspaces as rk
from rkspaces.data.categories import encode_text
from rkspaces.kernels.multipole import accelerate_kernel, bound_product_errors
from rkspaces.multipole.planner import ProductSettings
from rkspaces.testing import check_kernel

RNG = np.random.default_rng(0)
x = RNG.uniform(0, 3, 40)
CODES = RNG.integers(0, 3, 40)
SITES = np.array(["pine", "oak", "ash"])[CODES].tolist()
y = np.sin(2 * x) + 0.5 * CODES
FRAME = pd.DataFrame({"x": x, "site": SITES})
ARRAY = np.column_stack([x, CODES])
KERNEL = rk.Gaussian(0.5).select_inputs(0) * rk.Categorical(0.3).select_inputs(1)

CONTAINERS = {
    "pandas text": lambda x, sites: pd.DataFrame({"x": x, "site": sites}),
    "pandas category": lambda x, sites: pd.DataFrame(
        {"x": x, "site": pd.Categorical(sites, sorted({*sites, "unused"}, reverse=True))}
    ),
    "polars category": lambda x, sites: pl.DataFrame({"x": x, "site": pl.Series(sites, dtype=pl.Categorical)}),
    "polars enum": lambda x, sites: pl.DataFrame({"x": x, "site": pl.Series(sites, dtype=pl.Enum(sorted(set(sites))))}),
    "arrow": lambda x, sites: pa.table({"x": x, "site": pa.array(sites).dictionary_encode()}),
    "structured": lambda x, sites: np.rec.fromarrays([x, sites], names=["x", "site"]),
    "rows": lambda x, sites: list(zip(x, sites)),
    "dask": lambda x, sites: dd.from_pandas(pd.DataFrame({"x": x, "site": sites}), npartitions=1),
}


def compute_reference_gram(x_queries, query_sites):
    is_equal = np.array(query_sites)[:, None] == np.array(SITES)
    return np.exp(-2 * cdist(np.c_[x_queries], x[:, None], "sqeuclidean")) * np.where(is_equal, 1, 0.3)


@pytest.mark.parametrize("correlation", [0.0, 0.4, 1.0])
def test_categorical_satisfies_contract(correlation):
    check_kernel(rk.Categorical(correlation), CODES[:15])
    check_kernel(rk.Categorical(correlation), np.column_stack([CODES[:15], CODES[15:30]]))
    check_kernel(KERNEL.with_parameters(factor1__correlation=correlation) * np.eye(2), FRAME[:15])


@pytest.mark.parametrize("name", CONTAINERS)
def test_fit_keeps_labels_and_gives_unseen_label_prior_correlation(name, tmp_path):
    f = rk.RKHS(KERNEL).fit(CONTAINERS[name](x, SITES), y, noise=0.1)
    f.save(tmp_path / "model.rks")
    loaded = rk.load(tmp_path / "model.rks")
    assert loaded.kernel.factors[1].base.labels == (("ash", "oak", "pine"),)
    x_queries = [0.5, 1.0, 1.5, 2.0]
    query_sites = ["oak", "elm", "ash", "oak"]
    cross = compute_reference_gram(x_queries, query_sites)
    weights = np.linalg.solve(compute_reference_gram(x, SITES) + 0.01 * np.eye(40), cross.T)
    for query_name in {name, "pandas category", "arrow"}:
        queries = CONTAINERS[query_name](x_queries, query_sites)
        assert_allclose(loaded(queries), y @ weights, atol=1e-10)
        assert_allclose(loaded.std(queries) ** 2, 1 - np.einsum("ij,ji->i", cross, weights), atol=1e-10)


def test_categorical_distinguishes_unseen_labels():
    gram = rk.Categorical(0.3)(pd.Series(["elm", "fir"]), pl.Series(["fir", "oak"]))
    assert_array_equal(gram, [[0.3, 0.3], [1, 0.3]])


def test_code_of_text_is_fixed_by_file_format():
    assert encode_text("oak") == 5_114_417_749_351_366


def test_integer_labels_do_not_depend_on_category_order():
    frame = FRAME.assign(site=pd.Categorical(10 * CODES, [20, 0, 10]))
    f = rk.RKHS(KERNEL).fit(frame, y, 0.01)
    assert f.kernel.factors[1].base.labels == ((0, 10, 20),)
    expected = rk.RKHS(KERNEL).fit(ARRAY, y, 0.01)(ARRAY)
    assert_allclose(f(frame.assign(site=pd.Categorical(10 * CODES))), expected)
    assert_allclose(f(ARRAY * [1, 10]), expected)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda X: rk.RKHS(KERNEL).fit(X, y),
        lambda X: rk.RKHS(KERNEL).fit(X, y, 0.01, centers=X[:15]),
        lambda X: rk.RKHS(KERNEL).fit(X, y, 0.01, centers=15),
        lambda X: rk.RKHS(KERNEL).fit(X[:10], y[:10], noise=0.1).update(X[10:], y[10:]),
        lambda X: rk.RKHS(KERNEL).path(X, y, [0.1, 0.01])[1],
        lambda X: rk.RKHS(KERNEL).function(X[:1], [1.0]) + rk.RKHS(KERNEL).function(X[1:], y[1:]),
        lambda X: rk.RKBS(KERNEL).fit(X, y, 0.01, tol=1e-10),
        lambda X: rk.RKBS(KERNEL).fit(X, y, 0.01, centers=X[:15], tol=1e-10).refit(X, y),
        lambda X: rk.RKBS(KERNEL).interpolate(X[:8], y[:8]),
        lambda X: rk.compress(KERNEL, X, y, 5, max_iter=5),
        lambda X: rk.compress(rk.Exponential().select_inputs(0) * KERNEL, X, y, 5, max_iter=5),
    ],
)
def test_text_labels_give_same_fit_as_integer_codes(fit_model):
    f = fit_model(FRAME)
    assert_allclose(f(FRAME), fit_model(ARRAY)(ARRAY), atol=1e-4)
    assert set(f.centers[:, 1]) <= set(map(encode_text, SITES))


def test_jacobian_is_zero_in_category_column():
    f = rk.RKHS(KERNEL).fit(FRAME, y, 0.01)
    differences = (f(FRAME.assign(x=x + 1e-6)) - f(FRAME.assign(x=x - 1e-6))) / 2e-6
    assert_allclose(f.jacobian(FRAME), np.column_stack([differences, np.zeros(40)]), atol=1e-7)


def test_multipole_product_with_categories_is_within_its_error_bound():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.uniform(size=(6000, 2)), rng.integers(0, 3, 6000)])
    coef = rng.normal(size=(6000, 2))
    kernel = rk.Categorical(0.3).select_inputs(2) * rk.Matern(1.5, 0.5).select_inputs([0, 1])
    kernel, _ = kernel.bind_table(points)
    accelerated = accelerate_kernel(kernel, ProductSettings(1e-6, product_count=100))
    differences = accelerated.apply_gram(points, points, coef)[:200] - kernel.apply_gram(points[:200], points, coef)
    bounds = bound_product_errors(accelerated, points, points, coef, 2)[:200]
    assert (np.linalg.norm(differences, axis=1) <= bounds + 1e-11).all()
    assert 0 < bounds.max() < 0.1
    unseen = np.column_stack([points[:20, :2], np.arange(20)])
    assert_allclose(accelerated.apply_adjoint(points, unseen, coef), kernel.apply_gram(unseen, points, coef))


def test_fit_leaves_table_and_kernel_unchanged():
    rk.RKHS(KERNEL).fit(FRAME, y, 0.01)
    assert FRAME["site"].tolist() == SITES
    assert KERNEL.factors[1].base.labels == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.Categorical(1.5), "correlation is 1.5"),
        (lambda: rk.Categorical(-0.1), "correlation is -0.1"),
        (lambda: rk.Categorical(labels=("a",)), r"labels is \('a',\)"),
        (lambda: rk.Categorical()([0, 0.5]), "X has 0.5 in row 1, but Categorical needs integer codes"),
        (lambda: rk.RKHS(rk.Gaussian().select_inputs("x")).fit(FRAME, y), "column 'site' of X .* the text"),
        (lambda: rk.RKHS(rk.Gaussian() * KERNEL).fit(FRAME, y), "column 'site' of X .* reads it as a number"),
        (lambda: rk.RKHS(KERNEL).fit(FRAME.assign(site=[None, *SITES[1:]]), y), "nan in row 0, column 'site'"),
        (lambda: rk.RKHS(KERNEL).fit(FRAME, y, 1)(ARRAY), r"categories of the model are text, such as \['ash'"),
        (lambda: rk.RKHS(KERNEL).fit(ARRAY, y, 1)(FRAME), r"categories of the model are integers, such as \[0, 1, 2\]"),
    ],
)
def test_invalid_category_is_named_with_its_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
