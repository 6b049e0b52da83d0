"""The designs for any kernel: matrix-free, or with the Gram matrix stored in full or as one triangle."""

from functools import cached_property

import numpy as np

from ..data.problem import Problem
from ..kernels.base import Kernel
from ..linalg.arrays import expand_block_indices, stack_outputs
from ..linalg.blas import multiply_matrices
from ..records import Array
from ..vecchia.metric import compute_search_coordinates
from .diversity import label_near_duplicates, select_distant_points
from .half_gram import HalfGram
from .in_memory import InMemoryDesign


def split_mixing(kernel: Kernel) -> tuple[Kernel, Array | None]:
    """Return the kernel of G and the mixing matrix, as defined in `reduced`."""
    factors = kernel.split_separable()
    if factors is None or not factors[1].ndim:
        return kernel, None
    return factors


class KernelDesign(InMemoryDesign):
    """A matrix-free design that stores only the working set's columns. The candidates default to the inputs."""

    def __init__(self, kernel: Kernel, problem: Problem, centers: Array | None = None) -> None:
        self.kernel = kernel
        self.is_restricted = centers is not None
        self.centers = problem.X if centers is None else centers
        self.original_indices = problem.kept if centers is None else None
        self.base_kernel, mixing = split_mixing(kernel)
        width = self.base_kernel.get_block_size(problem.X.shape[1])
        super().__init__(problem, len(self.centers), self.base_kernel.dtype, width, mixing)

    def compute_columns(self, support: Array) -> Array:
        if self.base_kernel.is_hermitian:
            return self.base_kernel.compute_gram(self.centers[support], self.problem.X).conj().T
        return self.base_kernel.compute_gram(self.problem.X, self.centers[support])

    def apply_adjoint(self, values: Array) -> Array:
        return self.kernel.apply_adjoint(self.problem.X, self.centers, values)

    @cached_property
    def _length_scales(self) -> list[float | Array]:
        return [scale.value for scale in self.kernel.get_length_scales().values()]

    @cached_property
    def _has_input_maps(self) -> bool:
        """Whether a length scale divides other coordinates than the inputs themselves."""
        return any(scale.transforms for scale in self.kernel.get_length_scales().values())

    @cached_property
    def _scaled_centers(self) -> Array:
        """The candidates in units of the shortest length scale of each input, if the kernel is anisotropic."""
        if self._has_input_maps:
            return compute_search_coordinates(self.kernel, self.centers)
        anisotropic_scales = [scale for scale in self._length_scales if np.shape(scale) == self.centers.shape[1:]]
        return self.centers / np.min(anisotropic_scales, axis=0) if anisotropic_scales else self.centers

    @cached_property
    def duplicate_labels(self) -> Array | None:
        if self._has_input_maps:  # a term without a length scale may distinguish points with equal images
            return label_near_duplicates(np.hstack([self.centers, self._scaled_centers]), 1.0)
        min_length_scale = min((np.min(scale) for scale in self._length_scales), default=0)
        return label_near_duplicates(self.centers, min_length_scale)

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        return select_distant_points(self._scaled_centers, violators, max_count)


class StoredDesign(KernelDesign):
    """A design that computes G once and stores it."""

    @cached_property
    def _adjoint_gram(self) -> Array:
        """G*, in which the columns of a candidate are contiguous rows."""
        X = self.problem.X
        centers = None if self.centers is X else self.centers
        if not self.base_kernel.is_hermitian:
            return self.base_kernel.compute_gram(X, centers).conj().T
        return self.base_kernel.compute_gram(X) if centers is None else self.base_kernel.compute_gram(centers, X)

    def compute_columns(self, support: Array) -> Array:
        return self._adjoint_gram[expand_block_indices(support, self.width)].conj().T

    def apply_adjoint(self, values: Array) -> Array:
        return self.apply_mixing_adjoint(multiply_matrices(self._adjoint_gram, stack_outputs(values, self.width)))


class HalfStoredDesign(KernelDesign):
    """A design that stores one triangle of a real symmetric G. The candidates are the inputs."""

    @cached_property
    def _half_gram(self) -> HalfGram:
        return HalfGram(self.base_kernel, self.centers)

    def apply_adjoint(self, values: Array) -> Array:
        return self.apply_mixing_adjoint(self._half_gram.multiply_values(stack_outputs(values, self.width)))
