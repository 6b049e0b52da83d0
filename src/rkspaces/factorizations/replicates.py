"""The factorization of a system with repeated inputs, from that of its distinct points.

Let E map each point to its rows, D be the diagonal of the precisions 1 / noise, and F = D E inv(E* D E) hold each row's
fraction of its point's precision. The merged system has the noise inv(E* D E) and the inverse Q. Then
P = D (I - E F*) + F Q F*: the scatter about the weighted means F* y is noise alone, and independent of those means.
"""

import numpy as np

from ..data.replicates import Replicates
from ..records import Array
from .base import Factorization, LinearSolution
from .bordered import append_border
from .gradient import KernelGradient
from .system import System


def merge_replicates(system: System, replicates: Replicates) -> System:
    """Return the system of the weighted means at each distinct point. The noise of `system` must be positive."""
    min_noise = replicates.reduce_rows(system.noise, np.minimum)
    # Relative precisions cannot overflow, and their sum is exact for equal noise, which preserves a Kronecker form.
    relative_precisions = _divide_observed_entries(min_noise[replicates.inverse], system.noise)
    noise = min_noise / np.maximum(replicates.reduce_rows(relative_precisions), 1)
    return System(system.kernel, replicates.points, system.output_count, noise)


def compute_precision_fractions(system: System, merged: System, replicates: Replicates) -> Array:
    """Return the (n, T, 1) or (n, 1, 1) weight of each observation in the mean at its point."""
    return _divide_observed_entries(merged.noise[replicates.inverse], system.noise)[:, :, None]


def _divide_observed_entries(numerator: Array, noise: Array) -> Array:
    """Return `numerator` / `noise`, with zeros at the missing values."""
    return np.divide(numerator, noise, out=np.zeros(noise.shape), where=noise < np.inf)


class ReplicateFactorization(Factorization):
    """P from a `base` factorization of `merge_replicates(system, replicates)`, in O(n) further operations."""

    def __init__(self, base: Factorization, system: System, replicates: Replicates) -> None:
        self.system = system
        self.base = base
        self.name = f"{self.base.name} + replicates"
        self.components = (self.base,)
        self.capabilities = self.base.capabilities
        self._replicates = replicates
        self._precisions = 1 / system.noise[:, :, None]
        self._fractions = compute_precision_fractions(system, base.system, replicates)

    def _split_rhs(self, rhs: Array) -> tuple[Array, Array]:
        """Return the (m, T, k) weighted means of `rhs`, and the (n, T, k) deviations from them times D."""
        replicates = self._replicates
        means = replicates.reduce_rows(self._fractions * rhs)
        deviations = rhs - means[replicates.inverse]
        # A second pass makes the sum at each point vanish relative to the deviations, and not only to the means.
        deviations -= replicates.reduce_rows(self._fractions * deviations)[replicates.inverse]
        return means, deviations * self._precisions

    def compute_means(self, rhs: Array) -> Array:
        """Return the right-hand side of `base` that corresponds to `rhs`."""
        return self._split_rhs(rhs)[0]

    def _distribute_solution(self, merged_solution: Array) -> Array:
        return self._fractions * merged_solution[self._replicates.inverse]

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        means, scatter_solution = self._split_rhs(rhs)
        merged_solution, iteration_count = self.base.solve_system(means, tolerance=tolerance)
        return LinearSolution(scatter_solution + self._distribute_solution(merged_solution), iteration_count)

    def multiply_kernel(self, coef: Array) -> Array:
        return self.base.multiply_kernel(self._replicates.reduce_rows(coef))[self._replicates.inverse]

    def compute_schur_complement(self, Z: Array) -> Array:
        return self.base.compute_schur_complement(Z)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        return self.base.compute_schur_diagonal(Z)

    def compute_log_determinant(self) -> float:
        scatter_term = np.log(self.system.observed_noise).sum() - np.log(self.base.system.observed_noise).sum()
        return self.base.compute_log_determinant() + float(scatter_term)

    def compute_inverse_blocks(self, rows: Array) -> Array:
        system = self.system
        points = self._replicates.inverse[rows]
        # Read the entries of a point that a group repeats at its first occurrence, where those of the base are valid.
        indices = system.expand_rows(np.argmax(points[:, :, None] == points[:, None, :], axis=2))
        groups = np.arange(len(rows))[:, None, None]
        merged_blocks = self.base.compute_inverse_blocks(points)[groups, indices[:, :, None], indices[:, None, :]]
        fractions, precisions = (
            np.broadcast_to(values[:, :, 0], system.shape)[rows].reshape(len(rows), -1, 1)
            for values in (self._fractions, self._precisions)
        )
        replicate_mask = indices[:, :, None] == indices[:, None, :]
        scatter_blocks = precisions * (np.eye(indices.shape[1]) - replicate_mask * fractions.mT)
        return scatter_blocks + fractions * merged_blocks * fractions.mT

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        means, scatter_solution = self._split_rhs(rhs)
        mean_solution = self._distribute_solution(self.base.solve_system(means).values)
        terms, merged_gradient = self.base.compute_gradient(means, count)
        fractions = self._fractions[:, :, 0]
        noise_gradient = fractions**2 * merged_gradient[self._replicates.inverse]
        noise_gradient += count * self._precisions[:, :, 0] * (1 - fractions)
        noise_gradient -= np.vecdot(scatter_solution, scatter_solution + 2 * mean_solution).real
        return KernelGradient(terms, noise_gradient)

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)
