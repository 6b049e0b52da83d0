"""The record that the sparse solvers return, and its conversion to and from the state of a working set."""

from dataclasses import dataclass, replace

import numpy as np

from ...data.duplicates import find_unique_rows
from ...kernels.base import Kernel
from ...records import Array, Report, Validation
from .losses import LossFunction
from .penalties import NormPenalty
from .working_set import SparseFit, WorkingSetSolver


@dataclass(frozen=True, eq=False)
class SparseModel:
    """The expansion sum_j K(x, `centers`[j]) `coef`[j] + `intercept`, and the problem that it solves.

    `support` holds the indices of the centers in the caller's `X` or `centers`. `loss` is None for the squared loss,
    and `penalty` is None for the norm itself.
    """

    kernel: Kernel
    p: float
    centers: Array
    coef: Array
    intercept: Array
    fits_intercept: bool = False
    support: Array | None = None
    reg: float | None = None
    report: Report | None = None
    loss: LossFunction | None = None
    penalty: NormPenalty | None = None

    def compute_values(self, X: Array) -> Array:
        """Return the (n, T) values at the checked points `X`."""
        return self.kernel.apply_gram(X, self.centers, self.coef) + self.intercept


def build_model(working_set: WorkingSetSolver, fit: SparseFit, validation: Validation | None = None) -> SparseModel:
    """Return the model of a `fit` of `working_set`, with the centers in the caller's order."""
    design = working_set.design
    support = fit.support if design.original_indices is None else design.original_indices[fit.support]
    order = np.argsort(support)
    return SparseModel(
        kernel=design.kernel,
        p=working_set.p,
        centers=design.centers[fit.support[order]],
        coef=fit.coef[order],
        intercept=fit.intercept.copy(),
        fits_intercept=design.fits_intercept,
        support=support[order],
        reg=fit.reg,
        report=replace(fit.report, restricted=design.is_restricted, validation=validation),
        loss=working_set.loss,
        penalty=fit.penalty,
    )


def set_warm_start(working_set: WorkingSetSolver, centers: Array, coef: Array) -> None:
    """Start from the `centers` that are candidates. An expansion with other input or output counts is ignored."""
    design = working_set.design
    if centers.shape[1] != design.centers.shape[1] or coef.shape[1] != design.output_count:
        return
    possible_matches = np.flatnonzero(np.isin(design.centers[:, 0], centers[:, 0]))
    match_count = len(possible_matches)
    if not match_count:
        return
    first_rows, inverse = find_unique_rows(np.vstack([design.centers[possible_matches], centers]))
    matched_rows, center_indices = np.unique(first_rows[inverse[match_count:]], return_index=True)
    candidate_mask = matched_rows < match_count
    working_set.set_start(possible_matches[matched_rows[candidate_mask]], coef[center_indices[candidate_mask]])
