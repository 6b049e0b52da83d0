"""Splits a system into independent channels: for k * I, k * A, and sums whose matrices commute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..kernels.base import Kernel, Term, build_kernel
from ..linalg.arrays import EPS, reshape_in_place
from ..linalg.blas import multiply_matrices
from ..records import Array
from .system import System, compress_noise

RESCALING_RTOL = 32 * EPS
"""Outputs share one system if their kernels and noise variances are proportional to this tolerance."""

NOISE_PRODUCT_RTOL = 16 * EPS
"""The tolerance to which each noise variance must be a row factor times a channel factor."""

EXPONENT_STEP = 128
"""Noise ratios are centered in multiples of this binary exponent, so a change of `reg` keeps the channel factors."""

TRANSFORM_RTOL = 1e-12
"""Appended rows keep a decoupling if its transform changes by less than this."""

ZERO_EIGENVALUE_RTOL = 8 * EPS
EQUAL_EIGENVALUE_RTOL = 16 * EPS
RECONSTRUCTION_RTOL = 256 * EPS
"""Times the number of channels: the rounding errors allowed in the joint diagonalization of the kernel's matrices."""


class Part(NamedTuple):
    """The indices of the `channels` that have the same `system`."""

    channels: list[int]
    system: System


@dataclass(frozen=True, eq=False)
class Decoupling:
    """A `system` as `channel_count` independent channels, each with the `width` outputs of one atom value.

    With G = `mixing` and M = `unmixing` = inv(G*), the matrix is G diag(channel matrices) G* and its inverse is
    M diag(channel inverses) M*. Both are None if the channels are the outputs, and vectors if they are diagonal.
    """

    system: System
    channel_count: int
    parts: tuple[Part, ...]
    unmixing: Array | None = None
    mixing: Array | None = None

    @property
    def width(self) -> int:
        return self.system.output_count // self.channel_count

    @property
    def systems(self) -> list[System]:
        """The system of each part."""
        return [part.system for part in self.parts]

    @property
    def is_reshape(self) -> bool:
        """Whether all outputs have the same scalar system, so that splitting and joining only reshape."""
        return self.unmixing is None and len(self.parts) == 1 and self.width == 1

    def split_rhs(self, rhs: Array) -> list[Array]:
        """Transform an (n, T, k) right-hand side into one for each part."""
        return self.split_channels(rhs, self.unmixing)

    def join_coefficients(self, pieces: Sequence[Array]) -> Array:
        """Transform the solutions of the parts into the (n, T, k) solution of the system."""
        return self.join_channels(pieces, self.unmixing)

    def split_channels(self, values: Array, transform: Array | None) -> list[Array]:
        """Return `transform`* times (n, T, k) `values`, as an (n, width, len(channels) k) array for each part."""
        n, _, column_count = values.shape
        if self.is_reshape:
            return [values.reshape(n, 1, -1)]
        channels = values.reshape(n, self.channel_count, self.width, column_count).transpose(1, 0, 2, 3)
        if transform is not None:
            channels = _transform_channels(transform.conj().T, channels)
        return [channels[part.channels].transpose(1, 2, 0, 3).reshape(n, self.width, -1) for part in self.parts]

    def join_channels(self, pieces: Sequence[Array], transform: Array | None) -> Array:
        """Return `transform` times the (n, T, k) array of the `pieces`, which must be newly allocated."""
        n = len(pieces[0])
        column_count = pieces[0].shape[2] // len(self.parts[0].channels)
        if self.is_reshape:
            return reshape_in_place(pieces[0], n, self.channel_count, column_count)
        dtype = np.result_type(*{piece.dtype for piece in pieces})
        channels = np.empty((self.channel_count, n, self.width, column_count), dtype)
        for part, piece in zip(self.parts, pieces):
            by_channel = piece.reshape(n, self.width, len(part.channels), column_count)
            channels[part.channels] = by_channel.transpose(2, 0, 1, 3)
        if transform is not None:
            channels = _transform_channels(transform, channels)
        return channels.transpose(1, 0, 2, 3).reshape(n, self.system.output_count, column_count)

    def join_blocks(self, pieces: Sequence[Array], transform: Array | None) -> Array:
        """Return the (g, s T, s T) blocks `transform` diag(pieces) `transform`*, from (g, s width, s width) pieces."""
        group_count = len(pieces[0])
        group_size = pieces[0].shape[1] // self.width
        if transform is None:
            transform = np.ones(self.channel_count)
        if transform.ndim == 1:
            transform = np.diag(transform)
        part_columns = [transform[:, part.channels] for part in self.parts]
        couplings = np.array([columns @ columns.conj().T for columns in part_columns])
        blocks = multiply_matrices(np.reshape(pieces, (len(pieces), -1)).T, couplings.reshape(len(pieces), -1))
        piece_shape = group_count, group_size, self.width, group_size, self.width
        blocks = blocks.reshape(*piece_shape, self.channel_count, self.channel_count)
        return blocks.transpose(0, 1, 5, 2, 3, 6, 4).reshape(group_count, group_size * self.system.output_count, -1)

    def has_same_channels(self, other: Decoupling) -> bool:
        """Return whether `other` has the same parts and the same transform."""
        if [part.channels for part in other.parts] != [part.channels for part in self.parts]:
            return False
        if other.unmixing is None or self.unmixing is None:
            return other.unmixing is self.unmixing
        if other.unmixing.shape != self.unmixing.shape:
            return False
        return np.allclose(other.unmixing, self.unmixing, rtol=TRANSFORM_RTOL, atol=0)


