"""The validation of a ridge penalty on held-out rows."""

from ..kernels.base import Kernel
from ..records import Validation
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.validation import solve_validated
from .fitting import plan_size
from .training import TrainingSet


def validate_alpha(kernel: Kernel, training: TrainingSet) -> tuple[float, Validation, TrainingSet]:
    """Return the best `reg` and the validation curve on an affordable sample of `training`, and that sample."""
    size_plan = plan_size(kernel, training.problem)
    sample = training if size_plan.has_linear_cost else training.sample_rows(size_plan.search_row_count)
    assert sample.plan is not None
    solution = solve_validated(RidgeProblem(kernel, sample.problem), sample.plan)
    assert solution.report.validation is not None
    return solution.reg, solution.report.validation, sample


def convert_reg_to_alpha(reg: float, sample: TrainingSet, training: TrainingSet) -> float:
    """Return the alpha for `training` that corresponds to `reg` on its `sample`."""
    sample_weight = sample.problem.total_weight
    if not training.holds_out_blocks:
        return reg * sample_weight
    # The best alpha is independent of the row count for independent errors, and proportional to it if each block
    # shares one error. The geometric mean is within a factor of 2 of both.
    return reg * sample_weight**0.5 * training.problem.total_weight**0.5


def select_alpha(kernel: Kernel, training: TrainingSet) -> float:
    """Return the `KernelRidge` alpha, reg W, with the lowest validation error."""
    if training.plan is None:
        return 1.0
    reg, _, sample = validate_alpha(kernel, training)
    return convert_reg_to_alpha(reg, sample, training)
