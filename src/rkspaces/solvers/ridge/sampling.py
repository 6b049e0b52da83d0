"""Joint samples of the error of a linear predictor, which are posterior samples minus the mean.

A few points are sampled from the root of their covariance matrix. Many are sampled by Matheron's rule: a sample of the
prior, minus its prediction from its own noisy values at the training rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ..._resources import memory_limit, require_memory, split_range
from ...factorizations.decoupling import Decoupling
from ...factorizations.system import System
from ...kernels.base import Kernel
from ...linalg.gaussian import compute_covariance_root, draw_from_root, draw_standard_normal
from ...records import Array
from .prior import PriorSampler, plan_prior_sampler

MAX_SMALL_ORDER = 500
"""Up to this order, the root of the covariance matrix costs less than a search for structure in the prior."""
MAX_EXACT_ORDER = 4000
MAX_EXACT_RANK = 500
"""If an approximation is requested, a dense root or a low-rank one is still used up to these sizes."""
MAX_RANK_FRACTION = 0.25
"""A root of the prior is faster than the dense method if its rank is at most this fraction of the dense order."""

DENSE_COPY_COUNT = 4
"""The number of matrices of the covariance's size that the dense method holds at once."""
BATCH_COPY_COUNT = 8
MAX_BATCH_BYTES = 1 << 30
"""Matheron's rule holds this many arrays of values at once, for batches of samples that take at most this memory."""


@dataclass(frozen=True)
class SampleRequest:
    """A request for `sample_count` samples, which are circular if `is_complex`.

    `neighbor_count` permits the approximation of the prior by sequential simulation.
    """

    sample_count: int
    rng: np.random.Generator
    is_complex: bool
    neighbor_count: int | None = None


def select_prior_sampler(
    kernel: Kernel, X: Array, Z: Array, output_count: int, dense_order: int, request: SampleRequest
) -> PriorSampler | None:
    """Return a sampler at the rows of `X` and then of `Z`, or None if a root of `dense_order` is the better method."""
    dense_bytes = DENSE_COPY_COUNT * kernel.dtype.itemsize * dense_order**2
    fits_in_memory = dense_bytes <= memory_limit()
    if dense_order <= MAX_SMALL_ORDER and fits_in_memory:
        return None
    max_rank = int(MAX_RANK_FRACTION * dense_order)
    neighbor_count = None if dense_order <= MAX_EXACT_ORDER and fits_in_memory else request.neighbor_count
    if neighbor_count is not None:
        max_rank = min(max_rank, MAX_EXACT_RANK)
    sampler = plan_prior_sampler(kernel, np.vstack([X, Z]), output_count, max_rank, neighbor_count)
    if sampler is None:
        alternative = "approximate the samples with neighbors=64, take fewer points"
        require_memory(dense_bytes, f"exact sampling at {len(Z):,} points", alternative)
    return sampler


def split_samples(entry_count: int, request: SampleRequest) -> list[slice]:
    """Split the samples into batches whose work arrays, with `entry_count` entries per sample, fit in memory."""
    sample_bytes = BATCH_COPY_COUNT * (16 if request.is_complex else 8) * entry_count
    return split_range(request.sample_count, min(memory_limit(), MAX_BATCH_BYTES) // sample_bytes)


def draw_by_matheron(
    decoupling: Decoupling,
    predict_values: Callable[[Array, Array], Array],
    Z: Array,
    stride: int,
    request: SampleRequest,
) -> Array | None:
    """Draw the (m, T / `stride`, k) errors of every `stride`-th column, or return None if a dense root is better.

    `predict_values(values, Z)` gives the (m, T, k) predictions from (n, T, k) observations.
    """
    system = decoupling.system
    sampler = select_prior_sampler(system.kernel, system.X, Z, system.output_count, len(Z) * decoupling.width, request)
    if sampler is None:
        return None
    shape = len(Z), system.output_count // stride, request.sample_count
    errors = np.empty(shape, complex if request.is_complex else float)
    for batch in split_samples((len(system.X) + len(Z)) * system.output_count, request):
        values = sampler.draw_values(batch.stop - batch.start, request.rng, request.is_complex)
        observations, query_values = np.split(values, [len(system.X)])
        _add_noise(system, observations, request)
        query_values -= predict_values(observations, Z)
        errors[:, :, batch] = query_values[:, ::stride]
    return errors


def _add_noise(system: System, values: Array, request: SampleRequest) -> None:
    """Add the noise of `system` to the observed entries of the (n, T, k) `values`, in place."""
    noise = draw_standard_normal(request.rng, values.shape, request.is_complex)
    noise *= np.sqrt(np.where(system.noise < np.inf, system.noise, 0))[:, :, None]
    values += noise


def draw_from_covariances(
    decoupling: Decoupling, covariances: Iterable[Array], Z: Array, stride: int, request: SampleRequest
) -> Array:
    """Draw (m, T / `stride`, k) errors from the `covariances` at `Z` of the parts of `decoupling`."""
    pieces = []
    for part, covariance in zip(decoupling.parts, covariances):
        prior_variances = part.system.compute_prior_variance(Z).ravel()
        root = compute_covariance_root(covariance[::stride, ::stride], prior_variances[::stride])
        column_count = len(part.channels) * request.sample_count
        values = draw_from_root(root, column_count, request.rng, request.is_complex)
        pieces.append(values.repeat(stride, axis=0).reshape(len(Z), -1, column_count))
    return decoupling.join_channels(pieces, decoupling.mixing)[:, ::stride]
