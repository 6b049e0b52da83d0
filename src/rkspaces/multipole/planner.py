"""The choice between the direct and the fast multipole product of a radial function, by estimated cost."""

from dataclasses import dataclass

import numpy as np

from .._resources import memory_limit
from ..records import Array
from .costs import SYMMETRIC_COST_RATIO, ProductCosts
from .function import RadialFunction
from .product import MultipoleProduct
from .traversal import estimate_row_norm

MULTIPOLE_DIMENSIONS = 2, 3

MIN_POINT_COUNT = 3000
"""With fewer targets or sources, the expansions at the other set's points cost more than the direct product."""

MIN_PAIR_COUNT = 6e7
"""Below this number of pairs in all the products, building the tree costs more than it saves."""

ROW_COST_3D = 500
ROW_COST_EXPONENT_3D = 0.22
ENTIRE_COST_RATIO = 0.1
"""In three inputs a row costs about 500 / tolerance**0.22 kernel values, and a tenth of that for an entire kernel."""

RESULT_RTOL = 1e-12
"""The error of a single product, relative to the root mean square of each column of its result."""

MIN_TOLERANCE = 1e-15
"""At this tolerance the expansions are as accurate as the rounded sums of a direct product."""

SAMPLE_ROW_COUNT = 64
CHECK_MARGIN = 100
"""This number of rows is computed directly, and may differ by this multiple of the error that was planned."""


@dataclass(frozen=True)
class ProductSettings:
    """The workload of a product: `product_count` calls with `column_count` real columns, to a `tolerance`.

    `MultipoleProduct` defines the tolerance.
    """

    tolerance: float = MIN_TOLERANCE
    column_count: int = 1
    product_count: int = 1


def is_multipole_candidate(targets: Array, sources: Array, product_count: int = 1) -> bool:
    """Return whether the points are of a dimension and a number for which a multipole product can be faster."""
    return (
        targets.shape[1] in MULTIPOLE_DIMENSIONS
        and min(len(targets), len(sources)) >= MIN_POINT_COUNT
        and len(targets) * len(sources) * product_count >= MIN_PAIR_COUNT
    )


def _is_worth_planning(function: RadialFunction, target_count: int, source_count: int, tolerance: float) -> bool:
    """Return False if a product in three inputs needs such long expansions that the direct one is surely cheaper."""
    if function.dimension == 2:
        return True
    row_cost = ROW_COST_3D * tolerance**-ROW_COST_EXPONENT_3D
    if function.is_entire:
        row_cost *= ENTIRE_COST_RATIO
    return 2 * target_count * source_count > row_cost * (target_count + source_count)


def plan_multipole_product(
    function: RadialFunction, targets: Array, sources: Array, settings: ProductSettings
) -> MultipoleProduct | None:
    """Return the multipole product if it is cheaper than the direct one and fits in the memory limit."""
    if not _is_worth_planning(function, len(targets), len(sources), settings.tolerance):
        return None
    product = MultipoleProduct(
        function, targets, sources, settings.tolerance, settings.column_count, settings.product_count
    )
    costs = ProductCosts(function.dimension, settings.column_count, len(function.component_powers))
    direct_cost = costs.entry_cost * len(targets) * len(sources)
    if targets is sources and not function.difference_count:
        direct_cost *= SYMMETRIC_COST_RATIO
    return product if product.cost < direct_cost and product.byte_count <= memory_limit() else None


def multiply_by_multipoles(
    function: RadialFunction, targets: Array, sources: Array, V: Array
) -> tuple[Array, MultipoleProduct] | None:
    """Return one product to `RESULT_RTOL` and its plan, or None if the direct product is cheaper.

    The coefficients of a fit can cancel by many digits, so directly computed rows set the tolerance. They also check
    the result, which is discarded if it fails.
    """
    values = np.ascontiguousarray(V).view(float)
    value_scales = abs(values).max(axis=0)
    sample = np.random.default_rng(0).integers(len(targets), size=SAMPLE_ROW_COUNT)
    direct_rows = np.empty((len(sample), len(function.component_powers) * values.shape[1]))
    function.profile.multiply_tile(targets[sample], sources, values, direct_rows, function.difference_count)
    if not (np.isfinite(direct_rows).all() and value_scales.any()):
        return None

    def compute_column_sizes(rows: Array) -> Array:
        """Return the root mean square of each non-zero column, in units of its largest value."""
        is_nonzero = value_scales > 0
        scaled = rows.reshape(-1, len(is_nonzero))[:, is_nonzero] / value_scales[is_nonzero]
        return np.sqrt(np.mean(scaled**2, axis=0))

    white_noise_sizes = compute_column_sizes(values) * estimate_row_norm(function, targets, sources)
    result_sizes = compute_column_sizes(direct_rows)
    tolerance = float(np.clip(RESULT_RTOL * (result_sizes / white_noise_sizes).min(), MIN_TOLERANCE, RESULT_RTOL))
    product = plan_multipole_product(function, targets, sources, ProductSettings(tolerance, values.shape[1]))
    if product is None:
        return None
    result = product.multiply_values(values)
    expected_errors = np.maximum(RESULT_RTOL * result_sizes, tolerance * white_noise_sizes)
    if (compute_column_sizes(result[sample] - direct_rows) > CHECK_MARGIN * expected_errors).any():
        return None
    return result.view(V.dtype), product
