"""The block Vecchia density of a factor model, against dense conditional densities and finite differences."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import rkspaces as rk
from rkspaces.factorizations.factor_model import FactorModel
from rkspaces.factorizations.system import System
from rkspaces.solvers.likelihood.factor_density import compute_factor_density, plan_blocks


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_compute_factor_density_sums_conditional_densities_of_blocks(missing_fraction):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(40, 2))
    observed_mask = rng.uniform(size=(40, 3)) >= missing_fraction
    observed_mask[:, 0] = True
    targets = rng.normal(size=(40, 3)) * observed_mask
    noise = np.where(observed_mask, [0.1, 0.2, 0.3], np.inf)
    blocks = plan_blocks(rk.Matern(1.5), X, 6)

    def build_model(x):
        return FactorModel(rk.Matern(1.5, x[0]), x[1:7].reshape(3, 2), x[7:])

    def compute_dense_value(x):
        model = build_model(x)
        covariance = np.kron(model.kernel(X), model.build_output_matrix()) + np.diag(noise.ravel())

        def compute_log_density(rows):
            entries = np.flatnonzero(observed_mask & np.isin(np.arange(40), rows)[:, None])
            if not len(entries):
                return 0.0
            return multivariate_normal.logpdf(targets.ravel()[entries], cov=covariance[np.ix_(entries, entries)])

        return -2 * sum(compute_log_density(np.r_[own, given]) - compute_log_density(given) for own, given in blocks)

    x = np.r_[0.4, rng.normal(size=6), rng.uniform(0.1, 1, 3)]
    model = build_model(x)
    value, _, gradient = compute_factor_density(System(model.kernel, X, 3, noise), model, targets, False, blocks)
    assert value == pytest.approx(compute_dense_value(x), rel=1e-10)
    differences = [(compute_dense_value(x + step) - compute_dense_value(x - step)) / 2e-6 for step in 1e-6 * np.eye(10)]
    actual = np.r_[gradient.terms[0].atom["length_scale"], gradient.loadings.ravel(), gradient.amplitudes]
    assert actual == pytest.approx(differences, rel=1e-5, abs=1e-5)
