"""The size up to which an estimator solves a ridge problem exactly."""

import numpy as np
import pytest

import rkspaces as rk
from rkspaces.factorizations.planner import SizePlan, plan_problem_size
from rkspaces.factorizations.system import System

COUPLED = rk.Matern(1.5) * np.array([[2.0, 1.0], [1.0, 2.0]])
SEPARATE = rk.Matern(1.5) * np.diag([1.0, 0]) + rk.Gaussian() * np.diag([0, 1.0])


@pytest.mark.parametrize(
    ("kernel", "shape", "noise_column_count", "memory", "expected"),
    [
        (rk.Matern(1.5), (12_000, 2), 2, 4e9, SizePlan(True, False, 3000, 1)),
        (rk.Matern(1.5), (12_001, 2), 2, 4e9, SizePlan(False, False, 3000, 1)),
        (rk.Matern(1.5), (5000, 2), 1, 1e8, SizePlan(False, False, 3000, 1)),
        (rk.Matern(1.5), (20_000, 1), 1, 4e9, SizePlan(True, True, 3000, 1)),
        (rk.Polynomial(2), (20_000, 2), 1, 4e9, SizePlan(True, True, 3000, 1)),
        (SEPARATE, (7000, 2), 2, 4e9, SizePlan(True, False, 3000, 1)),
        (COUPLED, (7000, 2), 1, 4e9, SizePlan(True, False, 3000, 1)),
        (COUPLED, (7000, 2), 2, 4e9, SizePlan(False, False, 1500, 2)),
    ],
)
def test_plan_problem_size_depends_on_order_structure_and_memory(kernel, shape, noise_column_count, memory, expected):
    rng = np.random.default_rng(0)
    system = System(kernel, rng.random(shape), 2, rng.uniform(1, 2, (shape[0], noise_column_count)))
    with rk.limits(memory=memory):
        assert plan_problem_size(system) == expected


def test_plan_problem_size_decouples_outputs_with_one_noise_level_each():
    system = System(COUPLED, np.random.default_rng(0).random((7000, 2)), 2, np.tile([1.0, 2.0], (7000, 1)))
    with rk.limits(memory=4e9):
        assert plan_problem_size(system) == SizePlan(True, False, 3000, 1)
