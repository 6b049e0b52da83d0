"""A kernel in one input as the covariance of a real state-space model, which is a sum of independent components."""

import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from ..kernels.base import Kernel, Term
from ..kernels.structure import Brownian, StateSpace
from ..kernels.sweeps import find_semiseparable_form
from ..records import Array

REAL_EMBEDDING = np.array([[1, 1j], [-1j, 1]])
"""Re kron(B, REAL_EMBEDDING) acts on (real, imaginary) pairs as B acts on complex numbers."""

CONJUGATE_RTOL = 1e-14
"""Two waves share one state if their matrices are conjugate to this tolerance."""


class Source(NamedTuple):
    """The wave of a kernel term that contributes to a component; conjugated if its frequency is negative."""

    term_index: int
    wave_index: int
    is_conjugated: bool


@cache
def _compute_matern_covariance(order: int) -> Array:
    """Return the stationary covariance of the `order` + 1 variables of a Matern state, the first with variance 1."""
    degrees = range(order, -1, -1)
    moments = np.array([[math.comb(i + j, i) / 2 ** (i + j) for j in degrees] for i in degrees])
    return moments / moments[0, 0]


@dataclass
class Component:
    """The kernel matern(rate |x - z|) Re(`matrix` exp(i frequency (x - z))), or `matrix` times a `brownian` kernel.

    Its state has `order` + 1 blocks. Each of its `sources` contributes an equal part: a wave and its conjugate share
    one state.
    """

    order: int
    rate: float
    frequency: float
    matrix: Array
    brownian: Brownian | None = None
    sources: list[Source] = field(default_factory=list)

    @property
    def is_brownian(self) -> bool:
        return self.brownian is not None

    @property
    def part_count(self) -> int:
        """2 if each output has a real and an imaginary part in the state, and otherwise 1."""
        return 2 if self.frequency or self.matrix.imag.any() else 1

    @property
    def block_size(self) -> int:
        return self.part_count * len(self.matrix)

    @property
    def state_size(self) -> int:
        return (self.order + 1) * self.block_size

    @property
    def order_covariance(self) -> Array:
        """The covariance between the blocks of the state at the first point."""
        return _compute_matern_covariance(self.order) if self.brownian is None else self.brownian.linear

    @property
    def block_covariance(self) -> Array:
        """The covariance within one block of the state."""
        real = self.matrix.real
        imag = self.matrix.imag
        return np.block([[real, -imag], [imag, real]]) if self.part_count == 2 else real

    @property
    def process_noise(self) -> Array:
        """The covariance of the white noise that drives the state."""
        return self.block_covariance if self.brownian is None else self.brownian.rate * self.block_covariance

    @property
    def initial_covariance(self) -> Array:
        """The covariance of the state at the first point."""
        blocks = np.multiply.outer(self.order_covariance, self.block_covariance)  # np.kron has a high call overhead
        return blocks.swapaxes(1, 2).reshape(self.state_size, -1)

    def reverse_time(self, length: float) -> Component:
        """Return the same kernel, with the input measured backward from the end of an interval of this `length`."""
        if self.brownian is None:
            return replace(self, matrix=self.matrix.conj())
        rate, linear = self.brownian
        reflection = np.array([[1, length], [0, -1]])
        reflected_linear = reflection @ linear @ reflection.T + rate * np.array([[length, -1], [-1, 0]])
        return replace(self, brownian=Brownian(rate, reflected_linear))

    def compute_matrix_gradient(self, block_gradient: Array) -> Array:
        """Convert a gradient by `block_covariance` to the G whose differential is Re sum(G * d `matrix`)."""
        if self.part_count == 1:
            return block_gradient
        quadrants = block_gradient.reshape(2, len(self.matrix), 2, -1).swapaxes(1, 2)
        return quadrants[0, 0] + quadrants[1, 1] + 1j * (quadrants[0, 1] - quadrants[1, 0])


def is_series(kernel: Kernel, X: Array) -> bool:
    """Return whether `kernel` has a state-space model on `X`, so that its Gram matrix factorizes in linear time."""
    if X.shape[1] != 1 or not len(X) or not kernel.terms:
        return False
    return all(
        atom.state_space() or find_semiseparable_form(atom, X.min(), X.max()) is not None for atom, _ in kernel.summands
    )


def embed_term_matrix(term: Term, output_count: int, is_complex: bool) -> Array:
    """Return the matrix of `term` for `output_count` outputs or, if `is_complex`, for their interleaved parts."""
    matrix = term.expand_matrix(output_count, 1)
    return np.kron(matrix, REAL_EMBEDDING) if is_complex else matrix


def build_components(
    terms: Sequence[Term], output_count: int, is_complex: bool, low: float, high: float
) -> list[Component]:
    """Return the components of the sum of `terms` on the interval [`low`, `high`]."""
    components: list[Component] = []
    for term_index, term in enumerate(terms):
        form = find_semiseparable_form(term.atom, low, high)
        matrix = embed_term_matrix(term, output_count, is_complex)
        if not isinstance(form, StateSpace):
            components.append(Component(1, 0.0, 0.0, matrix.real, form, [Source(term_index, 0, False)]))
            continue
        for wave_index, (frequency, amplitude) in enumerate(form.waves):
            source = Source(term_index, wave_index, frequency < 0)
            wave_matrix = amplitude * (matrix.conj() if source.is_conjugated else matrix)
            _add_component(components, Component(form.order, form.rate, abs(frequency), wave_matrix, None, [source]))
    return components


def _add_component(components: list[Component], new: Component) -> None:
    """Merge `new` into the component of its conjugate wave, or append it to `components` if there is none."""
    for existing in components:
        if existing.is_brownian or len(existing.sources) > 1:
            continue
        has_same_dynamics = (existing.order, existing.rate, existing.frequency) == (new.order, new.rate, new.frequency)
        if has_same_dynamics and np.allclose(existing.matrix, new.matrix, rtol=CONJUGATE_RTOL, atol=0):
            existing.matrix = existing.matrix + new.matrix
            existing.sources += new.sources
            return
    components.append(new)
