"""Normal random vectors with a given covariance matrix."""

import math

import numpy as np

from ..records import Array
from .arrays import EPS, compute_equilibration_scale
from .blas import get_routine, multiply_matrices
from .cholesky import compute_pivoted_cholesky, factorize_in_place

VARIANCE_RTOL = 8 * EPS
"""A conditional variance below this fraction of the reference variance of its entry is rounding error."""


def draw_standard_normal(rng: np.random.Generator, shape: tuple[int, ...], is_complex: bool) -> Array:
    """Draw independent values with E|z|² = 1, which are circular if `is_complex`."""
    if not is_complex:
        return rng.standard_normal(shape)
    return combine_real_samples(rng.standard_normal((*shape[:-1], 2 * shape[-1])))


def combine_real_samples(samples: Array) -> Array:
    """Convert 2 k independent real samples on the last axis to k circular complex ones with the same covariance."""
    return np.ascontiguousarray(samples).view(complex) / math.sqrt(2)


def compute_covariance_root(covariance: Array, reference_variances: Array | float = 0.0) -> Array:
    """Return R with R R* = `covariance`, which may be singular. Only its lower triangle is read.

    If `covariance` was computed by a subtraction, `reference_variances` is the diagonal of the minuend, to which its
    rounding errors are proportional.
    """
    variances = np.maximum(covariance.diagonal().real, reference_variances)
    root = np.tril(covariance)
    if not root.size or factorize_in_place(root, variances):
        return root
    scale = compute_equilibration_scale(variances)
    np.divide(covariance, scale, out=root)
    root /= scale[:, None]
    pivoted = compute_pivoted_cholesky(root, VARIANCE_RTOL)
    del root
    root = pivoted.lower[np.argsort(pivoted.order)]
    root *= scale[:, None]
    return root


def draw_from_root(root: Array, column_count: int, rng: np.random.Generator, is_complex: bool) -> Array:
    """Draw `column_count` columns with the covariance `root` `root`*."""
    return multiply_matrices(root, draw_standard_normal(rng, (root.shape[1], column_count), is_complex))


def solve_recurrence(factors: Array, inputs: Array) -> Array:
    """Return s with s[:, 0] = `inputs`[:, 0] and s[:, i] = `factors`[i - 1] s[:, i - 1] + `inputs`[:, i].

    The real (k, n) array `inputs` is overwritten.
    """
    band = np.zeros((2, inputs.shape[1]), order="F")
    band[1, :-1] = -factors
    return get_routine("tbtrs", band)(band, inputs.T, uplo="L", diag="U", overwrite_b=True)[0].T
