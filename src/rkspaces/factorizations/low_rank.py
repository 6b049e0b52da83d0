"""Low-rank approximations K ~ L L* by randomly pivoted Cholesky, and the factorization of a system that has one."""

import math
from collections.abc import Iterator

import numpy as np

from ..linalg.arrays import EPS, expand_block_indices
from ..linalg.blas import multiply_matrices
from ..linalg.cholesky import compute_pivoted_cholesky
from ..linalg.decompositions import compute_eigendecomposition, solve_triangular
from ..linalg.partial_cholesky import iterate_partial_cholesky
from ..linalg.spectral import Spectrum
from ..records import Array
from .base import DIRECT_CAPABILITIES, Capability, Factorization, LinearSolution
from .bordered import append_border
from .system import System

ROUNDING_TRACE_RTOL = 1e-14
"""K is of low rank to within rounding if trace(K - L L*) is below this fraction of trace(K)."""

MAX_PANEL_WIDTH = 64
MIN_PANEL_COUNT = 4
"""The rank limit is reached in at least this many panels, so that a slow decay of the trace is detected early."""

PIVOT_TRACE_FRACTION = 1e-3
"""Skipped pivots leave at most this fraction of the trace tolerance in total."""

PANEL_PIVOT_RTOL = 1e-6
"""A pivot below this fraction of the largest in its panel is skipped, since it would amplify rounding errors."""

MAX_SINGLE_PASS_EIGENVALUE = 1e7
"""Up to this eigenvalue of the whitened kernel, Woodbury's identity keeps nine digits without refinement."""

REFINEMENT_RTOL = 1e-13
"""The relative error to which iterative refinement reduces that of Woodbury's identity."""


class RandomPivotRule:
    """Draws `point_count` points at a time, in proportion to their part of trace(K - L L*) / `tolerances`.

    `tolerances` has one entry for each of the n T rows. The factorization ends when that weighted trace is below 1.
    """

    def __init__(self, system: System, tolerances: Array, point_count: int) -> None:
        self._shape = system.shape
        self._tolerances = tolerances
        self._point_count = point_count
        self._rng = np.random.default_rng(0)

    def draw_candidates(self, residual_diagonal: Array) -> Array:
        weights = residual_diagonal / self._tolerances
        trace = weights.sum()
        if not trace >= 1:
            return np.empty(0, np.intp)
        row_count, output_count = self._shape
        probabilities = weights.reshape(self._shape).sum(axis=1) / trace
        points = np.unique(self._rng.choice(row_count, self._point_count, p=probabilities))
        return expand_block_indices(points, output_count)

    def compute_panel(self, candidates: Array, residual_columns: Array) -> Array:
        scale = self._tolerances[candidates] ** -0.5
        corner = residual_columns[candidates] * np.outer(scale, scale)
        absolute_tolerance = PIVOT_TRACE_FRACTION / len(self._tolerances)
        relative_tolerance = PANEL_PIVOT_RTOL * corner.diagonal().real.max()
        pivoted = compute_pivoted_cholesky(corner, max(absolute_tolerance, relative_tolerance))
        rank = pivoted.rank
        if not rank:
            return residual_columns[:, :0]
        inverse_adjoint = solve_triangular(pivoted.lower[:rank], np.eye(rank), lower=True, trans="C")
        transform = np.zeros((len(candidates), rank), corner.dtype)
        transform[pivoted.pivots] = scale[pivoted.pivots, None] * inverse_adjoint
        return multiply_matrices(residual_columns, transform)


def iterate_kernel_panels(system: System, tolerances: Array, point_count: int) -> Iterator[tuple[Array, float]]:
    """Yield each (n T, r) panel of L with the remaining trace(K - L L*) / `tolerances`; see `RandomPivotRule`."""

    def compute_columns(indices: Array) -> Array:
        points = indices[:: system.output_count] // system.output_count
        return system.compute_gram(system.X, system.X[points])

    diagonal = system.compute_prior_variance(system.X).ravel()
    pivot_rule = RandomPivotRule(system, tolerances, point_count)
    for panel in iterate_partial_cholesky(diagonal, compute_columns, pivot_rule):
        yield panel, float((diagonal / tolerances).sum())


