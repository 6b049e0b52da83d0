"""Starting values for periods and frequencies, whose likelihood has a local maximum at almost every value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...kernels.waves import Periodic
from ...records import Array
from .hyperparameters import Hyperparameter, Hyperparameters
from .initialization import select_best_start
from .objective import Likelihood
from .periodogram import find_periods
from .scales import clip_weights

EXTRA_PEAK_COUNT = 2
"""The periodogram supplies one peak for each free period, and this many more."""

HARMONIC_NUMBERS = (1, 2, 3)
"""A peak may be one of these harmonics of the period of a `Periodic` kernel."""

MAX_CYCLE_DIFFERENCE = 0.25
"""Two periods belong to one maximum of the likelihood if their cycle counts over the data differ by less."""


class _Cycle(NamedTuple):
    """One `component` of a free period or frequency, and the (n,) `inputs` along which it oscillates."""

    entry: Hyperparameter
    component: int
    inputs: Array

    @property
    def is_frequency(self) -> bool:
        return self.entry.name.endswith("frequency")

    def get_period(self, x: Array) -> float:
        """Return the period at the coordinates `x`."""
        value = abs(self.entry.transform.decode_value(x[self.entry.coordinates]).flat[self.component])
        if not self.is_frequency:
            return float(value)
        return float(2 * np.pi / value) if value else np.inf

    def replace_period(self, x: Array, period: float) -> Array:
        """Return a copy of the coordinates `x` with this `period`. A negative one gives a negative frequency."""
        values = np.array(self.entry.transform.decode_value(x[self.entry.coordinates]))
        values.flat[self.component] = 2 * np.pi / period if self.is_frequency else period
        replaced = x.copy()
        replaced[self.entry.coordinates] = self.entry.transform.encode_value(values)
        return replaced

    def are_equivalent(self, x: Array, other_x: Array) -> bool:
        """Return whether the periods at two coordinate vectors belong to the same maximum of the likelihood."""
        frequency_difference = abs(1 / self.get_period(x) - 1 / self.get_period(other_x))
        return bool(frequency_difference * np.ptp(self.inputs) < MAX_CYCLE_DIFFERENCE)

    def is_aliased(self, x: Array) -> bool:
        """Return whether the period at `x` is shorter than two typical spacings of the inputs."""
        spacings = np.diff(np.unique(self.inputs))
        return bool(len(spacings) and self.get_period(x) < 2 * np.median(spacings))


class PeriodSearch:
    """The free periods and frequencies of some `hyperparameters`, and their candidate values."""

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self.hyperparameters = hyperparameters
        self.cycles = [cycle for entry in hyperparameters.entries for cycle in self._generate_cycles(entry)]

    def _generate_cycles(self, entry: Hyperparameter) -> Iterator[_Cycle]:
        """Yield the components of `entry` if it is a period, or a frequency in a single input."""
        X = self.hyperparameters.problem.X
        if entry.name.endswith("frequency") and X.shape[1] == 1:
            yield _Cycle(entry, 0, X[:, 0])
        if not entry.name.endswith("period"):
            return
        atom = self.hyperparameters.kernel.summands[entry.term].atom
        length_scale = atom.get_length_scales().get(entry.name.removesuffix("period") + "length_scale")
        if length_scale is None or not isinstance(length_scale.atom, Periodic):
            return
        is_per_input = np.ndim(atom.parameters[entry.name]) > 0
        for index, inputs in enumerate(length_scale.transform_points(X).T):
            yield _Cycle(entry, index if is_per_input else 0, inputs)

    def propose_start(self, likelihood: Likelihood, start: Array) -> Array:
        """Return `start` with each period in turn replaced by the most likely peak of the periodogram, if any is."""
        problem = self.hyperparameters.problem
        stride = self.hyperparameters.stride
        weights = clip_weights(problem)[:, ::stride]
        peak_count = len(self.cycles) + EXTRA_PEAK_COUNT
        periods_by_inputs: dict[bytes, list[float]] = {}
        for cycle in self.cycles:
            key = cycle.inputs.tobytes()
            if key not in periods_by_inputs:
                peaks = find_periods(cycle.inputs, problem.Y[:, ::stride], weights, peak_count)
                periods_by_inputs[key] = [peak.period for peak in peaks]
            candidates = [
                self.hyperparameters.clip_coordinates(cycle.replace_period(start, multiple * period))
                for period in periods_by_inputs[key]
                for multiple in self._list_multiples(cycle)
            ]
            is_aliased = bool(candidates) and cycle.is_aliased(start)
            best = select_best_start(likelihood, candidates if is_aliased else [start, *candidates])
            if best is not None and cycle.get_period(best) != cycle.get_period(start):
                start = best
        return start

    def _list_multiples(self, cycle: _Cycle) -> tuple[int, ...]:
        """Return the factors from a peak's period to the candidates of `cycle`."""
        if not cycle.is_frequency:
            return HARMONIC_NUMBERS
        return (1,) if self.hyperparameters.kernel.summands[cycle.entry.term].atom.real else (1, -1)

    def are_equivalent(self, x: Array, other_x: Array) -> bool:
        """Return whether each period at `x` belongs to the same maximum of the likelihood as that at `other_x`."""
        return all(cycle.are_equivalent(x, other_x) for cycle in self.cycles)

    def is_aliased(self, x: Array) -> bool:
        """Return whether a period at `x` is above the Nyquist frequency. On a grid, a longer one is equally likely."""
        return any(cycle.is_aliased(x) for cycle in self.cycles)
