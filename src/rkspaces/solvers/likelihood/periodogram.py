"""The dominant periods of irregularly sampled series, from the Lomb-Scargle periodogram.

A full Lomb-Scargle periodogram costs O(n²). Here an FFT of the binned data locates each peak in O(n log n), and the
Lomb-Scargle periodogram is evaluated around it.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.signal on first use, which keeps it out of the library's import time

from ...records import Array
from .scales import find_inliers

MIN_DISTINCT_POINT_COUNT = 8
"""With fewer points, a trend and a sinusoid leave too few degrees of freedom."""

MAX_OUTPUT_COUNT = 8
"""The periodograms of at most this many evenly spaced outputs are summed."""

MIN_CYCLE_COUNT = 1.5
MAX_CYCLES_PER_POINT = 8
MAX_CYCLE_COUNT = 1 << 17
"""The range of frequencies in cycles over the data. The limits above apply to clustered and to very long series."""

BINS_PER_CYCLE = 4
OVERSAMPLING_FACTOR = 4
"""The FFT has this many bins in the shortest period, and this many frequencies in the width of a peak."""

REFINEMENT_OFFSETS = np.linspace(-0.3, 0.3, 13)
"""The frequencies at which the Lomb-Scargle periodogram is evaluated, in cycles from the peak of the FFT."""

MIN_BAND_CYCLE_COUNT = 16
"""The background power is the median over bands that start at this width in cycles, and double."""

SIGNIFICANCE_MARGIN = 3.0
"""Noise exceeds log(frequency count) + this margin times the background with a probability of about exp(-margin)."""

NEGLIGIBLE_VARIANCE_FRACTION = 1e-20
"""A residual with a smaller fraction of the targets' mean square is rounding error."""


class Peak(NamedTuple):
    """A `period`, and its `power`: the fraction of the detrended variance that a sinusoid of that period explains."""

    period: float
    power: float


class _Series(NamedTuple):
    """The observed `times` of one output in [0, 1], its `residuals` at a variance of 1, and `weights` of sum 1."""

    times: Array
    residuals: Array
    weights: Array

    @property
    def variance(self) -> float:
        return float(self.weights @ self.residuals**2)

    def subtract_fit(self, *columns: Array) -> _Series:
        """Return the series minus its least-squares fit by a line and `columns`."""
        design = np.column_stack([np.ones(len(self.times)), self.times, *columns])
        weighted_design = design.T * self.weights
        coef = np.linalg.lstsq(weighted_design @ design, weighted_design @ self.residuals)[0]
        return self._replace(residuals=self.residuals - design @ coef)

    def subtract_sinusoid(self, cycle_count: float) -> _Series:
        """Return the series minus its least-squares fit by a line and a sinusoid."""
        phases = 2 * np.pi * cycle_count * self.times
        return self.subtract_fit(np.cos(phases), np.sin(phases))


def find_periods(
    x: Array, Y: Array, weights: Array, count: int = 3, *, requires_significance: bool = False
) -> list[Peak]:
    """Return at most `count` peaks of the (n, T) targets `Y` with (n, T) `weights` at the (n,) inputs `x`.

    Each peak is the strongest one that is significant against the local background after the earlier ones are
    subtracted, so a trend or red noise does not mask it. Unless `requires_significance`, the first is returned in
    any case.
    """
    inlier_mask = find_inliers(x[:, None])[:, 0]
    points = np.unique(x[inlier_mask])
    if len(points) < MIN_DISTINCT_POINT_COUNT:
        return []
    span = points[-1] - points[0]
    nyquist_cycle_count = span / np.median(np.diff(points)) / 2
    max_cycle_count = min(nyquist_cycle_count, MAX_CYCLES_PER_POINT * len(points), MAX_CYCLE_COUNT)
    outputs = _detrend_outputs((x[inlier_mask] - points[0]) / span, Y[inlier_mask], weights[inlier_mask])
    peaks = list[Peak]()
    while outputs and len(peaks) < count and max_cycle_count > MIN_CYCLE_COUNT + 1:
        cycle_count, is_significant = _locate_peak(outputs, max_cycle_count)
        if (peaks or requires_significance) and not is_significant:
            break
        cycle_count = _refine_peak(outputs, cycle_count)
        remainders = [series.subtract_sinusoid(cycle_count) for series in outputs]
        power = np.mean([series.variance - remainder.variance for series, remainder in zip(outputs, remainders)])
        peaks.append(Peak(float(span / cycle_count), float(power)))
        outputs = [series for series in remainders if series.variance > NEGLIGIBLE_VARIANCE_FRACTION]
    return peaks


