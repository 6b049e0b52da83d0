"""The group lasso with p = 2. The rkspaces times include the Gram matrix; the peers are given it."""

import runpy
import time
import timeit
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import rkspaces as rk

GAP = 1e-6
TIMEOUT_FACTOR = 300
PEERS, Peer, get_interpreter = map(
    runpy.run_path(str(Path(__file__).with_name("lasso_peers.py"))).get, ("PEERS", "Peer", "get_interpreter")
)


def generate_waves(n, d, outputs, frequency):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, d))
    return X, np.sin(X @ rng.normal(size=(d, outputs)) * frequency) + 0.1 * rng.normal(size=(n, outputs))


def generate_series():
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(0, 1, (2000, 1)), axis=0)
    return X, np.sin(2 * np.pi * X * rng.uniform(1, 4, 8) + rng.uniform(0, 6, 8)) + 0.1 * rng.normal(size=(2000, 8))


PROBLEMS = {
    "exponential 2,000 x 1 -> 8": (rk.Exponential(0.3), generate_series),
    "Gaussian 2,000 x 5 -> 10": (rk.Gaussian(0.7), partial(generate_waves, 2000, 5, 10, 1.5)),
    "Matern 4,000 x 3 -> 5": (rk.Matern(1.5, 0.7), partial(generate_waves, 4000, 3, 5, 2)),
    "digits 1,797 x 32 -> 32": (rk.Gaussian(1.5), lambda: np.hsplit(load_digits().data / 16, 2)),
}
problems = pytest.mark.parametrize("name", PROBLEMS)


def build_problem(name):
    """Return the space, X, the centered Y and reg_max."""
    kernel, generate_data = PROBLEMS[name]
    X, Y = generate_data()
    space = rk.RKBS(kernel)
    Y = Y - Y.mean(axis=0)
    return space, X, Y, space.reg_max(X, Y)


def compute_gap(D, Y, coef, reg):
    residual = Y - D @ coef
    primal = (residual**2).sum() / 2 + len(Y) * reg * np.linalg.norm(coef, axis=1).sum()
    dual = residual * min(1, len(Y) * reg / np.linalg.norm(D.T @ residual, axis=1).max())
    return 1 - (dual * (Y - dual / 2)).sum() / primal


def compute_function_gap(f, gram, Y):
    coef = np.zeros(Y.shape)
    coef[f.support] = f.coef
    return compute_gap(gram, Y, coef, f.reg)


@pytest.fixture
def peer(tmp_path, threads):
    def start_peer(name, D, Y, reg):
        if not get_interpreter(name):
            pytest.skip("needs ADELIE_PYTHON")
        return closing(Peer(name, tmp_path, D, Y, reg, threads))

    return start_peer


def measure_fit(run_benchmark, name, space, X, Y, reg_ratio):
    call = partial(space.fit, X, Y, space.reg_max(X, Y) / reg_ratio)
    f = run_benchmark(f"Sparse fit, {name}, reg_max/{reg_ratio:,}", "rkspaces", call)
    run_benchmark.notes.update(centers=len(f.centers), gap=compute_function_gap(f, space.kernel(X), Y))
    assert run_benchmark.notes["gap"] <= GAP


@pytest.mark.parametrize("reg_ratio", [100, 1000, 10_000])
@problems
def test_kernel_fit(run_benchmark, name, reg_ratio):
    measure_fit(run_benchmark, name, *build_problem(name)[:3], reg_ratio)


@pytest.mark.parametrize("reg_ratio", [100, 1000, 10_000])
def test_sarcos(run_benchmark, load_columns, reg_ratio):
    X, Y = ((a - a.mean(axis=0)) / a.std(axis=0) for a in load_columns("sarcos", "x_", "y_"))
    measure_fit(run_benchmark, "sarcos 4,449 x 21 -> 7", rk.RKBS(rk.Gaussian(5)), X, Y, reg_ratio)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", PEERS)
@problems
def test_kernel_fit_by_a_peer(run_benchmark, peer, name, implementation):
    """Halve the peer's tolerance, with warm starts, until the timeout. An interrupted run does not count."""
    space, X, Y, reg_max = build_problem(name)
    gram = space.kernel(X)
    gaps = [1.0]
    timeout = TIMEOUT_FACTOR * min(timeit.repeat(lambda: space.fit(X, Y, reg_max / 100), number=1, repeat=4))

    def reduce_tolerance(process):
        remaining_seconds = timeout
        with suppress(TimeoutError):
            while min(gaps) > GAP and len(gaps) < 60:
                start_time = time.perf_counter()
                coef = process.solve_lasso(0.5 ** len(gaps), warm=True, timeout=remaining_seconds)
                remaining_seconds -= time.perf_counter() - start_time
                gaps.append(compute_gap(gram, Y, coef, reg_max / 100))

    with peer(implementation, gram, Y, reg_max / 100) as process:
        run_benchmark(
            f"Sparse fit, {name}, reg_max/100", implementation, partial(reduce_tolerance, process), rounds=1, warmup=0
        )
    run_benchmark.notes["gap" if min(gaps) <= GAP else "stopped at a gap of"] = min(gaps)


@pytest.mark.parametrize("implementation", ["rkspaces", *PEERS])
def test_ordinary_design(run_benchmark, peer, implementation):
    """A peer is timed at the loosest of its tolerances, in steps of two, that gives the gap."""
    rng = np.random.default_rng(0)
    D = rng.normal(size=(500, 10_000))
    D[:, 1:] += 0.6 * D[:, :-1]
    Y = D[:, ::200] @ rng.normal(size=(50, 20)) + 3 * rng.normal(size=(500, 20))
    Y -= Y.mean(axis=0)
    reg = np.linalg.norm(D.T @ Y, axis=1).max() / 500 / 10
    title = "Group lasso, 500 x 10,000 -> 20, reg_max/10"
    if implementation == "rkspaces":
        coef = run_benchmark(title, implementation, lambda: rk.group_lasso(D, Y, reg), target=2).coef
    else:
        with peer(implementation, D, Y, reg) as process:
            tol = next(
                tol for tol in 0.5 ** np.arange(12, 40) if compute_gap(D, Y, process.solve_lasso(tol), reg) <= GAP
            )
            coef = run_benchmark(title, implementation, partial(process.solve_lasso, tol), warmup=0)
    assert compute_gap(D, Y, coef, reg) <= GAP


@pytest.mark.parametrize("implementation", ["rkspaces", "six cold fits"])
@problems
def test_path(run_benchmark, name, implementation):
    space, X, Y, reg_max = build_problem(name)
    title = f"Path of 50 values to reg_max/1,000, {name}"
    if implementation == "rkspaces":
        fits = run_benchmark(title, implementation, lambda: space.path(X, Y), target=1, rounds=2)
    else:
        fits = run_benchmark(
            title, implementation, lambda: [space.fit(X, Y, reg_max / 1000) for _ in range(6)], rounds=2, warmup=0
        )
    gram = space.kernel(X)
    assert max(compute_function_gap(f, gram, Y) for f in fits[::7]) <= GAP
