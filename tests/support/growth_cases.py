"""Data for the tests of how cost grows, a measure of peak memory, and Gaussian processes in dense NumPy."""

import tracemalloc

import numpy as np

import rkspaces as rk

MATERN = rk.Matern(2.5, 0.5)


def generate_data(row_count, dimension, output_count, missing_fraction=0.0, point_count=None):
    """Return X and Y. With `point_count`, the rows repeat that many distinct points."""
    rng = np.random.default_rng(0)
    X = rng.random((point_count or row_count, dimension))
    if point_count:
        X = X[rng.integers(point_count, size=row_count)]
    Y = np.sin(3 * X @ rng.normal(size=(dimension, output_count))) + 0.1 * rng.normal(size=(row_count, output_count))
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    return X, Y


def measure_peak_bytes(call):
    """Return the result of `call()` and the peak memory that it allocated."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compute_full_gram(kernel, X, Z, output_count):
    """Return K(X, Z) with a row for each output at each point."""
    gram = kernel.compute_gram(X, Z)
    return np.kron(gram, np.eye(output_count)) if kernel.is_scalar else gram


def compute_dense_prediction(kernel, X, Y, noise_variances, Z, intercept):
    """Return the posterior mean and variance at `Z` from one saddle-point system on the observed entries of `Y`."""
    output_count = Y.shape[1]
    mask = ~np.isnan(Y).ravel()
    indicators = np.eye(output_count)[:, : output_count * intercept]
    basis = np.tile(indicators, (len(X), 1))[mask]
    gram = compute_full_gram(kernel, X, X, output_count) + np.diag(np.broadcast_to(noise_variances, Y.shape).ravel())
    matrix = np.block([[gram[np.ix_(mask, mask)], basis], [basis.T, np.zeros((basis.shape[1],) * 2)]])
    border = np.vstack([compute_full_gram(kernel, X, Z, output_count)[mask], np.tile(indicators, (len(Z), 1)).T])
    weights = np.linalg.solve(matrix, border).conj()
    mean = Y.ravel()[mask] @ weights[: len(basis)]
    variance = compute_full_gram(kernel, Z, Z, output_count).diagonal() - (weights * border).sum(axis=0)
    return mean.reshape(len(Z), -1), variance.real.reshape(len(Z), -1)
