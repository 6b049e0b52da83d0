"""An orthonormal basis, in the Hilbert space of a kernel, of the span of its sections at some centers."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._resources import require_memory
from ..data.dataset import Dataset
from ..data.summary import SAMPLE_SIZE
from ..kernels.base import Kernel
from ..linalg.arrays import EPS, compute_equilibration_scale, compute_row_norms
from ..linalg.cholesky import compute_pivoted_cholesky, solve_lower, solve_lower_adjoint
from ..records import Array
from .layout import FeatureMap, Layout
from .moments import WORKING_COPY_COUNT, Moments, compute_moments

RANK_RTOL = 8 * EPS
"""A pivot of the equilibrated Gram matrix below this multiple of the square root of its order is rounding error."""
INDEFINITE_TOL = 1e-6
"""A diagonal entry of the final Schur complement below minus this value proves that the kernel is indefinite."""

MAX_ERROR_GROWTH = 1e6
NEGLIGIBLE_REG_FRACTION = 0.01
"""Bounds on the rounding error of the normal matrix, relative to `reg` and to the last pivot."""


@dataclass(frozen=True, eq=False)
class CenterBasis:
    """psi(x) = k(x, Z)[:, pivots] inv(L)*, where L = `lower` is the pivoted Cholesky factor of k(Z, Z).

    `pivots` omits the columns that are linearly dependent within rounding error.
    """

    kernel: Kernel
    centers: Array
    pivots: Array
    lower: Array

    @classmethod
    def from_centers(cls, kernel: Kernel, centers: Array) -> CenterBasis:
        """Factorize the Gram matrix of `centers`."""
        order = len(centers) * kernel.get_block_size(centers.shape[1])
        byte_count = WORKING_COPY_COUNT * kernel.dtype.itemsize * order**2
        require_memory(byte_count, f"a fit on {len(centers):,} centers", "take fewer centers")
        return cls(kernel, centers, *_factorize_gram(kernel.compute_gram(centers)))

    def __len__(self) -> int:
        return len(self.pivots)

    @property
    def width(self) -> int:
        return self.kernel.get_block_size(self.centers.shape[1])

    @cached_property
    def features(self) -> FeatureMap:
        """The kernel columns at `pivots`."""
        if self.width == 1:
            return FeatureMap(self.kernel, self.centers[self.pivots])
        return FeatureMap(self.kernel, self.centers, self.pivots)

    def compute_values(self, X: Array) -> Array:
        """Return psi(X)*, of shape (len(self), n * width)."""
        tile = np.empty((len(X) * self.width, len(self)), self.lower.dtype, order="F")
        self.features.fill_tile(X, tile)
        return solve_lower(self.lower, tile.conj().T)

    def compute_coefficients(self, coordinates: Array) -> Array:
        """Return the stacked coefficients at all centers of the functions psi @ `coordinates`."""
        pivot_coef = solve_lower_adjoint(self.lower, coordinates)
        coef = np.zeros((len(self.centers) * self.width, coordinates.shape[1]), pivot_coef.dtype)
        coef[self.pivots] = pivot_coef
        return coef

    def select_head_size(self, sample: Array, min_reg: float) -> int:
        """Return the number of columns to eliminate from each row, for data like `sample` and reg >= `min_reg`.

        Applying inv(L) to each row would double the cost of a pass. Applying it only to the normal matrix would
        multiply the rounding error by 1 / (last pivot). Eliminating h columns from each row leaves a mean square of
        (pivot h) times that of the later basis functions, so the error grows by that product over the last pivot. The
        result is the first h at which the growth is 1, or negligible compared with `min_reg` and the last pivot.
        """
        if not len(self):
            return 0
        diagonal = compute_row_norms(self.lower, 2) ** 2
        relative_pivots = self.lower.diagonal().real ** 2 / diagonal
        values = self.compute_values(sample[:: max(len(sample) // SAMPLE_SIZE, 1)])
        mean_squares = compute_row_norms(values, 2) ** 2 / (values.shape[1] * diagonal)
        remaining_squares = relative_pivots * np.maximum.accumulate(mean_squares[::-1])[::-1]
        last_pivot = relative_pivots.min()
        relative_reg = min_reg / diagonal.max()
        growth_bound = MAX_ERROR_GROWTH * last_pivot * max(last_pivot, relative_reg)
        threshold = max(last_pivot, growth_bound, NEGLIGIBLE_REG_FRACTION * relative_reg)
        return int(np.count_nonzero(remaining_squares > threshold))

    def compute_moments(self, dataset: Dataset, layout: Layout, head_size: int) -> Moments:
        """Return the normal matrices of `dataset` with psi as the features. See `select_head_size` for `head_size`."""
        features = replace(self.features, elimination=self._build_elimination(head_size))
        moments = compute_moments(dataset, features, layout)
        matrices = tuple(np.require(matrix, requirements="W") for matrix in moments.matrices)
        assert moments.targets is not None
        products = np.require(moments.targets.products, requirements="W")
        if moments.total_weight:
            feature_start = len(layout.constants)
            tail = slice(feature_start + head_size, feature_start + len(self))
            tail_lower = self.lower[head_size:, head_size:].copy()
            products[tail] = solve_lower(tail_lower, products[tail])
            for matrix in matrices:
                matrix[tail] = solve_lower(tail_lower, matrix[tail])
                matrix.T[tail] = solve_lower(tail_lower.conj(), matrix.T[tail])
        return Moments(matrices, moments.total_weight, replace(moments.targets, products=products))

    def _build_elimination(self, head_size: int) -> tuple[Array, Array] | None:
        if not head_size:
            return None
        upper = solve_lower_adjoint(self.lower[:head_size, :head_size], np.eye(head_size))
        coupling = self.lower[head_size:, :head_size].conj().T
        return np.asfortranarray(upper), np.asfortranarray(coupling)


def _factorize_gram(gram: Array) -> tuple[Array, Array]:
    """Return the pivots of `gram` and its lower Cholesky factor on them. `gram` is overwritten."""
    scale = compute_equilibration_scale(abs(gram.diagonal()))  # the rank must not depend on the units of an output
    gram /= scale
    gram /= scale[:, None]
    diagonal = gram.diagonal().real.copy()
    factor = compute_pivoted_cholesky(gram, RANK_RTOL * np.sqrt(len(gram)))
    rank = factor.rank
    schur_diagonal = diagonal[factor.order[rank:]] - (abs(factor.lower[rank:]) ** 2).sum(axis=1)
    if (schur_diagonal < -INDEFINITE_TOL).any():
        raise ValueError("the kernel is not positive semi-definite on centers, but an RKHS requires that")
    return factor.pivots, factor.lower[:rank] * scale[factor.pivots, None]
