"""
Bayesian optimization
=====================

Minimize an expensive function in 12 evaluations. Each step evaluates it where the expected improvement is largest.
For several inputs, ``examples/bayesian_optimization.py`` maximizes that with ``jacobian`` and ``std_jacobian``.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import rkspaces as rk
from rkspaces import plot


def evaluate_objective(x):
    """Return the Forrester function, whose minimum on [0, 1] is -6.02, at 0.757."""
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def compute_expected_improvement(model, candidates, best_value):
    """Return the posterior expectation of max(`best_value` - f, 0) at the `candidates`."""
    improvement = best_value - model(candidates)
    std = np.maximum(model.std(candidates), 1e-9)
    return improvement * norm.cdf(improvement / std) + std * norm.pdf(improvement / std)


space = rk.RKHS(rk.Matern(2.5, 0.2))
candidates = np.linspace(0, 1, 501)
x = np.linspace(0, 1, 4)
steps = []
while len(x) < 12:
    y = evaluate_objective(x)
    model = space.learn(x, y, noise=1e-3, bounds={"length_scale": (0.15, 1.0)})
    acquisition = compute_expected_improvement(model, candidates, y.min())
    steps.append((model, x, y, acquisition))
    x = np.append(x, candidates[acquisition.argmax()])

y = evaluate_objective(x)
print(f"best of {len(x)} evaluations: {y.min():.2f} at {x[y.argmin()]:.3f}")

# %%
# The dashed curve is the objective, and the vertical line marks the next evaluation.

figure, axes = plt.subplots(2, 3, figsize=(9, 4.4), sharex=True, height_ratios=[3, 1], layout="constrained")
for (top, bottom), (model, x, y, acquisition) in zip(axes.T, steps[:6:2]):
    plot.fit(model, x, y, domain=rk.Box(0, 1), labels=["posterior"], ax=top)
    top.plot(candidates, evaluate_objective(candidates), "k--", linewidth=1)
    top.plot(x, y, "ko", markersize=4)
    top.set(title=f"{len(x)} evaluations", xlabel="", ylim=(-16, 20))
    bottom.fill_between(candidates, acquisition, color="C1")
    bottom.axvline(candidates[acquisition.argmax()], color="black", linewidth=1)
axes[1, 0].set_ylabel("expected\nimprovement")
plt.show()
