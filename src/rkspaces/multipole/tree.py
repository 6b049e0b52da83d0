"""Boxes of an adaptive quadtree or octree, one level at a time."""

from dataclasses import dataclass

import numpy as np

from .._core.multipole.tree import partition_boxes
from ..records import Array

GRID_BITS = 8
"""The root's widths have this number of significant bits, and its corner is a multiple of 2**-GRID_BITS widths.

The center of every box is then exact in floating point, however far the data are from the origin.
"""

MAX_RELATIVE_POSITION = 2.0 ** (53 - 2 * GRID_BITS)
"""A box is not split if its distance from the origin exceeds this number of its widths."""

MAX_CELL_INDEX = 1 << 61


@dataclass(frozen=True, eq=False)
class Boxes:
    """The non-empty boxes of one level, each with its range of the sorted points."""

    starts: Array
    counts: Array
    centers: Array
    cells: Array
    """The (count, d) integer coordinates in the level's grid."""
    widths: Array

    def __len__(self) -> int:
        return len(self.starts)

    def find_divisible_boxes(self) -> Array:
        """Return the mask of the boxes whose children have exact centers."""
        is_resolved = abs(self.centers) < MAX_RELATIVE_POSITION * self.widths
        return np.asarray((is_resolved & (self.cells < MAX_CELL_INDEX)).all(axis=1))

    def split_segments(self, indices: Array, max_counts: Array | int) -> Array:
        """Cut the boxes `indices` into rows (start, stop, box) of at most `max_counts` points."""
        max_counts = np.broadcast_to(max_counts, indices.shape)
        segment_counts = -(-self.counts[indices] // max_counts)
        boxes = np.repeat(indices, segment_counts)
        sizes = np.repeat(max_counts, segment_counts)
        ranks = np.arange(len(boxes)) - np.repeat(np.cumsum(segment_counts) - segment_counts, segment_counts)
        starts = self.starts[boxes] + ranks * sizes
        stops = np.minimum(starts + sizes, self.starts[boxes] + self.counts[boxes])
        return np.column_stack([starts, stops, boxes]).astype(np.int64)


class PointTree:
    """A copy of some points that is sorted further as boxes are split. `points` equals the original rows `order`."""

    def __init__(self, points: Array) -> None:
        self.points = np.array(points, order="C")
        self.order = np.arange(len(points), dtype=np.int64)

    def create_root(self, center: Array, widths: Array) -> Boxes:
        """Return the level that consists of one box with all the points."""
        cells = np.zeros((1, len(center)), np.int64)
        return Boxes(np.zeros(1, np.int64), np.array([len(self.points)], np.int64), center[None], cells, widths)

    def split_boxes(self, boxes: Boxes, mask: Array) -> tuple[Boxes, Array]:
        """Split the boxes in `mask`. Return their children, and where each box's children start among them."""
        dimension = self.points.shape[1]
        starts = boxes.starts[mask]
        counts = boxes.counts[mask]
        centers = boxes.centers[mask]
        child_counts = np.zeros((len(starts), 2**dimension), np.int64)
        point_buffer = np.empty((counts.max(), dimension))
        order_buffer = np.empty(counts.max(), np.int64)
        partition_boxes(self.points, self.order, starts, counts, centers, point_buffer, order_buffer, child_counts)
        child_starts = starts[:, None] + child_counts.cumsum(axis=1) - child_counts
        parents, children = np.nonzero(child_counts)
        is_upper = children[:, None] >> np.arange(dimension) & 1
        child_boxes = Boxes(
            starts=child_starts[parents, children],
            counts=child_counts[parents, children],
            centers=centers[parents] + (2 * is_upper - 1) * boxes.widths / 4,
            cells=2 * boxes.cells[mask][parents] + is_upper,
            widths=boxes.widths / 2,
        )
        first_child = np.zeros(len(boxes) + 1, np.int64)
        first_child[1:][mask] = np.count_nonzero(child_counts, axis=1)
        return child_boxes, first_child.cumsum()


def compute_root_box(low: Array, high: Array, length_scales: Array) -> tuple[Array, Array]:
    """Return the center and the widths of a box around [`low`, `high`] that is a cube in units of `length_scales`."""
    grid_size = 2**GRID_BITS
    scaled_width = float(((high - low) / length_scales).max()) or 1.0
    mantissas, exponents = np.frexp(scaled_width * length_scales * (1 + 2 / grid_size))
    widths = np.ldexp(np.ceil(mantissas * grid_size) / grid_size, exponents)
    spacing = widths / grid_size
    corner = np.floor(low / spacing) * spacing
    return corner + widths / 2, widths
