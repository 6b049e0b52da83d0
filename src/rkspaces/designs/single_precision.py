"""The design that estimates its scores in single precision, with a proved bound on the rounding error.

Let u = 2^-24. The kernel is k(r) <= 1 in a scaled distance r, with |k'(r)| <= 1 and |r k'(r)| <= 1. One term k(r) v of
a product then has an error of at most |v| u times

- 2 R from rounding the two points, if their norms are at most R;
- d + 4 from the distance in d inputs, whose relative error is at most (d + 4) u / 2, or twice that for its square;
- 4 from scaling the exponent, 4 from truncating its Taylor series, and 32 from evaluating that series;
- 6 from the polynomial factor of a Matern kernel, and 2 from rounding v and multiplying by it;
- 32 from the single-precision partial sums.

`ROUNDING_COUNT` exceeds the sum of the constants, which covers the second-order terms, the sums in double precision,
the limit on the exponent, and the values that are flushed to zero.
"""

import math
from functools import partial
from importlib import import_module

import numpy as np

from .._core.gram import VARIANTS
from .._progress import track_items
from .._resources import run_tasks, split_range
from ..data.problem import Problem
from ..kernels.base import Kernel
from ..kernels.multipole import SMOOTH_FAMILIES
from ..kernels.radial import Matern
from ..linalg.arrays import compute_row_norms
from ..linalg.blas import multiply_matrices
from ..multipole.costs import SYMMETRIC_COST_RATIO
from ..records import Array
from .estimated import ScoreEstimates, find_uncertain_scores, replace_uncertain_scores
from .matrix_free import MatrixFreeDesign

core = import_module(f"rkspaces._core.lasso.single_precision_{VARIANTS[-1]}")

UNIT_ROUNDOFF = 2.0**-24
ROUNDING_COUNT = 90

PANEL_SIZE = 256
MAX_COLUMN_COUNT = 16
POLYNOMIAL_DEGREES = {0.5: 0, 1.5: 1, 2.5: 2, math.inf: -1}
"""The constants of the compiled loops, and their `degree` for each smoothness nu."""

BLOCK_SIZE = 16 * PANEL_SIZE
"""The order of the block of the Gram matrix that one thread task covers."""

MIN_RELATIVE_VALUE = 1e-18
"""Smaller values, relative to the largest of their column, are flushed to zero, because subnormal products are slow."""

MAX_DIMENSION = 32
"""With more inputs, the double-precision tiles compute the distances faster, by a matrix product."""

MAX_RADIUS = 1e4
"""Farther from their center, in length scales, the rounding of the points makes the error bound useless."""

SHORTLIST_BOUND_RATIO = 0.01
"""A shortlist proves nothing, so its scores use this fraction of the worst-case bound, which exceeds typical errors."""

MAX_UNCERTAIN_FRACTION = 0.5
"""Once this fraction of all scores needs a direct evaluation, the estimates cost more than they save."""


