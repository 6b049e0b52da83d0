"""Argument checks for moving a function to the space of a finer or a coarser kernel."""

import numpy as np

from ..data.categories import MIN_TEXT_CODE
from ..kernels.base import Kernel, bind_names, check_is_kernel, find_category_columns, is_numeric_column
from ..kernels.domains import Domain, Points, check_is_domain
from ..records import Array
from ..solvers.ridge.problem import lift_kernel
from ..theory.refinement.decide import require_refinement
from .function import Function

REFIT_HINT = ". To fit the same data with the other kernel regardless, call with_kernel"


def check_inside_domain(X: Array, domain: Domain, row_numbers: Array | None = None) -> None:
    """Refuse a `domain` that does not contain every row of `X`. `row_numbers` are the caller's numbers of the rows."""
    inside_mask = check_is_domain(domain, X.shape[1]).contains(X)
    if inside_mask.all():
        return
    index = int(np.argmin(inside_mask))
    row = index if row_numbers is None else row_numbers[index]
    raise ValueError(f"the point {X[index].tolist()} in row {row} lies outside {domain!r}, which must contain all")


def bind_to_function(kernel: Kernel, f: Function) -> Kernel:
    """Return `kernel` with its labeled parameters and column names matched to the inputs and outputs of `f`."""
    dimension = f.centers.shape[1]
    kernel = bind_names(kernel, f.columns, f.output_names, dimension)
    for column in find_category_columns(f.kernel, dimension, exclusive=True):
        if (f.centers[:, column] >= MIN_TEXT_CODE).any() and is_numeric_column(kernel, column, dimension):
            raise ValueError(
                f"column {f.columns[column] if f.columns else column!r} of X has text categories, but a part of the "
                f"kernel {kernel!r} reads it as a number; restrict that part with select_inputs"
            )
    return kernel.bind_inputs(f.centers)


def check_refinement(
    f: Function, stride: int, kernel: Kernel, domain: Domain, *, is_finer: bool, hint: str = REFIT_HINT
) -> Kernel:
    """Return `kernel` bound to the centers of `f`, if it provably refines (`is_finer`) or coarsens that of `f`."""
    check_inside_domain(f.centers, domain, f.support)
    kernel = bind_to_function(check_is_kernel(kernel, "G" if is_finer else "K"), f)
    if is_finer:
        coarse = f.kernel
        fine = kernel
        claim = "G must refine the function's kernel K"
    else:
        coarse = kernel
        fine = f.kernel
        claim = "the function's kernel G must refine K"
    require_refinement(coarse, fine, domain, claim, hint)
    kernel.check_outputs(len(f.intercept), f.centers.shape[1])
    if stride > 1 and isinstance(domain, Points):
        lifted_claim = f"{claim}, with the gradients,"
        require_refinement(lift_kernel(coarse, stride), lift_kernel(fine, stride), domain, lifted_claim, hint)
    return kernel
