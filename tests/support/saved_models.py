"""Small models that between them use every class and field that a model file can hold."""

import datetime
from copy import replace

import numpy as np
import pandas as pd

import rkspaces as rk

X = np.modf(np.arange(1, 25)[:, None] * np.sqrt([2.0, 3.0]))[0]
Y = np.column_stack([np.sin(3 * X[:, 0]), np.cos(X.sum(axis=1))])
Y_MISSING = np.where(np.arange(48).reshape(24, 2) % 7 == 0, np.nan, Y)
GRADIENTS = np.stack([3 * np.cos(3 * X[:, :1]) * [1, 0], -np.sin(X.sum(axis=1))[:, None] * [1, 1]], axis=1)
QUERIES = X[:6] * 0.9
A = np.array([[2.0, 0.5], [0.5, 1.0]])
k = rk.Matern(2.5, [0.5, 1.0])

FAMILIES = (
    k * rk.Cosine(2.0) * A
    + rk.Exponential(0.3)
    + rk.Matern(np.inf)
    + rk.Wendland(2, 1)
    + rk.PoissonRadial(3)
    + rk.Constant()
    + rk.Polynomial(3).truncated(2)
    + rk.Sinc(3.0)
    + rk.Periodic(0.7)
    + rk.Monomials([[1, 0], [0, 2]], [A, A])
    + rk.Fourier([[1.0, 2.0]], [A])
    + rk.CurlFree(rk.Gaussian())
    + rk.DivergenceFree(k)
    + rk.Transformed(rk.Gaussian(), [2.0, (A, [0.1, 0.2])])
)

LABELED_X = pd.DataFrame({"time": pd.to_datetime(X[:, 0], unit="s"), 7: X[:, 1]})
LABELED_Y = pd.DataFrame(Y, columns=[("flow", datetime.date(2024, 3, 1)), pd.Timestamp("2024-03-01 12:00")])

MAPPED = (
    rk.Anisotropic(k, A) * A
    + rk.Warped(k, [0.1, 2.0]).select_inputs(["latitude", "longitude"])
    + rk.Spherical(rk.Matern(1.5, 0.01))
)

CATEGORY_X = pd.DataFrame({"depth": X[:, 0], "site": pd.Categorical.from_codes(np.arange(24) % 3, ["b", "ä", "c"])})
CATEGORY_QUERIES = pd.DataFrame({"depth": QUERIES[:3, 0], "site": ["c", "unseen", "ä"]})
CATEGORY_KERNEL = rk.Matern(1.5).select_inputs(["depth"]) * rk.Categorical(0.3).select_inputs(["site"])
NOISY_Y = Y_MISSING + 0.1 * np.sin(100 * X)
WEIGHTS = 1 + np.arange(24) % 3

MODELS = {
    "categorical": lambda: rk.RKHS(CATEGORY_KERNEL).fit(CATEGORY_X, Y, noise=0.1),
    "cusp": lambda: rk.RKHS(k + rk.Cusp([0.5, 0.4], 1.5, [1.0, 2.0])).fit(X, Y, 1e-3),
    "neighbors": lambda: rk.RKHS(k * A).learn(X, NOISY_Y, weights=WEIGHTS, neighbors=8),
    "local_variances": lambda: replace(rk.RKHS(k).fit(X, Y, 1e-3, intercept=True), neighbors=4),
    "weighted": lambda: rk.RKHS(k * np.eye(2)).learn(X, NOISY_Y, weights=WEIGHTS, rank=1),
    "restricted_scalar": lambda: rk.RKHS(k).fit(X, Y_MISSING * [1, 100], 1e-3, centers=X[:8]),
    "dual": lambda: rk.RKBS(k, p=3).dual.function(X[:4], Y[:4]),
    "fourier": lambda: rk.RKBS(rk.Fourier([[1.0, 2.0]], [A])).function(X, Y),
    "monomials": lambda: rk.RKBS(rk.Monomials([[1, 0], [0, 2]], [A, A])).function(X, Y),
    "piecewise": lambda: rk.RKBS((rk.Step() + rk.BrownianBridge()).select_inputs([0])).function(X, Y),
    "jet": lambda: rk.RKHS(rk.WithGradient(k)).function(X, np.c_[Y[:, 0], GRADIENTS[:, 0]]),
    "mapped": lambda: rk.RKHS(MAPPED).fit(pd.DataFrame(X, columns=["longitude", "latitude"]), Y, 1e-3),
    "labeled": lambda: rk.RKHS(k * A).fit(LABELED_X, LABELED_Y, noise=[0.1, 0.02]),
    "sparse": lambda: rk.RKBS(k).fit(pd.DataFrame(X, columns=["größe", '<b>"</b>']), Y_MISSING, intercept=True),
    "empty": lambda: rk.RKBS(k, p=np.inf).function(np.empty((0, 2)), np.empty((0, 2)), [1.0, 2.0]),
    "families": lambda: rk.RKBS(FAMILIES, p=1.5).function(X, Y * (1 + 2j)),
    "flat": lambda: rk.RKHS(rk.Polynomial(2)).fit(X, Y[:, 0], 1e-3),
    "ridge": lambda: rk.RKHS(k * A).fit(X, Y_MISSING, 1e-3, weights=np.arange(24) % 4, intercept=True),
    "process": lambda: rk.RKHS(k * A).fit(X, Y, noise=[0.1, 0.02]),
    "gradients": lambda: rk.RKHS(k).fit(X, Y, 1e-4, gradients=GRADIENTS),
    "huber": lambda: rk.RKBS(k, p=1).fit(X, Y, 1e-3, loss=rk.Huber(0.1)),
    "norm": lambda: rk.RKBS(k, p=3).fit(X, Y, 1e-3, loss="norm", penalty=rk.Power(2)),
    "compressed": lambda: rk.compress(k + rk.Trend(2, center=0.5), X, Y, 5, move=True),
    "restricted": lambda: rk.RKHS(k * A).fit(X, Y_MISSING, 1e-3, centers=X[:8], intercept=True),
    "learned": lambda: rk.RKHS(rk.Matern(1.5) * np.eye(2)).learn(X, Y_MISSING + 0.1 * np.sin(100 * X)),
    "selected": lambda: rk.select_refinement([k, k + rk.Constant()], X, Y),
}


def get_queries(f):
    """Return points at which the model `f` is defined."""
    return CATEGORY_QUERIES if f.columns == tuple(CATEGORY_X) else QUERIES


def compute_answers(f, version=2):
    """Return the predictions and statistics that are recorded for a file of format `version`, as real numbers."""
    queries = get_queries(f)
    results = {"values": f(queries).astype(complex).view(float)}
    if not isinstance(f, rk.NeighborFunction | rk.DualFunction):
        results["norm"] = f.norm()
    if f.report is None:
        return results
    results |= {"reg": f.reg, "objective": f.report.objective}
    if isinstance(f, rk.RKHSFunction):
        results["std"] = f.std(queries)
    if isinstance(f, rk.RKHSFunction) and version > 1:
        results |= {"noise": f.noise, "cov": f.cov(queries[:1], queries[1:])}
        if f.log_likelihood is not None:
            results["log_likelihood"] = f.log_likelihood
    return results
