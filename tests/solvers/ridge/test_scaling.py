"""Fits and posteriors of outputs whose magnitudes differ, or are near the limits of double precision."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(80, 1))
Y = np.sin(5 * X + [0, 1, 2]) + 0.1 * RNG.normal(size=(80, 3))
Y[::5, 1] = np.nan
Z = np.linspace(-0.2, 1.2, 7)
KERNEL = rk.Matern(2.5, 0.3)
BLOCK_MATRIX = np.array([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 3]])

exact_and_restricted = pytest.mark.parametrize("centers", [None, X[:15]], ids=["exact", "restricted"])


@exact_and_restricted
@pytest.mark.parametrize("kernel", [KERNEL, KERNEL * np.eye(3), rk.Gaussian(0.3)], ids=repr)
@pytest.mark.parametrize("scales", [[1, 1000, 1e-4], [1e-170, 1, 1e170]], ids=str)
def test_std_of_independent_outputs_matches_separate_fits(centers, kernel, scales):
    f = rk.RKHS(kernel).fit(X, Y * scales, 1e-4, intercept=True, centers=centers)
    scalar_space = rk.RKHS(kernel if kernel.is_scalar else KERNEL)
    for output, y in enumerate(Y.T):
        expected = scalar_space.fit(X, y, 1e-4 * 80 / np.isfinite(y).sum(), intercept=True, centers=centers)
        for actual in f, pickle.loads(pickle.dumps(f)):
            assert_allclose(actual(Z)[:, output] / scales[output], expected(Z), atol=1e-8)
            assert_allclose(actual.std(Z)[:, output] / scales[output], expected.std(Z), rtol=1e-6)


@exact_and_restricted
def test_covariance_has_one_amplitude_for_each_block_of_coupled_outputs(centers):
    f = rk.RKHS(KERNEL * BLOCK_MATRIX).fit(X, Y * [1, 1, 1000], 1e-4, centers=centers)
    first = rk.RKHS(KERNEL * BLOCK_MATRIX[:2, :2]).fit(X, Y[:, :2], 1e-4, centers=centers)
    second = rk.RKHS(3 * KERNEL).fit(X, 1000 * Y[:, 2], 1e-4, centers=centers)
    covariance = f.cov(Z).reshape(7, 3, 7, 3)
    assert_allclose(covariance[:, :2, :, :2].reshape(14, 14), first.cov(Z), atol=1e-9)
    assert_allclose(covariance[:, 2, :, 2], second.cov(Z), atol=1e-3)


@exact_and_restricted
def test_std_refuses_output_without_degrees_of_freedom(centers):
    targets = np.column_stack([Y[:, 0], np.r_[1.0, np.full(79, np.nan)]])
    with pytest.raises(ValueError, match="amplitude.*fit with noise="):
        rk.RKHS(KERNEL).fit(X, targets, 1e-4, intercept=True, centers=centers).std(Z)


@exact_and_restricted
@pytest.mark.parametrize("kernel", [KERNEL, rk.Gaussian(0.3) * (np.eye(3) + 1)], ids=["scalar", "coupled"])
@pytest.mark.parametrize("scale", [1e-290, 1e-170, 1e-70, 1e170, 1e290])
@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"reg": 1e-4}], ids=str)
def test_fit_is_equivariant_to_extreme_target_scale(centers, kernel, scale, options):
    expected, actual = (
        rk.RKHS(kernel).fit(X, targets, intercept=True, centers=centers, **options) for targets in (Y, scale * Y)
    )
    assert actual.reg == pytest.approx(expected.reg)
    assert_allclose(actual(Z) / scale, expected(Z), atol=1e-8)
    assert_allclose(actual.std(Z) / scale, expected.std(Z), rtol=1e-6)
    assert_allclose(actual.norm() / scale, expected.norm(), rtol=1e-6)
    assert_allclose(actual.report.objective, expected.report.objective * scale * scale, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_derived_fits_are_equivariant_to_extreme_target_scale(scale):
    def compute_results(factor):
        space = rk.RKHS(KERNEL)
        f = space.fit(X, factor * Y, 1e-4)
        chain = [rk.Constant(), KERNEL + rk.Constant()]
        fits = [
            f.update([0.5], [[factor, 0, 0]]),
            f.refine(chain[1], rk.Reals(1)),
            space.path(X, factor * Y)[10],
            space.interpolate(X[:10], factor * Y[:10]),
            rk.select_refinement(chain, X, factor * Y),
        ]
        return np.vstack([f.loo_residuals(), *(g(Z) for g in fits), *(g.std(Z) for g in fits)]) / factor

    assert_allclose(compute_results(scale), compute_results(1.0), rtol=1e-6, atol=1e-7)


def test_shared_amplitude_is_mean_of_output_amplitudes():
    f = rk.RKHS(KERNEL).fit(X, Y[:, ::2] * [1, 10], 1e-4)
    expected = np.sqrt(np.mean(f.std(Z) ** 2, axis=1))
    assert_allclose(replace(f, shares_amplitude=True).std(Z).T, [expected, expected])


@exact_and_restricted
@pytest.mark.parametrize("weight", [1e-170, 1e170])
def test_fit_ignores_common_factor_of_weights(centers, weight):
    f = rk.RKHS(KERNEL).fit(X, Y, 1e-4, weights=np.full(80, weight), centers=centers)
    assert_allclose(f(Z), rk.RKHS(KERNEL).fit(X, Y, 1e-4, centers=centers)(Z))
    assert centers is None or f.report.gap < 1e-12  # the Kalman filter reports no gap


@pytest.mark.parametrize("units", [[1e-120, 1e120], [1e120, 1e-120]])
def test_coupled_outputs_decouple_when_noise_ratio_exceeds_float_range(units):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(size=(300, 2))
    targets = np.sin(5 * inputs)
    noise = 0.1 + inputs[:, :1] * [1, 1]
    matrix = np.array([[1, 0.5], [0.5, 1]])
    expected = rk.RKHS(rk.Matern(2.5) * matrix).fit(inputs, targets, noise=noise)
    f = rk.RKHS(rk.Matern(2.5) * (matrix * np.outer(units, units))).fit(inputs, targets * units, noise=noise * units)
    assert f.report.solver == expected.report.solver
    assert_allclose(f(inputs) / units, expected(inputs), atol=1e-10)
    assert_allclose(f.std(inputs) / units, expected.std(inputs), atol=1e-10)
