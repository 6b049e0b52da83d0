"""The design of a semiseparable kernel of one input, whose rounds take time and memory linear in the rows.

The centers of the support, or knots, divide the sorted rows into cells. Within a cell, every column is a combination of
the same few basis functions. So each cell compresses to one row per basis function, and those rows are combinations of
as many of the cell's own rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._core.series.cells import find_segment_maxima
from .._resources import require_memory
from ..data.problem import Problem
from ..kernels.base import Kernel
from ..kernels.structure import StateSpace
from ..kernels.sweeps import compute_sort_order, find_semiseparable_form, permute_rows
from ..linalg.arrays import unstack_outputs
from ..linalg.blas import get_routine, multiply_matrices
from ..linalg.least_squares import LeastSquaresBlock, WeightedGroup, reduce_by_qr
from ..records import Array
from .kernel import KernelDesign
from .reduced import ReducedProblem

MIN_PEAK_COUNT = 50
"""A round may add this many local maxima of the scores, or as many as the support has candidates."""

RADIANS_PER_LENGTH_SCALE = 3
"""The length scale of an oscillating term is about half its period."""

MIN_CANDIDATES_PER_LENGTH_SCALE = 8
"""Above this density, a binary search for each length scale is faster than a pass over the candidates."""

MAX_DECAY_EXPONENT = 300
"""Limits exp(-rate * distance), so that a product of two basis functions is not subnormal."""

MIN_COMPRESSED_ENTRIES = 1 << 15
"""Below this number of column entries, the loop over the cells costs more than dense columns."""

MAX_CACHED_ENTRIES = 1 << 23
MIN_SMALL_COMPRESSION_RATIO = 8
MIN_LARGE_COMPRESSION_RATIO = 2
"""The reduction in rows that makes compression faster than cached columns, below and above `MAX_CACHED_ENTRIES`."""


def is_semiseparable(kernel: Kernel, X: Array, centers: Array | None = None) -> bool:
    """Return whether there is one input and every term of `kernel` is semiseparable on `X` and `centers`."""
    if X.shape[1] != 1 or not len(X) or not kernel.terms:
        return False
    point_sets = [X] if centers is None else [X, centers]
    low = min(points.min() for points in point_sets)
    high = max(points.max() for points in point_sets)
    return all(atom.is_step or find_semiseparable_form(atom, low, high) is not None for atom, _ in kernel.terms)


class _Cell(NamedTuple):
    """The `rows` between two knots, and an orthonormal `basis` of the weighted columns on those rows."""

    rows: slice
    basis: Array


class _CompressedRows(NamedTuple):
    """The design `columns` and the `target` of one output of the kernel, in the bases of the `cells`."""

    columns: Array
    target: Array
    cells: list[_Cell]


class _QRReduction(NamedTuple):
    """The `block` and the QR `basis` of one output group, and the cells of each output of the kernel."""

    block: LeastSquaresBlock
    basis: Array
    cells_by_output: list[list[_Cell]]


class SeriesDesign(KernelDesign):
    """A design for which `is_semiseparable` holds. Its inputs `x` are sorted, and its candidates `z` also distinct."""

    selects_peaks = True
    duplicate_labels = None  # a local maximum of the scores has no duplicate

    def __init__(self, kernel: Kernel, problem: Problem, centers: Array | None = None) -> None:
        problem = _sort_problem(problem)
        if centers is None:
            points = problem.X
            original_indices = problem.kept
        else:
            original_indices = compute_sort_order(centers[:, 0], stable=True)
            points = permute_rows(centers, original_indices)
        increase_mask = points[1:, 0] > points[:-1, 0]
        if not increase_mask.all():
            distinct_indices = np.flatnonzero(np.r_[True, increase_mask])
            points = points[distinct_indices]
            original_indices = distinct_indices if original_indices is None else original_indices[distinct_indices]
        super().__init__(kernel, problem, points)
        self.is_restricted = centers is not None
        self.original_indices = original_indices
        self.x = problem.X[:, 0]
        self.z = points[:, 0]

    def apply_columns(self, support: Array, coef: Array) -> Array:
        return self.kernel.apply_gram(self.problem.X, self.centers[support], coef)

    # Candidate selection

    @cached_property
    def _mode_degrees(self) -> dict[tuple[float, float], int]:
        """The highest polynomial degree for each (decay rate, frequency). Piecewise linear terms have (0, 0)."""
        degrees = {(0.0, 0.0): 0}
        for atom, _ in self.kernel.terms:
            form = atom.state_space() or StateSpace(0 if atom.is_step else 1, 0.0)
            for frequency, _ in form.waves:
                mode = (form.rate, abs(frequency))
                degrees[mode] = max(degrees.get(mode, 0), form.order)
        return degrees

    @cached_property
    def _length_scale_boundaries(self) -> Array:
        """The index of the first candidate in each interval of the kernel's shortest length scale."""
        inverse_length = max(
            max(rate / (1 + degree), frequency / RADIANS_PER_LENGTH_SCALE)
            for (rate, frequency), degree in self._mode_degrees.items()
        )
        interval_count = inverse_length * (self.z[-1] - self.z[0])
        if interval_count < self.candidate_count / MIN_CANDIDATES_PER_LENGTH_SCALE:
            interval_starts = np.linspace(self.z[0], self.z[-1], int(interval_count) + 2)[:-1]
            return np.searchsorted(self.z, interval_starts)
        interval_labels = np.floor(inverse_length * (self.z - self.z[0]))
        return np.flatnonzero(np.diff(interval_labels, prepend=-1))

    def _find_peaks(self, support: Array, scores: Array, threshold: float) -> Array:
        """Return the violator with the largest score in each half of a cell, or in each length scale of it."""
        edges = np.r_[0, support, self.candidate_count]
        midpoints = (edges[1:] + edges[:-1]) // 2
        boundaries = np.concatenate([edges, midpoints, self._length_scale_boundaries])
        return find_segment_maxima(scores, np.sort(boundaries, kind="stable"), threshold)

    def select_candidates(self, support: Array, scores: Array, threshold: float) -> Array:
        peak_indices = self._find_peaks(support, scores, threshold)
        max_count = max(MIN_PEAK_COUNT, len(support))
        return peak_indices[np.argsort(-scores[peak_indices])[:max_count]]

    # Compression of the cells

    @cached_property
    def _basis_size(self) -> int:
        """The number of basis functions: a decay has two directions, and an oscillation two phases."""
        return sum(
            (degree + 1) * (1 + bool(rate)) * (1 + bool(frequency))
            for (rate, frequency), degree in self._mode_degrees.items()
        )

    def _generate_basis_functions(self, edges: Array, knots: Array) -> Iterator[Array]:
        """Yield functions on all rows that span the constants and the columns of the `knots` within each cell."""
        row_counts = np.diff(edges)
        left_distance = self.x - np.repeat(np.r_[self.x[0], knots], row_counts)
        right_distance = np.repeat(np.r_[knots, self.x[-1]], row_counts) - self.x
        for (rate, frequency), degree in self._mode_degrees.items():
            yield from _generate_mode_functions(left_distance, rate, frequency, degree)
            if rate:
                yield from _generate_mode_functions(right_distance, rate, frequency, degree)

    def _should_compress(self, support_size: int) -> bool:
        row_count = len(self.x)
        entry_count = row_count * support_size
        min_ratio = MIN_SMALL_COMPRESSION_RATIO if entry_count < MAX_CACHED_ENTRIES else MIN_LARGE_COMPRESSION_RATIO
        return entry_count >= MIN_COMPRESSED_ENTRIES and row_count >= min_ratio * self._basis_size * support_size

    def reduce_problem(self, support: Array, use_qr: bool = False) -> ReducedProblem:
        if not self._should_compress(len(support)):
            return super().reduce_problem(support, use_qr)
        row_count = len(self.x)
        copy_count = len(self.output_groups) * self.width if use_qr else 1
        entry_count = (copy_count + 2) * self._basis_size * (row_count + len(support) ** 2 * self.width)
        description = f"compressing the rows onto {len(support):,} centers"
        require_memory(self.dtype.itemsize * entry_count, description, "raise reg")

        knots = self.z[support]
        edges = np.r_[0, np.searchsorted(self.x, knots), row_count]
        functions = np.array(list(self._generate_basis_functions(edges, knots)))
        blocks = []
        reductions = []
        for group in self.output_groups:
            outputs = [self._compress_rows(functions, edges, support, group, index) for index in range(self.width)]
            columns = np.vstack([output.columns for output in outputs])
            target = np.vstack([output.target for output in outputs])
            if use_qr:
                block, basis = reduce_by_qr(group.columns, columns, target)
                reductions.append(_QRReduction(block, basis, [output.cells for output in outputs]))
            else:
                adjoint = columns.conj().T
                normal = multiply_matrices(adjoint, columns)
                block = LeastSquaresBlock.from_normal(group.columns, normal, multiply_matrices(adjoint, target))
            blocks.append(block)
        lift_dual = partial(self._lift_compressed_dual, reductions) if use_qr else None
        return ReducedProblem(blocks, self.width, self.mixing, lift_dual)

    def _compress_rows(
        self, functions: Array, edges: Array, support: Array, group: WeightedGroup, output_index: int
    ) -> _CompressedRows:
        """Project the columns and the targets of one output of the kernel onto the basis of each cell."""
        output_rows = slice(output_index, None, self.width)
        root_weights = np.ones(len(self.x)) if group.weights is None else np.sqrt(group.weights[output_rows])
        Y = group.Y[output_rows]
        cell_rows = [slice(start, stop) for start, stop in pairwise(edges.tolist()) if stop > start]
        size = self._basis_size
        sample_indices = np.zeros((len(cell_rows), size), np.intp)
        projections = np.zeros((len(cell_rows), size, size))  # from values at the samples to basis coordinates
        cells = []
        targets = []
        for rows, cell_samples, projection in zip(cell_rows, sample_indices, projections):
            cell_weights = root_weights[rows]
            basis = _compute_orthonormal_basis((functions[:, rows] * cell_weights).T)
            pivots = _select_interpolation_rows(basis)
            rank = len(pivots)
            cell_samples[:rank] = pivots + rows.start
            projection[:rank, :rank] = np.linalg.inv(basis[pivots]) * cell_weights[pivots]
            cells.append(_Cell(rows, basis))
            targets.append(multiply_matrices(basis.T * cell_weights, Y[rows]))

        ranks = np.array([len(target) for target in targets])
        used_mask = (np.arange(size) < ranks[:, None]).ravel()
        samples = self.base_kernel.compute_gram(self.problem.X[sample_indices.ravel()], self.centers[support])[
            output_rows
        ]
        columns = projections @ samples.reshape(len(cell_rows), size, -1)
        columns = columns.reshape(len(used_mask), -1)[used_mask]
        if group.intercept:
            constant = projections.sum(axis=2).reshape(-1, 1)[used_mask]
            if constant.any():
                columns -= constant * (multiply_matrices(constant.T, columns) / (constant**2).sum())
        return _CompressedRows(columns, np.vstack(targets), cells)

    def _lift_compressed_dual(self, reductions: list[_QRReduction], residuals: Sequence[Array]) -> Array:
        """Expand the fitted values from the cell bases, and return the weighted residual on all rows."""
        dual = np.empty((len(self.x) * self.width, self.output_count // self.width), self.dtype)
        for group, reduction, block_residual in zip(self.output_groups, reductions, residuals):
            fitted = multiply_matrices(reduction.basis, reduction.block.target - block_residual)
            residual = group.apply_root_weights(group.Y).astype(self.dtype)
            start = 0
            for output_index, cells in enumerate(reduction.cells_by_output):
                output_residual = residual[output_index :: self.width]
                for rows, basis in cells:
                    stop = start + basis.shape[1]
                    output_residual[rows] -= multiply_matrices(basis, fitted[start:stop])
                    start = stop
            dual[:, group.columns] = group.apply_root_weights(residual)
        return unstack_outputs(dual, self.width)


def _sort_problem(problem: Problem) -> Problem:
    """Sort the rows by their input, keeping their indices in the caller's arrays."""
    order = compute_sort_order(problem.X[:, 0], stable=True)
    if order is None:
        return problem
    return replace(
        problem,
        X=permute_rows(problem.X, order),
        Y=permute_rows(problem.Y, order),
        weights=None if problem.weights is None else permute_rows(problem.weights, order),
        kept=permute_rows(problem.rows, order),
    )


def _generate_mode_functions(distance: Array, rate: float, frequency: float, degree: int) -> Iterator[Array]:
    """Yield the powers of `distance` up to `degree`, times the exponential decay and each phase of the oscillation."""
    if rate:
        argument = np.minimum(rate * distance, MAX_DECAY_EXPONENT)
        envelope = np.exp(-argument)
    else:
        argument = distance
        envelope = np.ones(len(distance))
    oscillations = (np.cos(frequency * distance), np.sin(frequency * distance)) if frequency else (1,)
    for oscillation in oscillations:
        function = envelope * oscillation
        yield function
        for _ in range(degree):
            function = function * argument
            yield function


def _compute_orthonormal_basis(columns: Array) -> Array:
    """Return the Q of the economic QR factorization of `columns`, which is overwritten."""
    reflectors, scales = get_routine("geqrf", columns)(columns, overwrite_a=True)[:2]
    return get_routine("orgqr", columns)(reflectors[:, : len(scales)], scales, overwrite_a=True)[0]


def _select_interpolation_rows(basis: Array) -> Array:
    """Return the LU pivot rows of `basis`, which form a well-conditioned square submatrix."""
    swaps = get_routine("getrf", basis)(basis)[1].tolist()
    permutation: dict[int, int] = {}
    for row, other in enumerate(swaps):
        permutation[row], permutation[other] = permutation.get(other, other), permutation.get(row, row)
    return np.array([permutation[row] for row in range(len(swaps))])
