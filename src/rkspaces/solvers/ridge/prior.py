"""Samples of a Gaussian process prior at many points, without its dense covariance matrix."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..._progress import track_items
from ..._resources import memory_limit
from ...factorizations.low_rank import ROUNDING_TRACE_RTOL, find_whitened_root
from ...factorizations.system import System
from ...kernels.base import Atom, Kernel
from ...kernels.structure import Brownian, StateSpace
from ...kernels.sweeps import find_semiseparable_form
from ...linalg.arrays import compute_column_inner_products, expand_block_indices
from ...linalg.blas import multiply_matrices
from ...linalg.cholesky import factorize_in_place, solve_lower
from ...linalg.gaussian import compute_covariance_root, draw_from_root, draw_standard_normal
from ...records import Array, IllConditionedError
from ...statespace.simulation import simulate_series
from ...vecchia.conditioning import ConditionedBlock, build_conditioned_blocks

LOW_RANK_COPY_COUNT = 3
"""The number of arrays of the root's size that its computation holds at once."""
MIN_RANK_LIMIT = 8
"""A lower limit on the rank leaves too few panels to extrapolate the decay of the trace from."""

SEQUENTIAL_NUGGETS = (1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4)
"""Sequential simulation adds the first of these fractions to each variance with which it is stable."""
MAX_WHITENED_MEAN_SQUARE = 3.0
MAX_FINAL_WHITENED_MEAN_SQUARE = 30.0
"""The whitened conditioning values have the mean square 1 in an exact simulation. Under a smooth kernel, each block
extrapolates the errors of earlier ones, which raises it by orders of magnitude unless the nugget damps them. The second
limit applies to the largest nugget."""
MIN_WHITENED_COUNT = 100
"""The limits apply to at least this many values, so that chance does not exceed them."""

type AtomSampler = Callable[[int, np.random.Generator, bool], Array]
"""Maps a column count, a generator and `is_complex` to independent samples of one atom, as (n width, columns)."""


class PriorSampler:
    """The prior `kernel` for `output_count` outputs at fixed `points`, with one of `atom_samplers` for each term."""

    def __init__(self, kernel: Kernel, points: Array, output_count: int, atom_samplers: list[AtomSampler]) -> None:
        self._kernel = kernel
        self._points = points
        self._output_count = output_count
        self._atom_samplers = atom_samplers

    def draw_values(self, sample_count: int, rng: np.random.Generator, is_complex: bool) -> Array:
        """Draw (n, T, `sample_count`) values, which are circular if `is_complex`, as a complex kernel requires."""
        point_count, dimension = self._points.shape
        terms = self._kernel.terms
        has_complex_draws = is_complex or any(not atom.real or matrix.dtype.kind == "c" for atom, matrix in terms)
        values = np.zeros((point_count, self._output_count, sample_count), complex if has_complex_draws else float)
        for (atom, matrix), draw_atom in zip(terms, self._atom_samplers):
            width = atom.width(dimension)
            root = compute_covariance_root(matrix) if matrix.ndim else np.sqrt(matrix.real)
            copy_count = root.shape[1] if matrix.ndim else self._output_count // width
            copies = draw_atom(copy_count * sample_count, rng, has_complex_draws)
            copies = copies.reshape(point_count, width, copy_count, sample_count)
            mixed = root @ copies if matrix.ndim else np.multiply(copies, root, out=copies)
            values += mixed.swapaxes(1, 2).reshape(values.shape)
        return math.sqrt(2) * values.real if has_complex_draws and not is_complex else values


def plan_prior_sampler(
    kernel: Kernel, points: Array, output_count: int, max_rank: int, neighbor_count: int | None = None
) -> PriorSampler | None:
    """Return a sampler, or None if a term has no exact one: a state-space model, features or a root of `max_rank`.

    With `neighbor_count`, such a term is approximated by sequential simulation.
    """
    atom_samplers = []
    for atom, _ in kernel.terms:
        if len(kernel.terms) > 1 and not atom.definite(points.shape[1]):
            return None  # only the sum is known to be a covariance
        sampler = _plan_exact_sampler(atom, points, max_rank)
        if sampler is None and neighbor_count is not None:
            sampler = partial(_simulate_vecchia_prior, atom, points, neighbor_count)
        if sampler is None:
            return None
        atom_samplers.append(sampler)
    return PriorSampler(kernel, points, output_count, atom_samplers)


