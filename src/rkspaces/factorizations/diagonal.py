"""The factorization of a system whose kernel is zero."""

import numpy as np

from ..records import Array
from .base import DIRECT_CAPABILITIES, Factorization, LinearSolution
from .system import System


class DiagonalFactorization(Factorization):
    """The pseudoinverse of diag(noise): an entry with zero noise gets the coefficient 0."""

    name = "diagonal"
    capabilities = DIRECT_CAPABILITIES

    def __init__(self, system: System) -> None:
        self.system = system
        self._precision = np.divide(1, system.noise, out=np.zeros(system.noise.shape), where=system.noise > 0)

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        return LinearSolution(rhs * self._precision[:, :, None])

    def compute_log_determinant(self) -> float:
        return float(np.log(self.system.observed_noise).sum())

    def compute_inverse_blocks(self, rows: Array) -> Array:
        diagonals = np.broadcast_to(self._precision, self.system.shape)[rows].reshape(len(rows), -1)
        return diagonals[:, :, None] * np.eye(diagonals.shape[1])

    def compute_schur_diagonal(self, Z: Array) -> Array:
        return np.zeros((len(Z), self.system.output_count))

    def compute_schur_complement(self, Z: Array) -> Array:
        order = len(Z) * self.system.output_count
        return np.zeros((order, order))

    def append_rows(self, system: System) -> Factorization:
        return DiagonalFactorization(system)
