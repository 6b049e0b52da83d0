"""
Cokriging
=========

Map a quantity that was measured at 20 sites, with the help of a correlated one that was measured at 200.
See :doc:`/cokriging` for coregionalization models.
"""

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk


def compute_concentrations(sites):
    """Return the true concentrations of two metals at the (n, 2) `sites`."""
    east, north = sites.T
    shared = np.sin(9 * east) * np.cos(7 * north) + np.sin(5 * (east + north))
    return np.column_stack([3 + shared + 0.3 * east, 70 + 20 * shared])


rng = np.random.default_rng(0)
sites = rng.uniform(size=(200, 2))
Y = compute_concentrations(sites) + [0.1, 2.0] * rng.normal(size=(200, 2))
Y[20:, 0] = np.nan

# %%
# A kernel times a matrix is the intrinsic coregionalization model. The identity is only the starting value.

kriging = rk.RKHS(rk.Matern(2.5)).learn(sites[:20], Y[:20, 0])
cokriging = rk.RKHS(rk.Matern(2.5) * np.eye(2)).learn(sites, Y)
covariance = cokriging.kernel.parameters["matrix"]
print(f"learned correlation: {covariance[0, 1] / np.sqrt(covariance.diagonal().prod()):.3f}")

# %%
# The dots are the 20 sites at which the first metal was measured.

axis = np.linspace(0, 1, 60)
grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
truth = compute_concentrations(grid)[:, 0]
maps = {"True field": truth}
for name, values in ("Kriging", kriging(grid)), ("Cokriging", cokriging(grid)[:, 0]):
    maps[f"{name}: RMSE {np.sqrt(np.mean((values - truth) ** 2)):.2f}"] = values

figure, axes = plt.subplots(1, 3, figsize=(9, 3.1), sharey=True, layout="constrained")
for ax, (title, values) in zip(axes, maps.items()):
    image = ax.pcolormesh(axis, axis, values.reshape(60, 60), vmin=truth.min(), vmax=truth.max())
    ax.scatter(*sites[:20].T, s=14, color="white", edgecolor="black")
    ax.set(title=title, aspect="equal")
figure.colorbar(image, label="concentration", shrink=0.85)
plt.show()
