"""Bounds on the (p, 1) norm sup_c sum_i ||B_i c|| / ||c||_p of a stack of blocks B_i.

Each function takes m stacks of n blocks, as an array of shape (m, n, T, T). The images B_i c are measured in the
p-norm, or in the conjugate q-norm if `dual` is true. Real blocks act on real c. The bounds coincide for p = 1, for
T = 1, and for p = infinity with real blocks of order at most `MAX_SIGN_VECTOR_SIZE`.
"""

import itertools
import math

import numpy as np

from ..linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ..records import Array

MAX_SIGN_VECTOR_SIZE = 10
"""The largest T for which all 2^(T - 1) sign vectors are enumerated."""

POWER_ITERATIONS = 40

RANDOM_START_COUNT = 8
"""The number of random real start vectors of the power iteration. Pairs of them form the complex start vectors."""

MIN_DIVISOR = 1e-150
"""Replaces a zero divisor. Its square does not underflow."""

MIN_SQUARED_WEIGHT = 1e-30
"""Keeps the weights of the Cauchy-Schwarz bound positive."""


def compute_vector_norms(values: Array, exponent: float, axis: int = -1) -> Array:
    """Return the l_`exponent` norms of `values` along `axis`."""
    rows = np.moveaxis(values, axis, -1)
    norms = compute_row_norms(rows.reshape(-1, rows.shape[-1]), exponent)
    return norms.reshape(rows.shape[:-1])


def _compute_max_image_norm(blocks: Array, vectors: Array, exponent: float) -> Array:
    """Return the maximum of sum_i ||B_i c|| over the columns c of `vectors`."""
    image_norms = compute_vector_norms(blocks @ vectors, exponent, axis=-2)
    return image_norms.sum(axis=1).max(axis=-1)


def _list_extreme_points(blocks: Array, p: float) -> Array | None:
    """Return the extreme points of the unit l_p ball as columns, up to a phase, or None if there are too many.

    The objective is convex and invariant under a phase, so it attains its maximum at one of these columns.
    """
    size = blocks.shape[-1]
    if p == 1 or size == 1:
        return np.eye(size)
    if p == math.inf and size <= MAX_SIGN_VECTOR_SIZE and blocks.dtype.kind != "c":
        return np.array([(1.0, *signs) for signs in itertools.product((1.0, -1.0), repeat=size - 1)]).T
    return None


def _bound_euclidean_norm(blocks: Array) -> Array:
    """Return the upper bound sqrt(sum(w) lambda_max(sum_i B_i* B_i / w_i)) for p = 2.

    By the Cauchy-Schwarz inequality it holds for all positive weights w, and is tight for w_i = ||B_i c|| at the
    maximizer c. A fixed-point iteration estimates these weights, with a matrix of unit trace in the role of c c*.
    """
    stack_count, block_count, size, _ = blocks.shape
    scale = np.maximum(abs(blocks).max(axis=(1, 2, 3), keepdims=True), MIN_DIVISOR)
    scaled_blocks = blocks / scale
    grams = scaled_blocks.conj().swapaxes(2, 3) @ scaled_blocks
    grams = grams.reshape(stack_count, block_count, size * size)
    density = np.tile(np.eye(size) / size, (stack_count, 1, 1))
    iteration_count = POWER_ITERATIONS if block_count > 1 else 1
    for _ in range(iteration_count):
        squared_weights = (grams @ density.conj().reshape(stack_count, -1, 1)).real
        weights = np.sqrt(np.maximum(squared_weights, MIN_SQUARED_WEIGHT))
        weighted_gram = ((1 / weights).swapaxes(1, 2) @ grams).reshape(stack_count, size, size)
        density = weighted_gram @ density @ weighted_gram
        traces = np.einsum("mii->m", density).real
        density /= np.maximum(traces, MIN_DIVISOR)[:, None, None]
    max_eigenvalues = np.linalg.eigvalsh(weighted_gram)[:, -1]
    return scale.ravel() * np.sqrt(weights.sum(axis=(1, 2)) * max_eigenvalues)


def compute_norm_upper_bound(blocks: Array, p: float, dual: bool = False) -> Array:
    """Return an upper bound on the norm of each stack, by Riesz-Thorin interpolation between p = 1, 2 and infinity."""
    extreme_points = _list_extreme_points(blocks, p)
    if extreme_points is not None:
        image_exponent = compute_conjugate_exponent(p) if dual else p
        return _compute_max_image_norm(blocks, extreme_points, image_exponent)
    bound_2 = _bound_euclidean_norm(blocks)
    if p <= 2:
        bound_1 = compute_norm_upper_bound(blocks, 1, dual)
        return bound_1 ** (2 / p - 1) * bound_2 ** (2 - 2 / p)
    size = blocks.shape[-1]
    row_sums = abs(blocks).sum(axis=-1)
    row_sum_bound = compute_vector_norms(row_sums, 1 if dual else math.inf).sum(axis=1)
    norm_equivalence_factor = size if dual else math.sqrt(size)
    bound_inf = np.minimum(row_sum_bound, bound_2 * norm_equivalence_factor)
    return bound_2 ** (2 / p) * bound_inf ** (1 - 2 / p)


def _apply_duality_map(values: Array, exponent: float) -> Array:
    """Return for each column y a vector u with u* y = ||y||_exponent and conjugate norm 1 (or u = 0 if y = 0)."""
    magnitudes = abs(values)
    phases = values / np.maximum(magnitudes, MIN_DIVISOR)
    if exponent == 1:
        return phases
    magnitudes = magnitudes / np.maximum(magnitudes.max(axis=-2, keepdims=True), MIN_DIVISOR)
    weights = (magnitudes == 1).astype(float) if exponent == math.inf else magnitudes ** (exponent - 1)
    weight_norms = compute_vector_norms(weights, compute_conjugate_exponent(exponent), axis=-2)
    return phases * weights / np.maximum(weight_norms, MIN_DIVISOR)[..., None, :]


def compute_norm_lower_bound(blocks: Array, p: float, dual: bool = False, iterations: int = POWER_ITERATIONS) -> Array:
    """Return a lower bound on the norm of each stack, attained by a multistart power iteration for p-norms."""
    q = compute_conjugate_exponent(p)
    image_exponent = q if dual else p
    extreme_points = _list_extreme_points(blocks, p)
    if extreme_points is not None:
        return _compute_max_image_norm(blocks, extreme_points, image_exponent)
    size = blocks.shape[-1]
    random_vectors: Array = np.random.default_rng(0).normal(size=(size, RANDOM_START_COUNT))
    if blocks.dtype.kind == "c":
        random_vectors = random_vectors.view(complex)
    vectors = np.c_[np.eye(size), np.ones(size), random_vectors]
    vectors = vectors / compute_vector_norms(vectors, p, axis=0)
    adjoints = blocks.conj().swapaxes(2, 3)
    for _ in range(iterations):
        dual_images = _apply_duality_map(blocks @ vectors, image_exponent)
        subgradients = (adjoints @ dual_images).sum(axis=1, keepdims=True)
        vectors = _apply_duality_map(subgradients, q)
    return _compute_max_image_norm(blocks, vectors, image_exponent)
