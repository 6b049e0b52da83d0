"""
A sparse fit and its path
=========================

Select a few centers that three outputs share, by the group lasso, and follow its regularization path.
See :doc:`/sparse` for the calls.
"""

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk
from rkspaces import plot

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 300)
kernel = rk.Gaussian(length_scale=0.5)
coefficients = np.array([[1.5, -1.0, 0.8], [-1.0, 1.2, 1.0], [0.8, 1.0, -1.2], [1.2, -0.8, 0.9]])
Y = kernel(x, [1.5, 4.0, 6.0, 8.5]) @ coefficients + [0, 3, 6] + 0.15 * rng.normal(size=(300, 3))

# %%
# Without ``reg``, cross-validation selects it. The duality gap bounds the distance from the optimal objective.

space = rk.RKBS(kernel)
f = space.fit(x, Y, intercept=True)
print(f"{len(f.centers)} centers of {len(x)}, at reg = {f.reg:.1e}, with a duality gap of {f.report.gap:.0e}")

# %%
# For a smaller model, take a fit from the path and remove its shrinkage with ``refit``.

path = space.path(x, Y, intercept=True)
small = [fit for fit in path if len(fit.centers) <= 6][-1].refit(x, Y)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot.fit(small, x, Y, ax=left).set(title=f"{len(small.centers)} shared centers", ylim=(-2, 11))
plot.path(path, chosen=f, ax=right)
plt.show()
