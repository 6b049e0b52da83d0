"""Kernels and data for the tests of center selection."""

import numpy as np

import rkspaces as rk

A = np.array([[2.0, 0.6], [0.6, 1.0]])
H = np.array([[2, 0.5 + 0.7j], [0.5 - 0.7j, 1]])
MATERN = rk.Matern(2.5, 0.4)
DEFINITE_KERNELS = {
    "scalar": MATERN,
    "rough": rk.Exponential(0.5),
    "separable": MATERN * A,
    "singular": MATERN * np.ones((2, 2)),
    "hermitian": MATERN * H,
    "sum": MATERN * A + rk.Gaussian(0.2),
    "complex scalar": MATERN * rk.Fourier([[1.0, 2.0]], [1.0]),
    "curl free": rk.CurlFree(MATERN),
}
KERNELS = DEFINITE_KERNELS | {
    "unsymmetric": MATERN * np.array([[1.0, 2], [3, -1]]),
    "custom": rk.Custom(lambda X, Z: MATERN(X, Z) * (2 + X[:, :1] - Z[:, 1])),
}


def generate_data(n=40, is_weighted=False):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, 2))
    Y = np.column_stack([np.sin(5 * X[:, 0]) * X[:, 1], np.cos(4 * X.sum(axis=1))]) + 0.02 * rng.normal(size=(n, 2))
    if not is_weighted:
        return X, Y, {}
    Y[rng.uniform(size=n) < 0.3, 1] = np.nan
    return X, Y + np.array([3, -1]), {"weights": rng.uniform(0.2, 3, (n, 2)), "intercept": True}
