"""The closed-form criterion for Brownian kernels, against a search for counterexamples."""

import numpy as np
from support.certificate_cases import UNIT_INTERVAL

import rkspaces as rk
from rkspaces.theory import markov
from rkspaces.theory.witnesses import find_lebesgue_witness


def test_brownian_criterion_matches_witness_search():
    rng = np.random.default_rng(7)
    outcomes = []
    while len(outcomes) < 40:
        M = np.array([[1, -0.7], [-0.7, -0.3]]) + 0.3 * rng.normal(size=(2, 2))
        if (form := markov.NormalizedBrownian(markov.Brownian(1.5, M), 1.0)).has_invertible_grams():
            kernel = rk.Custom(lambda X, Z, M=M: 1.5 * np.minimum(X, Z.T) + np.c_[X**0, X] @ M @ np.c_[Z**0, Z].T)
            assert form.is_contractive() == (find_lebesgue_witness(kernel, 2, UNIT_INTERVAL) is None)
            outcomes.append(form.is_contractive())
    assert 3 < sum(outcomes) < 37
