"""Ridge problems for each solver, and their reference solution from one dense saddle-point system."""

from dataclasses import dataclass

import numpy as np

import rkspaces as rk
from rkspaces.factorizations.system import System, compress_noise

OUTPUT_SCALES = [0.3, 1.0, 7.0]


def make_definite_matrix(order, seed=0, rank=None, kind=float):
    """Return a random positive semidefinite matrix of the dtype `kind`."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(order, rank or order)).astype(kind)
    if kind is complex:
        root += 1j * rng.normal(size=root.shape)
    return root @ root.conj().T / order


@dataclass
class RidgeCase:
    """A kernel, the shape of its data in two inputs, and the expected `report.solver`."""

    kernel: rk.Kernel
    solver: str
    output_count: int = 3
    row_count: int = 90
    missing_fraction: float = 0
    weight_kind: str = ""
    dtype: type = float

    def generate_data(self):
        """Return X, Y and the weights. The first output has no missing value."""
        rng = np.random.default_rng(1)
        X = rng.uniform(-1, 1, (self.row_count, 2))
        signal = np.sin(X @ rng.normal(size=(2, self.output_count)) * 2)
        Y = signal + 0.1 * rng.normal(size=signal.shape) + 1
        if self.dtype is complex:
            Y = Y * (1 + 1j * X[:, :1])
        Y[:, 1:][rng.random(Y[:, 1:].shape) < self.missing_fraction] = np.nan
        row_weights = rng.uniform(0.5, 2, (self.row_count, 1))
        output_weights = rng.uniform(0.5, 2, self.output_count)
        weights_by_kind = {
            "": None,
            "rows": row_weights[:, 0],
            "both": row_weights * output_weights,
            "entries": rng.uniform(0.5, 2, Y.shape),
            "units": row_weights / np.resize(OUTPUT_SCALES, self.output_count),
        }
        return X, Y, weights_by_kind[self.weight_kind]


MATERN = rk.Matern(2.5, 0.7)
EXPONENTIAL = rk.Exponential(2.0)
A = make_definite_matrix(3)
B = make_definite_matrix(3, 1)
WAVES = rk.Fourier([[1.0, 2.0], [3.0, -1.0]], [make_definite_matrix(3, 2, kind=complex), A])
CASES = {
    "tiny": RidgeCase(MATERN * A, "cholesky", row_count=12, missing_fraction=0.2, weight_kind="entries"),
    "scalar": RidgeCase(MATERN, "cholesky"),
    "one output": RidgeCase(MATERN, "cholesky", output_count=1, weight_kind="rows"),
    "complex data": RidgeCase(MATERN, "cholesky", dtype=complex),
    "scalar, few missing": RidgeCase(MATERN, "cholesky, cholesky + gaps", missing_fraction=0.04),
    "scalar, many missing": RidgeCase(MATERN, "cholesky", missing_fraction=0.5),
    "scalar, entry weights": RidgeCase(MATERN, "cholesky", weight_kind="entries"),
    "scalar, output weights": RidgeCase(MATERN, "tridiagonal", output_count=8, row_count=66, weight_kind="both"),
    "diagonal": RidgeCase(MATERN * np.diag([1.0, 0.0, 2.0]), "cholesky"),
    "units": RidgeCase(MATERN * np.diag(OUTPUT_SCALES), "cholesky", weight_kind="units"),
    "units, few missing": RidgeCase(
        MATERN * np.diag(OUTPUT_SCALES), "cholesky, cholesky + gaps", weight_kind="units", missing_fraction=0.04
    ),
    "separable": RidgeCase(MATERN * A, "kronecker cholesky"),
    "separable, weighted": RidgeCase(MATERN * A, "kronecker cholesky", weight_kind="both"),
    "singular": RidgeCase(MATERN * make_definite_matrix(3, rank=1), "kronecker cholesky", weight_kind="rows"),
    "repeated eigenvalue": RidgeCase(MATERN * (np.eye(3) + 1), "kronecker cholesky"),
    "many outputs": RidgeCase(
        MATERN * make_definite_matrix(7), "kronecker tridiagonal", output_count=7, row_count=66, dtype=complex
    ),
    "hermitian": RidgeCase(MATERN * make_definite_matrix(3, kind=complex), "kronecker cholesky", dtype=complex),
    "separable, few missing": RidgeCase(
        MATERN * A, "kronecker cholesky + gaps", missing_fraction=0.05, weight_kind="both"
    ),
    "separable, many missing": RidgeCase(MATERN * A, "cholesky", missing_fraction=0.7),
    "separable, entry weights": RidgeCase(MATERN * A, "cholesky", weight_kind="entries"),
    "commuting sum": RidgeCase(MATERN * A + EXPONENTIAL * (A @ A) + 0.5 * rk.Gaussian(), "kronecker cholesky"),
    "sum": RidgeCase(MATERN * A + EXPONENTIAL * B, "cholesky"),
    "finite rank": RidgeCase(rk.Polynomial(2), "finite rank", weight_kind="rows"),
    "finite rank, coupled": RidgeCase(rk.Polynomial(1) * A + rk.Constant() * B, "finite rank", missing_fraction=0.2),
    "with a trend": RidgeCase(MATERN * A + rk.Polynomial(1) * B, "kronecker cholesky + finite rank"),
    "complex waves": RidgeCase(MATERN * B + WAVES, "kronecker cholesky + finite rank", dtype=complex),
    "complex kernel": RidgeCase(
        MATERN * rk.Fourier([[1.0, 2.0]], [make_definite_matrix(7)]),
        "kronecker tridiagonal",
        output_count=7,
        row_count=66,
    ),
    "complex sum": RidgeCase(MATERN * WAVES, "cholesky", row_count=40, missing_fraction=0.1),
    "curl free": RidgeCase(rk.CurlFree(MATERN), "cholesky", output_count=2, missing_fraction=0.1),
    "with gradient": RidgeCase(
        rk.WithGradient(MATERN * make_definite_matrix(2)), "kronecker cholesky", output_count=6, row_count=40
    ),
}


def expand_weights(Y, weights):
    """Return the weights with the shape of `Y`, and 0 at its missing values."""
    given_weights = 1.0 if weights is None else np.reshape(weights, (len(Y), -1))
    return np.where(np.isnan(Y), 0.0, given_weights)


def compute_total_weight(Y, weights):
    """Return W, the sum over the rows of the largest weight."""
    return expand_weights(Y, weights).max(axis=1).sum()


def build_system(kernel, X, Y, shift, weights=None):
    """Return the `System` for `shift` = reg W."""
    with np.errstate(divide="ignore"):
        noise = shift / expand_weights(Y, weights)
    return System(kernel, X, Y.shape[1], compress_noise(noise))


class DenseReference:
    """The fit for `shift` = reg W, from one dense saddle-point system."""

    def __init__(self, kernel, X, Y, shift, weights=None, intercept=False):
        self.kernel = kernel
        self.X = X
        self.output_count = Y.shape[1]
        self.weights = expand_weights(Y, weights)
        self.observed_mask = self.weights.ravel() > 0
        self.indicators = np.eye(self.output_count)[:, np.broadcast_to(intercept, self.output_count)]
        gram = self.compute_gram(X, X)[np.ix_(self.observed_mask, self.observed_mask)]
        self.noisy_gram = gram + np.diag(shift / self.weights.ravel()[self.observed_mask])
        border = np.tile(self.indicators, (len(X), 1))[self.observed_mask]
        intercept_count = self.indicators.shape[1]
        self.matrix = np.block([[self.noisy_gram, border], [border.T, np.zeros((intercept_count, intercept_count))]])
        self.rhs = np.r_[Y.ravel()[self.observed_mask], np.zeros(intercept_count)]
        self.solution = np.linalg.solve(self.matrix, self.rhs)
        self.amplitude = np.vdot(self.rhs, self.solution).real / (self.observed_mask.sum() - intercept_count)

    def compute_gram(self, X, Z):
        gram = self.kernel(X, Z)
        return np.kron(gram, np.eye(self.output_count)) if self.kernel.is_scalar else gram

    def compute_design(self, Z):
        """Return the matrix that maps `solution` to the values at `Z`."""
        gram = self.compute_gram(Z, self.X)[:, self.observed_mask]
        return np.hstack([gram, np.tile(self.indicators, (len(Z), 1))])

    def __call__(self, Z):
        return (self.compute_design(Z) @ self.solution).reshape(len(Z), -1)

    def compute_covariance(self, Z):
        """Return the posterior covariance at `Z` for the amplitude 1."""
        design = self.compute_design(Z)
        return self.compute_gram(Z, Z) - design @ np.linalg.solve(self.matrix, design.conj().T)


def compute_refit_residuals(kernel, X, Y, shift, weights, intercept, test_sets):
    """Return the residuals on each of `test_sets`, from a fit on the other rows."""
    residuals = np.full(Y.shape, np.nan, complex)
    for test_rows in test_sets:
        train_rows = np.setdiff1d(np.arange(len(X)), test_rows)
        train_weights = None if weights is None else weights[train_rows]
        reference = DenseReference(kernel, X[train_rows], Y[train_rows], shift, train_weights, intercept)
        residuals[test_rows] = Y[test_rows] - reference(X[test_rows])
    return residuals
