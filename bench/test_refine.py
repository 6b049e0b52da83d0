"""Refining a fit against a refit in SciPy, and the refinement paper's experiments."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import cho_factor, cho_solve

import rkspaces as rk

EXAMPLES = Path(__file__).parent.parent / "examples"
N = 3000
REG = 1e-4


def generate_problem():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, N)
    Y = abs(X[:, None] - rng.uniform(-1, 1, 4)) + 0.1 * rng.normal(size=(N, 4))
    A, B = (root @ root.T + np.eye(4) for root in rng.normal(size=(2, 4, 4)))
    return X, Y, A, B


def build_channel_matrices(kernel, X, A):
    values, vectors = np.linalg.eigh(A)
    gram = kernel(X)
    return [value * gram + N * REG * np.eye(N) for value in values], vectors


def predict_with_scipy(kernel, X, Y, A, B, queries):
    """Predict with the fit of kernel * A + Polynomial(3) * B in SciPy, solving for the cubic's coefficients."""
    matrices, vectors = build_channel_matrices(kernel, X, A)
    mixing = np.kron(vectors.T @ np.linalg.cholesky(B), np.diag(np.sqrt([1, 3, 3, 1])))
    rhs = np.column_stack([np.vander(X, 4, increasing=True), Y @ vectors])
    solved = [cho_solve(cho_factor(matrix), rhs) for matrix in matrices]
    inner = np.eye(16)
    right = np.zeros(16)
    for channel, solution in enumerate(solved):
        rows = mixing[4 * channel : 4 * channel + 4]
        inner += rows.T @ rhs[:, :4].T @ solution[:, :4] @ rows
        right += rows.T @ rhs[:, :4].T @ solution[:, 4 + channel]
    cubic = (mixing @ np.linalg.solve(inner, right)).reshape(4, 4)
    coef = np.column_stack(
        [solution[:, 4 + channel] - solution[:, :4] @ cubic[channel] for channel, solution in enumerate(solved)]
    )
    return kernel(queries, X) @ coef @ vectors.T @ A + np.vander(queries, 4, increasing=True) @ cubic.T @ vectors.T


@pytest.mark.parametrize("implementation", ["rkspaces", "four SciPy Cholesky solves"])
@pytest.mark.parametrize("length_scale", [1.0, 0.1, 0.03, 0.003])
def test_refine_adds_cubic(run_benchmark, implementation, length_scale):
    X, Y, A, B = generate_problem()
    kernel = rk.Gaussian(length_scale)
    title = f"refine Gaussian({length_scale:g}) * A by a cubic times a matrix, n = 3,000, T = 4"
    if implementation != "rkspaces":
        matrices, vectors = build_channel_matrices(kernel, X, A)
        rhs = (Y @ vectors).T

        def solve_channels():
            factors = (cho_factor(matrix, check_finite=False) for matrix in matrices)
            return [cho_solve(factor, rhs_column, check_finite=False) for factor, rhs_column in zip(factors, rhs)]

        assert_allclose(
            matrices[0] @ run_benchmark(title, implementation, solve_channels, target=15, rounds=2)[0],
            rhs[0],
            atol=1e-8,
        )
        return
    f = rk.RKHS(kernel * A).fit(X, Y, REG)
    G = kernel * A + rk.Polynomial(3) * B
    queries = np.linspace(-1, 1, 200)
    refined = run_benchmark(title, implementation, lambda: f.refine(G, rk.Box(-1, 1)), target=15, rounds=5)
    run_benchmark.notes["solver"] = f.report.solver
    for fresh in rk.RKHS(G).fit(X, Y, REG)(queries), predict_with_scipy(kernel, X, Y, A, B, queries):
        assert_allclose(refined(queries), fresh, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("number", "low", "high"), [(1, 0.009, 0.015), (2, 0.03, 0.06)])
def test_experiment(run_benchmark, number, low, high):
    example = runpy.run_path(str(EXAMPLES / "refinement_experiments.py"))
    experiment = example["EXPERIMENTS"][number - 1]
    title = f"refinement paper, experiment {number}"
    errors = run_benchmark(title, "rkspaces", lambda: example["simulate_errors"](experiment), rounds=1, warmup=0)
    gain = np.nanmean(example["compute_gains"](experiment, errors), axis=2).mean()
    run_benchmark.notes.update(
        {"mean gain": f"{gain:.4f}", "paper": f"{example['UNIT'] * np.mean(experiment.means):.4f}"}
    )
    assert low <= gain <= high
