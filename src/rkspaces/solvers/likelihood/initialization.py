"""Starting points for the maximization of the likelihood, at the scale of the data."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ...data.neighbors import find_nearest_neighbors
from ...kernels.base import Atom, Sum, Term
from ...records import Array
from .hyperparameters import Hyperparameters, Model, compute_mean_diagonal
from .objective import Likelihood
from .scales import center_targets, clip_weights, compute_input_spreads, compute_robust_std
from .transforms import TINY

INITIAL_NOISE_FRACTION = 0.1
"""The noise variance of a start, as a fraction of the targets' variance."""

MIN_NOISE_DOMINATED_FRACTION = 0.5
LOW_NOISE_FRACTION = 1e-3
"""If the noise explains more than the first fraction of the variance, a search also starts from the second."""

MIN_SIGNAL_GAIN = 10.0
HIGH_NOISE_FRACTION = 10.0
"""A fit that gains less log likelihood over white noise may be interpolating it, so a search starts from high noise."""

MIN_CLUSTERING_RATIO = 10
CLUSTER_SPACING_MULTIPLE = 3
"""Neighbors that are this many times closer than uniformly scattered points give a start at this multiple of their
distance, and one halfway to the uniform spacing on a logarithmic scale."""

EFFECT_HARMONIC_COUNT = 4
MIN_EFFECT_Z_SCORE = 3.5
"""The test for an omitted input: the number of cosines on which the residuals are regressed, and its threshold."""

EFFECT_LENGTH_SCALE_FRACTIONS = (1, 3, 10, 30)
EFFECT_NOISE_REDUCTION = 10
"""The starts for such an input: its length scale relative to its spread, and the divisor of the noise variance."""

CORRELATION_SAMPLE_SIZE = 5000
CORRELATION_WEIGHT = 0.9
"""The initial output correlation is estimated on this many rows, and shrunk toward the identity by this factor."""

DIAGONAL_SAMPLE_SIZE = 100
"""The number of points over which the variance of a candidate atom is averaged."""

LENGTH_SCALE_RATIO = 3.0
TERM_LENGTH_SCALE_RANGE = 5
"""The ratio between successive candidate length scales, and between the longest and shortest of one candidate."""

MAX_LENGTH_SCALE_MISMATCH = 100
"""A length scale is degenerate this many times below the point spacing, or above the spread of the points."""

START_DECIMALS = 9
"""Starts whose coordinates agree to this many decimals are evaluated once."""

MIN_VARIANCE_FACTOR = 1e-30
"""Bounds the common factor on the variances when the targets are fitted exactly."""

RESIDUAL_TEST_ROW_RANGE = (20, 50_000)
RESIDUAL_SAMPLE_SIZE = 2000
MIN_RESIDUAL_Z_SCORE = 5
"""The test for correlated residuals: the row counts at which it runs, its sample size and its threshold."""

FINE_SPACING_MULTIPLES = (2, 5)
FINE_NOISE_REDUCTION = 3
"""A fine-scale start has one of these multiples of the point spacing as a length scale, and a reduced noise."""

WARM_LENGTH_SCALE_RATIO = 2.5
WARM_NOISE_VARIANCE_RATIO = 25.0
MAX_WARM_STEP_COUNT = 4
"""A warm start is moved by these factors, this many times at most, while the likelihood rises."""

BOUNDED_RESTART_STD = 1.5
UNBOUNDED_RESTART_STD = 0.5
"""The perturbation of a random restart in the coordinates that have a lower bound (logarithms), and in the others."""


class _Start(NamedTuple):
    """Coordinates `x`, and the `value` of the objective there."""

    x: Array
    value: float


