"""Minimize an expensive function in few evaluations, by Bayesian optimization with SciPy's optimizer.

Each step learns a Gaussian process from the evaluations so far, and evaluates the function where the expected
improvement is largest. Posterior samples provide the starting points of that search, and `jacobian` and `std_jacobian`
its exact gradient. The objective is the Branin function, whose minimum is 0.397887.

    python examples/bayesian_optimization.py [--evaluations 30] [--seed 0]
"""

import argparse

import numpy as np
from scipy.optimize import minimize
from scipy.special import erfcx, ndtr
from scipy.stats import norm, qmc

import rkspaces as rk

BRANIN_BOUNDS = np.array([[-5.0, 10.0], [0.0, 15.0]])
BRANIN_MINIMUM = 0.397887

INITIAL_POINT_COUNT = 8
CANDIDATE_COUNT = 256
START_COUNT = 4
LENGTH_SCALE_BOUNDS = (0.05, 5.0)
"""In units of the search box. A few evaluations cannot rule out extreme length scales."""
MIN_RELATIVE_STD = 1e-9
"""A floor on the standard deviation, relative to that of the values, which keeps the improvement's logarithm finite."""
MIN_SCORE = -1e4
"""Below this standardized improvement, the formula for its expectation loses most digits."""


def evaluate_branin(x):
    """Return the Branin function at one point."""
    valley = x[1] - 5.1 * x[0] ** 2 / (4 * np.pi**2) + 5 * x[0] / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def compute_log_improvement(score):
    """Return log E[max(`score` - Z, 0)] for a standard normal Z, and its derivative, without underflow."""
    if score > 0:
        improvement = score * ndtr(score) + norm.pdf(score)
        return np.log(improvement), ndtr(score) / improvement
    mills_ratio = np.sqrt(np.pi / 2) * erfcx(-score / np.sqrt(2))
    return norm.logpdf(score) + np.log1p(score * mills_ratio), mills_ratio / (1 + score * mills_ratio)


def compute_acquisition_loss(x, model, best_value, min_std):
    """Return the negative logarithm of the expected improvement on `best_value` at `x`, and its gradient."""
    point = x[None]
    std = max(model.std(point)[0], min_std)
    std_gradient = model.std_jacobian(point)[0]
    score = max((best_value - model(point)[0]) / std, MIN_SCORE)
    score_gradient = -(model.jacobian(point)[0] + score * std_gradient) / std
    log_improvement, slope = compute_log_improvement(score)
    return -np.log(std) - log_improvement, -std_gradient / std - slope * score_gradient


def select_next_point(model, X, y, rng):
    """Return the point of the unit cube with the largest expected improvement."""
    candidates = rng.random((CANDIDATE_COUNT, X.shape[1]))
    sample_minimizers = candidates[model.draw_samples(candidates, START_COUNT, rng=rng).argmin(axis=1)]
    arguments = model, y.min(), MIN_RELATIVE_STD * y.std()
    results = [
        minimize(
            compute_acquisition_loss, start, arguments, "L-BFGS-B", jac=True, bounds=[(0, 1)] * len(start), tol=1e-4
        )
        for start in np.unique(sample_minimizers, axis=0)
    ]
    return min(results, key=lambda result: result.fun).x


def minimize_objective(objective, bounds, evaluation_count, seed=0):
    """Return the points inside the (d, 2) `bounds` at which `objective` was evaluated, and its values."""
    rng = np.random.default_rng(seed)
    low, high = bounds.T
    X = qmc.LatinHypercube(len(bounds), rng=rng).random(INITIAL_POINT_COUNT)
    y = np.array([objective(x) for x in qmc.scale(X, low, high)])
    space = rk.RKHS(rk.Matern(2.5, np.full(len(bounds), 0.5)))
    while len(y) < evaluation_count:
        model = space.learn(X, y, bounds={"length_scale": LENGTH_SCALE_BOUNDS}, tol=0.01)
        x = select_next_point(model, X, y, rng)
        X = np.vstack([X, x])
        y = np.append(y, objective(low + x * (high - low)))
    return qmc.scale(X, low, high), y


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--evaluations", type=int, default=30, help="the total number of function evaluations")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    X, y = minimize_objective(evaluate_branin, BRANIN_BOUNDS, options.evaluations, options.seed)
    for index in np.flatnonzero(y == np.minimum.accumulate(y)):
        print(f"evaluation {index + 1:3}: {y[index]:9.5f} at {X[index].round(3)}")
    print(f"distance from the minimum value: {y.min() - BRANIN_MINIMUM:.1e}")


if __name__ == "__main__":
    main()
