"""Kernels of every family and combination, with the input dimensions in which they are tested."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import rkspaces as rk

A = np.array([[2.0, 0.5], [0.5, 1.0]])
H = np.array([[2, 0.5j], [-0.5j, 1]])
SCALES = [0.7, 1.3]
ASYMMETRIC_KERNEL = rk.Custom(lambda X, Z: np.exp(X @ Z.T) + X[:, :1])

ANY_DIMENSION = [
    rk.Gaussian(0.7),
    rk.Exponential(0.7),
    *(rk.Matern(nu, 0.7) for nu in (0.3, 1, 1.5, 2, 2.5, 3.2, 7.5, 40)),
    *(rk.Wendland(1.7, smoothness) for smoothness in range(4)),
    *(rk.PoissonRadial(dim, 0.3) for dim in (2, 3, 6)),
    rk.Constant(),
    rk.Polynomial(1),
    rk.Polynomial(3, 0.5),
    rk.Polynomial(2, 0),
    rk.Polynomial(5).truncated(2),
    rk.Trend(2, 0.3, 2.0),
    rk.Cusp(0.3, 2.5, 2.0),
    rk.Cosine(3.0),
    rk.Sinc(4.0),
    rk.Periodic(0.6, 0.9),
    rk.Features(lambda X: np.c_[X, X**2]),
    rk.Features(lambda X: np.exp(1j * X[:, :1, None] * np.arange(6).reshape(2, 3)), [1, 2, 3]),
    ASYMMETRIC_KERNEL,
    rk.Custom(lambda X, Z: np.kron(np.exp(-cdist(X, Z)), H)),
    2.5 * rk.Gaussian() + rk.Constant() * rk.Matern(1.5),
    rk.Matern(2.5) * rk.Cosine(2.0) * rk.Polynomial(2),
    rk.Cosine(1.0) * rk.Polynomial(1) * A,
    rk.Gaussian() * A + H * rk.Matern(1.5) + rk.Constant(),
    1j * rk.Gaussian(),
    rk.CurlFree(rk.Matern(2.5)),
    rk.CurlFree(rk.Gaussian() + 2 * rk.Polynomial(3)) + rk.Constant(),
    rk.Gaussian(2) * rk.CurlFree(rk.Sinc(2.0)),
    rk.WithGradient(rk.Matern(1.5)),
    rk.WithGradient(rk.Periodic(0.8) * A + rk.Wendland(2, 2)),
    rk.WithGradient(rk.CurlFree(rk.Gaussian())),
    rk.Transformed(rk.Gaussian() + rk.Polynomial(2), [1, (2, 0.5)]),
    rk.Transformed(rk.Matern(1.5), [np.sin, np.cos, 1]),
]
ONE_INPUT = [
    *(rk.BrownianBridge(t) for t in (1, 0.3, -1)),
    rk.Step(),
    rk.Wendland(1.0),
    rk.PoissonRadial(1, 0.3),
    rk.Monomials([0, 1, 3], [A, np.eye(2), H]),
    rk.Fourier([2, -2, 0], [H, H.conj(), A]),
    rk.Matern(1.5) * rk.Fourier([2, -2], [H, H.conj()]),
    rk.Exponential() * rk.Exponential(2) * rk.Cosine(1) * rk.Fourier([1], [1]),
]
TWO_INPUTS = [
    rk.Gaussian(SCALES),
    rk.Matern(1.8, SCALES),
    rk.Periodic(SCALES, SCALES),
    rk.Sinc(SCALES),
    rk.Cosine([1, -2]),
    rk.Monomials([[0, 1], [2, 1]], [1, 2]),
    rk.WithGradient(rk.Fourier([[1, 2], [0, -1]], [H, A])),
    rk.DivergenceFree(rk.Matern(2.5, SCALES)),
    rk.DivergenceFree(rk.Polynomial(3)),
    rk.Transformed(rk.Gaussian(), [np.ones((3, 2)), (np.arange(6).reshape(3, 2) / 9, [1, 0, 0])]),
]
CASES = [(k, 1) for k in ANY_DIMENSION + ONE_INPUT] + [(k, 2) for k in ANY_DIMENSION + TWO_INPUTS]
parametrize_kernels = pytest.mark.parametrize(("kernel", "d"), CASES, ids=repr)


def draw_points(n, d, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, (n, d))