def _detrend_outputs(times: Array, Y: Array, weights: Array) -> list[_Series]:
    """Return the standardized residuals from a line of the real and imaginary parts of a sample of the outputs."""
    outputs = []
    for output in range(0, Y.shape[1], -(-Y.shape[1] // MAX_OUTPUT_COUNT)):
        observed_mask = weights[:, output] > 0
        if observed_mask.sum() < MIN_DISTINCT_POINT_COUNT:
            continue
        fractions = weights[observed_mask, output] / weights[:, output].sum()
        for values in Y[observed_mask, output].real, Y[observed_mask, output].imag:
            if not values.any():
                continue
            series = _Series(times[observed_mask], values / abs(values).max(), fractions).subtract_fit()
            if series.variance > NEGLIGIBLE_VARIANCE_FRACTION:
                outputs.append(series._replace(residuals=series.residuals / np.sqrt(series.variance)))
    return outputs


def _locate_peak(outputs: list[_Series], max_cycle_count: float) -> tuple[float, bool]:
    """Return the cycle count of the strongest significant peak or else the most prominent, and if it is significant."""
    bin_count = 1 << int(np.ceil(np.log2(BINS_PER_CYCLE * max_cycle_count)))
    power = np.zeros(int(OVERSAMPLING_FACTOR * max_cycle_count))
    for times, residuals, weights in outputs:
        binned = np.bincount(np.rint(times * bin_count).astype(np.intp), weights * residuals)
        power += abs(np.fft.rfft(binned, OVERSAMPLING_FACTOR * bin_count)[: len(power)]) ** 2
    prominence = power / _estimate_background(power)
    prominence[: int(OVERSAMPLING_FACTOR * MIN_CYCLE_COUNT)] = 0
    significant_mask = prominence > np.log(len(power)) + SIGNIFICANCE_MARGIN
    is_significant = bool(significant_mask.any())
    index = np.argmax(power * significant_mask if is_significant else prominence)
    return float(index / OVERSAMPLING_FACTOR), is_significant


def _estimate_background(power: Array) -> Array:
    """Return the mean power of the noise at each frequency, interpolated between the medians of frequency bands."""
    edges = [0]
    while edges[-1] < len(power):
        edges.append(max(2 * edges[-1], OVERSAMPLING_FACTOR * MIN_BAND_CYCLE_COUNT))
    if len(edges) > 2 and len(power) - edges[-2] < edges[1]:
        del edges[-2]
    edges[-1] = len(power)
    centers = [(start + stop) / 2 for start, stop in pairwise(edges)]
    medians = np.array([np.median(power[start:stop]) for start, stop in pairwise(edges)])
    log_means = np.log(np.maximum(medians / np.log(2), np.finfo(float).tiny))  # the power of noise is exponential
    return np.exp(np.interp(np.log1p(np.arange(len(power))), np.log(centers), log_means))


def _refine_peak(outputs: list[_Series], cycle_count: float) -> float:
    """Return the maximizer of the Lomb-Scargle periodogram near `cycle_count`, by parabolic interpolation."""
    cycle_counts = cycle_count + REFINEMENT_OFFSETS
    power = np.zeros(len(cycle_counts))
    for times, residuals, weights in outputs:
        power += scipy.signal.lombscargle(
            times, residuals, 2 * np.pi * cycle_counts, weights=weights, floating_mean=True
        )
    index = int(np.argmax(power))
    if index in (0, len(power) - 1):
        return float(cycle_counts[index])
    left, center, right = power[index - 1 : index + 2]
    offset = (right - left) / (2 * (2 * center - left - right))
    return float(cycle_counts[index] + offset * (cycle_counts[1] - cycle_counts[0]))
