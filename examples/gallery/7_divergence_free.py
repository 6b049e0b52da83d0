"""
A divergence-free field
=======================

Reconstruct an incompressible flow from 25 noisy velocities. The kernel enforces the constraint exactly, which also
lowers the error. See :doc:`/fields`.
"""

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk
from rkspaces import plot


def compute_velocity(points):
    """Return the true velocity at the (n, 2) `points`."""
    x, y = 2.5 * points.T
    return np.column_stack([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)])


rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (25, 2))
Y = compute_velocity(X) + 0.05 * rng.normal(size=X.shape)
X_test = rng.uniform(-1, 1, (500, 2))

kernels = {"Unconstrained": rk.Gaussian(), "Divergence-free": rk.DivergenceFree(rk.Gaussian())}
figure, axes = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
for ax, (name, kernel) in zip(axes, kernels.items()):
    f = rk.RKHS(kernel).learn(X, Y)
    error = np.sqrt(np.mean((f(X_test) - compute_velocity(X_test)) ** 2))
    divergence = np.trace(f.jacobian(X_test), axis1=1, axis2=2)
    print(f"{name}: the largest divergence is {abs(divergence).max():.0e}")
    plot.field(f, X, Y, arrows=16, ax=ax).set_title(f"{name}: RMSE {error:.3f}")
plt.show()
