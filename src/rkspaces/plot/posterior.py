"""The posterior of a ridge fit as maps and as samples."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from ..data.containers import compute_jointly
from ..data.problem import Problem
from ..kernels.domains import Box
from ..records import Array
from ..spaces.rkhs_function import RKHSFunction
from .drawing import (
    MARKER_COLOR,
    MAX_LABELED_OUTPUTS,
    LegendEntry,
    draw_contours,
    draw_legend,
    resolve_axes,
    select_components,
    select_marker_style,
)
from .fits import draw_map
from .inputs import MAP_SIDE_POINT_COUNT, InputAxes, build_curve_points, build_grid, build_input_axes, resolve_box
from .outputs import convert_observations, select_named_outputs

SAMPLE_MAP_SIDE_POINT_COUNT = 50
"""A joint sample on this grid needs the root of a covariance matrix of order 2,500."""

DEFAULT_CURVE_SAMPLE_COUNT = 5
MAX_MAP_MARKER_COUNT = 5000
"""With more observations than this, their markers would cover a map of the posterior."""


def check_has_posterior(f: Any) -> None:
    if not isinstance(f, RKHSFunction):
        raise TypeError(f"f is a {type(f).__name__}, but must be a ridge fit, an RKHSFunction; an estimator holds one")


def _limit_markers(data: Problem) -> Problem:
    """Return `data`, or none of its rows if their markers would cover a map."""
    return data if len(data.X) <= MAX_MAP_MARKER_COUNT else data.select_rows(np.arange(0))


def draw_posterior_maps(
    f: RKHSFunction,
    X: ArrayLike | None = None,
    Y: ArrayLike | None = None,
    *,
    domain: Box | None = None,
    outputs: Hashable | None = None,
    labels: Sequence[str] | None = None,
    include_noise: bool = False,
    neighbors: int | None = None,
    axes: Sequence[Axes] | None = None,
) -> tuple[Axes, Axes]:
    """Draw maps of the posterior mean and standard deviation of one output over two inputs.

    Parameters
    ----------
    f : RKHSFunction
        A ridge fit with two inputs. The real part of a complex mean is drawn.
    X : array-like of shape (n, 2), optional
        The inputs of the data. Up to 5,000 rows are marked on both maps.
    Y : array-like of shape (n, T) or (n,), optional
        The observations, with NaN where missing. Columns are matched to the outputs by name.
    domain : Box, optional
        The region to draw. By default it is the bounding box of the data and the centers.
    outputs : int or name, optional
        The output to draw, by default the first. An integer is always an index.
    labels : sequence of str of length T, optional
        The names of the outputs. By default those of the table that `f` was fitted to, or of `Y`.
    include_noise : bool, default False
        Whether the standard deviation is that of a new observation.
    neighbors : int, optional
        The number of near rows on which the standard deviation is conditioned, as for `f.std`.
    axes : pair of matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    tuple of matplotlib.axes.Axes
        The axes of the mean and of the standard deviation.

    Raises
    ------
    TypeError
        If `f` is not an `RKHSFunction` or `domain` is not a `Box`.
    ValueError
        If `f` is not a fit with two inputs, or another argument does not match it.

    Notes
    -----
    The cost is that of `f` and `f.std` at 14,400 points.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> f = rk.RKHS(rk.Gaussian()).fit([[0, 0], [1, 0], [0, 1]], [1.0, 2.0, 3.0], noise=0.1)
    >>> [ax.get_title() for ax in plot.draw_posterior_maps(f)]
    ['mean', 'standard deviation']
    """
    check_has_posterior(f)
    X, Y = compute_jointly(X, Y)
    data = convert_observations(f, X, Y)
    if data.X.shape[1] != 2:
        raise ValueError(f"a map needs two inputs, but f has {data.X.shape[1]}")
    if axes is not None and np.shape(np.array(axes, object)) != (2,):
        raise ValueError(f"axes is {axes!r}, but must be a pair of axes")
    ((output, name),) = select_named_outputs(data, outputs, labels, is_map=True).items()
    box = resolve_box(domain, np.vstack([data.X, f.centers]))
    inputs = build_input_axes(data.columns, data.date_columns, 2, X)
    grid = build_grid(box, MAP_SIDE_POINT_COUNT)
    std = f.std(grid, include_noise, neighbors).reshape(len(grid), -1)[:, output]
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")[1]
    mean_ax, std_ax = axes
    data = _limit_markers(data)
    draw_map(mean_ax, grid, f.evaluate(grid), data, inputs, output, name)
    draw_contours(std_ax, inputs.transform_points(grid), std, name, "magma")
    x, y = inputs.transform_points(data.X[~np.isnan(data.Y[:, output])]).T
    std_ax.scatter(x, y, s=5, color="w", linewidths=0)
    mean_ax.set_title("mean")
    std_ax.set_title("standard deviation of a new observation" if include_noise else "standard deviation")
    for ax in mean_ax, std_ax:
        inputs.decorate_axes(ax, box)
    return mean_ax, std_ax


def _draw_sample_curves(
    ax: Axes, grid: Array, samples: Array, data: Problem, inputs: InputAxes, names: dict[int, str]
) -> None:
    """Draw the (k, m, T) `samples` on `grid` and the observations, with one color for each output and component."""
    grid_x = inputs.transform_points(grid)[:, 0]
    data_x = inputs.transform_points(data.X)[:, 0]
    style: dict[str, Any] = {"linewidth": 0.9, "alpha": min(0.8, 2 / math.sqrt(len(samples)))}
    entries: list[LegendEntry] = []
    for output, name in names.items():
        for prefix, get_component in select_components(samples).items():
            color = f"C{len(entries)}"
            ax.plot(grid_x, get_component(samples[:, :, output]).T, color=color, **style)
            observations = np.where(np.isnan(data.Y[:, output]), np.nan, get_component(data.Y[:, output]))
            ax.plot(data_x, observations, "o", color=MARKER_COLOR, zorder=3, **select_marker_style(len(data_x)))
            entries.append((Line2D([], [], color=color), prefix + name))
    if len(entries) <= MAX_LABELED_OUTPUTS:
        draw_legend(ax, entries)


def draw_posterior_samples(
    f: RKHSFunction,
    X: ArrayLike | None = None,
    Y: ArrayLike | None = None,
    *,
    n_samples: int | None = None,
    domain: Box | None = None,
    outputs: Hashable | Sequence[Hashable] | None = None,
    labels: Sequence[str] | None = None,
    rng: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw samples of the posterior as curves over one input, or one sample as a map over two.

    Parameters
    ----------
    f : RKHSFunction
        A ridge fit with one or two inputs.
    X : array-like of shape (n, d) or (n,), optional
        The inputs of the data.
    Y : array-like of shape (n, T) or (n,), optional
        The observations, with NaN where missing. Columns are matched to the outputs by name.
    n_samples : int, optional
        The number of samples: by default 5 for curves. A map shows one.
    domain : Box, optional
        The region to draw. By default it is the bounding box of the data and the centers.
    outputs : int, name or sequence of them, optional
        The outputs to draw. By default all, or the first for a map. An integer is always an index.
    labels : sequence of str of length T, optional
        The names of the outputs. By default those of the table that `f` was fitted to, or of `Y`.
    rng : int, numpy.random.Generator or None, default 0
        The seed or the generator. With one seed, the plots of different outputs show the same joint samples.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If `f` is not an `RKHSFunction` or `domain` is not a `Box`.
    ValueError
        If `f` is not a fit with one or two inputs, or another argument does not match it.

    Notes
    -----
    The cost is that of `f.draw_samples` at 1,000 points for curves, and at 2,500 for a map.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> f = rk.RKHS(rk.Gaussian()).fit([0, 1, 3], [1.0, 2.0, 0.0], noise=0.1)
    >>> plot.draw_posterior_samples(f, labels=["level"]).get_legend().get_texts()[0].get_text()
    'level'
    """
    check_has_posterior(f)
    X, Y = compute_jointly(X, Y)
    data = convert_observations(f, X, Y)
    dimension = data.X.shape[1]
    if dimension > 2:
        raise ValueError(f"f has {dimension} inputs, but samples are drawn over one or two")
    is_map = dimension == 2
    if n_samples is None:
        n_samples = 1 if is_map else DEFAULT_CURVE_SAMPLE_COUNT
    if is_map and n_samples != 1:
        raise ValueError(f"n_samples is {n_samples!r}, but a map shows one sample; call again with another rng")
    names = select_named_outputs(data, outputs, labels, is_map)
    box = resolve_box(domain, np.vstack([data.X, f.centers]))
    inputs = build_input_axes(data.columns, data.date_columns, dimension, X)
    grid = build_grid(box, SAMPLE_MAP_SIDE_POINT_COUNT) if is_map else build_curve_points(box, f.centers[:0])
    samples = f.draw_samples(grid, n_samples, rng=rng).reshape(n_samples, len(grid), -1)
    ax = resolve_axes(ax)
    if is_map:
        ((output, name),) = names.items()
        draw_map(ax, grid, samples[0], _limit_markers(data), inputs, output, name)
    else:
        _draw_sample_curves(ax, grid, samples, data, inputs, names)
    inputs.decorate_axes(ax, box)
    return ax
