import numpy as np
from numpy.testing import assert_allclose

from rkspaces.linalg.conjugate_gradients import ConjugateGradients


def solve_diagonal_system(diagonal, *, abandons_early):
    ones = np.ones((len(diagonal), 1))
    iteration = ConjugateGradients(ones.copy(), ones, 1e-10, 240, abandons_early=abandons_early)
    while iteration.is_running:
        iteration.update_direction(np.copy)
        iteration.update_solution(diagonal[:, None] * iteration.direction)
    return iteration


def test_conjugate_gradients_abandons_only_a_solve_that_converges_slowly():
    easy = np.linspace(1, 50, 2000)
    assert_allclose(solve_diagonal_system(easy, abandons_early=True).solution[:, 0], 1 / easy, rtol=1e-8)
    hard = np.geomspace(1, 1e6, 2000)
    assert not solve_diagonal_system(hard, abandons_early=False).has_converged
    assert solve_diagonal_system(hard, abandons_early=True).iteration_count == 30
