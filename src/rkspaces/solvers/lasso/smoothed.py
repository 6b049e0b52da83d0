"""The absolute loss on many rows, by proximal Newton steps on Huber losses of decreasing width.

The steps of the semismooth solver are in the dual point, and are cut short by every residual that changes its sign, so
their number grows with the rows. These steps are in the coefficients, and their number does not. The gradient of each
Huber loss is a feasible dual point of the absolute loss, so the iteration stops on the duality gap of the working set.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._progress import track_progress
from ..._resources import require_memory
from ...designs.base import Solution
from ...designs.in_memory import InMemoryDesign
from ...designs.reduced import ReducedProblem
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ...linalg.blas import multiply_matrices
from ...linalg.least_squares import LeastSquaresBlock, compute_inner_product, eliminate_intercepts
from ...records import Array
from .losses import NormLoss
from .subproblem import Subproblem

MIN_ROW_COUNT = 4000
MIN_ROWS_PER_CENTER = 20
"""With fewer rows, in all or for each center, the semismooth solver takes few steps."""

MAX_STEPS = 200
MAX_LINE_SEARCH_TRIALS = 30
ARMIJO_FRACTION = 1e-4
OBJECTIVE_RTOL = 1e-13
"""A change in the objective below this fraction is rounding error."""

WIDTH_RATIO = 0.25
"""The width is multiplied by this once one more Newton step would solve the Huber problem to its own accuracy."""

MAX_STEP_GAP = 0.03
"""The width also decreases only below this gap of the Huber problem, where its Newton steps converge fast."""

DAMPING_ROWS_PER_CENTER = 0.02
"""The curvature of this number of average rows for each center keeps the first Hessians definite."""

DAMPING_STEP = 4
MIN_DAMPING_FACTOR = 1e-6
"""That curvature is divided by this step after a full Newton step, down to this factor, and multiplied otherwise."""

MODEL_TOLERANCE_RATIO = 0.01
"""The quadratic model of a step is solved to this multiple of the gap of the Huber problem."""

COLUMN_COPIES = 3
"""The setup holds this number of copies of the columns."""

type ModelSolver = Callable[[Subproblem, ReducedProblem], Solution]
"""A solver for the squared loss of a reduced problem."""


def prefers_smoothing(subproblem: Subproblem) -> bool:
    """Return whether the loss is the absolute value of each real residual, on many more rows than centers."""
    design = subproblem.design
    loss = subproblem.loss
    if not (isinstance(design, InMemoryDesign) and isinstance(loss, NormLoss) and len(subproblem.support)):
        return False
    is_absolute = design.dtype.kind != "c" and (loss.q == 1 or design.output_count == 1)
    min_row_count = max(MIN_ROW_COUNT, MIN_ROWS_PER_CENTER * len(subproblem.support))
    return is_absolute and design.width == 1 and len(design.problem.Y) >= min_row_count


class SmoothedIteration:
    """The coefficients and the residual of `subproblem`. The intercept is the first of the centered columns."""

    def __init__(
        self, subproblem: Subproblem, design: InMemoryDesign, intercept: Array | None, solve_model: ModelSolver
    ) -> None:
        support = subproblem.support
        row_count = len(design.problem.Y)
        description = f"the design of {len(support):,} centers"
        require_memory(8 * COLUMN_COPIES * row_count * len(support), description, "raise reg, or pass centers=")
        self._subproblem = subproblem
        self._design = design
        self._solve_model = solve_model
        self._weights = design.problem.entry_weights
        self._intercept_count = int(design.fits_intercept)

        columns = design.compute_columns(support)
        self._column_means = columns.mean(axis=0, keepdims=True) * self._intercept_count
        self._columns = np.ones((row_count, self._intercept_count + len(support)))
        np.subtract(columns, self._column_means, out=self._columns[:, self._intercept_count :])
        del columns
        damping_weights = self._weights.max(axis=1, keepdims=True) * DAMPING_ROWS_PER_CENTER * len(support) / row_count
        self._damping = multiply_matrices(self._columns.T, damping_weights * self._columns)
        self._damping_factor = 1.0
        self._weighted_column_sums = multiply_matrices(self._columns.T, np.ascontiguousarray(self._weights))
        weight_sums = self._weights.sum(axis=0)
        self._inverse_weight_sums = 1 / np.where(weight_sums > 0, weight_sums, np.inf)

        self._coef = subproblem.coef
        mixed = design.apply_mixing(self._coef)
        shift = self._column_means @ mixed + (0 if intercept is None else intercept - design.output_means)
        self._mixed = np.vstack([shift[: self._intercept_count], mixed])
        self._residual = design.centered_Y - multiply_matrices(self._columns, self._mixed)

    def compute_solution(self) -> Solution | None:
        """Return the solution and its dual point, or None if the steps do not reach the tolerance."""
        tolerance = self._subproblem.tolerance
        width = float(np.median(abs(self._residual[self._weights > 0])))
        with track_progress("Newton steps") as progress:
            for _ in range(MAX_STEPS if width else 0):
                slopes = np.clip(self._residual / width, -1, 1)
                dual = self._weights * slopes
                gradient = multiply_matrices(self._columns.T, dual)
                step_gap, smoothing_gap = self._compute_duality_gaps(dual, gradient)
                if step_gap + smoothing_gap <= tolerance:
                    return self._build_solution(dual)
                band_mask = abs(slopes) < 1
                if smoothing_gap > tolerance / 2 and step_gap <= min(smoothing_gap**0.5, MAX_STEP_GAP):
                    # The residuals in the band are predicted to shrink with it, so it keeps its rows for this step.
                    width *= WIDTH_RATIO
                    dual = np.where(band_mask, dual / WIDTH_RATIO, dual)
                    self._take_step(multiply_matrices(self._columns.T, dual), band_mask, width, step_gap, 1)
                elif not self._take_step(gradient, band_mask, width, step_gap, MAX_LINE_SEARCH_TRIALS):
                    break
                progress.advance(gap=step_gap + smoothing_gap)
        return None

    def _compute_penalty(self, coef: Array) -> float:
        return self._subproblem.threshold * float(compute_row_norms(coef, self._subproblem.p).sum())

    def _compute_duality_gaps(self, dual: Array, gradient: Array) -> tuple[float, float]:
        """Return the parts of the relative gap that are due to the coefficients, and to the width of the loss."""
        subproblem = self._subproblem
        dual_means = gradient[: self._intercept_count].sum(axis=0) * self._inverse_weight_sums
        projected_gradient = gradient - self._weighted_column_sums * dual_means  # as the design projects a dual point
        correlations = self._design.apply_mixing_adjoint(projected_gradient[self._intercept_count :])
        max_score = compute_row_norms(correlations, compute_conjugate_exponent(subproblem.p)).max()
        penalty = self._compute_penalty(self._coef)
        loss = compute_inner_product(self._weights, abs(self._residual))
        slack = abs(penalty - compute_inner_product(correlations, self._coef)) / (loss + penalty)
        step_gap = max(max_score / subproblem.threshold - 1, 0) + slack + abs(dual_means).max()
        return step_gap, (loss - compute_inner_product(dual, self._residual)) / (loss + penalty)

    def _compute_objective(self, coef: Array, residual: Array, width: float) -> float:
        """Return the objective with the Huber loss of this `width`, scaled to have the slope 1."""
        magnitudes = abs(residual)
        clipped = np.minimum(magnitudes, width)
        magnitudes -= clipped / 2
        return compute_inner_product(self._weights * clipped, magnitudes) / width + self._compute_penalty(coef)

    def _minimize_model(self, gradient: Array, band_mask: Array, width: float, gap: float) -> tuple[Array, Array]:
        """Return the coefficients and their mixed form that minimize the quadratic model plus the penalty."""
        blocks = []
        means = []
        for output in range(gradient.shape[1]):
            rows = np.flatnonzero(band_mask[:, output])
            band_columns = self._columns[rows] * np.sqrt(self._weights[rows, output, None])
            normal = (multiply_matrices(band_columns.T, band_columns) + self._damping_factor * self._damping) / width
            rhs = gradient[:, [output]] + normal @ self._mixed[:, [output]]
            augmented = np.block([[normal, rhs], [rhs.T, np.zeros((1, 1))]])
            remainder, output_means, _ = eliminate_intercepts(augmented, self._intercept_count, is_triangular=False)
            blocks.append(LeastSquaresBlock.from_normal(np.array([output]), remainder[:-1, :-1], remainder[:-1, -1:]))
            means.append(output_means)
        tolerance = MODEL_TOLERANCE_RATIO * min(max(gap, self._subproblem.tolerance), 1)
        model = replace(self._subproblem, coef=self._coef, tolerance=tolerance, loss=None)
        coef = self._solve_model(model, ReducedProblem(blocks, 1, self._design.mixing)).coef
        mixed = self._design.apply_mixing(coef)
        shifts = [output_means[:, -1] - output_means[:, :-1] @ column for output_means, column in zip(means, mixed.T)]
        return coef, np.vstack([np.transpose(shifts), mixed])

    def _take_step(self, gradient: Array, band_mask: Array, width: float, gap: float, max_trials: int) -> bool:
        """Backtrack toward the minimizer of the model, and return whether the objective decreased."""
        target_coef, target_mixed = self._minimize_model(gradient, band_mask, width, gap)
        mixed_step = target_mixed - self._mixed
        value_step = multiply_matrices(self._columns, mixed_step)
        objective = self._compute_objective(self._coef, self._residual, width)
        penalty_change = self._compute_penalty(target_coef) - self._compute_penalty(self._coef)
        predicted_change = min(penalty_change - compute_inner_product(gradient, mixed_step), 0)
        for trial in range(max_trials):
            length = 0.5**trial
            coef = (1 - length) * self._coef + length * target_coef
            residual = self._residual - length * value_step
            max_objective = objective * (1 + OBJECTIVE_RTOL) + ARMIJO_FRACTION * length * predicted_change
            if self._compute_objective(coef, residual, width) <= max_objective:
                damping_change = DAMPING_STEP if trial else 1 / DAMPING_STEP
                self._damping_factor = np.clip(self._damping_factor * damping_change, MIN_DAMPING_FACTOR, 1)
                self._coef = coef
                self._mixed += length * mixed_step
                self._residual = residual
                return True
        return False

    def _build_solution(self, dual: Array) -> Solution:
        design = self._design
        shift = self._mixed[: self._intercept_count].sum(axis=0)
        intercept = design.output_means + shift - (self._column_means @ self._mixed[self._intercept_count :])[0]
        return Solution(self._coef, "semismooth", dual, intercept)
