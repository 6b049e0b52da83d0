"""The inner solvers "semismooth" and "general": semismooth Newton, for separable outputs and for any problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._core.lasso import semismooth as core
from ..._progress import track_items
from ..._resources import memory_limit, require_memory, split_range
from ...designs.base import Solution
from ...designs.in_memory import InMemoryDesign
from ...designs.reduced import ReducedProblem, is_diagonal
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms, unstack_outputs
from ...linalg.blas import multiply_matrices
from ...records import Array
from .losses import LossFunction, NormLoss, divide_by_weights
from .real_form import count_real_parts
from .semismooth_form import OperatorForm, build_reduced_form, build_row_form, copy_as_real, lift_reduced_dual
from .smoothed import SmoothedIteration, prefers_smoothing
from .subproblem import Subproblem

MIN_ITERATIVE_OUTPUTS = 4
"""With fewer outputs, factorizing the coupled system costs less than conjugate gradients."""

OUTPUT_BATCH_SIZE = 16
"""This number of independent outputs amortizes the setup of a solve, and adds few Newton steps."""

SQUARED_LOSS_STEP_FACTOR = 30
GENERAL_LOSS_STEP_FACTOR = 2
VIOLATION_EXPONENT = 0.75
"""The first step length sigma is a factor times (mean row size / threshold) / violation^exponent."""

MIN_VIOLATION = 1e-3
"""A lower bound on the violation in that formula, which limits the first step from a nearly optimal start."""

COLD_START_STEP = 10
"""The first sigma if all coefficients are zero, relative to tau."""

DUAL_STEP_RATIO = 0.3
"""The first proximal weight rho on the dual point, relative to tau."""

SHARED_MATRIX_COUNT = 4
"""The number of s x s work matrices that do not grow with the number of outputs."""

WEIGHT_ARRAY_COUNT = 3
"""The number of arrays of the size of the weight matrix W."""


def compute_max_violation(relative_scores: Array, active_mask: Array) -> float:
    """Return the largest violation of the optimality conditions by scores / threshold, and at least MIN_VIOLATION."""
    excess = relative_scores - 1
    return max(float(np.where(active_mask, abs(excess), excess).max()), MIN_VIOLATION)


def has_independent_outputs(subproblem: Subproblem, reduced: ReducedProblem) -> bool:
    """Return whether the problem is a separate lasso for each output."""
    return subproblem.p == 1 and reduced.width == 1 and reduced.mixing_diagonal is not None


class SemismoothSolver:
    """The solver `name`, which is "semismooth", "general", or None for the first of these that supports the problem.

    For a loss other than the squared loss, each solve starts from the previous dual point and intercept.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name = name
        self._may_smooth = name is None
        self._previous_dual: Array | None = None
        self._previous_intercept: Array | None = None

    def __call__(self, subproblem: Subproblem, reduced: ReducedProblem | None = None) -> Solution:
        design = subproblem.design
        if subproblem.loss is None:
            reduced = reduced or design.reduce_problem(subproblem.support, subproblem.use_qr)
            is_batched = design.output_count > OUTPUT_BATCH_SIZE and has_independent_outputs(subproblem, reduced)
            solve_reduced = self._solve_output_batches if is_batched else self._solve_squared_loss
            return solve_reduced(subproblem, reduced)
        assert isinstance(design, InMemoryDesign)
        solution = self._solve_by_smoothing(subproblem, design) if self._may_smooth else None
        return solution or self._solve_general_loss(subproblem, design, subproblem.loss)

    def _solve_by_smoothing(self, subproblem: Subproblem, design: InMemoryDesign) -> Solution | None:
        """Return the solution of `smoothed`, or None if it does not apply or fails. A failure disables it."""
        if not prefers_smoothing(subproblem):
            return None
        solution = SmoothedIteration(subproblem, design, self._previous_intercept, self).compute_solution()
        if solution is None:
            self._may_smooth = False
        else:
            self._previous_dual = divide_by_weights(solution.dual, design.problem.weights).copy()
            self._previous_intercept = solution.intercept
        return solution

    def _solve_squared_loss(self, subproblem: Subproblem, reduced: ReducedProblem) -> Solution:
        coef, solver_name, dual = self._iterate_squared_loss(subproblem, reduced)
        return Solution(coef, solver_name, lift_reduced_dual(reduced, dual))

    def _iterate_squared_loss(self, subproblem: Subproblem, reduced: ReducedProblem) -> tuple[Array, str, Array]:
        """Return the coefficients, the name of the solver, and the dual point of `build_reduced_form`."""
        dtype = subproblem.design.dtype
        form = build_reduced_form(reduced, dtype)
        problem = _SemismoothProblem(subproblem, form, None, subproblem.threshold, self._name)
        coef = copy_as_real(subproblem.coef, dtype)
        dual = form.Y - problem.operator.compute_product(coef)
        coef = problem.compute_coef(coef, dual, float(abs(dual).max()))
        return coef.view(dtype), problem.solver_name, dual.view(dtype)

    def _solve_output_batches(self, subproblem: Subproblem, reduced: ReducedProblem) -> Solution:
        """Solve independent outputs a few at a time, since the Newton steps of a joint solve grow with their number."""
        coef = np.zeros(subproblem.coef.shape, subproblem.design.dtype)
        dual = np.zeros((max(len(block.factor) for block in reduced.blocks), coef.shape[1]), coef.dtype)
        for outputs in track_items(split_range(coef.shape[1], OUTPUT_BATCH_SIZE), "Batches of outputs"):
            batch = replace(subproblem, coef=subproblem.coef[:, outputs])
            coef[:, outputs], name, batch_dual = self._iterate_squared_loss(batch, reduced.select_columns(outputs))
            dual[: len(batch_dual), outputs] = batch_dual[: len(dual)]
        return Solution(coef, name, lift_reduced_dual(reduced, dual))

    def _solve_general_loss(self, subproblem: Subproblem, design: InMemoryDesign, loss: LossFunction) -> Solution:
        data = design.problem
        dtype = design.dtype
        support = subproblem.support
        coef = subproblem.coef
        if not len(support) and not data.intercept:
            return Solution(coef, self._name or "general")
        mean_weight = design.total_weight / len(data.Y)
        weights = data.entry_weights / mean_weight
        form, column_means = build_row_form(design, support, weights)
        loss_map = loss.build_proximal_map(weights, count_real_parts(dtype))
        problem = _SemismoothProblem(subproblem, form, loss_map, subproblem.threshold / mean_weight, self._name)

        def compute_intercept_shift(coef: Array) -> Array:
            """Return the intercept for the centered columns and targets, minus the original intercept."""
            mean_values = multiply_matrices(column_means, design.apply_mixing(coef))
            return unstack_outputs(mean_values, design.width)[0] - design.output_means

        residual, intercept = design.compute_residual(support, Solution(coef, intercept=self._previous_intercept))
        subgradient = copy_as_real(loss.compute_subgradient(residual, data.weights) * (weights > 0), dtype)
        dual = subgradient if self._previous_dual is None else self._previous_dual
        dual_scale = float(max(abs(dual).max(), abs(subgradient).max()))
        if data.intercept:
            coef = np.vstack([coef, intercept + compute_intercept_shift(coef)])
        coef = problem.compute_coef(copy_as_real(coef, dtype), dual, dual_scale).view(dtype)
        if data.intercept:
            intercept = coef[-1] - compute_intercept_shift(coef[:-1])
            coef = coef[:-1]
        self._previous_dual = dual
        self._previous_intercept = intercept
        return Solution(coef, problem.solver_name, data.entry_weights * dual.view(dtype), intercept)


