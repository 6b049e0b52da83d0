"""Leave-group-out residuals from diagonal blocks of the inverse: r_G = inv(P_GG) (P y)_G for each group G."""

import numpy as np

from ..records import Array, IllConditionedError
from .system import System


def find_undetermined_entries(system: System, intercept_mask: Array, rows: Array) -> Array:
    """Return a (g, s, T) mask of the entries whose group holds every observation of an output with an intercept."""
    observed_mask = system.observed_mask[rows]
    holds_all_observations = observed_mask.sum(axis=1) == system.observed_mask.sum(axis=0)
    return observed_mask & (intercept_mask & holds_all_observations)[:, None]


def solve_group_blocks(
    blocks: Array, coef: Array, observed_mask: Array, undetermined_mask: Array | None = None
) -> Array:
    """Solve (g, s T, s T) `blocks` for (g, s, T, k) `coef` on the (g, s, T) `observed_mask`; return NaN elsewhere.

    The entries of `undetermined_mask` are known only up to a constant for each group and output, and are NaN too.
    """
    group_count, order, _ = blocks.shape
    result_mask = observed_mask
    solved_mask = observed_mask
    if undetermined_mask is not None and undetermined_mask.any():
        result_mask = observed_mask & ~undetermined_mask
        # Fixing the first undetermined entry at 0 removes the constant from the null space of the block.
        first_undetermined_mask = undetermined_mask & (undetermined_mask.cumsum(axis=1) == 1)
        solved_mask = observed_mask & ~first_undetermined_mask
    if not solved_mask.all():
        entry_mask = solved_mask.reshape(group_count, order)
        blocks = np.where(entry_mask[:, :, None] & entry_mask[:, None, :], blocks, np.eye(order))
    rhs = coef.reshape(group_count, order, -1)
    try:
        residuals = rhs / blocks if order == 1 else np.linalg.solve(blocks, rhs)
    except np.linalg.LinAlgError:
        raise IllConditionedError("the leave-out system is singular in double precision; raise reg") from None
    residuals = residuals.reshape(coef.shape)
    residuals[~result_mask] = np.nan
    return residuals
