"""The objective loss + reg * phi(||f||), minimized by a search along the group lasso path.

Its minimizer is the group lasso solution at reg * slope, where slope = phi'(||f||). For any slope, that solution gives
a lower bound on loss + reg * slope * ||f||. Subtracting reg * phi*(slope) gives a lower bound on the objective, so the
search stops on a duality gap.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..._checks import check_number
from ...designs.base import Solution
from ...linalg.arrays import compute_row_norms
from ...records import Report, warn_unconverged
from .penalties import NormPenalty
from .working_set import SparseFit, WorkingSetSolver, format_convergence_warning

MAX_PATH_FITS = 60
BISECTION_STEPS = 50

MAX_SLOPE_RATIO = 10
"""Until the optimal slope is bracketed, consecutive slopes differ by at most this factor."""

MIN_SLOPE = 1e-150
"""A lower bound that keeps the square of the threshold from underflowing."""

BISECTION_PERIOD = 3
"""Once the optimal slope is bracketed, one step in this many is a bisection, which guarantees convergence."""

BRACKET_RTOL = 1e-9
"""A predicted slope this close to an end of the bracket would repeat a fit, so the bracket is bisected instead."""

MAX_ELASTICITY = 100
"""A path fit's tolerance is divided by the elasticity slope * norm / phi(norm) of the penalty, up to this value."""

MAX_INTERPOLATION_RATIO = 1.05
"""The two fits of the bracket are interpolated once the ratio of their slopes is at most this."""

MAX_PATH_GAP = 1e-2
"""The search stops at a path fit with a larger gap, since rounding errors make its norm unreliable."""

FLAT_PENALTY_REG_RATIOS = 0.9 ** np.arange(MAX_PATH_FITS) ** 1.25
"""The factors by which `compute_equivalent_reg` lowers `reg` until the derivative of the penalty is positive."""


@dataclass(frozen=True)
class _PathPoint:
    """A group lasso `fit` at reg * `slope`, and its `norm`."""

    fit: SparseFit
    slope: float
    norm: float


class _SlopeSearch:
    """The search for the optimal slope. `_upper` and `_lower` are the closest points with too high and too low ones."""

    def __init__(self, solver: WorkingSetSolver, penalty: NormPenalty, reg: float) -> None:
        self.points: list[_PathPoint] = []
        self._solver = solver
        self._penalty = penalty
        self._reg = reg
        self._upper: _PathPoint | None = None
        self._lower: _PathPoint | None = None

    def compute_point(self, slope: float, tol: float, max_iter: int | None) -> _PathPoint:
        """Solve the group lasso at reg * `slope`, and update the bracket."""
        elasticity = 1.0
        if self.points:
            norm = self.points[-1].norm
            elasticity = slope * norm / (self._penalty.compute_value(norm) or math.inf)
        path_tol = tol / 2 / min(max(elasticity, 1), MAX_ELASTICITY)
        fit = self._solver.compute_fit(self._reg * slope, path_tol, max_iter, warn=False)
        point = _PathPoint(fit, slope, self._solver.norm)
        if slope >= self._penalty.compute_derivative(point.norm):
            self._upper = point
        else:
            self._lower = point
        self.points.append(point)
        return point

    def build_fit(self, point: _PathPoint) -> SparseFit:
        """Return the fit of `point` with the objective and the duality gap of the penalized problem."""
        path_evaluation = point.fit.evaluation
        total_weight = self._solver.design.total_weight
        penalty_weight = self._reg * total_weight
        objective = path_evaluation.loss + penalty_weight * self._penalty.compute_value(point.norm)
        conjugate = penalty_weight * self._penalty.compute_conjugate(point.slope, point.norm)
        evaluation = replace(
            path_evaluation, compute_dual_value=lambda scale: path_evaluation.compute_dual_value(scale) - conjugate
        )
        lower_bound = evaluation.compute_lower_bound(penalty_weight * point.slope, float(evaluation.scores.max()))
        gap = float(objective > 0)
        if 0 < objective < math.inf:
            gap = min(max(1 - lower_bound / objective, 0.0), 1.0)
        report = Report(objective / total_weight, gap, False, 0, point.fit.report.solver)
        fit = point.fit
        return SparseFit(fit.support, fit.solution, evaluation, self._reg, report, self._penalty, point.slope)

    def select_next_slope(self) -> float:
        """Return the slope, within the bracket, that equals phi' at the norm extrapolated from the last two points."""
        last = self.points[-1]
        derivative = self._penalty.compute_derivative(last.norm)
        low = self._lower.slope if self._lower else max(last.slope / MAX_SLOPE_RATIO, derivative)
        high = self._upper.slope if self._upper else min(last.slope * MAX_SLOPE_RATIO, derivative)
        is_bracketed = self._lower is not None and self._upper is not None
        if is_bracketed and len(self.points) % BISECTION_PERIOD == 0:
            return math.sqrt(low * high)
        slope = self._predict_slope(low, high)
        is_interior = low * (1 + BRACKET_RTOL) < slope < high * (1 - BRACKET_RTOL)
        return math.sqrt(low * high) if is_bracketed and not is_interior else slope

    def _predict_slope(self, low: float, high: float) -> float:
        """Solve slope = phi'(norm) in [`low`, `high`] by bisection, with the norm linear in log(slope)."""
        last = self.points[-1]
        norm_rate = 0.0
        if len(self.points) > 1:
            previous = self.points[-2]
            log_step = math.log(last.slope / previous.slope)
            norm_rate = min((last.norm - previous.norm) / (log_step or math.inf), 0)
        for _ in range(BISECTION_STEPS):
            slope = math.sqrt(low * high)
            norm = max(last.norm + norm_rate * math.log(slope / last.slope), 0)
            if slope >= self._penalty.compute_derivative(norm):
                high = slope
            else:
                low = slope
        return low

    def interpolate_bracket(self) -> list[SparseFit]:
        """Return the best convex combination of the bracket's fits, once with each one's dual point, if they are close.

        If the loss has a kink, the path is discontinuous, and the minimizer may lie within a jump.
        """
        upper = self._upper
        lower = self._lower
        if upper is None or lower is None:
            return []
        if upper.slope > MAX_INTERPOLATION_RATIO * lower.slope or lower.norm <= upper.norm:
            return []
        solver = self._solver
        design = solver.design
        weight = self._find_interpolation_weight(upper, lower)
        support = np.union1d(upper.fit.support, lower.fit.support)
        coef = np.zeros((len(support), design.output_count), design.dtype)
        coef[np.searchsorted(support, upper.fit.support)] = (1 - weight) * upper.fit.coef
        coef[np.searchsorted(support, lower.fit.support)] += weight * lower.fit.coef
        intercept = (1 - weight) * upper.fit.intercept + weight * lower.fit.intercept
        active_mask = coef.any(axis=1)
        support = support[active_mask]
        coef = coef[active_mask]
        norm = float(compute_row_norms(coef, solver.p).sum())
        fits = []
        for endpoint in upper, lower:
            solution = Solution(coef, endpoint.fit.solution.solver, endpoint.fit.dual, intercept)
            evaluation = design.evaluate_solution(support, solution, solver.q, solver.loss)
            fit = replace(endpoint.fit, support=support, solution=solution, evaluation=evaluation)
            fits.append(self.build_fit(_PathPoint(fit, endpoint.slope, norm)))
        return fits

    def _find_interpolation_weight(self, upper: _PathPoint, lower: _PathPoint) -> float:
        """Return the weight of `lower` that minimizes the objective, with the loss and the norm linear in it."""
        norm_change = lower.norm - upper.norm
        loss_decrease = upper.fit.evaluation.loss - lower.fit.evaluation.loss
        secant_slope = loss_decrease / (norm_change * self._reg * self._solver.design.total_weight)
        low = 0.0
        high = 1.0
        for _ in range(BISECTION_STEPS):
            weight = (low + high) / 2
            if self._penalty.compute_derivative(upper.norm + weight * norm_change) >= secant_slope:
                high = weight
            else:
                low = weight
        return low


