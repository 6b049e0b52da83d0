"""The Kalman factorization of a system in one input, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.series_cases import DEFINITE_KERNELS, LAYOUTS, A, make_normal_array, make_points

import rkspaces as rk
from rkspaces.factorizations.series import SeriesFactorization
from rkspaces.factorizations.system import System
from rkspaces.kernels.base import Sum
from rkspaces.records import IllConditionedError

parametrize_kernel = pytest.mark.parametrize("name", DEFINITE_KERNELS)
parametrize_layout = pytest.mark.parametrize("layout", LAYOUTS)


def factorize_series(system, is_differentiable=False):
    """Use the shortest segments, so that each pass crosses several boundaries."""
    return SeriesFactorization(system, is_differentiable=is_differentiable, segment_entry_count=1)


def make_incomplete_system(kernel, X, output_count=2):
    rng = np.random.default_rng(2)
    noise = rng.uniform(0.01, 0.3, (len(X), output_count))
    return System(kernel, X, output_count, np.where(rng.random(noise.shape) < 0.2, np.inf, noise))


def invert_dense_system(system):
    """Return the inverse with zeros at the missing values, and the log-determinant."""
    observed_mask = system.observed_mask.ravel()
    observed_block = np.ix_(observed_mask, observed_mask)
    matrix = (system.compute_gram(system.X) + np.diag(system.entry_noise.ravel()))[observed_block]
    inverse = np.zeros((system.entry_count, system.entry_count), matrix.dtype)
    inverse[observed_block] = np.linalg.inv(matrix)
    return inverse, np.linalg.slogdet(matrix).logabsdet


@parametrize_layout
@parametrize_kernel
def test_series_factorization_matches_dense_inverse(name, layout):
    system = make_incomplete_system(DEFINITE_KERNELS[name], make_points(layout, 30))
    factorization = factorize_series(system)
    inverse, log_determinant = invert_dense_system(system)
    assert_allclose(factorization.compute_log_determinant(), log_determinant, atol=1e-10)
    for rhs in make_normal_array((30, 2, 1)), np.asfortranarray(make_normal_array((30, 2, 3), is_complex=True)):
        solution = factorization.solve_system(rhs).values
        assert_allclose(solution.reshape(60, -1), inverse @ rhs.reshape(60, -1), atol=1e-9)
    Z = np.vstack([make_points("scattered", 7, seed=3), system.X[:3]])
    cross = system.compute_gram(system.X, Z)
    expected = system.compute_gram(Z) - cross.conj().T @ inverse @ cross
    assert_allclose(factorization.compute_schur_diagonal(Z).ravel(), expected.diagonal().real, atol=1e-10)
    assert_allclose(factorization.compute_schur_complement(Z), expected, atol=1e-10)
    sorted_rows = np.argsort(factorization._row_ranks)
    contiguous_groups = sorted_rows[3:27].reshape(8, 3)[::-2, [1, 2, 0]]
    interleaved_groups = sorted_rows.reshape(5, 6).T
    for rows in np.arange(30)[:, None], contiguous_groups, interleaved_groups:
        indices = np.add.outer(2 * rows, [0, 1]).reshape(len(rows), -1)
        expected = inverse[indices[:, :, None], indices[:, None]]
        assert_allclose(factorization.compute_inverse_blocks(rows), expected, atol=1e-9)


@pytest.mark.parametrize("min_output_count", [1, 2])
@parametrize_layout
@parametrize_kernel
def test_series_gradient_matches_dense_gradient(name, layout, min_output_count):
    kernel = DEFINITE_KERNELS[name]
    X = make_points(layout, 24)
    output_count = max(min_output_count, kernel.get_block_size(1))
    system = make_incomplete_system(kernel, X, output_count)
    rhs = make_normal_array((24, output_count, 2), is_complex=not kernel.is_real)
    inverse = invert_dense_system(system)[0]
    solution = inverse @ rhs.reshape(-1, 2)
    weights = (1.5 * inverse - solution @ solution.conj().T).T
    gradient = factorize_series(system, is_differentiable=True).compute_gradient(rhs, 1.5)
    assert_allclose(gradient.noise.ravel(), weights.diagonal().real, atol=1e-8)
    weights = weights.reshape(24, output_count, 24, output_count)
    for term, actual in zip(kernel.summands, gradient.terms, strict=True):
        matrix_gradient = np.einsum("isjt,ij->st", weights, term.atom.tile(X, X))
        expected_matrix = matrix_gradient if term.matrix.ndim else matrix_gradient.trace()
        assert_allclose(actual.matrix, expected_matrix, rtol=1e-8, atol=1e-8)
        tile_weights = np.einsum("isjt,st->ij", weights, term.expand_matrix(output_count, 1))
        expected = term.atom.pullback(X, X, (tile_weights.real if term.atom.real else tile_weights)[None])
        assert actual.atom.keys() == expected.keys()
        for parameter, value in expected.items():
            assert_allclose(actual.atom[parameter], value, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["exponential", "matern52", "cosine", "phases"])
def test_series_factorization_is_accurate_for_distant_clusters(name):
    kernel = DEFINITE_KERNELS[name]
    output_count = kernel.get_block_size(1)
    X = make_points("scattered", 300) + 1.7e9 + np.random.default_rng(0).choice([0, 1e7, 1e13], (300, 1))
    coef = make_normal_array((300, output_count, 1))
    assert_allclose(kernel.apply_gram(X, X, coef).ravel(), kernel(X) @ coef.ravel(), atol=1e-10)
    system = make_incomplete_system(kernel, X[:40], output_count)
    rhs = coef[:40]
    factorization = factorize_series(system, is_differentiable=True)
    assert_allclose(
        factorization.solve_system(rhs).values.ravel(), invert_dense_system(system)[0] @ rhs.ravel(), atol=1e-9
    )
    parameters = kernel.summands[0].atom.parameters
    parameter = next(parameter for parameter in parameters if "length_scale" in parameter)

    def compute_objective(length_scale):
        terms = [term._replace(atom=term.atom.with_parameters(**{parameter: length_scale})) for term in kernel.summands]
        inverse, log_determinant = invert_dense_system(make_incomplete_system(Sum(tuple(terms)), X[:40], output_count))
        return log_determinant + rhs.ravel() @ inverse @ rhs.ravel()

    actual = sum(term.atom[parameter] for term in factorization.compute_gradient(rhs, 1).terms)
    length_scale = parameters[parameter]
    expected = (compute_objective(length_scale + 1e-6) - compute_objective(length_scale - 1e-6)) / 2e-6
    assert_allclose(actual, expected, rtol=1e-5)


@parametrize_kernel
def test_reverse_filter_matches_forward_filter(name):
    factorization = factorize_series(make_incomplete_system(DEFINITE_KERNELS[name], make_points("repeated", 30)))
    z = make_points("grid", 9)[:, 0]
    expected = factorization._smooth_covariance(z)[0]
    assert_allclose(factorization._smooth_covariance(z, reverse=True)[0], expected, atol=1e-10)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_small_variances_are_accurate_at_cluster_boundaries(nu):
    X = make_points("grid", 200) + 3 * (np.arange(200) >= 100)[:, None]
    kernel = rk.Matern(nu, 0.5)
    Z = X[[0, 1, 50, 99, 100, 101, 199]] - 1e-9
    whitened = np.linalg.solve(np.linalg.cholesky(kernel(X) + 1e-9 * np.eye(200)), kernel(X, Z))
    expected = kernel(Z) - whitened.T @ whitened
    factorization = factorize_series(System(kernel, X, 1, np.full((200, 1), 1e-9)))
    assert_allclose(factorization.compute_schur_diagonal(Z)[:, 0], expected.diagonal(), rtol=1e-4)
    assert_allclose(factorization.compute_schur_complement(Z), expected, atol=1e-13)


def test_series_factorization_interpolates_without_noise():
    X = make_points("scattered", 40)
    kernel = rk.Matern(1.5, 0.05) * A
    Y = make_normal_array((40, 2, 1))
    coef = factorize_series(System(kernel, X, 2, np.zeros((40, 1)))).solve_system(Y).values
    assert_allclose(kernel(X) @ coef.ravel(), Y.ravel(), atol=1e-7)


def test_series_factorization_refuses_duplicate_point_without_noise():
    with pytest.raises(IllConditionedError, match=r"x = 0\.5 "):
        factorize_series(System(rk.Exponential(), np.array([[0.5], [0.1], [0.5]]), 1, np.zeros((3, 1))))
