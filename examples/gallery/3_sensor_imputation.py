"""
Sensor imputation
=================

Impute a two-day outage of one thermometer from two others, with a posterior standard deviation.
With one input and Matern kernels, the cost is linear in the rows: see :doc:`/series`.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter1d

import rkspaces as rk

rng = np.random.default_rng(0)
days = np.arange(0, 10, 1 / 48)
weather = 14 * gaussian_filter1d(rng.normal(size=len(days)), 8) + 2 * np.sin(2 * np.pi * days)
local_effects = 2 * gaussian_filter1d(rng.normal(size=(len(days), 3)), 12, axis=0)
truth = np.array([21, 13, 5]) + np.outer(weather, [0.7, 1.0, 0.8]) + local_effects
Y = truth + 0.3 * rng.normal(size=truth.shape)
outage = (days > 4) & (days < 6)
Y[outage, 1] = np.nan

# %%
# NaN marks a missing value. ``learn`` finds the covariance between the sensors, and the noise of each.

f = rk.RKHS(rk.Matern(2.5) * np.eye(3)).learn(days, Y)
mean = f(days)
std = f.std(days)
print(f"RMSE in the outage: {np.sqrt(np.mean((mean - truth)[outage, 1] ** 2)):.2f} °C")

figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
ax.axvspan(4, 6, color="0.93", label="outage of sensor 2")
for output, color in enumerate(["C0", "C1", "C2"]):
    half_width = 2 * std[:, output]
    ax.plot(days, Y[:, output], ".", color=color, markersize=2)
    ax.plot(days, mean[:, output], color=color, linewidth=1, label=f"sensor {output + 1}")
    ax.fill_between(days, mean[:, output] - half_width, mean[:, output] + half_width, color=color, alpha=0.3, lw=0)
ax.plot(days[outage], truth[outage, 1], "k--", linewidth=1, label="true values")
ax.set(xlabel="day", ylabel="temperature (°C)")
figure.legend(loc="outside upper center", ncols=5, frameon=False)
plt.show()
