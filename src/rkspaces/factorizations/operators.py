"""Products with the matrix of a system, for iterative solvers."""

from functools import cached_property

import numpy as np

from .._core.ridge.products import multiply_symmetric_rows
from .._resources import run_tasks, thread_limit
from ..kernels.base import Kernel
from ..kernels.multipole import accelerate_kernel
from ..linalg.arrays import merge_complex_columns, split_complex_columns
from ..multipole.planner import MIN_TOLERANCE, ProductSettings
from ..multipole.traversal import estimate_squared_row_norms
from ..records import Array
from .system import System

MIN_ROWS_PER_THREAD = 1000
MAX_TASK_MULTIPLICATION_COUNT = 1 << 29
"""A stored product is split into tasks that are worth a thread, and short enough for Ctrl-C."""

COARSE_SOLVE_ERROR = 5e-5
"""The relative residual that a solve with coarse multipole products reaches, so that three such solves give 1e-12."""

EXPECTED_PRODUCT_COUNT = 20


class MatrixFreeOperator:
    """The matrix of `system`, evaluated tile by tile in each product. Vectors have shape (n T, k)."""

    solve_error = 0.0
    """The relative residual that a solve with `multiply_matrix` can reach. A smaller one needs corrections."""

    is_stored = False
    """Whether the matrix is held in memory, so that its products are cheaper than those of `system`."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.observed_mask = system.observed_mask.reshape(-1, 1)
        self.noise = np.where(self.observed_mask, system.entry_noise.reshape(-1, 1), 0)

    def multiply_kernel(self, vectors: Array) -> Array:
        """Return K(X, X) `vectors`. The entries at the missing values are arbitrary."""
        return self.system.multiply_kernel(vectors.reshape(*self.system.shape, -1)).reshape(vectors.shape)

    def add_noise(self, kernel_product: Array, vectors: Array) -> Array:
        """Return `multiply_matrix(vectors)`, given `kernel_product` = `multiply_kernel(vectors)`."""
        return kernel_product * self.observed_mask + self.noise * vectors

    def multiply_matrix(self, vectors: Array) -> Array:
        """Return the matrix times `vectors`; both are zero at the missing values."""
        return self.add_noise(self.multiply_kernel(vectors), vectors)

    def multiply_accurately(self, vectors: Array, solve_error: float) -> Array:
        """Return the matrix times the solution `vectors`, with an error of `solve_error` times the right-hand side."""
        return self.multiply_matrix(vectors)

    def release_memory(self) -> None:
        """Free the large arrays, which are recomputed on the next use."""


class MultipoleOperator(MatrixFreeOperator):
    """The matrix of `system` by fast multipole products, which change a solve by about `COARSE_SOLVE_ERROR`.

    `multiply_accurately` gives the residuals that correct such solves. `column_count` is the expected number of real
    columns in a product.
    """

    solve_error = COARSE_SOLVE_ERROR

    def __init__(self, system: System, column_count: int) -> None:
        super().__init__(system)
        self._column_count = column_count

    @cached_property
    def _coarse_tolerance(self) -> float:
        """The product's tolerance: its error on a solution, which is at most rhs / noise, is then small beside rhs."""
        system = self.system

        def sum_squares(sample: Array, block: slice) -> Array:
            squares = abs(system.compute_gram(sample, system.X[block])) ** 2
            return (squares @ system.observed_mask[block].ravel()).reshape(len(sample), -1).sum(axis=0)

        row_norms = np.sqrt(estimate_squared_row_norms(sum_squares, system.X, len(system.X), system.output_count**2))
        noise_ratio = float((system.entry_noise.min(axis=0) / np.maximum(row_norms, np.finfo(float).tiny)).min())
        return COARSE_SOLVE_ERROR * min(noise_ratio, 1)

    @cached_property
    def _coarse_kernel(self) -> Kernel:
        tolerance = max(self._coarse_tolerance, MIN_TOLERANCE)
        settings = ProductSettings(tolerance, self._column_count, EXPECTED_PRODUCT_COUNT)
        return accelerate_kernel(self.system.kernel, settings)

    def multiply_kernel(self, vectors: Array) -> Array:
        return self._apply_kernel(self._coarse_kernel, vectors)

    def multiply_accurately(self, vectors: Array, solve_error: float) -> Array:
        tolerance = max(self._coarse_tolerance * solve_error / COARSE_SOLVE_ERROR, MIN_TOLERANCE)
        kernel = accelerate_kernel(self.system.kernel, ProductSettings(tolerance, vectors.shape[1]))
        return self.add_noise(self._apply_kernel(kernel, vectors), vectors)

    def release_memory(self) -> None:
        vars(self).pop("_coarse_kernel", None)

    def _apply_kernel(self, kernel: Kernel, vectors: Array) -> Array:
        system = self.system
        return kernel.apply_gram(system.X, system.X, vectors.reshape(*system.shape, -1)).reshape(vectors.shape)


class StoredOperator(MatrixFreeOperator):
    """The matrix of a real `system`, whose lower triangle is evaluated once."""

    is_stored = True

    @cached_property
    def lower(self) -> Array:
        """An array that holds the lower triangle on the observed entries."""
        return self.system.compute_lower_triangle()

    def multiply_kernel(self, vectors: Array) -> Array:
        return self.multiply_matrix(vectors) - self.noise * vectors

    def multiply_matrix(self, vectors: Array) -> Array:
        observed = vectors[self.system.observed_indices]
        lower = self.lower
        product = merge_complex_columns(
            _multiply_symmetric_matrix(lower, split_complex_columns(observed, lower)), observed
        )
        return self.system.scatter_observed_entries(np.ascontiguousarray(product)).reshape(vectors.shape)

    def release_memory(self) -> None:
        vars(self).pop("lower", None)


def _multiply_symmetric_matrix(lower: Array, columns: Array) -> Array:
    """Return A `columns` for the symmetric A with the triangle `lower`, in row blocks of equal area."""
    order = len(lower)
    vectors = np.ascontiguousarray(columns.T)
    thread_count = min(thread_limit(), order // MIN_ROWS_PER_THREAD)
    task_count = max(thread_count, order * columns.size // MAX_TASK_MULTIPLICATION_COUNT, 1)
    boundaries = (order * np.sqrt(np.arange(task_count + 1) / task_count)).astype(int)
    row_blocks = list(map(slice, boundaries, boundaries[1:]))
    contributions = run_tasks(lambda rows: multiply_symmetric_rows(lower, rows, vectors), row_blocks)
    return np.sum(contributions, axis=0).T
