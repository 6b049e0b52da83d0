"""Spanning functions of each term, as tables of their values at given points."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from ...kernels.base import Atom, build_key
from ...kernels.matrices import ROUNDING_RTOL
from ...kernels.modal import evaluate_mode
from ...kernels.spectrum import Comb, Density, Mode, Piece
from ...linalg.blas import multiply_matrices
from ...records import Array
from .components import (
    IDENTITY,
    SpectralComponent,
    collect_components,
    get_declared_spectrum,
    is_sum_of_modes,
    select_components,
)
from .matrix_pairs import MatrixPair, Side
from .problem import MAX_MATRIX_ORDER, RefinementProblem
from .ranks import MARGIN, Range, RankBounds, bound_rank

MAX_TABLE_ENTRIES = 1 << 25

MIN_RELATIVE_SEPARATION = 1e-4
"""Coordinates resolve a polynomial degree only if they differ by this fraction of the largest magnitude."""


@dataclass(frozen=True, eq=False)
class FunctionTable:
    """Function `values` (points, block_size, k, r), whose rounding is relative to `magnitudes` (block_size, k, r).

    The matrices of `pair` are indexed by (copy of the atom, one of the k functions), and apply to each of the r groups.
    `source` is the mode or the user's feature function that produced the values, if any.
    """

    values: Array
    magnitudes: Array
    pair: MatrixPair
    source: Mode | Callable[[Array], Any] | None = None

    def compute_range(self, side: Side) -> Range:
        """Return the span of the functions that this table contributes to K, G or G - K."""
        return self._apply_coefficients(self.pair.compute_range(side))

    def compute_root(self, side: Side) -> Range:
        """Return columns R such that R R* is the contribution to the Gram matrix of K or of G."""
        root, _ = self.pair.get_eigensystem(side).compute_root()
        return self._apply_coefficients(Range(root[None], abs(root)))

    def _apply_coefficients(self, coefficient_range: Range) -> Range:
        """Return the linear combinations of the functions with the columns of `coefficient_range`."""
        _, block_size, function_count, group_count = self.values.shape
        row_count, column_count = coefficient_range.magnitudes.shape
        copy_count = row_count // function_count

        def combine_functions(values: Array, coef: Array) -> Array:
            coef = coef.reshape(copy_count, function_count, column_count).swapaxes(0, 1)
            coef = coef.reshape(function_count, copy_count * column_count)
            sums = multiply_matrices(values.swapaxes(2, 3).reshape(-1, function_count), coef)
            sums = sums.reshape(len(values), block_size, group_count, copy_count, column_count)
            sums = sums.transpose(0, 3, 1, 2, 4)
            return sums.reshape(len(values), copy_count * block_size, group_count * column_count)

        columns = combine_functions(self.values, coefficient_range.columns[0])
        magnitudes = combine_functions(self.magnitudes[None], coefficient_range.magnitudes)[0]
        return Range(columns, magnitudes)


@dataclass(frozen=True, eq=False)
class Tabulation:
    """All terms of a problem at `point_count` points.

    `definite_pairs` belong to strictly positive definite atoms, which interpolate any values and need no table.
    If the points are ill-resolved, functions that agree up to rounding may still differ, so the only upper bound on a
    rank is the number of columns.
    """

    tables: list[FunctionTable]
    definite_pairs: list[MatrixPair]
    point_count: int
    is_ill_resolved: bool

    @property
    def pairs(self) -> list[MatrixPair]:
        return [table.pair for table in self.tables] + self.definite_pairs

    def bound_rank(self, *sides: Side) -> RankBounds:
        """Bound the dimension of the sum of the spaces of these `sides`, restricted to the points."""
        ranges = [table.compute_range(side) for table in self.tables for side in sides]
        pointwise_ranges = [pair.compute_range(side) for pair in self.definite_pairs for side in sides]
        rank = bound_rank(ranges, pointwise_ranges, self.point_count)
        if not self.is_ill_resolved:
            return rank
        column_count = sum(span.magnitudes.shape[1] for span in ranges)
        max_rank = self.point_count * bound_rank(pointwise_ranges).high + column_count
        return rank._replace(high=min(max_rank, rank.ambient_dimension))


def tabulate_mode(mode: SpectralComponent[Mode], X: Array) -> FunctionTable:
    values = evaluate_mode(mode.piece, X)
    magnitudes = abs(values).max(axis=0)
    return FunctionTable(values[:, None, None], magnitudes[None, None], mode.pair, mode.piece)


def _is_ill_resolved(mode: Mode, X: Array) -> bool:
    """Return whether some input has too few well-separated values, relative to their magnitude, for the degree."""
    centered_X = X if mode.frame is None else X - mode.frame[0]
    for column in centered_X.T:
        coordinates = np.unique(column)
        scaled_coordinates = coordinates / (MIN_RELATIVE_SEPARATION * (abs(coordinates).max() or 1))
        # Both counts are lower bounds on the size of a subset with unit separation.
        cluster_count = 1 + int((np.diff(scaled_coordinates) > 1).sum())
        alternate_bin_count = len(np.unique(scaled_coordinates // 1)) // 2
        if max(cluster_count, alternate_bin_count) < min(len(coordinates), mode.degree + 1):
            return True
    return False


def _can_interpolate(piece: Piece, X: Array) -> bool:
    """Return whether the functions of `piece` are known to interpolate any values at the distinct points `X`."""
    if isinstance(piece, Comb):
        cycles = X * piece.step / (2 * np.pi)
        phases = cycles % 1 % 1  # the first remainder of a tiny negative number rounds to 1
        distances, _ = KDTree(phases, boxsize=1).query(phases, k=2)
        return bool(distances[:, 1].min() > MARGIN * ROUNDING_RTOL * (1 + abs(cycles).max()))
    return isinstance(piece, Density) and not np.isin(X, piece.zeros).any()


def is_strictly_definite(atom: Atom, X: Array) -> bool:
    """Return whether the Gram matrix of `atom` at the distinct points `X` is known to be positive definite."""
    dimension = X.shape[1]
    if atom.strictly_definite(dimension):
        return True
    declaration = get_declared_spectrum(atom, dimension)
    if declaration is None:
        return False
    operator, spectrum = declaration
    return any(
        _can_interpolate(piece, X) for piece, _ in spectrum if operator == IDENTITY or isinstance(piece, Density)
    )


def _tabulate_atom(atom: Atom, pair: MatrixPair, X: Array) -> FunctionTable | None:
    """Tabulate the features of `atom`, or else its sections.

    Return None if the table is too large, or if a feature is so small that its values may be rounding errors.
    """
    block_size = atom.width(X.shape[1])
    features = atom.feature_map(X)
    if features is not None:
        values = features.values.reshape(len(X), block_size, -1, 1)
        magnitudes = abs(values).max(axis=0)
        negligible_mask = (magnitudes > 0) & (magnitudes < ROUNDING_RTOL * magnitudes.max(axis=1, keepdims=True))
        if negligible_mask.any() or len(pair.old) * len(features.weights) > MAX_MATRIX_ORDER:
            return None
        return FunctionTable(
            values, magnitudes, pair.compute_kronecker_product(features.weights), atom.feature_function
        )
    if len(X) * block_size * len(pair.old) > MAX_MATRIX_ORDER:
        return None
    gram = atom.compute_gram(X)
    output_scales = np.sqrt(abs(gram.diagonal()).reshape(len(X), block_size).max(axis=0))
    section_magnitudes = np.outer(output_scales, np.tile(output_scales, len(X)))
    return FunctionTable(gram.reshape(len(X), block_size, 1, -1), section_magnitudes[:, None], pair)


def tabulate_terms(problem: RefinementProblem, X: Array) -> Tabulation | None:
    """Tabulate all terms at `X`, or return None if a table is too large, too badly scaled or not finite."""
    dimension = X.shape[1]
    atom_tables: dict[Hashable, FunctionTable] = {}
    definite_pairs = []
    modal_terms = []
    for atom, pair in problem.terms:
        if is_sum_of_modes(atom, dimension):
            modal_terms.append((atom, pair))
            continue
        if is_strictly_definite(atom, X):
            definite_pairs.append(pair.expand_blocks(atom.width(dimension)))
            continue
        table = _tabulate_atom(atom, pair, X)
        if table is None:
            return None
        if not table.magnitudes.any() and table.source is None and problem.region.points is not None:
            continue  # the atom vanishes on the whole region
        key = atom.key if table.source is None else build_key(table.source)
        if key in atom_tables:
            table = replace(table, pair=atom_tables[key].pair + table.pair)
        atom_tables[key] = table

    components = collect_components(modal_terms, dimension)
    if components is None:
        return None
    modes = select_components(components, Mode)
    row_count = len(X) * problem.output_count
    column_count = problem.output_count * sum(mode.piece.rank for mode in modes)
    if row_count * column_count > MAX_TABLE_ENTRIES or min(row_count, column_count) > MAX_MATRIX_ORDER:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        tables = [*atom_tables.values(), *(tabulate_mode(mode, X) for mode in modes)]
    if not all(np.isfinite(table.magnitudes).all() for table in tables):
        return None
    ascending_modes = sorted((mode.piece for mode in modes), key=lambda mode: mode.degree)
    highest_mode_by_frame = {mode.frame: mode for mode in ascending_modes}
    is_ill_resolved = any(_is_ill_resolved(mode, X) for mode in highest_mode_by_frame.values())
    return Tabulation(tables, definite_pairs, len(X), is_ill_resolved)
