"""Ridge fits on given centers, against the exact fit and dense least squares."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_triangular
from support.large_cases import generate_samples
from support.posterior_cases import compute_expected_covariance
from support.ridge_cases import CASES, DenseReference, compute_total_weight, make_definite_matrix

import rkspaces as rk
from rkspaces.data import dataset
from rkspaces.selection import streamed_splits

REG = 1e-3
Z = np.random.default_rng(5).uniform(-1, 1, (7, 2))
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
with_and_without_intercept = pytest.mark.parametrize("intercept", [False, True])
SPACE = rk.RKHS(rk.Matern(2.5, 0.7))


def predict_dense_least_squares(kernel, X, Y, centers, shift, weights=None, intercept=False):
    """Return the values at Z from one dense stacked problem."""
    dense = DenseReference(kernel, X[:1], Y[:1], 1.0)
    weights = np.where(np.isnan(Y), 0, 1 if weights is None else np.reshape(weights, (len(Y), -1)))
    values, vectors = np.linalg.eigh(dense.compute_gram(centers, centers))
    whiten = vectors[:, values > 1e-12 * values[-1]] / np.sqrt(values[values > 1e-12 * values[-1]])

    def build_design(P):
        return np.hstack(
            [dense.compute_gram(P, centers) @ whiten, np.tile(np.eye(Y.shape[1]), (len(P), 1)) * intercept]
        )

    root = np.sqrt(weights).ravel()
    D = build_design(X)
    stacked = np.vstack([root[:, None] * D, np.sqrt(shift) * np.eye(whiten.shape[1], D.shape[1])])
    target = np.r_[root * np.nan_to_num(Y).ravel(), np.zeros(whiten.shape[1])]
    return (build_design(Z) @ np.linalg.lstsq(stacked, target, rcond=None)[0]).reshape(len(Z), -1)


@every_case
@with_and_without_intercept
def test_restricted_fit_with_all_rows_as_centers_matches_exact_posterior(case, intercept):
    X, Y, weights = replace(case, row_count=24).generate_data()
    f = rk.RKHS(case.kernel).fit(X, Y, REG, weights=weights, intercept=intercept, centers=X)
    reference = DenseReference(case.kernel, X, Y, REG * compute_total_weight(Y, weights), weights, intercept)
    assert_allclose(f(Z), reference(Z), atol=1e-8)
    assert f(Z).dtype == reference(Z).dtype
    covariance = compute_expected_covariance(
        case.kernel, X, Y, REG * compute_total_weight(Y, weights), weights, intercept, Z
    )
    assert_allclose(f.cov(Z), covariance, atol=1e-8)
    assert_allclose(f.std(Z).ravel() ** 2, covariance.diagonal().real, atol=1e-8)


@every_case
def test_restricted_fit_minimizes_objective(case):
    X, Y, weights = case.generate_data()
    centers = X[:9] + 0.05
    total = compute_total_weight(Y, weights)
    f = rk.RKHS(case.kernel).fit(X, Y, REG, weights=weights, intercept=True, centers=centers)
    assert_allclose(
        f(Z), predict_dense_least_squares(case.kernel, X, Y, centers, REG * total, weights, True), atol=1e-8
    )
    assert_array_equal(f.centers, centers)
    loss = np.nansum((1 if weights is None else np.reshape(weights, (len(Y), -1))) * abs(f(X) - Y) ** 2) / total
    assert_allclose(f.report.objective, loss + REG * f.norm() ** 2)
    assert f.report.restricted and f.report.converged and f.report.gap < 1e-15


@pytest.mark.parametrize("reg", [1e-3, 1e-7, 1e-11])
@pytest.mark.parametrize("spread", [1.0, 0.5])
def test_restricted_fit_is_accurate_with_nearly_dependent_centers(reg, spread):
    """The reference applies the inverse factor to every row, and solves by QR."""
    X, Y = generate_samples(3000)
    kernel = rk.Gaussian(0.35)
    f = rk.RKHS(kernel).fit(X, Y, reg, centers=spread * X[:300])
    pivot_centers = f.centers[f.posterior.picks]
    features = solve_triangular(f.posterior.basis.lower, kernel(pivot_centers, X), lower=True).T
    basis = np.linalg.qr(np.vstack([features, np.sqrt(reg * len(X)) * np.eye(len(pivot_centers))]))[0][: len(X)]
    assert_allclose(f(X), basis @ (basis.T @ Y), atol=2e-5)


def test_restricted_fit_at_zero_reg_solves_least_squares_or_raises():
    X, Y = generate_samples(200)
    f = SPACE.fit(X, Y, 0.0, centers=X[:10])
    assert_allclose(f.coef, np.linalg.lstsq(SPACE.kernel(X, X[:10]), Y, rcond=None)[0], atol=1e-8)
    with pytest.raises(np.linalg.LinAlgError, match="reg is too small"):
        SPACE.fit(X[:5], Y[:5], 0.0, centers=X[:10])


@pytest.mark.parametrize("shape", [(), (2,), (30,), (30, 2)])
def test_restricted_fit_with_noise_and_gradients_matches_exact_fit(shape):
    X, Y = generate_samples(30)
    rng = np.random.default_rng(0)
    options = {"noise": rng.uniform(0.1, 0.5, shape), "intercept": True}
    for gradients in None, rng.normal(size=(30, 2, 2)):
        f, exact = (SPACE.fit(X, Y, gradients=gradients, centers=centers, **options) for centers in (X, None))
        assert_allclose(f(Z), exact(Z), atol=1e-8)
        assert_allclose(f.std(Z), exact.std(Z), atol=1e-8)
        assert f.reg == pytest.approx(exact.reg)


@pytest.mark.parametrize("late_noise_factor", [1.0, 2.0])
def test_restricted_fit_with_per_output_noise_uses_one_normal_matrix(late_noise_factor, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_ENTRIES", 1)
    X, Y = generate_samples(2000, 3)
    kernel = SPACE.kernel * make_definite_matrix(3)
    noise = np.tile([0.1, 3.0, 0.02], (2000, 1))
    noise[1024:, 1] *= late_noise_factor
    f = rk.RKHS(kernel).fit(X, Y, noise=noise, centers=X[:12], intercept=True)
    assert len(f.posterior.normals) == (1 if late_noise_factor == 1 else 3)
    assert_allclose(f(Z), predict_dense_least_squares(kernel, X, Y, X[:12], 1.0, noise**-2, True), atol=1e-8)


def test_restricted_posterior_is_preserved_by_pickle_and_save(tmp_path):
    X, Y = generate_samples(5000)
    Y[::3, 0] = np.nan
    f = rk.RKHS(SPACE.kernel * make_definite_matrix(2)).fit(X, Y, REG, centers=X[:20], intercept=True)
    expected = f.std(Z)
    f.save(tmp_path / "model")
    for g in pickle.loads(pickle.dumps(f)), rk.load(tmp_path / "model"):
        assert_allclose(g.std(Z), expected, rtol=1e-12)
    f.posterior.check_fields(2, 2)
    with pytest.raises(ValueError, match="do not belong"):
        replace(f.posterior, root=f.posterior.root[1:]).check_fields(2, 2)
    assert len(pickle.dumps(f)) < 12_000
    assert (f.std([[9.0, 9.0]]) > expected.max(axis=0)).all()
    with pytest.raises(ValueError, match="does not hold its data"):
        f.update(X, Y)


def test_center_count_selects_distinct_inputs():
    X, Y = generate_samples(2000)
    f = SPACE.fit(X, Y, REG, centers=60)
    assert len({tuple(z) for z in f.centers} & {tuple(x) for x in X}) == 60
    assert f.report.objective < 1.02 * SPACE.fit(X, Y, REG, centers=X[:300]).report.objective
    assert_array_equal(np.sort(SPACE.fit(np.arange(2000) % 3, Y, REG, centers=5).centers[:, 0]), [0, 1, 2])
    with pytest.raises(ValueError, match="centers is 2.5"):
        SPACE.fit(X, Y, REG, centers=2.5)


def test_restricted_path_matches_single_fits():
    X, Y = generate_samples(300)
    path = SPACE.path(X, Y, centers=X[:25], intercept=True)
    assert len(path) == 20
    for f in path[::6]:
        single = SPACE.fit(X, Y, f.reg, centers=X[:25], intercept=True)
        assert_allclose(f(Z), single(Z), atol=1e-8)
        assert_allclose(f.std(Z), single.std(Z), atol=1e-8)


GROUPS = np.arange(300) // 100
GROUP_SPLITS = [(np.flatnonzero(group != GROUPS), np.flatnonzero(group == GROUPS)) for group in range(3)]
FORWARD_SPLITS = [(np.arange(100), np.arange(100, 200)), (np.arange(200), np.arange(200, 300))]


@pytest.mark.parametrize(
    ("options", "splits", "in_memory"),
    [
        ({"groups": GROUPS}, GROUP_SPLITS, True),
        ({"groups": GROUPS.astype(str)}, GROUP_SPLITS, False),
        ({"cv": GROUP_SPLITS[:2]}, GROUP_SPLITS[:2], True),
        ({"cv": FORWARD_SPLITS}, FORWARD_SPLITS, True),
    ],
)
def test_restricted_validation_errors_match_separate_fits(options, splits, in_memory, monkeypatch):
    monkeypatch.setattr(streamed_splits, "MAX_IN_MEMORY_ROW_COUNT", 1000 * in_memory)
    X, Y = generate_samples(300)
    Y[::7, 1] = np.nan
    common = {"centers": X[:40], "intercept": True}
    f = SPACE.fit(X, Y, **common, **options)
    validation = f.report.validation
    assert f.reg == validation.regs[validation.errors.argmin()]
    assert_allclose(f(Z), SPACE.fit(X, Y, f.reg, **common)(Z), atol=1e-9)
    for reg, error in zip(validation.regs[:40:9], validation.errors[:40:9]):
        fits = [SPACE.fit(X[train], Y[train], reg * 300 / len(train), **common) for train, _ in splits]
        squares = sum(np.nansum((g(X[test]) - Y[test]) ** 2) for g, (_, test) in zip(fits, splits))
        assert error == pytest.approx(squares / (100 * len(splits)))


@pytest.mark.parametrize("in_memory", [True, False])
def test_restricted_validation_uses_one_fold_of_large_data(in_memory, monkeypatch):
    monkeypatch.setattr(streamed_splits, "MAX_IN_MEMORY_ROW_COUNT", 10_000 * in_memory)
    monkeypatch.setattr(streamed_splits, "TARGET_VALIDATION_ROWS", 100)
    X, Y = generate_samples(2000)
    f = SPACE.fit(X, Y, centers=X[:100])
    assert "1 of 5 folds" in f.report.validation.method
    assert f.report.validation.errors.min() == pytest.approx(0.02, rel=0.2)
    assert_allclose(f(Z), SPACE.fit(X, Y, f.reg, centers=X[:100])(Z), atol=1e-9)


def test_restricted_fit_streams_float32_memory_maps(tmp_path):
    X, Y = (values.astype(np.float32) for values in generate_samples(400_000))
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "Y.npy", Y)
    mapped = [np.load(tmp_path / name, mmap_mode="r") for name in ("X.npy", "Y.npy")]
    tracemalloc.start()
    f = SPACE.fit(*mapped, REG, centers=X[:10], intercept=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes
    assert_allclose(f(Z), SPACE.fit(X.astype(float), Y.astype(float), REG, centers=X[:10], intercept=True)(Z))


def test_restricted_fit_sums_blocks_with_different_weight_patterns(monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_ENTRIES", 1)
    X, Y = generate_samples(4000, 3)
    weights = np.ones((4000, 3))
    Y[:1500, 0] = np.nan
    Y[3000::2, 1] = np.nan
    weights[1024:2048] = 0
    weights[2500:, 2] = 3
    f = SPACE.fit(X, Y + 1e6, REG, weights=weights, centers=X[:12], intercept=True)
    expected = predict_dense_least_squares(
        SPACE.kernel, X, Y, X[:12], REG * compute_total_weight(Y, weights), weights, True
    )
    assert_allclose(f(Z) - 1e6, expected, atol=1e-8)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.8])
def test_restricted_fit_is_accurate_with_missing_values_and_large_mean(missing_fraction):
    X, Y = generate_samples(500, 5)
    rng = np.random.default_rng(1)
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    weights = np.outer(rng.uniform(0.5, 2, 500), [1, 1e-6, 2, 3, 1e3])
    f, g = (SPACE.fit(X, Y + mean, 1e-8, weights=weights, centers=X[:12], intercept=True) for mean in (1e6, 0))
    expected = predict_dense_least_squares(
        SPACE.kernel, X, Y, X[:12], 1e-8 * compute_total_weight(Y, weights), weights, True
    )
    assert_allclose(f(Z) - 1e6, expected, atol=1e-8)
    assert f.report.objective == pytest.approx(g.report.objective)


def test_restricted_fit_accepts_frames_and_constant_targets():
    X, Y = generate_samples(100)
    frame = pd.DataFrame(X, columns=["a", "b"])
    f = SPACE.fit(frame, pd.Series(Y[:, 0]), REG, centers=frame[:10])
    assert f(frame).shape == f.std(frame).shape == (100,)
    with pytest.raises(ValueError, match="columns"):
        f(frame[["b", "a"]])
    assert_array_equal(SPACE.fit(X, np.full(100, 0.1), centers=X[:10], intercept=True)(Z), 0.1)
    assert not rk.RKHS(0 * SPACE.kernel).fit(X, Y, REG, centers=X[:10])(Z).any()


def test_restricted_fit_names_invalid_argument(monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_ENTRIES", 1)
    X, Y = generate_samples(3000)
    invalid_factors = np.where(np.arange(3000)[:, None] == 2500, -np.inf, 1.0)
    for message, change in [
        ("X has .* in row 2500", {"X": X * invalid_factors}),
        ("Y has .* in row 2500", {"Y": Y * invalid_factors}),
        ("noise has .* in row 2500", {"noise": invalid_factors, "reg": None}),
        ("noise has shape", {"noise": [1, 2, 3], "reg": None}),
        ("Y has 5 rows", {"Y": Y[:5]}),
        ("no rows", {"X": X[:0], "Y": Y[:0]}),
        ("never observed", {"Y": Y * [1, np.nan]}),
        ("centers has shape", {"centers": X[:5, :1]}),
    ]:
        with pytest.raises(ValueError, match=message):
            SPACE.fit(**{"X": X, "Y": Y, "reg": REG, "centers": X[:5]} | change)
    with rk.limits(memory=2e6), pytest.raises(MemoryError, match="take fewer"):
        SPACE.fit(X, Y, REG, centers=X)
