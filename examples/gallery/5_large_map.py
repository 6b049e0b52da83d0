"""
A large map
===========

Learn a Gaussian process from 40,000 pixels of an image with clouds, and predict the pixels under the clouds.
``neighbors=`` selects the Vecchia approximation, whose cost is linear in the rows: see :doc:`/large-data`.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter

import rkspaces as rk

SHAPE = (200, 250)

rng = np.random.default_rng(0)
pixels = np.indices(SHAPE).reshape(2, -1).T
temperature = 20 + sum(width**1.5 * gaussian_filter(rng.normal(size=SHAPE), width) for width in (2, 5, 12)).ravel()
cloud_cover = gaussian_filter(rng.normal(size=SHAPE), 4).ravel()
is_clear = cloud_cover < np.quantile(cloud_cover, 0.8)
y = temperature + 0.2 * rng.normal(size=len(pixels))

f = rk.RKHS(rk.Matern(1.5)).learn(pixels[is_clear], y[is_clear], neighbors=32)
mean = f(pixels[~is_clear])
std = f.std(pixels[~is_clear], include_noise=True)
errors = mean - y[~is_clear]
print(f"RMSE under the clouds: {np.sqrt(np.mean(errors**2)):.2f} (the image's standard deviation is {y.std():.2f})")
print(f"coverage of the 95% intervals: {np.mean(abs(errors) < 1.96 * std):.0%}")

# %%
# The standard deviation is largest in the middle of a cloud.

completed = y.copy()
completed[~is_clear] = mean
uncertainty = np.full(len(y), np.nan)
uncertainty[~is_clear] = std

figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
panels = [
    ("Observed (°C)", np.where(is_clear, y, np.nan), "inferno"),
    ("Completed (°C)", completed, "inferno"),
    ("Standard deviation (°C)", uncertainty, "viridis"),
]
for ax, (title, values, colormap) in zip(axes, panels):
    figure.colorbar(ax.imshow(values.reshape(SHAPE), cmap=colormap), location="bottom", shrink=0.8)
    ax.set(title=title, xticks=[], yticks=[])
plt.show()
