# cython: language_level=3, boundscheck=False, wraparound=False
"""Two small algorithms on the Gram tiles, Schur updates and solver of rkspaces. Their loops hold no GIL."""
from libc.string cimport memcpy

from rkspaces.api cimport (
    Profile,
    cholesky_append,
    cholesky_remove,
    cholesky_solve,
    fill_tile,
    multiply_tile,
    solve_group_lasso,
)

import numpy as np


def forecast(kernel, const double[:, ::1] X, const double[:, ::1] Y, int window, double alpha):
    """Predict each row of Y by kernel ridge regression on the `window` rows before it, in O(window²) a row."""
    if len(X) != len(Y) or window < 1 or not alpha > 0:
        raise ValueError("X and Y need equally many rows, and window and alpha must be positive")
    cdef Profile profile = kernel.profile(X.shape[1])
    cdef int i
    cdef int size = 0
    cdef int outputs = Y.shape[1]
    cdef int failed = 0
    cdef double[:, ::1] factor = np.empty((window, window))
    cdef double[:, ::1] coef = np.empty((window, outputs))
    cdef double[:, ::1] predictions = np.zeros((len(Y), outputs))
    cdef double[::1] work = np.empty(2 * window + 2)
    with nogil:
        for i in range(X.shape[0]):
            if size:
                memcpy(&coef[0, 0], &Y[i - size, 0], size * outputs * sizeof(double))
                cholesky_solve(&factor[0, 0], window, size, &coef[0, 0], outputs)
                failed |= multiply_tile(
                    &profile.formula, &X[i, 0], 1, &X[i - size, 0], size, &coef[0, 0], outputs, &predictions[i, 0]
                )
            if size == window:
                cholesky_remove(&factor[0, 0], window, size, 0, &work[0])
                size -= 1
            failed |= fill_tile(&profile.formula, &X[i, 0], 1, &X[i - size, 0], size + 1, &factor[size, 0], window)
            factor[size, size] += alpha
            failed |= cholesky_append(&factor[0, 0], window, size, 1, 0, False, &work[0]) >= 0
            size += 1
    if failed:
        raise RuntimeError("out of memory, or alpha is too small for this kernel")
    return np.asarray(predictions)


def select_features(D, Y, double reg):
    """Return the coefficients that minimize |Y - D C|² / 2n + reg times the sum of the norms of C's rows."""
    cdef const double[:, ::1] normal = D.T @ D
    cdef const double[:, ::1] rhs = D.T @ Y
    cdef double[:, ::1] coef = np.zeros((rhs.shape[0], rhs.shape[1]))
    cdef double threshold = reg * len(D)
    cdef double tol = 1e-10
    cdef int status
    with nogil:
        status = solve_group_lasso(&normal[0, 0], &rhs[0, 0], coef.shape[0], coef.shape[1], threshold, tol, &coef[0, 0])
    if status:
        raise RuntimeError("rounding stopped the solver short of its accuracy")
    return np.asarray(coef)
