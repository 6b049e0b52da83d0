"""A preconditioner for values and gradients at fewer points than inputs, under one radial kernel.

In units of the length scales the kernel is invariant under rotations, and the n points lie in a subspace of dimension
n. The derivatives orthogonal to it are independent of all other observations, and each has the same n x n covariance.
So a system of order n (d + 1) splits into one of order n (n + 1) and one of order n. The split is exact if the
derivatives at each point have equal noise in those units.
"""

import numpy as np

from ..kernels.differential import WithGradient
from ..kernels.multipole import SMOOTH_FAMILIES
from ..kernels.parameters import broadcast_to_inputs
from ..kernels.radial import Matern
from ..linalg.cholesky import compute_cholesky, solve_cholesky
from ..records import Array
from .preconditioners import RealPreconditioner
from .system import System


def find_radial_base(system: System) -> Matern | None:
    """Return k if `system` has one output, no missing value, and a multiple of `WithGradient(k)` for a Matern k."""
    terms = system.kernel.terms
    if len(terms) != 1 or system.output_count != system.X.shape[1] + 1 or not system.is_complete:
        return None
    atom = terms[0].atom
    if isinstance(atom, WithGradient) and type(atom.base) in SMOOTH_FAMILIES and system.kernel.is_real:
        return atom.base
    return None


def compute_derivative_noise(system: System, base: Matern) -> Array:
    """Return the (n, d) noise variances of the derivatives with respect to the inputs in units of the length scales."""
    return system.entry_noise[:, 1:] * broadcast_to_inputs(base.length_scale, system.X.shape[1]) ** 2


class GradientSubspacePreconditioner(RealPreconditioner):
    """The preconditioner of this module. It raises `numpy.linalg.LinAlgError` if a system is singular."""

    def __init__(self, system: System, base: Matern) -> None:
        self.system = system
        row_count, dimension = system.X.shape
        self._length_scales = broadcast_to_inputs(base.length_scale, dimension)[:, None]
        self._basis, triangle = np.linalg.qr((system.X - system.X[0]).T / self._length_scales)
        points = np.ascontiguousarray(triangle.T)
        amplitude = system.kernel.terms[0].matrix.item().real
        unit_base = Matern(base.nu)
        derivative_noise = compute_derivative_noise(system, base).mean(axis=1)
        noise = np.column_stack([system.entry_noise[:, 0], *[derivative_noise] * row_count])
        subspace_matrix = amplitude * WithGradient(unit_base).compute_gram(points)
        subspace_matrix[np.diag_indices_from(subspace_matrix)] += noise.ravel()
        self._subspace_factor = compute_cholesky(subspace_matrix, overwrite_a=True)
        complement_gram = -amplitude * unit_base.metric_scale * unit_base.compute_shape_tile(points, points, 1)
        self._complement_factor = compute_cholesky(complement_gram + np.diag(derivative_noise))

    def solve_observed_system(self, rhs: Array) -> Array:
        row_count, dimension = self.system.X.shape
        column_count = rhs.shape[1]
        blocks = rhs.reshape(row_count, dimension + 1, column_count)
        derivatives = blocks[:, 1:] * self._length_scales
        projections = self._basis.T @ derivatives
        subspace_rhs = np.concatenate([blocks[:, :1], projections], axis=1)
        subspace_solution = solve_cholesky(self._subspace_factor, subspace_rhs.reshape(-1, column_count))
        subspace_solution = subspace_solution.reshape(subspace_rhs.shape)
        complement_rhs = derivatives - self._basis @ projections
        complement_solution = solve_cholesky(self._complement_factor, complement_rhs.reshape(row_count, -1))
        gradient_coef = self._basis @ subspace_solution[:, 1:] + complement_solution.reshape(derivatives.shape)
        solution = np.concatenate([subspace_solution[:, :1], gradient_coef * self._length_scales], axis=1)
        return solution.reshape(rhs.shape)
