"""The algebra, the normal form and the state of a kernel."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as sk
from support.kernel_cases import SCALES, A, H, draw_points, parametrize_kernels

import rkspaces as rk


def test_normal_form_merges_equal_atoms_and_parameters_keep_written_form():
    kernel = rk.Exponential(2) * A + rk.Matern(0.5, 2) + 0 * rk.Gaussian()
    assert kernel == rk.Matern(0.5, 2.0) * (A + np.eye(2))
    assert len(kernel.terms) == 1
    changed = kernel.with_parameters(term1__length_scale=3, term2__amplitude=2)
    assert changed == rk.Exponential(2) * A + rk.Exponential(3) + 2 * rk.Gaussian()
    assert rk.Gaussian() * rk.Cosine(1) == rk.Cosine(-1) * rk.Matern(np.inf)
    assert rk.CurlFree(rk.Gaussian() + rk.Sinc(1)) == rk.CurlFree(rk.Sinc(1)) + rk.CurlFree(rk.Gaussian())
    scalar, matrix = ((rk.Gaussian() + 3 * rk.Constant()) * A).split_separable()
    assert_allclose(np.kron(scalar([0, 1]), matrix), np.kron(sk.RBF()([[0], [1]]) + 3, A))
    assert (rk.Gaussian() * A + rk.Constant()).split_separable() is None


def test_dtype_is_real_for_conjugate_pairs():
    assert rk.Fourier([2, -2], [H, H.conj()])([0, 1]).dtype == float
    assert rk.Fourier([2, -2], [H, H])([0, 1]).dtype == complex


def test_kernel_is_immutable_and_copies_its_arrays():
    scales = np.array(SCALES)
    matrix = A.copy()
    kernel = rk.CurlFree(rk.Gaussian(scales)) + rk.Matern(1.2, scales) * matrix
    before = kernel(draw_points(5, 2))
    scales[0] = matrix[0, 0] = 9
    for duplicate in kernel, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel)):
        assert_array_equal(duplicate(draw_points(5, 2)), before)
        assert not duplicate.parameters["term1__matrix"].flags.writeable
    with pytest.raises(AttributeError):
        rk.Gaussian().length_scale = 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.Gaussian(0), "length_scale is 0.0, but must be positive"),
        (lambda: rk.Gaussian([1, np.nan]), "length_scale has nan"),
        (lambda: rk.Matern(-1), r"nu is -1.0, but must be a number in \(0"),
        (lambda: rk.Gaussian([1, 2])(draw_points(3, 3)), "2 entries, but X has 3 inputs"),
        (lambda: rk.BrownianBridge()([0.5, 1.5]), r"1.5 in row 1.*\[0, 1\]"),
        (lambda: rk.PoissonRadial(2)(draw_points(3, 3)), "at most 2"),
        (lambda: rk.Gaussian() * np.ones((2, 3)), "square"),
        (lambda: rk.Gaussian() * A + rk.Constant() * np.eye(3), "order 2 and 3"),
        (lambda: rk.Gaussian() * A * A, "matrix-valued already"),
        (lambda: (rk.CurlFree(rk.Gaussian()) + rk.Constant() * A)(draw_points(3, 3)), "same number of outputs"),
        (lambda: rk.CurlFree(rk.Matern(1.0)), "too rough"),
        (lambda: rk.WithGradient(rk.Gaussian() + rk.Wendland()), "too rough"),
        (lambda: rk.Custom(lambda X, Z: np.ones((1, 1)))([1, 2]), "must give"),
        (lambda: rk.Custom(lambda X, Z: np.nan * X @ Z.T)([1, 2]), "finite"),
        (lambda: rk.Gaussian().with_parameters(scale=1), "no parameter 'scale'"),
        (lambda: (rk.Gaussian() * np.diag([1e18, -1e-9])).check_definite(1), "semi-definite"),
        (lambda: rk.Gaussian()([1, 2], out=np.empty((2, 3))), "out must be"),
    ],
)
def test_invalid_setting_raises_error_that_names_it(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_get_length_scales_returns_names_values_and_measured_points():
    kernel = rk.Transformed(rk.Gaussian(3) * rk.Matern(1.5, 4), [1, 2]) + rk.CurlFree(rk.Gaussian(5)) + rk.Constant()
    scales = kernel.get_length_scales()
    assert {name: scale.value for name, scale in scales.items()} == {
        "term0__factor0__length_scale": 3,
        "term0__factor1__length_scale": 4,
        "term1__length_scale": 5,
    }
    assert scales.keys() <= kernel.parameters.keys()
    X = np.array([[7.0]])
    assert_array_equal(scales["term0__factor1__length_scale"].transform_points(X), [[7], [14]])
    assert_array_equal(scales["term1__length_scale"].transform_points(X), X)


@parametrize_kernels
def test_compute_rank_equals_feature_count(kernel, d):
    X = draw_points(3, d)
    features = kernel.features(X)
    assert kernel.compute_rank(X) == (None if features is None else len(features.weights))


@pytest.mark.parametrize(("d", "expected_rank"), [(10, 66**2), (20, None)])
def test_compute_rank_of_product_allocates_no_weights(d, expected_rank):
    kernel = rk.Polynomial(2) * rk.Polynomial(2)
    tracemalloc.start()
    rank = kernel.compute_rank(np.ones((1, d)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rank == expected_rank
    assert peak_bytes < 1e6


def test_product_above_feature_limit_has_no_features():
    assert (rk.Polynomial(2) * rk.Polynomial(2)).features(np.ones((1, 20))) is None


def test_addition_reuses_existing_terms():
    first = rk.Gaussian() * A
    second = rk.Constant() * H
    total = first + second
    assert total.summands[0] is first.summands[0]
    assert total.summands[1] is second.summands[0]
    with pytest.raises(ValueError, match="order 2 and 3"):
        total + rk.Exponential() * np.eye(3)


def test_product_of_sums_above_term_limit_raises():
    total = sum(rk.Gaussian(length_scale) for length_scale in range(1, 102))
    with pytest.raises(ValueError, match="has 10,201 terms, but the maximum is 10,000"):
        total * total
