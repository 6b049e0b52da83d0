"""Tests on samples, which can prove that G - K is nonzero or that it is not positive semi-definite."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.matrices import ROUNDING_RTOL
from ...linalg.arrays import compute_equilibration_scale
from ...records import Array, Verdict
from .problem import PairedTerm, RefinementProblem, format_point_count
from .ranks import MARGIN
from .regions import SAMPLE_COUNT, Region

TARGET_GRAM_ORDER = 120
"""The number of sample points is reduced to keep the order of their Gram matrix near this value."""

MIN_SAMPLE_COUNT = 4

WITNESS_EIGENVALUE_RATIO = 100
"""The negative eigenvalue at a witness may be smaller than that of the whole sample by at most this factor."""


class SampledDifference(NamedTuple):
    """The Gram matrix of G - K at `points`, divided by outer(`scale`, `scale`).

    An entry or an eigenvalue of `gram` is certainly nonzero if its magnitude exceeds `threshold`.
    """

    points: Array
    gram: Array
    scale: Array
    threshold: float


def _evaluate_difference(terms: Sequence[PairedTerm], X: Array) -> SampledDifference:
    """Evaluate G - K at `X`, term by term.

    The exact Gram matrix of an atom is semi-definite, so its most negative eigenvalue measures its evaluation error.
    """
    point_count, dimension = X.shape
    term_grams = []
    term_magnitudes = []
    relative_error = ROUNDING_RTOL
    for atom, pair in terms:
        atom_gram = atom.compute_gram(X)
        block_size = atom.width(dimension)
        magnitudes = abs(atom_gram.diagonal()).reshape(point_count, block_size).max(axis=0)
        atom_scale = np.tile(compute_equilibration_scale(magnitudes), point_count)
        min_eigenvalue = np.linalg.eigvalsh(atom_gram / atom_scale / atom_scale[:, None])[0]
        relative_error = max(relative_error, -min_eigenvalue)
        blocks = atom_gram.reshape(point_count, 1, block_size, point_count, 1, block_size)
        term_grams.append(blocks * pair.difference[:, None, None, :, None])
        term_magnitudes.append(np.kron(pair.reference, magnitudes))
    scale = np.tile(compute_equilibration_scale(np.sum(term_magnitudes, axis=0)), point_count)
    gram = np.sum([term_gram.reshape(len(scale), -1) for term_gram in term_grams], axis=0)
    return SampledDifference(X, gram / scale / scale[:, None], scale, MARGIN * relative_error * len(gram))


def _sample_differences(terms: Sequence[PairedTerm], region: Region) -> Iterator[SampledDifference]:
    """Yield G - K on a sample at each scale at which it can be evaluated."""
    first_atom, first_pair = terms[0]
    output_count = first_atom.width(region.dimension) * len(first_pair.old)
    point_count = min(max(TARGET_GRAM_ORDER // output_count, MIN_SAMPLE_COUNT), SAMPLE_COUNT)
    for scale in region.list_scales(point_count):
        try:
            with np.errstate(all="ignore"):
                sample = _evaluate_difference(terms, region.draw_points(point_count, scale))
        except ValueError:  # a user's function need not be finite at every scale
            continue
        if np.isfinite(sample.gram).all():
            yield sample


def has_nonzero_difference(terms: Sequence[PairedTerm], region: Region) -> bool:
    """Return whether a sample proves that the differences of `terms` do not sum to zero on `region`."""
    if not terms:
        return False
    return any(abs(sample.gram).max() > sample.threshold for sample in _sample_differences(terms, region))


def refute_by_negative_eigenvalue(problem: RefinementProblem) -> Verdict | None:
    """Search for a small set of points at which the Gram matrix of G - K has a negative eigenvalue."""
    for sample in _sample_differences(problem.changed_terms, problem.region):
        values, vectors = np.linalg.eigh(sample.gram)
        if values[0] < -sample.threshold:
            point_weights = (abs(vectors[:, 0]) ** 2).reshape(len(sample.points), -1).sum(axis=1)
            threshold = max(sample.threshold, -values[0] / WITNESS_EIGENVALUE_RATIO)
            return _minimize_witness(sample, np.argsort(-point_weights), threshold)
    return None


def _minimize_witness(sample: SampledDifference, ranking: Array, threshold: float) -> Verdict:
    """Return the refutation by the shortest prefix of `ranking` that gives an eigenvalue below -`threshold`."""
    rows_by_point = np.arange(len(sample.gram)).reshape(len(sample.points), -1)
    for count in range(1, len(sample.points) + 1):
        indices = np.sort(ranking[:count])
        rows = rows_by_point[indices].ravel()
        values, vectors = np.linalg.eigh(sample.gram[np.ix_(rows, rows)])
        if values[0] < -threshold:
            break
    # A Rayleigh quotient of the unscaled matrix bounds its smallest eigenvalue from above.
    eigenvalue_bound = values[0] / np.sum(abs(vectors[:, 0] / sample.scale[rows]) ** 2)
    reason = (
        f"G - K is not positive semi-definite: at {format_point_count(count)} in `witness` it has an eigenvalue of at "
        f"most {eigenvalue_bound:.3g}"
    )
    return Verdict(False, reason, sample.points[indices])