def _transform_channels(transform: Array, channels: Array) -> Array:
    if transform.ndim == 1:
        return transform[:, None, None, None] * channels
    return multiply_matrices(transform, channels.reshape(len(transform), -1)).reshape(channels.shape)


def decouple_outputs(system: System) -> Decoupling | None:
    """Return `system` as two or more independent channels, or None if there is no exact decoupling."""
    terms = system.kernel.terms
    dimension = system.X.shape[1]
    if not any(matrix.ndim for _, matrix in terms):
        channel_count = system.output_count // system.kernel.get_block_size(dimension)
        return _group_outputs(system, channel_count, None) if channel_count > 1 else None
    widths = {atom.width(dimension) for atom, _ in terms}
    if len(widths) > 1:
        return None
    channel_count = system.output_count // widths.pop()
    if channel_count == 1:
        return None
    matrices = np.array([term.expand_matrix(system.output_count, dimension) for term in terms])
    diagonals = np.einsum("jtt->tj", matrices)
    if np.count_nonzero(matrices) == np.count_nonzero(diagonals):
        return _decouple_by_scaling(system, diagonals.real) or _group_outputs(system, channel_count, diagonals.real)
    if matrices.dtype.kind == "c" and system.kernel.is_real:
        return None
    return _decouple_by_rotation(system, matrices)


def _build_channel_kernel(kernel: Kernel, amplitudes: Array) -> Kernel:
    """Return `kernel` with the matrix of each term replaced by its entry of `amplitudes`."""
    return build_kernel([Term(term.atom, np.array(amplitude)) for term, amplitude in zip(kernel.terms, amplitudes)])


def _group_outputs(system: System, channel_count: int, amplitudes: Array | None) -> Decoupling:
    """Take the outputs as the channels, and group those with equal noise and equal (channels, terms) `amplitudes`."""
    width = system.output_count // channel_count
    has_shared_noise = system.noise.shape[1] == 1
    if has_shared_noise and amplitudes is None:
        part = Part(list(range(channel_count)), System(system.kernel, system.X, width, system.noise))
        return Decoupling(system, channel_count, (part,))
    parts: dict[tuple[bytes, bytes], Part] = {}
    for channel in range(channel_count):
        noise = system.noise
        noise_key = b""
        if not has_shared_noise:
            noise = np.ascontiguousarray(noise[:, channel * width : (channel + 1) * width])
            noise_key = noise.tobytes()
        amplitude_key = b"" if amplitudes is None else amplitudes[channel].tobytes()
        key = amplitude_key, noise_key
        if key not in parts:
            kernel = system.kernel if amplitudes is None else _build_channel_kernel(system.kernel, amplitudes[channel])
            parts[key] = Part([], System(kernel, system.X, width, noise))
        parts[key].channels.append(channel)
    return Decoupling(system, channel_count, tuple(parts.values()))


def _decouple_by_scaling(system: System, amplitudes: Array) -> Decoupling | None:
    """Give one system to outputs that differ only in their units, so that kernel and noise are proportional."""
    channel_count = len(amplitudes)
    scales = amplitudes.sum(axis=1)
    if not (amplitudes > 0).all() or (scales == scales[0]).all():
        return None
    fractions = amplitudes / scales[:, None]
    if (abs(fractions - fractions[0]) > RESCALING_RTOL * fractions).any():
        return None
    noise = system.entry_noise.reshape(len(system.X), channel_count, -1) / scales[:, None]
    observed_mask = noise < np.inf
    common_noise = noise.min(axis=1, keepdims=True)
    if (observed_mask & (noise > common_noise * (1 + RESCALING_RTOL))).any():
        return None
    noise = np.where(observed_mask, common_noise, np.inf).reshape(system.shape)
    kernel = _build_channel_kernel(system.kernel, fractions[0])
    scaled_system = System(kernel, system.X, system.output_count, compress_noise(noise))
    parts = _group_outputs(scaled_system, channel_count, None).parts
    return Decoupling(system, channel_count, parts, unmixing=scales**-0.5, mixing=scales**0.5)


