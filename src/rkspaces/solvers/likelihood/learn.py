"""Estimation of a kernel's parameters and the noise by maximum marginal likelihood.

Three degenerate maxima occur in ordinary data, and are avoided here. Duplicates of a row imply zero noise, so they
count once. A constant output flattens a scalar kernel that it shares with other outputs, so it is excluded. A shared
amplitude treats much larger outputs as noise, so the kernel is then multiplied by the outputs' variances.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._checks import check_count, check_flag, check_number
from ...data.problem import Problem
from ...kernels.base import Kernel
from ...kernels.parameters import build_prefixes
from ...records import Array
from .copies import find_originals
from .hyperparameters import NOISE, matches_parameter
from .low_rank import build_low_rank_search
from .robust import compute_observation_noise, maximize_robust_likelihood
from .scales import check_target_scales, compute_target_scales, mask_outlying_targets
from .search import LikelihoodSearch
from .solution import NO_HINTS, LikelihoodSolution, Search, StartHints

__all__ = ["LikelihoodSolution", "compute_observation_noise", "learn_hyperparameters"]

MAX_SCALE_RATIO = 30
"""The largest ratio between the scales of outputs that share an amplitude."""

MAX_RESTART_COUNT = 10_000
"""Each restart is a whole search, so a larger number is refused."""


def learn_hyperparameters(
    kernel: Kernel,
    problem: Problem,
    *,
    noise: Array | None = None,
    fixed: str | Iterable[str] | None = None,
    bounds: Mapping[str, Any] | None = None,
    restarts: int = 0,
    tied_noise: bool = False,
    start_noise: Array | float | None = None,
    hints: StartHints = NO_HINTS,
    tol: float = 1e-4,
    max_iter: int = 200,
    priors: bool = False,
    robust: bool = False,
    rank: int | None = None,
    stride: int = 1,
    neighbors: int | None = None,
    is_distributed: bool = False,
) -> LikelihoodSolution:
    """Maximize the log likelihood until a step predicts a gain below `tol`, or below `tol` per 1,000 observations.

    A known `noise` is (T,) or (n, T) on the problem's rows. With `tied_noise` all outputs share one noise level. With
    `start_noise` there is one local search on all rows, copies included, which starts from it and from `kernel`, and
    `max_iter` may be 0. The `hints` describe that start.
    `priors` adds weak priors to the objective, and `robust` allows heavy-tailed noise. With a `stride` above 1, each
    output is followed by its derivatives, and T counts their columns too. With `neighbors` it is the Vecchia
    likelihood, whose blocks the active Dask scheduler computes if `is_distributed`. With `rank` the kernel is a scalar
    one times a matrix, which is learned as W W' + diag(a) for a W with that many columns.
    """
    if not isinstance(bounds, Mapping | None):
        raise ValueError(f"bounds is {bounds!r}, but must map parameter names to pairs (low, high)")
    is_warm_start = start_noise is not None
    options = LikelihoodSearch(
        fixed=_convert_fixed_names(fixed),
        bounds=bounds or {},
        tied_noise=tied_noise,
        restarts=check_count(restarts, "restarts", 0, MAX_RESTART_COUNT),
        tol=check_number(tol, "tol"),
        max_iter=check_count(max_iter, "max_iter", 0 if is_warm_start else 1),
        has_priors=priors,
        stride=stride,
        neighbors=None if neighbors is None else check_count(neighbors, "neighbors"),
        is_distributed=is_distributed,
        hints=hints,
    )
    target_scales = compute_target_scales(problem, stride)
    check_target_scales(target_scales, problem, stride)
    search: Search = options if rank is None else build_low_rank_search(options, kernel, problem, rank)
    maximize_likelihood = search.maximize_likelihood
    if check_flag(robust, "robust"):
        maximize_likelihood = partial(maximize_robust_likelihood, search)
        target_scales = compute_target_scales(mask_outlying_targets(problem), stride)
    included_mask, scales = _plan_output_scaling(options, kernel, target_scales)
    if rank is not None:  # each output has its own amplitude
        included_mask[:] = True
        scales[:] = 1
    originals = find_originals(problem) if noise is None and not is_warm_start else None
    if originals is None and included_mask.all() and (scales == 1).all():
        return maximize_likelihood(kernel, problem, noise, start_noise)

    def scale_outputs(values: Any) -> Any:
        return None if values is None else np.ascontiguousarray((values / scales)[..., included_mask])

    rows, inverse = np.unique(np.arange(len(problem.X)) if originals is None else originals, return_inverse=True)
    distinct = problem.select_rows(rows)
    weights = distinct.weights if distinct.has_shared_weights else distinct.entry_weights[:, included_mask]
    scaled_problem = replace(distinct, Y=scale_outputs(distinct.Y), weights=weights)
    scaled = maximize_likelihood(kernel, scaled_problem, scale_outputs(noise), scale_outputs(start_noise))

    kernel = scaled.kernel if (scales == 1).all() else scaled.kernel * np.diag(scales[::stride] ** 2)
    if noise is None:
        noise = scales * scaled.noise.min()
        noise[included_mask] = scales[included_mask] * scaled.noise
    robust_weights = None
    heavy_tail_gain = 0.0
    if scaled.robust_weights is not None:
        robust_weights = np.ones(problem.Y.shape)
        robust_weights[:, included_mask] = scaled.robust_weights[inverse]
        scaled_noise = compute_observation_noise(scaled_problem, scaled.noise, scaled.robust_weights)
        heavy_tail_gain = scaled.log_likelihood - search.compute_log_likelihood(
            scaled.kernel, scaled_problem, scaled_noise
        )
    observation_noise = compute_observation_noise(problem, noise, robust_weights)
    log_likelihood = search.compute_log_likelihood(kernel, problem, observation_noise) + heavy_tail_gain
    return scaled._replace(kernel=kernel, noise=noise, log_likelihood=log_likelihood, robust_weights=robust_weights)


def _convert_fixed_names(fixed: Any) -> list[str]:
    """Return the argument `fixed` as a list."""
    if fixed is None:
        return []
    if isinstance(fixed, str):
        return [fixed]
    if isinstance(fixed, Mapping) or not isinstance(fixed, Iterable):
        raise ValueError(f"fixed is {fixed!r}, but must list names of parameters, which keep the kernel's values")
    return list(fixed)


def _plan_output_scaling(search: LikelihoodSearch, kernel: Kernel, target_scales: Array) -> tuple[Array, Array]:
    """Return the mask of the outputs that enter the search, and the scale by which each output is divided."""
    unit_scales = np.ones(len(target_scales))
    target_scales = target_scales[:: search.stride].repeat(search.stride)  # derivatives follow their output
    varying_mask = target_scales > 0
    if not kernel.is_scalar or not varying_mask.any() or NOISE in search.bounds:
        return np.ones(len(target_scales), bool), unit_scales
    amplitude_names = [prefix + "amplitude" for prefix in build_prefixes("term", len(kernel.summands))]
    patterns = [*search.fixed, *search.bounds]
    constrains_amplitude = any(matches_parameter(pattern, name) for pattern in patterns for name in amplitude_names)
    min_scale = target_scales[varying_mask].min()
    if search.tied_noise or constrains_amplitude or target_scales.max() <= MAX_SCALE_RATIO * min_scale:
        return varying_mask, unit_scales
    return varying_mask, np.maximum(target_scales, min_scale)