class SinglePrecisionProduct:
    """The product of a Matern `atom` between `targets` and `sources`, whose error is at most `error_ratio` sum |v|."""

    def __init__(self, atom: Matern, targets: Array, sources: Array) -> None:
        self._degree = POLYNOMIAL_DEGREES[atom.nu]
        center = sources.mean(axis=0)
        scale = math.sqrt(0.5 if atom.nu == math.inf else 2 * atom.nu) / np.asarray(atom.length_scale)
        scaled_targets = (targets - center) * scale
        scaled_sources = scaled_targets if targets is sources else (sources - center) * scale
        self.radius = float(max(compute_row_norms(points, 2).max() for points in (scaled_targets, scaled_sources)))
        self.error_ratio = UNIT_ROUNDOFF * (2 * self.radius + targets.shape[1] + ROUNDING_COUNT)
        self._targets = _convert_points(scaled_targets)
        self._source_panels = _split_panels(_convert_points(scaled_sources))
        self._is_symmetric = targets is sources

    def multiply_values(self, values: Array, target_indices: Array | None = None) -> Array:
        """Return the rows `target_indices`, or all rows, of the product with real or complex `values`."""
        real_values = np.ascontiguousarray(values).view(float)
        scales = np.maximum(abs(real_values).max(axis=0), np.finfo(float).tiny)
        scaled_values = real_values / scales
        scaled_values[abs(scaled_values) < MIN_RELATIVE_VALUE] = 0
        single_values = scaled_values.astype(np.float32)
        if target_indices is None and self._is_symmetric:
            product = self._multiply_symmetric_matrix(single_values)
        else:
            targets = self._targets if target_indices is None else self._targets[target_indices]
            product = self._multiply_rectangular(targets, _split_panels(single_values))
        return (product * scales).view(values.dtype)

    def _multiply_rectangular(self, targets: Array, value_panels: Array) -> Array:
        product = np.zeros((len(targets), value_panels.shape[1]))

        def multiply_rows(rows: slice) -> None:
            core.add_product(self._degree, targets[rows], self._source_panels, value_panels, product[rows])

        run_tasks(multiply_rows, split_range(len(targets), BLOCK_SIZE**2 // (len(value_panels) * PANEL_SIZE)))
        return product

    def _multiply_symmetric_matrix(self, values: Array) -> Array:
        """Multiply by the blocks of the lower triangle and their transposes, in an order that is fixed."""
        value_panels = _split_panels(values)
        product = np.zeros(values.shape)
        blocks = split_range(len(values), BLOCK_SIZE)
        for rows in track_items(blocks, "Scoring the candidates"):
            column_blocks = [columns for columns in blocks if columns.start <= rows.start]
            results = run_tasks(partial(self._multiply_block, values, value_panels, rows), column_blocks)
            for columns, (row_sums, column_sums) in zip(column_blocks, results):
                product[rows] += row_sums
                product[columns] += column_sums[: columns.stop - columns.start]
        return product

    def _multiply_block(self, values: Array, value_panels: Array, rows: slice, columns: slice) -> tuple[Array, Array]:
        """Return what a block adds to the product's `rows`, and what its transpose adds to the padded `columns`."""
        panels = slice(columns.start // PANEL_SIZE, math.ceil(columns.stop / PANEL_SIZE))
        row_sums = np.zeros(values[rows].shape)
        column_sums = np.zeros(value_panels[panels].shape)
        transposed_arguments = () if rows == columns else (values[rows], column_sums)
        sources = self._source_panels[panels]
        core.add_product(
            self._degree, self._targets[rows], sources, value_panels[panels], row_sums, *transposed_arguments
        )
        return row_sums, column_sums.swapaxes(1, 2).reshape(-1, values.shape[1])


def _convert_points(points: Array) -> Array:
    """Return `points` in single precision, with a zero column if their number of columns is odd."""
    converted = np.zeros((len(points), points.shape[1] + points.shape[1] % 2), np.float32)
    converted[:, : points.shape[1]] = np.clip(points, -MAX_RADIUS, MAX_RADIUS)
    return converted


def _split_panels(rows: Array) -> Array:
    """Return (n, k) `rows` as (panels, k, PANEL_SIZE), padded with zeros."""
    padded = np.pad(rows, ((0, -len(rows) % PANEL_SIZE), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, PANEL_SIZE, rows.shape[1]).swapaxes(1, 2))


def build_single_precision_products(
    kernel: Kernel, problem: Problem, centers: Array | None
) -> list[SinglePrecisionProduct] | None:
    """Return the product of each term of `kernel`, or None if single precision does not support the problem."""
    X = problem.X
    part_count = 2 if np.result_type(kernel.dtype, problem.Y).kind == "c" else 1
    if X.shape[1] > MAX_DIMENSION or part_count * problem.Y.shape[1] > MAX_COLUMN_COUNT or not kernel.terms:
        return None
    products = []
    for atom, _ in kernel.terms:
        if not (isinstance(atom, Matern) and type(atom) in SMOOTH_FAMILIES and atom.nu in POLYNOMIAL_DEGREES):
            return None
        products.append(SinglePrecisionProduct(atom, X if centers is None else centers, X))
    return products if all(product.radius <= MAX_RADIUS for product in products) else None


class SinglePrecisionDesign(MatrixFreeDesign):
    """A design whose scores are single-precision estimates, except those that could be the largest."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Problem,
        centers: Array | None,
        max_column_bytes: int,
        products: list[SinglePrecisionProduct],
    ) -> None:
        super().__init__(kernel, problem, centers, max_column_bytes)
        self._products = products
        self._uses_estimates = True
        if centers is None:
            self.scoring_cost *= SYMMETRIC_COST_RATIO

    def estimate_scores(self, dual: Array, q: float, candidates: Array | None = None) -> ScoreEstimates:
        """Return the single-precision scores of `candidates`, or of all, and the bound on their errors."""
        correlations = np.zeros((self.candidate_count if candidates is None else len(candidates), 1))
        error_bound = 0.0
        for (_, matrix), product in zip(self.kernel.terms, self._products):
            values = multiply_matrices(dual, matrix.conj()) if matrix.ndim else dual * matrix.conj()
            correlations = correlations + product.multiply_values(values, candidates)
            error_bound += product.error_ratio * float(compute_row_norms(values, q).sum())
        return ScoreEstimates(compute_row_norms(correlations, q), error_bound)

    def compute_scores(self, dual: Array, q: float) -> Array:
        if not self._uses_estimates:
            return super().compute_scores(dual, q)
        candidates = np.arange(self.candidate_count)
        estimates = self.estimate_scores(dual, q)
        uncertain_mask = find_uncertain_scores(self, candidates, estimates, dual, q)
        if uncertain_mask.mean() > MAX_UNCERTAIN_FRACTION:
            self._uses_estimates = False
            return super().compute_scores(dual, q)
        return replace_uncertain_scores(self, candidates, estimates, uncertain_mask, dual, q)

    def compute_shortlist_scores(self, shortlist: Array, dual: Array, q: float) -> Array:
        if not self._uses_estimates:
            return super().compute_shortlist_scores(shortlist, dual, q)
        scores, error_bound = self.estimate_scores(dual, q, shortlist)
        estimates = ScoreEstimates(scores, SHORTLIST_BOUND_RATIO * error_bound)
        uncertain_mask = find_uncertain_scores(self, shortlist, estimates, dual, q)
        return replace_uncertain_scores(self, shortlist, estimates, uncertain_mask, dual, q)
