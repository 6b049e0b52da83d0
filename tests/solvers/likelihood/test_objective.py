import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.likelihood_cases import CASES, compute_dense_likelihood, sample_process

from rkspaces.data.training import build_problem
from rkspaces.solvers.likelihood.hyperparameters import Hyperparameters
from rkspaces.solvers.likelihood.initialization import select_starts
from rkspaces.solvers.likelihood.objective import Likelihood


@pytest.mark.parametrize(
    "data", ["plain", "tied", "few missing", "many missing", "row weights", "entry weights", "complex"]
)
@pytest.mark.parametrize("name", CASES)
def test_likelihood_matches_dense_value_and_finite_differences(name, data):
    kernel, d, output_count = CASES[name]
    rng = np.random.default_rng(1)
    n = 90 if "series" in name else 24
    X, Y = sample_process(kernel, n, d, output_count)
    weights = {"row weights": rng.uniform(1, 3, (n, 1)), "entry weights": rng.uniform(1, 3, Y.shape)}.get(data)
    Y[: {"few missing": 1, "many missing": 15}.get(data, 0), -1] = np.nan
    Y = Y + 1j * Y[::-1] if data == "complex" else Y
    intercept = data != "plain"
    problem = build_problem(X, Y, weights, intercept)
    likelihood = Likelihood(Hyperparameters(kernel, problem, 1 if data == "tied" else output_count, [], {}), problem)
    x = select_starts(likelihood)[0]
    x = x + 0.05 * rng.normal(size=len(x))
    evaluation = likelihood(x)
    noise = np.sqrt(evaluation.model.noise_variances / (1 if weights is None else weights))
    assert_allclose(
        -evaluation.value, compute_dense_likelihood(evaluation.model.kernel, noise, X, Y, intercept), rtol=1e-9
    )
    assert_allclose(likelihood.hyperparameters.encode_model(evaluation.model), x, atol=1e-3)
    information = evaluation.compute_information()
    assert np.linalg.eigvalsh(information)[0] > -1e-9 * abs(information).max()
    for direction in rng.normal(size=(2, len(x))):
        up, down = (likelihood(x + h * direction).value for h in (1e-5, -1e-5))
        assert_allclose(evaluation.compute_gradient() @ direction, (up - down) / 2e-5, rtol=2e-5, atol=1e-5)
