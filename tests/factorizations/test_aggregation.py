"""The aggregation of dense points, against the spectrum of the preconditioned matrix."""

import numpy as np
import pytest
from support.point_layouts import draw_points

import rkspaces as rk
from rkspaces.factorizations.aggregation import AggregationPreconditioner, aggregate_system
from rkspaces.factorizations.preconditioners import Preconditioner
from rkspaces.factorizations.system import System


class DenseInverse(Preconditioner):
    def __init__(self, system):
        self.matrix = system.kernel(system.X) + np.diag(system.observed_noise)

    def apply_inverse(self, residual):
        return np.linalg.solve(self.matrix, residual)


@pytest.mark.parametrize("layout", ["uniform", "clustered", "track", "distant point", "offset", "duplicates", "line"])
@pytest.mark.parametrize("kernel", [rk.Matern(1.5, [5.0, 9.0]), rk.Exponential(200.0)], ids=repr)
def test_aggregation_gives_small_condition_number(layout, kernel):
    rng = np.random.default_rng(0)
    X = draw_points(layout, 500, 2, rng)
    noise = rng.uniform(0.02, 0.06, (len(X), 1))
    noise[5::10] = np.inf
    system = System(kernel, X, 1, noise)
    preconditioner = AggregationPreconditioner(system, aggregate_system(system), DenseInverse)
    inverse = preconditioner.solve_observed_system(np.eye(system.observed_count))
    root = np.linalg.cholesky(kernel(X[system.observed_indices]) + np.diag(system.observed_noise))
    eigenvalues = np.linalg.eigvalsh(root.T @ inverse @ root)
    assert 0.25 < eigenvalues[0] <= eigenvalues[-1] < 4


@pytest.mark.parametrize("kernel", [rk.Matern(1.5, 0.05), rk.Matern(1.5, 50.0) + rk.Polynomial(2)], ids=repr)
def test_aggregation_skips_resolved_points_and_nonstationary_kernels(kernel):
    X = np.random.default_rng(0).uniform(size=(500, 2))
    assert aggregate_system(System(kernel, X, 1, np.full((500, 1), 0.01))) is None
