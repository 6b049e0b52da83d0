"""The posterior covariance of a fit by `reg`, from one dense bordered system."""

import numpy as np
from scipy.sparse.csgraph import connected_components


def compute_expected_covariance(kernel, X, Y, shift, weights, intercept, Z):
    """Return the covariance at `Z`, with the maximum-likelihood amplitude of each group of coupled outputs."""
    row_count, output_count = Y.shape

    def compute_gram(left, right):
        return np.kron(kernel(left, right), np.eye(output_count)) if kernel.is_scalar else kernel(left, right)

    weights = np.where(np.isnan(Y), 0, 1 if weights is None else np.reshape(weights, (row_count, -1))).ravel()
    observed_mask = weights > 0
    gram = compute_gram(X, X)
    border = np.eye(output_count)[:, np.broadcast_to(intercept, output_count)]
    constants = np.tile(border, (row_count, 1))[observed_mask]
    noisy_gram = gram[np.ix_(observed_mask, observed_mask)] + np.diag(shift / weights[observed_mask])
    matrix = np.block([[noisy_gram, constants], [constants.T, np.zeros((border.shape[1],) * 2)]])
    targets = Y.ravel()[observed_mask]
    coef = np.linalg.solve(matrix, np.r_[targets, np.zeros(border.shape[1])])[: len(targets)]

    adjacency = gram.reshape(row_count, output_count, row_count, output_count).any(axis=(0, 2))
    labels = connected_components(adjacency)[1]
    entry_labels = np.tile(labels, row_count)[observed_mask]
    degrees_of_freedom = np.bincount(entry_labels) - np.bincount(labels, border.sum(axis=1))
    amplitudes = np.bincount(entry_labels, (targets.conj() * coef).real) / degrees_of_freedom
    scales = np.tile(np.sqrt(amplitudes[labels]), len(Z))

    cross = np.hstack([compute_gram(Z, X)[:, observed_mask], np.tile(border, (len(Z), 1))])
    return np.outer(scales, scales) * (compute_gram(Z, Z) - cross @ np.linalg.solve(matrix, cross.conj().T))
