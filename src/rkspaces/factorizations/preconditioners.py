"""The interface of a preconditioner, and two that are so accurate that a solve takes a few iterations."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from .._resources import split_range
from ..linalg.arrays import merge_complex_columns, split_complex_columns
from ..linalg.blas import get_routine, multiply_matrices
from ..records import Array, IllConditionedError
from .operators import StoredOperator
from .system import System

SUBNORMAL_OFFSET = 1e-10
"""Added to each entry in single precision, so that the factor has no subnormal numbers, which are slow."""

CONVERSION_ROW_COUNT = 16
"""The matrix is converted to single precision in strips of this many rows, which stay in the CPU cache."""

MAX_TRSV_COLUMN_COUNT = 2
"""Up to this many columns, two level-2 solves for each are faster than `potrs`."""


class Preconditioner(ABC):
    """An approximate inverse of a system's matrix. It affects the number of iterations, but not their limit."""

    @abstractmethod
    def apply_inverse(self, residual: Array) -> Array:
        """Return the approximate inverse times the (n T, k) `residual`, with zeros at the missing values."""

    def upgrade_after(self, iteration_count: int) -> bool:
        """Become more accurate if `iteration_count` iterations have cost as much as that; return whether it did."""
        return False

    def release_memory(self) -> None:  # noqa: B027
        """Free the large arrays, which are recomputed on the next use."""


class RealPreconditioner(Preconditioner):
    """A preconditioner for a real kernel that is defined on the observed entries, for real columns."""

    system: System

    @abstractmethod
    def solve_observed_system(self, rhs: Array) -> Array:
        """Return the approximate inverse times the real (observed_count, k) `rhs`."""

    def apply_inverse(self, residual: Array) -> Array:
        system = self.system
        observed = residual[system.observed_indices]
        solution = self.solve_observed_system(split_complex_columns(observed, system.observed_noise))
        solution = np.ascontiguousarray(merge_complex_columns(solution, observed))
        return system.scatter_observed_entries(solution).reshape(residual.shape)


class LowRankPreconditioner(RealPreconditioner):
    """Woodbury's identity for L L* + I, where `whitened_root` is the L from `find_whitened_root`."""

    def __init__(self, system: System, whitened_root: Array) -> None:
        self.system = system
        self._root = whitened_root
        self._scale = system.observed_noise[:, None] ** -0.5
        identity = np.eye(whitened_root.shape[1], order="F")
        capacitance = get_routine("syrk", identity)(1, whitened_root.T, 1, identity, overwrite_c=True)
        self._capacitance_factor, status = get_routine("potrf", capacitance)(capacitance, overwrite_a=True)
        if status:
            raise IllConditionedError("the capacitance matrix of the low-rank preconditioner is not positive definite")

    def solve_observed_system(self, rhs: Array) -> Array:
        whitened = rhs * self._scale
        factor = self._capacitance_factor
        coefficients = get_routine("potrs", factor)(factor, multiply_matrices(self._root.T, whitened))[0]
        return (whitened - multiply_matrices(self._root, coefficients)) * self._scale


class SinglePrecisionPreconditioner(RealPreconditioner):
    """The Cholesky factorization of the equilibrated matrix of `operator` in single precision."""

    def __init__(self, operator: StoredOperator) -> None:
        self.system = operator.system
        self._operator = operator

    @cached_property
    def _scale_and_factor(self) -> tuple[Array, Array]:
        lower = self._operator.lower
        scale = lower.diagonal() ** -0.5
        matrix = np.empty(lower.shape, np.float32)
        with np.errstate(all="ignore"):  # the entries above the diagonal are arbitrary
            for rows in split_range(len(lower), CONVERSION_ROW_COUNT):
                strip = lower[rows, : rows.stop] * scale[: rows.stop]
                strip *= scale[rows, None]
                np.add(strip, SUBNORMAL_OFFSET, out=matrix[rows, : rows.stop], casting="same_kind")
        upper, status = get_routine("potrf", matrix)(matrix.T, overwrite_a=True, clean=False)
        if status:
            raise IllConditionedError("the Gram matrix plus the noise is not positive definite in single precision")
        return scale[:, None], upper

    def solve_observed_system(self, rhs: Array) -> Array:
        scale, upper = self._scale_and_factor
        scaled_rhs = rhs * scale
        magnitudes = np.maximum(abs(scaled_rhs).max(axis=0), np.finfo(float).tiny)
        single_rhs = np.asfortranarray(scaled_rhs / magnitudes, np.float32)
        if rhs.shape[1] > MAX_TRSV_COLUMN_COUNT:
            solution = get_routine("potrs", upper)(upper, single_rhs)[0]
        else:
            trsv = get_routine("trsv", upper)
            solution = np.column_stack([trsv(upper, trsv(upper, column, trans=1)) for column in single_rhs.T])
        return solution * magnitudes * scale

    def release_memory(self) -> None:
        vars(self).pop("_scale_and_factor", None)
