"""A cache of the design columns of a working set and of their normal equations."""

from collections.abc import Callable, Sequence

import numpy as np

from .._core.lasso.symmetric import copy_submatrix
from .._progress import track_items
from .._resources import require_memory, split_range
from ..linalg.arrays import expand_block_indices
from ..linalg.blas import multiply_matrices
from ..linalg.least_squares import LeastSquaresBlock, WeightedGroup
from ..records import Array

MIN_NORMAL_CAPACITY = 256
"""The initial order of the normal matrices, so that small fits need no reallocation."""

MIN_STORAGE_ENTRIES = 1 << 24
"""The initial size of the column storage. Its pages are not mapped until they are written."""

BATCH_PRODUCT_SIZE = 1 << 32
MIN_BATCH_SIZE = 96
"""A batch of new columns takes about this number of multiplications, and is wide enough for an efficient product."""

NO_INDEX = -1
"""Marks a candidate without a slot, and a slot without a candidate."""


class ColumnCache:
    """Holds each candidate of the working set in a slot. A new candidate costs O(n s) and reuses a free slot."""

    def __init__(
        self, compute_columns: Callable[[Array], Array], groups: Sequence[WeightedGroup], candidate_count: int
    ) -> None:
        self._compute_columns = compute_columns
        self._groups = groups
        self._candidate_count = candidate_count
        self._width = groups[0].width
        self._row_count = len(groups[0].Y)
        self._slot_candidates = np.zeros(0, np.intp)
        self._candidate_slots = np.full(candidate_count + 1, NO_INDEX)  # the last entry absorbs writes at NO_INDEX
        self._storage = np.zeros((0, self._row_count))  # each design column is one row
        self._normals = [np.zeros((0, 0)) for _ in groups]
        self._right_hand_sides = [np.zeros((0, len(group.columns))) for group in groups]

    def multiply_columns(self, support: Array, stacked_coef: Array) -> Array:
        """Return G[:, support] @ `stacked_coef`."""
        indices = self._load_candidates(support)
        used_count = len(self._slot_candidates) * self._width
        padded_coef = np.zeros((used_count, stacked_coef.shape[1]), stacked_coef.dtype)
        padded_coef[indices] = stacked_coef
        return multiply_matrices(self._storage[:used_count].T, padded_coef)

    def build_blocks(self, support: Array) -> list[LeastSquaresBlock]:
        """Return the normal equations on `support` for each output group."""
        indices = self._load_candidates(support)
        return [
            LeastSquaresBlock.from_normal(group.columns, _extract_submatrix(normal, indices), rhs[indices])
            for group, normal, rhs in zip(self._groups, self._normals, self._right_hand_sides)
        ]

    def _get_storage_indices(self, slots: Array) -> Array:
        return slots if self._width == 1 else expand_block_indices(slots, self._width)

    def _load_candidates(self, support: Array) -> Array:
        """Compute the columns of `support` that are not cached, and return the storage indices of all of them."""
        slots = self._candidate_slots[support]
        miss_mask = slots == NO_INDEX
        if miss_mask.any():
            slot_count = max(len(self._slot_candidates), len(support))
            free_slot_mask = np.ones(slot_count, bool)
            free_slot_mask[slots[~miss_mask]] = False
            slots[miss_mask] = np.flatnonzero(free_slot_mask)[: np.count_nonzero(miss_mask)]
            self._fill_in_batches(support[miss_mask], slots[miss_mask], slot_count)
        return self._get_storage_indices(slots)

    def _fill_in_batches(self, candidates: Array, slots: Array, slot_count: int) -> None:
        """Fill the ascending `slots`, out of `slot_count`, in batches between which Ctrl-C is handled."""
        self._check_memory(slot_count)
        batch_size = max(BATCH_PRODUCT_SIZE // (self._row_count * slot_count * self._width**2), MIN_BATCH_SIZE)
        for batch in track_items(split_range(len(candidates), batch_size), "Adding centers"):
            columns = self._compute_columns(candidates[batch])
            self._reserve_slots(slot_count, columns.dtype)
            self._fill_slots(candidates[batch], slots[batch], columns)

    def _fill_slots(self, candidates: Array, slots: Array, columns: Array) -> None:
        """Store the `columns` of `candidates` in `slots`, and update the normal equations of all slots in use."""
        slot_count = max(len(self._slot_candidates), slots[-1] + 1)
        new_slots = np.full(slot_count - len(self._slot_candidates), NO_INDEX)
        self._slot_candidates = np.concatenate([self._slot_candidates, new_slots])
        self._candidate_slots[self._slot_candidates[slots]] = NO_INDEX
        self._slot_candidates[slots] = candidates
        self._candidate_slots[candidates] = slots

        indices = self._get_storage_indices(slots)
        used_count = slot_count * self._width
        self._storage[indices] = columns.T
        for group, normal, rhs in zip(self._groups, self._normals, self._right_hand_sides):
            weighted = group.center_columns(columns)
            if group.weights is not None:
                weighted = group.weights[:, None] * weighted
            adjoint = weighted.conj().T
            cross_products = multiply_matrices(adjoint, self._storage[:used_count].T)
            normal[:used_count, indices] = cross_products.conj().T
            normal[indices, :used_count] = cross_products
            rhs[indices] = multiply_matrices(adjoint, group.Y)

    def _check_memory(self, slot_count: int) -> None:
        order = slot_count * self._width
        column_entries = 2 * order * self._row_count
        normal_entries = (3 * len(self._groups) + 3) * order**2
        byte_count = self._storage.itemsize * (column_entries + normal_entries)
        require_memory(byte_count, f"a working set of {slot_count:,} centers", "raise reg, or pass centers=")

    def _reserve_slots(self, slot_count: int, dtype: np.dtype[np.generic]) -> None:
        """Grow the buffers geometrically until they hold `slot_count` slots of this `dtype`."""
        required = slot_count * self._width
        if required <= len(self._normals[0]) and dtype == self._storage.dtype:
            return
        used_count = len(self._slot_candidates) * self._width
        max_capacity = self._candidate_count * self._width
        capacity = min(max(required + required // 2, MIN_NORMAL_CAPACITY), max_capacity)
        if capacity > len(self._storage) or dtype != self._storage.dtype:
            storage_capacity = max(2 * required, capacity, MIN_STORAGE_ENTRIES // self._row_count)
            storage_shape = (min(storage_capacity, max_capacity), self._row_count)
            self._storage = _grow_matrix(self._storage[:used_count], storage_shape, dtype)
        self._normals = [
            _grow_matrix(normal[:used_count, :used_count], (capacity, capacity), dtype) for normal in self._normals
        ]
        self._right_hand_sides = [
            _grow_matrix(rhs[:used_count], (capacity, rhs.shape[1]), np.result_type(dtype, group.Y))
            for rhs, group in zip(self._right_hand_sides, self._groups)
        ]


def _extract_submatrix(matrix: Array, indices: Array) -> Array:
    result = np.empty((len(indices), len(indices)), matrix.dtype)
    copy_submatrix(matrix, indices, result)
    return result


def _grow_matrix(matrix: Array, shape: tuple[int, int], dtype: np.dtype[np.generic]) -> Array:
    """Return an uninitialized matrix of this `shape` with `matrix` in its upper left corner."""
    result = np.empty(shape, dtype)
    result[: len(matrix), : matrix.shape[1]] = matrix
    return result
