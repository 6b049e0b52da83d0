"""The statement of an exact ridge problem."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...data.conversion import copy_readonly
from ...data.problem import Problem
from ...data.statistics import compute_weighted_means
from ...factorizations.planner import DEFAULT_COST_MODEL, CostModel
from ...factorizations.system import System
from ...kernels.base import Kernel
from ...kernels.differential import WithGradient
from ...linalg.arrays import compute_column_inner_products
from ...records import Array
from .scaling import compute_common_scale, compute_target_scales, is_in_range, label_coupled_outputs

RESIDUAL_TOL = 1e-6
"""A solution whose residual exceeds this fraction of the targets is refused."""
REFINEMENT_TOL = 1e-11
"""Iterative refinement stops at a residual of this fraction of the targets."""

KERNEL_SCALE_SAMPLE_SIZE = 10_000
"""The number of rows from which the mean of K(x, x) is estimated."""


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """The data `problem` under a `kernel`. With a `stride` above 1, each output is followed by its derivatives.

    `solve_tol` is the tolerance of an iterative solve; None requests the accuracy of a direct solve.
    """

    kernel: Kernel
    problem: Problem
    stride: int = 1
    residual_tol: float = RESIDUAL_TOL
    refinement_tol: float = REFINEMENT_TOL
    solve_tol: float | None = None
    cost_model: CostModel = DEFAULT_COST_MODEL

    def __post_init__(self) -> None:
        """Copy an X that may be the caller's memory, since the factorization and the function keep it."""
        if not self.problem.X.flags.owndata:
            object.__setattr__(self, "problem", replace(self.problem, X=copy_readonly(self.problem.X)))

    @property
    def lifted_kernel(self) -> Kernel:
        """The kernel of the columns of Y."""
        return lift_kernel(self.kernel, self.stride)

    @cached_property
    def value_mask(self) -> Array:
        """The mask of the columns of Y that are not derivatives."""
        return np.arange(self.problem.Y.shape[1]) % self.stride == 0

    @cached_property
    def intercept_mask(self) -> Array:
        """The mask of the columns of Y that have an intercept."""
        return self.value_mask if self.problem.intercept else np.zeros(self.problem.Y.shape[1], bool)

    def build_system(self, reg: float) -> System:
        """Build the linear system of the fit at `reg`."""
        return System.from_problem(self.lifted_kernel, self.problem, reg * self.problem.total_weight)

    def center_targets(self) -> tuple[Array, Array]:
        """Return Y minus the weighted means of the columns that have an intercept, and those means."""
        Y = self.problem.Y
        weights = self.problem.weights
        if not self.problem.intercept:
            return Y, np.zeros(Y.shape[1])
        means = compute_weighted_means(Y, weights) * self.intercept_mask
        if self.problem.has_shared_weights:
            return Y - means, means
        return np.where(self.problem.entry_weights > 0, Y - means, 0), means

    def compute_kernel_scale(self) -> float:
        """Return the weighted mean of K(x, x), which bounds the `reg` at which shrinkage begins; 1 if it is zero."""
        rows = slice(None, None, len(self.problem.X) // KERNEL_SCALE_SAMPLE_SIZE + 1)
        weights = self.problem.entry_weights[rows]
        variances = self.build_system(1.0).compute_prior_variance(self.problem.X[rows])
        scale = (weights * variances).sum(axis=0).max() / weights.max(axis=1).sum()
        return float(scale) if scale > 0 else 1.0

    def find_target_scales(self) -> Array | None:
        """Return a divisor for each column of Y whose squares would underflow or overflow, or None if none would."""
        Y = self.problem.Y
        with np.errstate(all="ignore"):
            squared_norms = compute_column_inner_products(Y, Y).tolist()
        if is_in_range(min(squared_norms) ** 0.5) and is_in_range(max(squared_norms) ** 0.5):
            return None
        labels = label_coupled_outputs(self.kernel, Y.shape[1] // self.stride, self.problem.X.shape[1])
        scales = compute_target_scales(abs(Y).max(axis=0), labels.repeat(self.stride))
        return None if (scales == 1).all() else scales

    def divide_targets(self, scales: Array | float) -> RidgeProblem:
        """Return the problem with Y / `scales` as its targets."""
        return replace(self, problem=replace(self.problem, Y=self.problem.Y / scales))

    def normalize_targets(self) -> tuple[RidgeProblem, float]:
        """Divide all targets by one scale that keeps squared errors in range. Return that problem and the scale."""
        scale = compute_common_scale(abs(self.problem.Y).max(axis=0))
        return self if scale == 1 else self.divide_targets(scale), scale


def lift_kernel(kernel: Kernel, stride: int) -> Kernel:
    """Return the kernel of `stride` observations for each output: its value, and above 1 its derivatives."""
    return kernel if stride == 1 else WithGradient(kernel)
