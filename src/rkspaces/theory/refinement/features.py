"""The rule for finite-dimensional kernels with user-defined features (Theorem 3.3, Propositions 3.5 and 5.13).

The verdict on a sample holds on the whole region if restriction to the sample is injective on the spaces involved.
That is proved when the rank on the sample reaches a symbolic upper bound on their dimension, which is valid whatever
values the features take elsewhere.
"""

import math
from dataclasses import replace

import numpy as np

from ...kernels.spectrum import Mode
from ...records import Array, Verdict
from .finite import decide_by_tabulation
from .formulas import Formula, Monomial, build_symbolic_point, trace_function
from .matrix_pairs import Side, are_differences_semidefinite
from .problem import MAX_MATRIX_ORDER, RefinementProblem
from .ranks import Range, bound_rank
from .tables import FunctionTable, Tabulation, tabulate_terms

SAMPLES_PER_FEATURE = 4
EXTRA_SAMPLE_COUNT = 60
"""The sample has many more points than there are features, so that independent features are well-conditioned on it."""


def decide_by_features(problem: RefinementProblem) -> Verdict | None:
    """Decide `problem` on a sample, or return None unless all terms have finite rank."""
    probe_points = problem.region.draw_points(2)
    feature_count = 0
    for atom, _ in problem.terms:
        features = atom.feature_map(probe_points)
        if features is None:
            return None
        feature_count += len(features.weights)
    if feature_count * problem.output_count > MAX_MATRIX_ORDER:
        return None
    X = problem.region.draw_points(SAMPLES_PER_FEATURE * feature_count + EXTRA_SAMPLE_COUNT)
    tabulation = tabulate_terms(problem, X)
    if tabulation is None:
        return None
    symbolic_tables = _build_symbolic_tables(tabulation, X)
    sample_verdict = decide_by_tabulation(problem, tabulation, X)

    def is_restriction_injective(*sides: Side) -> bool:
        """Return whether only the zero function of the sum of these spaces vanishes on the sample."""
        return tabulation.bound_rank(*sides).low == _bound_dimension(symbolic_tables, sides)

    if sample_verdict.holds is None:
        return sample_verdict
    if sample_verdict.holds:
        is_semidefinite = are_differences_semidefinite(tabulation.pairs)
        if is_semidefinite and (is_restriction_injective("old") or is_restriction_injective("difference")):
            reason = "G - K is positive semi-definite, and its features are independent of those of K on a sample"
            return Verdict(True, reason)
        if is_restriction_injective("old", "new"):
            return Verdict(True, f"a sample determines all functions of K and G, and {sample_verdict.reason}")
    elif is_restriction_injective("new"):
        return Verdict(False, f"a sample determines all functions of G, and {sample_verdict.reason}")
    relation = "refines" if sample_verdict.holds else "does not refine"
    return Verdict(
        None,
        f"G {relation} K on a sample, but the features are linearly dependent there and may be independent on the "
        "domain; pass the same function phi to both kernels, or pass rk.Points as domain",
    )


def _build_mode_formulas(mode: Mode) -> list[Formula]:
    """Return a formula for each monomial of `mode`, times its wave."""
    point = build_symbolic_point(len(mode.exponent))
    wave = Formula.from_value(1)
    if any(mode.frequency):
        # Normalizing the sign gives the frequencies w and -w the same sine and cosine symbols.
        sign = math.copysign(1, next(filter(None, mode.frequency)))
        angle = point @ (sign * np.array(mode.frequency))
        wave = angle.cos() + 1j * sign * angle.sin()
    if mode.frame is not None:
        center, scale = mode.frame
        point = (point - center) / scale
    formulas = []
    for monomial, _ in mode.expand_monomials():
        powers = (coordinate**power for coordinate, power in zip(point, monomial.exponent))
        formulas.append(math.prod(powers, start=wave))
    return formulas


def _build_table_formulas(table: FunctionTable, table_index: int, X: Array) -> list[Formula]:
    """Return a formula for each function of `table`. A function that cannot be traced becomes a new symbol."""
    if isinstance(table.source, Mode):
        return _build_mode_formulas(table.source)
    formulas = None if table.source is None else trace_function(table.source, X)
    if formulas is None:
        return [Formula.from_symbol(("untraced", table_index, entry)) for entry in range(table.magnitudes.size)]
    return formulas


def _build_symbolic_tables(tabulation: Tabulation, X: Array) -> list[FunctionTable]:
    """Return the tables with a row of coefficients for each monomial, instead of a row of values for each point."""
    formulas_by_table = [_build_table_formulas(table, index, X) for index, table in enumerate(tabulation.tables)]
    row_indices: dict[Monomial, int] = {}
    for formulas in formulas_by_table:
        for formula in formulas:
            for monomial in formula.terms:
                row_indices.setdefault(monomial, len(row_indices))
    row_count = len(row_indices) + 1  # an extra zero row keeps the tables nonempty
    symbolic_tables = []
    for table, formulas in zip(tabulation.tables, formulas_by_table):
        coefficients: Array = np.zeros((row_count, len(formulas)), complex)
        for column, formula in enumerate(formulas):
            rows = [row_indices[monomial] for monomial in formula.terms]
            coefficients[rows, column] = list(formula.terms.values())
        symbolic_tables.append(replace(table, values=coefficients.reshape(-1, *table.magnitudes.shape)))
    return symbolic_tables


def _bound_dimension(symbolic_tables: list[FunctionTable], sides: tuple[Side, ...]) -> int:
    """Return an upper bound on the dimension of the sum of the spaces of `sides`.

    Each pair (monomial, output) is treated as an output, so that each monomial has its own scale.
    """
    ranges = []
    for table in symbolic_tables:
        row_tables = [replace(table, values=row[None], magnitudes=abs(row)) for row in table.values]
        for side in sides:
            columns = table.compute_range(side).columns
            magnitudes = np.concatenate([row_table.compute_range(side).magnitudes for row_table in row_tables])
            ranges.append(Range(columns.reshape(1, *magnitudes.shape), magnitudes))
    return bound_rank(ranges).high
