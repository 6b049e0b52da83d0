import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.center_cases import DEFINITE_KERNELS, KERNELS, generate_data

from rkspaces.data.training import build_problem
from rkspaces.solvers.centers.decomposition import decompose_problem
from rkspaces.solvers.centers.optimization import CenterObjective


@pytest.mark.parametrize(
    ("name", "shift"), [(name, 0.0) for name in KERNELS] + [(name, 0.1) for name in DEFINITE_KERNELS]
)
def test_center_objective_gradient_matches_finite_differences(name, shift):
    X, Y, options = generate_data(is_weighted=True)
    rng = np.random.default_rng(1)
    decomposition = decompose_problem(KERNELS[name], build_problem(X, Y, **options), is_penalized=bool(shift))
    Z = rng.uniform(size=(5, 2))
    direction = rng.normal(size=(5, 2))
    objective = CenterObjective(decomposition, Z, shift, np.ones(2), (np.full(2, -9), np.full(2, 9)))
    up, down = (objective(Z + h * direction, 1e-4)[0] for h in (1e-6, -1e-6))
    assert_allclose(np.vdot(objective(Z, 1e-4)[2], direction), (up - down) / 2e-6, rtol=1e-5)
