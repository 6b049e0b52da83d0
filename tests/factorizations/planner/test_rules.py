"""The solver that the planner selects, against the choices of release 0.1.0 in solvers_0_1_0.csv."""

import csv
from copy import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkspaces as rk
from rkspaces.factorizations.base import Capability, Factorization, LinearSolution, UnsupportedWorkloadError
from rkspaces.factorizations.planner import (
    DEFAULT_COST_MODEL,
    LIKELIHOOD_WORKLOAD,
    CostModel,
    Workload,
    factorize_system,
    plan_factorization,
    rules,
)
from rkspaces.factorizations.planner.request import Rule
from rkspaces.factorizations.reductions import ReductionCache
from rkspaces.factorizations.system import System

COUPLING = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, 0.3], [0.1, 0.3, 0.5]])
KERNELS = {
    "gaussian": rk.Gaussian(0.5),
    "narrow gaussian": rk.Gaussian(0.002),
    "matern": rk.Matern(1.5, 0.5),
    "polynomial": rk.Polynomial(2),
    "matern * A": rk.Matern(1.5, 0.5) * COUPLING,
    "matern * A + trend": rk.Matern(1.5, 0.5) * COUPLING + rk.Polynomial(1) * np.diag([1.0, 2.0, 3.0]),
    "matern * A8": rk.Matern(1.5, 0.5) * (np.diag(np.arange(1.0, 9)) + 0.5),
    "coupled sum": rk.Matern(1.5, 0.5) * COUPLING + rk.Exponential() * np.diag([1.0, 2.0, 3.0]),
}
RECORDED_ROWS = list(csv.DictReader(Path(__file__).with_name("solvers_0_1_0.csv").read_text().splitlines()))


def make_system(kernel_name, n, d, output_count=1, missing_fraction=0.0, reg=1e-3):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, d))
    noise = np.full((n, output_count if missing_fraction else 1), reg * n)
    noise[rng.random(noise.shape) < missing_fraction] = np.inf
    return System(KERNELS[kernel_name], X, output_count, noise)


@pytest.mark.parametrize("row", RECORDED_ROWS, ids=lambda row: "-".join(list(row.values())[:7]))
def test_factorize_system_selects_recorded_solver(row):
    sizes = [int(row[name]) for name in ("n", "d", "output_count")]
    system = make_system(row["kernel"], *sizes, float(row["missing_fraction"]), float(row["reg"]))
    workloads = {"single_fit": Workload(), "reused": Workload(is_reused=True), "path": Workload(shift_count=20)}
    expected = {name: row[name] for name in workloads if row[name]}
    with rk.limits(memory=int(row["memory"])):
        actual = {name: factorize_system(system, workloads[name], ReductionCache()).name for name in expected}
    assert actual == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("matern", 100, 1), "DifferentiableCholesky"),
        (("matern", 101, 1), "SeriesFactorization"),
        (("matern", 101, 1, 3, 0.1), "PerOutputFactorization"),
        (("matern", 80, 2, 3), "SeparableFactorization"),
        (("matern", 80, 2, 3, 0.3), "PerOutputFactorization"),
        (("matern * A", 80, 2, 3), "SeparableFactorization"),
        (("matern * A", 80, 2, 3, 0.05), "SeparableMissingValueFactorization"),
        (("matern * A", 80, 2, 3, 0.6), "DifferentiableCholesky"),
        (("matern * A8", 80, 2, 8), "SeparableFactorization"),
        (("coupled sum", 80, 2, 3), "DifferentiableCholesky"),
        (("coupled sum", 80, 1, 3), "SeriesFactorization"),
    ],
    ids=str,
)
def test_likelihood_workload_selects_recorded_solver(arguments, expected):
    system = make_system(*arguments)
    factorization = factorize_system(system, LIKELIHOOD_WORKLOAD)
    assert type(factorization).__name__ == expected
    assert LIKELIHOOD_WORKLOAD.required_capabilities <= factorization.capabilities
    matrix = system.compute_observed_gram() + np.diag(system.observed_noise)
    assert_allclose(factorization.compute_log_determinant(), np.linalg.slogdet(matrix).logabsdet, atol=1e-9)


@pytest.mark.parametrize("capability", Capability)
@pytest.mark.parametrize(
    "arguments",
    [("narrow gaussian", 1000, 1), ("gaussian", 1000, 1, 1, 0, 1e-10), ("gaussian", 1000, 2), ("matern * A", 90, 1, 3)],
    ids=str,
)
def test_factorize_system_provides_required_capability(arguments, capability):
    factorization = factorize_system(make_system(*arguments), Workload(capabilities=frozenset({capability})))
    assert capability in factorization.capabilities


def test_plan_factorization_refuses_capability_beyond_memory_limit():
    system = make_system("matern", 500, 2)
    with rk.limits(memory=1e6):
        with pytest.raises(UnsupportedWorkloadError, match=r"INVERSE_BLOCKS .* 2,000,000 bytes, .* memory limit"):
            plan_factorization(system, Workload(capabilities=frozenset({Capability.INVERSE_BLOCKS})))
        with pytest.raises(MemoryError, match="likelihood of 500 observations"):
            plan_factorization(system, LIKELIHOOD_WORKLOAD)


def test_plan_factorization_ignores_cache_for_few_shifts():
    system = make_system("matern", 300, 2)
    names = [plan_factorization(system, Workload(shift_count=count), ReductionCache()).name for count in (6, 7)]
    assert names == ["cholesky", "tridiagonal"]


def test_plan_factorization_skips_disabled_solver():
    system = make_system("matern", 300, 1)
    cost_model = replace(DEFAULT_COST_MODEL, disabled_solvers=frozenset({"series"}))
    assert plan_factorization(system, Workload()).name == "series"
    assert plan_factorization(system, Workload(), cost_model=cost_model).name == "cholesky"


def test_factorize_system_falls_back_if_construction_does_not_converge():
    system = make_system("matern * A", 150, 2, 3, missing_fraction=0.02)
    cost_model = CostModel(max_direct_order=0, min_iterations_per_cholesky=0, max_iteration_cost=np.inf)
    converged = factorize_system(system, Workload(), cost_model=cost_model)
    replaced = factorize_system(system, Workload(), cost_model=replace(cost_model, max_iterations=0))
    assert (converged.name, replaced.name) == ("kronecker conjugate gradients + gaps", "kronecker cholesky + gaps")


class JacobiFactorization(Factorization):
    """The approximation of a matrix by its diagonal."""

    name = "jacobi"
    capabilities = frozenset({Capability.DIRECT})

    def __init__(self, system):
        self.system = system

    def solve_system(self, rhs, *, tolerance=None):
        diagonal = self.system.compute_prior_variance(self.system.X) + self.system.noise
        return LinearSolution(rhs / diagonal[:, :, None])


def test_rule_without_exact_capability_is_selected_only_on_request(monkeypatch):
    rule = Rule("jacobi", JacobiFactorization.capabilities, lambda request: lambda: JacobiFactorization(request.system))
    monkeypatch.setattr(rules, "RULES", (rule, *rules.RULES))
    system = make_system("matern", 100, 2)
    assert factorize_system(system, Workload()).name == "cholesky"
    approximation = factorize_system(system, Workload(allow_approximation=True))
    expected = 1 - (KERNELS["matern"](system.X, system.X[:2]) ** 2).sum(axis=0) / 1.1
    assert_allclose(approximation.compute_schur_diagonal(system.X[:2])[:, 0], expected)
