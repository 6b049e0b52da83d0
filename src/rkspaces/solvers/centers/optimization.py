"""Optimization of the center locations, with the coefficients eliminated (variable projection)."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from ..._progress import track_progress
from ...kernels.base import Kernel, LengthScale, find_category_columns
from ...kernels.radial import Radial
from ...linalg.blas import get_routine, multiply_matrices
from ...linalg.cholesky import solve_cholesky
from ...linalg.decompositions import compute_qr, solve_triangular
from ...records import Array
from .decomposition import Decomposition

MIN_JITTER = 1e-20
MAX_JITTER = 1e-2
"""The range of the ridge penalty on each coefficient, relative to the squared norm of its column."""

JITTER_FRACTION_PER_COEFFICIENT = 1.5
MAX_JITTER_FRACTION = 0.25
"""The jitter's fraction of the objective is about the coefficients per observation, as at the evidence's maximum."""

JITTER_ITERATIONS = 4
"""The fixed-point iterations that initialize the jitter."""

MIN_NORMAL_RCOND = 1e-10
"""Below this reciprocal condition number the normal equations are too inaccurate, and QR is used."""

STEPS_PER_LENGTH_SCALE = 3
"""L-BFGS starts with a step of unit length, which should move a center by a fraction of a length scale."""

DIFFERENCE_STEP = 1e-5
MIN_DIFFERENCE_ULPS = 64
"""The central-difference step, relative to the step unit, and its minimum in units of the last place."""

SENSITIVITY_SAMPLE_SIZE = 100
SENSITIVITY_STEP = 1e-4
"""An input map is differenced at this many points, with this fraction of each input's standard deviation."""

LBFGS_OPTIONS = {"ftol": 1e-8, "gtol": 0, "maxcor": 20}
EVALUATIONS_PER_ITERATION = 2
EXTRA_EVALUATION_COUNT = 20
"""The limit on objective evaluations, which allows for one long line search."""


class ObjectiveValue(NamedTuple):
    """The `value`, the part of it that is the `jitter_penalty`, and the (m, d) `gradient` by the centers."""

    value: float
    jitter_penalty: float
    gradient: Array


class CenterObjective:
    """The weighted sum of squares plus `shift` ||f||², minimized over the coefficients, as a function of the centers.

    `step_units` holds a typical step for each input, and `box` the lower and upper bounds of the centers.
    """

    def __init__(
        self, decomposition: Decomposition, centers: Array, shift: float, step_units: Array, box: tuple[Array, Array]
    ) -> None:
        self.decomposition = decomposition
        self.shift = shift
        self.step_units = step_units
        self.box = box
        squared_gram = abs(decomposition.compute_gram(decomposition.X, centers)) ** 2
        self.jitter_scales = []
        for group in decomposition.groups:
            squared_norms = group.root_weights.reshape(-1) ** 2 @ squared_gram
            mean_norms = squared_norms.reshape(len(centers), -1).mean(axis=0)
            self.jitter_scales.append(np.tile(np.where(mean_norms > 0, mean_norms, 1), len(centers)))

    def __call__(self, Z: Array, jitter: float) -> ObjectiveValue:
        """Evaluate the objective at the centers `Z`, with the relative ridge penalty `jitter` on the coefficients."""
        decomposition = self.decomposition
        X = decomposition.X
        gram = decomposition.compute_gram(X, Z)
        penalty = self.shift * decomposition.compute_gram(Z, Z) if self.shift else None
        value = np.finfo(float).tiny
        jitter_penalty = 0.0
        coefs = []
        residuals = []
        for group, jitter_scales in zip(decomposition.groups, self.jitter_scales):
            design = group.whiten_columns(gram)
            coef = _solve_coefficients(design, group.targets, penalty, jitter * jitter_scales)
            residual = multiply_matrices(design, coef) - group.targets
            value += (abs(residual) ** 2).sum()
            jitter_penalty += jitter * jitter_scales @ (abs(coef) ** 2).sum(axis=1)
            if penalty is not None:
                value += (coef.conj() * multiply_matrices(penalty, coef)).sum().real
            coefs.append(coef.reshape(len(Z), -1))
            residuals.append((residual * group.root_weights.reshape(-1, 1)).reshape(len(X), -1))
        coef = np.hstack(coefs)
        sources = np.hstack(residuals)
        if self.shift:
            X = np.vstack([X, Z])
            sources = np.vstack([sources, self.shift * coef])
        jacobian = self._compute_adjoint_jacobian(X, Z, sources)
        gradient = 2 * np.einsum("jt,jta->ja", coef.conj(), jacobian).real
        return ObjectiveValue(value + jitter_penalty, jitter_penalty, gradient)

    def _compute_adjoint_jacobian(self, X: Array, Z: Array, sources: Array) -> Array:
        """Return the derivative of sum_i K(x_i, z)* sources_i at each z, by differences if the kernel has none."""
        kernel = self.decomposition.kernel
        if kernel.is_hermitian and all(atom.differentiability > 1 for atom, _ in kernel.terms):
            return kernel.compute_jacobian(Z, X, sources)
        min_steps = MIN_DIFFERENCE_ULPS * np.spacing(abs(Z).max(axis=0))
        steps = np.maximum(DIFFERENCE_STEP * self.step_units, min_steps)
        derivatives = []
        for axis, step in enumerate(np.diag(steps)):
            upper = np.clip(Z + step, *self.box)
            lower = np.clip(Z - step, *self.box)
            distances = (upper - lower)[:, axis, None]
            difference = kernel.apply_adjoint(X, upper, sources) - kernel.apply_adjoint(X, lower, sources)
            derivatives.append(difference / np.where(distances, distances, 1))
        return np.stack(derivatives, axis=2)


