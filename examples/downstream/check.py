"""Compare the example library, once it is installed, with NumPy and scikit-learn."""

import numpy as np
import streamfit
from numpy.testing import assert_allclose
from sklearn.linear_model import MultiTaskLasso

import rkspaces as rk

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 6))
Y = np.sin(X[:, :3]) + X[:, :1]

kernel = rk.Matern(2.5, length_scale=np.arange(1.0, 7.0))
predictions = streamfit.forecast(kernel, X, Y, 30, 0.01)
for row in range(1, len(X)):
    past = slice(max(row - 30, 0), row)
    gram = kernel(X[past])
    coef = np.linalg.solve(gram + 0.01 * np.eye(len(gram)), Y[past])
    assert_allclose(predictions[[row]], kernel(X[[row]], X[past]) @ coef, atol=1e-10)

expected = MultiTaskLasso(alpha=0.2, fit_intercept=False, tol=1e-12).fit(X, Y).coef_.T
assert_allclose(streamfit.select_features(X, Y, 0.2), expected, atol=1e-8)
print("streamfit agrees with NumPy and scikit-learn")
