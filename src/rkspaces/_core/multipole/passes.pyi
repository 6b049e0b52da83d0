from typing import Any

from numpy.typing import NDArray

from ..gram import Profile

class Basis:
    def __init__(self, degrees: NDArray[Any], half_widths: NDArray[Any]) -> None: ...

def compute_moments(
    basis: Basis,
    points: NDArray[Any],
    values: NDArray[Any],
    segments: NDArray[Any],
    centers: NDArray[Any],
    out: NDArray[Any],
) -> None: ...
def evaluate_expansions(
    basis: Basis,
    points: NDArray[Any],
    expansions: NDArray[Any],
    segments: NDArray[Any],
    centers: NDArray[Any],
    out: NDArray[Any],
) -> None: ...
def translate_moments(
    pairs: NDArray[Any],
    matrices: NDArray[Any],
    layout: NDArray[Any],
    basis_signs: NDArray[Any],
    component_signs: NDArray[Any],
    moments: NDArray[Any],
    expansions: NDArray[Any],
) -> None: ...
def add_near_field(
    profile: Profile,
    difference_count: int,
    targets: NDArray[Any],
    sources: NDArray[Any],
    values: NDArray[Any],
    segments: NDArray[Any],
    first_range: NDArray[Any],
    ranges: NDArray[Any],
    out: NDArray[Any],
) -> None: ...
