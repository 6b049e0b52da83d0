from typing import Any, final

from numpy.typing import NDArray

METRICS: tuple[str, ...]
SHAPES: tuple[str, ...]
TABLE_LAYOUT: tuple[int, int]
VARIANTS: tuple[str, ...]

def select_variant(variant: str) -> None: ...

@final
class Profile:
    def __init__(
        self,
        metric: str,
        shape: str,
        dimension: int,
        *,
        weights: NDArray[Any] | None = None,
        coef: NDArray[Any] | None = None,
        scale: float = 1.0,
        factor: float = 1.0,
        at_zero: float = 0.0,
        power: int = 0,
        pole: int = 0,
    ) -> None: ...
    def fill_tile(self, X: NDArray[Any], Z: NDArray[Any], out: NDArray[Any]) -> None: ...
    def fill_mirrored(self, X: NDArray[Any], out: NDArray[Any], start: int, stop: int) -> None: ...
    def multiply_tile(
        self, X: NDArray[Any], Z: NDArray[Any], V: NDArray[Any], out: NDArray[Any], degree: int = 0
    ) -> None: ...
    def compute_moments(self, X: NDArray[Any], Z: NDArray[Any], weights: NDArray[Any], out: NDArray[Any]) -> None: ...
