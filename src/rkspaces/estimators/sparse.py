"""Sparse kernel regression for raw data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._checks import check_count, check_number
from ..data.problem import Problem
from ..data.subsampling import sample_rows
from ..data.training import TrainingData
from ..designs.markov import is_markov
from ..designs.series import is_semiseparable
from ..kernels.base import Kernel, Term, build_kernel
from ..kernels.matrices import is_semidefinite
from ..kernels.radial import Matern
from ..records import Array
from ..solvers.lasso.model import SparseModel
from ..solvers.likelihood.scales import check_target_scales
from ..spaces.rkhs_checks import check_definite
from ..spaces.sparse_function import build_sparse_function
from .base import KernelRegressor, check_auto_flag
from .block_validation import select_model
from .kernel_search import RobustOption
from .model_selection import SelectedModel, SelectionOptions, average_outputs
from .sparse_check import RidgeReference
from .sparse_path import BoundedPath, Method, PathChoice, RefitOption
from .training import build_observations, build_training_set, compute_output_scales, materialize_splits

MIN_DEFAULT_CENTERS = 20
MAX_DEFAULT_CENTERS = 1_500
"""The default `max_centers` is half of the rows within this range. A Markov kernel has no upper limit."""

MAX_COUPLED_COEFFICIENTS = 1_500
"""The largest number of centers times outputs for which the default kernel is matrix-valued."""

MAX_SMOOTH_SERIES_LENGTH = 200
"""A series of more length scales than this needs so many centers that only the exponential kernel is affordable."""

SEPARATION_THRESHOLD = 0.1
"""The fraction of the variance that a shared kernel must leave unexplained before separate kernels are tried."""

MIN_RELATIVE_EIGENVALUE = 1e-8
"""Keeps the square root of the outputs' covariance invertible."""

MAX_CANDIDATE_PAIRS = 1e8
MIN_CANDIDATES_PER_CENTER = 2
"""The limit on rows times candidates, which a round of the solver evaluates unless its cost is linear."""

DEFAULT_RELATIVE_ALPHA = 1e-3
"""The penalty, relative to the smallest that keeps no center, if there are too few rows to validate."""


