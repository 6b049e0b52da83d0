"""Wrappers of the loops in `passes`, compiled for the widest instruction set of the processor."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gram import VARIANTS

passes = import_module(f"{__package__}.passes_{VARIANTS[-1]}")


def multiply_symmetric_rows(lower: NDArray[Any], rows: slice, vectors: NDArray[Any]) -> NDArray[Any]:
    """Return the terms of the symmetric product with (k, n) `vectors` from the `rows` of a real `lower` triangle."""
    out = np.zeros(vectors.shape)
    passes.add_symmetric_product(lower, rows.start, rows.stop, vectors, out)
    return out


def compute_inverse_entries(
    basis: NDArray[Any], left: NDArray[Any], right: NDArray[Any], multipliers: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Return the entries (`left`, `right`) of Q inv(L D L') Q' for g factorizations, as (pairs, g), in O(n) each.

    Q is a real `basis` in Fortran order. Row i of L has `multipliers`[:, i] before its 1, and `weights` is 1 / D.
    """
    batch_count = -(-len(left) // passes.PAIRS)
    shape = batch_count, passes.PAIRS
    indices = np.hstack([np.resize(left, shape), np.resize(right, shape)]).astype(np.intp)
    out = np.empty((shape[0], len(weights), shape[1]))
    passes.compute_inverse_entries(basis.T, indices, multipliers, weights, np.empty((len(basis), 2 * shape[1])), out)
    return out.transpose(0, 2, 1).reshape(-1, len(weights))[: len(left)]
