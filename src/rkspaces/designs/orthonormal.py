"""The equations D C + b = Y in an equivalent form with orthonormal rows, which is well conditioned for any D."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .._resources import require_memory
from ..data.problem import Problem
from ..linalg.arrays import expand_block_indices, stack_outputs, unstack_outputs
from ..linalg.blas import multiply_matrices
from ..linalg.decompositions import compute_qr, solve_triangular
from ..linalg.least_squares import WeightedGroup
from ..records import Array
from .in_memory import InMemoryDesign

PIVOT_RTOL = 1e-15
"""A QR pivot below this fraction of the first is rounding error."""

REDUNDANCY_RTOL = 1e-11
"""An equation is dropped if the others imply it to this fraction of the largest target."""


@dataclass(frozen=True)
class _OrthonormalEquations:
    """The equations `matrix` V = `targets`: those of a `group` at `row_indices`, times the inverse of `lower`."""

    group: WeightedGroup
    row_indices: Array
    lower: Array
    matrix: Array
    targets: Array


def _orthonormalize_equations(group: WeightedGroup, columns: Array) -> _OrthonormalEquations:
    """Select independent equations by pivoted QR, and orthonormalize them."""
    basis, upper, order = compute_qr(group.whiten_columns(columns).conj().T, mode="economic", pivoting=True)
    pivots = abs(upper.diagonal())
    rank = np.count_nonzero(pivots > PIVOT_RTOL * pivots[0])
    lower = upper[:rank].conj().T
    Y = group.apply_root_weights(group.Y)[order]
    targets = solve_triangular(lower[:rank], Y[:rank], lower=True) if rank else Y[:0]

    solution_norms = np.sqrt(np.cumsum(abs(targets) ** 2, axis=0))
    error_bounds = pivots[:rank, None] * solution_norms
    required = np.flatnonzero((error_bounds > REDUNDANCY_RTOL * abs(Y).max(axis=0)).any(axis=1))
    count = required[-1] + 1 if len(required) else 0
    matrix = basis[:, :count].conj().T
    return _OrthonormalEquations(group, order[:count], lower[:count, :count], matrix, targets[:count])


class OrthonormalDesign(InMemoryDesign):
    """The orthonormalized equations of an `original` design with weights of 0 and 1, stacked by output group.

    Each group costs O(n m min(n, m)). These equations may have a solution although the original ones have none.
    """

    def __init__(self, original: InMemoryDesign) -> None:
        width = original.width
        groups = original.output_groups
        candidate_count = original.candidate_count
        entry_count = (3 * len(groups) + 3) * len(original.problem.Y) * candidate_count * width**2
        description = f"interpolation on {candidate_count:,} candidates"
        require_memory(original.dtype.itemsize * entry_count, description, "use fit")

        columns = original.compute_columns(np.arange(candidate_count))
        self.original = original
        self._equations = [_orthonormalize_equations(group, columns) for group in groups]
        offsets = np.cumsum([0, *(len(equations.matrix) for equations in self._equations)])
        self._row_slices = [slice(start, stop) for start, stop in pairwise(offsets)]

        point_count = max(math.ceil(offsets[-1] / width), 1)
        self._matrix = np.zeros((point_count * width, columns.shape[1]), columns.dtype)
        Y = np.zeros((point_count * width, original.output_count // width), original.dtype)
        observed = np.zeros(Y.shape)
        for equations, rows in zip(self._equations, self._row_slices):
            self._matrix[rows] = equations.matrix
            Y[rows, equations.group.columns] = equations.targets
            observed[rows, equations.group.columns] = 1
        weights = unstack_outputs(observed, width) if len(groups) > 1 else None
        problem = Problem(np.zeros((point_count, 1)), unstack_outputs(Y, width), weights)
        super().__init__(problem, candidate_count, original.dtype, width, original.mixing)

    def compute_columns(self, support: Array) -> Array:
        return self._matrix[:, expand_block_indices(support, self.width)]

    def apply_adjoint(self, values: Array) -> Array:
        stacked = stack_outputs(values, self.width)
        return self.apply_mixing_adjoint(multiply_matrices(self._matrix.T, stacked.conj()).conj())

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        return self.original.select_from_violators(violators, max_count)

    def compute_original_dual(self, dual: Array) -> Array:
        """Return the dual point of `original` that has the same scores and the same product with the targets."""
        stacked = stack_outputs(dual, self.width)
        row_count = len(self.original.problem.Y) * self.width
        original_dual = np.zeros((row_count, stacked.shape[1]), self.dtype)
        for equations, rows in zip(self._equations, self._row_slices):
            group = equations.group
            multipliers = np.zeros((row_count, len(group.columns)), self.dtype)
            if len(equations.row_indices):
                multipliers[equations.row_indices] = solve_triangular(
                    equations.lower, stacked[rows, group.columns], trans="C", lower=True
                )
            original_dual[:, group.columns] = group.whiten_columns(multipliers)
        return unstack_outputs(original_dual, self.width)
