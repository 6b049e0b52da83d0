"""Row-scale Newton and least squares on the knots of a first-order Markov kernel."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.lasso.newton import optimize_scales
from ..._core.series.chain import MarkovScaleProblem, RankOneSaddle
from ...designs.knots import KnotProblem
from ...designs.reduced import is_diagonal
from ...linalg.arrays import compute_row_norms
from ...records import Array
from .subproblem import Subproblem

MAX_NEWTON_RUNS = 3
"""Far from the solution Newton's method can stall, and a restart with the scales of its coefficients resumes it."""

RESTART_SCORE_RATIO = 1.01
"""A restart is useful only if some score is at least this multiple of the threshold."""

DIFFUSE_VARIANCE = 1e24
"""A prior variance of the coefficients that causes no shrinkage, relative to the smallest posterior variance."""

INTERCEPT_RIDGE = 1e-18
"""A relative ridge term that keeps the intercept near 0 if the columns span the constants."""


class KnotSolution(NamedTuple):
    """The coefficients, and with `Subproblem.use_qr` the `knot_values`, which are free of their rounding error."""

    coef: Array
    knot_values: Array | None
    solver: str


def solve_knots_by_newton(knots: KnotProblem, subproblem: Subproblem) -> KnotSolution:
    """Solve for p = 2. A full output matrix rotates the outputs, which must then share their weights."""
    left, gains, right = _decompose_output_matrix(knots.matrix)
    rhs = knots.multiply_outputs(knots.rhs, None if left is None else left.conj())
    knot_gains = knots.sigma * gains.repeat(rhs.shape[1] // len(gains))
    problem = MarkovScaleProblem(knots.saddle, knot_gains, _build_saddle_rhs(rhs), rhs[-1])
    threshold = subproblem.threshold
    coef = subproblem.coef
    for _ in range(MAX_NEWTON_RUNS):
        eta = compute_row_norms(coef, 2) / threshold
        G, converged = optimize_scales(problem, eta, threshold, subproblem.tolerance)
        coef = eta[:, None] * G
        if converged or compute_row_norms(G, 2).max() < RESTART_SCORE_RATIO * threshold:
            break
    coef = knots.multiply_outputs(coef, None if right is None else right.conj()).view(knots.dtype)
    if not subproblem.use_qr:
        return KnotSolution(coef, None, "newton")
    knot_values = np.vstack([np.asarray(problem.knot_solution)[:, 1], np.asarray(problem.intercept)])
    return KnotSolution(coef, knots.multiply_outputs(knot_values, None if left is None else left.T), "newton")


def solve_knot_least_squares(knots: KnotProblem) -> Array:
    """Return the least-squares coefficients, by ridge regression with a penalty that acts only on the null space."""
    if knots.corner is not None:
        knots = replace(knots, corner=knots.corner + INTERCEPT_RIDGE * knots.mass.sum(axis=(0, 1)))
    rhs = _build_saddle_rhs(knots.rhs)
    intercept = knots.rhs[-1].copy()
    variance = DIFFUSE_VARIANCE / (knots.mass.max() or 1)
    saddle = RankOneSaddle(knots.saddle)
    saddle.factorize_diagonal(np.full(knots.rhs[:-1].shape, variance))
    saddle.solve_diagonal(rhs, intercept)
    mixed_coef = variance * rhs[:, 0] / knots.sigma
    return knots.multiply_outputs(mixed_coef, np.linalg.pinv(knots.matrix.T, 0)).view(knots.dtype)


def _build_saddle_rhs(rhs: Array) -> Array:
    """Return the (s, 2, T) right-hand side of the saddle-point system, without the intercept's row of `rhs`."""
    return np.stack([np.zeros_like(rhs[:-1]), rhs[:-1]], axis=1)


def _decompose_output_matrix(matrix: Array) -> tuple[Array | None, Array, Array | None]:
    """Factorize `matrix` as left diag(gains) right, with real gains and unitary factors. None is the identity."""
    if not is_diagonal(matrix):
        return np.linalg.svd(matrix)
    diagonal = matrix.diagonal()
    if np.isrealobj(diagonal):
        return None, diagonal, None
    return None, abs(diagonal), np.diag(np.exp(1j * np.angle(diagonal)))
