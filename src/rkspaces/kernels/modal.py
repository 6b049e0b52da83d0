"""The values and derivatives of the basis functions of an atom whose spectrum is a finite sum of modes."""

import numpy as np

from ..records import Array
from .base import Lifting
from .polynomials import evaluate_monomials
from .spectrum import Mode, apply_lifting
from .structure import MAX_FEATURE_COUNT, FeatureMap
from .waves import compute_phases


def evaluate_mode(mode: Mode, X: Array, axis: int | None = None) -> Array:
    """Return the (n, rank) values of each monomial of `mode` times its wave, or their derivatives in input `axis`."""
    d = X.shape[1]
    exponents = np.array([monomial.exponent for monomial, _ in mode.expand_monomials()])
    center, scale = mode.frame or ((0.0,) * d, (1.0,) * d)
    normalized = (X - center) / scale
    values = evaluate_monomials(normalized, exponents)
    if axis is not None:
        lowered_exponents = np.maximum(exponents - (np.arange(d) == axis), 0)
        wave_term = 1j * mode.frequency[axis] * values if mode.frequency[axis] else 0
        monomial_term = exponents[:, axis] / scale[axis] * evaluate_monomials(normalized, lowered_exponents)
        values = wave_term + monomial_term
    if any(mode.frequency):
        return values * compute_phases(X, np.array(mode.frequency))[:, None]
    return values


def compute_lifted_features(lifting: Lifting, X: Array) -> FeatureMap | None:
    """Return the features of a derivative kernel, or None unless its base is a sum of modes of small rank."""
    n, d = X.shape
    spectrum = lifting.base.spectrum(d) or ()
    modes = [(piece, weight) for piece, weight in spectrum if isinstance(piece, Mode)]
    if not modes or len(modes) < len(spectrum):
        return None
    if d**2 * sum(mode.rank for mode, _ in modes) > MAX_FEATURE_COUNT:
        return None
    values = np.hstack([evaluate_mode(mode, X) for mode, _ in modes])
    gradients = np.array([np.hstack([evaluate_mode(mode, X, axis) for mode, _ in modes]) for axis in range(d)])
    fields = apply_lifting(lifting.kind, values, gradients)
    monomial_weights = [weight * coefficient for mode, weight in modes for _, coefficient in mode.expand_monomials()]
    weights = np.repeat(monomial_weights, fields.shape[3])
    features = fields.swapaxes(0, 1).reshape(n * len(fields), len(weights))
    if lifting.base.real and features.dtype.kind == "c":
        features = np.hstack([features.real, features.imag])
        weights = np.tile(weights, 2)
    return FeatureMap(features, np.diag(weights))