def select_starts(likelihood: Likelihood, atoms: list[Atom] | None = None) -> list[Array]:
    """Return the best start with the length scales of `atoms` and the best with the data's, or the better of the two.

    Both are kept if the kernel has several terms or other parameters, since its likelihood has many local maxima.
    `atoms` are the kernel's by default.
    """
    hyperparameters = likelihood.hyperparameters
    kernel_starts = [] if atoms else [_encode_rescaled_kernel(hyperparameters)]
    atoms = atoms or [atom for atom, _ in hyperparameters.kernel.summands]
    kernel_starts.append(_encode_matched_atoms(hyperparameters, atoms))
    data_starts = [_encode_matched_atoms(hyperparameters, scaled) for scaled in _generate_atoms(likelihood, atoms)]
    is_simple = len(atoms) == 1 and list(atoms[0].learnable) == ["length_scale"]
    if is_simple or _has_degenerate_length_scale(hyperparameters, kernel_starts[0]):
        groups = [kernel_starts + data_starts]
    else:
        groups = [kernel_starts, data_starts]
    return [x for group in groups if (x := select_best_start(likelihood, group)) is not None]


def find_noise_level_start(likelihood: Likelihood, x: Array, signal_gain: float) -> Array | None:
    """Return the best start at the other extreme of the noise level, if the minimum `x` has found little signal.

    `signal_gain` is its log likelihood minus that of white noise.
    """
    hyperparameters = likelihood.hyperparameters
    if not hyperparameters.noise_count:
        return None
    fractions = hyperparameters.decode_model(x).noise_variances / hyperparameters.noise_scales
    if fractions.min() > MIN_NOISE_DOMINATED_FRACTION:
        fraction = LOW_NOISE_FRACTION
    elif signal_gain < MIN_SIGNAL_GAIN:
        fraction = HIGH_NOISE_FRACTION
    else:
        return None
    atom_lists = _generate_atoms(likelihood, [atom for atom, _ in hyperparameters.kernel.summands])
    return select_best_start(
        likelihood, [_encode_matched_atoms(hyperparameters, atoms, fraction) for atoms in atom_lists]
    )


def find_omitted_input_start(likelihood: Likelihood, x: Array, coef: Array) -> Array | None:
    """Return a start with a shorter length scale for the input on which the residuals at `x` depend most, if any.

    At a long length scale an input can only have a linear effect. For one whose effect is symmetric, an infinite
    length scale is therefore a local maximum. `coef` is proportional to the residuals.
    """
    hyperparameters = likelihood.hyperparameters
    kernel, noise_variances = hyperparameters.decode_model(x)
    X = likelihood.problem.X
    best_score = MIN_EFFECT_Z_SCORE
    best_input = None
    for term, name in _list_free_length_scales(hyperparameters):
        spreads = hyperparameters.input_spreads[term][name]
        length_scale = kernel.summands[term].atom.get_length_scales()[name]
        for index in np.flatnonzero(length_scale.value > spreads) if spreads.size > 1 else ():
            score = _compute_effect_score(length_scale.transform_points(X)[:, index], coef.reshape(len(X), -1))
            if score > best_score:
                best_score = score
                best_input = term, name, index
    if best_input is None:
        return None
    term, name, index = best_input
    candidates = []
    for fraction in EFFECT_LENGTH_SCALE_FRACTIONS:
        terms = list(kernel.summands)
        length_scales = np.array(terms[term].atom.parameters[name])
        shortened = fraction * hyperparameters.input_spreads[term][name][index]
        if shortened >= length_scales[index]:
            break
        length_scales[index] = shortened
        terms[term] = Term(terms[term].atom.with_parameters(**{name: length_scales}), terms[term].matrix)
        candidates.append(
            hyperparameters.encode_model(Model(Sum(tuple(terms)), noise_variances / EFFECT_NOISE_REDUCTION))
        )
    return select_best_start(likelihood, candidates)


def _compute_effect_score(inputs: Array, residuals: Array) -> float:
    """Return the largest z-score of the (n, T) `residuals` against cosines of the rank of the (n,) `inputs`."""
    quantiles = np.searchsorted(np.sort(inputs), inputs) / len(inputs)
    basis = np.cos(np.pi * np.outer(np.arange(1, EFFECT_HARMONIC_COUNT + 1), quantiles))
    residuals = residuals / np.maximum(abs(residuals).max(axis=0), TINY)
    variances = basis**2 @ abs(residuals) ** 2
    return float((abs(basis @ residuals) / np.sqrt(np.maximum(variances, TINY))).max())