def _decouple_by_rotation(system: System, matrices: Array) -> Decoupling | None:
    """Whiten the outputs by their noise, and rotate them by the common eigenvectors of the terms' `matrices`."""
    channel_count = matrices.shape[1]
    noise_factors = _factor_noise(system.noise, channel_count)
    if noise_factors is None:
        return None
    row_noise, channel_noise = noise_factors
    channel_scale = np.sqrt(channel_noise)
    eigenpairs = _diagonalize_commuting_matrices(matrices / np.outer(channel_scale, channel_scale))
    if eigenpairs is None:
        return None
    vectors, amplitudes = eigenpairs
    width = system.output_count // channel_count
    parts: list[Part] = []
    for channel, channel_amplitudes in enumerate(amplitudes):
        tolerances = EQUAL_EIGENVALUE_RTOL * channel_count * channel_amplitudes
        if not parts or (abs(channel_amplitudes - amplitudes[parts[-1].channels[0]]) > tolerances).any():
            kernel = _build_channel_kernel(system.kernel, channel_amplitudes)
            parts.append(Part([], System(kernel, system.X, width, row_noise)))
        parts[-1].channels.append(channel)
    unmixing = vectors / channel_scale[:, None]
    mixing = vectors * channel_scale[:, None]
    return Decoupling(system, channel_count, tuple(parts), unmixing, mixing)


def _factor_noise(noise: Array, channel_count: int) -> tuple[Array, Array] | None:
    """Return u (n, width) and v (channel_count,) with noise[i, (c, j)] = u[i, j] v[c], or None if there are none."""
    if noise.shape[1] == 1:
        return noise, np.ones(channel_count)
    by_channel = noise.reshape(len(noise), channel_count, -1)
    row_noise = np.ascontiguousarray(by_channel[:, 0])
    row, column = np.unravel_index(np.argmax(row_noise < np.inf), row_noise.shape)
    reference = by_channel[row, :, column]
    if np.isinf(reference).any():
        return None
    channel_noise = np.ones(channel_count)
    if reference.all():
        exponent = _select_centering_exponent(reference)
        channel_noise = reference / np.ldexp(reference[0], exponent)
        row_noise = np.ldexp(row_noise, exponent)
    product = row_noise[:, None] * channel_noise[:, None]
    return (row_noise, channel_noise) if np.allclose(by_channel, product, rtol=NOISE_PRODUCT_RTOL, atol=0) else None


def _select_centering_exponent(variances: Array) -> int:
    """Return a binary exponent that moves `variances[0]` near the geometric midrange, so that ratios stay finite."""
    exponents = np.log2(variances).tolist()
    offset = (min(exponents) + max(exponents)) / 2 - exponents[0]
    return EXPONENT_STEP * round(offset / EXPONENT_STEP)


def _diagonalize_commuting_matrices(matrices: Array) -> tuple[Array, Array] | None:
    """Return common eigenvectors of Hermitian `matrices` and the (channels, terms) eigenvalues, or None."""
    order = matrices.shape[1]
    diagonals = np.einsum("jtt->jt", matrices).real
    # Irrational weights keep distinct eigenspaces distinct in the combination.
    weights = np.sqrt(np.arange(2.0, len(matrices) + 2)) / diagonals.max(axis=1)
    combination = np.einsum("j,jst->st", weights, matrices)
    permutation = np.argsort(-combination.diagonal().real)  # preserves the small eigenvalues of a graded matrix
    vectors = np.linalg.eigh(combination[np.ix_(permutation, permutation)])[1][np.argsort(permutation)]
    values = np.einsum("tc,jtc->cj", vectors.conj(), matrices @ vectors).real
    values[values <= ZERO_EIGENVALUE_RTOL * order * (abs(vectors.T) ** 2 @ diagonals.T)] = 0
    reconstructed = (vectors * values.T[:, None]) @ vectors.conj().T
    scale = np.sqrt(np.where(diagonals > 0, diagonals, diagonals.max(axis=1, keepdims=True)))
    tolerances = RECONSTRUCTION_RTOL * order * scale[:, :, None] * scale[:, None]
    return (vectors, values) if (abs(reconstructed - matrices) <= tolerances).all() else None
