from collections.abc import Sequence
from typing import Any

from ...records import Array

def add_one_sided_product(
    x: Array,
    z: Array,
    V: Array,
    out: Array,
    polynomial: Sequence[float],
    rate: float,
    frequency: float,
    side: int,
    include_ties: bool,
) -> None: ...

class KalmanFilter:
    @property
    def size(self) -> int: ...
    def __init__(self, components: Sequence[Any], output_count: int) -> None: ...
    def factorize_rows(
        self, steps: Array, noise: Array, P: Array, gains: Array, precisions: Array, history: Array | None = None
    ) -> int: ...
    def solve_forward(
        self,
        steps: Array,
        gains: Array,
        precisions: Array,
        B: Array,
        mean: Array,
        out: Array,
        history: Array | None = None,
    ) -> None: ...
    def solve_backward(self, steps: Array, gains: Array, precisions: Array, costate: Array, values: Array) -> None: ...
    def compute_smoothed_variances(
        self, steps: Array, gains: Array, precisions: Array, N: Array, variances: Array
    ) -> None: ...
    def compute_inverse_blocks(
        self, steps: Array, gains: Array, precisions: Array, out_rows: Array, N: Array, costate: Array, out: Array
    ) -> None: ...
    def accumulate_gradient(
        self,
        steps: Array,
        gains: Array,
        precisions: Array,
        whitened: Array,
        covariances: Array,
        means: Array,
        count: float,
        W: Array,
        costate: Array,
        noise_gradient: Array,
        process_noise_gradient: Array,
        transition_gradient: Array,
    ) -> None: ...

class SingleOutputFilter:
    def __init__(self, general_filter: KalmanFilter) -> None: ...
    def factorize_rows(self, steps: Array, noise: Array, P: Array, gains: Array, precisions: Array) -> int: ...
    def solve_forward(
        self, steps: Array, gains: Array, precisions: Array, B: Array, mean: Array, out: Array
    ) -> None: ...
    def solve_backward(self, steps: Array, gains: Array, precisions: Array, costate: Array, values: Array) -> None: ...
