"""The losses: their special cases, scaling, argument checks and serialization."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.convex_cases import FULL_MATRIX, LOSSES, MATERN, CvxpyModel, assert_optimal, generate_data

import rkspaces as rk

QUANTILE = rk.Loss(lambda r: np.maximum(0.8 * r, -0.2 * r), lambda r: np.where(r > 0, 0.8, -0.2))
LOG_COSH = rk.Loss(lambda r: np.log(np.cosh(r)), np.tanh)
parametrize_losses = pytest.mark.parametrize(
    "loss", [LOSSES["norm"], LOSSES["huber"], LOSSES["custom"]], ids=list(LOSSES)[1:]
)


@pytest.mark.parametrize(("p", "q"), [(2, 1), (2, np.inf), (1, 1), (1.5, 2.5)])
def test_norm_loss_matches_cvxpy_for_any_exponent(p, q):
    X, Y, weights = generate_data(weighting="entries")
    f = rk.RKBS(MATERN, p).fit(X, Y, 0.01, weights=weights, loss=rk.NormLoss(q))
    reference = CvxpyModel(MATERN, X, Y, weights)
    assert_optimal(f, reference, reference.build_loss(rk.NormLoss(q), p) + 0.01 * reference.build_norm(p))


@pytest.mark.parametrize(
    ("loss", "expression"),
    [
        (QUANTILE, lambda cp, r: cp.maximum(0.8 * r, -0.2 * r)),
        (LOG_COSH, lambda cp, r: cp.logistic(2 * r) - r - np.log(2)),
        (
            rk.Loss(lambda r: np.maximum(abs(r) - 0.1, 0), lambda r: np.sign(r) * (abs(r) > 0.1)),
            lambda cp, r: cp.pos(cp.abs(r) - 0.1),
        ),
        (rk.Loss(lambda r: r**4, lambda r: 4 * r**3), lambda cp, r: r**4),
        (rk.Loss(lambda r: np.expm1(r) - r, np.expm1), lambda cp, r: cp.exp(r) - 1 - r),
        (rk.Loss(abs, np.sign, lambda z, step: np.sign(z) * np.maximum(abs(z) - step, 0)), lambda cp, r: cp.abs(r)),
    ],
    ids=["quantile", "log cosh", "insensitive", "quartic", "linex", "with a prox"],
)
def test_custom_loss_matches_cvxpy(loss, expression):
    cp = pytest.importorskip("cvxpy")
    X, Y, weights = generate_data(weighting="entries")
    f = rk.RKBS(MATERN * FULL_MATRIX, 2).fit(X, Y, 0.01, weights=weights, intercept=True, loss=loss)
    reference = CvxpyModel(MATERN * FULL_MATRIX, X, Y, weights, True)
    total = cp.sum(cp.multiply(reference.weights, expression(cp, reference.residual)))
    assert_optimal(f, reference, total / reference.weights.max(axis=1).sum() + 0.01 * reference.build_norm(2))


def test_intercept_only_fit_equals_quantile():
    X, Y, _ = generate_data(n=21)
    for loss, rank in ((rk.NormLoss(1), 10), (QUANTILE, 16)):
        f = rk.RKBS(MATERN).fit(X, Y, 1e3, intercept=True, loss=loss)
        assert not len(f.centers)
        assert_allclose(f.intercept, np.sort(Y, axis=0)[rank], atol=1e-9)


def test_huber_matches_squared_loss_and_ignores_outliers():
    X, Y, _ = generate_data(n=40)
    space = rk.RKBS(MATERN, 3)
    squared = space.fit(X, Y, 1e-2, tol=1e-10)
    assert_allclose(space.fit(X, Y, 1e-2, loss=rk.Huber(1e6), tol=1e-10)(X), squared(X), atol=1e-4)
    small_outlier, large_outlier = (
        space.fit(X, Y + size * np.eye(40, 3), 3e-3, loss=rk.Huber(0.1), tol=1e-12) for size in (1e2, 1e4)
    )
    assert_allclose(small_outlier(X), large_outlier(X), atol=1e-3)


@parametrize_losses
@pytest.mark.parametrize("intercept", [False, True])
def test_reg_max_is_smallest_reg_with_empty_support(loss, intercept):
    X, Y, _ = generate_data(weighting="missing")
    space = rk.RKBS(MATERN * FULL_MATRIX, 1.5)
    options = {"loss": loss, "intercept": intercept}
    reg_max = space.reg_max(X, Y, **options)
    assert [len(space.fit(X, Y, ratio * reg_max, **options).centers) > 0 for ratio in (1, 0.98)] == [False, True]


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("p", [1, 2])
def test_objective_scales_with_targets_weights_and_kernel(p, scale):
    X, Y, weights = generate_data(weighting="entries", n=30)

    def compute_objective(kernel=MATERN, Y=Y, reg=0.01, weights=weights, loss="norm"):
        return rk.RKBS(kernel, p).fit(X, Y, reg, weights=weights, intercept=True, loss=loss).report.objective

    scaled = [
        compute_objective(Y=scale * Y) / scale,
        compute_objective(scale * MATERN, reg=0.01 * scale),
        compute_objective(weights=scale * weights),
    ]
    assert_allclose([*scaled, compute_objective(Y=Y + np.array([1000, -50, 0]))], compute_objective(), rtol=2e-6)
    huber = compute_objective(Y=scale * Y, reg=0.01 * scale, loss=rk.Huber(0.2 * scale))
    assert_allclose(huber / scale**2, compute_objective(loss=rk.Huber(0.2)), rtol=2e-6)


@parametrize_losses
def test_fit_handles_constant_targets_and_single_row(loss):
    X, Y, _ = generate_data()
    space = rk.RKBS(MATERN, 3)
    for intercept, value in ((False, 0.0), (True, 0.0), (True, 0.7)):
        f = space.fit(X, np.full(Y.shape, value), 0.01, intercept=intercept, loss=loss)
        assert_array_equal(f(X), value)
    Y[:, 1] = 5
    assert_allclose(space.fit(X, Y, 0.01, intercept=True, loss=loss)(X)[:, 1], 5, atol=1e-6)
    assert space.fit(X[:1], Y[0, :1], 0.01, loss=loss)(X).shape == (len(X),)


@parametrize_losses
def test_fit_ignores_outlier_with_negligible_weight(loss):
    X, Y, _ = generate_data(n=20)
    weights = np.ones(Y.shape)
    Y_outlier = Y.copy()
    space = rk.RKBS(MATERN)
    weights[3, 1] = 1e-14
    Y_outlier[3, 1] = 1e2
    Y[3, 1] = np.nan
    down_weighted = space.fit(X, Y_outlier, 0.01, weights=weights, loss=loss)
    omitted = space.fit(X, Y, 0.01, loss=loss)
    assert_allclose(down_weighted.report.objective, omitted.report.objective, rtol=2e-6)


@pytest.mark.parametrize(("loss", "penalty"), [("norm", None), (rk.Huber(0.2), rk.Power(2))], ids=str)
def test_path_warm_start_and_validation_match_cold_start(loss, penalty):
    X, Y, _ = generate_data(weighting="missing", n=24)
    space = rk.RKBS(MATERN * FULL_MATRIX, np.inf)
    options = {"loss": loss, "penalty": penalty, "intercept": True}
    path = space.path(X, Y, **options)
    chosen = space.fit(X, Y, cv=3, **options)
    assert len(path) == 50
    assert (np.diff(path.regs) < 0).all()
    for f in (path[5], path[-1], chosen, space.fit(X, Y, 0.01, warm_start=path[10], **options)):
        assert_allclose(f.report.objective, space.fit(X, Y, f.reg, **options).report.objective, rtol=2e-6)


@pytest.mark.parametrize("options", [{"loss": "norm"}, {"penalty": rk.Power(2)}], ids=str)
def test_fit_warns_at_max_iter(options):
    X, Y, _ = generate_data(n=100)
    with pytest.warns(rk.ConvergenceWarning, match="raise max_iter"):
        assert not rk.RKBS(MATERN, 3).fit(X, Y, 1e-6, max_iter=1, **options).report.converged


@pytest.mark.parametrize("loss", ["norm", rk.Huber(0.3), rk.NormLoss(np.inf)], ids=str)
def test_loss_and_penalty_round_trip_through_save_and_pickle(loss, tmp_path):
    X, Y, _ = generate_data()
    f = rk.RKBS(MATERN, 3).fit(X, Y, 0.01, loss=loss, penalty=rk.Power(1.5))
    f.save(tmp_path / "model")
    for g in (rk.load(tmp_path / "model"), pickle.loads(pickle.dumps(f))):
        assert (g.loss, g.penalty, g.report) == (f.loss, f.penalty, f.report)
        assert_array_equal(g(X), f(X))


def test_custom_loss_can_be_pickled_but_not_saved(tmp_path):
    X, Y, _ = generate_data()
    f = rk.RKBS(MATERN).fit(X, Y, 0.01, loss=LOSSES["custom"])
    assert pickle.loads(pickle.dumps(f)).loss == f.loss
    with pytest.raises(ValueError, match="Python code"):
        f.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("build_options", "message"),
    [
        (lambda: {"loss": "hinge"}, "loss is 'hinge'"),
        (lambda: {"loss": rk.Huber}, "loss is <class"),
        (lambda: {"loss": rk.Huber(0)}, "delta is 0"),
        (lambda: {"loss": rk.NormLoss(0.5)}, "q is 0.5"),
        (lambda: {"loss": rk.Loss(lambda r: r**2, lambda r: r)}, "must be convex, with that derivative"),
        (lambda: {"loss": rk.Loss(lambda r: np.log1p(r**2), lambda r: 2 * r / (1 + r**2))}, "must be convex"),
        (lambda: {"loss": rk.Loss(np.cosh, np.sinh)}, "is 1 at 0"),
        (lambda: {"loss": rk.Loss(lambda r: np.maximum(r, 0), lambda r: r > 0)}, "must grow on both sides of 0"),
        (lambda: {"penalty": np.square}, "penalty is"),
        (lambda: {"penalty": rk.Power(0.5)}, "exponent is 0.5"),
        (lambda: {"penalty": rk.Penalty(np.log1p, lambda t: 1 / (1 + t))}, "must be convex"),
        (lambda: {"penalty": rk.Penalty(lambda t: (t - 1) ** 2, lambda t: 2 * t - 2)}, "derivative -2 at 0"),
    ],
)
def test_fit_rejects_invalid_loss_or_penalty(build_options, message):
    X, Y, _ = generate_data()
    with pytest.raises(ValueError, match=message):
        rk.RKBS(MATERN).fit(X, Y, 0.01, **build_options())
