"""Starts for more elaborate candidates, built from a fitted one. Inputs and outputs have a scale of about 1.

Each term of a default kernel is a Matern atom, which may be rotated or warped, a damped cosine, or a linear trend.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.problem import Problem
from ..data.subsampling import sample_rows
from ..kernels.base import Atom, Kernel, Product, Term, build_kernel
from ..kernels.input_maps import Anisotropic, Warped
from ..kernels.polynomials import Trend
from ..kernels.radial import Matern
from ..kernels.waves import Cosine
from ..records import Array
from ..solvers.likelihood.scales import center_targets
from .evidence import Candidate
from .harmonics import find_harmonics

SMOOTHNESS_LEVELS = (0.5, 1.5, 2.5, math.inf)
INITIAL_NU = 2.5
SECOND_SCALE_NU = 1.5

LENGTH_SCALE_BOUNDS = {"length_scale": (None, 1e3)}
"""In standard deviations. A wider kernel gives the same fit, and differs from a constant by little but rounding."""

MIN_START_NOISE = 1e-3
"""A changed kernel starts with at least this noise, at which its covariance matrix is well conditioned."""

MAX_SPATIAL_DIMENSION = 3
"""In more inputs a rotation has too many parameters, and the rows are too sparse to resolve a finer scale."""

TAIL_QUANTILE = 0.95
MIN_TAIL_RATIO = 3.5
"""An input spans decades if that quantile of |x| is this multiple of the median. A normal input has the ratio 2.9."""

MIN_WARPED_LEVEL_COUNT = 5
"""An input with fewer distinct values gains nothing from a warp."""

LINEAR_WARP_FACTOR = 100
"""With a scale of this multiple of the largest |x|, a warp is linear."""

MIN_IMAGE_SCALE = 1e-8
"""Relative to the largest. Collinear inputs have a principal axis without any spread."""

SECOND_SCALE_RATIO = 5
MAX_SECOND_LENGTH_SCALE = 2
"""A second term starts this factor below the first's length scales, and at most at this multiple of sqrt(d)."""

KEPT_LENGTH_SCALE_RATIO = 1.5
RELAXED_LENGTH_SCALE_RATIO = 3
"""In a split, the factors on all but the shortest length scale of the old term, and on the shortest of the new."""

SPLIT_ERROR_RATIO = 3
MIN_SPLIT_VARIANCE = 0.003
"""The new term starts with this multiple of the unexplained variance, plus this variance."""

MIN_TREND_FRACTION = 0.25
"""A trend is tried if a linear function explains this fraction of the variance."""

COHERENCE_SPANS = 2
"""A periodic term starts with a coherence length of this multiple of the span of each input."""

MIN_REMAINING_FRACTION = 0.01
"""After periodic terms are added, the other terms start with at least this fraction of their variance."""

CORRELATION_SHRINKAGE = 0.05
"""The initial output correlation is moved toward the identity by this fraction."""

MAX_RANK = 10
"""The largest number of factors of a low-rank output covariance, whose cost is cubic in that number."""

RANK_SAMPLE_SIZE = 500
"""The rows from which the effective number of independent rows is estimated."""


class InputMap(NamedTuple):
    """The map of a warped or rotated `atom`, followed by a division by the (d,) `scales`."""

    atom: Anisotropic | Warped
    scales: Array

    def map_points(self, X: Array) -> Array:
        """Return the images of `X`."""
        return self.atom.map_points(X) / self.scales

    def compose_kernel(self, kernel: Kernel) -> Kernel:
        """Return the kernel whose value at two points is that of `kernel` at their images."""
        return build_kernel(
            [Term(replace(self.atom, base=restore_input_units(atom, self.scales)), B) for atom, B in kernel.summands]
        )


