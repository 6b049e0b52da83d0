"""
A seasonal forecast
===================

Forecast three years of a monthly series with a sum of kernels: a trend, a season and short-term variation.
See :doc:`/kernels` for the terms.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter1d

import rkspaces as rk

rng = np.random.default_rng(2)
years = np.arange(0, 13, 1 / 12)
season = 3 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years)
variation = 1.5 * gaussian_filter1d(rng.normal(size=len(years)), 4)
y = 50 + 1.2 * years + season + variation + 0.4 * rng.normal(size=len(years))
is_past = years < 10

# %%
# The period is known to be one year, so it is fixed. ``learn`` sets the other hyperparameters.

kernel = rk.Trend() + rk.Periodic(period=1.0) + rk.Matern(1.5)
f = rk.RKHS(kernel).learn(years[is_past], y[is_past], fixed="period")

# %%
# An interval for a new observation includes the noise.

future = np.linspace(10, 13, 200)
mean = f(future)
half_width = 1.96 * f.std(future, include_noise=True)

figure, ax = plt.subplots(figsize=(9, 3.8), layout="constrained")
ax.plot(years[is_past], y[is_past], ".-", color="0.4", markersize=4, linewidth=0.6, label="training data")
ax.plot(future, mean, label="forecast")
ax.fill_between(future, mean - half_width, mean + half_width, alpha=0.3, label="95% prediction interval")
ax.plot(years[~is_past], y[~is_past], ".", color="C1", markersize=5, label="held-out data")
ax.set(xlabel="year", ylabel="demand")
ax.legend()
plt.show()
