"""The Lebesgue function of a set of nodes."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..data.containers import compute_jointly
from ..data.conversion import convert_points, get_date_columns
from ..data.labels import get_column_labels
from ..kernels.domains import Box
from ..spaces.rkbs import RKBS
from .drawing import MARKER_COLOR, draw_contours, resolve_axes
from .inputs import MAP_SIDE_POINT_COUNT, build_curve_points, build_grid, build_input_axes, resolve_box


def lebesgue(space: RKBS, X: ArrayLike, domain: Box | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the Lebesgue function of the nodes `X`, in one input or two.

    Where it is at most 1, centers off the nodes cannot improve a fit. If it is known only within an interval, a curve
    shows that interval as a band, and a map shows its upper end.

    Parameters
    ----------
    space : RKBS
        The space that defines the function.
    X : array-like of shape (n, d) or (n,)
        The nodes, with d at most 2.
    domain : Box, optional
        The region to draw. By default it is the bounding box of the nodes.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `X` has more than two inputs, or no region is determined.

    Notes
    -----
    The cost is that of `space.lebesgue_function` at about 1,000 points for a curve, and at 14,400 for a map.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> plot.lebesgue(rk.RKBS(rk.Gaussian(0.3)), [0, 0.3, 0.6], rk.Box(-0.5, 1)).get_ylabel()
    'Lebesgue function'
    """
    (X,) = compute_jointly(X)
    nodes = convert_points(X)
    dimension = nodes.shape[1]
    if dimension > 2:
        raise ValueError(f"X has {dimension} inputs, but the Lebesgue function is drawn in one or two")
    box = resolve_box(domain, nodes)
    grid = build_curve_points(box, nodes) if dimension == 1 else build_grid(box, MAP_SIDE_POINT_COUNT)
    lower, upper = space.lebesgue_function(nodes, grid)
    inputs = build_input_axes(get_column_labels(X), get_date_columns(X), dimension, X)
    grid = inputs.transform_points(grid)
    nodes = inputs.transform_points(nodes)
    ax = resolve_axes(ax)
    if dimension == 1:
        (line,) = ax.plot(grid[:, 0], lower)
        ax.fill_between(grid[:, 0], lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
        ax.axhline(1, color=MARKER_COLOR, linestyle="--", linewidth=0.8)
        ax.plot(nodes[:, 0], np.ones(len(nodes)), "o", color=MARKER_COLOR, markersize=4)
        ax.set(ylabel="Lebesgue function", ylim=(0, 1.08 * max(upper.max(), 1)))
    else:
        draw_contours(ax, grid, upper, "Lebesgue function")
        ax.scatter(nodes[:, 0], nodes[:, 1], s=16, color="w", edgecolors=MARKER_COLOR, linewidths=0.6)
    inputs.decorate_axes(ax, box if dimension == 1 else None)
    return ax
