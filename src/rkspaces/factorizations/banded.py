"""The banded Cholesky factorization, for a scalar kernel that is negligible beyond a short distance."""

from typing import NamedTuple

import numpy as np

from .._resources import split_range
from ..linalg.arrays import EPS, merge_complex_columns, split_complex_columns
from ..linalg.blas import get_routine
from ..records import Array
from .base import DIRECT_CAPABILITIES, Capability, Factorization, LinearSolution
from .bordered import append_border
from .system import System

NEGLIGIBLE_FRACTION = EPS / 16
"""A kernel value below this fraction of K(x, x) is set to 0."""

TRIAL_RADII = np.geomspace(1, 64, 85)
"""The distances, in length scales and 5% apart, at which the kernel's envelope is tested."""

STRIP_ROW_COUNT = 128
"""The band is evaluated in strips of this many rows."""


class BandLayout(NamedTuple):
    """A `permutation` that sorts the observed points along one input, and the `bandwidth` in that order."""

    permutation: Array
    bandwidth: int


class BandedFactorization(Factorization):
    """A Cholesky factor in LAPACK's lower band storage, for the observed points in the order `permutation`."""

    name = "banded"
    capabilities = DIRECT_CAPABILITIES - {Capability.INVERSE_BLOCKS}

    def __init__(self, system: System, band: Array, permutation: Array) -> None:
        self.system = system
        self._band = band
        self._permutation = permutation

    def solve_system(self, rhs: Array, *, tolerance: float | None = None) -> LinearSolution:
        sorted_rhs = self.system.gather_observed_entries(rhs)[self._permutation]
        real_rhs = split_complex_columns(sorted_rhs, self._band)
        sorted_solution = get_routine("pbtrs", self._band)(self._band, real_rhs, lower=1)[0]
        solution = np.empty_like(sorted_rhs)
        solution[self._permutation] = merge_complex_columns(sorted_solution, sorted_rhs)
        return LinearSolution(self.system.scatter_observed_entries(solution))

    def compute_log_determinant(self) -> float:
        return 2 * float(np.log(self._band[0]).sum())

    def append_rows(self, system: System) -> Factorization | None:
        return append_border(self, system)


def _compute_cutoff_radii(system: System) -> Array | None:
    """Return the distance along each input beyond which the kernel is negligible, or None if none is known."""
    dimension = system.X.shape[1]
    radii = np.zeros(dimension)
    for atom, _ in system.kernel.terms:
        envelope = atom.envelope(dimension)
        if envelope is None:
            return None
        negligible_mask = envelope.profile(TRIAL_RADII) <= NEGLIGIBLE_FRACTION
        if not negligible_mask.any():
            return None
        radii = np.maximum(radii, envelope.scales * TRIAL_RADII[np.argmax(negligible_mask)])
    return radii


def find_band_layout(system: System) -> BandLayout | None:
    """Sort the points along the input that spans the most cutoff radii; return None if the kernel has no cutoff."""
    if system.output_count > 1 or not system.kernel.is_real:
        return None
    radii = _compute_cutoff_radii(system)
    if radii is None:
        return None
    X = system.X[system.observed_indices]
    axis = int(np.argmax(np.ptp(X, axis=0) / radii))
    permutation = np.argsort(X[:, axis], kind="stable")
    coordinates = X[permutation, axis]
    band_ends = np.searchsorted(coordinates, coordinates + radii[axis], "right")
    return BandLayout(permutation, int((band_ends - np.arange(len(X))).max()))


def factorize_banded_system(system: System, layout: BandLayout) -> BandedFactorization | None:
    """Factorize the band of the matrix, or return None if that is not positive definite."""
    permutation, bandwidth = layout
    X = system.X[system.observed_indices][permutation]
    n = len(X)
    band = np.empty((n, bandwidth))
    for rows in split_range(n, STRIP_ROW_COUNT):
        row_count = rows.stop - rows.start
        strip = np.zeros((row_count + 1, row_count + bandwidth - 1))
        neighbors = X[rows.start : rows.stop + bandwidth - 1]
        system.kernel.compute_gram(X[rows], neighbors, out=strip[:-1, : n - rows.start])
        # With one more column per row, each row starts at its diagonal entry.
        sheared = strip.ravel()[: row_count * (row_count + bandwidth)].reshape(row_count, -1)
        band[rows] = sheared[:, :bandwidth]
    band[band < NEGLIGIBLE_FRACTION * band[:, :1]] = 0  # subnormal numbers would slow the factorization
    band[:, 0] += system.observed_noise[permutation]
    factor, status = get_routine("pbtrf", band)(band.T, lower=1, overwrite_ab=True)
    return None if status else BandedFactorization(system, factor, permutation)
