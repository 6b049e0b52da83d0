"""The logarithmic transform of the targets, and the moments of its inverse."""

from dataclasses import replace

import numpy as np

from ..data.conversion import check_entries
from ..data.problem import Problem
from ..records import Array


def transform_targets(problem: Problem) -> Problem:
    """Return `problem` with the logarithms of its targets, which must be positive where they are observed."""
    observed_mask = problem.entry_weights > 0
    invalid_mask = observed_mask & (problem.Y <= 0)
    if invalid_mask.any():
        row = int(np.argmax(invalid_mask.any(axis=1)))
        requirement = 'target_transform="log" requires positive values'
        check_entries(invalid_mask[[row]], problem.Y[[row]], "y", requirement, problem.rows[row], problem.output_names)
    return replace(problem, Y=np.log(np.where(observed_mask, problem.Y, 1)))


def compute_lognormal_std(mean: Array, std: Array) -> Array:
    """Return the standard deviation of exp(Z) for a normal Z with this `mean` and `std`."""
    return np.exp(mean + std**2 / 2) * np.sqrt(np.expm1(std**2))


def compute_lognormal_covariance(mean: Array, covariance: Array) -> Array:
    """Return the covariance matrix of exp(Z) for a normal vector Z with this `mean` and `covariance`."""
    expectations = np.exp(mean + covariance.diagonal() / 2)
    return np.outer(expectations, expectations) * np.expm1(covariance)
