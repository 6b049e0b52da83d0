"""The binding of kernels that are defined by a function."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from support.kernel_cases import A, H, draw_points

import rkspaces as rk


def compute_complex_gram(X, Z):
    return np.kron(np.exp(-cdist(X, Z)), H)


def compute_complex_features(X):
    return np.exp(1j * X[:, :1, None] * np.arange(6).reshape(2, 3))


@pytest.fixture(params=["custom", "features", "sum", "product"])
def unbound_kernel(request):
    return {
        "custom": rk.Custom(compute_complex_gram),
        "features": rk.Features(compute_complex_features),
        "sum": rk.Custom(compute_complex_gram) + rk.Gaussian(),
        "product": rk.Gaussian() * rk.Features(compute_complex_features),
    }[request.param]


def test_bind_inputs_returns_equal_kernel_with_block_size_and_dtype(unbound_kernel):
    bound = unbound_kernel.bind_inputs(draw_points(4, 2))
    assert bound == unbound_kernel
    for kernel in bound, pickle.loads(pickle.dumps(bound)), bound.with_parameters(**bound.parameters):
        assert not kernel.is_scalar
        assert kernel.dtype == complex
        assert kernel.get_block_size(2) == 2


def test_evaluation_leaves_kernel_unchanged(unbound_kernel):
    X = draw_points(4, 2)
    gram = unbound_kernel(X)
    assert gram.shape == (8, 8)
    assert gram.dtype == complex
    assert unbound_kernel.diagonal(X).shape == (4, 2, 2)
    assert unbound_kernel.is_scalar
    assert unbound_kernel.dtype == float


def test_bind_inputs_returns_same_object_for_real_scalar_function():
    kernel = rk.Custom(lambda X, Z: X @ Z.T) * A + rk.Features(np.sin)
    assert kernel.bind_inputs(draw_points(3, 2)) is kernel


def test_binding_is_separate_for_each_dimension():
    kernel = rk.Custom(rk.CurlFree(rk.Gaussian()))
    assert kernel.diagonal(draw_points(4, 3)).shape == (4, 3, 3)
    assert kernel.diagonal(draw_points(4, 1)).shape == (4,)


def test_transformed_binds_base_at_images():
    kernel = rk.Transformed(rk.Custom(lambda X, Z: 1j * X[:, 2:] * Z[:, 2]), [np.ones((3, 1))])
    assert_array_equal(kernel([2.0], [3.0]), [[6j]])


def test_custom_raises_if_dtype_changes_between_calls():
    kernel = rk.Custom(lambda X, Z: np.emath.sqrt(X @ Z.T))
    with pytest.raises(ValueError, match="must always return one dtype"):
        kernel([1.0, -1.0])


ENTRY_POINTS = {
    "RKHS.fit": lambda kernel, X, Y: rk.RKHS(kernel).fit(X, Y, 1e-3).std(X),
    "RKHS.fit with centers": lambda kernel, X, Y: rk.RKHS(kernel).fit(X, Y, 1e-3, centers=X[:5])(X),
    "RKHS.function": lambda kernel, X, Y: rk.RKHS(kernel).function(X, Y).norm(),
    "RKBS.fit": lambda kernel, X, Y: rk.RKBS(kernel).fit(X, Y, 1e-2, tol=1e-10)(X),
    "RKBS.dual": lambda kernel, X, Y: rk.RKBS(kernel).dual.interpolate(X, Y)(X / 2),
    "RKBS.kappa": lambda kernel, X, Y: rk.RKBS(kernel).kappa(rk.Points(X)).lower,
    "RKBS.lebesgue_function": lambda kernel, X, Y: rk.RKBS(kernel).lebesgue_function(X, X / 2),
    "compress": lambda kernel, X, Y: rk.compress(kernel, X, Y, 4)(X),
}


@pytest.mark.parametrize("compute_result", ENTRY_POINTS.values(), ids=ENTRY_POINTS.keys())
def test_entry_point_binds_complex_matrix_valued_function(compute_result):
    X = draw_points(10, 1)
    Y = np.c_[np.sin(4 * X), X]
    actual = compute_result(rk.Custom(compute_complex_gram), X, Y)
    assert_allclose(actual, compute_result(rk.Exponential() * H, X, Y), atol=1e-5)
