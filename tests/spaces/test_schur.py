"""`SchurInverse` against dense NumPy."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rkspaces as rk
from rkspaces._core.factor import schur

A = np.array([[2.0, 0.6], [0.6, 1.0]])
H = np.array([[2, 0.5 + 0.7j], [0.5 - 0.7j, 1]])
k = rk.Matern(1.5, 0.15)
KERNELS = {
    "scalar": k,
    "negative": -2.0 * k,
    "separable": k * A,
    "unsymmetric matrix": k * np.array([[1.0, 2], [3, -1]]),
    "hermitian": k * H,
    "sum": k * A + rk.Exponential(0.5),
    "complex sum": k * H + rk.Exponential(0.5) * A,
    "complex scalar": k * rk.Fourier([[1.0, 2.0]], [1.0]),
    "real waves": k * rk.Fourier([[1.0, 2.0], [-1.0, -2.0]], [H, H.conj()]),
    "curl free": rk.CurlFree(rk.Matern(2.5, 0.1)),
    "gradients": rk.WithGradient(rk.Matern(2.5, 0.1) * A),
    "indefinite": k - 0.4 * rk.Gaussian(1.0),
    "indefinite blocks": k * np.diag([1.0, -1]) + rk.Exponential(0.3) * A / 10,
    "custom": rk.Custom(lambda X, Z: k(X, Z) * (2 + X[:, :1] - Z[:, 1])),
    "complex custom": rk.Custom(lambda X, Z: k(X, Z) * (1 + 1j * X[:, :1] - 0.3 * Z[:, 1])),
}


def check_inverse(inverse, points, rng, shift=0.0):
    gram = inverse.kernel(points)
    gram = gram + shift * np.eye(len(gram))
    assert_array_equal(inverse.points, points)
    assert_allclose(inverse.inverse() @ gram, np.eye(len(gram)), atol=1e-9)
    assert inverse.inverse().dtype == gram.dtype
    assert_allclose(inverse.slogdet(), tuple(np.linalg.slogdet(gram)), atol=1e-8)
    for shape in (len(gram),), (len(gram), 5), (len(points), len(gram) // len(points), 2):
        for Y in rng.normal(size=shape), rng.normal(size=shape) + 1j * rng.normal(size=shape):
            solved = inverse.solve(Y)
            assert (solved.shape, solved.dtype) == (shape, np.result_type(gram, Y))
            assert_allclose(gram @ solved.reshape(len(gram), -1), Y.reshape(len(gram), -1), atol=1e-9)


@pytest.mark.parametrize("shift", [0.0, 0.1])
@pytest.mark.parametrize("name", KERNELS)
def test_append_and_remove_match_dense_inverse(name, shift):
    rng = np.random.default_rng(0)
    inverse = rk.SchurInverse(KERNELS[name], shift=shift)
    points = np.empty((0, 2))
    for added, removed in (1, []), (30, 0), (1, -1), (2, [7, 3, 20]), (5, 11), (1, np.arange(20)), (3, 2):
        new = rng.uniform(size=(added, 2))
        inverse.append(new)
        check_inverse(inverse, points := np.vstack([points, new]), rng, shift)
        inverse.remove(removed)
        check_inverse(inverse, points := np.delete(points, removed, axis=0), rng, shift)
    inverse.remove(np.ones(len(inverse), bool))
    assert (inverse.inverse().shape, inverse.slogdet()) == ((0, 0), (1, 0))
    inverse.append(points)
    check_inverse(inverse, points, rng, shift)


@pytest.mark.parametrize("name", ["scalar", "indefinite"])
def test_updates_past_capacity_keep_residual_small(name):
    rng = np.random.default_rng(1)
    inverse = rk.SchurInverse(KERNELS[name])
    for step in range(1500):
        inverse.append(rng.uniform(0, 2, (1, 2)))
        if step >= 120:
            inverse.remove(rng.integers(len(inverse)))
    gram = inverse.kernel(inverse.points)
    Y = rng.normal(size=(120, 8))
    residual, fresh = (np.linalg.norm(gram @ C - Y) for C in (inverse.solve(Y), np.linalg.solve(gram, Y)))
    assert residual < 10 * fresh


@pytest.mark.parametrize("name", KERNELS)
def test_append_refuses_duplicate_point_atomically(name):
    rng = np.random.default_rng(2)
    inverse = rk.SchurInverse(KERNELS[name])
    inverse.append(points := rng.uniform(size=(12, 2)))
    before = inverse.inverse()
    new = rng.uniform(size=(2, 2))
    with pytest.raises(rk.IllConditionedError, match=r"point 12 \(row 0 of X.*repeats point 4"):
        inverse.append(points[4:5])
    with pytest.raises(rk.IllConditionedError, match=r"row 1 of X.*repeats point 7"):
        inverse.append([new[0], points[7], new[1]])
    with pytest.raises(rk.IllConditionedError, match=r"row 2 of X.*repeats row 0 of X"):
        inverse.append(new[[0, 1, 0]])
    assert_array_equal(inverse.inverse(), before)
    inverse.append(new)
    check_inverse(inverse, np.vstack([points, new]), rng)


@pytest.mark.parametrize("kernel", [rk.Polynomial(3), rk.Custom(lambda X, Z: (1 + X @ Z.T) ** 3)])
@pytest.mark.parametrize("seed", range(10))
def test_append_refuses_point_beyond_rank(kernel, seed):
    rng = np.random.default_rng(seed)
    inverse = rk.SchurInverse(kernel)
    inverse.append(np.array([0, 0.1, 0.2, 0.3]) + rng.uniform(0, 0.03, 4))
    with pytest.raises(rk.IllConditionedError, match="dependent on the earlier"):
        inverse.append(rng.uniform(1, 2))


def test_append_accepts_pair_with_zero_diagonal():
    inverse = rk.SchurInverse(rk.Custom(lambda X, Z: abs(X - Z.T)))
    with pytest.raises(rk.IllConditionedError, match="point 0"):
        inverse.append([0.0])
    inverse.append([0.0, 2.0])
    with pytest.raises(rk.IllConditionedError, match="without point 1"):
        inverse.remove(1)
    assert_allclose(inverse.inverse(), [[0, 0.5], [0.5, 0]], atol=1e-15)


def test_append_applies_tol_in_any_units():
    inverse = rk.SchurInverse(rk.Gaussian() * (A * np.outer([1e5, 1e-9], [1e5, 1e-9])), tol=1e-3)
    inverse.append([1.7e9, 1.7e9 + 0.1])
    with pytest.raises(rk.IllConditionedError, match="nearest: point 1"):
        inverse.append(1.7e9 + 0.11)
    with pytest.raises(rk.IllConditionedError, match="matrix is singular"):
        rk.SchurInverse(k * np.ones((2, 2))).append([0.0])


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda inverse: pickle.loads(pickle.dumps(inverse))])
@pytest.mark.parametrize("name", ["separable", "indefinite"])
def test_copies_are_independent(clone, name):
    rng = np.random.default_rng(3)
    inverse = rk.SchurInverse(KERNELS[name])
    inverse.append(points := rng.uniform(size=(9, 2)))
    other = clone(inverse)
    other.remove(0)
    check_inverse(inverse, points, rng)
    check_inverse(other, points[1:], rng)


@pytest.mark.parametrize(("name", "routine"), [("scalar", "shrink_cholesky"), ("indefinite", "shrink_qr")])
def test_interrupted_remove_keeps_inverse(name, routine, monkeypatch):
    rng = np.random.default_rng(5)
    inverse = rk.SchurInverse(KERNELS[name])
    shrink = getattr(schur, routine)

    def shrink_and_interrupt(*arguments):
        shrink(*arguments)
        raise KeyboardInterrupt

    inverse.append(points := rng.uniform(size=(20, 2)))
    monkeypatch.setattr(schur, routine, shrink_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        inverse.remove([2, 5])
    check_inverse(inverse, points, rng)


def test_schur_inverse_refuses_invalid_input():
    inverse = rk.SchurInverse(k * A)
    inverse.append(np.eye(3))
    for call, error, text in [
        (lambda: inverse.append([[1.0, 2.0]]), ValueError, "3 columns"),
        (lambda: inverse.append([[1.0, 2.0, np.nan]]), ValueError, "finite"),
        (lambda: inverse.remove([0, 3]), IndexError, "3 points"),
        (lambda: inverse.remove(0.5), ValueError, "an integer"),
        (lambda: inverse.solve(np.ones(3)), ValueError, "6 rows"),
        (lambda: inverse.solve(np.ones((3, 4))), ValueError, "2 x 2"),
        (lambda: rk.SchurInverse(k).solve([1.0]), ValueError, "no points"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert len(inverse) == 3
    with rk.limits(memory=1 << 21), pytest.raises(MemoryError, match="bytes"):
        inverse.append(np.random.default_rng(0).uniform(size=(2000, 3)))


@pytest.mark.parametrize("size", [0, 5, 10, 11, 12])
def test_complete_cholesky_matches_numpy(size):
    gram = KERNELS["complex sum"](np.random.default_rng(4).uniform(size=(6, 2)))
    root = np.linalg.cholesky(gram)
    partial = gram.copy()
    partial[:size] = root[:size]
    assert schur.complete_cholesky(partial, size) == -1
    assert_allclose(np.tril(partial), root, atol=1e-13)


@pytest.mark.parametrize("name", ["scalar", "indefinite"])
def test_concurrent_calls_keep_inverse_consistent(name):
    rng = np.random.default_rng(6)
    inverse = rk.SchurInverse(KERNELS[name], shift=0.1)

    def replace_points(points):
        inverse.append(points)
        inverse.remove(0)
        clone = copy.copy(inverse)
        rhs = np.ones(len(clone))
        gram = clone.kernel(clone.points) + 0.1 * np.eye(len(clone))
        assert_allclose(gram @ clone.solve(rhs), rhs, atol=1e-8)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replace_points, rng.uniform(size=(120, 2, 2))))
    assert len(inverse) == 120
    check_inverse(inverse, inverse.points, rng, 0.1)
