"""Gradients at fewer points than inputs, against dense solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.ridge_cases import DenseReference

import rkspaces as rk
from rkspaces.factorizations.gradient_subspace import GradientSubspacePreconditioner, find_radial_base
from rkspaces.factorizations.system import System


@pytest.mark.parametrize("base", [rk.Gaussian(2.0), rk.Matern(1.5, np.linspace(1, 3, 9)), rk.Matern(3.2)], ids=repr)
def test_preconditioner_is_exact_for_isotropic_noise(base):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(4, 9)) + 1e4
    X[3] = X[1]
    noise = rng.uniform(0.01, 0.1, (4, 1)) * np.r_[3, np.ones(9) / base.length_scale**2]
    system = System(rk.WithGradient(2.5 * base), X, 10, noise)
    matrix = system.kernel(X) + np.diag(noise.ravel())
    preconditioner = GradientSubspacePreconditioner(system, find_radial_base(system))
    assert_allclose(preconditioner.apply_inverse(matrix), np.eye(40), atol=1e-10)


@pytest.mark.parametrize("length_scale", [5.0, np.linspace(4, 8, 150)], ids=["isotropic", "anisotropic"])
def test_fit_to_gradients_in_many_inputs_matches_dense_solve(length_scale):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(9, 150))
    Z = rng.uniform(size=(2, 150))
    Y = np.sin(X).sum(axis=1)
    kernel = rk.Matern(2.5, length_scale)
    f = rk.RKHS(kernel).fit(X[:8], Y[:8], gradients=np.cos(X[:8]), noise=0.01, intercept=True)
    assert f.report.solver == "gradient subspace + conjugate gradients"
    targets = np.column_stack([Y, np.cos(X)])
    for fit in f, f.update(X[8:], Y[8:], gradients=np.cos(X[8:])):
        rows = slice(len(fit.centers))
        reference = DenseReference(rk.WithGradient(kernel), X[rows], targets[rows], 1e-4, intercept=np.arange(151) == 0)
        assert_allclose(np.column_stack([fit(Z), fit.jacobian(Z)]), reference(Z), atol=1e-8)
        assert_allclose(fit.std(Z) ** 2, reference.compute_covariance(Z).diagonal()[::151], atol=1e-10)
