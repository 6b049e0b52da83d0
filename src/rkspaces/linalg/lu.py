"""Solves with a square matrix that need be neither symmetric nor definite."""

import math

import numpy as np
from scipy.linalg import lu_solve

from ..records import Array
from .arrays import EPS
from .blas import get_routine

MAX_RELATIVE_ERROR = 0.25
"""A matrix counts as singular if the estimated relative error of a solve exceeds this value."""

MIN_RECIPROCAL_CONDITION = 1e-300


class BalancedLU:
    """The LU factors of an equilibrated matrix, and the estimated `relative_error` of a solve with them."""

    def __init__(self, matrix: Array) -> None:
        magnitudes = abs(matrix)
        self._row_scale = np.sqrt(magnitudes.max(axis=1))[:, None]
        self._column_scale = np.sqrt(magnitudes.max(axis=0))[:, None]
        del magnitudes
        self.relative_error = math.inf
        if not (self._row_scale.all() and self._column_scale.all()):
            return
        balanced = np.divide(matrix, self._row_scale * self._column_scale.T, order="F")
        norm = abs(balanced).sum(axis=0).max()
        factors, pivots, status = get_routine("getrf", balanced)(balanced, overwrite_a=True)
        self._factorization = factors, pivots
        if not status:
            reciprocal_condition = get_routine("gecon", factors)(factors, norm)[0]
            self.relative_error = EPS / max(reciprocal_condition, MIN_RECIPROCAL_CONDITION)

    @property
    def is_invertible(self) -> bool:
        return self.relative_error <= MAX_RELATIVE_ERROR

    def solve_system(self, rhs: Array) -> Array:
        """Return inv(matrix) @ `rhs`."""
        return lu_solve(self._factorization, rhs / self._row_scale, check_finite=False) / self._column_scale

    def solve_transposed_system(self, rhs: Array) -> Array:
        """Return inv(matrix.T) @ `rhs`."""
        return lu_solve(self._factorization, rhs / self._column_scale, trans=1, check_finite=False) / self._row_scale
