"""A design with its mixing matrix multiplied into its columns."""

import numpy as np

from ..records import Array
from .in_memory import InMemoryDesign


class CoupledDesign(InMemoryDesign):
    """The same linear map as a `separable` design, as one matrix of width T without mixing."""

    def __init__(self, separable: InMemoryDesign) -> None:
        super().__init__(separable.problem, separable.candidate_count, separable.dtype, separable.output_count)
        self._separable = separable

    def compute_columns(self, support: Array) -> Array:
        width = self._separable.width
        mixing = self._separable.mixing
        assert mixing is not None
        row_count = len(self.problem.Y)
        blocks = self._separable.compute_columns(support).reshape(row_count, width, len(support), width)
        columns = np.einsum("iujv,ab->iaujbv", blocks, mixing)
        return columns.reshape(row_count * self.output_count, len(support) * self.output_count)

    def apply_adjoint(self, values: Array) -> Array:
        return self._separable.apply_adjoint(values)

    def select_from_violators(self, violators: Array, max_count: int) -> Array:
        return self._separable.select_from_violators(violators, max_count)
