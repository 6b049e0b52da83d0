"""Linear-time products with kernels in one input, against their tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.series_cases import DEFINITE_KERNELS, LAYOUTS, make_normal_array, make_points

import rkspaces as rk
from rkspaces.kernels.products import multiply_atom, multiply_atom_gradient

ATOMS = {repr(atom): atom for kernel in [*DEFINITE_KERNELS.values(), rk.Step()] for atom, _ in kernel.terms}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ATOMS)
def test_semiseparable_product_matches_tile(name, layout, monkeypatch):
    atom = ATOMS[name]
    X = make_points(layout, 300)
    Z = make_points(layout, 400, seed=1)
    tile = atom.tile(X, Z)
    gradient_tile = atom.partials(X, Z, [((0,), ())]) if atom.differentiability > 1 else None
    monkeypatch.setattr(type(atom), "multiply_gram", None)
    for is_complex in False, True:
        coef = make_normal_array((400, 3), is_complex)
        values = make_normal_array((300, 1), is_complex)
        assert_allclose(multiply_atom(atom, X, Z, coef), tile @ coef, atol=1e-11)
        assert_allclose(multiply_atom(atom, X, Z, values, adjoint=True), tile.conj().T @ values, atol=1e-11)
        if gradient_tile is not None:
            assert_allclose(multiply_atom_gradient(atom, X, Z, coef), gradient_tile @ coef, atol=1e-10)


def test_semiseparable_product_accumulates_no_rounding_error_on_long_grid():
    x = np.arange(1 << 18)[:, None] / (1 << 18)
    unit_vector = np.eye(len(x), 1)
    for atom in rk.Exponential(0.7), rk.Matern(2.5, 0.7):
        assert_allclose(multiply_atom(atom, x, x, unit_vector), atom.tile(x, x[:1]), rtol=3e-13)
