from ...records import Array

def compute_hat_functions(complements: Array, sigma: Array | None, edges: Array, hats: Array) -> Array: ...
def accumulate_cell_moments(
    hats: Array, edges: Array, constant_values: Array, weights: Array | None, weighted_Y: Array
) -> tuple[Array, Array]: ...
def compute_weighted_residual(
    hats: Array,
    edges: Array,
    constant_values: Array,
    weights: Array | None,
    Y: Array,
    values: Array,
    intercept: Array,
    out: Array,
) -> tuple[float, float]: ...
def apply_gram_adjoint(complements: Array, sigma: Array | None, causal: bool, values: Array) -> Array: ...
def find_segment_maxima(scores: Array, boundaries: Array, threshold: float) -> Array: ...
