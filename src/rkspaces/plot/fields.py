"""A vector field in the plane as arrows."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from .._checks import check_count
from ..data.containers import compute_jointly
from ..kernels.domains import Box
from ..spaces.function import Function
from .drawing import HIGHLIGHT_COLOR, draw_colorbar, draw_legend, resolve_axes
from .inputs import build_grid, build_input_axes, resolve_box
from .outputs import convert_observations, resolve_outputs

ARROW_LENGTH_QUANTILE = 0.95
"""An arrow at this quantile of the lengths spans one grid cell."""


def field(
    f: Function,
    X: ArrayLike | None = None,
    Y: ArrayLike | None = None,
    *,
    domain: Box | None = None,
    outputs: Sequence[Hashable] = (0, 1),
    arrows: int = 22,
    ax: Axes | None = None,
) -> Axes:
    """Draw two outputs of a function of two inputs as arrows, and optionally data to the same scale.

    Parameters
    ----------
    f : Function
        A function of two inputs, with at least two outputs.
    X : array-like of shape (n, 2), optional
        The inputs of the data.
    Y : array-like of shape (n, T), optional
        The observations, with NaN where missing. Columns are matched to the outputs by name.
    domain : Box, optional
        The region to draw. By default it is the bounding box of the data and the centers.
    outputs : pair of int or names, default (0, 1)
        The horizontal and the vertical component.
    arrows : int, default 22
        The number of arrows along each side.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `f` does not have two inputs, `outputs` is not a pair of its outputs, or the data do not match it.

    Notes
    -----
    The cost is that of `f` at ``arrows**2`` points.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> f = rk.RKHS(rk.Gaussian()).function([[0, 0], [1, 1]], [[1, 0], [0, 1]])
    >>> plot.field(f, arrows=5).collections[0].N
    25
    """
    X, Y = compute_jointly(X, Y)
    data = convert_observations(f, X, Y)
    output_count = data.Y.shape[1]
    pair = resolve_outputs(outputs, data.output_names, output_count) if output_count > 1 else []
    if data.X.shape[1] != 2 or len(pair) != 2:
        raise ValueError(f"a field needs two inputs and two `outputs`, but f is {f!r} and outputs is {outputs!r}")
    box = resolve_box(domain, np.vstack([data.X, f.centers]))
    grid = build_grid(box, check_count(arrows, "arrows", 2))
    vectors = f.evaluate(grid)[:, pair].real
    inputs = build_input_axes(data.columns, data.date_columns, 2, X)
    grid = inputs.transform_points(grid)
    lengths = np.hypot(*vectors.T)
    scale = (np.quantile(lengths, ARROW_LENGTH_QUANTILE) or 1) * arrows / np.ptp(grid, axis=0).max()
    style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": scale, "pivot": "middle"}
    ax = resolve_axes(ax)
    draw_colorbar(ax, ax.quiver(*grid.T, *vectors.T, lengths, width=0.004, **style), "length")
    if len(data.X):
        points = inputs.transform_points(data.X)
        ax.quiver(*points.T, *data.Y[:, pair].real.T, width=0.0025, color=HIGHLIGHT_COLOR, **style)
        draw_legend(ax, [(Line2D([], [], color=HIGHLIGHT_COLOR), "observations")], loc="upper right")
    ax.set_aspect("equal")
    inputs.decorate_axes(ax)
    return ax
