"""The chain rule from a gradient by the inputs of the Kalman filter to that by the parameters of the kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.base import Atom, Term
from ..kernels.structure import Brownian, StateSpace
from ..kernels.sweeps import find_semiseparable_form
from ..records import Array
from .kalman import FilterGradient
from .model import REAL_EMBEDDING, Component, embed_term_matrix

DIFFERENCE_STEP = 2.0**-18
"""The relative step of the central difference of the closed-form map from a parameter to the state-space form."""


class WaveGradient(NamedTuple):
    """The gradient by the `matrix` (with its amplitude), `rate` and `frequency` of one wave.

    For a Brownian term, `rate` and `linear` are the derivatives by the fields of its `Brownian` form.
    """

    matrix: Array
    rate: float
    frequency: float
    linear: Array


def compute_term_gradients(
    terms: Sequence[Term], components: Sequence[Component], gradient: FilterGradient, is_complex: bool, low: float
) -> list[tuple[dict[str, Array], Array]]:
    """Return the gradients by the learnable parameters and by the matrix of each of `terms`.

    `components` were built from `terms` on an interval that starts at `low`.
    """
    waves_by_term: dict[int, dict[int, WaveGradient]] = defaultdict(dict)
    for component, total in zip(components, _split_by_component(components, gradient)):
        fraction = 1 / len(component.sources)
        for term_index, wave_index, is_conjugated in component.sources:
            matrix = total.matrix.conj() if is_conjugated else total.matrix
            frequency = -total.frequency if is_conjugated else total.frequency
            wave = WaveGradient(matrix, fraction * total.rate, fraction * frequency, total.linear)
            waves_by_term[term_index][wave_index] = wave
    term_gradients = []
    for term_index, term in enumerate(terms):
        waves = [wave for _, wave in sorted(waves_by_term[term_index].items())]
        term_gradients.append(_compute_term_gradient(term, waves, is_complex, low))
    return term_gradients


def _split_by_component(components: Sequence[Component], gradient: FilterGradient) -> Iterator[WaveGradient]:
    """Yield the gradient by the fields of each component."""
    state_offset = 0
    noise_offset = 0
    for component, (rate_gradient, frequency_gradient) in zip(components, gradient.transition):
        block_covariance = component.block_covariance
        block_count = component.order + 1
        state = slice(state_offset, state_offset + component.state_size)
        initial_gradient = gradient.initial_covariance[state, state]
        initial_gradient = initial_gradient.reshape(block_count, len(block_covariance), block_count, -1)
        noise_gradient = gradient.process_noise[noise_offset : noise_offset + block_covariance.size]
        noise_gradient = noise_gradient.reshape(block_covariance.shape)
        if component.brownian is not None:
            rate_gradient = (noise_gradient * block_covariance).sum()
            noise_gradient = component.brownian.rate * noise_gradient
        block_gradient = np.einsum("ab,aibj->ij", component.order_covariance, initial_gradient) + noise_gradient
        linear_gradient = np.einsum("aibj,ij->ab", initial_gradient, block_covariance)
        matrix_gradient = component.compute_matrix_gradient(block_gradient)
        yield WaveGradient(matrix_gradient, rate_gradient, frequency_gradient, linear_gradient)
        state_offset = state.stop
        noise_offset += block_covariance.size


def _compute_term_gradient(
    term: Term, waves: list[WaveGradient], is_complex: bool, low: float
) -> tuple[dict[str, Array], Array]:
    form = find_semiseparable_form(term.atom, low, low)
    output_count = len(waves[0].matrix) // (2 if is_complex else 1)
    amplitudes = [amplitude for _, amplitude in form.waves] if isinstance(form, StateSpace) else [1.0]
    matrix_gradient = np.tensordot(amplitudes, [wave.matrix for wave in waves], 1)
    if is_complex:
        embedded_gradient = matrix_gradient.reshape(output_count, 2, output_count, 2)
        matrix_gradient = np.einsum("sapb,ab->sp", embedded_gradient, REAL_EMBEDDING)
    if not term.matrix.ndim:
        matrix_gradient = np.asarray(matrix_gradient.trace())
    matrix = embed_term_matrix(term, output_count, is_complex)
    amplitude_gradients = [float((wave.matrix * matrix).real.sum()) for wave in waves]

    def evaluate_linearization(atom: Atom) -> float:
        """Return the linearized objective, up to a constant, if the term had this `atom`."""
        perturbed = find_semiseparable_form(atom, low, low)
        if isinstance(perturbed, StateSpace) and isinstance(form, StateSpace):
            return _compute_wave_differential(form, perturbed, waves, amplitude_gradients)
        assert isinstance(perturbed, Brownian)
        return float(waves[0].rate * perturbed.rate + (waves[0].linear * perturbed.linear).sum())

    parameter_gradients = {}
    for name in term.atom.learnable:
        value = np.asarray(term.atom.parameters[name], float)
        step = DIFFERENCE_STEP * (abs(value.item()) or 1)
        upper = evaluate_linearization(term.atom.with_parameters(**{name: (value + step)[()]}))
        lower = evaluate_linearization(term.atom.with_parameters(**{name: (value - step)[()]}))
        parameter_gradients[name] = np.full(value.shape, (upper - lower) / (2 * step))
    return parameter_gradients, matrix_gradient


def _compute_wave_differential(
    form: StateSpace, perturbed: StateSpace, waves: list[WaveGradient], amplitude_gradients: list[float]
) -> float:
    """Return the first-order change of the objective from `form` to `perturbed`.

    A perturbation may split waves of equal frequency, so each perturbed wave is matched with the nearest one.
    """
    frequencies, amplitudes = np.array(form.waves).T
    rate_change = perturbed.rate - form.rate
    differential = 0.0
    amplitude_ratios = np.zeros(len(waves))
    for frequency, amplitude in perturbed.waves:
        nearest = int(np.argmin(abs(frequencies - frequency)))
        ratio = amplitude / amplitudes[nearest]
        frequency_change = frequency - frequencies[nearest]
        differential += ratio * (waves[nearest].rate * rate_change + waves[nearest].frequency * frequency_change)
        amplitude_ratios[nearest] += ratio
    amplitude_changes = (amplitude_ratios - 1) * amplitudes
    return differential + float(amplitude_changes @ amplitude_gradients)
