import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.likelihood_cases import MATERN, compute_dense_likelihood, compute_rmse, sample_process

import rkspaces as rk
from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood.hyperparameters import Hyperparameters
from rkspaces.solvers.likelihood.low_rank import _FactorLikelihood, _SurrogateLikelihood


def sample_factor_data(n=50, output_count=16, missing_fraction=0.2):
    rng = np.random.default_rng(0)
    X, latent = sample_process(rk.Matern(2.5, 0.15), n, 2, 2, noise=1e-4)
    expected = latent @ rng.normal(size=(2, output_count)) + rng.normal(size=output_count)
    Y = expected + 0.1 * rng.normal(size=expected.shape)
    Y[rng.uniform(size=Y.shape) < missing_fraction] = np.nan
    return X, Y, expected


@pytest.mark.parametrize("likelihood_class", [_FactorLikelihood, _SurrogateLikelihood])
@pytest.mark.parametrize("data", ["complete", "row weights", "missing", "entry weights", "tied", "no intercept"])
@pytest.mark.parametrize("rank", [0, 2])
def test_factor_likelihood_matches_dense_value_and_finite_differences(rank, data, likelihood_class):
    rng = np.random.default_rng(0)
    X, Y, _ = sample_factor_data(15, 5, 0 if data in ("complete", "row weights") else 0.2)
    weights = {"row weights": rng.uniform(1, 3, (15, 1)), "entry weights": rng.uniform(1, 3, Y.shape)}.get(data)
    problem = build_problem(X, Y, weights, data != "no intercept")
    kernel = MATERN + rk.Polynomial(1)
    hyperparameters = Hyperparameters(kernel, problem, 1 if data == "tied" else 5, [], {}, has_priors=True)
    hyperparameters.noise_floor = 0
    likelihood = likelihood_class(hyperparameters, rank)
    likelihood.floor_factors *= 1e6  # so that its gradient is visible
    x = 0.5 * rng.normal(size=len(hyperparameters.low) + 5 * (rank + 1) + likelihood.imputed_mask.sum())
    value, gradient = likelihood(x)
    if likelihood_class is _FactorLikelihood:
        model, noise_variances = likelihood.decode_model(x)
        noise = np.sqrt(noise_variances / (1 if weights is None else weights))
        penalty = hyperparameters.prior.compute_penalty(x[: len(hyperparameters.low)])
        assert_allclose(penalty - value, compute_dense_likelihood(model.build_kernel(), noise, X, Y, problem.intercept))
    for direction in rng.normal(size=(2, len(x))):
        up, down = (likelihood(x + step * direction).value for step in (1e-5, -1e-5))
        assert_allclose(gradient @ direction, (up - down) / 2e-5, rtol=1e-6)


def test_learn_rank_imputes_missing_values_after_load(tmp_path):
    X, Y, expected = sample_factor_data()
    missing_mask = np.isnan(Y)
    f = rk.RKHS(rk.Matern(2.5) * np.eye(16)).learn(X, Y, rank=2)
    independent = rk.RKHS(rk.Matern(2.5)).learn(X, Y)
    assert compute_rmse(f(X)[missing_mask], expected[missing_mask]) < 0.25 * compute_rmse(
        independent(X)[missing_mask], expected[missing_mask]
    )
    assert (f.report.solver, f.report.approximate) == ("factor model", True)
    assert np.linalg.matrix_rank(f.kernel.parameters["term0__matrix"]) == 2
    assert_allclose(f.log_likelihood, compute_dense_likelihood(f.kernel, f.noise, X, Y, True))
    assert np.mean(abs(f(X) - expected) < 1.96 * f.std(X)) > 0.85
    f.save(tmp_path / "model.rks")
    assert_allclose(rk.load(tmp_path / "model.rks").std(X + 0.01), f.std(X + 0.01), rtol=1e-8)


def test_learn_full_rank_reaches_maximum_of_full_matrix():
    X, Y, _ = sample_factor_data(40, 3)
    space = rk.RKHS(rk.Matern(2.5) * np.eye(3))
    assert_allclose(space.learn(X, Y, rank=3, tol=1e-5).log_likelihood, space.learn(X, Y).log_likelihood, atol=0.05)


@pytest.mark.parametrize(
    "option", ["units", "weights", "noise", "tied_noise", "bounds", "robust", "copies", "complete"]
)
def test_learn_rank_combines_with_option(option):
    X, Y, expected = sample_factor_data(30, 8, 0 if option == "complete" else 0.2)
    units = np.logspace(100, 120, 8) if option == "units" else 1
    options = {
        "weights": {"weights": np.random.default_rng(0).uniform(1, 2, Y.shape)},
        "noise": {"noise": 0.1},
        "tied_noise": {"tied_noise": True},
        "bounds": {"bounds": {"noise": (0.09, 0.11), "length_scale": (0.1, 0.12)}},
        "robust": {"robust": True},
    }.get(option, {})
    if option == "robust":
        Y[range(8), range(8)] += 30
    rows = np.tile(np.arange(30), 2 if option == "copies" else 1)
    f = rk.RKHS(rk.Matern(2.5)).learn(X[rows], Y[rows] * units, rank=2, **options)
    assert compute_rmse(f(X) / units, expected) < 0.12
    if option == "bounds":
        assert 0.1 <= f.kernel.parameters["term0__length_scale"] <= 0.12
        assert (abs(f.noise - 0.1) <= 0.01 + 1e-12).all()


def test_learn_rank_fits_noise_free_and_constant_outputs():
    X, Y, expected = sample_factor_data(30, 8)
    expected[:, 0] = 3
    f = rk.RKHS(rk.Matern(2.5) * np.eye(8)).learn(X, expected + 0 * Y, rank=2)
    assert compute_rmse(f(X), expected) < 1e-3


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (MATERN, {"rank": 5}, "rank is 5, but must be a whole number from 0 to 4"),
        (MATERN, {"rank": 1, "neighbors": 5}, "rank and neighbors cannot be combined"),
        (MATERN, {"rank": 1, "gradients": np.zeros((10, 4, 2))}, "rank and gradients cannot be combined"),
        (MATERN * np.eye(4), {"rank": 1, "fixed": "matrix"}, "must not contain 'matrix' when rank is given"),
        (MATERN * np.eye(4), {"rank": 1, "restarts": 1, "bounds": {"width": (1, 2)}}, "bounds contains 'width'"),
        (
            MATERN * np.eye(4) + rk.Gaussian() * np.ones((4, 4)),
            {"rank": 1},
            "rank requires a scalar kernel times one matrix",
        ),
        (MATERN * rk.Fourier([[1.0, 2.0]], [np.eye(4)]), {"rank": 1}, "requires a real kernel and real targets"),
    ],
)
def test_learn_rank_refuses_invalid_options(kernel, options, message):
    X, Y, _ = sample_factor_data(10, 4)
    with pytest.raises(ValueError, match=message):
        rk.RKHS(kernel).learn(X, Y, **options)


@pytest.mark.parametrize(("output_count", "options"), [(120, {}), (2000, {"tied_noise": True})])
def test_learn_scalar_kernel_needs_no_array_of_output_pairs_per_row(output_count, options):
    X, Y, _ = sample_factor_data(60, output_count, 0)
    tracemalloc.start()
    try:
        rk.RKHS(rk.Matern(2.5)).learn(X, Y, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * output_count**2 * (1 if options else 60) * 0.8
