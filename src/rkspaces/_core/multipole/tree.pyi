from typing import Any

from numpy.typing import NDArray

def partition_boxes(
    points: NDArray[Any],
    order: NDArray[Any],
    starts: NDArray[Any],
    counts: NDArray[Any],
    centers: NDArray[Any],
    point_buffer: NDArray[Any],
    order_buffer: NDArray[Any],
    child_counts: NDArray[Any],
) -> None: ...
def expand_pairs(
    targets: NDArray[Any],
    sources: NDArray[Any],
    first_target_child: NDArray[Any],
    first_source_child: NDArray[Any],
    target_cells: NDArray[Any],
    source_cells: NDArray[Any],
    max_offset: int,
    out: NDArray[Any],
) -> None: ...
