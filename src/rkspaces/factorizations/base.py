"""The interface of a factorization of a ridge system."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from .._resources import require_memory
from ..linalg.arrays import compute_column_inner_products
from ..linalg.blas import multiply_matrices
from ..records import Array, IllConditionedError
from .gradient import KernelGradient
from .system import System

QUADRATIC_FORM_TOLERANCE = 1e-9
"""The relative residual of an iterative solve for b* P b, whose error is of second order in that residual."""


class Capability(StrEnum):
    """A property or an optional method that a factorization declares and a workload may require."""

    EXACT = "exact"
    """It solves the given system to rounding error, not an approximation of that system."""
    DIRECT = "direct"
    """It solves without iteration, so it never raises `ConvergenceError`."""
    LOG_DETERMINANT = "compute_log_determinant"
    INVERSE_BLOCKS = "compute_inverse_blocks"
    GRADIENT = "compute_gradient"
    APPEND_ROWS = "append_rows"


DIRECT_CAPABILITIES = frozenset(Capability) - {Capability.GRADIENT}
"""The capabilities of a Cholesky factorization."""

LIKELIHOOD_CAPABILITIES = frozenset(
    {Capability.EXACT, Capability.DIRECT, Capability.LOG_DETERMINANT, Capability.GRADIENT}
)
"""The capabilities that the exact marginal likelihood and its gradient require."""


class ConvergenceError(IllConditionedError):
    """An iterative solve did not reach its tolerance within its iteration limit."""


class UnsupportedWorkloadError(NotImplementedError):
    """No factorization has the required capabilities at this problem size."""


class LinearSolution(NamedTuple):
    """The (n, T, k) `values` of a solve, and its `iteration_count`, which is 0 for a direct solve."""

    values: Array
    iteration_count: int = 0


class Factorization(ABC):
    """P, the inverse of the matrix of a `System` on the observed entries, extended by zeros at the missing values.

    A subclass sets `system`, `name` and `capabilities`, and defines `solve_system` and the method of each capability
    that it declares. It raises `IllConditionedError` if it cannot be built, and never switches to another algorithm:
    that is the planner's decision. Arguments are not modified, and may be complex for a real kernel.
    """

    system: System
    capabilities: frozenset[Capability]

    name: str
    """The value of `report.solver`."""

    components: Sequence[Factorization] = ()
    """The factorizations that this one is composed of."""

    needs_residual_check = True
    """Whether a fit computes its residual, with one `multiply_kernel`, and refines the solution if necessary."""

    @abstractmethod
    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        """Return P `rhs` for `rhs` of shape (n, T, k), whose entries at missing values are finite and are ignored.

        An iterative solve stops at the relative residual `tolerance`, by default that of a direct solve.
        """

    @classmethod
    def solve_batch(
        cls, factorizations: Sequence[Self], rhs_list: Sequence[Array], tolerance: float | None
    ) -> list[LinearSolution]:
        """Call `solve_system` on each of `factorizations`. A subclass overrides this to share work between them."""
        pairs = zip(factorizations, rhs_list, strict=True)
        return [factorization.solve_system(rhs, tolerance=tolerance) for factorization, rhs in pairs]

    def multiply_kernel(self, coef: Array) -> Array:
        """Return K(X, X) `coef` at the observed entries, for `coef` of shape (n, T) or (n, T, k)."""
        return self.system.multiply_kernel(coef)

    def factor_quadratic_form(self, columns: Array, tolerance: float | None = None) -> tuple[Array, Array]:
        """Return (left, right) with left* right = `columns`* P `columns`, for `columns` of shape (n T, k)."""
        solution = self.solve_system(columns.reshape(*self.system.shape, -1), tolerance=tolerance)
        return columns, solution.values.reshape(columns.shape)

    def compute_schur_complement(self, Z: Array) -> Array:
        """Return K(Z, Z) - K(Z, X) P K(X, Z) for m points `Z`, with shape (m T, m T)."""
        system = self.system
        byte_count = 2 * system.kernel.dtype.itemsize * system.entry_count * len(Z) * system.output_count
        require_memory(byte_count, f"the covariance of {len(Z):,} points", "take fewer points, or use std")
        left, right = self.factor_quadratic_form(system.compute_gram(system.X, Z))
        return system.compute_gram(Z) - multiply_matrices(left.conj().T, right)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        """Return the diagonal of `compute_schur_complement`, with shape (m, T)."""
        system = self.system
        diagonal = system.compute_prior_variance(Z)
        for rows in system.split_queries(len(Z)):
            left, right = self.factor_quadratic_form(system.compute_gram(system.X, Z[rows]), QUADRATIC_FORM_TOLERANCE)
            diagonal[rows] -= compute_column_inner_products(left, right).reshape(-1, system.output_count)
        return diagonal

    @classmethod
    def compute_batch_schur_diagonals(cls, factorizations: Sequence[Self], Z: Array) -> list[Array]:
        """Call `compute_schur_diagonal` on each of `factorizations`. A subclass overrides this to share work."""
        return [factorization.compute_schur_diagonal(Z) for factorization in factorizations]

    def compute_log_determinant(self) -> float:
        """Return the logarithm of the determinant of the matrix."""
        raise self._build_capability_error(Capability.LOG_DETERMINANT)

    def compute_inverse_blocks(self, rows: Array) -> Array:
        """Return the (g, s T, s T) diagonal blocks of P on g groups of s `rows` each, given with shape (g, s)."""
        raise self._build_capability_error(Capability.INVERSE_BLOCKS)

    def compute_gradient(self, rhs: Array, count: float) -> KernelGradient:
        """Return the gradient of `count` * log det + sum_k b_k* P b_k, where b_k are the columns of (n, T, k) `rhs`.

        `rhs` must be real if the kernel is. The factorization may be overwritten, so this must be its last use.
        """
        raise self._build_capability_error(Capability.GRADIENT)

    def append_rows(self, system: System) -> Factorization | None:
        """Return a factorization of `system`, which has further rows, or None if they do not fit the structure."""
        raise self._build_capability_error(Capability.APPEND_ROWS)

    def iterate_tree(self) -> Iterator[Factorization]:
        """Yield this factorization and, recursively, its components."""
        yield self
        for component in self.components:
            yield from component.iterate_tree()

    def _build_capability_error(self, capability: Capability) -> UnsupportedWorkloadError:
        return UnsupportedWorkloadError(f"the {self.name!r} factorization lacks the capability {capability.name}")


def intersect_capabilities(components: Sequence[Factorization]) -> frozenset[Capability]:
    """Return the capabilities that a composite factorization inherits from its `components`."""
    return DIRECT_CAPABILITIES.intersection(*(component.capabilities for component in components))


def solve_systems(
    factorizations: Sequence[Factorization], rhs_list: Sequence[Array], tolerance: float | None = None
) -> list[LinearSolution]:
    """Solve each factorization for its right-hand side, in one batch for each class."""
    if len(factorizations) == 1:
        return [factorizations[0].solve_system(rhs_list[0], tolerance=tolerance)]

    def solve_one_batch(batch: list[Factorization], indices: list[int]) -> list[LinearSolution]:
        return batch[0].solve_batch(batch, [rhs_list[index] for index in indices], tolerance)

    return _map_batches(factorizations, solve_one_batch)


def compute_schur_diagonals(factorizations: Sequence[Factorization], Z: Array) -> list[Array]:
    """Return `compute_schur_diagonal` of each factorization, in one batch for each class."""
    return _map_batches(factorizations, lambda batch, _: batch[0].compute_batch_schur_diagonals(batch, Z))


def _map_batches[Result](
    factorizations: Sequence[Factorization], process_batch: Callable[[list[Factorization], list[int]], list[Result]]
) -> list[Result]:
    """Call `process_batch` on the factorizations of each class and their indices; return the results in order."""
    indices_by_class: dict[type, list[int]] = defaultdict(list)
    for index, factorization in enumerate(factorizations):
        indices_by_class[type(factorization)].append(index)
    results: dict[int, Result] = {}
    for indices in indices_by_class.values():
        batch = [factorizations[index] for index in indices]
        results.update(zip(indices, process_batch(batch, indices), strict=True))
    return [results[index] for index in range(len(factorizations))]