def split_input_map(candidate: Candidate, X: Array) -> tuple[InputMap, Candidate]:
    """Split the only term of `candidate` into a map that standardizes `X`, and a Matern start on the images."""
    ((atom, matrix),) = candidate.kernel.summands
    assert isinstance(atom, Anisotropic | Warped) and isinstance(atom.base, Matern)
    nu = atom.base.nu
    length_scales = atom.base.length_scale
    if isinstance(atom, Anisotropic):
        _, singular_values, principal_axes = np.linalg.svd(atom.matrix)
        length_scales = length_scales / singular_values
        atom = Anisotropic(atom.base, principal_axes)
    std = atom.map_points(X).std(axis=0)
    scales = np.maximum(std, MIN_IMAGE_SCALE * std.max())
    start = _build_start(candidate, [Term(Matern(nu, length_scales / scales), matrix)], bounds=LENGTH_SCALE_BOUNDS)
    return InputMap(atom, scales), start


def _build_start(candidate: Candidate, terms: list[Term], **changes: Any) -> Candidate:
    """Return the warm start with these `terms` and the noise of `candidate`."""
    noise = np.maximum(candidate.fitted_noise, MIN_START_NOISE)
    return replace(candidate, kernel=build_kernel(terms), noise=noise, evidence=-math.inf, **changes)


def propose_matern(length_scale: float | Array = 1.0) -> Candidate:
    """Propose a Matern kernel, to be fitted from several starts."""
    return Candidate(Matern(INITIAL_NU, length_scale), bounds=LENGTH_SCALE_BOUNDS)


def propose_smoothness(candidate: Candidate, term_index: int, step: int) -> Candidate | None:
    """Propose the next smoother (`step` = 1) or rougher (-1) Matern kernel for one term."""
    terms = list(candidate.terms)
    atom, matrix = terms[term_index]
    assert isinstance(atom, Matern)
    level = SMOOTHNESS_LEVELS.index(atom.nu) + step
    if not 0 <= level < len(SMOOTHNESS_LEVELS):
        return None
    terms[term_index] = Term(Matern(SMOOTHNESS_LEVELS[level], atom.length_scale), matrix)
    return _build_start(candidate, terms, changed_term=term_index)


def propose_rotation(candidate: Candidate, problem: Problem) -> Candidate | None:
    """Propose a full metric in place of the length scales of a single Matern term."""
    dimension = problem.X.shape[1]
    (atom, matrix), *other_terms = candidate.kernel.summands
    if other_terms or not 1 < dimension <= MAX_SPATIAL_DIMENSION or not isinstance(atom, Matern):
        return None
    length_scales = np.broadcast_to(atom.length_scale, dimension)
    shortest = float(length_scales.min())
    rotated = Anisotropic(Matern(atom.nu, shortest), np.diag(shortest / length_scales))
    return _build_start(candidate, [Term(rotated, matrix)])


def propose_warp(candidate: Candidate, problem: Problem) -> Candidate | None:
    """Propose a logarithmic warp of the inputs that span decades, for a single Matern term."""
    (atom, matrix), *other_terms = candidate.kernel.summands
    if other_terms or not isinstance(atom, Matern) or not np.ptp(problem.X, axis=0).all():
        return None
    magnitudes = abs(problem.X)
    medians, tails = np.quantile(magnitudes, [0.5, TAIL_QUANTILE], axis=0)
    level_counts = 1 + np.count_nonzero(np.diff(np.sort(problem.X, axis=0), axis=0), axis=0)
    warped_mask = (tails > MIN_TAIL_RATIO * medians) & (level_counts >= MIN_WARPED_LEVEL_COUNT)
    if not warped_mask.any():
        return None
    typical = np.where(medians > 0, medians, magnitudes.mean(axis=0))
    scales = np.where(warped_mask, typical, LINEAR_WARP_FACTOR * magnitudes.max(axis=0))
    length_scales = atom.length_scale * np.arcsinh(problem.X / scales).std(axis=0) / problem.X.std(axis=0)
    warped = Warped(Matern(atom.nu, length_scales), scales)
    bounds = {"scale": (np.where(warped_mask, 0, scales), np.where(warped_mask, np.inf, scales))}
    return _build_start(candidate, [Term(warped, matrix)], bounds=LENGTH_SCALE_BOUNDS | bounds)


