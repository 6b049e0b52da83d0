"""Candidates for the next kernel of a chain. A chain accepts a candidate only after proving the refinement."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...kernels.base import Atom, Kernel, Term, build_kernel
from ...kernels.cusp import Cusp
from ...kernels.parameters import format_setting
from ...kernels.polynomials import Constant, Polynomial, Trend
from ...kernels.spectrum import Mode
from ...kernels.waves import Cosine, Sinc
from ...records import Array
from .components import is_sum_of_modes
from .infinite_terms import find_sobolev_order
from .matrix_pairs import ScaledEigensystem
from .ranks import MARGIN

LOOKAHEAD = 3
"""The number of degrees or harmonics that are tried beyond those of the kernel."""

MAX_DEGREE = 499

MAX_LOG10_SCALE = 150
"""A degree is skipped if its normalization exceeds this power of 10, whose square is close to overflow."""

KINK_EXPONENT = 1.0
"""The default exponent of a cusp, unless the space of the kernel contains such kinks."""

CUSP_WEIGHT = 100.0
"""A cusp is multiplied by this factor, so that a `reg` that is large enough for the smooth part does not shrink it."""

BAND_RATIO = 2.0
"""The factor by which one step widens or narrows a band."""


@dataclass(frozen=True, eq=False)
class CandidateOptions:
    """The `matrix` of new terms, the (d,) `center` and `radius` of the inputs, and optional (J, d) `frequencies`.

    `cusp_exponent` is None if cusps cannot be added.
    """

    matrix: Array
    center: Array
    radius: Array
    frequencies: Array | None = None
    cusp_exponent: float | None = None

    @property
    def dimension(self) -> int:
        return len(self.center)

    @property
    def fundamental_frequency(self) -> Array:
        """For each input, the angular frequency that has half a period across the inputs."""
        return np.pi / 2 / self.radius


type Candidates = Iterator[tuple[str, Kernel]]
"""Pairs (description of the step, resulting kernel), in order of preference."""

type Strategy = Callable[[Kernel, CandidateOptions], Candidates]


def _list_modes(kernel: Kernel, dimension: int) -> list[Mode]:
    spectra = (atom.spectrum(dimension) or () for atom, _ in kernel.terms)
    return [piece for spectrum in spectra for piece, _ in spectrum if isinstance(piece, Mode)]


def _squeeze_parameter(values: Array) -> Array:
    """Return (d,) `values` as a scalar if d is 1, as a user would pass them."""
    return values if len(values) > 1 else values[0]


def _replace_term(kernel: Kernel, index: int, *replacements: Term) -> Kernel:
    return build_kernel([*kernel.terms[:index], *replacements, *kernel.terms[index + 1 :]])


def _add_degree(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Add the monomials of one degree, normalized to a maximum of `options.matrix` over the inputs.

    They use the center and scale of the kernel's polynomial terms, if it has any.
    """
    polynomial_modes = [mode for mode in _list_modes(kernel, options.dimension) if mode.degree]
    if not polynomial_modes:
        center = options.center
        scale = options.radius
    elif polynomial_modes[0].frame is None:
        center = np.zeros(options.dimension)
        scale = np.ones(options.dimension)
    else:
        center, scale = np.array(polynomial_modes[0].frame)
    is_standard_frame = not center.any() and (scale == 1).all()
    max_squared_norm = np.sum(((abs(options.center - center) + options.radius) / scale) ** 2)
    current_degree = max((mode.degree for mode in polynomial_modes), default=0)

    yield "add the constants", kernel + Constant() * options.matrix
    for degree in range(1, min(current_degree + LOOKAHEAD, MAX_DEGREE) + 1):
        atom: Atom
        if is_standard_frame:
            atom = Polynomial(degree, 0.0)
        else:
            atom = Trend(degree, _squeeze_parameter(center), _squeeze_parameter(scale))
        if abs(degree * np.log10(max_squared_norm)) < MAX_LOG10_SCALE:
            yield f"add degree {degree}", kernel + atom * (options.matrix / max_squared_norm**degree)


