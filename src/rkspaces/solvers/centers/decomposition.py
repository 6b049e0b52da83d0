"""The least-squares problem on free centers, decomposed into output groups that share only the centers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...data.problem import Problem
from ...factorizations.incremental import is_invertible
from ...factorizations.system import System
from ...kernels.base import Kernel
from ...linalg.least_squares import center_columns
from ...records import Array

WEIGHT_RTOL = 1e-14
"""Outputs whose normalized root weights differ by rounding error only share a design matrix."""


@dataclass(frozen=True, eq=False)
class OutputGroup:
    """The `outputs` that share a design matrix with w rows for each point, weighted by `root_weights` (n, w).

    Column j of the targets is also multiplied by `scales[j]`.
    """

    outputs: list[int]
    root_weights: Array
    scales: Array
    Y: Array
    intercept: bool

    def whiten_columns(self, columns: Array) -> Array:
        """Return a weighted copy of the (n w, m) `columns` that is orthogonal to the intercepts."""
        row_scales = self.root_weights.reshape(-1, 1)
        if not self.intercept:
            return columns * row_scales
        centered = center_columns(columns, self.root_weights**2, self.root_weights.shape[1])
        centered *= row_scales
        return centered

    @cached_property
    def targets(self) -> Array:
        """The whitened (n w, k) targets."""
        return self.whiten_columns(self.Y.reshape(self.root_weights.size, -1)) * self.scales


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The output `groups` of a problem, whose design matrices have `width` rows and columns for each point."""

    kernel: Kernel
    X: Array
    width: int
    groups: list[OutputGroup]

    def compute_gram(self, X: Array, Z: Array) -> Array:
        """Return the Gram matrix with `width` x `width` blocks."""
        return System(self.kernel, X, self.width, np.zeros((1, 1))).compute_gram(X, Z)


def decompose_problem(kernel: Kernel, problem: Problem, *, is_penalized: bool) -> Decomposition:
    """Group the outputs of `problem` by their weights if the kernel is scalar, and otherwise form one group."""
    output_count = problem.Y.shape[1]
    if not is_penalized and (factors := kernel.split_separable()) is not None:
        base_kernel, matrix = factors
        if matrix.ndim and is_invertible(matrix):  # then k * A and k span the same functions
            kernel = base_kernel
    root_weights = np.sqrt(problem.entry_weights / problem.entry_weights.max())
    if not kernel.is_scalar:
        group = OutputGroup(list(range(output_count)), root_weights, np.ones(1), problem.Y, problem.intercept)
        return Decomposition(kernel, problem.X, output_count, [group])
    scales = np.ones(output_count)
    if not is_penalized:
        scales = np.where(root_weights.any(axis=0), root_weights.max(axis=0), 1)
    patterns = root_weights / scales
    groups = [
        OutputGroup(outputs, patterns[:, outputs[:1]], scales[outputs], problem.Y[:, outputs], problem.intercept)
        for outputs in _group_equal_columns(patterns)
    ]
    return Decomposition(kernel, problem.X, 1, groups)


def _group_equal_columns(patterns: Array) -> list[list[int]]:
    """Partition the column indices of `patterns` into lists of columns that are equal within `WEIGHT_RTOL`."""
    groups = list[list[int]]()
    for index, column in enumerate(patterns.T):
        for group in groups:
            if np.allclose(column, patterns[:, group[0]], rtol=WEIGHT_RTOL, atol=0):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups
