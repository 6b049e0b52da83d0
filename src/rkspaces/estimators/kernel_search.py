"""The greedy search for the kernel of one group of outputs."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from ..data.problem import Problem, select_outputs
from ..kernels.base import Kernel
from ..kernels.radial import Matern
from ..records import Array, IllConditionedError
from ..solvers.likelihood.scales import center_targets
from ..statespace.model import is_series
from . import proposals
from .evidence import (
    FINISHING,
    NEIGHBOR_COUNT,
    PARAMETER_PENALTY,
    SCREENING,
    Candidate,
    fit_candidate,
    plan_candidate_neighbors,
    plan_neighbors,
)
from .held_out import HeldOutErrors, check_robust_fit, compute_held_out_errors
from .principal_components import couple_principal_components
from .summary import Trial, describe_candidate

type RobustOption = bool | Literal["auto"]

MIN_GAIN_PER_OBSERVATION = 0.003
"""A smaller gain in score does not change the predictions enough to justify a more expensive kernel."""

MAX_DEFICIT = 10
MAX_DEFICIT_PER_OBSERVATION = 0.01
"""After its first steps, a candidate rarely recovers more evidence than the sum of these."""

MIN_SMOOTHNESS_GAIN = 0.5
"""A smaller gain is within the tolerance of the maximization."""

MAX_SMOOTHNESS_RECOVERY = 1.0
"""A kernel that scores this far below white noise has no signal whose smoothness could matter."""

MAX_COLD_START_NOISE = 0.1
"""At a lower noise, the length scales of a Gaussian kernel are often far below those of a Matern kernel."""

MAX_GAUSSIAN_ROWS_PER_NEIGHBOR = 100
"""In many inputs, near rows screen the others poorly. The Vecchia likelihood then cannot detect that a Gaussian kernel
is too smooth for an exact fit on far more rows, whose error would stop falling."""

MIN_OBSERVATIONS_PER_PARAMETER = 8
"""An additional term or input map is tried only if the data can determine all hyperparameters."""

MIN_ROWS_PER_LENGTH_SCALE = 0.5
MAX_LENGTH_SCALE_COUNT = 500
"""The limits for a length scale per input: beyond them the prior decides alone, or a Newton step is too expensive."""

MAX_HARMONIC_ROUNDS = 2
"""The number of times that periodic terms are added and refitted."""

MAX_SPLIT_COUNT = 3
MIN_REPEATED_SPLIT_GAIN = 0.15
"""The number of splits of terms, and the gain in score for each observation after which another one is tried."""

NEGLIGIBLE_SQUARED_ERROR = 1e-6
"""Below this held-out error of the standardized outputs, no more expensive candidate is tried."""

MAX_PARAMETER_FRACTION = 1 / 3
"""With more hyperparameters for each observation than this, the priors determine the remaining ones."""

NEGLIGIBLE_SIGNAL_FRACTION = 1e-3
"""The signal variance of a model of white noise, relative to the noise variance."""


class KernelSearch:
    """The best candidate so far for some `outputs` of a standardized `problem`, compared on a `sample` of its rows.

    Every comparison is appended to `trials`.
    """

    def __init__(self, problem: Problem, sample: Problem, outputs: Array, trials: list[Trial]) -> None:
        self.outputs = outputs
        self.trials = trials
        self.problem = problem
        self.sample = sample
        if len(outputs) < problem.Y.shape[1]:
            self.problem = select_outputs(problem, outputs)
            self.sample = self.problem if sample is problem else select_outputs(sample, outputs)
        self.best = proposals.propose_matern()
        self.is_robust = False
        self.input_map: proposals.InputMap | None = None
        self.fixed: list[str] | None = None
        self._errors: tuple[Candidate, HeldOutErrors] | None = None

    @property
    def kernel(self) -> Kernel:
        """The kernel of the best candidate on the inputs that the search was given."""
        return self.best.kernel if self.input_map is None else self.input_map.compose_kernel(self.best.kernel)

    @property
    def observation_count(self) -> int:
        """The number of observed entries of the sample."""
        return int(np.count_nonzero(self.sample.entry_weights))

    @property
    def variance_inflation(self) -> float:
        """Akaike's ratio of the squared error at new rows to that at which the hyperparameters were fitted."""
        observation_count = int(np.count_nonzero(self.problem.entry_weights))
        fraction = min(self.best.parameter_count / observation_count, MAX_PARAMETER_FRACTION)
        return (1 + fraction) / (1 - fraction)

    @property
    def held_out_errors(self) -> HeldOutErrors:
        """The leave-one-out errors of the best candidate."""
        if self._errors is None or self._errors[0] is not self.best:
            self._errors = self.best, compute_held_out_errors(self.best, self.sample)
        return self._errors[1]

    @property
    def _is_error_negligible(self) -> bool:
        return bool(self.held_out_errors.squared.max() < NEGLIGIBLE_SQUARED_ERROR)

    def record_trial(self, description: str, score: float, is_accepted: bool, error: float | None = None) -> None:
        """Append a comparison on the sample to `trials`."""
        self.trials.append(Trial(tuple(self.outputs.tolist()), description, score, is_accepted, error))

    def try_candidate(self, start: Candidate | None, min_gain: float = 0.0) -> bool:
        """Fit `start`, and accept it if it raises the score by more than `min_gain`. Return whether it did."""
        if start is None:
            return False
        try:
            candidate = self._screen_candidate(start)
        except IllConditionedError:
            if self.best.noise is None:
                raise
            return False
        is_accepted = candidate.score > self.best.score + min_gain
        self.record_trial(describe_candidate(candidate), candidate.score, is_accepted)
        if is_accepted:
            self.best = candidate
        return is_accepted

    def _screen_candidate(self, start: Candidate) -> Candidate:
        """Fit `start` on the sample, but stop early if it stays far behind the best candidate."""
        max_deficit = MAX_DEFICIT + MAX_DEFICIT_PER_OBSERVATION * self.observation_count
        return fit_candidate(start, self.sample, SCREENING, self.fixed, min_evidence=self.best.evidence - max_deficit)

    def _restart_from(self, start: Candidate) -> None:
        """Make `start` the best candidate, with its score on a sample whose weights or inputs have changed."""
        self.best = fit_candidate(start, self.sample, SCREENING, self.fixed)

    def try_extension(self, start: Candidate | None) -> bool:
        """Try a more expensive candidate, which needs enough observations and a practically relevant gain."""
        if start is None or MIN_OBSERVATIONS_PER_PARAMETER * start.parameter_count > self.observation_count:
            return False
        return self.try_candidate(start, PARAMETER_PENALTY + MIN_GAIN_PER_OBSERVATION * self.observation_count)

    def select_length_scales(self) -> None:
        """Compare one length scale with one for each input."""
        self.try_candidate(proposals.propose_matern())
        row_count, dimension = self.sample.X.shape
        if 1 < dimension <= min(row_count / MIN_ROWS_PER_LENGTH_SCALE, MAX_LENGTH_SCALE_COUNT):
            length_scale = self.best.kernel.parameters["length_scale"]
            self.try_candidate(proposals.propose_matern(np.full(dimension, length_scale)))

    def select_smoothness(self, term_index: int = 0, steps: tuple[int, ...] = (-1, 1)) -> None:
        """Make one term rougher while the score rises, or else smoother."""
        if self.best.score < self._fit_white_noise()[1] - MAX_SMOOTHNESS_RECOVERY:
            return
        for step in steps:
            initial = self.best
            while self.try_candidate(self._propose_smoothness(term_index, step), MIN_SMOOTHNESS_GAIN):
                pass
            if self.best is not initial:
                return

    def _propose_smoothness(self, term_index: int, step: int) -> Candidate | None:
        start = proposals.propose_smoothness(self.best, term_index, step)
        if start is None or not _has_gaussian_term(start.kernel) or _has_gaussian_term(self.best.kernel):
            return start
        row_count, dimension = self.problem.X.shape
        if dimension > proposals.MAX_SPATIAL_DIMENSION and row_count > MAX_GAUSSIAN_ROWS_PER_NEIGHBOR * NEIGHBOR_COUNT:
            return None
        is_single_term = len(start.kernel.summands) == 1
        if is_series(self.best.kernel, self.problem.X):
            # The Gaussian kernel has no state-space form, so it must be cheap without one.
            effort = FINISHING if is_single_term and start.kernel.is_scalar else SCREENING
            if np.size(self.problem.X) * start.kernel.get_block_size(1) > effort.max_dense_order:
                return None
        if is_single_term and start.kernel.is_scalar and start.fitted_noise[0] < MAX_COLD_START_NOISE:
            return replace(start, noise=None)
        return start

    def select_structure(self) -> None:
        """Try additional terms and input maps, each on top of those that were accepted."""
        self._select_harmonics()
        if not self.has_signal:
            return
        if self.sample.X.shape[1] > 1 and self._is_error_negligible:  # a series may still need a trend to forecast
            return
        self._select_input_map()
        if plan_neighbors(self.best.kernel, self.problem, FINISHING) is None:  # near rows already determine a trend
            self.try_extension(proposals.propose_trend(self.best, self.sample))
        if self.try_extension(proposals.propose_second_scale(self.best, self.sample)):
            self.select_smoothness(len(self.best.kernel.summands) - 1)
        else:
            self._select_splits()
        if len(self.best.kernel.summands) > 1:
            self.select_smoothness()

    def _select_splits(self) -> None:
        """Split terms between the inputs, for as long as each split gains much."""
        for _ in range(MAX_SPLIT_COUNT):
            previous = self.best
            if not self.try_extension(proposals.propose_split(previous, float(self.held_out_errors.squared.mean()))):
                return
            self.select_smoothness(len(self.best.kernel.summands) - 1)
            if self.best.score < previous.score + MIN_REPEATED_SPLIT_GAIN * self.observation_count:
                return

    def select_rougher_terms(self) -> None:
        """Try a rougher kernel for each Matern term."""
        for index, (atom, _) in reversed(list(enumerate(self.best.terms))):
            if isinstance(atom, Matern):
                self.select_smoothness(index, steps=(-1,))

    def _select_input_map(self) -> None:
        """Try a warp or else a rotation. An accepted map is applied to the inputs, which keeps later fits cheap."""
        for propose_map in proposals.propose_warp, proposals.propose_rotation:
            if self.try_extension(propose_map(self.best, self.sample)):
                break
        else:
            return
        self.input_map, start = proposals.split_input_map(self.best, self.sample.X)
        is_whole = self.sample is self.problem
        self.problem = replace(self.problem, X=self.input_map.map_points(self.problem.X))
        self.sample = self.problem if is_whole else replace(self.sample, X=self.input_map.map_points(self.sample.X))
        self._restart_from(start)

    def _select_harmonics(self) -> None:
        """Add periodic terms in rounds. In a series they are compared under a state-space kernel, at linear cost."""
        for _ in range(MAX_HARMONIC_ROUNDS):
            start = None
            with suppress(IllConditionedError):
                start = proposals.propose_harmonics(self.best, self.sample)
            if start is not None and self.sample.X.shape[1] == 1 and _has_gaussian_term(start.kernel):
                start = proposals.propose_smoothness(start, 0, -1)
            if not self.try_extension(start):
                return

    def select_noise_distribution(self, robust: RobustOption) -> bool:
        """Accept heavy-tailed noise if it is required, or if both the evidence and the held-out errors prefer it."""
        if robust is False:
            return False
        error_ratio = None
        if robust == "auto":
            if self._is_error_negligible or not self.held_out_errors.has_heavy_tails:
                return False
            is_better, error_ratio = check_robust_fit(self.best, self.sample, self.fixed)
            if not is_better:
                self.record_trial("heavy-tailed noise", math.nan, False, error_ratio)
                return False
        candidate = fit_candidate(replace(self.best, is_robust=True), self.sample, SCREENING, self.fixed)
        self.is_robust = robust is True or candidate.robust_weights is not None
        self.record_trial(describe_candidate(candidate), candidate.score, self.is_robust, error_ratio)
        if candidate.robust_weights is None:
            return False
        # Later candidates are compared at these weights, which are estimated again on all rows.
        self.sample = candidate.apply_robust_weights(self.sample)
        self._restart_from(replace(candidate, is_robust=False, robust_weights=None))
        return True

    def _fit_white_noise(self) -> tuple[float, float]:
        """Return the variance and the score of a model without signal."""
        weights = self.sample.entry_weights
        count = self.observation_count
        variance = float(np.sum(weights * center_targets(self.sample) ** 2)) / count
        variance = max(variance, np.finfo(float).eps ** 2)
        evidence = (np.log(weights[weights > 0]).sum() - count * (1 + math.log(2 * math.pi * variance))) / 2
        return variance, float(evidence) - PARAMETER_PENALTY

    @property
    def has_signal(self) -> bool:
        """Whether the best candidate has a higher score than white noise."""
        return self.best.score >= self._fit_white_noise()[1]

    def try_white_noise(self) -> bool:
        """Accept a model without signal if no kernel has a higher score. Return whether it was accepted."""
        variance, score = self._fit_white_noise()
        is_accepted = not self.has_signal
        self.record_trial("white noise", score, is_accepted)
        if is_accepted:
            start = proposals.propose_matern(math.sqrt(self.sample.X.shape[1]))
            kernel = start.kernel * (NEGLIGIBLE_SIGNAL_FRACTION * variance)
            self.best = Candidate(kernel, np.full(len(self.outputs), math.sqrt(variance)), score)
        return is_accepted

    def try_principal_components(self) -> None:
        """Couple complete outputs under a scalar kernel, if that lowers the error on held-out rows."""
        is_complete = len(self.outputs) > 1 and self.problem.has_shared_weights and not self.is_robust
        if not (is_complete and self.best.kernel.is_scalar) or self._is_error_negligible:
            return
        candidate, error_ratio, is_better = couple_principal_components(self.best, self.problem)
        is_accepted = is_better and candidate.score > self.best.score
        self.record_trial(describe_candidate(candidate), candidate.score, is_accepted, error_ratio)
        if is_accepted:
            self.best = candidate

    def finish_on_all_rows(self) -> None:
        """Refine the best candidate on all rows, by the most accurate likelihood that is affordable."""
        screening_neighbors = plan_candidate_neighbors(self.best, self.sample, SCREENING)
        neighbors = plan_candidate_neighbors(self.best, self.problem, FINISHING)
        if self.sample is self.problem and neighbors == screening_neighbors:
            return
        self.sample = self.problem
        noise = np.maximum(self.best.fitted_noise, proposals.MIN_START_NOISE)
        self.best = fit_candidate(
            replace(self.best, noise=noise, is_robust=self.is_robust), self.problem, FINISHING, self.fixed
        )
        self.record_trial(f"{describe_candidate(self.best)}, final", self.best.score, True)


def _has_gaussian_term(kernel: Kernel) -> bool:
    return any(isinstance(atom, Matern) and atom.nu == math.inf for atom, _ in kernel.summands)