class RKBSRegressor(KernelRegressor):
    """Fit kernel regression on a few centers that all outputs share, selected by the group lasso.

    Parameters
    ----------
    kernel : Kernel, optional
        Used as given, on the raw inputs. The default is selected as by `RKHSRegressor`. For coupled outputs, it is
        multiplied by the square root of their covariance.
    alpha : float, optional
        The penalty, as for `MultiTaskLasso` on the Gram matrix. By default it is selected by cross-validation, for
        standardized outputs unless the kernel is matrix-valued. The default kernel is scaled so that 1 keeps no center.
    fit_intercept : bool, default True
        Whether to fit an unpenalized constant for each output.
    p : float, default 2.0
        The exponent of the norm of each center's coefficients, from 1 to infinity.
    max_centers : int, optional
        The penalty is raised until at most this many centers are kept. If both this and `alpha` are None, it is half
        of the rows, from 20 to 1,500. In one input, a first-order Markov kernel such as `Exponential` may exceed 1,500.
    refit : bool or "auto", default "auto"
        Whether to refit the coefficients of the selected centers without a penalty. "auto" does so if `alpha` is
        being selected, `y` has no missing values, and the validation error is lower. If `max_centers` limits the fit,
        or the fit is far worse than the ridge model, it also tries the centers of `rk.compress`.
    cv : int, splitter or iterable of (train, test) pairs, optional
        The validation scheme. The default is five folds, which keep near-duplicates together, and spatial blocks if
        the rows lie along tracks.
    tol : float, default 1e-6
        The relative duality gap of the group lasso.
    learn_kernel : bool, default False
        Whether to fit the parameters of a given `kernel`, which must be positive semi-definite, by maximum likelihood.
    robust : bool or "auto", default "auto"
        Whether the noise is heavy-tailed, so that outliers are downweighted. "auto" decides by the evidence and the
        held-out errors. It is off if both `kernel` and `alpha` are given, or if `kernel` is not positive semi-definite.

    Attributes
    ----------
    function_ : SparseFunction
        The model in the units of the data, with `centers`, `support`, `jacobian`, `save` and a `report`.
    kernel_ : Kernel
        The kernel of `function_`.
    alpha_ : float
        The penalty that was used.
    method_ : {"lasso", "refit", "greedy"}
        How the centers and their coefficients were obtained.
    selection_ : ModelSelection or None
        The candidates, their scores and the selected terms, as for `RKHSRegressor`.
    n_features_in_ : int
        The number of inputs, d.
    feature_names_in_ : ndarray of shape (d,)
        The column names of `X`, if they are all strings.

    Notes
    -----
    Each round of the solver costs O(n c) kernel evaluations for c candidates, at most about 1e8, plus O(n s²) for s
    centers. Validation follows a path of up to 29 penalties on up to five folds.

    Examples
    --------
    >>> import numpy as np
    >>> from rkspaces.estimators import RKBSRegressor
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> model = RKBSRegressor(max_centers=8).fit(X, np.sin(X[:, 0]))
    >>> len(model.function_.centers) <= 8
    True
    >>> model.predict([[1.0]]).round(2)
    array([0.84])
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        alpha: float | None = None,
        fit_intercept: bool = True,
        p: float = 2.0,
        max_centers: int | None = None,
        refit: RefitOption = "auto",
        cv: Any = None,
        tol: float = 1e-6,
        *,
        learn_kernel: bool = False,
        robust: RobustOption = "auto",
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.p = p
        self.max_centers = max_centers
        self.refit = refit
        self.cv = cv
        self.tol = tol
        self.learn_kernel = learn_kernel
        self.robust = robust

    def _compute_attributes(self, kernel: Kernel | None, data: TrainingData) -> dict[str, Any]:
        p = check_number(self.p, "p", 1, ends="[]")
        tol = check_number(self.tol, "tol")
        alpha = None if self.alpha is None else check_number(self.alpha, "alpha")
        max_centers = math.inf if self.max_centers is None else check_count(self.max_centers, "max_centers")
        refit = check_auto_flag(self.refit, "refit")
        learn_kernel, robust = self._check_selection_options(kernel)
        if kernel is not None and (learn_kernel or robust is True):
            check_definite(kernel, data.problem.X)
        elif kernel is not None and not _is_covariance(kernel, data.problem.X.shape[1]):
            robust = False
        learns_kernel = learn_kernel or kernel is None
        is_given = kernel is not None and alpha is not None
        cv = materialize_splits(self.cv)
        training = None
        scales = np.ones(data.problem.Y.shape[1])
        selected = None
        if learns_kernel or robust or not is_given:
            training = build_training_set(data, cv)
            observations = build_observations(data.problem)
            scales = compute_output_scales(observations, kernel)
            check_target_scales(scales, observations)
            if learns_kernel or robust:
                options = _plan_selection(observations, max_centers, robust)
                selected = select_model(observations, training, scales, kernel, options, learns_kernel=learns_kernel)
        if selected is not None and selected.is_robust:
            data = data._replace(problem=replace(observations, weights=selected.problem.weights))
            training = build_training_set(data, cv)
        if selected is not None and learns_kernel:
            kernel = _convert_to_dictionary(selected, max_centers) if kernel is None else selected.normalize_kernel()
        assert kernel is not None
        attributes = {"selection_": None if selected is None else selected.summarize_selection(selected.noise * scales)}
        if alpha is not None and is_given:
            choice = PathChoice("refit" if refit is True else "lasso", alpha)
            model, alpha = BoundedPath(kernel, p, data.problem, None, tol).fit_model(choice, max_centers)
            function = build_sparse_function(model, data.problem)
            return attributes | {"function_": function, "alpha_": alpha, "method_": choice.method}

        if self.kernel is not None and not kernel.is_scalar:  # a matrix-valued kernel relates the units of the outputs
            scales = np.ones(len(scales))
        assert training is not None
        training = training.divide_targets(scales)
        problem = training.problem
        center_budget = _plan_center_budget(problem, max_centers, is_linear=_has_markov_solver(kernel, problem))
        path = BoundedPath(kernel, p, problem, _sample_candidate_rows(kernel, problem, center_budget), tol)
        reference = None
        is_automatic = self.kernel is None and alpha is None and refit == "auto"
        if is_automatic and selected is not None and selected.trials and not training.holds_out_blocks:
            reference = RidgeReference(selected, int(min(center_budget, MAX_DEFAULT_CENTERS)))
        if alpha is None and training.plan is not None:
            is_default_budget = max_centers == math.inf and center_budget <= MAX_DEFAULT_CENTERS
            max_centers = center_budget
            choice = path.select_by_validation(
                training.plan, max_centers, refit, reference if is_default_budget else None
            )
        else:
            choice = PathChoice("refit" if refit is True else "lasso", (alpha or DEFAULT_RELATIVE_ALPHA) * path.reg_max)
        model, reg, method = _fit_checked_model(path, choice, max_centers, reference)
        return attributes | {
            "function_": build_sparse_function(_restore_output_units(model, scales, problem), problem),
            "alpha_": reg / path.reg_max if self.kernel is None else reg,
            "method_": method,
        }


def _fit_checked_model(
    path: BoundedPath, choice: PathChoice, max_centers: float, reference: RidgeReference | None
) -> tuple[SparseModel, float, Method]:
    """Return the model of `choice`, or the compressed `reference` if that is far better, with its reg and method."""
    if reference is not None and choice.compresses_reference:
        return reference.compress_model(path.p), choice.reg, "greedy"
    model, reg = path.fit_model(choice, max_centers)
    if reference is not None and (replacement := reference.find_replacement(model)):
        return replacement, reg, "greedy"
    return model, reg, choice.method


def _is_covariance(kernel: Kernel, dimension: int) -> bool:
    """Return whether `kernel` is known to be positive semi-definite, as a likelihood requires."""
    return kernel.is_hermitian and all(
        atom.definite(dimension) and is_semidefinite(matrix) for atom, matrix in kernel.terms
    )


def _has_markov_solver(kernel: Kernel, problem: Problem) -> bool:
    """Return whether the cost of a fit is linear in the number of centers."""
    return problem.X.shape[1] == 1 and is_markov(kernel)


def _plan_center_budget(problem: Problem, max_centers: float, *, is_linear: bool) -> float:
    """Return `max_centers` if it is finite, or the default, which has no upper limit if the cost `is_linear` in it."""
    if max_centers < math.inf:
        return max_centers
    budget = max(len(problem.X) // 2, MIN_DEFAULT_CENTERS)
    return budget if is_linear else min(budget, MAX_DEFAULT_CENTERS)


def _prefers_markov(problem: Problem, max_centers: float) -> bool:
    """Return whether a Markov kernel would be allowed more centers than another kernel."""
    budget = _plan_center_budget(problem, max_centers, is_linear=False)
    return problem.X.shape[1] == 1 and _plan_center_budget(problem, max_centers, is_linear=True) > budget


def _allows_matrix(problem: Problem, max_centers: float) -> bool:
    """Return whether a matrix-valued kernel is affordable without a Markov solver."""
    return _plan_center_budget(problem, max_centers, is_linear=False) * problem.Y.shape[1] <= MAX_COUPLED_COEFFICIENTS


def _plan_selection(problem: Problem, max_centers: float, robust: RobustOption) -> SelectionOptions:
    """Return the options that exclude separate kernels if their sparse fit is too expensive."""
    min_separation_error = SEPARATION_THRESHOLD if _allows_matrix(problem, max_centers) else math.inf
    return SelectionOptions(robust, min_separation_error=min_separation_error)


def _convert_to_dictionary(model: SelectedModel, max_centers: float) -> Kernel:
    """Return the kernel of the sparse fit: the selected k at a variance of 1, or k R for coupled outputs.

    A group norm on the coefficients of k R corresponds to the output covariance R R', so R is its square root.
    """
    problem = model.problem
    output_count = problem.Y.shape[1]
    if len(model.groups) > 1:
        scales = np.ones(output_count)
        for group in model.groups:
            scales[group.outputs] = model.compute_signal_variances(group) ** -0.5
        return model.build_covariance(scales)
    outputs, kernel, _ = model.groups[0]
    covariance = model.normalize_kernel()
    scalar_kernel = average_outputs(covariance)
    if _prefers_markov(problem, max_centers) and (length_scale := _find_short_length_scale(scalar_kernel, problem)):
        scalar_kernel = Matern(0.5, length_scale)
    if kernel.is_scalar or not (_allows_matrix(problem, max_centers) or _has_markov_solver(scalar_kernel, problem)):
        return scalar_kernel
    values, vectors = np.linalg.eigh(np.sum([matrix for _, matrix in covariance.summands], axis=0))
    root_values = np.sqrt(np.maximum(values, MIN_RELATIVE_EIGENVALUE))
    root = np.eye(output_count)
    root[np.ix_(outputs, outputs)] = vectors * root_values @ vectors.T
    return scalar_kernel * root


def _find_short_length_scale(kernel: Kernel, problem: Problem) -> float | None:
    """Return the length scale of the dominant term, if the series is too long for the centers of a smooth kernel."""
    atom, _ = max(kernel.summands, key=lambda term: float(term.matrix))
    if not isinstance(atom, Matern):
        return None
    length_scale = float(np.max(atom.length_scale))
    return length_scale if np.ptp(problem.X) > MAX_SMOOTH_SERIES_LENGTH * length_scale else None


def _sample_candidate_rows(kernel: Kernel, problem: Problem, center_budget: float) -> Array | None:
    """Return the sorted rows that may become centers, or None if all rows are affordable."""
    row_count = len(problem.X)
    candidate_count = int(max(MAX_CANDIDATE_PAIRS / row_count, MIN_CANDIDATES_PER_CENTER * center_budget))
    if candidate_count >= row_count or is_semiseparable(kernel, problem.X):
        return None
    return np.sort(sample_rows(row_count, candidate_count))


def _restore_output_units(model: SparseModel, scales: Array, problem: Problem) -> SparseModel:
    """Convert a fit of the standardized `problem` to the equivalent fit of the raw outputs with weights 1 / scales²."""
    if (scales == 1).all():
        return model
    assert model.report is not None and model.reg is not None
    terms = [
        Term.from_values(term.atom, scales[:, None] * term.expand_matrix(len(scales), 1))
        for term in model.kernel.summands
    ]
    min_scale = scales.min()
    relative_weights = problem.entry_weights * (min_scale / scales) ** 2
    objective_ratio = problem.total_weight / relative_weights.max(axis=1).sum() * min_scale**2
    return replace(
        model,
        kernel=build_kernel(terms),
        intercept=model.intercept * scales,
        reg=model.reg * objective_ratio,
        report=replace(model.report, objective=model.report.objective * objective_ratio),
    )
