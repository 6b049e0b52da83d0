"""The coupling of complete outputs under a fitted scalar kernel, by one amplitude for each principal component.

Where no value is missing, outputs gain from each other only by averaging their noise. In the eigenvectors of the Gram
matrix and the principal components, the likelihood and the leave-one-out residuals of every amplitude are explicit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..data.subsampling import sample_clustered_rows
from ..kernels.base import Kernel, Term, build_kernel
from ..records import Array
from ..solvers.likelihood.scales import center_targets
from .evidence import Candidate

SAMPLE_SIZE = 500
"""The rows whose Gram matrix is decomposed."""

AMPLITUDE_FACTORS = np.logspace(-6, 3, 46)
"""The candidate amplitudes of a component, relative to that of the scalar kernel."""

LIKELIHOOD_MARGIN = 0.5
"""A component takes the largest amplitude within this log likelihood of the best, since more rows may reveal signal."""

MIN_SQUARED_RESIDUAL = 1e-6
"""Relative to the noise variance. It keeps the whitening finite for an output that is constant on the sample."""

MAX_SQUARED_ERROR_RATIO = 0.99
MIN_Z_SCORE = 3.0
"""Coupling must lower the leave-one-out squared error to this fraction, and by this many standard errors."""


class Coupling(NamedTuple):
    """The coupled `candidate`, the ratio of its held-out RMSE to that of independent outputs, and if it `is_better`."""

    candidate: Candidate
    error_ratio: float
    is_better: bool


class _Spectrum(NamedTuple):
    """The `eigenvalues` and `eigenvectors` of a Gram matrix over the noise variance, apart from the intercept."""

    eigenvalues: Array
    eigenvectors: Array

    @classmethod
    def from_kernel(cls, kernel: Kernel, X: Array, root_weights: Array) -> _Spectrum:
        gram = kernel.compute_gram(X) * np.outer(root_weights, root_weights)
        intercept = root_weights / np.linalg.norm(root_weights)
        gram -= np.outer(intercept, intercept @ gram)
        gram -= np.outer(gram @ intercept, intercept)
        gram += (1 + 2 * gram.trace()) * np.outer(intercept, intercept)  # makes it the last eigenvector
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        return cls(np.maximum(eigenvalues[:-1], 0), eigenvectors[:, :-1])

    def compute_log_likelihoods(self, coordinates: Array) -> Array:
        """Return the log likelihood of each of `AMPLITUDE_FACTORS` for each column of `coordinates`."""
        variances = 1 + np.outer(AMPLITUDE_FACTORS, self.eigenvalues)
        return -(np.log(variances).sum(axis=1, keepdims=True) + (1 / variances) @ coordinates**2) / 2

    def compute_held_out_residuals(self, coordinates: Array, amplitudes: Array) -> Array:
        """Return the leave-one-out residuals of the columns with these `coordinates` and relative `amplitudes`."""
        precisions = 1 / (1 + np.outer(self.eigenvalues, amplitudes))
        return (self.eigenvectors @ (precisions * coordinates)) / (self.eigenvectors**2 @ precisions)


def couple_principal_components(shared: Candidate, problem: Problem) -> Coupling:
    """Couple the outputs of the fitted scalar `shared` candidate, on a `problem` whose outputs share their weights.

    The principal components are those of all rows. The evidence is that of `shared` plus the gain on a sample.
    """
    root_weights = np.sqrt(problem.entry_weights[:, :1])
    targets = center_targets(problem) * root_weights / shared.fitted_noise
    rows = sample_clustered_rows(problem, SAMPLE_SIZE)
    kernel = shared.kernel / float(shared.fitted_noise[0]) ** 2
    spectrum = _Spectrum.from_kernel(kernel, problem.X[rows], root_weights[rows, 0])
    coordinates = spectrum.eigenvectors.T @ targets[rows]
    unit_amplitudes = np.ones(targets.shape[1])
    shared_squares = spectrum.compute_held_out_residuals(coordinates, unit_amplitudes) ** 2 + MIN_SQUARED_RESIDUAL
    noise_ratios = np.sqrt(shared_squares.mean(axis=0) / shared_squares.mean())

    whitened = targets / noise_ratios
    _, components = np.linalg.eigh(whitened.T @ whitened)
    component_coordinates = coordinates / noise_ratios @ components
    log_likelihoods = spectrum.compute_log_likelihoods(component_coordinates)
    plausible_mask = log_likelihoods >= log_likelihoods.max(axis=0) - LIKELIHOOD_MARGIN
    amplitudes = (plausible_mask * AMPLITUDE_FACTORS[:, None]).max(axis=0)
    residuals = spectrum.compute_held_out_residuals(component_coordinates, amplitudes) @ components.T
    relative_squares = shared_squares / shared_squares.mean(axis=0)
    row_gains = (relative_squares - (residuals * noise_ratios) ** 2 / shared_squares.mean(axis=0)).mean(axis=1)
    min_gain = max(1 - MAX_SQUARED_ERROR_RATIO, MIN_Z_SCORE * row_gains.std() / np.sqrt(len(rows)))

    loadings = noise_ratios[:, None] * components * np.sqrt(amplitudes)
    matrix = loadings @ loadings.T
    shared_log_likelihood = spectrum.compute_log_likelihoods(coordinates)[abs(np.log(AMPLITUDE_FACTORS)).argmin()]
    gain = log_likelihoods.max(axis=0).sum() - len(coordinates) * np.log(noise_ratios).sum()
    candidate = replace(
        shared,
        kernel=build_kernel([Term.from_values(atom, amplitude * matrix) for atom, amplitude in shared.kernel.summands]),
        noise=shared.fitted_noise * noise_ratios,
        has_principal_components=True,
        evidence=shared.evidence + float(gain - shared_log_likelihood.sum()),
    )
    return Coupling(candidate, float(np.sqrt(1 - row_gains.mean())), bool(row_gains.mean() > min_gain))
