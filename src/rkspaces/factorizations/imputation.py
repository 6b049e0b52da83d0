"""Coupled outputs with missing values, by conjugate gradients on the values that fill them.

With Q the inverse of the complete matrix and U the indicators of the missing values, P y = Q (y + U z) for the z that
makes the coefficients at the missing values vanish: (U* Q U) z = -U* Q y. The outputs of Q decouple, so an iteration
costs one solve without missing values. U* Q U is the precision of the missing values given the observed ones, which is
nearly diagonal unless many adjacent values are missing. Beside Q, the memory is O(n T).
"""

from functools import cached_property

import numpy as np

from .._progress import track_progress
from .._resources import memory_limit, split_range
from ..linalg.conjugate_gradients import ConjugateGradients
from ..records import Array
from .base import Capability, ConvergenceError, Factorization, LinearSolution
from .bordered import append_border
from .channels import ChannelFactorization
from .iterative import IterationSettings
from .system import WORK_ENTRY_COUNT, System

BYTES_PER_WORK_ENTRY = 256
"""The memory limit that is required for each entry of a block of right-hand sides."""

MIN_EXTRAPOLATED_FRACTION = 1 / 5
"""After this fraction of the iteration limit, the rate of convergence is extrapolated to abandon a slow solve."""


class ImputationFactorization(Factorization):
    """The solver of this module. `filled` factorizes `fill_missing_values(system)`, and has INVERSE_BLOCKS.

    The costs in `settings` are relative to the fastest direct factorization of `system`, which needs `direct_bytes`.
    Every solve reaches `settings.tolerance`, since the kernel amplifies a remaining coefficient at a missing value.
    """

    capabilities = frozenset({Capability.EXACT, Capability.APPEND_ROWS})

    def __init__(
        self, system: System, filled: ChannelFactorization, settings: IterationSettings, direct_bytes: int
    ) -> None:
        self.system = system
        self.filled = filled
        self.settings = settings
        self.direct_bytes = direct_bytes
        self.name = f"{filled.name} + imputation"
        self._missing_mask = ~system.observed_mask

    @cached_property
    def _conditional_variances(self) -> Array:
        """The (m, 1) reciprocals of the diagonal of U* Q U, which precondition the iteration."""
        decoupling = self.filled.decoupling
        rows = np.arange(len(self.system.X))[:, None]
        pieces = []
        for part, component in zip(decoupling.parts, self.filled.components):
            diagonal = component.compute_inverse_blocks(rows).diagonal(axis1=1, axis2=2).real
            pieces.append(np.repeat(diagonal[:, :, None], len(part.channels), axis=2))
        squared_unmixing = None if decoupling.unmixing is None else abs(decoupling.unmixing) ** 2
        return 1 / decoupling.join_channels(pieces, squared_unmixing)[self._missing_mask]

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        completed, iteration_count = self.impute_values(rhs, self.filled)
        return LinearSolution(self.clear_missing(self.filled.solve_system(completed).values), iteration_count)

    def clear_missing(self, values: Array) -> Array:
        """Return the (n, T, k) `values` with zeros at the missing entries."""
        return values * self.system.observed_mask[:, :, None]

    def impute_values(self, rhs: Array, inverse: Factorization) -> LinearSolution:
        """Return y + U z for each column y of `rhs`, where Q is `inverse`: `filled`, or its projection."""
        completed = self.clear_missing(rhs).astype(np.result_type(rhs, self.system.kernel.dtype), copy=False)
        max_entry_count = min(WORK_ENTRY_COUNT, memory_limit() // BYTES_PER_WORK_ENTRY)
        iteration_count = 0
        for columns in split_range(rhs.shape[2], max_entry_count // self.system.entry_count):
            iteration = self._run_iteration(completed[:, :, columns], inverse)
            completed[self._missing_mask, columns] = iteration.solution
            iteration_count = max(iteration_count, iteration.iteration_count)
        return LinearSolution(completed, iteration_count)

    def _run_iteration(self, observed: Array, inverse: Factorization) -> ConjugateGradients:
        missing_mask = self._missing_mask
        variances = self._conditional_variances
        max_iterations = self.settings.compute_iteration_limit(observed.shape[2])
        rhs = -inverse.solve_system(observed).values[missing_mask]
        iteration = ConjugateGradients(rhs, variances / variances.max(), self.settings.tolerance, max_iterations)
        direction = np.zeros(observed.shape, rhs.dtype)
        with track_progress("Imputing") as progress_bar:
            while iteration.is_running and not self._is_too_slow(iteration, max_iterations):
                iteration.update_direction(lambda residual: variances * residual)
                direction[missing_mask] = iteration.direction
                iteration.update_solution(inverse.solve_system(direction).values[missing_mask])
                progress_bar.advance(error=iteration.relative_residual)
        if not iteration.has_converged:
            raise ConvergenceError(
                f"conjugate gradients on {len(rhs):,} missing values did not converge: the relative residual is "
                f"{iteration.relative_residual:.0e} after {iteration.iteration_count} iterations"
            )
        return iteration

    def _is_too_slow(self, iteration: ConjugateGradients, max_iterations: int) -> bool:
        """Test whether a direct solver is available, and the rate so far cannot reach the tolerance in time."""
        elapsed_fraction = iteration.iteration_count / max_iterations
        if self.settings.max_cost == np.inf or elapsed_fraction < MIN_EXTRAPOLATED_FRACTION:
            return False
        return bool(iteration.relative_residual > self.settings.tolerance**elapsed_fraction)

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)
