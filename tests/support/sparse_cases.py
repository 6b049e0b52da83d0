"""Kernels, data and dense NumPy certificates for the tests of sparse fits."""

import numpy as np
from numpy.testing import assert_allclose

import rkspaces as rk

rng = np.random.default_rng(0)
FULL = rng.normal(size=(6, 6)) + 2 * np.eye(6)
SINGULAR = rng.normal(size=(6, 2)) @ rng.normal(size=(2, 6))
MATERN = rk.Matern(1.5, 0.5)
KERNELS = {
    "scalar": MATERN,
    "multiple": -3 * MATERN,
    "diagonal": MATERN * np.diag([1, -2, 2, 0, 1, 3.0]),
    "full": MATERN * FULL,
    "singular": MATERN * SINGULAR,
    "complex matrix": MATERN * (FULL + 1j * SINGULAR),
    "complex diagonal": MATERN * np.diag([1j, 1, -1, 2 - 1j, 1, 1]),
    "complex scalar": MATERN * rk.Fourier([[1.0, 2.0]], [1.0]),
    "sum": MATERN * FULL + rk.Gaussian(0.2) * SINGULAR,
    "gradient": rk.WithGradient(rk.Gaussian(0.5) * np.array([[1, 0.5], [-0.3, 2]])),
    "repeated gradient": rk.WithGradient(rk.Gaussian(0.5)),
    "not symmetric": rk.Custom(
        lambda X, Z: np.exp(-8 * (X[:, :1] - Z[:, 1] - 0.1) ** 2) * np.sin(3 * X[:, 1:] + Z[:, 0])
    ),
}


def make_data(n=40, weighting="none", is_complex=False, seed=1):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 2))
    Y = np.sin(X @ rng.normal(size=(2, 6)) * 2) + 0.1 * rng.normal(size=(n, 6)) + [1, 0, -2, 0, 0, 0]
    Y = Y + 1j * np.roll(Y, 1, axis=1) if is_complex else Y
    weights = {"none": None, "rows": rng.uniform(0.2, 3, n), "entries": rng.uniform(0.2, 3, (n, 6))}[weighting]
    if weighting == "entries":
        weights[:, 2] = weights[:, 0]
        Y[rng.random(n) < 0.3, 1] = Y[rng.random(n) < 0.3, 3] = np.nan
    return X, Y, weights


def build_dense_problem(kernel, X, Y, weights):
    """Return the (n T, n T) matrix, the targets and the weights with zeros for missing values, and W."""
    repeated = kernel == KERNELS["repeated gradient"]
    gram = (rk.WithGradient(kernel.base * np.eye(2)) if repeated else kernel)(X)
    w = np.where(np.isnan(Y), 0, 1 if weights is None else weights.reshape(len(Y), -1))
    return np.kron(gram, np.eye(Y.size // len(gram))), np.nan_to_num(Y), w, w.max(axis=1).sum()


def compute_objective_and_gap(f, X, Y, weights):
    """Compute the objective and the relative gap from the coefficients of `f` alone."""
    D, Y, w, total = build_dense_problem(f.kernel, X, Y, weights)
    C = np.zeros(Y.shape, f.coef.dtype)
    C[f.support] = f.coef
    R = Y - (D @ C.ravel()).reshape(Y.shape) - f.intercept
    if f.fits_intercept:
        assert_allclose((w * R).sum(axis=0), 0, atol=1e-8)
    q = {1: np.inf, np.inf: 1}.get(f.p) or f.p / (f.p - 1)
    primal = (w * abs(R) ** 2).sum() / (2 * total) + f.reg * np.linalg.norm(C, f.p, axis=1).sum()
    R *= min(1, total * f.reg / np.linalg.norm((D.conj().T @ (w * R).ravel()).reshape(Y.shape), q, axis=1).max())
    return primal, 1 - (w * R.conj() * (Y - R / 2)).sum().real / total / primal


def check_report(f, X, Y, weights):
    objective, gap = compute_objective_and_gap(f, X, Y, weights)
    assert f.report.converged
    assert gap <= 1e-6
    assert_allclose([f.report.objective, f.report.gap], [objective, gap], rtol=1e-9, atol=1e-9)
