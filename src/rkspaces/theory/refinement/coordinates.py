"""The finite-rank terms of a problem, as tables of their coordinates in one basis."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...kernels.base import Atom
from ...kernels.cusp import Cusp
from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.spectrum import Mode, Vector
from ...records import Array
from .basis import BasisFunction, Expansion, Frame, UnsupportedFormulaError
from .components import SpectralComponent
from .expansions import BasisExpander
from .formulas import trace_function
from .matrix_pairs import MatrixPair
from .modes import has_near_duplicates
from .problem import MAX_MATRIX_ORDER, PairedTerm, RefinementProblem
from .ranks import MARGIN
from .regions import SAMPLE_COUNT
from .tables import FunctionTable


class ExpandedTerm(NamedTuple):
    """The `expansions` of the features of one term, with the `shape` (block_size, k, r) of a `FunctionTable`."""

    expansions: list[Expansion]
    shape: tuple[int, int, int]
    pair: MatrixPair


@dataclass(frozen=True, eq=False)
class CoordinateTables:
    """One table for each term, at a single point whose outputs are the pairs (output, basis function).

    The coordinates refer to the `functions` times their `scales`, which give each the largest coordinate 1.
    """

    functions: list[BasisFunction]
    scales: Array
    frame: Frame
    tables: list[FunctionTable]


def expand_features(problem: RefinementProblem, term: PairedTerm, expander: BasisExpander) -> ExpandedTerm | None:
    """Expand a `Cusp` or `Features` term, or return None if it is another atom or has no known expansion."""
    atom, pair = term
    try:
        with np.errstate(all="ignore"):
            if isinstance(atom, Cusp):
                return ExpandedTerm([expander.expand_cusp(atom)], (1, 1, 1), pair)
            return _expand_user_features(atom, pair, problem.region.draw_points(SAMPLE_COUNT), expander)
    except UnsupportedFormulaError, OverflowError:
        return None


def _expand_user_features(atom: Atom, pair: MatrixPair, sample: Array, expander: BasisExpander) -> ExpandedTerm | None:
    """Trace the feature function of `atom`, verify the formulas on `sample`, and expand them."""
    if atom.feature_function is None:
        return None
    formulas = trace_function(atom.feature_function, sample)
    features = atom.feature_map(sample)
    if formulas is None or features is None:
        return None
    shape = (atom.width(sample.shape[1]), len(features.weights), 1)
    expansions = list(map(expander.expand_formula, formulas))
    return ExpandedTerm(expansions, shape, pair.compute_kronecker_product(features.weights))


def expand_modes(modes: Sequence[SpectralComponent[Mode]], expander: BasisExpander) -> list[ExpandedTerm] | None:
    """Expand the `modes`, or return None if they have too many monomials or their centers differ by rounding."""
    centers = [mode.frame[0] for mode, _, _ in modes if mode.frame]
    monomial_count = sum(mode.rank for mode, _, _ in modes)
    if monomial_count > MAX_MATRIX_ORDER or has_near_duplicates(centers, MARGIN * ROUNDING_RTOL):
        return None
    try:
        return [ExpandedTerm(expander.expand_mode(mode), (1, 1, mode.rank), pair) for mode, _, pair in modes]
    except UnsupportedFormulaError:
        return None


def _have_similar_parameters(functions: Iterable[BasisFunction]) -> bool:
    """Return whether the parameters of two `functions` of one kind differ, but only by rounding."""
    groups: dict[tuple[type, int], list[Vector]] = defaultdict(list)
    for function in functions:
        groups[type(function), len(function.parameters)].append(function.parameters)
    return any(map(has_near_duplicates, groups.values()))


def tabulate_coordinates(terms: Sequence[ExpandedTerm], frame: Frame, output_count: int) -> CoordinateTables | None:
    """Collect the coordinates of `terms`, or return None if they are too many, not finite, or ambiguous."""
    functions = list(dict.fromkeys(key for term in terms for expansion in term.expansions for key in expansion.terms))
    if not functions or len(functions) * output_count > MAX_MATRIX_ORDER or _have_similar_parameters(functions):
        return None
    indices = {function: index for index, function in enumerate(functions)}
    arrays = []
    scales = np.zeros(len(functions))
    for term in terms:
        values = np.zeros((len(functions), len(term.expansions)), complex)
        magnitudes = np.zeros(values.shape)
        for column, expansion in enumerate(term.expansions):
            for function, coefficient in expansion.terms.items():
                values[indices[function], column] = coefficient.value
                magnitudes[indices[function], column] = coefficient.magnitude
        if not np.isfinite(magnitudes).all():
            return None
        column_maxima = magnitudes.max(axis=0)
        scales = np.maximum(scales, (magnitudes / np.where(column_maxima > 0, column_maxima, 1)).max(axis=1))
        arrays.append((values, magnitudes))
    if not scales.all():  # underflow
        return None

    def arrange_rows(array: Array, shape: tuple[int, int, int]) -> Array:
        """Scale the rows of a (functions, features) `array`, and reshape it to (block_size * functions, k, r)."""
        scaled = (array / scales[:, None]).reshape(len(functions), *shape)
        return scaled.swapaxes(0, 1).reshape(-1, *shape[1:])

    tables = [
        FunctionTable(arrange_rows(values, term.shape)[None], arrange_rows(magnitudes, term.shape), term.pair)
        for term, (values, magnitudes) in zip(terms, arrays)
    ]
    return CoordinateTables(functions, scales, frame, tables)
