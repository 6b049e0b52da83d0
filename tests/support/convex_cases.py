"""Small problems for every norm, loss and penalty, with cvxpy as the reference for their optimal values."""

import warnings

import numpy as np
import pytest

import rkspaces as rk

FULL_MATRIX = np.array([[1.0, 2, 0], [0, 1, -1], [0.5, 0, 1.5]])
MATERN = rk.Matern(1.5, 0.5)
KERNELS = {
    "scalar": MATERN,
    "diagonal": MATERN * np.diag([1, -2, 0.5]),
    "full": MATERN * FULL_MATRIX,
    "singular": MATERN * np.outer([1, 2, -1], [1, 0, 1.0]),
    "complex matrix": MATERN * (FULL_MATRIX + 1j * FULL_MATRIX.T),
    "complex scalar": MATERN * rk.Fourier([[1.0, 2.0]], [1.0]),
    "sum": MATERN * FULL_MATRIX + rk.Gaussian(0.2) * np.eye(3),
    "derivative": rk.WithGradient(rk.Gaussian(0.5)),
    "transformed": rk.Transformed(MATERN, [np.eye(2), 2 * np.eye(2), np.array([[0.0, 1], [1, 1]])]),
    "not symmetric": rk.Custom(lambda X, Z: np.exp(-8 * (X[:, :1] - Z[:, 1]) ** 2) * np.sin(3 * X[:, 1:] + Z[:, 0])),
    "step": rk.Step() * FULL_MATRIX,
    "series": rk.Exponential(0.5),
}
NORMS = [1, 1.5, 2, 3, np.inf]


def compute_dead_zone_loss(r):
    return np.maximum(abs(r) - 0.1, 0) ** 2 + 0.2 * abs(r)


def compute_dead_zone_derivative(r):
    return np.sign(r) * (2 * np.maximum(abs(r) - 0.1, 0) + 0.2)


LOSSES = {
    "squared": "squared",
    "norm": "norm",
    "huber": rk.Huber(0.2),
    "custom": rk.Loss(compute_dead_zone_loss, compute_dead_zone_derivative),
}


def generate_data(kind="scalar", weighting="none", is_complex=False, n=14, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 1 if kind in ("step", "series") else 2))
    Y = np.sin(X @ rng.normal(size=(X.shape[1], 3)) * 2) + 0.1 * rng.standard_t(2, size=(n, 3)) + [1, 0, -2]
    if is_complex:
        Y = Y + 1j * np.roll(Y, 1, axis=1)
    if weighting in ("missing", "entries"):
        Y[1::3, 0] = Y[::4, 2] = np.nan
    return X, Y, {"rows": rng.uniform(0.2, 3, n), "entries": rng.uniform(0.2, 3, (n, 3))}.get(weighting)


def compute_conjugate(p):
    if p == 1:
        return np.inf
    return 1 if p == np.inf else p / (p - 1)


class CvxpyModel:
    """The cvxpy variables of a fit, with the `residual` as a cvxpy expression."""

    def __init__(self, kernel, X, Y, weights=None, intercept=False, centers=None):
        cp = pytest.importorskip("cvxpy")
        gram = kernel(X, X if centers is None else centers)
        n, outputs = Y.shape
        gram = np.kron(gram, np.eye(Y.size // len(gram)))
        self.weights = np.where(np.isnan(Y), 0, 1 if weights is None else weights.reshape(n, -1))
        is_complex = np.iscomplexobj(Y) or np.iscomplexobj(gram)
        self.coef = cp.Variable((gram.shape[1] // outputs, outputs), complex=is_complex)
        self.intercept = cp.Variable((1, outputs), complex=is_complex)
        values = cp.reshape(gram @ cp.vec(self.coef, order="C"), Y.shape, order="C")
        self.residual = np.nan_to_num(Y) - values - intercept * np.ones((n, 1)) @ self.intercept

    def build_loss(self, loss, p):
        cp = pytest.importorskip("cvxpy")
        magnitudes = cp.abs(self.residual)
        w = self.weights
        if loss == "norm" or isinstance(loss, rk.NormLoss):
            total = build_norm_sum(cp.multiply(w, magnitudes), compute_conjugate(p) if loss == "norm" else loss.q)
        elif loss == "squared":
            total = cp.sum(cp.multiply(w, cp.square(magnitudes))) / 2
        elif isinstance(loss, rk.Huber):
            total = cp.sum(cp.multiply(w, cp.huber(magnitudes, loss.delta))) / 2
        else:
            total = cp.sum(cp.multiply(w, cp.square(cp.pos(magnitudes - 0.1)) + 0.2 * magnitudes))
        return total / w.max(axis=1).sum()

    def build_norm(self, p):
        cp = pytest.importorskip("cvxpy")
        return build_norm_sum(cp.abs(self.coef), p)

    def evaluate_expression(self, f, expression):
        """Return the value of `expression` at the coefficients and the intercept of `f`."""
        coef = np.zeros(self.coef.shape, f.coef.dtype)
        coef[f.support] = f.coef
        self.coef.value = coef
        self.intercept.value = f.intercept[None]
        return float(expression.value)


def build_norm_sum(magnitudes, p):
    cp = pytest.importorskip("cvxpy")
    if p in (1, 2, np.inf):
        return cp.sum(cp.norm(magnitudes, p, axis=1))
    return cp.sum(cp.hstack([cp.pnorm(row, p) for row in magnitudes]))


def solve_with_cvxpy(objective, *constraints):
    cp = pytest.importorskip("cvxpy")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return cp.Problem(cp.Minimize(objective), list(constraints)).solve(cp.CLARABEL)


def assert_optimal(f, reference, objective, *constraints):
    """Assert that the reported objective is that of `f` and matches cvxpy's, and that the dual bound is valid."""
    optimum = solve_with_cvxpy(objective, *constraints)
    assert f.report.converged
    assert f.report.gap <= 1e-6
    np.testing.assert_allclose(f.report.objective, reference.evaluate_expression(f, objective), rtol=1e-9)
    assert optimum * (1 - 1e-5) <= f.report.objective <= optimum * (1 + 1.2e-6)  # cvxpy may stop above the optimum
    assert f.report.objective * (1 - f.report.gap) <= optimum * (1 + 2e-7)