def compute_penalized_fit(
    solver: WorkingSetSolver,
    penalty: NormPenalty | None,
    reg: float,
    tol: float = 1e-6,
    max_iter: int | None = None,
    warn: bool = True,
) -> SparseFit:
    """Extend `solver.compute_fit` to a `penalty`, which is None for the norm. `max_iter` limits each path fit."""
    if penalty is None:
        return solver.compute_fit(reg, tol, max_iter, warn)
    reg = check_number(reg, "reg")
    tol = check_number(tol, "tol")
    slope = penalty.compute_derivative(solver.norm) if len(solver.support) else 0
    if not 0 < slope < math.inf:
        slope = max(solver.compute_reg_max() / reg, penalty.compute_derivative(0), MIN_SLOPE)

    search = _SlopeSearch(solver, penalty, reg)
    fits = []
    for _ in range(MAX_PATH_FITS):
        point = search.compute_point(slope, tol, max_iter)
        fits.append(search.build_fit(point))
        if fits[-1].gap > tol:
            fits += search.interpolate_bracket()
        best = min(fits, key=lambda fit: fit.gap)
        fits = [best]
        reached_max_iter = point.fit.report.iterations == max_iter
        if best.gap <= tol or reached_max_iter or point.fit.gap > MAX_PATH_GAP:
            break
        slope = max(search.select_next_slope(), MIN_SLOPE)

    round_count = sum(point.fit.report.iterations for point in search.points)
    best = replace(best, report=replace(best.report, converged=best.gap <= tol, iterations=round_count))
    if warn and not best.report.converged:
        warn_unconverged(format_convergence_warning(best, tol, reached_max_iter))
    return best


def compute_equivalent_reg(solver: WorkingSetSolver, penalty: NormPenalty | None, reg: float, tol: float) -> float:
    """Return the value of reg at which `penalty` gives the group lasso solution at `reg`.

    If the derivative of the penalty is zero there, use the next solution on the path at which it is positive.
    """
    if penalty is None:
        return reg
    for path_reg in reg * FLAT_PENALTY_REG_RATIOS:
        solver.compute_fit(path_reg, tol, warn=False)
        if derivative := penalty.compute_derivative(solver.norm):
            return float(path_reg / derivative)
    return reg


def compute_penalized_reg_max(solver: WorkingSetSolver, penalty: NormPenalty | None) -> float:
    """Return the smallest reg at which all coefficients are zero, which is infinite if phi'(0) = 0."""
    reg_max = solver.compute_reg_max()
    if penalty is None or not reg_max:
        return reg_max
    derivative = penalty.compute_derivative(0)
    return reg_max / derivative if derivative else math.inf