def _plan_exact_sampler(atom: Atom, points: Array, max_rank: int) -> AtomSampler | None:
    if points.shape[1] == 1 and (form := find_semiseparable_form(atom, points.min(), points.max())) is not None:
        return partial(_simulate_at_unsorted_points, form, *np.unique(points[:, 0], return_inverse=True))
    order = len(points) * atom.width(points.shape[1])
    max_rank = min(max_rank, memory_limit() // (LOW_RANK_COPY_COUNT * atom.dtype.itemsize * order))
    if order <= max_rank:
        return partial(draw_from_root, compute_covariance_root(atom.compute_gram(points)))
    rank = atom.compute_rank(points[:1])
    if rank is not None and rank <= max_rank and (features := atom.features(points)) is not None:
        return partial(draw_from_root, multiply_matrices(features.values, compute_covariance_root(features.weights)))
    root = _find_low_rank_root(atom, points, max_rank) if max_rank >= MIN_RANK_LIMIT else None
    return None if root is None else partial(draw_from_root, root)


def _simulate_at_unsorted_points(
    form: StateSpace | Brownian, x: Array, indices: Array, column_count: int, rng: np.random.Generator, is_complex: bool
) -> Array:
    """Draw paths at the distinct ascending points `x`, and return their rows at `indices`."""
    return simulate_series(form, x, column_count, rng, is_complex).take(indices, axis=0)


def _find_low_rank_root(atom: Atom, points: Array, max_rank: int) -> Array | None:
    """Return a root of the Gram matrix within rounding error, or None if it needs over `max_rank` columns."""
    variances = np.einsum("itt->it", atom.compute_diagonal_blocks(points)).real
    max_variances = variances.max(axis=0)
    if not max_variances.all():
        return None
    system = System(atom, points, len(max_variances), np.broadcast_to(max_variances, variances.shape))
    root = find_whitened_root(system, ROUNDING_TRACE_RTOL * variances.size, max_rank)
    if root is not None:
        root *= np.sqrt(system.observed_noise)[:, None]
    return root


def _simulate_vecchia_prior(
    atom: Atom, points: Array, neighbor_count: int, column_count: int, rng: np.random.Generator, is_complex: bool
) -> Array:
    """Draw blocks of `neighbor_count` points from coarse to fine, each given the values at near earlier points."""
    distinct_points, inverse = np.unique(points, axis=0, return_inverse=True)
    width = atom.width(points.shape[1])
    blocks = build_conditioned_blocks(atom, distinct_points, neighbor_count)
    for nugget in SEQUENTIAL_NUGGETS:
        limit = MAX_FINAL_WHITENED_MEAN_SQUARE if nugget == SEQUENTIAL_NUGGETS[-1] else MAX_WHITENED_MEAN_SQUARE
        values = draw_standard_normal(rng, (len(distinct_points) * width, column_count), is_complex)
        if _correlate_blocks(atom, distinct_points, blocks, values, nugget, limit):
            return values[expand_block_indices(inverse, width)]
    raise IllConditionedError(
        f"sequential simulation of {atom!r} is unstable with neighbors={neighbor_count}: raise neighbors, or use a "
        "less smooth kernel"
    )


def _correlate_blocks(
    atom: Atom, points: Array, blocks: list[ConditionedBlock], values: Array, nugget: float, max_mean_square: float
) -> bool:
    """Turn the standard normal `values` into samples, in place. Return False as soon as that becomes unstable."""
    width = atom.width(points.shape[1])
    square_sum = 0.0
    whitened_count = 0
    for block in track_items(blocks, "Sampling"):
        rows = np.concatenate([block.conditioning_rows, block.rows])
        lower = atom.compute_gram(points[rows], lower=True)
        variances = lower.diagonal().real.copy()
        np.fill_diagonal(lower, np.maximum((1 + nugget) * variances, np.finfo(float).tiny))
        if not factorize_in_place(lower, variances):
            return False
        entries = expand_block_indices(rows, width)
        start = len(block.conditioning_rows) * width
        normals = values[entries]
        normals[:start] = solve_lower(np.ascontiguousarray(lower[:start, :start]), normals[:start])
        square_sum += compute_column_inner_products(normals[:start], normals[:start]).sum()
        whitened_count += normals[:start].size
        if square_sum > max_mean_square * max(whitened_count, MIN_WHITENED_COUNT):
            return False
        values[entries[start:]] = multiply_matrices(np.tril(lower[start:], start), normals)
    return True
