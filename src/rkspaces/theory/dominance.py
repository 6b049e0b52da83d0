"""Closed-form criteria for (A4) in one input, from the diagonal dominance of the norm as a quadratic form.

If truncating a function at the modulus 1 never increases its norm, the interpolant of data of modulus at most 1 has
modulus at most 1, which is (A4). docs/rkbs-paper.md derives each criterion.
"""

import math

import numpy as np

from ..kernels.base import Atom, Kernel, Product
from ..kernels.piecewise import BrownianBridge
from ..kernels.radial import Matern
from .markov import get_exponential_rate

MAX_MONOTONE_NU = 0.5
"""A Matern kernel is a mixture of exponential kernels exactly up to this order."""

MIN_DECAY = 1e-3
"""The rounding error of the criterion for bridges is EPS divided by the decay across the interval."""


def _has_positive_amplitudes(kernel: Kernel) -> bool:
    """Return whether `kernel` is a nonempty sum of scalar atoms with positive weights."""
    return kernel.is_scalar and all(not weight.imag and weight.real > 0 for _, weight in kernel.terms)


def _is_completely_monotone(atom: Atom) -> bool:
    """Return whether `atom` is a nonconstant mixture of exponential kernels in one input."""
    if isinstance(atom, Product):
        return all(map(_is_completely_monotone, atom.factors))
    return isinstance(atom, Matern) and atom.nu <= MAX_MONOTONE_NU


def is_exponential_mixture(kernel: Kernel) -> bool:
    """Return whether `kernel` is a nonconstant positive mixture of exponential kernels and the constant kernel."""
    atoms = [atom for atom, _ in kernel.terms if not atom.is_one]
    return bool(atoms) and _has_positive_amplitudes(kernel) and all(map(_is_completely_monotone, atoms))


def compute_damped_cosine_slack(kernel: Kernel, width: float) -> float | None:
    """Return a number that is nonnegative exactly if exp(-r |u|) cos(w u) satisfies (A4) on an interval of `width`.

    Return None if `kernel` has another form.
    """
    form = kernel.terms[0].atom.state_space() if len(kernel.terms) == 1 else None
    if form is None or form.order or not form.rate:
        return None
    match form.waves:
        case ((first_frequency, first_amplitude), (second_frequency, amplitude)) if first_amplitude == amplitude:
            frequency = (first_frequency - second_frequency) / 2 / form.rate
        case _:
            return None
    modulus = math.hypot(1, frequency)
    half_width = modulus * form.rate * width / 2
    # This is m / (m cosh(m h) + r sinh(m h)), in a form that cannot overflow.
    boundary_term = 2 * modulus * math.exp(-half_width) / (modulus + 1 + (modulus - 1) * math.exp(-2 * half_width))
    return 1 - frequency**2 * (7 - 2 * boundary_term)


def compute_bridge_sum_slack(kernel: Kernel, low: float, high: float) -> float | None:
    """Return a number that is nonnegative exactly if an exponential plus bridges satisfies (A4) on [low, high].

    Return None if `kernel` has another form, or if the criterion cannot be evaluated accurately.
    """
    bridges = [(atom.t, float(weight.real)) for atom, weight in kernel.terms if isinstance(atom, BrownianBridge)]
    other_terms = [term for term in kernel.terms if not isinstance(term.atom, BrownianBridge)]
    if not (bridges and len(other_terms) == 1 and kernel.is_real and _has_positive_amplitudes(kernel)):
        return None
    atom, amplitude = other_terms[0]
    rate = get_exponential_rate(atom)
    bridge_weight = sum(weight for _, weight in bridges)
    t = sum(bridge_t * weight for bridge_t, weight in bridges) / bridge_weight
    if rate is None or t < 0:
        return None
    theta = bridge_weight / (bridge_weight + 2 * rate * float(amplitude))

    # Each end has the stiffness r of the exponential and s of the bridge. They are scaled to r + s = 1.
    r = np.array([rate * low / (rate * low + 1), rate * (1 - t * high) / (rate * (1 - t * high) + t)])
    s = 1 - r
    stiffness = theta * r + (1 - theta) * s
    decay = math.sqrt(theta) * rate * (high - low)
    if decay < MIN_DECAY:
        return None
    cosecant = 2 * math.exp(-decay) / -math.expm1(-2 * decay)
    cotangent = 1 / math.tanh(decay)
    normal_derivative = math.sqrt(theta) * np.array([[cotangent, -cosecant], [-cosecant, cotangent]])
    boundary_operator = r[:, None] * normal_derivative + np.diag(stiffness)
    interior_slack = np.linalg.solve(boundary_operator, (1 - theta) * (stiffness - theta * abs(r - s)))
    boundary_slack = s - abs(r - s) * (normal_derivative @ interior_slack)
    return float(min(*interior_slack, *boundary_slack))