def _list_harmonics(kernel: Kernel, options: CandidateOptions) -> Array:
    """Return (J, d) multiples of the kernel's lowest frequency in one input, or else of the fundamental frequencies."""
    frequencies = [mode.frequency for mode in _list_modes(kernel, options.dimension) if any(mode.frequency)]
    if frequencies and options.dimension == 1:
        fundamentals = abs(np.array(frequencies)).min(keepdims=True)
    else:
        fundamentals = np.diag(options.fundamental_frequency)
    return np.vstack([multiple * fundamentals for multiple in range(1, len(frequencies) + LOOKAHEAD + 1)])


def _add_frequency(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Add a cosine at one of `options.frequencies`, or by default at a harmonic."""
    frequencies = _list_harmonics(kernel, options) if options.frequencies is None else options.frequencies
    for frequency in map(_squeeze_parameter, frequencies):
        yield f"add the frequency {format_setting(frequency)}", kernel + Cosine(frequency) * options.matrix


def _rescale_band(kernel: Kernel, factor: float) -> Candidates:
    verb = "widen" if factor > 1 else "narrow"
    for index, (atom, matrix) in enumerate(kernel.terms):
        if isinstance(atom, Sinc):
            band = atom.band * factor
            description = f"{verb} the band {format_setting(atom.band)} to {format_setting(band)}"
            yield description, _replace_term(kernel, index, Term(Sinc(band), matrix))


def _widen_band(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Widen the band of a `Sinc` term, or add a first band."""
    yield from _rescale_band(kernel, BAND_RATIO)
    band = _squeeze_parameter(options.fundamental_frequency)
    yield f"add the band {format_setting(band)}", kernel + Sinc(band) * (options.matrix / band.prod())


def _narrow_band(kernel: Kernel, options: CandidateOptions) -> Candidates:
    return _rescale_band(kernel, 1 / BAND_RATIO)


def _add_output_direction(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Add a null direction of a term's matrix, weighted by the smallest positive eigenvalue."""
    for atom, matrix in kernel.terms:
        if not matrix.ndim:
            continue
        diagonal = matrix.diagonal()
        eigensystem = ScaledEigensystem(matrix, np.where(diagonal != 0, diagonal, diagonal.max()).real)
        values = eigensystem.values
        min_positive_value = values[values > MARGIN * eigensystem.tolerance][0]
        null_directions = eigensystem.vectors.T[values <= eigensystem.tolerance]
        for direction in null_directions[::-1]:
            increment = min_positive_value * np.outer(direction, direction.conj())
            yield f"add an output direction to {atom!r}", kernel + atom * increment


def select_cusp_exponent(kernel: Kernel, dimension: int) -> float:
    """Return the largest exponent up to that of a kink whose cusps no Sobolev space of a term of `kernel` contains."""
    orders = [find_sobolev_order(atom, dimension) for atom, _ in kernel.terms]
    return min([KINK_EXPONENT, *filter(None, orders)])


def describe_cusp_step(cusp: Atom) -> str:
    """Return the description of the step that adds `cusp`."""
    return f"add a cusp at {format_setting(cusp.parameters['center'])}"


def _compute_kronecker_sequence(count: int, dimension: int) -> Array:
    """Return (`count`, d) evenly spread points of the open unit cube, starting at its center."""
    increments = 2 ** (np.arange(1, dimension + 1) / (dimension + 1))  # rationally independent of each other and of 1
    return (0.5 + np.outer(np.arange(count), increments)) % 1


def _add_cusp(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Add a cusp at the first unused point of a low-discrepancy sequence in the interior of the inputs."""
    if options.cusp_exponent is None:
        return
    cusps = [atom for atom, _ in kernel.terms if isinstance(atom, Cusp)]
    fractions = _compute_kronecker_sequence(len(cusps) + LOOKAHEAD, options.dimension)
    for center in options.center + options.radius * (2 * fractions - 1):
        cusp = Cusp(_squeeze_parameter(center), options.cusp_exponent, _squeeze_parameter(options.radius))
        if cusp not in cusps:
            yield describe_cusp_step(cusp), kernel + cusp * (CUSP_WEIGHT * options.matrix)


def _drop_cusp(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Drop one `Cusp` term, the last one first."""
    for index, (atom, _) in reversed(list(enumerate(kernel.terms))):
        if isinstance(atom, Cusp):
            yield f"drop the cusp at {format_setting(atom.center)}", _replace_term(kernel, index)


def _truncate_atom(atom: Atom, dimension: int, get_level: Callable[[Mode], float], cutoff: float) -> Atom | None:
    """Return `atom` without its modes of level `cutoff` and above, or None if the whole atom must be dropped."""
    levels = [get_level(mode) for mode in _list_modes(atom, dimension)]
    if not is_sum_of_modes(atom, dimension) or max(levels, default=0) < cutoff:
        return atom
    if isinstance(atom, Polynomial) and min(levels) < cutoff:
        return atom.truncated(int(cutoff) - 1)
    return None


def _generate_truncations(
    kernel: Kernel, dimension: int, get_level: Callable[[Mode], float]
) -> Iterator[tuple[float, Kernel]]:
    """Yield each positive level of the modes in descending order, with `kernel` truncated below that level."""
    levels = {get_level(mode) for mode in _list_modes(kernel, dimension)}
    for cutoff in sorted(levels - {0}, reverse=True):
        terms = []
        for atom, matrix in kernel.terms:
            truncated_atom = _truncate_atom(atom, dimension, get_level, cutoff)
            if truncated_atom is not None:
                terms.append(Term(truncated_atom, matrix))
        yield cutoff, build_kernel(terms)


def _drop_degree(kernel: Kernel, options: CandidateOptions) -> Candidates:
    for degree, truncated in _generate_truncations(kernel, options.dimension, lambda mode: mode.degree):
        yield f"drop degree {degree}", truncated


def _compute_frequency_norm(mode: Mode) -> float:
    return float(np.linalg.norm(mode.frequency))


def _drop_frequency(kernel: Kernel, options: CandidateOptions) -> Candidates:
    for frequency, truncated in _generate_truncations(kernel, options.dimension, _compute_frequency_norm):
        yield f"drop the frequency {format_setting(frequency)}", truncated


def _drop_output_direction(kernel: Kernel, options: CandidateOptions) -> Candidates:
    """Drop the eigenvector with the smallest positive eigenvalue from a term's matrix, scaled to a unit diagonal."""
    for index, (atom, matrix) in enumerate(kernel.terms):
        if not matrix.ndim:
            continue
        root, _ = ScaledEigensystem(matrix).compute_root()
        reduced_root = root[:, 1:]
        if reduced_root.size:
            reduced_term = Term(atom, reduced_root @ reduced_root.conj().T)
            yield f"drop an output direction of {atom!r}", _replace_term(kernel, index, reduced_term)


def _drop_term(kernel: Kernel, options: CandidateOptions) -> Candidates:
    for index in reversed(range(len(kernel.terms))):
        yield f"drop the term {kernel.terms[index].atom!r}", _replace_term(kernel, index)


REFINEMENT_STRATEGIES: dict[str, Strategy] = {
    "degrees": _add_degree,
    "outputs": _add_output_direction,
    "frequencies": _add_frequency,
    "bands": _widen_band,
    "cusps": _add_cusp,
}
COARSENING_STRATEGIES: dict[str, Strategy] = {
    "degrees": _drop_degree,
    "frequencies": _drop_frequency,
    "cusps": _drop_cusp,
    "terms": _drop_term,
    "bands": _narrow_band,
    "outputs": _drop_output_direction,
}


def order_refinement_strategies(kernel: Kernel, options: CandidateOptions) -> list[str]:
    """Return the names of the strategies to try, starting with the one that extends the existing terms of `kernel`."""
    if options.frequencies is not None:
        return ["frequencies"]
    if any(any(mode.frequency) for mode in _list_modes(kernel, options.dimension)):
        preferred = "frequencies"
    elif any(isinstance(atom, Sinc) for atom, _ in kernel.terms):
        preferred = "bands"
    else:
        preferred = "degrees"
    return [preferred, *(name for name in REFINEMENT_STRATEGIES if name != preferred)]
