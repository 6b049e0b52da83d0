"""The squared loss of a first-order Markov kernel, reduced to its knots."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.series.chain import Saddle
from ..linalg.blas import multiply_matrices
from ..records import Array


@dataclass(frozen=True, eq=False)
class KnotProblem:
    """The arrays of `_core.series.chain`, in which a complex output is two real columns.

    The coefficients enter as `sigma` (s, 1) * coef `matrix`^T. `rhs` has one row for each knot and a last row for the
    intercept, as do the knot values of a solution.
    """

    decay_complements: Array
    mass: Array
    causal: bool
    border: Array
    corner: Array | None
    rhs: Array
    sigma: Array
    matrix: Array
    dtype: np.dtype[Any]

    @cached_property
    def saddle(self) -> Saddle:
        """The compiled saddle-point system."""
        return Saddle(self.decay_complements, self.mass, self.causal, self.border, self.corner)

    def multiply_outputs(self, values: Array, matrix: Array | None) -> Array:
        """Multiply real-viewed rows by a `matrix` on the outputs, where None is the identity."""
        return values if matrix is None else multiply_matrices(values.view(self.dtype), matrix).view(float)
