"""The posterior of a ridge fit on given centers.

The data informs only the component of the process that the centers span. The orthogonal component keeps its prior
covariance, so the variance tends to the prior's away from the centers. This is the projected process of section 8.3.4
of "Gaussian Processes for Machine Learning". With a center at every row, it is the exact posterior.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._resources import memory_limit, split_range
from ...factorizations.system import WORK_ENTRY_COUNT
from ...kernels.base import Kernel, check_is_kernel
from ...linalg.arrays import compute_column_inner_products, unstack_outputs
from ...linalg.blas import get_routine, multiply_matrices
from ...linalg.cholesky import solve_lower
from ...linalg.gaussian import compute_covariance_root, draw_from_root, draw_standard_normal
from ...nystrom.basis import CenterBasis
from ...nystrom.layout import Layout, expand_diagonal, get_variances
from ...nystrom.moments import Moments, TargetMoments
from ...records import Array, Storable
from .kriging import (
    compute_gram_jacobian,
    compute_prior_variance_jacobian,
    convert_variance_jacobian,
    split_jacobian_queries,
    tile_cross_covariance,
)
from .normal_equations import Channel, NormalEquations
from .sampling import SampleRequest, select_prior_sampler, split_samples

MIN_QUERY_COLUMN_COUNT = 1024
"""A triangular solve needs this number of right-hand sides to be compute-bound."""
BYTES_PER_WORK_ENTRY = 64
"""The memory of all temporary arrays for each entry of a block of basis values."""


@dataclass(frozen=True, eq=False, repr=False)
class RestrictedPosterior(Storable):
    """The `Posterior` at `shift` = reg W, in arrays whose size depends only on the centers.

    The stacked outputs, multiplied by `scales`, have the prior covariance `amplitude` times kron(`matrix`, `kernel`).
    `matrix` is a vector if it is diagonal.
    `amplitude` is NaN if the data does not determine it, and a scale is infinite for an output without variance.

    `picks` and `root` are the pivots and the Cholesky factor of the `CenterBasis`. `constants` and `patterns` are those
    of the `Layout`, and `normals` are the `Moments` without the targets. Square arrays are packed lower triangles.
    """

    kernel: Kernel
    matrix: Array
    centers: Array
    picks: Array
    root: Array
    constants: Array
    patterns: tuple[Array, ...]
    scales: Array
    normals: tuple[Array, ...]
    shift: float = 0.0
    amplitude: float = 1.0

    @classmethod
    def from_moments(cls, basis: CenterBasis, moments: Moments, layout: Layout, matrix: Array) -> RestrictedPosterior:
        """Pack the arrays that the posteriors at all values of `reg` share."""
        return cls(
            kernel=basis.kernel,
            matrix=matrix,
            centers=basis.centers,
            picks=basis.pivots,
            root=_pack_lower_triangle(basis.lower),
            constants=layout.constants,
            patterns=layout.patterns,
            scales=layout.scales,
            normals=tuple(map(_pack_lower_triangle, moments.matrices)),
        )

    def check_fields(self, dimension: int, output_count: int) -> None:
        """Refuse fields that are inconsistent, or not those of `dimension` inputs and `output_count` lifted outputs."""
        width = check_is_kernel(self.kernel).get_block_size(dimension)
        column_count = output_count // width
        rank = len(self.picks)
        order = len(self.constants) + rank
        conditions = [
            self.centers.shape[1:] == (dimension,),
            self.matrix.shape in ((column_count,), (column_count, column_count)),
            self.scales.shape == (column_count,),
            self.root.shape == (rank * (rank + 1) // 2,),
            [normal.shape for normal in self.normals] == [(order * (order + 1) // 2,)] * len(self.patterns),
            np.array_equal(np.sort(np.concatenate(self.patterns)), np.arange(column_count)),
            np.isin(self.picks, np.arange(len(self.centers) * width)).all(),
            np.isin(self.constants, np.arange(width)).all(),
        ]
        if not all(conditions):
            raise ValueError("the arrays of posterior do not belong to this function: their shapes or indices differ")

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @cached_property
    def basis(self) -> CenterBasis:
        return CenterBasis(self.kernel, self.centers, self.picks, _unpack_lower_triangle(self.root, len(self.picks)))

    def compute_std(self, Z: Array) -> Array:
        """Return the (m, T) standard deviations at `Z`."""
        width = self.basis.width
        std = np.empty((len(Z), width * len(self.matrix)))
        for rows in self._split_queries(len(Z)):
            stacked_std = np.sqrt(self.amplitude * self._compute_stacked_variances(Z[rows])) / self.scales
            std[rows] = unstack_outputs(stacked_std, width)
        return std

    def compute_covariance(self, Z: Array) -> Array:
        """Return the (m T, m T) covariance matrix at `Z`."""
        psi = self.basis.compute_values(Z)
        orthogonal = self.kernel.compute_gram(Z) - multiply_matrices(psi.conj().T, psi)
        stacked = np.kron(orthogonal, expand_diagonal(self.matrix))
        for factor, output_matrix in self._iterate_factors(psi):
            stacked = stacked + np.kron(multiply_matrices(factor.conj().T, factor), expand_diagonal(output_matrix))
        scales = np.tile(np.sqrt(self.amplitude) / self.scales, psi.shape[1])
        stacked *= scales
        stacked *= scales[:, None]
        stacked_indices = np.arange(len(stacked)).reshape(-1, len(self.matrix))
        order = unstack_outputs(stacked_indices, self.basis.width).ravel()
        return stacked[np.ix_(order, order)]

    def compute_cross_covariance(self, X: Array, Z: Array) -> Array:
        """Return the covariance between the values at `X` and at the fewer points `Z`."""
        return tile_cross_covariance(self.compute_covariance, X, Z)

    def compute_std_jacobian(self, Z: Array, stride: int) -> Array:
        """Return the (m, T / `stride`, d) derivatives of every `stride`-th standard deviation."""
        width = self.basis.width
        scales = (np.sqrt(self.amplitude) / self.scales).repeat(width)[::stride, None]
        blocks = []
        for rows in split_jacobian_queries(Z, len(self.centers) * len(self.matrix), width):
            variances = unstack_outputs(self._compute_stacked_variances(Z[rows]), width)[:, ::stride]
            blocks.append(scales * convert_variance_jacobian(self._differentiate_variances(Z[rows], stride), variances))
        return np.concatenate(blocks)

    def draw_errors(self, Z: Array, stride: int, request: SampleRequest) -> Array:
        """Draw (m, T / `stride`, k) joint samples of every `stride`-th column, minus the mean."""
        width = self.basis.width
        sample_count = request.sample_count
        root = _compute_output_root(self.matrix)
        orthogonal = self._draw_orthogonal_component(Z, replace(request, sample_count=root.shape[-1] * sample_count))
        stacked = _mix_outputs(root, orthogonal.reshape(len(orthogonal), root.shape[-1], sample_count))
        self._add_spanned_samples(stacked, Z, request)
        stacked *= (np.sqrt(self.amplitude) / self.scales)[:, None]
        errors = stacked.reshape(len(Z), width, -1, sample_count).swapaxes(1, 2)
        return errors.reshape(len(Z), -1, sample_count)[:, ::stride]

    def _split_queries(self, query_count: int) -> list[slice]:
        width = self.basis.width
        max_order = max(len(channel.normal) for channel in self._equations.channels)
        entries_per_point = width * len(self.matrix) * max_order + 1
        block_size = max(WORK_ENTRY_COUNT // entries_per_point, MIN_QUERY_COLUMN_COUNT // width)
        return split_range(query_count, min(block_size, memory_limit() // (BYTES_PER_WORK_ENTRY * entries_per_point)))

    def _draw_orthogonal_component(self, Z: Array, request: SampleRequest) -> Array:
        """Draw (m width, k) values of the component of the prior `kernel` that the centers do not span."""
        basis = self.basis
        order = len(Z) * basis.width
        sampler = select_prior_sampler(self.kernel, self.centers, Z, basis.width, order, request)
        if sampler is None:
            psi = basis.compute_values(Z)
            gram = self.kernel.compute_gram(Z)
            root = compute_covariance_root(gram - multiply_matrices(psi.conj().T, psi), gram.diagonal().real)
            return draw_from_root(root, request.sample_count, request.rng, request.is_complex)
        values = np.empty((order, request.sample_count), complex if request.is_complex else float)
        for batch in split_samples(len(self.centers) * basis.width + order, request):
            prior = sampler.draw_values(batch.stop - batch.start, request.rng, request.is_complex)
            center_values, values[:, batch] = np.split(prior.reshape(-1, prior.shape[2]), [-order])
            coordinates = solve_lower(basis.lower, center_values[basis.pivots])
            for rows in self._split_queries(len(Z)):
                entries = slice(rows.start * basis.width, rows.stop * basis.width)
                values[entries, batch] -= multiply_matrices(basis.compute_values(Z[rows]).conj().T, coordinates)
        return values

    def _add_spanned_samples(self, stacked: Array, Z: Array, request: SampleRequest) -> None:
        """Add samples of the intercept and of the spanned component to the (m width, columns, k) array `stacked`."""
        width = self.basis.width
        weights = []
        for factor, output_matrix in self._iterate_factors(self.basis.compute_values(Z[:1])):
            root = _compute_output_root(output_matrix)
            shape = len(factor), root.shape[-1], request.sample_count
            mixed = _mix_outputs(root, draw_standard_normal(request.rng, shape, request.is_complex))
            weights.append(mixed.reshape(len(factor), len(root) * request.sample_count))
        for rows in self._split_queries(len(Z)):
            block = stacked[rows.start * width : rows.stop * width]
            for (factor, _), weight in zip(self._iterate_factors(self.basis.compute_values(Z[rows])), weights):
                values = multiply_matrices(factor.conj().T, weight).reshape(block.shape)
                block += values if request.is_complex else values.real  # complex targets make the dtype complex

    def _differentiate_variances(self, Z: Array, stride: int) -> Array:
        """Return the (m, T / `stride`, d) derivatives of the variances, before they are divided by `scales`."""
        basis = self.basis
        psi = basis.compute_values(Z)
        factors = list(self._iterate_factors(psi))
        gram_jacobian = compute_gram_jacobian(self.kernel, basis.width, stride, Z, self.centers).repeat(stride, axis=2)
        prior_jacobian = compute_prior_variance_jacobian(self.kernel, basis.width, stride, Z).repeat(stride, axis=1)
        derivatives = []
        for axis, gram_derivative in enumerate(gram_jacobian):
            psi_derivative = solve_lower(basis.lower, gram_derivative.reshape(psi.shape[1], -1).T[basis.pivots].conj())
            orthogonal = prior_jacobian[:, :, axis].ravel() - 2 * compute_column_inner_products(psi, psi_derivative)
            stacked = np.outer(orthogonal, get_variances(self.matrix))
            factor_derivatives = self._iterate_factors(psi_derivative, constant_value=0.0)
            for (factor, output_matrix), (factor_derivative, _) in zip(factors, factor_derivatives):
                products = 2 * compute_column_inner_products(factor, factor_derivative)
                stacked += np.outer(products, get_variances(output_matrix)).reshape(stacked.shape)
            derivatives.append(unstack_outputs(stacked, basis.width)[:, ::stride])
        return np.stack(derivatives, axis=2)

    @cached_property
    def _equations(self) -> NormalEquations:
        """The normal equations, with zeros for the targets."""
        if np.isnan(self.amplitude):
            raise ValueError("reg = 0, or too few observations, leave the kernel's amplitude unknown; fit with noise=")
        column_count = len(self.matrix)
        width = self.basis.width
        matrices = []
        for packed in self.normals:
            lower = _unpack_lower_triangle(packed, len(self.constants) + len(self.picks))
            matrices.append(lower + np.tril(lower, -1).conj().T)
        layout = Layout(width, self.patterns, self.constants, np.zeros(width * column_count), self.scales)
        targets = TargetMoments(np.zeros((len(matrices[0]), column_count)), np.zeros(column_count))
        return NormalEquations(Moments(tuple(matrices), 1.0, targets), layout, self.matrix)

    def _compute_stacked_variances(self, Z: Array) -> Array:
        psi = self.basis.compute_values(Z)
        prior_variances = self.kernel.compute_diagonal(Z).real
        if prior_variances.ndim > 1:
            prior_variances = np.einsum("itt->it", prior_variances).ravel()
        orthogonal_variances = np.maximum(prior_variances - compute_column_inner_products(psi, psi), 0)
        variances = np.outer(orthogonal_variances, get_variances(self.matrix))
        for factor, output_matrix in self._iterate_factors(psi):
            squared_norms = compute_column_inner_products(factor, factor)
            variances += np.outer(squared_norms, get_variances(output_matrix)).reshape(variances.shape)
        return np.maximum(variances, 0)

    def _iterate_factors(self, psi: Array, constant_value: float = 1.0) -> Iterator[tuple[Array, Array]]:
        """Yield pairs (H, S) whose kron(H* H, S) sum to the covariance of the intercept and the spanned component.

        H is linear in `psi` and in `constant_value`, the value of the intercept's basis function. S is a vector if it
        is diagonal.
        """
        equations = self._equations
        width = self.basis.width
        root_shift = np.sqrt(self.shift)
        constants = np.tile(constant_value * np.eye(width)[self.constants], psi.shape[1] // width)
        for channel in equations.channels:
            centered = [psi - pattern.feature_means.conj().T @ constants for pattern in channel.patterns]
            for factor, output_matrix in self._iterate_channel_factors(channel, centered):
                yield root_shift * factor, output_matrix
        for pattern in equations.patterns:
            column_mask = np.isin(np.arange(len(self.matrix)), pattern.columns)
            factor = constants / np.sqrt(pattern.weight_sums)[:, None]
            yield root_shift * factor, column_mask.astype(float)

    def _iterate_channel_factors(self, channel: Channel, centered: list[Array]) -> Iterator[tuple[Array, Array]]:
        """Yield the pairs of one channel, given the `centered` basis values of each of its patterns."""
        if not channel.rhs.size:
            return
        if channel.is_coupled:
            columns = np.arange(len(channel.mixing))
            mixings = (channel.mixing.conj().T * np.isin(columns, pattern.columns) for pattern in channel.patterns)
            rhs = np.asarray(sum(map(np.kron, centered, mixings)))
            yield solve_lower(channel.factorize_normal(1.0, self.shift), rhs), np.ones((1, 1))
            return
        for amplitude in np.unique(channel.amplitudes):
            factor = solve_lower(channel.factorize_normal(amplitude, self.shift), centered[0])
            yield factor, self._build_output_matrix(channel, channel.amplitudes == amplitude)

    def _build_output_matrix(self, channel: Channel, mask: Array) -> Array:
        """Return B B* on all outputs, for the columns B of the mixing matrix of `channel` that are in `mask`."""
        matrix = np.zeros_like(self.matrix, np.result_type(self.matrix, channel.mixing))
        if matrix.ndim == 1:
            matrix[channel.columns[mask]] = channel.amplitudes[mask]
        else:
            mixing = channel.mixing[:, mask]
            matrix[np.ix_(channel.columns, channel.columns)] = mixing @ mixing.conj().T
        return matrix


def _compute_output_root(matrix: Array) -> Array:
    """Return R with R R* = `matrix`. Both are vectors if `matrix` is diagonal."""
    return np.sqrt(matrix) if matrix.ndim == 1 else compute_covariance_root(matrix)


def _mix_outputs(root: Array, values: Array) -> Array:
    """Apply a result of `_compute_output_root` to the second axis of the three-dimensional `values`."""
    return root[:, None] * values if root.ndim == 1 else root @ values


def _pack_lower_triangle(matrix: Array) -> Array:
    """Return the lower triangle of `matrix`, row by row."""
    return get_routine("trttp", matrix)(matrix.T)[0] if matrix.size else matrix.ravel()


def _unpack_lower_triangle(packed: Array, order: int) -> Array:
    return get_routine("tpttr", packed)(order, packed)[0].T if order else packed.reshape(0, 0)
