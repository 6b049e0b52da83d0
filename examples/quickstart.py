"""Draw the lower half of a handwritten digit from its upper half, with a few centers shared by all 32 pixels.

The data are the optical digits of the UCI repository, which scikit-learn ships.
"""

from time import perf_counter

import numpy as np
from sklearn.datasets import load_digits

import rkspaces as rk

pixels = np.random.default_rng(0).permutation(load_digits().data) / 16
X = pixels[:1500, :32]
Y = pixels[:1500, 32:]
X_test = pixels[1500:, :32]
Y_test = pixels[1500:, 32:]

space = rk.RKBS(rk.Gaussian(length_scale=1.2), p=2)
start = perf_counter()
f = space.fit(X, Y, reg=space.reg_max(X, Y, intercept=True) / 100, intercept=True)
seconds = perf_counter() - start

error, baseline = (np.sqrt(np.mean((prediction - Y_test) ** 2)) for prediction in (f(X_test), Y.mean(axis=0)))
print(f"centers kept:   {len(f.centers)} of {len(X)}")
print(f"held-out RMSE:  {error:.3f} (the mean image gives {baseline:.3f})")
print(f"duality gap:    {f.report.gap:.1e} of the objective")
print(f"time:           {seconds:.2f} s")
