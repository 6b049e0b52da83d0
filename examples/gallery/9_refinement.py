"""
Refining a kernel
=================

A kernel with a short length scale cannot extrapolate a trend. Refinement adds polynomials one degree at a time, and
validation selects the step. See :doc:`/refinement`.
"""

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk


def compute_signal(x):
    """Return the true function: a quadratic trend plus an oscillation."""
    return 0.15 * (x - 3) ** 2 + 0.5 * np.sin(5 * x)


rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(0, 6, 110), rng.uniform(8.5, 10, 40)])
y = compute_signal(x) + 0.1 * rng.normal(size=len(x))

# %%
# Holding out whole intervals of x measures the error far from the data.
# ``matrix`` is the prior variance of each new term, and ``reg`` is the noise variance divided by the row count.

kernel = rk.Gaussian(0.4)
domain = rk.Box(0, 11)
reg = 0.1**2 / len(x)
plain = rk.RKHS(kernel).fit(x, y, reg)
chain = rk.refinements(kernel, domain, matrix=100.0)
refined = rk.select_refinement(chain, x, y, domain, reg=reg, groups=x // 1)
print(refined.selection)

# %%
# ``split`` separates the part in the original space from its orthogonal complement.

oscillation, trend = refined.split(kernel, domain)
grid = np.linspace(0, 11, 400)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
left.plot(x, y, ".", color="0.5", markersize=3)
left.plot(grid, compute_signal(grid), "k--", linewidth=1, label="true function")
left.plot(grid, plain(grid), label="Gaussian kernel")
left.plot(grid, refined(grid), label="refined kernel")
left.set(title="Fits", xlabel="x")
right.plot(grid, oscillation(grid), color="C2", label="in the Gaussian kernel's space")
right.plot(grid, trend(grid), color="C3", label="added by refinement")
right.set(title="Parts of the refined fit", xlabel="x")
left.legend()
right.legend()
plt.show()
