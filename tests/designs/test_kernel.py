"""The matrix-free and half-stored kernel designs, against full Gram matrices."""

import pytest
from numpy.testing import assert_allclose
from support.sparse_cases import KERNELS, MATERN, make_data

import rkspaces as rk
from rkspaces import RKBS
from rkspaces.data.training import build_problem
from rkspaces.designs.planner import plan_design


def test_matrix_free_design_matches_stored_design():
    X, Y, _ = make_data(300)
    with rk.limits(memory=2e6):
        matrix_free = RKBS(MATERN).fit(X, Y, 1e-2, tol=1e-10)
    assert_allclose(matrix_free(X), RKBS(MATERN).fit(X, Y, 1e-2, tol=1e-10)(X), atol=1e-6)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("kernel", "n"), [("scalar", 700), ("complex matrix", 650), ("repeated gradient", 210)])
def test_half_stored_design_matches_kernel_adjoint(kernel, n, threads, monkeypatch):
    monkeypatch.setattr("rkspaces.designs.half_gram.TASK_ENTRY_COUNT", 50_000)
    X, Y, _ = make_data(n)
    with rk.limits(threads=threads):
        design = plan_design(KERNELS[kernel], build_problem(X, Y))
        assert type(design).__name__ == "HalfStoredDesign"
        assert_allclose(design.apply_adjoint(Y), KERNELS[kernel].apply_adjoint(X, X, Y), atol=1e-9)
