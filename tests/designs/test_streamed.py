"""Sparse fits from streamed rows, against the gap computed from the dense Gram matrix."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.large_cases import generate_samples
from support.ridge_cases import CASES, DenseReference, compute_total_weight

import rkspaces as rk
from rkspaces.designs import streamed as streamed_design
from rkspaces.solvers.lasso.working_set import WorkingSetSolver
from rkspaces.spaces import sparse_arguments

CASE_NAMES = ["scalar", "one output", "complex data", "scalar, many missing", "scalar, output weights", "diagonal"]
CASE_NAMES += ["separable, few missing", "hermitian", "sum", "complex sum", "curl free", "with gradient"]
SPACE = rk.RKBS(rk.Matern(2.5, 0.7))


@pytest.fixture(params=["multipass", "qr"])
def force_streaming(request, monkeypatch):
    """A function that makes later fits with `centers` stream their rows, with or without the full QR reduction."""

    def patch_planner():
        monkeypatch.setattr(sparse_arguments, "should_stream_rows", lambda *_: True)
        monkeypatch.setattr(streamed_design, "QR_UPDATE_COST", 0 if request.param == "qr" else 1e9)

    return patch_planner


def compute_objective_and_gap(f, X, Y, centers, weights, intercept):
    total = compute_total_weight(Y, weights)
    weights = np.where(np.isnan(Y), 0, 1 if weights is None else np.reshape(weights, (len(Y), -1)))
    residual = np.nan_to_num(Y - f(X))
    dual = weights * residual
    assert not intercept or abs(dual.sum(axis=0)).max() < 1e-9 * abs(dual).sum()
    gram = DenseReference(f.kernel, X[:1], np.ones((1, Y.shape[1])), 1.0).compute_gram(X, centers)
    q = np.inf if f.p == 1 else f.p / (f.p - 1)
    scores = np.linalg.norm((gram.conj().T @ dual.ravel()).reshape(len(centers), -1), q, axis=1)
    t = min(1, f.reg * total / scores.max())
    squared_error = np.vdot(dual, residual).real / total
    objective = squared_error / 2 + f.reg * f.norm()
    return objective, 1 - (t * np.vdot(dual, np.nan_to_num(Y)).real / total - t * t * squared_error / 2) / objective


@pytest.mark.parametrize("name", CASE_NAMES)
@pytest.mark.parametrize("intercept", [False, True])
def test_streamed_report_matches_dense_certificate(name, intercept, force_streaming):
    space = rk.RKBS(CASES[name].kernel)
    (X, Y, weights) = CASES[name].generate_data()
    options = {"weights": weights, "intercept": intercept, "centers": X[:28] + 0.03}
    reg_max = space.reg_max(X, Y, **options)
    force_streaming()
    assert space.reg_max(X, Y, **options) == pytest.approx(reg_max)
    f = space.fit(X, Y, reg_max / 100, **options)
    objective, gap = compute_objective_and_gap(f, X, Y, **options)
    assert f.report.restricted and f.report.converged
    assert f.report.objective == pytest.approx(objective)
    assert f.report.gap == pytest.approx(gap, abs=1e-9)
    assert_allclose(f.centers, options["centers"][f.support])


@pytest.mark.parametrize("p", [1, 1.5])
def test_streamed_fit_converges_for_general_p(p, force_streaming):
    X, Y = generate_samples(300)
    force_streaming()
    f = rk.RKBS(SPACE.kernel, p).fit(X, Y, 1e-3, centers=X[:30], intercept=True)
    assert compute_objective_and_gap(f, X, Y, X[:30], None, True)[1] <= 1e-6


def test_streamed_fit_converges_at_small_reg(force_streaming):
    (X, Y) = generate_samples(400)
    space = rk.RKBS(rk.Gaussian(0.7))
    options = {"centers": X[:80], "intercept": True}
    reg = 1e-8 * space.reg_max(X, Y, **options)
    expected = space.fit(X, Y, reg, **options)
    force_streaming()
    f = space.fit(X, Y, reg, **options)
    assert f.report.converged
    assert f.report.objective == pytest.approx(expected.report.objective, rel=2e-6)


def test_streamed_path_validation_warm_start_and_refit_match_in_memory(force_streaming):
    X, Y = generate_samples(300)
    Y[::5, 0] = np.nan
    options = {"centers": X[:25], "intercept": True, "tol": 1e-9}

    def run_fits():
        validated = SPACE.fit(X, Y, groups=np.arange(300) % 3, **options)
        warm = SPACE.fit(X, Y, 0.01, warm_start=validated, **options)
        return [validated, warm, warm.refit(X, Y), *SPACE.path(X, Y, [1.0, 0.03, 0.003], **options)]

    expected = run_fits()
    force_streaming()
    actual = run_fits()
    for f, g in zip(actual, expected):
        assert_allclose(f(X), g(X), atol=1e-4)
    assert_allclose(actual[0].report.validation.errors, expected[0].report.validation.errors, rtol=1e-2)


def test_streamed_fit_memory_is_independent_of_row_count(tmp_path):
    X, Y = (values.astype(np.float32) for values in generate_samples(400_000))
    mapped = [np.memmap(tmp_path / name, np.float32, "w+", shape=X.shape) for name in "XY"]
    mapped[0][:] = X
    mapped[1][:] = Y
    with rk.limits(memory=1e7):
        tracemalloc.start()
        f = SPACE.fit(*mapped, 1e-3, centers=10, intercept=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < X.nbytes
    assert f.report.objective == pytest.approx(((f(X) - Y) ** 2).sum() / 800_000 + 1e-3 * f.norm())


def test_planner_streams_series_only_if_memory_mapped(tmp_path):
    X, Y = generate_samples(20_000)
    np.save(tmp_path / "X", X[:, 0])

    def plan_for_file(mmap_mode):
        inputs = np.load(tmp_path / "X.npy", mmap_mode=mmap_mode)
        return sparse_arguments.convert_sparse_data(rk.Exponential(0.5), inputs, Y, None, True, X[:300, 0], None).design

    with rk.limits(memory=2e7):
        in_memory = plan_for_file(None)
        mapped = plan_for_file("r")
    assert isinstance(mapped, streamed_design.StreamedDesign)
    assert not isinstance(in_memory, streamed_design.StreamedDesign)
    expected = WorkingSetSolver(in_memory).compute_fit(1e-3).report.objective
    assert WorkingSetSolver(mapped).compute_fit(1e-3).report.objective == pytest.approx(expected)


@pytest.mark.parametrize("reg", [1e-3, None])
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_streamed_fit_rejects_targets_out_of_range(scale, reg, force_streaming):
    X, Y = generate_samples(300)
    force_streaming()
    with pytest.raises(ValueError, match="rescale Y"):
        SPACE.fit(X, scale * Y, reg and scale * reg, centers=X[:30])


def test_streamed_refit_matches_outputs_by_name(force_streaming):
    X, Y = generate_samples(300)
    targets = pd.DataFrame(Y, columns=["a", "b"])
    expected = SPACE.fit(X, Y, 0.01, centers=X[:30]).refit(X, Y)
    force_streaming()
    actual = SPACE.fit(X, targets, 0.01, centers=X[:30]).refit(X, targets[["b", "a"]])
    assert actual.output_names == ("a", "b")
    assert_allclose(actual(X), expected(X), atol=1e-8)
