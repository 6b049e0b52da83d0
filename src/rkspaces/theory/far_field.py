"""Growth and periodicity of a kernel, derived from its spectrum."""

import numpy as np

from ..kernels.base import Kernel
from ..kernels.domains import Domain, Points, Reals
from ..kernels.spectrum import Comb, Mode
from ..records import Array
from .domains import get_bounding_box


def has_unbounded_term(kernel: Kernel, domain: Domain) -> bool:
    """Return whether a term of `kernel` is known to be unbounded on `domain`: a nonconstant polynomial on R^d."""
    if not isinstance(domain, Reals):
        return False
    pieces = (piece for atom, _ in kernel.terms for piece, _ in atom.spectrum(domain.dimension) or ())
    return any(isinstance(piece, Mode) and piece.degree > 0 for piece in pieces)


def find_periods(kernel: Kernel, dimension: int) -> Array | None:
    """Return the (d,) periods of `kernel` if all its nonconstant terms are periodic with the same periods."""
    constant_mode = Mode.from_frequency(dimension)
    fundamental_frequencies = set()
    for atom, _ in kernel.terms:
        spectrum = atom.spectrum(dimension)
        if spectrum is None:
            return None
        for piece, _ in spectrum:
            if isinstance(piece, Comb):
                fundamental_frequencies.add(piece.step)
            elif piece != constant_mode:
                return None
    if len(fundamental_frequencies) != 1:
        return None
    return 2 * np.pi / np.array(fundamental_frequencies.pop())


def find_periodic_pair(kernel: Kernel, domain: Domain) -> Array | None:
    """Return two points of a box or of R^d that differ by a period of `kernel`, so that their sections are equal."""
    if isinstance(domain, Points):
        return None
    periods = find_periods(kernel, domain.dimension)
    if periods is None:
        return None
    low, _ = get_bounding_box(domain)
    start = np.nan_to_num(low, neginf=0)
    shifted_points = start + np.diag(periods)
    inside_mask = domain.contains(shifted_points)
    if not inside_mask.any():
        return None
    return np.array([start, shifted_points[inside_mask][0]])
