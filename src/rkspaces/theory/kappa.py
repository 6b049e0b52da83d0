"""The constant kappa of (A2): the supremum over pairs of points of the norm of K(x, z) from l_p to l_q."""

import math
from collections.abc import Sequence

import numpy as np

from .._resources import split_range
from ..data.conversion import copy_readonly
from ..kernels.base import Kernel, Sum, Term
from ..kernels.domains import Domain, Points
from ..records import Array, Bounds
from . import markov
from .domains import compute_sampling_box, get_bounding_box
from .operator_norms import compute_norm_lower_bound, compute_norm_upper_bound
from .sections import MAX_BLOCK_ENTRIES

SAMPLE_COUNT = 24
"""The number of sample points whose pairs give the lower bound."""

DIAGONAL_BLOCK_SIZE = 32
"""The number of points per Gram matrix if only the diagonal is needed."""


def are_terms_semidefinite(terms: Sequence[Term], dimension: int) -> bool:
    """Return whether each of the `terms` is known to be positive semi-definite."""
    try:
        Sum(tuple(terms)).check_definite(dimension)
    except ValueError:
        return False
    return all(atom.definite(dimension) for atom, _ in terms)


def _compute_matrix_upper_bound(matrix: Array, p: float) -> float:
    """Return an upper bound on the norm of `matrix` from l_p to l_q."""
    return float(compute_norm_upper_bound(matrix[None, None], p, dual=True)[0])


def _compute_matrix_lower_bound(matrix: Array, p: float) -> float:
    """Return a lower bound on the norm of `matrix` from l_p to l_q."""
    return float(compute_norm_lower_bound(matrix[None, None], p, dual=True)[0])


