from ...records import Array

class CoordinateDescent:
    def __init__(
        self,
        normals: Array,
        normal_indices: Array,
        block_starts: Array,
        gains: Array,
        rhs: Array,
        lipschitz: Array,
        X: Array,
        part_count: int,
        p: float,
        q: float,
        threshold: float,
    ) -> None: ...
    def run_epochs(self, tolerance: float, max_epochs: int, early_stopping: bool) -> bool: ...
