"""The measured costs and the thresholds from which the planner selects a solver."""

from dataclasses import dataclass

import numpy as np

from ...kernels.multipole import find_multipole_dimension
from ..system import System


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The planner's constants. N is the order of the system, and "whitened trace" is trace(K / noise)."""

    disabled_solvers: frozenset[str] = frozenset()
    """The names of the rules that are skipped."""

    # Dense factorizations

    max_tiny_order: int = 64
    max_tiny_matrix_valued_order: int = 192
    """Up to this n T, for a scalar and for any other kernel, detecting structure costs more than it saves."""
    max_direct_order: int = 7000
    """Up to this N, storing the Gram matrix is faster than matrix-free iteration."""
    reduction_cost: int = 7
    """The time of a tridiagonal reduction in Cholesky factorizations, and of an eigendecomposition in inversions."""
    min_reduction_order: int = 3
    """The smallest N for which LAPACK's tridiagonal routines are used."""
    min_noise_ratio: float = 1e-6
    """If a noise variance is below this fraction of the median, whitening loses the other entries to rounding."""
    max_retry_bytes: int = 1 << 29
    """An inaccurate solve is repeated with a plain Cholesky factorization if the Gram matrix takes at most this."""

    # Woodbury corrections

    max_finite_rank_fraction: float = 1 / 4
    """Terms of finite rank are added by Woodbury's identity if their rank is at most this fraction of N."""
    small_update_rank: int = 64
    """An existing factorization is updated by a kernel of at most this rank, whatever N is."""
    max_removed_whitened_trace: float = 1e8
    """Subtracting a term from a factorization loses log10 of its whitened trace in digits."""
    max_border_fraction: float = 1 / 8
    """Rows are appended through a Schur complement until they reach this fraction of the factorized ones."""
    missing_solve_cost: float = 4
    missing_capacitance_cost: float = 10
    """m missing values cost the first factor times N² m flops in solves, and the second times m³."""
    missing_basis_copies: int = 5
    missing_memory_fraction: float = 1 / 2
    """They need this many (n, T, m) arrays, which may take this fraction of the memory limit."""

    # Iteration on a system whose missing values are filled; times are in flops of a matrix product

    min_imputed_output_count: int = 4
    max_imputed_fraction: float = 1 / 2
    """With fewer outputs a direct solver is as fast, and with more missing values the iteration converges slowly."""
    min_imputation_iterations: int = 60
    max_imputation_cost: float = 1
    """This many iterations must cost less than a direct factorization, and a solve is abandoned at this cost."""
    imputation_tolerance: float = 1e-14
    """The fraction of the coefficients at the missing values that an iteration leaves, which is rounding error."""
    imputation_reuse_count: int = 5
    """The number of right-hand sides that is assumed for a reused factorization, and for the folds of a search."""
    imputation_product_flops: float = 8
    imputation_part_flops: float = 1e6
    """An iteration takes the first time for each entry of a factor and each output, and the second in calls for each
    decoupled part."""
    series_entry_flops: float = 1500
    joint_state_flops: float = 100
    """The time of an iteration on a series divided by n T, and of a Kalman filter on all outputs divided by n T³."""

    # Banded and low-rank matrices

    min_compression_order: int = 1000
    """Below this N, testing for a band, a low rank or an accurate preconditioner costs more than it saves."""
    max_compression_whitened_trace: float = 1e11
    """Above this, the entries that a banded or low-rank matrix drops are not negligible beside the noise."""
    max_bandwidth_fraction: float = 1 / 10
    max_rank_fraction: float = 1 / 8
    max_rank_fraction_one_input: float = 1 / 3
    """The limits relative to N. In one input the trace decays ever faster, so a slow start does not end the search."""
    max_rank: int = 1500
    low_rank_copies: int = 3
    """A low-rank root has at most this many columns, and this many copies of it must fit in memory."""

    # Conjugate gradients with an accurate preconditioner; times are in units of N²

    max_preconditioned_whitened_trace: float = 1e12
    preconditioned_gram_copies: float = 1.5
    """The memory of a stored Gram matrix and its single-precision factor."""
    preconditioned_tolerance: float = 1e-14
    """The relative residual that a Cholesky solve leaves at best."""
    orders_per_cholesky_time: float = 200
    """A Cholesky factorization takes N divided by this."""
    stored_iteration_time: float = 0.4
    stored_column_time: float = 0.08
    """An iteration takes the first time, plus the second for each right-hand side."""
    min_expected_iteration_count: int = 4
    max_preconditioned_solve_cost: float = 2 / 3
    """That many iterations must cost at most this fraction of a Cholesky factorization."""
    preconditioner_trace_tolerance: float = 0.03
    max_preconditioner_rank_fraction: float = 1 / 4
    """A low-rank preconditioner may leave this whitened trace, with a rank of at most this fraction of N."""
    max_matrix_free_dimension: int = 8
    """Up to this many inputs, a few matrix-free products with one compiled kernel are faster than storing it."""
    single_precision_error: float = 5e-8
    max_single_precision_contraction: float = 0.05
    """An iteration multiplies the error by the first value times the 2-norm of diag(K) / noise; this is its limit."""
    single_precision_digit_count: int = 12
    max_single_precision_solve_cost: float = 1 / 2
    """The iterations that gain this many digits must cost less than the half factorization that is saved."""

    # Gradients at fewer points than inputs; times are in flops of a matrix product

    max_subspace_fraction: float = 1 / 2
    max_subspace_noise_ratio: float = 10
    """The system in the span of the points may have this fraction of the order N. The noise variances of a point's
    derivatives may differ by this factor, which bounds the condition number of the preconditioned matrix."""
    subspace_call_flops: float = 2e7
    subspace_pair_flops: float = 50
    subspace_factor_flops: float = 4
    """An iteration takes the first time in calls. Each column adds the second time for each pair of points and input,
    and the third for each entry of the factor."""
    subspace_fixed_column_count: int = 4
    """The passes over memory that the columns share take as long as this many columns."""

    # Matrix-free conjugate gradients

    matrix_free_tolerance: float = 1e-12
    max_iterations: int = 2000
    matrix_free_entry_cost: float = 250
    """The time of an iteration for each of the n² entries of a term, if a Cholesky factorization takes N³."""
    columns_per_matrix_free_iteration: float = 40
    """This many right-hand sides double the time of an iteration."""
    min_iterations_per_cholesky: float = 32
    """Iteration is preferred if a Cholesky factorization takes longer than this many iterations."""

    multipole_row_cost_2d: int = 4000
    multipole_row_cost_3d: int = 40_000
    """An iteration with multipole products takes as long for each row as this many entries of a direct product."""
    min_multipole_speedup: float = 2
    """They need further, more accurate products to correct the residual, so they must be this much faster."""
    multipole_block_size: int = 64
    multipole_preconditioner_rank: int = 64
    multipole_upgrade_iterations: int = 12
    """Iterations are then cheap, so the preconditioner starts small, and grows after this many slow ones."""

    # Replacing an iterative factorization; costs are in Cholesky factorizations

    max_iteration_cost: float = 2
    """If the dense matrix fits in memory, a solve is abandoned at this cost."""
    max_query_cost: float = 1
    """A direct factorization is built once the solves for variances, or for a kernel update, would cost this much."""
    max_append_cost: float = 2
    max_matrix_free_append_cost: float = 1 / 4
    """The same for appended rows. One update predicts more, and each costs a matrix-free solver a whole fit."""

    # Searches over reg

    max_unstructured_search_order: int = 200
    """Up to this N, a reduction of the Gram matrix is faster than any structured factorization."""
    min_shared_search_part_count: int = 4
    """From this many outputs with their own missing values, one factorization costs less than a reduction each."""
    inverse_gram_copies: int = 3
    reduction_gram_copies: int = 2
    """The memory of an inverse or an eigendecomposition, and of a tridiagonal reduction, in Gram matrices."""
    max_eigen_order: int = 100
    """Up to this N, eigenvectors cost less than the additional calls of a tridiagonal reduction."""
    max_tridiagonal_entries_per_row: int = 16
    """With more entries of the inverse than this times N, eigenvectors are faster than a tridiagonal reduction."""
    min_low_rank_reduction_order: int = 400
    max_reduction_rank_fraction: float = 1 / 2
    max_reduction_rank: int = 2000
    """The smallest N at which a search tests for a low rank, and the limits on that rank."""
    max_interleaved_entry_count: int = 20_000
    max_interleaved_search_entry_count: int = 1000
    """Up to this n T, interleaved groups of a series are left out exactly, at a cost that is quadratic in n T: for one
    value of reg, and in a search, which otherwise uses folds."""

    # The marginal likelihood

    min_series_likelihood_order: int = 101
    """From this N, the gradient of the Kalman filter is faster than the dense one."""
    likelihood_missing_solve_cost: float = 6
    likelihood_missing_capacitance_cost: float = 12
    """If an inversion takes N³, m missing values add the first factor times n T m (n + m), and the second times m³."""
    separable_gram_copies: int = 3
    separable_basis_copies: int = 6
    """Beside its factors, a separable likelihood holds this many (n, n) and (n, T, m) arrays."""

    # Estimators

    max_search_order: int = 3000
    """The largest N on which an estimator tries every value of reg."""
    max_exact_order: int = 12_000
    exact_bytes_per_entry: int = 16
    """The largest N that an estimator solves exactly, if this many bytes for each of the N² entries fit in memory."""
    always_exact_order: int = 2500
    """Up to this N, or this rank of the kernel, an estimator's fit is exact under any memory limit."""

    def estimate_missing_value_flops(self, solve_entry_count: float, missing_count: int) -> float:
        """Return the flops that `missing_count` values add to factors with `solve_entry_count` entries in total."""
        solve_flops = self.missing_solve_cost * solve_entry_count * missing_count
        return solve_flops + self.missing_capacitance_cost * missing_count**3

    def estimate_row_cost(self, system: System) -> int:
        """Return the kernel values that a matrix-free iteration costs for each row: n, or less with multipoles."""
        row_count = len(system.X)
        if row_count < self.min_multipole_speedup * self.multipole_row_cost_2d:
            return row_count
        dimension = find_multipole_dimension(system.kernel, system.X)
        row_cost = self.multipole_row_cost_2d if dimension == 2 else self.multipole_row_cost_3d
        return row_cost if dimension and row_count >= self.min_multipole_speedup * row_cost else row_count

    def estimate_matrix_free_iteration_cost(self, system: System) -> float:
        """Return the cost of one matrix-free iteration, in Cholesky factorizations of `system`."""
        entry_count = len(system.X) * self.estimate_row_cost(system) * max(len(system.kernel.terms), 1)
        time = self.matrix_free_entry_cost * entry_count * np.sqrt(system.output_count)
        return float(time / system.observed_count**3)


DEFAULT_COST_MODEL = CostModel()


def estimate_cholesky_flops(order: int) -> float:
    """Return the flops of a Cholesky factorization of this `order`."""
    return order**3 / 3
