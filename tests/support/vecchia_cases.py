"""Small problems that cover each path of the Vecchia approximation and of local kriging."""

import numpy as np

import rkspaces as rk

COUPLING = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
ROUGH = rk.Exponential([0.7, 0.4])
SMOOTH = rk.Matern(2.5, 0.3)
ROTATED = rk.Anisotropic(ROUGH, [[1.0, 0.4], [-0.2, 2.0]])

KERNELS = {
    "radial": (1.5 * ROUGH + 0.5 * rk.Wendland(0.8, 1), 1),
    "mapped": (
        rk.Anisotropic(ROUGH, [[1.0, 0.4], [-0.2, 2.0]])
        + rk.Warped(SMOOTH, 0.5).select_inputs([1])
        + rk.Spherical(SMOOTH),
        1,
    ),
    "product": (SMOOTH * rk.Periodic(0.7, 2.0) + 0.3 * rk.Polynomial(1), 1),
    "independent": (2.0 * SMOOTH, 3),
    "separable": (rk.Matern(1.2, [0.3, 0.5]) * COUPLING, 3),
    "coregionalized": (ROUGH * COUPLING + SMOOTH * np.diag([0.2, 1.0, 3.0]), 3),
    "curl-free": (rk.CurlFree(rk.Gaussian(0.4)), 2),
    "complex": (SMOOTH * rk.Fourier([[3.0, 1.0]], [np.array([[1.0, 0.5j], [-0.5j, 1.0]])]), 2),
}
"""For each name, a kernel on two inputs and its number of outputs."""

LAYOUTS = ("complete", "irregular")


def build_case(name, layout, row_count=60):
    """Return a kernel, X, Y and the noise. An irregular case has replicates, missing values and a noise per entry."""
    kernel, output_count = KERNELS[name]
    rng = np.random.default_rng(0)
    X = rng.random((row_count, 2))
    noise = np.linspace(0.1, 0.3, output_count)
    if layout == "irregular":
        X[-12:] = X[rng.integers(5, size=12)]
        noise = noise * rng.uniform(0.5, 2, (row_count, output_count))
    Y = 3 + np.sin(X @ rng.normal(0, 3, (2, output_count))) + noise * rng.normal(size=(row_count, output_count))
    if not kernel.is_real:
        Y = Y * np.exp(3j * X[:, :1])
    if layout == "irregular":
        Y[rng.random(Y.shape) < 0.2] = np.nan
    return kernel, X, Y, noise


def build_covariance(kernel, X, Y, noise):
    """Return the dense covariance of all entries of `Y`, in which a missing one has a noise too."""
    gram = kernel(X)
    gram = np.kron(gram, np.eye(Y.size // len(gram)))
    return gram + np.diag(np.broadcast_to(noise, Y.shape).ravel() ** 2)
