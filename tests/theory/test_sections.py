"""Bounds on the interpolation error in a cell, against dense samples."""

import numpy as np
from support.certificate_cases import BOUNDED_CASES, draw_expansion

from rkspaces.theory.sections import TermBounds, build_adjoint_norm


@BOUNDED_CASES
def test_term_bounds_enclose_cell_interpolation_error(kernel, d):
    rng = np.random.default_rng(2)
    corner_mask = np.array(list(np.ndindex((2,) * d)))
    for count, width in [(1, 0.3), (1, 0.01), (12, 0.3), (12, 0.02)] * 3:
        nodes, coef = draw_expansion(kernel, d, count, rng)
        terms = [
            TermBounds(build_adjoint_norm(kernel, nodes, coef, 2), term, np.zeros(d), np.ones(d))
            for term in kernel.terms
        ]
        low = np.clip(nodes[0] + width * rng.uniform(-1.5, 0.5, d), 0, 1 - width)
        knots = np.concatenate([term.compute_knots() for term in terms]) if d == 1 else np.empty(0)
        widths = np.full(d, (knots[knots > low[0]] - low[0]).min(initial=width))
        fractions = rng.uniform(size=(200, d))
        corner_weights = np.where(corner_mask, fractions[:, None], 1 - fractions[:, None]).prod(axis=2)
        corner_values = kernel.apply_adjoint(nodes, low + widths * corner_mask, coef)
        error = kernel.apply_adjoint(nodes, low + widths * fractions, coef) - corner_weights @ corner_values
        error_bound = sum(
            term.bound_interpolation_error((low + widths / 2)[None], widths[None]).sum() for term in terms
        )
        assert np.linalg.norm(error, axis=1).max() <= error_bound + 1e-12
