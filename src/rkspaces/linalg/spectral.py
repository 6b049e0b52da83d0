"""Solves with `amplitude * A + shift * I` from the eigenpairs of a Hermitian matrix A."""

from typing import NamedTuple

from ..records import Array
from .blas import multiply_matrices


class Spectrum(NamedTuple):
    """The (r,) eigenvalues and the (N, r) eigenvectors V of a Hermitian matrix.

    The methods solve g systems at once. `amplitudes` and `shifts` are scalars or have shape (g,). A right-hand side
    has shape (N, g, k), or (N, 1, k) if the systems share it.
    """

    values: Array
    vectors: Array

    def invert_eigenvalues(self, amplitudes: Array | float, shifts: Array | float) -> Array:
        """Return 1 / (amplitude * eigenvalue + shift), with shape (r, g)."""
        return 1 / (self.values[:, None] * amplitudes + shifts)

    def project_rhs(self, rhs: Array) -> Array:
        """Return V* `rhs`."""
        return _multiply_leading_axis(self.vectors.conj().T, rhs)

    def combine_vectors(self, coordinates: Array) -> Array:
        """Return V `coordinates`."""
        return _multiply_leading_axis(self.vectors, coordinates)

    def solve_projected_system(self, projected: Array, amplitudes: Array | float, shifts: Array | float) -> Array:
        """Return the (N, g, k) solutions for the right-hand side whose `project_rhs` is `projected`."""
        inverse_values = self.invert_eigenvalues(amplitudes, shifts)
        return self.combine_vectors(inverse_values[:, :, None] * projected)

    def solve_shifted(self, rhs: Array, amplitudes: Array | float, shifts: Array | float) -> Array:
        """Return V diag(1 / (amplitude * values + shift)) V* `rhs`, with shape (N, g, k)."""
        return self.solve_projected_system(self.project_rhs(rhs), amplitudes, shifts)


def _multiply_leading_axis(matrix: Array, array: Array) -> Array:
    product = multiply_matrices(matrix, array.reshape(len(array), -1))
    return product.reshape(len(matrix), *array.shape[1:])
