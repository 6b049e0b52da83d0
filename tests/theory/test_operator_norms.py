"""Bounds on operator norms, against random directions."""

import numpy as np
import pytest

from rkspaces.theory.operator_norms import compute_norm_lower_bound, compute_norm_upper_bound


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("p", [1, 1.3, 2, 4, np.inf])
@pytest.mark.parametrize("dtype", [float, complex])
def test_norm_bounds_enclose_random_directions(dtype, p, dual):
    rng = np.random.default_rng(5)
    q = np.inf if p == 1 else 1 / (1 - 1 / p)
    order = q if dual else p
    blocks = rng.normal(size=(6, 3, 3, 6)).view(dtype)[..., :3]
    c = rng.normal(size=(3, 4000)).view(dtype)
    sampled = (np.linalg.norm(blocks @ c, order, axis=2).sum(axis=1) / np.linalg.norm(c, p, axis=0)).max(axis=1)
    lower = compute_norm_lower_bound(blocks, p, dual)
    upper = compute_norm_upper_bound(blocks, p, dual)
    assert (0.98 * sampled <= lower).all() and (np.maximum(sampled, lower) <= upper * (1 + 1e-12)).all()
    assert (upper < 1.5 * lower).all()
