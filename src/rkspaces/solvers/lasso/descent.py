"""The inner solver "cd": block coordinate descent, for any p and the squared loss."""

import numpy as np

from ..._core.lasso.descent import CoordinateDescent
from ...designs.base import Solution
from ...designs.reduced import ReducedProblem
from ...linalg.arrays import compute_conjugate_exponent, stack_outputs, unstack_outputs
from ...records import Array
from .real_form import RealForm, count_real_parts
from .subproblem import Subproblem

MAX_EPOCHS = 5000
"""The limit in one round for `solver="cd"`."""

MAX_EARLY_STOPPING_TOLERANCE = 0.03
"""A looser tolerance would be reached before slow convergence could be detected."""

ZERO_COLUMN_LIPSCHITZ_RATIO = 1e-30
"""Any Lipschitz constant is valid for a zero column, and a small one sets its coefficients to zero in one step."""

DIVERGENCE_THRESHOLD = 1e150
"""Coefficients of this magnitude show that rounding errors have made a normal matrix indefinite."""


def solve_by_descent(subproblem: Subproblem) -> Solution:
    """Solve `subproblem` by coordinate descent alone."""
    reduced = subproblem.design.reduce_problem(subproblem.support)
    coef, _ = run_coordinate_descent(subproblem, reduced, MAX_EPOCHS, early_stopping=False)
    return Solution(coef, "cd")


def run_coordinate_descent(
    subproblem: Subproblem, reduced: ReducedProblem, max_epochs: int, early_stopping: bool
) -> tuple[Array, bool]:
    """Return the coefficients after at most `max_epochs` of O(s^2 T) each, and whether they meet the tolerance."""
    dtype = subproblem.design.dtype
    p = subproblem.p
    form = RealForm(reduced, dtype, use_qr=False, allow_rotation=p == 2)
    normals = form.matrices[0][None] if len(form.matrices) == 1 else np.array(form.matrices)
    normal_indices = np.array([group.block_index for group in form.groups], np.intc)
    gains = np.array([group.gain for group in form.groups])
    group_rhs = form.build_rhs()
    group_starts = np.cumsum([0, *map(len, group_rhs)]).astype(np.intc)
    curvatures = _compute_max_curvatures(normals, form.width)[normal_indices] * gains[:, None] ** 2
    lipschitz = curvatures.max(axis=0)
    lipschitz[lipschitz <= 0] = ZERO_COLUMN_LIPSCHITZ_RATIO * (lipschitz.max() or 1)
    X = np.ascontiguousarray(stack_outputs(form.pack_coef(subproblem.coef), form.width).T)

    solver = CoordinateDescent(
        normals,
        normal_indices,
        group_starts,
        gains,
        np.vstack(group_rhs),
        lipschitz,
        X,
        count_real_parts(dtype),
        p,
        compute_conjugate_exponent(p),
        subproblem.threshold,
    )
    tolerance = min(subproblem.tolerance, MAX_EARLY_STOPPING_TOLERANCE) if early_stopping else subproblem.tolerance
    converged = solver.run_epochs(tolerance, max_epochs, early_stopping)
    if not abs(X).max() < DIVERGENCE_THRESHOLD:
        return subproblem.coef, False
    return form.unpack_coef(unstack_outputs(X.T, form.width)), converged


def _compute_max_curvatures(normals: Array, width: int) -> Array:
    """Return the largest eigenvalue of each candidate's diagonal block in each normal matrix."""
    size = normals.shape[1] // width
    diagonal_blocks = np.einsum("pjajb->pjab", normals.reshape(len(normals), size, width, size, width))
    if width == 1:
        return diagonal_blocks[..., 0, 0]
    return np.linalg.eigvalsh(diagonal_blocks)[..., -1]
