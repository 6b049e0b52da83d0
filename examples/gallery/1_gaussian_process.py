"""
A first Gaussian process
========================

Learn a length scale and a noise level from 40 observations, and plot the posterior.
See :doc:`/ridge` for the calls.
"""

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk
from rkspaces import plot

rng = np.random.default_rng(3)
x = np.concatenate([rng.uniform(0, 4, 22), rng.uniform(6.5, 10, 18)])
y = np.sin(1.3 * x) + 0.2 * x + 0.15 * rng.normal(size=len(x))

# %%
# ``learn`` maximizes the marginal likelihood, and returns the posterior mean as a function.

f = rk.RKHS(rk.Matern(nu=2.5)).learn(x, y)
print(f"length scale: {f.kernel.parameters['length_scale']:.2f}")
print(f"noise: {f.noise[0]:.2f} (the true value is 0.15)")
print(f"at x = 5: {f([5.0])[0]:.2f} +/- {f.std([5.0])[0]:.2f} (the true value is {np.sin(6.5) + 1:.2f})")

# %%
# The posterior standard deviation grows between and beyond the observations.

domain = rk.Box(-1, 11)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
plot.fit(f, x, y, domain=domain, labels=["mean"], ax=left).set_title("Mean and two standard deviations")
plot.draw_posterior_samples(f, x, y, domain=domain, labels=["samples"], ax=right).set_title("Posterior samples")
plt.show()