def _evaluate_pairs(kernel: Kernel, X: Array, Z: Array, output_count: int) -> Array:
    """Return K(x, z) for all pairs as stacks of one block, in an array of shape (n * m, 1, T, T)."""
    size = kernel.get_block_size(X.shape[1])
    blocks = kernel.compute_gram(X, Z).reshape(len(X), size, len(Z), size).swapaxes(1, 2)
    return np.kron(np.eye(output_count // size), blocks.reshape(-1, 1, size, size))


def _maximize_over_pairs(kernel: Kernel, p: float, points: Array, output_count: int) -> Bounds:
    """Bound the maximum over all pairs of `points`. A positive semi-definite kernel attains it at a pair (x, x)."""
    is_semidefinite = are_terms_semidefinite(kernel.terms, points.shape[1])
    block_size = DIAGONAL_BLOCK_SIZE if is_semidefinite else MAX_BLOCK_ENTRIES // (len(points) * output_count**3)
    lower = -math.inf
    upper = 0.0
    best_pair = points[[0, 0]]
    for rows in split_range(len(points), block_size):
        X = points[rows]
        Z = X if is_semidefinite else points
        values = _evaluate_pairs(kernel, X, Z, output_count)
        upper_bounds = compute_norm_upper_bound(values, p, dual=True)
        upper = max(upper, float(upper_bounds.max()))
        best_index = int(upper_bounds.argmax())
        attained_value = _compute_matrix_lower_bound(values[best_index, 0], p)
        if attained_value > lower:
            lower = attained_value
            row, column = divmod(best_index, len(Z))
            best_pair = np.array([X[row], Z[column]])
    return Bounds(min(lower, upper), upper, copy_readonly(best_pair))


def _find_brownian_candidates(kernel: Kernel, low: Array, high: Array) -> Array | None:
    """Return points whose pairs include the maximizer, if `kernel` is Brownian motion plus a bilinear form."""
    if len(low) > 1:
        return None
    form = markov.compute_brownian_form(kernel, low[0], high[0])
    if form is None:
        return None
    normalized = markov.NormalizedBrownian(form, high[0] - low[0])
    pairs = [markov.find_extremum_candidates(matrix) for matrix in (normalized.right, normalized.left.T)]
    fractions = np.unique(pairs)[:, None]
    return np.clip(low + (high - low) * fractions, low, high)


def _find_finite_peak(term: Term, low: Array, high: Array) -> Array | None:
    """Return the (1, d) point of the box that maximizes the atom's diagonal, if it is known and finite."""
    peak = term.atom.peak(low, high)
    if peak is None or not np.isfinite(peak).all():
        return None
    return peak[None]


def _bound_atom_entries(term: Term, low: Array, high: Array) -> float:
    """Return an upper bound on the magnitude of each entry of the atom's values on the box."""
    if term.atom.is_step:
        return 1.0
    points = _find_finite_peak(term, low, high) if term.atom.definite(len(low)) else None
    if points is None:
        points = _find_brownian_candidates(term.atom, low, high)
    if points is None:
        return math.inf
    return float(abs(term.atom.compute_gram(points)).max())


def _bound_over_box(kernel: Kernel, p: float, low: Array, high: Array, output_count: int) -> float:
    """Return an upper bound on kappa over the box.

    The sum of the positive semi-definite terms, each at its own peak, dominates their sum at any point in the Loewner
    order, so one norm bounds them jointly. The other terms are added by the triangle inequality.
    """
    dimension = len(low)
    peak_sum = np.zeros((output_count, output_count))
    remainder_bound = 0.0
    for term in kernel.terms:
        matrix = term.expand_matrix(output_count, dimension)
        block_size = term.atom.width(dimension)
        peak = _find_finite_peak(term, low, high)
        if peak is not None and are_terms_semidefinite([term], dimension) and (block_size == 1 or term.atom.stationary):
            peak_sum = peak_sum + np.kron(matrix, term.atom.compute_gram(peak))
        else:
            majorant = matrix if block_size == 1 else np.kron(abs(matrix), np.ones((block_size, block_size)))
            remainder_bound += _bound_atom_entries(term, low, high) * _compute_matrix_upper_bound(majorant, p)
    if kernel.is_real:
        peak_sum = peak_sum.real
    return _compute_matrix_upper_bound(peak_sum, p) + remainder_bound


def _draw_samples(domain: Domain) -> Array:
    """Return sample points. For a box they include two opposite corners and the corner farthest from the origin."""
    if isinstance(domain, Points):
        return domain.X[:SAMPLE_COUNT]
    low, high = compute_sampling_box(domain, np.zeros((1, domain.dimension)))
    farthest_corner = np.where(abs(low) > abs(high), low, high)
    uniform_samples = np.random.default_rng(0).uniform(low, high, (SAMPLE_COUNT, len(low)))
    return np.vstack([low, high, farthest_corner, uniform_samples])


def bound_kappa(kernel: Kernel, p: float, domain: Domain, output_count: int) -> Bounds:
    """Return bounds on kappa for functions with `output_count` outputs; `at` is the pair (x, z) of the lower bound."""
    factors = kernel.split_separable()
    if factors is not None and factors[0].is_scalar and output_count > 1:
        scalar_kernel, matrix = factors
        if not matrix.ndim:
            matrix = matrix * np.eye(output_count)
        scalar_bounds = bound_kappa(scalar_kernel, p, domain, 1)
        upper = _compute_matrix_upper_bound(matrix, p)
        lower = min(upper, _compute_matrix_lower_bound(matrix, p))
        return Bounds(scalar_bounds.lower * lower, scalar_bounds.upper * upper, scalar_bounds.at)

    low, high = get_bounding_box(domain)
    if not isinstance(domain, Points) and (candidates := _find_brownian_candidates(kernel, low, high)) is not None:
        return _maximize_over_pairs(kernel, p, candidates, output_count)
    sample_bounds = _maximize_over_pairs(kernel, p, _draw_samples(domain), output_count)
    box_bound = _bound_over_box(kernel, p, low, high, output_count)
    if isinstance(domain, Points) and sample_bounds.upper < box_bound:
        return _maximize_over_pairs(kernel, p, domain.X, output_count)
    return Bounds(sample_bounds.lower, max(sample_bounds.lower, box_bound), sample_bounds.at)
