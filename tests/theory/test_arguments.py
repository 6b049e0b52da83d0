"""Invalid arguments of the certificates and of the dual space."""

import numpy as np
import pytest
from support.certificate_cases import SHEAR, UNIT_INTERVAL

import rkspaces as rk

SPACE = rk.RKBS(rk.Gaussian())
F = SPACE.function([0.0], [1.0])
G = SPACE.dual.function([0.0], [1.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SPACE.admissibility((0, 1)), TypeError, "rk.Box"),
        (lambda: SPACE.lebesgue_constant([0, 1], rk.Reals(2)), ValueError, "dimension 2"),
        (lambda: SPACE.lebesgue_constant([0, np.nan], UNIT_INTERVAL), ValueError, "row 1"),
        (lambda: SPACE.lebesgue_constant([0, 1], UNIT_INTERVAL, tol=0), ValueError, "tol"),
        (lambda: SPACE.lebesgue_constant(np.linspace(0, 1, 50), UNIT_INTERVAL), rk.IllConditionedError, "singular"),
        (lambda: SPACE.lebesgue_function([0, 1], [[0, 1]]), ValueError, "Z has shape"),
        (lambda: rk.RKBS(rk.BrownianBridge()).admissibility(rk.Reals(1)), ValueError, r"domain .* \[0, 1\]"),
        (lambda: rk.RKBS(rk.Step() * SHEAR).kappa(UNIT_INTERVAL, outputs=3), ValueError, "3 outputs"),
        (lambda: SPACE.pair(G, F), TypeError, "and then one of its `dual`"),
        (lambda: rk.RKBS(rk.Gaussian(), 3).pair(F, G), ValueError, "p=3"),
        (lambda: SPACE.pair(F, SPACE.dual.function([0.0], [[1.0, 2.0]])), ValueError, "must agree"),
        (lambda: SPACE.pair(SPACE.fit([0, 1], [1, 2], reg=1, intercept=True), G), ValueError, "intercept"),
        (lambda: SPACE.dual.interpolate([0, 1], [[1, np.nan], [2, 3]]), ValueError, "whole rows"),
        (lambda: rk.RKBS(rk.Gaussian() * SHEAR).dual.function([0], [[1, 1]]).jacobian([0]), ValueError, "symmetric"),
        (lambda: F + G, ValueError, "different spaces"),
    ],
)
def test_certificates_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
