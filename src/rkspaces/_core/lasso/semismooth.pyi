from collections.abc import Callable, Iterator

from ...records import Array

class ProximalMap:
    @property
    def block_count(self) -> int: ...
    @property
    def block_size(self) -> int: ...

class NormMap(ProximalMap):
    def __init__(self, thresholds: Array, entry_count: int, part_count: int, p: float) -> None: ...

class ElementwiseMap(ProximalMap): ...

class HuberMap(ElementwiseMap):
    def __init__(self, weights: Array, part_count: int, delta: float) -> None: ...

class CallbackMap(ElementwiseMap):
    def __init__(
        self,
        entry_count: int,
        part_count: int,
        compute_image: Callable[[Array, float], Array],
        compute_derivatives: Callable[[Array, Array, float], Array],
    ) -> None: ...

class ProximalVariable:
    def __init__(
        self, prox: ProximalMap, center: Array, correlations: Array, step_scales: Array, step: float
    ) -> None: ...

class DesignOperator:
    def __init__(
        self,
        matrices: Array,
        matrix_indices: Array | None,
        mixing: Array,
        mixed_count: int,
        value_scales: Array | None,
        normals: Array | None,
        block_size: int,
    ) -> None: ...
    def compute_product(self, coef: Array) -> Array: ...
    def compute_adjoint_product(self, values: Array) -> Array: ...

class NewtonSystem: ...

class GeneralSystem(NewtonSystem):
    def __init__(self, operator: DesignOperator) -> None: ...

class QRSystem(GeneralSystem):
    def __init__(self, operator: DesignOperator, block_size: int) -> None: ...

class SeparableSystem(NewtonSystem):
    def __init__(self, operator: DesignOperator) -> None: ...

class PolyhedralSystem(SeparableSystem): ...
class SmoothSystem(SeparableSystem): ...

class IterativeSystem(NewtonSystem):
    def __init__(self, preconditioner: SeparableSystem) -> None: ...

class SemismoothNewton:
    def __init__(
        self,
        systems: Iterator[NewtonSystem],
        coef: ProximalVariable,
        residual: ProximalVariable | None,
        Y: Array,
        dual: Array,
        threshold: float,
        q: float,
        rho: float,
        dual_scale: float,
    ) -> None: ...
    def compute_coef(self, tolerance: float) -> Array: ...
