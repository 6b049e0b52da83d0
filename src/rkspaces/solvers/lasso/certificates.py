"""Bounds on the suboptimality of a sparse model relative to functions with centers anywhere in a domain.

The centers of a model must be distinct, and a domain must be validated.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.duplicates import find_unique_rows
from ...data.problem import Problem, merge_interpolation_rows
from ...designs.planner import plan_design
from ...designs.target_scale import check_target_scale
from ...kernels.domains import Domain, Points
from ...linalg.arrays import compute_conjugate_exponent, compute_row_norms
from ...linalg.least_squares import compute_inner_product
from ...records import Array, Bounds
from ...theory.far_field import has_unbounded_term
from ...theory.lebesgue import bound_lebesgue_constant, remove_matrix_factor
from ...theory.sections import ExpansionNorm, build_adjoint_norm
from ...theory.supremum import StoppingCriteria, bound_supremum
from .dual_point import DualPoint, compute_relative_gap
from .exchange import MIN_BOUND_TOL_FRACTION, SOLVE_TOL_FRACTION, ExchangeSolver
from .least_norm import MAX_RELATIVE_RESIDUAL, find_least_norm_interpolant
from .model import SparseModel, set_warm_start
from .penalized import compute_penalized_fit
from .working_set import WorkingSetSolver

REPORTED_GAP_MARGIN = 1.001
"""The recomputed gap of a model may exceed the reported one by this factor, because of rounding error."""


class _Certificate(NamedTuple):
    """No function whose centers have at most the score s has an objective below `compute_lower_bound(s)`."""

    score_function: ExpansionNorm
    compute_lower_bound: Callable[[float], float]
    start_points: Array


def bound_space_gap(model: SparseModel, problem: Problem, domain: Domain, criteria: StoppingCriteria) -> Bounds:
    """Bound the relative duality gap of `model` against its candidates and all centers in `domain`."""
    objective = _compute_objective(model, problem)
    if not model.reg:
        problem = merge_interpolation_rows(problem)
    certificate = _build_certificate(model, problem, _collect_candidates(model, problem, domain), criteria, domain)
    score_criteria = replace(criteria, tol=MIN_BOUND_TOL_FRACTION * criteria.tol)
    scores = bound_supremum(certificate.score_function, domain, score_criteria, certificate.start_points)
    gaps = [
        compute_relative_gap(objective, certificate.compute_lower_bound, score)
        for score in (scores.lower, scores.upper)
    ]
    return replace(scores, lower=min(gaps), upper=max(gaps))


def bound_relaxed_objective(model: SparseModel, problem: Problem, domain: Domain, criteria: StoppingCriteria) -> Bounds:
    """Bound the minimum objective over centers in `domain`, by the relaxed representer theorem."""
    objective = _compute_objective(model, problem)
    if not model.reg:
        problem = merge_interpolation_rows(problem)
    kernel = remove_matrix_factor(model.kernel)
    if problem.Y.dtype.kind == "c" and not kernel.is_scalar:
        kernel = kernel * 1j  # the blocks keep their moduli, but their norm is taken over complex coefficients
    lebesgue_constant = bound_lebesgue_constant(kernel, model.p, problem.X, domain, criteria)
    bound_on_inputs = _build_certificate(model, problem, None, criteria).compute_lower_bound(0)
    lower_bound = max(bound_on_inputs, 0) / max(lebesgue_constant.upper, 1)
    return Bounds(min(lower_bound, objective), objective, lebesgue_constant.at)


def _compute_objective(model: SparseModel, problem: Problem) -> float:
    """Return the objective of `model` on `problem`. That of an interpolant is its norm."""
    check_target_scale(problem.Y)
    residual = (problem.Y - model.compute_values(problem.X)) * (problem.entry_weights > 0)
    norm = float(compute_row_norms(model.coef, model.p).sum())
    if not model.reg:
        if abs(residual).max() > MAX_RELATIVE_RESIDUAL * abs(problem.Y).max():
            raise ValueError(f"this function has no objective: its reg is {model.reg}, and it does not interpolate Y")
        return norm
    if model.loss is None:
        loss = compute_inner_product(problem.entry_weights * residual, residual) / 2
    else:
        loss = model.loss.compute_value(residual, problem.weights)
    penalty = norm if model.penalty is None else model.penalty.compute_value(norm)
    return loss / problem.total_weight + model.reg * penalty


def _collect_candidates(model: SparseModel, problem: Problem, domain: Domain) -> Array | None:
    """Return the centers, and the inputs unless the fit was restricted. None stands for exactly the inputs."""
    is_restricted = model.report is not None and model.report.restricted and len(model.centers) > 0
    point_sets = [model.centers] if is_restricted else [problem.X, model.centers]
    if isinstance(domain, Points) and not model.reg:
        point_sets.append(domain.X)
    points = np.vstack(point_sets)
    first_rows, _ = find_unique_rows(points)
    has_only_inputs = not is_restricted and first_rows[-1] < len(problem.X)
    return None if has_only_inputs else points[first_rows]


def _build_certificate(
    model: SparseModel,
    problem: Problem,
    candidates: Array | None,
    criteria: StoppingCriteria,
    domain: Domain | None = None,
) -> _Certificate:
    """Find a dual point for the `candidates`. If it is not unique, prefer one that is feasible on `domain`.

    The dual point is the residual if that certifies the reported gap. Otherwise the solver computes one.
    """
    if not model.reg:
        return _build_interpolation_certificate(model, problem, candidates, criteria.tol)
    design = plan_design(model.kernel, problem, candidates, model.loss)
    working_set = WorkingSetSolver(design, model.p, model.loss)
    set_warm_start(working_set, model.centers, model.coef)
    reported_gap = model.report.gap if model.report else None
    tol = max(REPORTED_GAP_MARGIN * (reported_gap or 0), SOLVE_TOL_FRACTION * criteria.tol)
    dual = DualPoint(working_set, compute_penalized_fit(working_set, model.penalty, model.reg, tol, warn=False))
    if model.loss is not None and domain is not None and not has_unbounded_term(model.kernel, domain):
        # A nonsmooth loss has many optimal dual points, of which few are feasible on the whole domain.
        exchange = ExchangeSolver(dual, domain, "auto", criteria)
        exchange.run_rounds()
        dual = exchange.dual
    return _Certificate(dual.score_function, dual.compute_lower_bound, dual.start_points)


def _build_interpolation_certificate(
    model: SparseModel, problem: Problem, candidates: Array | None, tol: float
) -> _Certificate:
    dual = find_least_norm_interpolant(model.kernel, problem, candidates, model.p, tol).dual
    score_function = build_adjoint_norm(model.kernel, problem.X, dual, compute_conjugate_exponent(model.p))
    dual_value = compute_inner_product(dual, problem.Y)
    return _Certificate(score_function, lambda max_score: dual_value / max(max_score, 1), model.centers)
