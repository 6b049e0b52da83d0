"""Select among a chain of refinements by validation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import check_number
from .._progress import track_items
from ..data.training import convert_training_data
from ..kernels.base import Atom, Kernel, Term, build_kernel, check_is_kernel
from ..kernels.cusp import Cusp
from ..kernels.domains import Box, Domain, Reals
from ..records import Array, IllConditionedError
from ..selection.splits import SplitPlan, plan_splits
from ..solvers.ridge.cusps import locate_cusps
from ..solvers.ridge.posterior import ExactPosterior
from ..solvers.ridge.problem import RidgeProblem
from ..solvers.ridge.scaling import restore_squares
from ..solvers.ridge.scorers import compute_mean_squared_residual
from ..solvers.ridge.solve import RidgeSolution, restore_units, solve_ridge
from ..solvers.ridge.update import solve_with_kernel
from ..solvers.ridge.validation import score_solution, solve_validated
from ..theory.refinement.candidates import describe_cusp_step
from ..theory.refinement.chains import Chain
from ..theory.refinement.decide import is_refinement
from .refinement import check_inside_domain
from .refinement_record import Selection
from .rkhs import build_ridge_problem
from .rkhs_checks import check_kernel_for_problem
from .rkhs_function import RKHSFunction, build_rkhs_function

TIE_RTOL = 1e-6
"""A later kernel is chosen only if its error is lower by more than this fraction."""

TREND_WEIGHT_STEP = 10.0
"""The weight of a trend is a power of this number, and 1 for a trend that reduces the variance by a smaller factor."""
MAX_TREND_WEIGHT = 1e8
"""A larger weight would leave fewer than half of the digits of the other terms in the Gram matrix."""


def select_refinement(
    kernels: Iterable[Kernel],
    X: ArrayLike,
    Y: ArrayLike,
    domain: Domain | None = None,
    *,
    reg: float | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    gradients: ArrayLike | None = None,
    cv: Any = None,
    groups: ArrayLike | None = None,
) -> RKHSFunction:
    """Select the ridge fit with the lowest validation error along a chain of refinements.

    All kernels are scored on the same held-out rows. The cusps that `refinements` has added to a chain are first moved
    to the kinks that the residuals show, and its polynomials and waves get a larger weight if they dominate the data.
    Pass ``list(chain)`` to keep the kernels as they are.

    Parameters
    ----------
    kernels : Chain or iterable of Kernel
        The candidates. Each must refine the previous one, or be refined by it.
    X : array-like of shape (n, d) or (n,)
        Training inputs.
    Y : array-like of shape (n, T) or (n,)
        Targets, with NaN for missing values.
    domain : Box, Points or Reals, optional
        The set on which the refinements must hold. The default is all of R^d, or else the bounding box of `X`.
    reg : float, optional
        The regularization strength. By default each kernel gets its best value.
    weights : array-like of shape (n,) or (n, T), optional
        Non-negative weights of the observations.
    intercept : bool, default=False
        Whether to fit an unpenalized constant for each output.
    gradients : array-like of shape (n, T, d), optional
        Observed derivatives of the outputs.
    cv : int, splitter or iterable of (train, test) pairs, optional
        The validation splits, as in `RKHS.fit`.
    groups : array-like of shape (n,), optional
        Labels of the rows that are held out together.

    Returns
    -------
    RKHSFunction
        The best fit. Its `selection` reports the error of each step.

    Raises
    ------
    ValueError
        If two consecutive kernels are not proved to be a refinement, or the data are invalid.
    IllConditionedError
        If no kernel has a finite validation error.

    Notes
    -----
    The cost is that of one validated fit for each kernel, and one of finite rank for the weight of polynomials and
    waves. With `reg`, a step of finite rank is a low-rank update.
    Locating cusps takes up to five factorizations, each with a few hundred solves per cusp and output. It uses all
    rows, so the validation errors of those steps are optimistic.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> x = np.linspace(-1, 1, 30)
    >>> kernel = rk.Gaussian(0.02)
    >>> rk.select_refinement([kernel, kernel + rk.Polynomial(2)], x, x**2).selection.best
    1
    """
    chain = _convert_chain(kernels)
    reg = None if reg is None else check_number(reg, "reg")
    bindings = [kernel.bind_table(X, Y) for kernel in chain]
    chain = [kernel for kernel, _ in bindings]
    _, X = bindings[-1]
    data = convert_training_data(X, Y, weights, intercept, gradients=gradients, groups=groups)
    ridge = build_ridge_problem(chain[0], data)
    problem = ridge.problem
    chain = [check_kernel_for_problem(kernel, problem, data.stride) for kernel in chain]
    if domain is not None:
        check_inside_domain(problem.X, domain, problem.rows)
    domains = _list_default_domains(chain, problem.X) if domain is None else [domain]
    _check_chain(chain, domains)
    plan = plan_splits(problem, data.resolve_cv(cv), data.groups, chain[0])
    normalized_ridge, target_scale = ridge.normalize_targets()  # keeps the squared errors in range
    names = [repr(chain[0]), *kernels.steps] if isinstance(kernels, Chain) else list(map(repr, chain))
    if isinstance(kernels, Chain) and kernels.free_terms:
        weight = _estimate_trend_weight(chain[-1], kernels.free_terms, normalized_ridge, plan)
        chain = [_scale_terms(kernel, kernels.free_terms, weight) for kernel in chain]
    if isinstance(kernels, Chain) and kernels.free_cusps:
        moved_cusps = _locate_free_cusps(chain[-1], kernels.free_cusps, normalized_ridge, plan, reg)
        chain = [_replace_cusps(kernel, moved_cusps) for kernel in chain]
        names = _rename_cusp_steps(names, moved_cusps)
        _check_chain(chain, domains)
    best, solution, scores = _score_chain(chain, normalized_ridge, plan, reg)
    if len({score.method for score in scores if score.error < np.inf}) > 1:  # a solver has no exact leave-one-out
        fixed_plan = replace(plan, fixed_splits=tuple(plan.build_splits()))
        best, solution, scores = _score_chain(chain, normalized_ridge, fixed_plan, reg)
    if target_scale != 1:
        solution = restore_units(solution, replace(ridge, kernel=chain[best]), target_scale)
    regs = np.array([score.reg for score in scores])
    errors = restore_squares(np.array([score.error for score in scores]), target_scale)
    return build_rkhs_function(solution, selection=Selection(tuple(names), regs, errors, best, scores[best].method))


def _estimate_trend_weight(
    kernel: Kernel, trend_atoms: Sequence[Kernel], ridge: RidgeProblem, plan: SplitPlan
) -> float:
    """Return the factor of the `trend_atoms` in `kernel`: the variance of Y over the variance that they leave.

    The other terms model the residual of the trend, so a `reg` that suits them does not shrink a trend of this weight.
    """
    trend_kernel = build_kernel([term for term in kernel.terms if term.atom in trend_atoms])
    try:
        residual_variance = _get_validation_score(solve_validated(replace(ridge, kernel=trend_kernel), plan)).error
    except IllConditionedError:
        return 1.0
    variance = compute_mean_squared_residual(ridge, ridge.center_targets()[0])
    if variance <= TREND_WEIGHT_STEP * residual_variance:
        return 1.0
    if variance >= MAX_TREND_WEIGHT * residual_variance:
        return MAX_TREND_WEIGHT
    return TREND_WEIGHT_STEP ** math.floor(math.log(variance / residual_variance, TREND_WEIGHT_STEP))


def _scale_terms(kernel: Kernel, atoms: Sequence[Kernel], weight: float) -> Kernel:
    """Return `kernel` with the terms of `atoms` multiplied by `weight`."""
    if weight == 1 or not any(atom in atoms for atom, _ in kernel.terms):
        return kernel
    return build_kernel([Term(atom, matrix * weight if atom in atoms else matrix) for atom, matrix in kernel.terms])


def _locate_free_cusps(
    kernel: Kernel, free_cusps: Sequence[Cusp], ridge: RidgeProblem, plan: SplitPlan, reg: float | None
) -> dict[Atom, Atom]:
    """Map each of the `free_cusps` in `kernel` to the same cusp at the center that fits the data of `ridge`."""
    if ridge.stride > 1 and free_cusps[0].differentiability <= 2:
        raise ValueError(
            f"the cusps of the chain have exponent={free_cusps[0].exponent:g}, but a fit with gradients needs more "
            "than 2; pass a larger exponent to rk.refinements"
        )
    cusp_terms = [term for term in kernel.terms if term.atom in free_cusps]
    base_kernel = build_kernel([term for term in kernel.terms if term.atom not in free_cusps])
    located_terms = locate_cusps(replace(ridge, kernel=base_kernel), cusp_terms, plan, reg)
    return {term.atom: located.atom for term, located in zip(cusp_terms, located_terms)}


def _replace_cusps(kernel: Kernel, moved_cusps: Mapping[Atom, Atom]) -> Kernel:
    """Return `kernel` with each key of `moved_cusps` replaced by its value."""
    if not any(atom in moved_cusps for atom, _ in kernel.summands):
        return kernel
    return build_kernel([Term(moved_cusps.get(atom, atom), matrix) for atom, matrix in kernel.summands])


def _rename_cusp_steps(names: Sequence[str], moved_cusps: Mapping[Atom, Atom]) -> list[str]:
    """Return the `names` of the steps, with the new centers of the `moved_cusps`, which are in the same order."""
    renamed = list(names)
    index = 0
    for old_cusp, new_cusp in moved_cusps.items():
        index = names.index(describe_cusp_step(old_cusp), index + 1)
        renamed[index] = describe_cusp_step(new_cusp)
    return renamed


def _convert_chain(kernels: Any) -> list[Kernel]:
    if not isinstance(kernels, Iterable):
        raise TypeError(f"kernels is {kernels!r}, but must be a list of kernels, or a chain from rk.refinements")
    chain = [check_is_kernel(kernel, f"kernels[{index}]") for index, kernel in enumerate(kernels)]
    if not chain:
        raise ValueError("kernels is empty, but must hold at least one")
    return chain


def _list_default_domains(chain: Sequence[Kernel], X: Array) -> list[Domain]:
    low = X.min(axis=0)
    high = X.max(axis=0)
    box = Box(low, np.maximum(high, np.nextafter(low, np.inf)))
    all_reals = Reals(X.shape[1])
    try:
        for kernel in chain:
            is_refinement(kernel, kernel, all_reals)
    except ValueError:  # a kernel is defined on a part of R^d only
        return [box]
    return [all_reals, box]


def _check_chain(chain: Sequence[Kernel], domains: Sequence[Domain]) -> None:
    messages = []
    for domain in domains:
        message = _find_invalid_step(chain, domain)
        if message is None:
            return
        messages.append(message)
    raise ValueError(messages[0])


def _find_invalid_step(chain: Sequence[Kernel], domain: Domain) -> str | None:
    for index, (K, G) in enumerate(pairwise(chain), 1):
        verdict = is_refinement(K, G, domain)
        if not (verdict.holds or is_refinement(G, K, domain).holds):
            return (
                f"G = kernels[{index}] must refine K = kernels[{index - 1}] on {domain!r}, or the reverse, but that is "
                f"{'undecided' if verdict.holds is None else 'false'}: {verdict.reason}"
            )
    return None


class _Score(NamedTuple):
    reg: float
    error: float
    method: str


def _score_chain(
    chain: Sequence[Kernel], first: RidgeProblem, plan: SplitPlan, reg: float | None
) -> tuple[int, RidgeSolution, list[_Score]]:
    """Return the index of the best kernel, its solution, and all scores. Only one more factorization is kept."""
    scores: list[_Score] = []
    best: tuple[int, RidgeSolution] | None = None
    start = None
    failure = IllConditionedError("no kernel of the chain has a finite validation error")
    for index, kernel in enumerate(track_items(chain, "Refinements")):
        ridge = replace(first, kernel=kernel)
        try:
            if reg is None:
                solution = solve_validated(ridge, plan)
                score = _get_validation_score(solution)
            else:
                if start is None:
                    solution = solve_ridge(ridge, reg, reuse_factorization=True)
                    start = ExactPosterior(solution)
                else:
                    solution = solve_with_kernel(ridge, reg, start)
                score = _Score(reg, *score_solution(solution, plan))
        except IllConditionedError as error:
            failure = error
            score = _Score(np.nan, np.inf, "")
        threshold = np.inf if best is None else (1 - TIE_RTOL) * scores[best[0]].error
        if score.error < threshold:
            best = index, solution
        scores.append(score)
    if best is None:
        raise failure
    return *best, scores


def _get_validation_score(solution: RidgeSolution) -> _Score:
    validation = solution.report.validation
    assert validation is not None
    error = float(validation.errors[np.argmin(abs(validation.regs - solution.reg))])
    return _Score(solution.reg, error, validation.method)
