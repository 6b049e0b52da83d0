from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..gram import Profile

class RadialTerm:
    def __init__(
        self, profile: Profile, points: NDArray[Any], matrix: NDArray[Any], queries: NDArray[Any] | None = None
    ) -> None: ...
    def request_gradient(
        self,
        slope_profile: Profile,
        matrix_gradient: NDArray[Any],
        moments: NDArray[Any],
        point_gradient: NDArray[Any] | None,
    ) -> None: ...

class BlockSolver:
    def __init__(
        self,
        terms: Sequence[RadialTerm],
        starts: NDArray[Any],
        conditioning_counts: NDArray[Any],
        noise: NDArray[Any],
        rhs: NDArray[Any],
        pivot_rtol: float,
    ) -> None: ...
    def solve_blocks(self, solution: NDArray[Any], marginal: NDArray[Any] | None) -> float | None: ...
    def explain_variances(
        self, query_starts: NDArray[Any], solution: NDArray[Any], variances: NDArray[Any]
    ) -> bool: ...
    def differentiate_blocks(self, count: float, noise_gradient: NDArray[Any]) -> bool: ...

def multiply_blocks(
    profile: Profile,
    queries: NDArray[Any],
    query_starts: NDArray[Any],
    points: NDArray[Any],
    starts: NDArray[Any],
    V: NDArray[Any],
    out: NDArray[Any],
) -> None: ...
