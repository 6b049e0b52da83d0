"""The rule for a finite set, on which G refines K exactly if their Gram matrices satisfy the matrix order."""

import numpy as np

from ...kernels.base import Kernel
from ...linalg.blas import multiply_matrices
from ...records import Array, Verdict
from .matrix_pairs import ScaledEigensystem, are_differences_semidefinite
from .problem import MAX_MATRIX_ORDER, RefinementProblem, format_point_count
from .ranks import INCONCLUSIVE_REASON, RankBounds, has_full_rank, is_direct_sum, is_isometric_embedding
from .tables import Tabulation, is_strictly_definite, tabulate_terms
from .witness import has_nonzero_difference


def _is_old_kernel_definite(problem: RefinementProblem, X: Array) -> bool:
    """Return whether K is known to be strictly positive definite at `X`, without computing a Gram matrix."""
    ranges = [
        pair.expand_blocks(atom.width(problem.dimension)).compute_range("old")
        for atom, pair in problem.terms
        if is_strictly_definite(atom, X)
    ]
    return has_full_rank(ranges, problem.output_count)


def decide_on_points(problem: RefinementProblem) -> Verdict:
    """Decide a `problem` whose region is finite."""
    X = problem.region.points
    assert X is not None
    if _is_old_kernel_definite(problem, X) and has_nonzero_difference(problem.changed_terms, problem.region):
        return Verdict(
            False,
            "K is strictly positive definite, so its space contains every function on a finite set, and G differs from "
            "K; pass a rk.Box as domain if the model is evaluated between the points",
        )
    tabulation = tabulate_terms(problem, X)
    if tabulation is None:
        return Verdict(None, "the matrices of the kernels at the points are too large or too badly scaled to compare")
    return decide_by_tabulation(problem, tabulation, X)


def decide_by_tabulation(problem: RefinementProblem, tabulation: Tabulation, X: Array) -> Verdict:
    """Decide `problem` restricted to the points `X` of `tabulation`."""
    if are_differences_semidefinite(tabulation.pairs):
        return _decide_by_rank_additivity(tabulation)
    return _decide_by_isometry(problem, tabulation, X)


def _format_rank(rank: RankBounds) -> str:
    return str(rank.low) if rank.low == rank.high else f"{rank.low} to {rank.high}"


def _decide_by_rank_additivity(tabulation: Tabulation) -> Verdict:
    """Test rank G = rank K + rank(G - K), for a difference that is termwise positive semi-definite."""
    ranks = (
        tabulation.bound_rank("old"),
        tabulation.bound_rank("difference"),
        tabulation.bound_rank("old", "difference"),
    )
    holds = is_direct_sum(*ranks)
    conclusions = {
        True: "which are additive",
        False: "so the spaces of K and G - K have a common nonzero function",
        None: f"and {INCONCLUSIVE_REASON}",
    }
    location = format_point_count(tabulation.point_count)
    rank_list = ", ".join(map(_format_rank, ranks))
    return Verdict(holds, f"at {location}, K, G - K and G have the ranks {rank_list}, {conclusions[holds]}")


def _decide_by_isometry(problem: RefinementProblem, tabulation: Tabulation, X: Array) -> Verdict:
    """Test whether a square root of the Gram matrix of K embeds isometrically into one of G (Theorem 3.3)."""
    old_factor = _compute_gram_root(problem.K, X, problem.output_count)
    new_factor = _compute_gram_root(problem.G, X, problem.output_count)
    if old_factor is None or new_factor is None:
        reason = f"the Gram matrices have more than {MAX_MATRIX_ORDER:,} rows, and G - K has a negative term"
        return Verdict(None, reason)
    old_root, old_error_growth = old_factor
    new_root, new_error_growth = new_factor
    output_scales = np.linalg.norm(np.concatenate([old_root, new_root], axis=2), axis=2).max(axis=0)
    divisors = np.where(output_scales > 0, output_scales, 1)[:, None]
    row_count = len(X) * len(divisors)
    holds = is_isometric_embedding(
        (old_root / divisors).reshape(row_count, -1),
        (new_root / divisors).reshape(row_count, -1),
        tabulation.bound_rank("old"),
        tabulation.bound_rank("new"),
        max(old_error_growth, new_error_growth),
    )
    location = format_point_count(len(X))
    reasons = {
        True: f"at {location}, every function in the space of K has the same norm under G",
        False: f"at {location}, the space of K has a function that the space of G lacks or gives a different norm",
        None: INCONCLUSIVE_REASON,
    }
    return Verdict(holds, reasons[holds])


def _compute_gram_root(kernel: Kernel, X: Array, output_count: int) -> tuple[Array, float] | None:
    """Return an (n, T, r) square root of the Gram matrix and its error growth, or None if the matrix is too large."""
    rank = kernel.compute_rank(X)
    if rank is not None and rank <= MAX_MATRIX_ORDER and (features := kernel.features(X)) is not None:
        weight_root, error_growth = ScaledEigensystem(features.weights).compute_root()
        root = multiply_matrices(features.values, weight_root)
    elif len(X) * output_count <= MAX_MATRIX_ORDER:
        root, error_growth = ScaledEigensystem(kernel.compute_gram(X)).compute_root()
    else:
        return None
    block_size = kernel.get_block_size(X.shape[1])
    blocks = root.reshape(len(X), block_size, root.shape[1])
    return np.kron(np.eye(output_count // block_size)[None], blocks), error_growth
