"""The Kalman filter and smoother of a real state-space model on sorted points."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._core.series.sweeps import KalmanFilter, SingleOutputFilter
from .._resources import require_memory, split_range
from ..records import Array, IllConditionedError
from .model import Component

SEGMENT_ENTRY_COUNT = 1 << 17
"""The rows are filtered in segments whose state covariances fit in the CPU cache. Ctrl-C is handled between them."""


class FilterGradient(NamedTuple):
    """The gradient of an objective by the inputs of the filter.

    `process_noise` concatenates the flattened matrices of the components, `transition` holds the derivatives by the
    rate and the frequency of each component, and `noise` has shape (n, T).
    """

    initial_covariance: Array
    process_noise: Array
    transition: Array
    noise: Array


class KalmanSmoother:
    """The innovations form of K(x, x) + diag(`noise`), for ascending `x`.

    `noise` has shape (n, T) and is infinite at the missing values. With a state of size D, the filter takes
    O(n T D²) time and stores n T D numbers.
    """

    def __init__(
        self, components: Sequence[Component], x: Array, noise: Array, segment_entry_count: int = SEGMENT_ENTRY_COUNT
    ) -> None:
        self.components = components
        self._noise = noise
        n, self.output_count = noise.shape
        size = sum(component.state_size for component in components)
        self._state_size = size
        require_memory(
            8 * noise.size * (size + 1),
            f"the filter for {n:,} rows with a state of {size} numbers",
            "use fewer terms, or restrict the fit with centers=",
        )
        self._steps = np.zeros(n)
        np.subtract(x[1:], x[:-1], out=self._steps[1:])
        self._gains = np.empty((n, self.output_count, size))
        self._precisions = np.empty(noise.shape)
        self._segments = split_range(n, max(segment_entry_count // size**2, math.isqrt(n)))
        self._checkpoints = np.empty((len(self._segments), size, size))
        kalman_filter = self._build_fastest_filter()
        covariance = self._build_initial_covariance()
        for rows, checkpoint in zip(self._segments, self._checkpoints):
            checkpoint[:] = covariance
            steps, gains, precisions = self._get_segment(rows)
            failed_row = kalman_filter.factorize_rows(steps, noise[rows], covariance, gains, precisions)
            if failed_row >= 0:
                raise IllConditionedError(
                    f"the observation at x = {x[rows][failed_row]:.17g} is determined by the earlier ones in double "
                    "precision; raise reg or noise, or drop near-duplicate points"
                )

    def _build_initial_covariance(self) -> Array:
        """Return the block-diagonal covariance of the state, without the call overhead of SciPy's `block_diag`."""
        covariance = np.zeros((self._state_size, self._state_size))
        start = 0
        for component in self.components:
            block = component.initial_covariance
            stop = start + len(block)
            covariance[start:stop, start:stop] = block
            start = stop
        return covariance

    def _build_general_filter(self) -> KalmanFilter:
        return KalmanFilter(self.components, self.output_count)

    def _build_fastest_filter(self) -> KalmanFilter | SingleOutputFilter:
        """Return a filter that is used only to factorize and to solve."""
        general_filter = self._build_general_filter()
        is_single = len(self.components) == 1 and self.output_count == 1
        return SingleOutputFilter(general_filter) if is_single else general_filter

    def _get_segment(self, rows: slice) -> tuple[Array, Array, Array]:
        return self._steps[rows], self._gains[rows], self._precisions[rows]

    def compute_log_determinant(self) -> float:
        """Return the log-determinant on the observed entries."""
        return -float(np.log(self._precisions[self._precisions > 0]).sum())

    def solve_system(self, rhs: Array) -> Array:
        """Return the solution for a real (n, T, k) `rhs` in C order, with zeros at the missing values."""
        kalman_filter = self._build_fastest_filter()
        solution = np.empty(rhs.shape)
        mean = np.zeros((self._state_size, rhs.shape[2]))
        costate = np.zeros_like(mean)
        for rows in self._segments:
            kalman_filter.solve_forward(*self._get_segment(rows), rhs[rows], mean, solution[rows])
        for rows in reversed(self._segments):
            kalman_filter.solve_backward(*self._get_segment(rows), costate, solution[rows])
        return solution

    def compute_smoothed_variances(self) -> Array:
        """Return an (n, T) array that holds the variance at each missing value, given all observations."""
        kalman_filter = self._build_general_filter()
        information = np.zeros((self._state_size, self._state_size))
        variances = np.zeros(self._noise.shape)
        for rows in reversed(self._segments):
            kalman_filter.compute_smoothed_variances(*self._get_segment(rows), information, variances[rows])
        return variances

    @cached_property
    def _observation_matrix(self) -> Array:
        """The (D, T) transpose of the map from the state to the outputs."""
        return np.vstack([np.eye(component.state_size, self.output_count) for component in self.components])

    def compute_predicted_variances(self, rows: Array) -> Array:
        """Return the (m, T) variances at `rows`, given the earlier observations."""
        return np.einsum("itd,dt->it", self._gains[rows], self._observation_matrix)

    def compute_smoothed_covariance(self, rows: Array) -> Array:
        """Return the (m, T, m, T) covariance of m ascending, unobserved `rows`, given all observations.

        Between two consecutive ones, the costates of all later rows are multiplied by one (D, D) matrix.
        """
        n, output_count = self._noise.shape
        size = self._state_size
        kalman_filter = self._build_general_filter()
        covariance = np.zeros((len(rows), output_count, len(rows), output_count))
        costates = np.zeros((size, len(rows), output_count))
        information = np.zeros((size, size))
        segment_length = self._segments[0].stop
        workspace = np.empty((segment_length, output_count, size))
        ends = [*rows[1:] + 1, n]
        for index in reversed(range(len(rows))):
            start = rows[index] + 1
            transition = np.eye(size)
            for stop in range(ends[index], start, -segment_length):
                segment = self._get_segment(slice(max(stop - segment_length, start), stop))
                workspace[: len(segment[0])] = 0
                kalman_filter.solve_backward(*segment, transition, workspace)
                kalman_filter.compute_smoothed_variances(*segment, information, workspace.reshape(-1, output_count))
            gains = self._gains[rows[index]]
            costates = np.tensordot(transition, costates, 1)
            costates[:, index] = self._observation_matrix - information @ gains.T
            covariance[index] = np.tensordot(gains, costates, 1)
            covariance[index + 1 :, :, index] = covariance[index, :, index + 1 :].transpose(1, 2, 0)
        return covariance

    def compute_inverse_blocks(self, starts: Array, length: int) -> Array:
        """Return the diagonal blocks of the inverse on disjoint ranges of `length` rows that begin at `starts`."""
        n, output_count = self._noise.shape
        order = length * output_count
        block_rows = np.full(n, -1, np.intp)
        block_rows[np.add.outer(starts, np.arange(length)).ravel()] = output_count * np.arange(len(starts) * length)
        blocks = np.zeros((len(starts), order, order))
        kalman_filter = self._build_general_filter()
        information = np.zeros((self._state_size, self._state_size))
        costate = np.zeros((self._state_size, order))
        for rows in reversed(self._segments):
            segment = self._get_segment(rows)
            kalman_filter.compute_inverse_blocks(
                *segment, block_rows[rows], information, costate, blocks.reshape(-1, order)
            )
        return blocks + np.triu(blocks, 1).swapaxes(1, 2) if order > 1 else blocks

    def compute_gradient(self, rhs: Array, count: float) -> FilterGradient:
        """Return the gradient of `count` * log det + trace(rhs' solve_system(rhs)), by one reverse pass.

        Each segment is filtered again from its checkpoint, to recover the state covariances and means.
        """
        kalman_filter = self._build_general_filter()
        size = self._state_size
        column_count = rhs.shape[2]
        whitened = np.empty(rhs.shape)
        initial_means = np.zeros((len(self._segments), size, column_count))
        for index, rows in enumerate(self._segments[:-1]):
            initial_means[index + 1] = initial_means[index]
            kalman_filter.solve_forward(*self._get_segment(rows), rhs[rows], initial_means[index + 1], whitened[rows])
        gradient = FilterGradient(
            initial_covariance=np.zeros((size, size)),
            process_noise=np.zeros(sum(component.block_size**2 for component in self.components)),
            transition=np.zeros((len(self.components), 2)),
            noise=np.empty(self._noise.shape),
        )
        costate = np.zeros((size, column_count))
        segment_length = self._segments[0].stop
        covariances = np.empty((segment_length, size, size))
        means = np.empty((segment_length, size, column_count))
        for rows, checkpoint, mean in reversed(list(zip(self._segments, self._checkpoints, initial_means))):
            steps = self._steps[rows]
            gains = self._gains[rows].copy()
            precisions = self._precisions[rows].copy()
            kalman_filter.factorize_rows(steps, self._noise[rows], checkpoint.copy(), gains, precisions, covariances)
            kalman_filter.solve_forward(steps, gains, precisions, rhs[rows], mean, whitened[rows], means)
            kalman_filter.accumulate_gradient(
                steps,
                gains,
                precisions,
                whitened[rows],
                covariances,
                means,
                count,
                gradient.initial_covariance,
                costate,
                gradient.noise[rows],
                gradient.process_noise,
                gradient.transition,
            )
        return gradient