def _solve_coefficients(design: Array, targets: Array, penalty: Array | None, jitter: Array) -> Array:
    """Minimize |design C - targets|² + trace C* (penalty + diag(jitter)) C, by the normal equations or by QR."""
    normal = get_routine("syrk", design)(1.0, design.T).conj() + np.diag(jitter)
    if penalty is not None:
        normal = normal + penalty
    upper, status = get_routine("potrf", normal)(normal)
    if not status:
        rcond, _ = get_routine("pocon", upper)(upper / np.sqrt(normal.diagonal().real), 1.0)
        if rcond > MIN_NORMAL_RCOND:
            return solve_cholesky(upper.conj().T, multiply_matrices(design.conj().T, targets))
    penalty_rows = np.diag(np.sqrt(jitter))
    if penalty is not None:
        values, vectors = np.linalg.eigh(penalty)
        penalty_root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.conj().T
        penalty_rows = np.vstack([penalty_rows, penalty_root])
    padded_rows = np.pad(penalty_rows, ((0, 0), (0, targets.shape[1])))
    augmented = np.vstack([np.hstack([design, targets]), padded_rows])
    _, triangle = compute_qr(augmented, mode="raw", overwrite_a=True)
    order = len(jitter)
    return solve_triangular(triangle[:order, :order], triangle[:order, order:])


