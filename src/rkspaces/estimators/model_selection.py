"""The model selection that both estimators share: groups of outputs, and a kernel and a noise model for each."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem, select_outputs
from ..data.statistics import compute_weighted_means
from ..data.subsampling import sample_clustered_rows, sample_covering_rows, sample_rows
from ..factorizations.system import System
from ..kernels.base import Kernel, Term, build_kernel
from ..kernels.polynomials import Constant
from ..kernels.radial import Matern
from ..records import Array
from ..solvers.likelihood.scales import compute_robust_std
from . import proposals
from .evidence import PARAMETER_PENALTY, SCREENING, Candidate, fit_candidate
from .held_out import calibrate_robust_noise
from .kernel_search import KernelSearch, RobustOption
from .summary import ModelSelection, SelectedTerm, Trial, describe_terms
from .training import compute_output_std

MIN_SCREENING_ROWS = 3_000
SCREENING_ROW_FRACTION = 1 / 8
"""Candidates are compared on a sample of this size, at which that costs about as much as finishing one on all rows."""

MAX_GROUP_COUNT = 8
GROUP_ERROR_RATIO = 4
"""More outputs than the maximum are grouped by their held-out squared errors, in bins at least this factor wide."""

MAX_MATRIX_OUTPUTS = 1_000
"""Separate or coupled outputs store a T x T matrix in each term, and checking it costs O(T³)."""

MAX_FULL_COVARIANCE_OUTPUTS = 16
"""A Newton step on all entries of the covariance of T outputs costs O(T⁶), so more outputs have a low-rank one."""

MAX_LOW_RANK_PARAMETER_FRACTION = 0.6
"""A low-rank covariance is tried if it has at most this fraction of the parameters of the full one."""

LOW_RANK_SCREENING_ROWS = 500
"""The size of the sample on which low-rank covariances are compared, since each row costs O(T) factorizations."""

SEPARATION_GAIN_PER_ROW = 1.5
SEPARATION_GAIN_RANGE = (0.02, 0.2)
"""Separate kernels multiply the cost, so they must gain this score per row, within a range per observation."""

SEPARATION_TRIAL_ROWS = 250
"""The size of the sample on which separate kernels are first tried."""

CONSTANT_INPUT_RTOL = 1e-15
"""An input whose range is below this fraction of its magnitude is constant except for rounding."""

INPUT_SCALE_RANGE = (1e-100, 1e100)
"""The range of length scales in which squared distances are representable."""

VARIANCE_SAMPLE_SIZE = 100
"""The number of rows over which a prior variance is averaged."""

MIN_SEARCH_ROWS = 4
DEFAULT_NOISE = 0.1
"""With fewer rows nothing is learned, and the standardized outputs get this noise level."""


class SelectionOptions(NamedTuple):
    """The models that a search may select.

    Outputs get separate kernels only if a shared one leaves a held-out squared error above `min_separation_error`,
    relative to their variance.
    """

    robust: RobustOption
    allows_coupling: bool = True
    min_separation_error: float = 0.0


class OutputGroup(NamedTuple):
    """The covariance `kernel` of some standardized `outputs` on the raw inputs, and their `noise` at a weight of 1."""

    outputs: Array
    kernel: Kernel
    noise: Array


@dataclass(frozen=True, eq=False)
class SelectedModel:
    """Independent `groups` of standardized outputs, and the `problem` whose weights discount their outliers.

    A constant output is in no group, unless all outputs are constant. If the model `is_calibrated`, held-out rows
    have set its variances, and the likelihood must not.
    """

    problem: Problem
    groups: list[OutputGroup]
    trials: list[Trial]
    terms: list[SelectedTerm]
    is_robust: bool = False
    is_calibrated: bool = False

    @property
    def noise(self) -> Array:
        """The (T,) noise of the standardized outputs. A constant output has the lowest level of the others."""
        noise = np.full(self.problem.Y.shape[1], min(group.noise.min() for group in self.groups))
        for group in self.groups:
            noise[group.outputs] = group.noise
        return noise

    @property
    def is_shared(self) -> bool:
        """Whether one scalar kernel and one noise level serve all outputs."""
        return len(self.groups) == 1 and self.groups[0].kernel.is_scalar

    @property
    def coupled_output_count(self) -> int:
        """The largest number of outputs that must be solved together."""
        return max(1 if kernel.is_scalar else len(outputs) for outputs, kernel, _ in self.groups)

    def build_covariance(self, scales: Array) -> Kernel:
        """Return the covariance of all outputs, each multiplied by its entry of `scales`."""
        if self.is_shared and (scales == scales[0]).all():
            return self.groups[0].kernel * float(scales[0]) ** 2
        dimension = self.problem.X.shape[1]
        terms = []
        for outputs, kernel, _ in self.groups:
            for term in kernel.summands:
                matrix = np.zeros((len(scales), len(scales)))
                scaling = np.outer(scales[outputs], scales[outputs])
                matrix[np.ix_(outputs, outputs)] = term.expand_matrix(len(outputs), dimension) * scaling
                terms.append(Term.from_values(term.atom, matrix))
        return build_kernel(terms)

    def build_offset_covariance(self, scales: Array) -> Kernel:
        """Return `build_covariance`, plus a constant term for the means of the outputs if there is no intercept."""
        covariance = self.build_covariance(scales)
        if self.problem.intercept:
            return covariance
        squares = (compute_weighted_means(self.problem.Y, self.problem.weights) * scales) ** 2
        return covariance + Constant() * (squares.max() if covariance.is_scalar else np.diag(squares))

    def compute_signal_variances(self, group: OutputGroup) -> Array:
        """Return the prior variance of each output of `group`, averaged over the rows."""
        return _compute_prior_variances(group.kernel, self.problem, len(group.outputs))

    def normalize_kernel(self) -> Kernel:
        """Return the kernel of the first group, with a mean prior variance of 1."""
        group = self.groups[0]
        if len(group.kernel.summands) == 1 and group.kernel.is_scalar and group.kernel.summands[0].atom.stationary:
            return group.kernel.summands[0].atom
        return group.kernel / (float(self.compute_signal_variances(group).mean()) or 1)

    def summarize_selection(self, noise: Array) -> ModelSelection:
        """Return the record of the selection, with the (T,) `noise` in the units of the data."""
        names = self.problem.output_names or range(len(noise))
        return ModelSelection(tuple(self.trials), tuple(self.terms), dict(zip(names, noise.tolist())))


def average_outputs(kernel: Kernel) -> Kernel:
    """Return the scalar kernel in which each term has the mean variance of the outputs."""
    return build_kernel([Term.from_values(atom, np.atleast_2d(B).diagonal().mean()) for atom, B in kernel.summands])


class _SearchSpace:
    """The varying `inputs` and `outputs` of `observations`, as a `problem` with unit scales and a `sample` of it."""

    def __init__(self, observations: Problem, *, scales_inputs: bool, max_row_count: float = math.inf) -> None:
        self.observations = observations
        X = observations.X
        self.inputs = np.arange(X.shape[1])
        self.input_scales = None
        self.outputs = np.arange(observations.Y.shape[1])
        # The most likely kernel for an offset is a constant, which would leave the remaining signal to the noise.
        problem = replace(observations, intercept=observations.intercept or scales_inputs)
        if scales_inputs:
            self.inputs = np.flatnonzero(np.ptp(X, axis=0) > CONSTANT_INPUT_RTOL * abs(X).max(axis=0))
            self.outputs = np.flatnonzero(compute_output_std(observations, centered=True))
            self.input_scales = np.clip(compute_robust_std(X)[self.inputs], *INPUT_SCALE_RANGE)
            problem = replace(problem, X=np.ascontiguousarray(X[:, self.inputs] / self.input_scales), columns=None)
        # Rows are numbered as in `observations`, and a typical weight is 1.
        self.weight_scale = float(np.median(problem.entry_weights[problem.entry_weights > 0]))
        weights = None if problem.weights is None else problem.weights / self.weight_scale
        problem = replace(problem, weights=weights, kept=None, date_columns=())
        if 0 < len(self.outputs) < problem.Y.shape[1]:
            problem = select_outputs(problem, self.outputs)
        self.is_thinned = len(problem.X) > max_row_count
        if self.is_thinned:
            problem = problem.select_rows(sample_covering_rows(problem, int(max_row_count)))
        self.problem = problem
        self.sample = problem
        sample_size = max(MIN_SCREENING_ROWS, int(SCREENING_ROW_FRACTION * len(problem.X)))
        if sample_size < len(problem.X) and len(self.inputs):
            self.sample = problem.select_rows(sample_clustered_rows(problem, sample_size))
        self.trials = list[Trial]()

    def start_search(self, outputs: Array | None = None) -> KernelSearch:
        """Return a new search for `outputs`, which index those of `problem`, or for all of them."""
        outputs = np.arange(len(self.outputs)) if outputs is None else outputs
        return KernelSearch(self.problem, self.sample, outputs, self.trials)

    def build_model(self, searches: list[KernelSearch]) -> SelectedModel:
        """Return the best candidates of finished `searches`, in the input units and the weights of `observations`."""
        observations = self.observations
        names = observations.output_names or range(observations.Y.shape[1])
        groups = []
        terms = []
        weights = None
        for search in searches:
            outputs = self.outputs[search.outputs]
            inflation = search.variance_inflation
            kernel = search.kernel * inflation
            if self.input_scales is not None:
                atoms = [proposals.restore_input_units(atom, self.input_scales) for atom, _ in kernel.summands]
                kernel = build_kernel([Term(atom, term.matrix) for atom, term in zip(atoms, kernel.summands)])
            terms += describe_terms(kernel, tuple(names[output] for output in outputs), self.inputs, observations)
            if len(self.inputs) < observations.X.shape[1]:
                kernel = kernel.select_inputs(self.inputs.tolist())
            noise = search.best.fitted_noise * math.sqrt(inflation * self.weight_scale)
            if search.best.robust_weights is not None:
                weights = observations.entry_weights.copy() if weights is None else weights
                factor = calibrate_robust_noise(search.best, search.problem)
                weights[np.ix_(search.problem.rows, outputs)] *= factor**2 * search.best.robust_weights
                noise = noise * factor
            groups.append(OutputGroup(outputs, kernel, noise))
        problem = observations if weights is None else replace(observations, weights=weights)
        trials = [trial._replace(outputs=tuple(self.outputs[list(trial.outputs)].tolist())) for trial in self.trials]
        return SelectedModel(problem, groups, trials, terms, is_robust=weights is not None)

    def build_unlearned_model(self, kernel: Kernel) -> SelectedModel:
        """Return `kernel` with a default noise level, for data from which nothing can be learned."""
        outputs = np.arange(self.observations.Y.shape[1])
        noise = np.full(len(outputs), DEFAULT_NOISE * math.sqrt(self.weight_scale))
        return SelectedModel(self.observations, [OutputGroup(outputs, kernel, noise)], [], [])


def _compute_prior_variances(kernel: Kernel, problem: Problem, output_count: int) -> Array:
    """Return the variance of each output under `kernel`, averaged over a sample of the rows of `problem`."""
    points = problem.X[sample_rows(len(problem.X), VARIANCE_SAMPLE_SIZE)]
    system = System(kernel, points, output_count, np.ones((len(points), 1)))
    return system.compute_prior_variance(points).mean(axis=0)


def select_default_model(
    observations: Problem, options: SelectionOptions, max_row_count: float = math.inf
) -> SelectedModel:
    """Select the kernels and the noise of standardized `observations`, from at most `max_row_count` of their rows."""
    space = _SearchSpace(observations, scales_inputs=True, max_row_count=max_row_count)
    if len(space.problem.X) < MIN_SEARCH_ROWS or not len(space.inputs) or not len(space.outputs):
        length_scales = np.full(observations.X.shape[1], INPUT_SCALE_RANGE[1])
        length_scales[space.inputs] = space.input_scales
        return space.build_unlearned_model(Matern(proposals.INITIAL_NU, length_scales))
    if space.is_thinned:  # only the remaining rows would be downweighted
        options = options._replace(robust=False)
    searches = _select_output_groups(space, options)
    for search in searches:
        if search.select_noise_distribution(options.robust):
            search.select_smoothness()  # outliers had passed for roughness
        if search.best.kernel.is_scalar:
            search.select_structure()
        if search.is_robust or not search.try_white_noise():
            is_sampled = len(search.sample.X) < len(search.problem.X)
            search.finish_on_all_rows()
            if is_sampled and not search.is_robust and search.best.rank is None:
                search.select_rougher_terms()  # denser rows reveal roughness that the sample did not
            if options.allows_coupling and len(space.outputs) <= MAX_MATRIX_OUTPUTS:
                search.try_principal_components()
    return space.build_model(searches)


def fit_given_model(observations: Problem, kernel: Kernel, robust: RobustOption, learns_kernel: bool) -> SelectedModel:
    """Select the noise model for a given `kernel`, and learn its parameters or else only its amplitudes."""
    space = _SearchSpace(observations, scales_inputs=False)
    if len(observations.X) < MIN_SEARCH_ROWS or not compute_output_std(observations, centered=True).any():
        return space.build_unlearned_model(kernel)
    search = space.start_search()
    if not learns_kernel:
        search.fixed = [name for name in kernel.parameters if not name.endswith("amplitude")]
        kernel /= float(_compute_prior_variances(kernel, observations, observations.Y.shape[1]).mean()) or 1
    search.try_candidate(Candidate(kernel))
    search.select_noise_distribution(robust)
    if learns_kernel or search.is_robust:
        search.finish_on_all_rows()
    return space.build_model([search])


def _select_output_groups(space: _SearchSpace, options: SelectionOptions) -> list[KernelSearch]:
    """Return the searches of one shared kernel, of separate kernels or of coupled outputs, whichever score highest."""
    shared = space.start_search()
    shared.select_length_scales()
    shared.select_smoothness()
    if not 1 < len(space.outputs) <= MAX_MATRIX_OUTPUTS:
        return [shared]
    searches = [shared]
    score = shared.best.score
    if separate := _start_separate_searches(space, shared, options):
        separate_score = sum(search.best.score for search in separate)
        is_accepted = separate_score > score + _compute_min_separation_gain(shared)
        shared.record_trial(f"separate kernels for {len(separate)} groups of outputs", separate_score, is_accepted)
        if is_accepted:
            for search in separate:
                search.select_smoothness()
            searches = separate
            score = sum(search.best.score for search in separate)

    # An output gains from a correlated one mainly at the rows where it is missing.
    if options.allows_coupling and not space.problem.entry_weights.all():
        coupled, gain = _search_coupled_outputs(space, shared)
        is_accepted = shared.best.score + gain > score
        shared.record_trial("coupled against independent outputs", shared.best.score + gain, is_accepted)
        if is_accepted:
            searches = [coupled]
    return searches


def _search_coupled_outputs(space: _SearchSpace, shared: KernelSearch) -> tuple[KernelSearch, float]:
    """Return the search for a full or a low-rank output covariance, and its gain in score over the `shared` kernel."""
    output_count = len(shared.outputs)
    rank = proposals.estimate_output_rank(shared.best, space.problem)
    results = []
    if output_count <= MAX_FULL_COVARIANCE_OUTPUTS:
        results.append(_search_full_covariance(space, shared))
    if not results or rank + 1 <= MAX_LOW_RANK_PARAMETER_FRACTION * (output_count + 1) / 2:
        results.append(_search_low_rank_covariance(space, shared, rank))
    return max(results, key=lambda result: result[1])


def _search_full_covariance(space: _SearchSpace, shared: KernelSearch) -> tuple[KernelSearch, float]:
    coupled = space.start_search()
    coupled.best = shared.best
    if not coupled.try_candidate(proposals.propose_coupling(shared.best, space.sample)):
        return coupled, -math.inf
    coupled.select_smoothness()
    coupled.select_structure()
    return coupled, coupled.best.score - shared.best.score


def _search_low_rank_covariance(space: _SearchSpace, shared: KernelSearch, rank: int) -> tuple[KernelSearch, float]:
    """Measure the gain in evidence on a sample, against independent outputs, which have the rank 0."""
    sample = space.problem.select_rows(sample_clustered_rows(space.problem, LOW_RANK_SCREENING_ROWS))
    coupled = KernelSearch(space.problem, sample, shared.outputs, space.trials)
    baseline = fit_candidate(proposals.propose_coupling(shared.best, sample, 0), sample, SCREENING)
    coupled.best = baseline
    if not coupled.try_candidate(proposals.propose_coupling(shared.best, sample, rank)):
        return coupled, -math.inf
    coupled.select_smoothness()
    gain = (coupled.best.evidence - baseline.evidence) * shared.observation_count / coupled.observation_count
    return coupled, gain - PARAMETER_PENALTY * (coupled.best.parameter_count - baseline.parameter_count)


def _compute_min_separation_gain(shared: KernelSearch) -> float:
    """Return the gain in score over the `shared` kernel that justifies separate ones."""
    gain_per_observation = float(np.clip(SEPARATION_GAIN_PER_ROW / len(shared.outputs), *SEPARATION_GAIN_RANGE))
    if not shared.sample.has_shared_weights:  # each output has its own factorization in either case
        gain_per_observation = SEPARATION_GAIN_RANGE[0]
    return shared.observation_count * gain_per_observation


def _start_separate_searches(
    space: _SearchSpace, shared: KernelSearch, options: SelectionOptions
) -> list[KernelSearch]:
    """Return a search for each group of outputs, with the form of the `shared` kernel fitted, or none."""
    if options.min_separation_error == math.inf:
        return []
    errors = shared.held_out_errors.squared
    if errors.mean() < options.min_separation_error:
        return []
    labels = np.arange(len(errors))
    if len(errors) > MAX_GROUP_COUNT:
        log_errors = np.log(errors / np.median(errors))
        bin_width = max(math.log(GROUP_ERROR_RATIO), np.ptp(log_errors) / (MAX_GROUP_COUNT - 1))
        labels = np.round(log_errors / bin_width)
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    sample = space.sample
    if len(sample.X) > SEPARATION_TRIAL_ROWS and sample.X.shape[1] > 1:  # a series has linear cost
        sample = sample.select_rows(sample_clustered_rows(sample, SEPARATION_TRIAL_ROWS))
    trials = [KernelSearch(sample, sample, outputs, []) for outputs in groups]
    if len(trials) == 1 or min(len(trial.sample.X) for trial in trials) < MIN_SEARCH_ROWS:
        return []
    atom, _ = shared.best.kernel.summands[0]
    assert isinstance(atom, Matern)
    row_count, dimension = sample.X.shape
    length_scale = np.broadcast_to(atom.length_scale, dimension) if 1 < dimension < row_count else atom.length_scale
    for trial in trials:
        trial.try_candidate(replace(shared.best, kernel=Matern(atom.nu, length_scale), noise=None))
    if sample is not space.sample:
        baseline = KernelSearch(sample, sample, shared.outputs, [])
        baseline.try_candidate(shared.best)
        gain = sum(trial.best.evidence for trial in trials) - baseline.best.evidence
        if gain < _compute_min_separation_gain(baseline):
            return []
    searches = [space.start_search(outputs) for outputs in groups]
    for search, trial in zip(searches, trials):
        search.try_candidate(trial.best)
    return searches
