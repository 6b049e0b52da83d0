"""The range of targets in which a sparse fit neither underflows nor overflows."""

from ..data.summary import DataSummary
from ..linalg.least_squares import compute_inner_product
from ..records import Array

MIN_SQUARED_NORM = 1e-280
MAX_SQUARED_NORM = 1e280
"""These sums of squares leave 14 decades for residuals that are smaller, or coefficients that are larger, than Y."""


def check_target_scale(Y: Array, weight_scale: float = 1.0) -> None:
    """Raise `ValueError` if `Y` is nonzero and its squares, with or without the weights, are out of range."""
    squared_norm = compute_inner_product(Y, Y)
    if squared_norm or Y.any():
        _check_squared_norm(squared_norm, weight_scale)


def check_summary_scale(summary: DataSummary) -> None:
    """Apply `check_target_scale` to streamed data, whose sum of squares is estimated from the largest target."""
    magnitude = float(summary.output_magnitudes.max())
    if magnitude:
        mean_weight = float(summary.output_weights.sum()) / summary.observation_count
        _check_squared_norm(magnitude * magnitude, mean_weight)


def _check_squared_norm(squared_norm: float, weight_scale: float) -> None:
    """Raise `ValueError` if the `squared_norm` of nonzero targets, with or without the weights, is out of range."""
    expected = f"a sparse fit needs it between {MIN_SQUARED_NORM:g} and {MAX_SQUARED_NORM:g} in double precision"
    if not MIN_SQUARED_NORM <= squared_norm <= MAX_SQUARED_NORM:
        raise ValueError(f"the sum of the squares of Y is about {squared_norm:.1e}, but {expected}: rescale Y")
    weighted_norm = squared_norm * weight_scale * weight_scale
    if not MIN_SQUARED_NORM <= weighted_norm <= MAX_SQUARED_NORM:
        raise ValueError(
            f"the sum of the squares of weights * Y is about {weighted_norm:.1e}, but {expected}: rescale Y or weights"
        )
