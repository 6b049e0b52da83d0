"""Kernels on selected, linearly mapped, warped and spherical inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sklearn_kernels
from sklearn.metrics.pairwise import haversine_distances

import rkspaces as rk
from rkspaces.kernels.multipole import accelerate_kernel, bound_product_errors
from rkspaces.multipole.planner import ProductSettings
from rkspaces.testing import check_kernel

M = np.array([[1.0, 0.3], [-0.5, 2.0]])
A = np.array([[2.0, 0.5], [0.5, 1.0]])
X = np.random.default_rng(0).uniform(-1, 2, (12, 2))
LONGITUDE_LATITUDE = X * [170, 40]

MAPS = {
    "select_inputs": lambda base: base.select_inputs([1, 0]),
    "Anisotropic": lambda base: rk.Anisotropic(base, M),
    "Warped": lambda base: rk.Warped(base, [0.3, 2.0]),
    "nested": lambda base: rk.Warped(rk.Anisotropic(rk.Warped(base, 2.0), M), 0.7),
}
BASES = {
    "smooth": rk.Gaussian([1.0, 2.0]),
    "rough": rk.Exponential(),
    "polynomial": rk.Trend(2, 0.3, 2.0),
    "product": rk.Periodic(2.0) * rk.Matern(1.5),
    "matrix-valued": rk.CurlFree(rk.Matern(1.5)),
    "sum": rk.Matern(1.5) * A + rk.Constant(),
    "complex": rk.Fourier([[1.0, 2.0]], [1.0]),
    "custom": rk.Custom(lambda X, Z: np.kron(np.exp(-cdist(X, Z)), A)),
}
SCALAR_KERNELS = {name: apply_map(rk.Matern(2.5)) for name, apply_map in MAPS.items()} | {
    "Spherical": rk.Spherical(rk.Matern(2.5, 0.02)),
    "additive": rk.Matern(2.5).select_inputs(0) + rk.Gaussian().select_inputs(1) * rk.Matern(2.5),
}


@pytest.mark.parametrize("base", BASES.values(), ids=BASES)
@pytest.mark.parametrize("apply_map", MAPS.values(), ids=MAPS)
def test_mapped_kernel_satisfies_contract(apply_map, base):
    check_kernel(apply_map(base), X)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.Spherical(rk.Gaussian([0.5, 1.0, 2.0])),
        rk.Spherical(rk.Anisotropic(rk.Matern(1.5), np.eye(3) + 0.2)) * A,
        rk.Anisotropic(rk.Spherical(rk.Gaussian()), [[1.0, 0.3], [0.1, 0.5]]),
        rk.WithGradient(rk.Warped(rk.Gaussian(), 30.0).select_inputs(1)),
        rk.DivergenceFree(rk.Anisotropic(rk.Gaussian(200.0), M)),
    ],
    ids=repr,
)
def test_nested_kernel_satisfies_contract(kernel):
    check_kernel(kernel, LONGITUDE_LATITUDE)


def test_gram_matrix_matches_scikit_learn_on_mapped_points():
    reference = sklearn_kernels.Matern(0.7, nu=1.5)
    base = rk.Matern(1.5, 0.7)
    assert_allclose(base.select_inputs([1])(X), reference(X[:, 1:]), atol=1e-14)
    assert_allclose(rk.Anisotropic(base, M)(X, X[:3]), reference(X @ M.T, X[:3] @ M.T), atol=1e-14)
    assert_allclose(rk.Warped(base, [0.1, 3])(X), reference(np.arcsinh(X / [0.1, 3])), atol=1e-14)


def test_spherical_matches_haversine_chord():
    chords = 2 * np.sin(haversine_distances(np.radians(LONGITUDE_LATITUDE[:, ::-1])) / 2)
    assert_allclose(rk.Spherical(rk.Exponential(0.5))(LONGITUDE_LATITUDE), np.exp(-chords / 0.5), atol=1e-14)


def test_spherical_is_continuous_at_date_line_and_poles():
    kernel = rk.Spherical(rk.Exponential(1e-3))
    points = [[180, 10], [0, 90], [-33, -90], [370, 5], [180 - 1e-9, 0], [20, 90 - 1e-9]]
    equal_points = [[-180, 10], [123, 90], [77, -90], [10, 5], [-180 + 1e-9, 0], [-160, 90 - 1e-9]]
    values = kernel(points, equal_points).diagonal()
    assert_array_equal(values[:4], 1)
    assert_allclose(values[4:], np.exp(-np.radians(2e-9) / 1e-3), rtol=1e-11)


def test_anisotropic_loses_no_digits_far_from_origin():
    points = np.round(X * 1024) / 1024
    kernel = rk.Anisotropic(rk.Exponential(), M)
    assert_allclose(kernel(points + 2.0**31), kernel(points), atol=1e-14)
    assert_array_equal(kernel(X, X[::-1])[:, ::-1].diagonal(), 1)
    assert_allclose(kernel(np.vstack([[-1e15, 1e15], X]), X)[1:], kernel(X), atol=1e-14)


def test_declared_properties_follow_map():
    base = rk.Matern(1.5)
    assert rk.Anisotropic(base, M).stationary
    assert not rk.Warped(base).stationary
    assert not rk.Spherical(base).stationary
    assert rk.Warped(base).strictly_definite(2)
    assert not rk.Spherical(base).strictly_definite(2)
    assert not base.select_inputs([0]).strictly_definite(2)
    assert rk.Step().select_inputs([0]).definite(2) is False
    for kernel in SCALAR_KERNELS.values():
        atom = kernel.terms[0].atom
        assert (atom.envelope(2), atom.state_space(), atom.get_lifting()) == (None, None, None)


def test_parameters_of_nested_maps_have_distinct_names():
    kernel = rk.Warped(rk.Anisotropic(rk.Warped(rk.Gaussian(), 2.0), M), 0.7)
    assert list(kernel.parameters) == ["length_scale", "base__scale", "input_matrix", "scale"]
    changed = kernel.with_parameters(base__scale=3.0, input_matrix=2 * M)
    assert changed == rk.Warped(rk.Anisotropic(rk.Warped(rk.Gaussian(), 3.0), 2 * M), 0.7)


def test_map_distributes_over_terms():
    kernel = rk.Anisotropic(2 * rk.Gaussian() + rk.Exponential() * A, M)
    assert kernel == 2 * rk.Anisotropic(rk.Gaussian(), M) + rk.Anisotropic(rk.Exponential(), M) * A
    assert_array_equal(kernel.parameters["term1__input_matrix"], M)
    assert repr((2 * rk.Gaussian()).select_inputs("a")) == "(2 * Gaussian(length_scale=1)).select_inputs(['a'])"


def test_length_scales_give_metric():
    (scale,) = rk.Anisotropic(rk.Exponential(0.5), M).select_inputs([1, 0]).get_length_scales().values()
    assert_allclose(scale.transform_points(X) / scale.value, X[:, ::-1] @ M.T / 0.5)


@pytest.mark.parametrize("kernel", SCALAR_KERNELS.values(), ids=SCALAR_KERNELS)
def test_fit_matches_dense_solve_after_saving(kernel, tmp_path):
    Y = np.sin(X)
    queries = X[:5] + 0.1
    expected = kernel(queries, X) @ np.linalg.solve(kernel(X) + 0.01 * np.eye(12), Y)
    f = rk.RKHS(kernel).fit(X, Y, noise=0.1)
    f.save(tmp_path / "model.rks")
    for model in f, rk.load(tmp_path / "model.rks"), pickle.loads(pickle.dumps(f)):
        assert model.kernel == kernel
        assert_allclose(model(queries), expected, atol=1e-10)


@pytest.mark.parametrize("kernel", SCALAR_KERNELS.values(), ids=SCALAR_KERNELS)
def test_jacobian_matches_differences_and_given_gradients(kernel):
    gradients = np.column_stack([np.cos(X[:, 0]), np.ones(12)])
    f = rk.RKHS(kernel).interpolate(X, np.sin(X[:, 0]) + X[:, 1], gradients=gradients)
    assert_allclose(f.jacobian(X), gradients, atol=1e-6)
    queries = np.random.default_rng(1).uniform(-1, 2, (20, 2))
    for model in f, rk.RKHS(kernel).function(X, X[:, 0]):
        differences = [(model(queries + step) - model(queries - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
        assert_allclose(model.jacobian(queries), np.transpose(differences), atol=1e-5)


def test_sparse_fit_equals_fit_on_mapped_points():
    points = np.random.default_rng(1).uniform(-1, 2, (80, 2))
    Y = np.sin(2 * points)
    f = rk.RKBS(rk.Anisotropic(rk.Matern(1.5), M)).fit(points, Y, 0.01)
    expected = rk.RKBS(rk.Matern(1.5)).fit(points @ M.T, Y, 0.01)
    assert f.report.converged
    assert f.report.objective == pytest.approx(expected.report.objective, rel=1e-5)


@pytest.mark.parametrize("kernel", SCALAR_KERNELS.values(), ids=SCALAR_KERNELS)
def test_compress_improves_by_moving_centers(kernel):
    points = np.random.default_rng(1).uniform(-1, 2, (60, 2))
    y = kernel(points, X[:2]) @ [1.0, -2.0]
    errors = [np.std(rk.compress(kernel, points, y, 3, move=move, max_iter=30)(points) - y) for move in (False, True)]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("name", ["Anisotropic", "Warped", "select_inputs"])
def test_multipole_product_is_within_its_error_bound(name):
    rng = np.random.default_rng(0)
    points = rng.uniform(3, 4, (6000, 2))
    coef = rng.normal(size=(6000, 1))
    kernel = MAPS[name](rk.Matern(1.5, 0.5))
    accelerated = accelerate_kernel(kernel, ProductSettings(1e-6, product_count=100))
    bounds = bound_product_errors(accelerated, points, points, coef, 2)[:200]
    errors = abs(accelerated.apply_gram(points, points, coef)[:200] - kernel.apply_gram(points[:200], points, coef))
    assert (errors[:, 0] <= bounds + 1e-11).all()  # the bound excludes the rounding error of direct sums
    assert 0 < bounds.max() < np.inf


def test_select_inputs_by_name_follows_column_order(tmp_path):
    frame = pd.DataFrame(np.column_stack([X, X[:, 0] ** 2]), columns=["a", "b", "c"])
    space = rk.RKHS(rk.Matern(1.5, [1.0, 3.0]).select_inputs(["c", "a"]))
    y = np.sin(X[:, 0])
    expected = rk.RKHS(rk.Matern(1.5, [1.0, 3.0])).fit(frame[["c", "a"]], y, 0.01)(frame[["c", "a"]])
    f = space.fit(frame, y, 0.01)
    f.save(tmp_path / "model.rks")
    assert_allclose(rk.load(tmp_path / "model.rks")(frame.to_numpy()), expected)
    assert space.norm(f) == f.norm()
    reordered = frame[["b", "c", "a"]]
    assert_allclose(rk.RKHS(f.kernel).fit(reordered, y, 0.01)(reordered), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.Spherical(rk.Gaussian())([[0, 0], [10, 91]]), "latitude column of X has 91.0 in row 1"),
        (lambda: rk.Spherical(rk.Gaussian())([[0, 0]], [[0, -95]]), "latitude column of Z has -95.0"),
        (lambda: rk.Spherical(rk.Gaussian())([[0, 0, 0]]), "X has 3 inputs, but Spherical needs 2"),
        (lambda: rk.Spherical(rk.Gaussian([1, 2]))(X), "length_scale has 2 entries, but the image of X"),
        (lambda: rk.Anisotropic(rk.Gaussian(), [[1, 2], [2, 4]]), r"matrix is \[\[1, 2\], \[2, 4\]\], which is sing"),
        (lambda: rk.Anisotropic(rk.Gaussian(), np.zeros((2, 2))), "singular"),
        (lambda: rk.Anisotropic(rk.Gaussian(), [[1, 2]]), r"matrix has shape \(1, 2\)"),
        (lambda: rk.Anisotropic(rk.Gaussian(), [[np.nan]]), "matrix has nan"),
        (lambda: rk.Anisotropic(rk.Gaussian(), np.eye(3))(X), r"matrix has shape \(3, 3\), but X has 2 inputs"),
        (lambda: rk.Warped(rk.Gaussian(), [1, -2]), r"scale is \[1.0, -2.0\], but must be positive"),
        (lambda: rk.Warped(rk.Gaussian(), [1, 2, 3])(X), "scale has 3 entries, but X has 2 inputs"),
        (lambda: rk.Warped(rk.Gaussian(), 1e-100)([1e300]), "the image of X in Warped has inf"),
        (lambda: rk.Gaussian().select_inputs([2])(X), "inputs has the index 2, but X has only 2 columns"),
        (lambda: rk.Gaussian().select_inputs(["a"])(X), r"inputs is \['a'\], but X has no column names"),
        (lambda: rk.Gaussian().select_inputs("z")(pd.DataFrame({"a": [1]})), r"inputs has 'z'.* X, \['a'\]"),
        (lambda: rk.Gaussian().select_inputs([0, "a"])(pd.DataFrame({"a": [1]})), "distinct"),
        (lambda: rk.Gaussian().select_inputs([]), r"inputs is \[\]"),
        (lambda: rk.Gaussian().select_inputs([0, 0]), r"inputs is \[0, 0\]"),
        (lambda: rk.Gaussian().select_inputs([-1]), r"inputs is \[-1\]"),
        (lambda: rk.Gaussian().select_inputs([0.5]), r"inputs is \[0.5\]"),
        (lambda: rk.Gaussian().select_inputs([True, False]), r"inputs is \[True, False\]"),
    ],
)
def test_invalid_argument_is_named_with_its_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_anisotropic_accepts_inputs_in_very_different_units():
    assert_allclose(rk.Anisotropic(rk.Gaussian(), M * [1e-12, 1e12])(X * [1e12, 1e-12]), rk.Gaussian()(X @ M.T))
