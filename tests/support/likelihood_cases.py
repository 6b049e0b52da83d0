"""Kernels, sampled data and a dense reference for the tests of the marginal likelihood."""

import numpy as np

import rkspaces as rk

A = np.array([[2.0, 0.9], [0.9, 1.0]])
H = np.array([[2, 0.5 + 0.9j], [0.5 - 0.9j, 1]])
MATERN = rk.Matern(2.5, [0.3, 0.6])
SERIES_KERNEL = rk.Matern(1.5, 0.3)
CASES = {  # kernel, inputs, outputs
    "one output": (MATERN, 2, 1),
    "scalar": (MATERN + 0.5 * rk.Polynomial(1), 2, 3),
    "many outputs": (MATERN, 2, 9),
    "separable": (MATERN * A, 2, 2),
    "large matrix": (MATERN * (np.eye(9) + 1), 2, 9),
    "hermitian": (MATERN * H, 2, 2),
    "complex atom": (MATERN * rk.Fourier([[3.0, 1.0]], [np.eye(9) + 1]), 2, 9),
    "sum": (MATERN * A + rk.Exponential(2.0), 2, 2),
    "paired waves": (MATERN * rk.Fourier([[3.0, 1], [-3, -1], [0, 0]], [H, H.conj(), A]), 2, 2),
    "periodic": (rk.Periodic(0.4) * rk.Gaussian(2.0) * A, 1, 2),
    "curl free": (rk.CurlFree(MATERN), 2, 2),
    "series": (SERIES_KERNEL * A + SERIES_KERNEL * rk.Cosine(9.0) + rk.BrownianBridge(), 1, 2),
    "scalar series": (SERIES_KERNEL + rk.Exponential(2.0), 1, 3),
    "series of waves": (SERIES_KERNEL * rk.Fourier([9.0, -9.0], [H, H.conj()]), 1, 2),
    "complex series": (SERIES_KERNEL * A + rk.Fourier([9.0], [H]), 1, 2),
}


def compute_covariance(kernel, X, output_count):
    return np.kron(kernel(X), np.eye(output_count)) if kernel.is_scalar else kernel(X)


def sample_process(kernel, n, d, output_count, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, d))
    size = n * output_count
    white = rng.normal(size=size) if kernel.is_real else rng.normal(size=(size, 2)) @ [1, 1j] / np.sqrt(2)
    noise_covariance = np.diag(np.broadcast_to(noise, (n, output_count)).reshape(-1) ** 2)
    return X, (np.linalg.cholesky(compute_covariance(kernel, X, output_count) + noise_covariance) @ white).reshape(
        n, output_count
    )


def compute_dense_likelihood(kernel, noise, X, Y, intercept):
    """Return the log likelihood by dense linear algebra, maximized over the intercepts if there are any."""
    observed_mask = ~np.isnan(Y).reshape(-1)
    exponent = 0.5 if kernel.is_real and np.isrealobj(Y) else 1
    C = compute_covariance(kernel, X, Y.shape[1]) + np.diag(np.broadcast_to(noise, Y.shape).reshape(-1) ** 2)
    root = np.linalg.cholesky(C[np.ix_(observed_mask, observed_mask)])
    ones = np.tile(np.eye(Y.shape[1]), (len(X), 1))[observed_mask]
    y = np.linalg.solve(root, Y.reshape(-1)[observed_mask])
    if intercept:
        ones = np.linalg.solve(root, ones)
        y = y - ones @ np.linalg.lstsq(ones, y, rcond=None)[0]
    return -exponent * (np.vdot(y, y).real + 2 * np.log(root.diagonal().real).sum() + len(y) * np.log(np.pi / exponent))


def compute_rmse(actual, expected):
    return np.sqrt(np.mean(abs(actual - expected) ** 2))