def _find_relative_neighbors(X: Array) -> tuple[Array, Array, Array]:
    """Return a sample of rows, their distances to their nearest neighbors relative to the spread, and the neighbors."""
    n, d = X.shape
    rows = np.arange(0, n, n // RESIDUAL_SAMPLE_SIZE + 1)
    std = compute_robust_std(X)
    return rows, *find_nearest_neighbors((X - X[0]) / np.where(std > 0, std * np.sqrt(d), 1), rows)


def find_fine_scale_start(likelihood: Likelihood, x: Array, coef: Array) -> Array | None:
    """Return a start with one term at the scale of the point spacing, if neighbors' residuals at `x` are correlated.

    Such a correlation shows that the noise has absorbed fine-scale signal. `coef` is proportional to the residuals.
    """
    hyperparameters = likelihood.hyperparameters
    X = likelihood.problem.X
    n = len(X)
    length_scales = _list_free_length_scales(hyperparameters)
    min_rows, max_rows = RESIDUAL_TEST_ROW_RANGE
    if not (length_scales and hyperparameters.noise_count and min_rows < n < max_rows):
        return None
    rows, distances, neighbors = _find_relative_neighbors(X)
    residuals = coef.reshape(n, -1)
    residuals = residuals / np.maximum(np.linalg.norm(residuals, axis=0), TINY)
    products = (residuals[rows] * residuals[neighbors].conj()).real.sum(axis=1)[distances > 0]
    if not products.sum() > MIN_RESIDUAL_Z_SCORE * np.linalg.norm(products):
        return None

    kernel, noise_variances = hyperparameters.decode_model(x)
    spacing = np.median(distances[distances > 0])
    matched_x = _encode_matched_atoms(hyperparameters, [atom for atom, _ in kernel.summands])
    matched_terms = hyperparameters.decode_model(matched_x).kernel.summands
    variance_fraction = 1.0
    if len(matched_terms) > 1:  # the other terms keep the signal that they explain
        variance_fraction = np.mean(noise_variances / hyperparameters.noise_scales)
    candidates = []
    for (term, name), multiple in product(length_scales, FINE_SPACING_MULTIPLES):
        terms = list(kernel.summands)
        length_scale = multiple * spacing * compute_input_spreads(terms[term].atom, X)[name]
        atom = terms[term].atom.with_parameters(**{name: length_scale[()]})
        terms[term] = Term(atom, matched_terms[term].matrix * variance_fraction)
        model = Model(Sum(tuple(terms)), noise_variances / FINE_NOISE_REDUCTION)
        candidates.append(hyperparameters.encode_model(model))
    return select_best_start(likelihood, candidates)


def sample_starts(hyperparameters: Hyperparameters, x: Array, start_count: int) -> list[Array]:
    """Draw `start_count` seeded random starts around the coordinates `x`."""
    rng = np.random.default_rng(1)
    std = np.where(np.isfinite(hyperparameters.low), BOUNDED_RESTART_STD, UNBOUNDED_RESTART_STD)
    return [hyperparameters.clip_coordinates(x + std * rng.standard_normal(len(x))) for _ in range(start_count)]


def _estimate_output_correlation(hyperparameters: Hyperparameters) -> Array:
    """Return the sample correlation matrix of the outputs, shrunk toward the identity."""
    problem = hyperparameters.problem
    Y = (center_targets(problem) * np.sqrt(clip_weights(problem)))[:, :: hyperparameters.stride]
    Y = Y[:: len(Y) // CORRELATION_SAMPLE_SIZE + 1]
    norms = np.linalg.norm(Y, axis=0)
    Y = Y / np.where(norms > 0, norms, 1)
    correlation = CORRELATION_WEIGHT * Y.T @ Y.conj()
    np.fill_diagonal(correlation, 1)
    return correlation


def _encode_matched_atoms(
    hyperparameters: Hyperparameters, atoms: Sequence[Atom], noise_fraction: float = INITIAL_NOISE_FRACTION
) -> Array:
    """Return the coordinates at which `atoms` explain equal parts of the targets' variance."""
    problem = hyperparameters.problem
    stride = hyperparameters.stride
    terms = []
    for index, atom in enumerate(atoms):
        diagonal = hyperparameters.compute_matching_diagonal(index) / len(atoms)
        if atom_variance := compute_mean_diagonal(atom, problem.X, DIAGONAL_SAMPLE_SIZE)[::stride].mean():
            diagonal = diagonal * (hyperparameters.atom_variances[index][::stride].mean() / atom_variance)
        if not hyperparameters.kernel.summands[index].matrix.ndim:
            matrix = np.asarray(diagonal.mean())
        elif len(diagonal) == problem.Y.shape[1] // stride:
            std = np.sqrt(diagonal)
            matrix = _estimate_output_correlation(hyperparameters) * np.outer(std, std)
        else:
            matrix = np.diag(diagonal)
        terms.append(Term(atom, matrix))
    return hyperparameters.encode_model(Model(Sum(tuple(terms)), noise_fraction * hyperparameters.noise_scales))


def _encode_rescaled_kernel(hyperparameters: Hyperparameters) -> Array:
    """Return the coordinates of the initial kernel times the factor that gives it the targets' variance."""
    kernel = hyperparameters.kernel
    variance = sum(
        np.atleast_2d(matrix).diagonal().real.mean() * atom_variances.mean()
        for (_, matrix), atom_variances in zip(kernel.summands, hyperparameters.atom_variances)
    )
    factor = hyperparameters.target_variances.mean() / variance if variance > 0 else 1.0
    return hyperparameters.encode_model(Model(kernel * factor, INITIAL_NOISE_FRACTION * hyperparameters.noise_scales))


def _list_free_length_scales(hyperparameters: Hyperparameters) -> list[tuple[int, str]]:
    """Return the term index and the name of each length scale that is not fixed."""
    return [
        (entry.term, entry.name)
        for entry in hyperparameters.entries
        if not entry.is_noise and entry.name in hyperparameters.input_spreads[entry.term]
    ]


def _generate_atoms(likelihood: Likelihood, initial_atoms: list[Atom]) -> Iterator[list[Atom]]:
    """Yield `initial_atoms` at several length scales: with the initial input maps, and with those of the data."""
    hyperparameters = likelihood.hyperparameters
    yield from _generate_scaled_atoms(likelihood, initial_atoms, hyperparameters.input_spreads)
    for index in range(max(map(len, hyperparameters.map_starts))):
        atoms = [
            variants[index % len(variants)] if variants else atom
            for atom, variants in zip(initial_atoms, hyperparameters.map_starts)
        ]
        yield atoms
        spreads = [compute_input_spreads(atom, hyperparameters.problem.X) for atom in atoms]
        yield from _generate_scaled_atoms(likelihood, atoms, spreads)


def _generate_scaled_atoms(
    likelihood: Likelihood, initial_atoms: list[Atom], spreads: list[dict[str, Array]]
) -> Iterator[list[Atom]]:
    """Yield `initial_atoms` with length scales from above the points' `spreads` down to their spacing.

    Several length scales keep their initial order, and are staggered to break the symmetry between terms.
    """
    hyperparameters = likelihood.hyperparameters
    length_scales = _list_free_length_scales(hyperparameters)
    if not length_scales:
        return
    length_scales.sort(key=lambda key: np.mean(initial_atoms[key[0]].parameters[key[1]]))
    X = hyperparameters.problem.X
    # Points are closer together in a selection of their inputs.
    images = [initial_atoms[term].get_length_scales()[name].transform_points(X[:1]) for term, name in length_scales]
    dimension = min(points.shape[1] for points in [X, *images])
    spacing_exponent = np.log(len(X)) / np.log(LENGTH_SCALE_RATIO) / dimension
    fractions = list(LENGTH_SCALE_RATIO ** -np.arange(-1, spacing_exponent + 0.5))
    for fraction in fractions + _list_cluster_fractions(likelihood.problem.X, fractions[-1]):
        atoms = list(initial_atoms)
        for rank, (term, name) in enumerate(length_scales):
            stagger = TERM_LENGTH_SCALE_RANGE ** (rank / max(len(length_scales) - 1, 1))
            length_scale = fraction * stagger * spreads[term][name]
            atoms[term] = atoms[term].with_parameters(**{name: length_scale[()]})
        yield atoms


def _list_cluster_fractions(X: Array, uniform_spacing: float) -> list[float]:
    """Return length scales below `uniform_spacing`, relative to the spread, if the points `X` are clustered."""
    _, distances, _ = _find_relative_neighbors(X)
    distances = distances[(distances > 0) & (distances < np.inf)]
    if not len(distances) or MIN_CLUSTERING_RATIO * (spacing := float(np.median(distances))) > uniform_spacing:
        return []
    shortest = CLUSTER_SPACING_MULTIPLE * spacing
    return [float(np.sqrt(shortest * uniform_spacing)), shortest]


def select_best_start(likelihood: Likelihood, candidates: Sequence[Array]) -> Array | None:
    """Return the most likely of `candidates`, each with the optimal common factor on its variances if all are free."""
    unique_candidates = {x.round(START_DECIMALS).tobytes(): x for x in candidates}
    starts = [_profile_variances(likelihood, x) for x in unique_candidates.values()]
    best = min(starts, key=lambda start: start.value, default=None)
    return None if best is None or best.value == np.inf else best.x


def adapt_warm_start(likelihood: Likelihood, x: Array, term: int) -> Array:
    """Return `x` with the length scales of `term` and the noise moved by coarse factors while the likelihood rises.

    After a change of smoothness they can be decades from their optimum, which takes many Newton steps.
    """
    hyperparameters = likelihood.hyperparameters
    length_scale_step = np.zeros(len(x))
    noise_step = np.zeros(len(x))
    for entry in hyperparameters.entries:
        if entry.is_noise:
            noise_step[entry.coordinates] = np.log(WARM_NOISE_VARIANCE_RATIO)
        elif entry.term == term and entry.name in hyperparameters.input_spreads[term]:
            length_scale_step[entry.coordinates] = np.log(WARM_LENGTH_SCALE_RATIO)
    best = _profile_variances(likelihood, x)
    for directions in (-length_scale_step, length_scale_step), (noise_step,):
        initial = best
        for step in directions:
            for _ in range(MAX_WARM_STEP_COUNT):
                trial = _profile_variances(likelihood, hyperparameters.clip_coordinates(best.x + step))
                if not trial.value < best.value:
                    break
                best = trial
            if best is not initial:
                break
    return best.x


def _profile_variances(likelihood: Likelihood, x: Array) -> _Start:
    """Return `x` with the optimal common factor on its variances if all are free, and the objective there."""
    hyperparameters = likelihood.hyperparameters
    evaluation = likelihood(x)
    if evaluation is None:
        return _Start(x, np.inf)
    free_variance_count = sum(entry.is_variance for entry in hyperparameters.entries)
    independent_term_count = len(hyperparameters.kernel.summands) - len(hyperparameters.conjugates)
    value = evaluation.value
    log_factor = 0.0
    if free_variance_count == independent_term_count + 1:
        log_factor = np.log(max(evaluation.quadratic_form / likelihood.observation_count, MIN_VARIANCE_FACTOR))
        change = likelihood.observation_count * (log_factor + 1) - evaluation.quadratic_form
        value += likelihood.density_exponent * change
    scaled_x = hyperparameters.clip_coordinates(x + log_factor * hyperparameters.variance_mask)
    return _Start(scaled_x, value + hyperparameters.prior.compute_penalty(scaled_x) - evaluation.penalty)


def _has_degenerate_length_scale(hyperparameters: Hyperparameters, x: Array) -> bool:
    """Return whether a length scale at `x` is so short that all points are uncorrelated, or so long that none are."""
    n, d = hyperparameters.problem.X.shape
    terms = hyperparameters.decode_model(x).kernel.summands
    relative_spacing = n ** (-1 / d)
    for term, name in _list_free_length_scales(hyperparameters):
        ratio = np.min(terms[term].atom.parameters[name] / hyperparameters.input_spreads[term][name])
        if not relative_spacing / MAX_LENGTH_SCALE_MISMATCH <= ratio <= MAX_LENGTH_SCALE_MISMATCH:
            return True
    return False
