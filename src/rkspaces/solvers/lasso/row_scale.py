"""The inner solver "newton": Newton's method on one scale per row, for p = 2 and the squared loss."""

import numpy as np

from ..._core.lasso.dense import DenseProblem, NormalBlock, QRBlock
from ..._core.lasso.newton import optimize_scales
from ..._resources import require_memory
from ...designs.base import Solution
from ...designs.reduced import ReducedProblem
from ...linalg.arrays import compute_row_norms
from ...records import Array
from .averaged import compute_violation, prefers_averaged_newton, solve_by_averaged_newton
from .real_form import RealForm
from .subproblem import Subproblem

NORMAL_NOISE_FLOOR = 3e-4
"""Below this violation, a lack of progress on the normal equations is attributed to rounding errors."""

ACCEPTED_TOLERANCE_RATIO = 3
"""A solution of the normal equations within this multiple of the tolerance is accepted without a QR solve."""

LARGE_VIOLATION_RATIO = 2
"""If a new score exceeds this multiple of the threshold, Newton's method would be slow to raise scales from zero."""

QR_MATRICES_PER_GROUP = 5
"""A `QRBlock` takes the memory of this many normal matrices."""


def solve_by_newton(subproblem: Subproblem, reduced: ReducedProblem | None = None) -> Solution:
    """Solve `subproblem` by the normal equations, and continue by QR if those are too inaccurate."""
    eta = _compute_initial_scales(subproblem)
    if subproblem.use_qr:
        return _solve_by_qr(subproblem, eta)
    reduced = reduced or subproblem.design.reduce_problem(subproblem.support)
    if prefers_averaged_newton(subproblem, reduced):
        coef = solve_by_averaged_newton(subproblem, reduced, eta, _solve_normal_equations)
        if coef is not None:
            return Solution(coef, "newton")
    coef = _solve_normal_equations(subproblem, reduced, eta)
    return _solve_by_qr(subproblem, eta) if coef is None else Solution(coef, "newton")


def _solve_normal_equations(subproblem: Subproblem, reduced: ReducedProblem, eta: Array) -> Array | None:
    """Optimize the scales `eta` in place. Return the coefficients, or None if they miss the tolerance."""
    threshold = subproblem.threshold
    form = _build_real_form(subproblem, reduced, use_qr=False)
    blocks = [
        NormalBlock(form.matrices[group.block_index], rhs, form.width, group.gain)
        for group, rhs in zip(form.groups, form.build_rhs())
    ]
    problem = DenseProblem(blocks, threshold, subproblem.design.workspace)
    G, converged = optimize_scales(problem, eta, threshold, subproblem.tolerance, NORMAL_NOISE_FLOOR)
    if converged or compute_violation(G, eta, threshold) < ACCEPTED_TOLERANCE_RATIO * subproblem.tolerance:
        return form.unpack_coef(problem.coef)
    return None


def _compute_initial_scales(subproblem: Subproblem) -> Array:
    """Return the scales of the initial coefficients. Far from the optimum, violators start near the median scale."""
    threshold = subproblem.threshold
    scores = subproblem.scores
    eta = compute_row_norms(subproblem.coef, 2) / threshold
    if scores is not None and eta.any():
        violator_mask = (eta == 0) & (scores > threshold)
        if scores[violator_mask].max(initial=0) > LARGE_VIOLATION_RATIO * threshold:
            eta[violator_mask] = np.median(eta[eta > 0]) * (1 - threshold / scores[violator_mask])
    return eta


def _solve_by_qr(subproblem: Subproblem, eta: Array) -> Solution:
    """Solve `subproblem` from the scales `eta` by QR factorizations, which also give an accurate dual point."""
    design = subproblem.design
    form = _build_real_form(subproblem, design.reduce_problem(subproblem.support, use_qr=True), use_qr=True)
    factors = [matrix.T.copy() for matrix in form.matrices]
    blocks = [
        QRBlock(factors[group.block_index], target, form.width, group.gain)
        for group, target in zip(form.groups, form.build_rhs())
    ]
    problem = DenseProblem(blocks, subproblem.threshold, design.workspace)
    optimize_scales(problem, eta, subproblem.threshold, subproblem.tolerance)
    dual = form.lift_dual([block.residual for block in blocks])
    return Solution(form.unpack_coef(problem.coef), "newton", dual)


def _build_real_form(subproblem: Subproblem, reduced: ReducedProblem, use_qr: bool) -> RealForm:
    """Return the real form of `reduced`, after checking that a Newton step on it is within the memory limit."""
    form = RealForm(reduced, subproblem.design.dtype, use_qr, allow_rotation=True)
    size = len(subproblem.support)
    matrix_count = len(form.groups) * (QR_MATRICES_PER_GROUP if use_qr else 1)
    hessian_entry_count = 2 * size**2  # the Hessian and its Cholesky factor
    entry_count = matrix_count * (size * form.width) ** 2 + hessian_entry_count
    require_memory(8 * entry_count, f"a Newton step on {size:,} centers", "raise reg, or pass centers=")
    return form
