"""The counterexamples to the RKBS paper, and the cases that it leaves open. See docs/rkbs-paper.md."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import rkspaces as rk
from rkspaces.theory.operator_norms import compute_norm_lower_bound, compute_norm_upper_bound

UNIT_INTERVAL = rk.Box(0, 1)
SHEAR = np.array([[1.0, 2.0], [0.0, 1.0]])


def compute_cardinal_weights(kernel, nodes, points):
    return np.linalg.solve(kernel(nodes), kernel(nodes, points))


def compute_dense_lebesgue(kernel, nodes, points):
    return abs(compute_cardinal_weights(kernel, nodes, points)).sum(axis=0)


def compute_lebesgue(kernel, nodes, points, p=2):
    lower, upper = rk.RKBS(kernel, p).lebesgue_function(nodes, points)
    assert_allclose(lower, upper, rtol=1e-7)
    return lower


def approximate_six_decimals(value):
    return approx(value, abs=5.1e-7)


def generate_node_sets(count, min_size=1):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng, np.sort(rng.choice(np.arange(1, 1000), rng.integers(min_size, 8), replace=False)) / 1000


def test_bridge_lebesgue_constant_matches_closed_form():
    for rng, nodes in generate_node_sets(500):
        t = rng.uniform(-1, 1)
        x = rng.uniform(size=5)
        kernel = rk.BrownianBridge(t)
        last = nodes[-1]
        expected = np.where(x < nodes[0], x / nodes[0], np.where(x > last, (1 - t * x) / (1 - t * last), 1))
        assert_allclose(
            [compute_dense_lebesgue(kernel, nodes, x), compute_lebesgue(kernel, nodes, x)], [expected] * 2, atol=1e-9
        )
        bounds = rk.RKBS(kernel).lebesgue_constant(nodes, UNIT_INTERVAL)
        assert bounds.lower == bounds.upper == approx(max(1, (1 - t) / (1 - t * last)), rel=1e-11)


def test_proposition_5_1_fails_for_negative_t():
    space = rk.RKBS(rk.BrownianBridge(-1))
    nodes = [0.2, 0.5]
    y = [0.38, 0.95]
    assert compute_lebesgue(space.kernel, nodes, [0.9]) == approx(19 / 15)
    assert space.interpolate(nodes, y).norm() == approx(19 / 15)
    assert_allclose(space.function([0.9], [1.0])(nodes), y)
    assert space.interpolate(nodes, y, centers=[0.2, 0.5, 0.9]).norm() == approx(1, rel=1e-5)


@pytest.mark.parametrize("t", [-1, -0.3, -1e-4, 0, 0.2, 0.7, 1])
def test_bridge_is_admissible_only_for_nonnegative_t(t):
    assert rk.RKBS(rk.BrownianBridge(t)).admissibility(UNIT_INTERVAL).holds is (t >= 0)


@pytest.mark.parametrize(("t", "nodes"), [(0.5, [0, 0.5]), (1, [0.5, 1]), (1, [0])])
def test_lebesgue_constant_rejects_node_where_kernel_vanishes(t, nodes):
    with pytest.raises(rk.IllConditionedError, match="vanishes"):
        rk.RKBS(rk.BrownianBridge(t)).lebesgue_constant(nodes, UNIT_INTERVAL)
    assert rk.RKBS(rk.BrownianBridge(t)).admissibility(rk.Points(nodes)).parts["A1"].holds is False


def test_theorem_5_2_holds_within_support():
    for rng, nodes in generate_node_sets(500, min_size=2):
        x = rng.uniform(size=5)
        assert_allclose(
            [compute_dense_lebesgue(rk.Wendland(), nodes, x), compute_lebesgue(rk.Wendland(), nodes, x)], 1, atol=1e-11
        )
    assert rk.RKBS(rk.Wendland()).admissibility(UNIT_INTERVAL)
    assert rk.RKBS(rk.Wendland(3)).admissibility(rk.Box(-1, 1.5))


def test_theorem_5_2_fails_beyond_support():
    space = rk.RKBS(rk.Wendland())
    for h in (0.01, 0.1, 0.4):
        assert compute_lebesgue(space.kernel, [0, h, 1], [1 + h]) == approx(2 - h)
    assert_allclose(compute_cardinal_weights(space.kernel, [0, 0.1, 1], [1.1])[:, 0], [0.45, -0.5, 0.95])
    assert compute_lebesgue(space.kernel, [0, 0.6, 1.2], [0.3]) == approximate_six_decimals(1.158824)
    bounds = space.lebesgue_constant([0, 0.1, 1], rk.Reals(1))
    assert (bounds.lower, bounds.upper, bounds.at) == (approx(1.9), approx(1.9), approx([1.1]))
    assert not space.admissibility(rk.Box(0, 1.001))


def test_proposition_5_3_lebesgue_function_matches_closed_form():
    for rng, nodes in generate_node_sets(3000, min_size=2):
        (c1, c2) = rng.uniform(0.1, 3, 2)
        t = rng.uniform(-1, 1)
        (a, z) = nodes[[0, -1]]
        kernel = c1 * rk.BrownianBridge(t) + c2 * rk.Wendland()
        s = c1 + c2
        points = rng.uniform([0, a, z], [a, z, 1])
        delta = (c2 + s * a) * (s - t * c1 * z) + c2 * (1 - z) * (c2 + t * c1 * a)
        left = 1 - (a - points[0]) * c1 * (s + 2 * t * c2 - t * z * (s + c2)) / delta
        right = 1 + (points[2] - z) * c1 * (c2 - t * (2 * c2 + a * (s + c2))) / delta
        assert abs(compute_dense_lebesgue(kernel, nodes, points) - [left, 1, right]).max() < 1e-9
        assert right <= max(1, 1 + c1 * (1 - 2 * t) / (c1 + 2 * c2)) + 1e-12


@pytest.mark.parametrize(("t", "value"), [(0, 1.21875), (0.25, 1.094146), (0.5, 0.966346)])
def test_proposition_5_3_fails_below_one_half(t, value):
    kernel = rk.BrownianBridge(t) + rk.Wendland()
    assert compute_lebesgue(kernel, [0.1, 0.2], [0.9]) == approximate_six_decimals(value)
    assert rk.RKBS(kernel).lebesgue_constant([1e-7, 2e-7], UNIT_INTERVAL).lower == approx(1 + (1 - 2 * t) / 3, rel=1e-5)


@pytest.mark.parametrize(("c1", "c2"), [(1, 1), (0.3, 7), (50, 0.1)])
@pytest.mark.parametrize("t", [-1, 0, 0.49, 0.5, 0.8, 1])
def test_proposition_5_3_holds_exactly_from_one_half(t, c1, c2):
    kernel = (c1 * rk.BrownianBridge(t) + c2 * rk.Wendland()) * SHEAR
    assert rk.RKBS(kernel).admissibility(UNIT_INTERVAL).holds is (t >= 0.5)


def test_proposition_5_3_fails_for_different_matrices():
    kernel = rk.BrownianBridge(1) * [[2, 1], [1, 1]] + rk.Wendland() * np.diag([1, 4])
    assert compute_lebesgue(kernel, [0.4, 0.6], [0.9], p=1) == approximate_six_decimals(1.100515)
    assert not rk.RKBS(kernel, p=1).admissibility(UNIT_INTERVAL).parts["A4"]


def test_univariate_poisson_kernel_has_rank_two():
    verdict = rk.RKBS(rk.PoissonRadial(1)).admissibility(UNIT_INTERVAL).parts["A1"]
    assert not verdict and len(verdict.witness) == 3
    assert np.linalg.matrix_rank(rk.PoissonRadial(1)(verdict.witness), tol=1e-12) == 2


@pytest.mark.parametrize(("count", "value"), [(6, 2.22), (8, 4.55), (10, 11.7), (12, 34.5)])
def test_poisson_lebesgue_constant_grows_with_node_count(count, value):
    bounds = rk.RKBS(rk.PoissonRadial(2, 0.1)).lebesgue_constant(np.linspace(0, 1, count), UNIT_INTERVAL)
    assert bounds.lower <= value * 1.002 and value * 0.998 <= bounds.upper <= 1.05 * bounds.lower


def test_matern_lebesgue_constant_depends_on_spacing():
    space = rk.RKBS(rk.Matern(1.5, np.sqrt(3)))
    for count in (20, 40, 80, 160):
        bounds = space.lebesgue_constant(np.linspace(0, 1, count), UNIT_INTERVAL, tol=2e-4)
        assert [bounds.lower, bounds.upper] == approx([1.549] * 2, abs=5e-4)
    bounds = space.lebesgue_constant([0, 0.01, 1], UNIT_INTERVAL)
    assert [bounds.lower, bounds.upper] == approx([33.86] * 2, abs=5e-3)


def test_exponential_kernel_violates_a4_in_two_dimensions():
    h = 0.1
    taxicab = rk.Custom(lambda X, Z: np.exp(-abs(X[:, None] - Z).sum(axis=2)))
    nodes = [[0, 0], [h, 0], [0, h]]
    corner = [[h, h]]
    assert compute_lebesgue(rk.Exponential(), nodes, corner) == approximate_six_decimals(1.102711)
    assert (
        compute_lebesgue(taxicab, nodes, corner)
        == approximate_six_decimals(2.628406)
        == 2 * np.exp(-h) + np.exp(-2 * h)
    )
    assert not rk.RKBS(rk.Exponential()).admissibility(rk.Reals(2))
    grid = [[x, y] for x in (0, 0.1, 0.7) for y in (-1, 0, 0.2, 0.3)]
    assert rk.RKBS(taxicab).lebesgue_constant(grid, rk.Reals(2)).lower == approx(1)


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_theorem_6_2_bounds_norms_and_objectives(p):
    space = rk.RKBS(rk.Gaussian(0.3) * SHEAR, p)
    nodes = np.array([0, 0.3, 0.6])
    centers = np.unique(np.r_[nodes, np.linspace(-0.5, 1, 31)].round(12))
    beta = space.lebesgue_constant(nodes, rk.Points(centers))
    assert beta.lower == beta.upper == approximate_six_decimals(1.868786)
    assert compute_lebesgue(space.kernel, nodes, [-0.2]) == approx(beta.upper)

    def compute_min_norms(Y):
        return space.interpolate(nodes, Y).norm(), space.interpolate(nodes, Y, centers=centers).norm()

    def compute_objective(reg, **options):
        return space.fit(nodes, Y, reg=reg, tol=1e-8, **options).report.objective

    Y = np.random.default_rng(1).normal(size=(3, 2))
    on_nodes, on_centers = compute_min_norms(Y)
    extended = compute_objective(0.02, centers=centers)
    extended_at_beta = compute_objective(0.02 * beta.upper, centers=centers)
    chains = (
        [on_centers, on_nodes, beta.upper * on_centers],
        [extended, compute_objective(0.02), extended_at_beta, beta.upper * extended],
    )
    assert all((np.diff(chain) >= -1e-5 * chain[0]).all() for chain in chains)
    on_nodes, on_centers = compute_min_norms(space.function(beta.at, [[0.6, -0.8]])(nodes))
    assert on_nodes == approx(beta.upper * on_centers, rel=1e-5)


def test_lebesgue_constant_of_box_exceeds_grid_maximum():
    assert rk.RKBS(rk.Gaussian(0.3)).lebesgue_constant([0, 0.3, 0.6], rk.Box(-0.5, 1)).lower > 1.868786 + 1e-5


@pytest.mark.parametrize("kernel", [rk.BrownianBridge(0.5), rk.Wendland()], ids=repr)
def test_minimum_norm_interpolant_is_not_unique(kernel):
    space = rk.RKBS(kernel)
    nodes = [0.2, 0.5, 0.9]
    interior_section = space.function([0.4], [[3.0, 4.0]])
    on_nodes = space.interpolate(nodes, interior_section(nodes))
    assert on_nodes.norm() == approx(interior_section.norm())
    assert abs(on_nodes([0.4]) - interior_section([0.4])).max() > 0.1


def test_invertible_matrix_preserves_cardinal_weights():
    rng = np.random.default_rng(2)
    kernel = rk.Exponential()
    nodes = [0.0, 0.4, 1.5]
    A = rng.normal(size=(3, 6)).view(complex)
    Y = rng.normal(size=(3, 3))
    x = [-1, 0.2, 0.9]
    assert_allclose(
        compute_cardinal_weights(kernel * A, nodes, x),
        np.kron(compute_cardinal_weights(kernel, nodes, x), np.eye(3)),
        atol=1e-14,
    )
    assert_allclose(compute_lebesgue(rk.Custom(kernel * A), nodes, x, p=3), compute_dense_lebesgue(kernel, nodes, x))
    coupled, uncoupled = (rk.RKBS(K).interpolate(nodes, Y) for K in (kernel * A, kernel))
    assert_allclose(coupled(x), uncoupled(x), atol=1e-12)
    assert coupled.norm() != approx(uncoupled.norm())


def test_dual_space_uses_transposed_kernel():
    space = rk.RKBS(rk.Exponential() * SHEAR)
    (a, c) = np.eye(2)
    f = space.function([0.0], [a])
    scalar = np.exp(-0.5)
    assert a @ space.kernel([0.0], [0.5]) @ c == approx(2 * scalar)
    assert f([0.5])[0] @ c == space.pair(f, space.dual.function([0.5], [c])) == 0
    assert space.pair(space.function([0.0], [c]), space.dual.function([0.5], [a])) == approx(2 * scalar)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, rk.Custom], ids=["closed form", "dense"])
def test_lebesgue_function_takes_evaluation_point_first(wrap):
    kernel = rk.Exponential() * rk.Fourier([2.0], [1.0])
    nodes = [0, 0.5]
    assert compute_lebesgue(wrap(kernel), nodes, [0, 0.25]) == approximate_six_decimals([1, 0.969544])
    assert abs(np.linalg.solve(kernel(nodes), kernel([0], nodes).T)).sum() == approximate_six_decimals(3.514185)


def test_sign_vectors_attain_norm_only_for_real_blocks():
    blocks = np.array([[[[1.0, 1.0], [0, 0]], [[1.0, -1.0], [0, 0]]]])
    assert compute_norm_lower_bound(blocks, np.inf) == compute_norm_upper_bound(blocks, np.inf) == 2
    assert [compute_norm_lower_bound(blocks + 0j, np.inf), compute_norm_upper_bound(blocks + 0j, np.inf)] == [
        approximate_six_decimals(2.828427)
    ] * 2


def test_euclidean_norm_bounds_are_tight():
    blocks = np.random.default_rng(3).normal(size=(40, 4, 2, 2))
    angles = np.linspace(0, np.pi, 20_000)
    expected = np.linalg.norm(blocks @ [np.cos(angles), np.sin(angles)], axis=2).sum(axis=1).max(axis=1)
    lower = compute_norm_lower_bound(blocks, 2) / expected
    upper = compute_norm_upper_bound(blocks, 2) / expected
    assert 0.90 < lower.min() <= lower.max() < 1 + 1e-7 and 1 - 1e-12 < upper.min() <= upper.max() < 1.22
    assert np.mean(upper - lower < 1e-4) >= 0.5


@pytest.mark.parametrize(("p", "value"), [(1, 1), (2, 1.011443), (np.inf, 1.15)])
def test_diagonal_kernel_is_admissible_only_for_p_1(p, value):
    brownian_motion = rk.BrownianBridge(0)
    kernel = brownian_motion * np.diag([1, 0]) + brownian_motion * brownian_motion * np.diag([0, 1])
    lower, upper = rk.RKBS(kernel, p).lebesgue_function([0.2, 0.8], [0.5])
    assert lower == approximate_six_decimals(value) and lower <= upper < lower + 1e-4
    diagonal = rk.Wendland() * np.diag([1, 0]) + brownian_motion * np.diag([0, 2])
    assert rk.RKBS(diagonal, p).admissibility(UNIT_INTERVAL).holds is (p == 1)