def _compute_mapped_scales(scale: LengthScale, X: Array, std: Array) -> Array:
    """Return the step in each input that moves the image of a typical point by the length `scale`; inf if none does."""
    sample = X[:: len(X) // SENSITIVITY_SAMPLE_SIZE + 1]
    images = scale.transform_points(sample)
    steps = SENSITIVITY_STEP * std
    distances = [
        np.median(np.linalg.norm((scale.transform_points(sample + step) - images) / scale.value, axis=1))
        for step in np.diag(steps)
    ]
    return np.divide(steps, distances, out=np.full(len(steps), np.inf), where=np.greater(distances, 0))


def _compute_input_scales(kernel: Kernel, X: Array) -> Array:
    """Return the shortest length scale along each input, or the standard deviation if the kernel has none for it."""
    std = (X - X[0]).std(axis=0)
    std = np.where(std > 0, std, 1)
    min_scales = np.full(X.shape[1], np.inf)
    for atom, _ in kernel.terms:
        for scale in atom.get_length_scales().values():
            if isinstance(scale.atom, Radial):
                input_scales = _compute_mapped_scales(scale, X, std) if scale.transforms else scale.value
                min_scales = np.minimum(min_scales, input_scales)
    return np.where(min_scales < np.inf, min_scales, std)


def _initialize_jitter(objective: CenterObjective, centers: Array) -> tuple[float, float]:
    """Return the jitter penalty's target fraction of the objective, and the jitter that attains it at `centers`."""
    groups = objective.decomposition.groups
    observation_count = sum(np.count_nonzero(group.root_weights) * len(group.scales) for group in groups)
    output_count = sum(len(group.outputs) for group in groups)
    fraction = JITTER_FRACTION_PER_COEFFICIENT * len(centers) * output_count / observation_count
    fraction = min(fraction, MAX_JITTER_FRACTION)
    jitter = MIN_JITTER
    for _ in range(JITTER_ITERATIONS):
        value, jitter_penalty, _ = objective(centers, jitter)
        if jitter_penalty:
            jitter = np.clip(jitter * fraction * value / jitter_penalty, MIN_JITTER, MAX_JITTER)
    return fraction, jitter


def optimize_centers(decomposition: Decomposition, centers: Array, shift: float, max_iter: int) -> tuple[Array, int]:
    """Minimize the logarithm of the objective by L-BFGS, and return the best centers and the iteration count.

    Centers stay in the bounding box of the data unless the kernel is stationary, and keep their categories.

    Without a penalty, centers form close pairs with large opposite coefficients, which stalls the search and fits the
    noise. So if `shift` is 0, the logarithm of a jitter is optimized with them, such that its penalty is a fixed
    fraction of the objective.
    """
    X = decomposition.X
    kernel = decomposition.kernel
    step_units = _compute_input_scales(kernel, X) / STEPS_PER_LENGTH_SCALE
    margin = np.inf if all(atom.stationary for atom, _ in kernel.terms) else 0.0
    category_mask = np.isin(np.arange(X.shape[1]), find_category_columns(kernel, X.shape[1]))
    lower = np.where(category_mask, centers, X.min(axis=0) - margin)
    upper = np.where(category_mask, centers, X.max(axis=0) + margin)
    objective = CenterObjective(decomposition, centers, shift, step_units, (lower, upper))
    jitter_fraction = 0.0
    initial_jitter = MIN_JITTER
    if not shift:
        jitter_fraction, initial_jitter = _initialize_jitter(objective, centers)
    best_centers = centers
    best_score = np.inf

    def encode_variables(jitter: float, Z: Array) -> Array:
        return np.r_[np.log(jitter / initial_jitter), ((Z - centers) / step_units).reshape(-1)]

    def compute_score(x: Array) -> tuple[float, Array]:
        nonlocal best_centers, best_score
        Z = np.clip(centers + x[1:].reshape(centers.shape) * step_units, lower, upper)
        value, jitter_penalty, gradient = objective(Z, initial_jitter * np.exp(x[0]))
        score = float(np.log(value) - jitter_fraction * x[0])
        if score < best_score:
            best_centers = Z
            best_score = score
        jitter_gradient = jitter_penalty / value - jitter_fraction
        return score, np.r_[jitter_gradient, (gradient * step_units / value).reshape(-1)]

    max_evaluations = EVALUATIONS_PER_ITERATION * max_iter + EXTRA_EVALUATION_COUNT
    with track_progress("Moving centers", max_iter) as progress:
        result = minimize(
            compute_score,
            np.zeros(1 + centers.size),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(encode_variables(MIN_JITTER, lower), encode_variables(MAX_JITTER, upper)),
            options=LBFGS_OPTIONS | {"maxiter": max_iter, "maxfun": max_evaluations},
            callback=lambda _: progress.advance(),
        )
    return best_centers, int(result.nit)
