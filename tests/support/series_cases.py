"""Kernels and points on a line, shared by the tests of the linear-time solvers."""

import numpy as np

import rkspaces as rk

A = np.array([[2.0, 0.6], [0.6, 1.0]])
B = np.array([[1.0, 0.3 + 0.5j], [0.3 - 0.5j, 0.8]])
TIDE = rk.Fourier([9.0, -9.0], [B, B.conj()])

DEFINITE_KERNELS = {
    "exponential": rk.Exponential(0.3),
    "matern32": rk.Matern(1.5, 0.2) * A,
    "matern52": 3.0 * rk.Matern(2.5, 0.1),
    "bridge": rk.BrownianBridge() * A,
    "motion": rk.BrownianBridge(0.0),
    "triangle": rk.Wendland(1.5),
    "cosine": rk.Matern(1.5, 0.4) * rk.Cosine(11.0) * A,
    "beats": rk.Exponential(0.4) * rk.Cosine(5.0) * rk.Cosine(5.0) * rk.Exponential(2.0),
    "phases": rk.Matern(2.5, 0.5) * TIDE,
    "complex": rk.Exponential(0.5) * rk.Fourier([7.0, -2.0], [B, A]) + rk.BrownianBridge(0.5) * B,
    "rank one": rk.Exponential(0.2) * np.ones((2, 2)),
    "repeated atom": rk.Exponential(0.3) * A + rk.Exponential(0.3) * np.diag([1.0, 0.2]),
    "sum": rk.Matern(1.5, 0.3) * A + rk.Exponential(1.0) * TIDE + rk.BrownianBridge(0.5) + rk.Constant() + TIDE,
}


def make_points(layout, n, seed=0):
    """Return `n` points of [0, 1] in one of `LAYOUTS`, with shape (n, 1). Only the grid is sorted."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, n)
    if layout == "repeated":
        x = np.round(x * 12) / 12
    elif layout == "close":
        x[1::2] = x[: n - 1 : 2] * (1 - 1e-11)
    elif layout == "grid":
        x = np.linspace(0, 1, n)
    return x[:, None]


def make_normal_array(shape, is_complex=False):
    """Return reproducible standard normal values."""
    values = np.random.default_rng(1).normal(size=(*shape, 2))
    return values @ [1, 1j] if is_complex else values[..., 0]


LAYOUTS = ["scattered", "repeated", "close", "grid"]
