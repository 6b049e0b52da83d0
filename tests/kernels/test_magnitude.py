"""Fits on selected or given centers do not depend on the amplitude of the kernel, even where its square overflows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 3, (36, 2))
Y = np.sin(X) + 0.05 * RNG.normal(size=X.shape)
Z = RNG.uniform(0, 3, (5, 2))
KERNELS = {
    "scalar": rk.Matern(2.5),
    "coupled sum": rk.Matern(2.5) * np.array([[2, 0.5], [0.5, 0.3]]) + rk.Gaussian(0.4),
    "curl-free": rk.CurlFree(rk.Gaussian()),
}

pytestmark = [
    pytest.mark.parametrize("amplitude", [2.0**-660, 2.0**660]),
    pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS),
]


def test_choose_centers_ignores_amplitude(kernel, amplitude):
    assert_array_equal(rk.choose_centers(kernel * amplitude, X, 6), rk.choose_centers(kernel, X, 6))


@pytest.mark.parametrize("reg", [1e-3, None])
def test_restricted_fit_ignores_amplitude(kernel, amplitude, reg):
    expected = rk.RKHS(kernel).fit(X, Y, reg, centers=7, intercept=True)
    actual = rk.RKHS(kernel * amplitude).fit(X, Y, reg and reg * amplitude, centers=7, intercept=True)
    assert_allclose(actual.reg / amplitude, expected.reg)
    assert_allclose(actual(Z), expected(Z))
    assert_allclose(actual.std(Z), expected.std(Z))


@pytest.mark.parametrize("reg", [0.0, 1e-3])
@pytest.mark.parametrize("move", [False, True])
def test_compress_ignores_amplitude(kernel, amplitude, reg, move):
    expected = rk.compress(kernel, X, Y, 4, reg=reg, move=move, max_iter=3)
    actual = rk.compress(kernel * amplitude, X, Y, 4, reg=reg * amplitude, move=move, max_iter=3)
    assert actual.kernel == kernel * amplitude
    assert_allclose(actual(Z), expected(Z))