def find_whitened_root(system: System, trace_tolerance: float, max_rank: int) -> Array | None:
    """Return L on the observed entries with trace(K / noise - L L*) <= `trace_tolerance`.

    Return None as soon as the trace decays too slowly to reach the tolerance at `max_rank`, which costs a small
    fraction of a dense factorization.
    """
    tolerances = (trace_tolerance * system.entry_noise).reshape(-1)
    panel_width = min(MAX_PANEL_WIDTH, max_rank // MIN_PANEL_COUNT)
    panels = []
    rank = 0
    previous_trace = np.inf
    for panel, trace in iterate_kernel_panels(system, tolerances, max(panel_width // system.output_count, 1)):
        panels.append(panel[system.observed_indices])
        rank += panel.shape[1]
        if trace <= 1:
            root = np.hstack(panels)
            root *= system.observed_noise[:, None] ** -0.5
            return root
        decay_per_column = np.log(previous_trace / trace) / panel.shape[1]
        if rank > max_rank or np.log(trace) > (max_rank - rank) * decay_per_column:
            break
        previous_trace = trace
    return None


def find_low_rank_spectrum(system: System, whitened_trace: float, max_rank: int) -> Spectrum | None:
    """Return orthogonal columns V with V V* = K / noise to within rounding, and their squared norms.

    `whitened_trace` is `system.compute_whitened_trace()`. Return None if V needs more than `max_rank` columns.
    """
    root = find_whitened_root(system, ROUNDING_TRACE_RTOL * whitened_trace, max_rank)
    if root is None:
        return None
    values, vectors = compute_eigendecomposition(multiply_matrices(root.conj().T, root), overwrite=True)
    return Spectrum(np.maximum(values, 0), multiply_matrices(root, vectors))


class LowRankFactorization(Factorization):
    """Woodbury's identity on the `spectrum` from `find_low_rank_spectrum`, in O(n r) for each right-hand side.

    The identity loses log10 of the largest eigenvalue in digits. Iterative refinement restores them in a solve, but
    not in the log-determinant or the inverse blocks, which are therefore capabilities only for small eigenvalues.
    """

    name = "low rank"
    capabilities = DIRECT_CAPABILITIES

    def __init__(self, system: System, spectrum: Spectrum) -> None:
        self.system = system
        self._spectrum = spectrum
        self._scale = system.observed_noise[:, None] ** -0.5
        max_eigenvalue = spectrum.values[-1]
        error_per_pass = EPS * (1 + max_eigenvalue)
        self._pass_count = math.ceil(math.log(REFINEMENT_RTOL) / math.log(error_per_pass))
        if max_eigenvalue > MAX_SINGLE_PASS_EIGENVALUE:
            self.capabilities = DIRECT_CAPABILITIES - {Capability.LOG_DETERMINANT, Capability.INVERSE_BLOCKS}

    def _apply_woodbury(self, rhs: Array) -> Array:
        """Return inv(I + V V*) `rhs`."""
        return rhs - self._spectrum.solve_shifted(rhs[:, None], 1.0, 1.0)[:, 0]

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        spectrum = self._spectrum
        whitened_rhs = self.system.gather_observed_entries(rhs) * self._scale
        solution = self._apply_woodbury(whitened_rhs)
        for _ in range(self._pass_count - 1):
            residual = whitened_rhs - solution - spectrum.combine_vectors(spectrum.project_rhs(solution))
            solution += self._apply_woodbury(residual)
        return LinearSolution(self.system.scatter_observed_entries(solution * self._scale))

    def compute_log_determinant(self) -> float:
        if Capability.LOG_DETERMINANT not in self.capabilities:
            raise self._build_capability_error(Capability.LOG_DETERMINANT)
        return float(np.log1p(self._spectrum.values).sum() + np.log(self.system.observed_noise).sum())

    def compute_inverse_blocks(self, rows: Array) -> Array:
        if Capability.INVERSE_BLOCKS not in self.capabilities:
            raise self._build_capability_error(Capability.INVERSE_BLOCKS)
        indices = self.system.locate_rows(rows)
        root = self._spectrum.vectors[indices] / np.sqrt(1 + self._spectrum.values)
        whitened_blocks = np.eye(indices.shape[1]) - root @ root.conj().swapaxes(1, 2)
        scale = self._scale[indices]
        return self.system.mask_blocks(whitened_blocks * scale * scale.swapaxes(1, 2), rows)

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)
