"""The factorization of a system whose outputs decouple."""

from collections.abc import Sequence

import numpy as np

from ..records import Array
from .base import Factorization, LinearSolution, compute_schur_diagonals, intersect_capabilities, solve_systems
from .decoupling import Decoupling, decouple_outputs
from .system import System


class ChannelFactorization(Factorization):
    """One factorization in `components` for each part of a `decoupling`."""

    def __init__(self, decoupling: Decoupling, components: Sequence[Factorization]) -> None:
        self.decoupling = decoupling
        self.components = components
        self.system = decoupling.system
        self.capabilities = intersect_capabilities(components)
        self.needs_residual_check = any(component.needs_residual_check for component in components)
        names = {component.name for component in components if component.system.kernel.terms}
        self.name = ", ".join(sorted(names)) or components[0].name
        if decoupling.unmixing is not None and decoupling.unmixing.ndim == 2:
            self.name = f"kronecker {self.name}"

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        solutions = solve_systems(self.components, self.decoupling.split_rhs(rhs), tolerance)
        values = self.decoupling.join_coefficients([solution.values for solution in solutions])
        return LinearSolution(values, max(solution.iteration_count for solution in solutions))

    def multiply_kernel(self, coef: Array) -> Array:
        if self.decoupling.is_reshape:
            return self.components[0].multiply_kernel(coef.reshape(len(coef), 1, -1)).reshape(coef.shape)
        return super().multiply_kernel(coef)

    def compute_log_determinant(self) -> float:
        decoupling = self.decoupling
        pairs = zip(decoupling.parts, self.components)
        total = sum(len(part.channels) * component.compute_log_determinant() for part, component in pairs)
        mixing = decoupling.mixing
        if mixing is None:
            return total
        if mixing.ndim == 1:
            observed_mask = self.system.observed_mask.reshape(len(self.system.X), decoupling.channel_count, -1)
            return total + 2 * float(observed_mask.sum(axis=(0, 2)) @ np.log(mixing))
        channel_order = self.system.observed_count / decoupling.channel_count
        return total + 2 * channel_order * float(np.linalg.slogdet(mixing)[1])

    def compute_inverse_blocks(self, rows: Array) -> Array:
        pieces = [component.compute_inverse_blocks(rows) for component in self.components]
        return self.decoupling.join_blocks(pieces, self.decoupling.unmixing)

    def compute_schur_diagonal(self, Z: Array) -> Array:
        decoupling = self.decoupling
        pairs = zip(decoupling.parts, compute_schur_diagonals(self.components, Z))
        pieces = [np.repeat(diagonal[:, :, None], len(part.channels), axis=2) for part, diagonal in pairs]
        squared_mixing = None if decoupling.mixing is None else abs(decoupling.mixing) ** 2
        return decoupling.join_channels(pieces, squared_mixing)[:, :, 0]

    def compute_schur_complement(self, Z: Array) -> Array:
        pieces = [component.compute_schur_complement(Z)[None] for component in self.components]
        return self.decoupling.join_blocks(pieces, self.decoupling.mixing)[0]

    def append_rows(self, system: System) -> Factorization | None:
        decoupling = decouple_outputs(system)
        if decoupling is None or not self.decoupling.has_same_channels(decoupling):
            return None
        components = []
        for component, part in zip(self.components, decoupling.parts):
            extended = component.append_rows(part.system)
            if extended is None:
                return None
            components.append(extended)
        return ChannelFactorization(decoupling, components)
