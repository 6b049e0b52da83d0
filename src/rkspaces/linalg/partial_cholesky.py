"""The blocked partial Cholesky factorization A ~ L L* of a semidefinite matrix that is evaluated by columns."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from ..records import Array
from .blas import get_routine


class PivotRule(Protocol):
    """Selects the pivots of each panel of L."""

    def draw_candidates(self, residual_diagonal: Array) -> Array:
        """Return the indices of the candidate pivots, given diag(A - L L*). An empty array ends the factorization."""

    def compute_panel(self, candidates: Array, residual_columns: Array) -> Array:
        """Return the next (N, r) columns of L from the columns `candidates` of A - L L*. With r = 0 it ends."""


def iterate_partial_cholesky(
    diagonal: Array, compute_columns: Callable[[Array], Array], pivot_rule: PivotRule
) -> Iterator[Array]:
    """Yield each panel of L, after updating the real `diagonal` of A in place to that of A - L L*.

    `compute_columns` returns a new (N, c) array with the columns of A at c indices. The caller must not modify a panel
    before it has stopped iterating.
    """
    panels: list[Array] = []
    while len(candidates := pivot_rule.draw_candidates(diagonal)):
        columns = compute_columns(candidates)
        for panel in panels:
            columns = _subtract_product(columns, panel, panel[candidates].conj().T)
        panel = pivot_rule.compute_panel(candidates, columns)
        del columns
        if not panel.shape[1]:
            return
        panels.append(panel)
        diagonal -= np.einsum("ij,ij->i", panel.conj(), panel).real
        np.maximum(diagonal, 0, out=diagonal)
        yield panel


def _subtract_product(target: Array, a: Array, b: Array) -> Array:
    """Return `target - a @ b`, in place if `target` is contiguous in either order."""
    if not target.flags.f_contiguous:
        return _subtract_product(np.ascontiguousarray(target).T, b.T, a.T).T
    transpose_a = not a.flags.f_contiguous
    transpose_b = not b.flags.f_contiguous
    fortran_a = a.T if transpose_a else a
    fortran_b = b.T if transpose_b else b
    gemm = get_routine("gemm", target)
    return gemm(-1.0, fortran_a, fortran_b, 1.0, target, trans_a=transpose_a, trans_b=transpose_b, overwrite_c=True)