def propose_second_scale(candidate: Candidate, problem: Problem) -> Candidate | None:
    """Propose a second Matern term, with the variance that the first has at its shorter length scale."""
    terms = list(candidate.terms)
    atom, matrix = terms[0]
    if not isinstance(atom, Matern) or np.size(atom.length_scale) > MAX_SPATIAL_DIMENSION:
        return None
    max_length_scale = MAX_SECOND_LENGTH_SCALE * math.sqrt(problem.X.shape[1])
    length_scale = np.minimum(atom.length_scale / SECOND_SCALE_RATIO, max_length_scale)
    lag = float(np.max(length_scale / atom.length_scale)) / 2
    correlation = Matern(atom.nu).compute_gram(np.zeros((1, 1)), np.full((1, 1), lag)).item()
    variance = np.mean(np.atleast_2d(matrix).diagonal())
    second_variance = max(min(variance, 1) * (1 - correlation), float(np.mean(candidate.fitted_noise**2)) / 2)
    second_term = Term.from_values(Matern(SECOND_SCALE_NU, length_scale), matrix * (second_variance / variance))
    return _build_start(candidate, [*terms, second_term], changed_term=len(terms))


def propose_split(candidate: Candidate, squared_error: float) -> Candidate | None:
    """Propose to split the Matern term that depends on the most inputs, given the held-out `squared_error`.

    Its most relevant input stays in one part and is relaxed in the other, so that the parts can move to different
    inputs, as those of an additive function do.
    """
    terms = list(candidate.terms)
    input_counts = [_count_effective_inputs(atom) for atom, _ in terms]
    index = int(np.argmax(input_counts))
    if not input_counts[index]:
        return None
    atom, matrix = terms[index]
    assert isinstance(atom, Matern)
    length_scales = atom.length_scale
    leading_mask = np.arange(len(length_scales)) == np.argmin(length_scales)
    terms[index] = Term(Matern(atom.nu, length_scales * np.where(leading_mask, 1, KEPT_LENGTH_SCALE_RATIO)), matrix)
    active_scales = np.minimum(length_scales, math.sqrt(len(length_scales)))
    new_atom = Matern(atom.nu, active_scales * np.where(leading_mask, RELAXED_LENGTH_SCALE_RATIO, 1))
    variance = SPLIT_ERROR_RATIO * (squared_error + np.mean(candidate.fitted_noise**2)) + MIN_SPLIT_VARIANCE
    new_term = Term.from_values(new_atom, matrix * (variance / np.atleast_2d(matrix).diagonal().mean()))
    return _build_start(candidate, [*terms, new_term])


def _count_effective_inputs(atom: Atom) -> float:
    """Return the participation ratio of the inverse length scales of a Matern `atom`, or 0 if it has only one."""
    if not isinstance(atom, Matern) or np.size(atom.length_scale) == 1:
        return 0.0
    relevances = 1 / atom.length_scale
    return float(relevances.sum() ** 2 / (relevances @ relevances))


def propose_trend(candidate: Candidate, problem: Problem) -> Candidate | None:
    """Propose a linear trend, if that alone explains much of the variance."""
    if not candidate.kernel.is_scalar:
        return None
    center = problem.X.mean(axis=0)
    root_weights = np.sqrt(problem.entry_weights.max(axis=1, keepdims=True))
    design = (problem.X - center) * root_weights
    targets = center_targets(problem) * root_weights
    slopes = np.linalg.lstsq(design, targets)[0]
    fraction = np.sum((design @ slopes) ** 2) / np.sum(targets**2)
    if fraction < MIN_TREND_FRACTION:
        return None
    trend = Term.from_values(Trend(1, center), np.mean(slopes**2))
    return _build_start(candidate, [*_scale_matern_terms(candidate.kernel, 1 - fraction), trend])


