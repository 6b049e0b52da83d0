"""Bounding boxes and validation of domains."""

import numpy as np

from ..kernels.base import Kernel
from ..kernels.domains import Box, Domain, Points, check_is_domain
from ..records import Array

UNBOUNDED_PROBE_COORDINATE = 1e6
"""The finite coordinate that replaces infinity when a kernel is checked on R^d."""


def get_bounding_box(domain: Domain) -> tuple[Array, Array]:
    """Return the lower and upper corners of the smallest box that contains `domain`; they are infinite for R^d."""
    if isinstance(domain, Box):
        return domain.low, domain.high
    if isinstance(domain, Points):
        return domain.X.min(axis=0), domain.X.max(axis=0)
    return np.full(domain.dimension, -np.inf), np.full(domain.dimension, np.inf)


def compute_sampling_box(domain: Domain, nodes: Array) -> tuple[Array, Array]:
    """Return the bounding box of `domain` if it is finite, and otherwise that of `nodes`, padded by its own width."""
    low, high = get_bounding_box(domain)
    if np.isfinite(low).all():
        return low, high
    widths = np.ptp(nodes, axis=0)
    padding = np.where(widths > 0, widths, widths.max() or 1.0)
    return nodes.min(axis=0) - padding, nodes.max(axis=0) + padding


def _build_probe_points(domain: Domain) -> Array:
    """Return all points of a finite `domain`, and otherwise its center and two opposite corners."""
    if isinstance(domain, Points):
        return domain.X
    corners = get_bounding_box(domain)
    low, high = np.nan_to_num(corners, posinf=UNBOUNDED_PROBE_COORDINATE, neginf=-UNBOUNDED_PROBE_COORDINATE)
    return np.array([(low + high) / 2, low, high])


def validate_domain(domain: Domain, kernel: Kernel, dimension: int | None = None) -> Domain:
    """Return `domain` after checking its type, its `dimension`, and that `kernel` is defined on it."""
    domain = check_is_domain(domain, dimension)
    kernel.check_points(_build_probe_points(domain), "domain")
    return domain


def bind_to_domain(kernel: Kernel, domain: Domain) -> Kernel:
    """Return `kernel` with its block size and dtype fixed for the points of `domain`."""
    return kernel.bind_inputs(_build_probe_points(domain), "domain")