@dataclass(frozen=True)
class _SemismoothProblem:
    """The input of one call of the compiled iteration. `loss_map` is None for the squared loss."""

    subproblem: Subproblem
    form: OperatorForm
    loss_map: core.ProximalMap | None
    threshold: float
    requested_solver: str | None

    @property
    def _block_size(self) -> int:
        """The number of real residuals that the loss couples."""
        return 1 if self.loss_map is None else self.loss_map.block_size

    @cached_property
    def _has_separable_design(self) -> bool:
        """Whether the design is real and does not couple the outputs."""
        mixing = self.form.mixing
        is_dense = self.form.matrix_indices is None
        return not is_dense and is_diagonal(mixing) and len(mixing) == self.subproblem.coef.shape[1]

    @cached_property
    def _uses_conjugate_gradients(self) -> bool:
        loss = self.subproblem.loss
        is_smooth_norm = isinstance(loss, NormLoss) and 1 < loss.q < math.inf
        return is_smooth_norm and self._has_separable_design and self._block_size >= MIN_ITERATIVE_OUTPUTS

    @cached_property
    def solver_name(self) -> str:
        is_separable = self._has_separable_design and self._block_size == 1
        if self.requested_solver == "semismooth" and not is_separable:
            raise ValueError(
                'solver="semismooth" needs real data, a scalar kernel or one times a diagonal matrix, and a loss that '
                'does not couple the outputs; use solver="auto"'
            )
        return self.requested_solver or ("semismooth" if is_separable else "general")

    @cached_property
    def operator(self) -> core.DesignOperator:
        is_separable = self.solver_name == "semismooth" or self._uses_conjugate_gradients
        require_memory(
            self._estimate_bytes(is_separable),
            f"a Newton step on {len(self.subproblem.support):,} centers",
            "raise reg, pass centers=, or fit fewer outputs at a time",
        )
        return self.form.build_operator(1 if is_separable else self._block_size)

    def compute_coef(self, coef: Array, dual: Array, dual_scale: float) -> Array:
        """Return the solution from the start `coef`, and update `dual`, of magnitude `dual_scale`, in place.

        The initial step lengths are ratios of magnitudes at the start, so they follow the scales of Y and the kernel.
        """
        subproblem = self.subproblem
        form = self.form
        dual_scale = dual_scale or 1.0
        step_scales = form.compute_step_scales()
        correlations = self.operator.compute_adjoint_product(dual)
        residual = form.Y - self.operator.compute_product(coef)
        residual_scale = max(abs(residual).mean(), abs((dual * form.Y).mean()) / dual_scale)
        tau = residual_scale / dual_scale or 1.0

        if self.loss_map is None:
            residual_variable = None
            rho = 0.0
            cold_start_sigma: float = COLD_START_STEP
        else:
            residual_variable = core.ProximalVariable(self.loss_map, residual, dual, np.ones(dual.size), tau)
            rho = DUAL_STEP_RATIO * tau
            cold_start_sigma = COLD_START_STEP * tau

        output_count = subproblem.coef.shape[1]
        penalized_mask = np.arange(form.size) < len(subproblem.support)
        thresholds = self.threshold * step_scales * penalized_mask
        penalty_map = core.NormMap(thresholds, output_count, coef.shape[1] // output_count, subproblem.p)
        sigma = self._compute_initial_step(coef, correlations, step_scales) or cold_start_sigma
        entry_step_scales = np.repeat(step_scales, coef.shape[1])
        coef_variable = core.ProximalVariable(penalty_map, coef, correlations, entry_step_scales, sigma)

        q = compute_conjugate_exponent(subproblem.p)
        iteration = core.SemismoothNewton(
            self._generate_systems(), coef_variable, residual_variable, form.Y, dual, self.threshold, q, rho, dual_scale
        )
        return iteration.compute_coef(subproblem.tolerance)

    def _estimate_bytes(self, is_separable: bool) -> int:
        """Return the memory of a Newton step, output by output or with coupled outputs."""
        length = len(self.form.mixing)
        block_count = length if is_separable else length**2
        copy_count = 1 if self.loss_map is None else 2  # the factor, and for a general loss also D' W D
        matrix_entry_count = (copy_count * block_count + SHARED_MATRIX_COUNT) * self.form.size**2
        weights_per_entry = 1 if is_separable else self._block_size
        return 8 * (matrix_entry_count + WEIGHT_ARRAY_COUNT * self.form.Y.size * weights_per_entry)

    def _compute_initial_step(self, coef: Array, correlations: Array, step_scales: Array) -> float:
        """Return a step that moves the worst violator by a few times the size of a row, or 0 if `coef` is zero."""
        subproblem = self.subproblem
        size = len(subproblem.support)
        row_sizes = abs(coef[:size]).max(axis=1) / step_scales[:size]
        if not row_sizes.any():
            return 0.0
        q = compute_conjugate_exponent(subproblem.p)
        scores = compute_row_norms(correlations[:size].view(subproblem.design.dtype), q)
        violation = compute_max_violation(scores / self.threshold, row_sizes > 0)
        factor = SQUARED_LOSS_STEP_FACTOR if self.loss_map is None else GENERAL_LOSS_STEP_FACTOR
        return float(factor * row_sizes[row_sizes > 0].mean() / self.threshold / violation**VIOLATION_EXPONENT)

    def _generate_systems(self) -> Iterator[core.NewtonSystem]:
        """Yield the linear solvers that are within the memory limit, from the fastest to the most accurate."""
        is_polyhedral = self.subproblem.p in (1, math.inf) or self.subproblem.coef.shape[1] == 1
        separable_class = core.PolyhedralSystem if is_polyhedral else core.SmoothSystem
        if self._uses_conjugate_gradients:
            yield core.IterativeSystem(separable_class(self.operator))
            if self._estimate_bytes(is_separable=False) <= memory_limit():
                yield core.GeneralSystem(self.form.build_operator(self._block_size))
        elif self.solver_name == "semismooth":
            yield separable_class(self.operator)
        else:
            yield core.GeneralSystem(self.operator)
        unknown_count = self.form.size * len(self.form.mixing)
        qr_bytes = 8 * ((self.form.Y.size + unknown_count) * unknown_count + 2 * self.form.Y.size * self._block_size)
        if qr_bytes <= memory_limit():
            yield core.QRSystem(self.operator, self._block_size)