def propose_harmonics(candidate: Candidate, problem: Problem) -> Candidate | None:
    """Propose damped cosines at the significant frequencies that the kernel does not have yet."""
    if not candidate.kernel.is_scalar:
        return None
    harmonics = find_harmonics(candidate, problem)
    if not harmonics:
        return None
    spans = np.ptp(problem.X, axis=0)
    if len(spans) == 1:  # this envelope has a state-space form
        envelope = Matern(0.5, COHERENCE_SPANS * float(spans[0]))
        waves = [Cosine(float(frequency[0])) for frequency, _ in harmonics]
    else:
        envelope = Matern(INITIAL_NU, COHERENCE_SPANS * np.maximum(spans, 1))
        waves = [Cosine(frequency) for frequency, _ in harmonics]
    periodic_terms = [
        Term.from_values(Product((envelope, wave)), harmonic.variance) for wave, harmonic in zip(waves, harmonics)
    ]
    fraction = 1 - sum(harmonic.variance for harmonic in harmonics)
    return _build_start(candidate, [*_scale_matern_terms(candidate.kernel, fraction), *periodic_terms])


def _scale_matern_terms(kernel: Kernel, fraction: float) -> list[Term]:
    """Return the terms of `kernel`, in which the Matern terms keep this `fraction` of their variance."""
    factor = max(fraction, MIN_REMAINING_FRACTION)
    return [Term.from_values(atom, B * factor if isinstance(atom, Matern) else B) for atom, B in kernel.summands]


def _compute_pairwise_correlation(problem: Problem) -> Array:
    """Return the correlation of each pair of outputs on the rows where both are observed, or 0 without such rows."""
    targets = center_targets(problem)
    observed = (problem.entry_weights > 0).astype(float)
    counts = np.maximum(observed.T @ observed, 1)
    sums = targets.T @ observed
    squares = np.maximum((targets**2).T @ observed - sums**2 / counts, 0)
    norms = np.sqrt(squares * squares.T)
    products = targets.T @ targets - sums * sums.T / counts
    return np.clip(np.divide(products, norms, out=np.zeros(norms.shape), where=norms > 0), -1, 1)


def estimate_output_rank(candidate: Candidate, problem: Problem) -> int:
    """Return the number of principal components of the outputs that exceed those of independent ones.

    An eigenvalue counts if it is above the Marchenko-Pastur edge of the remaining ones, for the number of rows that are
    effectively independent under the shared `candidate`.
    """
    points = problem.X[sample_rows(len(problem.X), RANK_SAMPLE_SIZE)]
    covariance = candidate.kernel.compute_gram(points) + candidate.fitted_noise[0] ** 2 * np.eye(len(points))
    covariance -= covariance.mean(axis=0)
    covariance -= covariance.mean(axis=1, keepdims=True)
    effective_row_count = covariance.trace() ** 2 / np.vdot(covariance, covariance)
    eigenvalues = np.sort(abs(np.linalg.eigvalsh(_compute_pairwise_correlation(problem))))
    counts = np.arange(1, len(eigenvalues) + 1)
    edges = np.cumsum(eigenvalues) / counts * (1 + np.sqrt(counts / effective_row_count)) ** 2
    return int(np.clip(np.argmin((eigenvalues > edges)[::-1]), 1, MAX_RANK))


def propose_coupling(candidate: Candidate, problem: Problem, rank: int | None = None) -> Candidate:
    """Propose the first term of a shared `candidate`, times a full covariance of the outputs or one of this `rank`."""
    atom, amplitude = candidate.kernel.summands[0]
    targets = center_targets(problem)
    targets = targets / np.maximum(np.linalg.norm(targets, axis=0), np.finfo(float).tiny)
    correlation = (1 - CORRELATION_SHRINKAGE) * targets.T @ targets
    np.fill_diagonal(correlation, 1)
    return _build_start(candidate, [Term.from_values(atom, amplitude * correlation)], rank=rank)


def restore_input_units(atom: Atom, scales: Array) -> Atom:
    """Return the atom on x that equals `atom` on x / `scales`."""
    scale = scales if len(scales) > 1 else float(scales[0])
    match atom:
        case Matern():
            return Matern(atom.nu, atom.length_scale * scale)
        case Anisotropic():
            return Anisotropic(atom.base, atom.matrix / scales)
        case Warped():
            return Warped(atom.base, atom.scale * scales)
        case Trend():
            return Trend(atom.degree, atom.center * scales, atom.scale * scale)
        case Cosine():
            return Cosine(atom.frequency / scale)
    assert isinstance(atom, Product)
    return Product(tuple(restore_input_units(factor, scales) for factor in atom.factors))
