"""Data for the tests of large fits."""

import numpy as np


def generate_samples(n, outputs=2, seed=0):
    """Return `n` points in two inputs, and noisy plane waves at them as outputs."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 2))
    return X, np.sin(X @ rng.normal(size=(2, outputs)) * 3) + 0.1 * rng.normal(size=(n, outputs)) + 1
